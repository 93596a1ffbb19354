//! What the node groups would do now.

use std::collections::HashMap;
use std::sync::Arc;

use engine::autoscale::down::{Verdict, Wait};
use engine::autoscale::up::SkipReason;
use engine::schedule::{Destination, Unschedulable};
use engine::{Explanation, Reason};
use jiff::Timestamp;
use machinist::api::autoscaler::Sizes;
use machinist::cluster::Lookup;

use super::{Placement, Preview};
use crate::fleet::Fleet;
use crate::fleet::pool::{Autoscaler, NodeGroup, NodeGroups};
use crate::inspect::{Kind, Subject};
use crate::loops::scale_down::Confirmations;
use crate::loops::scale_down::groups::{Findings, Memory};
use crate::loops::scale_up::{Declined, GroupInputs, GroupPlan, GroupPlanner, corrections, eligible_at};

/// What a person is shown of the node groups beside their deployments.
#[derive(Default)]
pub struct GroupViews {
    pub sizes: HashMap<Subject, Sizes>,
    /// Why each group that is backed off is, and since when.
    pub backoffs: HashMap<Subject, (String, Timestamp)>,
    /// What is wrong with the groups' flags and annotations.
    pub problems: Vec<String>,
}

impl GroupViews {
    pub fn of(NodeGroups { groups, problems, .. }: NodeGroups, now: Timestamp) -> Self {
        Self {
            sizes: groups.iter().map(|group| (subject(group), group.sizes)).collect(),
            backoffs: groups.iter().filter_map(|group| Some((subject(group), backoff(group, now)?))).collect(),
            problems: problems.into_iter().map(|problem| problem.why.message).collect(),
        }
    }
}

pub fn subject(group: &NodeGroup) -> Subject {
    Subject::new(Kind::Deployment, group.api.api, group.deployment.key())
}

fn backoff(group: &NodeGroup, now: Timestamp) -> Option<(String, Timestamp)> {
    let backoff = group.history.backing_off(now)?;
    Some((format!("It is backed off until {:.0}: {}", backoff.until(), backoff.fault.message), backoff.since))
}

/// Observes the groups as they are once each has its minimum size.
pub async fn observe(
    fleet: &Fleet,
    autoscaler: &Autoscaler,
    planner: &GroupPlanner,
    preview: &mut Preview,
    now: Timestamp,
) -> GroupInputs {
    let mut groups = NodeGroups::observe(fleet, autoscaler, now);
    for (index, resize) in corrections(&autoscaler.settings, &groups) {
        let group = &mut groups.groups[index];
        if resize.target > group.target {
            preview.increases.insert(subject(group), (resize.target, "its minimum size"));
            group.assume(resize);
        }
    }
    planner.observe(groups, now).await
}

/// Returns the pods that are left to the Provisioners.
pub async fn preview(
    fleet: &Arc<Fleet>,
    autoscaler: &Arc<Autoscaler>,
    preview: &mut Preview,
    now: Timestamp,
) -> Declined {
    let planner = GroupPlanner::new(fleet, autoscaler);
    let inputs = observe(fleet, autoscaler, &planner, preview, now).await;
    let plan = planner.decide(&inputs, now);
    record_scale_up(&inputs, &plan, preview, now);
    record_unserved(autoscaler, preview, now);
    let findings = Findings::decide(fleet, autoscaler, inputs.groups, &Memory::default(), &Confirmations::new(), now);
    record_scale_down(findings, preview);
    plan.declined(autoscaler)
}

fn record_scale_up(inputs: &GroupInputs, plan: &GroupPlan, preview: &mut Preview, now: Timestamp) {
    let GroupPlan { snapshot, outcome, pools, .. } = plan;
    let groups = &inputs.groups.groups;
    for (&index, &increase) in pools.iter().zip(&outcome.increases).filter(|(_, increase)| **increase > 0) {
        preview.increases.insert(subject(&groups[index]), (groups[index].target + increase, "pending pods"));
    }
    for &(pod, destination) in &outcome.plan.placements {
        let placement = match destination {
            Destination::Node(host) => Placement::on(&snapshot.hosts[host]),
            Destination::Launch(launch) => {
                let group = &groups[pools[outcome.plan.launches[launch].pool]];
                Placement::New { pool: subject(group), node: "a new node".into() }
            }
        };
        preview.place(&snapshot.pods[pod], placement);
    }
    for pods in &outcome.plan.unschedulable {
        let objections =
            (0..groups.len()).map(|index| (Some(subject(&groups[index])), objection(inputs, plan, index, pods, now)));
        let refused = Placement::Refused(objections.collect());
        for &pod in &pods.pods {
            preview.place(&snapshot.pods[pod], refused.clone());
        }
    }
}

