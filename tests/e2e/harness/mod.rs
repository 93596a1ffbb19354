//! A sandbox with a manager and a simulated cloud in it, and the ways to look at them.

pub mod autoscaler;
pub mod chart;
pub mod cluster_api;
pub mod etcd;
mod events;
pub mod leftovers;
pub mod monitor;
pub mod objects;
pub mod openstack;
pub mod provider;
pub mod provisioner;
pub mod proxy;
pub mod rest;
mod spares;
pub mod tap;

use std::cell::Cell;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use machinist::api::crds::Api;
use machinist::cloud::remote;
use machinist::cluster::Cluster;
use machinist::sandbox::sim::console::console_client::ConsoleClient;
use machinist::sandbox::sim::console::{Entry, HistoryRequest};
use machinist::sandbox::{Process, Programs, Suite, free_port};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use self::spares::Loan;

pub const MACHINIST: &str = env!("CARGO_BIN_EXE_machinist");

thread_local! {
    /// Each test has a thread of its own.
    static PATIENCE: Cell<Duration> = const { Cell::new(Duration::from_secs(120)) };
}

/// For a test that waits for something slower than a control plane.
pub fn be_patient() {
    PATIENCE.set(Duration::from_mins(5));
}

/// Waits until `probe` gives something.
pub async fn until_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE.get(), "gave up waiting until {what}");
        // Probes take the cores from what they wait for, so a long wait has fewer.
        tokio::time::sleep((started.elapsed() / 8).clamp(Duration::from_millis(50), Duration::from_millis(250))).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until_some(what, async || holds().await.then_some(())).await;
}

/// The seed of this run's random choices. It is printed, so that a test that fails shows how to repeat it.
pub fn seed() -> u64 {
    static SEED: LazyLock<u32> = LazyLock::new(|| match std::env::var("MACHINIST_SEED") {
        Ok(seed) => seed.parse().expect("MACHINIST_SEED is a number below 2^32"),
        Err(_) => rand::random(),
    });
    eprintln!("MACHINIST_SEED={}", *SEED);
    (*SEED).into()
}

fn bin_dir() -> Option<PathBuf> {
    std::env::var_os("MACHINIST_BIN_DIR").map(PathBuf::from)
}

pub async fn programs() -> Programs {
    Programs::find(Suite::ControlPlane, bin_dir().as_deref(), &|_| ()).await.unwrap()
}

pub fn http_client() -> reqwest::Client {
    machinist::cluster::install_crypto_provider();
    reqwest::Client::builder().no_proxy().pool_max_idle_per_host(0).build().unwrap()
}

