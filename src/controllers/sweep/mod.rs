//! Deleting what a cloud holds for this installation and for no Machine, whichever API that was in.
//!
//! It runs only in the leader, whose caches are synced. A new leader judges every orphan anew.

mod in_use;
mod listing;
mod memory;
mod orphan;
mod strangers;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use engine::lifecycle::Trouble;
use engine::orphans::{self as sweep, Policy, Use, Verdict};
use engine::time::after;
use jiff::Timestamp;
use machinist::api::gardener::names;
use machinist::cloud::ClassDriver;
use machinist::cloud::protocol::Vm;
use machinist::cluster::metrics::METRICS;
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use self::memory::Memory;
use self::orphan::Orphan;
pub use self::orphan::Roster;
use super::{Context, Reach};

/// How soon a driver is asked again whether it has finished deleting.
const POLL: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug)]
pub struct SweepSettings {
    /// Zero for no sweep.
    pub period: Duration,
    pub policy: Policy,
}

pub struct Sweep {
    context: Arc<Context>,
    settings: SweepSettings,
    rosters: Vec<Arc<dyn Roster>>,
    queue: Reconciler,
    memory: Mutex<Memory>,
}

impl Sweep {
    pub fn new(context: Arc<Context>, settings: SweepSettings, rosters: Vec<Arc<dyn Roster>>) -> Arc<Self> {
        Arc::new(Self {
            context,
            settings,
            rosters,
            queue: Reconciler::new("sweep", Duration::ZERO),
            memory: Mutex::default(),
        })
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        if self.rosters.is_empty() || self.settings.period.is_zero() {
            return;
        }
        let (this, all) = (self.clone(), Key::all());
        self.queue.trigger(&all);
        self.context.classes.cache.subscribe(move |change| {
            let allows = change.new.as_ref().is_some_and(|class| class.annotation(names::ALLOW_SWEEP).is_some());
            if allows && change.affects(|class| class.annotation(names::ALLOW_SWEEP)) {
                this.memory.lock().next_listing = Timestamp::MIN;
                this.queue.trigger(&all);
            }
        });
        self.queue.run(stop, |_| self.clone().pass()).await;
    }

    async fn pass(self: Arc<Self>) -> Result<Requeue, Error> {
        if self.memory.lock().begin_listing(self.settings.period) {
            self.survey().await.inspect_err(|_| self.memory.lock().list_again_in(Duration::from_secs(30)))?;
        }
        let (doomed, mut poll) = (self.memory.lock().doomed.clone(), None);
        for (id, orphan) in doomed {
            match self.delete(&orphan).await {
                Ok(true) => {
                    let mut memory = self.memory.lock();
                    memory.doomed.remove(&id);
                    memory.begun.remove(&id);
                }
                Ok(false) => {
                    self.memory.lock().begun.insert(id);
                    poll = Some(after(Timestamp::now(), POLL));
                }
                Err(trouble) => {
                    self.memory.lock().note_failure();
                    self.warn(&orphan, "FailedSweep", &format!("cannot delete {}: {trouble}", orphan.what));
                }
            }
        }
        Ok(Requeue::earliest(poll.into_iter().chain([self.memory.lock().next_listing])))
    }

    /// Decides what is doomed, and says what else there is.
    async fn survey(&self) -> Result<(), Error> {
        let classes = &self.context.classes.cache;
        let mut allowances = classes.all();
        allowances.retain(|class| class.annotation(names::ALLOW_SWEEP).is_some());
        let mut orphans = self.list().await;
        // After the listing, so that no VM in it is newer than what we know of the Machines.
        if !orphans.is_empty() {
            for roster in &self.rosters {
                roster.catch_up().await?;
            }
            orphans.retain(|orphan| orphan.claims().is_orphan());
        }
        self.catch_up_on_clusters(&orphans).await?;
        let uses: Vec<Option<Use>> = orphans.iter().map(|orphan| self.use_of(orphan)).collect();

        let since =
            |orphan: &Orphan| self.memory.lock().seen.get(&orphan.id()).map_or_else(Instant::now, |(since, _)| *since);
        let seen: HashMap<_, _> = orphans.iter().map(|orphan| (orphan.id(), (since(orphan), orphan.clone()))).collect();
        let allowed = |namespace: &str| {
            let here = allowances.iter().filter(|class| *class.key().namespace == *namespace);
            here.filter_map(|class| class.parsed_annotation(names::ALLOW_SWEEP)).max().unwrap_or(0)
        };
        let views: Vec<sweep::Orphan> = orphans
            .iter()
            .zip(&uses)
            .map(|(orphan, in_use)| {
                let (namespace, age) = (orphan.home(), seen[&orphan.id()].0.elapsed());
                sweep::Orphan { namespace, age, allowed: allowed(namespace), in_use: in_use.as_ref() }
            })
            .collect();
        let verdicts = sweep::plan(&views, self.settings.policy);
        let judged = || orphans.iter().zip(verdicts.iter().copied());
        judged().zip(&uses).for_each(|((orphan, verdict), in_use)| self.report(orphan, verdict, in_use.as_ref()));
        let mut doomed = std::mem::take(&mut self.memory.lock().doomed);
        doomed.retain(|_, orphan| orphan.claims().is_orphan() && classes.get(&orphan.class).is_some());
        {
            let mut memory = self.memory.lock();
            (memory.seen, memory.doomed) = (seen, doomed);
            memory.doom(judged());
        }
        for state in ["young", "in-use", "reported", "refused"] {
            let count = verdicts.iter().filter(|verdict| state_of(**verdict) == state).count();
            METRICS.orphans.get_or_create(&[("state", state.into())]).set(count.try_into().unwrap_or(i64::MAX));
        }

        // Leave is for one sweep, and must not wait for the next accident.
        for class in &allowances {
            let waits = |(orphan, verdict): (&Orphan, _)| {
                *orphan.home() == *class.key().namespace
                    && (orphan.unlisted || matches!(verdict, Verdict::Young { .. }))
            };
            if !judged().any(waits) {
                classes.annotate(class, names::ALLOW_SWEEP, None).await?;
            }
        }
        self.disown_nodes().await
    }

