//! The limits that keep healing from making an outage worse.

use std::collections::HashMap;
use std::fmt::Display;
use std::hash::Hash;
use std::time::Duration;

/// A single unhealthy machine never halts healing, however small its pool is.
const MIN_UNHEALTHY_TO_HALT: u32 = 2;
/// A machine that is starting or leaving is given at least this long before it counts as stuck.
const MIN_STUCK_TIMEOUT: Duration = Duration::from_secs(60);

/// For each scope, such as a zone, how many machines or Nodes were counted, and how many of those are unhealthy.
pub struct Tally<Scope>(HashMap<Scope, (u32, u32)>);

impl<Scope: Eq + Hash> FromIterator<(Scope, bool)> for Tally<Scope> {
    fn from_iter<I: IntoIterator<Item = (Scope, bool)>>(machines: I) -> Self {
        let mut counts = HashMap::<Scope, (u32, u32)>::new();
        for (scope, is_unhealthy) in machines {
            let (joined, unhealthy) = counts.entry(scope).or_default();
            *joined += 1;
            *unhealthy += u32::from(is_unhealthy);
        }
        Self(counts)
    }
}

impl<Scope: Eq + Hash> Tally<Scope> {
    /// Whether so many machines of the `scope` are unhealthy together that they probably share an outside cause.
    pub fn halts(&self, scope: &Scope, percent: u32) -> bool {
        let (joined, unhealthy) = self.0.get(scope).copied().unwrap_or_default();
        unhealthy >= MIN_UNHEALTHY_TO_HALT && u64::from(unhealthy) * 100 >= u64::from(joined) * u64::from(percent)
    }
}

/// Returns the message for a halt. It has no counts, since each change of a count would rewrite every held Machine.
pub fn halt_message(machines: impl Display, percent: u32) -> String {
    format!("healing has stopped: {percent}% or more of {machines} are unhealthy together")
}

/// Returns how long a replacement may take before it counts as stuck. This is shorter than the `time_to_join`, so that
/// a machine that never joins counts as stuck for a while before its own replacement starts afresh.
pub fn stuck_timeout(time_to_join: Duration) -> Duration {
    time_to_join / 2
}

/// Returns how many more of the `total` machines may become unhealthy without causing a halt.
pub fn room(unhealthy: u32, total: u32, percent: u32) -> u32 {
    (total.saturating_mul(percent).div_ceil(100).max(MIN_UNHEALTHY_TO_HALT) - 1).saturating_sub(unhealthy)
}

/// The state of a machine of a pool. The durations say how long it has been in that state.
#[derive(Clone, Copy, Debug)]
pub enum Member {
    Joined,
    Starting(Duration),
    Leaving(Duration),
}

/// Whether a pool that wants `replicas` may lose another machine, if at most `at_once` are replaced at a time.
pub fn has_turn(replicas: u32, at_once: u32, members: &[Member], stuck_timeout: Duration) -> bool {
    replacements_in_flight(replicas, members, stuck_timeout) < at_once as usize
}

/// Counts the replacements that are under way. A machine that has been starting or leaving for longer than the
/// `stuck_timeout` is not waited for.
fn replacements_in_flight(replicas: u32, members: &[Member], stuck_timeout: Duration) -> usize {
    let count = |counts: &dyn Fn(&Member) -> bool| members.iter().filter(|member| counts(member)).count();
    let is_stuck = |age: &Duration| *age > stuck_timeout.max(MIN_STUCK_TIMEOUT);
    let present = count(&|member| !matches!(member, Member::Leaving(_)));
    // A machine that is stuck leaving may take up the room under the pool's ceiling that its replacement needs.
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
        let new = Duration::from_secs(5);
        let old = Duration::from_secs(700);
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
