//! A move disturbs each pod once, leaves none waiting, and plans for the pod's successor.

use itertools::Itertools;
use serde_json::{Value, json};

use super::{HOST, bound_volume, deployment, mounting, spread, term};
use crate::harness::autoscaler::{MIN, NO_SCALE_DOWN_DELAY};
use crate::harness::objects::{Merge, condition, name, says};
use crate::harness::provisioner::{TYPE, ZONE, containers, label, one_of, pending, provisioner};
use crate::harness::{World, until};

const AT_ONCE: &str = "--consolidate-after=1s";

impl World {
    async fn consolidate(&self) {
        self.patch("Provisioner", "own", json!({"spec": {"requirements": null, "consolidation": {"enabled": true}}}))
            .await;
    }

    /// Waits until no machine can be consolidated any further, and no Node has a taint.
    async fn until_consolidated(&self) {
        until("consolidation has ended", async || {
            let is_final = |machine: &Value| {
                ["NoCheaperOption", "NoPlace"]
                    .contains(&condition(machine, "Stays")["reason"].as_str().unwrap_or_default())
            };
            let machines = self.list("Machine").await;
            machines
                .iter()
                .all(|machine| is_final(machine) && machine["metadata"]["annotations"]["machinist/move"].is_null())
                && self.list("Node").await.iter().all(|node| node["spec"]["taints"].is_null())
                && self.live_vms().await == machines.len()
        })
        .await;
    }
}

#[tokio::test]
async fn a_consolidation_in_several_waves_moves_each_pod_once_and_leaves_none_waiting() {
    let world = World::provisioning(json!({}), &[AT_ONCE]).await;
    let sizes = [("large", "1300m"), ("medium", "700m"), ("small", "300m")];
    world.create_all(sizes.map(|(app, cpu)| deployment(app, 9, cpu, json!({})))).await;
    until("all are pending", async || world.refused_or_preempted().await.len() == 27).await;
    let own = provisioner("own", json!({"requirements": [one_of(TYPE, &["c-4"])]}));
    world.create(own.with(json!({"metadata": {"annotations": {"machinist/disruption-budget": "2"}}}))).await;
    for (app, _) in sizes {
        world.until_all_run(app, 9).await;
    }
    for (app, _) in sizes {
        world.scale(app, 3).await;
    }
    until("the pods have left", async || world.list("Pod").await.len() == 9).await;
    let (first, refused) = (world.names("Pod").await, world.refused_or_preempted().await);

    world.consolidate().await;
    world.until_consolidated().await;
    let evicted = world.evicted();
    assert!(!evicted.is_empty() && evicted.iter().all(|pod| first.contains(pod)), "{evicted:?} of {first:?}");
    assert_eq!(world.refused_or_preempted().await, refused);
}

#[tokio::test]
async fn a_moved_pod_of_high_priority_preempts_no_other() {
    let world = World::provisioning(json!({}), &[AT_ONCE]).await;
    world.kubectl("create priorityclass high --value=1000").await;
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-4"])]}))).await;
    world.create(deployment("web", 1, "1200m", json!({"priorityClassName": "high"}))).await;
    world.until_all_run("web", 1).await;
    world.create(deployment("batch", 1, "3", json!({}))).await;
    world.until_all_run("batch", 1).await;
    let refused = world.refused_or_preempted().await;

    world.consolidate().await;
    until("a replacement is launched", async || world.vms().await.len() > 2).await;
    world.until_consolidated().await;
    assert_eq!(world.instance_types().await, ["c-4", "c-4", "c-2"]);
    assert_eq!((world.evicted().len(), world.refused_or_preempted().await), (1, refused));
}

#[tokio::test]
async fn a_node_that_falls_empty_goes_and_gets_no_other_nodes_pods() {
    let world = World::provisioning(json!({}), &["--consolidate-after=4s"]).await;
    let spec = json!({"requirements": [one_of(TYPE, &["c-4"])], "consolidation": {"enabled": true}});
    world.create_all([provisioner("own", spec), deployment("web", 3, "1", json!({}))]).await;
    world.until_all_run("web", 3).await;
    world.create(deployment("job", 1, "3", json!({}))).await;
    world.until_all_run("job", 1).await;
    world.until_consolidated().await;
    world.scale("job", 0).await;
    until("one node is left", async || world.live_vms().await == 1).await;
    assert_eq!(world.evicted(), [""; 0]);
}

