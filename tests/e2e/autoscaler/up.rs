//! Which group grows, and what becomes of bad input.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::autoscaler::{MAX, MIN, group_status, replica};
use crate::harness::cluster_api::{object, open_crd};
use crate::harness::objects::{Merge, class, deployment, says};
use crate::harness::provisioner::{TYPE, ZONE, provisioner};
use crate::harness::{World, until};

const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io";

fn annotated(group: Value, annotations: Value) -> Value {
    group.with(json!({"metadata": {"annotations": annotations}}))
}

async fn targets<const N: usize>(world: &World, groups: [&str; N]) -> [u64; N] {
    let mut targets = [0; N];
    for (target, group) in targets.iter_mut().zip(groups) {
        *target = world.get("MachineDeployment", group).await["spec"]["replicas"].as_u64().unwrap();
    }
    targets
}

#[tokio::test]
async fn groups_grow_together_by_what_is_promised_of_them_and_a_provisioner_gets_the_rest() {
    let mut world = World::for_groups(Api::Gardener, &Api::Provisioner.manifests()).await;
    let slow = |more: Value| json!({"bootTime": "1h"}).with(more);
    let promised = json!({"nodeTemplate": {
        "capacity": {"cpu": 4, "memory": "16Gi", "gpu": 1},
        "virtualCapacity": {"example.com/seat": 2},
        "instanceType": "m-4", "region": "north", "zone": "zone-a", "architecture": "arm64",
    }});
    world
        .create_classes([
            class("east", slow(json!({"zone": "zone-a"}))),
            class("west", slow(json!({"zone": "zone-b"}))),
            class("gpu", slow(json!({}))).with(promised),
        ])
        .await;
    let taint =
        json!({"template": {"spec": {"nodeTemplate": {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}}}});
    let tagged = json!({format!("{CAPACITY}/labels"): "tier=batch", format!("{CAPACITY}/taints"): "batch:NoSchedule", format!("{CAPACITY}/cpu"): "1"});
    world
        .create_all([
            world.group("east", "east", [0, 0, 9]),
            deployment("west", 0).with(json!({"spec": world.of_class("west")})),
            world.group("gpu", "gpu", [0, 0, 9]).with(json!({"spec": taint})),
            annotated(world.group("batch", "east", [0, 0, 9]), tagged),
        ])
        .await;
    world.api = Api::Provisioner;
    world.create(provisioner("rest", json!({"providerRef": {"name": "east"}}))).await;
    world.api = Api::Gardener;

    let special = json!({"nvidia.com/gpu": 1, "example.com/seat": 2});
    let containers = json!([{"name": "main", "image": "none", "resources": {"limits": special}}]);
    let selector =
        json!({"kubernetes.io/arch": "arm64", "topology.kubernetes.io/region": "north", ZONE: "zone-a", TYPE: "m-4"});
    world
        .create_unschedulable(replica(
            "model",
            "0",
            json!({"containers": containers, "nodeSelector": selector, "tolerations": [{"key": "gpu"}]}),
        ))
        .await;
    for index in 0..4 {
        world.create_unschedulable(replica(&format!("web-{index}"), "3", json!({}))).await;
    }
    for job in ["job-1", "job-2"] {
        world
            .create_unschedulable(replica(
                job,
                "700m",
                json!({"nodeSelector": {"tier": "batch"}, "tolerations": [{"key": "batch"}]}),
            ))
            .await;
    }
    world.create_unschedulable(replica("large", "7", json!({}))).await;
    let later = json!({"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/pod-scale-up-delay": "1h"}}});
    world.create_unschedulable(replica("patient", "3", json!({})).with(later)).await;
    world.start_manager(&["--nodes=0:9:default.west", "--balance-similar-node-groups", "--max-nodes-total=9"]).await;
    world.until_event("large", "Nominated", "machine/rest-").await;
    // The event may come before the groups are raised: a raise that conflicts with another write is retried in the next
    // reconcile.
    let groups = ["east", "west", "gpu", "batch"];
    until("the groups are raised", async || targets(&world, groups).await.iter().sum::<u64>() >= 7).await;
    assert_eq!(targets(&world, groups).await, [2, 2, 1, 2]);

    // The Provisioner's machine counts too, so --max-nodes-total leaves room for one more node.
    for pod in ["more-1", "more-2"] {
        world.create_unschedulable(replica(pod, "3", json!({"nodeSelector": {ZONE: "zone-b"}}))).await;
    }
    world.until_event("more-2", "Nominated", "machine/rest-").await;
    world.until_event("more-2", "NotTriggerScaleUp", "4 max total nodes in cluster reached").await;
    world.until_event("cluster-autoscaler-status", "MaxNodesTotalReached", "9").await;
    until("one more is asked for", async || targets(&world, groups).await.iter().sum::<u64>() >= 8).await;
    assert_eq!(targets(&world, groups).await, [2, 3, 1, 2]);
    world.api = Api::Provisioner;
    assert_eq!(world.machines_of("rest").await.len(), 2);
}

