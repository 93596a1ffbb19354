//! The scale-up loop: it gets pending pods a node, from a node group if one will do, and else from a Provisioner.
//! The CapacityBuffers then get their headroom in the same way.

mod group_plan;
mod groups;
mod handwritten;
mod headroom;
mod pending;
mod provisioners;
mod static_pools;
mod trials;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Stage;
use engine::time::after;
use jiff::Timestamp;
use machinist::api::names;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Error, Key, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

pub use self::group_plan::{GroupInputs, GroupPlan, GroupPlanner, corrections, eligible_at};
use self::groups::GroupScaleUp;
pub use self::headroom::HeadroomPlan;
use self::headroom::HeadroomScaleUp;
pub use self::provisioners::ProvisionerPlan;
use self::provisioners::ProvisionerScaleUp;
use super::Loop;
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Fleet, ServedApi};

/// The delay after a change that may well call for a node.
const SOON: Duration = Duration::from_millis(20);
/// The delay after a change that comes in crowds, and seldom calls for one.
const LATER: Duration = Duration::from_secs(1);
/// While pods wait, the loop looks this often for what no watch tells it: volumes, DaemonSets, and capacity that is
/// back.
const POLL_INTERVAL: Duration = Duration::from_secs(10);

/// While a pool has lessons, they are looked at this often.
const LESSON_POLL_INTERVAL: Duration = Duration::from_secs(60);

/// The pending pods that Provisioners may launch machines for.
pub enum Declined {
    /// There are no node groups.
    All,
    /// The pods with these uids get no node from a group.
    Pods(HashSet<Arc<str>>),
}

impl Declined {
    fn contains(&self, pod: &Pod) -> bool {
        match self {
            Self::All => true,
            Self::Pods(uids) => uids.contains(&pod.id.uid),
        }
    }
}

pub struct ScaleUpLoop {
    fleet: Arc<Fleet>,
    scheduling: Arc<Scheduling>,
    groups: Option<Arc<GroupScaleUp>>,
    provisioners: Option<ProvisionerScaleUp>,
    headroom: HeadroomScaleUp,
    reconciler: Reconciler,
}

impl ScaleUpLoop {
    pub fn new(fleet: &Arc<Fleet>, scheduling: &Arc<Scheduling>) -> Arc<Self> {
        let groups = fleet.autoscaler.as_ref().map(|autoscaler| GroupScaleUp::new(fleet, autoscaler));
        Arc::new(Self {
            fleet: fleet.clone(),
            scheduling: scheduling.clone(),
            headroom: HeadroomScaleUp::new(fleet, scheduling, groups.clone()),
            groups,
            provisioners: fleet.has_provisioners().then(|| ProvisionerScaleUp::new(fleet, scheduling)),
            reconciler: Reconciler::new("scale-up", SOON),
        })
    }

    /// Returns how many pending pods no Provisioner launches a machine for.
    pub fn unplaced_pods(&self) -> usize {
        self.provisioners.as_ref().map_or(0, ProvisionerScaleUp::unplaced_pods)
    }

    fn trigger_after(&self, delay: Duration) {
        self.reconciler.trigger_after(&Key::all(), delay);
    }

    async fn reconcile(self: Arc<Self>) -> Result<Requeue, Error> {
        let for_pods = self.serve_pods().await;
        self.keep_headroom().await.and(for_pods)
    }

    /// Pending pods come first, so this waits while a burst of them is being collected.
    async fn keep_headroom(&self) -> Result<(), Error> {
        let now = Timestamp::now();
        let of_groups = self.groups.as_ref().and_then(|groups| groups.batcher.open_until(groups::BATCH_LIMITS, now));
        let limits = self.fleet.context.settings.provisioner.batch;
        let of_provisioners = self.provisioners.as_ref().and_then(|own| own.batcher.open_until(limits, now));
        let next = match of_groups.max(of_provisioners).filter(|_| self.scheduling.buffers.exist()) {
            Some(until) => Some(until),
            None => self.headroom.reconcile(now).await?,
        };
        self.trigger_at_first(next.as_slice());
        Ok(())
    }

