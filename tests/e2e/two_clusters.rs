use machinist::api::crds::Api;
use machinist::cluster::Cluster;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, class, machine, pool, secret};
use crate::harness::tap::Tap;
use crate::harness::{World, until};

#[tokio::test]
async fn nodes_join_another_cluster_whose_token_is_rotated() {
    let (mut world, mut target) = tokio::join!(World::plain(""), World::plain(""));
    world.sandbox.install_crds(&Api::Gardener.manifests()).await.unwrap();
    world.configure("target.kubeconfigSecret=target").await;
    target.configure("target.rbacOnly=true").await;
    let leading_there = |user| format!("--target-kubeconfig={}", target.sandbox.kubeconfig(user).display());
    world.start_cloud(&[&leading_there("cloud")]).await;
    world.start_manager(&[&leading_there("manager")]).await;

    let boot = json!({"secretRef": {"name": "boot"}});
    world.create(secret("boot", json!({"userData": "<<BOOTSTRAP_TOKEN>>"}))).await;
    world.create_all([class("a", json!({})).with(boot.clone()), class("b", json!({})).with(boot), pool(2, 1, 0)]).await;
    world.until_rolled_out().await;
    assert!(target.manager_writes().iter().any(|write| write["objectRef"]["resource"] == "secrets"));

    // Recreating the ServiceAccount revokes its tokens, once they have left the API server's cache.
    std::fs::copy(target.sandbox.kubeconfig("manager"), target.sandbox.kubeconfig("old")).unwrap();
    target.delete("ServiceAccount", "machinist").await;
    target.configure("target.rbacOnly=true").await;
    until("the old token is refused", async || {
        target.sandbox.kubectl(&["--kubeconfig=old.kubeconfig", "get", "nodes"], "").await.is_err()
    })
    .await;

    world.roll_to("b").await;
    world.until_rolled_out().await;
    assert_eq!(target.names("Node").await, world.names("Machine").await);
    assert!(world.names("Node").await.is_empty() && target.list_in("kube-system", "Secret").await.is_empty());
}

#[tokio::test]
async fn with_no_target_a_machine_is_available_once_its_vm_exists() {
    let mut world = World::plain(&Api::Gardener.manifests()).await;
    world.configure("target.none=true").await;
    world.start_cloud(&["--target-kubeconfig=none"]).await;
    world.start_manager(&[]).await;
    let tap = Tap::start(&world).await;
    world.create(secret("boot", json!({"userData": "<<MACHINE_NAME>> <<BOOTSTRAP_TOKEN>>"}))).await;
    world
        .create_all([tap.class("a", json!({})).with(json!({"secretRef": {"name": "boot"}})), machine("one", "a")])
        .await;

    let addresses = world.until_phase("one", "Available").await["status"]["addresses"].take();
    assert_eq!(
        (&addresses[0], &addresses[1]["type"]),
        (&json!({"type": "Hostname", "address": "one"}), &json!("InternalIP"))
    );
    assert_eq!(tap.user_data_of("one").unwrap(), "one <<BOOTSTRAP_TOKEN>>");
    world.create_all([class("b", json!({})), pool(2, 1, 0)]).await;
    world.until_rolled_out().await;
    world.roll_to("b").await;
    world.until_rolled_out().await;
    assert_eq!(world.live_vms().await, 3);
}

#[tokio::test]
async fn a_rotated_token_file_is_followed_too() {
    let world = World::plain("").await;
    let mut config: Value = serde_json::from_slice(&std::fs::read(world.sandbox.kubeconfig("admin")).unwrap()).unwrap();
    let good = format!("{}\n", config["users"][0]["user"]["token"].as_str().unwrap());
    config["users"][0]["user"] = json!({"tokenFile": world.sandbox.write("token", &good).unwrap()});
    let kubeconfig = world.sandbox.write("rotating", &config.to_string()).unwrap();
    let client = Cluster::connect(Some(&kubeconfig)).await.unwrap().client();
    for (token, accepted) in [("revoked", false), (&good, true)] {
        world.sandbox.write("token", token).unwrap();
        until("the new token is used", async || client.list_core_api_versions().await.is_ok() == accepted).await;
    }
}
