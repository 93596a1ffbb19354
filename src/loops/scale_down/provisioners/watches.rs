//! Which changes trigger the Provisioners' scale-down, and how soon.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use machinist::api::names;
use machinist::cluster::Key;
use machinist::cluster::kinds::{Node, Pod};

use super::Disruption;
use crate::fleet::{ServedApi, emptying};

/// The delay after a change that no running command waits for. Such changes come in crowds.
pub const LATER: Duration = Duration::from_secs(2);

impl Disruption {
    pub(super) fn trigger_after(&self, delay: Duration) {
        self.reconciler.trigger_after(&Key::all(), delay);
    }
}

pub fn subscribe(disruption: &Arc<Disruption>) {
    let target = &disruption.scheduling.target;
    for api in disruption.fleet.provisioner_apis() {
        subscribe_to_api(disruption, api);
    }

    let this = disruption.clone();
    disruption.fleet.context.catalogues.changes.subscribe(move |_| this.trigger_after(Duration::ZERO));
    let this = disruption.clone();
    target.budgets.subscribe(move |change| {
        if change.affects(|budget| {
            (
                budget.state.room > 0,
                budget.state.lets_unready_pods_go,
                budget.state.yields_to_surge,
                budget.state.asks_first,
                budget.successor_first,
            )
        }) {
            this.trigger_after(LATER);
        }
    });
    let this = disruption.clone();
    disruption.scheduling.inputs.deployments.subscribe(move |change| {
        if change.affects(|deployment| (deployment.strategy, deployment.successor_first)) {
            this.trigger_after(LATER);
        }
    });
    let this = disruption.clone();
    disruption.scheduling.buffers.replanned.subscribe(move |()| this.trigger_after(LATER));
    let this = disruption.clone();
    target.subscribe_to_local_volumes(move |_| this.trigger_after(LATER));

    let this = disruption.clone();
    target.nodes.subscribe(move |change| {
        if change.new.is_none() {
            this.memory.lock().forget_node(change.latest().name());
        }
        if change.old.is_some() && change.affects(|node| node.has_taint(names::DISRUPTED)) {
            this.trigger_after(Duration::ZERO);
        } else if change.affects(|node| (node.view(), &node.settings)) {
            this.trigger_after(LATER);
        }
    });

    let this = disruption.clone();
    target.pods.subscribe(move |change| {
        let node_of =
            |pod: &Option<Arc<Pod>>| pod.as_ref().filter(|pod| pod.is_workload()).and_then(|pod| pod.node.clone());
        let old = node_of(&change.old);
        let new = node_of(&change.new);
        if old != new {
            for node in
                old.iter().chain(&new).filter(|node| this.scheduling.target.nodes.get(&Key::global(node)).is_some())
            {
                this.memory.lock().last_pod_event.insert(Arc::from(&**node), Timestamp::now());
            }
        }
        let target = &this.scheduling.target;
        let is_emptied_or_blocked =
            |node: Arc<Node>| node.has_taint(names::DISRUPTED) && emptying::is_blocked(target, &node);
        if old != new
            && old.as_ref().and_then(|node| target.nodes.get(&Key::global(node))).is_some_and(is_emptied_or_blocked)
        {
            this.trigger_after(Duration::ZERO);
        } else if old != new || change.affects(Pod::eviction_inputs) {
            this.trigger_after(LATER);
        }
    });
}

fn subscribe_to_api(disruption: &Arc<Disruption>, api: &ServedApi) {
    if let Some(provisioners) = &api.provisioners {
        let this = disruption.clone();
        provisioners.subscribe(move |change| {
            if change.affects(|provisioner| provisioner.intent()) {
                this.trigger_after(Duration::ZERO);
            }
        });
    }
    let this = disruption.clone();
    api.machines.subscribe(move |change| {
        if change.new.is_none() {
            this.memory.lock().forget_machine(change.latest().name());
        }
        if change.versions().any(|machine| machine.is_in_command() || machine.is_replacement()) {
            this.trigger_after(Duration::ZERO);
        } else if change.affects(|machine| (machine.intent(), machine.observed().progress.stage)) {
            this.trigger_after(LATER);
        }
    });
}
