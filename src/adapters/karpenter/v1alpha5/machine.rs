//! A Machine as the model sees it.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::disrupt::Lifetime;
use engine::lifecycle::node::NodeSettings;
use engine::lifecycle::{NodeView, Stage, Trouble};
use engine::schedule::Resources;
use jiff::Timestamp;
use machinist::api::karpenter::MachineSpec;
use machinist::api::karpenter::Requirement;
use machinist::api::labels::Labels;
use machinist::api::state::MachineState;
use machinist::api::{Invalid, names, resources};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Key, patch};
use serde_json::Value;

use super::machine_status::{self, DISRUPTION_TYPES, MILESTONES};
use super::{KarpenterMachine, POOL_KIND};
use crate::adapters::karpenter::machine::{self as common, read_taints};
use crate::adapters::karpenter::{stages, suspension};
use crate::fleet::machine::{
    DesiredMachine, DisruptionStatus, FoundVm, Machine, MachineReport, ManagedNodeSettings, NodeSpec, ObservedMachine,
    Provisioned,
};
use crate::fleet::{Connection, Object, PoolKind, Suspension};

impl KarpenterMachine {
    fn is_handed_over(&self) -> bool {
        let Some(node_pools) = &self.api.node_pools else { return self.annotation(names::HANDED_TO).is_some() };
        // A GitOps tool deletes the Provisioner as it applies the NodePool, and that must not cost the Machines.
        let awaits_adoption = || {
            let machine: &dyn Machine = self;
            let Some(owner) = self.owner().filter(|_| self.deleted) else { return false };
            stages::stage(&self.wire.status.conditions) == Stage::Running
                && self.wire.state.deleted_by.is_none()
                && !machine.is_in_command()
                && !machine.is_replacement()
                && self.api.provisioners.get(&owner).is_none_or(|provisioner| provisioner.deleted)
                && node_pools.adopter_of(&owner.name).is_some()
        };
        // A driver would give a new Machine the VM that has its marks, although that is a NodeClaim's by now.
        self.annotation(names::HANDED_TO).is_some() || node_pools.has_adopted(self.key()) || awaits_adoption()
    }
}

pub fn node_spec(spec: &MachineSpec, labels: &Labels) -> NodeSpec {
    NodeSpec {
        kind: &POOL_KIND,
        labels: labels.clone(),
        annotations: Labels::new(),
        taints: read_taints(&spec.taints),
        startup_taints: read_taints(&spec.startup_taints),
        requirements: spec.requirements.iter().filter_map(Requirement::read).collect(),
        min_values: Vec::new(),
        kubelet: spec.kubelet.clone().unwrap_or_default(),
        others: BTreeMap::new(),
    }
}

impl Object for KarpenterMachine {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        let by_class =
            suspension(&self.api.context, self.wire.state.launch.as_ref().map(|launch| &*launch.class_namespace));
        by_class.or_else(|| self.is_handed_over().then_some(Suspension::HandedOver))
    }
}

#[async_trait::async_trait]
impl Machine for KarpenterMachine {
    fn state(&self) -> &MachineState {
        &self.wire.state
    }

    fn desired(&self) -> Result<DesiredMachine, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        let taints = [read_taints(&spec.taints), read_taints(&spec.startup_taints)].concat();
        Ok(common::desired(self, taints, &spec.kubelet.clone().unwrap_or_default()))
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

    fn vm_patch(&self, vm: &FoundVm) -> Value {
        common::vm_patch(vm)
    }

    fn status_patch(&self, report: &MachineReport, node: Option<&Node>, _: NodeView, _: Timestamp) -> Option<Value> {
        let before = &self.wire.status;
        let after = machine_status::updated(&self.wire, report, node);
        (after != *before).then(|| patch::between(before, &after))?
    }

    /// What a Machine says of its Node is applied only once, when the Node registers.
    fn node_settings(&self, _: &DesiredMachine, _: &NodeSettings) -> ManagedNodeSettings {
        ManagedNodeSettings::default()
    }

    fn is_node_initializing(&self, node: &Node) -> bool {
        machine_status::awaited_on(&self.wire, node).is_some()
    }

    fn provisioned(&self) -> Option<&dyn Provisioned> {
        Some(self)
    }
}

impl Provisioned for KarpenterMachine {
    fn pool_kind(&self) -> &'static PoolKind {
        &POOL_KIND
    }

    fn provisioner(&self) -> Option<Key> {
        self.wire.provisioner_name().map(Key::global)
    }

    fn owner(&self) -> Option<Key> {
        common::owner_of_kind(self, "Provisioner")
    }

    fn node_spec(&self) -> Result<NodeSpec, &Invalid> {
        Ok(node_spec(self.wire.spec.as_ref()?, &self.labels))
    }

    fn request(&self) -> Result<(Key, Resources), Trouble> {
        const FIELD: &str = "spec.machineTemplateRef";
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        let class =
            spec.machine_template_ref.as_ref().ok_or_else(|| Invalid::new(FIELD, "must name a MachineClass"))?;
        let requests = spec.resources.as_ref().map(|asked| resources(&asked.requests));
        Ok((self.api.resolve_class(FIELD, class)?, requests.unwrap_or_default()))
    }

    fn lifetime(&self) -> Lifetime {
        let provisioner = self.provisioner().and_then(|key| self.api.provisioners.get(&key));
        let seconds = provisioner.and_then(|provisioner| provisioner.spec.as_ref().ok()?.ttl_seconds_until_expired);
        Lifetime { born: self.created, expire_after: seconds.map(Duration::from_secs), grace_period: None }
    }

    fn is_closed(&self) -> bool {
        common::is_closed(&self.wire.status.conditions)
    }

    fn disruption_status(&self) -> DisruptionStatus {
        common::disruption_status(&self.wire.status.conditions, DISRUPTION_TYPES)
    }

    fn stays_since(&self) -> Option<Timestamp> {
        common::stays_since(&self.wire.status.conditions)
    }

    fn disruption_patch(&self, disruption: &DisruptionStatus) -> Option<Value> {
        let before = &self.wire.status;
        let after = machine_status::with_disruption(before, disruption);
        (after != *before).then(|| patch::between(before, &after))?
    }
}
