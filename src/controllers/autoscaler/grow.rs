//! The loop that raises groups for pending pods, and takes back an increase that fails.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;

use super::groups::{Complaint, Fleet, Group};
use super::template::{Prospect, Seen};
use super::{Autoscaler, PROBE_EVERY, all};
use crate::api::autoscaler::{Priorities, Promise, names};
use crate::cluster::kinds::Pod;
use crate::cluster::{Cached, Error, Lookup, Next};
use crate::controllers::scheduling::{Host, Scope, Snapshot, think};
use crate::engine::autoscale::group::Resize;
use crate::engine::autoscale::up::{self, Bar, Outcome};
use crate::engine::autoscale::{Expander, Fault, count};
use crate::engine::batch::Limits;
use crate::engine::schedule::{Place, Readiness, Seat};
use crate::engine::time::after;

/// Long enough for an expander to see a burst whole.
const BATCH: Limits = Limits { idle: Duration::from_millis(200), most: Duration::from_secs(2) };
/// While pods wait, for what no watch tells: volumes, DaemonSets, room that other pods have left.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
/// For each round. The group's own event stands for the rest.
const MOST_POD_EVENTS: usize = 200;

type Uid = Arc<str>;

/// Losing it costs an estimate where a real Node was known, or a node that tight packing would have saved.
#[derive(Default)]
pub struct Memory {
    /// By the deployment's uid.
    seen: HashMap<Uid, Seen>,
    /// For each group, the pods that were planned for each of its upcoming nodes, the newest last.
    seats: HashMap<Uid, Vec<Vec<Uid>>>,
    pub complaints: Vec<Complaint>,
    pub has_run: bool,
}

/// A group that is known well enough to plan with.
struct Source<'a> {
    group: &'a Group,
    prospect: &'a Prospect,
    /// The names of its hosts that are starting.
    starting: Vec<String>,
}

struct Decision {
    snapshot: Snapshot,
    outcome: Outcome,
    /// For each pool, the index of its group.
    groups: Vec<usize>,
}

impl Autoscaler {
    pub(super) async fn grow(self: Arc<Self>) -> Result<Next, Error> {
        let (_timer, fleet) = (self.metrics.time("scaleUp"), self.fleet());
        let corrected = join_all(fleet.groups.iter().map(|group| self.correct(group))).await;
        if corrected.iter().any(|outcome| matches!(outcome, Ok(true))) {
            return Ok(Next::NOW);
        }
        let unbound = self.scheduling.target.pods.find(&Lookup::Unbound);
        if let Some(until) = self.arrivals.wait(BATCH, &unbound) {
            return Ok(Next::At(until));
        }
        let (prospects, now) = (self.prospects(&fleet).await, fleet.now);
        let priorities = self.priorities(&fleet, &prospects);
        if let Some(until) =
            prospects.iter().filter_map(|prospect| prospect.fetching).filter(|&until| now < until).min()
        {
            return Ok(Next::At(until));
        }

        let waiting = unbound.iter().filter(|pod| pod.is_unschedulable()).collect_vec();
        self.metrics.pending(waiting.len());
        let mut moments = waiting.iter().map(|pod| self.ripens(pod)).chain(fleet.counts.changes_at).collect_vec();
        moments.retain(|&moment| now < moment);
        moments.push(after(now, if waiting.is_empty() { PROBE_EVERY } else { LOOK_AGAIN }));
        let is_emptying = self.hosts(&fleet).iter().any(|host| host.emptying && host.node.is_some());
        if waiting.is_empty() && !is_emptying {
            self.scheduling.pass_on(HashSet::new());
            self.notices.tell([]);
        } else {
            moments.extend(self.serve(fleet, prospects, priorities).await?);
        }
        if !std::mem::replace(&mut self.growth.lock().has_run, true) {
            self.status_queue.add(&all());
        }
        corrected.into_iter().collect::<Result<Vec<_>, _>>().map(|_| Next::earliest(moments))
    }

    /// Whether the group has been written to.
    async fn correct(&self, group: &Group) -> Result<bool, Error> {
        let Some(resize) = group.view().correction(self.settings.backoff).filter(|_| group.is_scalable()) else {
            return Ok(false);
        };
        if resize.target > group.target {
            return if group.ledger.backing_off(Timestamp::now()).is_some_and(|backoff| backoff.fault.code == REFUSED) {
                Ok(false)
            } else {
                self.raise(group, &resize).await
            };
        }
        group.resize(&resize).await?;
        if let Some(backoff) = resize.ledger.backoff.as_ref().filter(|_| resize.ledger.backoff != group.ledger.backoff)
        {
            let Fault { code, message } = &backoff.fault;
            self.metrics.failed_scale_up(code);
            if code == Fault::TIMEOUT {
                self.announce("Warning", "ScaleUpTimedOut", message);
            } else {
                self.announce(
                    "Warning",
                    "ScaleUpFailed",
                    &format!("Failed adding nodes to group {}: {code}: {message}", group.name),
                );
            }
        }
        for &index in &resize.dismissed {
            self.metrics.unregistered_removed.inc();
            self.announce(
                "Normal",
                "DeleteUnregistered",
                &format!("Removed unregistered node {}", group.deployment.machines[index].key.name),
            );
        }
        Ok(true)
    }

