//! Making the recordings. `tests/formats/README.md` says when and how.

use http::Method;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::recording::Recording;
use super::{APIS, CLUSTER_API, GARDENER, PROVISIONER, empty_world, start_manager, use_recorded_binary};
use crate::harness::autoscaler::{MAX, MIN};
use crate::harness::cluster_api::{object, template};
use crate::harness::objects::{Merge, budget, class, is_deleted, name, says, secret};
use crate::harness::provisioner::{OWNER, TYPE, label, one_of, pending, provisioner, workload};
use crate::harness::proxy::Proxy;
use crate::harness::rest::path;
use crate::harness::unfinished::{unfinished_work, until_none};
use crate::harness::{World, until_some};

const DEPLOYMENTS: [(Api, &str); 2] = [(Api::Gardener, GARDENER), (Api::ClusterApi, CLUSTER_API)];

/// Returns a Deployment whose pods run only on the MachineDeployments' Nodes.
fn on_node_groups(name: &str, cpu: &str, replicas: u32) -> Value {
    let terms = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": OWNER, "operator": "DoesNotExist"}]}]});
    let spec = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}});
    workload("Deployment", name, cpu, spec).with(json!({"spec": {"replicas": replicas}}))
}

/// Creates two machines of each deployment API and one of a Provisioner, with pods on them.
async fn create_fleet(world: &mut World) {
    world.create(secret("boot", json!({"userData": "<<BOOTSTRAP_TOKEN>>"}))).await;
    for name in ["a", "b"] {
        world.create_all([class(name, json!({})).with(json!({"secretRef": {"name": "boot"}})), template(name)]).await;
    }
    let bounds = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}});
    for (api, name) in DEPLOYMENTS {
        world.api = api;
        world.create(world.group(name, "a", [2, 2, 2]).with(json!({"spec": {"strategy": bounds}}))).await;
        world.until_object("MachineDeployment", name, |pool| pool["status"]["availableReplicas"] == 2).await;
    }
    let selector = json!({"matchLabels": {"cluster.x-k8s.io/deployment-name": CLUSTER_API}});
    let rules = json!([{"type": "Ready", "status": "False", "timeout": "10m"}]);
    let check = json!({"clusterName": "main", "selector": selector, "unhealthyConditions": rules});
    world.create(object("MachineHealthCheck", "check", check)).await;

    world.api = Api::Provisioner;
    let spec = json!({"requirements": [one_of(TYPE, &["c-16"])], "kubeletConfiguration": {"maxPods": 50}});
    let web = workload("Deployment", "web", "3", json!({"nodeSelector": {OWNER: PROVISIONER}}));
    world.create_all([provisioner(PROVISIONER, spec), web.with(json!({"spec": {"replicas": 2}}))]).await;
    world.create(on_node_groups("guest", "100m", 4)).await;
    world.until_all_run("web", 2).await;
    world.until_all_run("guest", 4).await;
    until_none("the fleet is at rest", async || unfinished_work(world, &APIS, 0).await).await;
}

/// Triggers some work in a fleet at rest, lets the manager write step by step until `is_reached` holds, and saves the
/// recording.
async fn record(name: &str, trigger: impl AsyncFnOnce(&mut World), is_reached: impl Fn(&Recording) -> bool) {
    record_of(empty_world().await, create_fleet, name, trigger, is_reached).await;
}

/// Like [`record`], for any fleet in an empty `world`.
pub async fn record_of(
    mut world: World,
    create_fleet: impl AsyncFnOnce(&mut World),
    name: &str,
    trigger: impl AsyncFnOnce(&mut World),
    is_reached: impl Fn(&Recording) -> bool,
) {
    use_recorded_binary(&mut world);
    world.start_cloud(&[]).await;
    world.sandbox.start_controllers().await.unwrap();
    let proxy = Proxy::start(&world).await;
    start_manager(&mut world, "--kubeconfig=proxy.kubeconfig").await;
    create_fleet(&mut world).await;
    proxy.catch_up(&world).await;

    let held = proxy.hold_writes().await;
    trigger(&mut world).await;
    drop(held);
    let _held = until_some(&format!("the moment {name} has come"), async || {
        let held = proxy.hold_writes().await;
        is_reached(&Recording::of(&world).await).then_some(held)
    })
    .await;
    world.manager = None;
    world.cloud = None;
    world.sandbox.stop_controllers();
    let recording = Recording::of(&world).await;
    assert!(is_reached(&recording), "the moment {name} has passed");
    recording.save(name);
}

async fn edit_deployment(world: &mut World, (api, name): (Api, &str), patch: Value) {
    world.api = api;
    world.patch("MachineDeployment", name, patch).await;
}

