//! How Cluster API is installed: whether upstream's core is in charge, and which fields its CRDs store.
//!
//! Both are watched, so that a take-over or a hand-back needs no restart.

use std::sync::Arc;

use kube::api::ApiResource;
use kube::runtime::watcher::Config;
use machinist::api::cluster_api::{CrdSchema, names};
use machinist::cluster::kinds::{Crd, WebhookConfiguration};
use machinist::cluster::{Cache, Cached, Cluster, Error, Key};

use crate::fleet::Context;

pub const MACHINE_CRD: &str = "machines.cluster.x-k8s.io";
pub const CLUSTER_CRD: &str = "clusters.cluster.x-k8s.io";

pub struct Installation {
    /// Each CRD has a watch of its own, since a field selector takes only one name.
    machine_crd: Arc<Cache<Crd>>,
    cluster_crd: Arc<Cache<Crd>>,
    core_webhooks: Arc<Cache<WebhookConfiguration>>,
    takes_over_crds: bool,
}

/// A person's command may lack the right to see these, and then takes the CRDs for ours.
async fn watch<T: Cached>(cluster: &Cluster, config: Config) -> Result<Arc<Cache<T>>, Error> {
    match Cache::start_selected(cluster, config).await {
        Err(error) if error.is_forbidden() && cluster.is_read_only() => Cache::start(&Cluster::offline(), &[]).await,
        outcome => outcome,
    }
}

impl Installation {
    pub async fn start(context: &Context) -> Result<Self, Error> {
        let named = |name| Config::default().fields(&format!("metadata.name={name}"));
        let (machine_crd, cluster_crd, core_webhooks) = tokio::try_join!(
            watch(&context.control, named(MACHINE_CRD)),
            watch(&context.control, named(CLUSTER_CRD)),
            watch(&context.control, Config::default().labels(names::CORE_PROVIDER)),
        )?;
        Ok(Self { machine_crd, cluster_crd, core_webhooks, takes_over_crds: context.settings.names_cluster_api })
    }

    /// Returns what shows that upstream's core is in charge of its kinds, if anything does.
    pub fn sign_of_upstream(&self) -> Option<&'static str> {
        let machines = self.machine_crd.get(&Key::global(MACHINE_CRD));
        let clusters = self.cluster_crd.get(&Key::global(CLUSTER_CRD));
        if self.core_webhooks.count() > 0 {
            Some("its admission webhooks are installed")
        } else if machines.iter().chain(&clusters).any(|crd| crd.has_conversion_webhook) {
            Some("its CRDs have a conversion webhook")
        } else if !self.takes_over_crds && machines.is_some_and(|crd| !crd.has_our_label) {
            Some("the CRDs are not machinist's, and --controllers does not name cluster-api")
        } else {
            None
        }
    }

    pub fn has_upstream(&self) -> bool {
        self.sign_of_upstream().is_some()
    }

    /// Returns the schema of the Cluster, or of any of the kinds that are installed together with the Machine.
    pub fn schema(&self, spoken: &ApiResource) -> CrdSchema {
        let (cache, name) =
            if spoken.kind == "Cluster" { (&self.cluster_crd, CLUSTER_CRD) } else { (&self.machine_crd, MACHINE_CRD) };
        let lacks_v1beta1 = |crd: Arc<Crd>| {
            let has = |field| crd.status_fields.iter().any(|listed| listed == field);
            has("initialization") && !has("infrastructureReady")
        };
        if spoken.version == "v1beta1" {
            CrdSchema::V1beta1
        } else if cache.get(&Key::global(name)).is_some_and(lacks_v1beta1) {
            CrdSchema::V1beta2
        } else {
            CrdSchema::Both
        }
    }

    /// Calls `subscriber` at once, and after each change that may concern any of the above.
    pub fn subscribe(&self, subscriber: impl Fn() + Clone + Send + Sync + 'static) {
        for crd in [&self.machine_crd, &self.cluster_crd] {
            let subscriber = subscriber.clone();
            crd.subscribe(move |_| subscriber());
        }
        self.core_webhooks.subscribe(move |_| subscriber());
    }
}
