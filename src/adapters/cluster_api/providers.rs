//! The contract with bootstrap and infrastructure providers, in its v1beta1 and v1beta2 forms.
//!
//! A provider does its work once a Machine controls its object, and undoes it when that object is deleted.

use engine::lifecycle::{Trouble, VmView};
use kube::ResourceExt;
use machinist::api::cluster_api::{Condition, MachineSpec, READY, Reference, Severity, names};
use machinist::api::labels::ZONE;
use machinist::cluster::{Error, External};
use serde_json::{Value, json};

use super::CapiMachine;
use super::conditions::{self, DOES_NOT_EXIST, INFRASTRUCTURE_READY, NOT_READY};
use super::machine_status::BOOTSTRAP_CONFIG_READY;
use super::metadata::ManagedMetadata;
use super::v1beta1::VM_IS_GOING;
use crate::fleet::machine::{
    BootstrapProvider, BootstrapStatus, Deletion, FoundVm, InfrastructureProvider, TerminalFailure, VmStatus,
};

#[async_trait::async_trait]
impl InfrastructureProvider for CapiMachine {
    /// A provider has no way to say beforehand whether it works.
    async fn check(&self) -> Result<(), Trouble> {
        Ok(())
    }

    async fn ensure(&self) -> Result<VmStatus, Error> {
        let spec = usable_spec(self)?;
        let reference = &spec.infrastructure_ref;
        let was_ready = self.wire.status.has_vm();
        let Some(object) = adopt(self, reference).await.map_err(|error| error.at("spec.infrastructureRef"))? else {
            let message = format!("{} {} has been deleted after it was ready", reference.kind, reference.name);
            return Ok(VmStatus {
                view: if was_ready { VmView::Deleted } else { VmView::Awaited },
                condition: Some(missing(INFRASTRUCTURE_READY, reference)),
                failure: was_ready.then(|| TerminalFailure::lost_vm(message)),
                ..VmStatus::default()
            });
        };

        let is_ready = is_ready(&object, "provisioned");
        let found = found_vm(&object, spec).filter(|_| is_ready);
        let condition = if is_ready && found.is_none() {
            incomplete(INFRASTRUCTURE_READY, reference, "spec.providerID")
        } else {
            mirror(INFRASTRUCTURE_READY, &object, is_ready)
        };
        let addresses = object.at("/status/addresses").as_array().into_iter().flatten();
        let is_interruptible = *object.at("/status/interruptible") == true;
        Ok(VmStatus {
            view: if was_ready || found.is_some() { VmView::Present { stopped: false } } else { VmView::Awaited },
            addresses: found
                .is_some()
                .then(|| addresses.filter_map(|entry| serde_json::from_value(entry.clone()).ok()).collect()),
            found,
            driver_state: None,
            condition: Some(condition),
            failure: failure(&object),
            node_labels: is_interruptible.then(|| (names::INTERRUPTIBLE.into(), String::new())).into_iter().collect(),
        })
    }

    async fn observe(&self) -> Result<VmStatus, Error> {
        let spec = usable_spec(self)?;
        let Some(object) = own_object(self, &spec.infrastructure_ref).await? else { return Ok(VmView::Deleted.into()) };
        // The Node may have joined before the object was ready, and only the provider ID leads to it.
        let found = found_vm(&object, spec).filter(|_| spec.provider_id().is_none());
        Ok(VmStatus { found, ..VmView::Present { stopped: false }.into() })
    }

    async fn delete(&self) -> Result<Deletion, Error> {
        delete_object(self, &usable_spec(self)?.infrastructure_ref).await
    }

    fn is_recorded(&self, found: Option<&FoundVm>) -> bool {
        let (Ok(spec), Some(found)) = (&self.wire.spec, found) else { return true };
        spec.provider_id() == Some(&found.provider_id) && spec.zone() == found.placement.get(ZONE).map(String::as_str)
    }

    fn record_patch(&self, found: &FoundVm) -> Value {
        json!({"spec": {"providerID": found.provider_id, "failureDomain": found.placement.get(ZONE)}})
    }

