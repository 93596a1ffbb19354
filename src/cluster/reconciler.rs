//! Runs one loop on kube-runtime's [`applier`].
//!
//! The applier runs one reconcile of an object at a time, merges repeated triggers, and requeues. This file connects it
//! to our caches, and adds what it leaves to its caller: backoff for each object, a minimum interval, and metrics.

use std::collections::HashMap;
use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use engine::time::between;
use futures::channel::mpsc;
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Resource;
use kube::api::ObjectMeta;
use kube::runtime::controller::{self, Action};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{self, ObjectRef};
use kube::runtime::scheduler::ScheduleRequest;
use kube::runtime::{applier, scheduler, watcher};
use parking_lot::Mutex;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use tracing::{Instrument, debug, error, error_span, warn};

use super::metrics::METRICS;
use super::{Error, Key};

/// This limit is high so that reconciles which hang on one driver leave room for all others. API requests have their
/// own limits.
const MAX_CONCURRENT_RECONCILES: u16 = 2048;
/// An object waits one minimum interval for every this many machines that it has. Otherwise the cost of reconciling a
/// pool would grow with the square of its size.
const MACHINES_PER_INTERVAL: usize = 500;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const FIRST_BACKOFF_AFTER_CONFLICT: Duration = Duration::from_millis(2);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// The longest delay of a requeue. Deadlines are in wall time and timers are not, so a far deadline is worked out again
/// at least this often.
const MAX_DELAY: Duration = Duration::from_secs(3600);

/// When an object needs its next reconcile, unless a change triggers one sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Requeue {
    OnChange,
    At(Timestamp),
    /// The reconcile has reported a problem, and is retried with exponential backoff.
    Backoff,
}

impl Requeue {
    pub const NOW: Self = Self::At(Timestamp::MIN);

    pub fn earliest(moments: impl IntoIterator<Item = Timestamp>) -> Self {
        moments.into_iter().min().map_or(Self::OnChange, Self::At)
    }
}

type CountMachines<'a> = Box<dyn Fn(&Key) -> usize + Send + Sync + 'a>;
type Reconcile<'a> = Box<dyn Fn(Key) -> BoxFuture<'static, Result<Requeue, Error>> + Send + Sync + 'a>;

pub struct Reconciler {
    /// The loop's name in the metrics and the log.
    name: &'static str,
    /// Two reconciles of one object begin at least this far apart, so that a burst of changes is handled as one.
    min_interval: Duration,
    sender: mpsc::UnboundedSender<ScheduleRequest<Key>>,
    receiver: Mutex<Option<mpsc::UnboundedReceiver<ScheduleRequest<Key>>>>,
}

impl Reconciler {
    pub fn new(name: &'static str, min_interval: Duration) -> Self {
        let (sender, receiver) = mpsc::unbounded();
        Self { name, min_interval, sender, receiver: Mutex::new(Some(receiver)) }
    }

    pub fn trigger(&self, key: &Key) {
        self.trigger_after(key, Duration::ZERO);
    }

    pub fn trigger_at(&self, key: &Key, moment: Timestamp) {
        self.trigger_after(key, delay_until(moment));
    }

    pub fn trigger_after(&self, key: &Key, delay: Duration) {
        let request = ScheduleRequest { message: key.clone(), run_at: Instant::now() + delay };
        // Sending fails only once the loop has stopped.
        drop(self.sender.unbounded_send(request));
    }

