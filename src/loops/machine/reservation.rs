//! Reserving a new Node for the pods that it was launched for. `engine::reservation` says for how long.

use std::collections::HashMap;

use engine::lifecycle::node::Taint;
use engine::reservation::Reserved;
use engine::schedule::selection::PREFER_NO_SCHEDULE;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use machinist::api::names;
use machinist::api::state::Reservation;
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Error, Key};
use parking_lot::Mutex;
use serde_json::json;

use super::pass::Pass;
use super::steps::Flow;
use crate::fleet::Target;
use crate::fleet::pool::reservation_taint;
use crate::fleet::snapshot::awaited_pods;

/// This limit is for each machine, so that one with many pods does not keep the others waiting.
const MAX_CONCURRENT_POD_PATCHES: usize = 4;

/// What has been seen of the reservations. Losing it starts their waits anew.
#[derive(Default)]
pub struct Reservations {
    /// Since when each machine's reserved Node has been ready for its pods.
    ready_since: Mutex<HashMap<Key, Timestamp>>,
    last_landing: Mutex<Option<Timestamp>>,
}

impl Reservations {
    pub fn record_landing(&self, now: Timestamp) {
        *self.last_landing.lock() = Some(now);
    }

    pub fn forget(&self, machine: &Key) {
        self.ready_since.lock().remove(machine);
    }
}

/// Whether the Node is to have its reservation's taint now.
pub fn holds(pass: &Pass, node: &Node) -> bool {
    let settings = &pass.context.settings.provisioner;
    // A Node that has been open to all pods is not closed again.
    let was_opened = node.has_label(names::REGISTERED) && !node.has_taint(names::RESERVED);
    let reserved =
        pass.connection.target().zip(reservation_taint(&*pass.machine)).filter(|_| settings.reserve && !was_opened);
    let end = reserved
        .and_then(|(target, taint)| observe(pass, target, node, &taint))
        .map(|reserved| reserved.ends_at(settings.reserve_for));
    let Some(end) = end.filter(|end| pass.now < *end) else {
        pass.machine_loop.reservations.forget(pass.machine.key());
        return false;
    };
    pass.trigger_at(end);
    true
}

/// Returns `None` if no pod waits for the Node any more.
fn observe(pass: &Pass, target: &Target, node: &Node, reservation: &Taint) -> Option<Reserved> {
    let pods = awaited_pods(&*pass.machine, target);
    let all_refused_since = pods.iter().map(|pod| pod.pending.as_ref()?.refused_at).min()?;
    let blocks = |taint: &&Taint| {
        taint.key != reservation.key
            && taint.effect != PREFER_NO_SCHEDULE
            && !pods.iter().all(|pod| pod.tolerates(taint))
    };
    let (by_control_plane, by_agents): (Vec<_>, Vec<_>) =
        node.settings.taints.iter().filter(blocks).partition(|taint| names::is_transient(taint));
    let keeps_daemon_away = || {
        let daemon_sets = target.started_inputs().map(|inputs| inputs.daemon_sets.all()).unwrap_or_default();
        let mut templates = daemon_sets.iter().filter_map(|set| set.needs.as_ref());
        templates.any(|needs| !needs.tolerates(reservation))
    };
    let may_await_daemon = !by_agents.is_empty() && keeps_daemon_away();
    let is_ready = node.is("Ready") && by_control_plane.is_empty() && (by_agents.is_empty() || may_await_daemon);

    let Reservations { ready_since, last_landing } = &pass.machine_loop.reservations;
    Some(Reserved {
        registered: node.created,
        ready_since: is_ready.then(|| *ready_since.lock().entry(pass.machine.key().clone()).or_insert(pass.now)),
        may_await_daemon,
        all_refused_since,
        last_landing: *last_landing.lock(),
    })
}

/// Gives the pods that the machine was launched for a toleration of its reservation. If that is refused, there is none.
pub async fn admit_pods(pass: &mut Pass<'_>) -> Result<Option<Flow>, Error> {
    let is_over =
        !pass.context.settings.provisioner.reserve || pass.node().is_some_and(|node| !node.has_taint(names::RESERVED));
    let Some((taint, target)) = reservation_taint(&*pass.machine).zip(pass.connection.target()).filter(|_| !is_over)
    else {
        return Ok(None);
    };
    let pods = awaited_pods(&*pass.machine, target);
    let patches: Vec<_> = pods.iter().map(|pod| add_toleration(target, pod, &taint)).collect();
    let outcome = stream::iter(patches).buffer_unordered(MAX_CONCURRENT_POD_PATCHES).try_collect().await;
    match outcome {
        Ok(()) => Ok(None),
        Err(error) if error.is_permanent() => {
            pass.warn("NotReserved", &format!("Its Node is not reserved for its pods: {error}"));
            pass.annotate(names::RESERVED, Some(Reservation::Refused.as_str())).await.map(|()| Some(Flow::Again))
        }
        Err(error) => Err(error),
    }
}

async fn add_toleration(target: &Target, pod: &Pod, taint: &Taint) -> Result<(), Error> {
    let Some(pending) = pod.pending.as_ref().filter(|pending| !pending.reservations.contains(&taint.value)) else {
        return Ok(());
    };
    let toleration = json!({"key": taint.key, "operator": "Equal", "value": taint.value, "effect": taint.effect});
    let outcome = if pod.needs.tolerations.is_empty() && pending.reservations.is_empty() {
        target.pods.add_to(pod, "/spec/tolerations", json!([toleration])).await
    } else {
        target.pods.add_to(pod, "/spec/tolerations/-", toleration).await
    };
    match outcome {
        Err(error) if !error.is_conflict() => Err(error),
        _ => Ok(()),
    }
}
