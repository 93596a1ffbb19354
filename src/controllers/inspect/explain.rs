//! Why an object is as it is, and what would change that.

use engine::count;
use engine::keep::{Blocker, Removal};
use engine::lifecycle::{NodeView, Stage};
use engine::rollout::progress::State;
use engine::rollout::{ReplicaState, sizes};
use engine::time::after;
use jiff::Timestamp;
use machinist::cluster::kinds::Verdict;
use serde::Serialize;
use serde_with::skip_serializing_none;

use super::model::{Deployment, Kind, Machine, Placing, Subject};
use super::{Error, Inspector};
use crate::controllers::scheduling::Why;

/// Of a deployment's machines, or a node's pods.
pub(super) const NO_SOURCE: &str = "It fits no node, and there is no Provisioner or node group";
const MOST_LISTED: usize = 5;

/// What would unblock each reason, where anything but waiting can.
const REMEDIES: [(&[&str], &str); 25] = [
    (&["Taint"], "Give the pod that toleration, or add a pool without the taint."),
    (&["Requirement", "NoOffer"], "Loosen the pod's selector or affinity, or offer nodes with such labels."),
    (&["TooLarge"], "Lower the pod's requests, or offer a larger instance type."),
    (&["Topology"], "Loosen the pod's spread or affinity, or offer nodes in another domain."),
    (&["Limit"], "Raise the Provisioner's spec.limits."),
    (&["MaxSize"], "Raise the group's maximum size."),
    (&["ClusterLimit"], "Change --max-nodes-total, --cores-total or --memory-total."),
    (&["OutOfCapacity", "Backoff"], "Raise the quota, or offer another instance type or zone."),
    (&["NoSource"], "Add a Provisioner, or turn the autoscaler on and give a deployment its sizes."),
    (&["ScaleDownDisabledAnnotation"], "Remove the annotation."),
    (
        &["BlockedByPod"],
        "Annotate the pod cluster-autoscaler.kubernetes.io/safe-to-evict=true, or make room in its budget.",
    ),
    (&["Protected"], "Remove the annotation."),
    (&["NamespaceDeleted", "CRDDeleted"], "If that was a mistake, docs/gitops.md has the way back."),
    (&["OtherController"], "Stop that controller, and then remove the annotation machinist/other-controller."),
    (&["NoPlace", "NoPlaceToMovePods"], "Make room elsewhere, or loosen the pod's constraints."),
    (&["NotUnderutilized"], "Lower its pods' requests, or raise the scale-down utilization threshold."),
    (&["NodeGroupMinSizeReached"], "Lower the group's minimum size."),
    (&["Budget"], "Resume the Provisioner, or widen its machinist/disruption-budget or its windows."),
    (&["Fixed"], "Lower the deployment's replicas, or give it sizes for the autoscaler."),
    (&["NoPolicy"], "Set the Provisioner's consolidation.enabled or ttlSecondsAfterEmpty."),
    (&["Paused"], "Run `machinist rollout resume`."),
    (
        &["Obstacle", "BadClass", "ReferenceNotFound", "InvalidSpec"],
        "Mend or create what is named. `machinist rollout undo` goes back to the last template.",
    ),
    (
        &["NotAuthorised", "DriverUnavailable"],
        "Check the class's credentials, and that its driver and the cloud answer.",
    ),
    (&["Joining", "NodeNotReady"], "Look at the VM's console and the kubelet's log."),
    (&["Unobserved"], "Check that a manager is running, and serves this API and namespace."),
];

#[derive(Debug, Serialize)]
pub struct Explanation {
    pub object: Subject,
    pub summary: String,
    pub reasons: Vec<Reason>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Serialize)]
#[expect(clippy::struct_field_names, reason = "they are the names on the wire")]
pub struct Reason {
    /// The object that it is about, if that is another.
    pub object: Option<Subject>,
    pub reason: String,
    pub message: String,
    pub since: Option<Timestamp>,
    pub remedy: Option<&'static str>,
}

impl Reason {
    pub(super) fn new(reason: &str, message: impl Into<String>, since: Option<Timestamp>) -> Self {
        let remedy = REMEDIES.iter().find(|(reasons, _)| reasons.contains(&reason)).map(|(_, remedy)| *remedy);
        Self { object: None, reason: reason.into(), message: message.into(), since, remedy }
    }

