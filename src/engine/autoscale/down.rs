//! Scale-down: decides which nodes are unneeded, and which of them are removed now.
//!
//! A node is tainted first. A later plan has it drained, if that plan has read the node again and still finds it
//! unneeded. Once it is empty it is read once more, and removed.

use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;

use super::Rules;
use super::up::Totals;
use crate::schedule::{Evacuation, Placement, Problem, Refusal, Resources, Simulator};
use crate::time::after;

#[derive(Clone, Debug)]
pub struct Group {
    /// The number of nodes that the group has above its minimum size.
    pub spare: u32,
    /// The nodes that a rollout is about to remove, whose pods need room too.
    pub surge: Vec<usize>,
    /// The end of the scale-down cooldown. No node of the group is removed before this time.
    pub cooldown_until: Timestamp,
    pub rules: Rules,
}

/// An underutilised node whose removal no pod blocks.
#[derive(Clone, Debug)]
pub struct Candidate<'a> {
    pub node: usize,
    pub group: usize,
    pub utilisation: u64,
    pub ready: bool,
    pub capacity: &'a Resources,
    /// An index into [`Limits::budgets`] for each pod whose eviction counts against a PodDisruptionBudget.
    pub budgets: Vec<usize>,
    pub unneeded_since: Option<Timestamp>,
    pub mark: Mark,
    /// The node has pods that are evicted before its machine is deleted.
    pub needs_drain: bool,
    /// That drain has begun. It is not interrupted by a wait, or by a PodDisruptionBudget that it has used up itself.
    pub is_draining: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mark {
    /// The node is tainted, and was read again after the taint had had time to take effect.
    Checked,
    Tainted,
    None,
}

#[derive(Clone, Debug)]
pub struct Limits {
    /// How many evictions each PodDisruptionBudget allows.
    pub budgets: Vec<u32>,
    /// How far the cluster is above its minimums.
    pub spare: Totals,
    /// How many more removals may begin.
    pub removals: u32,
    /// How many of the removals that begin may have pods to evict.
    pub drains: u32,
}

/// The reason that a candidate is not unneeded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    /// The node is to receive a pending pod, or a pod from a node that is removed first.
    Needed,
    Rollout,
    Budget(usize),
    /// No other node has room for a pod, whose index is given if it is known.
    NoPlace(Option<usize>),
}

/// The reason that an unneeded node is not removed yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Unneeded(Timestamp),
    Cooldown(Timestamp),
    GroupMinimum,
    ClusterMinimum,
    Turn,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Stays(Stay),
    Waits(Wait),
    Taint,
    Drain,
    Remove { is_empty: bool },
}

impl Verdict {
    pub fn changes_at(self) -> Option<Timestamp> {
        if let Self::Waits(Wait::Unneeded(until) | Wait::Cooldown(until)) = self { Some(until) } else { None }
    }
}

/// Returns the verdict on each candidate. The pods of all unneeded nodes fit on the other nodes at the same time,
/// without the nodes that are `going_later` for another reason.
pub fn plan(
    problem: &Problem,
    candidates: &[Candidate],
    groups: &[Group],
    going_later: &[usize],
    mut limits: Limits,
    now: Timestamp,
) -> Vec<Verdict> {
    // Nodes that were already unneeded go first, so that they stay unneeded. Otherwise no wait would ever end.
    let order = (0..candidates.len()).sorted_by_key(|&index| {
        let Candidate { is_draining, mark, unneeded_since, utilisation, .. } = candidates[index];
        (!is_draining, mark, utilisation > 0, unneeded_since.unwrap_or(now), utilisation)
    });
    let surge = groups.iter().flat_map(|group| group.surge.iter().copied());
    let avoided = surge.chain(order.clone().map(|index| candidates[index].node)).unique().collect_vec();
    let mut simulator = Simulator::avoiding(problem, &avoided);
    for &node in going_later {
        simulator.set_aside(node);
    }
    let mut vacate_surge = |node| vacate(&mut simulator, Evacuation { is_forced: true, ..unsteered(&[node]) }).is_ok();
    let have_room = groups.iter().map(|group| group.surge.iter().copied().all(&mut vacate_surge));
    let have_room = have_room.collect_vec();
    // A rollout takes its surge whether or not those pods have another place, so no other group may count on it.
    for &node in groups.iter().flat_map(|group| &group.surge) {
        simulator.close(node);
    }

    let mut verdicts = vec![Verdict::Stays(Stay::Rollout); candidates.len()];
    let mut groups = groups.to_vec();
    for index in order {
        let candidate = &candidates[index];
        let group = &mut groups[candidates[index].group];
        if !have_room[candidate.group] || group.surge.contains(&candidate.node) {
            continue;
        }
        let node = [candidate.node];
        let outcome = match candidate.budgets.iter().find(|&&budget| limits.budgets[budget] == 0) {
            _ if candidate.is_draining => vacate(&mut simulator, Evacuation::of(&node)),
            Some(&budget) => Err(Stay::Budget(budget)),
            None => vacate(&mut simulator, unsteered(&node)),
        };
        verdicts[index] = match outcome {
            Ok(is_empty) => limits.admit(candidate, group, is_empty, now),
            Err(stay) => Verdict::Stays(stay),
        };
    }
    verdicts
}

