//! What one sweep leaves for the next.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::{Duration, Instant};

use engine::orphans::Verdict;
use engine::time::after;
use jiff::Timestamp;

use super::orphan::Orphan;

/// How soon the sweep looks again after a driver's failure. It doubles while failures go on.
const FIRST_RETRY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Memory {
    pub next_listing: Timestamp,
    /// Since when each has been an orphan without a break.
    pub seen: HashMap<String, (Instant, Orphan)>,
    /// They stay here when no listing has them any more, since their Nodes go last.
    pub doomed: BTreeMap<String, Orphan>,
    /// Those of the doomed that a driver is deleting. The limit no longer stops them.
    pub begun: HashSet<String>,
    /// Whether a driver has failed since the last listing began.
    has_failed: bool,
    retry: Duration,
}

impl Memory {
    /// Whether one is due.
    pub fn begin_listing(&mut self, period: Duration) -> bool {
        let now = Timestamp::now();
        let is_due = self.next_listing <= now;
        if is_due {
            self.next_listing = after(now, period);
            self.retry = if std::mem::take(&mut self.has_failed) { self.retry.saturating_mul(2) } else { FIRST_RETRY };
        }
        is_due
    }

    pub fn list_again_in(&mut self, delay: Duration) {
        self.next_listing = after(Timestamp::now(), delay).min(self.next_listing);
    }

    pub fn note_failure(&mut self) {
        self.has_failed = true;
        self.list_again_in(self.retry);
    }

    pub fn doom<'a>(&mut self, judged: impl Iterator<Item = (&'a Orphan, Verdict)>) {
        let mut spared = Vec::new();
        for (orphan, verdict) in judged.filter(|(orphan, _)| !self.begun.contains(&orphan.id())) {
            if verdict != Verdict::Delete {
                spared.push(&orphan.owner);
            } else if !orphan.unlisted {
                self.doomed.insert(orphan.id(), orphan.clone());
            }
        }
        // A deletion takes all that has the owner's marks.
        self.doomed.retain(|_, orphan| !spared.contains(&&orphan.owner));
        self.begun.retain(|id| self.doomed.contains_key(id));
    }
}
