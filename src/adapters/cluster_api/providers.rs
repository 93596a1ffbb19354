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
use super::machine_status::{BOOTSTRAP_READY, DELETED, DELETING, INFRASTRUCTURE_READY};
use super::metadata::ManagedMetadata;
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
        let spec = self.readable_spec()?;
        let reference = &spec.infrastructure_ref;
        let was_ready = self.wire.status.infrastructure_ready;
        let Some(object) = self.adopt(reference).await? else {
            let message = format!("{} {} has been deleted after it was ready", reference.kind, reference.name);
            return Ok(VmStatus {
                view: if was_ready { VmView::Deleted } else { VmView::Awaited },
                condition: Some(missing(INFRASTRUCTURE_READY, "WaitingForInfrastructure", reference)),
                failure: was_ready.then(|| TerminalFailure::lost_vm(message)),
                ..VmStatus::default()
            });
        };

        let is_ready = is_ready(&object, "provisioned");
        let found = found_vm(&object, spec).filter(|_| is_ready);
        let condition = if is_ready && found.is_none() {
            incomplete(INFRASTRUCTURE_READY, reference, "spec.providerID")
        } else {
            mirror(INFRASTRUCTURE_READY, "WaitingForInfrastructure", &object, is_ready)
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
        let spec = self.readable_spec()?;
        let Some(object) = self.own_object(&spec.infrastructure_ref).await? else { return Ok(VmView::Deleted.into()) };
        // The Node may have joined before the object was ready, and only the provider ID leads to it.
        let found = found_vm(&object, spec).filter(|_| spec.provider_id().is_none());
        Ok(VmStatus { found, ..VmView::Present { stopped: false }.into() })
    }

    async fn delete(&self) -> Result<Deletion, Error> {
        self.delete_object(&self.readable_spec()?.infrastructure_ref).await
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
        let bootstrap = &self.readable_spec()?.bootstrap;
        let Some(reference) = &bootstrap.config_ref else {
            return Ok(BootstrapStatus { condition: Condition::holds(BOOTSTRAP_READY), failure: None, patch: None });
        };
        let Some(config) = self.adopt(reference).await? else {
            let condition = missing(BOOTSTRAP_READY, "WaitingForDataSecret", reference);
            return Ok(BootstrapStatus { condition, failure: None, patch: None });
        };
        let has_secret = bootstrap.data_secret().is_some();
        let is_ready = is_ready(&config, "dataSecretCreated");
        let condition = mirror(BOOTSTRAP_READY, "WaitingForDataSecret", &config, is_ready || has_secret);
        let mut status = BootstrapStatus { condition, failure: failure(&config), patch: None };
        if is_ready && !has_secret {
            match config.text(&["/status/dataSecretName"]) {
                Some(name) => status.patch = Some(json!({"spec": {"bootstrap": {"dataSecretName": name}}})),
                None => status.condition = incomplete(BOOTSTRAP_READY, reference, "status.dataSecretName"),
            }
        }
        Ok(status)
    }

    async fn delete(&self) -> Result<Deletion, Error> {
        match &self.readable_spec()?.bootstrap.config_ref {
            Some(reference) => self.delete_object(reference).await,
            None => Ok(Deletion::Done),
        }
    }
}

impl CapiMachine {
    fn readable_spec(&self) -> Result<&MachineSpec, Error> {
        self.wire.spec.as_ref().map_err(|invalid| invalid.clone().into())
    }

    /// Whether something other than this Machine, or one of its name before a restore, controls the object.
    fn is_taken(&self, object: &External) -> bool {
        let mut controllers = object.object.owner_references().iter().filter(|owner| owner.controller == Some(true));
        controllers.any(|owner| owner.kind != "Machine" || owner.name != self.name())
    }

