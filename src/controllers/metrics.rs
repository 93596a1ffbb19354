//! The state of the fleet, counted from the caches at each scrape. Only the leader reports it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use engine::rollout::progress::{Progress, State};
use engine::schedule::Resources;
use machinist::api::crds::Api;
use machinist::api::labels;
use machinist::cluster::Key;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use super::machine::{MachineKind, MachineLoop};

/// It is counted in millionths.
const PRICE: &str = "price_per_hour";

type Labels = Vec<(&'static str, String)>;

/// An API's loops.
pub trait Reporter: Send + Sync {
    fn report(&self, gauges: &mut Gauges);
}

pub struct Gauges {
    /// Whose turn it is.
    api: Api,
    /// By name and help text.
    samples: BTreeMap<(&'static str, &'static str), BTreeMap<Labels, i64>>,
}

impl Gauges {
    pub fn machines<K: MachineKind>(&mut self, machines: &MachineLoop<K>) {
        for machine in machines.machines.all() {
            // Anyone may have written these.
            let phase =
                Some(K::phase(&machine.status)).filter(|phase| labels::is_value(phase)).unwrap_or("Unknown".into());
            self.add(("machines", "Machines by phase."), machine.key(), &[("phase", &phase)], 1);
            if let Some(reason) = K::record(&machine).held_for.filter(|reason| labels::is_value(reason)) {
                self.add(
                    ("machines_held", "Machines that are held, by reason."),
                    machine.key(),
                    &[("reason", reason)],
                    1,
                );
            }
        }
        for (key, outlook) in machines.drains() {
            let machine = [("machine", &*key.name)];
            let blocked = ("drain_blocked", "1 if a drain waits for a pod or a volume that does not go.");
            self.add(blocked, &key, &machine, outlook.blocked.into());
            if let Some(moment) = outlook.forced_at {
                self.add(
                    ("drain_force_timestamp_seconds", "When a drain will use force."),
                    &key,
                    &machine,
                    moment.as_second(),
                );
            }
        }
    }

    /// The `counted` machines are all, the updated, the ready and the available ones.
    pub fn deployment(&mut self, key: &Key, desired: Option<u32>, counted: [u32; 4], progress: Option<Progress>) {
        let name = ("deployment", &*key.name);
        let counted = ["current", "updated", "ready", "available"].into_iter().zip(counted);
        for (state, count) in desired.map(|desired| ("desired", desired)).into_iter().chain(counted) {
            self.add(
                ("deployment_replicas", "A deployment's machines, by state."),
                key,
                &[name, ("state", state)],
                count.into(),
            );
        }
        let Some(Progress { state, since }) = progress else { return };
        let rolling = !matches!(state, State::Complete | State::Paused);
        for (gauge, value) in [
            (("rollout_in_progress", "1 while a rollout is neither complete nor paused."), rolling.into()),
            (
                ("rollout_deadline_exceeded", "1 if it has missed its progress deadline."),
                (state == State::Overdue).into(),
            ),
            (("rollout_progress_timestamp_seconds", "When it last made progress."), since.as_second()),
        ] {
            self.add(gauge, key, &[name], value);
        }
    }

    /// In whole cores, bytes or units.
    pub fn provisioner(&mut self, key: &Key, usage: &Resources, limits: &Resources) {
        for (gauge, amounts) in [
            (("provisioner_usage", "The capacity of a Provisioner's machines."), usage),
            (("provisioner_limit", "The most that it may be."), limits),
        ] {
            for (resource, amount) in amounts.iter().filter(|(resource, _)| labels::validate("", resource, "").is_ok())
            {
                self.add(gauge, key, &[("provisioner", &key.name), ("resource", resource)], amount / 1000);
            }
        }
    }

    pub fn price(&mut self, provisioner: &Key, micros: u64) {
        let gauge = (PRICE, "What a Provisioner's machines cost for an hour.");
        self.add(gauge, provisioner, &[("provisioner", &provisioner.name)], micros.try_into().unwrap_or(i64::MAX));
    }

    pub fn unplaced_pods(&mut self, count: usize) {
        let gauge = ("unplaced_pods", "Pending pods that no machine is launched for.");
        self.add(gauge, &Key::default(), &[], count.try_into().unwrap_or(i64::MAX));
    }

    fn add(&mut self, gauge: (&'static str, &'static str), object: &Key, more: &[(&'static str, &str)], value: i64) {
        let labels =
            [("api", self.api.name()), ("namespace", &object.namespace)].into_iter().chain(more.iter().copied());
        let labels = labels.map(|(name, value)| (name, value.to_owned())).collect();
        *self.samples.entry(gauge).or_default().entry(labels).or_default() += value;
    }
}

pub struct Fleet(pub Vec<(Api, Arc<dyn Reporter>)>);

impl Collector for Fleet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut samples = BTreeMap::new();
        for (api, reporter) in &self.0 {
            let mut gauges = Gauges { api: *api, samples };
            reporter.report(&mut gauges);
            samples = gauges.samples;
        }
        for ((name, help), samples) in samples {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            for (labels, value) in &samples {
                #[expect(clippy::cast_precision_loss, reason = "no price comes near")]
                let price = *value as f64 / 1e6;
                let mut sample = gauge.encode_family(labels)?;
                if name == PRICE { sample.encode_gauge(&price) } else { sample.encode_gauge(value) }?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fleet")
    }
}
