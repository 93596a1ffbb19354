//! Finding out which of the node groups' nodes are unneeded, and why the others stay. `inspect` previews with this.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::WHOLE;
use engine::autoscale::down::{self, Candidate, Limits, Mark, Stay, Verdict};
use engine::autoscale::health::NodeState;
use engine::autoscale::pods::{BlockingPodReason, PodFacts};
use engine::autoscale::screen::{self, Kept};
use engine::keep::{Blocker, Removal};
use engine::schedule::Shared;
use engine::time::after;
use engine::{Explanation, Reason, count};
use indexmap::IndexMap;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::names::{CANDIDATE, TO_BE_DELETED};
use machinist::api::names::SCALE_DOWN_DISABLED;
use machinist::cluster::kinds::{Node, Pod};

use super::taints::{removable_at, tainted_at};
use crate::fleet::buffers::Placeholder;
use crate::fleet::machine::Machine;
use crate::fleet::pool::{Autoscaler, NodeGroup, NodeGroups};
use crate::fleet::snapshot::{Departure, Host, Scope, Snapshot};
use crate::fleet::{Connection, Fleet, Occupancy, Target, emptying, successors};
use crate::loops::scale_down::Confirmations;

/// A pod that is still there this long after its grace period no longer counts towards its node's utilisation.
const MAX_TERMINATION_DELAY: Duration = Duration::from_secs(30);

/// What one decision leaves for the next.
#[derive(Clone, Default)]
pub struct Memory {
    /// Since when each Node has been unneeded, by its uid. Before the first decision, only the soft taints know that.
    pub(super) unneeded_since: Option<HashMap<Arc<str>, Timestamp>>,
    /// When a removal from each group last failed, by the group's uid.
    pub(super) failed_at: HashMap<Arc<str>, Timestamp>,
    /// Until when each group keeps its nodes because its driver was down, by the group's uid.
    pub(super) driver_cooldowns: HashMap<Arc<str>, Timestamp>,
}

/// What has been found of one Node of a group.
pub struct Finding {
    /// The index of the group, and that of the machine within the group.
    pub group: usize,
    pub member: usize,
    pub node: Arc<Node>,
    utilisation: u64,
    /// When the node's drain began, if it has.
    pub draining_since: Option<Timestamp>,
    /// Since when the node had been unneeded at the last decision.
    pub was_unneeded_since: Option<Timestamp>,
    /// The verdict on a node that is unneeded, or else why the node stays.
    pub verdict: Result<Verdict, Explanation>,
}

impl Finding {
    pub fn unneeded_since(&self, now: Timestamp) -> Option<Timestamp> {
        self.verdict.is_ok().then(|| self.was_unneeded_since.unwrap_or(now))
    }
}

pub struct Findings {
    pub groups: NodeGroups,
    /// There is one finding for each Node of a group that is not going yet.
    pub nodes: Vec<Finding>,
}

impl Findings {
    pub fn to_remove(&self) -> impl Iterator<Item = &Finding> {
        self.nodes.iter().filter(|finding| matches!(finding.verdict, Ok(Verdict::Remove { .. })))
    }

