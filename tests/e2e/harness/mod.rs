//! The test harness. A [`World`] is a control plane with a manager and a simulated cloud.
//!
//! This file starts a world and its processes, `rest` reads and writes its objects, and `wait` waits for them.

pub mod autoscaler;
pub mod chart;
pub mod cluster_api;
pub mod etcd;
pub mod monitor;
pub mod node_pool;
pub mod objects;
pub mod openstack;
pub mod peers;
pub mod provider;
pub mod provisioner;
pub mod proxy;
pub mod rest;
mod sandbox_pool;
pub mod tap;
pub mod unfinished;
mod wait;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::Duration;

use http::Method;
use machinist::api::crds::Api;
use machinist::cloud::remote;
use machinist::cluster::Cluster;
use machinist::sandbox::sim::console::console_client::ConsoleClient;
use machinist::sandbox::sim::console::{Entry, HistoryRequest};
use machinist::sandbox::{Process, Programs, Suite, free_port};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::Instant;

use self::chart::{ACCOUNT, CHART, of_kind};
use self::sandbox_pool::PooledSandbox;

pub const MACHINIST: &str = env!("CARGO_BIN_EXE_machinist");

thread_local! {
    /// How long a wait may take before the test fails. Each test has its own thread, and so its own timeout.
    static TIMEOUT: Cell<Duration> = const { Cell::new(Duration::from_secs(120)) };
}

/// Raises this test's timeout to five minutes, for a test that waits for something slower than a control plane.
pub fn extend_timeout() {
    TIMEOUT.set(Duration::from_mins(5));
}

/// Polls the `probe` until it returns a value. Panics with `what` when the timeout has passed.
pub async fn until_some<T>(what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(started.elapsed() < TIMEOUT.get(), "gave up waiting until {what}");
        // Probes compete for CPU with the processes that they wait for, so a long wait polls less often.
        tokio::time::sleep((started.elapsed() / 8).clamp(Duration::from_millis(50), Duration::from_millis(250))).await;
    }
}

/// Polls until `holds` returns true. Panics with `what` when the timeout has passed.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    until_some(what, async || holds().await.then_some(())).await;
}

/// Waits for the next second. A `creationTimestamp` has whole seconds, so only then is a new object strictly newer.
pub async fn until_the_next_second() {
    let last = jiff::Timestamp::now().as_second();
    until("a new second has begun", async || jiff::Timestamp::now().as_second() > last).await;
}

/// Returns the seed of this run's random choices, and prints it so that a failed test can be repeated.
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

/// Sends a GET, and returns the status and the body, or `None` if nothing listens at the `address`.
pub async fn http_get(address: &str, path: &str) -> Option<(u16, String)> {
    let mut stream = tokio::net::TcpStream::connect(address).await.ok()?;
    let mut answer = String::new();
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut answer).await.unwrap();
    Some((answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned()))
}

/// One test's control plane, with the manager and the simulated cloud that run against it.
pub struct World {
    /// The API that helpers use for a kind that several APIs have, such as Machine.
    pub api: Api,
    /// The `machinist` binary that is run. It is this build's, unless a test names another release.
    pub binary: PathBuf,
    /// The running manager. Setting this to `None` kills it.
    pub manager: Option<Process>,
    /// The running simulated cloud. Setting this to `None` kills it.
    pub cloud: Option<Process>,
    pub sandbox: PooledSandbox,
    pub cluster: Cluster,
    pub cloud_address: String,
    /// The address at which the manager serves its metrics.
    pub endpoint: String,
    /// The manager's arguments, as the chart renders them.
    arguments: Vec<String>,
}

