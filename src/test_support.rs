//! What the unit tests of the library and of the binary share.

use itertools::Itertools;
use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// What the grammars are made of, and what trips arithmetic and slicing.
const PIECES: &str = "0|1|9|24|59|4294967296|9223372036854775807|99999999999999999999999|.|-|+|e|E|Ki|Ei|m|n|ns|µs|h|s|%|:|\
                      ,|;|=|/|~|!|*|?|(|)|[|]|{|}|{{ .random }}|&a |*a|: |- |---|\"|\\| |\n|\r\n|\t|\0|\u{feff}|é|İ|𝟙|\
                      mon|Sun|a|NoSchedule|kind|null";

pub fn awkward_text() -> impl Strategy<Value = String> {
    let piece = prop::sample::select(PIECES.split('|').collect_vec());
    prop::collection::vec(piece, 0..9).prop_map(|pieces| pieces.concat())
}

pub fn seeded() -> ProptestConfig {
    ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}
