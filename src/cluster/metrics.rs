//! The manager's counters and histograms. Their names and labels are a stable interface, listed in
//! `docs/monitoring.md`.

use std::sync::LazyLock;

use parking_lot::RwLock;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::metrics::info::Info;
use prometheus_client::registry::{Metric, Registry};

pub type By<const LABELS: usize, M> = Family<[(&'static str, String); LABELS], M>;

pub struct Metrics {
    registry: RwLock<Registry>,
    /// The metrics that keep another program's names, and so have no `machinist` prefix.
    unprefixed: RwLock<Registry>,
    pub leader: Gauge,
    pub reconciles: By<1, Counter>,
    pub reconcile_errors: By<1, Counter>,
    pub reconcile_duration: By<1, Histogram>,
    pub queue_depth: By<1, Gauge>,
    pub api_requests: By<3, Counter>,
    pub api_request_duration: By<2, Histogram>,
    pub driver_calls: By<3, Counter>,
    pub driver_call_duration: By<2, Histogram>,
    pub openstack_requests: By<3, Counter>,
    pub join_duration: Histogram,
    pub drain_duration: Histogram,
    pub forced_drains: Counter,
    pub orphans: By<1, Gauge>,
    pub orphans_deleted: Counter,
    pub moves: By<2, Counter>,
}

pub fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
    registry.register(name, help, metric.clone());
    metric
}

/// Returns a family of histograms for the duration of calls, with buckets from 1 ms to about a minute.
pub fn calls<const LABELS: usize>() -> By<LABELS, Histogram> {
    Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 9)))
}

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    // These buckets go from 1 s to about two hours.
    let waits = || Histogram::new(exponential_buckets(1.0, 2.0, 14));

    let mut registry = Registry::with_prefix("machinist");
    let all = &mut registry;
    all.register("build", "The release that is running", Info::new([("version", env!("CARGO_PKG_VERSION"))]));
    Metrics {
        leader: add(all, "leader", "1 if this manager is the one that acts", Gauge::default()),
        reconciles: add(all, "reconciles", "Passes over an object", Family::default()),
        reconcile_errors: add(all, "reconcile_errors", "Passes that failed and will be retried", Family::default()),
        reconcile_duration: add(all, "reconcile_duration_seconds", "How long a pass took", calls()),
        queue_depth: add(all, "queue_depth", "Objects whose pass is due or running", Family::default()),
        api_requests: add(all, "api_requests", "Requests to an API server", Family::default()),
        api_request_duration: add(all, "api_request_duration_seconds", "The time until an answer began", calls()),
        driver_calls: add(all, "driver_calls", "Calls to a driver", Family::default()),
        driver_call_duration: add(all, "driver_call_duration_seconds", "How long a call took", calls()),
        openstack_requests: add(all, "openstack_requests", "Requests to OpenStack", Family::default()),
        join_duration: add(all, "join_duration_seconds", "From a Machine's creation until it was Running", waits()),
        drain_duration: add(all, "drain_duration_seconds", "How long a drain took", waits()),
        forced_drains: add(all, "forced_drains", "Times that a drain used force", Counter::default()),
        orphans: add(all, "orphans", "Machines that are gone and have left something in a cloud", Family::default()),
        orphans_deleted: add(all, "orphans_deleted", "Orphans that were deleted", Counter::default()),
        moves: add(all, "moves", "Moves that came to their drain, or were undone", Family::default()),
        registry: RwLock::new(registry),
        unprefixed: RwLock::default(),
    }
});

impl Metrics {
    /// Registers a collector, whose metrics are computed at each scrape.
    pub fn collect(&self, collector: impl Collector) {
        self.registry.write().register_collector(Box::new(collector));
    }

    pub fn collect_unprefixed(&self, collector: impl Collector) {
        self.unprefixed.write().register_collector(Box::new(collector));
    }

    pub fn register_as<T>(&self, prefix: &str, register: impl FnOnce(&mut Registry) -> T) -> T {
        register(self.unprefixed.write().sub_registry_with_prefix(prefix))
    }

    /// Returns all metrics in the OpenMetrics text format.
    pub fn text(&self) -> Result<String, std::fmt::Error> {
        let mut text = String::new();
        encode_registry(&mut text, &self.unprefixed.read())?;
        encode(&mut text, &self.registry.read()).map(|()| text)
    }
}