    /// Whether it worked. If it was refused, the group is backed off.
    async fn raise(&self, group: &Group, resize: &Resize) -> Result<bool, Error> {
        let (name, from, to, max) = (&group.name, group.target, resize.target, group.sizes.max);
        match group.resize(resize).await {
            Ok(()) => {
                self.metrics.scaled_up.inc_by((to - from).into());
                let message = format!("Scale-up: group {name} size set to {to} instead of {from} (max: {max})");
                self.announce("Normal", "ScaledUpGroup", &message);
                Ok(true)
            }
            Err(error) if error.is_lasting() => {
                let mut ledger = group.ledger.clone();
                ledger.fail(Fault::new(REFUSED, &error.to_string()), self.settings.backoff, Timestamp::now());
                let backoff = ledger.backoff.clone();
                if group.resize(&Resize { target: from, dismissed: Vec::new(), ledger }).await.is_err() {
                    self.groups.lock().backoffs.extend(backoff.map(|backoff| (group.uid().clone(), backoff)));
                }
                self.metrics.failed_scale_up("apiCallError");
                self.announce("Warning", "FailedToScaleUpGroup", &format!("Scale-up failed for group {name}: {error}"));
                self.wake();
                Ok(false)
            }
            Err(error) => Err(error),
        }
    }

    async fn prospects(&self, fleet: &Fleet) -> Vec<Prospect> {
        let provided = fleet.groups.iter().map(async |group| {
            // A real Node would be laid over it.
            if group.view().joined() > 0 && self.growth.lock().seen.contains_key(group.uid()) {
                return None;
            }
            group.api.promise(&group.deployment.id.key).await.inspect_err(|error| tracing::warn!("{error}")).ok()
        });
        let provided: Vec<Option<Promise>> = join_all(provided).await;
        let mut memory = self.growth.lock();
        let mut before = std::mem::take(&mut memory.seen);
        let prospect = |(group, provided): (&Group, Option<Promise>)| {
            let mut seen = before.remove(group.uid());
            let prospect = self.prospect(group, provided, &mut seen, fleet.now);
            memory.seen.extend(seen.map(|seen| (group.uid().clone(), seen)));
            prospect
        };
        fleet.groups.iter().zip(provided).map(prospect).collect()
    }

    /// One for each group. It also notes what is wrong with them, and with the `prospects`.
    fn priorities(&self, fleet: &Fleet, prospects: &[Prospect]) -> Vec<Option<i64>> {
        let key = self.settings.status.sibling(names::PRIORITIES);
        let mut complaints = prospects.iter().filter_map(|prospect| prospect.complaint.clone()).collect_vec();
        let mut priorities = vec![None; fleet.groups.len()];
        if self.settings.up.expanders.contains(&Expander::Priority) {
            let map = self.config_maps.get(&key);
            let read = map.as_ref().map(|map| Priorities::parse(map.priorities.as_deref()));
            if let Some(Ok(read)) = &read {
                priorities = fleet.groups.iter().map(|group| read.of(&group.name)).collect();
            }
            let unmatched = fleet.groups.iter().zip(&priorities).filter(|(_, priority)| priority.is_none());
            let unmatched = unmatched.map(|(group, _)| &group.name).join(", ");
            let problem = match read {
                None => Some(("PriorityConfigMapInvalid", "it does not exist".into())),
                Some(Err(invalid)) => Some(("PriorityConfigMapInvalid", invalid.to_string())),
                Some(Ok(_)) if unmatched.is_empty() => None,
                Some(Ok(_)) if priorities.iter().all(Option::is_none) => {
                    Some(("PriorityConfigMapNoGroupMatched", "it matches no group".into()))
                }
                Some(Ok(_)) => Some(("PriorityConfigMapNotMatchedGroup", format!("it does not match {unmatched}"))),
            };
            let about = map.map(|map| map.reference());
            complaints.extend(problem.map(|(reason, problem)| Complaint {
                about,
                reason,
                message: format!("ConfigMap {key}: {problem}"),
            }));
        }
        if std::mem::replace(&mut self.growth.lock().complaints, complaints.clone()) != complaints {
            self.status_queue.add(&all());
        }
        priorities
    }