impl World {
    /// Starts only an API server, with these CRDs.
    pub async fn plain(crds: &str) -> Self {
        let sandbox = PooledSandbox::with(crds).await;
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

    /// Starts an API server with these CRDs, and with the ServiceAccount and RBAC of the chart's default values.
    pub async fn bare(crds: &str) -> Self {
        let mut world = Self::plain(crds).await;
        world.configure("").await;
        world
    }

    /// Starts the API server and the cloud, with the classes `a` and `b`, whose VMs boot at once. No manager runs.
    pub async fn unmanaged() -> Self {
        let mut world = Self::bare(&Api::Gardener.manifests()).await;
        world.start_cloud(&[]).await;
        world.create_all([objects::class("a", json!({})), objects::class("b", json!({}))]).await;
        world
    }

    /// Starts the API server, the cloud and the manager, with the classes `a` and `b`.
    pub async fn new() -> Self {
        let mut world = Self::unmanaged().await;
        world.start_manager(&[]).await;
        world
    }

    /// Starts all that [`Self::new`] does, and also kube-controller-manager and kube-scheduler.
    pub async fn full() -> Self {
        let mut world = Self::new().await;
        world.sandbox.start_controllers().await.unwrap();
        world
    }

    /// Starts a world with a manager, the classes `a` and `b`, and for Cluster API a MachineTemplate for each class.
    pub async fn of(api: Api) -> Self {
        if api == Api::Gardener {
            return Self::new().await;
        }
        let mut world = Self::unmanaged_cluster_api(&cluster_api::crds()).await;
        world.start_manager(&[]).await;
        world
    }

    /// Starts the API server and the cloud, with the classes `a` and `b` and their MachineTemplates, but no manager.
    pub async fn unmanaged_cluster_api(crds: &str) -> Self {
        let mut world = Self::bare(crds).await;
        world.api = Api::ClusterApi;
        world.start_cloud(&[]).await;
        world.create_classes([objects::class("a", json!({})), objects::class("b", json!({}))]).await;
        world
    }

    /// Starts a world for the autoscaler, with the classes `a` and `b` and the autoscaler's RBAC, but no manager yet.
    pub async fn for_groups(api: Api, more_crds: &str) -> Self {
        let mut world =
            Self::plain(&(if api == Api::Gardener { api.manifests() } else { cluster_api::crds() } + more_crds)).await;
        world.api = api;
        world.configure("controllers={*,autoscaler}").await;
        world.start_cloud(&[]).await;
        world.create_classes([objects::class("a", json!({})), objects::class("b", json!({}))]).await;
        world.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await;
        world
    }

    /// Starts a whole control plane and a manager for Provisioners, with the class `a` of this providerSpec.
    pub async fn provisioning(provider_spec: Value, flags: &[&str]) -> Self {
        let mut world = Self::bare(&provisioner::crds()).await;
        world.api = Api::Provisioner;
        world.start_cloud(&[]).await;
        world.create(objects::class("a", provider_spec)).await;
        world.start_manager(flags).await;
        world.sandbox.start_controllers().await.unwrap();
        world
    }

    /// Runs helm as the administrator, with `CHART` standing for the chart.
    pub async fn helm(&self, command: &str) -> Result<String, String> {
        let arguments: Vec<&str> =
            command.split_whitespace().map(|word| if word == "CHART" { CHART } else { word }).collect();
        self.run(self.sandbox.command(&chart::helm().await).arg("--kubeconfig=admin.kubeconfig").args(arguments)).await
    }

    /// Renders the release `machinist` in the namespace `default`, with these values for `--set`.
    pub async fn render(&self, values: &str) -> Vec<Value> {
        // Most tests ask for the same values, so the result is cached.
        static RENDERED: Mutex<BTreeMap<String, Vec<Value>>> = Mutex::new(BTreeMap::new());
        if let Some(objects) = RENDERED.lock().get(values) {
            return objects.clone();
        }
        let command = format!("template machinist CHART --kube-version=1.34.0 --set=crds.install=false,{values}");
        let objects = serde_saphyr::from_multiple(&self.helm(&command).await.unwrap()).unwrap();
        RENDERED.lock().entry(values.into()).or_insert(objects).clone()
    }

    /// Gives the manager the RBAC and the arguments that the chart renders for these values, and no other rights.
    pub async fn configure(&mut self, values: &str) {
        let objects = self.render(values).await;
        for object in ["ServiceAccount", "Role", "RoleBinding"].iter().flat_map(|kind| of_kind(&objects, kind)) {
            self.apply(object).await;
        }
        // The authorizer learns of roles through a watch, so they take effect a moment later.
        for role in of_kind(&objects, "Role") {
            let rule = &role["rules"][0];
            let attributes = json!({
                "namespace": role["metadata"]["namespace"],
                "group": rule["apiGroups"][0],
                "resource": rule["resources"][0],
                "name": rule["resourceNames"][0],
                "verb": rule["verbs"][0],
            });
            let review = json!({"spec": {"user": ACCOUNT, "resourceAttributes": attributes}});
            let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            until("the role is in force", async || {
                self.send(Method::POST, reviews, &review).await.unwrap()["status"]["allowed"] == true
            })
            .await;
        }
        self.issue_token().await;
        if let Some(deployment) = of_kind(&objects, "Deployment").next() {
            self.arguments =
                serde_json::from_value(deployment["spec"]["template"]["spec"]["containers"][0]["args"].clone())
                    .unwrap();
        }
    }

    /// Writes `manager.kubeconfig` with a new token of the chart's ServiceAccount.
    pub async fn issue_token(&self) {
        let path = "/api/v1/namespaces/default/serviceaccounts/machinist/token";
        let issued = self.send(Method::POST, path, &json!({"spec": {}})).await.unwrap();
        self.sandbox.write_kubeconfig("manager", issued["status"]["token"].as_str().unwrap()).unwrap();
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

    /// Starts a manager in place of the running one, if any. It deletes the Lease, so that the new manager leads at
    /// once.
    pub async fn start_manager(&mut self, flags: &[&str]) {
        self.manager = None;
        if !self.get("Lease", "machinist").await.is_null() {
            self.delete("Lease", "machinist").await;
        }
        let listen = format!("--listen={}", self.endpoint);
        self.manager = Some(self.start_another_manager("manager", &[flags, &[&listen]].concat(), "leading").await);
    }

    /// Starts a manager with the chart's ServiceAccount and arguments. The `flags` override arguments of the same name.
    pub async fn start_another_manager(&self, name: &str, flags: &[&str], ready: &str) -> Process {
        let driver = format!("--driver=sim={}", self.cloud_address);
        let listen = format!("--listen=127.0.0.1:{}", free_port());
        let mut arguments: Vec<&str> = self.arguments.iter().map(String::as_str).collect();
        for flag in ["--kubeconfig=manager.kubeconfig", &driver, &listen].iter().chain(flags) {
            arguments.retain(|earlier| earlier.split('=').next() != flag.split('=').next());
            arguments.push(flag);
        }
        self.start(name, &arguments, ready).await
    }

    /// Starts the simulated cloud in place of the running one, if any. The VMs survive in its state file.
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

    /// Runs a `machinist` command to its end.
    pub async fn machinist(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = self.sandbox.command(&self.binary);
        tokio::time::timeout(TIMEOUT.get(), self.run(command.args(arguments))).await.unwrap()
    }

    /// Runs a command to its end. Returns its standard output, or on failure its standard error and output.
    pub async fn run(&self, command: &mut Command) -> Result<String, String> {
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot run {}: {error}", command.get_program().display()));
        let output = tokio::task::spawn_blocking(|| child.wait_with_output()).await.unwrap().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr) + &text(output.stdout)) }
    }

    /// Runs `machinist sim vm ACTION VM`, which changes a VM without the manager's knowledge, and returns that VM.
    pub async fn sim_vm(&self, action: &str, vm: &str) -> Value {
        let printed = self.machinist(&["sim", "vm", action, vm, "--address", &self.cloud_address]).await.unwrap();
        serde_json::from_str(&printed).unwrap()
    }

    pub async fn kubectl(&self, command: &str) -> String {
        self.sandbox.kubectl(&command.split(' ').collect::<Vec<_>>(), "").await.unwrap()
    }

    /// Returns every VM that the cloud has ever made, including the deleted ones.
    pub async fn vms(&self) -> Vec<Entry> {
        let mut console = ConsoleClient::new(remote::channel(&self.cloud_address.parse().unwrap(), None).unwrap());
        console.history(HistoryRequest {}).await.expect("the cloud is down").into_inner().entries
    }

    pub async fn live_vms(&self) -> usize {
        self.vms().await.iter().filter(|vm| !vm.deleted).count()
    }

    /// Returns the audit log's entries for the manager's writes.
    pub fn manager_writes(&self) -> Vec<Value> {
        self.writes_by(ACCOUNT)
    }

    /// Returns the audit log's entries for the writes of the simulated cloud and its kubelets.
    pub fn cloud_writes(&self) -> Vec<Value> {
        self.writes_by("cloud")
    }

    fn writes_by(&self, user: &str) -> Vec<Value> {
        let log = std::fs::read_to_string(self.sandbox.path("audit.log")).unwrap();
        let user = format!(r#""username":"{user}""#);
        let entries =
            log.lines().filter(|line| line.contains(&user)).filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let stores = |entry: &Value| entry["objectRef"]["resource"] != "selfsubjectaccessreviews";
        entries
            .filter(|entry| !["get", "list", "watch"].contains(&entry["verb"].as_str().unwrap()) && stores(entry))
            .collect()
    }

    /// Copies the logs, the audit log included, out of the sandbox, which is about to be deleted.
    fn keep_logs(&self) -> std::io::Result<PathBuf> {
        let test = std::thread::current().name().unwrap_or("unnamed").replace("::", "-");
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("failed").join(test);
        std::fs::create_dir_all(&folder)?;
        for entry in std::fs::read_dir(self.sandbox.path(""))? {
            let entry = entry?;
            if entry.path().extension().is_some_and(|extension| extension == "log") {
                std::fs::copy(entry.path(), folder.join(entry.file_name()))?;
            }
        }
        Ok(folder)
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
            match self.keep_logs() {
                Ok(folder) => eprintln!("--- all logs are in {}", folder.display()),
                Err(error) => eprintln!("--- cannot keep the logs: {error}"),
            }
        }
    }
}
