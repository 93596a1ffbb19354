//! Marking the Nodes that belong to no Machine, which machine-controller-manager does in the same loop.

use engine::time::between;
use jiff::Timestamp;
use machinist::api::gardener::names;
use machinist::cluster::{Error, patch};
use serde_json::json;

use super::Sweep;

impl Sweep {
    /// Gardener's health checks go by this mark, and machine-controller-manager's finalizer would hold such a Node.
    pub(super) async fn disown_nodes(&self) -> Result<(), Error> {
        let Some(target) = self.context.target.as_ref().filter(|_| self.context.gardener.take_over) else {
            return Ok(());
        };
        for node in target.nodes.all() {
            let settled = between(node.created, Timestamp::now()) > self.context.defaults.creation_timeout;
            let release = patch::finalizer(&node.finalizers, names::NODE_FINALIZER, false);
            let is_due = release.is_some() || node.annotation(names::NOT_MANAGED).is_none();
            if settled && is_due && !self.rosters.iter().any(|roster| roster.may_own(&node)) {
                let mut patch = release.unwrap_or_default();
                patch["metadata"]["annotations"] = json!({names::NOT_MANAGED: "1"});
                target.nodes.patch(&node, patch).await?;
            }
        }
        Ok(())
    }
}