    /// When a pod is old enough to be served.
    fn ripens(&self, pod: &Pod) -> Timestamp {
        let delay = pod.pending.as_ref().map(|pending| pending.scale_up_delay.max(self.settings.new_pod_delay));
        delay.filter(|delay| !delay.is_zero()).map_or(Timestamp::MIN, |delay| after(pod.created, delay))
    }

    /// Returns when to look again, if that is soon.
    async fn serve(
        self: &Arc<Self>,
        fleet: Fleet,
        prospects: Vec<Prospect>,
        priorities: Vec<Option<i64>>,
    ) -> Result<Option<Timestamp>, Error> {
        let (_alone, this) = (self.scheduling.launching.lock().await, self.clone());
        let (decision, fleet) = think(move || (this.decide(&fleet, &prospects, &priorities), fleet)).await?;
        let Decision { snapshot, outcome, groups } = &decision;
        if self.scheduling.pass_on(self.declined(&decision)) {
            self.karpenter.as_ref().inspect(|karpenter| karpenter.wake_planner());
        }

        let raised = groups.iter().zip(&outcome.increases).enumerate().filter(|(_, (_, increase))| **increase > 0);
        let raised = raised.map(|(pool, (&group, &increase))| (pool, &fleet.groups[group], increase)).collect_vec();
        let outcomes = join_all(
            raised.iter().map(async |(_, group, increase)| self.raise(group, &group.view().increased(*increase)).await),
        )
        .await;
        for (&(pool, group, increase), _) in
            raised.iter().zip(&outcomes).filter(|(_, outcome)| matches!(outcome, Ok(true)))
        {
            let (from, max) = (group.target, group.sizes.max);
            let message =
                format!("pod triggered scale-up: [{{{} {from}->{} (max: {max})}}]", group.name, from + increase);
            let pods =
                outcome.plan.launches.iter().filter(|launch| launch.pool == pool).flat_map(|launch| &launch.pods);
            for &pod in pods.take(MOST_POD_EVENTS / raised.len()) {
                self.events.record(snapshot.cast[pod].reference(), "Normal", "TriggeredScaleUp", &message);
            }
        }
        let all_told = self.explain(&decision, fleet.groups.len());
        outcomes.into_iter().collect::<Result<Vec<_>, _>>()?;
        Ok((!all_told).then(|| after(Timestamp::now(), Duration::from_secs(1))))
    }

    fn decide(&self, fleet: &Fleet, prospects: &[Prospect], priorities: &[Option<i64>]) -> Decision {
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
            totals.add(&crate::api::karpenter::resources(&launch.capacity), 1);
        }
        let minds = |pod: &Pod, seeks: bool| {
            !seeks || (pod.needs.priority >= self.settings.priority_cutoff && self.ripens(pod) <= Timestamp::now())
        };
        let mut snapshot = self.scheduling.snapshot(Scope { hosts, pools, minds: &minds, movable: None });
        self.recall_seats(&sources, &mut snapshot);

        let bidder = |(Source { group, prospect, .. }, &index): (&Source, &usize)| up::Group {
            target: group.target,
            max: group.sizes.max,
            bar: match group.ledger.backing_off(fleet.now) {
                Some(_) => Some(Bar::Backoff),
                None if prospect.is_broken
                    || !group.is_scalable()
                    || !group.view().is_healthy(self.settings.tolerance) =>
                {
                    Some(Bar::NotReady)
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
    fn declined(&self, Decision { snapshot, outcome, .. }: &Decision) -> HashSet<Uid> {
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
    fn explain(&self, Decision { snapshot, outcome, groups }: &Decision, all_groups: usize) -> bool {
        let mut unplaced = snapshot.unserved.clone();
        for leftover in &outcome.plan.leftovers {
            let known = outcome.bars.iter().zip(&leftover.obstacles);
            let reasons = known.map(|(bar, obstacle)| bar.map_or_else(|| obstacle.to_string(), |bar| bar.to_string()));
            let reasons = reasons.chain((groups.len()..all_groups).map(|_| Bar::NotReady.to_string()));
            let why = reasons.sorted().dedup_with_count().map(|(groups, why)| format!("{groups} {why}")).join(", ");
            unplaced.extend(leftover.pods.iter().map(|&pod| (snapshot.cast[pod].clone(), why.clone())));
        }
        if !outcome.plan.leftovers.is_empty() && outcome.bars.contains(&Some(Bar::TotalNodes)) {
            let message = format!("Max total nodes in cluster reached: {}", self.settings.most.nodes);
            self.announce("Warning", "MaxNodesTotalReached", &message);
        }
        let unplaced = unplaced.into_iter().filter(|_| all_groups > 0);
        self.notices.tell(unplaced.map(|(pod, why)| (pod, format!("pod didn't trigger scale-up: {why}"))))
    }
}

/// The code of a backoff for a write that the API server refused.
const REFUSED: &str = "cloudProviderError";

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
