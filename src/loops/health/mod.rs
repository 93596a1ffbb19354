//! The health loop: a health check passes a verdict on each of its machines, and the machine's owner carries that out.
//!
//! An API without health checks has its machines judged by their own timeouts, in `loops/machine/remediation.rs`. Both
//! keep to the limits in `fleet::health` and `engine::heal`.

mod examine;
mod remediate;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use machinist::cluster::{Cache, Error, Key, Locks, Lookup, Reconciler, Requeue};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::examine::{Clocks, Examination};
use self::remediate::Remediation;
use super::Loop;
use crate::fleet::health::{HealthCheck, HealthCheckReport, HealthCheckSpec, RemediationStop};
use crate::fleet::machine::Machine;
use crate::fleet::{Affected, ServedApi, stand_back};

/// A reconcile looks at every machine of its cluster, so it must not run for each change.
const MIN_INTERVAL: Duration = Duration::from_millis(250);

/// The loop for the health checks of one API.
pub struct HealthLoop {
    api: Arc<ServedApi>,
    checks: Arc<Cache<dyn HealthCheck>>,
    reconciler: Reconciler,
    /// The checks of one cluster take turns, so that no two of them give up a machine of one pool at once.
    turns: Locks<Key>,
    /// When this manager began to lead.
    started: Mutex<Timestamp>,
    /// When each check's timeouts last began anew, after a halt or a failed read.
    restarted: Mutex<HashMap<Key, Timestamp>>,
}

impl HealthLoop {
    pub fn new(api: &Arc<ServedApi>, checks: &Arc<Cache<dyn HealthCheck>>) -> Arc<Self> {
        Arc::new(Self {
            api: api.clone(),
            checks: checks.clone(),
            reconciler: Reconciler::new("machinehealthcheck", MIN_INTERVAL),
            turns: Locks::default(),
            started: Mutex::default(),
            restarted: Mutex::default(),
        })
    }

    fn trigger_cluster(&self, cluster: Key) {
        for check in self.checks.find(&Lookup::InCluster(cluster)) {
            self.reconciler.trigger(check.key());
        }
    }

    fn trigger_checks_of(&self, machine: &dyn Machine) {
        if let Some(cluster) = machine.cluster() {
            self.trigger_cluster(cluster);
        }
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(check) = self.checks.get(&key).filter(|check| !check.deleted) else {
            self.restarted.lock().remove(&key);
            return Ok(Requeue::OnChange);
        };
        if check.suspension().is_some() {
            return stand_back(&self.checks, &check).await;
        }
        let check = self.checks.amend(&check, check.defaults_patch()).await?;
        let spec = match check.spec() {
            Ok(spec) => spec,
            Err(invalid) => {
                let report = HealthCheckReport { counts: None, stop: Some(RemediationStop::Failed(invalid.into())) };
                return self.write_status(&check, &report).await.map(|()| Requeue::OnChange);
            }
        };

        let _turn = self.turns.lock(&spec.cluster).await;
        let Some(examination) = self.examine_and_confirm(&*check, &spec, Timestamp::now()).await? else {
            return Ok(Requeue::OnChange);
        };
        let (requeue, failure) = match Remediation::new(&self, &*check, &spec, &examination).apply().await {
            Ok(requeue) => (requeue, None),
            Err(error) if error.is_permanent() => (Requeue::Backoff, Some(RemediationStop::Failed(error.into()))),
            Err(error) => return Err(error),
        };
        let report = HealthCheckReport { counts: Some(examination.counts()), stop: examination.stop.or(failure) };
        self.write_status(&check, &report).await.map(|()| requeue)
    }

    /// Returns `None` while a cluster is still being connected to.
    ///
    /// A watch that lags may show the first of many failures as the only one. So if there is something to do about a
    /// machine, the Nodes are read live and the machines examined again.
    async fn examine_and_confirm(
        &self,
        check: &dyn HealthCheck,
        spec: &HealthCheckSpec<'_>,
        now: Timestamp,
    ) -> Result<Option<Examination>, Error> {
        let restart_clocks = |at| self.restarted.lock().insert(check.key().clone(), at);
        let examine = || {
            let restarted = self.restarted.lock().get(check.key()).copied().unwrap_or(Timestamp::MIN);
            let clocks = Clocks { started: *self.started.lock(), restarted: restarted.max(check.last_recovery()) };
            Examination::observe(&self.api, spec, clocks, now)
        };
        let mut examination = examine();
        // When a halt ends, the machines that are still unhealthy get their whole timeout again.
        if spec.limit.is_none() && check.is_halted() && examination.as_ref().is_some_and(|found| found.stop.is_none()) {
            restart_clocks(now);
            examination = examine();
        }
        let Some(examination) = examination else { return Ok(None) };
        if !Remediation::new(self, check, spec, &examination).would_act().await {
            return Ok(Some(examination));
        }
        for target in examination.targets() {
            if let Err(error) = target.nodes.catch_up().await {
                // The read may have taken as long to fail as a rule's whole timeout.
                restart_clocks(Timestamp::now());
                return Err(error);
            }
        }
        self.checks.confirm(check).await?;
        Ok(examine().map(|examination| Examination { is_confirmed: true, ..examination }))
    }

    async fn write_status(&self, check: &Arc<dyn HealthCheck>, report: &HealthCheckReport) -> Result<(), Error> {
        check.status_update(report).apply(&self.checks, check, &self.api.context.events).await.map(drop)
    }
}

#[async_trait::async_trait]
impl Loop for HealthLoop {
    fn watch(self: Arc<Self>) {
        *self.started.lock() = Timestamp::now();
        let this = self.clone();
        self.checks.subscribe(move |change| {
            if change.affects(|check| check.intent()) {
                this.reconciler.trigger(change.latest().key());
            }
        });
        let this = self.clone();
        self.api.machines.subscribe(move |change| this.trigger_checks_of(change.latest()));
        let this = self.clone();
        self.api.affected.subscribe(move |affected| {
            if let Affected::Cluster(cluster) = affected {
                this.trigger_cluster(cluster.clone());
            }
        });
        let health = self.clone();
        self.api.subscribe_to_clusters(move |target| {
            let this = health.clone();
            target.nodes.subscribe(move |change| {
                if change.affects(|node| (node.deleted, &node.provider_id, &node.conditions)) {
                    for machine in change.versions().flat_map(|node| this.api.machines_on(node)) {
                        this.trigger_checks_of(&*machine);
                    }
                }
            });
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_machines = |key: &Key| self.checks.get(key).map_or(0, |check| check.target_count());
        self.reconciler.run_sized(&stop, count_machines, |key| self.clone().reconcile(key)).await;
    }
}
