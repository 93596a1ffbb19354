//! Nothing is lost under default settings, in any API.

mod drains;
mod keepers;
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

/// A whole control plane, and the deployment or Provisioner `pool`. Its machines are named like their Nodes.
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

impl World {
    fn pool_kind(&self) -> &'static str {
        if self.api == Api::Provisioner { "Provisioner" } else { "MachineDeployment" }
    }

    /// Starts a rollout, or has every machine drift.
    async fn replace_all(&self) {
        if self.api == Api::Provisioner {
            self.patch("Provisioner", "pool", json!({"spec": {"labels": {"image": "new"}}})).await;
        } else {
            self.roll_to("b").await;
        }
    }

    /// Returns once the manager has acted on all that happened before.
    async fn settle(&self) {
        if self.api == Api::Provisioner {
            // The planner says nothing of a pod unless there is a Provisioner, and `pool` may be gone.
            self.apply(&provisioner("unused", json!({"taints": [{"key": "unused", "effect": "NoSchedule"}]}))).await;
            self.let_the_planner_work().await;
            self.until_idle().await;
        } else {
            self.let_the_manager_work().await;
        }
    }

    /// Runs a pod that has a controller, which never replaces it.
    async fn run_controlled_pod(&self, own: &str, node: &str, more: Value) {
        let uid = self.get("ServiceAccount", "default").await["metadata"]["uid"].take();
        let owner =
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "name": "default", "uid": uid, "controller": true});
        self.run_pod(pod(own, node).with(json!({"metadata": {"ownerReferences": [owner]}})).with(more)).await;
    }

    async fn run_pod(&self, pod: Value) {
        let own = name(&self.create(pod).await);
        self.until_object("Pod", &own, |pod| pod["status"]["phase"] == "Running").await;
    }

    async fn has_vm(&self, machine: &str) -> bool {
        self.vms().await.iter().any(|vm| vm.name == machine && !vm.deleted)
    }

    async fn is_untouched(&self, kind: &str, own: &str) -> bool {
        let object = self.get(kind, own).await;
        !object.is_null() && !is_deleted(&object)
    }

    async fn is_cordoned(&self, node: &str) -> bool {
        self.get("Node", node).await["spec"]["unschedulable"] == true
    }

    /// What a command prints, on one line.
    async fn say(&self, command: &str) -> String {
        let arguments: Vec<&str> = ["--kubeconfig=admin.kubeconfig"].into_iter().chain(command.split(' ')).collect();
        self.machinist(&arguments).await.unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
    }

    /// Binds the volume and the claim `disk-NODE`, which no pod uses.
    async fn bind_local_volume(&self, node: &str) {
        let (own, size) = (format!("disk-{node}"), json!({"storage": "1Gi"}));
        let object = |kind: &str, spec: Value| {
            let spec = spec.with(json!({"accessModes": ["ReadWriteOnce"], "storageClassName": ""}));
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": own}, "spec": spec})
        };
        let host = label(&self.get("Node", node).await, "kubernetes.io/hostname").to_owned();
        let here = json!({"nodeSelectorTerms": [{"matchExpressions": [one_of("kubernetes.io/hostname", &[&host])]}]});
        let volume = json!({"capacity": size, "local": {"path": "/disk"}, "nodeAffinity": {"required": here}});
        let claim = json!({"volumeName": own, "resources": {"requests": size}});
        self.create_all([object("PersistentVolume", volume), object("PersistentVolumeClaim", claim)]).await;
        until("the volume is bound", async || self.get("PersistentVolume", &own).await["status"]["phase"] == "Bound")
            .await;
    }

    /// Has Cluster API's machines healed as the others are by default, but within a second.
    async fn check_health(&self) {
        if self.api == Api::ClusterApi {
            let rules = [("Ready", "False"), ("KernelDeadlock", "True")]
                .map(|(kind, status)| json!({"type": kind, "status": status, "timeout": "1s"}));
            self.create(crate::cluster_api::health_checks::check(json!({"unhealthyConditions": rules}))).await;
        }
    }
}
