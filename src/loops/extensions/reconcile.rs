//! One reconcile of an Infrastructure, a ControlPlane or a Worker, as far as the three kinds are alike.

use std::sync::Arc;

use engine::Reason;
use engine::extension::{self, Action, ObjectView};
use engine::time::after;
use jiff::Timestamp;
use machinist::api::extensions::names::OPERATION;
use machinist::api::openstack::unsupported;
use machinist::cluster::{Error, Key, Requeue};

use super::pass::{Pass, RECONCILE};
use super::{Extension, Extensions, Outcome};
use crate::adapters::extensions::{Problem, Report};

/// The values of the operation annotation with which Gardener moves a control plane to another seed.
const MIGRATION_OPERATIONS: [&str; 3] = ["migrate", "restore", "wait-for-state"];

pub async fn reconcile<K: Extension>(extensions: Arc<Extensions>, key: Key) -> Result<Requeue, Error> {
    let now = Timestamp::now();
    let Some(mut pass) = observe::<K>(&extensions, &key, now) else { return Ok(Requeue::OnChange) };

    let action = extension::action(ObjectView {
        is_deleted: pass.object.deleted,
        has_finalizer: pass.object.has_finalizer(K::FINALIZER),
        shoot_has_failed: pass.cluster_context().is_ok_and(|context| context.shoot.has_failed()),
    });
    if action == Action::Skip {
        return Ok(Requeue::OnChange);
    }

    // The work also writes to the cloud, so all of it runs behind the fence.
    let fence = extensions.context.control.fence();
    let Ok(outcome) = fence.pass(apply(&mut pass, action)).await else { return Ok(Requeue::Backoff) };
    conclude(&mut pass, outcome).await
}

/// Begins a pass, unless the object is gone or is not known to be ours.
fn observe<'a, K: Extension>(extensions: &'a Extensions, key: &Key, now: Timestamp) -> Option<Pass<'a, K>> {
    let object = K::controller(extensions).cache.get(key)?;
    match &object.spec {
        Ok(spec) if spec.is_ours() => Some(Pass::new(extensions, object.clone(), spec.clone(), now)),
        Ok(_) => None,
        // An unreadable object may be another provider's, so we must not write its status.
        Err(invalid) => {
            extensions.context.events.warning(&object, Reason::InvalidSpec, &invalid.to_string());
            None
        }
    }
}

async fn apply<K: Extension>(pass: &mut Pass<'_, K>, action: Action) -> Result<Outcome, Problem> {
    if let Some(operation) = pass.object.annotation(OPERATION)
        && operation != RECONCILE
    {
        let feature = if MIGRATION_OPERATIONS.contains(&operation) { "migration" } else { "this operation" };
        return Err(unsupported(format!("annotation {OPERATION}: {operation}"), feature).into());
    }
    if action == Action::Reconcile {
        pass.object = pass.cache().set_finalizer(&pass.object, K::FINALIZER, true).await?;
    }
    // The status is written first, so that whoever sees the annotation go does not find the last operation's success.
    if pass.is_requested {
        Report::Begun.apply(&mut pass.status, pass.object.deleted, pass.now);
        pass.write_status().await?;
    }
    pass.object = pass.cache().annotate(&pass.object, OPERATION, None).await?;

    // The writes above may have returned a newer object than the one that the action was decided on.
    if pass.object.deleted { K::delete(pass).await } else { K::reconcile(pass).await }
}

/// Reports the `outcome`, or releases an object whose deletion is done, and returns when to reconcile again.
async fn conclude<K: Extension>(pass: &mut Pass<'_, K>, outcome: Result<Outcome, Problem>) -> Result<Requeue, Error> {
    let resync = Requeue::At(after(pass.now, pass.context.settings.openstack_resync));
    match outcome {
        Ok(Outcome::Done { .. }) if pass.object.deleted => {
            pass.cache().set_finalizer(&pass.object, K::FINALIZER, false).await?;
            tracing::info!("all that was made for it is gone");
            Ok(Requeue::OnChange)
        }
        Ok(Outcome::Done { not_applied }) if not_applied.is_empty() => {
            write_report(pass, Report::Succeeded("Reconciled"), None).await?;
            Ok(resync)
        }
        Ok(Outcome::Done { not_applied }) => {
            let message = format!("Reconciled. These settings have no effect here: {}", not_applied.join(", "));
            write_report(pass, Report::Succeeded(&message), Some("NotApplied")).await?;
            Ok(resync)
        }
        Ok(Outcome::Waiting(what)) => {
            write_report(pass, Report::Waiting(&what), None).await?;
            Ok(resync)
        }
        Ok(Outcome::Polling(what)) => {
            write_report(pass, Report::Waiting(&what), None).await?;
            Ok(Requeue::Backoff)
        }
        Err(Problem::Reported { message, code }) => {
            write_report(pass, Report::Failed { message: &message, code }, Some(Reason::Failed.as_str())).await?;
            Ok(Requeue::Backoff)
        }
        Err(Problem::Interrupted(error)) => Err(error),
    }
}

/// Writes the `report` to the status. A report that is new and has a `warning_reason` is also recorded as an event.
async fn write_report<K: Extension>(
    pass: &mut Pass<'_, K>,
    report: Report<'_>,
    warning_reason: Option<&str>,
) -> Result<(), Error> {
    let before = pass.status.last_operation.clone();
    report.apply(&mut pass.status, pass.object.deleted, pass.now);
    pass.status.observed_generation = pass.object.generation;
    let after = pass.status.last_operation.clone();
    pass.write_status().await?;
    if after != before
        && let Some(operation) = after
        && let Some(reason) = warning_reason
    {
        pass.context.events.warning(&pass.object, reason, &operation.description);
    }
    Ok(())
}
