//! Drains that start a pod's successor before they evict the pod.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{bound_volume, deployment, mounting};
use crate::harness::cluster_api::for_both_apis;
use crate::harness::monitor::Changes;
use crate::harness::node_pool::{never_consolidated, node_pool};
use crate::harness::objects::{Merge, budget, name, says};
use crate::harness::provisioner::{of_types, provisioner, starting_in};
use crate::harness::{World, until, until_some};

for_both_apis!(a_roll_drops_no_service_and_breaks_no_budget);

/// With this start-up time, a pod is Ready only when the test says so.
const NEVER: u32 = 100_000;

fn lone(app: &str, seconds: u32) -> Value {
    deployment(app, 1, "100m", starting_in(seconds, "100m"))
}

fn is_released(pod: &Value) -> bool {
    pod["metadata"]["ownerReferences"][0]["kind"] == "Deployment"
}

impl World {
    /// Starts a control plane whose one machine runs the lone replica of `web`, whose successors will not be Ready.
    /// Returns that pod's name too.
    async fn with_a_slow_replica(pool: Value, spec: Value) -> (Self, String) {
        let world = Self::with_buffers().await;
        world.create_all([pool, lone("web", NEVER).with(json!({"spec": spec}))]).await;
        let pod = until_some("there is a pod", async || world.names("Pod").await.pop()).await;
        world.make_ready(&pod).await;
        (world, pod)
    }

    async fn make_ready(&self, pod: &str) {
        self.until_placed(pod).await;
        let status = json!({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}});
        self.kubectl(&format!("patch pod {pod} --subresource=status --patch={status}")).await;
    }

    /// Waits until the `pod` is released and its successor is bound, and returns the successor's name.
    async fn until_succeeded_by_one(&self, pod: &str) -> String {
        self.until_object("Pod", pod, is_released).await;
        let other = async || self.names("Pod").await.into_iter().find(|name| name != pod);
        let successor = until_some("there is a successor", other).await;
        self.until_placed(&successor).await;
        successor
    }

    /// Waits until there are so many pods, each of which belongs to a ReplicaSet.
    async fn until_no_stray(&self, count: usize) {
        let is_owned = |pod: &Value| {
            pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"
                && says(&pod["metadata"]["labels"], "pod-template-hash")
        };
        until("no pod is left over", async || {
            let pods = self.list("Pod").await;
            pods.len() == count && pods.iter().all(is_owned)
        })
        .await;
    }
}

async fn a_roll_drops_no_service_and_breaks_no_budget(api: Api) {
    let mut world = World::of(api).await;
    world.sandbox.start_controllers().await.unwrap();
    world.create(world.pool(2, 1, 0)).await;
    world.until_rolled_out().await;
    let opted_in = json!({"metadata": {"annotations": {"machinist/successor-first": "true"}}});
    let objects = [
        lone("bare", 2),
        lone("guarded", 2),
        budget("guarded", "guarded", 1),
        lone("pair", 2).with(json!({"spec": {"replicas": 2}})),
        budget("pair", "pair", 2),
        lone("asked", 2),
        budget("asked", "asked", 0).with(json!({"spec": {"minAvailable": "100%"}})).with(opted_in),
    ];
    world.create_all(objects).await;
    let apps = [("bare", 1), ("guarded", 1), ("pair", 2), ("asked", 1)];
    for (app, replicas) in apps {
        world.until_all_run(app, replicas).await;
    }
    let first = world.names("Pod").await;
    let pods = Changes::watch(&world, &["Pod"]).await;

    world.roll_to("b").await;
    world.until_rolled_out().await;
    world.until_no_stray(5).await;
    for (app, replicas) in apps {
        assert_eq!(pods.fewest_ready(&world, app).await, replicas, "{app}");
        assert_eq!(world.get("Deployment", app).await["metadata"]["generation"], 1);
    }
    assert_eq!(world.evicted().len(), 5);
    assert!(world.refused_or_preempted().await.iter().all(|pod| first.contains(pod)));
}

#[tokio::test]
async fn consolidation_and_drift_move_a_lone_replica_without_a_gap() {
    let mut world = World::with_buffers().await;
    world.api = Api::Provisioner;
    world.create_all([provisioner("own", of_types(&["c-8"])), lone("web", 2), budget("web", "web", 1)]).await;
    world.until_all_run("web", 1).await;
    let pods = Changes::watch(&world, &["Pod"]).await;

    let cheaper = of_types(&["c-2", "c-8"]).with(json!({"consolidation": {"enabled": true}}));
    world.patch("Provisioner", "own", json!({"spec": cheaper})).await;
    world.until_vms(&["c-2"]).await;
    world.patch("Provisioner", "own", json!({"spec": of_types(&["m-2"])})).await;
    world.until_vms(&["m-2"]).await;
    world.until_no_stray(1).await;
    assert_eq!((pods.fewest_ready(&world, "web").await, world.evicted().len()), (1, 2));
}

