//! The state of the fleet, counted from the caches at each scrape. Only the leader reports it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use engine::rollout::progress::{Progress, State};
use machinist::api::crds::Api;
use machinist::api::labels;
use machinist::cluster::Key;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use crate::fleet::ServedApi;
use crate::fleet::buffers::BufferReport;
use crate::fleet::deployment::Deployment;
use crate::fleet::machine::Machine;
use crate::fleet::pool::Provisioner;
use crate::fleet::snapshot::Scheduling;
use crate::loops::machine::MachineLoop;
use crate::loops::scale_up::ScaleUpLoop;

/// The name and the help text of a gauge.
type Gauge = (&'static str, &'static str);

const MACHINES: Gauge = ("machines", "Machines by phase.");
const HELD: Gauge = ("machines_held", "Machines that are held, by reason.");
const DRAIN_BLOCKED: Gauge = ("drain_blocked", "1 if a drain waits for a pod or a volume that does not go.");
const DRAIN_FORCED_AT: Gauge = ("drain_force_timestamp_seconds", "When a drain will use force.");
const REPLICAS: Gauge = ("deployment_replicas", "A deployment's machines, by state.");
const ROLLING: Gauge = ("rollout_in_progress", "1 while a rollout is neither complete nor paused.");
const OVERDUE: Gauge = ("rollout_deadline_exceeded", "1 if it has missed its progress deadline.");
const PROGRESSED_AT: Gauge = ("rollout_progress_timestamp_seconds", "When it last made progress.");
const USAGE: Gauge = ("provisioner_usage", "The capacity of a Provisioner's machines.");
const LIMIT: Gauge = ("provisioner_limit", "The most that it may be.");
const UNPLACED: Gauge = ("unplaced_pods", "Pending pods that no machine is launched for.");
const HEADROOM: Gauge = ("headroom_pods", "The pods that a CapacityBuffer wants room for, and those that have it.");
/// These two gauges are summed in millionths, and reported in units.
const PRICE: Gauge = ("price_per_hour", "What a Provisioner's machines cost for an hour.");
const HEADROOM_PRICE: Gauge =
    ("headroom_price_per_hour", "A CapacityBuffer's share of what its machines cost for an hour.");

type Samples = BTreeMap<Gauge, BTreeMap<Vec<(&'static str, String)>, i64>>;

#[derive(Default)]
pub struct FleetCollector {
    /// There is one machine loop for each API.
    pub machine_loops: Vec<Arc<MachineLoop>>,
    pub scale_up: Option<Arc<ScaleUpLoop>>,
    pub scheduling: Option<Arc<Scheduling>>,
}

impl FleetCollector {
    fn sample(&self) -> Samples {
        let mut all = Samples::new();
        // All pools plan together, so the first of their APIs has the pods that none of them serves.
        let mut scale_up = self.scale_up.as_ref();
        for machine_loop in &self.machine_loops {
            let api = &machine_loop.api;
            let mut sampler = Sampler { api: api.api, samples: &mut all };
            sampler.machines(machine_loop);
            for deployment in api.deployments.iter().flat_map(|caches| caches.deployments.all()) {
                sampler.deployment(&*deployment);
            }
            if let Some(provisioners) = &api.provisioners {
                for provisioner in provisioners.all().iter().filter(|provisioner| provisioner.suspension().is_none()) {
                    sampler.provisioner(api, &**provisioner);
                }
                if let Some(scale_up) = scale_up.take() {
                    sampler.add(
                        UNPLACED,
                        &Key::default(),
                        &[],
                        scale_up.unplaced_pods().try_into().unwrap_or(i64::MAX),
                    );
                }
            }
        }
        if let Some(scheduling) = &self.scheduling {
            for report in &scheduling.buffers.headroom().reports {
                sample_buffer(&mut all, report);
            }
        }
        all
    }
}

/// A buffer belongs to no API.
fn sample_buffer(samples: &mut Samples, report: &BufferReport) {
    let labels = vec![("namespace", report.key.namespace.to_string()), ("buffer", report.key.name.to_string())];
    for (state, count) in [("wanted", report.wanted), ("ready", report.ready)] {
        let labels = labels.iter().cloned().chain([("state", state.into())]).collect();
        samples.entry(HEADROOM).or_default().insert(labels, count.into());
    }
    samples.entry(HEADROOM_PRICE).or_default().insert(labels, report.price.try_into().unwrap_or(i64::MAX));
}

/// Adds the samples of one API.
struct Sampler<'a> {
    api: Api,
    samples: &'a mut Samples,
}

