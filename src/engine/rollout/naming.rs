//! Names for sets and machines. They are derived, so that a repeated create conflicts instead of making a twin.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

/// No vowels and no look-alikes, as in Kubernetes' generated names.
const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";
const SUFFIX_LENGTH: usize = 5;
const SUFFIXES: u64 = 27u64.pow(5);
/// Not a multiple of three, so stepping by it visits every suffix before any repeats.
const STRIDE: u64 = 8_868_113;
/// A machine's name becomes a host name and a label value.
const LONGEST_MACHINE_NAME: usize = 63;

fn digest(bytes: &[u8]) -> u32 {
    let sum = Sha256::digest(bytes);
    u32::from_be_bytes([sum[0], sum[1], sum[2], sum[3]])
}

fn suffixed(base: &str, longest: usize, number: u64) -> String {
    let base = &base[..base.floor_char_boundary(longest - SUFFIX_LENGTH - 1)];
    let digits = std::iter::successors(Some(number), |rest| Some(rest / 27)).take(SUFFIX_LENGTH);
    let suffix: String = digits.map(|rest| char::from(ALPHABET[(rest % 27) as usize])).collect();
    format!("{}-{suffix}", base.trim_end_matches('.'))
}

/// Tells a deployment's sets apart. It never decides which is current: templates are compared for that.
pub fn template_hash(template: &str, collisions: u32) -> u32 {
    digest(format!("{template}\n{collisions}").as_bytes())
}

pub fn set_name(deployment: &str, hash: u32) -> String {
    suffixed(deployment, LONGEST_MACHINE_NAME - SUFFIX_LENGTH - 1, hash.into())
}

/// The name of the `ordinal`-th machine that a set makes.
pub fn machine_name(set: &str, set_uid: &str, ordinal: u64) -> String {
    suffixed(set, LONGEST_MACHINE_NAME, u64::from(digest(set_uid.as_bytes())) + ordinal % SUFFIXES * STRIDE)
}

/// The name that `spell` makes of that machine's suffix. One that is too long is cut, and ends in the suffix.
pub fn machine_name_by(spell: impl Fn(&str) -> String, set_uid: &str, ordinal: u64) -> String {
    let name = spell(&machine_name("", set_uid, ordinal)[1..]);
    if name.len() > LONGEST_MACHINE_NAME { machine_name(&name, set_uid, ordinal) } else { name }
}

/// Where a set's next ordinals start. No ordinal below it is used again, so no machine takes an earlier one's name.
///
/// It stops at the first create that failed: that machine may exist after all, so its name is the next one tried.
pub fn next_ordinal(recorded: u64, in_use: &BTreeSet<u64>, first_failed: Option<u64>) -> u64 {
    let past_all = in_use.last().map_or(0, |last| last.saturating_add(1));
    past_all.min(first_failed.unwrap_or(u64::MAX)).max(recorded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_set_never_repeats_a_name() {
        let names: BTreeSet<_> = (0..20_000).map(|ordinal| machine_name("pool", "uid", ordinal)).collect();
        assert_eq!(names.len(), 20_000);
        assert_ne!(machine_name("pool", "uid", 0), machine_name("pool", "another", 0));
    }

    #[test]
    fn long_names_stay_valid_host_names() {
        let set = set_name(&format!("{}.{}", "a".repeat(50), "b".repeat(100)), u32::MAX);
        assert!(!set.contains(".-"), "{set}");
        assert_eq!(machine_name(&"a".repeat(200), "uid", u64::MAX).len(), 63);
        assert!(machine_name(&set, "uid", 0).starts_with(&set));
    }

    #[test]
    fn a_failed_create_is_repeated_under_the_same_name() {
        let in_use = BTreeSet::from([4, 5, 7]);
        assert_eq!(next_ordinal(4, &in_use, Some(6)), 6);
        assert_eq!(next_ordinal(4, &in_use, None), 8);
        assert_eq!(next_ordinal(9, &in_use, None), 9);
    }
}