/// Says why the group with this `index` gets these `pods` no node.
fn objection(
    inputs: &GroupInputs,
    plan: &GroupPlan,
    index: usize,
    pods: &Unschedulable,
    now: Timestamp,
) -> Explanation {
    let group = &inputs.groups.groups[index];
    let not_ready = || {
        let problem = inputs.templates[index].problem.as_ref().map(|problem| &problem.why.message);
        let why =
            problem.or(group.why_not_scalable.as_ref()).map_or("too many of its nodes are not ready", String::as_str);
        Explanation::new(Reason::NotReady, why)
    };
    let Some(pool) = plan.pools.iter().position(|&group| group == index) else { return not_ready() };
    match plan.outcome.skip_reasons[pool] {
        None => Explanation::new(pods.obstacles[pool].reason(), pods.obstacles[pool].to_string()),
        Some(SkipReason::Backoff) => Explanation::new(Reason::Backoff, backoff(group, now).unwrap_or_default().0),
        Some(SkipReason::MaxSize) => {
            Explanation::new(Reason::MaxSize, format!("it is at its maximum size, {}", group.sizes.max))
        }
        Some(SkipReason::NotReady) => not_ready(),
        Some(limit) => Explanation::new(Reason::ClusterLimit, limit.to_string()),
    }
}

/// Records the pending pods that the groups do not plan for at all.
fn record_unserved(Autoscaler { scheduling, settings, .. }: &Autoscaler, preview: &mut Preview, now: Timestamp) {
    for pod in scheduling.target.pods.find(&Lookup::Unbound).iter().filter(|pod| pod.is_unschedulable()) {
        let eligible_at = eligible_at(settings, pod);
        if pod.needs.priority < settings.priority_cutoff {
            preview.place(pod, Placement::refused(Reason::Expendable, "its priority is too low for a group to grow"));
        } else if now < eligible_at {
            preview.place(
                pod,
                Placement::refused(Reason::Waiting, format!("its scale-up is delayed until {eligible_at:.0}")),
            );
        }
    }
}

fn record_scale_down(Findings { groups, nodes }: Findings, preview: &mut Preview) {
    for finding in nodes {
        let group = &groups.groups[finding.group];
        let machine = Subject::new(Kind::Machine, group.api.api, group.machines[finding.member].machine.key());
        let is_growing = preview.increases.contains_key(&subject(group));
        let stay = match finding.verdict {
            Ok(verdict) => (explain_unneeded(verdict, is_growing), finding.was_unneeded_since),
            Err(why) => (why, None),
        };
        preview.stays.insert(machine, stay);
    }
}

fn explain_unneeded(verdict: Verdict, group_is_growing: bool) -> Explanation {
    let (reason, why_it_waits) = match verdict {
        Verdict::Waits(Wait::Unneeded(until)) => (Reason::Waiting, format!("and goes at {until:.0} if it stays so")),
        Verdict::Waits(Wait::Cooldown(until)) => {
            (Reason::Waiting, format!("but a --scale-down-delay lasts until {until:.0}"))
        }
        Verdict::Waits(Wait::GroupMinimum) => {
            (Reason::NodeGroupMinSizeReached, "but others take its group to its minimum".into())
        }
        Verdict::Waits(Wait::ClusterMinimum) => {
            (Reason::ClusterLimit, "but the cluster is at its least cores or memory".into())
        }
        Verdict::Waits(Wait::Turn) => (Reason::Waiting, "and waits for other removals to end".into()),
        _ if group_is_growing => (Reason::Waiting, "but its group is about to grow".into()),
        _ => (Reason::Goes, "and due to go".into()),
    };
    Explanation::new(reason, format!("It is unneeded, {why_it_waits}"))
}
