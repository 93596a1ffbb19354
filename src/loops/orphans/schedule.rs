//! When the clouds are next swept.

use std::time::Duration;

use engine::time::after;
use jiff::Timestamp;

/// The delay of the next sweep after a driver's failure. It doubles for as long as failures go on.
const FIRST_RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Schedule {
    next_sweep: Timestamp,
    /// A driver has failed since the last sweep began.
    has_failed: bool,
    retry: Duration,
}

impl Schedule {
    pub fn next_sweep(&self) -> Timestamp {
        self.next_sweep
    }

    /// Returns whether a sweep is due, and if so sets the next one a `period` from now.
    pub fn begin_if_due(&mut self, period: Duration, now: Timestamp) -> bool {
        let is_due = self.next_sweep <= now;
        if is_due {
            self.next_sweep = after(now, period);
            self.retry = if self.has_failed { self.retry.saturating_mul(2) } else { FIRST_RETRY };
            self.has_failed = false;
        }
        is_due
    }

    /// Brings the next sweep forward to this `moment`, unless it is due sooner.
    pub fn sweep_by(&mut self, moment: Timestamp) {
        self.next_sweep = self.next_sweep.min(moment);
    }

    pub fn record_failure(&mut self, now: Timestamp) {
        self.has_failed = true;
        self.sweep_by(after(now, self.retry));
    }
}
