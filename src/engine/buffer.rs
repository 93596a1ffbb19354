//! A CapacityBuffer: how many placeholders it has, and what their room costs.

use crate::autoscale::pods::dominant_share;
use crate::rollout::Portion;
use crate::schedule::Resources;

/// No cluster has room for more, and a pool without limits must not take a slip of the finger at its word.
pub const MAX_PLACEHOLDERS: u32 = 100_000;
/// A plan has at most this many placeholders beyond twice those that are known to have room.
const FIRST_BATCH: u32 = 256;

/// What a buffer's spec says of its size.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size<'a> {
    pub replicas: Option<u32>,
    /// The percentage, and the replicas of the workload that it is of.
    pub share: Option<(u32, u32)>,
    pub limits: Option<&'a Resources>,
}

impl Size<'_> {
    /// Returns how many placeholders of these `requests` the buffer wants, or `None` if nothing says. As in upstream's
    /// code, that is the larger of the count and the share, within the limits.
    pub fn wanted(self, requests: &Resources) -> Option<u32> {
        let share = self.share.map(|(percent, replicas)| Portion::Percent(percent).of(replicas, u64::div_ceil));
        let fitting = |(name, limit): (&str, i64)| limit.max(0).checked_div(requests.get(name));
        let within = self.limits.into_iter().flat_map(Resources::iter).filter_map(fitting).min();
        let within = within.map(|count| count.try_into().unwrap_or(u32::MAX));
        self.replicas.max(share).into_iter().chain(within).min()
    }
}

/// Returns how many of the `wanted` placeholders to plan for, if so many are known to be `placed`.
///
/// The number doubles for as long as all find room. So a count far above the fleet's limits takes no more time or
/// memory than those limits do.
pub fn to_plan(wanted: u32, placed: u32) -> u32 {
    wanted.min(MAX_PLACEHOLDERS).min(placed.saturating_mul(2).saturating_add(FIRST_BATCH))
}

/// Divides a machine's `price` among those who use it, by how much of its `allocatable` each one's `requests` are.
pub fn divide_price(price: u64, allocatable: &Resources, requests: &[&Resources]) -> Vec<u64> {
    let weights: Vec<u128> =
        requests.iter().map(|requests| dominant_share(requests, allocatable).max(1).into()).collect();
    let total: u128 = weights.iter().sum();
    weights.iter().map(|weight| (u128::from(price) * weight / total).try_into().unwrap_or(price)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::resources::{CPU, MEMORY};

    fn amounts(cpu: i64, memory: i64) -> Resources {
        [(CPU, cpu), (MEMORY, memory)].into_iter().filter(|(_, amount)| *amount > 0).collect()
    }

    #[test]
    fn the_larger_of_the_count_and_the_share_holds_within_the_limits() {
        let (five_fit, unrelated) = (amounts(11, 0), amounts(0, 1));
        for (replicas, share, limits, expected) in [
            (Some(3), None, None, Some(3)),
            (None, Some((20, 11)), None, Some(3)),
            (None, Some((20, 0)), None, Some(0)),
            (Some(3), Some((50, 10)), None, Some(5)),
            (Some(9), Some((50, 10)), Some(&five_fit), Some(5)),
            (Some(0), None, Some(&five_fit), Some(0)),
            (None, None, Some(&five_fit), Some(5)),
            (Some(3), None, Some(&unrelated), Some(3)),
            (None, None, Some(&unrelated), None),
            (None, Some((u32::MAX, u32::MAX)), None, Some(u32::MAX)),
        ] {
            assert_eq!(Size { replicas, share, limits }.wanted(&amounts(2, 0)), expected, "{replicas:?} {share:?}");
        }
    }

    #[test]
    fn a_plan_grows_with_the_room_and_not_with_the_count() {
        let planned = [(3, 0), (u32::MAX, 0), (u32::MAX, 1000), (u32::MAX, u32::MAX)]
            .map(|(wanted, placed)| to_plan(wanted, placed));
        assert_eq!(planned, [3, 256, 2256, MAX_PLACEHOLDERS]);
    }

    #[test]
    fn a_machine_that_only_holds_headroom_is_all_its_cost() {
        assert_eq!(divide_price(120, &amounts(4, 4), &[&amounts(1, 0)]), [120]);
        assert_eq!(divide_price(120, &amounts(4, 4), &[&amounts(1, 0), &amounts(1, 3)]), [30, 90]);
    }
}