    pub(super) fn kept_by(blocker: &Blocker, since: Option<Timestamp>) -> Self {
        Self { remedy: Some(blocker.way_out()), ..Self::new(blocker.reason().as_str(), blocker.to_string(), since) }
    }

    pub(super) fn about(self, object: &Subject) -> Self {
        Self { object: Some(object.clone()), ..self }
    }
}

impl Inspector {
    pub async fn explain(&self, object: &Subject) -> Result<Explanation, Error> {
        let is_its = |machine: &Machine| {
            machine.subject == *object
                || machine.node.as_ref().is_some_and(|node| object.kind == Kind::Node && node.id.key == object.key)
        };
        let explained = match object.kind {
            Kind::Pod => self.explain_pod(object).await,
            Kind::Deployment => self
                .deployments(&|key| *key == object.key)
                .iter()
                .find(|found| found.subject == *object)
                .map(|found| self.explain_deployment(found)),
            Kind::Provisioner => self.explain_provisioner(object).await,
            _ => match self.machines().into_iter().find(is_its) {
                Some(machine) => Some(self.explain_machine(&machine, object.kind == Kind::Node).await),
                None => {
                    (object.kind == Kind::Node).then(|| ("is no Machine's, so it is never removed".into(), Vec::new()))
                }
            },
        };
        let (summary, reasons) = explained.ok_or_else(|| Error::Refused(format!("{object} has gone")))?;
        Ok(Explanation { object: object.clone(), summary, reasons })
    }

    async fn explain_pod(&self, object: &Subject) -> Option<(String, Vec<Reason>)> {
        let pod = self.scheduling.target.pods.get(&object.key)?;
        let summary = match (&pod.node, pod.verdict()) {
            (Some(node), _) => format!("is on node/{node}"),
            (None, None) => "has ended, or is being deleted".into(),
            (None, Some(Verdict::None)) => {
                "is yet to be tried by kube-scheduler, and only a pod that it finds unschedulable gets a machine".into()
            }
            (None, Some(Verdict::Deferred)) => "has a scheduling gate, or waits for another scheduler".into(),
            (None, Some(Verdict::Nominated(node))) => format!("waits for other pods to make room on node/{node}"),
            _ if pod.belongs_to_node() => "is a DaemonSet's, and no new machine would help it".into(),
            _ => {
                return Some(self.explain_pending(self.outlook(false).await.placings.remove(&pod.id.uid), pod.created));
            }
        };
        Some((summary, Vec::new()))
    }

    fn explain_pending(&self, placing: Option<Placing>, since: Timestamp) -> (String, Vec<Reason>) {
        match placing.unwrap_or(Placing::Refused(Vec::new())) {
            Placing::Brings(source, what) => (format!("is due to get {what} from {source}"), Vec::new()),
            Placing::Fits(host) => {
                let is_it = |machine: &Machine| {
                    host.rsplit(' ').next() == Some(&machine.subject.key.name)
                        || machine.node.as_ref().is_some_and(|node| node.name() == host)
                };
                match self.machines().into_iter().find(is_it).filter(|machine| !machine.is_in_service()) {
                    Some(machine) => (
                        format!("waits for {}", machine.subject),
                        machine.waits().into_iter().map(|wait| wait.about(&machine.subject)).collect(),
                    ),
                    None if host.contains(' ') => ("waits for a machine that is yet to be created".into(), Vec::new()),
                    None => (format!("has room on node/{host}, so it is for kube-scheduler to place"), Vec::new()),
                }
            }
            Placing::Refused(objections) => {
                let reason = |(object, (reason, message)): (Option<Subject>, Why)| Reason {
                    object,
                    ..Reason::new(reason, message, None)
                };
                let pending = if objections.is_empty() {
                    Reason::new("NoSource", NO_SOURCE, Some(since))
                } else {
                    Reason::new("Pending", "It fits no node", Some(since))
                };
                ("gets no machine".into(), [pending].into_iter().chain(objections.into_iter().map(reason)).collect())
            }
        }
    }

