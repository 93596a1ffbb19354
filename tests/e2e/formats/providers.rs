//! Cluster API's Machines whose VMs a provider makes, with the objects that were cloned for them.

use machinist::api::crds::Api;
use serde_json::json;

use super::recording::{Entry, Recording};
use super::{FORMAT, specs, use_recorded_binary};
use crate::harness::cluster_api::{crds, object};
use crate::harness::objects::{is_deleted, name};
use crate::harness::provider::{Contract, Provider, provider_deployment, template};
use crate::harness::{World, until};

const NAME: &str = "providers";
const CONTRACT: Contract = Contract::V1beta1;

/// A management cluster that is its own workload cluster `main`.
async fn empty_world() -> World {
    let mut world = World::bare(&(crds() + &CONTRACT.crds())).await;
    world.api = Api::ClusterApi;
    world.create(world.kubeconfig_secret("main", "admin").await).await;
    world
}

mod record {
    use super::*;

    #[tokio::test]
    #[ignore = "writes a recording"]
    async fn at_rest() {
        let mut world = empty_world().await;
        use_recorded_binary(&mut world);
        world.start_cloud(&[]).await;
        world.start_manager(&[]).await;
        let labelled = json!({"spec": {"template": {"metadata": {"labels": {"team": "red"}}}}});
        world.create(object("Cluster", "main", json!({"paused": false}))).await;
        world.create(template("BootConfigTemplate", "boot", json!({}))).await;
        world.create(template("BoxMachineTemplate", "small", json!({"size": "small"}))).await;
        world.create(provider_deployment("pool", "main", 2)).await;
        world.patch("MachineDeployment", "pool", labelled).await;
        let provider = Provider { contract: CONTRACT, management: &world, workloads: &[("main", &world)] };
        provider.during(async { drop(world.until_rolled_out().await) }).await;
        world.until_idle().await;

        let mut recording = Recording::of(&world).await;
        recording.0.retain(|entry| !matches!(entry, Entry::Object { key, .. } if key.ends_with("main-kubeconfig")));
        recording.save(NAME);
    }
}

#[tokio::test]
async fn a_providers_machines_stay_as_they_are_and_their_clones_go_with_them() {
    let mut world = empty_world().await;
    let recording = Recording::load(FORMAT, NAME);
    recording.restore(&world).await;
    world.start_manager(&[]).await;

    // The manager removes a label only if it can read the earlier release's record that the label was propagated.
    world.edit_pool(json!({"template": {"metadata": {"labels": {"team": null}}}})).await;
    for kind in ["Machine", "BoxMachine", "BootConfig"] {
        for recorded in recording.objects(kind) {
            assert_eq!(recorded["metadata"]["labels"]["team"], "red");
            let now =
                world.until_object(kind, &name(recorded), |now| now["metadata"]["labels"]["team"].is_null()).await;
            assert!(now["metadata"]["uid"] == recorded["metadata"]["uid"] && !is_deleted(&now), "{now}");
        }
    }
    world.until_rolled_out().await;
    world.until_idle().await;
    assert!(specs(&Recording::of(&world).await).keys().eq(specs(&recording).keys()));

    world.delete("MachineDeployment", "pool").await;
    let provider = Provider { contract: CONTRACT, management: &world, workloads: &[] };
    for kind in ["Machine", "BoxMachine", "BootConfig", "Node"] {
        provider.during(until(&format!("no {kind} is left"), async || world.names(kind).await.is_empty())).await;
    }
}
