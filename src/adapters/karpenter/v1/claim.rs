//! A NodeClaim as the model sees it.

use std::collections::BTreeMap;

use engine::disrupt::Lifetime;
use engine::drain::Policy;
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::lifecycle::{NodeView, Stage, Trouble};
use engine::schedule::Resources;
use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::karpenter::names;
use machinist::api::karpenter::v1::{NodeClaimSpec, NodeClassRef, Period, PeriodOrNever, Requirement};
use machinist::api::labels::Labels;
use machinist::api::state::MachineState;
use machinist::api::{Invalid, KubeletConfiguration, resources};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, patch};
use serde_json::{Value, json};

use super::claim_status::{self, DISRUPTION_TYPES, MILESTONES};
use super::{Claim, POOL_KIND};
use crate::adapters::karpenter::machine::{self as common, read_taints};
use crate::fleet::machine::{
    DesiredMachine, DisruptionStatus, FoundVm, Machine, MachineReport, ManagedNodeSettings, NodeSpec, ObservedMachine,
    Provisioned,
};
use crate::fleet::{Connection, Object, PoolKind, Suspension};

/// Returns the further fields in which a claim drifts from its pool. Durations are normalised, so `60m` equals `1h`.
pub fn drift_fields(
    class: &NodeClassRef,
    expire_after: &PeriodOrNever,
    grace_period: Option<&Period>,
) -> BTreeMap<&'static str, String> {
    BTreeMap::from([
        ("nodeClassRef.name", class.name.clone()),
        ("expireAfter", format!("{:?}", expire_after.get())),
        ("terminationGracePeriod", format!("{:?}", grace_period.map(Period::get))),
    ])
}

impl Claim {
    /// A claim keeps the settings that it was launched with, whatever becomes of its class.
    fn kubelet(&self, spec: &NodeClaimSpec) -> KubeletConfiguration {
        let settings = match &self.wire.state.launch {
            Some(launch) => launch.kubelet.as_deref().cloned(),
            None => self.api.resolve_class(&spec.node_class_ref.name).ok().map(|(_, kubelet)| kubelet),
        };
        settings.unwrap_or_default()
    }

    /// Returns when the drain of the deleted claim began, or would begin, and the limits on it.
    fn drain(&self, now: Timestamp) -> (Timestamp, Policy) {
        let lifetime = self.lifetime();
        if !self.deleted || lifetime.grace_period.is_none() {
            return (now, Policy::NEVER_FORCE);
        }
        let progress = self.observed().progress;
        let started = if progress.stage == Stage::Draining { progress.clock_start(now) } else { now };
        let pods = (self as &dyn Machine).node().map(|node| self.api.target.pods_on(&node)).unwrap_or_default();
        let longest = pods.iter().filter(|pod| !pod.belongs_to_node()).map(|pod| pod.grace_period()).max();
        let timeout = lifetime.drain_timeout(started, longest.unwrap_or_default());
        (started, Policy { timeout, ends_pods_in_time: true, ..Policy::NEVER_FORCE })
    }
}

impl Object for Claim {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        (!self.api.serves(&self.wire)).then_some(Suspension::OtherManager)
    }
}

#[async_trait::async_trait]
impl Machine for Claim {
    fn state(&self) -> &MachineState {
        &self.wire.state
    }

