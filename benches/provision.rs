//! How soon a pending pod brings a VM, what a burst of pods costs once kube-scheduler has placed it, and what it
//! settles to:
//! `cargo bench --bench provision`. With `-- delay`, `-- bursts` or `-- settling`, only that part is run.

#![allow(clippy::cast_precision_loss, reason = "figures are printed to a few digits")]

mod common;

use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use machinist::api::crds::Api;

use machinist::cluster::Cluster;
use machinist::sandbox::sim::console::Entry;
use machinist::sandbox::{Purpose, Sandbox};
use rand::seq::SliceRandom;
use rustix::process::Signal;
use serde_json::{Value, json};

use self::common::is_wanted;
use self::common::sim::Simulation;

const PACKING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/packing");

struct Bench {
    simulation: Simulation,
    sandbox: Sandbox,
    pods: kube::Api<Pod>,
}

#[tokio::main]
async fn main() -> Result<()> {
    if is_wanted("delay") {
        print_delay().await?;
    }
    if is_wanted("bursts") {
        print_bursts().await?;
    }
    if is_wanted("settling") {
        println!("\n| case | seconds | to a fresh plan | evictions | pods | unschedulable or preempted |");
        println!("| --- |{}", " --: |".repeat(5));
        for case in ["medium", "large"] {
            println!("| {case} | {} |", Bench::start("", "1s").await?.settle(case).await?);
        }
    }
    Ok(())
}

async fn print_delay() -> Result<()> {
    let mut delays = Bench::start("", "0s").await?.lone_pods().await?;
    delays.sort();
    let [median, worst] = [delays.len() / 2, delays.len() - 1].map(|index| delays[index].as_millis());
    println!("From a lone unschedulable pod to its VM: median {median} ms, worst {worst} ms of {}.", delays.len());
    Ok(())
}

async fn print_bursts() -> Result<()> {
    println!("\n| case | reserving | scheduler | planned | resulting | to reference | machines launched again |");
    println!("| --- | --- | --- |{}", " --: |".repeat(4));
    for (case, reserve, stalls) in [
        ("small", true, false),
        ("medium", true, false),
        ("medium", true, true),
        ("large", true, false),
        ("medium", false, false),
    ] {
        let figures = Bench::start(&format!("--reserve-nodes={reserve}"), "5s").await?.burst(case, stalls).await?;
        let scheduler = if stalls { "stalls for 30 s" } else { "runs" };
        println!("| {case} | {} | {scheduler} | {figures} |", if reserve { "on" } else { "off" });
    }
    Ok(())
}

fn pod(name: &str, cpu: &Value, memory: &Value) -> Result<Pod> {
    let container = json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    Ok(serde_json::from_value(json!({"metadata": {"name": name}, "spec": {"containers": [container]}}))?)
}

fn read_case(name: &str) -> Result<Value> {
    Ok(serde_json::from_slice(&std::fs::read(Path::new(PACKING).join(format!("{name}.json")))?)?)
}

fn price(vms: &[Entry]) -> f64 {
    vms.iter().map(|vm| vm.price_micros).sum::<u64>() as f64 / 1e6
}

impl Bench {
    /// Starts a sandbox in which each VM takes between `boot` and four times as long to boot.
    async fn start(flags: &str, boot: &str) -> Result<Self> {
        let sandbox = common::sandbox(
            &[Api::Gardener, Api::Provisioner, Api::NodePool].map(Api::manifests).concat(),
            Purpose::Count,
        )
        .await?;

        std::fs::copy(Path::new(PACKING).join("catalogue.yaml"), sandbox.path("catalogue.yaml"))?;
        let provider_spec = json!({"bootTime": boot, "bootJitter": boot.repeat(3)});
        let simulation = Simulation::start(&sandbox, ["--catalogue=catalogue.yaml", flags], &provider_spec).await?;
        common::pool::create(&sandbox, &json!({"kubeReserved": {"cpu": "200m", "memory": "500Mi"}})).await?;
        sandbox.kubectl(&["wait", "--for=condition=Ready", &common::pool::resource()], "").await?;
        let pods =
            kube::Api::namespaced(Cluster::connect(Some(&sandbox.kubeconfig("admin"))).await?.client(), "default");
        Ok(Self { simulation, sandbox, pods })
    }

