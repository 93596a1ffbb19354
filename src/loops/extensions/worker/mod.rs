//! Keeps a Secret, a MachineClass and a MachineDeployment for each pool and zone of a Worker.

mod apply;
mod guard;
mod health;
mod pools;
mod server_groups;

use std::sync::Arc;

use engine::worker_pool::WorkerView;
use machinist::api::extensions::{Deployments, Operation, Worker, WorkerSpec};
use machinist::api::gardener::{Machine, MachineDeployment};
use machinist::api::openstack::worker::WorkerStatus;
use machinist::api::openstack::{Typed, given};
use machinist::cluster::{Lookup, Stored};

use super::pass::Pass;
use super::{Controller, Extension, Extensions, Outcome, access};
use crate::adapters::extensions::Problem;
use crate::adapters::extensions::worker::{self, Shared, ZonePlan};

impl Extension for Worker {
    type Details = Deployments;

    const LOOP_NAME: &'static str = "worker";
    const FINALIZER: &'static str = "extensions.gardener.cloud/worker";

    fn controller(extensions: &Extensions) -> &Controller<Self> {
        &extensions.workers
    }

    async fn reconcile(pass: &mut Pass<'_, Self>) -> Result<Outcome, Problem> {
        let spec = pass.spec.open::<WorkerSpec>()?;
        let cluster = pass.cluster()?;
        let before = WorkerStatus::decode("status.providerStatus", pass.status.provider_status.as_ref())?;
        let mut pools = pools::read(pass, &spec, &cluster, &before).await?;
        let infrastructure = access::infrastructure(pass, spec.infrastructure_provider_status.as_ref())?;
        let keystone = cluster.profile.keystone(pass.region());
        // Credentials that cannot be read are reported here, before any class is written with them.
        access::credentials(pass, &keystone).await?;

        // The server groups must exist before the plans are made, since their IDs go into the classes' names.
        let in_use = WorkerStatus {
            server_group_dependencies: server_groups::ensure(pass, &mut pools, &cluster, &before).await?,
            machine_images: worker::distinct_images(pools.iter().map(|pool| &pool.image)),
        };
        let shoot = &cluster.context.shoot;
        let namespace = pass.namespace().to_owned();
        let shared = Shared {
            cluster: given(&shoot.status.technical_id).unwrap_or(&namespace),
            namespace: &namespace,
            common: &spec.common,
            keystone: &keystone,
            infrastructure: &infrastructure,
            pod_ranges: shoot.pod_ranges(),
            hibernated: shoot.spec.hibernation.enabled,
        };
        let mut plans = Vec::new();
        for pool in &pools {
            plans.extend(ZonePlan::all(pool, &shared)?);
        }
        guard::check(pass, &plans, &shared)?;

        // The earlier images are remembered until the rollout is over, since the user may still roll back.
        let machine_images = worker::distinct_images(in_use.machine_images.iter().chain(&before.machine_images));
        pass.status.provider_status = Some(WorkerStatus { machine_images, ..in_use.clone() }.encode());
        let is_steady = apply_plans(pass, &plans, &shared).await?.is_steady();

        let deployments: Vec<_> = plans.iter().filter_map(|plan| deployment(pass, &plan.name)).collect();
        health::check(pass, &deployments).await?;
        if let Some(wait) = health::pending_rollouts(&deployments, is_steady) {
            return Ok(Outcome::Waiting(wait));
        }
        if let Some(wait) = apply::remove_all_but(pass, &plans).await? {
            return Ok(Outcome::Waiting(wait));
        }
        if pass.has_recorded_project() && !is_steady {
            let credentials = access::credentials(pass, &keystone).await?;
            let project = access::project(pass, credentials).await?;
            server_groups::prune(pass, &project, &in_use.server_group_dependencies).await?;
        }
        pass.status.provider_status = Some(in_use.encode());
        Ok(Outcome::Done { not_applied: worker::not_applied(&spec, &pools, &infrastructure) })
    }

    async fn delete(pass: &mut Pass<'_, Self>) -> Result<Outcome, Problem> {
        let cluster = pass.cluster().ok();
        let keystone = cluster.as_ref().map(|cluster| cluster.profile.keystone(pass.region())).unwrap_or_default();
        apply::refresh_credentials(pass).await?;
        // If the profile names no Keystone any more, the classes' Secrets keep the settings that they have.
        if !keystone.is_empty() {
            apply::refresh_keystone(pass, &keystone).await?;
        }
        // If the whole Shoot is deleted, no pod has anywhere to move to.
        if pass.cluster_context().is_ok_and(|context| context.shoot.metadata.deletion_timestamp.is_some()) {
            apply::skip_drains(pass).await?;
        }
        if let Some(wait) = apply::remove_all_but(pass, &[]).await? {
            return Ok(Outcome::Waiting(wait));
        }
        if pass.has_recorded_project()
            && let Some(project) = access::project_to_clean(pass).await?
        {
            server_groups::prune(pass, &project, &[]).await?;
        }
        Ok(Outcome::DONE)
    }
}

/// Writes the objects of all `plans`, lists the deployments in the status, and returns what had changed.
async fn apply_plans(
    pass: &mut Pass<'_, Worker>,
    plans: &[ZonePlan<'_>],
    shared: &Shared<'_>,
) -> Result<WorkerView, Problem> {
    if shared.hibernated {
        apply::skip_drains(pass).await?;
    }
    let mut view = WorkerView {
        has_succeeded: pass.status.is(Operation::SUCCEEDED),
        has_surplus: !surplus_deployments(pass, plans).is_empty(),
        has_written: false,
    };
    for plan in plans {
        if apply::write_zone(pass, plan).await? == apply::Write::Sent {
            view.has_written = true;
        }
    }
    apply::refresh_credentials(pass).await?;
    apply::refresh_keystone(pass, shared.keystone).await?;
    worker::report_deployments(&mut pass.status.details, plans, pass.is_requested, pass.now);
    Ok(view)
}

fn deployment(pass: &Pass<'_, Worker>, name: &str) -> Option<Arc<Stored<MachineDeployment>>> {
    pass.extensions.deployments.get(&pass.sibling(name))
}

/// Returns the Worker's deployments that none of the `plans` asks for.
fn surplus_deployments(pass: &Pass<'_, Worker>, plans: &[ZonePlan]) -> Vec<Arc<Stored<MachineDeployment>>> {
    let mut deployments = pass.owned(&pass.extensions.deployments);
    deployments.retain(|deployment| plans.iter().all(|plan| plan.name != deployment.name()));
    deployments
}

fn machines_of(pass: &Pass<'_, Worker>, class: &str) -> Vec<Arc<Stored<Machine>>> {
    pass.context.classes.gardener_machines.find(&Lookup::UsesClass(pass.sibling(class)))
}
