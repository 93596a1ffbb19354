//! etcd, kube-apiserver, kube-controller-manager and kube-scheduler on loopback.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::time::Instant;

use super::processes::ProcessGroup;
use super::{Authority, Process, Programs};
use crate::cluster::Cluster;

const API_SERVER: &str = "kube-apiserver";
const START_TIMEOUT: Duration = Duration::from_secs(180);

/// Returns a free loopback port. The port is below the kernel's ephemeral range, so it stays free while the program
/// that uses it restarts.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| AtomicU16::new(rand::random()));
    loop {
        let port = 12_000 + NEXT.fetch_add(1, Ordering::Relaxed) % 20_000;
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return port;
        }
    }
}

/// What a sandbox is used for, which decides how its programs are configured.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The programs run with their usual settings.
    Show,
    /// Like `Show`, and each API request is logged as a line of `audit.log`.
    Count,
    /// Like `Count`, and tuned so that many small control planes can share a few cores.
    Test,
}

pub struct Sandbox {
    purpose: Purpose,
    processes: Vec<Process>,
    group: ProcessGroup,
    programs: Programs,
    server: String,
    etcd: String,
    api_server_flags: String,
}

impl Sandbox {
    /// Starts etcd and the API server.
    pub async fn start(programs: Programs, purpose: Purpose) -> Result<Self> {
        let port = free_port();
        let server = format!("https://127.0.0.1:{port}");
        let client = format!("http://127.0.0.1:{}", free_port());
        let peer = format!("http://127.0.0.1:{}", free_port());
        let mut sandbox = Self {
            purpose,
            processes: Vec::new(),
            group: ProcessGroup::new()?,
            programs,
            server,
            etcd: client.clone(),
            api_server_flags: String::new(),
        };
        sandbox.write_credentials()?;

        sandbox.launch(
            "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --quota-backend-bytes=8589934592 \
                 --listen-client-urls={client} --advertise-client-urls={client} \
                 --listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}"
            ),
        )?;
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1",
            "kind": "Policy",
            "omitStages": ["RequestReceived"],
            "rules": [{"level": "Metadata"}],
        });
        sandbox.write("audit.json", &policy.to_string())?;
        let tuning = if purpose == Purpose::Test { "--enable-priority-and-fairness=false" } else { "" };
        let audit = match purpose {
            Purpose::Show => "",
            _ => "--audit-policy-file=audit.json --audit-log-path=audit.log --audit-log-maxsize=4096",
        };
        // No Node has an ExternalDNS address, so `kubectl logs` fails without dialling a made-up one.
        sandbox.api_server_flags = format!(
            "--etcd-servers={client} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port} \
             --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/16 \
             --tls-cert-file=server.crt --tls-private-key-file=server.key --client-ca-file=ca.crt \
             --token-auth-file=tokens.csv --enable-bootstrap-token-auth --authorization-mode=Node,RBAC \
             --service-account-issuer=https://kubernetes.default.svc --service-account-key-file=accounts.pub \
             --service-account-signing-key-file=accounts.key --kubelet-preferred-address-types=ExternalDNS \
             --enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement {audit} {tuning}"
        );
        sandbox.restart_api_server().await?;
        sandbox.await_path("/api/v1/namespaces/default").await?;
        Ok(sandbox)
    }

    /// Starts the controller manager and the scheduler. Install CRDs first, because the garbage collector is slow to
    /// see new CRDs.
    pub async fn start_controllers(&mut self) -> Result<()> {
        let common = "--kubeconfig=system.kubeconfig --leader-elect=false --secure-port=0 \
                      --kube-api-qps=500 --kube-api-burst=1000";
        self.launch(
            "kube-controller-manager",
            &format!(
                "{common} --controllers=*,bootstrapsigner,tokencleaner --flex-volume-plugin-dir=plugins \
                 --root-ca-file=ca.crt --service-account-private-key-file=accounts.key \
                 --cluster-signing-cert-file=ca.crt --cluster-signing-key-file=ca.key"
            ),
        )?;
        self.launch("kube-scheduler", common)?;
        self.await_path("/api/v1/namespaces/default/serviceaccounts/default").await
    }

    /// Sends the `signal` to one of the control plane's programs, for example to stall it.
    pub fn signal(&mut self, program: &str, signal: Signal) -> Result<()> {
        self.processes
            .iter_mut()
            .filter(|process| process.name() == program)
            .try_for_each(|process| process.signal(signal))
    }

    pub fn stop_controllers(&mut self) {
        self.processes.retain(|process| ["etcd", API_SERVER].contains(&process.name()));
    }

    /// Kills the API server, starts it again, and returns once it is ready.
    pub async fn restart_api_server(&mut self) -> Result<()> {
        self.processes.retain(|process| process.name() != API_SERVER);
        self.launch(API_SERVER, &self.api_server_flags.clone())?;
        self.await_path("/readyz").await
    }

    /// Creates the CRDs in `manifests`, and returns once the API server serves them.
    pub async fn install_crds(&self, manifests: &str) -> Result<()> {
        self.kubectl(&["create", "--filename=-"], manifests).await?;
        // `kubectl wait` fails on a CRD that has no conditions yet.
        let conditions =
            r#"--output=jsonpath={range .items[*]}{.status.conditions[?(@.type=="Established")].status},{end}"#;
        let deadline = Instant::now() + START_TIMEOUT;
        while !self
            .kubectl(&["get", "crds", conditions], "")
            .await
            .is_ok_and(|all| all.split_terminator(',').all(|status| status == "True"))
        {
            ensure!(Instant::now() < deadline, "the API server does not serve the CRDs");
        }
        Ok(())
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.group.folder.join(file)
    }

    pub fn write(&self, file: &str, contents: &str) -> Result<PathBuf> {
        let path = self.path(file);
        std::fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }

    /// Writes `USER.kubeconfig`, which authenticates with the `token`.
    pub fn write_kubeconfig(&self, user: &str, token: &str) -> Result<PathBuf> {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{
                "name": "sandbox",
                "cluster": {"server": self.server, "certificate-authority": self.path("ca.crt")},
            }],
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": user}}],
            "users": [{"name": user, "user": {"token": token}}],
        });
        self.write(&format!("{user}.kubeconfig"), &config.to_string())
    }

    /// Returns the path of the `user`'s kubeconfig. `admin`, `system`, `manager` and `cloud` all have every permission,
    /// and are separate users only so that the audit log tells them apart.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        self.path(&format!("{user}.kubeconfig"))
    }

    /// Returns etcd's client URL.
    pub fn etcd(&self) -> &str {
        &self.etcd
    }

    pub fn programs(&self) -> &Programs {
        &self.programs
    }

    /// Returns a command that runs in the sandbox's folder and is killed with the sandbox.
    pub fn command(&self, program: &Path) -> Command {
        self.group.command(program)
    }

    pub fn spawn(&self, name: &str, command: &mut Command) -> Result<Process> {
        self.group.spawn(name, command)
    }

    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    pub fn ensure_alive(&mut self) -> Result<()> {
        for process in &mut self.processes {
            process.ensure_alive()?;
        }
        Ok(())
    }

    /// Runs kubectl as the administrator, and returns what it printed.
    pub async fn kubectl(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut command = tokio::process::Command::from(self.command(&self.programs.path("kubectl")));
        command.arg("--kubeconfig=admin.kubeconfig").args(arguments).kill_on_drop(true);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let mut stdin = child.stdin.take().context("kubectl has no input")?;
        // A failed write is ignored: if kubectl stops reading, its own output says why.
        let (_, output) =
            tokio::join!(async move { stdin.write_all(input.as_bytes()).await }, child.wait_with_output());
        let output = output?;
        ensure!(
            output.status.success(),
            "kubectl {}: {}",
            arguments.join(" "),
            String::from_utf8_lossy(&output.stderr).trim()
        );
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn launch(&mut self, program: &str, flags: &str) -> Result<()> {
        let mut command = self.command(&self.programs.path(program));
        if self.purpose == Purpose::Test {
            command.envs([("GOGC", "400"), ("GOMAXPROCS", "1")]);
        }
        if program == "etcd" && std::env::consts::ARCH == "aarch64" {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        let process = self.spawn(program, command.args(flags.split_whitespace()))?;
        self.processes.push(process);
        Ok(())
    }

    fn write_credentials(&self) -> Result<()> {
        let authority = Authority::new()?;
        let (certificate, key) = authority.issue(&["127.0.0.1", "10.96.0.1", "localhost"])?;
        let accounts = rcgen::KeyPair::generate()?;
        let mut tokens = Vec::new();
        for user in ["admin", "system", "manager", "cloud"] {
            let token = hex::encode(rand::random::<[u8; 16]>());
            self.write_kubeconfig(user, &token)?;
            tokens.push(format!("{token},{user},{user},system:masters\n"));
        }
        let files = [
            ("ca.crt", authority.certificate()),
            ("ca.key", authority.key()),
            ("server.crt", certificate),
            ("server.key", key),
            ("accounts.key", accounts.serialize_pem()),
            ("accounts.pub", accounts.public_key_pem()),
            ("tokens.csv", tokens.concat()),
        ];
        for (file, contents) in &files {
            self.write(file, contents)?;
        }
        Ok(())
    }

    /// Waits until a GET of this API `path` succeeds.
    async fn await_path(&mut self, path: &str) -> Result<()> {
        let deadline = Instant::now() + START_TIMEOUT;
        loop {
            let answer = async {
                let cluster = Cluster::connect(Some(&self.kubeconfig("admin"))).await?;
                anyhow::Ok(cluster.client().request_text(http::Request::get(path).body(Vec::new())?).await?)
            };
            match answer.await {
                Ok(_) => return Ok(()),
                Err(error) if Instant::now() > deadline => return Err(error.context("the control plane did not start")),
                Err(_) => self.ensure_alive()?,
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
