//! Says which change triggers which reconcile.

use std::sync::Arc;

use machinist::api::extensions::names::SECRET_FINALIZER;
use machinist::api::extensions::{ControlPlane, Infrastructure, Worker};
use machinist::cluster::{Cached, Change, Lookup};

use super::{Controller, Extension, Extensions};
use crate::adapters::extensions::credentials_secret;

pub fn subscribe(extensions: &Arc<Extensions>) {
    watch_infrastructure_statuses(extensions);
    watch_what_workers_make(extensions);
    watch_held_secrets(extensions);
    watch_kind::<Infrastructure>(extensions);
    watch_kind::<ControlPlane>(extensions);
    watch_kind::<Worker>(extensions);
}

/// An object is reconciled when it changes, when its Cluster does, and when a Secret that it reads or writes does.
fn watch_kind<K: Extension>(extensions: &Arc<Extensions>) {
    let this = extensions.clone();
    K::controller(extensions).cache.subscribe(move |change| {
        if !change.affects(|object| object.intent()) {
            return;
        }
        K::controller(&this).reconciler.trigger(change.latest().key());
        // The object may no longer need the credentials that it had.
        if let Some(secret) = change.old.as_deref().and_then(credentials_secret) {
            this.credentials.trigger(&secret);
        }
    });

    let this = extensions.clone();
    extensions.clusters.subscribe(move |change| {
        let namespace = change.latest().id.key.name.clone();
        trigger_all(K::controller(&this), &Lookup::InNamespace(namespace.into()));
    });

    let this = extensions.clone();
    extensions.context.classes.secrets.subscribe(move |change| {
        trigger_all(K::controller(&this), &Lookup::UsesSecret(change.latest().id.key.clone()));
        trigger_owner(K::controller(&this), change);
    });
}

/// The ControlPlanes and Workers of a namespace build on the `providerStatus` of its Infrastructure.
fn watch_infrastructure_statuses(extensions: &Arc<Extensions>) {
    let this = extensions.clone();
    extensions.infrastructures.cache.subscribe(move |change| {
        if change.affects(|infrastructure| &infrastructure.status.provider_status) {
            let neighbours = Lookup::InNamespace(change.latest().key().namespace.clone());
            trigger_all(&this.control_planes, &neighbours);
            trigger_all(&this.workers, &neighbours);
        }
    });
}

fn watch_what_workers_make(extensions: &Arc<Extensions>) {
    let this = extensions.clone();
    extensions.deployments.subscribe(move |change| trigger_owner(&this.workers, change));
    let this = extensions.clone();
    extensions.context.classes.cache.subscribe(move |change| trigger_owner(&this.workers, change));
}

/// A Secret with our finalizer is checked when it is first seen and while it is being deleted. A finalizer that appears
/// in between may be another manager's, and a fight over it would never end.
fn watch_held_secrets(extensions: &Arc<Extensions>) {
    let this = extensions.clone();
    extensions.context.classes.secrets.subscribe(move |change| {
        if let Some(secret) = &change.new
            && secret.has_finalizer(SECRET_FINALIZER)
            && (change.old.is_none() || secret.deleted)
        {
            this.credentials.trigger(&secret.id.key);
        }
    });
}

fn trigger_all<K: Extension>(controller: &Controller<K>, lookup: &Lookup) {
    for object in controller.cache.find(lookup) {
        controller.reconciler.trigger(object.key());
    }
}

/// Triggers the `K` that the changed object was made for, if there is one.
fn trigger_owner<K: Extension, T: Cached>(controller: &Controller<K>, change: &Change<T>) {
    for lookup in change.versions().flat_map(Cached::lookups) {
        if let Lookup::MadeFor(owner) = lookup
            && let Some((kind, name)) = owner.name.split_once('/')
            && kind == K::kind(&())
        {
            controller.reconciler.trigger(&owner.sibling(name));
        }
    }
}
