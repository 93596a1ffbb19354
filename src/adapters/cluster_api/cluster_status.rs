//! Writing a Cluster's status, which providers wait for and `clusterctl describe` shows.

use engine::Reason;
use engine::cluster::Part;
use engine::lifecycle::Trouble;
use itertools::Itertools;
use machinist::api::cluster_api::{
    ClusterStatus, Condition, Conditions, CrdSchema, FailureDomains, READY, Severity, WorkerCounts,
};
use machinist::cluster::{Lookup, patch};

use super::cluster::spec_of;
use super::conditions::{self, AVAILABLE, DELETING, INFRASTRUCTURE_READY, Members, PAUSED, UP_TO_DATE, flag};
use super::{CapiCluster, CapiMachine, v1beta1};
use crate::fleet::cluster::{ClusterDeletion, ClusterReport, PartStatus, WorkloadCluster};
use crate::fleet::{Connection, StatusUpdate};

pub const CONTROL_PLANE_INITIALIZED: &str = "ControlPlaneInitialized";
pub const CONTROL_PLANE_AVAILABLE: &str = "ControlPlaneAvailable";
const CONNECTION: &str = "RemoteConnectionProbe";
const WORKERS_AVAILABLE: &str = "WorkersAvailable";

/// Whether a deleted Cluster keeps its Machines, since its deletion looks like a slip.
pub fn is_kept(status: &ClusterStatus) -> bool {
    status.conditions.reason(DELETING) == Some(Reason::CrdDeleted.as_str())
}

fn failed(kind: &str, trouble: &Trouble) -> Condition {
    Condition::fails(kind, Severity::Error, trouble.reason.as_str(), &trouble.message)
}

pub fn update(cluster: &CapiCluster, report: &ClusterReport) -> StatusUpdate {
    let before = &cluster.wire.status;
    let schema = cluster.schema();
    let mut status =
        ClusterStatus { observed_generation: cluster.generation, deprecated: None, v1beta2: None, ..before.clone() };
    status.conditions.set(flag(PAUSED, false, ""));
    status.conditions.set(deleting(cluster.deleted, report.deletion.as_ref()));
    if let Some(refusal) = &report.refusal {
        status.phase = Some("Failed".into());
        status.conditions.set(failed(AVAILABLE, refusal));
    } else {
        if let Some(infrastructure) = &report.infrastructure {
            write_infrastructure(&mut status, infrastructure, schema);
        }
        if let Some(control_plane) = &report.control_plane {
            write_connection(&mut status.conditions, &cluster.connection(), report.kubeconfig_problem.as_ref());
            write_control_plane(&mut status, control_plane, schema);
        }
        write_workers(cluster, &mut status, report, schema);
        write_summary(cluster, &mut status);
        if schema.has_v1beta1() {
            v1beta1::write_cluster(&mut status);
        }
    }
    schema.conform(&mut status.conditions, cluster.generation, &[]);

    let mut update = StatusUpdate { patch: patch::between(before, &status), ..StatusUpdate::default() };
    let is_held = matches!(report.deletion, Some(ClusterDeletion::Held(_)));
    for kind in [report.refusal.as_ref().map(|_| AVAILABLE), is_held.then_some(DELETING)].into_iter().flatten() {
        let [old, new] = [before, &status].map(|status| status.conditions.get(kind).map(Condition::reason_and_message));
        update.warn_if_new(old, new);
    }
    update
}

fn deleting(is_deleted: bool, deletion: Option<&ClusterDeletion>) -> Condition {
    let (reason, message) = match deletion {
        None => return flag(DELETING, is_deleted, ""),
        Some(ClusterDeletion::Held(trouble)) => (trouble.reason.as_str(), &trouble.message),
        Some(ClusterDeletion::Awaits(Part::Workers, message)) => ("WaitingForWorkersDeletion", message),
        Some(ClusterDeletion::Awaits(Part::Infrastructure, message)) => ("WaitingForInfrastructureDeletion", message),
        Some(ClusterDeletion::Awaits(_, message)) => ("WaitingForControlPlaneDeletion", message),
    };
    Condition::new(DELETING, "True", reason, message)
}

fn write_infrastructure(status: &mut ClusterStatus, found: &Result<Option<PartStatus>, Trouble>, schema: CrdSchema) {
    let (is_provisioned, condition) = match found {
        Ok(Some(part)) => (part.is_initialized, part.condition.clone()),
        Ok(None) => (true, conditions::ready(INFRASTRUCTURE_READY)),
        Err(trouble) => (false, failed(INFRASTRUCTURE_READY, trouble)),
    };
    status.conditions.set(condition);
    if let Ok(Some(PartStatus { is_initialized: true, failure_domains, .. })) = found {
        status.failure_domains = failure_domains.clone().and_then(|domains| FailureDomains(domains).stored_as(schema));
    }
    if is_provisioned || status.has_infrastructure() {
        status.infrastructure_ready |= schema.has_v1beta1();
        if schema.has_v1beta2() {
            status.initialization.get_or_insert_default().infrastructure_provisioned = Some(true);
        }
    }
}

