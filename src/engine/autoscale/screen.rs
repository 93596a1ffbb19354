//! The checks that rule a node out of scale-down before its removal is simulated.

use super::health::NodeState;
use crate::keep::Blocker;

#[derive(Clone, Copy, Debug)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
pub struct Facts<'a> {
    pub enabled: bool,
    pub cluster_is_healthy: bool,
    pub group_is_scalable: bool,
    pub group_has_spare: bool,
    /// Whether the node is annotated `scale-down-disabled`, by the user or by a rollout.
    pub pinned: bool,
    pub blockers: &'a [Blocker],
    pub state: Option<NodeState>,
    pub set_up: bool,
    pub removes_unready: bool,
    pub utilisation: u64,
    pub threshold: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kept {
    Disabled,
    ClusterUnhealthy,
    NotScalable,
    Minimum,
    Pinned,
    Unready,
    Starting,
    Utilised,
    By(Blocker),
}

/// Returns the reason that the node cannot be removed, from the first rule that applies.
pub fn keeps(node: Facts) -> Option<Kept> {
    let is_starting =
        matches!(node.state, Some(NodeState::NotStarted(_))) || (node.state == Some(NodeState::Ready) && !node.set_up);
    let rules = [
        (!node.enabled, Kept::Disabled),
        (!node.cluster_is_healthy, Kept::ClusterUnhealthy),
        (!node.group_is_scalable, Kept::NotScalable),
        (!node.group_has_spare, Kept::Minimum),
        (node.pinned, Kept::Pinned),
        (matches!(node.state, Some(NodeState::Unready { .. })) && !node.removes_unready, Kept::Unready),
        (is_starting, Kept::Starting),
        (node.utilisation > node.threshold, Kept::Utilised),
    ];
    let by_rule = rules.into_iter().find_map(|(applies, kept)| applies.then_some(kept));
    by_rule.or_else(|| node.blockers.first().cloned().map(Kept::By))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_at_the_threshold_passes_unless_a_rule_keeps_it() {
        let idle = Facts {
            enabled: true,
            cluster_is_healthy: true,
            group_is_scalable: true,
            group_has_spare: true,
            pinned: false,
            blockers: &[],
            state: Some(NodeState::Ready),
            set_up: true,
            removes_unready: false,
            utilisation: 5,
            threshold: 5,
        };
        for (node, expected) in [
            (idle, None),
            (Facts { utilisation: 6, ..idle }, Some(Kept::Utilised)),
            (Facts { set_up: false, utilisation: 6, ..idle }, Some(Kept::Starting)),
            (Facts { pinned: true, group_has_spare: false, ..idle }, Some(Kept::Minimum)),
            (Facts { pinned: true, ..idle }, Some(Kept::Pinned)),
            (Facts { cluster_is_healthy: false, ..idle }, Some(Kept::ClusterUnhealthy)),
        ] {
            assert_eq!(keeps(node), expected, "{node:?}");
        }
    }
}
