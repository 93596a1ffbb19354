//! One run of the scheduler, from a problem to its plan.

use std::cmp::Reverse;
use std::collections::HashSet;

use indexmap::IndexMap;
use itertools::Itertools;

use super::catalogue::OfferCatalogue;
use super::classes::{ConstraintSetId, PodClasses};
use super::cluster_state::{ClusterState, Host};
use super::host_topology::HostTopology;
use super::pack::{self, PackedNode};
use super::placeholders::Placeholders;
use super::placer::{PackingInput, PendingPods, Placement, Placer, Target};
use super::problem::{Place, Problem, Readiness};
use super::resources::Resources;
use super::selection::{Labels, NodeAttributes};
use super::topology::Topology;
use super::{Alternatives, Destination, Launch, Plan, Unschedulable, obstacle};

/// A pod on a host, with the constraints under which it was placed there.
#[derive(Clone, Copy)]
pub struct Assignment {
    pub pod: usize,
    pub host: usize,
    pub constraints: ConstraintSetId,
}

pub struct Scheduler<'a> {
    pub problem: &'a Problem<'a>,
    pub classes: PodClasses<'a>,
    pub cluster: ClusterState<'a>,
    pub catalogue: OfferCatalogue<'a>,
    /// The hosts that pods may be placed on: first the list of ready hosts, then the list of starting hosts.
    pub usable_hosts: [Vec<usize>; 2],
    /// The number of steps that each bin-packing may spend on optimising.
    pub effort: u64,
    pub assignments: Vec<Assignment>,
    /// The offer behind each new host. New hosts follow the problem's nodes in [`ClusterState::hosts`].
    new_host_offers: Vec<usize>,
}

impl<'a> Scheduler<'a> {
    pub fn new(problem: &'a Problem) -> Self {
        static NO_LABELS: Labels = Labels::new();
        let mut classes = PodClasses::new(problem);
        let daemons = problem.pods.iter().positions(|pod| pod.place == Place::Everywhere);
        let daemons: Vec<ConstraintSetId> = daemons.map(|pod| classes.hard_of(pod)).collect();
        let mut catalogue = OfferCatalogue::new(&problem.pools, &mut classes, &daemons);
        for filter in classes.groups.all.iter().filter_map(|group| group.nodes) {
            catalogue.admitted_by(&classes, filter);
        }
        let mut hosts = Vec::new();
        for node in &problem.nodes {
            let attributes = NodeAttributes {
                name: Some(node.name),
                layers: [node.labels, &NO_LABELS, &NO_LABELS],
                chosen: None,
                taints: &node.taints,
            };
            let domains = classes.groups.register_domains(&attributes);
            let free = classes.axes.measure(&node.allocatable);
            hosts.push(Host {
                attributes,
                domains,
                free,
                topology: HostTopology::default(),
                readiness: node.readiness,
            });
        }
        let mut cluster = ClusterState { hosts: Vec::new(), topology: Topology::new(&classes) };
        for mut host in hosts {
            let expected =
                host.reserve_daemons(&classes, if host.readiness == Readiness::Starting { &daemons } else { &[] });
            cluster.add_host(&classes, host, &expected);
        }
        for (index, pod) in problem.pods.iter().enumerate() {
            if let Some(node) = pod.place.node() {
                cluster.add_pod(&classes, node, classes.hard_of(index), 1);
            }
        }
        let usable_hosts = [Readiness::Up, Readiness::Starting]
            .map(|wanted| cluster.hosts.iter().positions(|host| host.readiness == wanted).collect());
        Self {
            problem,
            classes,
            cluster,
            catalogue,
            usable_hosts,
            effort: pack::EFFORT,
            new_host_offers: Vec::new(),
            assignments: Vec::new(),
        }
    }

    pub fn solve(mut self) -> Plan {
        let mut left = self.schedule_pending();
        if !left.is_empty() && self.withdraw_preferences() {
            left = self.schedule(left);
        }
        let placeholders = Placeholders::of(&self).assign(&mut self);
        left.extend(self.schedule(placeholders));
        self.plan_since(0, left)
    }

