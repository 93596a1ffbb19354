use itertools::Itertools;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, budget, condition, is_deleted, machine, pod, says};
use crate::harness::proxy::Proxy;
use crate::harness::{World, until};

/// Creates a Running machine, and on it a pod of the same name whose PodDisruptionBudget allows no eviction.
pub async fn guarded_machine(world: &World, name: &str, spec: Value) {
    world.create(machine(name, "a").with(json!({"spec": spec}))).await;
    world.until_phase(name, "Running").await;
    world.create_all([pod(name, name), budget(name, name, 1)]).await;
    world.until_object("PodDisruptionBudget", name, |budget| budget["status"]["currentHealthy"] == 1).await;
}

pub async fn assert_untouched(world: &World, pod: &str) {
    let pod = world.get("Pod", pod).await;
    assert!(!pod.is_null() && !is_deleted(&pod), "{pod}");
}

#[tokio::test]
async fn a_drain_waits_for_room_in_the_budget_and_ends_daemons_last() {
    let world = World::full().await;
    guarded_machine(&world, "one", json!({})).await;
    let labels = json!({"app": "daemon"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "main", "image": "none"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    world
        .create(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "daemon"}, "spec": spec}))
        .await;
    world.create(pod("bare", "one")).await;
    world.until_object("DaemonSet", "daemon", |daemon| daemon["status"]["numberReady"] == 1).await;

    world.delete("Machine", "one").await;
    world.until_gone("Pod", "bare").await;
    world.until_last_operation("one", "pod default/one").await;
    let node = world.get("Node", "one").await;
    assert_eq!(
        (&node["spec"]["unschedulable"], &condition(&node, "Terminating")["reason"]),
        (&json!(true), &json!("ScaleDown"))
    );
    assert_untouched(&world, "one").await;
    let daemons_ended =
        || world.manager_writes().iter().filter(|write| says(&write["objectRef"]["name"], "daemon")).count();
    assert_eq!(daemons_ended(), 0);

    world.patch("PodDisruptionBudget", "one", json!({"spec": {"minAvailable": 0}})).await;
    world.until_gone("Machine", "one").await;
    assert_eq!((world.live_vms().await, world.names("Node").await.len()), (0, 0));
    assert_eq!(daemons_ended(), 1);
}

#[tokio::test]
async fn a_drain_is_skipped_only_if_the_api_server_says_that_the_node_is_vacant() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::before_manager(&mut world).await;
    for name in ["vacant", "used"] {
        world.create(machine(name, "a")).await;
        world.until_phase(name, "Running").await;
    }
    proxy.freeze_watches(&["pods"]);
    world.pin_pod("used").await;
    let before = world.manager_writes().len();
    world.delete("Machine", "").await;
    world.until_gone("Machine", "vacant").await;
    world.until_last_operation("used", "pod default/guest").await;
    assert_untouched(&world, "guest").await;
    assert_eq!(world.live_vms().await, 1);

    let steps = || {
        let writes = world.manager_writes().split_off(before).into_iter();
        let own =
            writes.filter(|write| write["objectRef"]["name"] == "vacant" && write["responseStatus"]["code"] == 200);
        let step = |write: Value| {
            [&write["verb"], &write["objectRef"]["resource"], &write["objectRef"]["subresource"]]
                .map(Value::as_str)
                .iter()
                .flatten()
                .join(" ")
        };
        own.map(step).join(", ")
    };
    until("its last write is logged", async || steps().ends_with("patch machines")).await;
    assert_eq!(steps(), "patch nodes, patch nodes status, patch machines status, delete nodes, patch machines");
}

