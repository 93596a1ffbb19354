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
use machinist::cluster::kinds::cluster_uid;
use machinist::cluster::{Cluster, Key, Subscribers};
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};
use tokio_util::sync::DropGuard;
use tracing::{info, warn};

use super::installation::Installation;
use crate::fleet::{Affected, Connection, Context, DrainRules, Target};

const PROBE_INTERVAL: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// This has to be long enough to list all pods of a large cluster.
const SYNC_TIMEOUT: Duration = Duration::from_secs(300);
pub const SECRET_SUFFIX: &str = "-kubeconfig";

struct Entry {
    connection: Connection,
    /// When the cluster's last outage ended.
    recovered: Timestamp,
    /// This has the connection checked at once.
    wake: Arc<Notify>,
    /// The uid of the cluster's `kube-system`, which tells whether it is the cluster that is autoscaled.
    identity: Option<String>,
}

/// The connection to one cluster, whose caches are watched until this is dropped.
struct Session {
    cluster: Cluster,
    /// The manager's own target is not watched a second time. On top of upstream's core, no other cluster is watched.
    target: Option<Arc<Target>>,
    kubeconfig: Vec<u8>,
    has_upstream: bool,
    _watches: DropGuard,
}

struct Users {
    is_in_use: Box<dyn Fn(&Key) -> bool + Send + Sync>,
    affected: Arc<Subscribers<Affected>>,
}

pub struct WorkloadClusters {
    context: Arc<Context>,
    installation: Arc<Installation>,
    drain_rules: Arc<dyn DrainRules>,
    entries: Mutex<HashMap<Key, Entry>>,
    users: SetOnce<Users>,
}

pub fn kubeconfig_secret(cluster: &Key) -> Key {
    cluster.sibling(&format!("{}{SECRET_SUFFIX}", cluster.name))
}

impl WorkloadClusters {
    pub fn new(context: Arc<Context>, installation: Arc<Installation>, drain_rules: Arc<dyn DrainRules>) -> Arc<Self> {
        Arc::new(Self { context, installation, drain_rules, entries: Mutex::default(), users: SetOnce::new() })
    }

    /// Nothing connects before this call. A connection is then kept for as long as its cluster `is_in_use`.
    pub fn start(
        self: &Arc<Self>,
        is_in_use: impl Fn(&Key) -> bool + Send + Sync + 'static,
        affected: Arc<Subscribers<Affected>>,
    ) {
        let this = self.clone();
        self.context.classes.secrets.subscribe(move |change| {
            let secret = &change.latest().id.key;
            if let Some(cluster) = secret.name.strip_suffix(SECRET_SUFFIX)
                && let Some(entry) = this.entries.lock().get(&secret.sibling(cluster))
            {
                entry.wake.notify_one();
            }
        });
        let this = self.clone();
        self.installation.subscribe(move || {
            for entry in this.entries.lock().values() {
                entry.wake.notify_one();
            }
        });
        drop(self.users.set(Users { is_in_use: Box::new(is_in_use), affected }));
    }

    /// The first call for a cluster begins to connect to it.
    pub fn connection(self: &Arc<Self>, cluster: &Key) -> Connection {
        let begin = || {
            let wake = Arc::<Notify>::default();
            tokio::spawn(self.clone().supervise(cluster.clone(), wake.clone()));
            Entry { connection: Connection::Connecting, recovered: Timestamp::MIN, wake, identity: None }
        };
        match self.entries.lock().entry(cluster.clone()).or_insert_with(begin).connection.clone() {
            // A take-over has just begun, and the cluster's Nodes must not be taken for absent before they are watched.
            Connection::NoCluster if !self.installation.has_upstream() => Connection::Connecting,
            connection => connection,
        }
    }

    pub fn last_recovery(&self, cluster: &Key) -> Timestamp {
        self.entries.lock().get(cluster).map_or(Timestamp::MIN, |entry| entry.recovered)
    }

    /// Connects if nothing else has, as for a deployment without Machines that upstream's core runs.
    pub fn identity(self: &Arc<Self>, cluster: &Key) -> Option<String> {
        self.connection(cluster);
        self.entries.lock().get(cluster)?.identity.clone()
    }