    /// Reconciles until `stop`, and then lets the reconciles that have begun finish.
    pub fn run<'a, F>(
        &'a self,
        stop: &'a CancellationToken,
        reconcile: impl Fn(Key) -> F + Send + Sync + 'a,
    ) -> BoxFuture<'a, ()>
    where
        F: Future<Output = Result<Requeue, Error>> + Send + 'static,
    {
        self.run_sized(stop, |_| 1, reconcile)
    }

    /// Like [`Self::run`], for reconciles that look at many machines. The minimum interval of an object grows with the
    /// number that `count_machines` returns for it.
    pub fn run_sized<'a, F>(
        &'a self,
        stop: &'a CancellationToken,
        count_machines: impl Fn(&Key) -> usize + Send + Sync + 'a,
        reconcile: impl Fn(Key) -> F + Send + Sync + 'a,
    ) -> BoxFuture<'a, ()>
    where
        F: Future<Output = Result<Requeue, Error>> + Send + 'static,
    {
        self.run_applier(stop, Box::new(count_machines), Box::new(move |key| reconcile(key).boxed())).boxed()
    }

    /// Runs the applier. This function is not generic, so that the applier is compiled once for all loops.
    async fn run_applier(&self, stop: &CancellationToken, count_machines: CountMachines<'_>, reconcile: Reconcile<'_>) {
        let triggers = self.receiver.lock().take().expect("a loop is run only once");
        let label = [("controller", self.name.to_owned())];
        let durations = METRICS.reconcile_duration.get_or_create_owned(&label);
        let reconciles = METRICS.reconciles.get_or_create_owned(&label);
        let errors = METRICS.reconcile_errors.get_or_create_owned(&label);

        let (store, writer) = reflector::store();
        let objects = Arc::new(Mutex::new(ActiveObjects::new(writer, METRICS.queue_depth.get_or_create_owned(&label))));
        // The applier takes only triggers that are due, so a scheduler in front of it holds back the delayed ones.
        let due = scheduler(triggers).take_until(stop.cancelled());
        let due = due.map(|key| Ok::<_, Infallible>(objects.lock().trigger(key)));

        let start_reconcile = |object: Arc<ObjectKey>, objects: Arc<Mutex<ActiveObjects>>| {
            let key = Key::of(&object.metadata);
            objects.lock().begin(&key);
            let intervals = (count_machines(&key) / MACHINES_PER_INTERVAL).try_into().unwrap_or(u32::MAX).max(1);
            let began = Instant::now();
            let interval = tokio::time::sleep_until(began + self.min_interval * intervals);
            let interval = (!self.min_interval.is_zero()).then(|| stop.clone().run_until_cancelled_owned(interval));
            let span = error_span!("reconcile", controller = self.name, object = %key);
            let outcome = AssertUnwindSafe(reconcile(key.clone()))
                .catch_unwind()
                .map(|caught| caught.map_or_else(|_| log_panic(), log_outcome))
                .instrument(span);
            let durations = durations.clone();
            let task = tokio::spawn(async move {
                let outcome = outcome.await;
                durations.observe(began.elapsed().as_secs_f64());
                if let Some(interval) = interval {
                    interval.await;
                }
                outcome.map(|requeue_at| objects.lock().succeed(&key, requeue_at))
            });
            AbortOnDropHandle::new(task).map(|joined| joined.unwrap_or(Err(Retry::Failure)))
        };
        let error_policy = |object: Arc<ObjectKey>, retry: &Retry, objects: Arc<Mutex<ActiveObjects>>| {
            if *retry == Retry::Failure {
                errors.inc();
            }
            objects.lock().fail(&Key::of(&object.metadata), *retry)
        };
        let config = controller::Config::default().concurrency(MAX_CONCURRENT_RECONCILES);
        let mut outcomes = Box::pin(applier(start_reconcile, error_policy, objects.clone(), store, due, config));
        while outcomes.next().await.is_some() {
            reconciles.inc();
        }
    }
}

fn delay_until(moment: Timestamp) -> Duration {
    between(Timestamp::now(), moment).min(MAX_DELAY)
}

/// Why a reconcile is retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
enum Retry {
    #[error("the reconcile acted on an old view")]
    Conflict,
    #[error("the reconcile failed")]
    Failure,
}

fn log_panic() -> Result<Option<Timestamp>, Retry> {
    error!("the reconcile panicked");
    Err(Retry::Failure)
}

/// Logs the error of a reconcile. Returns the time of the requeue that it asked for, if any, or why it is retried.
fn log_outcome(outcome: Result<Requeue, Error>) -> Result<Option<Timestamp>, Retry> {
    match outcome {
        Ok(Requeue::OnChange) => Ok(None),
        Ok(Requeue::At(moment)) => Ok(Some(moment)),
        Ok(Requeue::Backoff) => Err(Retry::Failure),
        Err(error) if error.is_conflict() => {
            debug!("{error}");
            Err(Retry::Conflict)
        }
        Err(error) => {
            warn!("{error}");
            Err(Retry::Failure)
        }
    }
}

/// An object's name, as the applier's store holds it. The reconcile reads the object itself from our caches.
///
/// The applier requires a Kubernetes kind but sends no request for it, so this type poses as a ConfigMap.
#[derive(Clone, Debug, Resource)]
#[resource(inherit = ConfigMap)]
struct ObjectKey {
    metadata: ObjectMeta,
}

impl From<&Key> for ObjectKey {
    fn from(key: &Key) -> Self {
        let name = Some(key.name.to_string());
        Self { metadata: ObjectMeta { name, namespace: key.scope().map(Into::into), ..ObjectMeta::default() } }
    }
}

#[derive(Default)]
struct Activity {
    is_due: bool,
    is_running: bool,
    failures: u32,
}

/// The objects that are triggered, being reconciled or requeued.
///
/// The applier reconciles only what is in its store. That store holds these objects rather than the cached ones, so
/// that a deleted object is reconciled too.
struct ActiveObjects {
    store: Writer<ObjectKey>,
    activities: HashMap<Key, Activity>,
    queue_depth: Gauge,
}

