//! Finds out whether a Worker's deployments have failed or are still rolling out.

use std::sync::Arc;

use engine::Reason;
use machinist::api::extensions::Worker;
use machinist::api::gardener::MachineDeployment;
use machinist::cluster::Stored;

use crate::adapters::extensions::Problem;
use crate::adapters::extensions::worker::observed;
use crate::loops::extensions::pass::Pass;

/// Returns a message that names the deployments which have not rolled out, or `None` if all have.
pub fn pending_rollouts(deployments: &[Arc<Stored<MachineDeployment>>], is_steady: bool) -> Option<String> {
    let mut pending = Vec::new();
    for deployment in deployments {
        if !observed::deployment_view(deployment).has_rolled_out(is_steady) {
            pending.push(deployment.name());
        }
    }
    if pending.is_empty() {
        return None;
    }
    Some(format!("Waiting until these MachineDeployments have rolled out: {}", pending.join(", ")))
}

/// Fails with the first failure that a deployment reports, of one of its Machines or of its own.
pub async fn check(pass: &Pass<'_, Worker>, deployments: &[Arc<Stored<MachineDeployment>>]) -> Result<(), Problem> {
    for deployment in deployments {
        // A status about an earlier spec may show a failure that has since been put right.
        if !observed::deployment_view(deployment).is_observed {
            continue;
        }
        if let Some(problem) = observed::machine_failure(deployment) {
            return Err(problem);
        }
        if let Some(condition) = observed::replica_failure(deployment) {
            let class_failure = class_failure(pass, deployment).await;
            return Err(observed::replica_problem(deployment.name(), condition, class_failure));
        }
    }
    Ok(())
}

/// Returns why no VM of the deployment's class can be made now, if that is so.
async fn class_failure(pass: &Pass<'_, Worker>, deployment: &Stored<MachineDeployment>) -> Option<Reason> {
    let Ok(spec) = &deployment.spec else { return Some(Reason::BadClass) };
    let class = deployment.key().sibling(spec.template.spec.class_name());
    pass.context.classes.check(&class).await.err().map(|trouble| trouble.reason)
}
