//! The contract with bootstrap and infrastructure providers, in its v1beta1 and v1beta2 spellings.

use engine::lifecycle::{Stage, VmView};
use kube::ResourceExt;
use machinist::api::cluster_api::{Condition, Machine, READY, Reference, Severity, clipped, names};
use machinist::api::gardener::Address;
use machinist::cluster::{Error, External, patch};
use serde_json::{Value, json};

use super::conditions::{BOOTSTRAP_READY, DELETED, DELETING, INFRASTRUCTURE_READY};
use super::is_external;
use crate::controllers::cluster_api::metadata::Marks;
use crate::controllers::machine::Pass;

/// Upstream's CRD takes no more.
const LONGEST_FAILURE: usize = 10_240;

fn is_ready(external: &External, newer_field: &str) -> bool {
    *external.at("/status/ready") == true || *external.at(&format!("/status/initialization/{newer_field}")) == true
}

/// The object's own Ready condition, as one of the Machine's.
fn mirror(kind: &str, external: Option<&External>, ready: bool, waiting: &str, absent: &Reference) -> Condition {
    let Some(external) = external else {
        return Condition::fails(
            kind,
            Severity::Warning,
            waiting,
            &format!("{} {} does not exist", absent.kind, absent.name),
        );
    };
    let mut conditions = external.at("/status/conditions").as_array().into_iter().flatten();
    let Some(own) = conditions.find(|condition| condition["type"] == READY) else {
        return if ready { Condition::holds(kind) } else { Condition::fails(kind, Severity::Info, waiting, "") };
    };
    let [status, severity, reason, message] =
        ["status", "severity", "reason", "message"].map(|key| own[key].as_str().unwrap_or_default());
    // These two would say that the hooks and the drain are behind us.
    let reason = if [DELETING, DELETED].contains(&reason) { "DeletedAtProvider" } else { reason };
    match (status, severity) {
        ("True", _) => Condition::holds(kind),
        ("False", "Error") => Condition::fails(kind, Severity::Error, reason, message),
        ("False", "Warning") => Condition::fails(kind, Severity::Warning, reason, message),
        ("False", _) => Condition::fails(kind, Severity::Info, reason, message),
        _ => Condition::new(kind, "Unknown", reason, message),
    }
}