#[tokio::test]
async fn replicas_that_prefer_to_be_apart_stay_apart() {
    let world = World::provisioning(json!({}), &[AT_ONCE]).await;
    let preferred = json!([{"weight": 100, "podAffinityTerm": term(HOST, "web")}]);
    let apart = json!({
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
        "topologySpreadConstraints": [spread(ZONE, "web", "ScheduleAnyway")],
    });
    world.create(deployment("web", 3, "200m", apart)).await;
    until("all are pending", async || world.refused_or_preempted().await.len() == 3).await;
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-8"])]}))).await;
    world.until_all_run("web", 3).await;

    world.consolidate().await;
    until("the large nodes are gone", async || world.list("Node").await.iter().all(|node| label(node, TYPE) == "c-2"))
        .await;
    world.until_consolidated().await;
    world.until_all_run("web", 3).await;
    assert_eq!(world.list("Node").await.iter().map(|node| label(node, ZONE)).unique().count(), 3);
    assert_eq!(world.pods_of("web").await.iter().map(|pod| pod["spec"]["nodeName"].to_string()).unique().count(), 3);
}

#[tokio::test]
async fn a_resized_pod_is_planned_for_by_its_template() {
    let world = World::provisioning(json!({}), &[AT_ONCE]).await;
    world.create_all([provisioner("own", json!({})), deployment("java", 1, "3", json!({}))]).await;
    world.until_all_run("java", 1).await;
    let resize = json!({"spec": {"containers": containers("500m", "100Mi")}});
    let pod = name(&world.pods_of("java").await[0]);
    // The API server resizes a pod only if its kubelet reports resources, which the simulated one does not.
    let reported = json!([{"op": "add", "path": "/status/containerStatuses/0/resources", "value": {}}]);
    world.kubectl(&format!("patch pod {pod} --subresource=status --type=json --patch={reported}")).await;
    world.kubectl(&format!("patch pod {pod} --subresource=resize --patch={resize}")).await;

    world.consolidate().await;
    world.until_consolidated().await;
    assert_eq!(world.instance_types().await, ["c-4"]);
}

/// The claim of a generic ephemeral volume is made anew for the successor, so only a lasting one holds a pod in its zone.
#[tokio::test]
async fn only_a_volume_that_outlives_its_pod_keeps_it_in_its_zone() {
    let world = World::provisioning(json!({}), &[AT_ONCE]).await;
    world.create(provisioner("own", json!({}))).await;
    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "disk"}});
    world
        .create(class.with(json!({"provisioner": "disks.example.com", "volumeBindingMode": "WaitForFirstConsumer"})))
        .await;
    world.create_all(bound_volume("data", "ReadWriteOnce", json!({"metadata": {"labels": {ZONE: "zone-b"}}}))).await;
    let claim = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "disk", "resources": {"requests": {"storage": "1Gi"}}});
    let scratch = json!({"volumes": [{"name": "scratch", "ephemeral": {"volumeClaimTemplate": {"spec": claim}}}]});
    let until_it_runs_in = async |zone: &str| {
        until("the pod with the scratch volume runs", async || {
            world.provision_volumes().await;
            let running = world.pods_of("job").await.into_iter().find(|pod| pod["status"]["phase"] == "Running");
            let Some(pod) = running else { return false };
            label(&world.get("Node", pod["spec"]["nodeName"].as_str().unwrap()).await, ZONE) == zone
        })
        .await;
    };
    world.create(deployment("job", 1, "100m", scratch)).await;
    until_it_runs_in("zone-a").await;
    world.create(deployment("database", 1, "100m", mounting("data"))).await;
    world.until_all_run("database", 1).await;

    world.consolidate().await;
    until_it_runs_in("zone-b").await;
    world.until_consolidated().await;
    assert_eq!((world.live_vms().await, world.evicted().len()), (1, 1));
}

