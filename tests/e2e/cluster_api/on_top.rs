//! On top of upstream's core, whose part the tests play here. `real` has the program itself.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::DELETE_MACHINE;
use crate::harness::autoscaler::{MIN, NO_SCALE_DOWN_DELAY};
use crate::harness::cluster_api::{object, speak_v1beta2};
use crate::harness::objects::{Merge, is_deleted, name};
use crate::harness::provisioner::workload;
use crate::harness::{World, until, until_some};

/// Installs or removes what shows that upstream's core is there, and waits until the manager has seen that.
async fn set_upstream(world: &World, is_there: bool) {
    let metadata = json!({"name": "capi", "labels": {"cluster.x-k8s.io/provider": "cluster-api"}});
    let webhooks = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration", "metadata": metadata});
    let (verb, said) = if is_there { ("create", "working on top of") } else { ("delete", "working instead of") };
    let times = || world.manager.as_ref().unwrap().log().matches(said).count();
    let before = times();
    world.sandbox.kubectl(&[verb, "--filename=-"], &webhooks.to_string()).await.unwrap();
    until(said, async || times() > before).await;
    world.until_idle().await;
}

#[tokio::test]
async fn a_deployment_is_only_scaled_and_read_until_it_is_taken_over() {
    speak_v1beta2();
    let mut world = World::for_groups(Api::ClusterApi, "").await;
    world.start_manager(&NO_SCALE_DOWN_DELAY).await;
    world.create(world.group("pool", "a", [2, 2, 3])).await;
    world.until_rolled_out().await;
    world
        .create_all([
            object("Cluster", "main", json!({"paused": false})),
            world.kubeconfig_secret("main", "admin").await,
        ])
        .await;
    world.until_condition("Cluster", "main", "Available", "True").await;
    let machines = world.names("Machine").await;
    set_upstream(&world, true).await;
    let earlier_writes = world.manager_writes().len();

    world.annotate("MachineDeployment", "pool", MIN, "1").await;
    world.until_replicas("pool", 1).await;
    let is_marked = |machine: &Value| machine["metadata"]["annotations"][DELETE_MACHINE].is_string();
    let marked: Vec<_> = world.list("Machine").await.into_iter().filter(is_marked).collect();
    assert!(marked.len() == 1 && !is_deleted(&marked[0]));
    assert!(world.inspect("status").await.contains("pool"));
    let explained = world.inspect(&format!("explain machine/{}", machines[0])).await;
    assert!(explained.contains(&machines[0]) && !explained.contains("there is no"), "{explained}");

    world.until_idle().await;
    for write in &world.manager_writes()[earlier_writes..] {
        let object = &write["objectRef"];
        let is_allowed =
            write["verb"] == "patch" && object["subresource"].is_null() && object["resource"] != "machinesets";
        assert!(object["apiGroup"] != "cluster.x-k8s.io" || is_allowed, "{write}");
    }

    // A mark that no lower count stands behind would decide a later scale-down.
    let long_ago = "dismissed by machinist at 2020-01-01T00:00:00Z";
    let other = machines.iter().find(|other| **other != name(&marked[0])).unwrap();
    world.annotate("Machine", other, DELETE_MACHINE, long_ago).await;
    world.until_object("Machine", other, |machine| !is_marked(machine)).await;

    set_upstream(&world, false).await;
    let left =
        until_some("one Machine is left", async || Some(world.names("Machine").await).filter(|left| left.len() == 1));
    assert_eq!(left.await, [other.as_str()]);
    world.until_rolled_out().await;
    assert_eq!(world.vms().await.len(), 2);
}

#[tokio::test]
async fn a_deployment_without_machines_is_scaled_from_zero() {
    speak_v1beta2();
    let mut world = World::for_groups(Api::ClusterApi, "").await;
    world.sandbox.start_controllers().await.unwrap();
    world.start_manager(&[]).await;
    set_upstream(&world, true).await;
    world
        .create_all([
            object("Cluster", "main", json!({"paused": false})),
            world.kubeconfig_secret("main", "admin").await,
        ])
        .await;
    let key = |name| format!("capacity.cluster-autoscaler.kubernetes.io/{name}");
    let sized = json!({"metadata": {"annotations": {key("cpu"): "2", key("memory"): "4Gi"}}});
    world
        .create_all([world.group("pool", "a", [0, 0, 3]).with(sized), workload("Deployment", "web", "1", json!({}))])
        .await;
    world.until_replicas("pool", 1).await;
}
