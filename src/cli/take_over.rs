//! `--take-over`, and the flags that only machine-controller-manager's command lines have.

use std::ffi::OsString;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Context, Result};
use clap::{Arg, ArgMatches, Command};
use machinist::cluster::Cluster;
use tracing::info;

use super::flags::Clusters;

#[derive(clap::Args)]
#[command(next_help_heading = "Taking over from machine-controller-manager")]
pub struct TakeOver {
    /// Stand in for machine-controller-manager in the one --namespace: hold its Leases, and count its VMs as ours
    #[arg(long = "take-over", requires = "namespace")]
    pub wanted: bool,
    /// Count a machine as available as soon as it is ready, as machine-controller-manager does
    #[arg(long)]
    pub ignore_min_ready_seconds: bool,
    /// Also export machine-controller-manager's mcm_machine_* metrics
    #[arg(long)]
    pub mcm_metrics: bool,
    /// machine-controller-manager's name for --kubeconfig; `inClusterConfig` is the pod's own cluster
    #[arg(long, value_name = "FILE", conflicts_with = "kubeconfig")]
    control_kubeconfig: Option<OsString>,
    /// Like --listen; may be repeated
    #[arg(long)]
    port: Vec<u16>,
    /// The interface for --port [default: all]
    #[arg(long, value_name = "IP")]
    address: Option<IpAddr>,
    #[command(flatten)]
    ignored: IgnoredFlags,
}

impl TakeOver {
    pub fn listeners(&self) -> impl Iterator<Item = String> {
        let address = |&port: &u16| self.address.map_or(format!(":{port}"), |ip| SocketAddr::new(ip, port).to_string());
        self.port.iter().map(address)
    }

    pub fn log_ignored_flags(&self) {
        for flag in &self.ignored.0 {
            info!("--{flag} has no meaning here, and is ignored");
        }
    }

    /// Connects to the control cluster and to the target cluster. In upstream's flags the control cluster defaults to
    /// the target, whereas in ours the target defaults to the control cluster.
    pub async fn connect(&self, given: &Clusters) -> Result<(Cluster, Option<Cluster>)> {
        let named = self.control_kubeconfig.as_deref().filter(|path| !path.is_empty());
        let control = match (named, &given.kubeconfig, given.target_kubeconfig.as_deref()) {
            (Some(path), ..) if path == "inClusterConfig" => {
                Cluster::in_pod("control").await.context("--control-kubeconfig")?
            }
            (Some(path), _, None) => {
                let target =
                    Cluster::in_pod("target").await.context("--control-kubeconfig without --target-kubeconfig")?;
                return Ok((Cluster::connect(Some(Path::new(path))).await?, Some(target)));
            }
            (Some(path), ..) => Cluster::connect(Some(Path::new(path))).await?,
            (None, None, Some(path)) if self.wanted && path != "none" && path != "" => {
                Cluster::connect(Some(path)).await?
            }
            (None, ..) => given.control().await?,
        };
        Ok((control.clone(), given.target(async { Ok(control) }).await?))
    }
}

/// The ignored flags that take a value. Those from `kube-client-burst` on are the Cluster Autoscaler's.
const WITH_A_VALUE: [&str; 30] = [
    "cloud-provider",
    "concurrent-syncs",
    "controller-start-interval",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "leader-elect-lease-duration",
    "leader-elect-renew-deadline",
    "leader-elect-resource-lock",
    "leader-elect-retry-period",
    "log-backtrace-at",
    "log-dir",
    "log-file",
    "log-file-max-size",
    "log-flush-frequency",
    "machine-pv-detach-timeout",
    "machine-pv-reattach-timeout",
    "machine-safety-apiserver-statuscheck-period",
    "machine-safety-apiserver-statuscheck-timeout",
    "machine-safety-overshooting-period",
    "min-resync-period",
    "resource-exhausted-retry",
    "kube-client-burst",
    "kube-client-qps",
    "max-free-difference-ratio",
    "max-graceful-termination-sec",
    "max-pod-eviction-time",
    "scale-down-simulation-timeout",
    "scan-interval",
    "unremovable-node-recheck-timeout",
];
const VERBOSITY: [&str; 3] = ["v", "vmodule", "stderrthreshold"];
const SWITCHES: [&str; 13] = [
    "add-dir-header",
    "alsologtostderr",
    "contention-profiling",
    "cordon-node-before-terminating",
    "delete-migrated-machine-class",
    "enforce-node-group-min-size",
    "logtostderr",
    "one-output",
    "parallel-scale-up",
    "profiling",
    "scale-up-from-zero",
    "skip-headers",
    "skip-log-headers",
];

/// The names of the upstream flags that were given and have no meaning here.
struct IgnoredFlags(Vec<&'static str>);

impl IgnoredFlags {
    fn names() -> impl Iterator<Item = &'static str> {
        WITH_A_VALUE.into_iter().chain(VERBOSITY).chain(SWITCHES)
    }
}

impl clap::Args for IgnoredFlags {
    fn augment_args(command: Command) -> Command {
        command.args(Self::names().map(|name| {
            let flag = Arg::new(name).long(name).hide(true).short((name == "v").then_some('v'));
            // klog spells its flags with underscores.
            let flag = flag.aliases(name.contains('-').then(|| name.replace('-', "_")));
            if SWITCHES.contains(&name) {
                flag.num_args(0..=1).require_equals(true).default_missing_value("true")
            } else {
                flag
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for IgnoredFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(Self::names().filter(|name| matches.contains_id(name)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}
