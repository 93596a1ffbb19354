//! A MachineHealthCheck, and the conditions that hold its verdict on a Machine.

use engine::health_check::{CheckedMachine, NodeObservation, Symptom};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::ApiResource;
use machinist::api::cluster_api::{Condition, Reference, Severity, names};
use machinist::api::{Invalid, names as own};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, External, Key, patch};
use serde_json::Value;

use super::conditions::{INFRASTRUCTURE_READY, OWNER_REMEDIATED, PAUSED, flag};
use super::machine::is_updated_by_upstream;
use super::machine_readiness::{HEALTH_CHECK, NODE_DELETED, NODE_HEALTHY};
use super::metadata::ManagedMetadata;
use super::templates::ExternalTemplate;
use super::{CapiHealthCheck, CapiMachine};
use crate::fleet::health::{
    ExternalRemediation, HealthCheck, HealthCheckReport, HealthCheckSpec, HealthChecked, RemediationStop, Remediator,
    Verdict,
};
use crate::fleet::machine::Machine;
use crate::fleet::{Connection, Object, StatusUpdate, Suspension};

const REMEDIATION_ALLOWED: &str = "RemediationAllowed";
const TOO_MANY_UNHEALTHY: &str = "TooManyUnhealthy";
const EXTERNALLY_REMEDIATED: &str = "ExternallyRemediated";

impl CapiHealthCheck {
    fn cluster(&self) -> Option<Key> {
        Some(self.key().sibling(&self.wire.spec.as_ref().ok()?.cluster_name))
    }

    /// Returns the template of an external remediation, with the field that names it.
    fn remediation_template(&self) -> Option<(&'static str, &Reference)> {
        self.wire.spec.as_ref().ok()?.remediation_template()
    }

    /// Returns the kind of the `template`, and that of a request. These are outside the contract with providers.
    async fn remediation_kinds(&self, field: &str, template: &Reference) -> Result<[ApiResource; 2], Error> {
        let externals = &self.api.externals;
        let request = Reference { kind: template.cloned_kind().into(), ..template.clone() };
        let kinds =
            async { Ok([externals.resolve_as_named(template).await?, externals.resolve_as_named(&request).await?]) };
        kinds.await.map_err(|error: Error| error.at(field))
    }

    /// A request for remediation is a clone of the template with the name of the Machine.
    async fn remediation_request(&self, machine: &dyn Machine) -> Result<Option<External>, Error> {
        let Some((field, template)) = self.remediation_template() else { return Ok(None) };
        let [_, kind] = self.remediation_kinds(field, template).await?;
        self.api.externals.get_as(kind, machine.key()).await
    }
}

impl Object for CapiHealthCheck {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        self.api.suspension(self, self.cluster().as_ref())
    }

    fn paused_status_patch(&self, _: Timestamp) -> Option<Value> {
        self.api.paused_patch(self, self.cluster().as_ref(), &self.wire.status.conditions)
    }

    fn last_rival_write(&self) -> Option<Timestamp> {
        self.writers.cluster_api_status
    }
}

impl HealthCheck for CapiHealthCheck {
    fn spec(&self) -> Result<HealthCheckSpec<'_>, Invalid> {
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;

