//! Scale-up simulation for node groups. Each pool has one instance type, and the caller chooses among the pools.

use super::placer::PendingPods;
use super::problem::Problem;
use super::resources::PODS;
use super::scheduler::Scheduler;
use super::{Launch, Plan};

pub struct Growth<'a> {
    scheduler: Scheduler<'a>,
    pending: Vec<PendingPods>,
}

impl<'a> Growth<'a> {
    /// Schedules the pods that fit on existing nodes. Preferences are ignored, so that none causes a scale-up.
    pub fn new(problem: &'a Problem) -> Self {
        let mut this = Self { scheduler: Scheduler::new(problem), pending: Vec::new() };
        this.scheduler.effort = 0;
        for class in &mut this.scheduler.classes.all {
            class.relaxations = vec![class.hard];
        }
        this.limit_pools(&[]);
        this.pending = this.scheduler.schedule_pending();
        this
    }

    pub fn is_done(&self) -> bool {
        self.pending.is_empty()
    }

    /// Returns the nodes, at most `max_nodes`, that the pool would add for the remaining pods. Changes nothing.
    pub fn estimate(&mut self, pool: usize, max_nodes: u32) -> Vec<Launch> {
        let assignments = self.scheduler.assignments.len();
        let hosts = self.scheduler.cluster.hosts.len();
        let starting = self.scheduler.usable_hosts[1].len();
        let (launches, _) = self.add_nodes(&[(pool, max_nodes)]);
        self.scheduler.rewind(assignments, hosts);
        self.scheduler.usable_hosts[1].truncate(starting);
        launches
    }

    /// Adds nodes for the remaining pods and returns them. Each share is a pool and the most nodes that it may add.
    pub fn commit(&mut self, shares: &[(usize, u32)]) -> Vec<Launch> {
        let (launches, pending) = self.add_nodes(shares);
        // With the new pods counted, a spread constraint may admit more pods on nodes that already had room.
        self.limit_pools(&[]);
        self.pending = self.scheduler.schedule(pending);
        launches
    }

    /// Returns the whole plan. The obstacles of its unschedulable pods ignore limits.
    pub fn finish(mut self) -> Plan {
        self.scheduler.catalogue.headroom.fill(super::Resources::default());
        self.scheduler.plan_since(0, self.pending)
    }

    fn add_nodes(&mut self, shares: &[(usize, u32)]) -> (Vec<Launch>, Vec<PendingPods>) {
        self.limit_pools(shares);
        let first = self.scheduler.assignments.len();
        let mut usable_hosts = std::mem::take(&mut self.scheduler.usable_hosts);
        let pending = self.scheduler.schedule(self.pending.clone());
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
            self.scheduler.catalogue.headroom[index] =
                [(PODS, pods_per_node.saturating_mul(max_nodes.into()))].into_iter().collect();
        }
    }
}