impl Pass<'_, Machine> {
    pub(super) async fn follow_providers(&mut self) -> Result<(), Error> {
        let spec = self.spec();
        if self.machine.deleted {
            if is_external(&self.machine) {
                let found = self.own(&spec.infrastructure_ref).await?;
                self.answer = if found.is_some() { VmView::Present { stopped: false } } else { VmView::Absent };
                // Its Node may have joined before the object was ready.
                if let (None, Some(id)) =
                    (spec.provider_id(), found.as_ref().and_then(|found| found.text(&["/spec/providerID"])))
                {
                    self.set_spec(json!({"providerID": id})).await?;
                }
            }
            return Ok(());
        }
        if let Some(reference) = &spec.bootstrap.config_ref {
            self.follow_bootstrap(reference).await?;
        }
        if is_external(&self.machine) {
            self.follow_infrastructure(&spec.infrastructure_ref).await?;
        }
        Ok(())
    }

    async fn follow_bootstrap(&mut self, reference: &Reference) -> Result<(), Error> {
        let config = self.adopt(reference).await?;
        let has_secret = self.spec().bootstrap.data_secret().is_some();
        let ready = config.as_ref().is_some_and(|config| is_ready(config, "dataSecretCreated"));
        let mut condition =
            mirror(BOOTSTRAP_READY, config.as_ref(), ready || has_secret, "WaitingForDataSecret", reference);
        match config.as_ref().filter(|_| ready && !has_secret).map(|config| config.text(&["/status/dataSecretName"])) {
            Some(Some(name)) => self.set_spec(json!({"bootstrap": {"dataSecretName": name}})).await?,
            Some(None) => condition = incomplete(BOOTSTRAP_READY, reference, "status.dataSecretName"),
            None => {}
        }
        self.status.conditions.set(condition);
        self.copy_failure(config.as_ref()).await
    }

    async fn follow_infrastructure(&mut self, reference: &Reference) -> Result<(), Error> {
        let (found, was_ready) = (self.adopt(reference).await?, self.machine.status.infrastructure_ready);
        let ready = found.as_ref().is_some_and(|found| is_ready(found, "provisioned"));
        self.status.conditions.set(mirror(
            INFRASTRUCTURE_READY,
            found.as_ref(),
            ready,
            "WaitingForInfrastructure",
            reference,
        ));
        self.answer = if was_ready { VmView::Present { stopped: false } } else { VmView::Unfinished };
        let Some(infrastructure) = &found else {
            if !was_ready {
                return Ok(());
            }
            self.answer = VmView::Absent;
            let message = format!("{} {} has been deleted after it was ready", reference.kind, reference.name);
            return self.fail("InvalidConfiguration", &message).await;
        };

        match infrastructure.text(&["/spec/providerID"]).filter(|_| ready) {
            None if ready => self.status.conditions.set(incomplete(INFRASTRUCTURE_READY, reference, "spec.providerID")),
            None => {}
            Some(provider_id) => {
                let spec = self.spec();
                let zone = infrastructure.text(&["/spec/failureDomain", "/status/failureDomain"]).or(spec.zone());
                if (Some(provider_id), zone) != (spec.provider_id(), spec.zone()) {
                    self.set_spec(json!({"providerID": provider_id, "failureDomain": zone})).await?;
                }
                let addresses = infrastructure.at("/status/addresses").as_array().into_iter().flatten();
                self.status.addresses =
                    addresses.filter_map(|entry| serde_json::from_value::<Address>(entry.clone()).ok()).collect();
                self.answer = VmView::Present { stopped: false };
            }
        }
        if *infrastructure.at("/status/interruptible") == true && self.progress().stage != Stage::Creating {
            self.change_node(|settings| {
                let mut settings = settings.clone();
                settings.labels.insert(names::INTERRUPTIBLE.into(), String::new());
                settings
            })
            .await?;
        }
        self.copy_failure(Some(infrastructure)).await
    }

    async fn set_spec(&mut self, spec: Value) -> Result<(), Error> {
        self.machine = self.parent.machines.patch(&self.machine, json!({"spec": spec})).await?;
        Ok(())
    }

    async fn copy_failure(&mut self, external: Option<&External>) -> Result<(), Error> {
        let Some(external) = external else { return Ok(()) };
        let [reason, message] = ["failureReason", "failureMessage"]
            .map(|field| external.text(&[&format!("/status/{field}"), &format!("/status/deprecated/v1beta1/{field}")]));
        let Some(said) = message.or(reason) else { return Ok(()) };
        let (kind, name) = (&external.resource, external.object.name_any());
        let message = format!(
            "Failure detected from referenced resource {}, Kind={} with name {name:?}: {said}",
            kind.api_version, kind.kind
        );
        self.fail(reason.unwrap_or_default(), &message).await
    }

    /// It is final. The message is never left out, since an autoscaler goes by that.
    pub(super) async fn fail(&mut self, reason: &str, message: &str) -> Result<(), Error> {
        if !self.machine.status.has_failed() {
            self.status.failure_reason = clipped(reason, LONGEST_FAILURE);
            self.status.failure_message = clipped(message, LONGEST_FAILURE);
            self.save().await?;
            self.context.events.warning(&self.machine, "MachineFailed", message);
        }
        Ok(())
    }

    /// Whether something other than this Machine, or one of its name before a restore, controls the object.
    fn is_taken(&self, external: &External) -> bool {
        let mut controllers = external.object.owner_references().iter().filter(|owner| owner.controller == Some(true));
        controllers.any(|owner| (&*owner.kind, &*owner.name) != ("Machine", self.machine.name()))
    }

    /// The object, if it is there and is ours to delete.
    pub(super) async fn own(&self, reference: &Reference) -> Result<Option<External>, Error> {
        let namespace = &self.machine.key().namespace;
        if reference.ensure_within("", namespace).is_err() {
            return Ok(None);
        }
        // A VM outlives its provider's CRD, so that Machine waits for the provider to come back.
        let has_vm = *reference == self.spec().infrastructure_ref && self.spec().provider_id().is_some();
        match self.management().externals.get(namespace, reference).await {
            Err(error) if error.cause().ends_with("its CRD is not installed") && !has_vm => Ok(None),
            found => Ok(found?.filter(|external| !self.is_taken(external))),
        }
    }

    /// Makes the Machine its controller, which providers wait for, and passes on labels and annotations.
    async fn adopt(&self, reference: &Reference) -> Result<Option<External>, Error> {
        let externals = &self.management().externals;
        let Some(external) = externals.get(&self.machine.key().namespace, reference).await? else { return Ok(None) };
        if self.is_taken(&external) {
            return Err(Error::permanent(
                &format!("use {} {}", reference.kind, reference.name),
                "something else controls it",
            ));
        }
        let before = Marks::of_external(&external.object.metadata);
        let mut marks = before.clone();
        if !marks.owners.iter().any(|owner| *owner.uid == *self.machine.id.uid && owner.controller == Some(true)) {
            marks.owners.retain(|owner| {
                owner.controller != Some(true) && owner.kind != "MachineSet" && *owner.uid != *self.machine.id.uid
            });
            marks.owners.push(self.machine.as_controller());
        }
        marks.receive(&Marks::of(&self.machine).received());
        if let Some(patch) = patch::between(&before.beside(&()), &marks.beside(&())) {
            externals.patch(&external, patch).await?;
        }
        Ok(Some(external))
    }
}

fn incomplete(kind: &str, reference: &Reference, field: &str) -> Condition {
    let message = format!("{} {} is ready, and has no {field}", reference.kind, reference.name);
    Condition::fails(kind, Severity::Error, "InvalidProviderObject", &message)
}