impl ActiveObjects {
    fn new(mut store: Writer<ObjectKey>, queue_depth: Gauge) -> Self {
        store.apply_watcher_event(&watcher::Event::InitDone);
        Self { store, activities: HashMap::new(), queue_depth }
    }

    fn trigger(&mut self, key: Key) -> ObjectRef<ObjectKey> {
        let object = ObjectKey::from(&key);
        let reference = ObjectRef::from_obj(&object);
        if !self.activities.contains_key(&key) {
            self.store.apply_watcher_event(&watcher::Event::Apply(object));
        }
        self.update(key, |activity| activity.is_due = true);
        reference
    }

    fn begin(&mut self, key: &Key) {
        self.update(key.clone(), |activity| {
            activity.is_due = false;
            activity.is_running = true;
        });
    }

    fn succeed(&mut self, key: &Key, requeue_at: Option<Timestamp>) -> Action {
        let delay = requeue_at.map(delay_until);
        let activity = self.update(key.clone(), |activity| {
            activity.is_due |= delay == Some(Duration::ZERO);
            activity.is_running = false;
            activity.failures = 0;
        });
        if delay.is_none() && !activity.is_due {
            self.activities.remove(key);
            self.store.apply_watcher_event(&watcher::Event::Delete(key.into()));
        }
        delay.map_or_else(Action::await_change, Action::requeue)
    }

    fn fail(&mut self, key: &Key, retry: Retry) -> Action {
        let activity = self.update(key.clone(), |activity| {
            activity.is_running = false;
            activity.failures = activity.failures.saturating_add(1);
        });
        let first = match retry {
            Retry::Conflict => FIRST_BACKOFF_AFTER_CONFLICT,
            Retry::Failure => FIRST_BACKOFF,
        };
        let backoff = first.saturating_mul(2u32.saturating_pow(activity.failures - 1)).min(MAX_BACKOFF);
        Action::requeue(backoff.mul_f64(rand::random_range(0.5..=1.0)))
    }

    /// Applies the `change` to the object's activity, and keeps the queue depth metric in step.
    fn update(&mut self, key: Key, change: impl FnOnce(&mut Activity)) -> &Activity {
        let depth = |activity: &Activity| i64::from(activity.is_due || activity.is_running);
        let activity = self.activities.entry(key).or_default();
        let before = depth(activity);
        change(activity);
        self.queue_depth.inc_by(depth(activity) - before);
        activity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns when each reconcile began. Each takes a second, and ends as `outcome` says.
    async fn reconcile_times(triggers: &[u64], outcome: fn() -> Requeue) -> Vec<Duration> {
        let reconciler = Reconciler::new("test", Duration::ZERO);
        let stop = CancellationToken::new();
        let start = Instant::now();
        let begun = Mutex::new(Vec::new());
        let run = reconciler.run(&stop, |_| {
            begun.lock().push(start.elapsed());
            async move {
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok(outcome())
            }
        });
        let script = async {
            for &millis in triggers {
                tokio::time::sleep_until(start + Duration::from_millis(millis)).await;
                reconciler.trigger(&Key::global("a"));
            }
            tokio::time::sleep(Duration::from_secs(60)).await;
            stop.cancel();
        };
        tokio::join!(run, script);
        begun.lock().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn changes_during_a_reconcile_cause_one_more() {
        let begun = reconcile_times(&[0, 100, 200, 300], || Requeue::OnChange).await;
        assert_eq!(begun.iter().map(Duration::as_secs).collect::<Vec<_>>(), [0, 1]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_object_that_has_come_to_rest_is_reconciled_again_on_a_change() {
        let begun = reconcile_times(&[0, 1001, 5000], || Requeue::OnChange).await;
        assert_eq!(begun.iter().map(Duration::as_secs).collect::<Vec<_>>(), [0, 1, 5]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_object_with_many_machines_is_reconciled_less_often() {
        let reconciler = Reconciler::new("test", Duration::from_secs(1));
        let stop = CancellationToken::new();
        let seen = Mutex::new(String::new());
        for weight in ["1", "5"] {
            reconciler.trigger(&Key::global(weight));
        }
        let again = |key: Key| {
            seen.lock().push_str(&key.name);
            async { Ok(Requeue::NOW) }
        };
        let run = reconciler.run_sized(&stop, |key| key.name.parse::<usize>().unwrap() * MACHINES_PER_INTERVAL, again);
        tokio::time::timeout(Duration::from_millis(9500), run).await.unwrap_err();
        assert_eq!(['1', '5'].map(|name| seen.lock().matches(name).count()), [10, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_and_panics_back_off() {
        for outcome in [|| Requeue::Backoff, || panic!("a bug")] {
            let count = reconcile_times(&[0], outcome).await.len();
            assert!((8..=10).contains(&count), "{count} reconciles");
        }
    }
}
