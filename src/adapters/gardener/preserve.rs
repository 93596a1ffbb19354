//! The annotations and the Node condition with which a machine is preserved for debugging.

use std::time::Duration;

use engine::lifecycle::node::NodeSettings;
use engine::lifecycle::preserve::{Preservation, PreserveMode};
use machinist::api::gardener::{Phase, names};
use machinist::api::{GoDuration, Invalid};
use machinist::cluster::kinds::Node;
use serde_json::{Map, Value, json};

use super::{GardenerMachine, in_place};
use crate::fleet::machine::{NodeCondition, Preservable, PreservedDrain};

const CONDITION: &str = "Preserved";
/// machine-controller-manager stores the end of the drain as these words in the condition's message, and so must we.
const DRAINED: &str = "Preserved node drained successfully.";

fn parse_mode(value: &str) -> Option<PreserveMode> {
    match value {
        "" => Some(PreserveMode::Unset),
        "false" => Some(PreserveMode::Never),
        "now" => Some(PreserveMode::Now),
        "when-failed" => Some(PreserveMode::WhenFailed),
        names::AUTO_PRESERVED => Some(PreserveMode::Auto),
        _ => None,
    }
}

impl GardenerMachine {
    /// Returns what the Node asks for, which wins over the Machine. A request that was removed from it is empty.
    ///
    /// Once the Node is gone, its last request stands until the Machine is given another.
    fn node_request<'a>(&'a self, node: Option<&'a Node>) -> Option<&'a str> {
        let last = self.annotation(names::LAST_NODE_PRESERVE).filter(|value| !value.is_empty());
        match node {
            Some(node) => node.annotation(names::PRESERVE).or(last.map(|_| "")),
            None => last.filter(|_| self.annotation(names::PRESERVE).is_none()),
        }
    }

    /// Returns the patch that sets or removes these annotations, unless they are so already.
    fn annotations_patch(&self, wanted: &[(&str, Option<&str>)]) -> Option<Value> {
        let changed = wanted.iter().filter(|(key, value)| self.annotation(key) != *value);
        let annotations: Map<String, Value> = changed.map(|&(key, value)| (key.into(), json!(value))).collect();
        (!annotations.is_empty()).then(|| json!({"metadata": {"annotations": annotations}}))
    }
}

impl Preservable for GardenerMachine {
    fn preservation(&self, node: Option<&Node>) -> Preservation {
        let status = &self.wire.status;
        Preservation {
            mode: match self.node_request(node).filter(|value| !value.is_empty()) {
                Some(value) => parse_mode(value).unwrap_or(PreserveMode::Unclear),
                None => self.annotation(names::PRESERVE).and_then(parse_mode).unwrap_or_default(),
            },
            failed: *status.phase() == Phase::Failed,
            expiry: status.preserved_until().or(self.wire.state.preserved_until),
        }
    }

    fn preserve_timeout(&self) -> Duration {
        let given = self.wire.spec.as_ref().ok().and_then(|spec| spec.machine_preserve_timeout.as_ref());
        GoDuration::unless_zero(given).unwrap_or(self.api.context.settings.defaults.preserve_timeout)
    }

    fn forces_drain(&self) -> bool {
        in_place::forces_drain(self)
    }

    fn copy_request_patch(&self, node: Option<&Node>) -> Result<Option<Value>, Invalid> {
        let of_node = self.node_request(node);
        if let Some(value) = of_node.or(self.annotation(names::PRESERVE)).filter(|value| parse_mode(value).is_none()) {
            return Err(Invalid::new(names::PRESERVE, format!("{value:?} is ignored: use now, when-failed or false")));
        }
        Ok(match of_node {
            None => None,
            Some("") => self.annotations_patch(&[(names::LAST_NODE_PRESERVE, None)]),
            Some(value) => self.annotations_patch(&[(names::PRESERVE, None), (names::LAST_NODE_PRESERVE, Some(value))]),
        })
    }

    fn without_request(&self, node: &NodeSettings) -> NodeSettings {
        let mut settings = node.clone();
        settings.annotations.remove(names::PRESERVE);
        settings
    }

    fn withdraw_patch(&self) -> Option<Value> {
        self.annotations_patch(&[(names::PRESERVE, None), (names::LAST_NODE_PRESERVE, None)])
    }

    fn auto_preserve_patch(&self, preserve: bool) -> Option<Value> {
        self.annotations_patch(&[(names::PRESERVE, preserve.then_some(names::AUTO_PRESERVED))])
    }

    fn is_reported_on(&self, node: &Node) -> bool {
        node.condition(CONDITION).is_some()
    }

    fn is_drained(&self, node: &Node) -> bool {
        let message = node.condition(CONDITION).and_then(|condition| condition.message.as_deref());
        message.is_some_and(|message| message.starts_with(DRAINED))
    }

    fn condition(&self, node: &Node, drain: PreservedDrain) -> Option<NodeCondition> {
        let preservation = self.preservation(Some(node));
        let Some(expiry) = preservation.expiry else {
            return self.is_reported_on(node).then(|| NodeCondition {
                kind: CONDITION,
                status: false,
                reason: "Preservation stopped.",
                message: "Machine is no longer preserved.".into(),
            });
        };
        let until = format!("Machine preserved until {expiry}.");
        let (status, message) = match drain {
            PreservedDrain::NotBlocked => (true, until),
            PreservedDrain::Blocked(wait) => {
                (false, format!("Preserved node could not be drained. {until} Cause: {wait}."))
            }
            PreservedDrain::Done => (true, format!("{DRAINED} {until}")),
        };
        let reason = if preservation.mode == PreserveMode::Auto { "Preserved by MCM." } else { "Preserved by user." };
        Some(NodeCondition { kind: CONDITION, status, reason, message })
    }
}
