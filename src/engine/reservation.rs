//! How long a new node is kept for the pods that it was planned for.

use std::time::Duration;

use jiff::Timestamp;

use super::time::deadline;

/// How long a node that does not become Ready stays reserved. It may need a DaemonSet to become Ready, whose pod the
/// reservation keeps away.
const MAX_WAIT_FOR_READY: Duration = Duration::from_secs(60);

/// Returns when the reservation ends, or `None` if it is over. It lasts while `pods_wait`, and at most for `once_ready`
/// after the node became Ready.
pub fn holds_until(
    once_ready: Duration,
    pods_wait: bool,
    registered: Timestamp,
    ready_since: Option<Timestamp>,
    now: Timestamp,
) -> Option<Timestamp> {
    let latest = deadline(registered, MAX_WAIT_FOR_READY.max(once_ready));
    // `ready_since` is by the kubelet's clock, which may be wrong, so it is bounded on both sides.
    let end = ready_since.map_or(latest, |since| deadline(since.max(registered), once_ready).min(latest));
    if pods_wait && now < end { Some(end) } else { None }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn it_ends_with_the_last_pod_or_soon_after_the_node_is_ready() {
        for (pods_wait, ready_since, now, expected) in [
            (true, None, 110, Some(161)),
            (true, None, 161, None),
            (true, Some(120), 121, Some(126)),
            (true, Some(120), 126, None),
            (false, Some(120), 121, None),
            (true, Some(0), 101, Some(106)),
            (true, Some(9000), 161, None),
        ] {
            assert_eq!(
                holds_until(Duration::from_secs(5), pods_wait, at(100), ready_since.map(at), at(now)),
                expected.map(at),
                "{ready_since:?} at {now}"
            );
        }
    }
}