/// The status and the body, or `None` if nothing listens there.
pub async fn http_get(address: &str, path: &str) -> Option<(u16, String)> {
    let (mut stream, mut answer) = (tokio::net::TcpStream::connect(address).await.ok()?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    Some((answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned()))
}

pub struct World {
    /// Whose Machines, sets and deployments are meant.
    pub api: Api,
    /// The `machinist` that is run, which is this build's unless a test names another release.
    pub binary: PathBuf,
    pub manager: Option<Process>,
    pub cloud: Option<Process>,
    pub sandbox: Loan,
    pub cluster: Cluster,
    pub cloud_address: String,
    /// Where the manager serves its metrics.
    pub endpoint: String,
    /// The manager's, from the chart.
    arguments: Vec<String>,
}

impl World {
    /// The API server alone, with these CRDs.
    pub async fn plain(crds: &str) -> Self {
        let sandbox = Loan::with(crds).await;
        let cluster = Cluster::connect(Some(&sandbox.kubeconfig("admin"))).await.unwrap();
        let [cloud_address, endpoint] = [free_port(), free_port()].map(|port| format!("127.0.0.1:{port}"));
        Self {
            api: Api::Gardener,
            binary: MACHINIST.into(),
            manager: None,
            cloud: None,
            sandbox,
            cluster,
            cloud_address,
            endpoint,
            arguments: Vec::new(),
        }
    }

    /// And the chart's ServiceAccount, with the default values.
    pub async fn bare(crds: &str) -> Self {
        let mut world = Self::plain(crds).await;
        world.configure("").await;
        world
    }

    /// The API server and the cloud, with the classes `a` and `b`, whose VMs boot at once.
    pub async fn unmanaged() -> Self {
        let mut world = Self::bare(&Api::Gardener.manifests()).await;
        world.start_cloud(&[]).await;
        world.create_all([objects::class("a", json!({})), objects::class("b", json!({}))]).await;
        world
    }

    /// And the manager.
    pub async fn new() -> Self {
        let mut world = Self::unmanaged().await;
        world.start_manager(&[]).await;
        world
    }

    /// And the controller manager and the scheduler.
    pub async fn full() -> Self {
        let mut world = Self::new().await;
        world.sandbox.start_controllers().await.unwrap();
        world
    }

    /// Starts `machinist` and waits until its log says `ready`.
    pub async fn start(&self, name: &str, arguments: &[&str], ready: &str) -> Process {
        let before = std::fs::read(self.sandbox.path(&format!("{name}.log"))).map_or(0, |log| log.len());
        let mut command = self.sandbox.command(&self.binary);
        // The image sets this too. Otherwise each thread gets its own heap, which can look like a leak in the soak.
        command.env("MALLOC_ARENA_MAX", "1");
        let mut process = self.sandbox.spawn(name, command.args(arguments)).unwrap();
        until(ready, async || {
            process.ensure_alive().unwrap();
            process.log()[before..].contains(ready)
        })
        .await;
        process
    }

    /// Kills the one that is running, if any, and spares the new one the wait for its Lease.
    pub async fn start_manager(&mut self, flags: &[&str]) {
        self.manager = None;
        if !self.get("Lease", "machinist").await.is_null() {
            self.delete("Lease", "machinist").await;
        }
        let listen = format!("--listen={}", self.endpoint);
        self.manager = Some(self.start_another_manager("manager", &[flags, &[&listen]].concat(), "leading").await);
    }

    /// With the chart's ServiceAccount and arguments, but for those that `flags` replace.
    pub async fn start_another_manager(&self, name: &str, flags: &[&str], ready: &str) -> Process {
        let (driver, listen) =
            (format!("--driver=sim={}", self.cloud_address), format!("--listen=127.0.0.1:{}", free_port()));
        let mut arguments: Vec<&str> = self.arguments.iter().map(String::as_str).collect();
        for flag in ["--kubeconfig=manager.kubeconfig", &driver, &listen].iter().chain(flags) {
            arguments.retain(|earlier| earlier.split('=').next() != flag.split('=').next());
            arguments.push(flag);
        }
        self.start(name, &arguments, ready).await
    }

    /// Kills the one that is running, if any. The VMs stay.
    pub async fn start_cloud(&mut self, flags: &[&str]) {
        self.cloud = None;
        let arguments =
            ["sim", "serve", "--kubeconfig=cloud.kubeconfig", "--state=vms.jsonl", "--listen", &self.cloud_address];
        self.cloud = Some(self.start("cloud", &[&arguments, flags].concat(), "is listening").await);
    }

    pub async fn restart_api_server(&mut self) {
        self.sandbox.restart_api_server().await.unwrap();
        self.cluster = Cluster::connect(Some(&self.sandbox.kubeconfig("admin"))).await.unwrap();
    }

    pub async fn machinist(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = self.sandbox.command(&self.binary);
        tokio::time::timeout(PATIENCE.get(), self.run(command.args(arguments))).await.unwrap()
    }

    /// Runs a command to its end, and returns what it printed or what it complained of.
    pub async fn run(&self, command: &mut Command) -> Result<String, String> {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {}: {error}", command.get_program().display()));
        let output = tokio::task::spawn_blocking(|| child.wait_with_output()).await.unwrap().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr) + &text(output.stdout)) }
    }

    pub async fn meddle(&self, action: &str, vm: &str) -> Value {
        let printed = self.machinist(&["sim", "vm", action, vm, "--address", &self.cloud_address]).await.unwrap();
        serde_json::from_str(&printed).unwrap()
    }

    pub async fn kubectl(&self, command: &str) -> String {
        self.sandbox.kubectl(&command.split(' ').collect::<Vec<_>>(), "").await.unwrap()
    }

    /// Every VM ever made.
    pub async fn vms(&self) -> Vec<Entry> {
        let mut console = ConsoleClient::new(remote::channel(&self.cloud_address.parse().unwrap(), None).unwrap());
        console.history(HistoryRequest {}).await.expect("the cloud is down").into_inner().entries
    }

    pub async fn live_vms(&self) -> usize {
        self.vms().await.iter().filter(|vm| !vm.deleted).count()
    }

    pub async fn until_metric(&self, line: &str) -> String {
        let scrape = async || Some(http_get(&self.endpoint, "/metrics").await?.1).filter(|text| text.contains(line));
        until_some(&format!("the metrics have {line}"), scrape).await
    }

    /// Returns once no loop of the manager has a reconcile that is due or running.
    pub async fn until_idle(&self) {
        until("every work queue is empty", async || {
            let Some((_, metrics)) = http_get(&self.endpoint, "/metrics").await else { return false };
            let depths: Vec<&str> = metrics.lines().filter(|line| line.starts_with("machinist_queue_depth{")).collect();
            !depths.is_empty() && depths.iter().all(|line| line.ends_with(" 0"))
        })
        .await;
    }

    /// How many reconciles the `controller` has finished.
    pub async fn reconciles(&self, controller: &str) -> u64 {
        let series = format!(r#"machinist_reconciles_total{{controller="{controller}"}} "#);
        let metrics = self.until_metric(&series).await;
        metrics.lines().find_map(|line| line.strip_prefix(&series)).unwrap().parse().unwrap()
    }

    /// The requests that were not reads, and did not come from the tests or the control plane.
    pub fn writes(&self, by_cloud: bool) -> Vec<Value> {
        let log = std::fs::read_to_string(self.sandbox.path("audit.log")).unwrap();
        let user = format!(r#""username":"{}""#, if by_cloud { "cloud" } else { chart::ACCOUNT });
        let entries =
            log.lines().filter(|line| line.contains(&user)).filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let stores = |entry: &Value| entry["objectRef"]["resource"] != "selfsubjectaccessreviews";
        entries
            .filter(|entry| !["get", "list", "watch"].contains(&entry["verb"].as_str().unwrap()) && stores(entry))
            .collect()
    }

    /// Returns once every loop has acted on all that happened before. Call it before asserting that nothing happened.
    pub async fn let_the_manager_work(&self) {
        self.run_canary().await;
        // The canary passes through only the machine loop's queue. The other loops have been woken meanwhile.
        self.until_idle().await;
    }

    /// Takes a machine through its life.
    pub async fn run_canary(&self) {
        let name = format!("canary-{}", rand::random::<u32>());
        let machine = if self.api == Api::ClusterApi { cluster_api::machine } else { objects::machine };
        self.create(machine(&name, "a")).await;
        self.until_phase(&name, "Running").await;
        self.delete("Machine", &name).await;
        self.until_gone("Machine", &name).await;
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for name in ["cloud", "standby", "manager"] {
                let log = std::fs::read_to_string(self.sandbox.path(&format!("{name}.log"))).unwrap_or_default();
                let lines: Vec<&str> = log.lines().collect();
                eprintln!("--- the end of the {name}'s log\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
            }
        }
    }
}
