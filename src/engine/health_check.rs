//! Judges machines by the rules of a health check, for an API in which only a health check replaces unhealthy machines.
//!
//! The limits on healing are those of [`heal`](super::heal), unless the check has its own.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use jiff::Timestamp;

use super::rollout::Portion;
use super::time::deadline;

/// How long a Node must be gone before its machine is remediated: long enough to see whether other Nodes are going too.
const NODE_LOST_GRACE: Duration = Duration::from_secs(5);
/// How long timeouts are held back after the manager starts, so that kubelets can report again if an outage ended the
/// previous manager. A shorter timeout is held back only for its own length.
const MANAGER_START_GRACE: Duration = Duration::from_secs(30);

/// A machine is unhealthy once a `condition` has had this `status` for the `timeout`.
#[derive(Clone, Debug)]
pub struct Rule<'a> {
    pub condition: &'a str,
    pub status: &'a str,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Check<'a> {
    /// The rules for the conditions of the Node, and for those of the machine itself.
    pub rules: Vec<Rule<'a>>,
    pub machine_rules: Vec<Rule<'a>>,
    pub startup_timeout: Option<Duration>,
    /// When this manager began to run health checks.
    pub started: Timestamp,
    /// When an outage, or a halt of remediation, last ended. Every timeout starts again from that time.
    pub restarted: Timestamp,
}

/// A condition's type, its status, and since when it has had that status.
pub type ConditionState<'a> = (&'a str, &'a str, Timestamp);

/// What is known of a machine's Node. Each timestamp says when that state began.
#[derive(Clone, Debug)]
pub enum NodeObservation<'a> {
    NoNodeYet(Timestamp),
    NodeLost(Timestamp),
    Node(Vec<ConditionState<'a>>),
}

#[derive(Clone, Debug)]
pub struct CheckedMachine<'a> {
    /// Whether someone has asked for the machine to be remediated.
    pub requested: bool,
    pub has_failed: bool,
    pub node: NodeObservation<'a>,
    pub conditions: Vec<ConditionState<'a>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Symptom {
    Requested,
    Failure,
    NodeLost,
    NoNode,
    Condition { name: String, status: String },
    MachineCondition { name: String, status: String },
}

/// A symptom, and the time from which it calls for remediation.
pub type Finding = (Symptom, Timestamp);

impl Check<'_> {
    /// Returns the symptom that calls for remediation first, or `None` if the machine is healthy.
    pub fn examine(&self, machine: &CheckedMachine) -> Option<Finding> {
        let due = |since: Timestamp, timeout: Duration| {
            deadline(since.max(self.restarted), timeout).max(deadline(self.started, timeout.min(MANAGER_START_GRACE)))
        };
        let first_broken = |rules: &[Rule], conditions: &[ConditionState], symptom: fn(String, String) -> Symptom| {
            let broken = rules.iter().filter_map(|rule| {
                let (name, status, since) =
                    conditions.iter().find(|(name, status, _)| (*name, *status) == (rule.condition, rule.status))?;
                Some((symptom((*name).into(), (*status).into()), due(*since, rule.timeout)))
            });
            broken.min_by_key(|(_, due)| *due)
        };
        let of_node = match &machine.node {
            _ if machine.requested => Some((Symptom::Requested, Timestamp::MIN)),
            _ if machine.has_failed => Some((Symptom::Failure, Timestamp::MIN)),
            NodeObservation::NodeLost(since) => Some((Symptom::NodeLost, due(*since, NODE_LOST_GRACE))),
            NodeObservation::NoNodeYet(since) => {
                Some((Symptom::NoNode, self.startup_timeout.map_or(Timestamp::MAX, |timeout| due(*since, timeout))))
            }
            NodeObservation::Node(conditions) => {
                first_broken(&self.rules, conditions, |name, status| Symptom::Condition { name, status })
            }
        };
        let of_machine = first_broken(&self.machine_rules, &machine.conditions, |name, status| {
            Symptom::MachineCondition { name, status }
        });
        of_node.into_iter().chain(of_machine).min_by_key(|(_, due)| *due)
    }
}

impl Symptom {
    /// Whether many machines may show this symptom for one outside cause, such as a network outage.
    pub fn may_be_shared(&self) -> bool {
        matches!(self, Self::NodeLost | Self::Condition { .. } | Self::MachineCondition { .. })
    }
}

