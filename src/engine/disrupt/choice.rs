//! Choosing the moves to start now, from all nodes that have a motive.

#![allow(clippy::cast_precision_loss, reason = "floats only rank moves")]

use itertools::Itertools;

use super::DisruptionReason;
use crate::schedule::{Evacuation, Launch, Refusal, Simulator, Unschedulable};

/// The most nodes in one move.
const LARGEST: usize = 8;
/// Up to this many candidates, every pair is tried.
const FEW: usize = 24;

#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub node: usize,
    /// Its index in [`Allowance::pools`].
    pub pool: usize,
    pub price: u64,
    pub motive: DisruptionReason,
}

/// How many more nodes may go.
#[derive(Clone, Debug)]
pub struct Allowance {
    pub pools: Vec<usize>,
    pub fleet: usize,
}

/// What a move must save, in millionths of the price of the nodes that it removes.
#[derive(Clone, Copy, Debug)]
pub struct MinSavings {
    pub least: u64,
    /// For each pod that it evicts from an average one of them.
    pub per_pod: u64,
}

#[derive(Clone, Debug)]
pub struct Command {
    pub candidates: Vec<usize>,
    pub launches: Vec<Launch>,
    /// The most that its replacements may cost.
    pub most: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stay {
    /// A pod that is pending or being moved is about to use it.
    Needed,
    PoolBudget,
    FleetBudget,
    NotCheaper,
    NoPlace(Unschedulable),
}

#[derive(Debug)]
pub struct Choice {
    pub moves: Vec<Command>,
    /// For each candidate, unless it is in a move.
    pub stays: Vec<Option<Stay>>,
}

impl From<Refusal> for Stay {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::TooDear => Self::NotCheaper,
            Refusal::NoPlace(leftover) => Self::NoPlace(leftover),
        }
    }
}

impl Allowance {
    fn objection<'c>(&self, group: impl Iterator<Item = &'c Candidate> + Clone) -> Option<Stay> {
        let overdrawn = group
            .clone()
            .any(|one| group.clone().filter(|other| other.pool == one.pool).count() > self.pools[one.pool]);
        overdrawn.then_some(Stay::PoolBudget).or((group.count() > self.fleet).then_some(Stay::FleetBudget))
    }
}

struct Search<'s, 'a> {
    trials: &'s mut Simulator<'a>,
    candidates: &'s [Candidate],
    min_savings: MinSavings,
}

impl Search<'_, '_> {
    fn price(&self, group: &[usize]) -> u64 {
        group.iter().fold(0, |sum, &each| sum.saturating_add(self.candidates[each].price.max(1)))
    }

    fn pods(&self, group: &[usize]) -> usize {
        group.iter().map(|&each| self.trials.pods_on(self.candidates[each].node)).sum()
    }

    fn attempt(&mut self, group: &[usize], keep: bool) -> Result<Command, Refusal> {
        const WHOLE: u64 = 1_000_000;
        let share = self
            .min_savings
            .least
            .saturating_add(self.min_savings.per_pod.saturating_mul((self.pods(group) / group.len()) as u64));
        let most = match self.candidates[group[0]].motive {
            DisruptionReason::Expired | DisruptionReason::Drifted => u64::MAX,
            DisruptionReason::Empty => 0,
            DisruptionReason::Cheaper => {
                self.price(group) - (self.price(group).saturating_mul(share.min(WHOLE)) / WHOLE).max(1)
            }
        };
        let nodes = group.iter().map(|&each| self.candidates[each].node).collect_vec();
        let departure = Evacuation { nodes: &nodes, most, wary: true };
        let launches = if keep { self.trials.settle(&departure) } else { self.trials.consider(&departure) }?;
        Ok(Command { candidates: group.into(), launches, most })
    }

    /// What it saves beyond what it must, for each pod that it evicts.
    fn merit(&self, proposal: &Command) -> f64 {
        let price: f64 = proposal.launches.iter().map(|launch| launch.price as f64).sum();
        (proposal.most as f64 - price) / (1 + self.pods(&proposal.candidates)) as f64
    }

    /// Neighbours in the order of how much of their price is wasted, by twos, fours and eights.
    fn groups(&self, open: &[usize]) -> Vec<Vec<usize>> {
        let used = |each: usize| self.trials.worth(self.candidates[each].node) / self.price(&[each]) as f64;
        let ranked = open.iter().map(|&each| (used(each), each)).sorted_by(|one, other| one.0.total_cmp(&other.0));
        let ranked = ranked.map(|(_, each)| each).collect_vec();
        let sizes = (1..=LARGEST.ilog2()).map(|power| 1 << power);
        let neighbours = sizes.flat_map(|size| ranked.chunks(size).filter(|group| group.len() > 1).map(Vec::from));
        let pairs = ranked.iter().copied().combinations(2).take(if ranked.len() <= FEW { usize::MAX } else { 0 });
        neighbours.chain(pairs).unique().collect()
    }
}

/// Every candidate is tried, so that each that stays has its reason. Expired and drifted ones go in the order given.
pub fn choose(
    trials: &mut Simulator,
    candidates: &[Candidate],
    mut allowance: Allowance,
    min_savings: MinSavings,
) -> Choice {
    let mut search = Search { trials, candidates, min_savings };
    let mut stays =
        candidates.iter().map(|each| search.trials.is_needed(each.node).then_some(Stay::Needed)).collect_vec();
    let (forced, optional): (Vec<_>, Vec<_>) =
        stays.iter().positions(Option::is_none).partition(|&each| candidates[each].motive != DisruptionReason::Cheaper);
    let objection =
        |allowance: &Allowance, group: &[usize]| allowance.objection(group.iter().map(|&each| &candidates[each]));

    let mut groups = optional.iter().map(|&each| vec![each]).collect_vec();
    groups.extend(search.groups(&optional).into_iter().filter(|group| objection(&allowance, group).is_none()));
    search.trials.expect(groups.len() + forced.len());
    let mut promising = Vec::new();
    for group in groups {
        match (search.attempt(&group, false), &group[..]) {
            (Ok(proposal), _) => promising.push((search.merit(&proposal), group)),
            (Err(refusal), &[only]) => stays[only] = Some(refusal.into()),
            (Err(_), _) => {}
        }
    }
    promising.sort_by(|one, other| other.0.total_cmp(&one.0));

    let forced = forced.into_iter().sorted_by_key(|&each| candidates[each].motive).map(|each| vec![each]);
    let (mut moves, mut moving) = (Vec::new(), vec![false; candidates.len()]);
    for group in forced.chain(promising.into_iter().map(|(_, group)| group)) {
        if group.iter().any(|&each| moving[each]) {
            continue;
        }
        let needed = group.iter().any(|&each| search.trials.is_needed(candidates[each].node)).then_some(Stay::Needed);
        match objection(&allowance, &group)
            .or(needed)
            .map_or_else(|| search.attempt(&group, true).map_err(Stay::from), Err)
        {
            Ok(chosen) => {
                for &each in &group {
                    (moving[each], stays[each]) = (true, None);
                    allowance.pools[candidates[each].pool] -= 1;
                }
                allowance.fleet -= group.len();
                moves.push(chosen);
            }
            Err(stay) if group.len() == 1 => stays[group[0]] = Some(stay),
            Err(_) => {}
        }
    }
    Choice { moves, stays }
}
