use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::cluster_api::for_both_apis;
use crate::harness::monitor::{Extremes, Monitor};
use crate::harness::objects::{Merge, class, class_of, condition, deployment, is_deleted, name, pool, says};
use crate::harness::{World, until};

for_both_apis!(
    every_kind_of_bound_holds,
    a_return_to_an_earlier_template_reuses_its_set,
    a_rollout_survives_a_resize_and_a_restart,
    uninitialized_nodes_do_not_count_as_available,
    a_driver_that_goes_down_stops_the_rollout_and_loses_nothing,
    a_template_that_cannot_work_costs_no_machine_and_can_be_taken_back,
    a_paused_deployment_scales_but_does_not_roll,
    too_many_replicas_are_refused_and_cost_nothing,
    a_ready_machine_is_available_only_after_min_ready_seconds,
);

/// Returns each set's class and replicas, in the order of their revisions.
async fn sets(world: &World) -> Vec<(String, u64)> {
    let mut sets = world.list("MachineSet").await;
    sets.sort_by_key(|set| world.revision_annotation(set, "revision").to_string());
    let class = |set: &Value| class_of(&set["spec"]["template"]["spec"]).to_owned();
    sets.iter().map(|set| (class(set), set["spec"]["replicas"].as_u64().unwrap())).collect()
}

#[tokio::test]
async fn the_examples_roll_within_their_bounds_and_the_pods_budget() {
    let world = World::full().await;
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
    world.sandbox.kubectl(&["apply", "--filename", examples], "").await.unwrap();
    world.kubectl("wait --for=condition=Available mcd/workers --timeout=120s").await;
    world.kubectl("wait --for=jsonpath={.status.availableReplicas}=10 mcd/workers --timeout=120s").await;
    world.kubectl("rollout status deployment --timeout=120s").await;

    let monitor = Monitor::start(&world).await;
    world
        .patch("MachineDeployment", "workers", json!({"spec": {"template": {"spec": {"class": {"name": "large"}}}}}))
        .await;
    until("the rollout is over", async || {
        let pods = world.list("Pod").await;
        let ready = pods.iter().filter(|pod| !is_deleted(pod) && pod["status"]["phase"] == "Running").count();
        assert!(ready >= 19, "only {ready} pods are ready");
        let workers = world.get("MachineDeployment", "workers").await;
        world.revision_annotation(&workers, "revision") == "2"
            && condition(&workers, "Progressing")["reason"] == "NewMachineSetAvailable"
    })
    .await;
    monitor.assert_bounds(&world, 12, 9).await;

    let vms = world.vms().await;
    assert_eq!(vms.len(), 20);
    assert!(vms.iter().all(|vm| vm.deleted == (vm.instance_type == "m-4")));
    assert_eq!(world.names("Node").await, world.names("Machine").await);
    // A pod leaves only by an eviction. A patch releases it, so that its successor starts first.
    let mut pod_writes =
        world.manager_writes().into_iter().filter(|write| write["objectRef"]["resource"] == "pods").peekable();
    let is_gentle = |write: Value| write["objectRef"]["subresource"] == "eviction" || write["verb"] == "patch";
    assert!(pod_writes.peek().is_some() && pod_writes.all(is_gentle));
}

