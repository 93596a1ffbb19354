//! What Provisioners and the autoscaler share: the cluster as the scheduler sees it, and whose turn a pending pod is.

pub mod catalogue;
mod pending;
pub mod promises;
mod snapshot;
mod volumes;

use std::collections::HashSet;
use std::sync::Arc;

use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::{DaemonSet, Namespace, Pod};
use machinist::cluster::{Cache, Error};
use parking_lot::Mutex;

use self::catalogue::Catalogues;
pub use self::pending::{Arrivals, Notices};
pub use self::snapshot::{Host, Scope, Snapshot, would_return};
pub use self::volumes::ATTACHMENTS;
use self::volumes::Storage;
use super::{Context, Target};

/// A word for programs, and a sentence for people.
pub type Why = (&'static str, String);

pub struct Scheduling {
    pub target: Arc<Target>,
    pub namespaces: Arc<Cache<Namespace>>,
    pub daemon_sets: Arc<Cache<DaemonSet>>,
    storage: Storage,
    pub catalogues: Catalogues,
    /// For what is in the target cluster.
    pub events: Recorder,
    /// Held from counting what there is until more has been asked for. It keeps limits exact, and a pod from being
    /// served twice.
    pub launching: tokio::sync::Mutex<()>,
    /// The uids of the pods that the autoscaler has left to Provisioners, if it runs.
    passed_on: Mutex<Option<HashSet<Arc<str>>>>,
}

impl Scheduling {
    pub async fn start(context: Arc<Context>, target: Arc<Target>) -> Result<Arc<Self>, Error> {
        let (daemon_sets, namespaces, storage) = tokio::try_join!(
            Cache::start(&target.cluster, &[]),
            Cache::start(&target.cluster, &[]),
            Storage::start(&target),
        )?;
        Ok(Arc::new(Self {
            events: Recorder::start(&target.cluster),
            launching: tokio::sync::Mutex::default(),
            passed_on: Mutex::new(context.autoscales.then(HashSet::new)),
            catalogues: Catalogues::new(context),
            target,
            namespaces,
            daemon_sets,
            storage,
        }))
    }

    /// Returns whether that is news.
    pub fn pass_on(&self, pods: HashSet<Arc<str>>) -> bool {
        let mut passed_on = self.passed_on.lock();
        let is_news = passed_on.as_ref().is_some_and(|before| !pods.is_subset(before));
        *passed_on = Some(pods);
        is_news
    }

    pub fn is_passed_on(&self, pod: &Pod) -> bool {
        self.passed_on.lock().as_ref().is_none_or(|pods| pods.contains(&pod.id.uid))
    }
}

/// Off the threads that serve requests.
pub(crate) async fn think<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::permanent("plan", &error.to_string()))
}