impl Sampler<'_> {
    fn machines(&mut self, machine_loop: &MachineLoop) {
        // Another Karpenter's NodeClaims have no stage, and would all count as being created.
        let is_foreign = |machine: &Arc<dyn Machine>| machine.provisioned().is_some() && machine.suspension().is_some();
        for machine in
            machine_loop.api.machines.all().into_iter().filter(|machine| !is_foreign(machine) && !machine.backs_claim())
        {
            // Anyone may have written the phase.
            let phase = Some(machine.phase()).filter(|phase| labels::is_value(phase)).unwrap_or("Unknown".into());
            self.add(MACHINES, machine.key(), &[("phase", &phase)], 1);
            if let Some(hold) = machine.observed().hold {
                self.add(HELD, machine.key(), &[("reason", hold.reason.as_str())], 1);
            }
        }
        for (key, drain) in machine_loop.drains() {
            let machine = [("machine", &*key.name)];
            self.add(DRAIN_BLOCKED, &key, &machine, drain.blocked.into());
            if let Some(moment) = drain.forced_at {
                self.add(DRAIN_FORCED_AT, &key, &machine, moment.as_second());
            }
        }
    }

    fn deployment(&mut self, deployment: &dyn Deployment) {
        let key = deployment.key();
        let name = ("deployment", &*key.name);
        let status = deployment.status();
        let counts = [
            ("desired", deployment.replicas()),
            ("current", Some(status.counts.replicas)),
            ("updated", Some(status.counts.updated)),
            ("ready", Some(status.counts.ready)),
            ("available", Some(status.counts.available)),
        ];
        for (state, count) in counts {
            if let Some(count) = count {
                self.add(REPLICAS, key, &[name, ("state", state)], count.into());
            }
        }
        if let Some(Progress { state, since }) = status.progress {
            self.add(ROLLING, key, &[name], (!matches!(state, State::Complete | State::Paused)).into());
            self.add(OVERDUE, key, &[name], (state == State::Overdue).into());
            self.add(PROGRESSED_AT, key, &[name], since.as_second());
        }
    }

    fn provisioner(&mut self, api: &ServedApi, provisioner: &dyn Provisioner) {
        let key = provisioner.key();
        let name = ("provisioner", &*key.name);
        let machines = api.machines_of_provisioner(key);
        let prices = machines.iter().filter_map(|machine| Some(machine.state().launch.as_ref()?.price_micros));
        self.add(PRICE, key, &[name], prices.fold(0, u64::saturating_add).try_into().unwrap_or(i64::MAX));
        let limits = provisioner.spec().ok().and_then(|spec| spec.limits).unwrap_or_default();
        for (gauge, amounts) in [(USAGE, provisioner.status().usage), (LIMIT, limits)] {
            for (resource, millis) in amounts.iter().filter(|(resource, _)| labels::validate("", resource, "").is_ok())
            {
                self.add(gauge, key, &[name, ("resource", resource)], millis / 1000);
            }
        }
    }

    fn add(&mut self, gauge: Gauge, object: &Key, more: &[(&'static str, &str)], value: i64) {
        let labels =
            [("api", self.api.name()), ("namespace", &object.namespace)].into_iter().chain(more.iter().copied());
        let labels = labels.map(|(name, value)| (name, value.to_owned())).collect();
        let sum = self.samples.entry(gauge).or_default().entry(labels).or_default();
        *sum = sum.saturating_add(value);
    }
}

impl Collector for FleetCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for (gauge @ (name, help), samples) in self.sample() {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, value) in &samples {
                let mut sample = family.encode_family(labels)?;
                if [PRICE, HEADROOM_PRICE].contains(&gauge) {
                    #[expect(clippy::cast_precision_loss, reason = "no price comes near 2^53")]
                    sample.encode_gauge(&(*value as f64 / 1e6))?;
                } else {
                    sample.encode_gauge(value)?;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for FleetCollector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FleetCollector")
    }
}
