//! Chooses the disruption commands to start now, from all nodes that have a disruption reason.
//!
//! Nodes that have to go come first. Consolidation then takes the next wave of its end state. Each command pays by
//! itself, so that the price only ever falls, wherever the waves are cut short.

#![allow(clippy::cast_precision_loss, reason = "floats only rank commands")]

use itertools::Itertools;

use super::candidate::ExceededBudget;
use super::end_state::{self, EndState};
use super::places::Places;
use super::{Allowance, Candidate, DisruptionReason, MinSavings, Timing};
use crate::schedule::{Evacuation, Placement, Plan, Refusal, Simulator, Unschedulable};

/// The most nodes that one command removes.
const MAX_NODES_PER_COMMAND: usize = 8;
/// Up to this many candidates, every pair is tried.
const MAX_CANDIDATES_FOR_ALL_PAIRS: usize = 24;
/// A wave is complete once this many further commands have turned out not to pay.
const MAX_FAILED_COMMANDS: usize = 32;

/// What is going on beside the candidates.
#[derive(Clone, Debug)]
pub struct Situation<'s> {
    pub allowance: Allowance,
    pub min_savings: MinSavings,
    /// The replacements of the running commands. They are closed, but their spare room is part of the end state.
    pub replacements: &'s [usize],
    /// A consolidation is under way and making progress, so more of the budget is about to come free.
    pub is_consolidating: bool,
}

/// A set of candidates to remove together, where their pods go, and the replacements to launch for them.
#[derive(Clone, Debug)]
pub struct Command {
    pub candidates: Vec<usize>,
    pub plan: Plan,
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
    NoPlace(Vec<Unschedulable>),
    /// The node goes in a later wave, together with others.
    LaterWave,
}

#[derive(Debug)]
pub struct Choice {
    pub commands: Vec<Command>,
    /// The reason that each candidate stays, or `None` for a candidate that is in a command.
    pub stays: Vec<Option<Stay>>,
    /// The nodes that go in later waves.
    pub going_later: Vec<usize>,
    /// The nodes that get pods in this wave or a later one. This is `None` if the last choice's still stand.
    pub receiving: Option<Vec<usize>>,
}

impl From<Refusal> for Stay {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::TooExpensive => Self::NotCheaper,
            Refusal::NoPlace(unschedulable) => Self::NoPlace(unschedulable),
        }
    }
}

impl From<ExceededBudget> for Stay {
    fn from(budget: ExceededBudget) -> Self {
        match budget {
            ExceededBudget::Pool => Self::PoolBudget,
            ExceededBudget::Fleet => Self::FleetBudget,
        }
    }
}

/// Chooses the commands to start. Every candidate is tried, so that each one that stays has a reason. Expired and
/// drifted candidates are taken in the order given.
pub fn choose(simulator: &mut Simulator, candidates: &[Candidate], situation: Situation) -> Choice {
    let stays = candidates
        .iter()
        .map(|each| Some(if simulator.is_needed(each.node) { Stay::Needed } else { Stay::NotCheaper }));
    let mut chooser = Chooser { stays: stays.collect(), simulator, candidates, situation, commands: Vec::new() };
    let free = (0..candidates.len()).filter(|&each| chooser.stays[each] != Some(Stay::Needed));
    let (mut optional, forced): (Vec<_>, Vec<_>) = free.partition(|&each| candidates[each].is_optional());
    // Not even deleting such a node would save enough.
    optional.retain(|&each| candidates[each].min_saving <= candidates[each].price);
    let is_foreseen = |each: &usize| candidates[*each].timing != Timing::NotForeseen;
    let mut going_later = forced.iter().copied().filter(is_foreseen).collect_vec();
    chooser.set_aside(&going_later);
    chooser.explain(&optional);

    let members = optional.iter().copied().filter(is_foreseen).collect_vec();
    let may_begin = members.iter().any(|&each| chooser.exceeded_budget(&[each]).is_none());
    let end_state = may_begin.then(|| {
        let Situation { replacements, min_savings, .. } = chooser.situation;
        end_state::plan(chooser.simulator, candidates, &members, replacements, min_savings)
    });
    let mut consolidated = match &end_state {
        Some(end_state) => end_state.going.clone(),
        None => members.iter().copied().filter(|&each| candidates[each].was_going).collect(),
    };
    chooser.set_aside(&consolidated);
    chooser.begin_forced(forced);

    let mut receiving = None;
    if let Some(end_state) = end_state {
        let before = chooser.commands.len();
        chooser.begin_wave(&end_state);
        let will_go_on = chooser.commands.len() > before
            || chooser.situation.is_consolidating
            || consolidated.iter().any(|&each| candidates[each].timing == Timing::Soon);
        if will_go_on && !consolidated.is_empty() {
            receiving = Some(end_state.plan.used_nodes().unique().collect());
        } else {
            // No wave of the end state pays by itself within the budgets, but a smaller step may.
            let nodes = chooser.nodes(&std::mem::take(&mut consolidated));
            chooser.simulator.put_back(&nodes);
            chooser.begin_local_moves(&members);
            receiving = Some(Vec::new());
        }
    }
    chooser.explain_plans(&consolidated, receiving.as_deref().unwrap_or_default());

    going_later.extend(consolidated);
    going_later.retain(|&each| !matches!(chooser.stays[each], None | Some(Stay::NoPlace(_))));
    Choice { going_later: chooser.nodes(&going_later), receiving, commands: chooser.commands, stays: chooser.stays }
}

