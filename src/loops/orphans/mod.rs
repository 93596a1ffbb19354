//! The orphan loop: it sweeps each cloud for what has this installation's marks and belongs to no Machine, and deletes
//! it.
//!
//! It runs only in the leader, whose caches are synced. A new leader judges every orphan anew.

mod in_use;
mod listing;
mod orphan;
mod schedule;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::lifecycle::Trouble;
use engine::orphans::{self, Deletions, JudgedOrphan, Verdict, VmUse};
use engine::time::{after, between};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::ALLOW_SWEEP;
use machinist::cloud::is_node_class;
use machinist::cloud::protocol::Vm;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use self::orphan::Orphan;
use self::schedule::Schedule;
use super::Loop;
use crate::fleet::{Connection, Fleet};

/// How soon a driver is asked again whether it has finished deleting, or a cluster whether it is connected.
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// An orphan, and since when it has been one without a break.
#[derive(Clone)]
struct Known {
    orphan: Orphan,
    /// The monotonic clock keeps a step of the wall clock from ending the grace period.
    since: Instant,
}

pub struct OrphanLoop {
    fleet: Arc<Fleet>,
    reconciler: Reconciler,
    schedule: Mutex<Schedule>,
    /// The orphans of the last sweep, by their ids.
    known: Mutex<HashMap<String, Known>>,
    deletions: Mutex<Deletions<Orphan>>,
}

impl OrphanLoop {
    pub fn new(fleet: &Arc<Fleet>) -> Arc<Self> {
        Arc::new(Self {
            fleet: fleet.clone(),
            reconciler: Reconciler::new("sweep", Duration::ZERO),
            schedule: Mutex::default(),
            known: Mutex::default(),
            deletions: Mutex::default(),
        })
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let now = Timestamp::now();
        if self.schedule.lock().begin_if_due(self.fleet.context.settings.orphans.period, now) {
            self.sweep()
                .await
                .inspect_err(|_| self.schedule.lock().sweep_by(after(Timestamp::now(), RETRY_INTERVAL)))?;
        }
        let pending = self.deletions.lock().pending().cloned().collect_vec();
        let mut poll_at = None;
        for orphan in pending {
            match self.delete(&orphan, Timestamp::now()).await {
                Ok(true) => self.deletions.lock().finish(&orphan.id()),
                Ok(false) => {
                    self.deletions.lock().begin(&orphan.id());
                    poll_at = Some(after(Timestamp::now(), POLL_INTERVAL));
                }
                Err(trouble) => {
                    self.schedule.lock().record_failure(Timestamp::now());
                    self.warn(&orphan, "FailedSweep", &format!("cannot delete {}: {trouble}", orphan.description));
                }
            }
        }
        Ok(Requeue::earliest(poll_at.into_iter().chain([self.schedule.lock().next_sweep()])))
    }

    /// Finds the orphans, decides which of them to delete, and reports the others.
    async fn sweep(&self) -> Result<(), Error> {
        let context = &self.fleet.context;
        let mut permits = context.classes.all();
        permits.retain(|class| class.annotation(ALLOW_SWEEP).is_some());
        let found = self.observe().await?;

        // Listing may take long, and an orphan's age counts from when it was found.
        let now = Timestamp::now();
        let uses = found.iter().map(|orphan| in_use::find(&self.fleet, orphan, now)).collect_vec();
        if found.iter().flat_map(|orphan| in_use::clusters(&self.fleet, orphan)).any(|cluster| cluster.is_connecting())
        {
            self.schedule.lock().sweep_by(after(now, POLL_INTERVAL));
        }
        let ages = self.remember(&found, Instant::now());
        let allowed_in = |namespace: &str| {
            let here = permits.iter().filter(|class| *class.key().namespace == *namespace);
            here.filter_map(|class| class.parsed_annotation(ALLOW_SWEEP)).max().unwrap_or(0)
        };
        let views = found.iter().zip(&uses).zip(ages).map(|((orphan, in_use), age)| orphans::Orphan {
            namespace: orphan.namespace(),
            age,
            allowed: allowed_in(orphan.namespace()),
            in_use: in_use.as_ref(),
        });
        let verdicts = orphans::plan(&views.collect_vec(), context.settings.orphans.policy);

        for ((orphan, &verdict), in_use) in found.iter().zip(&verdicts).zip(&uses) {
            self.report(orphan, verdict, in_use.as_ref(), now);
        }
        self.queue_deletions(&found, &verdicts);
        record_metrics(&verdicts);
        // A permit is for one sweep, and must not lie in wait for the next accident.
        for class in &permits {
            let mut here =
                found.iter().zip(&verdicts).filter(|(orphan, _)| *orphan.namespace() == *class.key().namespace);
            if !here.any(|(orphan, verdict)| orphan.is_unlisted || matches!(verdict, Verdict::Young { .. })) {
                context.classes.remove_annotation(class, ALLOW_SWEEP).await?;
            }
        }
        self.mark_unmanaged_nodes(now).await
    }