    /// The bootstrap provider issues the credentials, and so it revokes them.
    async fn revoke_join_credentials(&self) -> Result<(), Error> {
        Ok(())
    }
}

#[async_trait::async_trait]
impl BootstrapProvider for CapiMachine {
    async fn ensure(&self) -> Result<BootstrapStatus, Error> {
        let bootstrap = &usable_spec(self)?.bootstrap;
        let Some(reference) = &bootstrap.config_ref else {
            return Ok(BootstrapStatus {
                condition: conditions::ready(BOOTSTRAP_CONFIG_READY),
                failure: None,
                patch: None,
            });
        };
        let Some(config) = adopt(self, reference).await.map_err(|error| error.at("spec.bootstrap.configRef"))? else {
            let condition = missing(BOOTSTRAP_CONFIG_READY, reference);
            return Ok(BootstrapStatus { condition, failure: None, patch: None });
        };
        let has_secret = bootstrap.data_secret().is_some();
        let is_ready = is_ready(&config, "dataSecretCreated");
        let condition = mirror(BOOTSTRAP_CONFIG_READY, &config, is_ready || has_secret);
        let mut status = BootstrapStatus { condition, failure: failure(&config), patch: None };
        if is_ready && !has_secret {
            match config.text(&["/status/dataSecretName"]) {
                Some(name) => status.patch = Some(json!({"spec": {"bootstrap": {"dataSecretName": name}}})),
                None => status.condition = incomplete(BOOTSTRAP_CONFIG_READY, reference, "status.dataSecretName"),
            }
        }
        Ok(status)
    }

    async fn delete(&self) -> Result<Deletion, Error> {
        match &usable_spec(self)?.bootstrap.config_ref {
            Some(reference) => delete_object(self, reference).await,
            None => Ok(Deletion::Done),
        }
    }
}

fn usable_spec(machine: &CapiMachine) -> Result<&MachineSpec, Error> {
    machine.readable_spec().map_err(|invalid| invalid.clone().into())
}

/// Whether something other than the Machine, or one of its name before a restore, controls the object.
fn is_taken(machine: &CapiMachine, object: &External) -> bool {
    let mut controllers = object.object.owner_references().iter().filter(|owner| owner.controller == Some(true));
    controllers.any(|owner| owner.kind != "Machine" || owner.name != machine.name())
}

/// Returns the object, if it exists and is the Machine's to delete.
async fn own_object(machine: &CapiMachine, reference: &Reference) -> Result<Option<External>, Error> {
    let externals = &machine.api.externals;
    let namespace = &machine.key().namespace;
    if reference.ensure_within("", namespace).is_err() {
        return Ok(None);
    }
    // A VM outlives its provider's CRD, so a Machine that has one waits for the provider to come back.
    let spec = usable_spec(machine)?;
    let has_vm = *reference == spec.infrastructure_ref && spec.provider_id().is_some();
    if !has_vm && !externals.is_installed(reference).await? {
        return Ok(None);
    }
    Ok(externals.get(namespace, reference).await?.filter(|object| !is_taken(machine, object)))
}

async fn delete_object(machine: &CapiMachine, reference: &Reference) -> Result<Deletion, Error> {
    match own_object(machine, reference).await? {
        None => Ok(Deletion::Done),
        Some(object) if object.object.metadata.deletion_timestamp.is_some() => Ok(Deletion::Awaited),
        Some(object) => machine.api.externals.delete(&object).await.map(|()| Deletion::Requested),
    }
}

