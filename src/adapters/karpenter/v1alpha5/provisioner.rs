//! A Provisioner's spec and status, and the Machines that it makes.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::Reason;
use engine::disrupt::{Budget, Policy};
use engine::lifecycle::Trouble;
use engine::schedule::resources::NODES;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use machinist::api::condition::{Condition, READY};
use machinist::api::karpenter::{self as wire, ClassRef, MachineSpec, Requests, Requirement, names};
use machinist::api::labels::{INSTANCE_TYPE, RESTARTED_AT, ZONE};
use machinist::api::state::PoolState;
use machinist::api::{Invalid, names as own, quantities, resources};
use machinist::cluster::{Error, patch};
use serde_json::{Value, json};

use super::{KarpenterProvisioner, POOL_KIND, inline_class};
use crate::adapters::karpenter::machine::read_taints;
use crate::adapters::karpenter::{pool, suspension};
use crate::fleet::machine::NodeSpec;
use crate::fleet::pool::{NewMachine, Provisioner, ProvisionerReport, ProvisionerSpec, ProvisionerStatus};
use crate::fleet::{Object, PoolKind, Suspension};

const ACTIVE: &str = "Active";

fn node_spec(spec: &wire::ProvisionerSpec) -> NodeSpec {
    NodeSpec {
        kind: &POOL_KIND,
        labels: spec.labels.clone(),
        annotations: spec.annotations.clone(),
        taints: read_taints(&spec.taints),
        startup_taints: read_taints(&spec.startup_taints),
        requirements: spec.requirements.iter().filter_map(Requirement::read).collect(),
        min_values: Vec::new(),
        kubelet: spec.kubelet_configuration.clone().unwrap_or_default(),
        others: BTreeMap::new(),
    }
}

impl Object for KarpenterProvisioner {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        suspension(&self.api.context, self.annotation(own::SERVED_FROM))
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
            class: match &spec.provider_ref {
                Some(class) => self.api.resolve_class("spec.providerRef", class).map_err(Into::into),
                None => Ok(inline_class::class_key(self)),
            },
            own_labels: [(names::PROVISIONER.into(), self.name().into())].into(),
            replicas: None,
            weight: spec.weight.unwrap_or(0),
            limits: spec.limits.as_ref().map(|limits| resources(&limits.resources)),
            disruption: Policy {
                empty_after: spec.ttl_seconds_after_empty.map(Duration::from_secs),
                is_balanced: false,
                consolidate_after: consolidates
                    .then_some(self.api.context.settings.provisioner.disruption.consolidate_after),
            },
        })
    }

    fn pool_kind(&self) -> &'static PoolKind {
        &POOL_KIND
    }

    fn ensure_usable(&self) -> Result<(), Trouble> {
        let adopter = self.api.node_pools.as_ref().and_then(|node_pools| node_pools.adopter_of(self.name()));
        if let Some(adopter) = adopter.filter(|adopter| adopter.status.conditions.is(READY, "True")) {
            let message = format!(
                "{} takes its place. Delete it once the Machines that it launched are adopted.",
                adopter.title()
            );
            return Err(Trouble::new(Reason::Superseded, message));
        }
        let key = inline_class::class_key(self);
        let is_taken = || self.api.context.classes.cache.get(&key).is_some_and(|class| !class.is_owned_by(self));
        if inline_class::inline(self).is_some() && is_taken() {
            let problem = format!("it needs the name of MachineClass {key}, which is not its own");
            return Err(Invalid::new("spec.provider", problem).into());
        }
        Ok(())
    }

    async fn write_inline_class(&self) -> Result<(), Error> {
        inline_class::write(self).await
    }

    fn budget(&self) -> Result<Budget, Invalid> {
        wire::budget(&self.annotations, None)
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
        pool::status(&self.wire.status.conditions, &self.wire.status.resources)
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
        pool::report_problems(&mut status.conditions, report);
        status.resources = quantities(&report.usage);
        status.resources.remove(NODES);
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
    use crate::adapters::karpenter::v1alpha5::machine;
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
            let class = drift::Class { hash: class_hash, image: None };
            assert_eq!(
                drift::of_launch(&wanted, class, &machine, &launch, None).map(|drift| drift.reason),
                expected,
                "{field}"
            );
        }
    }
}
