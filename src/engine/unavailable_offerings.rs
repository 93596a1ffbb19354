//! How long what could not be launched is left alone.

use std::time::Duration;

/// For the offering itself.
pub const SET_ASIDE_FOR: Duration = Duration::from_secs(180);
/// The fault may then be the class's. A pause after each further one keeps its whole catalogue from being tried at
/// once, and is too short to shut out the pods of the offerings that work.
const FAULTS_FOR_A_PAUSE: usize = 3;
const PAUSE: Duration = Duration::from_secs(9);

/// Whether no offering of a class is tried now, by the ages of its faults. A lack of capacity is none.
pub fn pauses(faults: &[Duration]) -> bool {
    faults.len() >= FAULTS_FOR_A_PAUSE && faults.iter().any(|age| *age < PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_pauses_after_its_third_fault_and_each_further_one() {
        for (ages, expected) in [(&[0, 0][..], false), (&[8, 60, 60], true), (&[9, 60, 60], false)] {
            let ages: Vec<_> = ages.iter().copied().map(Duration::from_secs).collect();
            assert_eq!(pauses(&ages), expected, "{ages:?}");
        }
    }
}
