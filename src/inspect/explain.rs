//! `machinist explain`: why an object is as it is, and what would change that.

use engine::keep::Removal;
use engine::rollout::progress::State;
use engine::rollout::sizes::Wait;
use engine::{Explanation, Reason};
use jiff::Timestamp;
use machinist::api::names::DISRUPTED;
use machinist::cluster::kinds::Verdict;
use serde::Serialize;

use super::details::{self, Detail, MAX_LISTED, NO_POOL};
use super::preview::{Horizon, Placement, Preview};
use super::views::{DeploymentView, MachineView, ProvisionerView, SetPart};
use super::{BufferRow, Error, Inspector, Kind, LEFT_ALONE, Subject, buffers, node_pools, pods};
use crate::fleet::Occupancy;

#[derive(Debug, Serialize)]
pub struct Explained {
    pub object: Subject,
    /// The rest of a sentence that begins with the object's name.
    pub summary: String,
    pub reasons: Vec<Detail>,
}

/// A summary and its details.
type Answer = (String, Vec<Detail>);

pub async fn explain(inspector: &Inspector, object: &Subject) -> Result<Explained, Error> {
    let (summary, reasons) = match object.kind {
        _ if inspector.is_left_alone(object) => {
            let mut details = node_pools::unserved_pools(inspector);
            details.retain(|detail| detail.object.as_ref() == Some(object));
            (LEFT_ALONE.into(), details)
        }
        Kind::Pod => explain_pod(inspector, object).await?,
        Kind::NodeClass => node_pools::explain_class(inspector, object)?,
        Kind::NodeOverlay => node_pools::explain_overlay(inspector, object),
        Kind::CapacityBuffer => explain_buffer(inspector, object).await?,
        Kind::Deployment => explain_deployment(inspector, &inspector.deployment(object)?),
        Kind::Provisioner | Kind::NodePool => explain_provisioner(inspector, &inspector.provisioner(object)?).await,
        Kind::Node => {
            let is_its = |machine: &MachineView| machine.node.as_ref().is_some_and(|node| node.id.key == object.key);
            match inspector.machines().into_iter().find(is_its) {
                Some(machine) => {
                    let summary = format!("belongs to {}, which is {}", machine.subject, machine.phase);
                    (summary, explain_machine(inspector, &machine).await)
                }
                None => ("is no Machine's, so it is never removed".into(), Vec::new()),
            }
        }
        Kind::Machine | Kind::NodeClaim | Kind::Set => {
            let machine = inspector.machines().into_iter().find(|machine| machine.subject == *object);
            let machine = machine.ok_or_else(|| Error::gone(object))?;
            (format!("is {}", machine.phase), explain_machine(inspector, &machine).await)
        }
    };
    Ok(Explained { object: object.clone(), summary, reasons })
}

async fn explain_buffer(inspector: &Inspector, object: &Subject) -> Result<Answer, Error> {
    let row = buffers::observe(inspector).await.into_iter().find(|row| row.object == *object);
    let BufferRow { wanted, ready, price, summary, problem, .. } = row.ok_or_else(|| Error::gone(object))?;
    let state =
        (problem.is_none() && (ready < wanted || wanted == 0)).then(|| Detail::new(Reason::Waiting, summary, None));
    let problem = problem.map(|problem| Detail { object: None, ..problem });
    Ok((
        format!("has room for {ready} of {wanted} pods, and costs {price} an hour"),
        state.into_iter().chain(problem).collect(),
    ))
}

