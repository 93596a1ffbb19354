//! Writing a NodePool's status.

use std::sync::Arc;

use engine::Reason;
use engine::lifecycle::{Stage, Trouble};
use engine::schedule::resources::{CPU, MEMORY, NODES, PODS, STORAGE};
use machinist::api::condition::{Condition, Conditions, READY};
use machinist::api::karpenter::v1::NodePoolStatus;
use machinist::api::quantities_with;
use machinist::cluster::Key;

use super::claim_status::MILESTONES;
use super::{NodePools, Pool};
use crate::adapters::karpenter::{pool, stages};
use crate::fleet::pool::{ProvisionerReport, launch_failure_reason};

pub const VALIDATION_SUCCEEDED: &str = "ValidationSucceeded";
const NODE_CLASS_READY: &str = "NodeClassReady";
const REGISTRATION_HEALTHY: &str = "NodeRegistrationHealthy";

/// Returns a condition that is True unless there is a `problem`.
pub fn outcome(kind: &str, problem: Option<&Trouble>) -> Condition {
    match problem {
        Some(trouble) => Condition::new(kind, "False", trouble.reason.as_str(), &trouble.message),
        None => Condition::new(kind, "True", kind, ""),
    }
}

fn unknown(kind: &str) -> Condition {
    Condition::new(kind, "Unknown", "AwaitingReconciliation", "")
}

/// Notes how each launch ends. A claim that never joins is gone before its pool's status is written.
pub fn watch_registrations(api: &Arc<NodePools>) {
    let this = api.clone();
    api.claims.subscribe(move |change| {
        let (Some(old), Some(new)) = (&change.old, &change.new) else { return };
        let Some(pool) = new.node_pool_name().filter(|_| old.status.node_name.is_none() && !new.is_foreign) else {
            return;
        };
        let conditions = &new.status.conditions;
        if new.status.node_name.is_some() {
            this.registrations.lock().insert(pool.into(), Ok(()));
        } else if stages::stage(conditions) == Stage::Failed {
            let message = format!("{}: {}", new.title(), MILESTONES.message(conditions).unwrap_or_default());
            this.registrations.lock().insert(pool.into(), Err(message));
        }
    });
    let this = api.clone();
    api.pools.subscribe(move |change| {
        let is_stored = |registration: &Result<(), String>| {
            let status = if registration.is_ok() { "True" } else { "False" };
            change.new.as_ref().is_none_or(|pool| pool.status.conditions.is(REGISTRATION_HEALTHY, status))
        };
        this.registrations
            .lock()
            .retain(|pool, registration| pool != change.latest().name() || !is_stored(registration));
    });
}

pub fn updated(pool: &Pool, report: &ProvisionerReport) -> NodePoolStatus {
    let mut status = pool.wire.status.clone();
    status.nodes = report.machines;
    status.resources = quantities_with(&report.usage, &[CPU, MEMORY, PODS, STORAGE, NODES]);
    let class = pool.wire.spec.as_ref().ok().map(|spec| Key::global(&spec.template.spec.node_class_ref.name));
    status.node_class_observed_generation = class.and_then(|class| pool.api.classes.get(&class)?.generation);

    report_readiness(&mut status.conditions, pool, report);
    let is_same_class = status.node_class_observed_generation == pool.wire.status.node_class_observed_generation;
    let stored = status.conditions.get(REGISTRATION_HEALTHY).cloned();
    let stored = stored.filter(|stored| is_same_class && stored.observed_generation == pool.generation);
    let registration = match (pool.api.registrations.lock().get(pool.name()), &report.last_launch_failure, stored) {
        (Some(Ok(())), ..) => outcome(REGISTRATION_HEALTHY, None),
        (Some(Err(message)), ..) => Condition::new(REGISTRATION_HEALTHY, "False", "RegistrationFailed", message),
        (None, _, Some(stored)) if stored.status != "Unknown" => stored,
        (None, Some(trouble), _) => {
            Condition::new(REGISTRATION_HEALTHY, "False", launch_failure_reason(trouble).as_str(), &trouble.message)
        }
        (None, None, _) => unknown(REGISTRATION_HEALTHY),
    };
    status.conditions.set(registration);
    pool::report_problems(&mut status.conditions, report);
    status.conditions.standardize(pool.generation);
    status
}

fn report_readiness(conditions: &mut Conditions, pool: &Pool, report: &ProvisionerReport) {
    if let Err(invalid) = &pool.wire.spec {
        for kind in [VALIDATION_SUCCEEDED, READY] {
            conditions.set(Condition::new(kind, "False", "NodePoolValidationFailed", &invalid.to_string()));
        }
        conditions.set(unknown(NODE_CLASS_READY));
        return;
    }
    conditions.set(outcome(VALIDATION_SUCCEEDED, None));
    let Some(ready) = &report.ready else {
        // The driver is yet to answer. A manager that has just started leaves what the last one found.
        for kind in [NODE_CLASS_READY, READY] {
            if conditions.get(kind).is_none_or(|stored| stored.observed_generation != pool.generation) {
                conditions.set(unknown(kind));
            }
        }
        return;
    };
    let problem = ready.as_ref().err();
    conditions.set(outcome(NODE_CLASS_READY, problem.filter(|trouble| trouble.reason != Reason::Unsatisfiable)));
    conditions.set(outcome(READY, problem));
}
