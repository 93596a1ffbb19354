//! What is found wrong with a NodeClass's `spec.openstack` before any cloud is asked.

use serde_json::json;

use crate::harness::World;
use crate::harness::node_pool::crds;
use crate::harness::objects::{Merge, secret};
use crate::harness::openstack::objects::{cluster_info, node_class};

#[tokio::test]
async fn the_crd_takes_exactly_one_of_each_alternative_and_keeps_openstack() {
    let world = World::plain(&crds()).await;
    let with_reference = json!({"spec": {"machineClassRef": {"name": "a"}}});
    for (class, words) in [
        (node_class("a", json!({})).with(with_reference), "exactly one of machineClassRef, openstack and clusterAPI"),
        (node_class("a", json!({"join": null})), "exactly one of join and userDataSecretRef"),
        (node_class("a", json!({"image": {"id": "1"}})), "exactly one of name, id and tags"),
        (node_class("a", json!({"networks": [{}]})), "exactly one of name and id"),
        (node_class("a", json!({"networks": []})), "spec.openstack.networks"),
        (node_class("a", json!({"rootVolume": {"sizeGiB": 0}})), "rootVolume.sizeGiB"),
    ] {
        let refusal = world.try_create(&class).await.unwrap_err().to_string();
        assert!(refusal.contains(words), "{refusal}");
    }
    world.create(node_class("a", json!({}))).await;
    let switch = r#"patch nodeclass a --type=merge --patch={"spec":{"openstack":null,"machineClassRef":{"name":"a"}}}"#;
    let refusal = world.sandbox.kubectl(&switch.split(' ').collect::<Vec<_>>(), "").await.unwrap_err().to_string();
    assert!(refusal.contains("openstack cannot be removed"), "{refusal}");
}

#[tokio::test]
async fn ready_follows_the_secret_and_cluster_info() {
    let world = World::for_node_pools(&crds(), None, &[]).await;
    let until_said = async |words| world.until_condition("NodeClass", "own", "Ready", words).await;
    world.create(node_class("own", json!({}))).await;
    until_said("NodeClass own: spec.openstack.cloudsSecretRef: Secret default/openstack does not exist").await;
    world.create(secret("openstack", json!({"clouds.yaml": "clouds: {mine: {auth: {password: hunter2}}}"}))).await;
    until_said("cluster-info: it is missing, so this is no kubeadm cluster").await;
    world.create(cluster_info()).await;
    until_said("clouds.yaml: clouds.mine.auth.auth_url: is required").await;

    let elsewhere = json!({"cloudsSecretRef": {"namespace": "kube-system"}});
    world.create(node_class("elsewhere", elsewhere)).await;
    world.until_condition("NodeClass", "elsewhere", "Ready", "not served: add --namespace kube-system").await;
}
