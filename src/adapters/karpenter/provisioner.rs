//! A Provisioner's spec and status, and the Machines that it makes.

use std::time::Duration;

use engine::Reason;
use engine::disrupt::{Budget, Policy};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use machinist::api::condition::{Condition, READY};
use machinist::api::karpenter::{self as wire, ClassRef, MachineSpec, Requests, Requirement, Taint, names};
use machinist::api::labels::{INSTANCE_TYPE, RESTARTED_AT, ZONE};
use machinist::api::state::PoolState;
use machinist::api::{Invalid, names as own, quantities, resources};
use machinist::cluster::{Error, Key, patch};
use serde_json::{Value, json};

use super::{KarpenterProvisioner, inline_class};
use crate::fleet::machine::NodeSpec;
use crate::fleet::pool::{
    NewMachine, Provisioner, ProvisionerReport, ProvisionerSpec, ProvisionerStatus, launch_failure_reason,
};
use crate::fleet::{Object, Suspension};

const ACTIVE: &str = "Active";
const LAUNCHES_FAILING: &str = "LaunchesFailing";
const BUDGET_INVALID: &str = "DisruptionBudgetInvalid";

fn node_spec(spec: &wire::ProvisionerSpec) -> NodeSpec {
    NodeSpec {
        labels: spec.labels.clone(),
        annotations: spec.annotations.clone(),
        taints: spec.taints.iter().map(Taint::read).collect(),
        startup_taints: spec.startup_taints.iter().map(Taint::read).collect(),
        requirements: spec.requirements.iter().filter_map(Requirement::read).collect(),
        kubelet: spec.kubelet_configuration.clone().unwrap_or_default(),
        is_well_known_label: wire::ProvisionerSpec::is_well_known,
    }
}

impl Object for KarpenterProvisioner {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        self.api.suspension(self.annotation(own::SERVED_FROM))
    }
}

#[async_trait::async_trait]
impl Provisioner for KarpenterProvisioner {
    fn state(&self) -> &PoolState {
        &self.wire.state
    }

