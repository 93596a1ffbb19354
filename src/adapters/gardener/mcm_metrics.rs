//! machine-controller-manager's metrics, for the dashboards and alerts that read them.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use engine::Reason;
use engine::lifecycle::Stage;
use engine::rollout::Portion;
use engine::time::between;
use jiff::Timestamp;
use machinist::api::IntOrPercent;
use machinist::api::gardener::{ClassRef, FailedMachine, Machine, Phase, StrategyType, names};
use machinist::cluster::{Meta, Stored};
use parking_lot::Mutex;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::DescriptorEncoder;
use prometheus_client::metrics::MetricType;

use super::{Gardener, machine_status};

type Labels = Vec<(&'static str, String)>;

/// The samples of each metric, by its name without `mcm_`.
#[derive(Clone, Default)]
struct Samples(BTreeMap<String, BTreeMap<Labels, f64>>);

impl Samples {
    fn at(&mut self, name: &str, labels: Labels) -> &mut f64 {
        self.0.entry(name.into()).or_default().entry(labels).or_default()
    }

    fn about(&mut self, prefix: &'static str, object: &Meta) -> About<'_> {
        *self.at(&format!("{prefix}_items_total"), Vec::new()) += 1.0;
        let labels = vec![("name", object.name().into()), ("namespace", object.key().namespace.to_string())];
        About { samples: self, prefix, labels, created: object.created }
    }
}

/// The samples of one object.
struct About<'a> {
    samples: &'a mut Samples,
    prefix: &'static str,
    labels: Labels,
    created: Timestamp,
}

impl About<'_> {
    fn set(&mut self, name: &str, more: &[(&'static str, Option<&str>)], value: f64) {
        let more = more.iter().map(|(label, value)| (*label, value.unwrap_or_default().to_owned()));
        let labels = self.labels.iter().cloned().chain(more).collect();
        *self.samples.at(&format!("{}_{name}", self.prefix), labels) = value;
    }

    fn info(&mut self, more: &[(&'static str, Option<&str>)]) {
        let created = self.created.as_second().to_string();
        self.set("info", &[&[("createdAt", Some(&*created))], more].concat(), 1.0);
    }

    fn counts(&mut self, counts: &[(&str, Option<u32>)]) {
        for (name, count) in counts {
            if let Some(count) = *count {
                self.set(name, &[], count.into());
            }
        }
    }

    fn condition(&mut self, kind: &str, status: &str) {
        let value = match status {
            "False" => 0.0,
            "True" => 1.0,
            _ => 2.0,
        };
        self.set("status_condition", &[("condition", Some(kind))], value);
    }

    fn failed(&mut self, machines: &[FailedMachine]) {
        for machine in machines {
            let operation = machine.last_operation.clone().unwrap_or_default();
            let labels = [
                ("failed_machine_name", &machine.name),
                ("failed_machine_provider_id", &machine.provider_id),
                ("failed_machine_owner_ref", &machine.owner_ref),
                ("failed_machine_last_operation_state", &operation.state),
                ("failed_machine_last_operation_machine_operation_type", &operation.r#type),
            ];
            self.set("failed_machines", &labels.map(|(label, value)| (label, value.as_deref())), 1.0);
        }
    }
}

/// The metrics that cannot be read from the objects, and so are recorded as the Machines change.
#[derive(Default)]
struct History {
    durations: Samples,
    counters: Samples,
}

pub struct Exporter {
    api: Arc<Gardener>,
    history: Arc<Mutex<History>>,
}

impl Exporter {
    pub fn start(api: &Arc<Gardener>) -> Self {
        let history = Arc::<Mutex<History>>::default();
        history.lock().counters.at("machine_stale_machines", Vec::new());
        let this = api.clone();
        let shared = history.clone();
        api.machines.subscribe(move |change| {
            if let Some(old) = &change.old {
                shared.lock().record(&this, old, change.new.as_deref());
            }
        });
        Self { api: api.clone(), history }
    }

    fn machines(&self, samples: &mut Samples) {
        let mut halted = false;
        for machine in self.api.machines.all() {
            let mut about = samples.about("machine", &machine);
            let observed = machine_status::read(&machine);
            halted |= observed.is_held_for(Reason::HealingHalted);
            let ClassRef { api_group, kind, name } =
                machine.spec.iter().find_map(|spec| spec.class.clone()).unwrap_or_default();
            about.info(&[
                ("spec_provider_id", observed.provider_id),
                ("spec_class_api_group", api_group.as_deref()),
                ("spec_class_kind", kind.as_deref()),
                ("spec_class_name", name.as_deref()),
                ("node_name", machine.labels.get(names::NODE).map(String::as_str)),
            ]);
            let phase = match machine.status.phase() {
                Phase::Terminating => -4.0,
                Phase::Failed => -3.0,
                Phase::CrashLoopBackOff => -2.0,
                Phase::Unknown => -1.0,
                Phase::Running => 1.0,
                _ => 0.0,
            };
            about.set("current_status_phase", &[], phase);
            for condition in &machine.status.conditions {
                about.condition(&condition.r#type, &condition.status);
            }
        }
        *samples.at("machine_controller_frozen", Vec::new()) = halted.into();
    }

    fn sets(&self, samples: &mut Samples) {
        for set in self.api.sets.all() {
            let mut about = samples.about("machine_set", &set);
            let status = &set.status;
            let spec = set.spec.clone().unwrap_or_default();
            let ClassRef { api_group, kind, name } = spec.machine_class.unwrap_or_default();
            about.info(&[
                ("spec_machine_class_api_group", api_group.as_deref()),
                ("spec_machine_class_kind", kind.as_deref()),
                ("spec_machine_class_name", name.as_deref()),
            ]);
            about.counts(&[
                ("info_spec_replicas", spec.replicas.or(Some(0))),
                ("info_spec_min_ready_seconds", spec.min_ready_seconds.or(Some(0))),
                ("status_replicas", Some(status.replicas)),
                ("status_ready_replicas", Some(status.ready_replicas)),
                ("status_available_replicas", Some(status.available_replicas)),
                ("status_fully_labelled_replicas", Some(status.fully_labeled_replicas)),
            ]);
            for condition in &status.conditions {
                about.condition(&condition.r#type, &condition.status);
            }
            about.failed(&status.failed_machines);
        }
    }

    fn deployments(&self, samples: &mut Samples) {
        for deployment in self.api.deployments.all() {
            let mut about = samples.about("machine_deployment", &deployment);
            let status = &deployment.status;
            let spec = deployment.spec.clone().unwrap_or_default();
            let kind =
                spec.strategy.as_ref().and_then(|strategy| strategy.r#type).unwrap_or(StrategyType::RollingUpdate);
            let rolling = spec
                .strategy
                .as_ref()
                .and_then(|strategy| strategy.rolling_update)
                .filter(|_| kind == StrategyType::RollingUpdate);
            // Upstream reads a percentage as 0.
            let count = |IntOrPercent(portion)| if let Portion::Count(count) = portion { count } else { 0 };
            about.info(&[("spec_strategy_type", Some(&format!("{kind:?}")))]);
            about.counts(&[
                ("info_spec_replicas", spec.replicas.or(Some(0))),
                ("info_spec_paused", Some(spec.is_paused().into())),
                ("info_spec_min_ready_seconds", spec.min_ready_seconds.or(Some(0))),
                ("info_spec_rolling_update_max_surge", rolling.and_then(|bounds| bounds.max_surge).map(count)),
                (
                    "info_spec_rolling_update_max_unavailable",
                    rolling.and_then(|bounds| bounds.max_unavailable).map(count),
                ),
                ("info_spec_revision_history_limit", spec.revision_history_limit),
                ("info_spec_progress_deadline_seconds", spec.progress_deadline_seconds),
                (
                    "info_spec_rollback_to_revision",
                    spec.rollback_to.and_then(|to| to.revision.unwrap_or(0).try_into().ok()),
                ),
                ("status_replicas", Some(status.replicas)),
                ("status_ready_replicas", Some(status.ready_replicas)),
                ("status_available_replicas", Some(status.available_replicas)),
                ("status_unavailable_replicas", Some(status.unavailable_replicas)),
                ("status_updated_replicas", Some(status.updated_replicas)),
                ("status_collision_count", status.collision_count),
            ]);
            for entry in &status.conditions {
                about.condition(&entry.condition.r#type, &entry.condition.status);
            }
            about.failed(&status.failed_machines);
        }
    }
}

impl History {
    fn record(&mut self, api: &Gardener, old: &Stored<Machine>, new: Option<&Stored<Machine>>) {
        let before = machine_status::read(old);
        let after = new.map(|new| machine_status::read(new).progress.stage);
        if before.progress.stage == Stage::Failed
            && before.failed_health_check
            && !old.deleted
            && new.is_none_or(|new| new.deleted)
        {
            *self.counters.at("machine_stale_machines", Vec::new()) += 1.0;
        }
        let in_stage = before.progress.since.unwrap_or(old.created);
        let (name, since) = match (before.progress.stage, after) {
            (Stage::Creating, Some(Stage::Joining)) => ("create", old.created),
            (Stage::Joining, Some(Stage::Running)) => ("join", old.created),
            (Stage::Draining, Some(Stage::Deleting)) => ("drain", in_stage),
            // The machine's Node was vacant, so its drain took no time.
            (Stage::Running, Some(Stage::Deleting)) => ("drain", Timestamp::now()),
            (Stage::Deleting, None) => ("delete", in_stage),
            (Stage::Joining, Some(Stage::Failed)) => {
                *self.counters.at("machine_num_failed_join", pool_labels(api, old)) += 1.0;
                return;
            }
            _ => return,
        };
        let mut labels = pool_labels(api, old);
        labels.truncate(if name == "drain" { 2 } else { 4 });
        *self.durations.at(&format!("machine_{name}_duration_seconds"), labels) =
            between(since, Timestamp::now()).as_secs_f64();
    }
}

fn pool_labels(api: &Gardener, machine: &Stored<Machine>) -> Labels {
    let class =
        machine.spec.iter().find_map(|spec| api.context.classes.cache.get(&machine.key().sibling(spec.class_name())));
    let node = class.as_ref().and_then(|class| class.spec.as_ref().ok()?.node_template.as_ref());
    vec![
        ("namespace", machine.key().namespace.to_string()),
        ("machine_deployment", machine.labels.get("name").cloned().unwrap_or_default()),
        ("instance_type", node.map(|node| node.instance_type.clone()).unwrap_or_default()),
        ("zone", node.map(|node| node.zone.clone()).unwrap_or_default()),
    ]
}

impl Collector for Exporter {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (mut gauges, counters) = {
            let history = self.history.lock();
            (history.durations.clone(), history.counters.clone())
        };
        for prefix in ["machine", "machine_set", "machine_deployment"] {
            gauges.at(&format!("{prefix}_items_total"), Vec::new());
        }
        self.machines(&mut gauges);
        self.sets(&mut gauges);
        self.deployments(&mut gauges);

        // The encoder puts `_total` after a counter's name, which upstream has on only one of its two.
        for (name, samples) in gauges.0.into_iter().chain(counters.0) {
            let is_counter = name == "machine_stale_machines";
            let name = format!("mcm_{name}");
            let kind = if is_counter { MetricType::Counter } else { MetricType::Gauge };
            let mut metric = encoder.encode_descriptor(&name, "As machine-controller-manager has it.", None, kind)?;
            for (labels, value) in &samples {
                match (is_counter, labels.is_empty()) {
                    (true, _) => metric.encode_counter::<Labels, _, f64>(value, None)?,
                    (false, true) => metric.encode_gauge(value)?,
                    (false, false) => metric.encode_family(labels)?.encode_gauge(value)?,
                }
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Exporter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exporter")
    }
}
