//! Tests of which commands are chosen, case by case.

use itertools::Itertools;

use super::*;
use crate::schedule::selection::HOSTNAME;
use crate::schedule::tests::{ZONE, labels, node, placed, pods, pool, spread, term};
use crate::schedule::{Destination, Launch, MinValues, Needs, Place, Pod, Pool, Problem, Readiness, Simulator, Spread};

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

    fn choose<'a>(&self, edit: impl Fn(&mut Candidate<'a>)) -> Choice {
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
            allowance: Allowance { pools: vec![PerReason::new(|_| self.budget)], fleet: self.budget },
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

#[test]
fn a_node_is_consolidated_only_for_its_own_least_saving() {
    // The first node's pod has room on the second, so all of its price of 41 would be saved.
    for (min_saving, expected) in [(41, vec![0]), (42, vec![])] {
        let choice = Cluster::of(&[1, 3]).choose(|candidate| {
            candidate.min_saving = if candidate.node == 0 { min_saving } else { u64::MAX };
        });
        assert_eq!(removed(&choice), expected, "{min_saving}");
    }
    // A c-2 would hold the pod for 20.
    for (min_saving, expected) in [(20, vec![0]), (22, vec![])] {
        let cluster = Cluster { pools: vec![pool("own")], ..Cluster::of(&[1]) };
        assert_eq!(removed(&cluster.choose(|candidate| candidate.min_saving = min_saving)), expected, "{min_saving}");
    }
}

#[test]
fn under_min_values_enough_types_must_be_cheaper() {
    // Only c-2 and r-2 cost less than the node.
    for (count, expected) in [(2, vec![0]), (3, vec![])] {
        let own = Pool { min_values: vec![MinValues { key: "type".into(), count }], ..pool("own") };
        assert_eq!(removed(&Cluster { pools: vec![own], ..Cluster::of(&[1]) }.choose(|_| {})), expected, "{count}");
    }
}

#[test]
fn only_an_overdue_node_goes_past_the_budget() {
    let cluster = Cluster { budget: 0, pools: vec![pool("own")], ..Cluster::of(&[4, 4]) };
    let choice = cluster.choose(|candidate| {
        candidate.reason = DisruptionReason::Expired;
        candidate.is_overdue = candidate.node == 1;
    });
    assert_eq!(choice.stays, [Some(Stay::PoolBudget), None]);
}

#[test]
fn a_static_node_is_replaced_one_for_one_or_at_the_limit_removed_first() {
    let c4 = Launch {
        pool: 0,
        instance_type: 2,
        offering: 0,
        price: 41,
        chosen: labels(&[]),
        requests: crate::schedule::Resources::default(),
        pods: Vec::new(),
        alternatives: None,
    };
    // Each case has the pods of the drifted node and of another, the CPUs left to the limit, and the launches.
    for (loads, cpus_left, launches) in
        [([2, 0], 4, Some(1)), ([0, 0], 4, Some(1)), ([2, 2], 0, Some(0)), ([2, 3], 0, None)]
    {
        let own = Pool { is_static: true, headroom: [("cpu", cpus_left * 1000)].into_iter().collect(), ..pool("own") };
        let choice = Cluster { pools: vec![own], ..Cluster::of(&loads) }.choose(|candidate| match candidate.node {
            0 => *candidate = Candidate { reason: DisruptionReason::Drifted, replacement: Some(&c4), ..*candidate },
            _ => candidate.min_saving = u64::MAX,
        });
        assert_eq!(choice.commands.first().map(|command| command.plan.launches.len()), launches, "{loads:?}");
    }
}