#[tokio::test]
async fn force_comes_by_label_by_timeout_or_by_spent_retries() {
    let world = World::full().await;
    for (name, spec, label, why) in [
        ("labelled", json!({}), "True", "forced deletion was asked for"),
        ("timed", json!({"drainTimeout": "1s"}), "False", "the drain timeout has passed"),
        ("impatient", json!({"maxEvictRetries": 0}), "False", "maxEvictRetries is used up"),
    ] {
        guarded_machine(&world, name, spec).await;
        world.patch("Machine", name, json!({"metadata": {"labels": {"force-deletion": label}}})).await;
        world.delete("Machine", name).await;
        world.until_gone("Machine", name).await;
        assert!(world.get("Pod", name).await.is_null());
        world.until_warning(name, why).await;
    }
}

#[tokio::test]
async fn a_gateways_error_is_no_refusal_and_justifies_no_force() {
    let mut world = World::unmanaged().await;
    let proxy = Proxy::before_manager(&mut world).await;
    world.create(machine("one", "a").with(json!({"spec": {"maxEvictRetries": 0}}))).await;
    world.until_phase("one", "Running").await;
    world.pin_pod("one").await;
    proxy.lose_answers_to_creating(&["eviction"]);
    world.delete("Machine", "one").await;
    world.until_gone("Machine", "one").await;
    let writes = world.manager_writes().into_iter().filter(|write| write["objectRef"]["resource"] == "pods");
    assert_eq!(writes.map(|write| write["verb"].clone()).take(3).collect::<Vec<_>>(), ["create", "create", "delete"]);
}

#[tokio::test]
async fn a_flag_forbids_force() {
    let mut world = World::full().await;
    world.start_manager(&["--never-force-drain"]).await;
    guarded_machine(&world, "one", json!({"drainTimeout": "0s", "maxEvictRetries": 0})).await;
    world.delete("Machine", "one").await;
    world.until_last_operation("one", "PodDisruptionBudget default/one").await;
    world.let_the_manager_work().await;
    assert_untouched(&world, "one").await;
}

#[tokio::test]
async fn an_unreachable_node_keeps_its_budgets_until_the_cloud_calls_its_vm_stopped() {
    let world = World::full().await;
    guarded_machine(&world, "one", json!({})).await;
    let unreachable = json!({"type": "Ready", "status": "Unknown", "lastTransitionTime": jiff::Timestamp::now()});
    world.patch("PodDisruptionBudget", "one", json!({"spec": {"minAvailable": 2}})).await;
    world.patch("Node", "one", json!({"status": {"conditions": [unreachable]}})).await;
    world.delete("Machine", "one").await;
    world.until_last_operation("one", "PodDisruptionBudget default/one").await;
    world.let_the_manager_work().await;
    assert_untouched(&world, "one").await;

    world.sim_vm("stop", "one").await;
    world.until_gone("Machine", "one").await;
    world.until_warning("one", "the VM is stopped or gone").await;
}

#[tokio::test]
async fn no_drain_starts_or_times_out_while_the_driver_is_down() {
    let mut world = World::full().await;
    guarded_machine(&world, "one", json!({"drainTimeout": "0s"})).await;
    world.cloud = None;
    world.delete("Machine", "one").await;
    world.until_last_operation("one", "unreachable").await;
    assert_untouched(&world, "one").await;
    assert!(world.get("Node", "one").await["spec"]["unschedulable"].is_null());
    world.start_cloud(&[]).await;
    world.until_gone("Machine", "one").await;
}

