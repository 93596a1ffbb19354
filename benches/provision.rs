//! How soon a pending pod brings a VM, and what a burst of pods costs once kube-scheduler has placed it:
//! `cargo bench --bench provision`.

#![allow(clippy::cast_precision_loss, reason = "figures are printed to a few digits")]

mod common;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use machinist::api::crds::Api;
use machinist::cloud::remote;
use machinist::cluster::Cluster;
use machinist::sandbox::sim::console::console_client::ConsoleClient;
use machinist::sandbox::sim::console::{Entry, HistoryRequest};
use machinist::sandbox::{Process, Purpose, Sandbox, free_port};
use rand::seq::SliceRandom;
use serde_json::{Value, json};

const PACKING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/packing");

struct Bench {
    _programs: [Process; 2],
    sandbox: Sandbox,
    pods: kube::Api<Pod>,
    console: ConsoleClient<tonic::transport::Channel>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let mut delays = Bench::start("", "0s").await?.lone_pods().await?;
    delays.sort();
    let [median, worst] = [delays.len() / 2, delays.len() - 1].map(|index| delays[index].as_millis());
    println!("From a lone unschedulable pod to its VM: median {median} ms, worst {worst} ms of {}.", delays.len());
    println!(
        "\n| case | reserving | planned | resulting | to reference | machines launched later |\n| --- | --- |{}",
        " --: |".repeat(4)
    );
    for case in ["small", "medium"] {
        for reserve in [true, false] {
            let bench = Bench::start(&format!(" --reserve-nodes={reserve}"), "5s").await?;
            println!("| {case} | {} | {} |", if reserve { "on" } else { "off" }, bench.burst(case).await?);
        }
    }
    Ok(())
}

fn pod(name: &str, cpu: &Value, memory: &Value) -> Result<Pod> {
    let container = json!({"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu, "memory": memory}}});
    Ok(serde_json::from_value(json!({"metadata": {"name": name}, "spec": {"containers": [container]}}))?)
}

fn price(vms: &[Entry]) -> f64 {
    vms.iter().map(|vm| vm.price_micros).sum::<u64>() as f64 / 1e6
}

impl Bench {
    /// Each VM takes from `boot` to four times as long.
    async fn start(flags: &str, boot: &str) -> Result<Self> {
        let sandbox =
            common::sandbox(&[Api::Gardener, Api::Provisioner].map(Api::manifests).concat(), Purpose::Show).await?;
        let address = format!("127.0.0.1:{}", free_port());
        std::fs::copy(Path::new(PACKING).join("catalogue.yaml"), sandbox.path("catalogue.yaml"))?;
        let serve = format!("sim serve --kubeconfig=cloud.kubeconfig --catalogue=catalogue.yaml --listen={address}");
        let cloud = common::start(&sandbox, "cloud", &serve, "is listening").await?;
        let run = format!("run --kubeconfig=manager.kubeconfig --driver=sim={address}{flags}");
        let manager = common::start(&sandbox, "manager", &run, "leading").await?;
        let spec = json!({
            "provider": {"provider": "sim", "providerSpec": {"bootTime": boot, "bootJitter": boot.repeat(3)}},
            "kubeletConfiguration": {"kubeReserved": {"cpu": "200m", "memory": "500Mi"}},
        });
        let provisioner = json!({"apiVersion": "karpenter.sh/v1alpha5", "kind": "Provisioner", "metadata": {"name": "bench"}, "spec": spec});
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
        sandbox.kubectl(&["create", "--filename=-"], &format!("{provisioner}{account}")).await?;
        sandbox.kubectl(&["wait", "--for=condition=Ready", "provisioner/bench"], "").await?;
        let pods =
            kube::Api::namespaced(Cluster::connect(Some(&sandbox.kubeconfig("admin"))).await?.client(), "default");
        let channel =
            remote::channel(&address.parse().map_err(anyhow::Error::msg)?, None).map_err(anyhow::Error::msg)?;
        Ok(Self { _programs: [cloud, manager], sandbox, pods, console: ConsoleClient::new(channel) })
    }

    async fn vms(&self) -> Result<Vec<Entry>> {
        Ok(self.console.clone().history(HistoryRequest {}).await?.into_inner().entries)
    }

    /// With no scheduler: the clock starts before the pod is marked as kube-scheduler would.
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
            while self.vms().await?.len() == index {
                ensure!(started.elapsed() < Duration::from_secs(30), "no VM came");
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            delays.push(started.elapsed());
        }
        Ok(delays)
    }

    async fn burst(mut self, case: &str) -> Result<String> {
        self.sandbox.start_controllers().await?;
        let case: Value = serde_json::from_slice(&std::fs::read(Path::new(PACKING).join(format!("{case}.json")))?)?;
        let mut pods = Vec::new();
        for shape in case["pods"].as_array().context("no pods")? {
            for _ in 0..shape["count"].as_u64().context("no count")? {
                pods.push(pod(&format!("pod-{}", pods.len()), &shape["cpu"], &shape["memory"])?);
            }
        }
        pods.shuffle(&mut rand::rng());
        let (params, started) = (PostParams::default(), Instant::now());
        stream::iter(&pods)
            .map(|pod| self.pods.create(&params, pod))
            .buffer_unordered(4)
            .try_collect::<Vec<_>>()
            .await?;
        // What has been launched when the first pod is placed is the plan.
        let mut planned = None;
        loop {
            let unbound = self.pods.list_metadata(&ListParams::default().fields("spec.nodeName=")).await?.items.len();
            if unbound < pods.len() && planned.is_none() {
                planned = Some(self.vms().await?);
            }
            if unbound == 0 {
                break;
            }
            ensure!(started.elapsed() < Duration::from_secs(300), "{unbound} pods are still pending");
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        let (planned, all) = (planned.unwrap_or_default(), self.vms().await?);
        let above = 100.0 * (price(&all) / case["bestKnown"].as_f64().context("no bestKnown")? - 1.0);
        Ok(format!("{:.3} | {:.3} | {above:+.1}% | {}", price(&planned), price(&all), all.len() - planned.len()))
    }
}
