//! Applying manifests, as people and their tools do.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::World;
use crate::harness::cluster_api::{deployment, machine};
use crate::harness::objects::{Merge, secret};
use crate::harness::tap::Tap;

#[tokio::test]
async fn the_example_runs_and_kubectl_scales_prints_and_deletes() {
    let world = World::of(Api::ClusterApi).await;
    let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");
    world.kubectl(&format!("apply --filename={examples}/classes.yaml --filename={examples}/cluster-api")).await;
    world.kubectl("wait --for=condition=Available md/workers --timeout=120s").await;
    world.kubectl("scale md workers --replicas=2").await;
    world.kubectl("wait --for=jsonpath={.status.replicas}=2 md/workers --timeout=120s").await;
    world.until_object("MachineHealthCheck", "workers", |check| check["status"]["expectedMachines"] == 2).await;
    let table = world.kubectl("get md").await;
    let rows: Vec<Vec<&str>> = table.lines().map(|line| line.split_whitespace().collect()).collect();
    assert_eq!(
        rows[0].join(" "),
        "NAME CLUSTER AVAILABLE DESIRED CURRENT READY AVAILABLE UP-TO-DATE PHASE AGE VERSION"
    );
    assert_eq!(rows[1][..9].join(" "), "workers main True 2 2 2 2 2 Running");
    assert_eq!(world.kubectl("get cluster-api --output=name").await.lines().count(), 5);
    assert_eq!(world.kubectl("get ms,ma,mhc --output=name").await.lines().count(), 4);

    world.kubectl("delete md workers --timeout=120s").await;
    assert_eq!(world.live_vms().await, 0);
    for kind in ["MachineSet", "Machine", "Node"] {
        assert_eq!(world.names(kind).await, [""; 0]);
    }
}

#[tokio::test]
async fn defaults_are_written_back_and_a_repeated_apply_changes_nothing() {
    let world = World::of(Api::ClusterApi).await;
    let selectors = [json!({}), json!({"matchLabels": null}), json!({"matchLabels": {"pool": "x"}})];
    for (index, (selector, mode)) in
        selectors.iter().flat_map(|selector| [(selector, true), (selector, false)]).enumerate()
    {
        let own = format!("pool-{index}");
        let labels = json!({"metadata": {"labels": {"pool": "x", "own": own}}});
        let mut manifest = deployment(&own, 0).with(json!({"spec": {"replicas": null, "template": labels}}));
        manifest["spec"]["selector"] = selector.clone();
        let arguments = ["apply", &format!("--server-side={mode}"), "--filename=-"];
        world.sandbox.kubectl(&arguments, &manifest.to_string()).await.unwrap();
        let settled = |pool: &Value| {
            pool["status"]["observedGeneration"] == pool["metadata"]["generation"]
                && pool["status"]["readyReplicas"] == 1
        };
        let spec = world.until_object("MachineDeployment", &own, settled).await["spec"].take();
        assert_eq!([&spec["replicas"], &spec["revisionHistoryLimit"], &spec["progressDeadlineSeconds"]], [1, 1, 600]);
        assert_eq!(
            spec["strategy"],
            json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}})
        );
        let key = if index < 4 { json!({"cluster.x-k8s.io/deployment-name": own}) } else { json!({"pool": "x"}) };
        assert_eq!(
            spec["selector"],
            json!({"matchLabels": key.with(json!({"cluster.x-k8s.io/cluster-name": "main"}))})
        );

        world.sandbox.kubectl(&arguments, &manifest.to_string()).await.unwrap();
        // A client-side apply sends its null again, and the selector is filled in again.
        let is_erased = !mode && index == 3;
        let again = if is_erased {
            world.until_object("MachineDeployment", &own, settled).await
        } else {
            world.get("MachineDeployment", &own).await
        };
        assert_eq!(again["spec"], spec, "{manifest} {mode}");
    }
    world.let_the_manager_work().await;
    assert_eq!((world.list("MachineSet").await.len(), world.vms().await.len()), (6, 7));
}