    async fn explain_machine(&self, machine: &Machine, as_node: bool) -> (String, Vec<Reason>) {
        let is = if as_node { format!("belongs to {}, which is", machine.subject) } else { "is".into() };
        let mut reasons = machine.waits();
        if machine.deleted || machine.node.is_none() || !machine.stage.is_in_service() {
            return (format!("{is} {}", machine.phase), reasons);
        }
        let deployments = self.deployments(&|key| key.namespace == machine.subject.key.namespace);
        let has_it = |deployment: &&Deployment| deployment.machines().any(|(own, _)| own.subject == machine.subject);
        let deployment = deployments.iter().find(has_it);
        if let Some(rolling) = deployment.filter(|own| {
            own.current().is_none_or(|set| set.machines.iter().all(|(own, _)| own.subject != machine.subject))
        }) {
            let wait = rolling.pool().sizes().wait.map(|wait| {
                format!("It is old, and the rollout is {}", wait.to_string().trim_start_matches("the rollout is "))
            });
            reasons.extend(wait.map(|wait| Reason::new("Outdated", wait, None).about(&rolling.subject)));
        }
        let provisioner = self
            .provisioners()
            .into_iter()
            .find(|each| each.machines.iter().any(|(own, _)| own.subject == machine.subject));
        let stay = match (self.outlook(false).await.stays.remove(&machine.subject), deployment, provisioner) {
            (Some(((reason, message), since)), ..) => Reason::new(reason, message, since),
            (None, Some(own), _) => {
                Reason::new("Fixed", format!("It is one of {} replicas, and nothing scales them", own.replicas), None)
                    .about(&own.subject)
            }
            (None, _, Some(own)) => match own.problems.first() {
                Some((problem, since)) => Reason::new("NotReady", problem, *since),
                None if machine
                    .node
                    .as_ref()
                    .is_some_and(|node| node.has_taint(machinist::api::karpenter::names::DISRUPTED)) =>
                {
                    Reason::new("Moving", "It goes once its replacements are ready", None)
                }
                None => {
                    Reason::new("NoPolicy", "It has neither expired nor drifted, and nothing else removes it", None)
                }
            }
            .about(&own.subject),
            (None, None, None) => {
                Reason::new("Alone", "No deployment or Provisioner has it, so it stays until it is deleted", None)
            }
        };
        // Its loop names only the first of these.
        let blockers = machine.occupancy.iter().flat_map(|occupancy| occupancy.blockers(Removal::Consolidation));
        let blockers: Vec<Blocker> = blockers.take(MOST_LISTED).collect();
        let is_named = blockers.iter().any(|blocker| blocker.advice() == stay.message);
        reasons.extend(blockers.iter().map(|blocker| Reason::kept_by(blocker, stay.since.filter(|_| is_named))));
        reasons.extend((!is_named).then_some(stay));
        (format!("{is} {}", machine.phase), reasons)
    }

    /// What is wrong with the deployment itself.
    pub(super) fn faults(deployment: &Deployment) -> Vec<Reason> {
        let mut reasons = Vec::from_iter(deployment.halt.as_ref().map(|why| Reason::new("Halted", why, None)));
        let failure = deployment.failure.as_ref().filter(|(failure, _)| deployment.halt.as_ref() != Some(failure));
        reasons.extend(failure.map(|(failure, since)| Reason::new("ReplicaFailure", failure, *since)));
        let overdue = deployment.progress.filter(|progress| progress.state == State::Overdue);
        reasons.extend(overdue.map(|progress| {
            Reason::new(
                "ProgressDeadlineExceeded",
                "Its rollout has missed its progress deadline",
                Some(progress.since),
            )
        }));
        reasons
    }

    fn explain_deployment(&self, deployment: &Deployment) -> (String, Vec<Reason>) {
        let available = count(deployment.machines().filter(|(_, member)| member.state == ReplicaState::Available));
        let updated = deployment.current().map_or(0, |set| set.machines.len());
        let summary = format!(
            "has {} of {} machines: {updated} up to date, {available} available",
            deployment.machines().count(),
            deployment.replicas
        );
        let mut reasons = Vec::from_iter(
            (!deployment.is_observed).then(|| Reason::new("Unobserved", "No manager has seen its last edit", None)),
        );
        if let Some(wait) = deployment.pool().sizes().wait.filter(|_| deployment.halt.is_none()) {
            let reason = match wait {
                sizes::Wait::Paused => "Paused",
                sizes::Wait::Obstacle(_) => "Obstacle",
                _ => "Waiting",
            };
            let since = deployment
                .progress
                .filter(|progress| !matches!(progress.state, State::Complete | State::Overdue))
                .map(|progress| progress.since);
            reasons.push(Reason::new(reason, wait.to_string(), since));
        }
        reasons.extend(Self::faults(deployment));
        let group =
            self.loops.autoscaler.as_ref().and_then(|autoscaler| autoscaler.standings().0.remove(&deployment.subject));
        reasons.extend(
            group.and_then(|group| group.backoff).map(|(message, since)| Reason::new("Backoff", message, since)),
        );
        let withheld = deployment.withheld().into_iter().filter(|machine| machine.is_in_service()).take(MOST_LISTED);
        reasons
            .extend(withheld.filter_map(|machine| {
                Some(Reason::kept_by(machine.blockers().first()?, None).about(&machine.subject))
            }));
        reasons.extend(Self::waits_of(deployment.machines().map(|(machine, _)| machine)));
        (summary, reasons)
    }

