//! The fleet with 30 pods on each node and every loop running: idle, autoscaling, a preview, and a lost watch.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::ResourceExt;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::runtime::wait::await_condition;
use machinist::api::Quantity;
use machinist::sandbox::free_port;
use rustix::process::Signal;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Bench, common, deployment, meter};

const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
const PODS_PER_NODE: usize = 30;
/// Each app has one pod on each of so many nodes.
const REPLICAS: usize = 20;
const TRIALS: usize = 5;

/// Returns a pod with a required anti-affinity to the hosts of its app's other pods.
fn pod(name: &str, app: &str, cpu: &str, node: Option<&str>) -> Result<Pod> {
    let labels = json!({"app": app, "pod-template-hash": "5d8f7c9b64"});
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": app, "uid": app, "controller": true});
    let apart = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": app}}});
    let spec = json!({
        "nodeName": node,
        "containers": [{"name": "main", "image": "none", "resources": {"requests": {"cpu": cpu, "memory": "100Mi"}}}],
        "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}},
    });
    let metadata = json!({"name": name, "labels": labels, "ownerReferences": [owner]});
    Ok(serde_json::from_value(json!({"metadata": metadata, "spec": spec}))?)
}

fn median_and_worst(mut seconds: Vec<f64>) -> String {
    seconds.sort_by(f64::total_cmp);
    format!("{:.0} | {:.0}", seconds[seconds.len() / 2] * 1e3, seconds[seconds.len() - 1] * 1e3)
}

/// Returns the seconds that the autoscaler has spent in a function, and how often the function was called.
async fn time_spent(endpoint: &str, function: &str) -> Result<[f64; 2]> {
    let metrics = reqwest::Client::builder().no_proxy().build()?.get(format!("http://{endpoint}/metrics"));
    let metrics = metrics.send().await?.text().await?;
    let read = |part| {
        let name = format!(r#"cluster_autoscaler_function_duration_seconds_{part}{{function="{function}"}} "#);
        metrics.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok()).with_context(|| format!("no {name}"))
    };
    Ok([read("sum")?, read("count")?])
}

impl Bench {
    pub async fn with_pods(&mut self) -> Result<()> {
        self.apply_and_wait(self.machines, "a").await?;
        self.manager.signal(Signal::TERM)?;
        self.load().await?;

        meter::print_header(&format!("{} nodes, {} pods", self.machines, self.machines as usize * PODS_PER_NODE));
        let endpoint = format!("127.0.0.1:{}", free_port());
        // A Lease would expire during the API server's restart, and no node may be removed during the benchmark.
        let flags = "--controllers=*,autoscaler --leader-elect=false --scale-down-unneeded-time=24h";
        // At the default of ten nodes a reconcile, tainting the unneeded nodes would take minutes.
        let arguments = format!("{} {flags} --max-bulk-soft-taint-count=100 --listen={endpoint}", self.arguments);
        let start = self.reading()?;
        self.manager = common::start(&self.sandbox, "all", &arguments, "leading").await?;
        self.report("start", meter::Reading { cpu: 0.0, ..start })?;
        self.until_quiet(start.mark).await?;
        self.measure("idle", async {
            sleep(Duration::from_mins(1)).await;
            Ok(())
        })
        .await?;
        let mut rows = Vec::new();
        self.measure("scale up", self.scale_up(&endpoint, &mut rows)).await?;
        rows.push(format!("`plan` of a roll, from its last list to its exit | {}", self.preview()?));

        let mark = self.audit_mark()?;
        self.sandbox.restart_api_server().await?;
        let restarted = Instant::now();
        self.measure("list again", async {
            let is_it = |request: &Value| request["verb"] == "list" && request["objectRef"]["resource"] == "pods";
            while !self.requests("manager", mark)?.iter().any(is_it) {
                ensure!(restarted.elapsed() < Duration::from_mins(10), "the manager has not listed the pods again");
                sleep(Duration::from_secs(1)).await;
            }
            self.until_quiet(mark).await
        })
        .await?;
        println!("\n| | median ms | worst ms |\n| --- | --: | --: |\n| {} |", rows.join(" |\n| "));
        let chart: Value = serde_saphyr::from_str(include_str!("../../deploy/values.yaml"))?;
        let limit: Quantity = serde_json::from_value(chart["resources"]["limits"]["memory"].clone())?;
        ensure!(i128::from(self.peak_kib()?) * 1024 < limit.millis() / 1000, "the peak is over the chart's {limit}");
        Ok(())
    }

    fn pods(&self) -> kube::Api<Pod> {
        kube::Api::namespaced(self.client.clone(), "default")
    }