    /// Lets the assigned pods keep their nodes, but no longer keep other pods away by a mere preference. Returns whether
    /// that changes anything.
    fn withdraw_preferences(&mut self) -> bool {
        let mut changed = false;
        for Assignment { pod, host, constraints } in &mut self.assignments {
            let hard = self.classes.hard_of(*pod);
            if *constraints != hard {
                self.cluster.add_pod(&self.classes, *host, *constraints, -1);
                self.cluster.add_pod(&self.classes, *host, hard, 1);
                *constraints = hard;
                changed = true;
            }
        }
        changed
    }

    /// Schedules the problem's pending pods, and returns the pods that remain unschedulable.
    pub fn schedule_pending(&mut self) -> Vec<PendingPods> {
        let mut by_class = IndexMap::<_, Vec<usize>>::new();
        for (index, pod) in self.problem.pods.iter().enumerate() {
            match pod.place {
                Place::Nominated(node) if self.assign_nominated(index, node) => {}
                Place::Nominated(_) | Place::Wanted => {
                    by_class.entry(self.classes.of_pod[index]).or_default().push(index);
                }
                _ => {}
            }
        }
        let pending =
            |(class, pods)| PendingPods { class, pods, relaxations: self.classes.all[class].relaxations.clone() };
        self.schedule(by_class.into_iter().map(pending).collect())
    }

    /// Schedules the pods in the `queue`, and returns the pods that remain unschedulable. The order is highest priority
    /// first, then pods without pod affinity, then largest first.
    pub fn schedule(&mut self, mut queue: Vec<PendingPods>) -> Vec<PendingPods> {
        queue.sort_by_key(|pending| {
            let class = &self.classes.all[pending.class];
            let has_pod_affinity =
                !(class.needs.affinity.required.is_empty() && class.needs.affinity.preferred.is_empty());
            (Reverse(class.needs.priority), has_pod_affinity, Reverse(&class.requests))
        });
        while !queue.is_empty() && self.attempt(&mut queue) {
            queue.retain(|pending| !pending.pods.is_empty());
        }
        queue
    }

    pub fn assign(&mut self, assignment: Assignment) {
        self.cluster.add_pod(&self.classes, assignment.host, assignment.constraints, 1);
        self.assignments.push(assignment);
    }

    /// Assigns the pod if the host admits it, and returns whether it does.
    pub fn try_assign(&mut self, pod: usize, host: usize, constraints: ConstraintSetId) -> bool {
        let is_admitted = self.cluster.admits(&self.classes, host, constraints);
        if is_admitted {
            self.assign(Assignment { pod, host, constraints });
        }
        is_admitted
    }

    /// Undoes all but the first `assignments` assignments, and removes all but the first `hosts` hosts.
    pub fn rewind(&mut self, assignments: usize, hosts: usize) {
        for Assignment { host, constraints, .. } in self.assignments.drain(assignments..) {
            self.cluster.add_pod(&self.classes, host, constraints, -1);
        }
        for host in hosts..self.cluster.hosts.len() {
            if self.cluster.hosts[host].readiness != Readiness::Closed {
                self.remove_new_host(host);
            }
        }
        self.cluster.hosts.truncate(hosts);
        self.new_host_offers.truncate(hosts - self.problem.nodes.len());
    }

    /// Assigns a pod to the node that an earlier plan nominated, and returns false if the pod no longer fits there.
    /// Packing again would not find the same tight fit.
    ///
    /// On a starting node, pod affinity and the constraints across domains are not checked again: the earlier plan
    /// checked them in an order of pods that is no longer known.
    fn assign_nominated(&mut self, pod: usize, node: usize) -> bool {
        let constraints = self.classes.hard_of(pod);
        let host = &self.cluster.hosts[node];
        let kept = match host.readiness {
            Readiness::Starting => host.fits(&self.classes, constraints),
            Readiness::Up => self.cluster.admits(&self.classes, node, constraints),
            Readiness::Closed => false,
        };
        if kept {
            self.assign(Assignment { pod, host: node, constraints });
        }
        kept
    }

