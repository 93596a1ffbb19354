//! Which change triggers which machine's reconcile.

use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Stage;
use jiff::Timestamp;
use machinist::api::{names, removal};
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Cache, Key, Lookup};

use super::MachineLoop;
use crate::fleet::deployment::{Deployments, MachineSet};
use crate::fleet::machine::Machine;
use crate::fleet::machine::Provisioned;
use crate::fleet::pool::Provisioner;
use crate::fleet::{Affected, Target, emptying};

/// The pods of a node change in bursts, and this delay lets one reconcile handle a whole burst.
const POD_DEBOUNCE: Duration = Duration::from_millis(100);

pub fn subscribe(machines: &Arc<MachineLoop>) {
    let api = &machines.api;

    let this = machines.clone();
    api.machines.subscribe(move |change| {
        if change.affects(|machine| machine.intent_without(Some(names::DRIVER_STATE))) {
            this.reconciler.trigger(change.latest().key());
        }
    });
    let this = machines.clone();
    api.context.classes.subscribe(move |class| this.trigger_where(&Lookup::UsesClass(class.clone())));
    let this = machines.clone();
    api.context
        .classes
        .secrets
        .subscribe(move |change| this.trigger_where(&Lookup::UsesSecret(change.latest().id.key.clone())));
    let this = machines.clone();
    api.affected.subscribe(move |affected| match affected {
        Affected::Machine(key) => this.reconciler.trigger(key),
        Affected::Cluster(cluster) => this.trigger_where(&Lookup::InCluster(cluster.clone())),
        Affected::Deployments(_) | Affected::ClusterItself(_) | Affected::NewConnection(_) => {}
    });
    if api.provisioners.is_some() {
        let this = machines.clone();
        api.context.classes.drivers.changes.subscribe(move |machine| this.reconciler.trigger(machine));
    }
    let this = machines.clone();
    api.subscribe_to_clusters(move |target| subscribe_to_cluster(&this, target));

    if let Some(deployments) = &api.deployments {
        subscribe_to_deployments(machines, deployments);
    }
    if let Some(provisioners) = &api.provisioners {
        subscribe_to_provisioners(machines, provisioners);
    }
}

fn subscribe_to_cluster(machines: &Arc<MachineLoop>, target: &Target) {
    let this = machines.clone();
    target.nodes.subscribe(move |change| {
        let matters = change.affects(|node| {
            let status = (
                node.view(),
                node.statuses(),
                &node.allocatable,
                &node.extended_capacity,
                &node.attached_volumes,
                &node.info,
            );
            (node.deleted, &node.provider_id, &node.settings, status)
        });
        if !matters {
            return;
        }
        for machine in change.versions().flat_map(|node| this.api.machines_on(node)) {
            match (&change.old, &change.new) {
                (_, None) => this.remediator.record_node_deletion(machine.key()),
                (None, _) => this.remediator.forget(machine.key()),
                _ => {}
            }
            this.reconciler.trigger(machine.key());
        }
    });

    let this = machines.clone();
    let nodes = target.nodes.clone();
    target.pods.subscribe(move |change| {
        if change.affects(Pod::eviction_inputs) {
            for node in change.versions().filter_map(|pod| pod.node.as_deref()) {
                this.trigger_drain(&nodes, node);
            }
        }
    });
    let this = machines.clone();
    target.pacer.answered.subscribe(move |(api, machine)| {
        if *api == this.api.api {
            this.reconciler.trigger(machine);
        }
    });
    let this = machines.clone();
    let nodes = target.nodes.clone();
    target.attachments.subscribe(move |change| this.trigger_drain(&nodes, &change.latest().node));
    let this = machines.clone();
    target.subscribe_to_local_volumes(move |node| this.trigger_all(&this.api.machines_on(node)));
    let this = machines.clone();
    target.budgets.subscribe(move |change| {
        for machine in this.drains.blocked_in(&change.latest().id.key.namespace) {
            this.reconciler.trigger_after(&machine, POD_DEBOUNCE);
        }
    });
}

