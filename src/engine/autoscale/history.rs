//! The scaling state that a node group must keep. It is stored with the group's size, in the same write.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use crate::time::after;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ScalingHistory {
    pub request: Option<Request>,
    /// The latest backoff. It is kept after it expires, so that the next backoff can double it.
    pub backoff: Option<Backoff>,
    pub last_increase: Option<Timestamp>,
    pub last_removal: Option<Timestamp>,
}

/// The scale-ups whose machines have not all joined yet, added together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Request {
    pub since: Timestamp,
    pub joined_before: u32,
    pub machines: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Backoff {
    pub since: Timestamp,
    pub seconds: u64,
    #[serde(flatten)]
    pub fault: ErrorInfo,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ErrorInfo {
    pub code: String,
    pub message: String,
}

impl ErrorInfo {
    pub const TIMEOUT: &str = "timeout";

    pub fn new(code: &str, message: &str) -> Self {
        const MAX_MESSAGE_LENGTH: usize = 500;
        const MARK: &str = "<truncated>";
        let cut = || [&message[..message.floor_char_boundary(MAX_MESSAGE_LENGTH - MARK.len())], MARK].concat();
        Self { code: code.into(), message: if message.len() > MAX_MESSAGE_LENGTH { cut() } else { message.into() } }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct BackoffPolicy {
    pub initial: Duration,
    pub max: Duration,
    pub reset_after: Duration,
}

impl Backoff {
    pub fn until(&self) -> Timestamp {
        after(self.since, Duration::from_secs(self.seconds))
    }
}

impl ScalingHistory {
    pub fn backing_off(&self, now: Timestamp) -> Option<&Backoff> {
        self.backoff.as_ref().filter(|backoff| now < backoff.until())
    }

    /// Records a failed scale-up by starting a backoff. A backoff that is still running stays as it is.
    pub fn fail(&mut self, fault: ErrorInfo, policy: BackoffPolicy, now: Timestamp) {
        if self.backing_off(now).is_none() {
            let recent = self.backoff.as_ref().filter(|last| now < after(last.since, policy.reset_after));
            let seconds = recent.map_or(policy.initial.as_secs(), |last| last.seconds.saturating_mul(2));
            self.backoff = Some(Backoff { since: now, seconds: seconds.min(policy.max.as_secs()).max(1), fault });
        }
    }

    /// Records a scale-up by `machines`. `joined` is the number of the group's machines that have joined so far.
    pub fn increase(&mut self, machines: u32, joined: u32, now: Timestamp) {
        let request = self.request.get_or_insert(Request { since: now, joined_before: joined, machines: 0 });
        request.machines = request.machines.saturating_add(machines);
        self.last_increase = Some(now);
    }
}

#[cfg(test)]
pub(super) const POLICY: BackoffPolicy = BackoffPolicy {
    initial: Duration::from_mins(5),
    max: Duration::from_mins(30),
    reset_after: Duration::from_hours(3),
};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_backoff_doubles_once_it_is_over_and_is_forgotten_in_the_end() {
        let mut history = ScalingHistory::default();
        for (minute, since, minutes) in [(0, 0, 5), (4, 0, 5), (5, 5, 10), (20, 20, 20), (40, 40, 30), (220, 220, 5)] {
            history.fail(ErrorInfo::new("code", ""), POLICY, at(minute * 60));
            let backoff = history.backing_off(at(minute * 60)).unwrap();
            assert_eq!((backoff.since, backoff.seconds), (at(since * 60), minutes * 60));
        }
    }

    #[test]
    fn a_long_message_is_cut() {
        let message = ErrorInfo::new("", &"é".repeat(300)).message;
        assert!(message.len() == 499 && message.ends_with("é<truncated>"));
    }

    #[test]
    fn the_stored_json_is_stable() {
        let mut history = ScalingHistory { last_removal: Some(at(0)), ..ScalingHistory::default() };
        history.increase(2, 1, at(1));
        history.fail(ErrorInfo::new("timeout", "late"), POLICY, at(2));
        let stored = serde_json::json!({
            "request": {"since": "1970-01-01T00:00:01Z", "joinedBefore": 1, "machines": 2},
            "backoff": {"since": "1970-01-01T00:00:02Z", "seconds": 300, "code": "timeout", "message": "late"},
            "lastIncrease": "1970-01-01T00:00:01Z",
            "lastRemoval": "1970-01-01T00:00:00Z",
        });
        assert_eq!(serde_json::json!(history), stored);
        assert_eq!(serde_json::from_value::<ScalingHistory>(stored).unwrap(), history);
    }
}
