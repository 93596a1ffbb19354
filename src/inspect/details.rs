//! The entries of `status` and `explain`: what an object waits for or suffers from, and what would change that.

use engine::Reason;
use engine::count;
use engine::keep::Blocker;
use engine::lifecycle::{NodeView, Stage};
use engine::rollout::progress::State;
use engine::time::after;
use jiff::Timestamp;
use serde::Serialize;
use serde_with::{As, DisplayFromStr, skip_serializing_none};

use super::Subject;
use super::preview::GroupViews;
use super::views::{DeploymentView, MachineView, ProvisionerView};

/// At most this many of a deployment's machines, or of a node's blockers, are listed.
pub const MAX_LISTED: usize = 5;
pub const NO_POOL: &str = "It fits no node, and there is no NodePool, Provisioner or node group";

#[skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
pub struct Detail {
    /// The object that the detail is about, where that is not the one that was asked about.
    pub object: Option<Subject>,
    #[serde(with = "As::<DisplayFromStr>")]
    pub reason: Reason,
    pub message: String,
    pub since: Option<Timestamp>,
    pub remedy: Option<&'static str>,
}

impl Detail {
    pub(super) fn new(reason: Reason, message: impl Into<String>, since: Option<Timestamp>) -> Self {
        Self { object: None, reason, message: message.into(), since, remedy: remedy(reason) }
    }

    pub(super) fn kept_by(blocker: &Blocker, since: Option<Timestamp>) -> Self {
        Self { remedy: Some(blocker.remedy()), ..Self::new(blocker.reason(), blocker.to_string(), since) }
    }

    pub(super) fn about(self, object: &Subject) -> Self {
        Self { object: Some(object.clone()), ..self }
    }
}

/// Returns what a person can do about the `reason`, where anything but waiting helps.
fn remedy(reason: Reason) -> Option<&'static str> {
    Some(match reason {
        Reason::Taint => "Give the pod that toleration, or add a pool without the taint.",
        Reason::Requirement | Reason::NoOffer => {
            "Loosen the pod's selector or affinity, or offer nodes with such labels."
        }
        Reason::TooLarge => "Lower the pod's requests, or offer a larger instance type.",
        Reason::Topology => "Loosen the pod's spread or affinity, or offer nodes in another domain.",
        Reason::Quota => "Raise the quota in the cloud, or free some of it.",
        Reason::Limit => "Raise the pool's spec.limits.",
        Reason::MaxSize => "Raise the group's maximum size.",
        Reason::ClusterLimit => "Change --max-nodes-total, --cores-total or --memory-total.",
        Reason::OutOfCapacity | Reason::Backoff => "Raise the quota, or offer another instance type or zone.",
        Reason::NoSource => "Add a NodePool, or turn the autoscaler on and give a deployment its sizes.",
        Reason::ScaleDownDisabledAnnotation | Reason::Protected => "Remove the annotation.",
        Reason::BlockedByPod => {
            "Annotate the pod cluster-autoscaler.kubernetes.io/safe-to-evict=true, or make room in its budget."
        }
        Reason::NamespaceDeleted | Reason::CrdDeleted => "If that was a mistake, docs/gitops.md has the way back.",
        Reason::OtherController => "Stop that controller, and then remove the annotation machinist/other-controller.",
        Reason::NoPlace | Reason::NoPlaceToMovePods => "Make room elsewhere, or loosen the pod's constraints.",
        Reason::NotUnderutilized => "Lower its pods' requests, or raise the scale-down utilization threshold.",
        Reason::NodeGroupMinSizeReached => "Lower the group's minimum size.",
        Reason::Budget => "Resume the pool, or widen its disruption budgets or its windows.",
        Reason::Fixed => "Change its replicas, or give a deployment sizes for the autoscaler.",
        Reason::NoPolicy => {
            "Set a NodePool's consolidateAfter, or a Provisioner's consolidation.enabled or ttlSecondsAfterEmpty."
        }
        Reason::Headroom => "Shrink or delete the CapacityBuffer.",
        Reason::PodTemplateNotFound | Reason::ScalableRefNotFound => "Create it, or correct the buffer's reference.",
        Reason::ResolutionFailed => "Correct that field or annotation.",
        Reason::Conflict => "Give one of them a higher weight.",
        Reason::Paused => "Run `machinist rollout resume`.",
        Reason::Obstacle | Reason::BadClass | Reason::ReferenceNotFound | Reason::InvalidSpec => {
            "Mend or create what is named. For a deployment, `machinist rollout undo` goes back to the last template."
        }
        Reason::NotAuthorised | Reason::DriverUnavailable => {
            "Check the class's credentials, and that its driver and the cloud answer."
        }
        Reason::Joining | Reason::NodeNotReady => "Look at the VM's console and the kubelet's log.",
        Reason::Unobserved => "Check that a manager is running, and serves this API and namespace.",
        _ => return None,
    })
}

