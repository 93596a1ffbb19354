//! A deployment's sets and their machines, as the engine counts them.

use std::sync::Arc;
use std::time::Duration;

use engine::rollout::ReplicaState;
use engine::rollout::set::{Kept, Member};
use jiff::Timestamp;
use machinist::api::gardener::{FailedMachine, Machine, MachineDeployment, MachineSet, Outcome, Phase, names};
use machinist::api::labels::Selector;
use machinist::cluster::Stored;

use super::Gardener;
use super::machine::preserve;
use crate::controllers::family::ownership::Parent;
use crate::controllers::family::revisions::Keys;
use crate::controllers::machine::MachineKind;
use crate::controllers::{Occupancy, family};

/// A status that listed every machine of a broken fleet would not fit into an object.
const MOST_FAILED_MACHINES: usize = 50;

pub type Survey = family::Survey<MachineSet, Machine>;

const KEYS: Keys = Keys {
    revision: names::REVISION,
    history: names::REVISION_HISTORY,
    desired: names::DESIRED_REPLICAS,
    max: names::MAX_REPLICAS,
};

impl Parent for MachineSet {
    const FINALIZER: &'static str = names::FINALIZER;
    const KEYS: Keys = KEYS;
    const RELEASES: bool = true;

    fn selector(spec: &Self::Spec) -> &Selector {
        &spec.selector
    }

    fn replicas(spec: &Self::Spec) -> Option<u32> {
        spec.replicas
    }
}

impl Parent for MachineDeployment {
    const FINALIZER: &'static str = names::FINALIZER;
    const KEYS: Keys = KEYS;
    const RELEASES: bool = true;

    fn selector(spec: &Self::Spec) -> &Selector {
        &spec.selector
    }

    fn replicas(spec: &Self::Spec) -> Option<u32> {
        spec.replicas
    }
}

impl Survey {
    /// It creates nothing, and its machines are to be updated in place.
    pub fn is_closed(&self) -> bool {
        self.set.labels.contains_key(names::SCALE_UP_DISABLED)
    }
}

/// Whether an autoscaler's list of `NAME` or `NAME~TIME` has the machine.
pub fn lists(list: &str, machine: &str) -> bool {
    list.split([',', '~']).any(|part| part.trim() == machine)
}

/// An autoscaler's choice of a Machine counts once this has caught up with its mark.
pub fn is_dismissed(machine: &Stored<Machine>, scaler_time: Option<Timestamp>) -> bool {
    let marked = || machine.parsed_annotation::<Timestamp>(names::MARKED_FOR_DELETION);
    machine.annotation(names::PRIORITY) == Some("1") && marked().is_some_and(|marked| Some(marked) <= scaler_time)
}

/// The resource version at which the Machine was first seen with the autoscaler's priority, if it has that.
pub fn prioritised(machine: &Stored<Machine>) -> Option<u64> {
    let since = || machine.parsed_annotation(names::PRIORITISED).unwrap_or(machine.id.version);
    (machine.annotation(names::PRIORITY) == Some("1")).then(since)
}

impl Gardener {
    pub(super) fn survey(&self, set: &Arc<Stored<MachineSet>>, now: Timestamp) -> Survey {
        let spec = set.spec.as_ref().ok();
        let min_ready =
            spec.and_then(|spec| spec.min_ready_seconds).filter(|_| !self.context.gardener.ignore_min_ready);
        let min_ready = Duration::from_secs(min_ready.unwrap_or(0).into());
        let deployment = set.parent::<MachineDeployment>().and_then(|key| self.deployments.get(&key));
        // Its loop has yet to take the marks off any other.
        let listed = deployment.as_ref().and_then(|deployment| deployment.annotation(names::TRIGGER_DELETION));
        let is_listed = |name: &str| listed.is_none_or(|list| lists(list, name));
        let scaler_time = deployment.as_ref().and_then(|deployment| deployment.parsed_annotation(names::SCALER_TIME));
        let scaler_time = scaler_time.max(set.parsed_annotation(names::SCALER_TIME));
        let closed = set.labels.contains_key(names::SCALE_UP_DISABLED);
        let reach = self.context.reach();

        let judge = |machine: &Stored<Machine>| {
            let record = Machine::record(machine);
            let node = reach.node(&record);
            let preservation = preserve::read(machine, node.as_deref());
            let preserved_until = preservation.keeps(now).then(|| preservation.expiry.unwrap_or(Timestamp::MAX));
            let selected = closed && node.as_ref().is_some_and(|node| node.has_label(names::SELECTED_FOR_UPDATE));
            let (state, changes_at) = match machine.status.phase() {
                _ if machine.deleted || set.deleted => (ReplicaState::Going, None),
                _ if machine.spec.is_err() => (ReplicaState::Unreadable, None),
                _ if is_dismissed(machine, scaler_time) && is_listed(machine.name()) => (ReplicaState::Dismissed, None),
                Phase::Failed if preserved_until.is_some() => (ReplicaState::Preserved, preserved_until),
                Phase::Running if selected => (ReplicaState::Updating, None),
                Phase::Other(_) => (ReplicaState::Unhealthy, None),
                phase => {
                    let node = reach.view(node.as_deref());
                    ReplicaState::of(record.progress, *phase == Phase::CrashLoopBackOff, node, min_ready, now)
                }
            };
            let member = Member {
                state,
                priority: machine.parsed_annotation(names::PRIORITY).unwrap_or(names::DEFAULT_PRIORITY),
                marked: machine.parsed_annotation(names::MARKED_FOR_DELETION),
                chosen: prioritised(machine).unwrap_or(0),
                order: machine.created.as_second(),
                arriving: machine.labels.contains_key(names::UPDATE_RESULT),
                preserve: preservation.wish,
                preserved_until,
                kept: Kept::No,
            };
            (member, changes_at)
        };
        let occupancy = &|machine: &_| self.occupancy(machine);
        Survey::of(set.clone(), self.machines.find(&set.children()), judge, occupancy)
            .without_stuck_drains(self.families.deployment_of(set).as_deref(), occupancy)
    }

    pub(super) fn occupancy(&self, machine: &Stored<Machine>) -> Option<Occupancy> {
        Occupancy::of(machine, &self.context.reach(), self.families.consent(machine))
    }
}

pub fn failed_machines<'a>(sets: impl IntoIterator<Item = &'a Survey>) -> Vec<FailedMachine> {
    let machines = sets.into_iter().flat_map(|survey| {
        survey
            .machines
            .iter()
            .filter(|(_, member)| member.state != ReplicaState::Preserved)
            .map(move |(machine, _)| (survey, machine))
    });
    let failed = machines.filter_map(|(survey, machine)| {
        let operation = machine.status.last_operation.as_ref().filter(|operation| operation.is(Outcome::Failed))?;
        Some(FailedMachine {
            name: Some(machine.name().into()),
            provider_id: Machine::record(machine).provider_id.map(Into::into),
            last_operation: Some(operation.clone()),
            owner_ref: Some(survey.set.name().into()),
        })
    });
    failed.take(MOST_FAILED_MACHINES).collect()
}
