//! Which pods a rollout would leave without a node.

use itertools::Itertools;

use crate::schedule::{Evacuation, Problem, Refusal, Resources, Simulator};

/// A rollout's old nodes, whose pods are movable. The problem's one pool has the new node as its only instance type.
pub struct Replacement<'a> {
    pub problem: &'a Problem<'a>,
    pub old_nodes: &'a [usize],
}

impl Replacement<'_> {
    /// Returns the pods that fit neither a new node nor one that stays.
    pub fn misfits(&self) -> Vec<usize> {
        without_place(&mut Simulator::new(self.problem), self.old_nodes)
    }

    /// Returns the pods that have no node once so many `new_nodes` have taken the old ones' place. A rollout without
    /// surge also makes pods wait if no old node's pods all fit elsewhere.
    pub fn waiting_pods(&self, new_nodes: u32, has_surge: bool) -> Vec<usize> {
        let mut waiting = without_place(&mut Simulator::new(&self.with_limit(new_nodes)), self.old_nodes);
        if !has_surge {
            let problem = self.with_limit(0);
            let mut simulator = Simulator::new(&problem);
            simulator.expect(self.old_nodes.len());
            let of_each = self.old_nodes.iter().map(|&node| without_place(&mut simulator, &[node]));
            let of_each = of_each.take_while_inclusive(|pods| !pods.is_empty());
            waiting.extend(of_each.min_by_key(Vec::len).unwrap_or_default());
        }
        waiting.into_iter().sorted().dedup().collect()
    }

    fn with_limit(&self, new_nodes: u32) -> Problem<'_> {
        let mut problem = self.problem.clone();
        for pool in &mut problem.pools {
            let capacity = pool.types.iter().flat_map(|instance_type| instance_type.capacity.iter());
            let total = capacity.map(|(name, amount)| (name, amount.saturating_mul(new_nodes.into())));
            pool.headroom = total.collect::<Resources>();
        }
        problem
    }
}

fn without_place(simulator: &mut Simulator, nodes: &[usize]) -> Vec<usize> {
    match simulator.consider(&Evacuation { is_forced: true, ..Evacuation::of(nodes) }) {
        Err(Refusal::NoPlace(unschedulable)) => unschedulable.into_iter().flat_map(|each| each.pods).collect(),
        Ok(_) | Err(Refusal::TooExpensive) => Vec::new(),
    }
}
