use std::collections::HashSet;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::builder::NonEmptyStringValueParser;
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches};
use engine::batch;
use engine::disrupt::MinSavings;
use engine::orphans::Policy;
use engine::rollout::overshoot::Margins;
use machinist::api::crds::Api;
use machinist::api::gardener::names::LEASES;
use machinist::api::{GoDuration, IntOrPercent};
use machinist::cloud::Drivers;
use machinist::cloud::openstack::OpenStack;
use machinist::cloud::remote::Address;
use machinist::cluster::{Cluster, Key};
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::autoscaler::Autoscaling;
use super::flags::{Clusters, DriverTls, Logging, Switch, namespace, object_name, percentage};
use super::take_over::TakeOver;
use crate::adapters::FleetOptions;
use crate::fleet::pool::{DisruptionSettings, ProvisionerSettings};
use crate::fleet::{MachineDefaults, OrphanSettings, Settings};
use crate::manager::{Manager, Options};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    clusters: Clusters,
    /// A namespace to serve; may be repeated [default: all]
    #[arg(long, short, value_name = "NS", value_delimiter = ',', value_parser = namespace)]
    namespace: Vec<String>,
    /// A namespace whose Secrets any class may use; may be repeated
    #[arg(long, value_name = "NS", value_delimiter = ',', value_parser = namespace)]
    secret_namespace: Vec<String>,
    /// The APIs to serve: `gardener`, `cluster-api`, `openstack`, `provisioner`, `nodepool`, or `*` for each whose CRDs came from
    /// `machinist crds`; and `autoscaler`, which `*` never includes
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "*", value_parser = controller)]
    controllers: Vec<Controller>,
    /// Where the driver for classes with `provider: NAME` listens; may be repeated
    #[arg(long, value_name = "NAME=ADDRESS", value_parser = driver)]
    driver: Vec<(String, Address)>,
    /// The mark on our VMs, which tells them from other clusters' [default: the uid of kube-system, or with
    /// --take-over the namespace]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    installation: Option<String>,
    /// Serve /healthz, /readyz and /metrics on HOST:PORT, or on :PORT for every interface
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// Serve karpenter_pods_state, which has a series for each pod, while there is a NodePool
    #[arg(long, switch = true)]
    pod_metrics: bool,
    #[command(flatten)]
    leadership: Leadership,
    #[command(flatten)]
    machines: Machines,
    #[command(flatten)]
    rollouts: Rollouts,
    #[command(flatten)]
    provisioning: Provisioning,
    #[command(flatten)]
    autoscaling: Autoscaling,
    #[command(flatten)]
    orphans: Orphans,
    #[command(flatten)]
    take_over: TakeOver,
    #[command(flatten)]
    openstack: OpenStackFlags,
    #[command(flatten)]
    tls: DriverTls,
    #[command(flatten)]
    logging: Logging,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Leader election")]
struct Leadership {
    /// Act only while holding a Lease, so that another manager can stand by
    #[arg(long = "leader-elect", switch = true)]
    elect: bool,
    /// The Lease's name
    #[arg(long = "leader-elect-resource-name", value_name = "NAME", default_value = "machinist", value_parser = object_name)]
    lease_name: String,
    /// The Lease's namespace [default: the first --namespace, else the kubeconfig's or the pod's]
    #[arg(long = "leader-elect-resource-namespace", value_name = "NS", value_parser = namespace)]
    lease_namespace: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Machines")]
struct Machines {
    /// How long a Machine without creationTimeout may take to join
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = GoDuration::above_zero)]
    machine_creation_timeout: Duration,
    /// For a Gardener Machine without drainTimeout: after this a drain breaks budgets and protections [default: never]
    #[arg(long, value_name = "DURATION")]
    machine_drain_timeout: Option<GoDuration>,
    /// How often an eviction is tried, for a Gardener Machine without maxEvictRetries [default: no limit]
    #[arg(long, value_name = "COUNT")]
    machine_max_evict_retries: Option<u32>,
    /// For a Machine without healthTimeout: a Node that has not been Ready for this long is dead
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = GoDuration::above_zero)]
    machine_health_timeout: Duration,
    /// How long an update in place may take, for a Machine without inPlaceUpdateTimeout
    #[arg(long, value_name = "DURATION", default_value = "20m", value_parser = GoDuration::above_zero)]
    machine_inplace_update_timeout: Duration,
    /// How long a Machine without machinePreserveTimeout is preserved
    #[arg(long, value_name = "DURATION", default_value = "96h", value_parser = GoDuration::above_zero)]
    machine_preserve_timeout: Duration,
    /// For a Machine without nodeConditions: the conditions that make a Node unhealthy unless they are False
    #[arg(
        long,
        value_name = "TYPES",
        default_value = "KernelDeadlock,ReadonlyFilesystem,DiskPressure,NetworkUnavailable"
    )]
    node_conditions: String,
    /// Stop healing while this percentage of a deployment, a zone or the fleet is unhealthy, and at least two machines
    #[arg(long, value_name = "PERCENT", default_value = "40", value_parser = clap::value_parser!(u32).range(1..=100))]
    healing_halt_percent: u32,
    /// Ignore drainTimeout, nodeDrainTimeout, maxEvictRetries and terminationGracePeriod, so that none breaks a budget
    #[arg(long)]
    never_force_drain: bool,
    /// The groups that bootstrap tokens are in, separated by commas [default: kubeadm's, or with --take-over none]
    #[arg(long, value_name = "GROUPS", value_parser = token_groups)]
    bootstrap_token_auth_extra_groups: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rollouts")]
