pub mod api;
mod beside_others;
mod capacity;
mod disruption;
pub mod life;
mod openstack_class;
mod quota;
mod static_pools;

use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::objects::Merge;
use crate::harness::provisioner::{of_types, workload};

fn web(replicas: u32, cpu: &str) -> Value {
    workload("Deployment", "web", cpu, json!({})).with(json!({"spec": {"replicas": replicas}}))
}

/// Returns the manager's creations and deletions of NodeClaims, in their order.
fn steps(world: &World) -> Vec<String> {
    let is_step = |write: &Value| {
        write["objectRef"]["resource"] == "nodeclaims"
            && write["verb"] != "patch"
            && write["responseStatus"]["code"].as_u64() < Some(300)
    };
    world.manager_writes().into_iter().filter(is_step).map(|write| write["verb"].as_str().unwrap().into()).collect()
}

async fn assert_prints(world: &World, command: &str, words: &str) {
    let printed = world.inspect(command).await;
    assert!(printed.contains(words), "{command}: {printed}");
}
