use k8s_openapi::api::core::v1 as core;

use crate::api::autoscaler::names::{PRIORITIES_KEY, STATUS_KEY};
use crate::cluster::{Cached, Identity};

/// A ConfigMap, with only the data keys that the autoscaler reads.
pub struct ConfigMap {
    pub id: Identity,
    pub status: Option<String>,
    pub priorities: Option<String>,
}

impl Cached for ConfigMap {
    type Wire = core::ConfigMap;

    fn from_wire(id: Identity, map: core::ConfigMap) -> Self {
        let mut data = map.data.unwrap_or_default();
        Self { id, status: data.remove(STATUS_KEY), priorities: data.remove(PRIORITIES_KEY) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}
