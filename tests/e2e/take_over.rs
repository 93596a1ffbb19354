//! Standing in for machine-controller-manager, with Gardener's roles. `tests/takeover/` holds objects as its v0.52.0
//! left them.

use std::collections::HashMap;

use machinist::api::crds::Api;
use machinist::sandbox::Process;
use serde_json::{Value, json};

use crate::harness::monitor::Monitor;
use crate::harness::objects::{Merge, class, condition, is_deleted, name, says};
use crate::harness::{World, until};

const LEASES: [&str; 2] = ["machine-controller-manager", "machine-controller"];

async fn with_gardeners_roles(crds: &str) -> World {
    let mut world = World::plain(crds).await;
    let rule = |group: &str, resources: &str, verbs: &str| json!({"apiGroups": [group], "resources": resources.split(' ').collect::<Vec<_>>(), "verbs": verbs.split(' ').collect::<Vec<_>>()});
    let kinds = "machineclasses machinedeployments machinesets machines machinedeployments/status machinesets/status machines/status";
    let control = json!([
        rule("machine.sapcloud.io", kinds, "*"),
        // An admission plugin of the sandbox needs this rule, and would need it of upstream's manager too.
        rule("machine.sapcloud.io", "machinedeployments/finalizers machinesets/finalizers", "update"),
        rule("", "secrets events", "*"),
        rule("coordination.k8s.io", "leases", "create"),
        rule("coordination.k8s.io", "leases", "get watch update").with(json!({"resourceNames": LEASES})),
    ]);
    let target = json!([
        rule("", "nodes nodes/status pods persistentvolumes persistentvolumeclaims", "*"),
        rule("", "pods/eviction", "create"),
        rule("policy", "poddisruptionbudgets", "list watch"),
        rule("storage.k8s.io", "volumeattachments", "get list watch delete"),
    ]);
    let tokens = json!([rule("", "secrets", "create get list delete")]);
    world.kubectl("create serviceaccount machinist").await;
    for (kind, namespace, rules) in
        [("Role", "default", control), ("Role", "kube-system", tokens), ("ClusterRole", "default", target)]
    {
        let metadata = json!({"name": "mcm", "namespace": namespace});
        world.create(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind, "metadata": metadata, "rules": rules})).await;
        let kind = kind.to_lowercase();
        world
            .kubectl(&format!(
                "create {kind}binding mcm -n {namespace} --{kind}=mcm --serviceaccount=default:machinist"
            ))
            .await;
    }
    world.issue_token().await;
    let question = ["auth", "can-i", "list", "nodes", "--as=system:serviceaccount:default:machinist"];
    until("the roles are in force", async || world.sandbox.kubectl(&question, "").await.is_ok()).await;
    world.start_cloud(&[]).await;
    world
}

/// Starts the manager with the arguments that Gardener gives to both of upstream's containers.
async fn take_over(world: &World, flags: &str, ready: &str) -> Process {
    let (address, port) = world.endpoint.split_once(':').unwrap();
    let command = format!(
        "run --take-over --driver=memory={cloud} --driver=sim={cloud} {flags} --address={address} \
         --control-kubeconfig=manager.kubeconfig --machine-safety-overshooting-period=1m --namespace=default --port={port} \
         --safety-up=2 --safety-down=1 --target-kubeconfig=manager.kubeconfig --concurrent-syncs=30 --kube-api-qps=150 --v=3 \
         --control-kubeconfig=manager.kubeconfig --machine-creation-timeout=20m --machine-drain-timeout=2h --namespace=default \
         --machine-safety-apiserver-statuscheck-timeout=30s --machine-safety-orphan-vms-period=30m --logtostderr -v 3",
        cloud = world.cloud_address,
    );
    world.start("manager", &command.split_whitespace().collect::<Vec<_>>(), ready).await
}

async fn load(world: &World, file: &str) {
    let path = format!("{}/tests/takeover/{file}", env!("CARGO_MANIFEST_DIR"));
    let objects: Vec<Value> = serde_saphyr::from_multiple(&std::fs::read_to_string(path).unwrap()).unwrap();
    let mut uids = HashMap::new();
    for mut object in objects {
        let kind = object["kind"].as_str().unwrap().to_owned();
        let name = name(&object);
        let deleted = is_deleted(&object);
        if kind == "Node" {
            world.until_object("Node", &name, Value::is_object).await;
            let [labels, annotations] = ["labels", "annotations"].map(|part| object["metadata"][part].take());
            let marks = json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": {"taints": object["spec"]["taints"]}});
            world.patch("Node", &name, marks).await;
            continue;
        }
        if kind == "Machine" {
            object["spec"]["providerID"] = world.sim_vm("create", &name).await["providerID"].take();
        }
        if let Some(uid) = object.pointer_mut("/metadata/ownerReferences/0/uid") {
            *uid = Value::clone(&uids[&*uid]);
        }
        let uid = object["metadata"]["uid"].clone();
        let status = object["status"].clone();
        let unset = json!({"uid": null, "resourceVersion": null, "deletionTimestamp": null, "deletionGracePeriodSeconds": null});
        uids.insert(uid, world.create(object.with(json!({"metadata": unset}))).await["metadata"]["uid"].take());
        if !status.is_null() {
            world.patch(&kind, &name, json!({"status": status})).await;
        }
        if deleted {
            world.delete(&kind, &name).await;
        }
    }
}

