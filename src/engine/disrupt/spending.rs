//! Which nodes count against a disruption budget.

use std::time::Duration;

use jiff::Timestamp;

use super::{Budget, NodeLimit, PerReason};
use crate::lifecycle::Stage;
use crate::rollout::Portion;
use crate::time::after;

/// One machine of a Provisioner.
#[derive(Clone, Copy, Debug)]
pub struct PoolMachine {
    pub has_registered: bool,
    /// The machine was launched by a command that has not ended.
    pub is_replacement: bool,
    pub is_deleted: bool,
    pub is_in_command: bool,
    pub stage: Stage,
    pub is_kept_for_volume: bool,
}

impl PoolMachine {
    /// Whether the machine counts towards the pool size that a budget is a share of. A replacement that is not yet in
    /// use does not.
    pub fn is_budgeted(self) -> bool {
        self.has_registered && !self.is_replacement
    }

    /// Whether the machine is on its way out for any reason.
    ///
    /// One that is kept for its local volume may stay for ever, and must not use up a budget meanwhile.
    pub fn is_leaving(self) -> bool {
        let is_due = self.is_deleted || self.is_in_command || matches!(self.stage, Stage::Unhealthy | Stage::Failed);
        is_due && !self.is_kept_for_volume
    }
}

/// Returns how many more of a pool's `machines` may begin to leave.
///
/// What a static pool lacks of its `replicas` counts as leaving. Otherwise one that removes first would go on to the next
/// node while the last one's successor is still starting.
pub fn pool_allowance(budget: &Budget, machines: &[PoolMachine], replicas: Option<u32>, now: Timestamp) -> PerReason {
    let budgeted = || machines.iter().filter(|machine| machine.is_budgeted());
    let joined = budgeted().filter(|machine| !machine.stage.needs_token()).count();
    let replicas = replicas.unwrap_or(0) as usize;
    let leaving = budgeted().filter(|machine| machine.is_leaving()).count() + replicas.saturating_sub(joined);
    PerReason::new(|reason| budget.allows(reason, budgeted().count().max(replicas), leaving, now))
}

/// Any Node of the cluster, whoever made it.
#[derive(Clone, Copy, Debug)]
pub struct ClusterNode {
    /// The Node is deleted or cordoned, or its machine is leaving.
    pub is_leaving: bool,
    pub is_ready: bool,
    pub created: Timestamp,
}

/// Returns how many more of the cluster's `nodes` may begin to leave. One that is down past its `startup_time` counts.
pub fn cluster_allowance(limit: Portion, nodes: &[ClusterNode], startup_time: Duration, now: Timestamp) -> usize {
    let is_lost = |node: &&ClusterNode| node.is_leaving || (!node.is_ready && after(node.created, startup_time) < now);
    NodeLimit::always(limit).of(nodes.len()).saturating_sub(nodes.iter().filter(is_lost).count())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn every_machine_that_leaves_spends_its_pools_budget() {
        let running = PoolMachine {
            has_registered: true,
            is_replacement: false,
            is_deleted: false,
            is_in_command: false,
            stage: Stage::Running,
            is_kept_for_volume: false,
        };
        let half = Budget {
            limits: vec![NodeLimit::always(Portion::Percent(50))],
            windows: Vec::new(),
            zone: jiff::tz::TimeZone::UTC,
        };
        // The fifth machine raises the budget from 2 to 3, if it is budgeted.
        for (fifth, expected) in [
            (running, 3),
            (PoolMachine { is_deleted: true, ..running }, 2),
            (PoolMachine { is_in_command: true, ..running }, 2),
            (PoolMachine { stage: Stage::Unhealthy, ..running }, 2),
            (PoolMachine { stage: Stage::Failed, is_kept_for_volume: true, ..running }, 3),
            (PoolMachine { is_replacement: true, ..running }, 2),
            (PoolMachine { has_registered: false, is_deleted: true, ..running }, 2),
        ] {
            assert_eq!(
                pool_allowance(&half, &[running, running, running, running, fifth], None, at(0)),
                PerReason::new(|_| expected),
                "{fifth:?}"
            );
        }
        let starting = PoolMachine { stage: Stage::Joining, ..running };
        let of_static_pool = pool_allowance(&half, &[running, running, running, starting], Some(4), at(0));
        assert_eq!(of_static_pool, PerReason::new(|_| 1));
    }

    #[test]
    fn a_node_that_is_down_spends_the_clusters_budget_unless_it_is_starting() {
        let ready = ClusterNode { is_leaving: false, is_ready: true, created: at(0) };
        for (other, expected) in [
            (ready, 2),
            (ClusterNode { is_leaving: true, ..ready }, 1),
            (ClusterNode { is_ready: false, ..ready }, 1),
            (ClusterNode { is_ready: false, created: at(50), ..ready }, 2),
        ] {
            let allowance = cluster_allowance(Portion::Count(2), &[ready, other], Duration::from_secs(60), at(100));
            assert_eq!(allowance, expected, "{other:?}");
        }
    }
}
