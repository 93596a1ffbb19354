//! Whether a cluster still uses an orphaned VM. A sweep does not drain, so it must not delete such a VM.

use std::sync::Arc;

use engine::keep::Removal;
use engine::orphans::VmUse;
use engine::time::between;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::{Error, Key};

use super::orphan::Orphan;
use crate::fleet::{Connection, Fleet, Occupancy};

/// Returns the clusters in which the orphan may have a Node. No Machine is left to say which one it joined.
pub fn clusters(fleet: &Fleet, orphan: &Orphan) -> Vec<Connection> {
    if orphan.provider_id.is_none() {
        return Vec::new();
    }
    let mut clusters = orphan.api.adapter.workload_clusters(&orphan.owner.namespace);
    clusters.push(fleet.context.connection());
    clusters
}

/// Reads live all that [`find`] goes by.
pub async fn catch_up(fleet: &Fleet, orphans: &[Orphan]) -> Result<(), Error> {
    let targets =
        orphans.iter().flat_map(|orphan| clusters(fleet, orphan)).filter_map(|cluster| cluster.target().cloned());
    for target in targets.unique_by(|target| Arc::as_ptr(target).addr()).collect_vec() {
        target.nodes.catch_up().await?;
        target.catch_up_on_volumes().await?;
    }
    Ok(())
}

/// Returns the strongest use that any cluster has of the orphan.
pub fn find(fleet: &Fleet, orphan: &Orphan, now: Timestamp) -> Option<VmUse> {
    let uses = clusters(fleet, orphan).into_iter().filter_map(|cluster| use_in(cluster, orphan, now));
    uses.min_by_key(|found| matches!(found, VmUse::UnreadyNode(_)))
}

fn use_in(cluster: Connection, orphan: &Orphan, now: Timestamp) -> Option<VmUse> {
    let target = match cluster {
        Connection::NoCluster => return None,
        Connection::Up(target) => target,
        Connection::Down(trouble) => return Some(VmUse::Unknown(trouble.message)),
        Connection::Connecting => return Some(VmUse::Unknown("a cluster is still being connected to".into())),
    };
    let node = target.nodes.of_vm(orphan.provider_id.as_deref(), orphan.node_name.as_deref());
    // A Node that has been deleted is held only by our own finalizer.
    let in_service = node.clone().filter(|node| !node.deleted);
    if let Some(ready) = in_service.as_ref().filter(|node| node.is("Ready")) {
        return Some(VmUse::ReadyNode(ready.name().into()));
    }
    // If a Node of that name exists and is not the orphan's, then volumes that name it are another VM's.
    let name = orphan.node_name.as_deref().filter(|name| target.nodes.get(&Key::global(name)).is_none());
    let volume = Occupancy::of_node(target, node, name, None)
        .and_then(|occupancy| occupancy.blocking_volume(Removal::Replacement));
    let unready_since = in_service.map(|node| node.ready_changed().unwrap_or(node.created));
    volume.map(VmUse::Kept).or(unready_since.map(|since| VmUse::UnreadyNode(between(since, now))))
}

/// Says why the orphan stays, and how to adopt or remove it.
pub fn advice(orphan: &Orphan, in_use: &VmUse) -> String {
    let what = &orphan.description;
    let adopt =
        format!("To adopt it, restore the Machine {}, or create it again with that provider ID.", orphan.owner.key());
    match in_use {
        VmUse::ReadyNode(node) => format!(
            "{what} is kept, since its Node {node} is Ready. {adopt} To remove it, run: kubectl drain {node} \
             --ignore-daemonsets && kubectl delete node {node} --wait=false"
        ),
        VmUse::Kept(blocker) => {
            format!("{what} is kept, since {blocker}. {adopt} To remove it, move the data and delete that claim.")
        }
        VmUse::Unknown(why) => format!("{what} is kept, since it may have a Ready Node: {why}"),
        VmUse::UnreadyNode(_) => format!("{what} is in no Machine's use"),
    }
}
