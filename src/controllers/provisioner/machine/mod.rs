//! How Karpenter spells a machine.

mod conditions;
mod steps;

use std::sync::Arc;

use engine::Reason;
use engine::drain::Policy;
use engine::lifecycle::node::{self, NodeSettings};
use engine::lifecycle::{NodeView, Note, Progress, Stage, Trouble};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::condition::Condition;
use machinist::api::condition::HELD;
use machinist::api::karpenter::{KubeletConfiguration, Machine, MachineStatus, Taint, names};
use machinist::api::{Invalid, gardener, removal};
use machinist::cloud::protocol::{Placement, Vm};
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Error, Key, Lookup, Stored};
use serde_json::{Value, json};

use self::conditions::STAGE;
pub use self::conditions::{launch_failure, report_unchosen, stage};
use super::Provisioning;
use crate::controllers::machine::{Flow, MachineKind, Pass, Record, Role, Safeguard, Wishes};
use crate::controllers::{MachineDefaults, Occupancy, Reach};

/// Whether it is still to become room for any pod.
pub fn is_starting(machine: &Stored<Machine>, node: Option<&Node>) -> bool {
    stage(&machine.status).needs_token()
        || machine.annotation(names::RESERVED) == Some(names::HELD)
        || node.is_some_and(|node| node.is("Ready") && node.has_taint(names::RESERVED))
}

fn reservation(machine: &Stored<Machine>) -> Option<node::Taint> {
    matches!(machine.annotation(names::RESERVED), Some("true" | names::HELD))
        .then(|| node::Taint::new(names::RESERVED, machine.name(), "NoSchedule"))
}

impl MachineKind for Machine {
    type Safeguard = Arc<Provisioning>;

    const FINALIZER: &'static str = names::FINALIZER;
    const NODE_FINALIZER: &'static str = names::FINALIZER;
    const DEFINITIONS: &[&str] = &["machines.karpenter.sh", "provisioners.karpenter.sh"];
    const HEALS: bool = true;
    const STATE_ANNOTATION: Option<&'static str> = Some(machinist::api::cluster_api::names::DRIVER_STATE);

    fn wishes(machine: &Stored<Self>) -> Result<Wishes, &Invalid> {
        let (spec, launch) = (machine.spec.as_ref()?, machine.launch().unwrap_or_default());
        let mut taints: Vec<_> = spec.taints.iter().chain(&spec.startup_taints).map(Taint::read).collect();
        taints.extend(reservation(machine).into_iter().chain([node::Taint::new(
            names::UNREGISTERED,
            "",
            "NoSchedule",
        )]));
        let mut annotations = machine.annotations.clone();
        annotations.retain(|key, _| !key.starts_with("machinist/") && key != names::INLINE_PROVIDER);
        Ok(Wishes {
            class: Key::new(&launch.class_namespace, &launch.class),
            placement: Some(Placement {
                instance_type: launch.instance_type,
                zone: launch.zone,
                capacity_type: launch.capacity_type,
            }),
            health_times_out: true,
            force_deletion: gardener::names::forces_deletion(&machine.labels),
            node: NodeSettings { labels: machine.labels.clone(), annotations, taints, unschedulable: false },
            kubelet: Some(spec.kubelet.as_ref().unwrap_or(&KubeletConfiguration::default()).completed()),
            ..Wishes::default()
        })
    }

    fn record(machine: &Stored<Self>) -> Record<'_> {
        let (current, held) = (machine.status.conditions.get(STAGE), machine.status.conditions.get(HELD));
        let (since, held_since) = (current.and_then(Condition::since), held.and_then(Condition::since));
        Record {
            progress: Progress { stage: stage(&machine.status), since, held_since },
            failing: current.is_some_and(|current| current.severity.is_some()),
            condemned: conditions::was_initialized(&machine.status),
            held_for: held.and_then(|held| held.reason.as_deref()),
            provider_id: machine.provider_id(),
            node_name: machine.annotation(names::NODE_NAME),
            driver_state: Self::STATE_ANNOTATION.and_then(|key| machine.annotation(key)),
            ..Record::default()
        }
    }

    fn phase(status: &MachineStatus) -> String {
        format!("{:?}", stage(status))
    }

    fn account(status: &MachineStatus) -> Option<&str> {
        conditions::account(status)
    }

    fn drain_policy(_: &Stored<Self>, _: &MachineDefaults) -> Policy {
        Policy::NEVER_FORCE
    }

    /// A backup restores annotations, and no status.
    fn claim_vm(machine: &Stored<Self>, vm: &Vm) -> Value {
        let (provider_id, node_name) =
            (machine.provider_id().unwrap_or(&vm.provider_id), Some(&vm.node_name).filter(|name| !name.is_empty()));
        json!({"metadata": {"annotations": {names::PROVIDER_ID: provider_id, names::NODE_NAME: node_name}}})
    }

    fn report_vm(_: &mut MachineStatus, _: &Vm) {}

    fn report_node(machine: &Stored<Self>, status: &mut MachineStatus, node: Option<&Node>, _: NodeView) {
        conditions::complete(machine, status, node);
    }

    fn report_progress(_: &Stored<Self>, status: &mut MachineStatus, progress: Progress, note: &Note, _: Timestamp) {
        conditions::advance(status, progress, note);
    }

    /// What a Machine says of its Node is applied once, when that registers.
    fn mark_node(_: &Stored<Self>, _: Role, _: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
        *wanted = NodeSettings::default();
        NodeSettings::default()
    }

    fn is_unfinished(machine: &Stored<Self>, node: &Node) -> bool {
        conditions::awaited(machine, node).is_some()
    }

    async fn own_steps(pass: &mut Pass<'_, Self>, wishes: &Wishes) -> Result<Flow, Error> {
        pass.steer(wishes).await
    }
}

