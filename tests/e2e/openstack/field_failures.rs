//! What went wrong for users of other OpenStack controllers.

use serde_json::{Value, json};

use crate::harness::objects::{condition, machine, name, pool, says};
use crate::harness::openstack::Stack;
use crate::harness::openstack::gateway::Fault;
use crate::harness::openstack::objects::server_id;
use crate::harness::openstack::rig::Tenant;
use crate::harness::until;

const CREATE: &str = "POST /nova/v2.1/servers";

/// Creates a flavor that fits no host. Returns its name, and the path whose deletion makes it fit.
async fn unplaceable(tenant: &Tenant) -> (String, String) {
    let flavor = format!("rare-{}", tenant.name);
    let id = Tenant::make_flavor(&flavor, json!({"resources:VGPU": "1"})).await;
    (flavor, format!("nova/flavors/{id}/os-extra_specs/resources:VGPU"))
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn f7_a_failed_server_is_gone_before_the_next_is_asked_for() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    let (flavor, obstacle) = unplaceable(tenant).await;
    tenant.set_quotas(json!({"instances": 1})).await;
    world.create_all([stack.class("a", json!({"flavorName": flavor})).await, machine("one", "a")]).await;
    until("it has tried three times", async || gateway.log(CREATE).len() >= 3).await;
    Tenant::admin().delete(&obstacle).await;
    world.until_phase("one", "Running").await;
    assert!(gateway.log(CREATE).iter().all(|create| create.status == 202), "a failed server used up the quota");
    world.delete("Machine", "one").await;
    world.until_gone("Machine", "one").await;

    // A Machine that never learned its server's ID still owns that server.
    gateway.once(CREATE, Fault::Dropped);
    for _ in 0..99 {
        gateway.once("PUT /neutron", Fault::Refused(503));
    }
    world.create(machine("two", "a")).await;
    until("it has a server", async || tenant.list("servers").await.len() == 1).await;
    assert!(world.get("Machine", "two").await["spec"]["providerID"].is_null());
    world.delete("Machine", "two").await;
    world.until_gone("Machine", "two").await;
    assert_eq!(tenant.inventory().await, ["networks nodes", "subnets nodes"]);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn f8_ports_and_volumes_do_not_pile_up_while_there_is_no_valid_host() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    let class =
        stack.class("a", json!({"flavorName": "too-big", "rootDiskSize": 10, "rootDiskType": "__DEFAULT__"})).await;
    tenant.set_quotas(json!({"cores": -1})).await;
    world.create_all([class, pool(1, 1, 0)]).await;
    let pool = world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), "No valid host was found")).await;
    let failed = &pool["status"]["failedMachines"][0];
    assert_eq!(failed["lastOperation"]["errorCode"], "ResourceExhausted");

    let waiting = world.get("Machine", failed["name"].as_str().unwrap()).await;
    let tries = gateway.log(CREATE).len();
    until("it has tried twice more", async || gateway.log(CREATE).len() >= tries + 2).await;
    assert_eq!([gateway.log("POST /neutron/v2.0/ports").len(), gateway.log("POST /cinder").len()], [1, 1]);
    assert_eq!(world.get("Machine", &name(&waiting)).await["status"], waiting["status"], "the status flaps");

    world.delete("MachineDeployment", "pool").await;
    world.until_gone("MachineDeployment", "pool").await;
    assert_eq!(tenant.inventory().await, ["networks nodes", "subnets nodes"]);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn f9_exhausted_quota_is_shown_keeps_the_old_machines_and_passes() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    tenant.set_quotas(json!({"instances": 2})).await;
    world
        .create_all([
            stack.class("a", json!({})).await,
            stack.class("b", json!({"imageName": "node-image-2"})).await,
            pool(2, 1, 0),
        ])
        .await;
    world.until_rolled_out().await;
    let old: Vec<Value> = world.list("Machine").await;

    world.roll_to("b").await;
    let said = "Quota exceeded for instances: Requested 1, but already used 2 of 2 instances";
    let pool = world.until_pool(|pool| says(&condition(pool, "ReplicaFailure"), said)).await;
    let surge = world.until_last_operation(pool["status"]["failedMachines"][0]["name"].as_str().unwrap(), said).await;
    assert_eq!(surge["status"]["lastOperation"]["errorCode"], "ResourceExhausted");
    let refusals = || gateway.log(CREATE).into_iter().filter(|create| create.status == 403).collect::<Vec<_>>();
    until("it has been refused six times", async || refusals().len() >= 6).await;
    // Without backoff, six tries would take a second or two. A busy host can only make them take longer.
    assert!(refusals()[5].at - refusals()[0].at >= std::time::Duration::from_millis(3500));
    assert_eq!(world.get("Machine", &name(&surge)).await["status"], surge["status"], "the status flaps");
    assert_eq!(gateway.log("DELETE").len(), 0);

    tenant.set_quotas(json!({"instances": 3})).await;
    assert!(condition(&world.until_rolled_out().await, "ReplicaFailure").is_null());
    assert!(world.list("Machine").await.iter().all(|new| old.iter().all(|old| server_id(old) != server_id(new))));
    assert_eq!(tenant.list("ports").await.len(), 2);
}
