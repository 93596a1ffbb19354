//! When a login that has failed may be tried again.

use std::time::Duration;

/// How long a login that Keystone did not answer is remembered.
pub(super) const FAILURE_TTL: Duration = Duration::from_millis(500);
/// The wait before the only retry of a refused password. That retry is for a Secret that got the new password just
/// before Keystone did.
const PASSWORD_RETRY_DELAY: Duration = Duration::from_mins(1);
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(10);
const MAX_RETRY_DELAY: Duration = Duration::from_mins(5);

/// Returns how long to wait after so many `refusals` in a row, or `None` if there must be no further attempt.
///
/// Keystone counts wrong passwords until one is right, however far apart they are, so no backoff would keep it from
/// locking the user out in the end.
pub(super) fn retry_delay(may_lock_out: bool, refusals: u32) -> Option<Duration> {
    if may_lock_out {
        return (refusals < 2).then_some(PASSWORD_RETRY_DELAY);
    }
    Some(FIRST_RETRY_DELAY.saturating_mul(2u32.saturating_pow(refusals.saturating_sub(1))).min(MAX_RETRY_DELAY))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_is_tried_twice_and_an_application_credential_ever_more_seldom() {
        let delays = |may_lock_out| {
            [1, 2, 3, 99].map(|refusals| retry_delay(may_lock_out, refusals).map(|delay| delay.as_secs()))
        };
        assert_eq!(delays(true), [Some(60), None, None, None]);
        assert_eq!(delays(false), [Some(10), Some(20), Some(40), Some(300)]);
    }
}