    /// Creates the pods. A fifth of the nodes are used so little that the autoscaler tries to remove them.
    async fn load(&self) -> Result<()> {
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}});
        self.sandbox.kubectl(&["create", "--filename=-"], &account.to_string()).await?;
        crate::common::pool::create(&self.sandbox, &json!({})).await?;
        crate::common::pool::consolidate(&self.sandbox).await?;
        let sizes = json!({"metadata": {"annotations": {MIN_SIZE: "0", MAX_SIZE: "100000"}}});
        self.deployments().patch("pool", &PatchParams::default(), &Patch::Merge(sizes)).await?;

        let nodes = kube::Api::<Node>::all(self.client.clone()).list_metadata(&ListParams::default()).await?;
        let pods = self.pods();
        let params = PostParams::default();
        let create = async |((index, node), slot): ((usize, String), usize)| {
            let app = format!("app-{}-{slot}", index / REPLICAS);
            let cpu = if (index / REPLICAS).is_multiple_of(5) { "40m" } else { "100m" };
            pods.create(&params, &pod(&format!("{app}-5d8f7c9b64-{index:05}"), &app, cpu, Some(&node))?).await?;
            anyhow::Ok(())
        };
        let places = nodes.iter().map(ResourceExt::name_any).enumerate().cartesian_product(0..PODS_PER_NODE);
        stream::iter(places).map(create).buffer_unordered(8).try_collect::<()>().await?;
        while !pods.list_metadata(&ListParams::default().fields("status.phase=Pending")).await?.items.is_empty() {
            sleep(Duration::from_secs(2)).await;
        }
        Ok(())
    }

    /// Waits until the manager has sent no request for ten seconds, except requests for a CRD that is absent.
    async fn until_quiet(&self, mut mark: u64) -> Result<()> {
        while self.requests("manager", mark)?.iter().any(|request| request["responseStatus"]["code"] != 404) {
            mark = self.audit_mark()?;
            sleep(Duration::from_secs(10)).await;
        }
        Ok(())
    }

    /// Creates a pod that fits no node, and marks it as kube-scheduler would. Returns the time just before the mark.
    async fn create_unschedulable(&self, name: &str) -> Result<Instant> {
        self.pods().create(&PostParams::default(), &pod(name, "lone", "3", None)?).await?;
        sleep(Duration::from_secs(2)).await;
        let condition = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        let mark = Patch::Merge(json!({"status": {"conditions": [condition]}}));
        let started = Instant::now();
        self.pods().patch_status(name, &PatchParams::default(), &mark).await?;
        Ok(started)
    }

    async fn until_it_is_a_group(&self, name: &str) -> Result<()> {
        let lists = |status: Option<&ConfigMap>| {
            status.iter().flat_map(|status| status.data.iter().flatten()).any(|(_, text)| text.contains(name))
        };
        let maps = kube::Api::namespaced(self.client.clone(), "kube-system");
        let listed = Box::pin(await_condition(maps, "cluster-autoscaler-status", lists));
        tokio::time::timeout(Duration::from_mins(2), listed).await.context("the autoscaler lists no such group")??;
        Ok(())
    }

    async fn until_raised(&self, name: &str, from: u32) -> Result<Instant> {
        self.until(name, |stored| stored.spec.replicas > Some(from)).await?;
        Ok(Instant::now())
    }

    async fn scale_up(&self, endpoint: &str, rows: &mut Vec<String>) -> Result<()> {
        let mut latencies = Vec::new();
        let mut fallbacks = Vec::new();
        let mut ups = Vec::new();
        let mut downs = Vec::new();
        let mut replicas = self.machines;
        for trial in 0..TRIALS {
            let up = time_spent(endpoint, "scaleUp").await?;
            let down = time_spent(endpoint, "findUnneeded").await?;
            let name = format!("lone-{trial}");
            let (marked, raised) =
                tokio::try_join!(self.create_unschedulable(&name), self.until_raised("pool", replicas))?;
            latencies.push((raised - marked).as_secs_f64());
            let now = time_spent(endpoint, "scaleUp").await?;
            ups.push((now[0] - up[0]) / (now[1] - up[1]).max(1.0));
            let now = loop {
                sleep(Duration::from_secs(3)).await;
                let now = time_spent(endpoint, "findUnneeded").await?;
                if now[1] > down[1] {
                    break now;
                }
                ensure!(raised.elapsed() < Duration::from_mins(2), "no scale-down was considered");
            };
            downs.push((now[0] - down[0]) / (now[1] - down[1]));
            replicas += 1;
        }
        // A group with smaller machines is preferred, and has no capacity.
        for trial in 0..TRIALS {
            let name = format!("full-{trial}");
            let mut group = deployment(&name, 0, "full");
            group["metadata"]["annotations"] = json!({MIN_SIZE: "0", MAX_SIZE: "1"});
            self.sandbox.kubectl(&["create", "--filename=-"], &group.to_string()).await?;
            self.until_it_is_a_group(&name).await?;
            let (_, tried, raised) = tokio::try_join!(
                self.create_unschedulable(&name),
                self.until_raised(&name, 0),
                self.until_raised("pool", replicas)
            )?;
            fallbacks.push((raised - tried).as_secs_f64());
            replicas += 1;
        }
        let figures = [
            ("pod unschedulable → replicas raised", latencies),
            ("a group without capacity raised → the next group raised", fallbacks),
            ("a decision to scale up", ups),
            ("a decision to scale down", downs),
        ];
        rows.extend(figures.map(|(what, seconds)| format!("{what} | {}", median_and_worst(seconds))));
        Ok(())
    }

    fn preview(&self) -> Result<String> {
        self.sandbox.write("roll.json", &deployment("pool", self.machines, "b").to_string())?;
        let mut times = Vec::new();
        for _ in 0..3 {
            let mut command = self.sandbox.command(&common::binary()?);
            let mark = self.audit_mark()?;
            command.args(["plan", "--kubeconfig=system.kubeconfig", "--filename=roll.json"]);
            let output = command.stdout(std::process::Stdio::piped()).output()?;
            let ended = Timestamp::now();
            let printed = String::from_utf8(output.stdout)?;
            ensure!(printed.contains("to replace") && !printed.contains(" 0 to replace"), "plan printed {printed:?}");
            let lists = self.requests("system", mark)?.into_iter().filter(|request| request["verb"] == "list");
            let read = lists.filter_map(|request| request["stageTimestamp"].as_str()?.parse::<Timestamp>().ok()).max();
            times.push(ended.duration_since(read.context("it listed nothing")?).as_secs_f64());
        }
        Ok(median_and_worst(times))
    }
}
