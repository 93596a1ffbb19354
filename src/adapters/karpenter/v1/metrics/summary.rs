//! Durations by their quantiles. The Prometheus client has no summaries, so each part of one is written as a gauge.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::time::Duration;

use engine::time::between;
use itertools::Itertools;
use jiff::Timestamp;
use prometheus_client::encoding::DescriptorEncoder;

use super::{Labels, gauge};

/// The quantiles are of this last stretch of time, as in Karpenter.
const WINDOW: Duration = Duration::from_mins(10);
const MAX_OBSERVATIONS: usize = 2000;
/// Each quantile's label, and its value in hundredths.
const QUANTILES: [(&str, usize); 5] = [("0", 0), ("0.5", 50), ("0.9", 90), ("0.99", 99), ("1", 100)];

#[derive(Default)]
pub struct Summary(BTreeMap<Labels, Series>);

#[derive(Default)]
struct Series {
    recent: VecDeque<(Timestamp, Duration)>,
    sum: f64,
    count: f64,
}

impl Series {
    fn quantiles(&self, now: Timestamp) -> Vec<(&'static str, f64)> {
        let recent = self.recent.iter().filter(|(at, _)| between(*at, now) < WINDOW);
        let sorted = recent.map(|(_, duration)| duration).sorted().collect_vec();
        let at = |share: usize| sorted.get((sorted.len() * share).div_ceil(100).saturating_sub(1));
        QUANTILES.into_iter().filter_map(|(label, share)| Some((label, at(share)?.as_secs_f64()))).collect()
    }
}

impl Summary {
    pub fn observe(&mut self, labels: Labels, duration: Duration, now: Timestamp) {
        let series = self.0.entry(labels).or_default();
        if series.recent.len() == MAX_OBSERVATIONS {
            series.recent.pop_front();
        }
        series.recent.push_back((now, duration));
        series.sum += duration.as_secs_f64();
        series.count += 1.0;
    }

    pub fn encode(&self, encoder: &mut DescriptorEncoder, name: &str, help: &str, now: Timestamp) -> fmt::Result {
        let mut quantiles = self.0.iter().flat_map(|(labels, series)| {
            let labelled =
                |(quantile, value): (&str, f64)| ([&labels[..], &[("quantile", quantile.into())]].concat(), value);
            series.quantiles(now).into_iter().map(labelled)
        });
        gauge(encoder, name, help, &mut quantiles)?;
        let each =
            |value: fn(&Series) -> f64| self.0.iter().map(move |(labels, series)| (labels.clone(), value(series)));
        gauge(encoder, &format!("{name}_sum"), "The sum of those durations.", &mut each(|series| series.sum))?;
        gauge(encoder, &format!("{name}_count"), "The number of those durations.", &mut each(|series| series.count))
    }
}

#[cfg(test)]
mod tests {
    use engine::time::after;

    use super::*;

    #[test]
    fn quantiles_are_those_of_the_last_ten_minutes() {
        let start = Timestamp::UNIX_EPOCH;
        let mut summary = Summary::default();
        summary.observe(Labels::new(), Duration::from_secs(999), start);
        for seconds in 1..=10 {
            summary.observe(Labels::new(), Duration::from_secs(seconds), after(start, WINDOW));
        }
        let quantiles = |now| summary.0[&Labels::new()].quantiles(now);
        assert_eq!(
            quantiles(after(start, WINDOW)),
            [("0", 1.0), ("0.5", 5.0), ("0.9", 9.0), ("0.99", 10.0), ("1", 10.0)]
        );
        assert_eq!(quantiles(after(start, WINDOW * 2)), []);
    }
}