#[tokio::test]
async fn a_drain_whose_room_is_taken_is_undone() {
    let world = World::provisioning(json!({}), &[AT_ONCE]).await;
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-4"])]}))).await;
    world.create(deployment("web", 2, "1", json!({}))).await;
    world.until_all_run("web", 2).await;
    let drained = world.first_machine_of("own").await;
    world.create(deployment("anchor", 1, "1", json!({"nodeSelector": {ZONE: "zone-b"}}))).await;
    world.until_all_run("anchor", 1).await;
    let other = world.pods_of("anchor").await[0]["spec"]["nodeName"].clone();
    world.forbid("CREATE", "pods/eviction", &format!("drain {drained} --timeout=5s")).await;
    world.patch("Provisioner", "own", json!({"spec": {"consolidation": {"enabled": true}}})).await;
    world.until_event(&drained, "DeprovisioningTerminating", "consolidation").await;

    world.create(pending("late", "2500m", json!({"nodeName": other}))).await;
    world.until_event(&drained, "DeprovisioningUndone", "its pods no longer have a place").await;
    until("no Node has a taint", async || world.list("Node").await.iter().all(|node| node["spec"]["taints"].is_null()))
        .await;
    assert_eq!((world.evicted().len(), world.vms().await.len(), world.live_vms().await), (0, 2, 2));
}

#[tokio::test]
async fn a_drain_whose_room_is_taken_launches_a_machine_if_the_move_still_pays() {
    let world = World::provisioning(json!({}), &[AT_ONCE]).await;
    world.create(provisioner("own", json!({"requirements": [one_of(TYPE, &["c-8"])]}))).await;
    // A successor that started first would take the room before anyone else could.
    let evicted_first = json!({"spec": {"strategy": {"type": "Recreate"}}});
    world.create(deployment("web", 1, "1500m", json!({})).with(evicted_first)).await;
    world.until_all_run("web", 1).await;
    let drained = world.first_machine_of("own").await;
    world.patch("Provisioner", "own", json!({"spec": {"requirements": [one_of(TYPE, &["c-2", "c-4", "c-8"])]}})).await;
    world.create(pending("anchor", "2100m", json!({"nodeSelector": {ZONE: "zone-b"}}))).await;
    world.until_all_run("anchor", 1).await;
    let other = world.get("Pod", "anchor").await["spec"]["nodeName"].take();
    let refused = world.refused_or_preempted().await;
    world.forbid("CREATE", "pods/eviction", &format!("drain {drained} --timeout=5s")).await;
    world.patch("Provisioner", "own", json!({"spec": {"consolidation": {"enabled": true}}})).await;
    world.until_event(&drained, "DeprovisioningTerminating", "consolidation").await;

    world.create(pending("late", "1", json!({"nodeName": other}))).await;
    until("a replacement is launched", async || world.vms().await.len() == 3).await;
    world.kubectl("delete validatingadmissionpolicybinding no").await;
    world.until_gone("Machine", &drained).await;
    world.until_all_run("web", 1).await;
    assert_eq!(world.instance_types().await, ["c-8", "c-4", "c-2"]);
    assert_eq!((world.evicted().len(), world.refused_or_preempted().await), (1, refused));
    assert!(world.events_with_reason("DeprovisioningUndone").await.is_empty());
}

#[tokio::test]
async fn the_autoscaler_opens_a_node_again_whose_pods_room_is_taken() {
    let world = World::with_both_kinds_of_pool(&NO_SCALE_DOWN_DELAY).await;
    world.create(world.group("pool", "a", [2, 2, 2])).await;
    world.until_rolled_out().await;
    let evicted_first = json!({"spec": {"strategy": {"type": "Recreate"}}});
    world.create(deployment("web", 1, "1", json!({})).with(evicted_first)).await;
    world.until_all_run("web", 1).await;
    let drained = world.pods_of("web").await[0]["spec"]["nodeName"].as_str().unwrap().to_owned();
    let other = world.names("Node").await.into_iter().find(|node| *node != drained).unwrap();
    world.create(pending("anchor", "1", json!({"nodeName": other}))).await;
    world.forbid("CREATE", "pods/eviction", &format!("drain {drained} --timeout=5s")).await;
    world.annotate("MachineDeployment", "pool", MIN, "1").await;
    world.until_object("Node", &drained, |node| says(&node["metadata"]["annotations"], "draining-since")).await;

    world.create(pending("late", "2500m", json!({"nodeName": other}))).await;
    world.until_event(&drained, "ScaleDownFailed", "aborting ScaleDown").await;
    world.until_object("Node", &drained, |node| node["spec"]["taints"].is_null()).await;
    assert_eq!(world.get("MachineDeployment", "pool").await["spec"]["replicas"], 2);
    assert_eq!((world.evicted().len(), world.live_vms().await), (0, 2));
}
