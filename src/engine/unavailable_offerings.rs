//! How long an offering, or its whole class, stays unavailable after a failed launch.

use std::time::Duration;

/// How long an offering stays unavailable after its launch failed.
pub const UNAVAILABLE_FOR: Duration = Duration::from_secs(180);
/// After this many failed launches the class itself may be at fault, so each failure from then on pauses the class.
const FAILURES_BEFORE_PAUSE: usize = 3;
/// How long a class pauses. The pause keeps its whole catalogue from being tried at once, and is too short to shut out
/// the pods of the offerings that work.
const CLASS_PAUSE: Duration = Duration::from_secs(9);

/// Whether a class is paused, so that none of its offerings is tried now. `failure_ages` has the age of each of its
/// failed launches. A lack of capacity does not count as a failure.
pub fn is_class_paused(failure_ages: &[Duration]) -> bool {
    failure_ages.len() >= FAILURES_BEFORE_PAUSE && failure_ages.iter().any(|age| *age < CLASS_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_pauses_after_its_third_failure_and_each_further_one() {
        for (ages, expected) in [(&[0, 0][..], false), (&[8, 60, 60], true), (&[9, 60, 60], false)] {
            let ages: Vec<_> = ages.iter().copied().map(Duration::from_secs).collect();
            assert_eq!(is_class_paused(&ages), expected, "{ages:?}");
        }
    }
}