    /// Only a node whose machine is `confirmed` can get the verdict to be removed.
    pub fn decide(
        fleet: &Fleet,
        autoscaler: &Autoscaler,
        groups: NodeGroups,
        memory: &Memory,
        confirmed: &Confirmations,
        now: Timestamp,
    ) -> Self {
        let _timer = autoscaler.metrics.time("findUnneeded", now);
        let mut search = Search {
            fleet,
            autoscaler,
            groups: &groups,
            memory,
            confirmed,
            replicas: HashMap::new(),
            budgets: IndexMap::new(),
            now,
        };
        if autoscaler.settings.down.pods.min_replicas > 0 {
            let pods = autoscaler.scheduling.target.pods.all();
            search.replicas =
                pods.iter().filter(|pod| pod.is_workload()).filter_map(|pod| pod.controller.clone()).counts();
        }

        let mut nodes = Vec::new();
        let mut screened = Vec::new();
        for (group, own) in groups.groups.iter().enumerate() {
            for (member, machine) in own.machines.iter().enumerate().filter(|(member, _)| !own.members[*member].going) {
                let Some(node) = machine.node.clone() else { continue };
                let was_unneeded_since = match &memory.unneeded_since {
                    Some(remembered) => remembered.get(&node.id.uid).copied(),
                    None => tainted_at(&node, CANDIDATE),
                };
                let verdict = Err(Explanation::new(Reason::Gone, "It has gone"));
                let draining_since = emptying::scale_down_since(&node);
                let mut finding =
                    Finding { group, member, node, utilisation: 0, draining_since, was_unneeded_since, verdict };
                match search.screen(&mut finding) {
                    Ok(budgets) => screened.push(Screened { finding: nodes.len(), budgets }),
                    Err(why) => finding.verdict = Err(why),
                }
                nodes.push(finding);
            }
        }
        if !screened.is_empty() {
            search.simulate(&mut nodes, screened);
        }
        Self { groups, nodes }
    }
}

/// A node that nothing keeps, unless its pods turn out to have no other place.
struct Screened {
    finding: usize,
    /// An index into [`Search::budgets`] for each pod whose eviction would count against one.
    budgets: Vec<usize>,
}

struct Search<'a> {
    fleet: &'a Fleet,
    autoscaler: &'a Autoscaler,
    groups: &'a NodeGroups,
    memory: &'a Memory,
    confirmed: &'a Confirmations,
    /// How many pods each controller has, by its uid. It is counted only if a flag asks for a minimum.
    replicas: HashMap<Shared<String>, usize>,
    /// How many evictions each PodDisruptionBudget allows, by its name.
    budgets: IndexMap<String, u32>,
    now: Timestamp,
}

