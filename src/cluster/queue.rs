//! A reconcile loop's work queue: one pass at a time for each object, exact deadlines, and backoff with jitter.

use std::collections::{BTreeSet, HashMap};
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use engine::time::between;
use futures::FutureExt;
use futures::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, debug, error, error_span, warn};

use super::metrics::METRICS;
use super::{Error, Key};

/// High, so that passes which hang on one driver leave room for all others. Requests have a limit of their own.
const PASSES_AT_ONCE: usize = 2048;
/// A pass over more machines comes less often, or its cost would grow with the square of their number.
const MACHINES_PER_PACE: usize = 500;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const FIRST_BACKOFF_WHEN_STALE: Duration = Duration::from_millis(2);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// Deadlines are in wall time and timers are not, so a far one is worked out again now and then.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

/// When an object needs its next pass, unless a change brings it back sooner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    OnChange,
    At(Timestamp),
    /// Something is wrong, and has been reported.
    Backoff,
}

impl Next {
    pub const NOW: Self = Self::At(Timestamp::MIN);

    pub fn earliest(moments: impl IntoIterator<Item = Timestamp>) -> Self {
        moments.into_iter().min().map_or(Self::OnChange, Self::At)
    }
}

type Weigh<'a> = Box<dyn Fn(&Key) -> usize + Send + 'a>;
type Reconcile<'a> = Box<dyn Fn(Key) -> BoxFuture<'static, Result<Next, Error>> + Send + 'a>;

#[derive(Default)]
struct Slot {
    due: Option<Instant>,
    running: bool,
    failures: u32,
}

#[derive(Default)]
struct Schedule {
    slots: HashMap<Key, Slot>,
    /// The slots that are due at some time and not running.
    waiting: BTreeSet<(Instant, Key)>,
}

pub struct Queue {
    name: &'static str,
    /// The least time between two passes over one object, so that a burst of changes is handled as one.
    pace: Duration,
    schedule: Mutex<Schedule>,
    changed: Notify,
}

impl Queue {
    pub fn new(name: &'static str, pace: Duration) -> Self {
        Self { name, pace, schedule: Mutex::default(), changed: Notify::new() }
    }

    pub fn add(&self, key: &Key) {
        self.add_after(key, Duration::ZERO);
    }

    pub fn add_at(&self, key: &Key, moment: Timestamp) {
        self.add_after(key, between(Timestamp::now(), moment).min(LONGEST_SLEEP));
    }

    pub fn add_after(&self, key: &Key, delay: Duration) {
        self.schedule.lock().add(key, Instant::now() + delay);
        self.changed.notify_one();
    }

    /// Runs passes until `stop`, and then lets those that have begun finish.
    pub fn run<'a, F>(
        &'a self,
        stop: &'a CancellationToken,
        reconcile: impl Fn(Key) -> F + Send + 'a,
    ) -> BoxFuture<'a, ()>
    where
        F: Future<Output = Result<Next, Error>> + Send + 'static,
    {
        self.run_sized(stop, |_| 1, reconcile)
    }

    /// For passes that look at so many `machines`.
    pub fn run_sized<'a, F>(
        &'a self,
        stop: &'a CancellationToken,
        machines: impl Fn(&Key) -> usize + Send + 'a,
        reconcile: impl Fn(Key) -> F + Send + 'a,
    ) -> BoxFuture<'a, ()>
    where
        F: Future<Output = Result<Next, Error>> + Send + 'static,
    {
        self.dispatch(stop, Box::new(machines), Box::new(move |key| reconcile(key).boxed())).boxed()
    }

    /// It is not generic, so that it and tokio's task are compiled once for all loops.
    async fn dispatch(&self, stop: &CancellationToken, machines: Weigh<'_>, reconcile: Reconcile<'_>) {
        let mut passes = JoinSet::new();
        let label = [("controller", self.name.to_owned())];
        let depth = METRICS.queue_depth.get_or_create_owned(&label);
        let durations = METRICS.reconcile_duration.get_or_create_owned(&label);
        let [count, errors] =
            [&METRICS.reconciles, &METRICS.reconcile_errors].map(|all| all.get_or_create_owned(&label));
        loop {
            while passes.len() < PASSES_AT_ONCE
                && !stop.is_cancelled()
                && let Some(key) = self.take_due()
            {
                let span = error_span!("reconcile", controller = self.name, object = %key);
                let weight = (machines(&key) / MACHINES_PER_PACE).try_into().unwrap_or(u32::MAX).max(1);
                let (began, pace, durations) = (Instant::now(), self.pace * weight, durations.clone());
                let pass = AssertUnwindSafe(reconcile(key.clone())).catch_unwind().map(judge);
                let rest = stop.clone().run_until_cancelled_owned(tokio::time::sleep_until(began + pace));
                passes.spawn(pass.instrument(span).then(async move |verdict| {
                    durations.observe(began.elapsed().as_secs_f64());
                    rest.await;
                    (key, verdict)
                }));
            }
            let due =
                self.schedule.lock().waiting.first().map(|(due, _)| *due).filter(|_| passes.len() < PASSES_AT_ONCE);
            let now = Instant::now();
            let overdue = self.schedule.lock().waiting.iter().take_while(|(due, _)| *due <= now).count();
            depth.set((passes.len() + overdue).try_into().unwrap_or(i64::MAX));
            tokio::select! {
                () = stop.cancelled() => break,
                Some(Ok((key, verdict))) = passes.join_next() => {
                    count.inc();
                    errors.inc_by(matches!(verdict, Verdict::Failed).into());
                    self.schedule.lock().finish(&key, verdict);
                }
                () = tokio::time::sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
                () = self.changed.notified() => {}
            }
        }
        passes.join_all().await;
    }

    fn take_due(&self) -> Option<Key> {
        let mut schedule = self.schedule.lock();
        schedule.waiting.first().filter(|(due, _)| *due <= Instant::now())?;
        let (_, key) = schedule.waiting.pop_first()?;
        let slot = schedule.slots.get_mut(&key)?;
        (slot.due, slot.running) = (None, true);
        Some(key)
    }
}

