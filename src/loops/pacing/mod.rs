//! The pacing loop: it tells the voluntary drains of each cluster which pods they may evict now.
//!
//! A drain asks through the cluster's [`Pacer`](crate::fleet::pacer::Pacer), and the machine loop evicts. One reconcile
//! answers all drains on one snapshot, so that no two count on the same room, or take a Deployment's last two pods.

mod releases;
mod round;
mod steering;

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use engine::autoscale::pods::Owner;
use engine::drain;
use engine::keep::Controller;
use engine::time::after;
use jiff::Timestamp;
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use self::releases::ReadySince;
use self::round::Drain;
use self::steering::Turns;
use super::Loop;
use crate::fleet::snapshot::{Inputs, spawn_blocking};
use crate::fleet::{Fleet, Target};
use futures::future::join_all;
use machinist::cluster::Lookup;

/// While no successor is landing, a change of a pod seldom makes room, and such changes come in crowds.
const LATER: Duration = Duration::from_secs(1);
/// While a drain waits or a successor is expected, the loop looks this often for what no watch tells it, such as volumes.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

pub struct PacingLoop {
    fleet: Arc<Fleet>,
    /// The clusters that machines join, each under a key of its own. A lost connection drops its cluster.
    clusters: Mutex<HashMap<Key, Weak<Target>>>,
    /// Only the cluster that Provisioners launch machines for has any.
    turns: tokio::sync::Mutex<Turns>,
    ready_since: Mutex<HashMap<Key, ReadySince>>,
    reconciler: Reconciler,
}

impl PacingLoop {
    pub fn new(fleet: &Arc<Fleet>) -> Arc<Self> {
        Arc::new(Self {
            fleet: fleet.clone(),
            clusters: Mutex::default(),
            turns: tokio::sync::Mutex::default(),
            ready_since: Mutex::default(),
            reconciler: Reconciler::new("pacing", Duration::from_millis(50)),
        })
    }

    fn cluster(&self, key: &Key) -> Option<Arc<Target>> {
        self.clusters.lock().get(key)?.upgrade()
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(target) = self.cluster(&key) else { return Ok(Requeue::OnChange) };
        let mut drains = Drain::all(&self.fleet, &target);
        let inputs = if is_idle(&target) { None } else { Some(target.inputs().await?.clone()) };
        let now = Timestamp::now();
        let mut moments = Vec::new();
        if let Some(inputs) = &inputs {
            expect_slow_successors(&target, &drains, now);
            moments.extend(target.pacer.expire(&target, inputs, now));
            moments.push(after(now, POLL_INTERVAL));
            match self.advance_releases(&key, &target, inputs, now).await {
                Ok(next) => moments.extend(next),
                // A pod that cannot be given back must not hold up the other drains.
                Err(error) => tracing::warn!("{error}"),
            }
        }

        let mut held = Vec::new();
        if target.pacer.has_steering() {
            let mut turns = self.turns.lock().await;
            moments.extend(turns.advance(&self.fleet, &target, &drains, now).await?);
            if let Some(seen_at) = turns.seen_by_scheduler_at().filter(|seen_at| Timestamp::now() < *seen_at) {
                return Ok(Requeue::At(seen_at));
            }
            held = turns.closed();
        } else {
            // An earlier manager's move keeps its taints, and evicts no pod that it could not steer.
            drains.retain(|drain| !drain.machine.is_in_command());
        }
        if let Some(inputs) = inputs.filter(|_| !drains.iter().all(Drain::only_awaits_successors)) {
            let answer = {
                let (fleet, target, inputs) = (self.fleet.clone(), target.clone(), inputs.clone());
                move || round::answer(&fleet, &target, &inputs, &drains, &held, now)
            };
            let attempts = spawn_blocking(answer).await?;
            // No watch tells of a release that was refused, after which its pod is evicted as any other.
            moments.extend((!attempts.is_empty()).then(|| after(now, LATER)));
            let writes = attempts.into_iter().map(|attempt| attempt.apply(&target, &inputs, now));
            join_all(writes.collect::<Vec<_>>()).await.into_iter().collect::<Result<(), _>>()?;
        }
        Ok(Requeue::earliest(moments))
    }

