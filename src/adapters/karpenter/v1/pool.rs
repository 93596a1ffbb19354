//! A NodePool's spec, and the NodeClaims that it makes.

use engine::disrupt::{Budget, Policy};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::KubeletConfiguration;
use machinist::api::karpenter::v1::{
    ConsolidationPolicy, NodeClaim, NodeClaimSpec, NodePoolSpec, Requirement, TemplateSpec,
};
use machinist::api::karpenter::{self, Requests, Taint, names};
use machinist::api::labels::{INSTANCE_TYPE, Labels, RESTARTED_AT, ZONE, unaliased};
use machinist::api::state::PoolState;
use machinist::api::{Invalid, names as own, quantities, resources};
use machinist::cluster::patch;
use serde_json::{Value, json};

use super::claim::drift_fields;
use super::{POOL_KIND, Pool, pool_status};
use crate::adapters::karpenter::machine::read_taints;
use crate::adapters::karpenter::{pool, suspension};
use crate::fleet::machine::{Machine, NodeSpec};
use crate::fleet::pool::{NewMachine, Provisioner, ProvisionerReport, ProvisionerSpec, ProvisionerStatus};
use crate::fleet::{Object, PoolKind, Suspension};

/// A claim may have 100 requirements, and the last four are those of what was chosen.
const MAX_INHERITED_REQUIREMENTS: usize = 96;
const MAX_LISTED_TYPES: usize = 100;

impl Pool {
    fn own_labels(&self, template: &TemplateSpec) -> Labels {
        [
            (names::NODE_POOL.into(), self.name().into()),
            (names::NODE_CLASS.into(), template.node_class_ref.name.clone()),
        ]
        .into()
    }

    fn policy(&self, spec: &NodePoolSpec) -> Policy {
        let policy = spec.disruption.consolidation_policy;
        // Karpenter validates each removal for 15 s, which its default of no wait at all relies on.
        let shortest = self.api.context.settings.provisioner.disruption.consolidate_after;
        let wait =
            spec.disruption.consolidate_after.get().filter(|_| spec.replicas.is_none()).map(|wait| wait.max(shortest));
        Policy {
            empty_after: wait,
            consolidate_after: wait.filter(|_| policy != ConsolidationPolicy::WhenEmpty),
            is_balanced: policy == ConsolidationPolicy::Balanced,
        }
    }

    /// Returns a claim of this pool with the template's spec.
    fn claim(&self, name: &str, template: &TemplateSpec, labels: Labels, annotations: Labels) -> NodeClaim {
        let TemplateSpec { node_class_ref, taints, startup_taints, expire_after, termination_grace_period, .. } =
            template.clone();
        let spec = NodeClaimSpec {
            node_class_ref,
            requirements: narrowed(&template.requirements, &labels),
            resources: None,
            taints,
            startup_taints,
            expire_after,
            termination_grace_period,
        };
        let mut claim = NodeClaim::new(name, spec);
        claim.metadata.labels = Some(labels);
        claim.metadata.annotations = Some(annotations);
        claim.metadata.owner_references = Some(vec![OwnerReference { controller: None, ..self.as_controller() }]);
        claim
    }
}

/// Returns the pool's `requirements`, narrowed to what a claim with these `labels` has got. One with `minValues` stays
/// as it is, since it could not keep that with a single value.
fn narrowed(requirements: &[Requirement], labels: &Labels) -> Vec<Requirement> {
    let mut all = requirements[..requirements.len().min(MAX_INHERITED_REQUIREMENTS)].to_vec();
    for key in [names::NODE_POOL, INSTANCE_TYPE, ZONE, names::CAPACITY_TYPE] {
        all.retain(|each| unaliased(&each.key) != key || each.min_values.is_some());
        if let Some(value) = labels.get(key).filter(|_| all.iter().all(|each| unaliased(&each.key) != key)) {
            all.push(Requirement::among(key, vec![value.clone()]));
        }
    }
    all
}

impl Object for Pool {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        let foreign = self.wire.is_foreign.then_some(Suspension::OtherManager);
        foreign.or_else(|| suspension(&self.api.context, self.annotation(own::SERVED_FROM)))
    }
}

#[async_trait::async_trait]
impl Provisioner for Pool {
    fn state(&self) -> &PoolState {
        &self.wire.state
    }

