//! A NodeClass and a NodeOverlay as the model sees them.

use engine::lifecycle::Trouble;
use engine::schedule::resources::price;
use engine::schedule::{InstanceType, overlay};
use engine::{Reason, count};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::condition::{Condition, READY};
use machinist::api::karpenter::names::CAPACITY_TYPE;
use machinist::api::karpenter::v1::InstanceTypeSummary;
use machinist::api::labels::{ARCHITECTURE, ZONE};
use machinist::api::{Invalid, quantities};
use machinist::cloud::catalogue::Catalogue;
use machinist::cluster::{Key, patch};
use serde_json::Value;

use super::pool_status::{VALIDATION_SUCCEEDED, outcome};
use super::{Class, Overlay};
use crate::fleet::Object;
use crate::fleet::pool::{NodeClass, NodeOverlay};

/// A public cloud has a thousand types, which would be too much to read and to store.
const MAX_LISTED_TYPES: usize = 200;

impl Object for Class {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }
}

impl NodeClass for Class {
    fn vm_class(&self) -> Result<Key, &Invalid> {
        self.wire.spec.as_ref().map(|spec| self.api.vm_class(self.name(), spec))
    }

    fn readiness(&self) -> Option<Result<(), (Trouble, Option<Timestamp>)>> {
        let ready =
            self.wire.status.conditions.get(READY).filter(|ready| ready.observed_generation == self.generation)?;
        let (reason, message) = ready.reason_and_message();
        Some(if ready.status == "True" {
            Ok(())
        } else {
            Err((Trouble::new(Reason::stored(reason), message), ready.since()))
        })
    }

    fn status_patch(&self, found: Result<&Catalogue, &Trouble>) -> Option<Value> {
        let before = &self.wire.status;
        let mut status = before.clone();
        // The types stay in sight while the driver is down.
        if let Ok(catalogue) = found {
            let cheapest_first = catalogue.types.iter().sorted_by_key(|each| (lowest_price(each), &each.name));
            status.instance_types = cheapest_first.take(MAX_LISTED_TYPES).map(summary).collect();
            status.instance_type_count = Some(count(catalogue.types.iter()));
        }
        status.conditions.set(outcome(READY, found.err()));
        status.conditions.standardize(self.generation);
        patch::between(before, &status)
    }
}

fn lowest_price(instance_type: &InstanceType) -> u64 {
    instance_type.offerings.iter().map(|offering| offering.price).min().unwrap_or(0)
}

fn summary(instance_type: &InstanceType) -> InstanceTypeSummary {
    let offered = |key| {
        let values = instance_type.offerings.iter().filter_map(|offering| offering.labels.get(key).cloned());
        values.sorted().dedup().collect()
    };
    InstanceTypeSummary {
        name: instance_type.name.clone(),
        architecture: instance_type.labels.get(ARCHITECTURE).cloned().unwrap_or_default(),
        capacity: quantities(&instance_type.capacity),
        zones: offered(ZONE),
        capacity_types: offered(CAPACITY_TYPE),
        price: price(lowest_price(instance_type)),
    }
}

impl Object for Overlay {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }
}

impl NodeOverlay for Overlay {
    fn overlay(&self) -> Result<overlay::Overlay, Invalid> {
        self.wire.spec.as_ref().map_err(Clone::clone)?.read(self.name())
    }

    fn status_patch(&self, problem: Option<&Trouble>) -> Option<Value> {
        let before = &self.wire.status;
        let mut status = before.clone();
        for kind in [VALIDATION_SUCCEEDED, READY] {
            status.conditions.set(match problem.filter(|problem| problem.reason == Reason::InvalidSpec) {
                Some(invalid) => Condition::new(kind, "False", "RuntimeValidation", &invalid.message),
                None => outcome(kind, problem),
            });
        }
        status.conditions.standardize(self.generation);
        patch::between(before, &status)
    }
}
