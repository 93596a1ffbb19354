//! Launching machines from Provisioners, for pending pods and for the pods of machines that are being deleted.

use std::collections::HashSet;
use std::sync::Arc;

use engine::schedule::{self, Readiness};
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names;
use machinist::api::state::Reservation;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Error, Lookup};
use serde_json::json;

use super::pending::{self, Batcher, UnplacedEvents};
use super::trials::{Trials, WatchedLaunch};
use super::{Declined, POLL_INTERVAL, handwritten, static_pools};
use crate::fleet::pool::{LaunchPurpose, Provisioners, launch_machines};
use crate::fleet::snapshot::{Departure, Host, Scheduling, Scope, Snapshot, spawn_blocking, would_return};
use crate::fleet::{Fleet, emptying};

pub struct ProvisionerPlan {
    pub snapshot: Snapshot,
    /// The plan's pools are the ready Provisioners, in their order.
    pub plan: schedule::Plan,
}

impl ProvisionerPlan {
    pub fn decide(
        fleet: &Fleet,
        scheduling: &Scheduling,
        provisioners: &Provisioners,
        declined: &Declined,
        now: Timestamp,
    ) -> Self {
        let making_way = emptying::pods_making_way(&scheduling.target);
        let snapshot = scheduling.snapshot(Scope {
            pools: provisioners.pools(),
            // A deployment replaces its own machines, so only a Provisioner's get a launch ahead of their drain.
            evacuates: &|host| host.departure == Departure::Going && host.is_provisioned(),
            serves: &|pod| (pod.node.is_some() && !making_way.contains(&pod.id.uid)) || declined.contains(pod),
            ..Scope::of(fleet, &scheduling.target, now)
        });
        Self { plan: schedule::plan(&snapshot.problem()), snapshot }
    }

    /// Returns the pods that get no machine, each with the message for its event.
    fn unplaced(
        self,
        fleet: &Fleet,
        scheduling: &Scheduling,
        provisioners: &Provisioners,
        now: Timestamp,
    ) -> Vec<(Arc<Pod>, String)> {
        let not_ready =
            provisioners.not_ready.iter().map(|(_, provisioner, _)| format!("{} is not Ready", provisioner.title()));
        let mut unplaced = Vec::new();
        for pods in &self.plan.unschedulable {
            let why = provisioners.obstacles(pods).chain(not_ready.clone()).join("; ");
            unplaced.extend(pods.pods.iter().map(|&pod| (self.snapshot.pods[pod].clone(), why.clone())));
        }
        pending::add_lessons(fleet, scheduling, &mut unplaced);
        unplaced.extend(pending::disagreements(&self.snapshot, &self.plan, now));
        unplaced.extend(self.snapshot.unserved);
        unplaced.into_iter().map(|(pod, why)| (pod, format!("No machine is launched for this pod: {why}"))).collect()
    }
}

pub struct ProvisionerScaleUp {
    fleet: Arc<Fleet>,
    scheduling: Arc<Scheduling>,
    pub batcher: Batcher,
    unplaced: UnplacedEvents,
    trials: Trials,
}

impl ProvisionerScaleUp {
    pub fn new(fleet: &Arc<Fleet>, scheduling: &Arc<Scheduling>) -> Self {
        let unplaced = UnplacedEvents::new(scheduling.events.clone(), "Warning", "FailedScheduling");
        Self {
            fleet: fleet.clone(),
            scheduling: scheduling.clone(),
            batcher: Batcher::default(),
            unplaced,
            trials: Trials::default(),
        }
    }

    pub fn unplaced_pods(&self) -> usize {
        self.unplaced.count()
    }

    /// No pending pod is planned for until the node groups have said which they have `declined`.
    ///
    /// It adds to the `moments` at which the loop has to run again.
    pub async fn reconcile(
        &self,
        declined: Option<Declined>,
        moments: &mut Vec<Timestamp>,
        now: Timestamp,
    ) -> Result<(), Error> {
        for api in self.fleet.provisioner_apis() {
            api.machines.settle("").await?;
            if handwritten::choose_launches(&self.fleet, api, now).await? {
                moments.push(after(now, POLL_INTERVAL));
            }
        }
        // Their new machines are room for pending pods too, so static pools come first.
        let resized = static_pools::resize(&self.fleet, &self.scheduling, moments, now).await;
        self.launch_for_pods(declined, moments, now).await.and(resized)
    }

