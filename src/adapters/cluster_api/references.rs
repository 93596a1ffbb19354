//! Finding the objects that a change of a Cluster, a template, a provider's object or the installation concerns.

use std::sync::Arc;

use engine::Reason;
use itertools::Itertools;
use kube::api::ObjectMeta;

use machinist::cluster::{Cache, Indexed, Key, Lookup, Stored, Subscribers};
use parking_lot::Mutex;
use tracing::info;

use super::cluster::{AUTHORITY_SUFFIX, is_refused};
use super::conditions::AVAILABLE;
use super::workload_clusters::SECRET_SUFFIX;
use super::{ClusterApi, cluster_status, machine_readiness, node_class};
use crate::fleet::Affected;

pub fn watch(api: &Arc<ClusterApi>, affected: &Arc<Subscribers<Affected>>) {
    let watcher = Arc::new(Watcher { api: api.clone(), affected: affected.clone() });
    watcher.watch_installation();
    watcher.watch_own_kinds();
    watcher.watch_referents();
    let users = api.clone();
    let is_in_use = move |cluster: &Key| {
        let members = Lookup::InCluster(cluster.clone());
        users.clusters.get(cluster).is_some() || users.machines.any(&members) || users.deployments.any(&members)
    };
    api.workload_clusters.start(is_in_use, affected.clone());
}

/// Returns the key of the cluster that each readable object in the `cache` names.
fn named_clusters<K: Indexed>(cache: &Cache<Stored<K>>, name: fn(&K::Spec) -> &String) -> Vec<Key> {
    cache.all().iter().filter_map(|each| Some(each.key().sibling(name(each.spec.as_ref().ok()?)))).collect()
}

struct Watcher {
    api: Arc<ClusterApi>,
    affected: Arc<Subscribers<Affected>>,
}

impl Watcher {
    fn watch_installation(self: &Arc<Self>) {
        let this = self.clone();
        let last_seen = Arc::new(Mutex::new(None));
        self.api.installation.subscribe(move || {
            let api = &this.api;
            let sign = api.installation.sign_of_upstream();
            let state = (sign.is_some(), api.schema());
            if last_seen.lock().replace(state) == Some(state) {
                return;
            }
            if let Some(sign) = sign {
                info!("working on top of Cluster API's own controller, since {sign}");
            } else {
                info!("working instead of Cluster API's own controller");
            }
            for cluster in this.all_clusters() {
                this.affected.notify(&Affected::Cluster(cluster));
            }
        });
    }

    /// Returns every cluster that an object names, whether or not there is such a Cluster.
    fn all_clusters(&self) -> Vec<Key> {
        let api = &self.api;
        let mut all = api.clusters.all().iter().map(|cluster| cluster.key().clone()).collect_vec();
        all.extend(named_clusters(&api.machines, |spec| &spec.cluster_name));
        all.extend(named_clusters(&api.sets, |spec| &spec.cluster_name));
        all.extend(named_clusters(&api.deployments, |spec| &spec.cluster_name));
        all.extend(named_clusters(&api.health_checks, |spec| &spec.cluster_name));
        all.into_iter().unique().collect()
    }

