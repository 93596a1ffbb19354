//! Keeping the CapacityBuffers' headroom: placing their placeholders, and launching for those that have no room.
//!
//! Each `stage` plans with one kind of pool, and `plan` puts the stages together. `contest` lets pending pods come
//! first, and `unused` stops a pool whose new nodes turn out to hold no placeholder.

mod contest;
mod demand;
mod plan;
mod stage;
mod unused;

use std::sync::Arc;
use std::time::Duration;

use engine::time::{after, next_minute};
use jiff::Timestamp;
use machinist::api::names::SCHEDULE;
use machinist::cluster::{Cache, Cached, Error};
use parking_lot::Mutex;

pub use self::plan::HeadroomPlan;
use self::unused::UnusedNodes;
use super::groups::GroupScaleUp;
use super::{GroupInputs, LATER, POLL_INTERVAL, SOON};
use crate::fleet::Fleet;
use crate::fleet::buffers::Headroom;
use crate::fleet::pool::{LaunchPurpose, NodeGroups, Provisioners, launch_machines};
use crate::fleet::snapshot::{Scheduling, spawn_blocking};

pub struct HeadroomScaleUp {
    fleet: Arc<Fleet>,
    scheduling: Arc<Scheduling>,
    groups: Option<Arc<GroupScaleUp>>,
    unused: Arc<Mutex<UnusedNodes>>,
}

impl HeadroomScaleUp {
    pub fn new(fleet: &Arc<Fleet>, scheduling: &Arc<Scheduling>, groups: Option<Arc<GroupScaleUp>>) -> Self {
        Self { fleet: fleet.clone(), scheduling: scheduling.clone(), groups, unused: Arc::default() }
    }

    /// Returns when the loop has to run again.
    pub async fn reconcile(&self, now: Timestamp) -> Result<Option<Timestamp>, Error> {
        let buffers = self.scheduling.buffers.served();
        if buffers.is_empty() {
            self.scheduling.buffers.publish(Headroom::default());
            return Ok(None);
        }
        let mut group_inputs = None;
        if let Some((groups, autoscaler)) = self.groups.as_ref().zip(self.fleet.autoscaler.as_ref()) {
            if let Some(until) = autoscaler.awaits_connections(&self.fleet, now) {
                return Ok(Some(until));
            }
            group_inputs = Some(groups.planner.observe(NodeGroups::observe(&self.fleet, autoscaler, now), now).await);
        }
        let _lock = self.scheduling.commit_lock.lock().await;
        let provisioners = Provisioners::observe(&self.fleet, now);
        let fetching = group_inputs.as_ref().and_then(|inputs| inputs.fetching_until(now));
        if let Some(until) = fetching.or(provisioners.fetching_until(now)) {
            return Ok(Some(until));
        }

        let (fleet, scheduling, groups, unused) =
            (self.fleet.clone(), self.scheduling.clone(), self.groups.clone(), self.unused.clone());
        let decide = move || {
            let groups = groups.as_ref().map(|groups| &groups.planner).zip(group_inputs.as_ref());
            let plan = HeadroomPlan::decide_with(&fleet, &scheduling, groups, &provisioners, &mut unused.lock(), now);
            (plan, group_inputs, provisioners)
        };
        let (plan, group_inputs, provisioners) = spawn_blocking(decide).await?;
        let raised = self.raise_groups(&plan, group_inputs.as_ref(), now).await;
        provisioners.refresh_exceeded_quotas(&plan.unschedulable);
        launch_machines(&self.scheduling, &provisioners, &plan.launches, &plan.pods, LaunchPurpose::Single).await?;
        raised?;

        let is_short = self.scheduling.buffers.headroom().reports.iter().any(|report| report.ready < report.wanted);
        let is_scheduled = buffers.iter().any(|buffer| buffer.annotation(SCHEDULE).is_some());
        let moments = [is_short.then(|| after(now, POLL_INTERVAL)), is_scheduled.then(|| next_minute(now))];
        Ok(moments.into_iter().flatten().min())
    }

    async fn raise_groups(
        &self,
        plan: &HeadroomPlan,
        inputs: Option<&GroupInputs>,
        now: Timestamp,
    ) -> Result<(), Error> {
        let Some((groups, inputs)) = self.groups.as_ref().zip(inputs) else { return Ok(()) };
        for &(index, increase) in &plan.increases {
            let group = &inputs.groups.groups[index];
            // The new report triggers the next plan.
            if groups.planner.ensure_fresh_quotas_of(group) {
                groups.raise(group, &group.view().increased(increase), now).await?;
            }
        }
        Ok(())
    }
}

/// Calls `trigger` after each change that bears on the headroom, and on no pending pod. It is given the delay.
pub fn subscribe(fleet: &Fleet, scheduling: &Scheduling, trigger: impl Fn(Duration) + Clone + Send + Sync + 'static) {
    fn on_change<T: Cached, P: PartialEq + 'static>(
        cache: &Cache<T>,
        part: fn(&T) -> P,
        notify: impl Fn() + Send + Sync + 'static,
    ) {
        cache.subscribe(move |change| {
            if change.affects(part) {
                notify();
            }
        });
    }
    let Scheduling { target, inputs, buffers, .. } = scheduling;
    let notify = trigger.clone();
    buffers.cache.subscribe(move |change| {
        if change.affects(|buffer| buffer.intent()) {
            notify(SOON);
        }
    });
    let cache = buffers.cache.clone();
    let changed = move || {
        if cache.count() > 0 {
            trigger(LATER);
        }
    };
    on_change(&buffers.pod_templates, |template| template.generation, changed.clone());
    on_change(&inputs.deployments, |deployment| deployment.workload.clone(), changed.clone());
    on_change(&inputs.stateful_sets, |set| set.workload.clone(), changed.clone());
    on_change(&inputs.replica_sets, |set| set.workload.clone(), changed.clone());
    on_change(&inputs.daemon_sets, |set| set.generation, changed.clone());
    on_change(&target.pods, |pod| (pod.node.clone(), pod.is_finished(), pod.needs.clone()), changed.clone());
    for api in fleet.provisioner_apis() {
        let notify = changed.clone();
        api.machines.subscribe(move |change| {
            if change.affects(|machine| (machine.is_in_command(), machine.observed().progress.stage)) {
                notify();
            }
        });
    }
}
