//! The state of the fleet, counted from the caches at each scrape. Only the leader reports it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use super::{Gardener, deployment};
use crate::api::crds::Api;
use crate::api::gardener::Phase;
use crate::api::labels;
use crate::cluster::Key;
use crate::controllers::machine::MachineKind;
use crate::engine::rollout::progress::State;

type Labels = Vec<(&'static str, String)>;

/// Gauges by name and help text, each with its samples.
#[derive(Default)]
struct Gauges(BTreeMap<(&'static str, &'static str), BTreeMap<Labels, i64>>);

impl Gauges {
    fn add(&mut self, gauge: (&'static str, &'static str), object: &Key, more: &[(&'static str, &str)], value: i64) {
        let labels =
            [("api", Api::Gardener.name()), ("namespace", &object.namespace)].into_iter().chain(more.iter().copied());
        *self
            .0
            .entry(gauge)
            .or_default()
            .entry(labels.map(|(name, value)| (name, value.to_owned())).collect())
            .or_default() += value;
    }
}

pub struct Fleet(pub Arc<Gardener>);

impl Fleet {
    fn machines(&self, gauges: &mut Gauges) {
        for machine in self.0.machines.all() {
            let phase = match machine.status.phase() {
                Phase::Empty => "Creating".to_owned(),
                // Anyone may have written it, and it is not escaped.
                Phase::Other(phase) => {
                    if labels::is_value(phase) {
                        phase.clone()
                    } else {
                        "Unknown".to_owned()
                    }
                }
                phase => format!("{phase:?}"),
            };
            gauges.add(("machines", "Machines by phase."), machine.key(), &[("phase", &phase)], 1);
            if let Some(reason) = MachineKind::record(&machine).held_for.filter(|reason| labels::is_value(reason)) {
                gauges.add(
                    ("machines_held", "Machines that are held, by reason."),
                    machine.key(),
                    &[("reason", reason)],
                    1,
                );
            }
        }
        for (key, outlook) in self.0.machine_loop.drains() {
            let machine = [("machine", &*key.name)];
            gauges.add(
                ("drain_blocked", "1 if a drain waits for a pod or a volume that does not go."),
                &key,
                &machine,
                outlook.blocked.into(),
            );
            if let Some(moment) = outlook.forced_at {
                gauges.add(
                    ("drain_force_timestamp_seconds", "When a drain will use force."),
                    &key,
                    &machine,
                    moment.as_second(),
                );
            }
        }
    }

    fn deployments(&self, gauges: &mut Gauges) {
        for stored in self.0.deployments.all() {
            let (key, status, name) = (stored.key(), &stored.status, ("deployment", stored.name()));
            let desired = stored.spec.iter().map(|spec| ("desired", spec.replicas.unwrap_or(0)));
            let counted = [
                ("current", status.replicas),
                ("updated", status.updated_replicas),
                ("ready", status.ready_replicas),
                ("available", status.available_replicas),
            ];
            for (state, count) in desired.chain(counted) {
                gauges.add(
                    ("deployment_replicas", "A deployment's machines, by state."),
                    key,
                    &[name, ("state", state)],
                    count.into(),
                );
            }
            let Some(progress) = deployment::recorded_progress(status) else { continue };
            let rolling = !matches!(progress.state, State::Complete | State::Paused);
            for (gauge, value) in [
                (("rollout_in_progress", "1 while a rollout is neither complete nor paused."), rolling.into()),
                (
                    ("rollout_deadline_exceeded", "1 if it has missed its progress deadline."),
                    (progress.state == State::Overdue).into(),
                ),
                (("rollout_progress_timestamp_seconds", "When it last made progress."), progress.since.as_second()),
            ] {
                gauges.add(gauge, key, &[name], value);
            }
        }
    }
}

impl Collector for Fleet {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut gauges = Gauges::default();
        self.machines(&mut gauges);
        self.deployments(&mut gauges);
        for ((name, help), samples) in gauges.0 {
            let mut gauge = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
            samples.iter().try_for_each(|(labels, value)| gauge.encode_family(labels)?.encode_gauge(value))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Fleet")
    }
}