async fn every_kind_of_bound_holds(api: Api) {
    let world = World::of(api).await;
    world.create_classes(["c", "d"].map(|name| class(name, json!({"bootTime": "300ms"})))).await;
    world.create(world.pool(4, 1, 0)).await;
    world.until_rolled_out().await;
    for (class, surge, unavailable, ceiling, floor) in [
        ("c", json!(1), json!(0), 5, 4),
        ("d", json!(0), json!(2), 4, 2),
        ("c", json!("30%"), json!("30%"), 6, 3),
        ("d", json!(0), json!("10%"), 4, 3),
    ] {
        let monitor = Monitor::start(&world).await;
        let bounds = json!({"strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}});
        world.edit_pool(world.of_class(class).with(bounds)).await;
        world.until_rolled_out().await;
        monitor.assert_bounds(&world, ceiling, floor).await;
    }
    assert_eq!((world.vms().await.len(), world.live_vms().await), (20, 4));
    assert_eq!(world.names("Node").await, world.names("Machine").await);
}

async fn a_return_to_an_earlier_template_reuses_its_set(api: Api) {
    let world = World::of(api).await;
    world.create_classes([class("c", json!({}))]).await;
    world.create(world.pool(1, 1, 0).with(json!({"spec": {"revisionHistoryLimit": 1}}))).await;
    for class in ["a", "b", "a", "c"] {
        world.roll_to(class).await;
        world.until_rolled_out().await;
    }
    until("one old set is left", async || sets(&world).await == [("a".into(), 0), ("c".into(), 1)]).await;
    world.until_pool(|pool| world.revision_annotation(pool, "revision") == "4").await;
    let mut noted: Vec<_> = (world.list("MachineSet").await.iter())
        .map(|set| {
            ["revision", "revision-history", "desired-replicas", "max-replicas"]
                .map(|key| world.revision_annotation(set, key).to_string())
        })
        .map(|values| values.join(" ").replace('"', ""))
        .collect();
    noted.sort();
    assert_eq!(noted, ["3 1 1 2", "4 null 1 2"]);
}

async fn a_rollout_survives_a_resize_and_a_restart(api: Api) {
    let mut world = World::of(api).await;
    world.create_classes([class("slow", json!({"bootTime": "1s"}))]).await;
    world.create(world.pool(4, 1, 0)).await;
    world.until_rolled_out().await;
    let monitor = Monitor::start(&world).await;
    world.roll_to("slow").await;
    world.until_pool(|pool| pool["status"]["updatedReplicas"].as_u64() >= Some(2)).await;
    world.edit_pool(json!({"replicas": 6})).await;
    world.start_manager(&[]).await;
    world.until_rolled_out().await;
    let extremes = monitor.extremes(&world).await;
    assert!(extremes.max_machines <= 7 && extremes.min_available == 4, "{extremes:?}");
    assert_eq!((world.vms().await.len(), world.live_vms().await), (10, 6));
}

#[tokio::test]
async fn kubectl_scales_and_prints() {
    let world = World::new().await;
    world.create(deployment("pool", 0).with(json!({"spec": {"replicas": null}}))).await;
    let created = world.until_rolled_out().await;
    assert_eq!(
        created["spec"]["strategy"],
        json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 1}})
    );
    assert!(world.vms().await.is_empty());

    world.kubectl("scale mcd pool --replicas=3").await;
    world.until_rolled_out().await;
    let set = world.names("MachineSet").await.remove(0);
    world.until_object("MachineSet", &set, |set| set["status"]["readyReplicas"] == 3).await;
    let table = async |command| -> Vec<Vec<String>> {
        world.kubectl(command).await.lines().map(|line| line.split_whitespace().map(Into::into).collect()).collect()
    };
    let deployments = table("get mcd").await;
    assert_eq!(deployments[0], ["NAME", "READY", "DESIRED", "UP-TO-DATE", "AVAILABLE", "AGE"]);
    assert_eq!(deployments[1][..5], ["pool", "3", "3", "3", "3"]);
    let sets = table("get mcs").await;
    assert_eq!(sets[0], ["NAME", "DESIRED", "CURRENT", "READY", "AGE"]);
    assert_eq!(sets[1][1..4], ["3", "3", "3"]);
    let machines = table("get mc --output=wide").await;
    assert_eq!(machines[0], ["NAME", "STATUS", "AGE", "NODE", "PROVIDERID"]);
    assert!(machines[1][1] == "Running" && machines[1][3] == machines[1][0] && machines[1][4].starts_with("sim:///"));

    world.kubectl("delete mcd pool --timeout=120s").await;
    assert_eq!(world.live_vms().await, 0);
    for kind in ["MachineSet", "Machine", "Node"] {
        assert_eq!(world.names(kind).await, [""; 0]);
    }
}

async fn uninitialized_nodes_do_not_count_as_available(api: Api) {
    let world = World::of(api).await;
    world
        .create_classes([
            class("stuck", json!({"initializeTime": "1h"})),
            class("slow", json!({"initializeTime": "1s"})),
        ])
        .await;
    world.create(world.pool(8, "20%", "20%")).await;
    world.until_rolled_out().await;

    let monitor = Monitor::start(&world).await;
    world.edit_pool(world.of_class("stuck").with(json!({"progressDeadlineSeconds": 3}))).await;
    let stuck = world
        .until_pool(|pool| {
            condition(pool, "Progressing")["reason"] == "ProgressDeadlineExceeded"
                && pool["status"]["updatedReplicas"] == 3
        })
        .await;
    assert!(says(&condition(&stuck, "Progressing"), "waiting for 3 new machines"));
    assert_eq!(
        (&stuck["status"]["availableReplicas"], &condition(&stuck, "Available")["status"]),
        (&json!(7), &json!("True"))
    );
    assert_eq!(stuck["status"]["phase"].as_str(), (api == Api::ClusterApi).then_some("Failed"));
    world.until_warning("pool", "ProgressDeadlineExceeded").await;

    world.roll_to("slow").await;
    world.until_rolled_out().await;
    monitor.assert_bounds(&world, 10, 7).await;
    assert_eq!(world.names("Node").await, world.names("Machine").await);
}

