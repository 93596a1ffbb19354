//! The loops for `extensions.gardener.cloud` of type `openstack`, and which change wakes which.

mod access;
mod control_plane;
mod infrastructure;
mod pass;
mod problem;
mod report;
mod secrets;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use machinist::api::extensions::names::SECRET_FINALIZER;
use machinist::api::extensions::{ControlPlane, Infrastructure, Worker};
use machinist::cluster::kinds::Description;
use machinist::cluster::{Cache, Cached, Change, Error, Key, Lookup, Reconciler, Stored};
use tokio_util::sync::CancellationToken;

use self::pass::{Extension, Pass};
use super::Context;

/// A Worker is woken by every status that one of its deployments writes.
const PACE: Duration = Duration::from_millis(250);

pub struct Extensions {
    context: Arc<Context>,
    /// How often what is in the cloud is compared with what is wanted.
    resync: Duration,
    clusters: Arc<Cache<Description>>,
    infrastructures: Loop<Infrastructure>,
    control_planes: Loop<ControlPlane>,
    workers: Loop<Worker>,
    secret_queue: Reconciler,
}

struct Loop<K: Extension> {
    cache: Arc<Cache<Stored<K>>>,
    queue: Reconciler,
}

impl<K: Extension> Loop<K> {
    async fn start(context: &Context) -> Result<Self, Error> {
        Ok(Self {
            cache: Cache::start(&context.control, &context.namespaces).await?,
            queue: Reconciler::new(K::CONTROLLER, PACE),
        })
    }

    fn wake(&self, lookup: &Lookup) {
        self.cache.find(lookup).iter().for_each(|object| self.queue.trigger(object.key()));
    }

    /// Wakes the `K` that what has changed was made for.
    fn wake_maker<T: Cached>(&self, change: &Change<T>) {
        for lookup in change.versions().flat_map(Cached::lookups) {
            if let Lookup::MadeFor(maker) = lookup
                && let Some((kind, name)) = maker.name.split_once('/')
                && kind == K::kind(&())
            {
                self.queue.trigger(&maker.sibling(name));
            }
        }
    }

    /// Whether an object that may still have something to clean up has its credentials in the `secret`.
    fn needs(&self, secret: &Key) -> bool {
        let users = self.cache.find(&Lookup::UsesSecret(secret.clone()));
        users.iter().any(|object| {
            object.has_finalizer(K::FINALIZER) && access::credentials_secret(object).as_ref() == Some(secret)
        })
    }
}

impl Extensions {
    pub async fn start(context: Arc<Context>, resync: Duration) -> Result<Arc<Self>, Error> {
        let (clusters, infrastructures, control_planes, workers) = tokio::try_join!(
            Cache::start(&context.control, &[]),
            Loop::start(&context),
            Loop::start(&context),
            Loop::start(&context),
        )?;
        let secret_queue = Reconciler::new("credentials", Duration::ZERO);
        Ok(Arc::new(Self { context, resync, clusters, infrastructures, control_planes, workers, secret_queue }))
    }

    pub async fn catch_up(&self) -> Result<(), Error> {
        tokio::try_join!(
            self.clusters.catch_up(),
            self.infrastructures.cache.catch_up(),
            self.control_planes.cache.catch_up(),
            self.workers.cache.catch_up(),
            self.context.classes.secrets.catch_up(),
        )
        .map(drop)
    }

    pub async fn run(self: &Arc<Self>, stop: &CancellationToken) {
        self.subscribe_to_what_is_made();
        tokio::join!(
            self.serve::<Infrastructure>(stop),
            self.serve::<ControlPlane>(stop),
            self.serve::<Worker>(stop),
            self.secret_queue.run(stop, |key| self.clone().release_secret(key)),
        );
    }

    async fn serve<K: Extension>(self: &Arc<Self>, stop: &CancellationToken) {
        let this = self.clone();
        K::of(self).cache.subscribe(move |change| {
            if change.affects(Stored::intent) {
                change.versions().for_each(|object| K::of(&this).queue.trigger(object.key()));
                let earlier = change.old.iter().filter_map(|object| access::credentials_secret(object));
                earlier.for_each(|secret| this.secret_queue.trigger(&secret));
            }
        });
        let this = self.clone();
        self.clusters.subscribe(move |change| {
            change
                .versions()
                .for_each(|cluster| K::of(&this).wake(&Lookup::InNamespace(cluster.id.key.name.clone().into())));
        });
        let this = self.clone();
        self.context.classes.secrets.subscribe(move |change| {
            change.versions().for_each(|secret| K::of(&this).wake(&Lookup::UsesSecret(secret.id.key.clone())));
            K::of(&this).wake_maker(change);
        });
        K::of(self).queue.run(stop, |key| Pass::<K>::reconcile(self.clone(), key)).await;
    }

    fn subscribe_to_what_is_made(self: &Arc<Self>) {
        let this = self.clone();
        self.infrastructures.cache.subscribe(move |change| {
            if change.affects(|infrastructure| &infrastructure.status.provider_status) {
                for infrastructure in change.versions() {
                    let neighbours = Lookup::InNamespace(infrastructure.key().namespace.clone());
                    this.control_planes.wake(&neighbours);
                    this.workers.wake(&neighbours);
                }
            }
        });
        let this = self.clone();
        self.context.deployments.subscribe(move |change| this.workers.wake_maker(change));
        let this = self.clone();
        self.context.classes.cache.subscribe(move |change| this.workers.wake_maker(change));

        let this = self.clone();
        self.context.classes.secrets.subscribe(move |change| {
            // One that appears later is another manager's, and fighting over it would never end.
            let held = change.new.iter().filter(|secret| secret.has_finalizer(SECRET_FINALIZER));
            held.filter(|secret| change.old.is_none() || secret.deleted)
                .for_each(|secret| this.secret_queue.trigger(&secret.id.key));
        });
    }
}