/// For the event and the condition that report it.
pub fn setback_reason(trouble: &Trouble) -> &'static str {
    if trouble.reason == Reason::OutOfCapacity { "InsufficientCapacityError" } else { conditions::LAUNCH_FAILED }
}

fn owner(machine: &Stored<Machine>) -> Option<&OwnerReference> {
    machine.owners.iter().find(|owner| owner.kind == "Provisioner")
}

impl Provisioning {
    /// Whether its Provisioner lets local volumes go, or did until it was deleted.
    fn consent(&self, machine: &Stored<Machine>) -> Option<bool> {
        match self.provisioners.get(&Key::global(machine.provisioner()?)) {
            Some(provisioner) => removal::consent(&provisioner.annotations),
            None => machine.annotation(removal::POOL_DISCARDS_LOCAL_VOLUMES).map(|_| true),
        }
    }

    pub(super) fn occupancy(&self, machine: &Stored<Machine>) -> Option<Occupancy> {
        Occupancy::of(machine, &Reach::Up(self.target.clone()), self.consent(machine))
    }

    /// Those of the pods that it was planned for which still have no node.
    pub(super) fn awaited_by(&self, machine: &Stored<Machine>) -> Vec<Arc<Pod>> {
        machine.planned_pods().flat_map(|tag| self.target.pods.find(&Lookup::UnboundPod(tag.into()))).collect()
    }
}

#[async_trait::async_trait]
impl Safeguard<Machine> for Arc<Provisioning> {
    /// Until it has a launch, it is the planner's.
    fn serves(&self, machine: &Stored<Machine>) -> bool {
        let is_damaged = machine.annotation(names::LAUNCH).is_some();
        machine.launch().map_or(machine.deleted || is_damaged, |launch| self.context.serves(&launch.class_namespace))
    }

    fn reach(&self, _: &Stored<Machine>) -> Reach {
        Reach::Up(self.target.clone())
    }

    fn role(&self, _: &Stored<Machine>) -> Role {
        Role::default()
    }

    fn pool_consent(&self, machine: &Stored<Machine>) -> Option<bool> {
        self.consent(machine)
    }

    fn is_removed_by_pool(&self, machine: &Stored<Machine>) -> bool {
        let has_gone = |owner: &OwnerReference| {
            self.provisioners.get(&Key::global(&owner.name)).is_none_or(|own| own.deleted || *own.id.uid != *owner.uid)
        };
        machine.annotation(names::MOVE).is_some() || owner(machine).is_some_and(has_gone)
    }

    async fn refresh_owner(&self, machine: &Stored<Machine>) -> Result<(), Error> {
        match owner(machine) {
            Some(owner) => self.provisioners.refresh(&Key::global(&owner.name)).await.map(drop),
            None => Ok(()),
        }
    }

    fn pool(&self, machine: &Stored<Machine>) -> Option<Key> {
        machine.provisioner().map(Key::global)
    }

    /// It wants those that it has, so it heals one at a time. Launches for other pods do not hold that up.
    fn peers(&self, machine: &Stored<Machine>) -> Option<(u32, Vec<Arc<Stored<Machine>>>)> {
        let mut peers = self.machines_of(&self.pool(machine)?);
        peers.retain(|peer| {
            peer.status.node_name.is_some() && !matches!(stage(&peer.status), Stage::Creating | Stage::Joining)
        });
        Some((peers.len().try_into().ok()?, peers))
    }
}