async fn a_driver_that_goes_down_stops_the_rollout_and_loses_nothing(api: Api) {
    let mut world = World::of(api).await;
    world.create_classes([class("slow", json!({"bootTime": "1s"}))]).await;
    world.create(world.pool(6, 1, 1)).await;
    world.until_rolled_out().await;
    let monitor = Monitor::start(&world).await;
    world.roll_to("slow").await;
    world.until_pool(|pool| pool["status"]["updatedReplicas"].as_u64() >= Some(2)).await;

    world.cloud = None;
    // A deployment at rest does not call its driver, so an edit of the class makes it.
    world.patch("MachineClass", "slow", json!({"metadata": {"annotations": {"poked": "yes"}}})).await;
    world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), "unreachable")).await;
    world.until_warning("pool", "unreachable").await;

    world.start_cloud(&[]).await;
    world.until_rolled_out().await;
    world.until_pool(|pool| condition(pool, "ReplicaFailure").is_null()).await;
    monitor.assert_bounds(&world, 7, 5).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await), (12, 6));
}

async fn a_template_that_cannot_work_costs_no_machine_and_can_be_taken_back(api: Api) {
    let world = World::of(api).await;
    let nowhere = format!("sim//127.0.0.1:{}", machinist::sandbox::free_port());
    world
        .create_classes([
            class("no-secret", json!({})).with(json!({"secretRef": {"name": "absent"}})),
            class("no-driver", json!({})).with(json!({"provider": nowhere})),
            class("no-type", json!({"instanceType": "m-5"})),
        ])
        .await;
    world.create(world.pool(3, 1, 1)).await;
    world.until_rolled_out().await;
    let machines = world.names("Machine").await;

    let other = if api == Api::Gardener { "Recreate" } else { "OnDelete" };
    for (class, strategy, said) in [
        ("absent", "RollingUpdate", "absent does not exist"),
        ("no-secret", "RollingUpdate", "secretRef: Secret default/absent does not exist"),
        ("no-driver", "RollingUpdate", "unreachable"),
        ("no-type", "RollingUpdate", "no instance type"),
        ("absent", other, "absent does not exist"),
    ] {
        world.edit_pool(world.of_class(class).with(json!({"strategy": {"type": strategy}}))).await;
        let listed =
            |pool: &Value| strategy == other || api == Api::ClusterApi || says(&pool["status"]["failedMachines"], said);
        world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), said) && listed(pool)).await;
        world.until_warning("pool", said).await;
        world.roll_to("a").await;
        world.until_rolled_out().await;
        assert_eq!(world.names("Machine").await, machines);
    }
    assert_eq!(world.vms().await.len(), 3);
}

#[tokio::test]
async fn recreate_never_mixes_old_and_new() {
    let world = World::new().await;
    world.create(deployment("pool", 4).with(json!({"spec": {"strategy": {"type": "Recreate"}}}))).await;
    world.until_rolled_out().await;
    let monitor = Monitor::start(&world).await;
    world.roll_to("b").await;
    world.until_rolled_out().await;
    assert_eq!(monitor.extremes(&world).await, Extremes { max_machines: 4, min_available: 0, max_classes: 1 });
}

async fn a_paused_deployment_scales_but_does_not_roll(api: Api) {
    let world = World::of(api).await;
    world.create(world.pool(2, 1, 0)).await;
    world.until_rolled_out().await;
    world.edit_pool(world.of_class("b").with(json!({"paused": true, "replicas": 3}))).await;
    let paused = world.until_pool(|pool| pool["status"]["availableReplicas"] == 3).await;
    assert_eq!(condition(&paused, "Progressing")["reason"], "DeploymentPaused");
    assert_eq!(sets(&world).await, [("a".into(), 3)]);

    world.edit_pool(json!({"paused": false})).await;
    world.until_rolled_out().await;
    assert_eq!(sets(&world).await, [("a".into(), 0), ("b".into(), 3)]);
}

