//! A Machine's spec, and the conditions that say why it goes or stays.

use engine::lifecycle::NodeView;
use engine::lifecycle::node::{self, NodeSettings};
use engine::schedule::Resources;
use engine::{Explanation, Reason};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::condition::Condition;
use machinist::api::karpenter::{MachineSpec, ProvisionerSpec, Requirement, Taint, names};
use machinist::api::labels::Labels;
use machinist::api::state::MachineState;
use machinist::api::{Invalid, gardener, names as own, resources};
use machinist::cloud::protocol::Placement;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Key, patch};
use serde_json::{Value, json};

use super::{KarpenterMachine, machine_status};
use crate::fleet::machine::{DesiredMachine, FoundVm, Machine, MachineReport, ManagedNodeSettings, ObservedMachine};
use crate::fleet::machine::{DisruptionStatus, NodeSpec, Provisioned};
use crate::fleet::pool::reservation_taint;
use crate::fleet::{Connection, Object, Suspension};

// The types of the conditions. The first three are upstream's.
const EMPTY: &str = "MachineEmpty";
const EXPIRED: &str = "MachineExpired";
const DRIFTED: &str = "MachineDrifted";
const CLOSED: &str = "Closed";
const STAYS: &str = "Stays";

pub fn node_spec(spec: &MachineSpec, labels: &Labels) -> NodeSpec {
    NodeSpec {
        labels: labels.clone(),
        annotations: Labels::new(),
        taints: spec.taints.iter().map(Taint::read).collect(),
        startup_taints: spec.startup_taints.iter().map(Taint::read).collect(),
        requirements: spec.requirements.iter().filter_map(Requirement::read).collect(),
        kubelet: spec.kubelet.clone().unwrap_or_default(),
        is_well_known_label: ProvisionerSpec::is_well_known,
    }
}

impl Object for KarpenterMachine {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        self.api.suspension(self.wire.state.launch.as_ref().map(|launch| &*launch.class_namespace))
    }
}

#[async_trait::async_trait]
impl Machine for KarpenterMachine {
    fn state(&self) -> &MachineState {
        &self.wire.state
    }

    fn desired(&self) -> Result<DesiredMachine, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        let mut taints: Vec<_> = spec.taints.iter().chain(&spec.startup_taints).map(Taint::read).collect();
        taints.extend(reservation_taint(self));
        taints.push(node::Taint::new(own::UNREGISTERED, "", "NoSchedule"));
        let mut annotations = self.annotations.clone();
        annotations.retain(|key, _| !own::is_own(key) && key != names::INLINE_PROVIDER);
        Ok(DesiredMachine {
            placement: self.wire.state.launch.as_ref().map(|launch| Placement {
                instance_type: launch.instance_type.clone(),
                zone: launch.zone.clone(),
                capacity_type: launch.capacity_type.clone(),
            }),
            force_deletion: gardener::names::forces_deletion(&self.labels),
            node: NodeSettings { labels: self.labels.clone(), annotations, taints, unschedulable: false },
            kubelet: Some(spec.kubelet.clone().unwrap_or_default().completed()),
            ..DesiredMachine::default()
        })
    }

    fn observed(&self) -> ObservedMachine<'_> {
        machine_status::read(&self.wire)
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
        machine_status::message(&self.wire.status)
    }

    fn vm_patch(&self, vm: &FoundVm) -> Value {
        json!({"metadata": {"annotations": {own::PROVIDER_ID: vm.provider_id, own::NODE_NAME: vm.node_name}}})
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
    fn provisioner(&self) -> Option<Key> {
        self.wire.provisioner_name().map(Key::global)
    }

    fn owner(&self) -> Option<Key> {
        self.owners.iter().find(|owner| owner.kind == "Provisioner").map(|owner| Key::global(&owner.name))
    }

    fn node_spec(&self) -> Result<NodeSpec, &Invalid> {
        Ok(node_spec(self.wire.spec.as_ref()?, &self.labels))
    }

    fn request(&self) -> Result<(Key, Resources), Invalid> {
        const FIELD: &str = "spec.machineTemplateRef";
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        let class =
            spec.machine_template_ref.as_ref().ok_or_else(|| Invalid::new(FIELD, "must name a MachineClass"))?;
        let requests = spec.resources.as_ref().map(|asked| resources(&asked.requests));
        Ok((self.api.resolve_class(FIELD, class)?, requests.unwrap_or_default()))
    }

    fn is_closed(&self) -> bool {
        self.wire.status.conditions.is(CLOSED, "True")
    }

    fn disruption_status(&self) -> DisruptionStatus {
        let conditions = &self.wire.status.conditions;
        let explanation = |kind| {
            let (reason, message) = conditions.get(kind)?.reason_and_message();
            Some(Explanation::new(Reason::stored(reason), message))
        };
        DisruptionStatus {
            empty_since: conditions.get(EMPTY).and_then(Condition::since),
            is_expired: conditions.get(EXPIRED).is_some(),
            drift: explanation(DRIFTED),
            is_closed: self.is_closed(),
            stays: explanation(STAYS),
        }
    }

    fn stays_since(&self) -> Option<Timestamp> {
        self.wire.status.conditions.get(STAYS)?.since()
    }

    fn disruption_patch(&self, disruption: &DisruptionStatus) -> Option<Value> {
        let warning = |kind, reason, message| Condition {
            severity: Some("Warning".into()),
            ..Condition::new(kind, "True", reason, message)
        };
        let empty = disruption
            .empty_since
            .map(|since| Condition { last_transition_time: Some(Time(since)), ..warning(EMPTY, "", "") });
        let closed = || {
            Condition::new(CLOSED, "True", "RunningJob", "Its Node takes no new pods, so that its Jobs are its last")
        };
        let stays =
            disruption.stays.as_ref().map(|why| Condition::new(STAYS, "True", why.reason.as_str(), &why.message));

        let before = &self.wire.status;
        let mut status = before.clone();
        status.conditions.put(EMPTY, empty);
        status.conditions.put(EXPIRED, disruption.is_expired.then(|| warning(EXPIRED, "", "")));
        status.conditions.put(
            DRIFTED,
            disruption.drift.as_ref().map(|drift| warning(DRIFTED, drift.reason.as_str(), &drift.message)),
        );
        status.conditions.put(CLOSED, disruption.is_closed.then(closed));
        status.conditions.put(STAYS, stays);
        (status != *before).then(|| patch::between(before, &status))?
    }
}
