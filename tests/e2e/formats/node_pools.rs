//! NodePools with their claims, launched and adopted.

use itertools::Itertools;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::Upgrade;
use super::recording::Recording;
use crate::harness::node_pool::{POOL, crds, never_consolidated, node_class, node_pool};
use crate::harness::objects::{Merge, class, name, says};
use crate::harness::provisioner::{of_types, provisioner, workload};
use crate::harness::{World, until};

const FORMAT: &str = "2";
const ADOPTING: &str = "node-pools-adopting";
const MOVING: &str = "node-pools-moving";

async fn empty_world() -> World {
    let mut world = World::bare(&crds()).await;
    world.api = Api::Provisioner;
    world
}

mod record {
    use super::*;
    use crate::formats::record::record_of;

    /// Creates one machine each of the NodePools `dynamic` and `static`, and of the Provisioner `old`.
    async fn create_fleet(world: &mut World) {
        let kubelet = json!({"kubelet": {"maxPods": 50}});
        let expiring = of_types(&["c-16"]).with(json!({"expireAfter": "100h", "terminationGracePeriod": "1h"}));
        let objects = [
            class("a", json!({})),
            node_class("a", kubelet),
            node_pool("dynamic", expiring, never_consolidated()),
            node_pool("static", of_types(&["c-2"]), json!({"replicas": 1})),
            provisioner("old", of_types(&["c-4"]).with(json!({"labels": {"team": "red"}}))),
            workload("Deployment", "web", "3", json!({"nodeSelector": {POOL: "dynamic"}})),
            workload("Deployment", "guest", "3", json!({"nodeSelector": {"karpenter.sh/provisioner-name": "old"}})),
        ];
        world.create_all(objects).await;
        world.until_all_run("web", 1).await;
        world.until_all_run("guest", 1).await;
        world.until_claims("dynamic", &["c-16"]).await;
        world.until_claims("static", &["c-2"]).await;
        world.until_condition("Machine", &world.first_machine_of("old").await, "Ready", "True").await;
    }

    async fn adopt(world: &mut World) {
        world.sandbox.write("old.yaml", &world.kubectl("get provisioner old --output=yaml").await).unwrap();
        let converted = world.machinist(&["convert", "--filename=old.yaml"]).await.unwrap();
        world.sandbox.write("new.yaml", &converted).unwrap();
        world.kubectl("apply --filename=new.yaml").await;
    }

    #[tokio::test]
    #[ignore = "writes a recording"]
    async fn adopting() {
        let is_reached = |now: &Recording| now.of_pool("old", "NodeClaim").len() + now.objects("Machine").len() == 2;
        record_of(empty_world().await, create_fleet, ADOPTING, adopt, is_reached).await;
    }

    #[tokio::test]
    #[ignore = "writes a recording"]
    async fn moving() {
        let create_adopted_fleet = async |world: &mut World| {
            create_fleet(world).await;
            adopt(world).await;
            world.until_claims("old", &["c-4"]).await;
            until("the Machine has gone", async || world.names("Machine").await.is_empty()).await;
        };
        let consolidate = async |world: &mut World| {
            let types = of_types(&["c-4", "c-16"]);
            world.edit_node_pool("dynamic", types, json!({"disruption": {"consolidateAfter": "0s"}})).await;
        };
        let is_draining = |claim: &&Value| {
            let record = claim["metadata"]["annotations"]["machinist/move"].as_str();
            record.is_some_and(|record| record.contains(r#""draining":true"#))
        };
        let is_reached = |now: &Recording| now.objects("NodeClaim").iter().any(is_draining);
        record_of(empty_world().await, create_adopted_fleet, MOVING, consolidate, is_reached).await;
    }
}

/// Upgrades from the `recording`, and checks that the pool `dynamic` ends with one machine of this `instance_type`,
/// and that no VM is made.
async fn upgrade_from(recording: &str, instance_type: &str) -> Upgrade {
    let upgrade = Upgrade::of(empty_world().await, Recording::load(FORMAT, recording)).await;
    let Upgrade { world, recording } = &upgrade;
    until("the Machine has gone", async || world.names("Machine").await.is_empty()).await;
    for (pool, instance_type) in [("dynamic", instance_type), ("static", "c-2"), ("old", "c-4")] {
        world.until_claims(pool, &[instance_type]).await;
    }
    world.until_all_run("web", 1).await;
    world.until_swept().await;
    world.until_idle().await;
    upgrade.assert_no_force();

    let made = world.vms().await.into_iter().map(|vm| vm.name).sorted().collect_vec();
    assert_eq!(made, recording.objects("NodeClaim").into_iter().map(name).collect_vec());
    assert_eq!(world.live_vms().await, 3);
    for claim in world.list("NodeClaim").await {
        assert!(!says(&claim["status"], "Drifted"), "{claim}");
    }
    upgrade
}

#[tokio::test]
async fn an_adoption_is_finished_on_the_same_vm() {
    let upgrade = upgrade_from(ADOPTING, "c-16").await;
    assert_eq!(upgrade.world.names("Pod").await, upgrade.recording.objects("Pod").into_iter().map(name).collect_vec());
}

#[tokio::test]
async fn a_move_goes_on_with_its_replacement_and_every_vm_goes_with_its_claim() {
    let Upgrade { world, .. } = upgrade_from(MOVING, "c-4").await;
    world.delete("Deployment", "").await;
    world.delete("Provisioner", "old").await;
    world.delete("NodePool", "").await;
    until("every VM has gone", async || world.live_vms().await == 0).await;
    assert!(world.events_with_reason("OrphanDeleted").await.is_empty());
}
