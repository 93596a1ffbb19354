//! How many more nodes the disruption budgets allow to leave. `engine::disrupt::spending` says which nodes count.

use std::collections::HashSet;

use engine::disrupt::spending::{self, ClusterNode, PoolMachine};
use engine::disrupt::{Allowance, PerReason};
use engine::keep::Removal;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::MAKING_ROOM;
use machinist::cluster::Key;

use crate::fleet::machine::Machine;
use crate::fleet::pool::{Provisioners, ReadyProvisioner};
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Fleet, ServedApi};

fn pool_machine(api: &ServedApi, machine: &dyn Machine) -> PoolMachine {
    let observed = machine.observed();
    let mut view = PoolMachine {
        has_registered: observed.has_registered,
        is_replacement: machine.is_replacement(),
        is_deleted: machine.deleted,
        // Making room for a DaemonSet disturbs pods as a move does.
        is_in_command: machine.is_in_command()
            || machine.node().is_some_and(|node| node.annotation(MAKING_ROOM).is_some()),
        stage: observed.progress.stage,
        is_kept_for_volume: false,
    };
    // Volumes matter only for a machine that would otherwise be leaving, and looking for them is not cheap.
    if view.is_leaving() {
        view.is_kept_for_volume =
            api.occupancy(machine).is_some_and(|occupancy| occupancy.blocking_volume(Removal::Replacement).is_some());
    }
    view
}

/// Returns the Provisioner's machines as its disruption budget counts them.
pub fn budgeted_machines(api: &ServedApi, provisioner: &Key) -> Vec<PoolMachine> {
    let machines = api.machines_of_provisioner(provisioner);
    machines.iter().map(|machine| pool_machine(api, &**machine)).filter(|machine| machine.is_budgeted()).collect()
}

/// Returns how many more nodes may begin to leave, of each ready Provisioner and of the whole cluster.
pub fn allowance(fleet: &Fleet, scheduling: &Scheduling, provisioners: &Provisioners, now: Timestamp) -> Allowance {
    let of_pool = |ReadyProvisioner { api, provisioner, spec, .. }: &ReadyProvisioner| {
        let Ok(budget) = provisioner.budget() else { return PerReason::default() };
        spending::pool_allowance(&budget, &budgeted_machines(api, provisioner.key()), spec.replicas, now)
    };
    let mut leaving = HashSet::new();
    for api in fleet.provisioner_apis() {
        let machines = api.machines.all().into_iter().filter(|machine| pool_machine(api, &**machine).is_leaving());
        leaving.extend(machines.filter_map(|machine| Some(machine.node()?.id.uid.clone())));
    }
    let nodes = scheduling.target.nodes.all().into_iter().map(|node| ClusterNode {
        is_leaving: node.deleted || node.settings.unschedulable || leaving.contains(&node.id.uid),
        is_ready: node.is("Ready"),
        created: node.created,
    });
    let settings = &fleet.context.settings;
    let limit = settings.provisioner.disruption.max_disrupted_nodes;
    Allowance {
        pools: provisioners.ready.iter().map(of_pool).collect(),
        fleet: spending::cluster_allowance(limit, &nodes.collect_vec(), settings.defaults.creation_timeout, now),
    }
}
