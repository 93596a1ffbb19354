//! Which change triggers which deployment's and which set's reconcile.

use std::collections::HashSet;
use std::sync::Arc;

use machinist::api::names::RESTART;
use machinist::api::removal;
use machinist::cluster::{Key, Lookup, Meta};

use super::{RolloutLoop, ownership};
use crate::fleet::machine::Machine;
use crate::fleet::{Affected, Target};

pub fn subscribe(rollouts: &Arc<RolloutLoop>) {
    let RolloutLoop { api, caches, .. } = &**rollouts;

    let this = rollouts.clone();
    caches.machines.subscribe(move |change| {
        for machine in change.versions() {
            this.trigger_parents(machine);
        }
    });
    let this = rollouts.clone();
    caches.sets.subscribe(move |change| {
        if change.affects(|set| set.intent()) {
            this.sets.trigger(change.latest().key());
        }
        for deployment in change.versions().flat_map(|set| ownership::possible_parents(set, &this.caches.deployments)) {
            this.deployments.trigger(&deployment);
        }
    });
    let this = rollouts.clone();
    caches.deployments.subscribe(move |change| {
        if change.affects(|deployment| deployment.intent()) {
            this.trigger_with_sets(change.latest());
        }
    });

    let this = rollouts.clone();
    api.context.classes.subscribe(move |class| this.trigger_users(class));
    let this = rollouts.clone();
    api.affected.subscribe(move |affected| match affected {
        Affected::Deployments(lookup) => this.trigger_where(lookup),
        Affected::Cluster(cluster) => this.trigger_where(&Lookup::InCluster(cluster.clone())),
        Affected::Machine(_) | Affected::ClusterItself(_) | Affected::NewConnection(_) => {}
    });
    let this = rollouts.clone();
    api.subscribe_to_clusters(move |target| subscribe_to_cluster(&this, target));
}

fn subscribe_to_cluster(rollouts: &Arc<RolloutLoop>, target: &Target) {
    let this = rollouts.clone();
    target.subscribe_to_local_volumes(move |node| {
        for machine in this.api.machines_on(node) {
            this.trigger_parents(&*machine);
        }
    });
    let this = rollouts.clone();
    target.nodes.subscribe(move |change| {
        let matters = change.affects(|node| {
            (node.view(), &node.provider_id, removal::consent(&node.settings.annotations), node.annotation(RESTART))
        });
        if !matters && !change.affects(|node| &node.settings) {
            return;
        }
        for machine in change.versions().flat_map(|node| this.api.machines_on(node)) {
            if matters || change.affects(|node| machine.replica_facts(Some(node))) {
                this.trigger_parents(&*machine);
            }
        }
    });
}

impl RolloutLoop {
    fn trigger_parents(&self, machine: &dyn Machine) {
        for set in ownership::possible_parents(machine, &self.caches.sets) {
            self.trigger_with_deployment(&set);
        }
    }

    fn trigger_with_deployment(&self, set: &Key) {
        self.sets.trigger(set);
        if let Some(deployment) = self.deployment_key_of(set).and_then(|key| self.caches.deployments.get(&key)) {
            self.trigger_with_sets(&deployment);
        }
    }

    /// A change of any machine changes what every set of its deployment is allowed to do.
    fn trigger_with_sets(&self, deployment: &Meta) {
        self.deployments.trigger(deployment.key());
        for set in self.caches.sets_of(deployment) {
            if self.caches.machines.any(&set.children()) || set.replicas() > Some(0) {
                self.sets.trigger(set.key());
            }
        }
    }

    fn trigger_where(&self, lookup: &Lookup) {
        for deployment in self.caches.deployments.find(lookup) {
            self.deployments.trigger(deployment.key());
        }
        for set in self.caches.sets.find(lookup) {
            self.sets.trigger(set.key());
        }
    }

    fn trigger_users(&self, class: &Key) {
        let users = Lookup::UsesClass(class.clone());
        for deployment in self.caches.deployments.find(&users) {
            self.trigger_with_sets(&deployment);
        }
        // A machine that was updated in place has another class than its deployment.
        let machines = self.caches.machines.find(&users);
        let sets: HashSet<Key> =
            machines.iter().filter_map(|machine| self.caches.sets.controller_key(machine)).collect();
        for set in &sets {
            self.trigger_with_deployment(set);
        }
    }
}
