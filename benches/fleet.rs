//! Creates, rolls and removes a fleet of instant VMs on the API server alone: `cargo bench --bench fleet [-- MACHINES]`.

mod common;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::await_condition;
use machinist::api::crds::Api;
use machinist::api::gardener::MachineDeployment;
use machinist::cluster::Cluster;
use machinist::sandbox::{Process, Purpose, Sandbox, free_port};
use rustix::process::Signal;
use serde_json::{Value, json};

use self::common::{start, until_it_says};

const IDLE: Duration = Duration::from_secs(30);

struct Bench {
    manager: Process,
    arguments: String,
    _cloud: Process,
    sandbox: Sandbox,
    deployments: kube::Api<MachineDeployment>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let machines =
        std::env::args().skip(1).find(|argument| argument != "--bench").map_or(Ok(100), |count| count.parse());
    let machines: u32 = machines.context("the argument is the number of machines")?;
    let bench = Bench::start().await?;
    println!("| {machines} machines | wall s | requests | writes |\n| --- | --: | --: | --: |");
    bench.measure("create", bench.bring_about(machines, "a")).await?;
    bench.measure("roll, surge 10%", bench.bring_about(machines, "b")).await?;
    // The sets count for themselves, and may be a moment behind.
    tokio::time::sleep(Duration::from_secs(1)).await;
    bench
        .measure("idle", async {
            tokio::time::sleep(IDLE).await;
            Ok(())
        })
        .await?;
    bench.measure("scale to zero", bench.bring_about(0, "b")).await?;
    let status = std::fs::read_to_string(format!("/proc/{}/status", bench.manager.id())).unwrap_or_default();
    if let Some(peak) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        println!("\nThe manager's peak memory: {}", peak.trim());
    }
    bench.hand_over().await
}

impl Bench {
    /// From the signal to the leader until a standby leads.
    async fn hand_over(mut self) -> Result<()> {
        for (name, signal) in [("SIGTERM", Signal::TERM), ("SIGKILL", Signal::KILL)] {
            let mut standby = start(&self.sandbox, name, &self.arguments, "standing by").await?;
            let started = Instant::now();
            self.manager.signal(signal)?;
            until_it_says(&mut standby, "leading").await?;
            println!("A standby leads {:.1} s after {name}.", started.elapsed().as_secs_f64());
            self.manager = standby;
        }
        Ok(())
    }

    async fn start() -> Result<Self> {
        let sandbox = common::sandbox(&Api::Gardener.manifests(), Purpose::Count).await?;
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "boot"}, "stringData": {"userData": "<<BOOTSTRAP_TOKEN>>"}});
        let class = |name| {
            json!({
                "apiVersion": "machine.sapcloud.io/v1alpha1",
                "kind": "MachineClass",
                "metadata": {"name": name},
                "provider": "sim",
                "secretRef": {"name": "boot"},
            })
        };
        sandbox.kubectl(&["create", "--filename=-"], &format!("{secret}{}{}", class("a"), class("b"))).await?;

        let address = format!("127.0.0.1:{}", free_port());
        let serve = format!("sim serve --kubeconfig=cloud.kubeconfig --listen={address}");
        let cloud = start(&sandbox, "cloud", &serve, "is listening").await?;
        let arguments = format!("run --kubeconfig=manager.kubeconfig --driver=sim={address}");
        let manager = start(&sandbox, "manager", &arguments, "leading").await?;
        let client = Cluster::connect(Some(&sandbox.kubeconfig("admin"))).await?.client();
        Ok(Self { manager, arguments, _cloud: cloud, sandbox, deployments: kube::Api::namespaced(client, "default") })
    }

    /// From the edit until the deployment's status says that it is done.
    async fn bring_about(&self, replicas: u32, class: &str) -> Result<()> {
        let deployment = json!({
            "apiVersion": "machine.sapcloud.io/v1alpha1",
            "kind": "MachineDeployment",
            "metadata": {"name": "pool"},
            "spec": {
                "replicas": replicas,
                "strategy": {"rollingUpdate": {"maxSurge": "10%", "maxUnavailable": 0}},
                "selector": {"matchLabels": {"name": "pool"}},
                "template": {"metadata": {"labels": {"name": "pool"}}, "spec": {"class": {"name": class}}},
            },
        });
        let edited = self.deployments.patch("pool", &PatchParams::apply("bench"), &Patch::Apply(deployment)).await?;
        let done = |pool: Option<&MachineDeployment>| {
            pool.and_then(|pool| pool.status.as_ref()).is_some_and(|status| {
                let counts = [status.replicas, status.updated_replicas, status.available_replicas];
                status.observed_generation == edited.metadata.generation && counts == [replicas; 3]
            })
        };
        Box::pin(await_condition(self.deployments.clone(), "pool", done)).await?;
        Ok(())
    }

    async fn measure(&self, phase: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        let (before, started) = (self.verbs()?.len(), Instant::now());
        work.await?;
        let (wall, verbs) = (started.elapsed(), self.verbs()?.split_off(before));
        let writes = verbs.iter().filter(|verb| !["get", "list", "watch"].contains(&verb.as_str())).count();
        println!("| {phase} | {:.1} | {} | {writes} |", wall.as_secs_f64(), verbs.len());
        Ok(())
    }

    /// Of the manager's requests so far, Leases aside.
    fn verbs(&self) -> Result<Vec<String>> {
        let log = std::fs::read_to_string(self.sandbox.path("audit.log"))?;
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let ours = entries
            .filter(|entry| entry["user"]["username"] == "manager" && entry["objectRef"]["resource"] != "leases");
        Ok(ours.filter_map(|entry| entry["verb"].as_str().map(Into::into)).collect())
    }
}
