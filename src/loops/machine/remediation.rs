//! Giving up an unhealthy machine whose API has no health checks, within the limits of `fleet::health`.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use engine::Reason;
use engine::heal::{self, Tally};
use engine::lifecycle::{self, Health, Note, Stage, Step, Trouble, UnhealthyReason};
use jiff::Timestamp;
use machinist::api::labels::ZONE;
use machinist::api::state::DeletedBy;
use machinist::cluster::{Error, Key, Requeue};
use parking_lot::Mutex;
use tokio::sync::Mutex as AsyncMutex;

use super::observe;
use super::pass::Pass;
use crate::fleet::ServedApi;
use crate::fleet::health::{FailureDomain, Peers};
use crate::fleet::machine::Machine;

/// For this long, one count of the unhealthy machines answers for all. No machine is given up on such an old count.
const TALLY_TTL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Remediator {
    /// When this manager began to lead, or last saw an outage of an API server end.
    watched_since: Mutex<Timestamp>,
    /// An API server has failed to answer about an unhealthy machine.
    has_outage: AtomicBool,
    /// The machines whose Nodes we saw being deleted, as long as nothing casts doubt on whether that was meant.
    with_deleted_node: Mutex<HashSet<Key>>,
    last_tally: Mutex<Option<(Instant, Arc<Tally<FailureDomain>>)>>,
    /// This is held from counting until a machine is given up, so that no two machines take the same turn.
    turn: AsyncMutex<()>,
}

impl Remediator {
    pub fn restart_clocks(&self, now: Timestamp) {
        *self.watched_since.lock() = now;
        self.with_deleted_node.lock().clear();
    }

    pub fn record_node_deletion(&self, machine: &Key) {
        self.with_deleted_node.lock().insert(machine.clone());
    }

    pub fn forget(&self, machine: &Key) {
        self.with_deleted_node.lock().remove(machine);
    }

    pub fn record_outage(&self) {
        self.has_outage.store(true, Ordering::Relaxed);
    }

    /// An outage counts as lasting until the next reconcile of an unhealthy machine, which is when this is called.
    fn watched_since(&self, now: Timestamp) -> Timestamp {
        if self.has_outage.swap(false, Ordering::Relaxed) {
            self.restart_clocks(now);
        }
        *self.watched_since.lock()
    }

    /// The `conditions` are the machine's own list of those that must be False.
    fn unhealthy_reason(
        &self,
        api: &ServedApi,
        machine: &dyn Machine,
        conditions: Option<&str>,
    ) -> Option<UnhealthyReason> {
        let observed = machine.observed();
        match api.context.target.as_ref()?.nodes.of_vm(observed.provider_id, observed.node_name) {
            Some(node) if node.deleted => Some(UnhealthyReason::NodeDeleted),
            Some(node) => {
                let conditions = conditions.unwrap_or(&api.context.settings.defaults.node_conditions);
                machine.unhealthy_reason(&node).or_else(|| UnhealthyReason::of(|name| node.status_of(name), conditions))
            }
            None if self.with_deleted_node.lock().contains(machine.key()) => Some(UnhealthyReason::NodeDeleted),
            None => Some(UnhealthyReason::NodeMissing),
        }
    }

    /// Counts by the Nodes, since the machines' phases lag behind them.
    fn tally(&self, api: &ServedApi) -> Tally<FailureDomain> {
        let joined = api.machines.all().into_iter().filter(|machine| {
            let stage = machine.observed().progress.stage;
            !machine.deleted && (stage.is_in_service() || stage.is_unhealthy())
        });
        let by_domain = joined.filter_map(|machine| {
            let conditions = machine.desired().ok()?.node_conditions;
            let is_unhealthy = self.unhealthy_reason(api, &*machine, conditions.as_deref()).is_some();
            Some(failure_domains(api, &*machine).map(move |domain| (domain, is_unhealthy)))
        });
        by_domain.flatten().collect()
    }

