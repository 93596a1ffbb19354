//! Standing back from an object that its API's own controller acts on too.
//!
//! The adapter steps aside for a controller that is installed in the usual way. This loop catches one that runs all the
//! same, since two controllers would each drain and delete the Machines.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use machinist::api::names::OTHER_CONTROLLER;
use machinist::cluster::{Cache, Error, Key, Reconciler, Requeue};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Loop;
use crate::fleet::{Object, ServedApi, Suspension};

pub struct OtherControllerLoop {
    api: Arc<ServedApi>,
    notice: String,
    /// The keys have names of the form `Kind/name`.
    reconciler: Reconciler,
}

fn is_ours(object: &(impl Object + ?Sized)) -> bool {
    matches!(object.suspension(), None | Some(Suspension::Paused))
}

impl OtherControllerLoop {
    pub fn new(api: &Arc<ServedApi>, rival: &str) -> Arc<Self> {
        let notice = format!("{rival} acts on this object too, so machinist leaves it alone");
        Arc::new(Self { api: api.clone(), notice, reconciler: Reconciler::new("other-controller", Duration::ZERO) })
    }

    /// Only a write that we see happen counts, since an earlier one may be from a controller that has been stopped.
    fn watch_kind<T: Object + ?Sized>(self: &Arc<Self>, cache: &Cache<T>) {
        let this = self.clone();
        cache.subscribe(move |change| {
            if let (Some(old), Some(new)) = (&change.old, &change.new)
                && new.last_rival_write() > old.last_rival_write()
                && is_ours(&**new)
            {
                this.reconciler.trigger(&new.qualified_key());
            }
        });
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        self.mark(&self.api.machines, &key).await?;
        if let Some(caches) = &self.api.deployments {
            self.mark(&caches.deployments, &key).await?;
            self.mark(&caches.sets, &key).await?;
        }
        if let Some(checks) = &self.api.health_checks {
            self.mark(checks, &key).await?;
        }
        if let Some(clusters) = &self.api.clusters {
            self.mark(clusters, &key).await?;
        }
        Ok(Requeue::OnChange)
    }

    /// Marks the object with this qualified `key`, if that is of the `cache`'s kind.
    async fn mark<T: Object + ?Sized>(&self, cache: &Cache<T>, key: &Key) -> Result<(), Error> {
        let name = key.name.split_once('/').filter(|(kind, _)| *kind == cache.resource().kind).map(|(_, name)| name);
        let Some(object) = name.and_then(|name| cache.get(&key.sibling(name))).filter(|object| is_ours(&**object))
        else {
            return Ok(());
        };
        cache.patch_any_version(&object, json!({"metadata": {"annotations": {OTHER_CONTROLLER: self.notice}}})).await?;
        let message =
            format!("{}. Stop that controller, and then remove the annotation {OTHER_CONTROLLER}.", self.notice);
        self.api.context.events.warning(&object, Reason::OtherController, &message);
        Ok(())
    }
}

#[async_trait::async_trait]
impl Loop for OtherControllerLoop {
    fn watch(self: Arc<Self>) {
        self.watch_kind(&self.api.machines);
        if let Some(caches) = &self.api.deployments {
            self.watch_kind(&caches.deployments);
            self.watch_kind(&caches.sets);
        }
        if let Some(checks) = &self.api.health_checks {
            self.watch_kind(checks);
        }
        if let Some(clusters) = &self.api.clusters {
            self.watch_kind(clusters);
        }
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |key| self.clone().reconcile(key)).await;
    }
}
