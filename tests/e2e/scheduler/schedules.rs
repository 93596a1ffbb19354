//! Buffers and pools whose size depends on the hour. The engine's tests have the calendar's cases.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::{HOST, deployment};
use crate::harness::World;
use crate::harness::monitor::Changes;
use crate::harness::node_pool::node_pool;
use crate::harness::objects::{Merge, budget};
use crate::harness::provisioner::{buffer, of_types, pod_template};

/// This is five and a half hours ahead of UTC all year.
const ZONE: &str = "Asia/Kolkata";

/// Returns a daily period of an hour, which begins in so many `minutes` on the clocks of [`ZONE`].
fn period_in(minutes: i64) -> String {
    let start = Timestamp::now() + SignedDuration::from_mins(330 + minutes);
    format!("{} * * * for 1h", start.strftime("%-M %-H"))
}

#[tokio::test]
async fn a_buffer_gets_its_room_ahead_of_its_hours_and_gives_it_back_after_them() {
    let world = World::with_buffers().await;
    let annotations = json!({"machinist/schedule": period_in(30), "machinist/time-zone": ZONE});
    let objects = [
        node_pool("own", of_types(&["c-4"]), json!({"disruption": {"consolidateAfter": "0s"}})),
        pod_template("spare", "3", json!({})),
        buffer("spare", json!({"replicas": 1})).with(json!({"metadata": {"annotations": annotations}})),
    ];
    world.create_all(objects).await;
    world.until_condition("CapacityBuffer", "spare", "Provisioning", "outside its machinist/schedule").await;
    assert!(world.vms().await.is_empty());

    // Only the clock brings the period within the lead of ten minutes.
    world.annotate("CapacityBuffer", "spare", "machinist/schedule", period_in(11)).await;
    world.until_vms(&["c-4"]).await;
    world.annotate("CapacityBuffer", "spare", "machinist/time-zone", "UTC").await;
    world.until_vms(&[]).await;
}

#[tokio::test]
async fn a_node_group_and_a_static_pool_have_their_scheduled_size() {
    let world = World::with_buffers().await;
    let schedule = format!("{} = 2; {} = 5", period_in(-10), period_in(120));
    let scheduled =
        json!({"metadata": {"annotations": {"machinist/size-schedule": schedule, "machinist/time-zone": ZONE}}});
    let fixed = node_pool("own", of_types(&["c-2"]), json!({"replicas": 1}));
    world.create_all([world.group("pool", "a", [0, 0, 9]), fixed].map(|pool| pool.with(scheduled.clone()))).await;
    world.until_vms(&["c-2", "c-2", "m-4", "m-4"]).await;
    assert_eq!(world.get("NodePool", "own").await["spec"]["replicas"], 1);

    // A schedule that cannot be read removes nothing.
    for (kind, name) in [("NodePool", "own"), ("MachineDeployment", "pool")] {
        world.annotate(kind, name, "machinist/time-zone", "Mars").await;
    }
    world.until_condition("NodePool", "own", "Ready", "machinist/time-zone").await;
    world.until_warning("pool", "machinist/time-zone").await;
    world.let_the_planner_work().await;
    world.until_idle().await;
    assert_eq!((world.live_vms().await, world.vms().await.len()), (4, 4));

    for (kind, name) in [("NodePool", "own"), ("MachineDeployment", "pool")] {
        world.annotate(kind, name, "machinist/time-zone", "UTC").await;
    }
    world.until_vms(&["c-2"]).await;
}

#[tokio::test]
async fn a_static_pool_that_shrinks_by_its_schedule_starts_successors_first() {
    let world = World::with_buffers().await;
    let annotations =
        json!({"machinist/size-schedule": format!("{} = 2", period_in(-10)), "machinist/time-zone": ZONE});
    let fixed = node_pool("own", of_types(&["c-2"]), json!({"replicas": 1}));
    world.create(fixed.with(json!({"metadata": {"annotations": annotations}}))).await;
    world.until_vms(&["c-2"; 2]).await;
    for (app, node) in ["one", "two"].into_iter().zip(world.names("Node").await) {
        world.kubectl(&format!("cordon --selector={HOST}!={node}")).await;
        world.create_all([deployment(app, 1, "100m", json!({})), budget(app, app, 1)]).await;
        world.until_all_run(app, 1).await;
        world.kubectl(&format!("uncordon --selector={HOST}")).await;
    }
    let pods = Changes::watch(&world, &["Pod"]).await;

    world.annotate("NodePool", "own", "machinist/time-zone", "UTC").await;
    world.until_vms(&["c-2"]).await;
    assert_eq!([pods.fewest_ready(&world, "one").await, pods.fewest_ready(&world, "two").await], [1, 1]);
    assert_eq!(world.evicted().len(), 1);
}