    fn desired(&self) -> Result<DesiredMachine, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        let mut taints = [read_taints(&spec.taints), read_taints(&spec.startup_taints)].concat();
        taints.retain(|taint| taint.key != names::UNREGISTERED);
        taints.push(Taint::new(names::UNREGISTERED, "", "NoExecute"));
        let mut desired = common::desired(self, taints, &self.kubelet(spec));
        desired.drain.policy = self.drain(Timestamp::now()).1;
        Ok(desired)
    }

    fn observed(&self) -> ObservedMachine<'_> {
        let status = &self.wire.status;
        MILESTONES.observe(self, &status.conditions, self.wire.provider_id(), status.node_name.is_some())
    }

    fn class(&self) -> Option<Key> {
        Some(self.wire.state.launch.as_ref()?.class_key())
    }

    fn connection(&self) -> Connection {
        Connection::Up(self.api.target.clone())
    }

    fn phase(&self) -> String {
        format!("{:?}", self.observed().progress.stage)
    }

    fn status_message(&self) -> Option<&str> {
        MILESTONES.message(&self.wire.status.conditions)
    }

    /// Labels a handwritten claim with its class, and annotates a deleted one with the end of its drain.
    async fn defaults_patch(&self) -> Result<Option<Value>, Error> {
        let Ok(spec) = &self.wire.spec else { return Ok(None) };
        let mut patch = None::<Value>;
        if !self.deleted && !self.labels.contains_key(names::NODE_CLASS) {
            patch.get_or_insert_default()["metadata"]["labels"][names::NODE_CLASS] = json!(spec.node_class_ref.name);
        }
        let (started, policy) = self.drain(Timestamp::now());
        if let Some(timeout) = policy.timeout.filter(|_| self.annotation(names::TERMINATION_TIMESTAMP).is_none()) {
            patch.get_or_insert_default()["metadata"]["annotations"][names::TERMINATION_TIMESTAMP] =
                json!(Time(after(started, timeout)));
        }
        Ok(patch)
    }

    fn vm_patch(&self, vm: &FoundVm) -> Value {
        common::vm_patch(vm)
    }

    fn status_patch(&self, report: &MachineReport, node: Option<&Node>, _: NodeView, now: Timestamp) -> Option<Value> {
        let before = &self.wire.status;
        let after = claim_status::updated(&self.wire, report, node, now);
        (after != *before).then(|| patch::between(before, &after))?
    }

    /// The rest is applied only once, when the Node registers. An adopted Node did that under another API.
    fn node_settings(&self, _: &DesiredMachine, current: &NodeSettings) -> ManagedNodeSettings {
        let mut managed = ManagedNodeSettings::default();
        if current.labels.contains_key(names::REGISTERED) {
            let own =
                [names::NODE_POOL, names::NODE_CLASS].into_iter().filter_map(|key| self.labels.get_key_value(key));
            managed.wanted.labels = own.map(|(key, value)| (key.clone(), value.clone())).collect();
        }
        managed
    }

    fn is_node_initializing(&self, node: &Node) -> bool {
        claim_status::awaited_on(&self.wire, node).is_some()
    }

    fn provisioned(&self) -> Option<&dyn Provisioned> {
        Some(self)
    }
}

impl Provisioned for Claim {
    fn pool_kind(&self) -> &'static PoolKind {
        &POOL_KIND
    }

    fn provisioner(&self) -> Option<Key> {
        self.wire.node_pool_name().filter(|_| !self.wire.is_foreign).map(Key::global)
    }

    fn owner(&self) -> Option<Key> {
        common::owner_of_kind(self, "NodePool")
    }

    fn node_spec(&self) -> Result<NodeSpec, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        Ok(NodeSpec {
            kind: &POOL_KIND,
            labels: self.labels.clone(),
            annotations: Labels::new(),
            taints: read_taints(&spec.taints),
            startup_taints: read_taints(&spec.startup_taints),
            requirements: spec.requirements.iter().filter_map(Requirement::read).collect(),
            min_values: spec.requirements.iter().filter_map(Requirement::read_min_values).collect(),
            kubelet: self.kubelet(spec),
            others: drift_fields(&spec.node_class_ref, &spec.expire_after, spec.termination_grace_period.as_ref()),
        })
    }

    fn request(&self) -> Result<(Key, Resources), Trouble> {
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        let (class, _) = self.api.resolve_class(&spec.node_class_ref.name)?;
        Ok((class, spec.resources.as_ref().map(|asked| resources(&asked.requests)).unwrap_or_default()))
    }

    fn lifetime(&self) -> Lifetime {
        let spec = self.wire.spec.as_ref().ok();
        let may_force = !self.api.context.settings.defaults.never_force_drain;
        Lifetime {
            born: self.wire.state.adopted.as_ref().map_or(self.created, |adopted| adopted.created),
            expire_after: spec.and_then(|spec| spec.expire_after.get()),
            grace_period: spec
                .and_then(|spec| spec.termination_grace_period.as_ref())
                .filter(|_| may_force)
                .map(Period::get),
        }
    }

    /// Karpenter taints a Node throughout its termination. One whose deletion is held stays open.
    fn is_closed(&self) -> bool {
        let is_draining = || {
            let progress = self.observed().progress;
            progress.stage == Stage::Draining && progress.held_since.is_none()
        };
        common::is_closed(&self.wire.status.conditions) || (self.deleted && is_draining())
    }

    fn disruption_status(&self) -> DisruptionStatus {
        common::disruption_status(&self.wire.status.conditions, DISRUPTION_TYPES)
    }

    fn stays_since(&self) -> Option<Timestamp> {
        common::stays_since(&self.wire.status.conditions)
    }

    fn disruption_patch(&self, disruption: &DisruptionStatus) -> Option<Value> {
        let before = &self.wire.status;
        let after = claim_status::with_disruption(&self.wire, disruption);
        (after != *before).then(|| patch::between(before, &after))?
    }
}
