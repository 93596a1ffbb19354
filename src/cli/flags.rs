//! Flags that several subcommands take.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};
use clap::{ArgAction, ValueEnum};
use machinist::api::{Quantity, labels};
use machinist::cloud::remote::Tls;
use machinist::cluster::Cluster;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(clap::Args)]
pub struct Clusters {
    /// The cluster that holds the Machines [default: as kubectl finds it, else the pod's own]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The cluster that the machines join, or `none` [default: the same cluster]
    #[arg(long, value_name = "FILE|none", value_parser = OsStringValueParser::new().map(PathBuf::from))]
    pub target_kubeconfig: Option<PathBuf>,
}

impl Clusters {
    pub async fn control(&self) -> Result<Cluster> {
        Ok(Cluster::connect(self.kubeconfig.as_deref()).await?)
    }

    /// Connects to the target cluster, if there is one. `control` is awaited only if the control cluster is the target
    /// too.
    pub async fn target(&self, control: impl Future<Output = Result<Cluster>>) -> Result<Option<Cluster>> {
        match self.target_kubeconfig.as_deref() {
            None => control.await.map(Some),
            Some(path) if path == Path::new("none") => Ok(None),
            Some(path) if path == Path::new("") => {
                Ok(Some(Cluster::in_pod("target").await.context("an empty --target-kubeconfig")?))
            }
            path => Cluster::connect_as("target", path).await.map(Some).context("--target-kubeconfig"),
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Mutual TLS with a driver that is not local")]
pub struct DriverTls {
    /// The authority that signed the driver's certificate
    #[arg(long = "driver-ca", value_name = "FILE", requires_all = ["cert", "key"])]
    ca: Option<PathBuf>,
    /// Our certificate
    #[arg(long = "driver-cert", value_name = "FILE", requires = "ca")]
    cert: Option<PathBuf>,
    /// Our private key
    #[arg(long = "driver-key", value_name = "FILE", requires = "ca")]
    key: Option<PathBuf>,
}

impl DriverTls {
    pub fn read(&self) -> Result<Option<Tls>> {
        read_tls([&self.ca, &self.cert, &self.key])
    }
}

/// Reads the authority, the certificate and the key, in that order. Returns `None` unless all three are given.
pub fn read_tls(files: [&Option<PathBuf>; 3]) -> Result<Option<Tls>> {
    let [Some(authority), Some(certificate), Some(key)] = files else { return Ok(None) };
    Tls::read(authority, certificate, key).map(Some).map_err(|problem| anyhow!(problem))
}

#[derive(Clone, Copy, ValueEnum)]
enum LogFormat {
    Text,
    Json,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Logging")]
pub struct Logging {
    /// How log lines, which go to standard error, are written
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    log_format: LogFormat,
    /// The least severe level to log: error, warn, info or debug
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

impl Logging {
    pub fn start(&self) {
        // Libraries stay silent: at some levels they print whole objects, Secrets among them.
        let ours = tracing_subscriber::registry().with(Targets::new().with_target("machinist", self.log_level));
        let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
        match self.log_format {
            LogFormat::Text => {
                ours.with(lines.with_ansi(std::io::stderr().is_terminal() && console::colors_enabled_stderr())).init();
            }
            LogFormat::Json => ours.with(lines.json().flatten_event(true).with_span_list(false)).init(),
        }
    }
}

pub trait Switch {
    /// Makes this a boolean flag in Go's manner: `--name` alone is true, and `--name=false` is accepted.
    fn switch(self, default: bool) -> Self;
}

impl Switch for clap::Arg {
    fn switch(self, default: bool) -> Self {
        let flag = self.value_name("BOOL").default_value(default.to_string()).default_missing_value("true");
        flag.num_args(0..=1).action(ArgAction::Set).value_parser(BoolishValueParser::new()).hide_possible_values(true)
    }
}

pub fn namespace(text: &str) -> Result<String, &'static str> {
    if labels::is_domain(text) && !text.contains('.') {
        Ok(text.to_owned())
    } else {
        Err("not the name of a namespace")
    }
}

pub fn object_name(text: &str) -> Result<String, &'static str> {
    if labels::is_domain(text) { Ok(text.to_owned()) } else { Err("use a-z, 0-9, '-' and '.'") }
}

/// Parses a percentage from 0 to 100, and returns it as a share in millionths.
pub fn percentage(text: &str) -> Result<u64, &'static str> {
    let thousandths =
        text.trim_end_matches('%').parse::<Quantity>().ok().and_then(|amount| u64::try_from(amount.millis()).ok());
    thousandths.filter(|amount| *amount <= 100_000).map(|amount| amount * 10).ok_or("not a percentage from 0 to 100")
}