        Ok(HealthCheckSpec {
            cluster: self.key().sibling(&spec.cluster_name),
            selector: &spec.selector,
            rules: spec.node_rules(),
            machine_rules: spec.machine_rules(),
            startup_timeout: spec.startup_timeout(),
            limit: spec.limit()?,
        })
    }

    fn defaults_patch(&self) -> Option<Value> {
        let cluster = self.cluster()?;
        let before = ManagedMetadata::of(self);
        let mut metadata = before.clone();
        metadata.label_with_cluster(&cluster.name);
        metadata.own_by_cluster(self.api.cluster_as_owner(&cluster));
        metadata.patch_from(&before)
    }

    fn last_recovery(&self) -> Timestamp {
        self.cluster().map_or(Timestamp::MIN, |cluster| self.api.workload_clusters.last_recovery(&cluster))
    }

    fn is_halted(&self) -> bool {
        self.wire.status.conditions.reason(REMEDIATION_ALLOWED) == Some(TOO_MANY_UNHEALTHY)
    }

    fn target_count(&self) -> usize {
        self.wire.status.targets.len()
    }

    fn status_update(&self, report: &HealthCheckReport) -> StatusUpdate {
        let before = &self.wire.status;
        let mut status = before.clone();
        status.observed_generation = self.generation;
        if let Some(counts) = &report.counts {
            status.expected_machines = Some(engine::count(counts.targets.iter()));
            status.current_healthy = Some(counts.healthy);
            status.remediations_allowed = Some(counts.remediations_allowed);
            status.targets.clone_from(&counts.targets);
        }
        let fails = |severity, reason, message| Condition::fails(REMEDIATION_ALLOWED, severity, reason, message);
        status.conditions.set(match &report.stop {
            None => flag(REMEDIATION_ALLOWED, true, ""),
            Some(RemediationStop::TooManyUnhealthy(message)) => fails(Severity::Warning, TOO_MANY_UNHEALTHY, message),
            Some(RemediationStop::Outage(trouble)) => {
                fails(Severity::Warning, trouble.reason.as_str(), &trouble.message)
            }
            Some(RemediationStop::Failed(trouble)) => fails(Severity::Error, trouble.reason.as_str(), &trouble.message),
        });
        status.conditions.set(flag(PAUSED, false, ""));
        (status.deprecated, status.v1beta2) = (None, None);
        self.api.schema().conform(&mut status.conditions, self.generation, &[]);

        let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
        let [old, new] = [before, &status].map(|status| {
            let stop = status.conditions.get(REMEDIATION_ALLOWED).filter(|allowed| allowed.status == "False");
            stop.map(Condition::reason_and_message)
        });
        update.warn_if_new(old, new);
        update
    }

    fn external_remediation(&self) -> Option<&dyn ExternalRemediation> {
        self.remediation_template().map(|_| self as _)
    }
}

#[async_trait::async_trait]
impl ExternalRemediation for CapiHealthCheck {
    async fn is_requested(&self, machine: &dyn Machine) -> Result<bool, Error> {
        Ok(self.remediation_request(machine).await?.is_some())
    }

    async fn request(&self, machine: &dyn Machine) -> Result<(), Error> {
        let Some(((field, reference), cluster)) = self.remediation_template().zip(self.cluster()) else {
            return Ok(());
        };
        reference.ensure_within(field, &cluster.namespace)?;
        let kinds = self.remediation_kinds(field, reference).await?;
        let template = ExternalTemplate::get_as(&self.api, field, &cluster, &reference.name, kinds).await?;
        if self.remediation_request(machine).await?.is_some() {
            return Ok(());
        }
        let owner = OwnerReference { controller: None, ..machine.as_controller() };
        let mut metadata = ManagedMetadata { owners: vec![owner], ..ManagedMetadata::default() };
        metadata.label_with_cluster(&cluster.name);
        self.api.externals.create(&template.clone_as(machine.name(), metadata), false).await
    }

    async fn withdraw(&self, machine: &dyn Machine) -> Result<(), Error> {
        let is_ours =
            |request: &External| request.object.owner_references().iter().any(|owner| *owner.uid == *machine.id.uid);
        match self.remediation_request(machine).await?.filter(is_ours) {
            Some(request) => self.api.externals.delete(&request).await,
            None => Ok(()),
        }
    }
}