    async fn observe(&self) -> Result<Vec<Orphan>, Error> {
        let known = self.known.lock().values().map(|known| known.orphan.clone()).collect_vec();
        let listing = listing::list(&self.fleet, &known).await;
        if listing.has_failed {
            self.schedule.lock().record_failure(Timestamp::now());
        }
        let mut found = listing.orphans;
        // The Machines are read after the listing, so that no VM in it is newer than what we know of them.
        if !found.is_empty() {
            for api in &self.fleet.apis {
                api.machines.catch_up().await?;
            }
            found.retain(|orphan| orphan.claims(&self.fleet).is_orphan());
        }
        in_use::catch_up(&self.fleet, &found).await?;
        Ok(found)
    }

    /// Replaces the known orphans by those `found`, and returns for how long each has been one.
    fn remember(&self, found: &[Orphan], now: Instant) -> Vec<Duration> {
        let mut known = self.known.lock();
        let since = found.iter().map(|orphan| known.get(&orphan.id()).map_or(now, |known| known.since)).collect_vec();
        *known = found
            .iter()
            .zip(&since)
            .map(|(orphan, &since)| (orphan.id(), Known { orphan: orphan.clone(), since }))
            .collect();
        since.into_iter().map(|since| now - since).collect()
    }

    fn queue_deletions(&self, found: &[Orphan], verdicts: &[Verdict]) {
        let judged = found.iter().zip(verdicts).map(|(orphan, &verdict)| JudgedOrphan {
            id: orphan.id(),
            owner: orphan.owner_id(),
            is_listed: !orphan.is_unlisted,
            verdict,
            orphan: orphan.clone(),
        });
        let classes = &self.fleet.context.classes;
        let mut deletions = self.deletions.lock();
        deletions.retain(|orphan| orphan.claims(&self.fleet).is_orphan() && classes.get(&orphan.class).is_some());
        deletions.update(judged);
    }

    fn report(&self, orphan: &Orphan, verdict: Verdict, in_use: Option<&VmUse>, now: Timestamp) {
        let Orphan { description, class, .. } = orphan;
        match (verdict, in_use) {
            (Verdict::Delete, _) | (Verdict::InUse, None) => {}
            (Verdict::InUse, Some(in_use)) => self.warn(orphan, "OrphanInUse", &in_use::advice(orphan, in_use)),
            (Verdict::Young { due_in }, _) => {
                self.schedule.lock().sweep_by(after(now, due_in));
                self.warn(orphan, "OrphanFound", &format!("{description} is in no Machine's use"));
            }
            (Verdict::Report, _) => self.warn(
                orphan,
                "OrphanKept",
                &format!("{description} would be deleted, but for --orphan-report-only"),
            ),
            (Verdict::Refuse { of, here }, _) => {
                let limit = self.fleet.context.settings.orphans.policy.limit;
                let kind = if is_node_class(class) {
                    "nodeclass".into()
                } else {
                    format!("machineclass --namespace {}", class.namespace)
                };
                let message = format!(
                    "{of} orphans are more than --orphan-limit={limit}, so none is deleted. If no Machine was lost by \
                     mistake, run: kubectl annotate {kind} {} {ALLOW_SWEEP}={here}",
                    class.name,
                );
                self.warn(orphan, "SweepRefused", &message);
            }
        }
    }

