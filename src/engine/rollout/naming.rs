//! Names for sets and machines. Names are deterministic, so that a repeated create conflicts and makes no duplicate.

use std::collections::BTreeSet;

use sha2::{Digest, Sha256};

/// The characters of a suffix. As in Kubernetes' generated names, there are no vowels and no look-alikes.
const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";
const SUFFIX_LENGTH: usize = 5;
const SUFFIX_COUNT: u64 = 27u64.pow(5);
/// The step between the suffixes of consecutive machines. It is not a multiple of three, so every suffix is used before
/// any repeats.
const STRIDE: u64 = 8_868_113;
/// A machine's name becomes a host name and a label value, so it has their length limit.
const MAX_MACHINE_NAME_LENGTH: usize = 63;

fn digest(bytes: &[u8]) -> u32 {
    let sum = Sha256::digest(bytes);
    u32::from_be_bytes([sum[0], sum[1], sum[2], sum[3]])
}

fn suffixed(base: &str, max_length: usize, number: u64) -> String {
    let base = &base[..base.floor_char_boundary(max_length - SUFFIX_LENGTH - 1)];
    let digits = std::iter::successors(Some(number), |rest| Some(rest / 27)).take(SUFFIX_LENGTH);
    let suffix: String = digits.map(|rest| char::from(ALPHABET[(rest % 27) as usize])).collect();
    format!("{}-{suffix}", base.trim_end_matches('.'))
}

/// Returns the hash that tells a deployment's sets apart. The hash never decides which set is current: the templates
/// themselves are compared for that.
pub fn template_hash(template: &str, collisions: u32) -> u32 {
    digest(format!("{template}\n{collisions}").as_bytes())
}

pub fn set_name(deployment: &str, hash: u32) -> String {
    suffixed(deployment, MAX_MACHINE_NAME_LENGTH - SUFFIX_LENGTH - 1, hash.into())
}

/// Returns the name of the `ordinal`-th machine that a set creates.
pub fn machine_name(set: &str, set_uid: &str, ordinal: u64) -> String {
    suffixed(set, MAX_MACHINE_NAME_LENGTH, u64::from(digest(set_uid.as_bytes())) + ordinal % SUFFIX_COUNT * STRIDE)
}

/// Returns the name that `format_name` builds from the suffix of a set's `ordinal`-th machine. A name that is too long
/// is truncated, and ends in the suffix.
pub fn machine_name_by(format_name: impl Fn(&str) -> String, set_uid: &str, ordinal: u64) -> String {
    let name = format_name(&machine_name("", set_uid, ordinal)[1..]);
    if name.len() > MAX_MACHINE_NAME_LENGTH { machine_name(&name, set_uid, ordinal) } else { name }
}

/// Returns the first ordinal for a set's next machines. No lower ordinal is used again, so no machine takes an earlier
/// machine's name.
///
/// The ordinal does not advance past the first create that failed: that machine may exist after all, so its name is the
/// next one tried.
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