    async fn advance_releases(
        &self,
        key: &Key,
        target: &Target,
        inputs: &Inputs,
        now: Timestamp,
    ) -> Result<Option<Timestamp>, Error> {
        let mut ready_since = self.ready_since.lock().remove(key).unwrap_or_default();
        let outcome = releases::advance(&self.fleet, target, inputs, &mut ready_since, now).await;
        if !ready_since.is_empty() {
            self.ready_since.lock().insert(key.clone(), ready_since);
        }
        outcome
    }

    fn watch_cluster(self: &Arc<Self>, target: &Arc<Target>) {
        let key = Key::global(&uuid::Uuid::new_v4().to_string());
        {
            let mut clusters = self.clusters.lock();
            clusters.retain(|_, known| known.strong_count() > 0);
            if clusters.values().any(|known| known.ptr_eq(&Arc::downgrade(target))) {
                return;
            }
            clusters.insert(key.clone(), Arc::downgrade(target));
        }
        // An earlier manager may have left taints.
        self.reconciler.trigger(&key);

        let (this, own) = (self.clone(), key.clone());
        target.pacer.asked.subscribe(move |()| this.reconciler.trigger(&own));
        let (this, own) = (self.clone(), key.clone());
        target.pods.subscribe(move |change| {
            let Some(target) = this.cluster(&own).filter(|target| !is_idle(target)) else { return };
            if let (None, Some(pod)) = (&change.old, &change.new) {
                target.pacer.record_created(pod);
            }
            let has_released =
                target.pods.any(&Lookup::Released) || change.versions().any(|pod| pod.successor.is_some());
            if has_released && change.affects(|pod| (pod.ready, pod.is_workload(), &pod.successor)) {
                this.reconciler.trigger(&own);
            } else if change.affects(|pod| (&pod.node, pod.verdict(), pod.is_finished())) {
                this.reconciler.trigger_after(&own, if target.pacer.is_landing() { Duration::ZERO } else { LATER });
            }
        });
        let (this, own) = (self.clone(), key.clone());
        target.budgets.subscribe(move |_| {
            if this.cluster(&own).is_some_and(|target| target.pods.any(&Lookup::Released)) {
                this.reconciler.trigger(&own);
            }
        });
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change.affects(|node| (node.view(), &node.settings.taints, node.settings.unschedulable)) {
                this.trigger_if_busy(&key);
            }
        });
    }

    fn trigger_if_busy(&self, key: &Key) {
        if self.cluster(key).is_some_and(|target| !is_idle(&target) || !target.pacer.steering().held.is_empty()) {
            self.reconciler.trigger(key);
        }
    }
}

fn is_idle(target: &Target) -> bool {
    target.pacer.is_idle() && !target.pods.any(&Lookup::Released)
}

/// A StatefulSet makes a successor only once the evicted pod has ended, which may outlast the manager that evicted it.
fn expect_slow_successors(target: &Target, drains: &[Drain], now: Timestamp) {
    for pod in drains.iter().flat_map(|drain| target.pods_on(&drain.node)) {
        let is_ending = pod.ends_at.is_some() && !drain::is_abandoned(pod.ends_at, now);
        if is_ending && pod.mobility.owner == Owner::Usual && pod.controller_kind != Controller::Job {
            target.pacer.expect(&pod, now);
        }
    }
}

#[async_trait::async_trait]
impl Loop for PacingLoop {
    fn watch(self: Arc<Self>) {
        for api in &self.fleet.apis {
            let this = self.clone();
            api.subscribe_to_clusters(move |target| this.watch_cluster(target));
            // A rollout's drain waits for as long as a machine is to come.
            let this = self.clone();
            api.machines.subscribe(move |change| {
                if change
                    .affects(|machine| (machine.deleted, machine.observed().progress.stage, machine.observed().failing))
                {
                    let keys: Vec<Key> = this.clusters.lock().keys().cloned().collect();
                    for key in &keys {
                        this.trigger_if_busy(key);
                    }
                }
            });
        }
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_nodes = |key: &Key| self.cluster(key).map_or(0, |target| target.nodes.count());
        self.reconciler.run_sized(&stop, count_nodes, |key| self.clone().reconcile(key)).await;
    }
}
