//! Asking the engine which groups are to grow, and what follows from its answer for each pod.

use std::collections::{HashMap, HashSet};

use engine::autoscale::up::{self, Outcome, SkipReason};
use engine::count;
use engine::schedule::{Place, Readiness, Seat};
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::Lookup;
use machinist::cluster::kinds::Pod;

use super::groups::{Fleet, Group};
use super::template::Prospect;
use super::{Autoscaler, Uid};
use crate::controllers::scheduling::{Host, Scope, Snapshot};

/// A group that is known well enough to plan with.
struct Source<'a> {
    group: &'a Group,
    prospect: &'a Prospect,
    /// The names of its hosts that are starting.
    starting: Vec<String>,
}

pub struct Decision {
    pub snapshot: Snapshot,
    pub outcome: Outcome,
    /// For each pool, the index of its group.
    pub groups: Vec<usize>,
}

impl Autoscaler {
    /// When a pod is old enough to be served.
    pub(super) fn ripens(&self, pod: &Pod) -> Timestamp {
        let delay = pod.pending.as_ref().map(|pending| pending.scale_up_delay.max(self.settings.new_pod_delay));
        delay.filter(|delay| !delay.is_zero()).map_or(Timestamp::MIN, |delay| after(pod.created, delay))
    }

    pub(super) fn decide(&self, fleet: &Fleet, prospects: &[Prospect], priorities: &[Option<i64>]) -> Decision {
        let (mut hosts, mut totals, mut sources, mut pools, mut groups) =
            (self.hosts(fleet), fleet.totals, Vec::new(), Vec::new(), Vec::new());
        for (index, (group, prospect)) in fleet.groups.iter().zip(prospects).enumerate() {
            let Some(template) = &prospect.template else { continue };
            let mut starting = starting(group, prospect, fleet.now);
            for host in &mut starting {
                host.taints.clone_from(&template.node.taints);
                host.expect(template.node.labels.clone(), &template.allocatable);
            }
            totals.add(&template.node.capacity, count(starting.iter().filter(|host| host.node.is_none())).into());
            sources.push(Source {
                group,
                prospect,
                starting: starting.iter().map(|host| host.name().into()).collect(),
            });
            hosts.append(&mut starting);
            pools.push(template.pool());
            groups.push(index);
        }
        for launch in hosts.iter().filter(|host| host.node.is_none()).filter_map(|host| host.machine.as_ref()?.launch())
        {
            totals.add(&machinist::api::karpenter::resources(&launch.capacity), 1);
        }
        // A pod that is being drained brings a node only once its successor has proved to need one.
        let minds = |pod: &Pod, seeks: bool| {
            !seeks
                || (pod.node.is_none()
                    && pod.needs.priority >= self.settings.priority_cutoff
                    && self.ripens(pod) <= Timestamp::now())
        };
        let mut snapshot = self.scheduling.snapshot(Scope { hosts, pools, minds: &minds, movable: None });
        self.recall_seats(&sources, &mut snapshot);

        let bidder = |(Source { group, prospect, .. }, &index): (&Source, &usize)| up::Group {
            target: group.target,
            max: group.sizes.max,
            bar: match group.ledger.backing_off(fleet.now) {
                Some(_) => Some(SkipReason::Backoff),
                None if prospect.is_broken
                    || !group.is_scalable()
                    || !group.view().is_healthy(self.settings.tolerance) =>
                {
                    Some(SkipReason::NotReady)
                }
                None => None,
            },
            priority: priorities[index],
            price: prospect.price,
            lot: rand::random(),
        };
        let bidders = sources.iter().zip(&groups).map(bidder).collect_vec();
        let outcome = up::plan(&snapshot.problem(), &bidders, self.settings.most.less(totals), &self.settings.up);
        self.note_seats(&sources, &snapshot, &outcome);
        Decision { snapshot, outcome, groups }
    }

    /// Seated afresh, a pod that fits anywhere might take the one node that another can use.
    fn recall_seats(&self, sources: &[Source], snapshot: &mut Snapshot) {
        let (memory, hosts) = (self.growth.lock(), snapshot.hosts_by_name());
        let mut promised = HashMap::new();
        for Source { group, starting, .. } in sources {
            for (pods, host) in memory.seats.get(group.uid()).into_iter().flatten().rev().zip(starting.iter().rev()) {
                promised.extend(pods.iter().filter_map(|pod| Some((pod, *hosts.get(host.as_str())?))));
            }
        }
        for (pod, cast) in snapshot.pods.iter_mut().zip(&snapshot.cast).filter(|(pod, _)| pod.place == Place::Wanted) {
            pod.place = promised.get(&cast.id.uid).map_or(Place::Wanted, |&host| Place::Promised(host));
        }
    }

