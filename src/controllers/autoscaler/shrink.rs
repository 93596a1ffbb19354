//! The loop that finds the unneeded nodes. `removal` acts on what it finds.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::WHOLE;
use engine::autoscale::down::{self, Candidate, Limits, Mark, Stay, Verdict, Wait};
use engine::autoscale::health::NodeState;
use engine::autoscale::pods::PodFacts;
use engine::autoscale::screen::{self, Kept};
use engine::count;
use engine::keep::{Blocker, Removal};
use engine::time::after;
use indexmap::IndexMap;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names;
use machinist::api::gardener::names::SCALE_DOWN_DISABLED;
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Error, Key, Requeue};

use super::groups::{Fleet, Group};
use super::{Autoscaler, PROBE_EVERY, Uid};
use crate::controllers::scheduling::Why;
use crate::controllers::scheduling::{Host, Scope, think};

/// After its grace period, until a pod that has not gone counts for nothing.
const LINGERING: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Memory {
    /// By the Node's uid. Its soft taint has the same, to the second.
    pub unneeded_since: HashMap<Uid, Timestamp>,
    /// By the deployment's.
    pub failed_at: HashMap<Uid, Timestamp>,
    pub held_until: HashMap<Uid, Timestamp>,
    pub candidates: HashMap<Uid, u32>,
    pub probed: Option<Timestamp>,
}

pub struct Finding {
    pub group: usize,
    pub member: usize,
    pub node: Arc<Node>,
    pub utilisation: u64,
    pub since: Option<Timestamp>,
    /// Or else why it stays, by upstream's word for that where it has one.
    pub fate: Result<Verdict, Why>,
}

impl Finding {
    /// Since when, if it is.
    pub fn unneeded(&self, now: Timestamp) -> Option<Timestamp> {
        self.fate.is_ok().then(|| self.since.unwrap_or(now))
    }
}

/// The time that one of our taints gives.
pub fn tainted_at(node: &Node, key: &str) -> Option<Timestamp> {
    let taint = node.settings.taints.iter().find(|taint| taint.key == key)?;
    Some(
        taint
            .value
            .parse()
            .ok()
            .and_then(|second| Timestamp::from_second(second).ok())
            .unwrap_or(Timestamp::UNIX_EPOCH),
    )
}

impl Autoscaler {
    pub(super) async fn shrink(self: Arc<Self>) -> Result<Requeue, Error> {
        let _timer = self.metrics.time("scaleDown");
        let (checked, look_again) = self.check_tainted().await?;
        let this = self.clone();
        let (findings, fleet) = think(move || {
            let fleet = this.fleet();
            (this.find_unneeded(&fleet, &checked), fleet)
        })
        .await?;
        {
            let mut memory = self.shrinkage.lock();
            let unneeded = findings.iter().filter_map(|finding| Some((finding, finding.unneeded(fleet.now)?)));
            memory.unneeded_since =
                unneeded.clone().map(|(finding, since)| (finding.node.id.uid.clone(), since)).collect();
            let by_group = unneeded.into_grouping_map_by(|(finding, _)| fleet.groups[finding.group].uid().clone());
            let candidates = by_group.fold(0, |count, _, _| count + 1);
            if memory.probed.replace(fleet.now).is_none() || memory.candidates != candidates {
                self.status_queue.trigger(&Key::all());
            }
            memory.candidates = candidates;
        }
        let is_resting = findings.iter().any(|finding| matches!(finding.fate, Ok(Verdict::Waits(Wait::Resting(_)))));
        self.metrics
            .unremovable(findings.iter().filter_map(|finding| Some(finding.fate.as_ref().err()?.0)), is_resting);
        if self.carry_out(&fleet, &findings).await? {
            return Ok(Requeue::NOW);
        }
        let waits = findings.iter().filter_map(|finding| finding.fate.as_ref().ok()?.changes_at());
        Ok(Requeue::earliest(
            waits.chain(look_again).chain(fleet.counts.changes_at).chain([after(fleet.now, PROBE_EVERY)]),
        ))
    }

