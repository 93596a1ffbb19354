//! Each test makes a plan, applies the change, and compares the result with the plan.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::{assert_viewer_only_read, create_viewer, normalize, run_as_viewer, run_as_viewer_json, write_edit};
use crate::harness::autoscaler::replica;
use crate::harness::cluster_api::for_both_apis;
use crate::harness::objects::{Merge, budget, class, says};
use crate::harness::provisioner::{provisioner, workload};
use crate::harness::{World, until};

for_both_apis!(a_rollout_goes_as_it_was_planned);

/// Returns the instance types of the VMs that the plan would create, and the names of the VMs that it would delete.
fn planned_vms(plan: &Value) -> (Vec<String>, Vec<String>) {
    let all = |field: &'static str| {
        plan["changes"].as_array().unwrap().iter().flat_map(move |change| change[field].as_array().unwrap())
    };
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut made: Vec<_> = all("newMachines")
        .flat_map(|new| (0..new["count"].as_u64().unwrap()).map(|_| text(&new["instanceType"])))
        .collect();
    let mut gone: Vec<_> = all("replaced").chain(all("removed")).map(text).collect();
    made.sort();
    gone.sort();
    (made, gone)
}

/// Asserts that the cloud has created and deleted the planned VMs. At the time of the plan it had made `before` VMs,
/// and deleted none.
async fn assert_matches_plan(world: &World, plan: &Value, before: usize) {
    let vms = world.vms().await;
    let mut made: Vec<_> = vms[before..].iter().map(|vm| vm.instance_type.clone()).collect();
    let mut gone: Vec<_> = vms.iter().filter(|vm| vm.deleted).map(|vm| vm.name.clone()).collect();
    made.sort();
    gone.sort();
    assert_eq!((made, gone), planned_vms(plan), "{plan}");
    let price: u64 = vms.iter().filter(|vm| !vm.deleted).map(|vm| vm.price_micros).sum();
    assert_eq!(format!("{:.0}", plan["priceAfter"]["perHour"].as_f64().unwrap() * 1e6), price.to_string());
}

async fn a_rollout_goes_as_it_was_planned(api: Api) {
    let mut world = World::of(api).await;
    world.apply(&world.pool(5, 2, 1)).await;
    world.until_rolled_out().await;
    create_viewer(&world, &["a"]).await;
    let nodes = world.names("Node").await;
    world.pin_pod(&nodes[0]).await;
    world.manager = None;
    world.cloud = None;

    assert!(
        run_as_viewer(&world, "plan --detailed-exitcode")
            .await
            .unwrap()
            .starts_with("No machine would change. The price stays at 0.960")
    );
    let dump = world
        .kubectl(&format!(
            "get {} --all-namespaces --output=yaml",
            if api == Api::Gardener { "mcd,mcs,mc,mcc,pods" } else { "md,ms,ma,mcc,pods" }
        ))
        .await;
    world.sandbox.write("dump.yaml", &dump).unwrap();
    assert_eq!(run_as_viewer_json(&world, "plan -f dump.yaml").await["changes"], json!([]));
    write_edit(&world, &[class("a", json!({"instanceType": "m-8"}))]);
    let kept = run_as_viewer_json(&world, "plan -f edit.yaml").await;
    assert!(
        kept["changes"] == json!([])
            && says(&kept["warnings"], "MachineClass a will not roll the 5 machines of deployment/pool"),
        "{kept}"
    );

    let large = class("large", json!({"instanceType": "c-8", "zone": "zone-b"}));
    let mut edit =
        vec![large, world.pool(4, 2, 1).with(json!({"spec": world.of_class("large")})), budget("keep", "guest", 1)];
    if api == Api::ClusterApi {
        edit.push(crate::harness::cluster_api::template("large"));
    }
    write_edit(&world, &edit);
    let plan = run_as_viewer_json(&world, "plan -f edit.yaml").await;
    insta::assert_snapshot!(
        format!("rollout-{}", api.name()),
        normalize(&run_as_viewer(&world, "plan -f edit.yaml --detailed-exitcode").await.unwrap_err())
    );
    assert_viewer_only_read(&world);

    let elsewhere = run_as_viewer_json(&world, "plan -f edit.yaml -n default -- --controllers=openstack").await;
    assert_eq!(elsewhere["changes"], json!([]));

    world.delete("PodDisruptionBudget", "keep").await;
    for object in edit.iter().filter(|object| object["kind"] != "PodDisruptionBudget") {
        world.apply(object).await;
    }
    assert_eq!(planned_vms(&run_as_viewer_json(&world, "plan").await), planned_vms(&plan));
    world.start_cloud(&[]).await;
    world.start_manager(&[]).await;
    world.until_rolled_out().await;
    assert_matches_plan(&world, &plan, 5).await;
}