    /// Measures the delay from a single pod to its VM. No scheduler runs, and the clock starts just before the pod is
    /// marked unschedulable.
    async fn lone_pods(&self) -> Result<Vec<Duration>> {
        let mark = Patch::Merge(
            json!({"status": {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}}),
        );
        let mut delays = Vec::new();
        for index in 0..21 {
            let name = format!("lone-{index}");
            self.pods.create(&PostParams::default(), &pod(&name, &json!("1500m"), &json!("1Gi"))?).await?;
            tokio::time::sleep(Duration::from_millis(500)).await;
            let started = Instant::now();
            self.pods.patch_status(&name, &PatchParams::default(), &mark).await?;
            while self.simulation.vms().await?.len() == index {
                ensure!(started.elapsed() < Duration::from_secs(30), "no VM came");
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            delays.push(started.elapsed());
        }
        Ok(delays)
    }

    /// Runs the `case` as Deployments, removes 60% of the pods, and reports the price at which consolidation
    /// settles.
    async fn settle(&mut self, case: &str) -> Result<String> {
        self.sandbox.start_controllers().await?;
        let shapes = read_case(case)?["pods"].take();
        let shapes = shapes.as_array().context("no pods")?;
        let whole: Vec<u64> = shapes.iter().filter_map(|shape| shape["count"].as_u64()).collect();
        let fewer: Vec<u64> =
            whole.iter().map(|&count| (0..count).map(|_| u64::from(rand::random_bool(0.4))).sum()).collect();
        self.deploy(shapes, &whole).await?;
        self.deploy(shapes, &fewer).await?;
        let before = self.uids().await?;
        let troubled_before = self.refused_or_preempted().await?;
        common::pool::consolidate(&self.sandbox).await?;
        let started = Instant::now();
        let mut changed = Instant::now();
        let mut last = self.simulation.vms().await?;
        while changed.elapsed() < Duration::from_secs(45) {
            ensure!(started.elapsed() < Duration::from_secs(900), "it does not settle");
            tokio::time::sleep(Duration::from_secs(1)).await;
            let vms = self.simulation.vms().await?;
            if vms != last {
                changed = Instant::now();
                last = vms;
            }
        }
        last.retain(|vm| !vm.deleted);
        let troubled = self.refused_or_preempted().await?.difference(&troubled_before).count();
        let audit = std::fs::read_to_string(self.sandbox.path("audit.log"))?;
        let evictions = audit
            .lines()
            .filter(|line| line.contains(r#""subresource":"eviction""#) && line.contains(r#""code":201"#))
            .count();

        // For comparison, a fresh cluster is provisioned for the same pods.
        self.sandbox.kubectl(&["delete", "deployments", "--all"], "").await?;
        let mut fresh = Self::start("", "1s").await?;
        fresh.sandbox.start_controllers().await?;
        fresh.deploy(shapes, &fewer).await?;
        let settled = price(&last);
        let fresh = price(&fresh.simulation.vms().await?);
        Ok(format!(
            "{:.0} | {:+.1}% | {evictions} | {} | {troubled}",
            (changed - started).as_secs_f64(),
            100.0 * (settled / fresh - 1.0),
            before.len(),
        ))
    }

    async fn refused_or_preempted(&self) -> Result<HashSet<Option<String>>> {
        let events = kube::Api::<Event>::default_namespaced(self.pods.clone().into_client());
        let mut pods = HashSet::new();
        for reason in ["FailedScheduling", "Preempted"] {
            let found = events.list(&ListParams::default().fields(&format!("reason={reason}"))).await?;
            pods.extend(found.into_iter().map(|event| event.involved_object.uid));
        }
        Ok(pods)
    }

    /// Returns the machines that were launched for a pod which an earlier machine had been launched for.
    async fn repeated_launches(&self) -> Result<HashSet<String>> {
        let columns = r"{.metadata.name} {.metadata.annotations.machinist/planned-pods}{'\n'}";
        let output = format!("--output=jsonpath={{range .items[*]}}{columns}{{end}}");
        let by_age = ["get", common::pool::machine_resource(), "--sort-by=.metadata.creationTimestamp", &output];
        let listed = self.sandbox.kubectl(&by_age, "").await?;
        ensure!(!listed.is_empty(), "the pool's machines were not found");
        let mut seen = HashSet::new();
        let machines = listed.lines().filter_map(|line| line.split_once(' '));
        let repeated = machines.filter(|(_, pods)| pods.split(',').filter(|pod| !seen.insert(*pod)).count() > 0);
        Ok(repeated.map(|(name, _)| name.to_owned()).collect())
    }

    async fn uids(&self) -> Result<HashSet<Option<String>>> {
        Ok(self.pods.list_metadata(&ListParams::default()).await?.into_iter().map(|pod| pod.metadata.uid).collect())
    }

    /// Applies a Deployment for each shape, and returns once exactly their pods run.
    async fn deploy(&self, shapes: &[Value], counts: &[u64]) -> Result<()> {
        let mut manifests = String::new();
        for (index, (shape, replicas)) in shapes.iter().zip(counts).enumerate() {
            let labels = json!({"app": index.to_string()});
            let template =
                json!({"metadata": {"labels": labels}, "spec": pod("", &shape["cpu"], &shape["memory"])?.spec});
            let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
            manifests += &json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": format!("app-{index}")}, "spec": spec}).to_string();
        }
        self.sandbox.kubectl(&["apply", "--filename=-"], &manifests).await?;
        let wanted = usize::try_from(counts.iter().sum::<u64>())?;
        let running = ListParams::default().fields("status.phase=Running");
        while [self.uids().await?.len(), self.pods.list_metadata(&running).await?.items.len()] != [wanted; 2] {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// A scheduler that `stalls` does so from when the first pod is bound.
    async fn burst(&mut self, case: &str, stalls: bool) -> Result<String> {
        self.sandbox.start_controllers().await?;
        let case = read_case(case)?;
        let mut pods = Vec::new();
        for shape in case["pods"].as_array().context("no pods")? {
            for _ in 0..shape["count"].as_u64().context("no count")? {
                pods.push(pod(&format!("pod-{}", pods.len()), &shape["cpu"], &shape["memory"])?);
            }
        }
        pods.shuffle(&mut rand::rng());
        let params = PostParams::default();
        let started = Instant::now();
        stream::iter(&pods)
            .map(|pod| self.pods.create(&params, pod))
            .buffer_unordered(4)
            .try_collect::<Vec<_>>()
            .await?;
        let mut is_due_to_stall = stalls;
        loop {
            let unbound = self.pods.list_metadata(&ListParams::default().fields("spec.nodeName=")).await?.items.len();
            if unbound < pods.len() && std::mem::take(&mut is_due_to_stall) {
                self.sandbox.signal("kube-scheduler", Signal::STOP)?;
                tokio::time::sleep(Duration::from_secs(30)).await;
                self.sandbox.signal("kube-scheduler", Signal::CONT)?;
            }
            if unbound == 0 {
                break;
            }
            ensure!(started.elapsed() < Duration::from_secs(300), "{unbound} pods are still pending");
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        let all = self.simulation.vms().await?;
        let repeated = self.repeated_launches().await?;
        let planned: Vec<Entry> = all.iter().filter(|vm| !repeated.contains(&vm.name)).cloned().collect();
        let above = 100.0 * (price(&all) / case["bestKnown"].as_f64().context("no bestKnown")? - 1.0);
        Ok(format!("{:.3} | {:.3} | {above:+.1}% | {}", price(&planned), price(&all), all.len() - planned.len()))
    }
}
