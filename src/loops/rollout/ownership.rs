//! What a deployment does with its sets, and a set with its machines: it adopts, releases and deletes them.

use std::sync::Arc;

use futures::future::try_join_all;
use machinist::cluster::{ApiObject, Cache, Error, Key, Lookup, Meta};
use serde_json::json;
use tracing::info;

use crate::fleet::ORPHAN_FINALIZER;
use crate::fleet::deployment::Scalable;

/// Returns the child's parent or, if it has no controller, the parents that would adopt it.
pub fn possible_parents<P: Scalable + ?Sized>(child: &Meta, parents: &Cache<P>) -> Vec<Key> {
    if child.controller().is_some() {
        return parents.controller_key(child).into_iter().collect();
    }
    let mut nearby = parents.find(&Lookup::InNamespace(child.key().namespace.clone()));
    nearby.retain(|parent| parent.selector().is_some_and(|selector| selector.matches(&child.labels)));
    nearby.iter().map(|parent| parent.key().clone()).collect()
}

/// Whether a `parent` whose API releases children would set this `child` free.
pub fn is_unselected(parent: &(impl Scalable + ?Sized), child: &Meta) -> bool {
    !child.deleted && parent.selector().is_some_and(|selector| !selector.matches(&child.labels))
}

/// Adopts the children without a controller that the parent selects. If it `releases`, it also sets free those of its
/// own that it no longer selects.
pub async fn claim<P: Scalable + ?Sized, C: ApiObject + ?Sized>(
    parents: &Cache<P>,
    parent: &P,
    children: &Cache<C>,
    releases: bool,
) -> Result<(), Error> {
    let Some(selector) = parent.selector() else { return Ok(()) };
    let mut changing = children.find(&Lookup::OwnerlessIn(parent.key().namespace.clone()));
    changing.retain(|child| !child.deleted && selector.matches(&child.labels));
    if releases {
        changing.extend(children.find(&parent.children()).into_iter().filter(|child| is_unselected(parent, child)));
    }
    if changing.is_empty() {
        return Ok(());
    }
    // A child that was given to a parent which has just gone would be collected as garbage.
    parents.confirm(parent).await?;
    let patches = changing.iter().map(|child| {
        let is_adopted = child.controller().is_none();
        info!(child = child.name(), "{}", if is_adopted { "adopting" } else { "releasing" });
        // The controller comes first among the owners, since that is where Gardener's autoscaler looks for it.
        let others = child.owners.iter().filter(|owner| *owner.uid != *parent.id.uid).cloned();
        let owners: Vec<_> = is_adopted.then(|| parent.as_controller()).into_iter().chain(others).collect();
        children.patch(child, json!({"metadata": {"ownerReferences": owners}}))
    });
    try_join_all(patches.collect::<Vec<_>>()).await.map(drop)
}

/// Deletes a deleted parent's children, and removes its `finalizer` once they are gone. Returns whether it has done
/// that.
pub async fn delete_children<P: ApiObject + ?Sized, C: ApiObject + ?Sized>(
    parents: &Cache<P>,
    parent: &Arc<P>,
    finalizer: &str,
    children: &Cache<C>,
) -> Result<bool, Error> {
    let mut remaining = children.find(&parent.children());
    if remaining.is_empty() || parent.has_finalizer(ORPHAN_FINALIZER) {
        return parents.set_finalizer(parent, finalizer, false).await.map(|_| true);
    }
    remaining.retain(|child| !child.deleted);
    // Each request names the version that we saw, so a child that was set free meanwhile stays.
    try_join_all(remaining.iter().map(|child| children.delete(child)).collect::<Vec<_>>()).await?;
    Ok(false)
}
