//! The command line: flags, subcommands, and what is printed.

mod autoscaler;
mod crds;
mod demo;
mod endpoints;
mod flags;
mod run;
mod sim;
mod take_over;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind as ClapError;
use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

/// Creates, rolls, heals and retires the machines under a Kubernetes cluster.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the manager
    // machine-controller-manager's two lists of arguments may be joined, and both have some flags.
    #[command(args_override_self = true)]
    Run(Box<run::Args>),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Watch a rollout on a local control plane and a simulated cloud
    Demo(demo::Args),
    /// Run the simulated cloud, or look into it
    #[command(subcommand)]
    Sim(Box<sim::Command>),
}

pub fn main() -> ExitCode {
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) if error.use_stderr() && error.kind() != ClapError::DisplayHelpOnMissingArgumentOrSubcommand => {
            // One line, which is all that a pod's status or a log search shows.
            let text = error.to_string();
            let lines = text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            eprintln!("{} (see --help)", lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" "));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(command.run());
        // Watches never end, and need no farewell.
        runtime.shutdown_background();
        outcome
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

impl Command {
    async fn run(self) -> Result<()> {
        match self {
            Self::Run(args) => run::run(*args).await,
            Self::Crds(args) => crds::run(&args),
            Self::Demo(args) => demo::run(args).await,
            Self::Sim(command) => sim::run(*command).await,
        }
    }
}

/// Ends at SIGTERM or Ctrl-C, from the moment of this call.
fn interrupted() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// A reader that has had enough, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
