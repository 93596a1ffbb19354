//! How long an offering, or its whole class, stays unavailable after a failed launch, and when it is only probed.

use std::time::Duration;

use jiff::Timestamp;

/// How long an offering stays unavailable after its launch failed for the first time.
const FIRST_BACKOFF: Duration = Duration::from_mins(3);
const MAX_BACKOFF: Duration = Duration::from_mins(12);
/// A failure is forgotten after this long, and so no longer lengthens a backoff or casts doubt on its class.
pub const FAILURE_MEMORY: Duration = Duration::from_mins(30);
/// After this many failed launches the class itself may be at fault, so each failure from then on pauses the class.
const FAILURES_BEFORE_PAUSE: usize = 3;
/// How long a class pauses. The pause keeps its whole catalogue from being tried at once, and is too short to shut out
/// the pods of the offerings that work.
const CLASS_PAUSE: Duration = Duration::from_secs(9);

/// Returns how long an offering stays unavailable after so many `failures` in a row.
pub fn backoff(failures: u32) -> Duration {
    FIRST_BACKOFF.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1))).min(MAX_BACKOFF)
}

/// Returns how many more machines may be launched now of an offering that has so many `in_flight` without a VM.
///
/// A quota holds for every offering. So once one has failed, each of its class gets one machine at a time, until that
/// offering has given a VM again.
pub fn may_launch(class_failed: Option<Timestamp>, succeeded: Option<Timestamp>, in_flight: usize) -> usize {
    if class_failed > succeeded { 1usize.saturating_sub(in_flight) } else { usize::MAX }
}

/// Whether a class is paused, so that none of its offerings is tried now. `failure_ages` has the age of each of its
/// failed launches. A lack of capacity does not count as a failure.
pub fn is_class_paused(failure_ages: &[Duration]) -> bool {
    failure_ages.len() >= FAILURES_BEFORE_PAUSE && failure_ages.iter().any(|age| *age < CLASS_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_backoff_doubles_up_to_its_limit() {
        assert_eq!([1, 2, 3, 99].map(|failures| backoff(failures).as_secs()), [180, 360, 720, 720]);
    }

    #[test]
    fn an_offering_in_doubt_gets_one_machine_at_a_time() {
        for (failed, succeeded, in_flight, expected) in [
            (None, None, 5, usize::MAX),
            (Some(10), None, 0, 1),
            (Some(10), Some(5), 1, 0),
            (Some(10), Some(15), 1, usize::MAX),
        ] {
            assert_eq!(may_launch(failed.map(at), succeeded.map(at), in_flight), expected, "{failed:?} {succeeded:?}");
        }
    }

    #[test]
    fn a_class_pauses_after_its_third_failure_and_each_further_one() {
        for (ages, expected) in [(&[0, 0][..], false), (&[8, 60, 60], true), (&[9, 60, 60], false)] {
            let ages: Vec<_> = ages.iter().copied().map(Duration::from_secs).collect();
            assert_eq!(is_class_paused(&ages), expected, "{ages:?}");
        }
    }
}
