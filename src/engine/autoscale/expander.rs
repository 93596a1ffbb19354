//! Expanders, which choose among the node groups that could take the pending pods.

use itertools::Itertools;

use super::share;
use super::up::Group;
use crate::schedule::Resources;
use crate::schedule::resources::{CPU, MEMORY};

/// Bytes of memory that count as much as a core.
const BYTES_PER_CORE: i64 = 4 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expander {
    LeastWaste,
    MostPods,
    LeastNodes,
    Random,
    Priority,
    Price,
}

/// The scale-up that one node group would make, like the Cluster Autoscaler's `expander.Option`.
pub(super) struct ExpansionOption<'a> {
    pub index: usize,
    pub group: &'a Group,
    pub nodes: u32,
    pub pods: Vec<usize>,
    pub requests: Resources,
    /// The capacity of one node.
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

    /// Scores an option; the lowest score wins. A group without a priority or a price loses to any group that has one.
    fn score(self, option: &ExpansionOption) -> i128 {
        let used =
            |name| share(option.requests.get(name), option.capacity.get(name).saturating_mul(option.nodes.into()));
        let millicores =
            || i128::from(option.requests.get(CPU)) + i128::from(option.requests.get(MEMORY) / BYTES_PER_CORE);
        match self {
            Self::LeastWaste => -(i128::from(used(CPU)) + i128::from(used(MEMORY))),
            Self::MostPods => -i128::from(crate::count(option.pods.iter())),
            Self::LeastNodes => option.nodes.into(),
            Self::Random => option.group.tie_breaker.into(),
            Self::Priority => option.group.priority.map_or(i128::MAX, |priority| -i128::from(priority)),
            Self::Price => option
                .group
                .price
                .map_or(i128::MAX, |price| i128::from(price) * i128::from(option.nodes) * 1000 / millicores().max(1)),
        }
    }
}

/// Returns the best option. Each expander in the `chain` breaks the ties of the expander before it.
pub(super) fn choose<'a>(chain: &[Expander], options: Vec<ExpansionOption<'a>>) -> Option<ExpansionOption<'a>> {
    options
        .into_iter()
        .min_by_key(|option| chain.iter().chain([&Expander::Random]).map(|each| each.score(option)).collect_vec())
}
