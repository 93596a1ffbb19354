//! The cluster loop: it gives a workload cluster what providers wait for, and deletes its parts in their order.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::cluster::Part;
use engine::lifecycle::{Cascade, Trouble, WATCH_FALLBACK};
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::PROTECT;
use machinist::cluster::{Cache, Error, Key, Lookup, Reconciler, Requeue};
use tokio_util::sync::CancellationToken;

use super::Loop;
use crate::fleet::cluster::{ClusterDeletion, ClusterReport, WorkloadCluster};
use crate::fleet::machine::Deletion;
use crate::fleet::{Affected, Cascades, ORPHAN_FINALIZER, Object, ServedApi, stand_back};

/// The status counts the cluster's machines, so it must not be written for each change of one.
const MIN_INTERVAL: Duration = Duration::from_secs(1);

pub struct ClusterLoop {
    api: Arc<ServedApi>,
    clusters: Arc<Cache<dyn WorkloadCluster>>,
    reconciler: Reconciler,
    cascades: Cascades,
}

/// Passes on an error that a retry may mend, and returns any other for the status to report.
fn reportable<T>(outcome: Result<T, Error>) -> Result<Result<T, Trouble>, Error> {
    match outcome {
        Err(error) if !error.is_permanent() => Err(error),
        outcome => Ok(outcome.map_err(Trouble::from)),
    }
}

impl ClusterLoop {
    pub fn new(api: &Arc<ServedApi>, clusters: &Arc<Cache<dyn WorkloadCluster>>) -> Arc<Self> {
        Arc::new(Self {
            api: api.clone(),
            clusters: clusters.clone(),
            reconciler: Reconciler::new("cluster", MIN_INTERVAL),
            cascades: Cascades::default(),
        })
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(mut cluster) = self.clusters.get(&key) else { return Ok(Requeue::OnChange) };
        if cluster.suspension().is_some() {
            return stand_back(&self.clusters, &cluster).await;
        }
        if cluster.deleted && !cluster.has_finalizer(cluster.cluster_kind().finalizer) {
            return Ok(Requeue::OnChange);
        }
        let now = Timestamp::now();
        let mut report =
            ClusterReport { refusal: reportable(cluster.check_support().await)?.err(), ..Default::default() };
        let requeue = if report.refusal.is_some() {
            Requeue::OnChange
        } else if cluster.deleted {
            let Some(deletion) =
                reportable(self.delete(&cluster).await)?.unwrap_or_else(|why| Some(ClusterDeletion::Held(why)))
            else {
                self.clusters.set_finalizer(&cluster, cluster.cluster_kind().finalizer, false).await?;
                return Ok(Requeue::OnChange);
            };
            report.deletion = Some(deletion);
            Requeue::At(after(now, WATCH_FALLBACK))
        } else {
            self.provision(&mut cluster, &mut report, now).await?
        };
        report.machines = self.api.machines.find(&Lookup::InCluster(key));
        cluster.status_update(&report).apply(&self.clusters, &cluster, &self.api.context.events).await.map(|_| requeue)
    }

    async fn provision(
        &self,
        cluster: &mut Arc<dyn WorkloadCluster>,
        report: &mut ClusterReport,
        now: Timestamp,
    ) -> Result<Requeue, Error> {
        *cluster = self.clusters.amend(cluster, cluster.defaults_patch().await).await?;
        let infrastructure = reportable(cluster.follow(Part::Infrastructure).await)?;
        let control_plane = reportable(cluster.follow(Part::ControlPlane).await)?;
        let parts = [&infrastructure, &control_plane].into_iter().flatten().flatten().collect_vec();
        let endpoint = parts.iter().find_map(|part| cluster.endpoint_patch(part.endpoint.as_ref()?));
        *cluster = self.clusters.amend(cluster, endpoint).await?;
        let renewal = reportable(cluster.ensure_kubeconfig(now).await)?;

        let has_problem = infrastructure.is_err() || control_plane.is_err() || renewal.is_err();
        // The watch of a provider's kind may be failing.
        let is_waiting = parts.iter().any(|part| !part.is_initialized);
        let moments = renewal.iter().flatten().copied().chain(is_waiting.then(|| after(now, WATCH_FALLBACK)));
        let requeue = if has_problem { Requeue::Backoff } else { Requeue::earliest(moments) };
        report.kubeconfig_problem = renewal.err();
        (report.infrastructure, report.control_plane) = (Some(infrastructure), Some(control_plane));
        Ok(requeue)
    }