impl Search<'_> {
    fn counts(&self, pod: &Pod) -> bool {
        !pod.is_finished() && pod.needs.priority >= self.autoscaler.settings.priority_cutoff
    }

    /// Makes the checks that need no simulation. Returns the budgets that the node's evictions would count against.
    fn screen(&mut self, finding: &mut Finding) -> Result<Vec<usize>, Explanation> {
        let Autoscaler { scheduling, settings, .. } = self.autoscaler;
        let group = &self.groups.groups[finding.group];
        let member = &group.members[finding.member];
        let node = &finding.node;
        let mut pods = scheduling.target.pods_on(node);
        pods.retain(|pod| {
            self.counts(pod) && pod.ends_at.is_none_or(|end| self.now < after(end, MAX_TERMINATION_DELAY))
        });
        let requests = pods.iter().map(|pod| (pod.mobility.owner, &pod.needs.requests));
        let (utilisation, threshold) = settings.down.pods.utilisation(&group.rules, &node.allocatable, &requests);
        finding.utilisation = utilisation;

        // Most nodes are well used, and their pods need no closer look.
        let machine = &*group.machines[finding.member].machine;
        let occupancy =
            || Occupancy::of(machine, &Connection::Up(scheduling.target.clone()), group.api.pool_consent(machine));
        let blockers = (utilisation <= threshold).then(occupancy).flatten();
        let mut blockers = blockers.map(|occupancy| occupancy.blockers(Removal::Consolidation)).unwrap_or_default();
        if let Some(since) = finding.draining_since {
            if after(since, group.rules.provision_time) <= self.now
                && !emptying::pods_left(&scheduling.target, node).is_empty()
            {
                return Err(Explanation::new(
                    Reason::DrainTimeout,
                    "Its drain has not ended within --max-node-provision-time",
                ));
            }
            blockers.retain(|blocker| !matches!(blocker, Blocker::Budget { .. }));
        }
        let facts = screen::Facts {
            enabled: settings.down.enabled,
            cluster_is_healthy: settings.tolerance.admits_cluster(self.groups.counts),
            group_is_scalable: group.is_scalable(),
            group_has_spare: group.target > group.sizes.min,
            pinned: node.annotation(SCALE_DOWN_DISABLED) == Some("true"),
            blockers: &blockers,
            state: member.node,
            set_up: member.set_up,
            removes_unready: settings.down.removes_unready,
            utilisation,
            threshold,
        };
        if let Some(kept) = screen::keeps(facts) {
            return Err(explain_kept(kept, facts, group));
        }

        let mut budgets = Vec::new();
        for pod in pods.iter().filter(|pod| pod.ends_at.is_none() && pod.mobility.needs_place()) {
            let key = &pod.id.key;
            let view = successors::eviction_view(&scheduling.target, pod);
            let facts = PodFacts {
                mobility: pod.mobility,
                system_since: (&*key.namespace == "kube-system").then_some(pod.created),
                replicas: pod
                    .controller
                    .as_ref()
                    .and_then(|uid| self.replicas.get(uid))
                    .map_or(0, |&pods| count(0..pods)),
                budgets: view.budgets.len(),
            };
            // The drain itself leaves a controller short of a replica for a moment.
            let is_own_doing =
                |why: &BlockingPodReason| *why == BlockingPodReason::FewReplicas && finding.draining_since.is_some();
            if let Some(why) = settings.down.pods.blocker(facts, self.now).filter(|why| !is_own_doing(why)) {
                return Err(Explanation::new(Reason::BlockedByPod, format!("Pod {key} {why}")));
            }
            if let Err(why) = scheduling.inputs.successor_needs(pod) {
                return Err(Explanation::new(
                    Reason::NoPlaceToMovePods,
                    format!("No other place is known for pod {key}: {why}"),
                ));
            }
            budgets.extend(
                view.charged_budget().map(|budget| self.budgets.insert_full(budget.name.clone(), budget.room).0),
            );
        }
        Ok(budgets)
    }

    /// Gives a verdict to each node that has passed the screen, by simulating its removal.
    fn simulate(&self, findings: &mut [Finding], screened: Vec<Screened>) {
        let snapshot = self.snapshot(screened.iter().map(|own| findings[own.finding].node.name()).collect());
        let hosts = snapshot.hosts_by_name();
        let mut indexes = Vec::new();
        let mut candidates = Vec::new();
        for Screened { finding, budgets } in screened {
            if let Some(&host) = hosts.get(findings[finding].node.name()) {
                indexes.push(finding);
                candidates.push(self.candidate(&findings[finding], host, budgets));
            }
        }
        let groups = self.groups.groups.iter().map(|group| self.group(group, &snapshot)).collect_vec();
        // Which of the groups' own nodes are unneeded is only now being decided.
        let is_undecided = |host: &Host| {
            self.groups.contains(host.deployment.as_ref())
                && !host.machine.as_ref().is_some_and(|(_, machine)| machine.rollout_role().is_outdated)
        };
        let mut going_later = snapshot.going_later();
        going_later.retain(|&host| !is_undecided(&snapshot.hosts[host]));
        let limits = self.limits(&snapshot);
        let verdicts = down::plan(&snapshot.problem(), &candidates, &groups, &going_later, limits, self.now);
        // Where successors will land is only a guess, and a drain evicts nothing meanwhile that has no room.
        let is_landing = !snapshot.landings.is_empty();
        for (index, verdict) in indexes.into_iter().zip(verdicts) {
            findings[index].verdict = match verdict {
                Verdict::Stays(Stay::NoPlace(_)) if is_landing && findings[index].draining_since.is_some() => {
                    Ok(Verdict::Drain)
                }
                Verdict::Stays(stay) => Err(self.explain_stay(stay, &snapshot)),
                verdict => Ok(verdict),
            };
        }
    }

    /// Returns a snapshot in which the pods of the nodes with these names may move.
    fn snapshot(&self, candidates: HashSet<&str>) -> Snapshot {
        let scheduling = &self.autoscaler.scheduling;
        // The engine itself empties the groups' own tainted and surge nodes, in its order.
        let is_own_surge =
            |host: &Host| host.departure == Departure::Surge && self.groups.contains(host.deployment.as_ref());
        let mut snapshot = scheduling.snapshot(Scope {
            evacuates: &|host| match host.departure {
                Departure::Going => true,
                Departure::Planned => host.is_provisioned(),
                Departure::Surge => !is_own_surge(host),
                Departure::Staying | Departure::Later => false,
            },
            serves: &|pod| self.counts(pod),
            counts: &|pod| self.counts(pod),
            movable: Some(&move |pod, host| {
                pod.mobility.needs_place() && (candidates.contains(host.name()) || is_own_surge(host))
            }),
            ..Scope::of(self.fleet, &scheduling.target, self.now)
        });
        // Nothing steers the evicted pods, so the headroom has to fit wherever kube-scheduler puts them.
        let hosts = snapshot.hosts_by_uid();
        let with_host = |Placeholder { pod, host }: &Placeholder| {
            (pod.clone(), host.as_ref().and_then(|uid| hosts.get(uid).copied()))
        };
        snapshot.add_floating(scheduling.buffers.headroom().placeholders.iter().map(with_host));
        snapshot
    }

    fn candidate<'f>(&self, finding: &'f Finding, host: usize, budgets: Vec<usize>) -> Candidate<'f> {
        let group = &self.groups.groups[finding.group];
        let live = self
            .confirmed
            .get(&group.machines[finding.member].machine.id.uid)
            .and_then(|confirmed| confirmed.node.as_ref());
        let is_due = |live: &Arc<Node>| {
            removable_at(&self.autoscaler.settings.down, live, self.now).is_some_and(|due| due <= self.now)
        };
        let mark = match finding.node.has_taint(TO_BE_DELETED) {
            true if live.is_some_and(is_due) => Mark::Checked,
            true => Mark::Tainted,
            false => Mark::None,
        };
        Candidate {
            node: host,
            group: finding.group,
            utilisation: finding.utilisation,
            ready: match group.members[finding.member].node {
                Some(NodeState::BeingDeleted) => finding.node.is("Ready"),
                state => state == Some(NodeState::Ready),
            },
            capacity: &finding.node.capacity,
            budgets,
            unneeded_since: finding.was_unneeded_since,
            mark,
            needs_drain: mark != Mark::None
                && needs_drain(
                    &self.autoscaler.scheduling.target,
                    &*group.machines[finding.member].machine,
                    &finding.node,
                ),
            is_draining: finding.draining_since.is_some(),
        }
    }

    fn group(&self, group: &NodeGroup, snapshot: &Snapshot) -> down::Group {
        let is_surge =
            |host: &Host| host.departure == Departure::Surge && host.deployment.as_ref() == Some(group.uid());
        down::Group {
            spare: group.target.saturating_sub(group.sizes.min),
            surge: snapshot.hosts.iter().positions(is_surge).collect(),
            cooldown_until: self.cooldown_until(group),
            rules: group.rules,
        }
    }

    fn limits(&self, snapshot: &Snapshot) -> Limits {
        let Autoscaler { scheduling, settings, .. } = self.autoscaler;
        let nodes = self.groups.groups.iter().flat_map(NodeGroup::nodes);
        let removing =
            nodes.filter(|(_, member, node)| member.going && node.has_taint(TO_BE_DELETED)).map(|(.., node)| node);
        let has_pods = |node: &&Arc<Node>| {
            scheduling.target.pods_on(node).iter().any(|pod| pod.mobility.needs_place() && !pod.is_finished())
        };
        // The groups' totals leave out only the groups' own nodes that are going.
        let mut staying = self.groups.totals;
        for host in snapshot.hosts.iter().filter(|host| !self.groups.contains(host.deployment.as_ref())) {
            if let Some(node) =
                host.node.as_ref().filter(|_| matches!(host.departure, Departure::Planned | Departure::Going))
            {
                staying.add(&node.capacity, -1);
            }
        }
        Limits {
            budgets: self.budgets.values().copied().collect(),
            spare: staying.less(settings.min_totals),
            removals: settings.down.max_removals.saturating_sub(count(removing.clone())),
            drains: settings.down.max_drains.saturating_sub(count(removing.filter(has_pods))),
        }
    }

    /// Returns when the last of the `--scale-down-delay-after-*` delays ends that hold for this group.
    fn cooldown_until(&self, own: &NodeGroup) -> Timestamp {
        let down = &self.autoscaler.settings.down;
        let groups = self.groups.groups.iter().filter(|group| !down.delays_are_local || group.uid() == own.uid());
        let delays = groups.flat_map(|group| {
            [
                (group.history.last_increase, down.delay_after_add),
                (group.history.last_removal, down.delay_after_delete),
                (self.memory.failed_at.get(group.uid()).copied(), down.delay_after_failure.max(Duration::from_secs(1))),
            ]
        });
        let ends = delays.filter_map(|(start, delay)| Some(after(start?, delay)));
        ends.chain(self.memory.driver_cooldowns.get(own.uid()).copied()).max().unwrap_or(Timestamp::MIN)
    }

    fn explain_stay(&self, stay: Stay, snapshot: &Snapshot) -> Explanation {
        match stay {
            Stay::Needed => {
                Explanation::new(Reason::Needed, "A pod that is pending, or on a node that goes first, is to use it")
            }
            Stay::Rollout => Explanation::new(Reason::Rollout, "Its group's rollout needs the room"),
            Stay::Budget(budget) => Explanation::new(
                Reason::BlockedByPod,
                format!("PodDisruptionBudget {} allows no more evictions", self.budgets.keys()[budget]),
            ),
            Stay::NoPlace(pod) => {
                let pod = pod.map(|pod| &snapshot.pods[pod]);
                let reason = if pod.is_some_and(|pod| pod.needs.is_placeholder) {
                    Reason::Headroom
                } else {
                    Reason::NoPlaceToMovePods
                };
                Explanation::new(
                    reason,
                    format!("There is no other place for {}", pod.map_or("its pods".into(), |pod| pod.title())),
                )
            }
        }
    }
}