/// Makes the Machine the object's controller, which providers wait for, and propagates labels and annotations.
async fn adopt(machine: &CapiMachine, reference: &Reference) -> Result<Option<External>, Error> {
    let externals = &machine.api.externals;
    let Some(object) = externals.get(&machine.key().namespace, reference).await? else { return Ok(None) };
    if is_taken(machine, &object) {
        return Err(Error::permanent(
            &format!("use {} {}", reference.kind, reference.name),
            "something else controls it",
        ));
    }
    let before = ManagedMetadata::of_external(&object.object.metadata);
    let mut metadata = before.clone();
    let uid = &*machine.id.uid;
    if !metadata.owners.iter().any(|owner| owner.uid == uid && owner.controller == Some(true)) {
        metadata
            .owners
            .retain(|owner| owner.controller != Some(true) && owner.kind != "MachineSet" && owner.uid != uid);
        metadata.owners.push(machine.as_controller());
    }
    metadata.receive(&ManagedMetadata::of(machine).received());
    if let Some(patch) = metadata.patch_from(&before) {
        externals.patch(&object, patch).await?;
    }
    Ok(Some(object))
}

/// Whether a provider is done with the object, by either contract.
pub fn is_ready(object: &External, v1beta2_field: &str) -> bool {
    *object.at("/status/ready") == true || *object.at(&format!("/status/initialization/{v1beta2_field}")) == true
}

fn found_vm(object: &External, machine: &MachineSpec) -> Option<FoundVm> {
    let zone = object.text(&["/spec/failureDomain", "/status/failureDomain"]).or(machine.zone());
    Some(FoundVm {
        provider_id: object.text(&["/spec/providerID"])?.into(),
        node_name: None,
        image_id: None,
        placement: zone.map(|zone| (ZONE.into(), zone.into())).into_iter().collect(),
    })
}

fn failure(object: &External) -> Option<TerminalFailure> {
    let field = |name| object.text(&[&format!("/status/{name}"), &format!("/status/deprecated/v1beta1/{name}")]);
    let reason = field("failureReason");
    let cause = field("failureMessage").or(reason)?;
    let message = format!(
        "Failure detected from referenced resource {}, Kind={} with name {:?}: {cause}",
        object.resource.api_version,
        object.resource.kind,
        object.object.name_any(),
    );
    Some(TerminalFailure { reason: reason.unwrap_or_default().into(), message })
}

/// Returns the object's own Ready condition, or else whether it `is_ready`, as a condition of this `kind`.
pub fn mirror(kind: &str, object: &External, is_ready: bool) -> Condition {
    mirror_of(READY, kind, object, is_ready)
}

/// Like [`mirror`], for the object's condition of the type `source`.
pub fn mirror_of(source: &str, kind: &str, object: &External, is_ready: bool) -> Condition {
    let mut reported = object.at("/status/conditions").as_array().into_iter().flatten();
    let Some(own) = reported.find(|condition| condition["type"] == source) else {
        let message = format!("Waiting for {} {}", object.resource.kind, object.object.name_any());
        return if is_ready {
            conditions::ready(kind)
        } else {
            Condition::fails(kind, Severity::Info, NOT_READY, &message)
        };
    };
    let field = |name| own[name].as_str().unwrap_or_default();
    let message = field("message");
    let reason = match conditions::valid_reason(field("reason"), NOT_READY) {
        reason if VM_IS_GOING.contains(&reason) => "DeletedAtProvider",
        reason => reason,
    };
    match (field("status"), field("severity")) {
        ("True", _) => conditions::ready(kind),
        ("False", "Error") => Condition::fails(kind, Severity::Error, reason, message),
        ("False", "Warning") => Condition::fails(kind, Severity::Warning, reason, message),
        ("False", "") => Condition::new(kind, "False", reason, message),
        ("False", _) => Condition::fails(kind, Severity::Info, reason, message),
        _ => Condition::new(kind, "Unknown", reason, message),
    }
}

pub fn missing(kind: &str, reference: &Reference) -> Condition {
    let message = format!("{} {} does not exist", reference.kind, reference.name);
    Condition::fails(kind, Severity::Warning, DOES_NOT_EXIST, &message)
}

fn incomplete(kind: &str, reference: &Reference, field: &str) -> Condition {
    let message = format!("{} {} is ready, and has no {field}", reference.kind, reference.name);
    Condition::fails(kind, Severity::Error, "InvalidProviderObject", &message)
}