struct Rollouts {
    /// Keep an autoscaler from removing a deployment's Nodes while it rolls
    #[arg(long = "autoscaler-scaledown-annotation-during-rollout", switch = true)]
    pin_nodes: bool,
    /// Freeze a set that comes to have this many machines beyond its ceiling
    #[arg(long, value_name = "COUNT", default_value = "2")]
    safety_up: u32,
    /// Thaw a frozen set once it has this many machines fewer than the count at which it freezes
    #[arg(long, value_name = "COUNT", default_value = "1")]
    safety_down: u32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Provisioners and NodePools")]
struct Provisioning {
    /// Plan for a burst of pending pods once none has come for this long; a lone pod waits 100 ms at most
    #[arg(long, value_name = "DURATION", default_value = "1s")]
    batch_idle_duration: GoDuration,

    /// Plan for a burst of pending pods after this long in any case
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    batch_max_duration: GoDuration,

    /// While several machines are starting, keep each for the pods that it was planned for
    #[arg(long, switch = true)]
    reserve_nodes: bool,

    /// How long a Node stays reserved after kube-scheduler has refused its pods; the default is its longest backoff
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    reserve_for: GoDuration,

    /// Replace the machines that no longer match their pool or its class
    #[arg(long, switch = true)]
    replace_drifted: bool,

    /// Consolidate a node only once no pod has come or gone there for this long; a NodePool may ask for longer
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    consolidate_after: GoDuration,

    /// The least that a consolidation must save, of the price of the nodes that it removes
    #[arg(long, value_name = "PERCENT", default_value = "2", value_parser = percentage)]
    consolidation_min_saving: u64,

    /// How much more a consolidation must save for each pod that it evicts from a node
    #[arg(long, value_name = "PERCENT", default_value = "0.05", value_parser = percentage)]
    consolidation_saving_per_pod: u64,

    /// How long a node is left alone after a move of it was undone
    #[arg(long, value_name = "DURATION", default_value = "1m")]
    disruption_retry_after: GoDuration,