    fn spec(&self) -> Result<ProvisionerSpec, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        let consolidates = spec.consolidation.as_ref().is_some_and(|consolidation| consolidation.enabled == Some(true));
        Ok(ProvisionerSpec {
            node: node_spec(spec),
            weight: spec.weight.unwrap_or(0),
            limits: spec.limits.as_ref().map(|limits| resources(&limits.resources)),
            disruption: Policy {
                empty_after: spec.ttl_seconds_after_empty.map(Duration::from_secs),
                expire_after: spec.ttl_seconds_until_expired.map(Duration::from_secs),
                consolidate_after: consolidates
                    .then_some(self.api.context.settings.provisioner.disruption.consolidate_after),
            },
        })
    }

    fn class(&self) -> Result<Key, Invalid> {
        match &self.wire.spec.as_ref().map_err(Clone::clone)?.provider_ref {
            Some(class) => self.api.resolve_class("spec.providerRef", class),
            None => Ok(Key::new(
                &self.api.context.settings.default_class_namespace,
                &format!("provisioner-{}", self.name()),
            )),
        }
    }

    fn ensure_class_is_its_own(&self) -> Result<(), Invalid> {
        let key = self.class()?;
        let is_taken = || self.api.context.classes.cache.get(&key).is_some_and(|class| !class.is_owned_by(self));
        if inline_class::inline(self).is_some() && is_taken() {
            return Err(Invalid::new(
                "spec.provider",
                format!("it needs the name of MachineClass {key}, which is not its own"),
            ));
        }
        Ok(())
    }

    async fn write_inline_class(&self) -> Result<(), Error> {
        inline_class::write(self).await
    }

    fn budget(&self) -> Result<Budget, Invalid> {
        wire::budget(&self.annotations)
    }

    fn node_label(&self) -> (String, String) {
        (names::PROVISIONER.into(), self.name().into())
    }

    fn new_machine(&self, new: NewMachine) -> Value {
        let spec = self.wire.spec.clone().unwrap_or_default();
        let chosen = [names::PROVISIONER, INSTANCE_TYPE, ZONE, names::CAPACITY_TYPE];
        let mut requirements = spec.requirements;
        requirements.retain(|requirement| !chosen.contains(&requirement.key.as_str()));
        requirements.extend(chosen.iter().filter_map(|key| Some(Requirement::equal(key, new.labels.get(*key)?))));
        let inline_class = || ClassRef { name: new.class.to_string(), ..ClassRef::default() };
        let machine_spec = MachineSpec {
            taints: spec.taints,
            startup_taints: spec.startup_taints,
            requirements,
            resources: Some(Requests { requests: quantities(new.requests) }),
            kubelet: spec.kubelet_configuration,
            machine_template_ref: Some(spec.provider_ref.unwrap_or_else(inline_class)),
        };

        let mut annotations = spec.annotations;
        annotations.extend(spec.provider.map(|inline| (names::INLINE_PROVIDER.into(), json!(inline).to_string())));
        annotations.extend(new.annotations);
        let mut machine = wire::Machine::new(new.name, machine_spec);
        machine.metadata.labels = Some(new.labels);
        machine.metadata.annotations = Some(annotations);
        machine.metadata.owner_references = Some(vec![OwnerReference { controller: None, ..self.as_controller() }]);
        json!(machine)
    }

    fn status(&self) -> ProvisionerStatus {
        let conditions = &self.wire.status.conditions;
        let problems =
            [conditions.get(READY).filter(|ready| ready.status == "False"), conditions.get(LAUNCHES_FAILING)];
        ProvisionerStatus {
            problems: problems
                .into_iter()
                .flatten()
                .map(|found| (found.reason_and_message().1.to_owned(), found.since()))
                .collect(),
            usage: resources(&self.wire.status.resources),
        }
    }

    fn status_patch(&self, report: &ProvisionerReport, now: Timestamp) -> Option<Value> {
        let before = &self.wire.status;
        let mut status = before.clone();
        if let Some(ready) = &report.ready {
            let ready = match ready {
                Ok(()) => Condition::holds(READY),
                Err(trouble) => Condition::new(READY, "False", trouble.reason.as_str(), &trouble.message),
            };
            status.conditions.set(ready.renamed(ACTIVE));
            status.conditions.set(ready);
        }
        let problem = |kind, reason: Reason, message: String| Condition::new(kind, "True", reason.as_str(), &message);
        let failing = report.last_launch_failure.as_ref();
        let failing =
            failing.map(|trouble| problem(LAUNCHES_FAILING, launch_failure_reason(trouble), trouble.to_string()));
        status.conditions.put(LAUNCHES_FAILING, failing);
        let invalid = report
            .invalid_budget
            .as_ref()
            .map(|invalid| problem(BUDGET_INVALID, Reason::InvalidAnnotation, invalid.to_string()));
        status.conditions.put(BUDGET_INVALID, invalid);
        status.resources = quantities(&report.usage);
        if status.resources != before.resources {
            status.last_scale_time = Some(Time(now));
        }
        patch::between(before, &status)
    }

    fn restart_patch(&self, now: Timestamp) -> Value {
        json!({"spec": {"annotations": {RESTARTED_AT: now}}})
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::adapters::karpenter::machine;
    use crate::fleet::pool::drift;

    #[test]
    fn f16_only_what_the_user_has_changed_is_drift() {
        // The launch and the Machine are as format 1 stores them.
        let launch = json!({
            "classNamespace": "default", "class": "a", "classHash": "1", "setup": "2", "instanceType": "c-2", "zone": "a",
            "capacityType": "spot", "priceMicros": 1, "capacity": {}, "allocatable": {},
            "inherited": {"labels": {"team": "red"}, "annotations": {}},
        });
        let launch = serde_json::from_value(launch).unwrap();
        let spec = json!({
            "taints": [{"key": "a", "effect": "NoSchedule"}, {"key": "b", "effect": ""}],
            "kubelet": {"kubeReserved": {"cpu": "1"}},
        });
        let labels = json!({"team": "edited", "karpenter.sh/capacity-type": "spot", "kubernetes.io/arch": "arm64"});
        let machine =
            machine::node_spec(&serde_json::from_value(spec).unwrap(), &serde_json::from_value(labels).unwrap());
        for (field, value, class_hash, expected) in [
            ("weight", json!(5), "1", None),
            ("providerRef", json!({"name": "renamed"}), "1", None),
            ("limits", json!({"resources": {"cpu": 1}}), "1", None),
            ("requirements", json!([{"key": "beta.kubernetes.io/arch", "operator": "Exists"}]), "1", None),
            (
                "requirements",
                json!([{"key": "kubernetes.io/arch", "operator": "In", "values": ["amd64"]}]),
                "1",
                Some(Reason::RequirementsDrifted),
            ),
            ("labels", json!({"tier": "gold"}), "1", Some(Reason::ProvisionerDrifted)),
            ("startupTaints", json!([{"key": "c", "effect": "NoExecute"}]), "1", Some(Reason::ProvisionerDrifted)),
            ("kubeletConfiguration", json!({"kubeReserved": {"cpu": 2}}), "1", Some(Reason::ProvisionerDrifted)),
            ("weight", json!(5), "9", Some(Reason::MachineClassDrifted)),
        ] {
            let mut wanted = json!({
                "labels": {"team": "red"},
                "taints": [{"key": "b", "value": "", "effect": "NoSchedule"}, {"key": "a", "effect": "NoSchedule"}],
                "kubeletConfiguration": {"kubeReserved": {"cpu": "1000m"}},
            });
            wanted[field] = value;
            let wanted = node_spec(&serde_json::from_value(wanted).unwrap());
            assert_eq!(drift(&wanted, class_hash, &machine, &launch).map(|drift| drift.reason), expected, "{field}");
        }
    }
}
