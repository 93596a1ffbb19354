use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::core::PartialObjectMeta;
use tokio::sync::OnceCell;

use crate::cluster::{Cache, Cached, Cluster, Error, Identity};

pub type SecretData = BTreeMap<String, Vec<u8>>;

/// Only metadata is watched. The data of a Secret is read when it is first needed, once for each version.
pub struct Secret {
    pub id: Identity,
    pub finalizers: Vec<String>,
    pub deleted: bool,
    data: OnceCell<SecretData>,
}

pub type Secrets = Cache<Secret>;

impl Secret {
    pub async fn data(self: &Arc<Self>, cluster: &Cluster) -> Result<&SecretData, Error> {
        let key = &self.id.key;
        self.data
            .get_or_try_init(async || {
                let api = Api::<core::Secret>::namespaced(cluster.client(), &key.namespace);
                let secret = cluster.read(|| format!("get Secret {key}"), api.get(&key.name)).await?;
                Ok(secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect())
            })
            .await
    }
}

impl Cached for Secret {
    type Wire = PartialObjectMeta<core::Secret>;

    fn from_wire(id: Identity, PartialObjectMeta { metadata, .. }: Self::Wire) -> Self {
        let deleted = metadata.deletion_timestamp.is_some();
        Self { id, finalizers: metadata.finalizers.unwrap_or_default(), deleted, data: OnceCell::new() }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}