    /// One finding for each Node of a group that is not yet going. Those that are `checked` may be removed.
    pub(super) fn find_unneeded(&self, fleet: &Fleet, checked: &HashSet<Uid>) -> Vec<Finding> {
        let (_timer, pods) = (self.metrics.time("findUnneeded"), &self.scheduling.target.pods);
        let mut replicas = HashMap::new();
        if self.settings.down.pods.min_replicas > 0 {
            replicas =
                pods.all().iter().filter(|pod| pod.is_workload()).filter_map(|pod| pod.controller.clone()).counts();
        }
        let replicas =
            |pod: &Pod| pod.controller.as_ref().and_then(|uid| replicas.get(uid)).map_or(0, |&pods| count(0..pods));
        let (mut findings, mut covered, mut budgets) = (Vec::new(), Vec::new(), IndexMap::new());
        let remembered = self.unneeded_since();
        for (group, own) in fleet.groups.iter().enumerate() {
            for (member, machine) in own.deployment.machines.iter().enumerate().filter(|(_, machine)| !machine.going) {
                let Some(node) = machine.node.clone() else { continue };
                let since = match &remembered {
                    Some(remembered) => remembered.get(&node.id.uid).copied(),
                    None => tainted_at(&node, names::CANDIDATE),
                };
                let mut finding =
                    Finding { group, member, node, utilisation: 0, since, fate: Err(("Gone", "It has gone".into())) };
                match self.screen(fleet, &mut finding, &replicas, &mut budgets) {
                    Ok(own) => covered.push((findings.len(), own)),
                    Err(why) => finding.fate = Err(why),
                }
                findings.push(finding);
            }
        }
        if !covered.is_empty() {
            self.try_out(fleet, &mut findings, covered, &budgets, checked);
        }
        findings
    }

    /// `None` at first, when only the taints know.
    fn unneeded_since(&self) -> Option<HashMap<Uid, Timestamp>> {
        let memory = self.shrinkage.lock();
        memory.probed.map(|_| memory.unneeded_since.clone())
    }

    /// All that takes no trial. Returns, for each pod whose eviction would be charged to one, its index among the `budgets`.
    fn screen(
        &self,
        fleet: &Fleet,
        finding: &mut Finding,
        replicas: &impl Fn(&Pod) -> u32,
        budgets: &mut IndexMap<String, u32>,
    ) -> Result<Vec<usize>, Why> {
        let (group, node, down) = (&fleet.groups[finding.group], &finding.node, self.settings.down);
        let member = &group.members[finding.member];
        let mut pods = self.scheduling.target.pods_on(node);
        pods.retain(|pod| self.counts(pod) && pod.ends_at.is_none_or(|end| fleet.now < after(end, LINGERING)));
        let requests = pods.iter().map(|pod| (pod.mobility.owner, &pod.needs.requests));
        let (utilisation, most) = down.pods.utilisation(&group.rules, &node.allocatable, &requests);
        finding.utilisation = utilisation;

        // Most nodes are in use, and their pods need no closer look.
        let occupancy = group.deployment.machines[finding.member].occupancy.as_ref().filter(|_| utilisation <= most);
        let blockers = occupancy.map(|occupancy| occupancy.blockers(Removal::Consolidation)).unwrap_or_default();
        let facts = screen::Facts {
            enabled: down.enabled,
            cluster_is_healthy: self.settings.tolerance.admits_cluster(fleet.counts),
            group_is_scalable: group.deployment.replicas.is_ok(),
            group_has_spare: group.target > group.sizes.min,
            pinned: node.annotation(SCALE_DOWN_DISABLED) == Some("true"),
            blockers: &blockers,
            state: member.node,
            set_up: member.set_up,
            removes_unready: down.removes_unready,
            utilisation,
            threshold: most,
        };
        if let Some(kept) = screen::keeps(facts) {
            return Err(explain(kept, facts, group));
        }

        let mut covered = Vec::new();
        for pod in pods.iter().filter(|pod| pod.ends_at.is_none() && pod.mobility.needs_place()) {
            let (own, key) = (self.scheduling.target.weigh(pod), &pod.id.key);
            let system_since = (&*key.namespace == "kube-system").then_some(pod.created);
            let facts =
                PodFacts { mobility: pod.mobility, system_since, replicas: replicas(pod), budgets: own.budgets.len() };
            down.pods
                .blocker(facts, fleet.now)
                .map_or(Ok(()), |blocker| Err(("BlockedByPod", format!("Pod {key} {blocker}"))))?;
            self.scheduling
                .needs_of(pod, |_| true)
                .map_err(|flaw| ("NoPlaceToMovePods", format!("No other place is known for pod {key}: {flaw}")))?;
            covered.extend(own.charged_budget().map(|budget| budgets.insert_full(budget.name.clone(), budget.room).0));
        }
        Ok(covered)
    }

