use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Subcommand, ValueEnum};
use machinist::api::GoDuration;
use machinist::cloud;
use machinist::cloud::remote::{self, Address, Listener, MAX_REPLY_BYTES};
use machinist::cluster::{ConfigError, ConnectError};
use machinist::sandbox::sim::console::console_client::ConsoleClient;
use machinist::sandbox::sim::console::{Entry, HistoryRequest, OperateRequest, Operation};
use machinist::sandbox::sim::{Catalogue, Sim};
use serde::Serialize;
use tonic::transport::Channel;
use tracing::{info, warn};

use super::flags::{Clusters, DriverTls, Logging, read_tls};

const CONSOLE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Subcommand)]
pub enum Command {
    /// Serve the driver protocol, and play the kubelet of each VM
    Serve(Box<Serve>),
    /// Print a line of JSON for every VM ever made
    Vms(Console),
    /// Create, stop or delete a VM behind the manager's back, or give notice of its interruption
    Vm {
        action: Action,
        name: String,
        #[command(flatten)]
        console: Console,
    },
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Action {
    Create,
    Stop,
    Delete,
    Interrupt,
}

#[derive(clap::Args)]
pub struct Serve {
    /// HOST:PORT or unix:///PATH; any but a loopback address or a socket needs mutual TLS
    #[arg(long, value_name = "ADDRESS")]
    listen: Address,
    #[command(flatten)]
    clusters: Clusters,
    /// The instance types to offer [default: c-, m- and r- types with 2 to 64 cores, in three zones]
    #[arg(long, value_name = "FILE")]
    catalogue: Option<PathBuf>,
    /// Keep the VMs in this file, so that they outlive a restart
    #[arg(long, value_name = "FILE")]
    state: Option<PathBuf>,
    /// Also play kubelet for each Machine whose provider ID starts with this
    #[arg(long, value_name = "PREFIX")]
    join: Option<String>,
    /// How often each kubelet renews its Lease
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    heartbeat: GoDuration,
    /// The authority that signed the clients' certificates
    #[arg(long, value_name = "FILE", requires_all = ["tls_cert", "tls_key"], help_heading = "Mutual TLS")]
    tls_client_ca: Option<PathBuf>,
    /// Our certificate
    #[arg(long, value_name = "FILE", requires = "tls_client_ca", help_heading = "Mutual TLS")]
    tls_cert: Option<PathBuf>,
    /// Our private key
    #[arg(long, value_name = "FILE", requires = "tls_client_ca", help_heading = "Mutual TLS")]
    tls_key: Option<PathBuf>,
    #[command(flatten)]
    logging: Logging,
}

#[derive(clap::Args)]
pub struct Console {
    /// Where the simulated cloud listens
    #[arg(long)]
    address: Address,
    #[command(flatten)]
    tls: DriverTls,
}

pub(crate) async fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(args) => {
            args.logging.start();
            let interrupted = super::interrupted()?;
            tokio::select! {
                outcome = serve(*args) => outcome,
                () = interrupted => Ok(()),
            }
        }
        Command::Vms(console) => {
            console.print(async |client| Ok(client.history(HistoryRequest {}).await?.into_inner().entries)).await
        }
        Command::Vm { action, name, console } => {
            let operation = match action {
                Action::Create => Operation::Create,
                Action::Stop => Operation::Stop,
                Action::Delete => Operation::Delete,
                Action::Interrupt => Operation::Interrupt,
            };
            let request = OperateRequest { operation: operation.into(), name };
            console.print(async |client| Ok(client.operate(request).await?.into_inner().entries)).await
        }
    }
}

async fn serve(args: Serve) -> Result<()> {
    ensure!(!args.heartbeat.get().is_zero(), "--heartbeat must be above 0");
    let catalogue = args.catalogue.as_deref().map(Catalogue::read).transpose()?.unwrap_or_default();
    let sim = Sim::open(catalogue, args.state.as_deref())?;
    let tls = read_tls([&args.tls_client_ca, &args.tls_cert, &args.tls_key])?;
    let listener =
        Listener::bind(&args.listen, tls).await.with_context(|| format!("cannot listen on {}", args.listen))?;

    match args.clusters.target(args.clusters.control()).await {
        Ok(Some(target)) => sim.play_kubelets(&target, args.heartbeat.get()).await?,
        Ok(None) => {}
        Err(error) if matches!(error.downcast_ref(), Some(ConnectError::Config(ConfigError::Missing))) => {
            warn!("no VM will join: {error}");
        }
        Err(error) => return Err(error),
    }
    if let Some(prefix) = args.join {
        sim.join(&args.clusters.control().await?, prefix).await.context("--join")?;
    }
    info!(address = %args.listen, "the simulated cloud is listening");
    Ok(listener.serve(sim.routes()).await?)
}

impl Console {
    async fn print(
        &self,
        call: impl AsyncFnOnce(&mut ConsoleClient<Channel>) -> Result<Vec<Entry>, cloud::Error>,
    ) -> Result<()> {
        let channel = remote::channel(&self.address, self.tls.read()?.as_ref()).map_err(|problem| anyhow!(problem))?;
        let mut client = ConsoleClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
        let entries = async { anyhow::Ok(tokio::time::timeout(CONSOLE_TIMEOUT, call(&mut client)).await??) };
        let entries = entries.await.with_context(|| format!("the simulated cloud at {}", self.address))?;
        for entry in &entries {
            super::print(&(serde_json::to_string(&Line::from(entry))? + "\n"))?;
        }
        Ok(())
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    name: &'a str,
    #[serde(rename = "providerID")]
    provider_id: &'a str,
    instance_type: &'a str,
    zone: &'a str,
    capacity_type: &'a str,
    price: f64,
    deleted: bool,
}

impl<'a> From<&'a Entry> for Line<'a> {
    #[expect(clippy::cast_precision_loss, reason = "no price has sixteen digits")]
    fn from(Entry { name, provider_id, instance_type, zone, capacity_type, price_micros, deleted }: &'a Entry) -> Self {
        Self {
            name,
            provider_id,
            instance_type,
            zone,
            capacity_type,
            price: *price_micros as f64 / 1e6,
            deleted: *deleted,
        }
    }
}
