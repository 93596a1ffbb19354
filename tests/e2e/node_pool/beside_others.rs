//! NodePools in one cluster with Provisioners and node groups.

use itertools::Itertools;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{assert_prints, of_types, web};
use crate::harness::node_pool::{POOL, node_class, node_pool};
use crate::harness::objects::{Merge, condition, is_deleted, name};
use crate::harness::provisioner::{label, provisioner, workload};
use crate::harness::{World, until};

const SWEEP: [&str; 2] = ["--machine-safety-orphan-vms-period=1s", "--orphan-min-age=0s"];

#[tokio::test]
async fn pools_of_three_kinds_with_one_name_and_one_class_keep_their_own_vms() {
    let mut world =
        World::for_groups(Api::Gardener, &[Api::Provisioner, Api::NodePool].map(Api::manifests).concat()).await;
    world.start_manager(&SWEEP).await;
    world.sandbox.start_controllers().await.unwrap();
    let kind = |kind: &str| json!({"labels": {"kind": kind}});
    let nodes = json!({"spec": {"template": {"spec": {"nodeTemplate": {"metadata": kind("group")}}}}});
    world.create(world.group("pool", "a", [0, 0, 2]).with(nodes)).await;
    world.api = Api::Provisioner;
    let own = node_pool("pool", json!({}), json!({"template": {"metadata": kind("nodepool")}}));
    world.create_all([provisioner("pool", kind("provisioner")), node_class("a", json!({})), own]).await;
    for app in ["group", "provisioner", "nodepool"] {
        world.create(workload("Deployment", app, "1", json!({"nodeSelector": {"kind": app}}))).await;
    }
    for app in ["group", "provisioner", "nodepool"] {
        world.until_all_run(app, 1).await;
    }
    world.until_swept().await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (3, 3));

    // The sweep takes the VM of a claim that has vanished, and no other.
    let claim = name(&world.until_claims("pool", &["c-2"]).await[0]);
    world.delete("Deployment", "nodepool").await;
    until("its pod has gone", async || world.names("Pod").await.len() == 2).await;
    world.manager = None;
    world.api = Api::NodePool;
    world.orphan_vm(&claim).await;
    world.start_manager(&SWEEP).await;
    world.until_gone("Node", &claim).await;
    world.until_swept().await;
    assert_eq!(world.vms().await.iter().filter(|vm| vm.deleted).map(|vm| &vm.name).collect_vec(), [&claim]);
}

#[tokio::test]
async fn a_converted_provisioner_adopts_its_nodes_and_replaces_no_vm() {
    let world = World::with_node_pools(None, &SWEEP).await;
    let spec = json!({
    "providerRef": null,
    "requirements": of_types(&["c-4"])["requirements"],
        "provider": {"provider": "sim", "providerSpec": {"bootTime": "10ms"}},
        "labels": {"team": "red"},
        "annotations": {"note": "kept"},
        "taints": [{"key": "soft", "effect": "PreferNoSchedule"}],
        "kubeletConfiguration": {"kubeReserved": {"cpu": "100m"}},
        "consolidation": {"enabled": true},
    });
    world.create_all([provisioner("own", spec), web(2, "3")]).await;
    world.until_all_run("web", 2).await;
    let before = [world.names("Machine").await, world.names("Pod").await];

    world.sandbox.write("old.yaml", &world.kubectl("get provisioner own --output=yaml").await).unwrap();
    let converted = world.machinist(&["convert", "--filename=old.yaml"]).await.unwrap();
    world.sandbox.write("new.yaml", &converted).unwrap();
    assert_prints(
        &world,
        "plan -f new.yaml",
        "would adopt 2 of the machines of provisioner/own, with their VMs. No machine would change",
    )
    .await;
    world.sandbox.write("edited.yaml", &converted.replace("team: red", "team: blue")).unwrap();
    assert_prints(&world, "plan -f edited.yaml", "would then replace 2").await;
    world.kubectl("apply --filename=new.yaml").await;
    world.until_claims("own", &["c-4"; 2]).await;
    until("the Machines have gone", async || world.names("Machine").await.is_empty()).await;
    world.until_condition("Provisioner", "own", "Ready", "Superseded").await;
    world.kubectl("delete provisioner own --cascade=foreground").await;

    for claim in &before[0] {
        let kept = world.until_condition("NodeClaim", claim, "Stays", "").await;
        assert_eq!(condition(&kept, "Drifted"), Value::Null);
        world.until_object("Node", claim, |node| label(node, POOL) == "own").await;
    }
    world.until_swept().await;
    assert_eq!([world.names("NodeClaim").await, world.names("Pod").await], before);
    assert_eq!((world.vms().await.len(), world.live_vms().await), (2, 2));

    // The NodePool launches of the same class, and deletes the VMs that it has adopted.
    world.patch("Deployment", "web", json!({"spec": {"replicas": 3}})).await;
    world.until_all_run("web", 3).await;
    world.delete("Deployment", "web").await;
    world.delete("NodePool", "own").await;
    until("every VM has gone", async || world.live_vms().await == 0).await;
    assert!(world.events_with_reason("OrphanDeleted").await.is_empty());
}

#[tokio::test]
async fn machines_count_for_their_adopter_and_outlive_a_provisioner_that_goes_at_once() {
    let mut world = World::with_node_pools(None, &[]).await;
    let pools = ["fixed", "limited"];
    for pool in pools {
        let spec = json!({
            "providerRef": null,
            "provider": {"provider": "sim"},
            "requirements": of_types(&["c-4"])["requirements"],
            "labels": {"pool": pool},
            "limits": {"resources": {"nodes": 1}},
        });
        let pods = workload("Deployment", pool, "3", json!({"nodeSelector": {"pool": pool}}));
        world.create_all([provisioner(pool, spec), pods.with(json!({"spec": {"replicas": 2}}))]).await;
    }
    for pool in pools {
        world.until_all_run(pool, 1).await;
        world.until_condition("Machine", &world.first_machine_of(pool).await, "Ready", "True").await;
    }
    world.manager = None;
    world.sandbox.write("old.yaml", &world.kubectl("get provisioners --output=yaml").await).unwrap();
    let converted = world.machinist(&["convert", "--filename=old.yaml"]).await.unwrap();
    for mut object in serde_saphyr::from_multiple::<Value>(&converted).unwrap() {
        if object["kind"] == "NodePool" && name(&object) == "fixed" {
            object["spec"]["replicas"] = 1.into();
        }
        world.create(object).await;
    }
    world.delete("Provisioner", "limited").await;
    world.until_object("MachineClass", "provisioner-limited", is_deleted).await;
    world.start_manager(&[]).await;
    for pool in pools {
        world.until_claims(pool, &["c-4"]).await;
        world.until_condition("NodePool", pool, "Ready", "True").await;
    }
    world.until_gone("MachineClass", "provisioner-limited").await;
    world.let_the_planner_work().await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (2, 2));

    // The Provisioner serves again once its adopter has gone.
    world.delete("NodePool", "fixed").await;
    world.first_machine_of("fixed").await;
}
