//! How Cluster API spells a machine.

pub mod conditions;
mod contract;
mod deletion;
mod node;
mod prepare;

use std::sync::Arc;
use std::time::Duration;

use engine::drain::Policy;
use engine::lifecycle::node::NodeSettings;
use engine::lifecycle::{NodeView, Note, Progress, Stage};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::cluster_api::{Blueprint, Condition, Machine, MachineSpec, MachineStatus, Severity, names};
use machinist::api::condition::HELD;
use machinist::api::{GoDuration, Invalid, gardener};
use machinist::cloud::protocol::{Placement, Vm};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Lookup, Stored};
use serde_json::{Value, json};

use self::conditions::{DELETED, DELETING, DRAINED, INFRASTRUCTURE_READY, RUNNING};
use super::Management;
use crate::controllers::family::{ownership, revisions};
use crate::controllers::machine::{Flow, MachineKind, Pass, Record, Role, Safeguard, Wishes, report_obstacles};
use crate::controllers::{MachineDefaults, Reach};

/// Whether a provider makes its VM.
fn is_external(machine: &Stored<Machine>) -> bool {
    machine.spec.as_ref().is_ok_and(|spec| !spec.infrastructure_ref.is_ours())
}

pub fn blueprint(machine: &Stored<Machine>) -> Option<Blueprint> {
    (!is_external(machine)).then(|| machine.parsed_annotation(names::BLUEPRINT))?
}

impl MachineKind for Machine {
    type Safeguard = Arc<Management>;

    const FINALIZER: &'static str = names::MACHINE_FINALIZER;
    const NODE_FINALIZER: &'static str = gardener::names::NODE_FINALIZER;
    const DEFINITIONS: &[&str] =
        &["machines.cluster.x-k8s.io", "machinesets.cluster.x-k8s.io", "machinedeployments.cluster.x-k8s.io"];
    const HEALS: bool = false;
    const WATCHES_WRITERS: bool = true;
    const STATE_ANNOTATION: Option<&'static str> = Some(names::DRIVER_STATE);

    fn wishes(machine: &Stored<Self>) -> Result<Wishes, &Invalid> {
        let (spec, blueprint, key) = (machine.spec.as_ref()?, blueprint(machine), machine.key());
        let node_deletion_timeout = spec.node_deletion_timeout.as_ref();
        Ok(Wishes {
            class: key.sibling(blueprint.as_ref().map_or("", |blueprint| &blueprint.class)),
            placement: spec.zone().map(|zone| Placement { zone: zone.into(), ..Placement::default() }),
            user_data: spec.bootstrap.data_secret().map(|name| key.sibling(name)),
            node_deletion_timeout: node_deletion_timeout
                .map_or(Some(MachineSpec::NODE_DELETION_TIMEOUT), |given| GoDuration::unless_zero(Some(given))),
            // That a provider's object is gone is no word of the cloud's, which a Ready Node could put in doubt.
            force_deletion: is_external(machine),
            health_times_out: true,
            node: blueprint.map(|blueprint| blueprint.node_template.settings()).unwrap_or_default(),
            ..Wishes::default()
        })
    }