    async fn supervise(self: Arc<Self>, cluster: Key, wake: Arc<Notify>) {
        let users = self.users.wait().await;
        let mut session: Option<Session> = None;
        loop {
            match self.check_or_connect(&cluster, &mut session).await {
                Ok(None) => {}
                Ok(Some(connection)) => self.publish(users, &cluster, &connection),
                Err(why) => {
                    session = None;
                    let message = format!("the cluster {} cannot be reached: {why}", cluster.name);
                    self.publish(users, &cluster, &Connection::Down(Trouble::new(Reason::ClusterUnreachable, message)));
                }
            }
            drop(tokio::time::timeout(PROBE_INTERVAL, wake.notified()).await);
            if !(users.is_in_use)(&cluster) {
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
        if let Some(target) = connection.target().filter(|target| !self.is_own_target(target)) {
            users.affected.notify(&Affected::NewConnection(target.clone()));
        }
        users.affected.notify(&Affected::Cluster(cluster.clone()));
    }

    pub fn is_own_target(&self, target: &Arc<Target>) -> bool {
        self.context.target.as_ref().is_some_and(|own| Arc::ptr_eq(own, target))
    }

    /// Probes the `session`, or makes a new one if there is none or it is out of date. Returns a connection that is
    /// new.
    async fn check_or_connect(&self, key: &Key, session: &mut Option<Session>) -> Result<Option<Connection>, String> {
        let context = &self.context;
        let secret_key = kubeconfig_secret(key);
        let secret =
            context.classes.secrets.get(&secret_key).ok_or(format!("the Secret {secret_key} does not exist"))?;
        let data = secret.data(&context.control).await.map_err(|error| error.to_string())?;
        let kubeconfig = data.get("value").ok_or(format!("the Secret {secret_key} has no key named value"))?;
        let has_upstream = self.installation.has_upstream();
        if let Some(session) =
            session.as_ref().filter(|old| old.kubeconfig == *kubeconfig && old.has_upstream == has_upstream)
        {
            // A single failure may only mean that the TCP connection had gone stale.
            if session.target.is_some() && probe(&session.cluster).await.is_err() {
                probe(&session.cluster).await?;
            }
            return Ok(None);
        }

        let cluster = Cluster::connect_untrusted("workload", kubeconfig).await;
        let cluster =
            cluster.map_err(|error| format!("Secret {secret_key}: {error}"))?.with_fence(&context.control.fence());
        let watches = cluster.close_on_drop();
        probe(&cluster).await?;
        let identity = cluster_uid(&cluster).await.map_err(|error| error.to_string())?;
        let target = match self.own_target_if_same(identity.as_deref()).await? {
            None if !has_upstream => Some(self.start_caches(cluster.clone()).await?),
            own => own,
        };
        self.entries.lock().entry(key.clone()).and_modify(|entry| entry.identity = identity);
        let connection = target.clone().map_or(Connection::NoCluster, Connection::Up);
        *session = Some(Session { cluster, target, kubeconfig: kubeconfig.clone(), has_upstream, _watches: watches });
        Ok(Some(connection))
    }

    /// Returns the manager's target, if that is the cluster with this `identity`.
    async fn own_target_if_same(&self, identity: Option<&str>) -> Result<Option<Arc<Target>>, String> {
        let Some(own) = self.context.target.as_ref().filter(|_| identity.is_some()) else { return Ok(None) };
        let own_identity = cluster_uid(&own.cluster).await.map_err(|error| error.to_string())?;
        Ok((own_identity.as_deref() == identity).then(|| own.clone()))
    }

    async fn start_caches(&self, cluster: Cluster) -> Result<Arc<Target>, String> {
        let target = tokio::time::timeout(SYNC_TIMEOUT, Target::start(cluster)).await;
        let target = target.or(Err("listing its Nodes and pods takes too long"))?.map_err(|error| error.to_string())?;
        target.drain_rules.get_or_init(|| self.drain_rules.clone());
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
