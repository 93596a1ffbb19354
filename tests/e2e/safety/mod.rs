//! Nothing is lost under default settings, in any API.

mod blockers;
mod drains;
mod records;
mod slips;
mod volumes;

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, is_deleted, name, pod};
use crate::harness::provisioner::{TYPE, label, one_of, provisioner, workload};
use crate::harness::{World, until};

/// Runs each of these functions, which take an [`Api`], as a test of all three APIs that have machines.
macro_rules! for_every_api {
    ($($test:ident),* $(,)?) => {
        crate::harness::cluster_api::for_both_apis!($($test),*);
        crate::harness::cluster_api::for_both_apis!(@ provisioner Provisioner $($test)*);
    };
}
use for_every_api;

/// Starts a whole control plane with the deployment or Provisioner `pool`. Returns the names of its Machines, which are
/// also the names of their Nodes.
async fn world_with_pool(api: Api, size: u32, flags: &[&str]) -> (World, Vec<String>) {
    let world = if api == Api::Provisioner {
        let world = World::provisioning(json!({}), flags).await;
        let spec = json!({"requirements": [one_of(TYPE, &["c-2"])]});
        let anchors = workload("Deployment", "anchor", "1500m", json!({})).with(json!({"spec": {"replicas": size}}));
        world.create_all([provisioner("pool", spec), anchors]).await;
        world.until_all_run("anchor", size as usize).await;
        world
    } else {
        let mut world = World::of(api).await;
        if !flags.is_empty() {
            world.start_manager(flags).await;
        }
        world.sandbox.start_controllers().await.unwrap();
        world.create(world.pool(size, 1, 0)).await;
        world.until_rolled_out().await;
        world
    };
    world.until_object("ServiceAccount", "default", |account| !account.is_null()).await;
    let machines = world.names("Machine").await;
    (world, machines)
}

fn pool_kind(world: &World) -> &'static str {
    if world.api == Api::Provisioner { "Provisioner" } else { "MachineDeployment" }
}

/// Starts a rollout, or makes every machine of the Provisioner drift.
async fn replace_all(world: &World) {
    if world.api == Api::Provisioner {
        world.patch("Provisioner", "pool", json!({"spec": {"labels": {"image": "new"}}})).await;
    } else {
        world.roll_to("b").await;
    }
}

/// Returns once the manager has acted on all that happened before.
async fn settle(world: &World) {
    if world.api == Api::Provisioner {
        // The planner reports on a pod only if there is a Provisioner, and `pool` may be gone.
        world.apply(&provisioner("unused", json!({"taints": [{"key": "unused", "effect": "NoSchedule"}]}))).await;
        world.let_the_planner_work().await;
        world.until_idle().await;
    } else {
        world.let_the_manager_work().await;
    }
}

/// Runs a pod that has a controller, which never replaces it.
async fn run_controlled_pod(world: &World, own: &str, node: &str, more: Value) {
    let uid = world.get("ServiceAccount", "default").await["metadata"]["uid"].take();
    let owner =
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": "default", "uid": uid, "controller": true});
    run_pod(world, pod(own, node).with(json!({"metadata": {"ownerReferences": [owner]}})).with(more)).await;
}

async fn run_pod(world: &World, pod: Value) {
    let own = name(&world.create(pod).await);
    world.until_object("Pod", &own, |pod| pod["status"]["phase"] == "Running").await;
}

async fn has_vm(world: &World, machine: &str) -> bool {
    world.vms().await.iter().any(|vm| vm.name == machine && !vm.deleted)
}

async fn is_untouched(world: &World, kind: &str, own: &str) -> bool {
    let object = world.get(kind, own).await;
    !object.is_null() && !is_deleted(&object)
}

async fn is_cordoned(world: &World, node: &str) -> bool {
    world.get("Node", node).await["spec"]["unschedulable"] == true
}

/// Runs a `machinist` command, and returns its output on one line.
async fn cli_output(world: &World, command: &str) -> String {
    let arguments: Vec<&str> = ["--kubeconfig=admin.kubeconfig"].into_iter().chain(command.split(' ')).collect();
    world.machinist(&arguments).await.unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Binds the volume and the claim `disk-NODE`, which no pod uses.
async fn bind_local_volume(world: &World, node: &str) {
    let own = format!("disk-{node}");
    let size = json!({"storage": "1Gi"});
    let object = |kind: &str, spec: Value| {
        let spec = spec.with(json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ""}));
        json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": own}, "spec": spec})
    };
    let host = label(&world.get("Node", node).await, "kubernetes.io/hostname").to_owned();
    let here = json!({"nodeSelectorTerms": [{"matchExpressions": [one_of("kubernetes.io/hostname", &[&host])]}]});
    let volume = json!({"capacity": size, "local": {"path": "/disk"}, "nodeAffinity": {"required": here}});
    let claim = json!({"volumeName": own, "resources": {"requests": size}});
    world.create_all([object("PersistentVolume", volume), object("PersistentVolumeClaim", claim)]).await;
    until("the volume is bound", async || world.get("PersistentVolume", &own).await["status"]["phase"] == "Bound")
        .await;
}

/// Creates a MachineHealthCheck, so that Cluster API's machines are healed as the other APIs' are by default, but
/// within a second.
async fn create_health_check(world: &World) {
    if world.api == Api::ClusterApi {
        let rules = [("Ready", "False"), ("KernelDeadlock", "True")]
            .map(|(kind, status)| json!({"type": kind, "status": status, "timeout": "1s"}));
        world.create(crate::cluster_api::health_checks::check(json!({"unhealthyConditions": rules}))).await;
    }
}