async fn explain_pod(inspector: &Inspector, object: &Subject) -> Result<Answer, Error> {
    let pod = inspector.scheduling.target.pods.get(&object.key).ok_or_else(|| Error::gone(object))?;
    let summary = match (&pod.node, pod.verdict()) {
        (Some(node), _) => {
            return Ok((format!("is on node/{node}"), pods::successions(inspector, std::slice::from_ref(&pod))));
        }
        (None, None) => "has ended, or is being deleted".into(),
        (None, Some(Verdict::None)) => {
            "is yet to be tried by kube-scheduler, and only a pod that it finds unschedulable gets a machine".into()
        }
        (None, Some(Verdict::Deferred)) => "has a scheduling gate, or waits for another scheduler".into(),
        (None, Some(Verdict::Nominated(node))) => format!("waits for other pods to make room on node/{node}"),
        _ if pod.belongs_to_node() => return Ok(pods::explain_daemon(inspector, &pod).await),
        _ => {
            let placement = Preview::of(inspector, Horizon::Now).await.placements.remove(&pod.id.uid);
            return Ok(explain_pending(inspector, placement.unwrap_or(Placement::Refused(Vec::new())), pod.created));
        }
    };
    Ok((summary, Vec::new()))
}

fn explain_pending(inspector: &Inspector, placement: Placement, since: Timestamp) -> Answer {
    match placement {
        Placement::New { pool, node } => (format!("is due to get {node} from {pool}"), Vec::new()),
        Placement::Existing { node, machine } => {
            let machine = inspector.machines().into_iter().find(|view| Some(&view.subject) == machine.as_ref());
            match (machine.filter(|machine| !machine.is_in_service()), node) {
                (Some(machine), _) => {
                    (format!("waits for {}", machine.subject), details::of_machines([&machine].into_iter()))
                }
                (None, Some(node)) => {
                    (format!("has room on node/{node}, so it is for kube-scheduler to place"), Vec::new())
                }
                (None, None) => ("waits for a machine that is yet to be created".into(), Vec::new()),
            }
        }
        Placement::Refused(objections) => {
            let pending = if objections.is_empty() {
                Detail::new(Reason::NoSource, NO_POOL, Some(since))
            } else {
                Detail::new(Reason::Pending, "It fits no node", Some(since))
            };
            let objections = objections
                .into_iter()
                .map(|(object, why)| Detail { object, ..Detail::new(why.reason, why.message, None) });
            (
                "gets no machine".into(),
                [pending].into_iter().chain(objections).chain(node_pools::unserved_pools(inspector)).collect(),
            )
        }
    }
}

async fn explain_machine(inspector: &Inspector, machine: &MachineView) -> Vec<Detail> {
    let mut details = details::of_machine(machine);
    if !machine.deleted && machine.node.is_some() && machine.stage.is_in_service() {
        details.extend(why_it_stays(inspector, machine).await);
    }
    let pods = machine.occupancy.as_ref().map(Occupancy::pods).unwrap_or_default();
    let successions = pods::successions(inspector, &pods).into_iter();
    let new = successions.filter(|new| new.reason != Reason::WaitingForSuccessor || !machine.is_draining());
    details.extend(new.take(MAX_LISTED).collect::<Vec<_>>());
    details
}

async fn why_it_stays(inspector: &Inspector, machine: &MachineView) -> Vec<Detail> {
    let mut details = Vec::new();
    let is_it = |other: &MachineView| other.subject == machine.subject;
    let deployments = inspector.deployments(|key| key.namespace == machine.subject.key.namespace);
    let deployment = deployments.iter().find(|deployment| deployment.machines().any(is_it));
    if let Some(deployment) = deployment
        && deployment.old_sets().iter().flat_map(|set| &set.machines).any(|(old, _)| is_it(old))
        && let Some(wait) = deployment.wait()
    {
        let state = if wait == Wait::Paused { "paused".into() } else { wait.to_string() };
        let message = format!("It is old, and the rollout is {state}");
        details.push(Detail::new(Reason::Outdated, message, None).about(&deployment.subject));
    }
    let stay = match Preview::of(inspector, Horizon::Now).await.stays.remove(&machine.subject) {
        Some((why, since)) => Detail::new(why.reason, why.message, since),
        None => why_no_loop_removes(inspector, machine, deployment),
    };
    // A loop names only the first blocker, so all are listed here, and the loop's line is left out if it repeats one.
    let mut blockers = machine.blockers_of(Removal::Consolidation);
    blockers.truncate(MAX_LISTED);
    let is_repeated = blockers.iter().any(|blocker| blocker.advice() == stay.message);
    details.extend(blockers.iter().map(|blocker| Detail::kept_by(blocker, stay.since.filter(|_| is_repeated))));
    if !is_repeated {
        details.push(stay);
    }
    details
}