    fn note_seats(&self, sources: &[Source], snapshot: &Snapshot, Outcome { plan, .. }: &Outcome) {
        let uid = |pod: usize| snapshot.cast[pod].id.uid.clone();
        let seated = plan.seats.iter().filter_map(|&(pod, seat)| match seat {
            Seat::Node(host) => Some((snapshot.hosts[host].name(), uid(pod))),
            Seat::Launch(_) => None,
        });
        let mut seated = seated.into_group_map();
        let of_source = |(pool, Source { group, starting, .. }): (usize, &Source)| {
            let new = plan
                .launches
                .iter()
                .filter(|launch| launch.pool == pool)
                .map(|launch| launch.pods.iter().copied().map(uid).collect());
            (group.uid().clone(), starting.iter().filter_map(|host| seated.remove(host.as_str())).chain(new).collect())
        };
        self.growth.lock().seats = sources.iter().enumerate().map(of_source).collect();
    }

    /// The pods that seek a place, and for which no group has or gets a node.
    pub(super) fn declined(&self, Decision { snapshot, outcome, .. }: &Decision) -> HashSet<Uid> {
        let is_ours = |host: &Host| host.readiness == Readiness::Starting && host.machine.is_none();
        let seated = outcome
            .plan
            .seats
            .iter()
            .filter(|(_, seat)| matches!(seat, Seat::Node(host) if !is_ours(&snapshot.hosts[*host])));
        let left = outcome.plan.leftovers.iter().flat_map(|leftover| &leftover.pods);
        let mut expendable = self.scheduling.target.pods.find(&Lookup::Unbound);
        expendable.retain(|pod| pod.needs.priority < self.settings.priority_cutoff);
        let planned = seated.map(|(pod, _)| pod).chain(left).map(|&pod| &snapshot.cast[pod]);
        planned
            .chain(snapshot.unserved.iter().map(|(pod, _)| pod))
            .chain(&expendable)
            .map(|pod| pod.id.uid.clone())
            .collect()
    }

    /// Whether all pods could be told now.
    pub(super) fn explain(&self, Decision { snapshot, outcome, groups }: &Decision, all_groups: usize) -> bool {
        let mut unplaced = snapshot.unserved.clone();
        for leftover in &outcome.plan.leftovers {
            let known = outcome.bars.iter().zip(&leftover.obstacles);
            let reasons = known.map(|(bar, obstacle)| bar.map_or_else(|| obstacle.to_string(), |bar| bar.to_string()));
            let reasons = reasons.chain((groups.len()..all_groups).map(|_| SkipReason::NotReady.to_string()));
            let why = reasons.sorted().dedup_with_count().map(|(groups, why)| format!("{groups} {why}")).join(", ");
            unplaced.extend(leftover.pods.iter().map(|&pod| (snapshot.cast[pod].clone(), why.clone())));
        }
        if !outcome.plan.leftovers.is_empty() && outcome.bars.contains(&Some(SkipReason::TotalNodes)) {
            let message = format!("Max total nodes in cluster reached: {}", self.settings.most.nodes);
            self.announce("Warning", "MaxNodesTotalReached", &message);
        }
        let unplaced = unplaced.into_iter().filter(|_| all_groups > 0);
        self.notices.tell(unplaced.map(|(pod, why)| (pod, format!("pod didn't trigger scale-up: {why}"))))
    }
}

/// The group's hosts that pods may wait for, the oldest first.
fn starting(group: &Group, prospect: &Prospect, now: Timestamp) -> Vec<Host> {
    let (upcoming, machines) = (group.view().upcoming(), &group.deployment.machines);
    let unfinished =
        group.nodes().filter(|(_, member, node)| member.has_joined() && prospect.awaits_devices(group, node, now));
    let machines =
        unfinished.map(|(machine, ..)| machine).chain(upcoming.members.iter().map(|&index| &machines[index]));
    let made = machines
        .sorted_by_key(|machine| machine.created)
        .map(|machine| Host::new(machine.node.clone(), &format!("{} {}", group.name, machine.key.name)));
    let unmade =
        (0..upcoming.unmade.min(group.sizes.max)).map(|index| Host::new(None, &format!("{} {index}", group.name)));
    made.filter(|host| !host.is_shut()).chain(unmade).collect()
}