    async fn launch_for_pods(
        &self,
        declined: Option<Declined>,
        moments: &mut Vec<Timestamp>,
        now: Timestamp,
    ) -> Result<(), Error> {
        let groups_have_decided = declined.is_some();
        if !groups_have_decided && !self.has_pods_to_move() {
            return Ok(());
        }
        let declined = declined.unwrap_or(Declined::Pods(HashSet::new()));
        let unbound = self.scheduling.target.pods.find(&Lookup::Unbound);
        if let Some(until) = self.batcher.wait_until(self.fleet.context.settings.provisioner.batch, &unbound, now) {
            moments.push(until);
            return Ok(());
        }
        let has_pending_pods = || {
            unbound.iter().any(|pod| pod.is_unschedulable() && declined.contains(pod))
                || !emptying::pods_making_way(&self.scheduling.target).is_empty()
        };
        if Provisioners::served(&self.fleet).is_empty() || !(has_pending_pods() || self.has_pods_to_move()) {
            self.unplaced.send(Vec::new(), now);
            return Ok(());
        }
        let provisioners = Provisioners::observe(&self.fleet, now);
        if let Some(until) = provisioners.fetching_until(now) {
            moments.push(until);
            return Ok(());
        }

        let fleet = self.fleet.clone();
        let scheduling = self.scheduling.clone();
        let decide =
            move || (ProvisionerPlan::decide(&fleet, &scheduling, &provisioners, &declined, now), provisioners);
        let (plan, provisioners) = spawn_blocking(decide).await?;
        let launched = provisioners
            .ready
            .iter()
            .flat_map(|ready| WatchedLaunch::of_provisioner(ready, &self.scheduling.target, now));
        if self.trials.judge(launched.collect(), &self.scheduling, (&plan.snapshot, &plan.plan), moments, now).await? {
            moments.push(now);
            return Ok(());
        }
        let applied = self.apply(&plan, &provisioners).await;
        provisioners.refresh_exceeded_quotas(&plan.plan.unschedulable);
        if groups_have_decided {
            moments.extend(self.unplaced.send(plan.unplaced(&self.fleet, &self.scheduling, &provisioners, now), now));
        }
        moments.push(after(now, POLL_INTERVAL));
        applied
    }

    /// Whether a deleted machine still has pods, whose replacement is launched while it is being drained.
    fn has_pods_to_move(&self) -> bool {
        let deleted =
            self.fleet.provisioner_apis().flat_map(|api| api.machines.all()).filter(|machine| machine.deleted);
        deleted
            .filter_map(|machine| machine.node())
            .flat_map(|node| self.scheduling.target.pods_on(&node))
            .any(|pod| would_return(&pod))
    }

    async fn apply(
        &self,
        ProvisionerPlan { snapshot, plan }: &ProvisionerPlan,
        provisioners: &Provisioners,
    ) -> Result<(), Error> {
        let starting = snapshot.hosts.iter().filter(|host| host.readiness == Readiness::Starting).collect_vec();
        let reserves = self.fleet.context.settings.provisioner.reserve && starting.len() + plan.launches.len() > 1;
        let purpose = if reserves { LaunchPurpose::Burst } else { LaunchPurpose::Single };
        let launched = launch_machines(&self.scheduling, provisioners, &plan.launches, &snapshot.pods, purpose).await;

        // A machine that was launched alone, and so without a reservation, now has other pods competing for its room.
        for host in starting.into_iter().filter(|host| reserves && host.node.is_none()) {
            if host.provisioned_machine().is_some_and(|machine| {
                machine.planned_pods().next().is_some() && machine.annotation(names::RESERVED).is_none()
            }) {
                self.annotate(host, names::RESERVED, Reservation::ForPlannedPods.as_str()).await?;
            }
        }
        launched.map(drop)
    }

    async fn annotate(&self, host: &Host, key: &str, value: &str) -> Result<(), Error> {
        let Some((api, machine)) = host.machine.as_ref().filter(|(_, machine)| machine.annotation(key) != Some(value))
        else {
            return Ok(());
        };
        let Some(api) = self.fleet.api(*api) else { return Ok(()) };
        api.machines.patch_any_version(&**machine, json!({"metadata": {"annotations": {key: value}}})).await.map(drop)
    }
}