#[tokio::test]
async fn what_is_easily_overlooked_is_in_the_plan() {
    let mut world = World::full().await;
    world.create(world.pool(1, 1, 0)).await;
    world.until_rolled_out().await;
    world.roll_to("b").await;
    world.until_rolled_out().await;
    world.create(workload("Deployment", "web", "1", json!({}))).await;
    world.until_all_run("web", 1).await;
    create_viewer(&world, &["a", "b"]).await;
    let pool = world.pool(1, 1, 0).with(json!({"spec": world.of_class("b")}));
    let plan = async |objects: &[Value]| {
        write_edit(&world, objects);
        run_as_viewer_json(&world, "plan -f edit.yaml").await
    };

    let rollback = pool.clone().with(json!({"spec": {"rollbackTo": {"revision": 1}}}));
    assert!(says(&plan(&[rollback]).await["changes"][0]["causes"], "class.name: b → a"));

    let labels = json!({"name": "other"});
    let selector = json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}});
    let doubled = plan(&[pool.clone().with(selector)]).await;
    assert!(doubled["changes"][0]["created"] == 1 && says(&doubled["warnings"], "no longer matches 1 of"), "{doubled}");

    // The new pod fits only the new machine, and the old one is drained all the same.
    let large = class("large", json!({"instanceType": "m-32"}));
    let rolled = pool.with(json!({"spec": world.of_class("large")}));
    let both = plan(&[large, rolled, workload("Deployment", "web", "9", json!({})), budget("keep", "web", 1)]).await;
    assert!(both["unplaced"] == json!([]) && says(&both["changes"][0]["blockers"], "default/keep"), "{both}");

    world.start_manager(&["--target-kubeconfig=manager.kubeconfig"]).await;
    world.until_object("ConfigMap", "machinist-class-a", |map| says(map, "--target-kubeconfig=another")).await;
    world.manager = None;
    world.edit_pool(json!({"replicas": 2})).await;
    assert_eq!(run_as_viewer_json(&world, "plan -n kube-public").await["changes"], json!([]));
    world.kubectl("delete clusterrolebinding viewer").await;
    world.kubectl("create rolebinding viewer --clusterrole=viewer --serviceaccount=default:viewer").await;
    let asks = ["auth", "can-i", "list", "pods", "--all-namespaces", "--as", super::VIEWER];
    until("the viewer has one namespace", async || world.sandbox.kubectl(&asks, "").await.is_err()).await;
    let confined = run_as_viewer(&world, "plan --detailed-exitcode").await.unwrap_err();
    for said in ["are in another cluster", "may not list of karpenter.sh", "1 to create"] {
        assert!(confined.contains(said), "{confined}");
    }
}

#[tokio::test]
async fn a_burst_brings_the_machines_that_were_planned() {
    let mut world = World::for_groups(Api::Gardener, &Api::Provisioner.manifests()).await;
    world.create(world.group("pool", "a", [1, 1, 3])).await;
    world.start_manager(&["--batch-idle-duration=3s", "--batch-max-duration=1m"]).await;
    world.until_rolled_out().await;
    world.api = Api::Provisioner;
    world.create(provisioner("rest", json!({}))).await;
    create_viewer(&world, &["a"]).await;
    let replicas = |workload: Value, replicas: u32| workload.with(json!({"spec": {"replicas": replicas}}));
    let edit = [
        replicas(workload("Deployment", "web", "1900m", json!({})), 9),
        replicas(workload("Deployment", "huge", "999", json!({})), 2),
    ];
    write_edit(&world, &edit);
    let plan = run_as_viewer_json(&world, "plan -f edit.yaml").await;
    insta::assert_snapshot!("burst", normalize(&run_as_viewer(&world, "plan -f edit.yaml").await.unwrap()));

    // The plan assumes that all pods arrive at once, and that no Node is up before the last machine is requested.
    world.manager = None;
    world.patch("MachineClass", "a", json!({"providerSpec": {"bootTime": "10s"}})).await;
    world.sandbox.start_controllers().await.unwrap();
    world.create_all(edit).await;
    until("kube-scheduler has tried every pod", async || {
        world.list("Pod").await.iter().filter(|pod| says(&pod["status"], "PodScheduled")).count() == 11
    })
    .await;
    world.start_manager(&[]).await;
    world.until_all_run("web", 9).await;
    assert_matches_plan(&world, &plan, 1).await;
    assert_eq!(run_as_viewer_json(&world, "plan -f edit.yaml").await["changes"], json!([]));
    assert_viewer_only_read(&world);
}

#[tokio::test]
async fn a_provisioners_edit_replaces_the_machines_that_were_planned() {
    let world = World::provisioning(json!({}), &[]).await;
    let sized = |size: &str| {
        provisioner(
            "general",
            json!({"requirements": [{"key": "node.kubernetes.io/instance-type", "operator": "In", "values": [size]}]}),
        )
    };
    world.apply(&sized("c-4")).await;
    world.create(workload("Deployment", "web", "3", json!({})).with(json!({"spec": {"replicas": 2}}))).await;
    world.until_all_run("web", 2).await;
    create_viewer(&world, &["a"]).await;
    for machine in world.names("Machine").await {
        world.until_condition("Machine", &machine, "Ready", "True").await;
        world.until_object("Node", &machine, |node| !says(&node["spec"], "reserved")).await;
    }
    let rollout = async |verb: &str| {
        world.machinist(&["rollout", verb, "provisioner/general", "--kubeconfig=admin.kubeconfig"]).await
    };

    write_edit(&world, &[sized("m-4"), replica("ignored", "1", json!({}))]);
    let plan = run_as_viewer_json(&world, "plan -f edit.yaml").await;
    insta::assert_snapshot!("drift", normalize(&run_as_viewer(&world, "plan -f edit.yaml").await.unwrap()));
    assert_eq!(rollout("pause").await.unwrap(), "provisioner/general paused\n");
    world.apply(&sized("m-4")).await;
    assert!(says(
        &run_as_viewer_json(&world, "plan").await["warnings"],
        "2 of its drifted machines would stay for now. Provisioner general is paused"
    ));
    assert!(says(&run_as_viewer_json(&world, "explain provisioner general").await["reasons"], "is paused"));
    assert!(rollout("history").await.unwrap_err().contains("has no revisions"));
    rollout("resume").await.unwrap();
    assert!(rollout("status").await.unwrap().ends_with("provisioner/general successfully rolled out\n"));
    assert_matches_plan(&world, &plan, 2).await;

    rollout("restart").await.unwrap();
    assert!(
        run_as_viewer(&world, "rollout status general --watch=false")
            .await
            .unwrap()
            .contains("of its machines are drifted")
    );
}