#[tokio::test]
async fn a_drain_waits_for_the_volumes_of_the_pods_that_left() {
    let world = World::new().await;
    let object = |api: &str, kind: &str, name: &str, spec: Value| json!({"apiVersion": api, "kind": kind, "metadata": {"name": name}, "spec": spec});
    let attachment = |volume: &str| {
        let spec = json!({"attacher": "csi", "nodeName": "one", "source": {"persistentVolumeName": volume}});
        object("storage.k8s.io/v1", "VolumeAttachment", volume, spec)
    };
    let modes = json!(["ReadWriteOnce"]);
    let size = json!({"storage": "1Gi"});
    let daemon = json!({
        "metadata": {"ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "1", "controller": true}]},
        "spec": {"volumes": [{"name": "logs", "persistentVolumeClaim": {"claimName": "logs"}}]},
    });
    world
        .create_all([
            machine("one", "a"),
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}),
            object(
                "v1",
                "PersistentVolume",
                "logs",
                json!({"accessModes": modes, "capacity": size, "csi": {"driver": "csi", "volumeHandle": "1"}}),
            ),
            object(
                "v1",
                "PersistentVolumeClaim",
                "logs",
                json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": "logs"}),
            ),
            pod("daemon", "one").with(daemon),
            attachment("logs"),
            attachment("data"),
        ])
        .await;
    world.until_phase("one", "Running").await;
    let attached = |handles: &[u32]| {
        let volumes: Vec<_> = handles
            .iter()
            .map(|handle| json!({"name": format!("kubernetes.io/csi/csi^{handle}"), "devicePath": ""}))
            .collect();
        json!({"status": {"volumesAttached": volumes}})
    };
    world.patch("Node", "one", attached(&[1, 2])).await;

    world.delete("Machine", "one").await;
    world.until_last_operation("one", "volume data to detach").await;
    world.delete("VolumeAttachment", "data").await;
    world.until_last_operation("one", "csi^2 to detach").await;
    assert_eq!(world.live_vms().await, 1);
    // The drain does not wait for the volume of a pod that tolerates the cordon and has come back.
    let volumes = json!([{"name": "logs", "persistentVolumeClaim": {"claimName": "logs"}}]);
    world
        .create(pod("back", "one").with(json!({"spec": {"tolerations": [{"operator": "Exists"}], "volumes": volumes}})))
        .await;
    world.delete("Pod", "daemon").await;
    world.until_gone("Pod", "daemon").await;
    world.patch("Node", "one", attached(&[1])).await;
    world.until_gone("Machine", "one").await;
    assert_eq!(world.names("VolumeAttachment").await, [""; 0]);
}

#[tokio::test]
async fn pods_that_tolerate_the_cordon_do_not_keep_a_drain_going() {
    let world = World::full().await;
    world.create(machine("one", "a")).await;
    let labels = json!({"app": "stubborn"});
    let pod = json!({"tolerations": [{"operator": "Exists"}], "containers": [{"name": "main", "image": "none"}]});
    let spec = json!({"replicas": 3, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    world
        .create(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "stubborn"}, "spec": spec}))
        .await;
    world.until_object("Deployment", "stubborn", |stubborn| stubborn["status"]["readyReplicas"] == 3).await;
    world.delete("Machine", "one").await;
    world.until_gone("Machine", "one").await;
    assert!(world.manager_writes().iter().filter(|write| write["objectRef"]["subresource"] == "eviction").count() <= 3);
}

#[tokio::test]
async fn a_pod_that_may_not_be_deleted_does_not_stop_a_forced_drain() {
    let world = World::full().await;
    guarded_machine(&world, "one", json!({"drainTimeout": "0s"})).await;
    world.forbid("DELETE", "pods", "delete pod one").await;
    world.delete("Machine", "one").await;
    world.until_gone("Machine", "one").await;
    world.until_warning("one", "FailedDeletePod").await;
}

#[tokio::test]
async fn a_wrong_provider_id_gets_no_vm_deleted_undrained() {
    let world = World::new().await;
    world.create(machine("one", "a")).await;
    let spec = world.until_phase("one", "Running").await["spec"].take();
    world.patch("Machine", "one", json!({"spec": {"providerID": "sim:///wrong"}})).await;
    world.delete("Machine", "one").await;
    world.until_phase("one", "Terminating").await;
    world.until_last_operation("one", spec["providerID"].as_str().unwrap()).await;
    assert_eq!(world.live_vms().await, 1);
    world.patch("Machine", "one", json!({"spec": spec})).await;
    world.until_gone("Machine", "one").await;
    assert_eq!((world.live_vms().await, world.names("Node").await.len()), (0, 0));
}
