//! How long pods wait for a VM, and how long lone replicas are down in a roll, with VMs that boot in 20 s:
//! `cargo bench --bench availability`. With `-- headroom` or `-- rolls`, only that part is run.

mod common;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::TryStreamExt;
use futures::future::try_join_all;
use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::watcher::{self, Event};
use machinist::api::crds::{Api, capacity_buffer};
use machinist::cluster::Cluster;
use machinist::sandbox::{Purpose, Sandbox};
use serde_json::{Value, json};

use self::common::is_wanted;
use self::common::sim::{Simulation, class};

const BOOT_TIME: &str = "20s";
const BURST: usize = 30;
const REPEATS: usize = 5;
const STEADY_TIME: Duration = Duration::from_mins(3);
const SERVICES: usize = 50;
const START_UP_SECONDS: u32 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pool {
    MachineDeployment,
    NodePool,
}

/// What each lone replica has beside its Deployment.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Guard {
    OptedOut,
    Nothing,
    MinAvailable,
}

struct Bench {
    simulation: Simulation,
    sandbox: Sandbox,
    pods: kube::Api<Pod>,
}

#[tokio::main]
async fn main() -> Result<()> {
    if is_wanted("headroom") {
        Bench::start().await?.print_headroom().await?;
    }
    if is_wanted("rolls") {
        println!("\n| pool | each replica has | machines | seconds | services that were down | seconds down, in all |");
        println!("| --- | --- |{}", " --: |".repeat(4));
        for pool in [Pool::MachineDeployment, Pool::NodePool] {
            // A roll mostly waits, so three run side by side.
            let roll = async |guard| Bench::start().await?.roll(pool, guard).await;
            let rows = try_join_all([Guard::OptedOut, Guard::Nothing, Guard::MinAvailable].map(roll)).await?;
            println!("{}", rows.join("\n"));
        }
    }
    Ok(())
}

fn object(api_version: &str, kind: &str, name: &str, spec: &Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn deployment(name: &str, replicas: usize, start_up_seconds: u32) -> Value {
    let labels = json!({"app": name});
    let probe = json!({"exec": {"command": ["true"]}, "initialDelaySeconds": start_up_seconds});
    let resources = json!({"requests": {"cpu": "700m", "memory": "1Gi"}});
    let container = json!({"name": "main", "image": "none", "resources": resources, "readinessProbe": probe});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [container]}});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
    object("apps/v1", "Deployment", name, &spec)
}

fn is_serving(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    pod.metadata.deletion_timestamp.is_none() && conditions.any(|it| it.type_ == "Ready" && it.status == "True")
}

fn median_and_worst(mut times: Vec<Duration>) -> String {
    times.sort();
    format!("{:.2} | {:.2}", times[times.len() / 2].as_secs_f64(), times[times.len() - 1].as_secs_f64())
}

async fn until(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !holds().await? {
        ensure!(started.elapsed() < Duration::from_mins(20), "gave up waiting until {what}");
        tokio::time::sleep(Duration::from_millis(20) + started.elapsed() / 100).await;
    }
    Ok(())
}

/// How long each Deployment has had no Ready pod.
#[derive(Default)]
struct Outages {
    ready_pods: HashMap<String, HashSet<String>>,
    down_since: HashMap<String, Instant>,
    ended: HashMap<String, Duration>,
}

impl Outages {
    fn observe(&mut self, pod: &Pod, exists: bool) {
        let app = pod.labels().get("app").cloned().unwrap_or_default();
        let ready = self.ready_pods.entry(app.clone()).or_default();
        if exists && is_serving(pod) {
            ready.insert(pod.name_any());
            if let Some(since) = self.down_since.remove(&app) {
                *self.ended.entry(app).or_default() += since.elapsed();
            }
        } else if ready.remove(&pod.name_any()) && ready.is_empty() {
            self.down_since.insert(app, Instant::now());
        }
    }
}

