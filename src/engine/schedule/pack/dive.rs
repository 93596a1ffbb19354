//! Solving a batch by column generation: fractions of fillings are bought as cheaply as can be, the whole ones are
//! kept, and the rest is solved again.

use indexmap::IndexSet;
use itertools::Itertools;

use super::batch::{Batch, Filling};
use super::simplex::Simplex;

/// A filling must be worth this much more than it costs to be of use.
const GAIN: f64 = 1.000_1;
/// A plan that is this close to the relaxation is not worth improving.
const GOOD_ENOUGH: f64 = 1.005;
const MOST_DIVES: usize = 24;

struct Relaxation {
    /// The most bought first.
    shares: Vec<(Filling, f64)>,
    /// What one more unit of each item would cost.
    values: Vec<f64>,
    cost: f64,
}

/// It stops improving once the batch has had this much `effort`.
pub fn solve(batch: &mut Batch, wanted: &[u32], effort: u64) -> Vec<Filling> {
    let mut best = batch.greedy(wanted.to_vec(), None);
    let (mut known, mut floor) = (best.iter().cloned().collect(), None);
    for dive in 0..MOST_DIVES {
        let (mut left, mut kept, mut guesses) = (wanted.to_vec(), Vec::new(), dive);
        while batch.effort < effort && left.iter().any(|&count| count > 0) {
            let Relaxation { shares, values, cost } = relax(batch, &left, &mut known, effort);
            if batch.cost(&best) <= *floor.get_or_insert(cost) * GOOD_ENOUGH {
                return best;
            }
            if batch.cost(&kept) + cost >= batch.cost(&best) {
                break;
            }
            let before = kept.len();
            for (filling, share) in &shares {
                // Later dives keep one less, so that the last few machines can be filled otherwise.
                let whole = (1..=filling.times_in(&left)).take_while(|&times| f64::from(times) <= share + 1e-6).last();
                kept.extend(filling.take_from(&mut left, whole.unwrap_or(0).saturating_sub((dive % 2 == 1).into())));
            }
            if kept.len() == before {
                // Each dive guesses otherwise.
                guesses /= 2;
                let Some((filling, _)) = shares.get(guesses % shares.len().clamp(1, 4)) else { break };
                kept.extend(filling.take_from(&mut left, 1));
            }
            let rest = batch.greedy(left.clone(), Some(&values));
            if batch.cost(&kept) + batch.cost(&rest) < batch.cost(&best) {
                best = [&kept[..], &rest].concat();
            }
        }
    }
    best
}

fn relax(batch: &mut Batch, left: &[u32], known: &mut IndexSet<Filling>, effort: u64) -> Relaxation {
    let open = || (0..left.len()).filter(|&item| left[item] > 0);
    let alone = |item: usize| (0..left.len()).map(|other| u32::from(other == item)).collect();
    let mut columns: IndexSet<Filling> = open().filter_map(|item| batch.house(alone(item))).collect();
    let rows = open().collect_vec();
    let cost = |batch: &Batch, filling: &Filling| batch.kinds[filling.kind].cost;
    let mut simplex =
        Simplex::new(rows.iter().map(|&item| left[item].into()), columns.iter().map(|filling| cost(batch, filling)));
    let clipped = |filling: &Filling| filling.counts.iter().zip(left).map(|(count, left)| *count.min(left)).collect();
    columns.extend(known.iter().filter_map(|filling| batch.house(clipped(filling))));
    let mut values = vec![0.0; left.len()];
    while batch.effort < effort {
        batch.effort += (columns.len() * left.len() / 8 + rows.len() * rows.len() / 4 + 1) as u64;
        let duals = simplex.duals();
        if simplex.release_surplus(&duals) {
            continue;
        }
        rows.iter().zip(duals).for_each(|(&item, dual)| values[item] = dual);
        let merits = columns.iter().map(|filling| batch.merit(filling, &values)).enumerate();
        if let Some((column, _)) =
            merits.filter(|(_, merit)| *merit > GAIN).max_by(|one, other| one.1.total_cmp(&other.1))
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
    known.extend(shares.iter().map(|(filling, _)| filling.clone()));
    Relaxation { cost: shares.iter().map(|(filling, share)| cost(batch, filling) * share).sum(), shares, values }
}

/// The best few fillings that are worth more than they cost.
fn improvements(batch: &mut Batch, seed: Option<usize>, values: &[f64], left: &[u32]) -> Vec<Filling> {
    let kinds = (0..batch.kinds.len()).filter(|&kind| seed.is_none_or(|seed| batch.holds(kind, seed))).collect_vec();
    let mut fillings = kinds.into_iter().filter_map(|kind| batch.fill(kind, seed, values, left)).collect_vec();
    fillings.retain(|filling| batch.merit(filling, values) > GAIN);
    fillings.sort_by(|one, other| batch.merit(other, values).total_cmp(&batch.merit(one, values)));
    fillings.into_iter().dedup().take(8).collect()
}