    fn watch_own_kinds(self: &Arc<Self>) {
        let api = &self.api;
        let this = self.clone();
        api.clusters.subscribe(move |change| {
            let key = change.latest().key();
            let matters = change
                .affects(|cluster| (cluster.intent(), is_refused(cluster), cluster_status::is_kept(&cluster.status)));
            if matters {
                this.affected.notify(&Affected::Cluster(key.clone()));
            }
            if change.affects(|cluster| (cluster.status.has_infrastructure(), &cluster.status.failure_domains)) {
                this.invalidate_catalogues(&key.namespace);
            }
        });
        let this = self.clone();
        api.machines.subscribe(move |change| {
            let machine = change.latest();
            if change.affects(machine_readiness::outside_inputs) {
                this.affected.notify(&Affected::Machine(machine.key().clone()));
            }
            if let Some(owner) = node_class::owner_of(&machine.annotations)
                && change.affects(|machine| machine.status.has_vm())
            {
                this.api.context.classes.drivers.changes.notify(&owner.key());
            }
        });
        let this = self.clone();
        api.deployments.subscribe(move |change| {
            let deployment = change.latest();
            let Ok(spec) = &deployment.spec else { return };
            if change.affects(|each| (each.generation, each.deleted, each.status.conditions.is(AVAILABLE, "True"))) {
                this.affected.notify(&Affected::ClusterItself(deployment.key().sibling(&spec.cluster_name)));
            }
            // A Machine says whether it is up to date, also while its deployment is paused.
            if change.affects(|each| each.spec.as_ref().ok().map(|spec| spec.template.spec.identity())) {
                let sets = this.api.sets.find(&deployment.children());
                for machine in sets.iter().flat_map(|set| this.api.machines.find(&set.children())) {
                    this.affected.notify(&Affected::Machine(machine.key().clone()));
                }
            }
        });
        let this = self.clone();
        api.sets.subscribe(move |change| {
            let set = change.latest();
            if let (Ok(spec), true) = (&set.spec, change.affects(|set| set.generation)) {
                this.affected.notify(&Affected::ClusterItself(set.key().sibling(&spec.cluster_name)));
            }
        });
        let this = self.clone();
        api.drain_rules.rules.subscribe(move |change| {
            if let Some((rule, Err(invalid))) = change.new.as_ref().map(|rule| (rule, &rule.spec)) {
                this.api.context.events.warning(rule, Reason::InvalidSpec, &format!("The rule is ignored: {invalid}"));
            }
            for machine in this.api.machines.all().iter().filter(|machine| machine.deleted) {
                this.affected.notify(&Affected::Machine(machine.key().clone()));
            }
        });
    }

    fn watch_referents(self: &Arc<Self>) {
        let api = &self.api;
        let this = self.clone();
        api.externals.subscribe(move |object| this.external_changed(object));
        let this = self.clone();
        api.templates.subscribe(move |change| {
            if change.affects(|template| template.intent()) {
                this.notify_users(change.latest().key());
            }
        });
        let this = self.clone();
        api.context.classes.subscribe(move |class| {
            if this.api.templates.any(&Lookup::UsesClass(class.clone())) {
                this.affected.notify(&Affected::Deployments(Lookup::InNamespace(class.namespace.clone())));
            }
        });
        let this = self.clone();
        api.context.classes.secrets.subscribe(move |change| {
            let secret = &change.latest().id.key;
            if let Some(name) = [SECRET_SUFFIX, AUTHORITY_SUFFIX].iter().find_map(|end| secret.name.strip_suffix(end)) {
                this.affected.notify(&Affected::ClusterItself(secret.sibling(name)));
            }
        });
        let this = self.clone();
        self.affected.subscribe(move |affected| {
            if let Affected::Cluster(cluster) = affected {
                this.invalidate_catalogues(&cluster.namespace);
            }
        });
    }

    fn external_changed(&self, object: &ObjectMeta) {
        let key = Key::of(object);
        let owner = |kind| object.owner_references.iter().flatten().find(|owner| owner.kind == kind);
        if let Some(machine) = owner("Machine") {
            self.affected.notify(&Affected::Machine(key.sibling(&machine.name)));
        } else if owner("MachineSet").is_some() {
            // A set's clone has the name of the Machine that it was made for.
            self.affected.notify(&Affected::Machine(key));
        } else {
            // The object is a template, a Cluster's, or was created after the Machine that refers to it.
            self.notify_users(&key);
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
        for cluster in self.api.clusters.all().iter().filter(|cluster| cluster.key().namespace == object.namespace) {
            self.affected.notify(&Affected::ClusterItself(cluster.key().clone()));
        }
        self.affected.notify(&Affected::Deployments(Lookup::InNamespace(object.namespace.clone())));
        self.invalidate_catalogues(&object.namespace);
    }

    /// Has the instance types read again of each NodeClass whose Cluster and templates are in this `namespace`.
    fn invalidate_catalogues(&self, namespace: &str) {
        let context = &self.api.context;
        for class in context.classes.node_classes.all() {
            let is_affected = class.spec.as_ref().is_ok_and(|spec| spec.cluster_api.is_some());
            if is_affected && *context.classes.namespace_of(class.key()) == *namespace {
                context.catalogues.invalidate(class.key());
            }
        }
    }
}