    /// The most Nodes of the cluster, as a count or a percentage, that may be leaving for a move to start
    #[arg(long, value_name = "NODES", default_value = "100%")]
    max_disrupted_nodes: IntOrPercent,
}

impl Provisioning {
    fn settings(&self) -> ProvisionerSettings {
        ProvisionerSettings {
            batch: batch::Limits { idle: self.batch_idle_duration.get(), max: self.batch_max_duration.get() },
            reserve: self.reserve_nodes,
            reserve_for: self.reserve_for.get(),
            disruption: DisruptionSettings {
                drift: self.replace_drifted,
                consolidate_after: self.consolidate_after.get(),
                min_savings: MinSavings {
                    minimum: self.consolidation_min_saving,
                    per_pod: self.consolidation_saving_per_pod,
                },
                retry_after: self.disruption_retry_after.get(),
                max_disrupted_nodes: self.max_disrupted_nodes.0,
            },
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Orphans")]
struct Orphans {
    /// How often the clouds are searched for what is ours and has no Machine; 0 for never
    #[arg(long = "machine-safety-orphan-vms-period", value_name = "DURATION", default_value = "15m")]
    period: GoDuration,
    /// How long something must have had no Machine before it is deleted
    #[arg(long = "orphan-min-age", value_name = "DURATION", default_value = "10m")]
    min_age: GoDuration,
    /// Delete no orphan if there are more than this many
    #[arg(long = "orphan-limit", value_name = "COUNT", default_value = "3")]
    limit: usize,
    /// Say what would be deleted, and delete nothing
    #[arg(long = "orphan-report-only")]
    report_only: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "OpenStack")]
struct OpenStackFlags {
    /// The most requests a second, for each set of credentials
    #[arg(long, value_name = "RATE", default_value = "20")]
    openstack_qps: NonZeroU32,
    /// How often an Infrastructure is compared with the cloud, and repaired
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = GoDuration::above_zero)]
    openstack_resync_period: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Controller {
    Named(Api),
    WithOurCrds,
    Autoscaler,
}

fn controller(text: &str) -> Result<Controller, String> {
    match text.trim() {
        "*" => Ok(Controller::WithOurCrds),
        "autoscaler" => Ok(Controller::Autoscaler),
        name => Api::named(name)
            .map(Controller::Named)
            .ok_or_else(|| format!("this release has {}, autoscaler and *", Api::ALL.map(Api::name).join(", "))),
    }
}

fn driver(text: &str) -> Result<(String, Address), String> {
    let named = text.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains('/'));
    let (name, address) = named.ok_or("expected NAME=ADDRESS, such as sim=127.0.0.1:7070")?;
    Ok((name.to_owned(), address.parse()?))
}

/// Parses the groups of bootstrap tokens. Each must be under `system:bootstrappers:`, since the API server ignores a
/// token with any other group and says so only in its own log.
fn token_groups(text: &str) -> Result<String, String> {
    let groups: Vec<&str> = text.split(',').map(str::trim).filter(|group| !group.is_empty()).collect();
    let is_name = |name: &str| {
        name.ends_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | ':' | '-'))
    };
    match groups.iter().find(|group| !group.strip_prefix("system:bootstrappers:").is_some_and(is_name)) {
        Some(group) => Err(format!("{group} must be system:bootstrappers: followed by a-z, 0-9, ':' or '-'")),
        None => Ok(groups.join(",")),
    }
}

pub(crate) async fn run(mut args: Args, flags: Vec<String>) -> Result<()> {
    args.namespace = distinct(args.namespace);
    ensure!(!args.take_over.wanted || args.namespace.len() == 1, "--take-over needs exactly one --namespace");
    ensure!(
        args.controllers.contains(&Controller::Autoscaler) || !args.autoscaling.names_groups(),
        "--nodes needs the autoscaler: add it to --controllers, as in '*,autoscaler'"
    );
    args.logging.start();
    args.take_over.log_ignored_flags();
    let stop = CancellationToken::new();
    let interrupted = super::interrupted()?;
    let stopper = stop.clone();
    tokio::spawn(async move {
        interrupted.await;
        info!("stopping");
        stopper.cancel();
    });
    let ready = Arc::new(AtomicBool::new(false));
    for address in distinct(args.listen.iter().cloned().chain(args.take_over.listeners()).collect()) {
        super::endpoints::serve(&address, ready.clone()).await?;
    }

    let start = async {
        let (control, target) = args.take_over.connect(&args.clusters).await?;
        anyhow::Ok(Box::pin(Manager::start(args.options(control, target, flags)?)).await?)
    };
    let Some(manager) = stop.run_until_cancelled(Box::pin(start)).await.transpose()? else { return Ok(()) };
    ready.store(true, Ordering::Relaxed);
    Ok(Box::pin(manager.run(&stop)).await?)
}

/// Removes duplicates and keeps the order, since the first namespace has a special meaning.
fn distinct(mut names: Vec<String>) -> Vec<String> {
    let mut seen = HashSet::new();
    names.retain(|name| seen.insert(name.clone()));
    names
}

impl Args {
    /// Parses the `flags` as if a manager had been started with them.
    pub fn of(flags: &[String]) -> Result<Self, clap::Error> {
        Self::from_arg_matches(&Self::command().no_binary_name(true).try_get_matches_from(flags)?)
    }

    fn command() -> clap::Command {
        <Self as clap::Args>::augment_args(clap::Command::new("run")).args_override_self(true)
    }

    /// Returns the `given` flags that decide what becomes of machines. None of them holds a secret.
    pub fn flags_to_publish(given: &ArgMatches) -> Vec<String> {
        const HEADINGS: [&str; 4] = ["Machines", "Rollouts", "Provisioners", "Autoscaler"];
        const OTHERS: [&str; 4] = ["namespace", "controllers", "installation", "ignore-min-ready-seconds"];
        let command = Self::command();
        let mut flags = Vec::new();
        for (flag, name) in command.get_arguments().filter_map(|flag| Some((flag, flag.get_long()?))) {
            let id = flag.get_id().as_str();
            let heading = flag.get_help_heading().unwrap_or_default();
            let decides = OTHERS.contains(&name) || HEADINGS.iter().any(|own| heading.starts_with(own));
            if !decides || given.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            for value in given.get_raw(id).into_iter().flatten() {
                flags.push(if flag.get_action().takes_values() {
                    format!("--{name}={}", value.display())
                } else {
                    format!("--{name}")
                });
            }
        }
        // The path of the target kubeconfig means nothing to anyone else, so a placeholder is published.
        if let Some(path) = given.get_one::<std::path::PathBuf>("target_kubeconfig") {
            flags.push(format!("--target-kubeconfig={}", if path == "none" { "none" } else { "another" }));
        }
        flags
    }

