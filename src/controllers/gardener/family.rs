//! A deployment's sets and their machines, as the engine counts them.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Gardener;
use super::machine::preserve;
use crate::api::gardener::{FailedMachine, Machine, MachineDeployment, MachineSet, Outcome, Phase, names};
use crate::cluster::Stored;
use crate::controllers::machine::MachineKind;
use crate::engine::rollout::set::Member;
use crate::engine::rollout::{SetView, Standing};

/// A status that listed every machine of a broken fleet would not fit into an object.
const MOST_FAILED_MACHINES: usize = 50;

/// A set with its machines at one moment.
pub struct Survey {
    pub set: Arc<Stored<MachineSet>>,
    pub machines: Vec<(Arc<Stored<Machine>>, Member)>,
    pub view: SetView,
    /// When time alone will next change a machine's standing.
    pub ripens: Option<Timestamp>,
}

impl Survey {
    pub fn members(&self) -> Vec<Member> {
        self.machines.iter().map(|(_, member)| *member).collect()
    }

    /// It creates nothing, and its machines are to be updated in place.
    pub fn is_closed(&self) -> bool {
        self.set.labels.contains_key(names::SCALE_UP_DISABLED)
    }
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
    pub(super) fn survey(&self, set: Arc<Stored<MachineSet>>, now: Timestamp) -> Survey {
        let spec = set.spec.as_ref().ok();
        let min_ready =
            spec.and_then(|spec| spec.min_ready_seconds).filter(|_| !self.context.gardener.ignore_min_ready);
        let min_ready = Duration::from_secs(min_ready.unwrap_or(0).into());
        let deployment = set.parent::<MachineDeployment>().and_then(|key| self.deployments.get(&key));
        // Its loop has yet to take the marks off any other.
        let listed = deployment.as_ref().and_then(|deployment| deployment.annotation(names::TRIGGER_DELETION));
        let is_listed = |name: &str| listed.is_none_or(|list| list.split([',', '~']).any(|part| part.trim() == name));
        let scaler_time = deployment.as_ref().and_then(|deployment| deployment.parsed_annotation(names::SCALER_TIME));
        let scaler_time = scaler_time.max(set.parsed_annotation(names::SCALER_TIME));
        let closed = set.labels.contains_key(names::SCALE_UP_DISABLED);
        let mut ripens = None;

        let judge = |machine: Arc<Stored<Machine>>| {
            let record = Machine::record(&machine);
            let node = self.machine_loop.node_of(&record);
            let preservation = preserve::read(&machine, node.as_deref());
            let kept_until = preservation.keeps(now).then(|| preservation.expiry.unwrap_or(Timestamp::MAX));
            let selected = closed && node.as_ref().is_some_and(|node| node.has_label(names::SELECTED_FOR_UPDATE));
            let (standing, changes_at) = match machine.status.phase() {
                _ if machine.deleted || set.deleted => (Standing::Going, None),
                _ if machine.spec.is_err() => (Standing::Unreadable, None),
                _ if is_dismissed(&machine, scaler_time) && is_listed(machine.name()) => (Standing::Dismissed, None),
                Phase::Failed if kept_until.is_some() => (Standing::Preserved, kept_until),
                Phase::Running if selected => (Standing::Updating, None),
                Phase::Other(_) => (Standing::Unhealthy, None),
                phase => {
                    let node = self.machine_loop.node_view(node.as_deref());
                    Standing::of(record.progress, *phase == Phase::CrashLoopBackOff, node, min_ready, now)
                }
            };
            ripens = ripens.into_iter().chain(changes_at).min();
            let member = Member {
                standing,
                priority: machine.parsed_annotation(names::PRIORITY).unwrap_or(names::DEFAULT_PRIORITY),
                marked: machine.parsed_annotation(names::MARKED_FOR_DELETION),
                chosen: prioritised(&machine).unwrap_or(0),
                order: machine.created.as_second(),
                arriving: machine.labels.contains_key(names::UPDATE_RESULT),
                preserve: preservation.wish,
                kept_until,
            };
            (machine, member)
        };
        let machines: Vec<_> = self.machines.find(&set.children()).into_iter().map(judge).collect();
        let replicas = spec.filter(|_| !set.deleted).and_then(|spec| spec.replicas).unwrap_or(0);
        let view = SetView { replicas, census: machines.iter().map(|(_, member)| member.standing).collect() };
        Survey { set, machines, view, ripens }
    }
}

pub fn failed_machines<'a>(sets: impl IntoIterator<Item = &'a Survey>) -> Vec<FailedMachine> {
    let machines = sets.into_iter().flat_map(|survey| {
        survey
            .machines
            .iter()
            .filter(|(_, member)| member.standing != Standing::Preserved)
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
