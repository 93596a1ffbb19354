//! A machine as the engine's lifecycle sees it.

use std::time::Duration;

use engine::Reason;
use engine::lifecycle::deletion::{Deletion, Outage};
use engine::lifecycle::{Health, MachineView, NodeView};
use machinist::cluster::kinds::Node;

use super::pass::Pass;
use super::{drain, local_volumes, remediation, vm};

pub fn machine_view(pass: &Pass) -> MachineView {
    let Pass { machine, desired, context, .. } = pass;
    let observed = machine.observed();
    let node = pass.node();
    let has_health_check = machine.health_checked().is_some();
    let is_vacant =
        || pass.target_and_node().is_some_and(|(target, node)| drain::is_vacant(pass, &target.pods_on(&node)));
    MachineView {
        deleted: machine.deleted,
        has_finalizer: pass.has_finalizer(),
        has_provider_id: observed.provider_id.is_some(),
        may_have_vm: machine.may_have_vm(),
        failing: observed.failing,
        verified: vm::provider(pass).is_recorded(pass.found_vm.as_ref()),
        adopted: machine.verified_vm(&context.settings.installation).is_some_and(|vm| vm.adopted),
        force_deletion: desired.force_deletion,
        guard: pass.deletion.guard.clone(),
        was_kept: observed.is_held_for(Reason::Protected),
        local_volume: if machine.deleted { local_volumes::blocking_volume(pass) } else { None },
        progress: observed.progress,
        creation_timeout: if has_health_check { Duration::MAX } else { creation_timeout(pass) },
        node: node_view(pass, node.as_deref()),
        vacant: machine.deleted && is_vacant(),
        health: if has_health_check { Health::default() } else { remediation::health(pass) },
        vm: pass.vm.clone(),
        provider_is_watched: machine.external_provider().is_some(),
        awaits_bootstrap: desired.awaits_bootstrap,
        has_health_check,
        node_has_registered: node.is_some_and(|node| node.provider_id.is_some()),
        deletion: if machine.deleted { deletion(pass) } else { Deletion::default() },
    }
}

pub fn creation_timeout(pass: &Pass) -> Duration {
    pass.desired.creation_timeout.unwrap_or(pass.context.settings.defaults.creation_timeout)
}

pub fn node_view(pass: &Pass, node: Option<&Node>) -> NodeView {
    match pass.connection.node_view(node) {
        NodeView::Usable { .. } if node.is_some_and(|node| pass.machine.is_node_initializing(node)) => {
            NodeView::Uninitialized
        }
        view => view,
    }
}

fn deletion(pass: &Pass) -> Deletion {
    let observed = pass.machine.observed();
    let drain = &pass.desired.drain;
    let outage = pass.connection.outage().map(|trouble| Outage {
        trouble: trouble.clone(),
        had_node: observed.has_registered,
        had_local_volumes: local_volumes::had_blocking_volumes(pass),
        is_reported: observed.is_held_for(trouble.reason),
        drain_timeout: drain.policy.timeout,
        skip_annotation: drain.phases.map_or("", |phases| phases.skip_annotation),
    });
    Deletion {
        hooks: pass.desired.hooks,
        outage,
        cluster_is_deleted: pass.deletion.cluster_is_deleted,
        skips_drain: drain.phases.is_some_and(|phases| phases.skips_pods),
        is_drained: pass.deletion.is_drained || observed.drain.is_complete,
    }
}
