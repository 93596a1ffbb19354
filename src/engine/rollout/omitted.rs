//! Decides whether a `replicas` field that has disappeared from an object means zero.
//!
//! Gardener's Go clients leave a zero out. A person leaves the field out of a manifest to hand it to an autoscaler.
//! `managedFields` has no record of who removed a field, but it does show whether an apply can have done so.

use std::time::Duration;

use jiff::Timestamp;

/// `managedFields` has whole seconds, so two applies that are closer than this look like one.
const RESOLUTION: Duration = Duration::from_secs(1);

/// What is known of the last time that a manifest was applied to the object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Apply {
    /// The time of the apply in `managedFields`. An apply that left `replicas` out would have changed that time.
    Dated(Option<Timestamp>),
    /// The last-applied configuration that `kubectl apply` keeps has `replicas`.
    WithReplicas,
    /// The manifest came from a tool that leaves no trace when it only removes a field, such as Helm 3 or `kubectl
    /// replace`.
    Untraceable,
}

#[derive(Clone, Copy, Debug)]
pub struct Omission {
    pub last_apply: Option<Apply>,
    /// The last apply that was seen while the object still had `replicas`, and how long ago it was first seen.
    pub before: Option<(Apply, Duration)>,
    /// An autoscaler has named machines to remove.
    pub names_machines: bool,
}

impl Omission {
    /// Whether the missing `replicas` means zero. In doubt the answer is no, since keeping the size costs only money.
    pub fn means_zero(self) -> bool {
        match self.last_apply {
            None | Some(Apply::WithReplicas) => true,
            Some(Apply::Untraceable) => self.names_machines,
            Some(timestamped) => {
                self.before.is_some_and(|(apply, known_for)| apply == timestamped && known_for >= RESOLUTION)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_missing_size_is_zero_only_if_no_apply_can_have_removed_it() {
        let first = Apply::Dated(Some(at(1)));
        let second = Apply::Dated(Some(at(9)));
        let long = Duration::from_secs(5);
        let brief = Duration::from_millis(500);
        for (last_apply, before, names_machines, zero) in [
            (None, None, false, true),
            (Some(Apply::WithReplicas), None, false, true),
            (Some(second), Some((first, long)), false, false),
            (Some(second), Some((Apply::WithReplicas, long)), true, false),
            (Some(first), Some((first, long)), false, true),
            (Some(first), Some((first, brief)), false, false),
            (Some(first), None, false, false),
            (Some(Apply::Untraceable), Some((Apply::Untraceable, long)), false, false),
            (Some(Apply::Untraceable), None, true, true),
        ] {
            let omission = Omission { last_apply, before, names_machines };
            assert_eq!(omission.means_zero(), zero, "{omission:?}");
        }
    }
}
