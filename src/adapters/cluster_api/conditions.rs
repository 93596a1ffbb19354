//! The conditions of v1beta2 that several kinds have. Each has a reason, whatever its status.

use itertools::Itertools;
use machinist::api::cluster_api::{Condition, Conditions, CrdSchema, Gate, READY, Severity, VersionCount};
use machinist::cluster::Meta;

use super::CapiMachine;

pub const AVAILABLE: &str = "Available";
pub const DELETING: &str = "Deleting";
pub const INFRASTRUCTURE_READY: &str = "InfrastructureReady";
pub const OWNER_REMEDIATED: &str = "OwnerRemediated";
pub const PAUSED: &str = "Paused";
pub const UP_TO_DATE: &str = "UpToDate";
/// Ours, on a set or a deployment that cannot get on by itself.
pub const REPLICA_FAILURE: &str = "ReplicaFailure";

pub const NOT_READY: &str = "NotReady";
pub const DOES_NOT_EXIST: &str = "ObjectDoesNotExist";
/// A summary names this many Machines.
const MAX_NAMED: usize = 3;

/// Returns a condition whose reason is its type if it `holds`, and otherwise `Not` and its type.
pub fn flag(kind: &str, holds: bool, message: &str) -> Condition {
    if holds {
        Condition::new(kind, "True", kind, message)
    } else {
        Condition::new(kind, "False", &format!("Not{kind}"), "")
    }
}

/// Returns a condition that is True unless there is a `problem`, with the reasons of [`flag`].
pub fn unless(kind: &str, problem: Option<&str>) -> Condition {
    match problem {
        None => flag(kind, true, ""),
        Some(message) => Condition::fails(kind, Severity::Info, &format!("Not{kind}"), message),
    }
}

pub fn ready(kind: &str) -> Condition {
    Condition::new(kind, "True", READY, "")
}

/// Returns a provider's word if upstream's CRDs accept it as a reason, and otherwise the `fallback`.
pub fn valid_reason<'a>(given: &'a str, fallback: &'a str) -> &'a str {
    let is_word = given.starts_with(|first: char| first.is_ascii_alphabetic())
        && given.chars().all(|each| each.is_ascii_alphanumeric() || each == '_');
    if is_word { given } else { fallback }
}

/// Returns a condition's message, or its reason if it has none.
pub fn cause(condition: &Condition) -> &str {
    let (reason, message) = condition.reason_and_message();
    if message.is_empty() { reason } else { message }
}

/// Returns a line for each of the `required` conditions that is there and not True, and for each gate that is closed.
pub fn unmet(conditions: &Conditions, required: &[&str], gates: &[Gate]) -> Vec<String> {
    let line = |condition: &Condition| format!("* {}: {}", condition.r#type, cause(condition));
    let failing = required.iter().filter_map(|kind| conditions.get(kind)).filter(|found| found.status != "True");
    let closed = gates.iter().filter(|gate| !conditions.is(&gate.condition_type, gate.wanted_status()));
    let closed = closed.map(|gate| {
        let unreported = || format!("* {}: Condition not yet reported", gate.condition_type);
        conditions.get(&gate.condition_type).map_or_else(unreported, line)
    });
    failing.map(line).chain(closed).collect()
}

/// Returns the `conditions` of an `object` that is paused for this `reason`.
pub fn paused(conditions: &Conditions, object: &Meta, schema: CrdSchema, reason: &str) -> Conditions {
    let mut conditions = conditions.clone();
    conditions.set(flag(PAUSED, true, reason));
    schema.conform(&mut conditions, object.generation, &[]);
    conditions
}

/// The Machines of a set, a deployment or a Cluster.
pub struct Members<'a> {
    pub machines: Vec<&'a CapiMachine>,
    pub wanted: u32,
}

impl Members<'_> {
    pub fn count(&self, kind: &str) -> u32 {
        engine::count(self.machines.iter().filter(|machine| machine.wire.status.conditions.is(kind, "True")))
    }

    /// Sets the conditions that sum the Machines up. The `prefix` goes before the types that begin with `Machines`.
    pub fn summarise(&self, conditions: &mut Conditions, prefix: &str) {
        let (wanted, all) = (self.wanted, engine::count(self.machines.iter()));
        conditions.set(flag("ScalingUp", all < wanted, &format!("Scaling up from {all} to {wanted} replicas")));
        conditions.set(flag("ScalingDown", all > wanted, &format!("Scaling down from {all} to {wanted} replicas")));
        let unhealthy = self.names(|machine| machine.is(OWNER_REMEDIATED, "False"));
        conditions.set(flag("Remediating", unhealthy.is_some(), &unhealthy.unwrap_or_default()));
        for (kind, lacking) in [
            (READY, self.names(|machine| !machine.is(READY, "True"))),
            // A Machine without a deployment has no such condition.
            (UP_TO_DATE, self.names(|machine| machine.is(UP_TO_DATE, "False"))),
        ] {
            let summary = match lacking {
                None if all == 0 => Condition::new(kind, "True", "NoReplicas", ""),
                lacking => unless(kind, lacking.as_deref()),
            };
            conditions.set(summary.renamed(&format!("{prefix}Machines{kind}")));
        }
    }

    /// Names the Machines whose conditions are as `picks` says, if there are any.
    fn names(&self, picks: impl Fn(&Conditions) -> bool) -> Option<String> {
        let picked = self.machines.iter().filter(|machine| picks(&machine.wire.status.conditions));
        let names = picked.map(|machine| machine.name()).collect_vec();
        match &names[..] {
            [] => None,
            [only] => Some(format!("Machine {only}")),
            _ if names.len() <= MAX_NAMED => Some(format!("Machines {}", names.join(", "))),
            _ => Some(format!("Machines {} and {} more", names[..MAX_NAMED].join(", "), names.len() - MAX_NAMED)),
        }
    }

    /// Returns how many Machines run each version of the kubelet.
    pub fn versions(&self) -> Vec<VersionCount> {
        let counts = self.machines.iter().filter_map(|machine| machine.wire.status.kubelet_version()).counts();
        let entry = |(version, count): (&str, usize)| VersionCount {
            version: version.into(),
            replicas: count.try_into().unwrap_or(u32::MAX),
        };
        counts.into_iter().sorted().map(entry).collect()
    }
}
