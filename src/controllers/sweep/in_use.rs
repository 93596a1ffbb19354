//! Whether a cluster still uses an orphaned VM. The sweep does not drain, so it must not delete such a one.

use std::sync::Arc;

use engine::keep::Removal;
use engine::orphans::Use;
use engine::time::between;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::{Error, Key};

use super::Sweep;
use super::orphan::Orphan;
use crate::controllers::{Occupancy, Reach};

impl Sweep {
    /// Those in which the orphan may have a Node. No Machine is left to say which one it joined.
    pub(super) fn clusters_of(&self, orphan: &Orphan) -> Vec<Reach> {
        if orphan.provider_id.is_none() {
            return Vec::new();
        }
        let mut clusters = orphan.roster.clusters_in(&orphan.owner.namespace);
        clusters.push(self.context.reach());
        clusters
    }

    /// Reads live all that [`Self::use_of`] goes by.
    pub(super) async fn catch_up_on_clusters(&self, orphans: &[Orphan]) -> Result<(), Error> {
        let targets = orphans.iter().flat_map(|orphan| self.clusters_of(orphan)).filter_map(|reach| reach.target());
        for target in targets.unique_by(|target| Arc::as_ptr(target).addr()).collect_vec() {
            target.nodes.catch_up().await?;
            target.catch_up_on_volumes().await?;
        }
        Ok(())
    }

    pub(super) fn use_of(&self, orphan: &Orphan) -> Option<Use> {
        let uses = self.clusters_of(orphan).into_iter().filter_map(|reach| self.use_in(reach, orphan));
        uses.min_by_key(|found| matches!(found, Use::UnreadyNode(_)))
    }

    fn use_in(&self, reach: Reach, orphan: &Orphan) -> Option<Use> {
        let target = match reach {
            Reach::Nowhere => return None,
            Reach::Up(target) => target,
            Reach::Down(trouble) => return Some(Use::Unknown(trouble.message)),
            Reach::Connecting => {
                self.memory.lock().list_again_in(super::POLL);
                return Some(Use::Unknown("a cluster is still being connected to".into()));
            }
        };
        let node = target.nodes.of_vm(orphan.provider_id.as_deref(), orphan.node_name.as_deref());
        // A Node that has been deleted is held only by our own finalizer.
        let in_service = node.clone().filter(|node| !node.deleted);
        if let Some(ready) = in_service.as_ref().filter(|node| node.is("Ready")) {
            return Some(Use::ReadyNode(ready.name().into()));
        }
        // Another VM may have the Node of that name by now.
        let name = orphan.node_name.as_deref().filter(|name| target.nodes.get(&Key::global(name)).is_none());
        let volume = Occupancy::of_node(target, node, name, None).and_then(|on| on.kept_volume(Removal::Replacement));
        let unready_since = in_service.map(|node| node.ready_changed().unwrap_or(node.created));
        volume.map(Use::Kept).or(unready_since.map(|since| Use::UnreadyNode(between(since, Timestamp::now()))))
    }
}

/// Why the orphan stays, and how to adopt or remove it.
pub(super) fn advice(orphan: &Orphan, in_use: &Use) -> String {
    let what = &orphan.what;
    let adopt =
        format!("To adopt it, restore the Machine {}, or create it again with that provider ID.", orphan.machine());
    match in_use {
        Use::ReadyNode(node) => format!(
            "{what} is kept, since its Node {node} is Ready. {adopt} To remove it, run: kubectl drain {node} \
             --ignore-daemonsets && kubectl delete node {node} --wait=false"
        ),
        Use::Kept(blocker) => {
            format!("{what} is kept, since {blocker}. {adopt} To remove it, move the data and delete that claim.")
        }
        Use::Unknown(why) => format!("{what} is kept, since it may have a Ready Node: {why}"),
        Use::UnreadyNode(_) => format!("{what} is in no Machine's use"),
    }
}
