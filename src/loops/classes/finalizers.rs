//! The finalizers that keep a class while a Machine uses it, and a Secret while a class does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::api::names::USED_BY;
use machinist::cloud::Classes;
use machinist::cluster::{ApiObject, Cache, Error, Key, Lookup, Meta, Reconciler, Requeue, patch};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::fleet::{Fleet, ServedApi};
use crate::loops::Loop;

pub struct FinalizerLoop {
    fleet: Arc<Fleet>,
    classes: Reconciler,
    secrets: Reconciler,
}

/// Whether the Machines of one API use a class.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Usage {
    Unused,
    /// A Machine cannot be read, and may name the class.
    Possible,
    Certain,
}

fn usage<M: ApiObject + ?Sized>(machines: &Cache<M>, class: &Key) -> Usage {
    // A Machine of a kind without namespaces may name a class in any.
    let unreadable = [class.namespace.clone(), "".into()].map(Lookup::UnreadableIn);
    if machines.any(&Lookup::UsesClass(class.clone())) {
        Usage::Certain
    } else if unreadable.iter().any(|lookup| machines.any(lookup)) {
        Usage::Possible
    } else {
        Usage::Unused
    }
}

impl FinalizerLoop {
    pub fn new(fleet: &Arc<Fleet>) -> Arc<Self> {
        let classes = Reconciler::new("machineclass", Duration::ZERO);
        Arc::new(Self { fleet: fleet.clone(), classes, secrets: Reconciler::new("secret", Duration::ZERO) })
    }

    /// Returns the served APIs other than Gardener's, whose Machines are watched along with the classes whether or not
    /// they are served.
    fn other_apis(&self) -> impl Iterator<Item = &Arc<ServedApi>> {
        self.fleet.apis.iter().filter(|api| api.api != Api::Gardener)
    }

    /// Returns the names of the other APIs whose Machines use the class.
    ///
    /// Another manager may serve an API whose Machines we cannot see, so we change only the entries of our own APIs.
    fn other_users<'a>(&self, class: &'a Meta) -> BTreeSet<&'a str> {
        let mut users: BTreeSet<&str> = class.listed_annotation(USED_BY).collect();
        for api in self.other_apis() {
            match usage(&api.machines, class.key()) {
                Usage::Certain => drop(users.insert(api.api.name())),
                Usage::Unused => drop(users.remove(api.api.name())),
                Usage::Possible => {}
            }
        }
        users
    }

    async fn reconcile_class(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let context = &self.fleet.context;
        let classes = &context.classes;
        let exclusive = classes.lock_finalizers().await;
        let Some(class) = classes.cache.get(&key) else { return Ok(Requeue::OnChange) };
        let others = self.other_users(&class);
        let gardener = usage(&classes.gardener_machines, &key);
        let has_finalizer = class.has_finalizer(Classes::FINALIZER);
        let is_held = if gardener == Usage::Certain || !others.is_empty() {
            // An object that is being deleted takes no new finalizer.
            has_finalizer || !class.deleted
        } else {
            has_finalizer && gardener == Usage::Possible
        };
        let mut patch = patch::finalizer(&class.finalizers, Classes::FINALIZER, is_held);
        let listed = (!others.is_empty()).then(|| others.iter().join(","));
        if listed.as_deref() != class.annotation(USED_BY) {
            patch.get_or_insert_default()["metadata"]["annotations"][USED_BY] = json!(listed);
        }
        classes.cache.amend(&class, patch).await?;
        drop(exclusive);

        // A class has no status, so an event has to say what is wrong with it.
        if let Some(trouble) = classes.driver(&key).await.err().filter(|_| !class.deleted) {
            context.events.warning(&class, Reason::BadClass, &trouble.message);
        }
        Ok(Requeue::OnChange)
    }

    async fn reconcile_secret(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let classes = &self.fleet.context.classes;
        let _exclusive = classes.lock_finalizers().await;
        let Some(secret) = classes.secrets.get(&key) else { return Ok(Requeue::OnChange) };
        let is_used = classes.is_secret_used(&key);
        if is_used && !secret.deleted {
            classes.secrets.set_finalizer(&secret, Classes::SECRET_FINALIZER, true).await?;
        } else if !is_used && !classes.may_secret_be_used(&key) {
            classes.secrets.set_finalizer(&secret, Classes::SECRET_FINALIZER, false).await?;
        }
        Ok(Requeue::OnChange)
    }

    /// `used` says which class a Machine uses, or else that it cannot be read and so may use any.
    fn watch_machines<M: ApiObject + ?Sized>(self: &Arc<Self>, machines: &Cache<M>, used: fn(&M) -> Option<Lookup>) {
        let this = self.clone();
        machines.subscribe(move |change| {
            if !change.affects(used) {
                return;
            }
            for lookup in change.versions().filter_map(used) {
                if let Lookup::UsesClass(class) = lookup {
                    this.classes.trigger(&class);
                } else {
                    for class in this.fleet.context.classes.cache.all() {
                        this.classes.trigger(class.key());
                    }
                }
            }
        });
    }

    fn watch_secrets(self: &Arc<Self>) {
        let classes = &self.fleet.context.classes;
        let this = self.clone();
        classes.subscribe_to_objects(move |old, new| {
            let classes = &this.fleet.context.classes;
            // A class that cannot be read may have named any Secret that has a finalizer.
            let held = || {
                let held = classes.secrets.all().into_iter().filter(|secret| !secret.finalizers.is_empty());
                held.map(|secret| secret.id.key.clone()).collect()
            };
            for secret in old.iter().chain(&new).flat_map(|class| classes.secrets_of(class).unwrap_or_else(held)) {
                this.secrets.trigger(&secret);
            }
        });
        let this = self.clone();
        classes.secrets.subscribe(move |change| {
            let Some(secret) = &change.new else { return };
            let is_used = this.fleet.context.classes.is_secret_used(&secret.id.key);
            // A finalizer that appears on an unused Secret is another manager's, and a fight over it would never end.
            if is_used || (!secret.finalizers.is_empty() && (change.old.is_none() || secret.deleted)) {
                this.secrets.trigger(&secret.id.key);
            }
        });
    }
}

#[async_trait::async_trait]
impl Loop for FinalizerLoop {
    fn watch(self: Arc<Self>) {
        let classes = &self.fleet.context.classes;
        let this = self.clone();
        classes.subscribe(move |class| this.classes.trigger(class));
        self.watch_machines(&classes.gardener_machines, |machine| match &machine.spec {
            Ok(spec) => Some(Lookup::UsesClass(machine.key().sibling(spec.class_name()))),
            Err(_) => Some(Lookup::UnreadableIn(machine.key().namespace.clone())),
        });
        for api in self.other_apis() {
            self.watch_machines(&api.machines, |machine| match machine.invalid() {
                None => machine.class().map(Lookup::UsesClass),
                Some(_) => Some(Lookup::UnreadableIn(machine.key().namespace.clone())),
            });
        }
        self.watch_secrets();
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        tokio::join!(
            self.classes.run(&stop, |key| self.clone().reconcile_class(key)),
            self.secrets.run(&stop, |key| self.clone().reconcile_secret(key)),
        );
    }
}
