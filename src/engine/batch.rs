//! How long to wait for more pending pods before planning. A single pod hardly waits, and a burst waits until it ends.

use std::time::Duration;

use jiff::Timestamp;

use super::time::after;

/// How long a single pod waits, which is long enough for the second pod of a burst to show.
const SINGLE_POD_WAIT: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// A batch of several pods closes once no pod has joined it for this long.
    pub idle: Duration,
    /// A batch closes at the latest this long after its first pod.
    pub max: Duration,
}

/// Pods that have become unschedulable since the last plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Batch {
    first: Timestamp,
    last: Timestamp,
    several: bool,
}

impl Batch {
    /// Returns the `open` batch with one more pod, or a new batch if none is open.
    pub fn joined(open: Option<Self>, now: Timestamp) -> Self {
        Self { first: open.map_or(now, |open| open.first), last: now, several: open.is_some() }
    }

    /// Returns when to check the batch again, or `None` if it is time to plan. `more_to_come` says that kube-scheduler
    /// has pods that it has yet to try.
    pub fn wait(self, limits: Limits, more_to_come: bool, now: Timestamp) -> Option<Timestamp> {
        let quiet = after(self.last, if self.several { limits.idle } else { SINGLE_POD_WAIT.min(limits.idle) });
        let due = if more_to_come { quiet.max(after(now, SINGLE_POD_WAIT)) } else { quiet };
        Some(due.min(after(self.first, limits.max))).filter(|due| *due > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_pod_hardly_waits_and_a_burst_waits_for_its_end() {
        let limits = Limits { idle: Duration::from_secs(1), max: Duration::from_secs(10) };
        let at = |millis| Timestamp::from_millisecond(millis).unwrap();
        for (arrivals, more_to_come, now, expected) in [
            (&[0][..], false, 0, Some(100)),
            (&[0], false, 100, None),
            (&[0], true, 100, Some(200)),
            (&[0, 50], false, 100, Some(1050)),
            (&[0, 9_500], false, 9_600, Some(10_000)),
            (&[0, 9_900], true, 10_000, None),
        ] {
            let batch = arrivals.iter().fold(None, |open, &arrival| Some(Batch::joined(open, at(arrival)))).unwrap();
            assert_eq!(batch.wait(limits, more_to_come, at(now)), expected.map(at), "{arrivals:?} at {now}");
        }
    }
}
