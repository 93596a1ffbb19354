//! The limits that keep healing from making an outage worse.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::time::Duration;

/// One dead node is a dead node, however small its pool.
const MIN_UNHEALTHY_TO_HALT: u32 = 2;
/// A machine that is not yet in service is given at least this long before it counts as stuck.
const MIN_STUCK_TIMEOUT: Duration = Duration::from_secs(60);

/// How many machines have joined, and how many of those ail, in each scope that they belong to.
pub struct Tally<Scope>(HashMap<Scope, (u32, u32)>);

impl<Scope: Eq + Hash> FromIterator<(Scope, bool)> for Tally<Scope> {
    fn from_iter<I: IntoIterator<Item = (Scope, bool)>>(machines: I) -> Self {
        let mut counts = HashMap::<Scope, (u32, u32)>::new();
        for (scope, is_unhealthy) in machines {
            let (joined, unhealthy) = counts.entry(scope).or_default();
            (*joined, *unhealthy) = (*joined + 1, *unhealthy + u32::from(is_unhealthy));
        }
        Self(counts)
    }
}

impl<Scope: Eq + Hash> Tally<Scope> {
    /// So many ail together that the cause is more likely something they share.
    pub fn halts(&self, scope: &Scope, percent: u32) -> bool {
        let (joined, unhealthy) = self.0.get(scope).copied().unwrap_or_default();
        unhealthy >= MIN_UNHEALTHY_TO_HALT && u64::from(unhealthy) * 100 >= u64::from(joined) * u64::from(percent)
    }
}

/// It gives no counts, or each change of one would rewrite every held Machine.
pub fn halt_message(machines: impl Display, percent: u32) -> String {
    format!("healing has stopped: {percent}% or more of {machines} are unhealthy together")
}

/// One that never joins must count as stuck for a while before its successor starts afresh.
pub fn stuck_timeout(time_to_join: Duration) -> Duration {
    time_to_join / 2
}

/// How many more of the `total` may turn unhealthy short of a halt.
pub fn room(unhealthy: u32, total: u32, percent: u32) -> u32 {
    (total.saturating_mul(percent).div_ceil(100).max(MIN_UNHEALTHY_TO_HALT) - 1).saturating_sub(unhealthy)
}

/// A machine of a pool, with how long it has been so.
#[derive(Clone, Copy, Debug)]
pub enum Member {
    Joined,
    Starting(Duration),
    Leaving(Duration),
}

/// Whether a pool that wants `replicas` may lose another machine, with so many replaced `at_once`.
pub fn has_turn(replicas: u32, at_once: u32, members: &[Member], stuck_timeout: Duration) -> bool {
    gaps(replicas, members, stuck_timeout) < at_once as usize
}

/// The replacements that are under way. One that has been stuck for longer than the `stuck_timeout` is not waited for.
fn gaps(replicas: u32, members: &[Member], stuck_timeout: Duration) -> usize {
    let count = |counts: &dyn Fn(&Member) -> bool| members.iter().filter(|member| counts(member)).count();
    let is_stuck = |age: &Duration| *age > stuck_timeout.max(MIN_STUCK_TIMEOUT);
    let present = count(&|member| !matches!(member, Member::Leaving(_)));
    // One that will not go may hold the place under the ceiling that its replacement needs.
    let missing = (replicas as usize).saturating_sub(present);
    missing.saturating_sub(count(&|member| matches!(member, Member::Leaving(age) if is_stuck(age))))
        + count(&|member| matches!(member, Member::Starting(age) if !is_stuck(age)))
}

#[cfg(test)]
mod tests {
    use Member::{Joined, Leaving, Starting};

    use super::*;

    #[test]
    fn the_room_ends_just_short_of_a_halt() {
        for (total, percent) in itertools::iproduct!(2..12, [1, 34, 50, 100]) {
            let halts =
                |unhealthy| (0..total).map(|index| ((), index < unhealthy)).collect::<Tally<_>>().halts(&(), percent);
            let max_unhealthy = room(0, total, percent);
            assert!(!halts(max_unhealthy) && halts(max_unhealthy + 1), "{percent}% of {total}");
        }
    }

    #[test]
    fn healing_halts_at_a_share_of_at_least_two() {
        for (unhealthy, joined, percent, halts) in [
            (1, 1, 40, false),
            (1, 2, 40, false),
            (2, 4, 40, true),
            (3, 10, 40, false),
            (4, 10, 40, true),
            (9, 10, 100, false),
        ] {
            let tally: Tally<&str> =
                (0..joined).map(|index| ("pool", index < unhealthy)).chain([("other", true)]).collect();
            assert_eq!(tally.halts(&"pool", percent), halts, "{unhealthy} of {joined}");
        }
    }

    #[test]
    fn one_replacement_at_a_time_and_a_stuck_machine_stops_nothing() {
        let (new, old) = (Duration::from_secs(5), Duration::from_secs(700));
        for (members, allowed) in [
            (&[Joined, Joined, Joined][..], true),
            (&[Joined, Joined], false),
            (&[Joined, Joined, Leaving(new)], false),
            (&[Joined, Joined, Leaving(new), Starting(new)], false),
            (&[Joined, Joined, Leaving(new), Joined], true),
            (&[Joined, Joined, Starting(old)], true),
            (&[Joined, Joined, Leaving(old)], true),
            (&[Joined, Leaving(new), Leaving(old)], false),
            (&[Joined, Joined, Leaving(old), Starting(new)], false),
        ] {
            assert_eq!(has_turn(3, 1, members, Duration::from_secs(600)), allowed, "{members:?}");
        }
    }
}