struct Chooser<'s, 'a> {
    simulator: &'s mut Simulator<'a>,
    candidates: &'s [Candidate<'s>],
    situation: Situation<'s>,
    commands: Vec<Command>,
    stays: Vec<Option<Stay>>,
}

impl<'s> Chooser<'s, '_> {
    fn nodes(&self, group: &[usize]) -> Vec<usize> {
        group.iter().map(|&each| self.candidates[each].node).collect()
    }

    fn price(&self, group: &[usize]) -> u64 {
        group.iter().fold(0, |sum, &each| sum.saturating_add(self.candidates[each].price.max(1)))
    }

    fn pods(&self, group: &[usize]) -> usize {
        group.iter().map(|&each| self.simulator.pods_on(self.candidates[each].node).len()).sum()
    }

    fn exceeded_budget(&self, group: &[usize]) -> Option<ExceededBudget> {
        self.situation.allowance.exceeded_by(group.iter().map(|&each| &self.candidates[each]))
    }

    /// Whether the candidate could be in a command that begins now, as far as it alone decides that.
    fn is_available(&self, each: usize) -> bool {
        let Candidate { node, timing, .. } = self.candidates[each];
        timing == Timing::Due && self.stays[each].is_some() && !self.simulator.is_needed(node)
    }

    fn set_aside(&mut self, group: &[usize]) {
        for node in self.nodes(group) {
            self.simulator.set_aside(node);
        }
    }

    fn max_price(&self, group: &[usize]) -> u64 {
        match self.candidates[group[0]].reason {
            DisruptionReason::Expired | DisruptionReason::Drifted => u64::MAX,
            DisruptionReason::Empty => 0,
            DisruptionReason::Underutilized => {
                let of_all = self.situation.min_savings.of(self.price(group), self.pods(group) / group.len());
                let of_each = group.iter().map(|&each| self.candidates[each].min_saving).fold(0, u64::saturating_add);
                self.price(group) - of_all.max(of_each)
            }
        }
    }

    fn evacuation<'e>(&self, group: &[usize], nodes: &'e [usize], placement: Placement<'e>) -> Evacuation<'e>
    where
        's: 'e,
    {
        let first = &self.candidates[group[0]];
        Evacuation {
            max_price: self.max_price(group),
            placement,
            is_forced: !first.is_optional(),
            replacement: first.replacement,
            ..Evacuation::of(nodes)
        }
    }

    fn consider(&mut self, group: &[usize]) -> Result<Plan, Refusal> {
        self.simulator.consider(&self.evacuation(group, &self.nodes(group), Placement::Emptiest))
    }

    /// Begins a command for the `group` if its pods have a place. Later simulations take it as done.
    fn begin(&mut self, group: &[usize], placement: Placement) -> Result<(), Stay> {
        if let Some(budget) = self.exceeded_budget(group) {
            return Err(budget.into());
        }
        if !group.iter().all(|&each| self.is_available(each)) {
            return Err(Stay::Needed);
        }
        let nodes = self.nodes(group);
        let evacuation = self.evacuation(group, &nodes, placement);
        let plan = self.simulator.settle(&evacuation)?;
        for &each in group {
            self.stays[each] = None;
            self.situation.allowance.spend(&self.candidates[each]);
        }
        self.commands.push(Command { candidates: group.into(), plan, max_price: evacuation.max_price });
        Ok(())
    }

    /// Finds out why each of the `optional` candidates would stay if it were the only one.
    fn explain(&mut self, optional: &[usize]) {
        self.simulator.expect(optional.len());
        for &each in optional.iter().filter(|&&each| self.candidates[each].timing != Timing::Soon) {
            let over_budget = self.exceeded_budget(&[each]).map(Stay::from);
            self.stays[each] = self.consider(&[each]).err().map(Stay::from).or(over_budget).or(Some(Stay::NotCheaper));
        }
    }

    /// Gives their part in the end state as the reason of the candidates that are `going` later or `receiving` pods.
    fn explain_plans(&mut self, going: &[usize], receiving: &[usize]) {
        for each in 0..self.candidates.len() {
            let node = self.candidates[each].node;
            if self.stays[each] == Some(Stay::NotCheaper)
                && (self.simulator.is_needed(node) || receiving.contains(&node))
            {
                self.stays[each] = Some(Stay::Needed);
            }
        }
        for &each in going {
            if self.stays[each].is_some() {
                self.stays[each] = Some(self.exceeded_budget(&[each]).map_or(Stay::LaterWave, Stay::from));
            }
        }
    }

    fn begin_forced(&mut self, mut forced: Vec<usize>) {
        forced.sort_by_key(|&each| self.candidates[each].reason);
        self.simulator.expect(forced.len());
        for each in forced {
            if let Err(stay) = self.begin(&[each], Placement::Emptiest) {
                self.stays[each] = Some(stay);
            }
        }
    }

    /// Begins commands that lead towards the `end_state`, the most wasteful nodes first.
    fn begin_wave(&mut self, end_state: &EndState) {
        let mut places = Places::of(self.simulator, &end_state.plan, self.situation.replacements);
        let mut failures = 0;
        for position in 0..end_state.going.len() {
            let mut group = Vec::new();
            let available = end_state.going[position..].iter().filter(|&&each| self.is_available(each));
            for &each in available.take(2 * MAX_NODES_PER_COMMAND) {
                group.push(each);
                if group.len() > MAX_NODES_PER_COMMAND || self.exceeded_budget(&group).is_some() {
                    group.pop();
                }
            }
            if group.first() == Some(&end_state.going[position]) && !self.begin_with_places(&group, &mut places) {
                failures += 1;
            }
            if failures == MAX_FAILED_COMMANDS {
                break;
            }
        }
    }

    /// Begins a command for as few of the `group`, from its front, as pay for the launches that their places are on.
    /// Returns whether one has begun.
    fn begin_with_places(&mut self, group: &[usize], places: &mut Places) -> bool {
        let on_nodes = |group: &[usize]| places.cut(self.simulator, &self.nodes(group));
        let fronts = (1..=group.len()).map(|length| &group[..length]);
        let mut cuts =
            fronts.filter_map(|front| Some((front, places.with_launches(on_nodes(front), self.max_price(front))?)));
        // Pods of many kinds have their places on too many launches, so those are packed anew for the whole group.
        // A larger group packs better, so that waits until the budget is as free as it gets.
        let is_worth_packing = group.len() == MAX_NODES_PER_COMMAND || !self.situation.is_consolidating;
        let Some((group, cut)) = cuts.next().or_else(|| is_worth_packing.then(|| (group, on_nodes(group)))) else {
            return false;
        };
        let has_begun = self.begin(group, Placement::Proposed(&cut.plan)).is_ok();
        if has_begun {
            places.take(self.simulator, &cut);
        }
        has_begun
    }

    /// Begins the commands that pay whatever comes after them, those that save most for each evicted pod first.
    fn begin_local_moves(&mut self, members: &[usize]) {
        let available = members.iter().copied().filter(|&each| self.is_available(each)).collect_vec();
        let mut groups = self.groups(&available);
        groups.retain(|group| self.exceeded_budget(group).is_none());
        self.simulator.expect(groups.len());
        let mut promising = Vec::new();
        for group in groups {
            let Ok(plan) = self.consider(&group) else { continue };
            let surplus = self.max_price(&group).saturating_sub(plan.price());
            let has_moved_pods = group.iter().any(|&each| self.candidates[each].has_moved_pods);
            let min_saving = self.price(&group) - self.max_price(&group);
            if !has_moved_pods || surplus >= min_saving.saturating_mul(end_state::RELUCTANCE - 1) {
                promising.push((surplus as f64 / (1 + self.pods(&group)) as f64, group));
            }
        }
        promising.sort_by(|one, other| other.0.total_cmp(&one.0));
        for (_, group) in promising {
            if let (Err(stay), &[only]) = (self.begin(&group, Placement::Emptiest), &group[..]) {
                self.stays[only] = self.stays[only].as_ref().map(|_| stay);
            }
        }
    }

    /// Returns the groups of candidates to try. The candidates are sorted by how much of their price is wasted, and are
    /// taken alone and with their neighbours, by twos, fours and eights. With few candidates, every pair is added.
    fn groups(&self, available: &[usize]) -> Vec<Vec<usize>> {
        let worth = self.simulator.worth(&self.nodes(available));
        let used = available.iter().zip(worth).map(|(&each, worth)| (worth / self.price(&[each]) as f64, each));
        let ranked = used.sorted_by(|one, other| one.0.total_cmp(&other.0)).map(|(_, each)| each).collect_vec();
        let sizes = (0..=MAX_NODES_PER_COMMAND.ilog2()).map(|power| 1 << power);
        let mut groups = sizes.flat_map(|size| ranked.chunks(size).map(Vec::from)).collect_vec();
        if ranked.len() <= MAX_CANDIDATES_FOR_ALL_PAIRS {
            groups.extend(ranked.iter().copied().combinations(2));
        }
        groups.into_iter().unique().collect()
    }
}
