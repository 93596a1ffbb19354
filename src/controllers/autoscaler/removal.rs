//! Removing a node: taint it, read it anew, and lower its group's count in the write that names its machine. The
//! machine loop then drains it. Until that write, taking the taint off undoes all.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::ScalingHistory;
use engine::autoscale::down::Verdict;
use engine::autoscale::group::Resize;
use engine::count;
use engine::lifecycle::node::Taint;
use engine::time::{after, deadline};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::{CANDIDATE, DELAY_DELETION, TO_BE_DELETED};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Cached, Error};

use super::Autoscaler;
use super::groups::{Fleet, Group};
use super::shrink::{Finding, tainted_at};

/// How long a group keeps its nodes after its driver was found down.
const HOLD: Duration = Duration::from_secs(30);
/// Other groups wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);

impl Autoscaler {
    /// Reads live the tainted Nodes whose wait is over, with their pods. Returns their uids, and when the next is due.
    pub(super) async fn check_tainted(&self) -> Result<(HashSet<Arc<str>>, Option<Timestamp>), Error> {
        let (target, down) = (&self.scheduling.target, self.settings.down);
        let (mut checked, mut waits) = (HashSet::new(), Vec::new());
        let due = |node: &Node| {
            let is_held = node.settings.annotations.keys().any(|key| key.starts_with(DELAY_DELETION));
            let wait = if is_held { down.longest_hold.max(down.after_taint) } else { down.after_taint };
            tainted_at(node, TO_BE_DELETED).map(|since| deadline(since.min(Timestamp::now()), wait))
        };
        if !target.nodes.all().iter().any(|node| node.has_taint(TO_BE_DELETED)) {
            return Ok((checked, None));
        }
        for (_, _, node) in self.fleet().groups.iter().flat_map(Group::nodes).filter(|(machine, ..)| !machine.going) {
            match due(node) {
                Some(due) if Timestamp::now() < due => waits.push(due),
                Some(_) => {
                    let live = target.nodes.refresh(&node.id.key).await?;
                    target.live_pods_on(node).await?;
                    checked.extend(
                        live.filter(|live| due(live).is_some_and(|due| due <= Timestamp::now()))
                            .map(|live| live.id.uid.clone()),
                    );
                }
                None => {}
            }
        }
        if !checked.is_empty() {
            target.catch_up_on_volumes().await?;
        }
        Ok((checked, waits.into_iter().min()))
    }

    /// Whether there is more to do at once.
    pub(super) async fn carry_out(&self, fleet: &Fleet, findings: &[Finding]) -> Result<bool, Error> {
        let due = findings.iter().filter(|finding| matches!(finding.fate, Ok(Verdict::Taint | Verdict::Remove { .. })));
        let mut has_acted = false;
        for (group, due) in due.into_group_map_by(|finding| finding.group) {
            let group = &fleet.groups[group];
            if !self.has_driver(group, &due).await {
                return Ok(true);
            }
            let chosen = due.into_iter().filter(|finding| finding.fate != Ok(Verdict::Taint)).collect_vec();
            if !chosen.is_empty() {
                self.remove(group, &chosen).await?;
                has_acted = true;
            }
        }
        Ok(self.taint_all(fleet, findings).await? || has_acted)
    }

    /// No node is drained whose VM could not be deleted.
    async fn has_driver(&self, group: &Group, due: &[&Finding]) -> bool {
        let classes = due.iter().filter_map(|finding| group.deployment.machines[finding.member].class.clone());
        for class in classes.unique().collect_vec() {
            if !matches!(tokio::time::timeout(PATIENCE, self.context.classes.check(&class)).await, Ok(Ok(()))) {
                let held = &mut self.shrinkage.lock().held_until;
                held.retain(|_, until| Timestamp::now() < *until);
                held.insert(group.uid().clone(), after(Timestamp::now(), HOLD));
                return false;
            }
        }
        true
    }

