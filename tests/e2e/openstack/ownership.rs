//! What is not ours is never changed.

use serde_json::{Value, json};

use crate::harness::objects::{Merge, condition, is_deleted, machine, name, pool, says};
use crate::harness::openstack::Stack;
use crate::harness::openstack::objects::{PUBLIC_KEY, infrastructure, server_id, worker};
use crate::harness::openstack::rig::{KINDS, Tenant, id};
use crate::harness::until;

/// Returns every resource in the project, with each field in which a change would show.
async fn snapshot(tenant: &Tenant) -> Vec<Value> {
    let mut all = Vec::new();
    for kind in KINDS {
        all.extend(tenant.list(kind).await);
    }
    let fields = ["id", "name", "status", "revision_number", "updated", "metadata", "fingerprint"];
    all.iter().map(|item| fields.iter().map(|field| item[field].clone()).collect()).collect()
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_second_installation_with_the_same_manifests_changes_nothing_of_the_first() {
    let tenant = Tenant::new().await;
    let pool = json!({"zones": ["zone-a"], "minimum": 1, "maximum": 1, "providerConfig": {"serverGroup": {"policy": "soft-anti-affinity"}}});
    let install = async || {
        let stack = Stack::with(tenant.clone(), &[]).await;
        let class = stack.class("a", json!({"rootDiskSize": 10, "rootDiskType": "__DEFAULT__"})).await;
        stack
            .world
            .create_all([infrastructure(), worker(std::slice::from_ref(&pool)), class, machine("same-name", "a")])
            .await;
        stack.world.until_succeeded("Worker", "pools").await;
        let machine = stack.world.until_phase("same-name", "Running").await;
        (stack, machine)
    };
    let (first, theirs) = install().await;
    let before = snapshot(&tenant).await;
    let (Stack { world, .. }, ours) = &install().await;
    assert_ne!(server_id(&theirs), server_id(ours));
    assert_eq!(tenant.list("keypairs").await.len(), 2);

    // A copy of the first installation's objects changes nothing either, even with their status.
    world.create(machine("copy", "a").with(json!({"spec": theirs["spec"]}))).await;
    world.until_last_operation("copy", "another installation").await;
    world.delete("Machine", "copy").await;
    let state = first.world.get("Infrastructure", "nodes").await["status"]["state"].take();
    world.patch("Infrastructure", "nodes", json!({"status": {"state": state}})).await;
    world
        .patch(
            "Infrastructure",
            "nodes",
            json!({"metadata": {"annotations": {"gardener.cloud/operation": "reconcile"}}}),
        )
        .await;
    world.until_error("Infrastructure", "nodes", "--installation", "ERR_CONFIGURATION_PROBLEM").await;

    let to_delete = [("Worker", "pools"), ("Machine", "same-name"), ("Infrastructure", "nodes")];
    for (kind, name) in to_delete {
        world.delete(kind, name).await;
        world.until_gone(kind, name).await;
    }
    assert_eq!(snapshot(&tenant).await, before);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn things_with_our_names_and_upstreams_marks_are_left_alone() {
    let stack = Stack::new().await;
    let Stack { world, tenant, .. } = &stack;
    let class = stack.class("a", json!({})).await;
    let (network, _) = tenant.network().await;
    tenant.make_network("default", "10.250.0.0/19").await;
    tenant.create("neutron/routers", "router", json!({"name": "default"})).await;
    tenant.create("neutron/ports", "port", json!({"name": "one", "network_id": network})).await;
    tenant.create("nova/os-keypairs", "keypair", json!({"name": "default", "public_key": PUBLIC_KEY})).await;
    let server = json!({
        "name": "one",
        "networks": [{"uuid": network}],
        "metadata": class["providerSpec"]["spec"]["tags"],
        "imageRef": id(&tenant.get("glance/images?name=node-image").await["images"][0]),
    });
    let flavor = Tenant::make_flavor(&format!("plain-{}", tenant.name), json!({})).await;
    let theirs = id(&tenant.create("nova/servers", "server", server.with(json!({"flavorRef": flavor}))).await);
    until("it is built", async || tenant.list("servers").await[0]["status"] == "ACTIVE").await;
    let before = snapshot(tenant).await;

    let claimant =
        machine("claimant", "a").with(json!({"spec": {"providerID": format!("openstack:///RegionOne/{theirs}")}}));
    world.create_all([infrastructure(), class, machine("one", "a"), claimant]).await;
    assert_ne!(server_id(&world.until_phase("one", "Running").await), theirs);
    world.until_succeeded("Infrastructure", "nodes").await;
    world.until_last_operation("claimant", "belongs to someone else").await;
    for (kind, name) in [("Machine", "claimant"), ("Machine", "one"), ("Infrastructure", "nodes")] {
        world.delete(kind, name).await;
    }
    world.until_gone("Machine", "one").await;
    world.until_gone("Infrastructure", "nodes").await;
    assert_eq!(condition(&world.until_phase("claimant", "Terminating").await, "Held")["reason"], "ForeignVM");
    assert_eq!(snapshot(tenant).await, before);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn credentials_for_another_project_delete_and_replace_nothing() {
    let stack = Stack::new().await;
    let elsewhere = Tenant::new().await;
    let Stack { world, tenant, gateway } = &stack;
    // Both projects have a network of this name.
    elsewhere.network().await;
    let by_name =
        json!({"providerSpec": {"spec": {"networkID": null, "subnetIDs": null, "networks": [{"name": "nodes"}]}}});
    let a = stack.class("a", json!({})).await;
    let b = stack.class("b", json!({})).await.with(by_name);
    world.create_all([a, b, pool(2, 1, 1), infrastructure()]).await;
    world.until_rolled_out().await;
    world.until_succeeded("Infrastructure", "nodes").await;
    let machines = world.list("Machine").await;
    let writes = gateway.writes();

    world.patch("Secret", "cloudprovider", json!({"stringData": elsewhere.credentials()})).await;
    let said = format!(
        "the credentials are for project {}, and what was made with them is in project {}",
        elsewhere.project, tenant.project
    );
    world.until_error("Infrastructure", "nodes", &said, "ERR_INFRA_UNAUTHORIZED").await;
    world.delete("Infrastructure", "nodes").await;
    // With the Node gone too, only the check of the project keeps the Machine from being removed while its server
    // lives.
    let to_delete = name(&machines[0]);
    world.delete("Node", &to_delete).await;
    world.delete("Machine", &to_delete).await;
    world.roll_to("b").await;
    assert_eq!(condition(&world.until_last_operation(&to_delete, &said).await, "Held")["reason"], "NotAuthorised");
    world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), &said)).await;
    world
        .until_object("Infrastructure", "nodes", |object| {
            says(&object["status"]["lastOperation"], "Delete") && says(&object["status"]["lastOperation"], &said)
        })
        .await;
    assert!(!is_deleted(&world.get("Machine", &name(&machines[1])).await));
    assert_eq!(gateway.writes(), writes);

    world.patch("Secret", "cloudprovider", json!({"stringData": tenant.credentials()})).await;
    world.until_gone("Infrastructure", "nodes").await;
    world.until_rolled_out().await;
    assert_eq!((tenant.list("servers").await.len(), elsewhere.list("servers").await.len()), (2, 0));
}
