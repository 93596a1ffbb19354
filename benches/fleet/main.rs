//! A fleet of instant VMs on the API server alone: `cargo bench --bench fleet [-- MACHINES [rollouts|pods]]`.

#![allow(clippy::cast_precision_loss, reason = "figures are printed to a few digits")]

#[path = "../common/mod.rs"]
mod common;
mod meter;
mod pods;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kube::api::{Patch, PatchParams};
use kube::runtime::wait::await_condition;
use machinist::api::crds::Api;
use machinist::api::gardener::MachineDeployment;
use machinist::cluster::Cluster;
use machinist::sandbox::{Process, Purpose, Sandbox, free_port};
use rustix::process::Signal;
use serde_json::{Value, json};

use self::common::{start, until_logged};

struct Bench {
    machines: u32,
    manager: Process,
    /// The arguments that every manager gets.
    arguments: String,
    _cloud: Process,
    sandbox: Sandbox,
    client: kube::Client,
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let machines = arguments.next().map_or(Ok(100), |count| count.parse());
    let mut bench = Bench::start(machines.context("the first argument is the number of machines")?).await?;
    let part = arguments.next();
    if part.as_deref() != Some("pods") {
        bench.rollouts().await?;
    }
    if part.as_deref() != Some("rollouts") {
        bench.with_pods().await?;
    }
    Ok(())
}

fn deployment(name: &str, replicas: u32, class: &str) -> Value {
    json!({
        "apiVersion": "machine.sapcloud.io/v1alpha1",
        "kind": "MachineDeployment",
        "metadata": {"name": name},
        "spec": {
            "replicas": replicas,
            "strategy": {"rollingUpdate": {"maxSurge": "10%", "maxUnavailable": 0}},
            "selector": {"matchLabels": {"name": name}},
            "template": {"metadata": {"labels": {"name": name}}, "spec": {"class": {"name": class}}},
        },
    })
}

impl Bench {
    async fn start(machines: u32) -> Result<Self> {
        let sandbox = common::sandbox(&Api::ALL.map(Api::manifests).concat(), Purpose::Count).await?;
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "boot"}, "stringData": {"userData": "<<BOOTSTRAP_TOKEN>>"}});
        let class = |(name, provider_spec)| {
            let class = json!({
                "apiVersion": "machine.sapcloud.io/v1alpha1",
                "kind": "MachineClass",
                "metadata": {"name": name},
                "provider": "sim",
                "providerSpec": provider_spec,
                "secretRef": {"name": "boot"},
            });
            class.to_string()
        };
        let full = json!({"instanceType": "c-4", "fault": "OutOfCapacity"});
        let classes = [("a", json!({})), ("b", json!({})), ("full", full)].map(class).concat();
        sandbox.kubectl(&["create", "--filename=-"], &format!("{secret}{classes}")).await?;

        let cloud_address = format!("127.0.0.1:{}", free_port());
        // This interval keeps the whole fleet at ten heartbeats a second or fewer.
        let heartbeat = (machines / 10).max(10);
        let serve =
            format!("sim serve --kubeconfig=cloud.kubeconfig --listen={cloud_address} --heartbeat={heartbeat}s");
        let cloud = start(&sandbox, "cloud", &serve, "is listening").await?;
        let arguments = format!("run --kubeconfig=manager.kubeconfig --driver=sim={cloud_address}");
        let manager = start(&sandbox, "manager", &format!("{arguments} --controllers=gardener"), "leading").await?;
        let client = Cluster::connect(Some(&sandbox.kubeconfig("admin"))).await?.client();
        Ok(Self { machines, manager, arguments, _cloud: cloud, sandbox, client })
    }

    async fn rollouts(&mut self) -> Result<()> {
        let machines = self.machines;
        meter::print_header(&format!("{machines} machines"));
        self.measure("create", self.apply_and_wait(machines, "a")).await?;
        let mark = self.audit_mark()?;
        self.measure("roll, surge 10%", self.apply_and_wait(machines, "b")).await?;
        self.check_bounds(mark)?;
        self.measure("scale to zero", self.apply_and_wait(0, "b")).await?;
        println!();
        for (name, signal) in [("SIGTERM", Signal::TERM), ("SIGKILL", Signal::KILL)] {
            let mut standby = start(&self.sandbox, name, &self.arguments, "standing by").await?;
            let started = Instant::now();
            self.manager.signal(signal)?;
            until_logged(&mut standby, "leading").await?;
            println!("A standby leads {:.1} s after {name}.", started.elapsed().as_secs_f64());
            self.manager = standby;
        }
        Ok(())
    }

    /// Checks the rollout's bounds in the audit log. A machine counts against the ceiling until its Node is gone, and
    /// towards the floor once its Node has registered.
    fn check_bounds(&self, mark: u64) -> Result<()> {
        let mut requests = [self.requests("manager", mark)?, self.requests("cloud", mark)?].concat();
        requests.retain(|request| request["responseStatus"]["code"].as_u64() < Some(300));
        requests.sort_by_key(|request| request["requestReceivedTimestamp"].to_string());
        let mut machines = self.machines;
        let mut available = self.machines;
        let mut max_machines = machines;
        let mut min_available = available;
        for request in &requests {
            match (request["verb"].as_str(), request["objectRef"]["resource"].as_str()) {
                (Some("create"), Some("machines")) => machines += 1,
                (Some("delete"), Some("nodes")) => machines -= 1,
                (Some("create"), Some("nodes")) => available += 1,
                (Some("delete"), Some("machines")) => available -= 1,
                _ => {}
            }
            max_machines = max_machines.max(machines);
            min_available = min_available.min(available);
        }
        let is_within = max_machines > self.machines && max_machines <= self.machines + self.machines.div_ceil(10);
        ensure!(
            is_within && min_available >= self.machines,
            "the roll had up to {max_machines} machines, and down to {min_available} available"
        );
        Ok(())
    }

    fn deployments(&self) -> kube::Api<MachineDeployment> {
        kube::Api::namespaced(self.client.clone(), "default")
    }

    /// Applies the deployment `pool`, and waits until its status says that the change is complete.
    async fn apply_and_wait(&self, replicas: u32, class: &str) -> Result<()> {
        let params = PatchParams::apply("bench").force();
        let wanted = Patch::Apply(deployment("pool", replicas, class));
        let edited = self.deployments().patch("pool", &params, &wanted).await?;
        self.until("pool", |pool| {
            pool.status.as_ref().is_some_and(|status| {
                let counts = [status.replicas, status.updated_replicas, status.available_replicas];
                status.observed_generation == edited.metadata.generation && counts == [replicas; 3]
            })
        })
        .await
    }

    async fn until(&self, name: &str, holds: impl Fn(&MachineDeployment) -> bool) -> Result<()> {
        let held =
            await_condition(self.deployments(), name, |seen: Option<&MachineDeployment>| seen.is_some_and(&holds));
        tokio::time::timeout(Duration::from_mins(20), Box::pin(held)).await??;
        Ok(())
    }
}