#[derive(Clone, Copy)]
enum Verdict {
    Done(Option<Timestamp>),
    Stale,
    Failed,
}

fn judge(outcome: std::thread::Result<Result<Next, Error>>) -> Verdict {
    match outcome {
        Ok(Ok(Next::OnChange)) => return Verdict::Done(None),
        Ok(Ok(Next::At(moment))) => return Verdict::Done(Some(moment)),
        Ok(Err(error)) if error.is_stale() => {
            debug!("{error}");
            return Verdict::Stale;
        }
        Ok(Ok(Next::Backoff)) => {}
        Ok(Err(error)) => warn!("{error}"),
        Err(_) => error!("the pass panicked"),
    }
    Verdict::Failed
}

impl Schedule {
    fn add(&mut self, key: &Key, due: Instant) {
        let slot = self.slots.entry(key.clone()).or_default();
        if slot.due.is_some_and(|sooner| sooner <= due) {
            return;
        }
        let later = slot.due.replace(due);
        if !slot.running {
            later.map(|later| self.waiting.remove(&(later, key.clone())));
            self.waiting.insert((due, key.clone()));
        }
    }

    fn finish(&mut self, key: &Key, verdict: Verdict) {
        let Some(Slot { due: asked, failures, .. }) = self.slots.remove(key) else { return };
        let delay = match verdict {
            Verdict::Done(moment) => moment.map(|moment| between(Timestamp::now(), moment).min(LONGEST_SLEEP)),
            Verdict::Stale | Verdict::Failed => {
                let first_backoff =
                    if matches!(verdict, Verdict::Stale) { FIRST_BACKOFF_WHEN_STALE } else { FIRST_BACKOFF };
                self.slots.insert(key.clone(), Slot { failures: failures.saturating_add(1), ..Slot::default() });
                let backoff = first_backoff.saturating_mul(2u32.saturating_pow(failures)).min(LONGEST_BACKOFF);
                Some(backoff.mul_f64(rand::random_range(0.5..=1.0)))
            }
        };
        if let Some(due) = asked.into_iter().chain(delay.map(|delay| Instant::now() + delay)).min() {
            self.add(key, due);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;

    /// When each pass began within a minute, each of which takes a second and ends as `outcome` says.
    async fn passes(adds: &[u64], outcome: fn() -> Next) -> Vec<Duration> {
        let (queue, stop) = (Queue::new("test", Duration::ZERO), CancellationToken::new());
        let (start, begun) = (Instant::now(), Arc::new(Mutex::new(Vec::new())));
        let run = queue.run(&stop, |_| {
            begun.lock().push(start.elapsed());
            async move {
                tokio::time::sleep(Duration::from_secs(1)).await;
                Ok(outcome())
            }
        });
        let script = async {
            for &millis in adds {
                tokio::time::sleep_until(start + Duration::from_millis(millis)).await;
                queue.add(&Key::global("a"));
            }
            tokio::time::sleep(Duration::from_secs(60)).await;
            stop.cancel();
        };
        tokio::join!(run, script);
        begun.lock().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn changes_during_a_pass_cause_one_more() {
        assert_eq!(passes(&[0, 100, 200, 300], || Next::OnChange).await, [Duration::ZERO, Duration::from_secs(1)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_heavy_object_is_looked_at_less_often() {
        let (queue, stop) = (Queue::new("test", Duration::from_secs(1)), CancellationToken::new());
        let seen = Mutex::new(String::new());
        for weight in ["1", "5"] {
            queue.add(&Key::global(weight));
        }
        let again = |key: Key| {
            seen.lock().push_str(&key.name);
            async { Ok(Next::NOW) }
        };
        let run = queue.run_sized(&stop, |key| key.name.parse::<usize>().unwrap() * MACHINES_PER_PACE, again);
        tokio::time::timeout(Duration::from_millis(9500), run).await.unwrap_err();
        assert_eq!(['1', '5'].map(|name| seen.lock().matches(name).count()), [10, 2]);
    }

    #[tokio::test(start_paused = true)]
    async fn failures_and_panics_back_off() {
        for outcome in [|| Next::Backoff, || panic!("a bug")] {
            let count = passes(&[0], outcome).await.len();
            assert!((8..=10).contains(&count), "{count} passes");
        }
    }
}
