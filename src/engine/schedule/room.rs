//! Finds the emptiest node for a pod, which is roughly the node that kube-scheduler would choose.

#![allow(clippy::cast_precision_loss, reason = "floats only rank hosts")]

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;

use super::classes::ConstraintSetId;
use super::cluster_state::Host;
use super::problem::{Node, Readiness};
use super::resources::ResourceVector;
use super::scheduler::Scheduler;

/// The number of hosts that are scored for a pod, taken from the emptiest hosts that fit it.
pub const MAX_SCORED_HOSTS: usize = 16;

/// A sort key that puts the emptiest node first: the node's free share in billionths, and its index.
type Rank = (Reverse<i64>, usize);

/// The ready nodes in the order of their free room.
pub struct FreeRoom {
    /// The reciprocals of each node's allocatable CPU and memory.
    scales: Vec<[f64; 2]>,
    /// The amount subtracted from each node's free share, so that candidates for removal are the last to get pods.
    penalties: Vec<f64>,
    /// The ready nodes, emptiest first, with their free resources when they were last ranked.
    free_by_rank: BTreeMap<Rank, ResourceVector>,
    /// Each node's latest key in `free_by_rank`.
    ranks: Vec<Option<Rank>>,
    /// For each constraint set, the emptiest nodes that fit it, and whether that list is complete.
    shortlists: HashMap<ConstraintSetId, (Vec<usize>, bool)>,
}

/// Returns each of the `nodes`' penalty. The first of the `avoided` nodes has the highest.
pub fn penalties(nodes: usize, avoided: &[usize]) -> Vec<f64> {
    let mut penalties = vec![0.0; nodes];
    for (rank, &node) in avoided.iter().rev().enumerate() {
        // A node's free shares of CPU and memory add up to at most 2, so the penalty always outweighs them.
        penalties[node] = 4.0 * (rank + 1) as f64;
    }
    penalties
}

impl FreeRoom {
    /// The `avoided` nodes get pods only if no other node has room, and the first of them last of all.
    pub fn new(scheduler: &Scheduler, avoided: &[usize]) -> Self {
        let nodes = &scheduler.problem.nodes;
        let scale = |node: &Node| {
            let allocatable = scheduler.classes.axes.measure(&node.allocatable);
            [0, 1].map(|axis| 1.0 / allocatable.0[axis].max(1) as f64)
        };
        let mut this = Self {
            scales: nodes.iter().map(scale).collect(),
            penalties: penalties(nodes.len(), avoided),
            free_by_rank: BTreeMap::new(),
            ranks: vec![None; nodes.len()],
            shortlists: HashMap::new(),
        };
        this.update(scheduler, 0..nodes.len());
        this
    }

    /// Returns the nodes that were ready when they were last ranked, the fullest first.
    pub fn fullest_first(&self) -> impl Iterator<Item = usize> {
        self.free_by_rank.keys().rev().map(|(_, node)| *node)
    }

    pub fn choose(&mut self, scheduler: &Scheduler, constraints: ConstraintSetId) -> Option<usize> {
        let Scheduler { cluster, classes, .. } = scheduler;
        let requests = classes.requests(constraints);
        let admits = |&host: &usize| {
            cluster.hosts[host].readiness == Readiness::Up && cluster.admits(classes, host, constraints)
        };
        let room = |host: usize| {
            let share =
                |axis: usize| (cluster.hosts[host].free.0[axis] - requests.0[axis]) as f64 * self.scales[host][axis];
            share(0) + share(1) - self.penalties[host]
        };
        let with_room =
            || self.free_by_rank.iter().filter(|(_, free)| requests.fits_in(free)).map(|((_, host), _)| *host);
        let (shortlist, is_complete) = self.shortlists.entry(constraints).or_insert_with(|| {
            let filter = &classes.groups.filters[classes.constraint_sets[constraints].filter];
            let shortlist = with_room()
                .filter(|&host| filter.admits(&cluster.hosts[host].attributes))
                .take(MAX_SCORED_HOSTS)
                .collect_vec();
            let is_complete = shortlist.len() < MAX_SCORED_HOSTS;
            (shortlist, is_complete)
        });
        let mut best = None;
        for (room, host) in shortlist.iter().map(|&host| (room(host), host)) {
            if best.is_none_or(|(best_room, _)| room > best_room) && admits(&host) {
                best = Some((room, host));
            }
        }
        best.map(|(_, host)| host).or_else(|| if *is_complete { None } else { with_room().find(admits) })
    }

    /// Call this when a node has gained room.
    pub fn forget_shortlists(&mut self) {
        self.shortlists.clear();
    }

    /// Updates the ranks of the `changed` nodes. Ranking all nodes each time would make
    /// simulating every node quadratic.
    pub fn update(&mut self, scheduler: &Scheduler, changed: impl IntoIterator<Item = usize>) {
        for node in changed {
            let Host { free, readiness, .. } = &scheduler.cluster.hosts[node];
            let shares = [0, 1].map(|axis| free.0[axis] as f64 * self.scales[node][axis]);
            #[expect(clippy::cast_possible_truncation, reason = "a billionth of a node makes no difference")]
            let room = ((shares[0] + shares[1] - self.penalties[node]) * 1e9) as i64;
            let rank = (Reverse(room), node);
            if let Some(old) = self.ranks[node].replace(rank) {
                self.free_by_rank.remove(&old);
            }
            if *readiness == Readiness::Up {
                self.free_by_rank.insert(rank, free.clone());
            }
        }
        // While free room only shrinks, a complete list stays complete.
        self.shortlists.retain(|_, (_, is_complete)| *is_complete);
    }
}
