//! Chooses the disruption commands to start now, from all nodes that have a disruption reason.

#![allow(clippy::cast_precision_loss, reason = "floats only rank commands")]

use itertools::Itertools;

use super::DisruptionReason;
use crate::schedule::{Evacuation, Launch, Refusal, Simulator, Unschedulable};

/// The most nodes that one command removes.
const MAX_NODES_PER_COMMAND: usize = 8;
/// Up to this many candidates, every pair is tried.
const MAX_CANDIDATES_FOR_ALL_PAIRS: usize = 24;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub node: usize,
    /// The index of the node's pool in [`Allowance::pools`].
    pub pool: usize,
    pub price: u64,
    pub reason: DisruptionReason,
}

/// How many more nodes the budgets allow to be disrupted, in each pool and in the whole fleet.
#[derive(Clone, Debug)]
pub struct Allowance {
    pub pools: Vec<usize>,
    pub fleet: usize,
}

/// What a consolidation must save, in millionths of the price of the nodes that it removes.
#[derive(Clone, Copy, Debug)]
pub struct MinSavings {
    /// The saving that every consolidation must reach.
    pub minimum: u64,
    /// The further saving that is required for each pod that is evicted from an average removed node.
    pub per_pod: u64,
}

/// A set of candidates to remove together, and the replacements to launch for them.
#[derive(Clone, Debug)]
pub struct Command {
    pub candidates: Vec<usize>,
    pub launches: Vec<Launch>,
    /// The most that the replacements may cost together.
    pub max_price: u64,
}

/// The reason that a candidate is not disrupted now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stay {
    /// A pod that is pending or being moved is about to use the node.
    Needed,
    PoolBudget,
    FleetBudget,
    NotCheaper,
    NoPlace(Unschedulable),
}

#[derive(Debug)]
pub struct Choice {
    pub commands: Vec<Command>,
    /// The reason that each candidate stays, or `None` for a candidate that is in a command.
    pub stays: Vec<Option<Stay>>,
}

impl From<Refusal> for Stay {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::TooExpensive => Self::NotCheaper,
            Refusal::NoPlace(unschedulable) => Self::NoPlace(unschedulable),
        }
    }
}

impl Allowance {
    /// Returns the budget that removing `group` would exceed, if any.
    fn exceeded_budget<'c>(&self, group: impl Iterator<Item = &'c Candidate> + Clone) -> Option<Stay> {
        let overdrawn = group
            .clone()
            .any(|one| group.clone().filter(|other| other.pool == one.pool).count() > self.pools[one.pool]);
        if overdrawn {
            Some(Stay::PoolBudget)
        } else if group.count() > self.fleet {
            Some(Stay::FleetBudget)
        } else {
            None
        }
    }
}

struct Search<'s, 'a> {
    simulator: &'s mut Simulator<'a>,
    candidates: &'s [Candidate],
    min_savings: MinSavings,
}

impl Search<'_, '_> {
    fn price(&self, group: &[usize]) -> u64 {
        group.iter().fold(0, |sum, &each| sum.saturating_add(self.candidates[each].price.max(1)))
    }

    fn pods(&self, group: &[usize]) -> usize {
        group.iter().map(|&each| self.simulator.pods_on(self.candidates[each].node)).sum()
    }

    /// Simulates the removal of `group`. With `commit`, later simulations take a successful removal as done.
    fn attempt(&mut self, group: &[usize], commit: bool) -> Result<Command, Refusal> {
        const MILLION: u64 = 1_000_000;
        let share = self
            .min_savings
            .minimum
            .saturating_add(self.min_savings.per_pod.saturating_mul((self.pods(group) / group.len()) as u64));
        let max_price = match self.candidates[group[0]].reason {
            DisruptionReason::Expired | DisruptionReason::Drifted => u64::MAX,
            DisruptionReason::Empty => 0,
            DisruptionReason::Underutilized => {
                self.price(group) - (self.price(group).saturating_mul(share.min(MILLION)) / MILLION).max(1)
            }
        };
        let nodes = group.iter().map(|&each| self.candidates[each].node).collect_vec();
        let evacuation = Evacuation { nodes: &nodes, max_price, tries_several_orders: true };
        let launches = if commit { self.simulator.settle(&evacuation) } else { self.simulator.consider(&evacuation) }?;
        Ok(Command { candidates: group.into(), launches, max_price })
    }