    /// Returns the object, if it exists and is this Machine's to delete.
    async fn own_object(&self, reference: &Reference) -> Result<Option<External>, Error> {
        let externals = &self.api.externals;
        let namespace = &self.key().namespace;
        if reference.ensure_within("", namespace).is_err() {
            return Ok(None);
        }
        // A VM outlives its provider's CRD, so a Machine that has one waits for the provider to come back.
        let spec = self.readable_spec()?;
        let has_vm = *reference == spec.infrastructure_ref && spec.provider_id().is_some();
        if !has_vm && externals.resolve_if_installed(reference).await?.is_none() {
            return Ok(None);
        }
        Ok(externals.get(namespace, reference).await?.filter(|object| !self.is_taken(object)))
    }

    async fn delete_object(&self, reference: &Reference) -> Result<Deletion, Error> {
        match self.own_object(reference).await? {
            None => Ok(Deletion::Done),
            Some(object) if object.object.metadata.deletion_timestamp.is_some() => Ok(Deletion::Awaited),
            Some(object) => self.api.externals.delete(&object).await.map(|()| Deletion::Requested),
        }
    }

    /// Makes the Machine the object's controller, which providers wait for, and propagates labels and annotations.
    async fn adopt(&self, reference: &Reference) -> Result<Option<External>, Error> {
        let externals = &self.api.externals;
        let Some(object) = externals.get(&self.key().namespace, reference).await? else { return Ok(None) };
        if self.is_taken(&object) {
            return Err(Error::permanent(
                &format!("use {} {}", reference.kind, reference.name),
                "something else controls it",
            ));
        }
        let before = ManagedMetadata::of_external(&object.object.metadata);
        let mut metadata = before.clone();
        let uid = &*self.id.uid;
        if !metadata.owners.iter().any(|owner| owner.uid == uid && owner.controller == Some(true)) {
            metadata
                .owners
                .retain(|owner| owner.controller != Some(true) && owner.kind != "MachineSet" && owner.uid != uid);
            metadata.owners.push(self.as_controller());
        }
        metadata.receive(&ManagedMetadata::of(self).received());
        if let Some(patch) = metadata.patch_from(&before) {
            externals.patch(&object, patch).await?;
        }
        Ok(Some(object))
    }
}

fn is_ready(object: &External, v1beta2_field: &str) -> bool {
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

/// Returns the object's own Ready condition as the Machine's condition of this `kind`.
fn mirror(kind: &str, waiting_reason: &str, object: &External, is_ready: bool) -> Condition {
    let mut conditions = object.at("/status/conditions").as_array().into_iter().flatten();
    let Some(own) = conditions.find(|condition| condition["type"] == READY) else {
        return if is_ready {
            Condition::holds(kind)
        } else {
            Condition::fails(kind, Severity::Info, waiting_reason, "")
        };
    };
    let field = |name| own[name].as_str().unwrap_or_default();
    let message = field("message");
    // On a Machine, these two reasons would say that its hooks and its drain are over.
    let reason = if [DELETING, DELETED].contains(&field("reason")) { "DeletedAtProvider" } else { field("reason") };
    match (field("status"), field("severity")) {
        ("True", _) => Condition::holds(kind),
        ("False", "Error") => Condition::fails(kind, Severity::Error, reason, message),
        ("False", "Warning") => Condition::fails(kind, Severity::Warning, reason, message),
        ("False", _) => Condition::fails(kind, Severity::Info, reason, message),
        _ => Condition::new(kind, "Unknown", reason, message),
    }
}

fn missing(kind: &str, waiting_reason: &str, reference: &Reference) -> Condition {
    Condition::fails(
        kind,
        Severity::Warning,
        waiting_reason,
        &format!("{} {} does not exist", reference.kind, reference.name),
    )
}

fn incomplete(kind: &str, reference: &Reference, field: &str) -> Condition {
    let message = format!("{} {} is ready, and has no {field}", reference.kind, reference.name);
    Condition::fails(kind, Severity::Error, "InvalidProviderObject", &message)
}
