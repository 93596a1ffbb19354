//! Scale-up simulation for node groups. Each pool has one instance type, and the caller chooses among the pools.
//!
//! The caller asks for every pool's estimate before each choice. Most choices change few estimates, so those are kept.

use std::collections::HashMap;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::placeholders::Placeholders;
use super::placer::PendingPods;
use super::problem::Problem;
use super::resources::PODS;
use super::scheduler::Scheduler;
use super::{Launch, Plan};

pub struct Growth<'a> {
    scheduler: Scheduler<'a>,
    pending: Vec<PendingPods>,
    /// The real pods that have got no node, once it is the placeholders' turn.
    unschedulable: Vec<PendingPods>,
    /// For each pool, the classes of pending pods that fit on one of its nodes.
    served: Vec<FixedBitSet>,
    /// For each pool, the first pool whose nodes are the same to every pending pod.
    first_alike: Vec<usize>,
    /// The estimates that still hold, by the first alike pool and the most nodes that were allowed.
    estimates: HashMap<(usize, u32), Vec<Launch>>,
}

impl<'a> Growth<'a> {
    /// Schedules the pods that fit on existing nodes. Preferences are ignored, so that none causes a scale-up.
    pub fn new(problem: &'a Problem) -> Self {
        let mut this = Self {
            scheduler: Scheduler::new(problem),
            pending: Vec::new(),
            unschedulable: Vec::new(),
            served: Vec::new(),
            first_alike: (0..problem.pools.len()).collect(),
            estimates: HashMap::new(),
        };
        this.scheduler.effort = 0;
        this.scheduler.classes.drop_preferences();
        this.limit_pools(&[]);
        this.pending = this.scheduler.schedule_pending();
        this.compare_pools();
        this
    }

    /// Leaves the real pods as they are, and goes on with the placeholders that do not fit on existing nodes.
    pub fn turn_to_placeholders(&mut self) {
        let left = Placeholders::of(&self.scheduler).assign(&mut self.scheduler);
        self.unschedulable = std::mem::replace(&mut self.pending, left);
        self.estimates.clear();
        self.compare_pools();
    }

    /// Whether one of the remaining pods fits on a node of the pool.
    pub fn would_serve(&self, pool: usize) -> bool {
        self.pending.iter().any(|pending| self.served[pool][pending.class])
    }

    fn compare_pools(&mut self) {
        let Scheduler { classes, catalogue, problem, .. } = &self.scheduler;
        self.served = vec![FixedBitSet::with_capacity(classes.all.len()); problem.pools.len()];
        let mut first_of_shape = HashMap::new();
        for offer in &catalogue.offers {
            let pending = self.pending.iter().map(|pending| pending.class);
            self.served[offer.pool].extend(pending.filter(|&class| offer.host.fits(classes, classes.all[class].hard)));
            let shape = (self.served[offer.pool].clone(), &offer.host.free, &offer.host.domains, &offer.daemons);
            self.first_alike[offer.pool] = *first_of_shape.entry(shape).or_insert(offer.pool);
        }
    }

    pub fn is_done(&self) -> bool {
        self.pending.is_empty()
    }

    /// Returns the nodes, at most `max_nodes`, that the pool or one just like it would add for the remaining pods.
    pub fn estimate(&mut self, pool: usize, max_nodes: u32) -> &[Launch] {
        let key = (self.first_alike[pool], max_nodes);
        if !self.estimates.contains_key(&key) {
            let assignments = self.scheduler.assignments.len();
            let hosts = self.scheduler.cluster.hosts.len();
            let starting = self.scheduler.usable_hosts[1].len();
            let queue = self.pending.iter().filter(|pending| self.served[pool][pending.class]).cloned().collect();
            let (launches, _) = self.add_nodes(&[(pool, max_nodes)], queue);
            self.scheduler.rewind(assignments, hosts);
            self.scheduler.usable_hosts[1].truncate(starting);
            self.estimates.insert(key, launches);
        }
        &self.estimates[&key]
    }

    /// Adds nodes for the remaining pods and returns them. Each share is a pool and the most nodes that it may add.
    pub fn commit(&mut self, shares: &[(usize, u32)]) -> Vec<Launch> {
        let mut changed = FixedBitSet::new();
        for &(pool, _) in shares {
            changed.union_with(&self.served[pool]);
        }
        let queue = self.pending.extract_if(.., |pending| changed.contains(pending.class)).collect();
        let (launches, left) = self.add_nodes(shares, queue);
        self.pending.extend(left);

        // With the new pods counted, a spread constraint may admit more pods on nodes that already had room.
        let classes = &self.scheduler.classes;
        let queue = self.pending.extract_if(.., |pending| classes.depends_on_other_pods(pending.class)).collect_vec();
        changed.extend(queue.iter().map(|pending| pending.class));
        self.limit_pools(&[]);
        let left = self.scheduler.schedule(queue);
        self.pending.extend(left);
        self.estimates.retain(|&(pool, _), _| self.served[pool].is_disjoint(&changed));
        launches
    }

    /// Returns the whole plan. The obstacles of its unschedulable pods ignore limits.
    pub fn finish(mut self) -> Plan {
        self.scheduler.catalogue.headroom.pools.fill(super::Resources::default());
        self.unschedulable.append(&mut self.pending);
        self.scheduler.plan_since(0, self.unschedulable)
    }

    /// Returns the new nodes for the pods in the `queue`, and the pods that get none.
    fn add_nodes(&mut self, shares: &[(usize, u32)], queue: Vec<PendingPods>) -> (Vec<Launch>, Vec<PendingPods>) {
        if queue.is_empty() {
            return (Vec::new(), queue);
        }
        self.limit_pools(shares);
        let first = self.scheduler.assignments.len();
        let mut usable_hosts = std::mem::take(&mut self.scheduler.usable_hosts);
        let pending = self.scheduler.schedule(queue);
        usable_hosts[1].append(&mut self.scheduler.usable_hosts[1]);
        self.scheduler.usable_hosts = usable_hosts;
        (self.scheduler.plan_since(first, Vec::new()).launches, pending)
    }

    /// Limits each pool to its share of nodes, and every other pool to none. All nodes of a pool have the same pod
    /// capacity, so a limit on the `pods` resource is a limit on nodes.
    fn limit_pools(&mut self, shares: &[(usize, u32)]) {
        for (index, pool) in self.scheduler.problem.pools.iter().enumerate() {
            let max_nodes = shares.iter().find(|(shared, _)| *shared == index).map_or(0, |(_, max_nodes)| *max_nodes);
            let pods_per_node = pool.types.first().map_or(0, |instance_type| instance_type.capacity.get(PODS));
            self.scheduler.catalogue.headroom.pools[index].set(PODS, pods_per_node.saturating_mul(max_nodes.into()));
        }
    }
}