    fn counts(&self, pod: &Pod) -> bool {
        !pod.is_finished() && pod.needs.priority >= self.settings.priority_cutoff
    }

    /// Gives a fate to the findings that have passed the screen.
    fn try_out(
        &self,
        fleet: &Fleet,
        findings: &mut [Finding],
        covered: Vec<(usize, Vec<usize>)>,
        budgets: &IndexMap<String, u32>,
        checked: &HashSet<Uid>,
    ) {
        let surplus =
            fleet.groups.iter().enumerate().map(|(index, group)| surplus(group, index, findings)).collect_vec();
        let tried = covered.iter().map(|(index, _)| index).chain(surplus.iter().flatten());
        let tried: HashSet<&str> = tried.map(|&index| findings[index].node.name()).collect();
        let snapshot = self.scheduling.snapshot(Scope {
            hosts: self.hosts(fleet),
            pools: Vec::new(),
            minds: &|pod, _| self.counts(pod),
            movable: Some(&|pod: &Pod, host: &Host| pod.mobility.needs_place() && tried.contains(host.name())),
        });
        let hosts = snapshot.hosts_by_name();
        let host = |index: usize| hosts.get(findings[index].node.name()).copied();
        let candidate = |(index, budgets): (usize, Vec<usize>)| {
            let Finding { group, member, node, utilisation, since, .. } = &findings[index];
            let mark = match node.has_taint(names::TO_BE_DELETED) {
                true if checked.contains(&node.id.uid) => Mark::Checked,
                true => Mark::Tainted,
                false => Mark::None,
            };
            let ready = match fleet.groups[*group].members[*member].node {
                Some(NodeState::BeingDeleted) => node.is("Ready"),
                state => state == Some(NodeState::Ready),
            };
            let (capacity, utilisation, unneeded_since) = (&*node.capacity, *utilisation, *since);
            let node = host(index)?;
            Some((
                index,
                Candidate { node, group: *group, utilisation, ready, capacity, budgets, unneeded_since, mark },
            ))
        };
        let (indexes, candidates): (Vec<_>, Vec<_>) = covered.into_iter().filter_map(candidate).unzip();
        let group = |(group, surplus): (&Group, &Vec<usize>)| down::Group {
            spare: group.target.saturating_sub(group.sizes.min),
            surplus: surplus.iter().filter_map(|&index| host(index)).collect(),
            rests_until: self.rests_until(fleet, group),
            rules: group.rules,
        };
        let groups = fleet.groups.iter().zip(&surplus).map(group).collect_vec();
        let fates = down::plan(&snapshot.problem(), &candidates, &groups, self.limits(fleet, budgets), fleet.now);

        for (index, fate) in indexes.into_iter().zip(fates) {
            findings[index].fate = match fate {
                Verdict::Stays(Stay::Needed) => {
                    Err(("Needed", "A pod that is pending, or on a node that goes first, is to use it".into()))
                }
                Verdict::Stays(Stay::Rollout) => Err(("Rollout", "Its group's rollout needs the room".into())),
                Verdict::Stays(Stay::Budget(budget)) => Err((
                    "BlockedByPod",
                    format!("PodDisruptionBudget {} allows no more evictions", budgets.keys()[budget]),
                )),
                Verdict::Stays(Stay::NoPlace(pod)) => {
                    let pod = pod.map(|pod| snapshot.cast[pod].id.key.to_string()).unwrap_or_default();
                    Err(("NoPlaceToMovePods", format!("There is no other place for pod {pod}")))
                }
                fate => Ok(fate),
            };
        }
    }