    /// Returns what a command saves beyond the required minimum, for each pod that it evicts.
    fn score(&self, proposal: &Command) -> f64 {
        let price: f64 = proposal.launches.iter().map(|launch| launch.price as f64).sum();
        (proposal.max_price as f64 - price) / (1 + self.pods(&proposal.candidates)) as f64
    }

    /// Returns the groups of candidates to try for multi-node consolidation. The candidates are sorted by how much of
    /// their price is wasted, and neighbours are grouped by twos, fours and eights. With few candidates, every pair is
    /// added.
    fn groups(&self, open: &[usize]) -> Vec<Vec<usize>> {
        let used =
            |each: usize| self.simulator.min_replacement_price(self.candidates[each].node) / self.price(&[each]) as f64;
        let ranked = open.iter().map(|&each| (used(each), each)).sorted_by(|one, other| one.0.total_cmp(&other.0));
        let ranked = ranked.map(|(_, each)| each).collect_vec();
        let sizes = (1..=MAX_NODES_PER_COMMAND.ilog2()).map(|power| 1 << power);
        let neighbours = sizes.flat_map(|size| ranked.chunks(size).filter(|group| group.len() > 1).map(Vec::from));
        let mut groups = neighbours.collect_vec();
        if ranked.len() <= MAX_CANDIDATES_FOR_ALL_PAIRS {
            groups.extend(ranked.iter().copied().combinations(2));
        }
        groups.into_iter().unique().collect()
    }
}

/// Chooses the commands to start. Every candidate is tried, so that each one that stays has a reason. Expired and
/// drifted candidates are taken in the order given.
pub fn choose(
    simulator: &mut Simulator,
    candidates: &[Candidate],
    mut allowance: Allowance,
    min_savings: MinSavings,
) -> Choice {
    let mut search = Search { simulator, candidates, min_savings };
    let mut stays =
        candidates.iter().map(|each| search.simulator.is_needed(each.node).then_some(Stay::Needed)).collect_vec();
    let (forced, optional): (Vec<_>, Vec<_>) = stays
        .iter()
        .positions(Option::is_none)
        .partition(|&each| candidates[each].reason != DisruptionReason::Underutilized);
    let exceeded_budget =
        |allowance: &Allowance, group: &[usize]| allowance.exceeded_budget(group.iter().map(|&each| &candidates[each]));

    let mut groups = optional.iter().map(|&each| vec![each]).collect_vec();
    groups.extend(search.groups(&optional).into_iter().filter(|group| exceeded_budget(&allowance, group).is_none()));
    search.simulator.expect(groups.len() + forced.len());
    let mut promising = Vec::new();
    for group in groups {
        match (search.attempt(&group, false), &group[..]) {
            (Ok(proposal), _) => promising.push((search.score(&proposal), group)),
            (Err(refusal), &[only]) => stays[only] = Some(refusal.into()),
            (Err(_), _) => {}
        }
    }
    promising.sort_by(|one, other| other.0.total_cmp(&one.0));

    let forced = forced.into_iter().sorted_by_key(|&each| candidates[each].reason).map(|each| vec![each]);
    let mut commands = Vec::new();
    let mut in_command = vec![false; candidates.len()];
    for group in forced.chain(promising.into_iter().map(|(_, group)| group)) {
        if group.iter().any(|&each| in_command[each]) {
            continue;
        }
        let outcome = if let Some(stay) = exceeded_budget(&allowance, &group) {
            Err(stay)
        } else if group.iter().any(|&each| search.simulator.is_needed(candidates[each].node)) {
            Err(Stay::Needed)
        } else {
            search.attempt(&group, true).map_err(Stay::from)
        };
        match outcome {
            Ok(chosen) => {
                for &each in &group {
                    in_command[each] = true;
                    stays[each] = None;
                    allowance.pools[candidates[each].pool] -= 1;
                }
                allowance.fleet -= group.len();
                commands.push(chosen);
            }
            Err(stay) if group.len() == 1 => stays[group[0]] = Some(stay),
            Err(_) => {}
        }
    }
    Choice { commands, stays }
}