pub async fn a_fleet_at_rest_stays_as_it_is(crds: &str) {
    let world = with_gardeners_roles(crds).await;
    load(&world, "at-rest.yaml").await;
    let fleet = async || {
        let specs = async |kind| {
            world.list(kind).await.iter().map(|each| (name(each), each["spec"].clone())).collect::<Vec<_>>()
        };
        (world.vms().await, specs("MachineSet").await, specs("Machine").await)
    };
    let before = fleet().await;
    let manager = take_over(&world, "--mcm-metrics --orphan-min-age=0", "leading").await;
    for (machine, _) in &before.2 {
        world
            .until_object("Machine", machine, |machine| says(&machine["metadata"]["annotations"], "installation"))
            .await;
    }
    // The Nodes have only just become Ready, and Gardener asks for 500 s.
    let has_waited = |pool: &Value| pool["status"]["readyReplicas"] == 4 && pool["status"]["availableReplicas"] == 0;
    let pool = world.until_object("MachineDeployment", "pool-z1", has_waited).await;
    assert!(condition(&pool, "ClassEdited").is_null());
    assert_eq!(fleet().await, before);
    assert!(manager.log().contains("--concurrent-syncs has no meaning here"));

    let metrics = world.until_metric("mcm_machine_items_total 4").await;
    for line in [
        "mcm_machine_stale_machines_total 0",
        "mcm_machine_set_items_total 2",
        "mcm_machine_deployment_info_spec_min_ready_seconds{name=\"pool-z1\",namespace=\"default\"} 500",
        &format!("mcm_machine_current_status_phase{{name=\"{}\",namespace=\"default\"}} 1", before.2[0].0),
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }

    world.create(class("a", json!({}))).await;
    world.let_the_manager_work().await;
    world.until_metric("mcm_machine_join_duration_seconds{namespace=\"default\"").await;
    world.until_metric("mcm_machine_drain_duration_seconds{").await;
    let (vms, sets, machines) = fleet().await;
    assert_eq!((vms[..4].to_vec(), sets, machines), before);
}

pub async fn a_rollout_is_finished_within_its_bounds(crds: &str) {
    let world = with_gardeners_roles(crds).await;
    load(&world, "mid-rollout.yaml").await;
    let sets = world.names("MachineSet").await;
    let monitor = Monitor::start(&world).await;
    let _manager = take_over(&world, "--ignore-min-ready-seconds", "leading").await;
    let is_complete = |pool: &Value| condition(pool, "Progressing")["reason"] == "NewMachineSetAvailable";
    world.until_object("MachineDeployment", "pool-z1", is_complete).await;
    monitor.assert_bounds(&world, 5, 4).await;
    assert_eq!((world.vms().await.len(), world.live_vms().await, world.names("MachineSet").await), (7, 4, sets));

    // Upstream's manager relies on these fields, should it be brought back.
    for machine in world.list("Machine").await {
        let metadata = &machine["metadata"];
        assert_eq!(metadata["labels"]["node"], metadata["name"]);
        assert_eq!(metadata["ownerReferences"][0]["name"], "pool-z1-55795");
        assert_eq!(metadata["finalizers"], json!(["machine.sapcloud.io/machine-controller-manager"]));
        assert_eq!(machine["status"]["currentStatus"]["phase"], "Running");
        world.until_object("Node", &name(&machine), |node| !says(&node["metadata"]["annotations"], "scale-down")).await;
    }
}

#[tokio::test]
async fn a_fleet_is_taken_over_on_our_own_crds_too() {
    a_rollout_is_finished_within_its_bounds(&Api::Gardener.manifests()).await;
}

#[tokio::test]
async fn it_acts_only_with_both_leases_and_takes_neither_alone() {
    let world = with_gardeners_roles(&Api::Gardener.manifests()).await;
    let theirs = json!({"holderIdentity": "upstream", "leaseDurationSeconds": 3600});
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": LEASES[1]}, "spec": theirs});
    world.create(lease).await;
    world.sim_vm("create", "stranger").await;
    world.until_object("Node", "stranger", Value::is_object).await;
    world
        .patch("Node", "stranger", json!({"metadata": {"finalizers": ["node.machine.sapcloud.io/machine-controller"]}}))
        .await;

    let cloud = format!("--driver=sim={}", world.cloud_address);
    let flags = "--take-over --namespace=default --leader-elect=false";
    let command = format!("run --kubeconfig=manager.kubeconfig {cloud} {flags} --machine-creation-timeout=1ms");
    let mut manager = world.start("manager", &command.split(' ').collect::<Vec<_>>(), "upstream holds the Lease").await;
    assert!(world.get("Lease", LEASES[0]).await.is_null() && world.manager_writes().is_empty());

    world.patch("Lease", LEASES[1], json!({"spec": {"holderIdentity": ""}})).await;
    let node = world
        .until_object("Node", "stranger", |node| says(&node["metadata"]["annotations"], "not-managed-by-mcm"))
        .await;
    assert!(node["metadata"]["finalizers"].is_null());
    let holder = async |lease| world.get("Lease", lease).await["spec"]["holderIdentity"].take();
    assert_eq!(holder(LEASES[0]).await, holder(LEASES[1]).await);

    world.patch("Lease", LEASES[1], json!({"spec": theirs})).await;
    until("it has stopped", async || manager.ensure_alive().is_err()).await;
    assert!(manager.log().contains("another manager holds the Lease default/machine-controller\n"));

    for (arguments, words) in [("", "--namespace"), ("--namespace=a,b", "exactly one --namespace")] {
        let command = format!("run --kubeconfig=manager.kubeconfig --take-over {arguments}");
        let error = world.machinist(&command.split_whitespace().collect::<Vec<_>>()).await.unwrap_err();
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn the_chart_can_take_over() {
    let mut world = World::plain(&Api::Gardener.manifests()).await;
    world.configure("takeOver=true").await;
    world.start_manager(&[]).await;
    assert_eq!(world.names("Lease").await, [LEASES[1], LEASES[0]]);
}
