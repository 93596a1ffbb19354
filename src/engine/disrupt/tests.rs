//! Tests of which commands are chosen, case by case.

use itertools::Itertools;

use super::*;
use crate::schedule::selection::HOSTNAME;
use crate::schedule::tests::{ZONE, labels, node, placed, pods, pool, spread, term};
use crate::schedule::{Destination, Needs, Place, Pod, Pool, Problem, Readiness, Simulator, Spread};

/// Nodes of 4 CPUs, each with its zone and its pods, of which a command may remove `budget` at once.
struct Cluster {
    nodes: Vec<(&'static str, Vec<Pod>)>,
    pools: Vec<Pool>,
    budget: usize,
}

impl Cluster {
    /// Each node has so many pods of one CPU.
    fn of(loads: &[usize]) -> Self {
        let nodes = loads.iter().map(|&count| ("a", pods(count, "web", 1, |_| {})));
        Self { nodes: nodes.collect(), pools: Vec::new(), budget: 9 }
    }

    fn choose(&self, edit: impl Fn(&mut Candidate)) -> Choice {
        let labels = self
            .nodes
            .iter()
            .enumerate()
            .map(|(index, (zone, _))| labels(&[(ZONE, zone), (HOSTNAME, &index.to_string())]));
        let labels = labels.collect_vec();
        let pods =
            self.nodes.iter().enumerate().flat_map(|(index, (_, pods))| placed(Place::Movable(index), pods.clone()));
        let problem = Problem {
            pods: pods.collect(),
            nodes: labels.iter().map(|labels| node(labels, 4, Readiness::Up)).collect(),
            pools: self.pools.clone(),
            ..Problem::default()
        };
        let candidates = (0..self.nodes.len()).map(|node| Candidate::new(node, 41, DisruptionReason::Underutilized));
        let situation = Situation {
            allowance: Allowance { pools: vec![self.budget], fleet: self.budget },
            min_savings: MinSavings { minimum: 10_000, per_pod: 0 },
            replacements: &[],
            is_consolidating: false,
        };
        choose(&mut Simulator::new(&problem), &candidates.update(edit).collect_vec(), situation)
    }
}

fn removed(choice: &Choice) -> Vec<usize> {
    choice.commands.iter().flat_map(|command| command.candidates.clone()).sorted().collect()
}

fn targets(choice: &Choice) -> Vec<usize> {
    choice.commands.iter().flat_map(|command| command.plan.used_nodes()).sorted().dedup().collect()
}

#[test]
fn no_pod_is_moved_onto_a_node_that_goes_in_a_later_wave() {
    let choice = Cluster { budget: 1, ..Cluster::of(&[1, 1, 2]) }.choose(|_| {});
    assert_eq!((removed(&choice).len(), choice.going_later.len(), targets(&choice)), (1, 1, vec![2]));
}

#[test]
fn a_node_that_has_just_fallen_empty_is_no_room() {
    let choice = Cluster::of(&[3, 0]).choose(|candidate| {
        if candidate.node == 1 {
            candidate.timing = Timing::Soon;
        }
    });
    assert_eq!((removed(&choice), choice.going_later), (vec![], vec![1]));
}

#[test]
fn a_node_that_has_to_go_gives_no_pod_to_another_that_has_to() {
    let cluster = Cluster { budget: 1, pools: vec![pool("own")], ..Cluster::of(&[1, 1]) };
    let choice = cluster.choose(|candidate| candidate.reason = DisruptionReason::Drifted);
    assert_eq!(choice.commands[0].plan.placements, [(0, Destination::Launch(0))]);
}

#[test]
fn a_consolidation_makes_no_preference_worse() {
    type Edit = fn(&mut Needs);
    let apart: Edit = |needs| needs.anti_affinity.preferred.push(term(HOSTNAME, "web"));
    let spread_out: Edit = |needs| needs.spreads.push(Spread { required: false, ..spread(ZONE, "web") });
    let indifferent: Edit = |_| {};
    for (name, edit, zones, left) in [
        ("no preference", indifferent, ["a", "b", "c"], 1),
        ("apart by host", apart, ["a", "a", "a"], 3),
        ("spread by zone", spread_out, ["a", "b", "c"], 3),
        ("spread by zone, and all in one", spread_out, ["a", "a", "a"], 1),
    ] {
        let cluster = Cluster { nodes: zones.map(|zone| (zone, pods(1, "web", 1, edit))).into(), ..Cluster::of(&[]) };
        let choice = cluster.choose(|_| {});
        assert_eq!(3 - removed(&choice).len() - choice.going_later.len(), left, "{name}");
    }
}

#[test]
fn pods_that_were_just_moved_are_not_moved_again_for_a_small_saving() {
    let cluster = Cluster { pools: vec![pool("own")], ..Cluster::of(&[4]) };
    for (has_moved_pods, commands) in [(false, 1), (true, 0)] {
        let choice = cluster.choose(|candidate| *candidate = Candidate { price: 43, has_moved_pods, ..*candidate });
        assert_eq!(choice.commands.len(), commands, "{has_moved_pods}");
    }
}