    async fn serve_pods(&self) -> Result<Requeue, Error> {
        let mut moments = Vec::new();
        match trials::forget(&self.fleet, &self.scheduling, Timestamp::now()).await {
            Ok(some_are_left) => moments.extend(some_are_left.then(|| after(Timestamp::now(), LESSON_POLL_INTERVAL))),
            Err(error) => tracing::warn!("{error}"),
        }
        let by_groups = match &self.groups {
            Some(groups) => groups.reconcile(&mut moments, Timestamp::now()).await,
            None => Ok(Some(Declined::All)),
        };
        let (declined, failure) = match by_groups {
            Ok(declined) => (declined, None),
            Err(error) => (None, Some(error)),
        };
        if failure.is_none() {
            self.trigger_at_first(&moments);
        }
        if let Some(provisioners) = &self.provisioners {
            let _lock = self.scheduling.commit_lock.lock().await;
            let mut moments = Vec::new();
            let outcome = provisioners.reconcile(declined, &mut moments, Timestamp::now()).await;
            // After one pool's error the others keep their timers. One that is due already would defeat the backoff.
            moments.retain(|moment| outcome.is_ok() || Timestamp::now() < *moment);
            self.trigger_at_first(&moments);
            outcome?;
        }
        failure.map_or(Ok(Requeue::OnChange), Err)
    }

    /// Each kind of pool sets its own timer, so that it keeps its deadlines while an error of the other backs off.
    fn trigger_at_first(&self, moments: &[Timestamp]) {
        if let Some(&first) = moments.iter().min() {
            self.reconciler.trigger_at(&Key::all(), first);
        }
    }

    fn watch_provisioners(self: &Arc<Self>, api: &ServedApi) {
        let Some(provisioners) = &api.provisioners else { return };
        let this = self.clone();
        provisioners.subscribe(move |change| {
            if change.affects(|provisioner| provisioner.intent()) {
                this.trigger_after(SOON);
            }
        });
        let this = self.clone();
        api.machines.subscribe(move |change| {
            let matters = change.affects(|machine| {
                let records = [names::LAUNCH, names::REPLACES].map(|key| machine.annotation(key));
                let observed = machine.observed();
                // A machine that has got its VM shows that its offering can be had.
                (
                    machine.deleted,
                    machine.generation,
                    records,
                    observed.failing,
                    observed.progress.stage == Stage::Creating,
                )
            });
            if matters {
                this.trigger_after(SOON);
            }
        });
    }
}

#[async_trait::async_trait]
impl Loop for ScaleUpLoop {
    fn watch(self: Arc<Self>) {
        let target = &self.scheduling.target;
        self.trigger_after(SOON);

        let this = self.clone();
        target.pods.subscribe(move |change| {
            let was_pending = change.old.as_deref().is_some_and(Pod::is_unschedulable);
            let is_pending = change.new.as_deref().is_some_and(Pod::is_unschedulable);
            if is_pending && !was_pending {
                let now = Timestamp::now();
                if let Some(groups) = &this.groups {
                    groups.batcher.add(now);
                }
                if let Some(provisioners) = &this.provisioners {
                    provisioners.batcher.add(now);
                }
                this.trigger_after(SOON);
            } else if was_pending {
                this.trigger_after(LATER);
            }
        });
        let this = self.clone();
        target.nodes.subscribe(move |change| {
            if change.affects(|node| {
                (node.view(), &node.settings.taints, &node.allocatable, node.annotation(names::MAKING_ROOM))
            }) {
                this.trigger_after(LATER);
            }
        });
        let this = self.clone();
        self.fleet.context.catalogues.changes.subscribe(move |_| this.trigger_after(SOON));

        for api in &self.fleet.apis {
            self.watch_provisioners(api);
        }
        let this = self.clone();
        headroom::subscribe(&self.fleet, &self.scheduling, move |delay| this.trigger_after(delay));
        if let Some(autoscaler) = &self.fleet.autoscaler {
            let this = self.clone();
            autoscaler.subscribe_to_groups(&self.fleet, move |delay| this.trigger_after(delay));
        }
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        // Observing the node groups or the headroom takes a look at every Node, even if no pod is pending.
        let count_nodes = |_: &Key| {
            if self.groups.is_some() || self.scheduling.buffers.exist() {
                self.scheduling.target.nodes.count()
            } else {
                0
            }
        };
        self.reconciler.run_sized(&stop, count_nodes, |_| self.clone().reconcile()).await;
    }
}