    fn limits(&self, fleet: &Fleet, budgets: &IndexMap<String, u32>) -> Limits {
        let going = fleet
            .groups
            .iter()
            .flat_map(Group::nodes)
            .filter(|(machine, _, node)| machine.going && node.has_taint(names::TO_BE_DELETED));
        let has_pods = |node: &Node| {
            self.scheduling.target.pods_on(node).iter().any(|pod| pod.mobility.needs_place() && !pod.is_finished())
        };
        Limits {
            budgets: budgets.values().copied().collect(),
            spare: fleet.totals.less(self.settings.least),
            removals: self.settings.down.removals.saturating_sub(count(going.clone())),
            drains: self.settings.down.drains.saturating_sub(count(going.filter(|(.., node)| has_pods(node)))),
        }
    }

    fn rests_until(&self, fleet: &Fleet, own: &Group) -> Timestamp {
        let (down, memory) = (self.settings.down, self.shrinkage.lock());
        let groups = fleet.groups.iter().filter(|group| !down.delays_are_local || group.uid() == own.uid());
        let delays = groups.flat_map(|group| {
            let failed_at = memory.failed_at.get(group.uid()).copied();
            [
                (group.ledger.last_increase, down.after_add),
                (group.ledger.last_removal, down.after_delete),
                (failed_at, down.after_failure.max(Duration::from_secs(1))),
            ]
        });
        let ends = delays.filter_map(|(start, delay)| Some(after(start?, delay)));
        ends.chain(memory.held_until.get(own.uid()).copied()).max().unwrap_or(Timestamp::MIN)
    }
}

fn explain(kept: Kept, facts: screen::Facts, group: &Group) -> Why {
    let [asked, most] = [facts.utilisation, facts.threshold].map(|share| share.div_ceil(WHOLE / 100));
    match kept {
        Kept::Disabled => ("ScaleDownDisabled", "--scale-down-enabled is false".into()),
        Kept::ClusterUnhealthy => ("ClusterUnhealthy", "Too many of the cluster's Nodes are unready".into()),
        Kept::NotScalable => {
            let why = group.deployment.replicas.clone().err().unwrap_or_default();
            ("NotAutoscaled", format!("Its group cannot be scaled: {why}"))
        }
        Kept::Minimum => ("NodeGroupMinSizeReached", "Its group is at its minimum size".into()),
        Kept::Pinned => ("ScaleDownDisabledAnnotation", format!("It is annotated {SCALE_DOWN_DISABLED}")),
        Kept::Unready => {
            ("ScaleDownUnreadyDisabled", "It is unready, and --scale-down-unready-enabled is false".into())
        }
        Kept::By(blocker @ (Blocker::LocalVolume(_) | Blocker::ProtectedNode { .. })) => {
            (blocker.reason().as_str(), blocker.advice())
        }
        Kept::By(blocker) => ("BlockedByPod", blocker.advice()),
        Kept::Starting => ("NotStarted", "It is still starting".into()),
        Kept::Utilised => ("NotUnderutilized", format!("Its pods ask for {asked}% of it, which is above {most}%")),
    }
}

/// The findings that stand for the nodes which the group has beyond its target. The fullest old ones are the worst case.
fn surplus(group: &Group, index: usize, findings: &[Finding]) -> Vec<usize> {
    let own = findings.iter().positions(|finding| finding.group == index && group.members[finding.member].has_joined());
    let doomed = own
        .sorted_by_key(|&each| (group.deployment.machines[findings[each].member].outdated, findings[each].utilisation));
    doomed.skip(group.target as usize).collect()
}
