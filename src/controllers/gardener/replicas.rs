//! Telling a `replicas` that an apply has left out from the zero that a Go client leaves out.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use engine::rollout::omitted::{Apply, Omission};
use machinist::api::autoscaler::Sizes;
use machinist::api::gardener::{MachineDeployment, MachineSet, names};
use machinist::cluster::{Cache, Error, Stored};
use parking_lot::Mutex;
use serde_json::json;

use super::Gardener;
use crate::controllers::family::ownership::Parent;

#[derive(Clone, Copy)]
enum Seen {
    /// It had `replicas` after this apply, which we have known of since then.
    Sized(Apply, Instant),
    /// The first verdict stands, since time alone would change it.
    Omitted { means_zero: bool },
}

/// By the uid of a deployment or a set that manifests are applied to. Without it, a size is kept.
#[derive(Default)]
pub struct Omissions(Mutex<HashMap<Arc<str>, Seen>>);

impl Omissions {
    pub fn follow<P: Parent>(self: &Arc<Self>, parents: &Cache<Stored<P>>) {
        let this = self.clone();
        parents.subscribe(move |change| {
            let mut seen = this.0.lock();
            let Some(parent) = &change.new else {
                return change.versions().for_each(|gone| _ = seen.remove(&gone.id.uid));
            };
            let is_sized = parent.spec.as_ref().is_ok_and(|spec| P::replicas(spec).is_some());
            let Some(apply) = parent.writers.last_apply.filter(|_| is_sized) else { return };
            if !matches!(seen.get(&parent.id.uid), Some(Seen::Sized(known, _)) if *known == apply) {
                seen.insert(parent.id.uid.clone(), Seen::Sized(apply, Instant::now()));
            }
        });
    }

    /// Whether the object has no `replicas`, and that does not mean 0.
    fn is_left_out<P: Parent>(&self, parent: &Stored<P>) -> bool {
        if !parent.spec.as_ref().is_ok_and(|spec| P::replicas(spec).is_none()) {
            return false;
        }
        let mut seen = self.0.lock();
        let before = match seen.get(&parent.id.uid) {
            // It is a manifest that is being previewed.
            _ if parent.id.is_assumed() => return true,
            Some(Seen::Omitted { means_zero }) if parent.writers.last_apply.is_some() => return !means_zero,
            Some(Seen::Sized(apply, since)) => Some((*apply, since.elapsed())),
            _ => None,
        };
        let names_machines = parent.annotation(names::TRIGGER_DELETION).is_some();
        let means_zero = Omission { last_apply: parent.writers.last_apply, before, names_machines }.means_zero();
        seen.extend(parent.writers.last_apply.map(|_| (parent.id.uid.clone(), Seen::Omitted { means_zero })));
        !means_zero
    }
}

impl Gardener {
    /// Whether the deployment is to get back the size that it had.
    pub(super) fn has_lost_replicas(&self, deployment: &Stored<MachineDeployment>) -> bool {
        let may_not_be_empty = self.context.autoscales
            && deployment.spec.as_ref().is_ok_and(|spec| spec.replicas.is_none())
            && Sizes::annotated(&deployment.annotations).map_or(true, |sizes| sizes.is_some_and(|sizes| sizes.min > 0));
        may_not_be_empty
            || (self.omissions.is_left_out(deployment) && self.families.former_replicas(deployment) > Some(0))
    }

    /// Gives a set without a deployment back the size that an apply has taken from it.
    pub(super) async fn restore_replicas(
        &self,
        set: Arc<Stored<MachineSet>>,
    ) -> Result<Arc<Stored<MachineSet>>, Error> {
        if set.controller().is_some() || !self.omissions.is_left_out(&set) {
            return Ok(set);
        }
        match self.machines.find(&set.children()).iter().filter(|machine| !machine.deleted).count() {
            0 => Ok(set),
            size => self.sets.patch(&set, json!({"spec": {"replicas": size}})).await,
        }
    }
}
