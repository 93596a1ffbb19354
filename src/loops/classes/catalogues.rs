//! Fetching the instance types of each class that a pool has asked about.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::time::after;
use jiff::Timestamp;
use machinist::cloud::catalogue::{Catalogue, NotReady};
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

use crate::fleet::Context;
use crate::loops::Loop;

const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

pub struct CatalogueLoop {
    context: Arc<Context>,
    reconciler: Reconciler,
}

impl CatalogueLoop {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { context: context.clone(), reconciler: Reconciler::new("catalogue", Duration::from_secs(1)) })
    }

    async fn reconcile(self: Arc<Self>, class: Key) -> Result<Requeue, Error> {
        if !self.context.catalogues.begin_fetch(&class) {
            return Ok(Requeue::OnChange);
        }
        let outcome = match self.check(&class).await {
            Ok(()) => self.fetch(&class).await.map_err(NotReady::NoInstanceTypes),
            Err(trouble) => Err(NotReady::Broken(trouble)),
        };
        let requeue =
            if outcome.is_ok() { Requeue::At(after(Timestamp::now(), REFRESH_INTERVAL)) } else { Requeue::Backoff };
        self.context.catalogues.store(&class, outcome);
        Ok(requeue)
    }

    async fn check(&self, class: &Key) -> Result<(), Trouble> {
        if !self.context.settings.serves(&class.namespace) {
            let message = format!(
                "MachineClass {class} is in a namespace that is not served: add --namespace {}",
                class.namespace
            );
            return Err(Trouble::new(Reason::BadClass, message));
        }
        self.context.classes.check(class).await
    }

    async fn fetch(&self, class: &Key) -> Result<Catalogue, Trouble> {
        let classes = &self.context.classes;
        Catalogue::new(classes, class, classes.driver(class).await?.instance_types().await?)
    }
}

#[async_trait::async_trait]
impl Loop for CatalogueLoop {
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.context.catalogues.requests.subscribe(move |class| this.reconciler.trigger(class));
        let context = self.context.clone();
        self.context.classes.subscribe(move |class| context.catalogues.invalidate(class));
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |class| self.clone().reconcile(class)).await;
    }
}
