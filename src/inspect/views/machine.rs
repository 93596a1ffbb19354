use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::keep::{Blocker, Removal};
use engine::lifecycle::{NodeView, Stage};
use jiff::Timestamp;
use machinist::api::labels::{INSTANCE_TYPE, ZONE};
use machinist::api::names::OTHER_CONTROLLER;
use machinist::cluster::Key;
use machinist::cluster::kinds::Node;

use crate::fleet::machine::Machine;
use crate::fleet::{Occupancy, ServedApi};
use crate::inspect::price::Shape;
use crate::inspect::subject::{Kind, Subject};

#[derive(Clone)]
pub struct MachineView {
    pub subject: Subject,
    pub created: Timestamp,
    pub deleted: bool,
    pub stage: Stage,
    /// When the machine's hold began, or else its stage.
    pub since: Option<Timestamp>,
    pub phase: String,
    /// What the machine's status says is going on.
    pub message: String,
    pub failing: bool,
    pub held_for: Option<Reason>,
    pub node: Option<Arc<Node>>,
    pub node_view: NodeView,
    pub class: Option<Key>,
    pub shape: Shape,
    pub occupancy: Option<Occupancy>,
    /// Why the machine is being drained, or would be.
    pub removal: Removal,
    /// After this long, its drain uses force.
    pub drain_timeout: Option<Duration>,
}

impl MachineView {
    pub fn of(api: &ServedApi, machine: &dyn Machine) -> Self {
        let observed = machine.observed();
        let connection = machine.connection();
        let node = connection.node(&observed);
        let drain_timeout = machine.desired().ok().and_then(|desired| desired.drain.policy.timeout);
        Self {
            subject: Subject::new(Kind::Machine, api.api, machine.key()),
            created: machine.provisioned().map_or(machine.created, |own| own.lifetime().born),
            deleted: machine.deleted,
            stage: observed.progress.stage,
            since: observed.progress.held_since.or(observed.progress.since),
            phase: machine.phase(),
            message: match machine.invalid() {
                Some(invalid) => invalid.to_string(),
                None => machine.annotation(OTHER_CONTROLLER).or(machine.status_message()).unwrap_or_default().into(),
            },
            failing: observed.failing || machine.invalid().is_some(),
            held_for: observed.hold.map(|hold| hold.reason),
            node_view: connection.node_view(node.as_deref()),
            class: machine.class(),
            shape: shape_of(machine, node.as_deref(), &api.context.settings.installation),
            occupancy: api.occupancy(machine),
            removal: api.removal_of(machine),
            drain_timeout: drain_timeout.filter(|_| !api.context.settings.defaults.never_force_drain),
            node,
        }
    }

    pub fn name(&self) -> &str {
        &self.subject.key.name
    }

    pub fn is_in_service(&self) -> bool {
        let is_usable = matches!(self.node_view, NodeView::Usable { .. } | NodeView::NotExpected);
        !self.deleted && self.stage == Stage::Running && is_usable
    }

    pub fn is_draining(&self) -> bool {
        matches!(self.stage, Stage::Draining | Stage::Vacating)
    }

    /// Returns what the machine's drain waits for, or would wait for.
    pub fn blockers(&self) -> Vec<Blocker> {
        self.blockers_of(self.removal)
    }

    pub fn blockers_of(&self, removal: Removal) -> Vec<Blocker> {
        self.occupancy.as_ref().map(|occupancy| occupancy.blockers(removal)).unwrap_or_default()
    }

    /// Whether the machine may need a person's attention.
    pub fn may_need_attention(&self) -> bool {
        let has_lost_node = matches!(self.node_view, NodeView::Absent | NodeView::NotReady);
        let is_down = !self.deleted && self.stage == Stage::Running && has_lost_node;
        self.failing || self.held_for.is_some() || self.stage.is_unhealthy() || self.stage == Stage::Failed || is_down
    }
}

/// A Provisioner's machine records its launch. For any other, the driver's labels go before the Node's.
fn shape_of(machine: &dyn Machine, node: Option<&Node>, installation: &str) -> Shape {
    if let Some(launch) = machine.provisioned().and(machine.state().launch.as_deref()) {
        return Shape {
            instance_type: launch.instance_type.clone(),
            zone: launch.zone.clone(),
            price: Some(launch.price_micros),
        };
    }
    let label = |key| {
        let from_driver = machine.verified_vm(installation).and_then(|vm| vm.node_labels.get(key));
        from_driver.map(String::as_str).or_else(|| node?.label(key)).unwrap_or_default().to_owned()
    };
    Shape { instance_type: label(INSTANCE_TYPE), zone: label(ZONE), price: None }
}