impl HealthChecked for CapiMachine {
    fn checked<'a>(&'a self, node: Option<&'a Node>, now: Timestamp) -> CheckedMachine<'a> {
        let status = &self.wire.status;
        let has_registered = status.node_ref.is_some();
        let observation = match node.filter(|node| !node.deleted && (node.provider_id.is_some() || has_registered)) {
            Some(node) => {
                let conditions = node.conditions.iter().map(|condition| {
                    let since = condition.last_transition_time.as_ref().map_or(node.created, |time| time.0);
                    (&*condition.type_, &*condition.status, since)
                });
                NodeObservation::Node(conditions.collect())
            }
            None if status.has_vm() && matches!(self.connection(), Connection::NoCluster) => {
                NodeObservation::Node(Vec::new())
            }
            None if has_registered => {
                let lost =
                    status.conditions.get(NODE_HEALTHY).filter(|health| health.reason.as_deref() == Some(NODE_DELETED));
                NodeObservation::NodeLost(lost.and_then(Condition::since).unwrap_or(now))
            }
            None => {
                let ready = status.conditions.get(INFRASTRUCTURE_READY).filter(|vm| vm.status == "True");
                NodeObservation::NoNodeYet(ready.and_then(Condition::since).unwrap_or(self.created))
            }
        };
        CheckedMachine {
            requested: self.annotation(names::REMEDIATE).is_some(),
            has_failed: status.has_failed(),
            node: observation,
            conditions: status
                .conditions
                .iter()
                .map(|own| (&*own.r#type, &*own.status, own.since().unwrap_or(self.created)))
                .collect(),
        }
    }

    fn zone(&self) -> Option<&str> {
        self.wire.spec.as_ref().ok()?.zone()
    }

    fn is_left_alone(&self) -> bool {
        [names::PAUSED, own::OTHER_CONTROLLER].iter().any(|key| self.annotation(key).is_some())
            || is_updated_by_upstream(&self.wire)
    }

    fn skips_remediation(&self) -> bool {
        self.annotation(names::SKIP_REMEDIATION).is_some()
    }

    fn is_found_unhealthy(&self) -> bool {
        self.wire.status.conditions.is(HEALTH_CHECK, "False")
    }

    fn found_unhealthy_by(&self) -> Option<&str> {
        let verdict = self.wire.status.conditions.get(HEALTH_CHECK).filter(|_| self.is_found_unhealthy())?;
        self.annotation(own::UNHEALTHY_BY).or_else(|| author_in_format_1(verdict.reason_and_message().1))
    }

    fn verdict_patch(&self, verdict: &Verdict, now: Timestamp) -> Option<Value> {
        let before = &self.wire.status;
        let mut status = before.clone();
        match verdict {
            Verdict::Healthy => {
                status.conditions.set(flag(HEALTH_CHECK, true, ""));
                status.conditions.remove(EXTERNALLY_REMEDIATED);
                status.conditions.remove(OWNER_REMEDIATED);
            }
            Verdict::Unhealthy { finding, remediator } => {
                if let Some((symptom, message)) = finding {
                    status.conditions.set(Condition::fails(HEALTH_CHECK, Severity::Warning, reason(symptom), message));
                }
                if let Some(remediator) = remediator {
                    let kind = if *remediator == Remediator::Owner { OWNER_REMEDIATED } else { EXTERNALLY_REMEDIATED };
                    status.conditions.set(Condition::fails(kind, Severity::Warning, "WaitingForRemediation", ""));
                }
            }
        }
        if before.conditions.is(HEALTH_CHECK, "False") != status.conditions.is(HEALTH_CHECK, "False") {
            self.summarise(&mut status, now);
        }
        self.api.schema().conform(&mut status.conditions, self.generation, &[]);
        (status != *before).then(|| patch::between(before, &status))?
    }
}

fn reason(symptom: &Symptom) -> &'static str {
    match symptom {
        Symptom::Requested => "HasRemediateAnnotation",
        Symptom::Failure | Symptom::MachineCondition { .. } => "UnhealthyMachine",
        Symptom::NodeLost => NODE_DELETED,
        Symptom::NoNode => "NodeStartupTimeout",
        Symptom::Condition { .. } => "UnhealthyNode",
    }
}

/// Stored format 1 has the check's name only at the start of the verdict's message.
fn author_in_format_1(message: &str) -> Option<&str> {
    Some(message.strip_prefix("MachineHealthCheck ")?.split_once(':')?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_of_format_1_keeps_its_author() {
        assert_eq!(author_in_format_1("MachineHealthCheck gpu: its Node is gone"), Some("gpu"));
        assert_eq!(author_in_format_1("Condition Ready on node is reporting status False: for 5m"), None);
    }
}