    /// Takes the deletion one step on. Returns `None` once nothing is left.
    async fn delete(&self, cluster: &Arc<dyn WorkloadCluster>) -> Result<Option<ClusterDeletion>, Error> {
        if cluster.has_finalizer(ORPHAN_FINALIZER) {
            return Ok(None);
        }
        self.ensure_meant(&**cluster).await?;
        // A machine that the caches do not show yet could never be deleted without the parts that go after it.
        if !self.api.machines.any(&Lookup::InCluster(cluster.key().clone())) {
            self.api.catch_up().await?;
        }
        for part in Part::IN_ORDER_OF_DELETION {
            let awaited = match part {
                Part::Workers | Part::ControlPlaneMachines => self.delete_machines(&**cluster, part).await?,
                Part::ControlPlane | Part::Infrastructure => {
                    (!matches!(cluster.delete(part).await?, Deletion::Done)).then(|| "its provider".into())
                }
            };
            if let Some(awaited) = awaited {
                return Ok(Some(ClusterDeletion::Awaits(part, format!("Waiting for {awaited}"))));
            }
        }
        Ok(None)
    }

    /// Fails if the cluster was deleted only because its CRD was. A namespace deletes each of the parts by itself.
    async fn ensure_meant(&self, cluster: &dyn WorkloadCluster) -> Result<(), Error> {
        let is_released = cluster.annotation(PROTECT).is_some() && !cluster.is_marked(PROTECT);
        if is_released || !self.api.machines.any(&Lookup::InCluster(cluster.key().clone())) {
            return Ok(());
        }
        let crds = [cluster.cluster_kind().crd];
        let Some(Cascade::Crd(crd)) = self.cascades.find(&self.api.context, None, &crds).await? else { return Ok(()) };
        let message = format!(
            "the CRD {crd} was deleted, so the Machines are kept until the Cluster is annotated {PROTECT}=false"
        );
        Err(Trouble::new(Reason::CrdDeleted, message).into())
    }

    /// Deletes the machines of this `part`, with their deployments and sets. Returns what is left of them.
    async fn delete_machines(&self, cluster: &dyn WorkloadCluster, part: Part) -> Result<Option<String>, Error> {
        let is_workers = part == Part::Workers;
        let mut left = Vec::new();
        if let Some(caches) = self.api.deployments.as_ref().filter(|_| is_workers) {
            left.extend(delete_owned(cluster, &caches.deployments, |_| true).await?);
            left.extend(delete_owned(cluster, &caches.sets, |_| true).await?);
        }
        left.extend(
            delete_owned(cluster, &self.api.machines, |machine| machine.is_control_plane() != is_workers).await?,
        );
        Ok((!left.is_empty()).then(|| left.join(", ")))
    }
}

/// Deletes those of the `cluster`'s `picked` objects that it owns itself. Returns a phrase for what is left, if
/// anything.
async fn delete_owned<T: Object + ?Sized>(
    cluster: &dyn WorkloadCluster,
    cache: &Cache<T>,
    picked: impl Fn(&T) -> bool,
) -> Result<Option<String>, Error> {
    let all =
        cache.find(&Lookup::InCluster(cluster.key().clone())).into_iter().filter(|each| picked(each)).collect_vec();
    let has_parent = |object: &T| object.controller().is_some_and(|controller| *controller.uid != *cluster.id.uid);
    for object in all.iter().filter(|each| !each.deleted && !has_parent(each)) {
        if !object.is_owned_by(cluster) {
            return Ok(Some(format!("you to delete {}, which the Cluster does not own", object.title())));
        }
        cache.delete(object).await?;
    }
    Ok(match &all[..] {
        [] => None,
        [only] => Some(only.title()),
        [first, ..] => Some(format!("{} {}s", all.len(), first.kind())),
    })
}

#[async_trait::async_trait]
impl Loop for ClusterLoop {
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.clusters.subscribe(move |change| this.reconciler.trigger(change.latest().key()));
        let this = self.clone();
        self.api.machines.subscribe(move |change| {
            if let Some(cluster) = change.latest().cluster() {
                this.reconciler.trigger(&cluster);
            }
        });
        let this = self.clone();
        self.api.affected.subscribe(move |affected| {
            if let Affected::Cluster(cluster) | Affected::ClusterItself(cluster) = affected {
                this.reconciler.trigger(cluster);
            }
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        let count_machines = |key: &Key| self.api.machines.count_where(&Lookup::InCluster(key.clone()));
        self.reconciler.run_sized(&stop, count_machines, |key| self.clone().reconcile(key)).await;
    }
}
