//! Solves a batch by column generation and diving: finds the cheapest fractional mix of patterns, fixes the whole
//! copies, and solves the rest again.

use indexmap::IndexSet;
use itertools::Itertools;

use super::batch::{Batch, Pattern};
use super::simplex::Simplex;

/// The ratio of value to cost that a pattern must exceed to enter the linear program.
const MIN_GAIN: f64 = 1.000_1;
/// A plan whose cost is within this factor of the linear relaxation's is not worth improving.
const GOOD_ENOUGH: f64 = 1.005;
const MAX_DIVES: usize = 24;

struct Relaxation {
    /// The patterns and the fractional number of copies of each, most copies first.
    shares: Vec<(Pattern, f64)>,
    /// What one more unit of each item would cost.
    values: Vec<f64>,
    cost: f64,
}

/// Returns the cheapest patterns found for the `wanted` units. Stops improving once the batch has spent `effort`.
pub fn solve(batch: &mut Batch, wanted: &[u32], effort: u64) -> Vec<Pattern> {
    let mut best = batch.greedy(wanted.to_vec(), None);
    let mut known = best.iter().cloned().collect();
    let mut lower_bound = None;
    for dive in 0..MAX_DIVES {
        let mut left = wanted.to_vec();
        let mut kept = Vec::new();
        let mut guesses = dive;
        while batch.effort < effort && left.iter().any(|&count| count > 0) {
            let Relaxation { shares, values, cost } = relax(batch, &left, &mut known, effort);
            if batch.cost(&best) <= *lower_bound.get_or_insert(cost) * GOOD_ENOUGH {
                return best;
            }
            if batch.cost(&kept) + cost >= batch.cost(&best) {
                break;
            }
            let before = kept.len();
            for (pattern, share) in &shares {
                // Every other dive fixes one copy less, so that the last few machines can be filled differently.
                let whole = (1..=pattern.times_in(&left)).take_while(|&times| f64::from(times) <= share + 1e-6).last();
                kept.extend(pattern.take_from(&mut left, whole.unwrap_or(0).saturating_sub((dive % 2 == 1).into())));
            }
            if kept.len() == before {
                // No whole copy was fixed, so round one pattern up. Each dive makes different choices.
                guesses /= 2;
                let Some((pattern, _)) = shares.get(guesses % shares.len().clamp(1, 4)) else { break };
                kept.extend(pattern.take_from(&mut left, 1));
            }
            let rest = batch.greedy(left.clone(), Some(&values));
            if batch.cost(&kept) + batch.cost(&rest) < batch.cost(&best) {
                best = [&kept[..], &rest].concat();
            }
        }
    }
    best
}

fn relax(batch: &mut Batch, left: &[u32], known: &mut IndexSet<Pattern>, effort: u64) -> Relaxation {
    let open = || (0..left.len()).filter(|&item| left[item] > 0);
    let alone = |item: usize| (0..left.len()).map(|other| u32::from(other == item)).collect();
    let mut columns: IndexSet<Pattern> = open().filter_map(|item| batch.cheapest_pattern(alone(item))).collect();
    let rows = open().collect_vec();
    let cost = |batch: &Batch, pattern: &Pattern| batch.bin_types[pattern.bin_type].cost;
    let mut simplex =
        Simplex::new(rows.iter().map(|&item| left[item].into()), columns.iter().map(|pattern| cost(batch, pattern)));
    let clipped = |pattern: &Pattern| pattern.counts.iter().zip(left).map(|(count, left)| *count.min(left)).collect();
    columns.extend(known.iter().filter_map(|pattern| batch.cheapest_pattern(clipped(pattern))));
    let mut values = vec![0.0; left.len()];
    while batch.effort < effort {
        batch.effort += (columns.len() * left.len() / 8 + rows.len() * rows.len() / 4 + 1) as u64;
        let duals = simplex.duals();
        if simplex.release_surplus(&duals) {
            continue;
        }
        for (&item, dual) in rows.iter().zip(duals) {
            values[item] = dual;
        }
        let ratios = columns.iter().map(|pattern| batch.value_per_cost(pattern, &values)).enumerate();
        if let Some((column, _)) = ratios
            .filter(|(_, value_per_cost)| *value_per_cost > MIN_GAIN)
            .max_by(|one, other| one.1.total_cmp(&other.1))
        {
            let entries = rows.iter().map(|&item| columns[column].counts[item].into()).collect_vec();
            simplex.enter(Some(column), &entries, cost(batch, &columns[column]));
            continue;
        }
        // Seeds give more variety, and are tried only once nothing else helps.
        let mut seeds = std::iter::once(None).chain(rows.iter().copied().map(Some));
        let Some(better) =
            seeds.find_map(|seed| Some(improvements(batch, seed, &values, left)).filter(|found| !found.is_empty()))
        else {
            break;
        };
        columns.extend(better);
    }
    let shares = simplex.solution().map(|(column, share)| (columns[column].clone(), share));
    let shares = shares.sorted_by(|one, other| other.1.total_cmp(&one.1)).collect_vec();
    known.extend(shares.iter().map(|(pattern, _)| pattern.clone()));
    Relaxation { cost: shares.iter().map(|(pattern, share)| cost(batch, pattern) * share).sum(), shares, values }
}

/// Returns the best few patterns that are worth more than they cost.
fn improvements(batch: &mut Batch, seed: Option<usize>, values: &[f64], left: &[u32]) -> Vec<Pattern> {
    let bin_types = (0..batch.bin_types.len())
        .filter(|&bin_type| seed.is_none_or(|seed| batch.holds(bin_type, seed)))
        .collect_vec();
    let mut patterns =
        bin_types.into_iter().filter_map(|bin_type| batch.fill(bin_type, seed, values, left)).collect_vec();
    patterns.retain(|pattern| batch.value_per_cost(pattern, values) > MIN_GAIN);
    patterns.sort_by(|one, other| batch.value_per_cost(other, values).total_cmp(&batch.value_per_cost(one, values)));
    patterns.into_iter().dedup().take(8).collect()
}
