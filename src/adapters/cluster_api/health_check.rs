//! A MachineHealthCheck, and the conditions that hold its verdict on a Machine.

use engine::health_check::{CheckedMachine, NodeObservation, Rule, Symptom};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use machinist::api::cluster_api::{Condition, Reference, Severity, names};
use machinist::api::{Invalid, names as own};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, External, Key, patch};
use serde_json::Value;

use super::machine_status::{self, HEALTH_CHECK, INFRASTRUCTURE_READY, NODE_HEALTHY, NODE_NOT_FOUND, OWNER_REMEDIATED};
use super::metadata::ManagedMetadata;
use super::templates::ExternalTemplate;
use super::{CapiHealthCheck, CapiMachine};
use crate::fleet::health::{
    ExternalRemediation, HealthCheck, HealthCheckReport, HealthCheckSpec, HealthChecked, RemediationStop, Verdict,
};
use crate::fleet::machine::Machine;
use crate::fleet::{Connection, Object, StatusUpdate, Suspension};

const REMEDIATION_ALLOWED: &str = "RemediationAllowed";
const TOO_MANY_UNHEALTHY: &str = "TooManyUnhealthy";
const TEMPLATE_FIELD: &str = "spec.remediationTemplate";

impl CapiHealthCheck {
    fn cluster(&self) -> Option<Key> {
        Some(self.key().sibling(&self.wire.spec.as_ref().ok()?.cluster_name))
    }

    fn remediation_template(&self) -> Option<&Reference> {
        self.wire.spec.as_ref().ok()?.remediation_template.as_ref()
    }

    /// A request for remediation is a clone of the template with the name of the Machine.
    async fn remediation_request(&self, machine: &dyn Machine) -> Result<Option<External>, Error> {
        let Some(template) = self.remediation_template() else { return Ok(None) };
        let request =
            Reference { kind: template.cloned_kind().into(), name: machine.name().into(), ..template.clone() };
        self.api.externals.get(&machine.key().namespace, &request).await
    }
}

impl Object for CapiHealthCheck {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        self.api.suspension(self, self.wire.spec.as_ref().ok().map(|spec| &*spec.cluster_name))
    }

    fn last_rival_write(&self) -> Option<Timestamp> {
        self.writers.cluster_api_status
    }
}

impl HealthCheck for CapiHealthCheck {
    fn spec(&self) -> Result<HealthCheckSpec<'_>, Invalid> {
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        let rules = spec.unhealthy_conditions.iter();
        Ok(HealthCheckSpec {
            cluster: self.key().sibling(&spec.cluster_name),
            selector: &spec.selector,
            rules: rules
                .map(|rule| Rule { condition: &rule.r#type, status: &rule.status, timeout: rule.timeout.get() })
                .collect(),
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
            status.expected_machines = engine::count(counts.targets.iter());
            status.current_healthy = counts.healthy;
            status.remediations_allowed = counts.remediations_allowed;
            status.targets.clone_from(&counts.targets);
        }
        let fails = |severity, reason, message| Condition::fails(REMEDIATION_ALLOWED, severity, reason, message);
        status.conditions.set(match &report.stop {
            None => Condition::holds(REMEDIATION_ALLOWED),
            Some(RemediationStop::TooManyUnhealthy(message)) => fails(Severity::Warning, TOO_MANY_UNHEALTHY, message),
            Some(RemediationStop::Outage(trouble)) => {
                fails(Severity::Warning, trouble.reason.as_str(), &trouble.message)
            }
            Some(RemediationStop::Failed(trouble)) => fails(Severity::Error, trouble.reason.as_str(), &trouble.message),
        });
        let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
        update.warn_if_new(
            before.conditions.problem(REMEDIATION_ALLOWED),
            status.conditions.problem(REMEDIATION_ALLOWED),
        );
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
        let Some((reference, cluster)) = self.remediation_template().zip(self.cluster()) else { return Ok(()) };
        reference.ensure_within(TEMPLATE_FIELD, &cluster.namespace)?;
        let template = ExternalTemplate::get(&self.api, TEMPLATE_FIELD, &cluster, reference).await?;
        if self.api.externals.get(&cluster.namespace, &template.reference_to_clone(machine.name())).await?.is_some() {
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
    fn checked<'a>(&self, node: Option<&'a Node>, now: Timestamp) -> CheckedMachine<'a> {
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
            None if status.infrastructure_ready && matches!(self.connection(), Connection::NoCluster) => {
                NodeObservation::Node(Vec::new())
            }
            None if has_registered => {
                let lost = status
                    .conditions
                    .get(NODE_HEALTHY)
                    .filter(|health| health.reason.as_deref() == Some(NODE_NOT_FOUND));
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
        }
    }

    fn zone(&self) -> Option<&str> {
        self.wire.spec.as_ref().ok()?.zone()
    }

    fn is_left_alone(&self) -> bool {
        [names::PAUSED, own::OTHER_CONTROLLER].iter().any(|key| self.annotation(key).is_some())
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

    fn verdict_patch(&self, verdict: &Verdict) -> Option<Value> {
        let before = &self.wire.status;
        let mut status = before.clone();
        match verdict {
            Verdict::Healthy => {
                status.conditions.set(Condition::holds(HEALTH_CHECK));
                status.conditions.remove(OWNER_REMEDIATED);
            }
            Verdict::Unhealthy { finding, remediate } => {
                if let Some((symptom, message)) = finding {
                    status.conditions.set(Condition::fails(HEALTH_CHECK, Severity::Warning, reason(symptom), message));
                }
                if *remediate {
                    status.conditions.set(Condition::fails(
                        OWNER_REMEDIATED,
                        Severity::Warning,
                        "WaitingForRemediation",
                        "",
                    ));
                }
            }
        }
        machine_status::summarise(&mut status);
        (status != *before).then(|| patch::between(before, &status))?
    }
}

fn reason(symptom: &Symptom) -> &'static str {
    match symptom {
        Symptom::Requested => "HasRemediateMachineAnnotation",
        Symptom::Failure => "MachineHasFailure",
        Symptom::NodeLost => NODE_NOT_FOUND,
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
