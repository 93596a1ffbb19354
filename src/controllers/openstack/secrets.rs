//! The Secrets that are written for an object, and the finalizer on the one that it logs in with.

use std::sync::Arc;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1 as core;
use kube::api::ObjectMeta;
use machinist::api::MADE_FOR;
use machinist::api::extensions::names::{FOR_CLASS, PURPOSE, SECRET_FINALIZER};
use machinist::cluster::kinds::{Secret, SecretData};
use machinist::cluster::{Error, Key, Lookup, Requeue, patch};
use serde_json::json;

use super::Extensions;
use super::access::credentials_secret;
use super::pass::{Extension, Pass};
use super::problem::Problem;

impl Extensions {
    pub(super) async fn release_secret(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let classes = &self.context.classes;
        let _exclusive = classes.lock_finalizers().await;
        let needed = self.infrastructures.needs(&key) || self.control_planes.needs(&key) || self.workers.needs(&key);
        if let Some(secret) = classes.secrets.get(&key).filter(|_| !needed) {
            classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, false).await?;
        }
        Ok(Requeue::OnChange)
    }
}

impl<K: Extension> Pass<K> {
    /// Without its credentials, nothing that was made could be deleted.
    pub(super) async fn hold_credentials(&self) -> Result<(), Problem> {
        let classes = &self.parent.context.classes;
        let _exclusive = classes.lock_finalizers().await;
        match credentials_secret(&self.object).and_then(|key| classes.secrets.get(&key)) {
            Some(secret) if !secret.deleted => {
                Ok(classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, true).await?)
            }
            Some(secret) if secret.has_finalizer(SECRET_FINALIZER) || self.object.deleted => Ok(()),
            _ => Err(Problem::missing("spec.secretRef: the Secret is being deleted")),
        }
    }

    /// Fails unless an existing object is this one's to write. `made_for` is its annotation, and `adoptable` says that
    /// Gardener's extension made it for the same end.
    pub(super) fn claim(&self, kind: &str, name: &str, made_for: Option<&str>, adoptable: bool) -> Result<(), Problem> {
        let ours = self.object.made_for_it().name;
        match made_for {
            Some(maker) if maker == &*ours => Ok(()),
            None if adoptable => Ok(()),
            Some(other) => Err(Problem::misconfigured(format!("the {kind} {name} belongs to {other}"))),
            None => Err(Problem::misconfigured(format!(
                "the {kind} {name} exists and is left alone; delete it, or annotate it {MADE_FOR}={ours} to have it overwritten"
            ))),
        }
    }

    pub(super) fn metadata(&self, name: &str) -> ObjectMeta {
        ObjectMeta {
            name: Some(name.into()),
            namespace: Some(self.namespace().into()),
            annotations: Some([(MADE_FOR.into(), self.object.made_for_it().name.to_string())].into()),
            ..ObjectMeta::default()
        }
    }

    pub(super) async fn put_secret(&self, name: &str, data: &SecretData, for_class: bool) -> Result<(), Problem> {
        let context = &self.parent.context;
        let wire =
            |data: &SecretData| data.iter().map(|(key, value)| (key.clone(), ByteString(value.clone()))).collect();
        let Some(secret) = context.classes.secrets.get(&self.object.key().sibling(name)) else {
            let labels = for_class.then(|| [(PURPOSE.into(), FOR_CLASS.into())].into());
            let metadata = ObjectMeta { labels, ..self.metadata(name) };
            let secret = core::Secret { metadata, data: Some(wire(data)), ..core::Secret::default() };
            return Ok(context.classes.secrets.create(&secret).await.map(drop)?);
        };
        self.claim("Secret", name, secret.made_for.as_deref(), for_class && secret.for_class)?;
        let change = patch::between(&wire(secret.data(&context.control).await?), &wire(data));
        if change.is_some() || secret.made_for.is_none() {
            let patch = json!({"metadata": {"annotations": self.signature()}, "data": change.unwrap_or(json!({}))});
            context.classes.secrets.patch(&secret, patch).await?;
        }
        Ok(())
    }

    pub(super) fn own_secrets(&self) -> Vec<Arc<Secret>> {
        self.parent.context.classes.secrets.find(&Lookup::MadeFor(self.object.made_for_it()))
    }
}
