//! The loop that launches machines for pending pods.

use std::sync::Arc;
use std::time::Duration;

use engine::schedule::{self, Plan, Readiness, Seat, Unschedulable};
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::karpenter::names;
use machinist::cluster::events::Recorder;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Cached, Error, Key, Lookup, Reconciler, Requeue};

use super::Provisioning;
use super::launch::{Occasion, Source};
use crate::controllers::scheduling::{Arrivals, Notices, Scheduling, Snapshot, think, would_return};

/// While pods wait, for what no watch tells: volumes, DaemonSets, capacity that has come back.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
/// For each plan. The Machine's own event stands for the rest.
const MOST_NOMINATIONS: usize = 50;

pub struct Planner {
    pub queue: Reconciler,
    arrivals: Arrivals,
    pub notices: Notices,
    events: Recorder,
}

impl Planner {
    pub fn new(Scheduling { events, .. }: &Scheduling) -> Self {
        let notices = Notices::new(events.clone(), ["Warning", "FailedScheduling"]);
        Self {
            queue: Reconciler::new("planner", Duration::ZERO),
            arrivals: Arrivals::default(),
            notices,
            events: events.clone(),
        }
    }

    pub fn wake(&self) {
        self.queue.trigger_after(&Key::all(), Duration::from_millis(20));
    }

    /// For changes that come in crowds, and seldom call for a launch.
    pub fn wake_later(&self) {
        self.queue.trigger_after(&Key::all(), Duration::from_secs(1));
    }

    pub fn count_arrival(&self) {
        self.arrivals.count();
        self.wake();
    }

    /// Whether all could be told now.
    fn explain(&self, unplaced: Vec<(Arc<Pod>, String)>) -> bool {
        self.notices
            .tell(unplaced.into_iter().map(|(pod, why)| (pod, format!("No machine is launched for this pod: {why}"))))
    }

    pub fn nominate<'p>(&self, pods: impl Iterator<Item = (&'p Pod, &'p str)>) {
        for (pod, machine) in pods.take(MOST_NOMINATIONS) {
            self.events.record(
                pod.reference(),
                "Normal",
                "Nominated",
                &format!("Pod should schedule on: machine/{machine}"),
            );
        }
    }
}

impl Provisioning {
    pub(super) async fn provision(self: Arc<Self>) -> Result<Requeue, Error> {
        let _alone = self.scheduling.launching.lock().await;
        self.machines.settle("").await?;
        let choosing = self.choose_for_handwritten().await?;
        let (now, unbound) = (Timestamp::now(), self.target.pods.find(&Lookup::Unbound));
        if let Some(until) = self.planner.arrivals.wait(self.settings.batch, &unbound) {
            return Ok(Requeue::At(until));
        }
        if self.served().is_empty()
            || !(unbound.iter().any(|pod| pod.is_unschedulable() && self.scheduling.is_passed_on(pod))
                || self.has_pods_to_move())
        {
            self.planner.explain(Vec::new());
            return Ok(Requeue::earliest(choosing.then(|| after(now, LOOK_AGAIN))));
        }
        let (sources, unusable) = match self.sources() {
            Ok(sources) => sources,
            Err(until) => return Ok(Requeue::At(until)),
        };
        let (this, pools) = (self.clone(), sources.iter().map(|source| source.supply.pool.clone()).collect());
        let (plan, snapshot) = think(move || {
            let snapshot = this.snapshot(pools, false);
            (schedule::plan(&snapshot.problem()), snapshot)
        })
        .await?;
        let launched = self.carry_out(&plan, &snapshot, &sources).await;
        let all_told = self.planner.explain(unplaced(&plan, snapshot, &sources, &unusable));
        launched
            .map(|()| Requeue::At(after(Timestamp::now(), if all_told { LOOK_AGAIN } else { Duration::from_secs(1) })))
    }

    async fn carry_out(&self, plan: &Plan, snapshot: &Snapshot, sources: &[Source]) -> Result<(), Error> {
        let starting = snapshot.hosts.iter().filter(|host| host.readiness == Readiness::Starting).collect_vec();
        let reserve = self.settings.reserve && starting.len() + plan.launches.len() > 1;
        let occasion = if reserve { Occasion::Burst } else { Occasion::Lone };
        let launched = self.launch_all(&plan.launches, &snapshot.cast, sources, occasion).await;
        self.hand_out(plan, snapshot).await?;
        // One that was launched alone now has rivals for its room.
        let unregistered =
            starting.iter().filter(|host| reserve && host.node.is_none()).filter_map(|host| host.machine.as_ref());
        for machine in unregistered
            .filter(|machine| machine.annotation(names::RESERVED).is_none() && machine.planned_pods().next().is_some())
        {
            self.machines
                .patch_any_version(machine, serde_json::json!({"metadata": {"annotations": {names::RESERVED: "true"}}}))
                .await?;
        }
        launched
    }

    /// A replacement that is held lets in only the pods that it lists.
    async fn hand_out(&self, plan: &Plan, snapshot: &Snapshot) -> Result<(), Error> {
        let pending = plan.seats.iter().filter(|(pod, _)| snapshot.cast[*pod].node.is_none());
        let seated =
            pending.filter_map(|&(pod, seat)| if let Seat::Node(host) = seat { Some((host, pod)) } else { None });
        for (host, pods) in seated.into_group_map() {
            let held = snapshot.hosts[host]
                .machine
                .as_ref()
                .filter(|machine| machine.annotation(names::RESERVED) == Some(names::HELD));
            let Some(machine) = held else { continue };
            let listed =
                machine.planned_pods().chain(pods.iter().map(|&pod| snapshot.cast[pod].tag())).unique().join(",");
            if machine.annotation(names::PLANNED_PODS) != Some(&listed) {
                self.machines
                    .patch_any_version(
                        machine,
                        serde_json::json!({"metadata": {"annotations": {names::PLANNED_PODS: listed}}}),
                    )
                    .await?;
            }
        }
        Ok(())
    }

    /// Their replacements are launched while they are being drained.
    fn has_pods_to_move(&self) -> bool {
        let leaving = self
            .machines
            .all()
            .into_iter()
            .filter(|machine| machine.deleted)
            .filter_map(|machine| self.node_of(&machine));
        leaving.flat_map(|node| self.target.pods_on(&node)).any(|pod| would_return(&pod))
    }
}

pub fn obstacles(leftover: &Unschedulable, sources: &[Source]) -> impl Iterator<Item = String> {
    let obstacles = sources.iter().zip(&leftover.obstacles);
    obstacles.map(|(source, obstacle)| format!("Provisioner {}: {obstacle}", source.provisioner.name()))
}

fn unplaced(plan: &Plan, snapshot: Snapshot, sources: &[Source], unusable: &[String]) -> Vec<(Arc<Pod>, String)> {
    let mut unplaced = snapshot.unserved;
    for leftover in &plan.leftovers {
        let why = obstacles(leftover, sources).chain(unusable.iter().cloned()).join("; ");
        unplaced.extend(leftover.pods.iter().map(|&pod| (snapshot.cast[pod].clone(), why.clone())));
    }
    unplaced
}