/// Whether the tainted Node has pods to evict before its machine is deleted.
pub fn needs_drain(target: &Target, machine: &dyn Machine, node: &Node) -> bool {
    emptying::is_possible(machine, node) && !emptying::pods_left(target, node).is_empty()
}

fn explain_kept(kept: Kept, facts: screen::Facts, group: &NodeGroup) -> Explanation {
    let percent = |share: u64| share.div_ceil(WHOLE / 100);
    let (reason, message) = match kept {
        Kept::Disabled => (Reason::ScaleDownDisabled, "--scale-down-enabled is false".into()),
        Kept::ClusterUnhealthy => (Reason::ClusterUnhealthy, "Too many of the cluster's Nodes are unready".into()),
        Kept::NotScalable => (
            Reason::NotAutoscaled,
            format!("Its group cannot be scaled: {}", group.why_not_scalable.as_deref().unwrap_or_default()),
        ),
        Kept::Minimum => (Reason::NodeGroupMinSizeReached, "Its group is at its minimum size".into()),
        Kept::Pinned => (Reason::ScaleDownDisabledAnnotation, format!("It is annotated {SCALE_DOWN_DISABLED}")),
        Kept::Unready => {
            (Reason::ScaleDownUnreadyDisabled, "It is unready, and --scale-down-unready-enabled is false".into())
        }
        Kept::By(blocker @ (Blocker::LocalVolume(_) | Blocker::ProtectedNode { .. })) => {
            (blocker.reason(), blocker.advice())
        }
        Kept::By(blocker) => (Reason::BlockedByPod, blocker.advice()),
        Kept::Starting => (Reason::NotStarted, "It is still starting".into()),
        Kept::Utilised => {
            let message = format!(
                "Its pods ask for {}% of it, which is above {}%",
                percent(facts.utilisation),
                percent(facts.threshold)
            );
            (Reason::NotUnderutilized, message)
        }
    };
    Explanation::new(reason, message)
}
