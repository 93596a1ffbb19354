//! A Cluster that the manager runs, with a v1beta2 deployment and a NodePool of a provider's Machines.

use serde_json::json;

use super::recording::{Entry, Recording};
use super::{start_manager, use_recorded_binary};
use crate::cluster_api::clusters::{authority, endpoint, hosted_cluster};
use crate::cluster_api::node_pools::{box_class, empty_world, provider, sized_template};
use crate::harness::node_pool::node_pool;
use crate::harness::objects::{Merge, is_deleted, name, says};
use crate::harness::provider::{provider_deployment, template};
use crate::harness::until;

const FORMAT: &str = "4";
const NAME: &str = "cluster";
const KINDS: [&str; 6] = ["NodeClaim", "MachineSet", "Machine", "BoxMachine", "BootConfig", "Node"];

mod record {
    use super::*;

    #[tokio::test]
    #[ignore = "writes a recording"]
    async fn at_rest() {
        let mut world = empty_world().await;
        use_recorded_binary(&mut world);
        world.start_cloud(&["--join=box://"]).await;
        world.start_manager(&[]).await;
        let taints = json!([{"key": "team", "effect": "NoSchedule", "propagation": "Always"}]);
        world.create_all(hosted_cluster(&world)).await;
        let objects = [
            template("BootConfigTemplate", "boot", json!({})),
            sized_template("small", 2),
            provider_deployment("pool", "main", 1).with(json!({"spec": {"template": {"spec": {"taints": taints}}}})),
            box_class(&["small"]),
            node_pool("static", json!({}), json!({"replicas": 1})),
        ];
        world.create_all(objects).await;
        let settle = async {
            world.until_rolled_out().await;
            world.until_claims("static", &["small"]).await;
        };
        provider(&world).during(settle).await;
        world.until_idle().await;

        // No private key is recorded.
        let mut recording = Recording::of(&world).await;
        recording.0.retain_mut(|entry| match entry {
            Entry::Object { key, value } if key.ends_with("main-kubeconfig") => {
                value["stringData"]["value"] = "".into();
                true
            }
            Entry::Object { key, .. } => !key.ends_with("main-ca"),
            _ => true,
        });
        recording.save(NAME);
    }
}

#[tokio::test]
async fn a_clusters_machines_stay_as_they_are_and_go_with_it() {
    let mut world = empty_world().await;
    let recording = Recording::load(FORMAT, NAME);
    recording.restore(&world).await;
    world.create(authority(&world)).await;
    world.patch("Cluster", "main", json!({"spec": {"controlPlaneEndpoint": endpoint(&world)}})).await;
    world.start_cloud(&["--join=box://"]).await;
    start_manager(&mut world, "--kubeconfig=manager.kubeconfig").await;

    // The manager writes a new kubeconfig only if it can read that the old one is its own.
    world.until_object("Secret", "main-kubeconfig", |secret| secret["data"]["value"] != "").await;
    // It removes a taint only if it can read that the taint came from the Machine.
    world.edit_pool(json!({"template": {"spec": {"taints": null}}})).await;
    let tainted = recording.of_pool("pool", "Node")[0];
    assert!(says(&tainted["spec"], "team"), "{tainted}");
    world.until_object("Node", &name(tainted), |node| !says(&node["spec"], "team")).await;
    world.until_rolled_out().await;
    let claim = world.until_claims("static", &["small"]).await.remove(0);
    assert!(!says(&claim["status"], "Drifted"), "{claim}");
    world.until_swept().await;
    world.until_idle().await;
    for kind in KINDS {
        let now = world.list(kind).await;
        let recorded = recording.objects(kind).into_iter().map(|object| &object["metadata"]["uid"]);
        assert!(
            now.iter().map(|object| &object["metadata"]["uid"]).eq(recorded) && !now.iter().any(is_deleted),
            "{kind}"
        );
    }

    world.delete("NodePool", "static").await;
    world.delete("Cluster", "main").await;
    for kind in KINDS.into_iter().chain(["Cluster"]) {
        let is_gone = async || world.names(kind).await.is_empty();
        provider(&world).during(until(&format!("no {kind} is left"), is_gone)).await;
    }
}
