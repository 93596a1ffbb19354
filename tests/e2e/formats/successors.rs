//! A NodePool with headroom, whose machine is replaced on request while a lone replica's successor starts first.

use machinist::api::crds::{Api, capacity_buffer};
use serde_json::json;

use super::Upgrade;
use super::record::record_of;
use super::recording::Recording;
use crate::harness::World;
use crate::harness::node_pool::{crds, never_consolidated, node_class, node_pool};
use crate::harness::objects::{budget, class, name, says};
use crate::harness::provisioner::{buffer, of_types, starting_in, workload};
use crate::harness::unfinished::{unfinished_work, until_none};

const FORMAT: &str = "5";
const NAME: &str = "successor-starting";

async fn empty_world() -> World {
    let mut world = World::bare(&(crds() + &capacity_buffer().yaml)).await;
    world.api = Api::NodePool;
    world
}

mod record {
    use super::*;

    #[tokio::test]
    #[ignore = "writes a recording"]
    async fn successor_starting() {
        let create_fleet = async |world: &mut World| {
            let source = json!({"apiGroup": "apps", "kind": "Deployment", "name": "web"});
            let objects = [
                class("a", json!({})),
                node_class("a", json!({})),
                node_pool("own", of_types(&["c-4"]), never_consolidated()),
                workload("Deployment", "web", "3", starting_in(3, "3")),
                budget("web", "web", 1),
                buffer("spare", json!({"scalableRef": source, "replicas": 1})),
            ];
            world.create_all(objects).await;
            world.until_all_run("web", 1).await;
            world.until_claims("own", &["c-4"; 2]).await;
        };
        let restart = async |world: &mut World| {
            let node = world.until_placed(&world.names("Pod").await[0]).await;
            world.annotate("NodeClaim", &name(&node), "machinist/restart", "true").await;
        };
        let is_released =
            |recording: &Recording| recording.objects("Pod").iter().any(|pod| says(pod, "machinist/successor"));
        record_of(empty_world().await, create_fleet, NAME, restart, is_released).await;
    }
}

#[tokio::test]
async fn a_released_pod_is_evicted_once_its_successor_is_ready_and_the_headroom_stays() {
    let Upgrade { world, .. } = &Upgrade::of(empty_world().await, Recording::load(FORMAT, NAME)).await;
    world.until_object("CapacityBuffer", "spare", |buffer| says(&buffer["status"], "1 of 1 pods have room")).await;
    until_none("the work is finished", async || unfinished_work(world, &[Api::NodePool], 0).await).await;
    world.until_claims("own", &["c-4"; 2]).await;
    assert_eq!((world.names("Pod").await.len(), world.vms().await.len()), (1, 3));
    assert!(world.events_with_reason("SuccessorNotReady").await.is_empty());
}
