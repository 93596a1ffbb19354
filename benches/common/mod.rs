//! A sandbox with a simulated cloud and a manager, for the benchmarks that run the real binary.

pub mod pool;
pub mod sim;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use machinist::sandbox::{Process, Programs, Purpose, Sandbox, Suite};

/// Returns this build's binary, unless `MACHINIST_BINARY` names another to compare it with.
pub fn binary() -> Result<PathBuf> {
    let named = std::env::var_os("MACHINIST_BINARY");
    Ok(std::path::absolute(named.unwrap_or(env!("CARGO_BIN_EXE_machinist").into()))?)
}

/// Whether this part of a benchmark is to run. The command line may name a single one.
#[allow(dead_code, reason = "only some of the benchmarks that share this file choose their parts so")]
pub fn is_wanted(part: &str) -> bool {
    std::env::args().skip(1).find(|argument| argument != "--bench").is_none_or(|named| named == part)
}

pub async fn sandbox(crds: &str, purpose: Purpose) -> Result<Sandbox> {
    let folder = std::env::var_os("MACHINIST_BIN_DIR").map(PathBuf::from);
    let sandbox =
        Sandbox::start(Programs::find(Suite::ControlPlane, folder.as_deref(), &|_| ()).await?, purpose).await?;
    sandbox.install_crds(crds).await?;
    Ok(sandbox)
}

/// Starts `machinist`, and waits until its log says `ready`.
pub async fn start(sandbox: &Sandbox, name: &str, arguments: &str, ready: &str) -> Result<Process> {
    let mut command = sandbox.command(&binary()?);
    // The image sets this too.
    command.env("MALLOC_ARENA_MAX", "1");
    let mut process = sandbox.spawn(name, command.args(arguments.split(' ')))?;
    until_logged(&mut process, ready).await?;
    Ok(process)
}

pub async fn until_logged(process: &mut Process, reason_and_message: &str) -> Result<()> {
    while !process.log().contains(reason_and_message) {
        process.ensure_alive()?;
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    Ok(())
}