#[tokio::test]
async fn rollbacks_reuse_sets_and_history_is_limited() {
    let world = World::new().await;
    world.create_all([class("c", json!({})), pool(1, 1, 0)]).await;
    world.until_rolled_out().await;
    for class in ["b", "c"] {
        world.roll_to(class).await;
        world.until_rolled_out().await;
    }

    let roll_back = async |revision| {
        world.edit_pool(json!({"rollbackTo": {"revision": revision}})).await;
        world.until_rolled_out().await
    };
    assert!(roll_back(0).await["spec"]["rollbackTo"].is_null());
    assert_eq!(sets(&world).await, [("a".into(), 0), ("c".into(), 0), ("b".into(), 1)]);
    let template = roll_back(1).await["spec"]["template"].take();
    assert_eq!(template, pool(1, 1, 0)["spec"]["template"]);
    world.until_pool(|pool| world.revision_annotation(pool, "revision") == "5").await;
    assert!(roll_back(9).await["spec"]["rollbackTo"].is_null());
    world.until_warning("pool", "DeploymentRollbackRevisionNotFound").await;

    world.edit_pool(json!({"revisionHistoryLimit": 1})).await;
    until("one old set is left", async || sets(&world).await == [("b".into(), 0), ("a".into(), 1)]).await;
    let current = world
        .list("MachineSet")
        .await
        .into_iter()
        .find(|set| world.revision_annotation(set, "revision") == "5")
        .unwrap();
    assert_eq!(current["metadata"]["annotations"]["deployment.kubernetes.io/revision-history"], "1");
}

#[tokio::test]
async fn changes_that_need_no_vm_are_made_in_place() {
    let world = World::new().await;
    let node_template = |labels| json!({"template": {"spec": {"nodeTemplate": {"metadata": {"labels": labels}}}}});
    world.create(pool(2, 1, 1).with(json!({"spec": node_template(json!({"old": "1"}))}))).await;
    world.until_rolled_out().await;
    let edit =
        node_template(json!({"old": null, "new": "1"})).with(json!({"template": {"spec": {"drainTimeout": "1.5h"}}}));
    world.edit_pool(edit).await;
    for machine in world.names("Machine").await {
        let node = world.until_object("Node", &machine, |node| node["metadata"]["labels"]["new"] == "1").await;
        assert!(node["metadata"]["labels"]["old"].is_null());
        assert_eq!(world.get("Machine", &machine).await["spec"]["drainTimeout"], "1.5h");
    }
    assert_eq!((sets(&world).await.len(), world.vms().await.len()), (1, 2));
}

async fn a_ready_machine_is_available_only_after_min_ready_seconds(api: Api) {
    let world = World::of(api).await;
    world.create(world.pool(1, 1, 0).with(json!({"spec": {"minReadySeconds": 3600}}))).await;
    let young = world.until_pool(|pool| pool["status"]["readyReplicas"] == 1).await;
    assert_eq!(
        (&young["status"]["availableReplicas"], &condition(&young, "Available")["status"]),
        (&json!(0), &json!("False"))
    );
    // Nothing but the passing of time ends these two waits.
    world.edit_pool(json!({"minReadySeconds": 2})).await;
    world.until_rolled_out().await;
    world.roll_to("b").await;
    world.until_rolled_out().await;
}

#[tokio::test]
async fn a_taken_name_raises_the_collision_count() {
    let world = World::new().await;
    world.create(pool(0, 1, 0)).await;
    world.until_rolled_out().await;
    let taken = world.names("MachineSet").await.remove(0);
    world.delete("MachineDeployment", "pool").await;
    world.until_gone("MachineDeployment", "pool").await;

    world.create_all([crate::harness::objects::set(&taken, 0), pool(1, 1, 0)]).await;
    assert_eq!(world.until_rolled_out().await["status"]["collisionCount"], 1);
    let owned = |set: &Value| (name(set) == taken, set["metadata"]["ownerReferences"].is_null());
    let mut sets: Vec<_> = world.list("MachineSet").await.iter().map(owned).collect();
    sets.sort_unstable();
    assert_eq!(sets, [(false, false), (true, true)]);
}

async fn too_many_replicas_are_refused_and_cost_nothing(api: Api) {
    let world = World::of(api).await;
    world.create(world.pool(1, 1, 0)).await;
    world.until_rolled_out().await;
    world.edit_pool(json!({"replicas": 100_001})).await;
    world.until_condition("MachineDeployment", "pool", "ReplicaFailure", "spec.replicas: must be at most 100000").await;
    assert_eq!((sets(&world).await, world.live_vms().await), (vec![("a".into(), 1)], 1));
}
