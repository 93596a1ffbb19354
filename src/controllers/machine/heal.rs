//! Judging a machine's health against that of all the others.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use engine::Reason;
use engine::heal::{self, Member, Tally};
use engine::lifecycle::{self, Health, Note, Stage, Step, Trouble, UnhealthyReason};
use engine::time::between;
use jiff::Timestamp;
use machinist::api::labels;
use machinist::api::removal::BY_NODE_DELETION;
use machinist::cluster::{Error, Key, Requeue, Stored};
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;

use super::pass::Pass;
use super::{MachineKind, MachineLoop, Record, Safeguard, Wishes};

/// How long one count answers for all who ask. No machine is failed on such a count.
const TALLY_LASTS: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Scope {
    Pool(Key),
    Zone(String),
    Fleet,
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pool(pool) => write!(f, "the machines of {}", pool.name),
            Self::Zone(zone) => write!(f, "the machines in zone {zone}"),
            Self::Fleet => write!(f, "all machines"),
        }
    }
}

#[derive(Default)]
pub struct Healer {
    /// When this manager began to lead, or last saw an outage end.
    watched_since: Mutex<Timestamp>,
    /// An API server did not answer about an unhealthy machine.
    interrupted: AtomicBool,
    /// The machines whose Nodes we saw being deleted, while there was no reason to doubt that it was meant.
    bereft: Mutex<HashSet<Key>>,
    tally: Mutex<Option<(Instant, Arc<Tally<Scope>>)>>,
    /// Held from counting until the machine is Failed, so that no two take the same turn.
    turn: AsyncMutex<()>,
}

impl Healer {
    pub fn restart_clocks(&self) {
        *self.watched_since.lock() = Timestamp::now();
        self.bereft.lock().clear();
    }

    pub fn saw_node(&self, machine: &Key, deleted: bool) {
        if deleted {
            self.bereft.lock().insert(machine.clone());
        } else {
            self.forget(machine);
        }
    }

    pub fn forget(&self, machine: &Key) {
        self.bereft.lock().remove(machine);
    }

    pub fn interrupt(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
    }

    /// An outage lasts until the next look that could find it over.
    fn watched_since(&self) -> Timestamp {
        if self.interrupted.swap(false, Ordering::Relaxed) {
            self.restart_clocks();
        }
        *self.watched_since.lock()
    }
}

impl<K: MachineKind> MachineLoop<K> {
    fn unhealthy_reason(&self, machine: &Stored<K>, watched: Option<&str>) -> Option<UnhealthyReason> {
        let (record, target) = (K::record(machine), self.context.target.as_ref()?);
        match target.nodes.of_vm(record.provider_id, record.node_name) {
            Some(node) if node.deleted => Some(UnhealthyReason::NodeDeleted),
            Some(node) => {
                let watched = watched.unwrap_or(&self.context.defaults.node_conditions);
                K::own_ailment(machine, &node).or_else(|| UnhealthyReason::of(|name| node.status_of(name), watched))
            }
            None if self.healer.bereft.lock().contains(machine.key()) => Some(UnhealthyReason::NodeDeleted),
            None => Some(UnhealthyReason::NodeMissing),
        }
    }

    fn scopes(&self, machine: &Stored<K>) -> impl Iterator<Item = Scope> + use<K> {
        let of_node = self.node_of(machine).and_then(|node| node.settings.labels.get(labels::ZONE).cloned());
        let zone = of_node.or_else(|| self.verified_vm(machine)?.node_labels.remove(labels::ZONE));
        [self.safeguard.pool(machine).map(Scope::Pool), zone.map(Scope::Zone), Some(Scope::Fleet)].into_iter().flatten()
    }

    /// By the Nodes rather than the phases, which lag behind them.
    fn count(&self) -> Tally<Scope> {
        let joined = self.machines.all().into_iter().filter(|machine| {
            let stage = K::record(machine).progress.stage;
            !machine.deleted && (stage.is_in_service() || stage.is_ailing())
        });
        let judged = joined.filter_map(|machine| {
            let ails = self.unhealthy_reason(&machine, K::wishes(&machine).ok()?.node_conditions.as_deref()).is_some();
            Some(self.scopes(&machine).map(move |scope| (scope, ails)))
        });
        judged.flatten().collect()
    }

