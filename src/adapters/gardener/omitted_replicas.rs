//! Telling a `replicas` that an apply has left out from the zero that a Go client leaves out.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use engine::rollout::omitted::{Apply, Omission};
use machinist::api::gardener::names;
use machinist::cluster::{Cache, Indexed, Meta, Stored};
use parking_lot::Mutex;

#[derive(Clone, Copy)]
enum Seen {
    /// The object had `replicas` after this apply, which we have known of since that instant.
    WithReplicas(Apply, Instant),
    /// The first answer is kept, since time alone would change it.
    Omitted { means_zero: bool },
}

/// What was last seen of each deployment and set that manifests are applied to, by its uid.
///
/// Where nothing is known of an object, it keeps its size.
#[derive(Default)]
pub struct Omissions(Mutex<HashMap<Arc<str>, Seen>>);

impl Omissions {
    pub fn watch<K: Indexed>(self: &Arc<Self>, cache: &Cache<Stored<K>>, replicas: fn(&K::Spec) -> Option<u32>) {
        let this = self.clone();
        cache.subscribe(move |change| {
            let mut seen = this.0.lock();
            let Some(object) = &change.new else {
                seen.remove(&change.latest().id.uid);
                return;
            };
            let has_replicas = object.spec.as_ref().is_ok_and(|spec| replicas(spec).is_some());
            let Some(apply) = object.writers.last_apply.filter(|_| has_replicas) else { return };
            if !matches!(seen.get(&object.id.uid), Some(Seen::WithReplicas(known, _)) if *known == apply) {
                seen.insert(object.id.uid.clone(), Seen::WithReplicas(apply, Instant::now()));
            }
        });
    }

    /// Whether an `object` without `replicas` asks for zero machines.
    pub fn means_zero(&self, object: &Meta) -> bool {
        // An assumed object is a manifest that is being previewed.
        if object.id.is_assumed() {
            return false;
        }
        let last_apply = object.writers.last_apply;
        let mut seen = self.0.lock();
        let before = match seen.get(&object.id.uid) {
            Some(Seen::Omitted { means_zero }) if last_apply.is_some() => return *means_zero,
            Some(Seen::WithReplicas(apply, since)) => Some((*apply, since.elapsed())),
            _ => None,
        };
        let names_machines = object.annotation(names::TRIGGER_DELETION).is_some();
        let means_zero = Omission { last_apply, before, names_machines }.means_zero();
        if last_apply.is_some() {
            seen.insert(object.id.uid.clone(), Seen::Omitted { means_zero });
        }
        means_zero
    }
}