    fn record(machine: &Stored<Self>) -> Record<'_> {
        let (status, external) = (&machine.status, is_external(machine));
        let (held, infrastructure) = (status.conditions.get(HELD), status.conditions.get(INFRASTRUCTURE_READY));
        let in_phase = status.last_updated.as_ref().map(|time| time.0);
        let (stage, since) = match (infrastructure, status.conditions.get(DRAINED)) {
            (Some(vm), _) if machine.deleted && [DELETING, DELETED].contains(&vm.reason_and_message().0) => {
                (Stage::Deleting, vm.since())
            }
            (_, Some(drain)) if machine.deleted => {
                let started = status.deletion.as_ref().and_then(|deletion| deletion.node_drain_start_time.as_ref());
                (Stage::Draining, started.map(|time| time.0).or(drain.since()))
            }
            _ if status.has_failed() => (Stage::Failed, in_phase),
            _ if !status.infrastructure_ready => (Stage::Creating, in_phase),
            _ if status.phase.as_deref() == Some(RUNNING) || (machine.deleted && status.node_ref.is_some()) => {
                (Stage::Running, in_phase)
            }
            _ => (Stage::Joining, in_phase),
        };
        let contested = machine.annotation(names::OTHER_CONTROLLER).map(|_| "OtherController");
        Record {
            external,
            progress: Progress { stage, since, held_since: held.and_then(Condition::since) },
            failing: !external && infrastructure.is_some_and(Condition::is_bad),
            held_for: contested.or(held.and_then(|held| held.reason.as_deref())),
            provider_id: machine.spec.as_ref().ok().and_then(|spec| spec.provider_id()),
            node_name: status.hostname().filter(|_| !external),
            driver_state: machine.annotation(names::DRIVER_STATE),
            ..Record::default()
        }
    }

    fn phase(status: &MachineStatus) -> String {
        status.phase.clone().unwrap_or("Pending".into())
    }

    fn account(status: &MachineStatus) -> Option<&str> {
        conditions::account(status)
    }

    fn drain_policy(machine: &Stored<Self>, _: &MachineDefaults) -> Policy {
        let timeout = machine.spec.as_ref().ok().and_then(|spec| spec.node_drain_timeout.as_ref());
        Policy::new(GoDuration::unless_zero(timeout), None)
    }

    fn last_node_name(machine: &Stored<Self>) -> Option<&str> {
        machine.status.node_ref.as_ref().map(|node| node.name.as_str())
    }

    fn claim_vm(machine: &Stored<Self>, vm: &Vm) -> Value {
        json!({"spec": {"providerID": Self::record(machine).provider_id.unwrap_or(&vm.provider_id)}})
    }

    fn report_vm(status: &mut MachineStatus, vm: &Vm) {
        status.addresses = vm.node_addresses();
    }

    fn report_node(machine: &Stored<Self>, status: &mut MachineStatus, node: Option<&Node>, view: NodeView) {
        conditions::complete(machine, status, node, view);
    }

    fn report_progress(
        machine: &Stored<Self>,
        status: &mut MachineStatus,
        progress: Progress,
        note: &Note,
        _: Timestamp,
    ) {
        let severity = if note.is_failure() { Severity::Warning } else { Severity::Info };
        let fails = |kind, reason| Condition::fails(kind, severity, reason, &note.to_string());
        report_obstacles(&mut status.conditions, progress, note);
        status.infrastructure_ready |= matches!(progress.stage, Stage::Joining | Stage::Running);
        if progress.stage == Stage::Running {
            status.phase = Some(RUNNING.into());
        }

        let condition = match (progress.stage, note) {
            (Stage::Deleting, _) => fails(INFRASTRUCTURE_READY, DELETING),
            (Stage::Draining, _) if status.conditions.is(DRAINED, "True") => return,
            (Stage::Draining, _) => {
                status.deletion.get_or_insert_default().node_drain_start_time = progress.since.map(Time);
                fails(DRAINED, if note.is_failure() { "DrainingFailed" } else { "Draining" })
            }
            // Its provider's own condition stands there.
            _ if is_external(machine) => return,
            (Stage::Creating, Note::Trouble(_)) => fails(INFRASTRUCTURE_READY, note.reason().as_str()),
            (Stage::Creating, _) => fails(INFRASTRUCTURE_READY, "WaitingForInfrastructure"),
            (_, Note::Trouble(trouble)) if !trouble.holds() => fails(INFRASTRUCTURE_READY, note.reason().as_str()),
            (Stage::Joining | Stage::Running, _) => Condition::holds(INFRASTRUCTURE_READY),
            _ => return,
        };
        status.conditions.set(condition);
    }

    fn mark_node(machine: &Stored<Self>, role: Role, node: &NodeSettings, wanted: &mut NodeSettings) -> NodeSettings {
        node::mark(machine, role, node, wanted)
    }

    async fn own_steps(pass: &mut Pass<'_, Self>, wishes: &Wishes) -> Result<Flow, Error> {
        match (pass.machine.deleted, pass.steps) {
            (true, _) if !pass.machine.has_finalizer(Self::FINALIZER) => Ok(Flow::Common),
            (_, 0) => pass.prepare().await,
            (true, _) => pass.retire(wishes).await,
            (false, _) => pass.serve(wishes).await,
        }
    }
}

impl Management {
    pub(super) fn reach_of_machine(&self, machine: &Stored<Machine>) -> Reach {
        let joins_target =
            blueprint(machine).map(|blueprint| blueprint.joins_target).or(is_external(machine).then_some(false));
        match (&machine.spec, joins_target) {
            (Ok(spec), Some(joins_target)) => self.reach_of(&machine.key().sibling(&spec.cluster_name), joins_target),
            _ => Reach::Nowhere,
        }
    }
}

#[async_trait::async_trait]
impl Safeguard<Machine> for Arc<Management> {
    fn serves(&self, machine: &Stored<Machine>) -> bool {
        Management::serves(self, machine)
            && !self.is_paused(machine, machine.spec.as_ref().ok().map(|spec| &spec.cluster_name))
    }

    fn reach(&self, machine: &Stored<Machine>) -> Reach {
        self.reach_of_machine(machine)
    }

    fn pool_consent(&self, machine: &Stored<Machine>) -> Option<bool> {
        self.families.consent(machine)
    }

    fn is_removed_by_pool(&self, machine: &Stored<Machine>) -> bool {
        ownership::has_lost_parent(machine, &self.families.sets)
    }

    async fn refresh_owner(&self, machine: &Stored<Machine>) -> Result<(), Error> {
        ownership::refresh_parent(machine, &self.families.sets).await
    }

    /// The shortest that a MachineHealthCheck of this Machine gives the Node's `Ready` condition as it is now.
    fn health_timeout(&self, machine: &Stored<Machine>, node: &Node) -> Option<Duration> {
        let cluster = machine.key().sibling(&machine.spec.as_ref().ok()?.cluster_name);
        let checks = self.health_checks.find(&Lookup::InCluster(cluster));
        let specs = checks.iter().flat_map(|check| &check.spec).filter(|spec| spec.selector.matches(&machine.labels));
        let rules = specs.flat_map(|spec| &spec.unhealthy_conditions);
        let fitting = rules.filter(|rule| rule.r#type == "Ready" && node.status_of("Ready") == Some(&rule.status));
        fitting.map(|rule| rule.timeout.get()).min()
    }

    fn clusters_in(&self, namespace: &str) -> Vec<Reach> {
        let clusters = self.clusters.all().into_iter().filter(|cluster| *cluster.key().namespace == *namespace);
        clusters.map(|cluster| self.workloads.reach(cluster.key())).collect()
    }

    fn role(&self, machine: &Stored<Machine>) -> Role {
        let lags = |set: Arc<_>| {
            self.families.deployment_of(&set).is_some_and(|head| revisions::of(&set) < revisions::of(&head))
        };
        Role { outdated: self.families.set_of(machine).is_some_and(lags), ..Role::default() }
    }
}
