//! What a deployment does with its sets, and a set with its machines: adopt, release, and delete when it goes.

use std::sync::Arc;

use futures::future::try_join_all;
use machinist::api::labels::Selector;
use machinist::api::removal;
use machinist::cluster::{Cache, Error, Indexed, Key, Lookup, Stored};
use serde_json::json;
use tracing::info;

use super::revisions::Keys;

/// How an API spells a set or a deployment.
pub trait Parent: Indexed {
    const FINALIZER: &'static str;
    const KEYS: Keys;
    /// Whether a child that stops matching the selector is set free. It is not where labels change in place.
    const RELEASES: bool;

    fn selector(spec: &Self::Spec) -> &Selector;

    fn replicas(spec: &Self::Spec) -> Option<u32>;
}

/// The child's parent or, if it has no controller, those that would adopt it.
pub fn suitors<C: Indexed, P: Parent>(child: &Stored<C>, parents: &Cache<Stored<P>>) -> impl Iterator<Item = Key> {
    let nearby = match child.controller() {
        Some(_) => Vec::new(),
        None => parents.find(&Lookup::InNamespace(child.key().namespace.clone())),
    };
    let selects =
        |parent: &Arc<Stored<P>>| parent.spec.as_ref().is_ok_and(|spec| P::selector(spec).matches(&child.labels));
    nearby.into_iter().filter(selects).map(|parent| parent.key().clone()).chain(child.parent::<P>())
}

/// Whether the child's `P` is being deleted, or gone.
pub fn has_lost_parent<C: Indexed, P: Parent>(child: &Stored<C>, parents: &Cache<Stored<P>>) -> bool {
    let Some((key, owner)) = child.parent::<P>().zip(child.controller()) else { return false };
    parents.get(&key).is_none_or(|parent| parent.deleted || *parent.id.uid != *owner.uid)
}

pub(crate) async fn refresh_parent<C: Indexed, P: Parent>(
    child: &Stored<C>,
    parents: &Cache<Stored<P>>,
) -> Result<(), Error> {
    match child.parent::<P>() {
        Some(key) => parents.refresh(&key).await.map(drop),
        None => Ok(()),
    }
}

/// Whether the machine's set, or else its deployment, lets local volumes go.
pub fn consent<M: Indexed, S: Parent, D: Parent>(
    machine: &Stored<M>,
    sets: &Cache<Stored<S>>,
    deployments: &Cache<Stored<D>>,
) -> Option<bool> {
    let set = sets.get(&machine.parent::<S>()?)?;
    removal::consent(&set.annotations).or_else(|| removal::consent(&deployments.get(&set.parent::<D>()?)?.annotations))
}

/// Adopts the ownerless children that the parent selects, and releases its own that it no longer does.
pub(crate) async fn claim<P: Parent, C: Indexed>(
    parents: &Cache<Stored<P>>,
    parent: &Stored<P>,
    children: &Cache<Stored<C>>,
) -> Result<(), Error> {
    let Ok(selector) = parent.spec.as_ref().map(P::selector) else { return Ok(()) };
    let mut changing = children.find(&Lookup::OwnerlessIn(parent.key().namespace.clone()));
    changing.extend(children.find(&parent.children()));
    changing.retain(|child| !child.deleted && selector.matches(&child.labels) == child.controller().is_none());
    changing.retain(|child| P::RELEASES || child.controller().is_none());
    if changing.is_empty() {
        return Ok(());
    }

    // A child given to a parent that has just gone would be collected as garbage.
    parents.confirm(parent).await?;
    let changes = changing.iter().map(|child| {
        let adopted = child.controller().is_none();
        info!(child = child.name(), "{}", if adopted { "adopting" } else { "releasing" });
        // The controller comes first, which is where Gardener's autoscaler looks.
        let others = child.owners.iter().filter(|owner| *owner.uid != *parent.id.uid).cloned();
        let owners: Vec<_> = adopted.then(|| parent.as_controller()).into_iter().chain(others).collect();
        children.patch(child, json!({"metadata": {"ownerReferences": owners}}))
    });
    try_join_all(changes).await.map(drop)
}

/// Deletes a deleted parent's children, and lets it go once they are gone. Returns whether it has been let go.
pub(crate) async fn dismantle<P: Parent, C: Indexed>(
    parents: &Cache<Stored<P>>,
    parent: &Arc<Stored<P>>,
    children: &Cache<Stored<C>>,
) -> Result<bool, Error> {
    let remaining = children.find(&parent.children());
    // `kubectl delete --cascade=orphan` leaves the children to the garbage collector, which sets them free.
    if remaining.is_empty() || parent.has_finalizer("orphan") {
        return parents.set_finalizer(parent, P::FINALIZER, false).await.map(|_| true);
    }
    // Each delete names the version that we saw, so a child that was set free meanwhile stays.
    try_join_all(remaining.iter().filter(|child| !child.deleted).map(|child| children.delete(child))).await?;
    Ok(false)
}