#[tokio::test]
async fn where_two_pods_must_not_overlap_the_drain_evicts_first_and_explain_says_why() {
    let world = World::with_buffers().await;
    world.create(world.pool(1, 1, 0)).await;
    let with_spec = |app, spec: Value| lone(app, 0).with(json!({"spec": spec}));
    let opted_out = json!({"metadata": {"annotations": {"machinist/successor-first": "false"}}});
    let no_surge = json!({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}});
    let cases = [
        (with_spec("recreated", json!({"strategy": {"type": "Recreate"}})), "strategy is Recreate"),
        (with_spec("capped", json!({"strategy": no_surge})), "maxSurge is 0"),
        (with_spec("stored", json!({"template": {"spec": mounting("data")}})), "only one node can mount"),
        (lone("unwilling", 0).with(opted_out), "machinist/successor-first is not true"),
        (lone("asked", 0), "PodDisruptionBudget default/asked allows no disruption at all"),
    ];
    world.create_all(bound_volume("data", "ReadWriteOnce", json!({}))).await;
    let ask_first = json!({"spec": {"minAvailable": null, "maxUnavailable": 0}});
    world.create(budget("asked", "asked", 0).with(ask_first)).await;
    world.create_all(cases.iter().map(|case| case.0.clone())).await;
    for (deployment, why) in &cases {
        world.until_all_run(&name(deployment), 1).await;
        let pod = name(&world.pods_of(&name(deployment)).await[0]);
        world.until_printed(&format!("explain pod/{pod}"), why).await;
    }
    let old = world.names("Machine").await.remove(0);
    let pods = Changes::watch(&world, &["Pod"]).await;

    world.roll_to("b").await;
    world.until_last_operation(&old, "asked").await;
    until("the others are evicted", async || world.evicted().len() == 4).await;
    assert!(world.events_with_reason("StartingSuccessor").await.is_empty());

    world.annotate("PodDisruptionBudget", "asked", "machinist/successor-first", "true").await;
    world.until_rolled_out().await;
    assert_eq!(pods.fewest_ready(&world, "asked").await, 1);
    assert_eq!(pods.fewest_ready(&world, "recreated").await, 0);
}

#[tokio::test]
async fn if_the_successor_is_not_ready_in_time_consolidation_gives_up_and_drift_drains_as_before() {
    let pool = node_pool("own", of_types(&["c-8"]), never_consolidated());
    let (world, pod) = World::with_a_slow_replica(pool, json!({"progressDeadlineSeconds": 3})).await;
    let claim = name(&world.until_claims("own", &["c-8"]).await[0]);
    world.edit_node_pool("own", of_types(&["c-2", "c-8"]), json!({"disruption": {"consolidateAfter": "0s"}})).await;
    world.until_event(&claim, "SuccessorNotReady", "not Ready in time").await;
    world.until_condition("NodeClaim", &claim, "Stays", "SuccessorNotReady").await;
    world.until_vms(&["c-8"]).await;
    world.until_no_stray(1).await;
    assert_eq!((world.names("Pod").await, world.evicted()), (vec![pod.clone()], Vec::new()));

    world.edit_node_pool("own", of_types(&["c-4"]), json!({})).await;
    world.until_vms(&["c-4"]).await;
    world.until_no_stray(1).await;
    assert_eq!(world.evicted(), [pod]);
}

#[tokio::test]
async fn a_rollout_of_the_deployment_or_its_deletion_leaves_no_stray_pod() {
    let pool = node_pool("own", of_types(&["c-2"]), never_consolidated());
    let (mut world, pod) = World::with_a_slow_replica(pool, json!({})).await;
    world.edit_node_pool("own", of_types(&["c-4"]), json!({})).await;
    world.until_succeeded_by_one(&pod).await;
    world.until_printed(&format!("explain pod/{pod}"), "successor").await;

    // A pod of the next revision is as good a successor.
    world.patch("Deployment", "web", json!({"spec": {"template": {"metadata": {"labels": {"next": "yes"}}}}})).await;
    let of_next =
        async || world.list("Pod").await.iter().find(|pod| says(&pod["metadata"]["labels"], "next")).map(name);
    let next = until_some("the next revision has a pod", of_next).await;
    assert!(world.evicted().is_empty());
    world.make_ready(&next).await;
    world.until_vms(&["c-4"]).await;
    world.until_no_stray(1).await;
    assert_eq!(world.names("Pod").await, [next.as_str()]);

    // An opt-out holds for a pod that is released already, whose budget then keeps it.
    world.create(budget("web", "web", 1)).await;
    world.edit_node_pool("own", of_types(&["c-2"]), json!({})).await;
    world.until_succeeded_by_one(&next).await;
    world.annotate("Deployment", "web", "machinist/successor-first", "false").await;
    world.until_no_stray(1).await;
    assert_eq!(world.names("Pod").await, [next.as_str()]);

    // A released pod goes with its Deployment even while no manager runs.
    world.annotate("Deployment", "web", "machinist/successor-first", "true").await;
    world.until_succeeded_by_one(&next).await;
    world.manager = None;
    world.delete("Deployment", "web").await;
    world.until_no_stray(0).await;
}
