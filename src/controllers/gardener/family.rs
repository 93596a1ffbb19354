//! A deployment's sets and their machines, as the engine counts them.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Gardener;
use crate::api::gardener::{FailedMachine, Machine, MachineSet, Outcome, Phase};
use crate::cluster::Stored;
use crate::controllers::machine::MachineKind;
use crate::engine::rollout::{SetView, Standing};

/// A status that listed every machine of a broken fleet would not fit into an object.
const MOST_FAILED_MACHINES: usize = 50;

/// A set with its machines at one moment.
pub struct Survey {
    pub set: Arc<Stored<MachineSet>>,
    pub machines: Vec<(Arc<Stored<Machine>>, Standing)>,
    pub view: SetView,
    /// When the next machine will have been ready for long enough.
    pub ripens: Option<Timestamp>,
}

impl Gardener {
    pub(super) fn survey(&self, set: Arc<Stored<MachineSet>>, now: Timestamp) -> Survey {
        let spec = set.spec.as_ref().ok();
        let min_ready = Duration::from_secs(spec.and_then(|spec| spec.min_ready_seconds).unwrap_or(0).into());
        let mut ripens = None;
        let judge = |machine: Arc<Stored<Machine>>| {
            let record = Machine::record(&machine);
            let (standing, changes_at) = match machine.status.phase() {
                _ if machine.deleted || set.deleted => (Standing::Going, None),
                _ if machine.spec.is_err() => (Standing::Unreadable, None),
                Phase::Other(_) => (Standing::Unhealthy, None),
                phase => {
                    let (erroring, node) = (*phase == Phase::CrashLoopBackOff, self.machine_loop.node_view(&record));
                    Standing::of(record.progress, erroring, node, min_ready, now)
                }
            };
            ripens = ripens.into_iter().chain(changes_at).min();
            (machine, standing)
        };
        let machines: Vec<_> = self.machines.find(&set.children()).into_iter().map(judge).collect();
        let replicas = spec.filter(|_| !set.deleted).and_then(|spec| spec.replicas).unwrap_or(0);
        let view = SetView { replicas, census: machines.iter().map(|(_, standing)| *standing).collect() };
        Survey { set, machines, view, ripens }
    }
}

pub fn failed_machines<'a>(sets: impl IntoIterator<Item = &'a Survey>) -> Vec<FailedMachine> {
    let machines =
        sets.into_iter().flat_map(|survey| survey.machines.iter().map(move |(machine, _)| (survey, machine)));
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
