//! Simulates the agent that updates a node in place.

use serde_json::{Value, json};

use crate::api::gardener::names;
use crate::cluster::kinds::Node;

/// The Node annotation that makes the Node's update `fail` or `hang`.
const OUTCOME_ANNOTATION: &str = "machinist/sim-update";

/// Returns the patch that the agent would apply to the `node` now, if any.
pub fn next_patch(node: &Node) -> Option<Value> {
    let result = |result: &str, reason: Option<&str>| {
        json!({"metadata": {
            "labels": {names::UPDATE_RESULT: result},
            "annotations": {names::UPDATE_FAILED_REASON: reason},
        }})
    };
    match (node.reason_of(names::IN_PLACE_UPDATE)?, node.annotation(OUTCOME_ANNOTATION)) {
        (names::READY_FOR_UPDATE, _) if node.has_label(names::UPDATE_RESULT) => None,
        (names::READY_FOR_UPDATE, Some("hang")) => None,
        (names::READY_FOR_UPDATE, Some("fail")) => Some(result(names::UPDATE_FAILED, Some("it was told to fail"))),
        (names::READY_FOR_UPDATE, _) => Some(result(names::UPDATE_SUCCESSFUL, None)),
        // Gardener removes this taint once the node's critical pods are back.
        _ if node.has_taint(names::CRITICAL_COMPONENTS_NOT_READY) => {
            let taints = node.stored_taints.iter().filter(|taint| taint.key != names::CRITICAL_COMPONENTS_NOT_READY);
            Some(json!({"spec": {"taints": taints.collect::<Vec<_>>()}}))
        }
        _ => None,
    }
}