#[tokio::test]
async fn bad_manifests_are_refused_or_reported_by_field() {
    let world = World::of(Api::ClusterApi).await;
    world.create(deployment("pool", 1)).await;
    world.until_rolled_out().await;
    let machine = |spec| json!({"template": {"spec": spec}});
    for (spec, said) in [
        (json!({"clusterName": "other"}), "clusterName"),
        (json!({"replicas": -1}), "replicas"),
        (json!({"strategy": {"type": "Recreate"}}), "strategy.type"),
        (json!({"strategy": {"rollingUpdate": {"maxSurge": "many"}}}), "maxSurge"),
        (machine(json!({"version": "1.34"})), "version"),
        (machine(json!({"nodeDrainTimeout": "soon"})), "nodeDrainTimeout"),
    ] {
        let patch = json!({"spec": spec}).to_string();
        let refusal =
            world.sandbox.kubectl(&["patch", "md", "pool", "--type=merge", "--patch", &patch], "").await.unwrap_err();
        assert!(refusal.to_string().replace(&patch, "").contains(said), "{refusal}");
    }
    for (index, (spec, said)) in [
        (json!({"selector": {"matchLabels": {"a": "b"}}}), "selector"),
        (json!({"selector": {"matchLabels": {"cluster.x-k8s.io/deployment-name": "pool"}}}), "must be bad-1"),
        (json!({"machineNamingStrategy": {"template": "{{ .random }}_"}}), "machineNamingStrategy"),
        (machine(json!({"infrastructureRef": {"namespace": "other"}})), "infrastructureRef.namespace"),
        (
            machine(json!({"infrastructureRef": {"apiVersion": "v1", "kind": "PodTemplate"}})),
            "infrastructureRef.apiVersion",
        ),
        (machine(json!({"bootstrap": {"dataSecretName": "absent"}})), "Secret default/absent"),
    ]
    .into_iter()
    .enumerate()
    {
        let own = format!("bad-{index}");
        world.create(deployment(&own, 1).with(json!({"spec": spec}))).await;
        world.until_condition("MachineDeployment", &own, "ReplicaFailure", said).await;
    }
    assert_eq!((world.list("MachineSet").await.len(), world.vms().await.len()), (1, 1));
}

#[tokio::test]
async fn a_machine_gets_its_zone_user_data_and_node_template() {
    let world = World::of(Api::ClusterApi).await;
    let tap = Tap::start(&world).await;
    world.create_classes([tap.class("tapped", json!({"zone": "zone-a"}))]).await;
    let labelled = |value| json!({"template": {"spec": {"nodeTemplate": {"metadata": {"labels": {"tier": value}}}}}});
    world.patch("MachineTemplate", "tapped", labelled("gold")).await;
    let spec =
        json!({"spec": {"failureDomain": "zone-c", "version": "1.34.0", "bootstrap": {"dataSecretName": "boot"}}});
    world
        .create_all([secret("boot", json!({"value": "join <<MACHINE_NAME>>"})), machine("one", "tapped").with(spec)])
        .await;
    let running = world.until_phase("one", "Running").await;
    assert_eq!([&running["spec"]["version"], &running["status"]["nodeRef"]["name"]], ["v1.34.0", "one"]);
    assert_eq!(tap.user_data_of("one").unwrap(), "join one");
    let node = world.until_object("Node", "one", |node| node["metadata"]["labels"]["tier"] == "gold").await;
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], "zone-c");
    world.patch("MachineTemplate", "tapped", labelled("silver")).await;
    world.until_object("Node", "one", |node| node["metadata"]["labels"]["tier"] == "silver").await;

    // The VM is deleted all the same when its template has gone first.
    world.delete("MachineTemplate", "tapped").await;
    world.delete("Machine", "one").await;
    world.until_gone("Machine", "one").await;
    assert_eq!(world.live_vms().await, 0);
}
