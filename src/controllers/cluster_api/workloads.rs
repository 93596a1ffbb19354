//! The connections to workload clusters. Each has a task of its own, so one that hangs holds up no other.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;
use machinist::cluster::kinds::namespace;
use machinist::cluster::{Cluster, Key, Lookup};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::DropGuard;
use tracing::{info, warn};

use crate::controllers::{Context, Reach, Target};

const PROBE_EVERY: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// For listing all of a large cluster's pods.
const SYNC_TIMEOUT: Duration = Duration::from_secs(300);
const SUFFIX: &str = "-kubeconfig";

struct Entry {
    reach: Reach,
    /// When its last outage ended.
    recovered: Timestamp,
    secret_changed: Arc<Notify>,
    /// The uid of its kube-system, as last read. Only the autoscaler asks.
    identity: Option<String>,
}

struct Connection {
    target: Arc<Target>,
    kubeconfig: Vec<u8>,
    _watches: DropGuard,
}

struct Hooks {
    in_use: Box<dyn Fn(&Lookup) -> bool + Send + Sync>,
    #[expect(clippy::type_complexity, reason = "it is named only here")]
    changed: Box<dyn Fn(&Key, Option<&Target>) + Send + Sync>,
}

pub struct Workloads {
    context: Arc<Context>,
    entries: Mutex<HashMap<Key, Entry>>,
    hooks: OnceLock<Hooks>,
}

pub fn secret_of(cluster: &Key) -> Key {
    cluster.sibling(&format!("{}{SUFFIX}", cluster.name))
}

impl Workloads {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, entries: Mutex::default(), hooks: OnceLock::new() })
    }

    /// A connection is kept while it is `in_use`. `changed` is given each new one, and told when one is lost.
    pub fn subscribe(
        self: &Arc<Self>,
        in_use: impl Fn(&Lookup) -> bool + Send + Sync + 'static,
        changed: impl Fn(&Key, Option<&Target>) + Send + Sync + 'static,
    ) {
        self.hooks.get_or_init(|| Hooks { in_use: Box::new(in_use), changed: Box::new(changed) });
        let this = self.clone();
        self.context.classes.secrets.subscribe(move |change| {
            let cluster = change
                .versions()
                .find_map(|secret| Some(secret.id.key.sibling(secret.id.key.name.strip_suffix(SUFFIX)?)));
            if let Some(entry) =
                cluster.and_then(|cluster| Some(this.entries.lock().get(&cluster)?.secret_changed.clone()))
            {
                entry.notify_one();
            }
        });
    }

    /// The first call for a cluster begins to connect to it.
    pub fn reach(self: &Arc<Self>, cluster: &Key) -> Reach {
        let begin = || {
            let secret_changed = Arc::<Notify>::default();
            tokio::spawn(self.clone().supervise(cluster.clone(), secret_changed.clone()));
            Entry { reach: Reach::Connecting, recovered: Timestamp::MIN, secret_changed, identity: None }
        };
        self.entries.lock().entry(cluster.clone()).or_insert_with(begin).reach.clone()
    }

    pub fn recovered(&self, cluster: &Key) -> Timestamp {
        self.entries.lock().get(cluster).map_or(Timestamp::MIN, |entry| entry.recovered)
    }

    pub fn identity(&self, cluster: &Key) -> Option<String> {
        self.entries.lock().get(cluster)?.identity.clone()
    }

    async fn supervise(self: Arc<Self>, cluster: Key, secret_changed: Arc<Notify>) {
        let Some(hooks) = self.hooks.get() else { return };
        let mut connection = None;
        loop {
            let before = connection.as_ref().map(|connection: &Connection| connection.target.clone());
            match self.maintain(&cluster, &mut connection).await {
                Ok(target) if before.is_some_and(|before| Arc::ptr_eq(&before, &target)) => {}
                Ok(target) => self.publish(hooks, &cluster, &Reach::Up(target)),
                Err(why) => {
                    connection = None;
                    let message = format!("the cluster {} cannot be reached: {why}", cluster.name);
                    self.publish(hooks, &cluster, &Reach::Down(Trouble::new(Reason::ClusterUnreachable, message)));
                }
            }
            drop(tokio::time::timeout(PROBE_EVERY, secret_changed.notified()).await);
            if !(hooks.in_use)(&Lookup::InCluster(cluster.clone())) {
                self.entries.lock().remove(&cluster);
                // Whoever has come to use it just now connects anew.
                return (hooks.changed)(&cluster, None);
            }
        }
    }

    fn publish(&self, hooks: &Hooks, cluster: &Key, reach: &Reach) {
        if let Some(entry) = self.entries.lock().get_mut(cluster) {
            match (entry.reach.trouble(), reach.trouble()) {
                (before, Some(now)) if before == Some(now) => return,
                (_, Some(now)) => warn!(%cluster, "{now}"),
                (before, None) => {
                    info!(%cluster, "connected");
                    entry.recovered = before.map_or(entry.recovered, |_| Timestamp::now());
                }
            }
            entry.reach = reach.clone();
        }
        (hooks.changed)(cluster, reach.target().as_deref());
    }

    /// Checks the `connection`, or makes it anew if there is none or the kubeconfig has changed.
    async fn maintain(&self, cluster: &Key, connection: &mut Option<Connection>) -> Result<Arc<Target>, String> {
        let (context, key) = (&self.context, secret_of(cluster));
        let secret = context.classes.secrets.get(&key).ok_or(format!("the Secret {key} does not exist"))?;
        let data = secret.data(&context.control).await.map_err(|error| error.to_string())?;
        let kubeconfig = data.get("value").ok_or(format!("the Secret {key} has no key named value"))?;
        if let Some(Connection { target, .. }) = connection.as_ref().filter(|known| known.kubeconfig == *kubeconfig) {
            // One failure may be a connection that had gone stale.
            return if probe(&target.cluster).await.is_ok() { Ok(()) } else { probe(&target.cluster).await }
                .map(|()| target.clone());
        }

        let name = cluster;
        let cluster = Cluster::connect_untrusted("workload", kubeconfig)
            .await
            .map_err(|error| format!("Secret {key}: {error}"))?;
        let cluster = cluster.behind(&context.control.fence());
        let watches = cluster.close_on_drop();
        let target = tokio::time::timeout(SYNC_TIMEOUT, Target::start(cluster))
            .await
            .or(Err("listing its Nodes and pods takes too long"))?;
        let target = target.map_err(|error| error.to_string())?;
        if context.autoscales {
            let identity = match namespace(&target.cluster, "kube-system").await {
                Err(error) if !error.is_permanent() => return Err(error.to_string()),
                read => read.ok().and_then(|namespace| namespace.uid),
            };
            self.entries.lock().entry(name.clone()).and_modify(|entry| entry.identity = identity);
        }
        *connection = Some(Connection { target: target.clone(), kubeconfig: kubeconfig.clone(), _watches: watches });
        Ok(target)
    }
}

/// It takes credentials that work, and storage that does.
async fn probe(cluster: &Cluster) -> Result<(), String> {
    let (nodes, one, lane) =
        (Api::<Node>::all(cluster.client()), ListParams::default().limit(1), cluster.side_lane(PROBE_TIMEOUT));
    lane.read(|| "list its Nodes".into(), nodes.list_metadata(&one)).await.map(drop).map_err(|error| error.to_string())
}
