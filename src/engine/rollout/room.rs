//! Which pods a rollout would leave without a node.

use itertools::Itertools;

use crate::schedule::{Evacuation, Problem, Refusal, Resources, Simulator};

/// A rollout's old nodes, whose pods are movable. The problem's one pool has the new node as its only instance type.
pub struct RolloutProblem<'a> {
    pub problem: &'a Problem<'a>,
    pub old_nodes: &'a [usize],
}

impl RolloutProblem<'_> {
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::tests::{labels, node, placed, pods, pool};
    use crate::schedule::{Place, Readiness};

    #[test]
    fn a_pod_waits_if_it_fits_no_new_node_or_the_rollout_has_no_surge() {
        let none = labels(&[]);
        let mut next = pool("next");
        next.types.retain(|instance_type| instance_type.name == "c-4");
        // The two old nodes have 8 CPUs, and one pod each.
        for (sizes, new_nodes, has_surge, misfits, waiting) in [
            ([3, 3], 2, true, 0, 0),
            ([3, 3], 2, false, 0, 0),
            ([3, 3], 1, true, 0, 1),
            ([3, 5], 2, true, 1, 1),
            ([4, 5], 2, false, 1, 2),
        ] {
            let pods = [0, 1].map(|node| placed(Place::Movable(node), pods(1, "web", sizes[node], |_| {}))).concat();
            let nodes = vec![node(&none, 8, Readiness::Up); 2];
            let problem = Problem { pods, nodes, pools: vec![next.clone()], ..Problem::default() };
            let rollout = RolloutProblem { problem: &problem, old_nodes: &[0, 1] };
            let found = (rollout.misfits().len(), rollout.waiting_pods(new_nodes, has_surge).len());
            assert_eq!(found, (misfits, waiting), "{sizes:?} onto {new_nodes}");
        }
    }
}
