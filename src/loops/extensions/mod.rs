//! The loop for Gardener's Infrastructures, ControlPlanes and Workers of type `openstack`.
//!
//! [`reconcile`] handles what the three kinds share: the finalizer, the operation annotation and the status. Each kind
//! adds its own work by implementing [`Extension`].

mod access;
mod control_plane;
mod infrastructure;
mod pass;
mod reconcile;
mod secrets;
mod watches;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use machinist::api::extensions::{ControlPlane, Envelope, Infrastructure, Status, Worker};
use machinist::api::gardener::MachineDeployment;
use machinist::cluster::kinds::Description;
use machinist::cluster::{Cache, Error, Indexed, Reconciler, Stored};
use tokio_util::sync::CancellationToken;

use self::pass::Pass;
use super::Loop;
use crate::adapters::extensions::Problem;
use crate::fleet::Context;

/// The shortest time between two reconciles of one object. Every status write of a deployment triggers its Worker.
const MIN_INTERVAL: Duration = Duration::from_millis(250);

/// One of the kinds that this loop serves.
trait Extension: Indexed<Spec = Envelope, Status = Status<<Self as Extension>::Details>> {
    /// The fields of the status that only this kind has.
    type Details: Clone + serde::Serialize + Send + Sync;

    /// The metrics and the log know the kind's reconciler by this name.
    const LOOP_NAME: &'static str;
    const FINALIZER: &'static str;

    fn controller(extensions: &Extensions) -> &Controller<Self>;

    /// Creates or updates what the object asks for.
    fn reconcile(pass: &mut Pass<'_, Self>) -> impl Future<Output = Result<Outcome, Problem>> + Send;

    /// Deletes what was made for the object.
    fn delete(pass: &mut Pass<'_, Self>) -> impl Future<Output = Result<Outcome, Problem>> + Send;
}

/// How far a kind's work has come.
enum Outcome {
    /// The work is finished. `not_applied` lists the settings that have no effect here.
    Done { not_applied: Vec<String> },
    /// The work waits for an object whose change will trigger the next reconcile. The text says for which.
    Waiting(String),
    /// The work waits for something in the cloud, which has to be polled. The text says for what.
    Polling(String),
}

impl Outcome {
    const DONE: Self = Self::Done { not_applied: Vec::new() };
}

/// The cache and the reconciler of one kind.
struct Controller<K: Extension> {
    cache: Arc<Cache<Stored<K>>>,
    reconciler: Reconciler,
}

impl<K: Extension> Controller<K> {
    async fn start(context: &Context) -> Result<Self, Error> {
        let cache = Cache::start(&context.control, &context.settings.namespaces).await?;
        Ok(Self { cache, reconciler: Reconciler::new(K::LOOP_NAME, MIN_INTERVAL) })
    }
}

pub struct Extensions {
    context: Arc<Context>,
    clusters: Arc<Cache<Description>>,
    /// Gardener's MachineDeployments, which the Workers' pools become.
    deployments: Arc<Cache<Stored<MachineDeployment>>>,
    infrastructures: Controller<Infrastructure>,
    control_planes: Controller<ControlPlane>,
    workers: Controller<Worker>,
    /// This reconciler takes the finalizer off the Secrets whose credentials are no longer needed.
    credentials: Reconciler,
}

impl Extensions {
    pub async fn start(
        context: &Arc<Context>,
        deployments: Arc<Cache<Stored<MachineDeployment>>>,
    ) -> Result<Arc<Self>, Error> {
        let (clusters, infrastructures, control_planes, workers) = tokio::try_join!(
            Cache::start(&context.control, &[]),
            Controller::start(context),
            Controller::start(context),
            Controller::start(context),
        )?;
        Ok(Arc::new(Self {
            context: context.clone(),
            clusters,
            deployments,
            infrastructures,
            control_planes,
            workers,
            credentials: Reconciler::new("credentials", Duration::ZERO),
        }))
    }

    /// Brings the caches of the extension objects, the Clusters and the Secrets up to the present.
    pub async fn catch_up(&self) -> Result<(), Error> {
        tokio::try_join!(
            self.clusters.catch_up(),
            self.infrastructures.cache.catch_up(),
            self.control_planes.cache.catch_up(),
            self.workers.cache.catch_up(),
            self.context.classes.secrets.catch_up(),
        )?;
        Ok(())
    }

    async fn run_kind<K: Extension>(self: &Arc<Self>, stop: &CancellationToken) {
        K::controller(self).reconciler.run(stop, |key| reconcile::reconcile::<K>(self.clone(), key)).await;
    }
}

#[async_trait::async_trait]
impl Loop for Extensions {
    fn watch(self: Arc<Self>) {
        watches::subscribe(&self);
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        tokio::join!(
            self.run_kind::<Infrastructure>(&stop),
            self.run_kind::<ControlPlane>(&stop),
            self.run_kind::<Worker>(&stop),
            self.credentials.run(&stop, |key| secrets::release_credentials(self.clone(), key)),
        );
    }
}
