//! A NodeClass's own reconcile: its finalizer, and the status that shows what its driver offers.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use machinist::api::names::NODE_CLASS_FINALIZER;
use machinist::cloud::catalogue::NotReady;
use machinist::cluster::{Cache, Error, Key, Lookup, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

use crate::fleet::ServedApi;
use crate::fleet::pool::NodeClass;
use crate::loops::Loop;

pub struct NodeClassLoop {
    api: Arc<ServedApi>,
    classes: Arc<Cache<dyn NodeClass>>,
    reconciler: Reconciler,
}

impl NodeClassLoop {
    pub fn new(api: &Arc<ServedApi>, classes: &Arc<Cache<dyn NodeClass>>) -> Arc<Self> {
        let reconciler = Reconciler::new("nodeclass", Duration::from_millis(200));
        Arc::new(Self { api: api.clone(), classes: classes.clone(), reconciler })
    }

    fn is_used(&self, class: &Key) -> bool {
        self.api.machines.any(&Lookup::UsesNodeClass(class.name.clone()))
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let context = &self.api.context;
        let Some(mut class) = self.classes.get(&key) else { return Ok(Requeue::OnChange) };
        let is_used = self.is_used(&key);
        // An object that is being deleted takes no new finalizer.
        if !(is_used && class.deleted) {
            class = self.classes.set_finalizer(&class, NODE_CLASS_FINALIZER, is_used).await?;
        }
        if class.deleted {
            if is_used {
                context.events.warning(&class, "WaitingOnNodeClaimTermination", "It stays while a NodeClaim uses it");
            }
            return Ok(Requeue::OnChange);
        }

        let catalogue = match class.vm_class() {
            // Another manager serves the class's namespace, and has written the status already.
            Ok(key) if !context.classes.serves(&key) && class.readiness().is_some() => {
                return Ok(Requeue::OnChange);
            }
            // After an edit to an unserved namespace, the cached catalogue would leave the class Ready for good.
            Ok(key) => (context.classes.require_served(&key).map_err(NotReady::Broken))
                .and_then(|()| context.catalogues.get(&key, Timestamp::now())),
            Err(invalid) => Err(invalid.clone().into()),
        };
        let patch = match catalogue.as_deref().map_err(NotReady::trouble) {
            Ok(catalogue) => class.status_patch(Ok(catalogue)),
            Err(trouble) => trouble.and_then(|trouble| class.status_patch(Err(trouble))),
        };
        self.classes.amend_status(&class, patch).await.map(|_| Requeue::OnChange)
    }

    fn trigger_where(&self, is_due: impl Fn(&dyn NodeClass) -> bool) {
        for class in self.classes.all().iter().filter(|class| is_due(&***class)) {
            self.reconciler.trigger(class.key());
        }
    }
}

#[async_trait::async_trait]
impl Loop for NodeClassLoop {
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.classes.subscribe(move |change| {
            if change.affects(|class| class.intent()) {
                this.reconciler.trigger(change.latest().key());
            }
        });
        let this = self.clone();
        self.api.machines.subscribe(move |change| {
            if change.affects(|machine| machine.generation) {
                this.trigger_where(|class| this.is_used(class.key()) != class.has_finalizer(NODE_CLASS_FINALIZER));
            }
        });
        let this = self.clone();
        self.api.context.catalogues.changes.subscribe(move |changed| {
            this.trigger_where(|class| class.vm_class().as_ref() == Ok(changed));
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |key| self.clone().reconcile(key)).await;
    }
}