    /// Of a few, the troubled first.
    fn waits_of<'a>(machines: impl Iterator<Item = &'a Machine>) -> Vec<Reason> {
        let mut waiting: Vec<_> =
            machines.filter(|machine| !machine.is_in_service() || machine.is_troubled()).collect();
        waiting.sort_by_key(|machine| (!machine.is_troubled(), machine.since));
        waiting
            .into_iter()
            .take(MOST_LISTED)
            .flat_map(|machine| machine.waits().into_iter().map(|wait| wait.about(&machine.subject)))
            .collect()
    }

    async fn explain_provisioner(&self, object: &Subject) -> Option<(String, Vec<Reason>)> {
        let provisioner = self.provisioners().into_iter().find(|found| found.subject == *object)?;
        let (mut outlook, machines) = (self.outlook(false).await, &provisioner.machines);
        let drifted = machines.iter().filter(|(_, drift)| drift.is_some()).map(|(machine, _)| &machine.subject);
        let summary = format!("has {} machines, of which {} have drifted", machines.len(), drifted.clone().count());
        let mut reasons: Vec<_> =
            provisioner.problems.iter().map(|(problem, since)| Reason::new("NotReady", problem, *since)).collect();
        let stays = drifted.filter_map(|machine| outlook.stays.remove_entry(machine)).take(MOST_LISTED);
        reasons.extend(
            stays.map(|(machine, ((reason, message), since))| Reason::new(reason, message, since).about(&machine)),
        );
        reasons.extend(Self::waits_of(machines.iter().map(|(machine, _)| machine)));
        Some((summary, reasons))
    }
}

impl Machine {
    /// What a machine that is not simply in service waits for.
    pub(super) fn waits(&self) -> Vec<Reason> {
        let is_draining = self.is_draining();
        let mut blockers = self.blockers();
        // A machine that has failed waits for nothing else.
        blockers.retain(|blocker| is_draining || (blocker.is_local_volume() && !self.is_in_service()));
        let mut reasons: Vec<_> =
            blockers.iter().take(MOST_LISTED).map(|blocker| Reason::kept_by(blocker, self.since)).collect();
        let stage = format!("{:?}", self.stage);
        let own = match self.stage {
            _ if self
                .held_for
                .as_deref()
                .is_some_and(|held| blockers.iter().any(|blocker| blocker.reason().as_str() == held)) =>
            {
                None
            }
            _ if self.is_troubled() && self.held_for.is_some() => {
                Some((self.held_for.as_deref().unwrap_or_default(), &*self.account))
            }
            _ if (is_draining && !reasons.is_empty()) || (self.is_in_service() && !self.is_troubled()) => None,
            Stage::Running if !self.deleted && !self.failing => Some(match self.node_view {
                NodeView::Absent => ("NodeNotReady", "Its Node is gone"),
                NodeView::Uninitialized => ("NodeUninitialized", "A startup taint keeps pods off its Node"),
                _ => ("NodeNotReady", "Its Node is not Ready"),
            }),
            Stage::Joining if !self.failing && self.node.is_none() => {
                Some((&*stage, "Its VM exists, and no Node has registered"))
            }
            _ if self.account.is_empty() => Some(("Unobserved", "No manager has looked at it")),
            _ => Some((&*stage, &*self.account)),
        };
        reasons.extend(own.map(|(reason, message)| Reason::new(reason, message, self.since)));
        if let (true, Some(limit), Some(since), None) = (is_draining, self.drain_limit, self.since, &self.held_for) {
            reasons.push(Reason::new(
                "DrainTimeout",
                format!("The drain stops waiting at {:.0}", after(since, limit)),
                None,
            ));
        }
        reasons
    }
}