    async fn provider(&self, class: &Key) -> Result<ClassDriver, Trouble> {
        self.context.classes.provider(class).await
    }

    fn report(&self, orphan: &Orphan, verdict: Verdict, in_use: Option<&Use>) {
        let Orphan { what, class, .. } = orphan;
        match verdict {
            Verdict::Delete => {}
            Verdict::Young { due_in } => {
                self.memory.lock().list_again_in(due_in);
                self.warn(orphan, "OrphanFound", &format!("{what} is in no Machine's use"));
            }
            Verdict::InUse => {
                in_use.inspect(|in_use| self.warn(orphan, "OrphanInUse", &in_use::advice(orphan, in_use)));
            }
            Verdict::Report => {
                self.warn(orphan, "OrphanKept", &format!("{what} would be deleted, but for --orphan-report-only"));
            }
            Verdict::Refuse { of, here } => {
                let (limit, allow) = (self.settings.policy.limit, names::ALLOW_SWEEP);
                let message = format!(
                    "{of} orphans are more than --orphan-limit={limit}, so none is deleted. If no Machine was lost by \
                     mistake, run: kubectl annotate machineclass --namespace {} {} {allow}={here}",
                    class.namespace, class.name,
                );
                self.warn(orphan, "SweepRefused", &message);
            }
        }
    }

    fn warn(&self, orphan: &Orphan, reason: &str, message: &str) {
        if let Some(class) = self.context.classes.cache.get(&orphan.class) {
            self.context.events.warning(&class, reason, message);
        } else {
            warn!(reason, "{message}");
        }
    }

    /// Whether there is nothing more to do. Each step has a live look at the VM, the Machine and the Node first.
    async fn delete(&self, orphan: &Orphan) -> Result<bool, Trouble> {
        let provider = self.provider(&orphan.class).await?;
        // A listing may have left out the VM that leftovers belong to, and it would go with them.
        let is_other = |vm: &Vm| orphan.provider_id.is_none() || vm.owner.as_ref() != Some(&orphan.owner);
        if provider.get(orphan.vm_ref()).await?.is_some_and(|(vm, _)| is_other(&vm)) {
            return Ok(true);
        }
        orphan.roster.refresh(&orphan.machine()).await?;
        let claims = orphan.claims();
        if !claims.is_orphan() {
            return Ok(true);
        }
        if !self.memory.lock().begun.contains(&orphan.id()) {
            self.catch_up_on_clusters(std::slice::from_ref(orphan)).await?;
            if self.settings.policy.wait_for(self.use_of(orphan).as_ref()) != Some(Duration::ZERO) {
                return Ok(true);
            }
        }
        if !provider.delete(orphan.vm_ref(), claims.owner_exists).await?.done {
            return Ok(false);
        }

        for target in self.clusters_of(orphan).iter().filter_map(Reach::target) {
            if let Some(node) = target.nodes.of_vm(orphan.provider_id.as_deref(), None) {
                target.remove_node(&node, orphan.roster.node_finalizer()).await?;
            }
        }
        METRICS.orphans_deleted.inc();
        self.warn(orphan, "OrphanDeleted", &format!("Deleted {}", orphan.what));
        Ok(true)
    }
}

/// As the metric spells it.
fn state_of(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Young { .. } => "young",
        Verdict::InUse => "in-use",
        Verdict::Report => "reported",
        Verdict::Refuse { .. } => "refused",
        Verdict::Delete => "deleting",
    }
}
