//! The command line: flags, subcommands, and what is printed.

mod autoscaler;
mod convert;
mod crds;
mod demo;
mod endpoints;
mod flags;
mod init;
mod inspect;
mod manifests;
mod run;
mod sim;
mod take_over;

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind as ClapError;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

const PLUGIN: &str = "kubectl-machinist";

/// Creates, rolls, heals and retires the machines under a Kubernetes cluster.
#[derive(Parser)]
#[command(name = "machinist", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the manager
    // machine-controller-manager's two lists of arguments may be joined into one, and some flags are in both.
    #[command(args_override_self = true)]
    Run(Box<run::Args>),
    /// Print the manifests of a first NodePool for a cloud
    #[command(subcommand)]
    Init(Box<init::Command>),
    /// Show the deployments, pools and their machines, problems first
    Status(inspect::status::Args),
    /// Show what applying manifests would do to the machines, and write nothing
    Plan(inspect::plan::Args),
    /// Say why a pod has no machine, why a node stays, or what a drain or a rollout waits for
    Explain(inspect::explain::Args),
    /// Follow or steer a rollout
    Rollout(inspect::rollout::Args),
    /// Turn Provisioners, node groups and other providers' NodePools into NodePools and NodeClasses
    Convert(convert::Args),
    /// Print the CustomResourceDefinitions
    Crds(crds::Args),
    /// Watch a rollout on a local control plane and a simulated cloud
    Demo(demo::Args),
    /// Run the simulated cloud, or look into it
    #[command(subcommand)]
    Sim(Box<sim::Command>),
    /// Print the script that completes these commands in a shell
    Completion { shell: clap_complete::Shell },
}

pub fn main() -> ExitCode {
    let arguments = command_first(std::env::args_os().collect());
    let parsed = Cli::command().try_get_matches_from(&arguments).and_then(|given| {
        Ok((
            Cli::from_arg_matches(&given)?.command,
            given.subcommand_matches("run").map(run::Args::flags_to_publish).unwrap_or_default(),
        ))
    });
    let (command, flags) = match parsed {
        Ok(parsed) => parsed,
        Err(error) if error.use_stderr() && error.kind() != ClapError::DisplayHelpOnMissingArgumentOrSubcommand => {
            // The error is printed as one line, which is all that a pod's status or a log search shows.
            let text = error.to_string();
            let lines = text.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
            eprintln!("{} (see --help)", lines.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" "));
            // With --detailed-exitcode, 2 means that there are changes, so a usage error must exit with 1.
            return ExitCode::from(if arguments.iter().any(|flag| flag == "--detailed-exitcode") { 1 } else { 2 });
        }
        Err(help) => help.exit(),
    };
    // One thread is enough: all work is waiting for I/O, except for planning, which has its own threads. Each further
    // thread would keep a heap of its own.
    let outcome =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let outcome = runtime.block_on(command.run(flags));
            // Watches never end, so the runtime does not wait for its tasks.
            runtime.shutdown_background();
            outcome
        });
    match outcome {
        Ok(code) => code,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Moves an inspecting subcommand in front of the flags that precede it, since kubectl takes its flags anywhere.
fn command_first(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let mut index = 1;
    while let Some(flag) = arguments.get(index).and_then(|flag| flag.to_str()).filter(|flag| flag.starts_with('-')) {
        let takes_value = ["-n", "--namespace", "--kubeconfig", "--context", "-o", "--output"].contains(&flag);
        index += if takes_value { 2 } else { 1 };
    }
    if arguments.get(index).is_some_and(|word| ["status", "plan", "explain", "rollout"].iter().any(|name| word == name))
    {
        arguments[1..=index].rotate_right(1);
    }
    arguments
}

impl Command {
    /// Runs the subcommand. `flags` are the flags that `run` publishes for the inspecting commands.
    async fn run(self, flags: Vec<String>) -> Result<ExitCode> {
        match self {
            Self::Plan(args) => return inspect::plan::run(args).await,
            Self::Run(args) => run::run(*args, flags).await,
            Self::Init(command) => Box::pin(init::run(*command)).await,
            Self::Status(args) => inspect::status::run(args).await,
            Self::Explain(args) => inspect::explain::run(args).await,
            Self::Rollout(args) => inspect::rollout::run(args).await,
            Self::Convert(args) => convert::run(args),
            Self::Crds(args) => crds::run(&args),
            Self::Demo(args) => demo::run(args).await,
            Self::Sim(command) => sim::run(*command).await,
            Self::Completion { shell } => {
                let mut script = Vec::new();
                let is_plugin = std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with(PLUGIN));
                let program = if is_plugin { PLUGIN } else { "machinist" };
                clap_complete::generate(shell, &mut Cli::command(), program, &mut script);
                print(&String::from_utf8_lossy(&script))
            }
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

/// Returns a future that completes at SIGTERM or Ctrl-C. The signals are caught from the moment of this call.
fn interrupted() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Writes to standard output. A reader that closes the pipe early, such as `head`, is not an error.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn only_the_flags_that_decide_are_published_and_they_can_be_read_again() {
        let line = "machinist run -n a,b --kubeconfig=secret --never-force-drain --reserve-nodes --scale-down-enabled false \
                    --controllers *,autoscaler --expendable-pods-priority-cutoff -5 --driver=a=127.0.0.1:1 --v=3 --target-kubeconfig=secret";
        let flags = run::Args::flags_to_publish(
            Cli::command().get_matches_from(line.split(' ')).subcommand_matches("run").unwrap(),
        );
        let expected = "--namespace=a --namespace=b --controllers=* --controllers=autoscaler --never-force-drain \
                        --reserve-nodes=true --expendable-pods-priority-cutoff=-5 --scale-down-enabled=false --target-kubeconfig=another";
        assert_eq!(flags.join(" "), expected);
        assert!(run::Args::of(&flags).is_ok());
    }

    #[test]
    fn kubectls_flags_may_come_before_the_command() {
        for (given, expected) in
            [("m -n status -A plan -f x", "m plan -n status -A -f x"), ("m --help", "m --help"), ("m -n", "m -n")]
        {
            assert_eq!(command_first(given.split(' ').map(Into::into).collect()).join(" ".as_ref()), expected);
        }
    }
}