fn write_connection(conditions: &mut Conditions, connection: &Connection, kubeconfig_problem: Option<&Trouble>) {
    let failed = |trouble: &Trouble| Condition::fails(CONNECTION, Severity::Warning, "ProbeFailed", &trouble.message);
    conditions.set(match (connection, kubeconfig_problem) {
        (Connection::Up(_), _) => Condition::new(CONNECTION, "True", "ProbeSucceeded", ""),
        (_, Some(trouble)) | (Connection::Down(trouble), None) => failed(trouble),
        // A manager that has just started does not take back what the last one found.
        _ if conditions.get(CONNECTION).is_some() => return,
        _ => Condition::new(CONNECTION, "Unknown", "Connecting", ""),
    });
}

/// Without a provider, the control plane is as good as the connection to it.
fn write_control_plane(status: &mut ClusterStatus, found: &Result<Option<PartStatus>, Trouble>, schema: CrdSchema) {
    let is_connected = status.conditions.is(CONNECTION, "True");
    let (is_initialized, available) = match found {
        Ok(Some(part)) => (part.is_initialized, part.condition.clone()),
        Ok(None) if is_connected => (true, Condition::new(CONTROL_PLANE_AVAILABLE, "True", AVAILABLE, "")),
        Ok(None) => {
            let message = "Its API server cannot be reached";
            (false, Condition::fails(CONTROL_PLANE_AVAILABLE, Severity::Warning, "NotAvailable", message))
        }
        Err(trouble) => (false, failed(CONTROL_PLANE_AVAILABLE, trouble)),
    };
    status.conditions.set(available);
    if is_initialized || status.conditions.is(CONTROL_PLANE_INITIALIZED, "True") {
        status.conditions.set(Condition::new(CONTROL_PLANE_INITIALIZED, "True", "Initialized", ""));
        if schema.has_v1beta2() {
            status.initialization.get_or_insert_default().control_plane_initialized = Some(true);
        }
    } else {
        status.conditions.set(Condition::fails(CONTROL_PLANE_INITIALIZED, Severity::Info, "NotInitialized", ""));
    }
}

fn write_workers(cluster: &CapiCluster, status: &mut ClusterStatus, report: &ClusterReport, schema: CrdSchema) {
    let in_cluster = Lookup::InCluster(cluster.key().clone());
    let deployments = cluster.api.deployments.find(&in_cluster);
    let sets = cluster.api.sets.find(&in_cluster);
    let workers = report.machines.iter().filter(|machine| !machine.is_control_plane());
    let machines = workers.map(|machine| CapiMachine::from_model(&**machine)).collect_vec();

    let of_deployments =
        deployments.iter().filter(|each| !each.deleted).filter_map(|each| each.spec.as_ref().ok()?.replicas);
    let lone_sets = sets.iter().filter(|set| !set.deleted && set.controller().is_none());
    let of_sets = lone_sets.filter_map(|set| set.spec.as_ref().ok()?.replicas);
    let lone_machines =
        engine::count(machines.iter().filter(|machine| !machine.deleted && machine.controller().is_none()));
    let members = Members { wanted: of_deployments.chain(of_sets).fold(lone_machines, u32::saturating_add), machines };

    members.summarise(&mut status.conditions, "Worker");
    let is_rolling_out = status.conditions.is("WorkerMachinesUpToDate", "False");
    status.conditions.set(flag("RollingOut", is_rolling_out, ""));
    let unavailable = deployments.iter().filter(|each| !each.status.conditions.is(AVAILABLE, "True"));
    let unavailable = unavailable.map(|each| each.title()).join(", ");
    status.conditions.set(match unavailable.as_str() {
        "" => {
            Condition::new(WORKERS_AVAILABLE, "True", if deployments.is_empty() { "NoWorkers" } else { AVAILABLE }, "")
        }
        names => {
            Condition::fails(WORKERS_AVAILABLE, Severity::Warning, "NotAvailable", &format!("Not available: {names}"))
        }
    });
    if schema.has_v1beta2() {
        let all = engine::count(members.machines.iter());
        let outdated =
            engine::count(members.machines.iter().filter(|each| each.wire.status.conditions.is(UP_TO_DATE, "False")));
        status.workers = Some(WorkerCounts {
            desired_replicas: Some(members.wanted),
            replicas: Some(all),
            ready_replicas: Some(members.count(READY)),
            available_replicas: Some(members.count(AVAILABLE)),
            up_to_date_replicas: Some(all - outdated),
        });
    }
}

fn write_summary(cluster: &CapiCluster, status: &mut ClusterStatus) {
    let spec = spec_of(&cluster.wire);
    let gates = spec.and_then(|spec| spec.availability_gates.as_deref()).unwrap_or_default();
    let required = [INFRASTRUCTURE_READY, CONTROL_PLANE_AVAILABLE, CONNECTION, WORKERS_AVAILABLE];
    let mut unmet = conditions::unmet(&status.conditions, &required, gates);
    if cluster.deleted {
        unmet = vec!["* Deleting: Cluster deletion in progress".into()];
    }
    status.conditions.set(conditions::unless(AVAILABLE, Some(&*unmet.join("\n")).filter(|_| !unmet.is_empty())));

    let phase = if cluster.deleted {
        DELETING
    } else if status.has_infrastructure() && status.conditions.is(CONTROL_PLANE_INITIALIZED, "True") {
        "Provisioned"
    } else {
        "Provisioning"
    };
    status.phase = Some(phase.into());
}
