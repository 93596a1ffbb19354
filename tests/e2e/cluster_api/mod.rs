//! The features that only Cluster API has. The tests in `rollouts` run on Cluster API too.

mod autoscaler;
pub mod clusters;
mod deletion;
mod deployments;
mod drain_rules;
pub mod health_checks;
mod manifests;
pub mod node_pools;
mod on_top;
pub mod providers;
mod real;
mod sharing;
pub mod v1beta2;

use machinist::api::crds::Api;
use serde_json::Value;

use crate::harness::World;

const PAUSED: &str = "cluster.x-k8s.io/paused";
const DELETE_MACHINE: &str = "cluster.x-k8s.io/delete-machine";

/// Starts a world in which the deployment `pool` has rolled out.
async fn world_with(pool: Value) -> World {
    let world = World::of(Api::ClusterApi).await;
    world.create(pool).await;
    world.until_rolled_out().await;
    world
}