/// Returns what a machine that is not simply in service is waiting for.
pub fn of_machine(machine: &MachineView) -> Vec<Detail> {
    let mut blockers = machine.blockers();
    // Before its drain, only a local volume can hold up a machine that has failed.
    blockers.retain(|blocker| machine.is_draining() || (blocker.is_local_volume() && !machine.is_in_service()));
    let mut details: Vec<Detail> =
        blockers.iter().take(MAX_LISTED).map(|blocker| Detail::kept_by(blocker, machine.since)).collect();
    if let Some((reason, message)) = own_wait(machine, &blockers) {
        details.push(Detail::new(reason, message, machine.since));
    }
    if machine.is_draining()
        && machine.held_for.is_none()
        && let Some((timeout, since)) = machine.drain_timeout.zip(machine.since)
    {
        let message = format!("The drain stops waiting at {:.0}", after(since, timeout));
        details.push(Detail::new(Reason::DrainTimeout, message, None));
    }
    details
}

/// Returns what the machine's own state says, unless the `blockers` say it all.
fn own_wait<'a>(machine: &'a MachineView, blockers: &[Blocker]) -> Option<(Reason, &'a str)> {
    if let Some(reason) = machine.held_for {
        return blockers.iter().all(|blocker| blocker.reason() != reason).then_some((reason, &machine.message));
    }
    if (machine.is_draining() && !blockers.is_empty()) || (machine.is_in_service() && !machine.may_need_attention()) {
        return None;
    }
    Some(match machine.stage {
        Stage::Running if !machine.deleted && !machine.failing => match machine.node_view {
            NodeView::Absent => (Reason::NodeNotReady, "Its Node is gone"),
            NodeView::Uninitialized => (Reason::NodeUninitialized, "A startup taint keeps pods off its Node"),
            _ => (Reason::NodeNotReady, "Its Node is not Ready"),
        },
        Stage::Joining if !machine.failing && machine.node.is_none() => {
            (Reason::Joining, "Its VM exists, and no Node has registered")
        }
        _ if machine.message.is_empty() => (Reason::Unobserved, "No manager has looked at it"),
        stage => (stage.reason(), &machine.message),
    })
}

/// Returns what a few of the `machines` are waiting for, those in trouble first.
pub fn of_machines<'a>(machines: impl Iterator<Item = &'a MachineView>) -> Vec<Detail> {
    let mut waiting: Vec<_> =
        machines.filter(|machine| !machine.is_in_service() || machine.may_need_attention()).collect();
    waiting.sort_by_key(|machine| (!machine.may_need_attention(), machine.since));
    let listed = waiting.into_iter().take(MAX_LISTED);
    listed.flat_map(|machine| of_machine(machine).into_iter().map(|detail| detail.about(&machine.subject))).collect()
}

/// Returns what is wrong with the deployment itself.
pub fn of_deployment(deployment: &DeploymentView, groups: &GroupViews) -> Vec<Detail> {
    let mut details = Vec::new();
    if let Some(why) = &deployment.halt {
        details.push(Detail::new(Reason::Halted, why, None));
    }
    if let Some((failure, since)) = &deployment.status.failure
        && deployment.halt.as_ref() != Some(failure)
    {
        details.push(Detail::new(Reason::ReplicaFailure, failure, *since));
    }
    if let Some(progress) = deployment.status.progress.filter(|progress| progress.state == State::Overdue) {
        let message = "Its rollout has missed its progress deadline";
        details.push(Detail::new(Reason::ProgressDeadlineExceeded, message, Some(progress.since)));
    }
    if let Some((message, since)) = groups.backoffs.get(&deployment.subject) {
        details.push(Detail::new(Reason::Backoff, message, Some(*since)));
    }
    details
}

/// Returns what is wrong with the Provisioner itself.
pub fn of_provisioner(provisioner: &ProvisionerView) -> Vec<Detail> {
    let ProvisionerView { problems, machines, replicas, quota_obstacle, .. } = provisioner;
    let symptom = if replicas.is_some_and(|replicas| count(machines.iter()) < replicas) {
        Some("It has fewer machines than replicas")
    } else {
        machines.iter().any(|(_, has_drifted)| *has_drifted).then_some("Its drifted machines get no replacement")
    };
    let by_quota = symptom
        .zip(quota_obstacle.as_ref())
        .map(|(symptom, why)| Detail::new(Reason::Quota, format!("{symptom}: {why}"), None));
    problems.iter().map(|(problem, since)| Detail::new(Reason::NotReady, problem, *since)).chain(by_quota).collect()
}
