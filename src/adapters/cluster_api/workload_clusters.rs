//! The connections to workload clusters. Each has a task of its own, so that one which hangs holds up no other.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::ListParams;
use machinist::cluster::kinds::namespace;
use machinist::cluster::{Cluster, Key, Lookup, Subscribers};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio_util::sync::DropGuard;
use tracing::{info, warn};

use crate::fleet::{Affected, Connection, Context, Target};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// This has to be long enough to list all pods of a large cluster.
const SYNC_TIMEOUT: Duration = Duration::from_secs(300);
const SECRET_SUFFIX: &str = "-kubeconfig";

struct Entry {
    connection: Connection,
    /// When the cluster's last outage ended.
    recovered: Timestamp,
    secret_changed: Arc<Notify>,
    /// The uid of the cluster's `kube-system`, which tells whether it is the cluster that is autoscaled.
    identity: Option<String>,
}

/// The caches of one cluster, which are watched until this is dropped.
struct Session {
    target: Arc<Target>,
    kubeconfig: Vec<u8>,
    _watches: DropGuard,
}

struct Users {
    is_in_use: Box<dyn Fn(&Lookup) -> bool + Send + Sync>,
    affected: Arc<Subscribers<Affected>>,
}

pub struct WorkloadClusters {
    context: Arc<Context>,
    entries: Mutex<HashMap<Key, Entry>>,
    users: SetOnce<Users>,
}

pub fn kubeconfig_secret(cluster: &Key) -> Key {
    cluster.sibling(&format!("{}{SECRET_SUFFIX}", cluster.name))
}

impl WorkloadClusters {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context, entries: Mutex::default(), users: SetOnce::new() })
    }

    /// Nothing connects before this call. A connection is then kept for as long as its cluster `is_in_use`.
    pub fn start(
        self: &Arc<Self>,
        is_in_use: impl Fn(&Lookup) -> bool + Send + Sync + 'static,
        affected: Arc<Subscribers<Affected>>,
    ) {
        let this = self.clone();
        self.context.classes.secrets.subscribe(move |change| {
            let secret = &change.latest().id.key;
            if let Some(cluster) = secret.name.strip_suffix(SECRET_SUFFIX)
                && let Some(entry) = this.entries.lock().get(&secret.sibling(cluster))
            {
                entry.secret_changed.notify_one();
            }
        });
        drop(self.users.set(Users { is_in_use: Box::new(is_in_use), affected }));
    }

    /// The first call for a cluster begins to connect to it.
    pub fn connection(self: &Arc<Self>, cluster: &Key) -> Connection {
        let begin = || {
            let secret_changed = Arc::<Notify>::default();
            tokio::spawn(self.clone().supervise(cluster.clone(), secret_changed.clone()));
            Entry { connection: Connection::Connecting, recovered: Timestamp::MIN, secret_changed, identity: None }
        };
        self.entries.lock().entry(cluster.clone()).or_insert_with(begin).connection.clone()
    }

    pub fn last_recovery(&self, cluster: &Key) -> Timestamp {
        self.entries.lock().get(cluster).map_or(Timestamp::MIN, |entry| entry.recovered)
    }

    pub fn identity(&self, cluster: &Key) -> Option<String> {
        self.entries.lock().get(cluster)?.identity.clone()
    }

    async fn supervise(self: Arc<Self>, cluster: Key, secret_changed: Arc<Notify>) {
        let users = self.users.wait().await;
        let mut session: Option<Session> = None;
        loop {
            let before = session.as_ref().map(|session| session.target.clone());
            match self.check_or_connect(&cluster, &mut session).await {
                Ok(target) if before.is_some_and(|before| Arc::ptr_eq(&before, &target)) => {}
                Ok(target) => self.publish(users, &cluster, &Connection::Up(target)),
                Err(why) => {
                    session = None;
                    let message = format!("the cluster {} cannot be reached: {why}", cluster.name);
                    self.publish(users, &cluster, &Connection::Down(Trouble::new(Reason::ClusterUnreachable, message)));
                }
            }
            drop(tokio::time::timeout(PROBE_INTERVAL, secret_changed.notified()).await);
            if !(users.is_in_use)(&Lookup::InCluster(cluster.clone())) {
                self.entries.lock().remove(&cluster);
                // An object that has come to use the cluster just now is reconciled again, and so connects anew.
                return users.affected.notify(&Affected::Cluster(cluster));
            }
        }
    }

    fn publish(&self, users: &Users, cluster: &Key, connection: &Connection) {
        if let Some(entry) = self.entries.lock().get_mut(cluster) {
            match (entry.connection.outage(), connection.outage()) {
                (before, Some(outage)) if before == Some(outage) => return,
                (_, Some(outage)) => warn!(%cluster, "{outage}"),
                (before, None) => {
                    info!(%cluster, "connected");
                    if before.is_some() {
                        entry.recovered = Timestamp::now();
                    }
                }
            }
            entry.connection = connection.clone();
        }
        if let Some(target) = connection.target() {
            users.affected.notify(&Affected::NewConnection(target.clone()));
        }
        users.affected.notify(&Affected::Cluster(cluster.clone()));
    }

    /// Probes the `session`, or makes a new one if there is none or the kubeconfig has changed.
    async fn check_or_connect(&self, key: &Key, session: &mut Option<Session>) -> Result<Arc<Target>, String> {
        let context = &self.context;
        let secret_key = kubeconfig_secret(key);
        let secret =
            context.classes.secrets.get(&secret_key).ok_or(format!("the Secret {secret_key} does not exist"))?;
        let data = secret.data(&context.control).await.map_err(|error| error.to_string())?;
        let kubeconfig = data.get("value").ok_or(format!("the Secret {secret_key} has no key named value"))?;
        if let Some(Session { target, .. }) = session.as_ref().filter(|session| session.kubeconfig == *kubeconfig) {
            // A single failure may only mean that the TCP connection had gone stale.
            if probe(&target.cluster).await.is_err() {
                probe(&target.cluster).await?;
            }
            return Ok(target.clone());
        }

        let cluster = Cluster::connect_untrusted("workload", kubeconfig).await;
        let cluster =
            cluster.map_err(|error| format!("Secret {secret_key}: {error}"))?.with_fence(&context.control.fence());
        let watches = cluster.close_on_drop();
        let target = tokio::time::timeout(SYNC_TIMEOUT, Target::start(cluster)).await;
        let target = target.or(Err("listing its Nodes and pods takes too long"))?.map_err(|error| error.to_string())?;
        if context.settings.autoscaler.is_some() {
            let identity = match namespace(&target.cluster, "kube-system").await {
                Err(error) if !error.is_permanent() => return Err(error.to_string()),
                read => read.ok().and_then(|namespace| namespace.uid),
            };
            self.entries.lock().entry(key.clone()).and_modify(|entry| entry.identity = identity);
        }
        *session = Some(Session { target: target.clone(), kubeconfig: kubeconfig.clone(), _watches: watches });
        Ok(target)
    }
}

/// Listing a Node proves more than a health endpoint would: that our credentials work, and that etcd does.
async fn probe(cluster: &Cluster) -> Result<(), String> {
    let nodes = Api::<Node>::all(cluster.client());
    let one = ListParams::default().limit(1);
    let prober = cluster.unfenced(PROBE_TIMEOUT);
    prober
        .read(|| "list its Nodes".into(), nodes.list_metadata(&one))
        .await
        .map(drop)
        .map_err(|error| error.to_string())
}
