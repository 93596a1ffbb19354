//! Plans where consolidation ends: which nodes go in all, however many waves that takes, and where their pods end up.
//!
//! A move that looks no further than itself puts pods on nodes that go next. The search here is over sets of nodes. A
//! set is priced by filling the other nodes with its pods, and packing the rest onto new nodes.

#![allow(clippy::cast_precision_loss, reason = "floats only rank nodes")]

use std::collections::HashMap;

use itertools::Itertools;

use super::{Candidate, MinSavings};
use crate::schedule::{Evacuation, Placement, Plan, Refusal, Simulator};

/// The search ends once its simulations have moved this many pods in all.
const EFFORT: usize = 30_000;
/// What a simulation costs beyond its pods, as a number of pods.
const EFFORT_PER_SIMULATION: usize = 100;
/// The search goes on for this many simulations whatever they cost, since a large fleet has the most to save.
const MIN_SIMULATIONS: usize = 3;
/// The saving that a node must bring is this many times as high while it has pods that were moved lately.
pub const RELUCTANCE: u64 = 5;
/// A node is kept unless removing it saves at least this many millionths of its price. Where many nodes are half empty,
/// that spares a tenth of the evictions, and raises the price by less than 1%.
const MIN_SAVING: u64 = 50_000;
/// The shares of the nodes' room that the first guesses expect to fill.
const FILL_GUESSES: [f64; 3] = [0.97, 0.9, 1.25];

#[derive(Default)]
pub struct EndState {
    /// The indexes of the candidates that go, the most wasteful first.
    pub going: Vec<usize>,
    pub plan: Plan,
}

/// A set of nodes to remove.
struct Outcome {
    goes: Vec<bool>,
    plan: Plan,
    /// The price of the nodes that are left, plus the least saving of each node that goes.
    cost: u64,
}

struct Search<'s, 'a> {
    simulator: &'s mut Simulator<'a>,
    /// The candidates, the most wasteful first.
    ranked: Vec<&'s Candidate<'s>>,
    /// The least saving that each must bring.
    min_savings: Vec<u64>,
    /// The rank of each candidate's node.
    ranks: HashMap<usize, usize>,
    replacements: &'s [usize],
    best: Outcome,
    effort: usize,
    simulations: usize,
}

/// Plans for the `members` of the `candidates`. The room on the `replacements` of running commands counts too.
pub fn plan(
    simulator: &mut Simulator,
    candidates: &[Candidate],
    members: &[usize],
    replacements: &[usize],
    min_savings: MinSavings,
) -> EndState {
    let price = |member: usize| candidates[member].price.max(1);
    let worth = simulator.worth(&members.iter().map(|&member| candidates[member].node).collect_vec());
    let demand: f64 = worth.iter().sum();
    let utilised = members.iter().zip(worth).map(|(&member, worth)| (member, worth / price(member) as f64));
    let members = utilised.sorted_by(|one, other| one.1.total_cmp(&other.1)).map(|(member, _)| member).collect_vec();
    let ranked = members.iter().map(|&member| &candidates[member]).collect_vec();
    let min_savings = MinSavings { minimum: min_savings.minimum.max(MIN_SAVING), ..min_savings };
    let min_saving = |candidate: &&Candidate| {
        let pods = simulator.pods_on(candidate.node).len();
        let reluctance = if candidate.has_moved_pods && pods > 0 { RELUCTANCE } else { 1 };
        let min_saving = min_savings.of(candidate.price, pods).saturating_mul(reluctance);
        min_saving.max(candidate.min_saving).min(candidate.price.saturating_sub(1))
    };
    let cost = members.iter().fold(0u64, |sum, &member| sum.saturating_add(price(member)));
    let mut search = Search {
        min_savings: ranked.iter().map(min_saving).collect(),
        ranks: ranked.iter().enumerate().map(|(rank, candidate)| (candidate.node, rank)).collect(),
        best: Outcome { goes: vec![false; ranked.len()], plan: Plan::default(), cost },
        ranked,
        simulator,
        replacements,
        effort: 0,
        simulations: 0,
    };
    search.simulator.expect(EFFORT / EFFORT_PER_SIMULATION / 2);
    search.guess(demand);
    search.improve();

    let Outcome { goes, plan, .. } = search.best;
    EndState {
        going: members.into_iter().zip(goes).filter_map(|(member, goes)| goes.then_some(member)).collect(),
        plan,
    }
}

impl Search<'_, '_> {
    fn has_effort_left(&self) -> bool {
        self.effort < EFFORT || self.simulations < MIN_SIMULATIONS
    }

    /// Tries the last plan, keeping as many of the best-used nodes as would hold the pods' `demand`, and keeping none.
    fn guess(&mut self, demand: f64) {
        self.consider(self.ranked.iter().map(|candidate| candidate.was_going).collect());
        for fill in FILL_GUESSES {
            let mut room = 0.0;
            let kept = self.ranked.iter().rev().take_while(|candidate| {
                room += candidate.price as f64 * fill;
                room <= demand
            });
            let going = self.ranked.len() - kept.count();
            self.consider((0..self.ranked.len()).map(|rank| rank < going).collect());
        }
        self.consider(vec![true; self.ranked.len()]);
    }

    /// Changes the fate of one node at a time, for as long as that helps.
    fn improve(&mut self) {
        let mut has_improved = true;
        while std::mem::take(&mut has_improved) {
            // The most wasteful node that stays and the least wasteful one that goes are the likeliest mistakes.
            let staying = self.best.goes.iter().positions(|goes| !goes);
            let going = self.best.goes.iter().positions(|goes| *goes).rev();
            for rank in staying.interleave(going).collect_vec() {
                if !self.has_effort_left() {
                    return;
                }
                let mut goes = self.best.goes.clone();
                goes[rank] = !goes[rank];
                has_improved |= self.consider(goes);
            }
        }
    }

    /// Simulates removing these nodes, less those whose pods have no other place. Returns whether that is the best yet.
    fn consider(&mut self, mut goes: Vec<bool>) -> bool {
        while goes != self.best.goes && self.has_effort_left() {
            let nodes = goes.iter().positions(|goes| *goes).map(|rank| self.ranked[rank].node).collect_vec();
            self.simulations += 1;
            self.effort +=
                EFFORT_PER_SIMULATION + nodes.iter().map(|&node| self.simulator.pods_on(node).len()).sum::<usize>();
            let cost_of = |(rank, goes): (usize, &bool)| {
                if *goes { self.min_savings[rank] } else { self.ranked[rank].price.max(1) }
            };
            let cost = goes.iter().enumerate().map(cost_of).fold(0, u64::saturating_add);
            let Some(max_price) = self.best.cost.checked_sub(cost.saturating_add(1)) else { return false };
            let evacuation = Evacuation {
                max_price,
                placement: Placement::Packed,
                own_nodes: self.replacements,
                ..Evacuation::of(&nodes)
            };
            match self.simulator.consider(&evacuation) {
                Ok(plan) => {
                    self.best = Outcome { cost: cost + plan.price(), goes, plan };
                    return true;
                }
                Err(Refusal::TooExpensive) => return false,
                Err(Refusal::NoPlace(stranded)) => {
                    for node in
                        stranded.iter().flat_map(|each| &each.pods).filter_map(|&pod| self.simulator.node_of(pod))
                    {
                        goes[self.ranks[&node]] = false;
                    }
                }
            }
        }
        false
    }
}