    async fn remove(&self, group: &Group, chosen: &[&Finding]) -> Result<(), Error> {
        let resize = Resize {
            target: group.target.saturating_sub(count(chosen.iter())),
            dismissed: chosen.iter().map(|finding| finding.member).collect(),
            ledger: ScalingHistory { last_removal: Some(Timestamp::now()), ..group.ledger.clone() },
        };
        let evicted = chosen.iter().flat_map(|finding| self.scheduling.target.workload_of(&finding.node)).collect_vec();
        match group.resize(&resize).await {
            Err(error) if !error.is_conflict() => {
                self.shrinkage.lock().failed_at.insert(group.uid().clone(), Timestamp::now());
                let message = format!("failed to delete node: {error}");
                for Finding { node, .. } in chosen {
                    self.events.record(node.reference(), "Warning", "ScaleDownFailed", &message);
                }
                return Ok(());
            }
            outcome => outcome?,
        }
        for Finding { node, fate, .. } in chosen {
            let (is_empty, name) = (*fate == Ok(Verdict::Remove { is_empty: true }), node.name());
            self.metrics.scaled_down(if !node.is("Ready") {
                "unready"
            } else if is_empty {
                "empty"
            } else {
                "underutilized"
            });
            if is_empty {
                self.announce("Normal", "ScaleDownEmpty", &format!("Scale-down: removing empty node {name:?}"));
            } else {
                self.announce("Normal", "ScaleDown", &format!("Scale-down: removing node {name}"));
            }
        }
        for pod in evicted {
            self.events.record(pod.reference(), "Normal", "ScaleDown", "deleting pod for node scale down");
        }
        Ok(())
    }

    /// Gives every Node of our machines the taints that it should have. Returns whether there is more to do at once.
    async fn taint_all(&self, fleet: &Fleet, findings: &[Finding]) -> Result<bool, Error> {
        let findings: HashMap<_, _> = findings.iter().map(|finding| (finding.node.name(), finding)).collect();
        let going = fleet.groups.iter().flat_map(Group::nodes).filter(|(machine, ..)| machine.going);
        let going: HashSet<_> = going.map(|(.., node)| node.name()).collect();
        let (nodes, most) = (&self.scheduling.target.nodes, self.settings.down.soft_taints_at_once);
        let (mut soft_changes, mut is_unfinished, mut failure) = (0, false, None);
        for node in nodes.all().into_iter().filter(|node| !going.contains(node.name())) {
            let finding = findings.get(node.name());
            let soft = finding.and_then(|finding| finding.unneeded(fleet.now)).filter(|_| most > 0);
            let is_doomed =
                finding.is_some_and(|finding| matches!(finding.fate, Ok(Verdict::Taint | Verdict::Remove { .. })));
            let hard = is_doomed.then(|| tainted_at(&node, TO_BE_DELETED).unwrap_or(fleet.now));
            let [was_soft, was_hard] =
                [CANDIDATE, TO_BE_DELETED].map(|key| tainted_at(&node, key).map(Timestamp::as_second));
            let is_urgent = is_doomed != was_hard.is_some();
            if (!is_urgent && soft.map(Timestamp::as_second) == was_soft)
                || !self.apis.iter().any(|api| api.owns(&node))
            {
                continue;
            }
            soft_changes += usize::from(!is_urgent);
            is_unfinished |= is_urgent || soft_changes > most.max(1);
            if !is_urgent && soft_changes > most.max(1) {
                continue;
            }
            let mut settings = node.settings.clone();
            settings.taints.retain(|taint| ![CANDIDATE, TO_BE_DELETED].contains(&taint.key.as_str()));
            for (key, since, effect) in [(CANDIDATE, soft, "PreferNoSchedule"), (TO_BE_DELETED, hard, "NoSchedule")] {
                settings.taints.extend(since.map(|since| Taint::new(key, &since.as_second().to_string(), effect)));
            }
            match nodes.set(&node, &settings).await {
                Ok(()) if is_urgent => {
                    let (reason, message) = if is_doomed {
                        ("ScaleDown", "marked the node as toBeDeleted/unschedulable")
                    } else {
                        ("ClusterAutoscalerCleanup", "marking the node as schedulable")
                    };
                    self.events.record(node.reference(), "Normal", reason, message);
                }
                outcome => failure = failure.or(outcome.err()),
            }
        }
        failure.map_or(Ok(is_unfinished), Err)
    }
}
