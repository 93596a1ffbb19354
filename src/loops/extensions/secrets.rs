//! Reads and writes an extension object's Secrets, and keeps a finalizer on the Secret that holds its credentials.

use std::sync::Arc;

use engine::extension;
use machinist::api::extensions::names::SECRET_FINALIZER;
use machinist::cluster::kinds::SecretData;
use machinist::cluster::{Error, Key, Lookup, Requeue};

use super::pass::Pass;
use super::{Controller, Extension, Extensions};
use crate::adapters::extensions::objects::{self, SecretPurpose};
use crate::adapters::extensions::{Problem, credentials_secret};

/// Returns the data of the Secret that the spec names in this `field`.
pub async fn read<K: Extension>(pass: &Pass<'_, K>, field: &str, key: &Key) -> Result<SecretData, Problem> {
    let classes = &pass.context.classes;
    if !classes.may_use(pass.namespace(), key) {
        let remedy = format!("start the manager with --secret-namespace {} to allow it", key.namespace);
        return Err(Problem::misconfigured(format!("{field}: Secret {key} is in another namespace; {remedy}")));
    }
    let Some(secret) = classes.secrets.get(key) else {
        return Err(Problem::missing(format!("{field}: Secret {key} does not exist")));
    };
    Ok(secret.data(&pass.context.control).await?.clone())
}

/// Creates a Secret for the object, or patches what differs.
pub async fn write<K: Extension>(
    pass: &Pass<'_, K>,
    name: &str,
    data: &SecretData,
    purpose: SecretPurpose,
) -> Result<(), Problem> {
    let secrets = &pass.context.classes.secrets;
    let Some(secret) = secrets.get(&pass.sibling(name)) else {
        secrets.create(&objects::new_secret(&pass.object, name, data, purpose)).await?;
        return Ok(());
    };
    let is_adoptable = purpose == SecretPurpose::MachineClass && secret.for_class;
    objects::claim(&pass.object, "Secret", name, secret.made_for.as_deref(), is_adoptable)?;
    let old = secret.data(&pass.context.control).await?;
    if let Some(patch) = objects::secret_patch(&pass.object, &secret, old, data) {
        secrets.patch(&secret, patch).await?;
    }
    Ok(())
}

/// Puts the finalizer on the object's credentials, since nothing that is made could be deleted without them.
pub async fn hold_credentials<K: Extension>(pass: &Pass<'_, K>) -> Result<(), Problem> {
    let classes = &pass.context.classes;
    let _exclusive = classes.lock_finalizers().await;
    if let Some(secret) = credentials_secret(&pass.object).and_then(|key| classes.secrets.get(&key)) {
        if !secret.deleted {
            return Ok(classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, true).await?);
        }
        if extension::may_use_deleted_secret(secret.has_finalizer(SECRET_FINALIZER), pass.object.deleted) {
            return Ok(());
        }
    }
    Err(Problem::missing("spec.secretRef: the Secret is being deleted"))
}

/// Takes the finalizer off a Secret whose credentials no object needs any more.
pub async fn release_credentials(extensions: Arc<Extensions>, key: Key) -> Result<Requeue, Error> {
    let classes = &extensions.context.classes;
    let _exclusive = classes.lock_finalizers().await;
    let is_needed = is_needed_by(&extensions.infrastructures, &key)
        || is_needed_by(&extensions.control_planes, &key)
        || is_needed_by(&extensions.workers, &key);
    if !is_needed && let Some(secret) = classes.secrets.get(&key) {
        classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, false).await?;
    }
    Ok(Requeue::OnChange)
}

/// Whether a `K` that may still have something to clean up has its credentials in the `secret`.
fn is_needed_by<K: Extension>(controller: &Controller<K>, secret: &Key) -> bool {
    let users = controller.cache.find(&Lookup::UsesSecret(secret.clone()));
    users.iter().any(|object| object.has_finalizer(K::FINALIZER) && credentials_secret(object).as_ref() == Some(secret))
}
