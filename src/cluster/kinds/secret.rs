use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::core::PartialObjectMeta;
use tokio::sync::OnceCell;

use crate::api::MADE_FOR;
use crate::api::extensions::names::{FOR_CLASS, PURPOSE};
use crate::cluster::{Cache, Cached, Cluster, Error, Identity, Lookup, patch};

pub type SecretData = BTreeMap<String, Vec<u8>>;

/// A Secret, of which only the metadata is watched. The data is read when it is first needed, once for each version.
pub struct Secret {
    pub id: Identity,
    pub finalizers: Vec<String>,
    pub deleted: bool,
    pub made_for: Option<Box<str>>,
    /// Whether Gardener's purpose label says that the Secret holds a MachineClass's user data.
    pub for_class: bool,
    data: OnceCell<SecretData>,
}

pub type Secrets = Cache<Secret>;

impl Secrets {
    pub async fn set_finalizer(&self, secret: &Secret, finalizer: &str, held: bool) -> Result<(), Error> {
        match patch::finalizer(&secret.finalizers, finalizer, held) {
            Some(patch) => self.patch(secret, patch).await.map(drop),
            None => Ok(()),
        }
    }
}

impl Secret {
    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|held| held == finalizer)
    }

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
        Self {
            id,
            finalizers: metadata.finalizers.unwrap_or_default(),
            deleted: metadata.deletion_timestamp.is_some(),
            made_for: metadata.annotations.and_then(|mut annotations| annotations.remove(MADE_FOR)).map(Into::into),
            for_class: metadata
                .labels
                .is_some_and(|labels| labels.get(PURPOSE).is_some_and(|purpose| purpose == FOR_CLASS)),
            data: OnceCell::new(),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        self.made_for.iter().map(|maker| Lookup::MadeFor(self.id.key.sibling(maker))).collect()
    }
}
