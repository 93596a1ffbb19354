//! Choosing among the groups that could take pods.

use itertools::Itertools;

use super::share;
use super::up::Group;
use crate::schedule::Resources;
use crate::schedule::resources::{CPU, MEMORY};

/// Bytes of memory that count as much as a core.
const CORE: i64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expander {
    LeastWaste,
    MostPods,
    LeastNodes,
    Random,
    Priority,
    Price,
}

/// What one group would do.
pub(super) struct Bid<'a> {
    pub index: usize,
    pub group: &'a Group,
    pub nodes: u32,
    pub pods: Vec<usize>,
    pub requests: Resources,
    /// Of one node.
    pub capacity: &'a Resources,
}

impl Expander {
    pub const ALL: [(&str, Self); 6] = [
        ("least-waste", Self::LeastWaste),
        ("most-pods", Self::MostPods),
        ("least-nodes", Self::LeastNodes),
        ("random", Self::Random),
        ("priority", Self::Priority),
        ("price", Self::Price),
    ];

    /// The lowest wins. A group without a priority or a price loses to any that has one.
    fn score(self, bid: &Bid) -> i128 {
        let used = |name| share(bid.requests.get(name), bid.capacity.get(name).saturating_mul(bid.nodes.into()));
        let millicores = || i128::from(bid.requests.get(CPU)) + i128::from(bid.requests.get(MEMORY) / CORE);
        match self {
            Self::LeastWaste => -(i128::from(used(CPU)) + i128::from(used(MEMORY))),
            Self::MostPods => -i128::from(crate::count(bid.pods.iter())),
            Self::LeastNodes => bid.nodes.into(),
            Self::Random => bid.group.lot.into(),
            Self::Priority => bid.group.priority.map_or(i128::MAX, |priority| -i128::from(priority)),
            Self::Price => bid
                .group
                .price
                .map_or(i128::MAX, |price| i128::from(price) * i128::from(bid.nodes) * 1000 / millicores().max(1)),
        }
    }
}

/// Each of the `chain` breaks the ties of the one before.
pub(super) fn choose<'a>(chain: &[Expander], bids: Vec<Bid<'a>>) -> Option<Bid<'a>> {
    bids.into_iter().min_by_key(|bid| chain.iter().chain([&Expander::Random]).map(|each| each.score(bid)).collect_vec())
}
