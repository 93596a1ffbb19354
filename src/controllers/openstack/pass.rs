//! One pass over an Infrastructure, a ControlPlane or a Worker: all that the three have in common.

use std::sync::Arc;

use engine::time::after;
use jiff::Timestamp;
use machinist::api::extensions::names::OPERATION;
use machinist::api::extensions::{Envelope, Status};
use machinist::api::openstack::unsupported;
use machinist::cluster::{Error, Indexed, Key, Requeue, Stored};
use serde_json::json;

use super::problem::Problem;
use super::report::Report;
use super::{Extensions, Loop};

pub trait Extension: Indexed<Spec = Envelope, Status = Status<<Self as Extension>::Details>> {
    type Details: Clone + Send + Sync;

    const CONTROLLER: &'static str;
    const FINALIZER: &'static str;

    fn of(extensions: &Extensions) -> &Loop<Self>;

    fn reconcile(pass: &mut Pass<Self>) -> impl Future<Output = Result<Outcome, Problem>> + Send;

    fn delete(pass: &mut Pass<Self>) -> impl Future<Output = Result<Outcome, Problem>> + Send;
}

pub enum Outcome {
    /// With the settings that have no effect here.
    Done { not_applied: Vec<String> },
    /// For something that we watch.
    Waiting(String),
    /// For something in the cloud.
    Polling(String),
}

impl Outcome {
    pub const DONE: Self = Self::Done { not_applied: Vec::new() };
}

pub struct Pass<K: Extension> {
    pub parent: Arc<Extensions>,
    pub object: Arc<Stored<K>>,
    pub spec: Envelope,
    /// The status to be. It is saved however the pass ends.
    pub status: Status<K::Details>,
    /// The spec has changed, or a reconciliation was asked for.
    pub is_asked: bool,
}

impl<K: Extension> Pass<K> {
    pub async fn reconcile(parent: Arc<Extensions>, key: Key) -> Result<Requeue, Error> {
        let Some(object) = K::of(&parent).cache.get(&key) else { return Ok(Requeue::OnChange) };
        let spec = match &object.spec {
            Ok(spec) if spec.is_ours() => spec.clone(),
            Ok(_) => return Ok(Requeue::OnChange),
            // It may be another provider's, so its status is not ours to write.
            Err(invalid) => {
                parent.context.events.warning(&object, "InvalidSpec", &invalid.to_string());
                return Ok(Requeue::OnChange);
            }
        };
        let is_asked =
            object.annotation(OPERATION) == Some("reconcile") || object.status.observed_generation != object.generation;
        let mut pass = Self { status: object.status.clone(), parent, object, spec, is_asked };
        let given_up = pass.surroundings().is_ok_and(|surroundings| surroundings.shoot.has_failed());
        if if pass.object.deleted { !pass.object.has_finalizer(K::FINALIZER) } else { given_up } {
            return Ok(Requeue::OnChange);
        }
        let fence = pass.parent.context.control.fence();
        let Ok(outcome) = fence.pass(pass.work()).await else { return Ok(Requeue::Backoff) };
        pass.conclude(outcome).await
    }

    async fn work(&mut self) -> Result<Outcome, Problem> {
        if let Some(operation) = self.object.annotation(OPERATION).filter(|operation| *operation != "reconcile") {
            let feature = if ["migrate", "restore", "wait-for-state"].contains(&operation) {
                "migration"
            } else {
                "this operation"
            };
            return Err(unsupported(format!("annotation {OPERATION}: {operation}"), feature).into());
        }
        let cache = K::of(&self.parent).cache.clone();
        if !self.object.deleted {
            self.object = cache.set_finalizer(&self.object, K::FINALIZER, true).await?;
        }
        // The status first: whoever sees the annotation go must not find the last operation's success.
        if self.is_asked {
            Report::Begun.apply(&mut self.status, self.object.deleted, Timestamp::now());
            self.save().await?;
        }
        if self.object.annotation(OPERATION).is_some() {
            self.object = cache.patch(&self.object, json!({"metadata": {"annotations": {OPERATION: null}}})).await?;
        }
        if self.object.deleted { K::delete(self).await } else { K::reconcile(self).await }
    }

    async fn conclude(mut self, outcome: Result<Outcome, Problem>) -> Result<Requeue, Error> {
        let (now, parent) = (Timestamp::now(), self.parent.clone());
        let (events, resync) = (&parent.context.events, Requeue::At(after(now, parent.resync)));
        let success;
        let (report, next) = match &outcome {
            Ok(Outcome::Done { .. }) if self.object.deleted => {
                K::of(&parent).cache.set_finalizer(&self.object, K::FINALIZER, false).await?;
                tracing::info!("all that was made for it is gone");
                return Ok(Requeue::OnChange);
            }
            Ok(Outcome::Done { not_applied }) if not_applied.is_empty() => (Report::Succeeded("Reconciled"), resync),
            Ok(Outcome::Done { not_applied }) => {
                success = format!("Reconciled. These settings have no effect here: {}", not_applied.join(", "));
                (Report::Succeeded(&success), resync)
            }
            Ok(Outcome::Waiting(what)) => (Report::Waiting(what), resync),
            Ok(Outcome::Polling(what)) => (Report::Waiting(what), Requeue::Backoff),
            Err(Problem::Reported { message, code }) => (Report::Failed { message, code }, Requeue::Backoff),
            Err(Problem::Interrupted(error)) => return Err(error.clone()),
        };
        let before = self.status.last_operation.clone();
        report.apply(&mut self.status, self.object.deleted, now);
        self.status.observed_generation = self.object.generation;
        let is_news = before != self.status.last_operation;
        self.save().await?;
        match (&outcome, report) {
            (_, Report::Failed { message, .. }) if is_news => events.warning(&self.object, "Failed", message),
            (Ok(Outcome::Done { not_applied }), Report::Succeeded(how)) if is_news && !not_applied.is_empty() => {
                events.warning(&self.object, "NotApplied", how);
            }
            _ => {}
        }
        Ok(next)
    }

    pub async fn save(&mut self) -> Result<(), Error> {
        self.object = K::of(&self.parent).cache.set_status(&self.object, &self.status).await?;
        self.status = self.object.status.clone();
        Ok(())
    }
}
