//! The finalizers that keep a class while a Machine uses it, and a Secret while a class does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::api::gardener::MachineClass;
use machinist::api::gardener::names::{FINALIZER, SECRET_FINALIZER, USED_BY};
use machinist::api::{cluster_api, karpenter};
use machinist::cluster::{Cache, Cached, Error, Indexed, Key, Lookup, Reconciler, Requeue, Stored, patch};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::Context;

pub struct InUse {
    context: Arc<Context>,
    /// Beside Gardener's Machines.
    cluster_api: Option<Arc<Cache<Stored<cluster_api::Machine>>>>,
    karpenter: Option<Arc<Cache<Stored<karpenter::Machine>>>>,
    class_queue: Reconciler,
    secret_queue: Reconciler,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Use {
    None,
    /// A Machine cannot be read, and may name the class.
    Possible,
    Certain,
}

fn use_of<K: Indexed>(machines: &Cache<Stored<K>>, class: &Key) -> Use {
    // Karpenter's Machines have no namespace.
    let unreadable = [class.namespace.clone(), "".into()].map(Lookup::UnreadableIn);
    if machines.any(&Lookup::UsesClass(class.clone())) {
        Use::Certain
    } else if unreadable.iter().any(|lookup| machines.any(lookup)) {
        Use::Possible
    } else {
        Use::None
    }
}

impl InUse {
    pub fn new(
        context: Arc<Context>,
        cluster_api: Option<Arc<Cache<Stored<cluster_api::Machine>>>>,
        karpenter: Option<Arc<Cache<Stored<karpenter::Machine>>>>,
    ) -> Arc<Self> {
        let [class_queue, secret_queue] = ["machineclass", "secret"].map(|name| Reconciler::new(name, Duration::ZERO));
        Arc::new(Self { context, cluster_api, karpenter, class_queue, secret_queue })
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        self.subscribe();
        tokio::join!(
            self.class_queue.run(stop, |key| self.clone().reconcile_class(key)),
            self.secret_queue.run(stop, |key| self.clone().reconcile_secret(key)),
        );
    }

    /// The APIs beside Gardener's whose Machines use the class.
    ///
    /// Another manager may serve an API whose Machines we cannot see, so each speaks only for its own.
    fn other_users<'a>(&self, class: &'a Stored<MachineClass>) -> BTreeSet<&'a str> {
        let mut users: BTreeSet<&str> = class.listed_annotation(USED_BY).filter(|name| !name.is_empty()).collect();
        let served = [
            (Api::ClusterApi, self.cluster_api.as_ref().map(|machines| use_of(machines, class.key()))),
            (Api::Provisioner, self.karpenter.as_ref().map(|machines| use_of(machines, class.key()))),
        ];
        for (api, found) in served {
            match found {
                Some(Use::Certain) => _ = users.insert(api.name()),
                Some(Use::None) => _ = users.remove(api.name()),
                Some(Use::Possible) | None => {}
            }
        }
        users
    }

    async fn reconcile_class(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let classes = &self.context.classes;
        let exclusive = classes.lock_finalizers().await;
        let Some(class) = classes.cache.get(&key) else { return Ok(Requeue::OnChange) };
        let others = self.other_users(&class);
        let own = use_of(&classes.machines, &key);
        let is_held = if own == Use::Certain || !others.is_empty() {
            // An object that is being deleted takes no new finalizer.
            !class.deleted || class.has_finalizer(FINALIZER)
        } else {
            own == Use::Possible && class.has_finalizer(FINALIZER)
        };
        let mut patch = patch::finalizer(&class.finalizers, FINALIZER, is_held);
        let listed = Some(others.iter().join(",")).filter(|listed| !listed.is_empty());
        if listed.as_deref() != class.annotation(USED_BY) {
            patch.get_or_insert_default()["metadata"]["annotations"][USED_BY] = json!(listed);
        }
        classes.cache.amend(&class, patch).await?;
        drop(exclusive);

        // A class has no status to say this in.
        if let (Err(trouble), false) = (classes.provider(&key).await, class.deleted) {
            self.context.events.warning(&class, "BadClass", &trouble.message);
        }
        Ok(Requeue::OnChange)
    }

    async fn reconcile_secret(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let classes = &self.context.classes;
        let _exclusive = classes.lock_finalizers().await;
        let Some(secret) = classes.secrets.get(&key) else { return Ok(Requeue::OnChange) };
        let used =
            classes.cache.find(&Lookup::UsesSecret(key.clone())).iter().any(|class| classes.may_use(class.key(), &key));
        let may_be_used = classes.cache.any(&Lookup::UnreadableIn(key.namespace.clone()));
        if used && !secret.deleted {
            classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, true).await?;
        } else if !used && !may_be_used {
            classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, false).await?;
        }
        Ok(Requeue::OnChange)
    }

    fn follow<K: Indexed>(self: &Arc<Self>, machines: &Cache<Stored<K>>) {
        let this = self.clone();
        let uses = |machine: &Stored<K>| {
            machine
                .lookups()
                .into_iter()
                .find(|lookup| matches!(lookup, Lookup::UsesClass(_) | Lookup::UnreadableIn(_)))
        };
        machines.subscribe(move |change| {
            if change.affects(Stored::intent) && change.affects(uses) {
                change.versions().filter_map(uses).for_each(|lookup| match lookup {
                    Lookup::UsesClass(class) => this.class_queue.trigger(&class),
                    _ => {
                        this.context.classes.cache.all().iter().for_each(|class| this.class_queue.trigger(class.key()));
                    }
                });
            }
        });
    }

    fn subscribe(self: &Arc<Self>) {
        let classes = &self.context.classes;
        let this = self.clone();
        classes.subscribe(move |class| this.class_queue.trigger(class));
        self.follow(&classes.machines);
        self.cluster_api.as_ref().inspect(|machines| self.follow(machines));
        self.karpenter.as_ref().inspect(|machines| self.follow(machines));

        let this = self.clone();
        classes.cache.subscribe(move |change| {
            change.versions().flat_map(Cached::lookups).for_each(|lookup| match lookup {
                Lookup::UsesSecret(secret) => this.secret_queue.trigger(&secret),
                Lookup::UnreadableIn(_) => {
                    let held =
                        this.context.classes.secrets.all().into_iter().filter(|secret| !secret.finalizers.is_empty());
                    held.for_each(|secret| this.secret_queue.trigger(&secret.id.key));
                }
                _ => {}
            });
        });

        let this = self.clone();
        classes.secrets.subscribe(move |change| {
            let Some(secret) = &change.new else { return };
            let used = this.context.classes.cache.any(&Lookup::UsesSecret(secret.id.key.clone()));
            // A finalizer that appears later is another manager's, and fighting over it would never end.
            if used || (!secret.finalizers.is_empty() && (change.old.is_none() || secret.deleted)) {
                this.secret_queue.trigger(&secret.id.key);
            }
        });
    }
}
