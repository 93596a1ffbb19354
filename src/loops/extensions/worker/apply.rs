//! Writes a Worker's Secrets, classes and deployments, and removes the ones that are no longer wanted.

use machinist::api::MADE_FOR;
use machinist::api::extensions::{Worker, names};
use machinist::api::gardener::names::FORCE_DELETION;
use machinist::cluster::{Cache, Error, Indexed, Stored};
use serde_json::json;

use super::{health, machines_of, surplus_deployments};
use crate::adapters::extensions::objects::{self, MetadataEdits, SecretPurpose};
use crate::adapters::extensions::worker::{self, ZonePlan};
use crate::adapters::extensions::{Problem, credentials_secret};
use crate::loops::extensions::pass::Pass;
use crate::loops::extensions::secrets;

/// Whether an object had to be created or patched.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Sent,
    Unneeded,
}

/// Writes the Secret, the class and the deployment of the `plan`, and returns whether the deployment had to be written.
pub async fn write_zone(pass: &Pass<'_, Worker>, plan: &ZonePlan<'_>) -> Result<Write, Problem> {
    let classes = &pass.context.classes.cache;
    if let Some(class) = classes.get(&pass.sibling(&plan.class_name)) {
        let is_adoptable = class.labels.contains_key(names::PURPOSE);
        objects::claim(&pass.object, "MachineClass", class.name(), class.annotation(MADE_FOR), is_adoptable)?;
    }
    secrets::write(pass, &plan.class_name, &plan.secret(), SecretPurpose::MachineClass).await?;
    write(pass, classes, &plan.class_name, plan.class_metadata(), |_| plan.class()).await?;
    let deployments = &pass.extensions.deployments;
    Ok(write(pass, deployments, &plan.name, plan.deployment_metadata(), |existing| plan.deployment(existing)).await?)
}

/// Creates the object, or patches what differs. `desired_spec` is given the existing spec, if there is one.
async fn write<K: Indexed>(
    pass: &Pass<'_, Worker>,
    cache: &Cache<Stored<K>>,
    name: &str,
    edits: MetadataEdits,
    desired_spec: impl FnOnce(Option<&K::Spec>) -> K::Spec,
) -> Result<Write, Error> {
    let key = pass.sibling(name);
    let Some(existing) = cache.get(&key) else {
        let object = objects::new_object::<K>(&pass.object, name, edits, &desired_spec(None));
        cache.create_json(&key, &object).await?;
        return Ok(Write::Sent);
    };
    let spec = desired_spec(existing.spec.as_ref().ok());
    let Some(patch) = objects::object_patch(&pass.object, &existing, edits, &spec) else { return Ok(Write::Unneeded) };
    cache.patch(&existing, patch).await?;
    Ok(Write::Sent)
}

/// Points all of the Worker's classes at its present credentials. A class that is no longer wanted still needs them to
/// delete its Machines.
pub async fn refresh_credentials(pass: &Pass<'_, Worker>) -> Result<(), Error> {
    let Some(credentials) = credentials_secret(&pass.object) else { return Ok(()) };
    let classes = &pass.context.classes.cache;
    for class in pass.owned(classes) {
        classes.amend(&class, worker::credentials_patch(&class, &credentials)).await?;
    }
    Ok(())
}

/// Writes the present Keystone settings into the Secrets of all of the Worker's classes, wanted or not.
pub async fn refresh_keystone(pass: &Pass<'_, Worker>, keystone: &[(&str, &str)]) -> Result<(), Problem> {
    for secret in pass.owned(&pass.context.classes.secrets) {
        let data = worker::with_keystone(secret.data(&pass.context.control).await?, keystone);
        secrets::write(pass, &secret.id.key.name, &data, SecretPurpose::MachineClass).await?;
    }
    Ok(())
}

/// Deletes the Worker's objects that none of the `plans` asks for. Returns a message if something is still awaited.
pub async fn remove_all_but(pass: &Pass<'_, Worker>, plans: &[ZonePlan<'_>]) -> Result<Option<String>, Problem> {
    let surplus = surplus_deployments(pass, plans);
    for deployment in &surplus {
        if !deployment.deleted {
            // A stale Worker must not cost a deployment its machines.
            pass.cache().confirm(&pass.object).await?;
            pass.extensions.deployments.delete(deployment).await?;
        }
    }
    health::check(pass, &surplus).await?;
    if !surplus.is_empty() {
        let names: Vec<&str> = surplus.iter().map(|deployment| deployment.name()).collect();
        return Ok(Some(format!("Waiting until these MachineDeployments are gone: {}", names.join(", "))));
    }

    remove_unused_classes(pass, plans).await?;
    if pass.object.deleted
        && let Some(class) = pass.owned(&pass.context.classes.cache).first()
    {
        return Ok(Some(format!("Waiting until no Machine uses the MachineClass {}", class.name())));
    }
    Ok(None)
}

/// Deletes the classes, and their Secrets, that neither a plan nor a Machine uses.
async fn remove_unused_classes(pass: &Pass<'_, Worker>, plans: &[ZonePlan<'_>]) -> Result<(), Error> {
    let classes = &pass.context.classes;
    let is_unused = |name: &str| plans.iter().all(|plan| plan.class_name != name) && machines_of(pass, name).is_empty();
    for class in pass.owned(&classes.cache) {
        if !class.deleted && is_unused(class.name()) {
            classes.cache.delete(&class).await?;
        }
    }
    for secret in pass.owned(&classes.secrets) {
        if !secret.deleted && is_unused(&secret.id.key.name) {
            classes.secrets.delete(&secret).await?;
        }
    }
    Ok(())
}

/// Labels the Worker's Machines so that they are deleted without a drain.
pub async fn skip_drains(pass: &Pass<'_, Worker>) -> Result<(), Error> {
    let classes = &pass.context.classes;
    for class in pass.owned(&classes.cache) {
        for machine in machines_of(pass, class.name()) {
            if !machine.labels.contains_key(FORCE_DELETION) {
                let patch = json!({"metadata": {"labels": {FORCE_DELETION: "True"}}});
                classes.gardener_machines.patch_any_version(&machine, patch).await?;
            }
        }
    }
    Ok(())
}