    fn warn(&self, orphan: &Orphan, reason: &str, message: &str) {
        let context = &self.fleet.context;
        if let Some(class) = context.classes.get(&orphan.class) {
            context.events.warning(&class, reason, message);
        } else {
            warn!(reason, "{message}");
        }
    }

    /// Deletes an orphan, and returns whether there is nothing more to do. Before each request to delete, the VM and
    /// the Machine are read live.
    async fn delete(&self, orphan: &Orphan, now: Timestamp) -> Result<bool, Trouble> {
        let fleet = &self.fleet;
        let driver = fleet.context.classes.driver(&orphan.class).await?;
        // A listing may have left out the VM that some leftovers belong to, and deleting those would take that VM too.
        let is_another_vm = |vm: &Vm| orphan.provider_id.is_none() || vm.owner.as_ref() != Some(&orphan.owner);
        if driver.get(orphan.vm_ref()).await?.is_some_and(|(vm, _)| is_another_vm(&vm)) {
            return Ok(true);
        }
        orphan.api.machines.refresh(&orphan.owner.key()).await?;
        let claims = orphan.claims(fleet);
        if !claims.is_orphan() {
            return Ok(true);
        }
        if !self.deletions.lock().has_begun(&orphan.id()) {
            in_use::catch_up(fleet, std::slice::from_ref(orphan)).await?;
            let in_use = in_use::find(fleet, orphan, now);
            if fleet.context.settings.orphans.policy.wait_for(in_use.as_ref()) != Some(Duration::ZERO) {
                return Ok(true);
            }
        }
        if !driver.delete(orphan.vm_ref(), claims.owner_exists).await?.done {
            return Ok(false);
        }
        for target in in_use::clusters(fleet, orphan).iter().filter_map(Connection::target) {
            if let Some(node) = target.nodes.of_vm(orphan.provider_id.as_deref(), None) {
                target.remove_node(&node, orphan.api.machine_kind.node_finalizer).await?;
            }
        }
        METRICS.orphans_deleted.inc();
        self.warn(orphan, "OrphanDeleted", &format!("Deleted {}", orphan.description));
        Ok(true)
    }

    /// Marks the Nodes that belong to no Machine, where an API has a mark for those.
    async fn mark_unmanaged_nodes(&self, now: Timestamp) -> Result<(), Error> {
        let Fleet { context, apis, .. } = &*self.fleet;
        let Some(target) = &context.target else { return Ok(()) };
        for node in target.nodes.all() {
            let Some(patch) = apis.iter().find_map(|api| api.adapter.unmanaged_node_patch(&node)) else { continue };
            let is_managed = apis.iter().any(|api| {
                // A Machine that is being made, or cannot be read, can be matched only by its name.
                let has_name = |namespace: &String| api.machines.get(&Key::new(namespace, node.name())).is_some();
                !api.machines_on(&node).is_empty() || context.settings.namespaces.iter().any(has_name)
            });
            if !is_managed && between(node.created, now) > context.settings.defaults.creation_timeout {
                target.nodes.patch(&node, patch).await?;
            }
        }
        Ok(())
    }
}

fn record_metrics(verdicts: &[Verdict]) {
    let state_of = |verdict: &Verdict| match verdict {
        Verdict::Young { .. } => Some("young"),
        Verdict::InUse => Some("in-use"),
        Verdict::Report => Some("reported"),
        Verdict::Refuse { .. } => Some("refused"),
        Verdict::Delete => None,
    };
    for state in ["young", "in-use", "reported", "refused"] {
        let count = engine::count(verdicts.iter().filter(|verdict| state_of(verdict) == Some(state)));
        METRICS.orphans.get_or_create(&[("state", state.into())]).set(count.into());
    }
}

#[async_trait::async_trait]
impl Loop for OrphanLoop {
    fn watch(self: Arc<Self>) {
        self.reconciler.trigger(&Key::all());
        let this = self.clone();
        self.fleet.context.classes.subscribe_to_objects(move |old, new| {
            let [old, new] = [&old, &new].map(|class| class.as_ref().and_then(|class| class.annotation(ALLOW_SWEEP)));
            if new.is_some() && new != old {
                this.schedule.lock().sweep_by(Timestamp::MIN);
                this.reconciler.trigger(&Key::all());
            }
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |_| self.clone().reconcile()).await;
    }
}
