use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::ValueEnum;
use clap::builder::NonEmptyStringValueParser;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::flags::{Clusters, DriverTls, Logging};
use crate::api::crds::Api;
use crate::api::{GoDuration, labels};
use crate::cloud::Drivers;
use crate::cloud::remote::Address;
use crate::controllers::{MachineDefaults, Manager, Options};

/// How long passes get to finish after SIGTERM. Cutting one short is safe, only less tidy.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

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
    /// The APIs to serve: `gardener`, or `*` for each whose CRDs came from `machinist crds`
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "*", value_parser = controller)]
    controllers: Vec<Controller>,
    /// Where the driver for classes with `provider: NAME` listens; may be repeated
    #[arg(long, value_name = "NAME=ADDRESS", value_parser = driver)]
    driver: Vec<(String, Address)>,
    /// The mark on our VMs, which tells them from other clusters' [default: the uid of kube-system]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    installation: Option<String>,
    #[command(flatten)]
    machines: Machines,
    #[command(flatten)]
    tls: DriverTls,
    #[command(flatten)]
    logging: Logging,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Machines")]
struct Machines {
    /// For a Machine without creationTimeout
    #[arg(long, value_name = "DURATION", default_value = "20m")]
    machine_creation_timeout: GoDuration,
    /// For a Machine without drainTimeout
    #[arg(long, value_name = "DURATION", default_value = "2h")]
    machine_drain_timeout: GoDuration,
    /// For a Machine without maxEvictRetries [default: only the drain timeout applies]
    #[arg(long, value_name = "COUNT")]
    machine_max_evict_retries: Option<u32>,
    /// Let no drainTimeout or maxEvictRetries override a PodDisruptionBudget: such a drain waits for ever
    #[arg(long)]
    never_force_drain: bool,
    /// The groups that bootstrap tokens are in, separated by commas
    #[arg(long, value_name = "GROUPS", default_value = "system:bootstrappers:kubeadm:default-node-token", value_parser = token_groups)]
    bootstrap_token_auth_extra_groups: String,
}

#[derive(Clone, Copy, PartialEq)]
enum Controller {
    Named(Api),
    WithOurCrds,
}

fn controller(text: &str) -> Result<Controller, String> {
    match text.trim() {
        "*" => Ok(Controller::WithOurCrds),
        name => Api::from_str(name, false)
            .map(Controller::Named)
            .map_err(|_| format!("this release has {} and *", Api::ALL.map(Api::name).join(", "))),
    }
}

fn namespace(text: &str) -> Result<String, &'static str> {
    (labels::is_domain(text) && !text.contains('.')).then(|| text.to_owned()).ok_or("not the name of a namespace")
}

fn driver(text: &str) -> Result<(String, Address), String> {
    let named = text.split_once('=').filter(|(name, _)| !name.is_empty() && !name.contains('/'));
    let (name, address) = named.ok_or("expected NAME=ADDRESS, such as sim=127.0.0.1:7070")?;
    Ok((name.to_owned(), address.parse()?))
}

/// The API server ignores a token with any other group, and says so only in its own log.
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

pub async fn run(args: Args) -> Result<()> {
    args.logging.start();
    let mut interrupted = pin!(super::interrupted()?);
    let manager = tokio::select! {
        started = async { anyhow::Ok(Manager::start(args.options().await?).await?) } => started?,
        () = &mut interrupted => return Ok(()),
    };

    let stop = CancellationToken::new();
    let deadline = async {
        interrupted.await;
        info!("stopping");
        stop.cancel();
        tokio::time::sleep(SHUTDOWN_GRACE).await;
    };
    tokio::select! {
        () = manager.run(&stop) => {}
        () = deadline => warn!("some passes were cut short"),
    }
    Ok(())
}

impl Args {
    async fn options(self) -> Result<Options> {
        let drivers =
            Drivers::new(self.driver.into_iter().collect(), self.tls.read()?).map_err(|problem| anyhow!(problem))?;
        let control = self.clusters.control().await?;
        let distinct = |names: Vec<String>| BTreeSet::from_iter(names).into_iter().collect();
        Ok(Options {
            target: self.clusters.target(async { Ok(control.clone()) }).await?,
            control,
            namespaces: distinct(self.namespace),
            secret_namespaces: distinct(self.secret_namespace),
            apis: Api::ALL.into_iter().filter(|&api| self.controllers.contains(&Controller::Named(api))).collect(),
            discover_apis: self.controllers.contains(&Controller::WithOurCrds),
            installation: self.installation,
            drivers,
            defaults: MachineDefaults {
                creation_timeout: self.machines.machine_creation_timeout.get(),
                drain_timeout: self.machines.machine_drain_timeout.get(),
                max_evict_retries: self.machines.machine_max_evict_retries,
                never_force_drain: self.machines.never_force_drain,
                token_groups: self.machines.bootstrap_token_auth_extra_groups,
            },
        })
    }
}
