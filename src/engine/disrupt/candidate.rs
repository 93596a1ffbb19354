//! The nodes that have a reason to go, and the limits and the least saving that hold for their removal.

use super::DisruptionReason;
use crate::schedule::Launch;

#[derive(Clone, Copy, Debug)]
pub struct Candidate<'a> {
    pub node: usize,
    /// The index of the node's pool in [`Allowance::pools`].
    pub pool: usize,
    pub price: u64,
    pub reason: DisruptionReason,
    pub timing: Timing,
    /// The last choice had the node go in a later wave.
    pub was_going: bool,
    /// A move has lately brought pods to the node, which are not to be disturbed again for a small saving.
    pub has_moved_pods: bool,
    /// What consolidating the node must save at least, beside the [`MinSavings`] that hold for every node.
    pub min_saving: u64,
    /// The node has outlived its expiry and its grace period, so no budget holds it back.
    pub is_overdue: bool,
    /// What a static pool launches in the node's place.
    pub replacement: Option<&'a Launch>,
}

impl Candidate<'_> {
    /// Returns a candidate of the first pool that is due, and has no past.
    pub fn new(node: usize, price: u64, reason: DisruptionReason) -> Self {
        Self {
            node,
            pool: 0,
            price,
            reason,
            timing: Timing::Due,
            was_going: false,
            has_moved_pods: false,
            min_saving: 0,
            is_overdue: false,
            replacement: None,
        }
    }

    pub(super) fn is_optional(&self) -> bool {
        self.reason == DisruptionReason::Underutilized
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    Due,
    /// The node waits for a short time, or for a PodDisruptionBudget. It is planned for, but no command takes it yet.
    Soon,
    /// The node is due, but its pool is paused or outside its windows, or has a budget of zero.
    NotForeseen,
}

/// What keeps a node that has a reason to go, or is about to have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hindrance {
    None,
    /// The node waits for its pods to be quiet, or for a PodDisruptionBudget.
    Brief,
    /// A pod protects the node, or its last move was undone.
    Lasting,
}

impl Timing {
    /// Returns `None` for a node that no plan should count on. `may_disrupt` says whether its pool's budget allows any.
    pub fn of(hindrance: Hindrance, may_disrupt: bool) -> Option<Self> {
        match (hindrance, may_disrupt) {
            (Hindrance::None, true) => Some(Self::Due),
            (Hindrance::None, false) => Some(Self::NotForeseen),
            (Hindrance::Brief, true) => Some(Self::Soon),
            (Hindrance::Brief, false) | (Hindrance::Lasting, _) => None,
        }
    }
}

/// How many more nodes the budgets allow to be disrupted, in each pool and in the whole fleet.
#[derive(Clone, Debug)]
pub struct Allowance {
    pub pools: Vec<PerReason>,
    pub fleet: usize,
}

/// A number of nodes for each reason to disrupt one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerReason([usize; DisruptionReason::ALL.len()]);

impl PerReason {
    pub fn new(count: impl FnMut(DisruptionReason) -> usize) -> Self {
        Self(DisruptionReason::ALL.map(count))
    }

    pub fn get(self, reason: DisruptionReason) -> usize {
        self.0[reason as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExceededBudget {
    Pool,
    Fleet,
}

impl Allowance {
    /// Returns the budget that removing `group` would exceed, if any.
    pub(super) fn exceeded_by<'c>(
        &self,
        group: impl Iterator<Item = &'c Candidate<'c>> + Clone,
    ) -> Option<ExceededBudget> {
        let group = group.filter(|one| !one.is_overdue);
        let of_pool = |pool| group.clone().filter(|other| other.pool == pool).count();
        if group.clone().any(|one| of_pool(one.pool) > self.pools[one.pool].get(one.reason)) {
            Some(ExceededBudget::Pool)
        } else {
            (group.count() > self.fleet).then_some(ExceededBudget::Fleet)
        }
    }

    /// A node that is leaving counts against the budgets for all reasons.
    pub(super) fn spend(&mut self, candidate: &Candidate) {
        let left = self.pools[candidate.pool];
        self.pools[candidate.pool] = PerReason::new(|reason| left.get(reason).saturating_sub(1));
        self.fleet = self.fleet.saturating_sub(1);
    }
}

/// What a consolidation must save, in millionths of the price of the nodes that it removes.
#[derive(Clone, Copy, Debug)]
pub struct MinSavings {
    /// The saving that every consolidation must reach.
    pub minimum: u64,
    /// The further saving that is required for each pod that is evicted from an average removed node.
    pub per_pod: u64,
}

impl MinSavings {
    /// Returns the least saving for removing nodes of this total `price`, which have so many `pods` each.
    pub(super) fn of(self, price: u64, pods: usize) -> u64 {
        const MILLION: u64 = 1_000_000;
        let share = self.minimum.saturating_add(self.per_pod.saturating_mul(pods as u64));
        (price.saturating_mul(share.min(MILLION)) / MILLION).max(1)
    }
}
