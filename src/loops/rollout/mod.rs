//! The rollout loop: a deployment sizes its sets, and each set creates and deletes machines to reach its size.

mod deployment;
mod dismissed;
mod in_place;
mod last_to_go;
mod observe;
mod ownership;
mod set;
mod split_set;
mod status;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use machinist::cluster::{Key, Locks, Reconciler};
use tokio_util::sync::CancellationToken;

use self::last_to_go::LastToGo;
pub use self::observe::Rollout;
use super::Loop;
use crate::fleet::ServedApi;
use crate::fleet::deployment::Deployments;

/// A reconcile counts all machines of a deployment and writes what it counted, so it must not run for each change.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

/// The loop for the deployments and sets of one API.
pub struct RolloutLoop {
    api: Arc<ServedApi>,
    caches: Deployments,
    deployments: Reconciler,
    sets: Reconciler,
    /// A deployment and its sets take turns under the deployment's key, so that no two spend the same surge.
    turns: Locks<Key>,
    last_to_go: LastToGo,
}

impl RolloutLoop {
    pub fn new(api: &Arc<ServedApi>, caches: &Deployments) -> Arc<Self> {
        Arc::new(Self {
            api: api.clone(),
            caches: caches.clone(),
            deployments: Reconciler::new(caches.kind.deployment_loop_name, MIN_INTERVAL),
            sets: Reconciler::new(caches.kind.set_loop_name, MIN_INTERVAL),
            turns: Locks::default(),
            last_to_go: LastToGo::default(),
        })
    }

    fn count_machines(&self, deployment: Option<&Key>) -> usize {
        let deployment = deployment.and_then(|key| self.caches.deployments.get(key));
        let sets = deployment.map(|deployment| self.caches.sets_of(&deployment)).unwrap_or_default();
        sets.iter().map(|set| self.caches.machines.count_where(&set.children())).sum()
    }

    fn deployment_key_of(&self, set: &Key) -> Option<Key> {
        self.caches.deployments.controller_key(&**self.caches.sets.get(set)?)
    }
}

#[async_trait::async_trait]
impl Loop for RolloutLoop {
    fn watch(self: Arc<Self>) {
        watches::subscribe(&self);
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let machines_of_deployment = |key: &Key| self.count_machines(Some(key));
        let machines_beside_set = |key: &Key| self.count_machines(self.deployment_key_of(key).as_ref());
        tokio::join!(
            self.deployments.run_sized(&stop, machines_of_deployment, |key| deployment::reconcile(self.clone(), key)),
            self.sets.run_sized(&stop, machines_beside_set, |key| set::reconcile(self.clone(), key)),
        );
    }
}
