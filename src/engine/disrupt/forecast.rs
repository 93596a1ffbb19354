//! Forecasts a pool's size during its launches and disruption commands, assuming that each wave uses the whole budget.

use itertools::Itertools;

/// A number of new machines, and the number of old machines that they replace.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    pub new: usize,
    pub old: usize,
    /// The old machines wait for replacements, in this pool or another.
    pub replaces: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forecast {
    pub waves: usize,
    /// The most machines that exist at any time.
    pub peak: usize,
    /// The fewest machines that are in service at any time.
    pub lowest: usize,
}

pub fn forecast(machines: usize, in_service: usize, budget: usize, exchanges: &[Exchange]) -> Forecast {
    let sum = |count: fn(&Exchange) -> usize| exchanges.iter().map(count).sum::<usize>();
    let at_once = budget.max(1);
    let gone = sum(|each| each.old);
    let added = sum(|each| if each.old == 0 { each.new } else { 0 });
    let removed = sum(|each| if each.replaces { 0 } else { each.old });
    let surges = exchanges.iter().filter(|each| each.old > 0).map(|each| each.new).sorted().rev();
    let after = (machines + sum(|each| each.new)).saturating_sub(gone);
    Forecast {
        waves: gone.div_ceil(at_once).max(1),
        peak: after.max(machines + added + surges.take(at_once).sum::<usize>()),
        lowest: in_service.saturating_sub(removed).min(after),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replacements_come_before_their_nodes_go() {
        let exchange = |(new, old)| Exchange { new, old, replaces: new > 0 };
        for (budget, exchanges, [waves, peak, lowest]) in [
            (1, vec![(3, 0)], [1, 7, 4]),
            (1, vec![(1, 1), (1, 1)], [2, 5, 4]),
            (2, vec![(1, 1), (2, 1)], [1, 7, 4]),
            (2, vec![(0, 1), (1, 2)], [2, 5, 2]),
        ] {
            let exchanges = exchanges.into_iter().map(exchange).collect_vec();
            assert_eq!(forecast(4, 4, budget, &exchanges), Forecast { waves, peak, lowest }, "{exchanges:?}");
        }
    }
}
