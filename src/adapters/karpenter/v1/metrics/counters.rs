//! What has happened to claims and pods since the manager began to lead, as their changes show it.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::sync::Arc;

use engine::Reason;
use engine::disrupt::DisruptionReason;
use engine::keep::Phase;
use engine::lifecycle::Stage;
use engine::time::between;
use jiff::Timestamp;
use machinist::api::karpenter::names::{CAPACITY_TYPE, NODE_POOL};
use machinist::api::karpenter::v1::NodeClaim;
use machinist::api::labels::ZONE;
use machinist::api::state::{Command, DeletedBy};
use machinist::cloud::protocol::ON_DEMAND;
use machinist::cluster::Stored;
use parking_lot::Mutex;
use prometheus_client::encoding::DescriptorEncoder;

use super::summary::Summary;
use super::{Labels, counter, labels};
use crate::adapters::karpenter::stages;
use crate::adapters::karpenter::v1::NodePools;
use crate::adapters::karpenter::v1::claim_status::{EXPIRED, reason_name};

type Claim = Stored<NodeClaim>;

#[derive(Default)]
pub struct Counters {
    created: BTreeMap<Labels, u64>,
    terminated: BTreeMap<Labels, u64>,
    disrupted: BTreeMap<Labels, u64>,
    decisions: BTreeMap<Labels, u64>,
    termination: Summary,
    startup: Summary,
    /// When each claim was seen to be deleted, by its uid.
    deleted_at: HashMap<Arc<str>, Timestamp>,
}

fn label<'a>(claim: &'a Claim, key: &str) -> &'a str {
    claim.labels.get(key).map_or("", String::as_str)
}

/// Returns why the manager has deleted the claim, unless a user has, or its pool has shrunk or gone.
fn disruption_reason(claim: &Claim) -> Option<String> {
    let conditions = &claim.status.conditions;
    let reason = match (&claim.state.command, claim.state.deleted_by, stages::stage(conditions)) {
        (_, Some(DeletedBy::Interruption), _) if label(claim, CAPACITY_TYPE) == ON_DEMAND => "instance_terminated",
        (_, Some(DeletedBy::Interruption), _) => "spot_interrupted",
        (Some(command), ..) => reason_name(command.reason),
        (.., Stage::Failed) if claim.status.node_name.is_some() => Reason::Unhealthy.as_str(),
        (.., Stage::Failed) => "registration_timeout",
        (_, Some(DeletedBy::Manager), _) if conditions.is(EXPIRED, "True") => EXPIRED,
        _ => return None,
    };
    Some(reason.to_lowercase())
}

fn decision(command: &Command) -> Labels {
    let consolidation_type = match (command.reason, command.machines.len()) {
        (DisruptionReason::Empty, _) => "empty",
        (DisruptionReason::Underutilized, 1) => "single",
        (DisruptionReason::Underutilized, _) => "multi",
        _ => "",
    };
    labels([
        ("decision", if command.replacements > Some(0) { "replace" } else { "delete" }),
        ("reason", &reason_name(command.reason).to_lowercase()),
        ("consolidation_type", consolidation_type),
    ])
}

impl Counters {
    pub fn watch(api: &Arc<NodePools>) -> Arc<Mutex<Self>> {
        let counters = Arc::<Mutex<Self>>::default();
        let (this, served) = (counters.clone(), api.clone());
        api.claims.subscribe(move |change| {
            if let Some(old) = change.old.as_ref().filter(|old| served.serves(old)) {
                this.lock().count(old, change.new.as_deref(), Timestamp::now());
            }
        });
        let this = counters.clone();
        api.target.pods.subscribe(move |change| {
            if let (Some(old), Some(pod)) = (&change.old, &change.new)
                && (old.phase, pod.phase) == (Phase::Pending, Phase::Running)
            {
                let now = Timestamp::now();
                this.lock().startup.observe(Labels::new(), between(pod.created, now), now);
            }
        });
        counters
    }

    fn count(&mut self, old: &Claim, new: Option<&Claim>, now: Timestamp) {
        let pool = ("nodepool", label(old, NODE_POOL));
        let place = || labels([pool, ("zone", label(old, ZONE))]);
        let Some(new) = new else {
            let deleted_at = self.deleted_at.remove(&old.id.uid);
            if old.status.node_name.is_some() {
                *self.terminated.entry(place()).or_default() += 1;
                if let Some(deleted_at) = deleted_at {
                    self.termination.observe(labels([pool]), between(deleted_at, now), now);
                }
            }
            return;
        };
        if old.status.node_name.is_none() && new.status.node_name.is_some() && new.state.adopted.is_none() {
            *self.created.entry(place()).or_default() += 1;
        }
        if new.deleted && !old.deleted {
            self.deleted_at.insert(new.id.uid.clone(), now);
            if let Some(reason) = disruption_reason(new) {
                let labels = labels([("reason", &reason), pool, ("capacity_type", label(new, CAPACITY_TYPE))]);
                *self.disrupted.entry(labels).or_default() += 1;
            }
        }
        // Each of a command's claims has its record, and the first stands for all.
        let was_draining = old.state.command.as_ref().is_some_and(|command| command.draining);
        if let Some(command) = new.state.command.as_ref().filter(|command| command.draining && !was_draining)
            && command.machines.first().is_some_and(|first| first == new.name())
        {
            *self.decisions.entry(decision(command)).or_default() += 1;
        }
    }

    pub fn encode(&self, encoder: &mut DescriptorEncoder, now: Timestamp) -> fmt::Result {
        counter(encoder, "nodes_created", "Nodes that have registered.", &self.created)?;
        counter(encoder, "nodes_terminated", "Nodes that have gone.", &self.terminated)?;
        counter(encoder, "nodeclaims_disrupted", "NodeClaims that the manager has deleted.", &self.disrupted)?;
        counter(encoder, "voluntary_disruption_decisions", "Moves that came to their drain.", &self.decisions)?;
        let termination = "From a NodeClaim's deletion until it was gone.";
        self.termination.encode(encoder, "nodes_termination_duration_seconds", termination, now)?;
        self.startup.encode(encoder, "pods_startup_duration_seconds", "From a pod's creation until it ran.", now)
    }
}