    /// Places, packs and assigns the queue's pods once. If no pod is assigned, relaxes the preferences of the rejected
    /// pods. Returns whether another attempt could get further.
    fn attempt(&mut self, queue: &mut [PendingPods]) -> bool {
        let (mut placements, input, packed_nodes) = self.propose(queue);
        let first_new = self.cluster.hosts.len();
        let mut units: Vec<_> = input
            .demands
            .iter()
            .zip(&input.placements)
            .map(|(demand, placements)| placements.chunks(placements.len() / demand.count as usize))
            .collect();
        for PackedNode { offer, contents } in packed_nodes {
            let host = self.add_new_host(offer);
            for (demand, count) in contents {
                for &placement in units[demand].by_ref().take(count as usize).flatten() {
                    placements[placement].target = Target::Host(host);
                }
            }
        }
        let first_assignment = self.assignments.len();
        let rejected = self.assign_all(placements);
        let (assigned, used): (HashSet<_>, HashSet<_>) =
            self.assignments[first_assignment..].iter().map(|assignment| (assignment.pod, assignment.host)).unzip();
        for host in first_new..self.cluster.hosts.len() {
            if used.contains(&host) { self.usable_hosts[1].push(host) } else { self.remove_new_host(host) }
        }
        for pending in &mut *queue {
            pending.pods.retain(|&pod| !assigned.contains(&pod));
        }
        if self.assignments.len() > first_assignment {
            return true;
        }
        let mut relaxed = false;
        for index in rejected.iter().map(|placement| placement.queue_index).unique() {
            let pending = &mut queue[index];
            if pending.relaxations.len() > 1 {
                pending.relaxations.remove(0);
                relaxed = true;
            }
        }
        relaxed
    }

    /// Places the queue's pods tentatively, and packs those that need new nodes.
    ///
    /// If the pools' limits leave pods unpacked, it tries again with only the front of the queue, so that the spread of
    /// the packed pods does not rely on pods that get no node.
    fn propose(&mut self, queue: &[PendingPods]) -> (Vec<Placement>, PackingInput, Vec<PackedNode>) {
        let mut quota = usize::MAX;
        loop {
            let (placements, input) =
                Placer::new(&self.classes, &mut self.cluster, &mut self.catalogue, &self.usable_hosts, queue, quota)
                    .finish();
            let packed_nodes = pack::pack(&self.catalogue, &input.demands, self.effort);
            let pods_in = |&(demand, count): &(usize, u32)| {
                input.placements[demand].len() / input.demands[demand].count as usize * count as usize
            };
            let packed: usize = packed_nodes.iter().flat_map(|packed_node| &packed_node.contents).map(pods_in).sum();
            let requested: usize = input.placements.iter().map(Vec::len).sum();
            if packed == requested {
                return (placements, input, packed_nodes);
            }
            // The largest pods are at the front of the queue, so even `packed` of them may not fit.
            quota = if quota == usize::MAX { packed } else { packed.min(requested * 4 / 5) };
        }
    }

    /// Assigns every placement that its host admits, and returns the rejected placements.
    fn assign_all(&mut self, mut placements: Vec<Placement>) -> Vec<Placement> {
        loop {
            let before = placements.len();
            placements.retain(|&Placement { pod, constraints, ref target, .. }| match *target {
                Target::Host(host) => !self.try_assign(pod, host, constraints),
                Target::NewNode(..) => true,
            });
            if placements.len() == before {
                return placements;
            }
        }
    }