fn unsteered(nodes: &[usize]) -> Evacuation<'_> {
    Evacuation { placement: Placement::Unsteered, ..Evacuation::of(nodes) }
}

/// Moves one node's pods elsewhere in the simulation, and returns whether it had none.
fn vacate(simulator: &mut Simulator, evacuation: Evacuation) -> Result<bool, Stay> {
    let node = evacuation.nodes[0];
    if simulator.is_needed(node) {
        return Err(Stay::Needed);
    }
    match simulator.settle(&evacuation) {
        Ok(_) => Ok(simulator.pods_on(node).len() == 0),
        Err(Refusal::NoPlace(left)) => Err(Stay::NoPlace(left.iter().flat_map(|each| &each.pods).min().copied())),
        Err(Refusal::TooExpensive) => Err(Stay::NoPlace(None)),
    }
}

impl Limits {
    /// Returns the verdict on an unneeded node, and charges the node against the limits.
    fn admit(&mut self, candidate: &Candidate, group: &mut Group, is_empty: bool, now: Timestamp) -> Verdict {
        for &budget in &candidate.budgets {
            self.budgets[budget] = self.budgets[budget].saturating_sub(1);
        }
        let wait: Duration = if candidate.ready { group.rules.unneeded_time } else { group.rules.unready_time };
        let due = after(candidate.unneeded_since.unwrap_or(now), wait);
        let drains = u32::from(!is_empty);
        if now < due && !candidate.is_draining {
            return Verdict::Waits(Wait::Unneeded(due));
        }
        if now < group.cooldown_until && !candidate.is_draining {
            return Verdict::Waits(Wait::Cooldown(group.cooldown_until));
        }
        if group.spare == 0 {
            return Verdict::Waits(Wait::GroupMinimum);
        }
        if self.spare.nodes_that_fit(candidate.capacity).iter().any(|(nodes, _)| *nodes < 1) {
            return Verdict::Waits(Wait::ClusterMinimum);
        }
        if (self.removals == 0 || self.drains < drains) && !candidate.is_draining {
            return Verdict::Waits(Wait::Turn);
        }
        self.spare.add(candidate.capacity, -1);
        group.spare -= 1;
        self.removals = self.removals.saturating_sub(1);
        self.drains = self.drains.saturating_sub(drains);
        match candidate.mark {
            Mark::Checked if !candidate.needs_drain => Verdict::Remove { is_empty: is_empty && !candidate.is_draining },
            Mark::Checked => Verdict::Drain,
            _ if candidate.is_draining => Verdict::Drain,
            _ => Verdict::Taint,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::RULES;
    use super::*;
    use crate::schedule::tests::{amounts, labels, node, placed, pods};
    use crate::schedule::{Place, Readiness};
    use crate::time::at;

    struct Case {
        /// The number of one-core pods on each four-core node. Every node is a candidate.
        loads: Vec<usize>,
        pending: usize,
        group: Group,
        limits: Limits,
        edit: fn(&mut [Candidate]),
    }

    fn case(loads: &[usize]) -> Case {
        let spare = Totals { nodes: 99, cpu: i64::MAX, memory: i64::MAX };
        Case {
            loads: loads.into(),
            pending: 0,
            group: Group { spare: 99, surge: Vec::new(), cooldown_until: at(0), rules: RULES },
            limits: Limits { budgets: vec![1], spare, removals: 10, drains: 10 },
            edit: |_| {},
        }
    }

    fn verdicts(Case { loads, pending, group, limits, edit }: Case) -> Vec<Verdict> {
        let none = labels(&[]);
        let capacity = amounts(4, 100, 20);
        let bound = loads
            .iter()
            .enumerate()
            .flat_map(|(host, &load)| placed(Place::Movable(host), pods(load, "web", 1, |_| {})));
        let problem = Problem {
            pods: bound.chain(pods(pending, "web", 1, |_| {})).collect(),
            nodes: vec![node(&none, 4, Readiness::Up); loads.len()],
            ..Problem::default()
        };
        let candidate = |(node, &load): (usize, &usize)| Candidate {
            node,
            group: 0,
            utilisation: load as u64,
            ready: true,
            capacity: &capacity,
            budgets: Vec::new(),
            unneeded_since: Some(at(0)),
            mark: Mark::None,
            needs_drain: false,
            is_draining: false,
        };
        let mut candidates = loads.iter().enumerate().map(candidate).collect_vec();
        edit(&mut candidates);
        plan(&problem, &candidates, &[group, case(&[]).group], &[], limits, at(600))
    }

    #[test]
    fn as_many_nodes_are_unneeded_as_the_pods_leave_over() {
        let unneeded =
            |loads| verdicts(case(loads)).iter().filter(|verdict| !matches!(verdict, Verdict::Stays(_))).count();
        assert_eq!([&[1; 40][..], &[2; 9]].map(unneeded), [30, 4]);
        assert_eq!(
            verdicts(case(&[2, 3])),
            [Verdict::Stays(Stay::NoPlace(Some(1))), Verdict::Stays(Stay::NoPlace(Some(4)))]
        );
    }

    #[test]
    fn a_surge_node_that_cannot_be_emptied_is_no_room_for_another_group() {
        // The third node's pods have no place. The second node's would fit on the first.
        let mut case = case(&[2, 2, 5]);
        case.group.surge = vec![2, 0];
        case.edit = |all| all[1].group = 1;
        assert!(matches!(verdicts(case)[1], Verdict::Stays(Stay::NoPlace(_))));
    }

    #[test]
    fn each_limit_keeps_a_node() {
        use Verdict::{Remove, Stays, Taint, Waits};
        let with = |loads: &[usize], change: fn(&mut Case)| {
            let mut case = case(loads);
            change(&mut case);
            verdicts(case)
        };
        for (found, expected) in [
            (with(&[0, 0], |case| case.pending = 1), vec![Taint, Stays(Stay::Needed)]),
            (with(&[0, 0], |case| case.group.spare = 1), vec![Taint, Waits(Wait::GroupMinimum)]),
            (with(&[0, 0], |case| case.limits.spare.cpu = 7000), vec![Taint, Waits(Wait::ClusterMinimum)]),
            (with(&[0, 0], |case| case.limits.removals = 1), vec![Taint, Waits(Wait::Turn)]),
            (
                with(&[1, 1, 0, 2], |case| case.limits.drains = 1),
                vec![Taint, Waits(Wait::Turn), Taint, Stays(Stay::Needed)],
            ),
            (with(&[0], |case| case.group.cooldown_until = at(601)), vec![Waits(Wait::Cooldown(at(601)))]),
            (with(&[0], |case| case.edit = |all| all[0].unneeded_since = None), vec![Waits(Wait::Unneeded(at(1200)))]),
            (with(&[0], |case| case.edit = |all| all[0].ready = false), vec![Waits(Wait::Unneeded(at(1200)))]),
            (
                with(&[1, 1, 2], |case| {
                    case.edit = |all| {
                        all[0].budgets = vec![0];
                        all[1].budgets = vec![0];
                    }
                }),
                vec![Taint, Stays(Stay::Budget(0)), Stays(Stay::Needed)],
            ),
            (
                with(&[1, 2], |case| case.edit = |all| all[1].mark = Mark::Checked),
                vec![Stays(Stay::Needed), Remove { is_empty: false }],
            ),
            (
                with(&[1, 2], |case| {
                    case.edit = |all| all[1] = Candidate { mark: Mark::Checked, needs_drain: true, ..all[1].clone() };
                }),
                vec![Stays(Stay::Needed), Verdict::Drain],
            ),
            // A drain that has begun outlasts a cooldown, and a budget that it has used up.
            (
                with(&[1, 2], |case| {
                    case.group.cooldown_until = at(601);
                    case.limits.budgets = vec![0];
                    case.edit = |all| all[1] = Candidate { is_draining: true, budgets: vec![0], ..all[1].clone() };
                }),
                vec![Stays(Stay::Needed), Verdict::Drain],
            ),
            // The empty node is a rollout's surge.
            (
                with(&[2, 3, 0], |case| case.group.surge = vec![1]),
                vec![Stays(Stay::Needed), Stays(Stay::Rollout), Stays(Stay::Needed)],
            ),
        ] {
            assert_eq!(found, expected);
        }
    }
}