impl Bench {
    async fn start() -> Result<Self> {
        let crds = [Api::Gardener, Api::Provisioner, Api::NodePool].map(Api::manifests).concat();
        let mut sandbox = common::sandbox(&(crds + &capacity_buffer().yaml), Purpose::Count).await?;
        let simulation = Simulation::start(&sandbox, ["", ""], &json!({"bootTime": BOOT_TIME})).await?;
        sandbox.start_controllers().await?;
        let client = Cluster::connect(Some(&sandbox.kubeconfig("admin"))).await?.client();
        Ok(Self { simulation, sandbox, pods: kube::Api::namespaced(client, "default") })
    }

    async fn create(&self, objects: impl IntoIterator<Item = Value>) -> Result<()> {
        self.sandbox.kubectl(&["create", "--filename=-"], &objects.into_iter().join("")).await.map(drop)
    }

    async fn patch(&self, resource: &str, spec: &Value) -> Result<()> {
        let patch = json!({"spec": spec}).to_string();
        self.sandbox.kubectl(&["patch", resource, "--type=merge", "--patch", &patch], "").await.map(drop)
    }

    /// Returns once there are exactly so many pods, all of them Ready.
    async fn until_running(&self, count: usize) -> Result<()> {
        until("the pods run", async || {
            let pods = self.pods.list(&ListParams::default()).await?.items;
            Ok(pods.len() == count && pods.iter().all(is_serving))
        })
        .await
    }

    /// Returns how long the pods of a burst take to run, and removes them again.
    async fn burst(&self) -> Result<Duration> {
        let started = Instant::now();
        self.patch("deployment/web", &json!({"replicas": BURST})).await?;
        self.until_running(BURST).await?;
        let taken = started.elapsed();
        self.patch("deployment/web", &json!({"replicas": 0})).await?;
        self.until_running(0).await.map(|()| taken)
    }

    /// Returns once no VM has been launched or deleted for longer than one takes to boot, and the buffer has its room.
    async fn until_steady(&self) -> Result<()> {
        let mut last = (Vec::new(), Instant::now());
        until("the fleet is steady", async || {
            let vms = self.simulation.vms().await?;
            if vms != last.0 {
                last = (vms, Instant::now());
            }
            Ok(last.1.elapsed() > Duration::from_secs(30))
        })
        .await?;
        self.sandbox.kubectl(&["wait", "--for=condition=Provisioning", "capacitybuffer/web"], "").await.map(drop)
    }

    async fn print_headroom(&self) -> Result<()> {
        common::pool::create(&self.sandbox, &json!({})).await?;
        self.create([deployment("web", 0, 0)]).await?;
        println!("\n| a burst of {BURST} pods finds | median seconds until all run | worst |\n| --- | --: | --: |");
        println!("| no node | {} |", median_and_worst(vec![self.burst().await?]));
        let mut times = Vec::new();
        for _ in 0..REPEATS {
            times.push(self.burst().await?);
        }
        println!("| empty nodes that are never removed | {} |", median_and_worst(std::mem::take(&mut times)));

        common::pool::consolidate(&self.sandbox).await?;
        until("the nodes are gone", async || Ok(self.simulation.vms().await?.iter().all(|vm| vm.deleted))).await?;
        let spec = json!({"scalableRef": {"apiGroup": "apps", "kind": "Deployment", "name": "web"}, "replicas": BURST});
        self.create([object("autoscaling.x-k8s.io/v1beta1", "CapacityBuffer", "web", &spec)]).await?;
        for _ in 0..REPEATS {
            self.until_steady().await?;
            times.push(self.burst().await?);
        }
        println!("| a buffer's headroom | {} |", median_and_worst(times));

        // Real pods share the nodes with the buffer, and consolidation is on.
        self.patch("deployment/web", &json!({"replicas": BURST / 2})).await?;
        self.until_steady().await?;
        let counts = async || {
            let vms = self.simulation.vms().await?;
            anyhow::Ok([vms.len(), vms.iter().filter(|vm| vm.deleted).count()])
        };
        let before = counts().await?;
        tokio::time::sleep(STEADY_TIME).await;
        let after = counts().await?;
        let [launched, deleted] = [0, 1].map(|index| after[index] - before[index]);
        println!("\nIn {} s with a steady buffer: {launched} launches, {deleted} deletions.", STEADY_TIME.as_secs());
        Ok(())
    }

