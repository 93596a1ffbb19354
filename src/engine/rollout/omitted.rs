//! What it means that an object has lost its `replicas`.
//!
//! Gardener's Go clients leave a zero out. A person leaves the field out of a manifest to hand it to an autoscaler.
//! `managedFields` has no record of who removed a field, but it does show whether an apply can have done so.

use std::time::Duration;

use jiff::Timestamp;

/// `managedFields` has whole seconds, so two applies that are closer than this look like one.
const RESOLUTION: Duration = Duration::from_secs(1);

/// The last time that a manifest was laid over the object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Apply {
    /// It may have left `replicas` out, and would then have got a new time.
    Dated(Option<Timestamp>),
    /// The record that `kubectl apply` keeps has `replicas`.
    WithReplicas,
    /// A tool wrote the manifest that leaves no trace when it only removes a field, as Helm 3 and `kubectl replace` do.
    Untraceable,
}

#[derive(Clone, Copy, Debug)]
pub struct Omission {
    pub last_apply: Option<Apply>,
    /// The last apply as it was while the object still had `replicas`, and for how long we have known of that one.
    pub before: Option<(Apply, Duration)>,
    /// An autoscaler has named machines to remove.
    pub names_machines: bool,
}

impl Omission {
    /// In doubt it does not, since a size that is kept costs only money.
    pub fn means_zero(self) -> bool {
        match self.last_apply {
            None | Some(Apply::WithReplicas) => true,
            Some(Apply::Untraceable) => self.names_machines,
            Some(dated) => self.before.is_some_and(|(apply, known_for)| apply == dated && known_for >= RESOLUTION),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_missing_size_is_zero_only_if_no_apply_can_have_removed_it() {
        let (first, second) = (Apply::Dated(Some(at(1))), Apply::Dated(Some(at(9))));
        let (long, brief) = (Duration::from_secs(5), Duration::from_millis(500));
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