    fn recent_tally(&self, api: &ServedApi) -> Arc<Tally<FailureDomain>> {
        let mut last = self.last_tally.lock();
        last.take_if(|(counted, _)| counted.elapsed() > TALLY_TTL);
        last.get_or_insert_with(|| (Instant::now(), Arc::new(self.tally(api)))).1.clone()
    }

    /// Returns why the machine may not be healed now, if too many machines near it are unhealthy too.
    fn halt(&self, api: &ServedApi, machine: &dyn Machine, tally: &Tally<FailureDomain>) -> Option<String> {
        let percent = api.context.settings.defaults.unhealthy_percent;
        let domain = failure_domains(api, machine).find(|domain| tally.halts(domain, percent))?;
        // When many Nodes are deleted at once, their kubelets may well register again.
        self.forget(machine.key());
        Some(heal::halt_message(domain, percent))
    }
}

fn failure_domains(api: &ServedApi, machine: &dyn Machine) -> impl Iterator<Item = FailureDomain> + use<> {
    let of_node = machine.node().and_then(|node| node.settings.labels.get(ZONE).cloned());
    let zone =
        of_node.or_else(|| machine.verified_vm(&api.context.settings.installation)?.node_labels.get(ZONE).cloned());
    [api.pool_key(machine).map(FailureDomain::Pool), zone.map(FailureDomain::Zone), Some(FailureDomain::Fleet)]
        .into_iter()
        .flatten()
}

pub fn health(pass: &Pass) -> Health {
    let remediator = &pass.machine_loop.remediator;
    let machine = &*pass.machine;
    let observed = machine.observed();
    let mut health = Health {
        unhealthy_reason: remediator.unhealthy_reason(pass.api, machine, pass.desired.node_conditions.as_deref()),
        timeout: health_timeout(pass),
        halt: None,
        was_halted: observed.is_held_for(Reason::HealingHalted),
        watched_since: Timestamp::MIN,
        failed_health_check: observed.failed_health_check,
    };
    if observed.progress.stage.is_unhealthy() {
        health.halt = remediator.halt(pass.api, machine, &remediator.recent_tally(pass.api));
        health.watched_since = remediator.watched_since(pass.now);
    }
    health
}

pub fn health_timeout(pass: &Pass) -> Option<Duration> {
    (!pass.desired.disables_health_timeout).then(|| configured_health_timeout(pass))
}

fn configured_health_timeout(pass: &Pass) -> Duration {
    pass.desired.health_timeout.unwrap_or(pass.context.settings.defaults.health_timeout)
}

/// Fails the machine, or with `retire` deletes it, if the limits on healing allow that now.
pub async fn remediate(pass: &mut Pass<'_>, why: String, retire: bool) -> Result<Requeue, Error> {
    let api = pass.api;
    let remediator = &pass.machine_loop.remediator;
    let _turn = remediator.turn.lock().await;
    let stuck_timeout = configured_health_timeout(pass).min(heal::stuck_timeout(observe::creation_timeout(pass)));
    if Peers::of(api, &*pass.machine).is_some_and(|peers| !peers.has_turn(stuck_timeout, |_| false, pass.now)) {
        pass.write_progress(pass.stage(), Note::AwaitingTurn(why)).await?;
        return Ok(Requeue::At(pass.progress().next_poll(pass.now)));
    }

    // A watch that lags may show the first of many failures as the only one, so the decision is made again on live
    // Nodes.
    if let Some(target) = &pass.context.target {
        target.nodes.catch_up().await?;
    }
    if lifecycle::next(&observe::machine_view(pass), pass.now) != (Step::Remediate { why: why.clone(), retire }) {
        return Ok(Requeue::NOW);
    }
    if let Some(halt) = remediator.halt(api, &*pass.machine, &remediator.tally(api)) {
        return pass.retry(pass.stage(), Trouble::new(Reason::HealingHalted, halt)).await;
    }

    if retire {
        api.delete_machine(&*pass.machine, DeletedBy::NodeDeletion).await?;
        pass.warn("NodeDeleted", &format!("Deleting the machine: {why}"));
    } else {
        pass.write_progress(Stage::Failed, Note::HealthCheckFailed(why)).await?;
    }
    Ok(Requeue::OnChange)
}
