//! Child processes that cannot outlive this process, however it ends.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};

/// A script that waits for its standard input to close, and then kills the process group and removes the folder. The
/// kernel closes that input when this process dies, even by SIGKILL.
const REAPER: &str = r#"read -r _; kill -9 "-$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#;

/// A process group and a temporary folder, which are cleaned up together.
pub struct ProcessGroup {
    pub folder: PathBuf,
    /// A sleeping process that keeps the group's ID from being reused.
    leader: Child,
    reaper: Child,
}

impl ProcessGroup {
    pub fn new() -> Result<Self> {
        let mut builder = tempfile::Builder::new();
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let folder = builder
            .prefix("machinist-")
            .permissions(private)
            .tempdir()
            .context("cannot make a temporary folder")?
            .keep();
        // The leader and the reaper each get their own process group, so Ctrl-C in the terminal reaches only us.
        let start = |command: &mut Command, input| {
            command
                .process_group(0)
                .stdin(input)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .context("cannot start a helper process")
        };
        let leader = start(Command::new("sleep").arg(i32::MAX.to_string()), Stdio::null())?;
        let reaper = start(
            Command::new("sh").args(["-c", REAPER, "sh", &leader.id().to_string()]).arg(&folder),
            Stdio::piped(),
        )?;
        Ok(Self { folder, leader, reaper })
    }

    pub fn id(&self) -> i32 {
        Pid::from_child(&self.leader).as_raw_nonzero().get()
    }

    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.process_group(self.id()).current_dir(&self.folder);
        // A child must not reach the user's own cluster, nor use a proxy, which could not reach our loopback.
        for variable in
            ["KUBECONFIG", "KUBERNETES_SERVICE_HOST", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"]
        {
            command.env_remove(variable);
        }
        command.env("HOME", &self.folder).stdin(Stdio::null());
        command
    }

    /// Starts the `command`, and appends its output to `NAME.log` in the folder.
    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        let log = self.folder.join(format!("{name}.log"));
        let output = File::options().create(true).append(true).open(&log)?;
        let spawned = command.stdout(output.try_clone()?).stderr(output).spawn();
        let child = spawned.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        Ok(Process { name: name.to_owned(), child, log })
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // `wait` first closes the reaper's input, which makes the reaper clean up.
        let _ = self.reaper.wait();
        let _ = self.leader.kill();
        let _ = self.leader.wait();
    }
}

/// A child process, which is killed when this value is dropped.
pub struct Process {
    name: String,
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        self.ensure_alive()?;
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Fails if the process has exited, with the last lines of its log.
    pub fn ensure_alive(&mut self) -> Result<()> {
        let Some(status) = self.exit_status() else { return Ok(()) };
        let log = self.log();
        let lines: Vec<&str> = log.lines().collect();
        bail!("{} ended with {status}:\n{}", self.name, lines[lines.len().saturating_sub(5)..].join("\n"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
