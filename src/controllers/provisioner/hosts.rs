//! Provisioners' Machines as the scheduler is told of them.

use std::sync::Arc;

use engine::lifecycle::node;
use engine::schedule::{Pool, Readiness};
use jiff::Timestamp;
use machinist::api::karpenter::{Machine, Taint, names, resources};
use machinist::api::labels::UNINITIALIZED;
use machinist::cluster::Stored;
use machinist::cluster::kinds::Pod;

use super::Provisioning;
use super::machine::{is_starting, launch_failure};
use crate::controllers::scheduling::{Host, Scope, Snapshot};

impl Provisioning {
    pub(super) fn hosts(&self) -> Vec<Host> {
        let (now, machines) = (Timestamp::now(), self.machines.all());
        machines.into_iter().filter_map(|machine| self.host(machine, now)).collect()
    }

    fn host(&self, machine: Arc<Stored<Machine>>, now: Timestamp) -> Option<Host> {
        let launch = machine.launch().filter(|launch| self.context.serves(&launch.class_namespace))?;
        let mut host = Host::new(self.node_of(&machine), machine.name());
        // One that was planned is deleted instead, once its offering has been set aside.
        let is_stuck = machine.planned_pods().next().is_none() && launch_failure(&machine, now).is_some();
        let is_lost = host.is_shut() || machine.deleted || is_stuck;
        if let (false, true, Ok(spec)) = (is_lost, is_starting(&machine, host.node.as_deref()), &machine.spec) {
            let passes = |taint: &node::Taint| {
                [UNINITIALIZED, names::RESERVED, names::UNREGISTERED].contains(&taint.key.as_str())
                    || taint.key.starts_with("node.kubernetes.io/")
                    || spec.startup_taints.iter().any(|own| own.read().same_slot(taint))
            };
            host.taints.retain(|taint| !passes(taint));
            host.taints.extend(spec.taints.iter().map(Taint::read));
            let mut labels = machine.labels.clone();
            labels.extend([names::REGISTERED, names::INITIALIZED].map(|key| (key.into(), "true".into())));
            host.expect(labels, &resources(&launch.allocatable));
        }
        // A replacement is closed to others, but has its size and its zone for the pods of its move.
        let is_spoken_for = machine.annotation(names::MOVE).is_some()
            || machine.replacing().is_some_and(|replacement| !replacement.open);
        if is_lost || is_spoken_for {
            host.readiness = Readiness::Closed;
        }
        (host.emptying, host.machine) = (machine.deleted, Some(machine));
        Some(host)
    }

    /// With `trials`, the pods on our machines are movable.
    pub(super) fn snapshot(&self, pools: Vec<Pool>, trials: bool) -> Snapshot {
        self.scheduling.snapshot(Scope {
            hosts: self.hosts(),
            pools,
            minds: &|pod, seeks| trials || !seeks || pod.node.is_some() || self.scheduling.is_passed_on(pod),
            movable: trials.then_some(&|_: &Pod, host: &Host| host.machine.is_some()),
        })
    }
}