fn is_annotated(object: &Value, key: &str) -> bool {
    object["metadata"]["annotations"][key].is_string()
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn at_rest() {
    record("at-rest", async |_| {}, |_| true).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn rollout() {
    let trigger = async |world: &mut World| {
        for deployment in DEPLOYMENTS {
            world.api = deployment.0;
            edit_deployment(world, deployment, json!({"spec": world.of_class("b")})).await;
        }
    };
    // Each deployment has lost its first old machine or is about to, and still has the second.
    let is_reached = |now: &Recording| {
        DEPLOYMENTS.iter().all(|(_, pool)| {
            let sets = now.of_pool(pool, "MachineSet");
            let is_halved = |set: &&Value| set["spec"]["replicas"] == 1 && says(&set["spec"], r#""name":"a""#);
            sets.len() == 2 && sets.iter().any(is_halved)
        })
    };
    record("rollout", trigger, is_reached).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn update_in_place() {
    let strategy = json!({"type": "InPlaceUpdate", "rollingUpdate": null, "inPlaceUpdate": {"maxUnavailable": 1}});
    let spec = json!({"strategy": strategy, "template": {"spec": {"class": {"name": "b"}}}});
    let trigger = async |world: &mut World| edit_deployment(world, DEPLOYMENTS[0], json!({"spec": spec})).await;
    let is_reached =
        |now: &Recording| now.objects("Machine").iter().any(|each| is_annotated(each, "machinist/updating-to"));
    record("update-in-place", trigger, is_reached).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn drain() {
    let trigger = async |world: &mut World| {
        for (app, replicas) in [("web", 2), ("guest", 4)] {
            world.create(budget(app, app, replicas)).await;
            world
                .until_object("PodDisruptionBudget", app, |stored| stored["status"]["currentHealthy"] == replicas)
                .await;
        }
        let pods = world.list("Pod").await;
        for (api, pool) in DEPLOYMENTS.into_iter().chain([(Api::Provisioner, PROVISIONER)]) {
            let mut nodes = pods.iter().map(|pod| pod["spec"]["nodeName"].as_str().unwrap());
            let node = nodes.find(|node| node.starts_with(pool)).unwrap();
            world.send(Method::DELETE, &path(api, "Machine", node), &Value::Null).await.unwrap();
        }
    };
    let is_reached = |now: &Recording| {
        now.objects("Machine").iter().filter(|machine| says(&machine["status"], "PodDisruptionBudget")).count() == 3
    };
    record("drain", trigger, is_reached).await;
}

async fn consolidate(world: &mut World) {
    let spec = json!({"requirements": [one_of(TYPE, &["c-4", "c-16"])], "consolidation": {"enabled": true}});
    world.patch("Provisioner", PROVISIONER, json!({"spec": spec})).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn consolidation_launching() {
    let is_reached = |now: &Recording| {
        now.objects("Machine")
            .iter()
            .any(|each| is_annotated(each, "machinist/provider-id") && is_annotated(each, "machinist/replaces"))
    };
    record("consolidation-launching", consolidate, is_reached).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn consolidation_draining() {
    let is_reached = |now: &Recording| now.objects("Machine").into_iter().any(is_deleted);
    record("consolidation-draining", consolidate, is_reached).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn reservation() {
    let trigger = async |world: &mut World| {
        // kube-scheduler would bind the pods, and the reservation would end before it is recorded.
        world.sandbox.stop_controllers();
        for pod in ["pair-1", "pair-2"] {
            world.create_unschedulable(pending(pod, "2", json!({"nodeSelector": {OWNER: "burst"}}))).await;
        }
        world.create(provisioner("burst", json!({"requirements": [one_of(TYPE, &["c-2"])]}))).await;
    };
    let is_reached = |now: &Recording| {
        let is_reserved = |object: &&Value| says(&object["spec"], "machinist/reserved");
        let pods = now.objects("Pod").into_iter().filter(|pod| label(pod, "app") == "pair");
        pods.chain(now.objects("Node")).filter(is_reserved).count() == 4
    };
    record("reservation", trigger, is_reached).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn scale_up() {
    let trigger = async |world: &mut World| {
        edit_deployment(world, DEPLOYMENTS[0], json!({"metadata": {"annotations": {MAX: "3"}}})).await;
        world.create(on_node_groups("large", "3", 5)).await;
    };
    let is_reached =
        |now: &Recording| now.objects("Secret").iter().any(|each| name(each).starts_with("bootstrap-token-"));
    record("scale-up", trigger, is_reached).await;
}

async fn lower_minimum(world: &mut World, deployment: (Api, &str)) {
    edit_deployment(world, deployment, json!({"metadata": {"annotations": {MIN: "1"}}})).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn scale_down_tainted() {
    let is_reached = |now: &Recording| {
        let is_whole = now.of_pool(GARDENER, "MachineDeployment")[0]["spec"]["replicas"] == 2;
        is_whole && now.objects("Node").iter().any(|node| says(&node["spec"], "ToBeDeletedByClusterAutoscaler"))
    };
    record("scale-down-tainted", async |world| lower_minimum(world, DEPLOYMENTS[0]).await, is_reached).await;
}

#[tokio::test]
#[ignore = "writes a recording"]
async fn scale_down_committed() {
    for deployment @ (_, pool) in DEPLOYMENTS {
        let is_reached = |now: &Recording| now.of_pool(pool, "MachineDeployment")[0]["spec"]["replicas"] == 1;
        record(&format!("scale-down-{pool}"), async |world| lower_minimum(world, deployment).await, is_reached).await;
    }
}
