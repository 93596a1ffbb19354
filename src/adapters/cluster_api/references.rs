//! Finding the objects that a change of a Cluster, a template or a provider's object concerns.

use std::sync::Arc;

use kube::api::ObjectMeta;
use machinist::cluster::{Key, Lookup, Subscribers};

use super::ClusterApi;
use crate::fleet::Affected;

pub fn watch(api: &Arc<ClusterApi>, affected: &Arc<Subscribers<Affected>>) {
    let watcher = Arc::new(Watcher { api: api.clone(), affected: affected.clone() });

    let this = watcher.clone();
    api.clusters.subscribe(move |change| {
        if change.affects(|cluster| cluster.intent()) {
            this.affected.notify(&Affected::Cluster(change.latest().key().clone()));
        }
    });

    let this = watcher.clone();
    api.externals.subscribe(move |object| this.external_changed(object));

    let this = watcher.clone();
    api.templates.subscribe(move |change| {
        if change.affects(|template| template.intent()) {
            this.notify_users(change.latest().key());
        }
    });

    api.context.classes.subscribe(move |class| {
        if watcher.api.templates.any(&Lookup::UsesClass(class.clone())) {
            watcher.affected.notify(&Affected::Deployments(Lookup::InNamespace(class.namespace.clone())));
        }
    });

    let users = api.clone();
    let is_in_use = move |cluster: &Lookup| users.machines.any(cluster) || users.deployments.any(cluster);
    api.workload_clusters.start(is_in_use, affected.clone());
}

struct Watcher {
    api: Arc<ClusterApi>,
    affected: Arc<Subscribers<Affected>>,
}

impl Watcher {
    fn external_changed(&self, object: &ObjectMeta) {
        let key = Key::of(object);
        let mut owners = object.owner_references.iter().flatten();
        match owners.find(|owner| owner.kind == "Machine" || owner.kind == "MachineSet") {
            Some(owner) if owner.kind == "Machine" => {
                self.affected.notify(&Affected::Machine(key.sibling(&owner.name)));
            }
            // A set's clone has the name of the Machine that it was made for.
            Some(_) => self.affected.notify(&Affected::Machine(key)),
            // The object is a template, or was created after the Machine that refers to it.
            None => self.notify_users(&key),
        }
    }

    /// Notifies whatever may refer to an object of this name, of any kind.
    fn notify_users(&self, object: &Key) {
        for machine in self.api.machines.all().iter().filter(|machine| machine.key().namespace == object.namespace) {
            let mut references =
                machine.spec.iter().flat_map(|spec| spec.bootstrap.config_ref.iter().chain([&spec.infrastructure_ref]));
            if references.any(|reference| *reference.name == *object.name) {
                self.affected.notify(&Affected::Machine(machine.key().clone()));
            }
        }
        self.affected.notify(&Affected::Deployments(Lookup::InNamespace(object.namespace.clone())));
    }
}
