//! Refuses the edits of a Worker that its machines could not follow.

use engine::worker_pool::strands_servers;
use machinist::api::extensions::{Worker, names};
use machinist::api::{Invalid, MADE_FOR};

use super::{deployment, machines_of};
use crate::adapters::extensions::worker::{Shared, ZonePlan, observed};
use crate::adapters::extensions::{Problem, objects};
use crate::loops::extensions::pass::Pass;

pub fn check(pass: &Pass<'_, Worker>, plans: &[ZonePlan], shared: &Shared) -> Result<(), Problem> {
    check_technical_id(pass, shared)?;

    let mut classes_with_servers = Vec::new();
    for class in pass.owned(&pass.context.classes.cache) {
        let has_servers = has_servers(pass, class.name());
        if let Some(region) = observed::region(&class)
            && strands_servers(region, pass.region(), has_servers)
        {
            return Err(Invalid::new("spec.region", format!("cannot change: there are servers in {region}")).into());
        }
        if has_servers {
            classes_with_servers.push(class);
        }
    }
    for plan in plans {
        let has_servers = classes_with_servers.iter().any(|class| plan.has_class(class.name()));
        check_deployment(pass, plan, has_servers)?;
    }
    Ok(())
}

/// The deployments' names begin with the Shoot's technical ID, so a new ID would replace all of them.
fn check_technical_id(pass: &Pass<'_, Worker>, shared: &Shared) -> Result<(), Invalid> {
    for deployment in pass.owned(&pass.extensions.deployments) {
        if !deployment.deleted
            && let Some(pool) = deployment.labels.get(names::POOL)
            && !deployment.name().starts_with(&format!("{}-{pool}-z", shared.cluster))
        {
            let field = format!("Cluster {}: spec.shoot.status.technicalID", shared.namespace);
            let problem = format!("cannot change: the machines of {} would all be replaced", deployment.name());
            return Err(Invalid::new(field, problem));
        }
    }
    Ok(())
}

/// Checks that an existing deployment of the plan's name is ours, and that its servers are in the plan's zone.
fn check_deployment(pass: &Pass<'_, Worker>, plan: &ZonePlan, has_servers: bool) -> Result<(), Problem> {
    let Some(deployment) = deployment(pass, &plan.name) else { return Ok(()) };
    let is_adoptable = deployment.labels.contains_key(names::POOL);
    objects::claim(&pass.object, "MachineDeployment", &plan.name, deployment.annotation(MADE_FOR), is_adoptable)?;
    if let Some(zone) = observed::zone(&deployment)?
        && strands_servers(&zone, plan.zone, has_servers)
    {
        let problem =
            format!("{} has servers in {zone}: zones may only be added, or taken away, at the end", plan.name);
        return Err(Invalid::new(format!("{}.zones", plan.pool.field), problem).into());
    }
    Ok(())
}

fn has_servers(pass: &Pass<'_, Worker>, class: &str) -> bool {
    let machines = machines_of(pass, class);
    machines.iter().any(|machine| machine.spec.as_ref().is_ok_and(|spec| spec.provider_id().is_some()))
}