    /// Creates a pool that replaces three machines at a time. Returns its name, and the edit that rolls it.
    async fn create_pool(&self, pool: Pool) -> Result<(String, Value)> {
        if pool == Pool::NodePool {
            common::pool::create(&self.sandbox, &json!({})).await?;
            let only = json!([{"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["m-4"]}]);
            let spec =
                json!({"template": {"spec": {"requirements": only}}, "disruption": {"budgets": [{"nodes": "3"}]}});
            self.patch(&common::pool::resource(), &spec).await?;
            return Ok((common::pool::resource(), json!({"template": {"metadata": {"labels": {"image": "next"}}}})));
        }
        let labels = json!({"pool": "bench"});
        let spec = json!({
            "replicas": 10,
            "selector": {"matchLabels": labels},
            "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 3, "maxUnavailable": 0}},
            "template": {"metadata": {"labels": labels}, "spec": {"class": {"kind": "MachineClass", "name": "a"}}},
        });
        let deployment = object("machine.sapcloud.io/v1alpha1", "MachineDeployment", "bench", &spec);
        self.create([class("b", &json!({"bootTime": BOOT_TIME})), deployment]).await?;
        Ok(("machinedeployment/bench".into(), json!({"template": {"spec": {"class": {"name": "b"}}}})))
    }

    async fn roll(&self, pool: Pool, guard: Guard) -> Result<String> {
        let (resource, edit) = self.create_pool(pool).await?;
        let mut objects = Vec::new();
        for name in (0..SERVICES).map(|index| format!("service-{index}")) {
            let mut lone = deployment(&name, 1, START_UP_SECONDS);
            let budget = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": name}}});
            match guard {
                Guard::OptedOut => lone["metadata"]["annotations"] = json!({"machinist/successor-first": "false"}),
                Guard::Nothing => {}
                Guard::MinAvailable => objects.push(object("policy/v1", "PodDisruptionBudget", &name, &budget)),
            }
            objects.push(lone);
        }
        self.create(objects).await?;
        self.until_running(SERVICES).await?;
        let old = self.simulation.vms().await?.len();

        let mut outages = Outages::default();
        let watch = watcher::watcher(self.pods.clone(), watcher::Config::default()).try_for_each(|event| {
            match event {
                Event::InitApply(pod) | Event::Apply(pod) => outages.observe(&pod, true),
                Event::Delete(pod) => outages.observe(&pod, false),
                Event::Init | Event::InitDone => {}
            }
            std::future::ready(Ok(()))
        });
        let started = Instant::now();
        let roll = async {
            self.patch(&resource, &edit).await?;
            until("the roll ends", async || Ok(self.simulation.vms().await?[..old].iter().all(|vm| vm.deleted)))
                .await?;
            let taken = started.elapsed();
            self.until_running(SERVICES).await.map(|()| taken)
        };
        let taken = tokio::select! {
            taken = roll => taken?,
            broken = watch => anyhow::bail!("the watch on pods has ended: {broken:?}"),
        };
        let still_down = outages.down_since.iter().map(|(app, since)| (app, since.elapsed()));
        let down = outages.ended.iter().map(|(app, time)| (app, *time)).chain(still_down).into_grouping_map().sum();
        let seconds = down.values().sum::<Duration>().as_secs_f64();
        Ok(format!("| {pool:?} | {guard:?} | {old} | {} | {} | {seconds:.1} |", taken.as_secs(), down.len()))
    }
}
