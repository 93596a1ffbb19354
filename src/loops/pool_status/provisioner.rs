//! A Provisioner's own reconcile: it stores its inline class, what it has learned from its Nodes, and its status.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::time::after;
use jiff::Timestamp;
use machinist::api::names;
use machinist::cloud::catalogue::NotReady;
use machinist::cluster::{Cache, Error, Key, Lookup, Reconciler, Requeue};
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::info;

use crate::fleet::ServedApi;
use crate::fleet::pool::{Provisioner, ProvisionerReport, ResolvedPool, observed_allocatable, usage};
use crate::loops::Loop;

/// While a launch has failed lately, the status is written this often, since nothing announces that that has run out.
const FAILURE_POLL_INTERVAL: Duration = Duration::from_secs(10);

pub struct ProvisionerStatusLoop {
    api: Arc<ServedApi>,
    provisioners: Arc<Cache<dyn Provisioner>>,
    reconciler: Reconciler,
}

impl ProvisionerStatusLoop {
    pub fn new(api: &Arc<ServedApi>, provisioners: &Arc<Cache<dyn Provisioner>>) -> Arc<Self> {
        let reconciler = Reconciler::new(api.api.name(), Duration::from_millis(200));
        Arc::new(Self { api: api.clone(), provisioners: provisioners.clone(), reconciler })
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let context = &self.api.context;
        let Some(mut provisioner) = self.provisioners.get(&key) else { return Ok(Requeue::OnChange) };
        if provisioner.suspension().is_some() {
            info!(
                "leaving it to the manager of its class, or of the namespace in its annotation {}",
                names::SERVED_FROM
            );
            return Ok(Requeue::OnChange);
        }
        for record in &provisioner.state().unreadable {
            context.events.warning(&provisioner, Reason::InvalidAnnotation, &record.error.to_string());
        }
        let now = Timestamp::now();
        let mut requeue = Requeue::OnChange;
        let resolved = match provisioner.write_inline_class().await {
            Ok(()) => ResolvedPool::of(&self.api, &*provisioner, now),
            Err(error) if error.is_permanent() => {
                if error.reason() != Reason::InvalidSpec {
                    requeue = Requeue::Backoff;
                }
                Err(NotReady::Broken(error.into()))
            }
            Err(error) => return Err(error),
        };

        let machines = self.api.machines_of_provisioner(&key);
        let mut report = ProvisionerReport {
            ready: None,
            last_launch_failure: None,
            invalid_budget: provisioner.budget().err().filter(|_| provisioner.invalid().is_none()),
            machines: engine::count(machines.iter().filter(|machine| !machine.deleted)),
            usage: usage(&machines),
        };
        match resolved.as_ref().map_err(NotReady::trouble) {
            Ok(resolved) => {
                let observed = observed_allocatable(&*provisioner, &resolved.setup, &machines, now);
                let observed = (!observed.allocatable.is_empty()).then(|| json!(observed).to_string());
                provisioner = self
                    .provisioners
                    .annotate(
                        &provisioner,
                        names::SERVED_FROM,
                        Some(&context.classes.namespace_of(&resolved.catalogue.class)),
                    )
                    .await?;
                provisioner = self.provisioners.annotate(&provisioner, names::OBSERVED, observed.as_deref()).await?;
                report.ready = Some(Ok(()));
                report.last_launch_failure = context.unavailable_offerings.of(&resolved.catalogue, now).last_failure;
            }
            Err(Some(trouble)) => {
                // A Provisioner that now names a class in another manager's namespace is handed over to that manager.
                let class = provisioner.spec().ok().and_then(|spec| spec.class.ok());
                if class.is_some_and(|class| !context.classes.serves(&class)) {
                    provisioner = self.provisioners.annotate(&provisioner, names::SERVED_FROM, None).await?;
                }
                let reason = match trouble.reason {
                    Reason::Unsatisfiable => provisioner.pool_kind().events.unsatisfiable,
                    other => other.as_str(),
                };
                context.events.warning(&provisioner, reason, &trouble.message);
                report.ready = Some(Err(trouble.clone()));
            }
            Err(None) => {}
        }
        if report.last_launch_failure.is_some() {
            requeue = Requeue::At(after(now, FAILURE_POLL_INTERVAL));
        }
        self.provisioners.amend_status(&provisioner, provisioner.status_patch(&report, now)).await.map(|_| requeue)
    }
}

#[async_trait::async_trait]
impl Loop for ProvisionerStatusLoop {
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.provisioners.subscribe(move |change| {
            if change.affects(|provisioner| provisioner.intent()) {
                this.reconciler.trigger(change.latest().key());
            }
        });
        let this = self.clone();
        self.api.machines.subscribe(move |change| {
            for provisioner in change.versions().filter_map(|machine| machine.provisioned()?.provisioner()) {
                this.reconciler.trigger(&provisioner);
            }
        });
        let this = self.clone();
        self.api.context.catalogues.changes.subscribe(move |_| {
            for provisioner in this.provisioners.all() {
                this.reconciler.trigger(provisioner.key());
            }
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_machines = |key: &Key| self.api.machines.count_where(&Lookup::ProvisionedBy(key.name.clone()));
        self.reconciler.run_sized(&stop, count_machines, |key| self.clone().reconcile(key)).await;
    }
}