/// Says why a machine stays that the scale-down loop has nothing to say about.
fn why_no_loop_removes(inspector: &Inspector, machine: &MachineView, deployment: Option<&DeploymentView>) -> Detail {
    if let Some(deployment) = deployment {
        let message = format!("It is one of {} replicas, and nothing scales them", deployment.replicas);
        return Detail::new(Reason::Fixed, message, None).about(&deployment.subject);
    }
    let has_it = |provisioner: &ProvisionerView| provisioner.machines().any(|own| own.subject == machine.subject);
    let Some(provisioner) = inspector.provisioners().into_iter().find(has_it) else {
        return Detail::new(Reason::Alone, "No deployment or pool has it, so it stays until it is deleted", None);
    };
    let detail = match details::of_provisioner(&provisioner).into_iter().next() {
        Some(problem) => problem,
        None if machine.node.as_ref().is_some_and(|node| node.has_taint(DISRUPTED)) => {
            Detail::new(Reason::Moving, "It goes once its replacements are ready", None)
        }
        None if let Some(replicas) = provisioner.replicas => {
            let message = format!("It is one of {replicas} replicas, and has neither expired nor drifted");
            Detail::new(Reason::Fixed, message, None)
        }
        None => Detail::new(Reason::NoPolicy, "It has neither expired nor drifted, and nothing else removes it", None),
    };
    detail.about(&provisioner.subject)
}

fn explain_deployment(inspector: &Inspector, deployment: &DeploymentView) -> Answer {
    let summary = format!(
        "has {} of {} machines: {} up to date, {} available",
        deployment.machines().count(),
        deployment.replicas,
        deployment.current().map_or(0, |set| set.machines.len()),
        deployment.sets.iter().map(SetPart::available).sum::<u32>(),
    );
    let mut details = Vec::new();
    if !deployment.status.is_current {
        details.push(Detail::new(Reason::Unobserved, "No manager has seen its last edit", None));
    }
    if let Some(wait) = deployment.wait().filter(|_| deployment.halt.is_none()) {
        let reason = match wait {
            Wait::Paused => Reason::Paused,
            Wait::Obstacle(_) => Reason::Obstacle,
            _ => Reason::Waiting,
        };
        let progress =
            deployment.status.progress.filter(|progress| !matches!(progress.state, State::Complete | State::Overdue));
        details.push(Detail::new(reason, wait.to_string(), progress.map(|progress| progress.since)));
    }
    details.extend(details::of_deployment(deployment, &inspector.node_groups()));
    for machine in deployment.withheld().into_iter().filter(|machine| machine.is_in_service()).take(MAX_LISTED) {
        if let Some(blocker) = machine.blockers().first() {
            details.push(Detail::kept_by(blocker, None).about(&machine.subject));
        }
    }
    details.extend(details::of_machines(deployment.machines()));
    (summary, details)
}

async fn explain_provisioner(inspector: &Inspector, provisioner: &ProvisionerView) -> Answer {
    let summary =
        format!("has {} machines, of which {} have drifted", provisioner.machines.len(), provisioner.drifted().count());
    let mut stays = Preview::of(inspector, Horizon::Now).await.stays;
    let mut details = details::of_provisioner(provisioner);
    let staying = provisioner.drifted().filter_map(|machine| stays.remove_entry(&machine.subject));
    for (machine, (Explanation { reason, message }, since)) in staying.take(MAX_LISTED) {
        details.push(Detail::new(reason, message, since).about(&machine));
    }
    details.extend(details::of_machines(provisioner.machines()));
    (summary, details)
}