    pub fn target_kubeconfig(&self) -> Option<&std::path::Path> {
        self.clusters.target_kubeconfig.as_deref()
    }

    pub fn options(self, control: Cluster, target: Option<Cluster>, flags: Vec<String>) -> Result<Options> {
        let drivers = Drivers::new(
            self.driver.into_iter().collect(),
            self.tls.read()?,
            OpenStack::new(self.openstack.openstack_qps),
        )
        .map_err(|problem| anyhow!(problem))?;
        let take_over = self.take_over.wanted;
        let first_namespace = self.namespace.first().cloned();
        let is_named = |api| self.controllers.contains(&Controller::Named(api)) || (take_over && api == Api::Gardener);
        let apis = Api::ALL.into_iter().filter(|&api| is_named(api)).collect();
        let leases = self
            .leadership
            .leases(take_over, first_namespace.as_deref().unwrap_or(control.client().default_namespace()));
        let Orphans { period, min_age, limit, report_only } = self.orphans;
        let default_installation = if take_over { first_namespace.clone() } else { None };
        let settings = Settings {
            installation: self.installation.or(default_installation).unwrap_or_default(),
            namespaces: self.namespace,
            default_class_namespace: first_namespace.unwrap_or("default".into()),
            machines_join_cluster: self.clusters.target_kubeconfig.as_deref() != Some("none".as_ref()),
            defaults: self.machines.defaults(take_over),
            take_over,
            ignore_min_ready: self.take_over.ignore_min_ready_seconds,
            pin_nodes: self.rollouts.pin_nodes,
            overshoot: Margins { up: self.rollouts.safety_up, down: self.rollouts.safety_down },
            mcm_metrics: self.take_over.mcm_metrics,
            pod_metrics: self.pod_metrics,
            names_cluster_api: is_named(Api::ClusterApi),
            provisioner: self.provisioning.settings(),
            autoscaler: self.controllers.contains(&Controller::Autoscaler).then(|| self.autoscaling.settings()),
            orphans: OrphanSettings {
                period: period.get(),
                policy: Policy { report_only, min_age: min_age.get(), limit },
            },
            openstack_resync: self.openstack.openstack_resync_period,
            published_flags: flags,
        };
        let secret_namespaces = distinct(self.secret_namespace);
        Ok(Options {
            fleet: FleetOptions { control, target, apis, secret_namespaces, drivers, settings },
            discover_apis: !take_over && self.controllers.contains(&Controller::WithOurCrds),
            leases,
        })
    }
}

impl Leadership {
    fn leases(self, take_over: bool, namespace: &str) -> Vec<Key> {
        if take_over {
            if !self.elect
                || self.lease_namespace.is_some_and(|given| given != namespace)
                || self.lease_name != "machinist"
            {
                info!("the --leader-elect flags are ignored: with --take-over, upstream's Leases are always held");
            }
            return LEASES.map(|name| Key::new(namespace, name)).into();
        }
        if !self.elect {
            return Vec::new();
        }
        vec![Key::new(self.lease_namespace.as_deref().unwrap_or(namespace), &self.lease_name)]
    }
}

impl Machines {
    fn defaults(self, take_over: bool) -> MachineDefaults {
        let usual_groups = if take_over { "" } else { "system:bootstrappers:kubeadm:default-node-token" };
        MachineDefaults {
            creation_timeout: self.machine_creation_timeout,
            drain_timeout: self.machine_drain_timeout.as_ref().map(GoDuration::get),
            max_evict_retries: self.machine_max_evict_retries,
            health_timeout: self.machine_health_timeout,
            update_timeout: self.machine_inplace_update_timeout,
            preserve_timeout: self.machine_preserve_timeout,
            node_conditions: self.node_conditions,
            unhealthy_percent: self.healing_halt_percent,
            never_force_drain: self.never_force_drain,
            token_groups: self.bootstrap_token_auth_extra_groups.unwrap_or_else(|| usual_groups.into()),
        }
    }
}
