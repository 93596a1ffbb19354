//! Deciding where each placeholder goes, what is launched for them, and how each buffer stands. `inspect` previews with
//! this.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::buffer::{self, MAX_PLACEHOLDERS};
use engine::schedule::{Destination, Launch, Readiness, Resources, Unschedulable};
use engine::{Explanation, Reason};
use indexmap::IndexMap;
use itertools::{Itertools, izip};
use jiff::Timestamp;
use machinist::cluster::Key;
use machinist::cluster::kinds::Pod;

use super::contest::contested_pools;
use super::demand::{Demand, initial_report, tag_prefix};
use super::stage::Stage;
use super::unused::{UnusedNodes, Verdict};
use crate::fleet::Fleet;
use crate::fleet::buffers::{BufferReport, Headroom, Placeholder};
use crate::fleet::pool::Provisioners;
use crate::fleet::snapshot::{self, Departure, Host, Scheduling};
use crate::loops::scale_up::{Declined, GroupInputs, GroupPlanner};

/// The pools' objections to a buffer, those first that come from a pool which otherwise suits it. Any other comes last.
const OBJECTIONS: [Reason; 8] = [
    Reason::Limit,
    Reason::MaxSize,
    Reason::ClusterLimit,
    Reason::Quota,
    Reason::OutOfCapacity,
    Reason::Backoff,
    Reason::Topology,
    Reason::TooLarge,
];

/// What is to be launched for the headroom.
#[derive(Default)]
pub struct HeadroomPlan {
    /// The index of each node group that grows, and by how much.
    pub increases: Vec<(usize, u32)>,
    /// The Provisioners' launches, and the placeholders that they have no machine for. Both name pods by their indexes
    /// in `pods`.
    pub launches: Vec<Launch>,
    pub unschedulable: Vec<Unschedulable>,
    pub pods: Vec<Arc<Pod>>,
}

type Groups<'a> = Option<(&'a GroupPlanner, &'a GroupInputs)>;

impl HeadroomPlan {
    /// Makes the plan, and publishes its [`Headroom`] for the scale-down loop.
    pub fn decide(
        fleet: &Fleet,
        scheduling: &Scheduling,
        groups: Groups,
        provisioners: &Provisioners,
        now: Timestamp,
    ) -> Self {
        Self::decide_with(fleet, scheduling, groups, provisioners, &mut UnusedNodes::default(), now)
    }

    pub(super) fn decide_with(
        fleet: &Fleet,
        scheduling: &Scheduling,
        groups: Groups,
        provisioners: &Provisioners,
        unused: &mut UnusedNodes,
        now: Timestamp,
    ) -> Self {
        let buffers = scheduling.buffers.served();
        let demands = buffers.iter().map(|buffer| Demand::of(buffer, scheduling, now)).collect_vec();
        let blank =
            buffers.iter().zip(&demands).map(|(buffer, demand)| (buffer.key().clone(), initial_report(buffer, demand)));
        let blank: IndexMap<Key, BufferReport> = blank.collect();
        let to_plan = |known: &[BufferReport]| {
            let placed = |uid: &str| known.iter().find(|report| *report.uid == *uid).map_or(0, BufferReport::placed);
            blank.values().map(|report| buffer::to_plan(report.wanted, placed(&report.uid))).collect_vec()
        };
        let mut counts = to_plan(&scheduling.buffers.headroom().reports);
        loop {
            let resolved = izip!(&buffers, &demands, &counts)
                .filter_map(|(buffer, demand, &count)| Some((buffer, demand.as_ref().ok()?, count)));
            let placeholders =
                resolved.flat_map(|(buffer, demand, count)| demand.placeholders(buffer, count)).collect();
            let mut round = Round {
                fleet,
                scheduling,
                provisioners,
                now,
                group_prices: HashMap::new(),
                unused: unused.clone(),
                awaited_pools: HashSet::new(),
                reports: blank.clone(),
                placeholders: Vec::new(),
                last_hosts: Vec::new(),
                plan: Self::default(),
            };
            round.run(groups, placeholders);
            let mut reports = round.reports.into_values().collect_vec();
            let is_all_placed = |(report, count): (&BufferReport, &u32)| {
                report.placed() == *count && *count < report.wanted.min(MAX_PLACEHOLDERS)
            };
            if reports.iter().zip(&counts).any(is_all_placed) {
                counts = to_plan(&reports).into_iter().zip(counts).map(|(new, old)| new.max(old)).collect();
                continue;
            }
            for report in reports.iter_mut().filter(|report| report.placed() < report.wanted) {
                let message = format!("A buffer has at most {MAX_PLACEHOLDERS} pods");
                report.limited.get_or_insert(Explanation::new(Reason::Limit, message));
            }
            *unused = round.unused;
            unused.retain(|pool| round.awaited_pools.contains(pool));
            scheduling.buffers.remember_hosts(round.last_hosts);
            scheduling.buffers.publish(Headroom::new(round.placeholders, reports));
            return round.plan;
        }
    }
}

