//! ReplicaState back from an object that Cluster API's own controller acts on too.
//!
//! Its `--watch-filter` does not keep it off our Machines, and two controllers would each drain and delete them.

use std::sync::Arc;

use machinist::api::cluster_api::names::{CONTROL_PLANE, OTHER_CONTROLLER};
use machinist::cluster::{Cache, Error, Indexed, Key, Requeue, Stored};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Management;

const NOTICE: &str = "Cluster API's own controller acts on this object too, so machinist leaves it alone";

impl Management {
    pub(super) async fn watch_for_other_controller(self: &Arc<Self>, stop: &CancellationToken) {
        self.notice(&self.families.deployments);
        self.notice(&self.families.sets);
        self.notice(&self.families.machines);
        self.notice(&self.health_checks);
        self.contested.run(stop, |key| self.clone().stand_back(key)).await;
    }

    /// Only a write that we see happen counts: an earlier one may be from a controller that has since been stopped.
    fn notice<K: Indexed>(self: &Arc<Self>, objects: &Cache<Stored<K>>) {
        let this = self.clone();
        objects.subscribe(move |change| {
            let (Some(old), Some(new)) = (&change.old, &change.new) else { return };
            // A control plane's provider writes conditions on its Machines, under the same name.
            let may_be_shared = new.labels.contains_key(CONTROL_PLANE);
            if new.writers.cluster_api_status > old.writers.cluster_api_status && this.serves(new) && !may_be_shared {
                this.contested.trigger(&new.made_for_it());
            }
        });
    }

    /// The `key` has the name as `Kind/name`.
    async fn stand_back(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        self.mark(&self.families.deployments, &key).await?;
        self.mark(&self.families.sets, &key).await?;
        self.mark(&self.families.machines, &key).await?;
        self.mark(&self.health_checks, &key).await.map(|()| Requeue::OnChange)
    }

    async fn mark<K: Indexed>(&self, objects: &Cache<Stored<K>>, key: &Key) -> Result<(), Error> {
        let name = key.name.split_once('/').filter(|(kind, _)| *kind == K::kind(&())).map(|(_, name)| name);
        let object = name.and_then(|name| objects.get(&key.sibling(name)));
        let Some(object) = object.filter(|object| self.serves(object)) else { return Ok(()) };
        objects.patch_any_version(&object, json!({"metadata": {"annotations": {OTHER_CONTROLLER: NOTICE}}})).await?;
        let message = format!("{NOTICE}. Stop that controller, and then remove the annotation {OTHER_CONTROLLER}.");
        self.context.events.warning(&object, "OtherController", &message);
        Ok(())
    }
}