    fn recent_count(&self) -> Arc<Tally<Scope>> {
        let mut last = self.healer.tally.lock();
        last.take_if(|(counted, _)| counted.elapsed() > TALLY_LASTS);
        last.get_or_insert_with(|| (Instant::now(), Arc::new(self.count()))).1.clone()
    }

    fn halt(&self, machine: &Stored<K>, tally: &Tally<Scope>) -> Option<String> {
        let percent = self.context.defaults.unhealthy_percent;
        let scope = self.scopes(machine).find(|scope| tally.halts(scope, percent))?;
        // Its kubelet may yet register again, as the others do.
        self.healer.forget(machine.key());
        Some(heal::halt(scope, percent))
    }
}

impl<K: MachineKind> Pass<'_, K> {
    pub fn health(&self, wishes: &Wishes) -> Health {
        let (parent, record) = (self.parent, K::record(&self.machine));
        let unhealthy = record.progress.stage.is_ailing();
        Health {
            unhealthy_reason: parent.unhealthy_reason(&self.machine, wishes.node_conditions.as_deref()),
            timeout: wishes.health_times_out.then(|| self.health_timeout(wishes)),
            halt: unhealthy.then(|| parent.halt(&self.machine, &parent.recent_count())).flatten(),
            was_halted: record.held_for == Some(Reason::HealingHalted.as_str()),
            watched_since: if unhealthy { parent.healer.watched_since() } else { Timestamp::MIN },
            failed_health_check: record.condemned,
        }
    }

    pub(super) fn health_timeout(&self, wishes: &Wishes) -> Duration {
        wishes.health_timeout.unwrap_or(self.context.defaults.health_timeout)
    }

    /// Fails the machine, or with `retire` deletes it, if the limits allow that now.
    pub async fn condemn(&mut self, wishes: &Wishes, why: String, retire: bool) -> Result<Requeue, Error> {
        let parent = self.parent;
        let _turn = parent.healer.turn.lock().await;
        if !self.has_turn(wishes) {
            self.report(self.progress().stage, &Note::AwaitingTurn(why)).await?;
            return Ok(Requeue::At(self.progress().next_poll(Timestamp::now())));
        }
        // A watch that lags may show the first of many failures as the only one.
        if let Some(target) = &self.context.target {
            target.nodes.catch_up().await?;
        }
        if lifecycle::next(&self.view(wishes), Timestamp::now()) != (Step::Remediate { why: why.clone(), retire }) {
            return Ok(Requeue::NOW);
        }
        if let Some(halt) = parent.halt(&self.machine, &parent.count()) {
            return self.retry(self.progress().stage, Trouble::new(Reason::HealingHalted, halt)).await;
        }
        if retire {
            super::delete(&parent.machines, &self.machine, BY_NODE_DELETION).await?;
            self.context.events.warning(&self.machine, "NodeDeleted", &format!("Deleting the machine: {why}"));
        } else {
            self.report(Stage::Failed, &Note::HealthCheckFailed(why)).await?;
        }
        Ok(Requeue::OnChange)
    }

    fn has_turn(&self, wishes: &Wishes) -> bool {
        let Some((replicas, machines)) = self.parent.safeguard.peers(&self.machine) else { return true };
        let now = Timestamp::now();
        let member = |machine: &Arc<Stored<K>>| {
            let Record { progress, preserved, .. } = K::record(machine);
            let leaving = between(progress.since.filter(|_| !progress.stage.is_in_service()).unwrap_or(now), now);
            match progress.stage {
                _ if machine.deleted => Member::Leaving(leaving),
                Stage::Failed if preserved => Member::Joined,
                Stage::Creating | Stage::Joining => Member::Starting(between(machine.created, now)),
                Stage::Failed | Stage::Draining | Stage::Deleting => Member::Leaving(leaving),
                _ => Member::Joined,
            }
        };
        let creation_timeout = wishes.creation_timeout.unwrap_or(self.context.defaults.creation_timeout);
        let patience = self.health_timeout(wishes).min(heal::patience(creation_timeout));
        heal::has_turn(replicas, 1, &machines.iter().map(member).collect::<Vec<_>>(), patience)
    }
}