/// One plan for a given number of each buffer's placeholders.
struct Round<'a> {
    fleet: &'a Fleet,
    scheduling: &'a Scheduling,
    provisioners: &'a Provisioners,
    now: Timestamp,
    /// What a node of each group costs, by the group's uid.
    group_prices: HashMap<Arc<str>, u64>,
    unused: UnusedNodes,
    /// The uids of the pools that some placeholder is waiting for.
    awaited_pools: HashSet<Arc<str>>,
    reports: IndexMap<Key, BufferReport>,
    placeholders: Vec<Placeholder>,
    last_hosts: Vec<(Arc<str>, Arc<str>)>,
    plan: HeadroomPlan,
}

impl Round<'_> {
    /// Node groups come first, and Provisioners get the placeholders that those decline, as with pending pods.
    fn run(&mut self, groups: Groups, placeholders: Vec<Arc<Pod>>) {
        let Self { fleet, scheduling, provisioners, now, .. } = *self;
        let placeholders = self.without_moving(placeholders);
        if placeholders.is_empty() {
            return;
        }
        let of_groups = groups.filter(|(_, inputs)| !inputs.groups.groups.is_empty());
        let (first, declined) =
            of_groups.map(|groups| Stage::of_groups(fleet, scheduling, groups, &placeholders, now)).unzip();
        let declined = declined.unwrap_or(Declined::All);
        let second = (first.is_none() || !provisioners.ready.is_empty())
            .then(|| Stage::of_provisioners(fleet, scheduling, provisioners, &declined, &placeholders, now));
        let stages = first.iter().chain(&second).collect_vec();

        let pools = stages.iter().flat_map(|stage| &stage.pools);
        self.group_prices = pools.filter_map(|pool| Some((pool.uid.clone(), pool.group.as_ref()?.price?))).collect();
        let contested = contested_pools(fleet, scheduling, &stages);
        if let Some(first) = &first {
            self.record(first, &contested, |pod| second.is_none() || !declined.contains(pod));
        }
        if let Some(second) = &second {
            self.record(second, &contested, |_| true);
        }
        self.explain_unplaced(&stages);
        if let Some(Stage { snapshot, plan, .. }) = second {
            self.plan.unschedulable = plan.unschedulable;
            self.plan.pods = snapshot.pods;
        }
    }

    /// Leaves the placeholders of a node that is being removed to that removal, which has found them room or is
    /// launching it. Returns the others.
    fn without_moving(&mut self, mut placeholders: Vec<Arc<Pod>>) -> Vec<Arc<Pod>> {
        let hosts = snapshot::hosts(self.fleet, &self.scheduling.target, self.now);
        let moved = hosts.iter().filter(|host| host.departure == Departure::Planned && host.is_provisioned());
        let moved: HashSet<&Arc<str>> = moved.filter_map(Host::uid).collect();
        let last = self.scheduling.buffers.headroom();
        let on_moved =
            last.placeholders.iter().filter(|each| each.host.as_ref().is_some_and(|host| moved.contains(host)));
        let on_moved: HashMap<_, _> = on_moved.map(|each| (each.pod.tag(), each.host.clone())).collect();
        // After a restart, only the replacements say which those are.
        let replacements = hosts.iter().filter(|host| host.is_replacement());
        let listed: HashMap<_, _> = replacements
            .flat_map(|host| host.planned_pods().into_iter().map(|tag| (tag, host.uid().cloned())))
            .collect();
        placeholders.retain(|pod| {
            let Some(host) = on_moved.get(pod.tag()).or(listed.get(pod.tag())) else { return true };
            self.reports[&pod.id.key].coming += 1;
            self.placeholders.push(Placeholder { pod: pod.clone(), host: host.clone() });
            false
        });
        placeholders
    }

    /// Records where the `stage` has put the placeholders that it `has_last_word` on, and what it launches for them.
    fn record(&mut self, stage: &Stage, contested: &HashMap<Arc<str>, &str>, has_last_word: impl Fn(&Pod) -> bool) {
        let Stage { snapshot, plan, .. } = stage;
        let mut by_destination = IndexMap::<Destination, Vec<&Arc<Pod>>>::new();
        for &(pod, destination) in &plan.placements {
            by_destination.entry(destination).or_default().push(&snapshot.pods[pod]);
        }
        let mut verdicts = HashMap::new();
        for (&destination, pods) in &by_destination {
            let own = pods.iter().copied().filter(|pod| pod.needs.is_placeholder && has_last_word(pod)).collect_vec();
            if own.is_empty() {
                continue;
            }
            let pool = stage.pool_of(self.fleet, destination);
            if let Some(title) = pool.as_ref().and_then(|pool| contested.get(pool)) {
                let message = format!("{title} is at a limit or a quota, and pending pods come first");
                self.limit(&own, &Explanation::new(Reason::Pending, message));
                continue;
            }
            let host = match destination {
                Destination::Node(host) => Some(&snapshot.hosts[host]),
                Destination::Launch(launch) => {
                    let launch = &plan.launches[launch];
                    let verdict =
                        verdicts.entry(launch.pool).or_insert_with(|| self.judge(stage, launch.pool, &by_destination));
                    self.awaited_pools.extend(pool.clone());
                    match verdict {
                        Verdict::Launch => {
                            self.launch(stage, launch);
                            None
                        }
                        Verdict::Await(host) => Some(*host),
                        Verdict::Pause { node } => {
                            let title = &stage.pools[launch.pool].title;
                            let message = format!(
                                "{title} launches no more for now: its new Node {node} did not admit these pods"
                            );
                            self.limit(&own, &Explanation::new(Reason::Backoff, message));
                            continue;
                        }
                    }
                }
            };
            let is_ready =
                matches!(destination, Destination::Node(_)) && host.is_some_and(|host| host.readiness == Readiness::Up);
            self.awaited_pools.extend(pool.filter(|_| !is_ready));
            for &pod in &own {
                let report = &mut self.reports[&pod.id.key];
                *if is_ready { &mut report.ready } else { &mut report.coming } += 1;
                self.last_hosts.extend(host.map(|host| (pod.id.uid.clone(), host.name().into())));
                self.placeholders.push(Placeholder { pod: pod.clone(), host: host.and_then(Host::uid).cloned() });
            }
            self.charge(stage, destination, pods);
        }
    }

    fn limit(&mut self, placeholders: &[&Arc<Pod>], why: &Explanation) {
        for pod in placeholders {
            self.reports[&pod.id.key].limited.get_or_insert_with(|| why.clone());
        }
    }

    fn launch(&mut self, stage: &Stage, launch: &Launch) {
        let Some(group) = &stage.pools[launch.pool].group else { return self.plan.launches.push(launch.clone()) };
        match self.plan.increases.iter_mut().find(|(index, _)| *index == group.index) {
            Some((_, increase)) => *increase += 1,
            None => self.plan.increases.push((group.index, 1)),
        }
    }

    /// Decides whether the `pool` may launch, by its nodes that are up and that the plan has no use for.
    fn judge<'s>(
        &mut self,
        stage: &'s Stage,
        pool: usize,
        used: &IndexMap<Destination, Vec<&Arc<Pod>>>,
    ) -> Verdict<'s> {
        let uid = &stage.pools[pool].uid;
        let launches = stage.plan.launches.iter().filter(|launch| launch.pool == pool);
        let buffers = launches.flat_map(|launch| &launch.pods).map(|&pod| &stage.snapshot.pods[pod].id.key).unique();
        let prefixes =
            buffers.filter_map(|key| self.reports.get(key)).map(|report| tag_prefix(&report.uid)).collect_vec();
        // A group's nodes are all alike, while a Provisioner's may have been launched for other pods.
        let is_for_them = |host: &Host| {
            let is_theirs = |tag: &&str| prefixes.iter().any(|prefix| tag.starts_with(prefix));
            !host.is_provisioned() || host.planned_pods().iter().any(is_theirs)
        };
        let unused = stage.snapshot.hosts.iter().enumerate().filter(|&(index, host)| {
            host.readiness == Readiness::Up
                && !used.contains_key(&Destination::Node(index))
                && host.node.as_ref().is_some_and(|node| self.scheduling.target.workload_of(node).is_empty())
                && stage.pool_of(self.fleet, Destination::Node(index)).as_ref() == Some(uid)
                && is_for_them(host)
        });
        let unused = unused.map(|(_, host)| host).collect_vec();
        self.unused.judge(uid, &unused, self.now)
    }

    /// Adds to each buffer its share of the price of the machine at the `destination`, which gets these `pods`.
    fn charge(&mut self, stage: &Stage, destination: Destination, pods: &[&Arc<Pod>]) {
        // The real pods' requests are under `None`.
        let mut requests = IndexMap::<Option<&Key>, Resources>::new();
        let (price, allocatable, running) = match destination {
            Destination::Launch(launch) => {
                let launch = &stage.plan.launches[launch];
                let price = stage.pools[launch.pool].group.as_ref().map_or(Some(launch.price), |group| group.price);
                (price, &launch.requests, Vec::new())
            }
            Destination::Node(index) => {
                let host = &stage.snapshot.hosts[index];
                let running = host.node.as_ref().map(|node| self.scheduling.target.workload_of(node));
                (self.price_of(stage, index), &*host.allocatable, running.unwrap_or_default())
            }
        };
        for pod in pods.iter().copied().chain(&running) {
            requests.entry(pod.needs.is_placeholder.then_some(&pod.id.key)).or_default().add(&pod.needs.requests);
        }
        let shares = buffer::divide_price(price.unwrap_or(0), allocatable, &requests.values().collect_vec());
        for (buffer, share) in requests.keys().zip(shares) {
            if let Some(report) = buffer.and_then(|key| self.reports.get_mut(key)) {
                report.price = report.price.saturating_add(share);
                report.unpriced_machines += u32::from(price.is_none());
            }
        }
    }

    fn price_of(&self, stage: &Stage, host: usize) -> Option<u64> {
        let pool = stage.pool_of(self.fleet, Destination::Node(host));
        let launch =
            stage.snapshot.hosts[host].provisioned_machine().and_then(|machine| machine.state().launch.as_deref());
        let Some(launch) = launch else { return self.group_prices.get(&pool?).copied() };
        let ready = self.provisioners.ready.iter().find(|ready| Some(&ready.provisioner.id.uid) == pool.as_ref());
        Some(ready.map_or(launch.price_micros, |ready| ready.resolved.current_price(launch)))
    }

    /// Gives each buffer that no pool has room for the objections of all pools.
    fn explain_unplaced(&mut self, stages: &[&Stage]) {
        let of_buffer = |stage: &Stage, key: &Key| {
            let is_its = |pods: &&Unschedulable| {
                pods.pods
                    .iter()
                    .map(|&pod| &stage.snapshot.pods[pod])
                    .any(|pod| pod.needs.is_placeholder && pod.id.key == *key)
            };
            Some(stage.objections(stage.plan.unschedulable.iter().find(is_its)?).collect_vec())
        };
        for (key, report) in &mut self.reports {
            let objections: Option<Vec<_>> = stages.iter().map(|stage| of_buffer(stage, key)).collect();
            let Some(mut objections) = objections.map(|all| all.concat()) else { continue };
            objections.sort_by_key(|why| OBJECTIONS.iter().position(|it| *it == why.reason).unwrap_or(usize::MAX));
            report.limited.get_or_insert(match objections.first() {
                Some(first) => Explanation::new(first.reason, objections.iter().map(|why| &why.message).join("; ")),
                None => Explanation::new(Reason::NoSource, "No NodePool, Provisioner or node group is ready"),
            });
        }
    }
}
