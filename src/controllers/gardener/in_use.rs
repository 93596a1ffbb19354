//! The finalizers that keep a class while a Machine uses it, and a Secret while a class does.

use std::sync::Arc;

use super::Gardener;
use crate::api::gardener::names::{FINALIZER, SECRET_FINALIZER};
use crate::cluster::{Cached, Error, Key, Lookup, Next};

impl Gardener {
    pub(super) async fn reconcile_class(self: Arc<Self>, key: Key) -> Result<Next, Error> {
        let classes = &self.context.classes;
        let exclusive = classes.lock_finalizers().await;
        let Some(class) = classes.cache.get(&key) else { return Ok(Next::OnChange) };
        if self.machines.any(&Lookup::UsesClass(key.clone())) {
            classes.cache.set_finalizer(&class, FINALIZER, !class.deleted || class.has_finalizer(FINALIZER)).await?;
        } else if !self.machines.any(&Lookup::UnreadableIn(key.namespace.clone())) {
            classes.cache.set_finalizer(&class, FINALIZER, false).await?;
        }
        drop(exclusive);

        // A class has no status to say this in.
        if let (Err(trouble), false) = (classes.provider(&key).await, class.deleted) {
            self.context.events.warning(&class, "BadClass", &trouble.message);
        }
        Ok(Next::OnChange)
    }

    pub(super) async fn reconcile_secret(self: Arc<Self>, key: Key) -> Result<Next, Error> {
        let classes = &self.context.classes;
        let _exclusive = classes.lock_finalizers().await;
        let Some(secret) = classes.secrets.get(&key) else { return Ok(Next::OnChange) };
        let used =
            classes.cache.find(&Lookup::UsesSecret(key.clone())).iter().any(|class| classes.may_use(class.key(), &key));
        let may_be_used = classes.cache.any(&Lookup::UnreadableIn(key.namespace.clone()));
        if used && !secret.deleted {
            classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, true).await?;
        } else if !used && !may_be_used {
            classes.secrets.set_finalizer(&secret, SECRET_FINALIZER, false).await?;
        }
        Ok(Next::OnChange)
    }

    pub(super) fn subscribe_in_use(self: &Arc<Self>) {
        let classes = &self.context.classes;
        let this = self.clone();
        classes.subscribe(move |class| this.class_queue.add(class));

        let this = self.clone();
        self.machines.subscribe(move |change| {
            if change.affects(|machine| machine.spec.as_ref().ok().map(|spec| &spec.class)) {
                change.versions().flat_map(Cached::lookups).for_each(|lookup| match lookup {
                    Lookup::UsesClass(class) => this.class_queue.add(&class),
                    Lookup::UnreadableIn(_) => {
                        this.context.classes.cache.all().iter().for_each(|class| this.class_queue.add(class.key()));
                    }
                    _ => {}
                });
            }
        });

        let this = self.clone();
        classes.cache.subscribe(move |change| {
            change.versions().flat_map(Cached::lookups).for_each(|lookup| match lookup {
                Lookup::UsesSecret(secret) => this.secret_queue.add(&secret),
                Lookup::UnreadableIn(_) => {
                    let held =
                        this.context.classes.secrets.all().into_iter().filter(|secret| !secret.finalizers.is_empty());
                    held.for_each(|secret| this.secret_queue.add(&secret.id.key));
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
                this.secret_queue.add(&secret.id.key);
            }
        });
    }
}