    /// Adds a host for a launch of an earlier plan, unless its offering is no longer available or within the limits.
    pub fn add_planned_host(&mut self, launch: &Launch) -> Option<usize> {
        let index = self.catalogue.offers.iter().position(|offer| {
            (offer.pool, offer.instance_type, offer.offering) == (launch.pool, launch.instance_type, launch.offering)
                && offer.host.attributes.chosen.as_deref() == Some(&launch.chosen)
                && self.catalogue.headroom.allows(offer)
        })?;
        Some(self.add_new_host(index))
    }

    fn add_new_host(&mut self, index: usize) -> usize {
        let offer = &self.catalogue.offers[index];
        self.catalogue.headroom.spend(offer, 1);
        self.new_host_offers.push(index);
        self.cluster.add_host(&self.classes, offer.host.clone(), &offer.daemons)
    }

    pub fn remove_new_host(&mut self, host: usize) {
        let offer = &self.catalogue.offers[self.new_host_offers[host - self.problem.nodes.len()]];
        self.catalogue.headroom.spend(offer, -1);
        self.cluster.remove_host(&self.classes, host, &offer.daemons);
    }

    /// Returns the plan of the assignments from index `first` on. The pods in `queue` are reported as unschedulable.
    pub fn plan_since(&self, first: usize, queue: Vec<PendingPods>) -> Plan {
        let classes = &self.classes;
        let mut launches = IndexMap::new();
        let mut to_destination = |pod: usize, host: usize| {
            let Some(new_host) = host.checked_sub(self.problem.nodes.len()) else { return Destination::Node(host) };
            let entry = launches.entry(new_host);
            let index = entry.index();
            let launch = entry.or_insert_with(|| self.launch(self.new_host_offers[new_host]));
            launch.requests.add(&self.problem.pods[pod].needs.requests);
            launch.pods.push(pod);
            Destination::Launch(index)
        };
        let placements = self.assignments[first..]
            .iter()
            .map(|&Assignment { pod, host, .. }| (pod, to_destination(pod, host)))
            .collect();
        let unschedulable = |PendingPods { class, pods, .. }| {
            let obstacle = |pool| obstacle::find(classes, &self.cluster.topology, &self.catalogue, class, pool);
            Unschedulable { pods, obstacles: (0..self.problem.pools.len()).map(obstacle).collect() }
        };
        Plan {
            placements,
            launches: launches.into_values().map(|launch| self.with_alternatives(launch)).collect(),
            unschedulable: queue.into_iter().map(unschedulable).collect(),
        }
    }

    fn launch(&self, offer: usize) -> Launch {
        let offer = &self.catalogue.offers[offer];
        let mut requests = Resources::default();
        for &daemon in &offer.daemons {
            requests.add(&self.classes.all[self.classes.constraint_sets[daemon].class].needs.requests);
        }
        Launch {
            pool: offer.pool,
            instance_type: offer.instance_type,
            offering: offer.offering,
            price: offer.price,
            chosen: offer.host.attributes.chosen.as_deref().cloned().unwrap_or_default(),
            requests,
            pods: Vec::new(),
            alternatives: None,
        }
    }

    fn with_alternatives(&self, launch: Launch) -> Launch {
        let rules = &self.problem.pools[launch.pool].min_values;
        if rules.is_empty() {
            return launch;
        }
        let classes = &self.classes;
        let mut requests = classes.axes.measure(&Resources::default());
        for &pod in &launch.pods {
            requests.add(&classes.all[classes.of_pod[pod]].requests, 1);
        }
        let filters = launch.pods.iter().map(|&pod| classes.constraint_sets[classes.hard_of(pod)].filter);
        let filters = filters.unique().map(|filter| &classes.groups.filters[filter]).collect_vec();
        let fitting = self.catalogue.offers.iter().filter(|offer| {
            offer.pool == launch.pool
                && requests.fits_in(&offer.room)
                && filters.iter().all(|filter| filter.admits(&offer.host.attributes))
        });
        Launch { alternatives: Some(Alternatives::among(&fitting.collect_vec(), rules)), ..launch }
    }
}
