//! How long a new node is kept for the pods that it was planned for.
//!
//! A reservation ends on what is seen. A burst is just when a control plane is busy, so the clock is only a backstop.

use std::time::Duration;

use jiff::Timestamp;

use super::time::{after, deadline};

/// A reservation ends once nothing has happened for this long. A node may need a DaemonSet to become Ready, whose pod
/// the reservation keeps away.
const BACKSTOP: Duration = Duration::from_secs(60);

/// A reserved node for which planned pods are still waiting.
#[derive(Clone, Copy, Debug)]
pub struct Reserved {
    pub registered: Timestamp,
    /// Since when the node has been Ready, without the taints that the control plane takes off.
    pub ready_since: Option<Timestamp>,
    /// The node has a taint that an agent is to take off, and the reservation keeps some DaemonSet's pod away.
    pub may_await_daemon: bool,
    /// When kube-scheduler last refused the waiting pod that it has left alone for longest.
    pub all_refused_since: Option<Timestamp>,
    /// When a pod last landed on a node that was reserved for it, be it this node or another.
    pub last_landing: Option<Timestamp>,
}

impl Reserved {
    /// Returns when the reservation ends if nothing more happens. `patience` is the longest that kube-scheduler waits
    /// before it tries a pod again.
    pub fn ends_at(self, patience: Duration) -> Timestamp {
        let backstop = BACKSTOP.max(patience);
        let Some(ready_since) = self.ready_since else { return deadline(self.registered, backstop) };
        if self.may_await_daemon {
            return after(ready_since, patience);
        }
        let last_activity = self.last_landing.map_or(ready_since, |landing| landing.max(ready_since));
        match self.all_refused_since.filter(|refused| *refused > ready_since) {
            Some(refused) => after(last_activity.max(refused), patience),
            None => after(last_activity, backstop),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn it_ends_soon_after_a_refusal_and_outlasts_a_scheduler_that_says_nothing() {
        let ready = Reserved {
            registered: at(100),
            ready_since: Some(at(120)),
            may_await_daemon: false,
            all_refused_since: Some(at(110)),
            last_landing: None,
        };
        for (case, reserved, expected) in [
            ("never Ready", Reserved { ready_since: None, last_landing: Some(at(150)), ..ready }, 161),
            ("a stalled scheduler", ready, 180),
            ("a busy scheduler", Reserved { last_landing: Some(at(170)), ..ready }, 230),
            ("refused again", Reserved { all_refused_since: Some(at(125)), ..ready }, 135),
            (
                "others still land",
                Reserved { all_refused_since: Some(at(125)), last_landing: Some(at(130)), ..ready },
                140,
            ),
            ("an agent is kept away", Reserved { may_await_daemon: true, ..ready }, 130),
        ] {
            assert_eq!(reserved.ends_at(Duration::from_secs(10)), at(expected), "{case}");
        }
    }
}
