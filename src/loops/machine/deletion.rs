//! Finding out why a machine was deleted, and the last steps of its deletion. The engine decides their order.

use engine::Reason;
use engine::keep::Removal;
use engine::lifecycle::deletion::{NodeDeletion, node_deletion};
use engine::lifecycle::{Cascade, DeletionGuard, Note, Stage, WATCH_FALLBACK};
use engine::time::after;
use machinist::api::names::PROTECT;
use machinist::api::removal::DELETED_BY;
use machinist::api::state::DeletedBy;
use machinist::cluster::{Error, Requeue};

use super::pass::Pass;
use super::steps::Flow;
use super::{node, observe, vm};
use crate::fleet::machine::Deletion;

/// Finds out who deleted the machine, and what it was deleted along with.
pub async fn trace(pass: &mut Pass<'_>) -> Result<(), Error> {
    let api = pass.api;
    let progress = pass.progress();
    let is_under_way =
        progress.stage == Stage::Deleting || (progress.stage == Stage::Draining && progress.held_since.is_none());
    // A Machine's deletion may reach us before its owner's, so the owner is read live until the drain has begun.
    if !is_under_way && api.removal_of(&*pass.machine) == Removal::MachineDeletion {
        api.refresh_owner(&*pass.machine).await?;
    }
    pass.deletion.removal = api.removal_of(&*pass.machine);
    let cascade = if is_under_way { None } else { find_cascade(pass).await? };
    pass.deletion.guard = guard(pass, cascade).await?;
    if !pass.has_finalizer() {
        return Ok(());
    }
    pass.deletion.cluster_is_deleted = pass.machine.is_cluster_deleted().await?;

    // The finding is stored, since an owner that is later deleted with `--cascade=orphan` takes the evidence with it.
    let may_be_restored =
        matches!(pass.deletion.guard, DeletionGuard::Protected { .. } | DeletionGuard::DeletedWith(_));
    let has_vm = pass.machine.observed().provider_id.is_some() && progress.stage != Stage::Deleting;
    let is_marked = pass.machine.state().deleted_by.is_some_and(DeletedBy::is_voluntary);
    if pass.deletion.removal == Removal::Replacement && has_vm && !may_be_restored && !is_marked {
        pass.annotate(DELETED_BY, Some(DeletedBy::Manager.into())).await?;
    }
    Ok(())
}

async fn find_cascade(pass: &Pass<'_>) -> Result<Option<Cascade>, Error> {
    let machine = &pass.machine;
    let is_released = machine.annotation(PROTECT).is_some() && !machine.is_marked(PROTECT);
    if is_released || !pass.has_finalizer() {
        return Ok(None);
    }
    let crds = pass.api.machine_kind.crds;
    // A provider's object goes with the namespace and takes the VM along, so keeping the Machine would keep nothing.
    let namespace = Some(&machine.key().namespace).filter(|_| machine.external_provider().is_none());
    let found = pass.machine_loop.cascades.find(pass.context, namespace, crds).await?;
    // Installing the owner's CRD again must not finish what its deletion began.
    let remembered =
        crds.last().copied().map(Cascade::Crd).filter(|_| machine.observed().is_held_for(Reason::CrdDeleted));
    Ok(found.or(remembered))
}

async fn guard(pass: &Pass<'_>, cascade: Option<Cascade>) -> Result<DeletionGuard, Error> {
    let Some((caches, mut deployment)) = pass.api.deployments.as_ref().zip(pass.api.deployment_of(&*pass.machine))
    else {
        return Ok(cascade.map_or(DeletionGuard::NoDeployment, DeletionGuard::DeletedWith));
    };
    // The Machine's deletion may have reached us before that of its deployment.
    if deployment.is_protected() && !deployment.deleted {
        deployment = caches.deployments.refresh(deployment.key()).await?.unwrap_or(deployment);
    }
    if deployment.is_protected() && (deployment.deleted || cascade.is_some()) {
        return Ok(DeletionGuard::Protected { deployment: deployment.name().into() });
    }
    // Someone who takes the protection off a deployment that is being kept means its VMs to go.
    let was_protected = pass.machine.observed().is_held_for(Reason::Protected);
    Ok(cascade.filter(|_| !was_protected).map_or(DeletionGuard::Unprotected, DeletionGuard::DeletedWith))
}

/// Deletes the VM, the bootstrap object and the Node, and then lets the machine go.
pub async fn delete(pass: &mut Pass<'_>) -> Result<Flow, Error> {
    let vm = vm::provider(pass).delete().await?;
    if let Some(flow) = await_deletion(pass, vm).await? {
        return Ok(flow);
    }
    if let Some(flow) = delete_bootstrap_object(pass).await? {
        return Ok(flow);
    }
    let timeout = pass.desired.node_deletion_timeout;
    match node_deletion(&observe::machine_view(pass), timeout, pass.now) {
        NodeDeletion::Skip => {}
        NodeDeletion::Wait(until) => return Ok(Flow::Stop(Requeue::At(until))),
        NodeDeletion::Delete { may_be_left } => match node::delete(pass).await {
            Err(error) if may_be_left => pass.warn("FailedDeleteNode", &error.to_string()),
            // Reporting the error would hold the machine, and so stop the clock of the timeout.
            Err(error) if timeout.is_some() && error.is_permanent() => return Ok(Flow::Stop(Requeue::Backoff)),
            outcome => outcome?,
        },
    }
    remove_finalizer(pass).await
}

pub async fn delete_without_vm(pass: &mut Pass<'_>) -> Result<Flow, Error> {
    match delete_bootstrap_object(pass).await? {
        Some(flow) => Ok(flow),
        None => remove_finalizer(pass).await,
    }
}

async fn delete_bootstrap_object(pass: &mut Pass<'_>) -> Result<Option<Flow>, Error> {
    let Some(bootstrap) = pass.machine.bootstrap_provider() else { return Ok(None) };
    let deletion = bootstrap.delete().await?;
    await_deletion(pass, deletion).await
}

/// Returns how the pass goes on, or `None` if the `deletion` is done.
async fn await_deletion(pass: &mut Pass<'_>, deletion: Deletion) -> Result<Option<Flow>, Error> {
    let requeue_at = match deletion {
        Deletion::Done => return Ok(None),
        Deletion::Requested => return Ok(Some(Flow::Stop(Requeue::NOW))),
        Deletion::Failed(view) => {
            pass.vm = view;
            return Ok(Some(Flow::Again));
        }
        Deletion::Awaited => after(pass.now, WATCH_FALLBACK),
        Deletion::Unfinished(driver_state) => {
            pass.report.driver_state = driver_state.or(pass.report.driver_state.take());
            pass.progress().next_poll(pass.now)
        }
    };
    pass.write_progress(Stage::Deleting, Note::DeletingVm).await?;
    Ok(Some(Flow::Stop(Requeue::At(requeue_at))))
}

async fn remove_finalizer(pass: &Pass<'_>) -> Result<Flow, Error> {
    pass.api.machines.set_finalizer(&pass.machine, pass.api.machine_kind.finalizer, false).await?;
    tracing::info!("the machine is gone");
    Ok(Flow::Stop(Requeue::OnChange))
}