/// A deployment and its sets decide how their machines' Nodes are marked, and what their deletion may destroy.
fn subscribe_to_deployments(machines: &Arc<MachineLoop>, caches: &Deployments) {
    let this = machines.clone();
    let deployments = caches.clone();
    caches.deployments.subscribe(move |change| {
        let matters = change.affects(|deployment| {
            let rollout = (deployments.revision_of(deployment), deployment.status().is_rolling_class_edit);
            (rollout, deployment.is_protected(), removal::consent(&deployment.annotations))
        });
        if matters {
            this.trigger_all(&deployments.machines_of(change.latest()));
        }
    });

    let this = machines.clone();
    caches.sets.subscribe(move |change| {
        let matters = change.affects(|set| (set.spec().is_replaced, set.spec().is_updated_in_place, &set.owners));
        if let (Some(_), Some(set), true) = (&change.old, &change.new, matters) {
            this.trigger_deployment_of(&**set);
        }
    });

    // The rollout is over for the other Nodes once the last machine has left a set that is being replaced.
    let this = machines.clone();
    caches.machines.subscribe(move |change| {
        if let Some(old) = change.old.as_ref().filter(|_| change.affects(|machine| &machine.owners))
            && let Some(set) = this.api.set_of(&**old)
            && set.spec().is_replaced
            && !this.api.machines.any(&set.children())
        {
            this.trigger_deployment_of(&*set);
        }
    });
}

fn subscribe_to_provisioners(machines: &Arc<MachineLoop>, provisioners: &Cache<dyn Provisioner>) {
    let this = machines.clone();
    provisioners.subscribe(move |change| {
        if change.new.is_none() || change.affects(|provisioner| removal::consent(&provisioner.annotations)) {
            this.trigger_all(&this.api.machines_of_provisioner(change.latest().key()));
        }
    });

    // A change of the status alone triggers nothing else, and these ones call for a further step.
    let this = machines.clone();
    machines.api.machines.subscribe(move |change| {
        let Some(machine) = change.new.as_ref().filter(|machine| !machine.deleted) else { return };
        let observed = machine.observed();
        let has_failed = observed.progress.stage == Stage::Failed
            || (machine.was_planned() && observed.launch_failure(Timestamp::now()).is_some());
        if has_failed || change.affects(|machine| machine.provisioned().map(Provisioned::is_closed)) {
            this.reconciler.trigger(machine.key());
        }
    });

    // A reservation may end once a pod that it was for has been scheduled, or refused again.
    let Some(target) = &machines.api.context.target else { return };
    let this = machines.clone();
    target.pods.subscribe(move |change| {
        let Some(pending) = change.old.as_ref().and_then(|old| old.pending.as_ref()) else { return };
        if pending.reservations.is_empty()
            || !change.affects(|pod| pod.pending.as_ref().map(|pending| pending.refused_at))
        {
            return;
        }
        if change.latest().node.is_some() {
            this.reservations.record_landing(Timestamp::now());
        }
        for machine in &pending.reservations {
            this.reconciler.trigger_after(&Key::global(machine), POD_DEBOUNCE);
        }
    });
}

impl MachineLoop {
    fn trigger_all(&self, machines: &[Arc<dyn Machine>]) {
        for machine in machines {
            self.reconciler.trigger(machine.key());
        }
    }

    fn trigger_where(&self, lookup: &Lookup) {
        self.trigger_all(&self.api.machines.find(lookup));
    }

    /// Triggers the machines of the `set`, and of every other set of its deployment.
    fn trigger_deployment_of(&self, set: &dyn MachineSet) {
        let Some((caches, deployment)) = self.api.deployments.as_ref().zip(set.controller()) else {
            return self.trigger_where(&set.children());
        };
        for sibling in caches.sets.find(&Lookup::OwnedBy(deployment.uid.as_str().into())) {
            self.trigger_where(&sibling.children());
        }
    }

    fn trigger_drain(&self, nodes: &Cache<Node>, node: &str) {
        let Some(node) = nodes.get(&Key::global(node)) else { return };
        for machine in self.api.machines_on(&node) {
            if machine.deleted
                || self.drains.is_in_progress(machine.key())
                || emptying::since(&*machine, &node).is_some()
            {
                self.reconciler.trigger_after(machine.key(), POD_DEBOUNCE);
            }
        }
    }
}