#[tokio::test]
async fn bad_input_costs_only_its_own_group_or_expander() {
    let mut world = World::for_groups(Api::Gardener, "").await;
    let metadata = json!({"name": "cluster-autoscaler-priority-expander", "namespace": "kube-system"});
    world
        .create_all([
            annotated(world.group("sizes", "a", [0, 0, 3]), json!({MAX: "three"})),
            annotated(world.group("capacity", "a", [0, 0, 3]), json!({format!("{CAPACITY}/memory"): "16GB"})),
            annotated(
                world.group("option", "a", [0, 0, 3]),
                json!({"autoscaler.gardener.cloud/scale-down-unneeded-time": "soon"}),
            ),
            world.group("classless", "absent", [0, 0, 3]),
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"priorities": "10: ['(']"}}),
        ])
        .await;
    world.create_unschedulable(replica("web", "3", json!({}))).await;
    world
        .start_manager(&["--expander=priority,least-waste", "--nodes=1:2:default.missing", "--scan-interval=1s"])
        .await;
    world.until_replicas("option", 1).await;
    for (object, reason, words) in [
        ("sizes", "InvalidAnnotation", &*format!("MachineDeployment default/sizes: metadata.annotations[{MAX}]")),
        ("capacity", "InvalidAnnotation", &format!("{CAPACITY}/memory")),
        ("option", "InvalidAnnotation", "is not a duration"),
        ("classless", "BadClass", "MachineClass absent does not exist"),
        ("cluster-autoscaler-priority-expander", "PriorityConfigMapInvalid", "data.priorities[10]"),
        ("cluster-autoscaler-status", "InvalidNodeGroup", "--nodes default.missing"),
    ] {
        world.until_event(object, reason, words).await;
        world.until_status(|status| says(&status["message"], words)).await;
    }
    assert_eq!(targets(&world, ["sizes", "capacity", "option", "classless"]).await, [0, 0, 1, 0]);

    // A group whose minimum cannot be read is not emptied by a manifest without replicas.
    world
        .patch(
            "MachineDeployment",
            "option",
            json!({"metadata": {"annotations": {MIN: "one"}}, "spec": {"replicas": null}}),
        )
        .await;
    world.until_condition("MachineDeployment", "option", "ReplicaFailure", MIN).await;
    world.annotate("MachineDeployment", "option", MIN, "1").await;
    world.until_replicas("option", 1).await;
    world.annotate("MachineDeployment", "sizes", MAX, "3").await;
    world
        .until_status(|status| {
            group_status(status, "sizes")["health"]["maxSize"] == 3 && !says(&status["message"], MAX)
        })
        .await;
    assert_eq!(world.live_vms().await, world.vms().await.len());

    for (flags, said) in [
        (&["--nodes=1:2:default.pool"][..], "--nodes needs the autoscaler"),
        (&["--controllers=*,autoscaler", "--nodes=3:2:default.pool"], "MIN:MAX"),
        (&["--controllers=autoscaler", "--namespace=default"], "serve one too"),
        (
            &["--controllers=gardener,autoscaler", "--namespace=default", "--status-namespace=default"],
            "may not list configmaps",
        ),
    ] {
        let complaint =
            world.machinist(&[&["run", "--kubeconfig=manager.kubeconfig"], flags].concat()).await.unwrap_err();
        assert!(complaint.contains(said), "{complaint}");
    }
}

#[tokio::test]
async fn a_providers_group_counts_only_if_its_cluster_is_the_target() {
    let group = "infrastructure.cluster.x-k8s.io";
    let contract = json!({"cluster.x-k8s.io/v1beta1": "v1"});
    let crds = [("BoxMachineTemplate", group), ("BoxMachine", group)]
        .map(|(kind, group)| open_crd(group, kind, &["v1"], contract.clone()));
    let mut world = World::for_groups(Api::ClusterApi, "").await;
    world.sandbox.install_crds(&crds.concat()).await.unwrap();
    let other = World::plain("").await;
    let reference = json!({"apiVersion": format!("{group}/v1"), "kind": "BoxMachineTemplate", "name": "box"});
    world
        .create(
            reference
                .clone()
                .with(json!({"name": null, "metadata": {"name": "box"}, "spec": {"template": {"spec": {}}}})),
        )
        .await;
    let status = json!({"capacity": {"cpu": "8", "memory": "8Gi"}, "nodeInfo": {"architecture": "arm64"}});
    world.patch("BoxMachineTemplate", "box", json!({"status": status})).await;
    for (cluster, home) in [("here", &world), ("there", &other)] {
        let machine =
            json!({"clusterName": cluster, "infrastructureRef": reference, "bootstrap": {"dataSecretName": "none"}});
        let spec = json!({"clusterName": cluster, "template": {"spec": machine}});
        let group = world.group(cluster, "a", [0, 0, 3]).with(json!({"spec": spec}));
        world
            .create_all([object("Cluster", cluster, json!({})), home.kubeconfig_secret(cluster, "admin").await, group])
            .await;
    }
    world.start_manager(&[]).await;
    world.until_object("MachineDeployment", "there", |there| there["status"]["phase"] == "Running").await;
    world.create_unschedulable(replica("web", "7", json!({"nodeSelector": {"kubernetes.io/arch": "arm64"}}))).await;
    let status = world.until_group("here", json!({"health": {"cloudProviderTarget": 1}})).await;
    assert_eq!(status["nodeGroups"].as_array().unwrap().len(), 1);
}