    fn spec(&self) -> Result<ProvisionerSpec, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        let template = &spec.template.spec;
        // Both come from one read of the class, so that no machine is compared with the settings of a missing one.
        let (class, kubelet) = match self.api.resolve_class(&template.node_class_ref.name) {
            Ok((class, kubelet)) => (Ok(class), kubelet),
            Err(trouble) => (Err(trouble), KubeletConfiguration::default()),
        };
        Ok(ProvisionerSpec {
            node: NodeSpec {
                kind: &POOL_KIND,
                labels: spec.template.metadata.labels.clone(),
                annotations: spec.template.metadata.annotations.clone(),
                taints: read_taints(&template.taints),
                startup_taints: read_taints(&template.startup_taints),
                requirements: template.requirements.iter().filter_map(Requirement::read).collect(),
                min_values: template.requirements.iter().filter_map(Requirement::read_min_values).collect(),
                kubelet,
                others: drift_fields(
                    &template.node_class_ref,
                    &template.expire_after,
                    template.termination_grace_period.as_ref(),
                ),
            },
            class,
            own_labels: self.own_labels(template),
            replicas: spec.replicas,
            weight: spec.weight.unwrap_or(0),
            limits: (!spec.limits.is_empty()).then(|| resources(&spec.limits)),
            disruption: self.policy(spec),
        })
    }

    fn pool_kind(&self) -> &'static PoolKind {
        &POOL_KIND
    }

    fn budget(&self) -> Result<Budget, Invalid> {
        let limits = self.wire.spec.as_ref().map_err(Clone::clone)?.disruption.limits()?;
        karpenter::budget(&self.annotations, Some(limits))
    }

    fn new_machine(&self, new: NewMachine) -> Value {
        let Ok(NodePoolSpec { template, .. }) = &self.wire.spec else { return Value::Null };
        let mut annotations = template.metadata.annotations.clone();
        annotations.extend(new.annotations);
        let applied =
            [(names::PRICE_OVERLAY_APPLIED, new.is_repriced), (names::CAPACITY_OVERLAY_APPLIED, new.is_extended)];
        annotations.extend(applied.into_iter().filter(|(_, is_so)| *is_so).map(|(key, _)| (key.into(), "true".into())));
        if let Some(alternatives) = &new.alternatives {
            annotations.insert(names::MIN_VALUES_RELAXED.into(), (!alternatives.meet_min_values).to_string());
        }

        let mut claim = self.claim(new.name, &template.spec, new.labels, annotations);
        claim.spec.resources = Some(Requests { requests: quantities(new.requests) });
        if let Some(mut types) = new.alternatives.map(|all| all.instance_types).filter(|types| !types.is_empty()) {
            types.truncate(MAX_LISTED_TYPES);
            let listed = claim.spec.requirements.extract_if(.., |each| unaliased(&each.key) == INSTANCE_TYPE);
            let min_values = listed.filter_map(|each| each.min_values).max();
            let min_values = min_values.map(|wanted| wanted.min(engine::count(types.iter())));
            claim.spec.requirements.push(Requirement { min_values, ..Requirement::among(INSTANCE_TYPE, types) });
        }
        json!(claim)
    }

    /// The claim has the Machine's own taints, so that it drifts if the template has others.
    fn adopted_machine(&self, machine: &dyn Machine, annotations: Labels) -> Option<Value> {
        let template = &self.wire.spec.as_ref().ok()?.template.spec;
        let NodeSpec { mut labels, taints, startup_taints, .. } = machine.provisioned()?.node_spec().ok()?;
        labels.remove(names::PROVISIONER);
        labels.extend(self.own_labels(template));
        let mut claim = self.claim(machine.name(), template, labels, annotations);
        claim.spec.taints = taints.iter().map(Taint::from).collect();
        claim.spec.startup_taints = startup_taints.iter().map(Taint::from).collect();
        claim.metadata.finalizers = Some(vec![names::FINALIZER.into()]);
        Some(json!(claim))
    }

    fn status(&self) -> ProvisionerStatus {
        pool::status(&self.wire.status.conditions, &self.wire.status.resources)
    }

    fn status_patch(&self, report: &ProvisionerReport, _: Timestamp) -> Option<Value> {
        let mut patch = patch::between(&self.wire.status, &pool_status::updated(self, report))?;
        // A count that is absent reads as zero, and still has to be written.
        patch["nodes"] = report.machines.into();
        Some(patch)
    }

    fn restart_patch(&self, now: Timestamp) -> Value {
        json!({"spec": {"template": {"metadata": {"annotations": {RESTARTED_AT: now}}}}})
    }
}