impl fmt::Display for Symptom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Requested => write!(f, "remediation was asked for"),
            Self::Failure => write!(f, "the machine has failed"),
            Self::NodeLost => write!(f, "its Node is gone"),
            Self::NoNode => write!(f, "it has got no Node in time"),
            Self::Condition { name, status } => write!(f, "its Node's condition {name} has been {status} for too long"),
            Self::MachineCondition { name, status } => write!(f, "its condition {name} has been {status} for too long"),
        }
    }
}

/// A health check's own limit: remediation goes on only while the number of unhealthy machines is within it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Limit {
    Max(Portion),
    Range(RangeInclusive<u32>),
}

impl Limit {
    /// Returns how many more machines may become unhealthy, or `None` if the limit stops remediation.
    pub fn room(&self, unhealthy: u32, total: u32) -> Option<u32> {
        match self {
            Self::Max(max) => max.of(total, u64::div_euclid).checked_sub(unhealthy),
            Self::Range(range) => range.contains(&unhealthy).then(|| range.end() - unhealthy),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    #[test]
    fn a_symptom_is_fatal_only_after_a_whole_timeout_that_was_watched() {
        let rule = |status, seconds| Rule { condition: "Ready", status, timeout: Duration::from_secs(seconds) };
        let rules = vec![rule("False", 300), rule("Unknown", 10)];
        let startup_timeout = Some(Duration::from_secs(600));
        let check = Check { rules, machine_rules: Vec::new(), startup_timeout, started: at(0), restarted: at(0) };
        let node = |status| NodeObservation::Node(vec![("Other", "False", at(0)), ("Ready", status, at(100))]);
        for (observation, check, due) in [
            (node("True"), &check, None),
            (node("False"), &check, Some(at(401))),
            (node("False"), &Check { restarted: at(1000), ..check.clone() }, Some(at(1301))),
            (node("False"), &Check { started: at(1000), ..check.clone() }, Some(at(1031))),
            (node("Unknown"), &Check { started: at(1000), ..check.clone() }, Some(at(1011))),
            (NodeObservation::NodeLost(at(100)), &check, Some(at(106))),
            (NodeObservation::NoNodeYet(at(100)), &check, Some(at(701))),
            (
                NodeObservation::NoNodeYet(at(100)),
                &Check { startup_timeout: None, ..check.clone() },
                Some(Timestamp::MAX),
            ),
        ] {
            let machine =
                CheckedMachine { requested: false, has_failed: false, node: observation, conditions: Vec::new() };
            assert_eq!(check.examine(&machine).map(|(_, due)| due), due, "{machine:?}");
            assert_eq!(
                check.examine(&CheckedMachine { has_failed: true, ..machine }),
                Some((Symptom::Failure, Timestamp::MIN))
            );
        }
    }

    #[test]
    fn the_symptom_that_is_due_first_wins_whether_it_is_the_nodes_or_the_machines() {
        let rule = |condition, seconds| Rule { condition, status: "False", timeout: Duration::from_secs(seconds) };
        let check = Check {
            rules: vec![rule("Ready", 100)],
            machine_rules: vec![rule("Agent", 50)],
            startup_timeout: None,
            started: at(0),
            restarted: at(0),
        };
        let of_node = Symptom::Condition { name: "Ready".into(), status: "False".into() };
        let of_machine = Symptom::MachineCondition { name: "Agent".into(), status: "False".into() };
        for (ready, agent, agent_since, expected) in [
            ("True", "True", 0, None),
            ("True", "False", 0, Some((of_machine.clone(), at(51)))),
            ("False", "False", 0, Some((of_machine, at(51)))),
            ("False", "False", 90, Some((of_node, at(101)))),
        ] {
            let node = NodeObservation::Node(vec![("Ready", ready, at(0)), ("Agent", "False", at(0))]);
            let conditions = vec![("Agent", agent, at(agent_since)), ("Ready", "False", at(0))];
            let machine = CheckedMachine { requested: false, has_failed: false, node, conditions };
            assert_eq!(check.examine(&machine), expected, "{machine:?}");
        }
    }

    #[test]
    fn a_limit_rounds_down_and_a_range_has_two_ends() {
        for (limit, unhealthy, room) in [
            (Limit::Max(Portion::Percent(40)), 2, Some(0)),
            (Limit::Max(Portion::Percent(40)), 3, None),
            (Limit::Max(Portion::Count(5)), 1, Some(4)),
            (Limit::Range(2..=3), 1, None),
            (Limit::Range(2..=3), 2, Some(1)),
            (Limit::Range(2..=3), 4, None),
        ] {
            assert_eq!(limit.room(unhealthy, 6), room, "{limit:?} {unhealthy}");
        }
    }
}
