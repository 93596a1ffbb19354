//! Clouds that are not shaped like the rig. Where the rig cannot be changed for one test alone, the gateway answers.

use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use crate::harness::node_pool::node_claim;
use crate::harness::objects::{Merge, machine, says};
use crate::harness::openstack::Stack;
use crate::harness::openstack::gateway::Fault;
use crate::harness::openstack::objects::{example, infrastructure, node_class, server_id, worker};
use crate::harness::openstack::rig::{Tenant, id};
use crate::harness::until;

const CREATE: &str = "POST /nova/v2.1/servers";

async fn error_of(stack: &Stack, machine: &str, words: &str) -> Value {
    stack.world.until_last_operation(machine, words).await["status"]["lastOperation"]["errorCode"].take()
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn an_older_nova_with_strict_tags_builds_servers_and_tells_extra_specs() {
    let Stack { world, tenant, gateway } = &Stack::with_node_classes(&[]).await;
    gateway.be_strict();
    let gpu = format!("gpu-{}", tenant.name);
    Tenant::make_flavor(&gpu, json!({"resources:VGPU": "2"})).await;
    world.create_all([node_class("a", json!({"flavors": ["c1-m2", gpu]})), node_claim("one", json!({}))]).await;
    world.until_condition("NodeClaim", "one", "Ready", "True").await;
    let types = world.get("NodeClass", "a").await["status"]["instanceTypes"].take();
    assert_eq!(types[1]["capacity"]["nvidia.com/gpu"], "2", "{types}");
    assert!(gateway.log("/nova").iter().all(|exchange| ![400, 406].contains(&exchange.status)));
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn port_security_may_be_off_and_an_unbootable_namesake_does_not_count() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    tenant.make_image(json!({"name": "node-image"}), false).await;
    let open = id(&tenant
        .create("neutron/networks", "network", json!({"name": "open", "port_security_enabled": false}))
        .await);
    tenant
        .create("neutron/subnets", "subnet", json!({"network_id": open, "ip_version": 4, "cidr": "10.9.0.0/24"}))
        .await;
    let networks = json!([{"name": "nodes", "podNetwork": true}, {"name": "open", "podNetwork": true}]);
    let spec = json!({"networkID": null, "subnetIDs": null, "networks": networks, "securityGroups": ["default"]});
    world.create_all([stack.class("a", spec).await, machine("one", "a")]).await;
    world.until_phase("one", "Running").await;
    assert_eq!(gateway.log(CREATE).iter().filter(|create| create.status == 202).count(), 1);
    for port in tenant.list("ports").await {
        assert_eq!(port["security_groups"].as_array().unwrap().is_empty(), port["network_id"] == open, "{port}");
    }
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn pod_ranges_on_another_projects_network_are_refused_before_a_server_is_built() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    let owner = Tenant::new().await;
    let (network, _) = owner.make_network("provider", "10.9.0.0/24").await;
    let grant = json!({"object_type": "network", "object_id": network, "action": "access_as_shared", "target_tenant": tenant.project});
    owner.create("neutron/rbac-policies", "rbac_policy", grant).await;
    world
        .create_all([stack.class("a", json!({"networkID": network, "subnetIDs": null})).await, machine("one", "a")])
        .await;
    assert_eq!(error_of(&stack, "one", "podNetworkCIDRs: only the network's owner").await, "InvalidArgument");
    assert_eq!(gateway.log(CREATE).len(), 0);
    world.patch("MachineClass", "a", json!({"providerSpec": {"spec": {"podNetworkCIDRs": null}}})).await;
    world.until_phase("one", "Running").await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_zone_without_hosts_lacks_capacity_and_cinder_may_have_other_zones() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    let zones = r#"{"availabilityZoneInfo": [{"zoneName": "zone-a", "zoneState": {"available": false}}, {"zoneName": "zone-b"}]}"#;
    gateway.always("GET /nova/v2.1/os-availability-zone", Fault::Answered(200, zones));
    let volume_zones = format!("GET /cinder/v3/{}/os-availability-zone", tenant.project).leak();
    gateway.always(volume_zones, Fault::Answered(200, r#"{"availabilityZoneInfo": [{"zoneName": "zone-a"}]}"#));
    let typed = json!({"availabilityZone": "zone-b", "rootDiskSize": 10, "rootDiskType": "__DEFAULT__"});
    let pinned = typed.clone().with(json!({"rootDiskZone": "zone-a"}));
    for (name, spec) in [("down", json!({})), ("typed", typed), ("pinned", pinned)] {
        world.create_all([stack.class(name, spec).await, machine(name, name)]).await;
    }
    assert_eq!(error_of(&stack, "down", "zone-a has no host in service").await, "ResourceExhausted");
    for (name, zone) in [("typed", Value::Null), ("pinned", json!("zone-a"))] {
        world.until_phase(name, "Running").await;
        let request = gateway.log("POST /cinder").into_iter().find(|each| each.body["volume"]["name"] == name).unwrap();
        assert_eq!(request.body["volume"]["availability_zone"], zone);
    }
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn servers_are_swept_while_cinder_refuses_and_the_class_says_so() {
    let mut stack = Stack::new().await;
    stack
        .gateway
        .always("GET /cinder", Fault::Answered(403, r#"{"forbidden": {"message": "Policy doesn't allow it"}}"#));
    stack.world.create_all([stack.class("a", json!({})).await, machine("one", "a")]).await;
    let Stack { world, tenant, .. } = &mut stack;
    world.until_phase("one", "Running").await;
    world.manager = None;
    world.remove_machine_only("one").await;
    world.delete("Node", "one").await;
    world.start_manager(&["--machine-safety-orphan-vms-period=1s", "--orphan-min-age=0s"]).await;
    world.until_event("a", "SweepIncomplete", "cannot list volumes").await;
    world.until_event("a", "OrphanDeleted", "the VM").await;
    assert_eq!(tenant.inventory().await, ["networks nodes", "subnets nodes"]);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_pause_that_the_cloud_asks_for_is_kept() {
    let stack = Stack::new().await;
    let Stack { world, gateway, .. } = &stack;
    gateway.once(CREATE, Fault::Throttled("X-RateLimit-Retry-After", 8));
    world.create_all([stack.class("a", json!({})).await, machine("one", "a")]).await;
    world.until_phase("one", "Running").await;
    let creates = gateway.log(CREATE);
    // A busy host can only make the pause longer.
    assert!(creates[1].at - creates[0].at >= Duration::from_secs(8), "{creates:?}");
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_wrong_password_is_sent_twice_however_many_ask_and_a_new_one_at_once() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    world.patch("Secret", "cloudprovider", json!({"stringData": {"password": "mistyped"}})).await;
    world
        .create_all([stack.class("a", json!({})).await, machine("one", "a"), machine("two", "a"), infrastructure()])
        .await;
    assert_eq!(error_of(&stack, "two", "no login is tried until they change").await, "Unauthenticated");
    assert_eq!(gateway.log("auth/tokens").len(), 2);
    world.patch("Secret", "cloudprovider", json!({"stringData": {"password": tenant.password}})).await;
    world.until_phase("two", "Running").await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn builds_that_keep_failing_run_into_the_creation_timeout() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    // The port is never tagged, so the Machine is still being created when its server breaks.
    gateway.always("PUT /neutron", Fault::Refused(503));
    let brief = machine("one", "a").with(json!({"spec": {"creationTimeout": "20s"}}));
    world.create_all([stack.class("a", json!({})).await, brief]).await;
    until("the Machine has failed", async || {
        for server in tenant.list("servers").await.iter().filter(|server| server["status"] == "ACTIVE") {
            let path = format!("nova/servers/{}/action", id(server));
            Tenant::admin().call(Method::POST, &path, json!({"os-resetState": {"state": "error"}})).await;
        }
        world.get("Machine", "one").await["status"]["currentStatus"]["phase"] == "Failed"
    })
    .await;
    assert!(says(&world.get("Machine", "one").await["status"]["lastOperation"], "the server failed"));
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_dual_stack_shoot_with_data_volumes_and_no_octavia_is_built_and_removed() {
    let Stack { world, tenant, gateway } = &Stack::new().await;
    let networking = json!({"ipFamilies": ["IPv4", "IPv6"]});
    world.patch("Cluster", "default", json!({"spec": {"shoot": {"spec": {"networking": networking}}}})).await;
    let pool = json!({"name": "six", "prefixes": ["fd00:7::/56"], "default_prefixlen": 64});
    let pool = id(&tenant.create("neutron/subnetpools", "subnetpool", pool).await);
    let config = |config: Value| json!({"spec": {"providerConfig": config}});
    gateway.once("POST /neutron/v2.0/subnets", Fault::Dropped);
    let nodes =
        json!({"zones": ["zone-a"], "minimum": 1, "maximum": 1, "dataVolumes": [{"name": "data", "size": "2Gi"}]});
    let objects = [
        infrastructure().with(config(json!({"networks": {"ipv6": {"subnetPoolID": pool}}}))),
        example("control-plane").with(config(json!({"loadBalancerProvider": null}))),
        worker(&[nodes]),
    ];
    world.create_all(objects.clone()).await;
    let ranges = world.until_succeeded("Infrastructure", "nodes").await["status"]["networking"].take();
    assert_eq!([&ranges["nodes"][1], &ranges["pods"][1]], ["fd00:7::/64", "fd00:7:0:1::/64"]);
    assert!(says(&ranges["services"], "fd00:7:0:2::/112"), "{ranges}");
    world.until_succeeded("ControlPlane", "cloud-provider").await;
    world.until_succeeded("Worker", "pools").await;

    let server = server_id(&world.list("Machine").await[0]);
    let port = tenant.list("ports").await.into_iter().find(|port| port["device_id"] == server).unwrap();
    assert_eq!(port["fixed_ips"].as_array().unwrap().len(), 2, "{port}");
    assert!(says(&port["allowed_address_pairs"], "fd00:7:0:1::/64"), "{port}");
    let volume = tenant.list("volumes").await.remove(0);
    assert!(volume["size"] == 2 && volume["attachments"][0]["server_id"] == server, "{volume}");
    let writes = gateway.writes();
    world.reconcile("Infrastructure", "nodes").await;
    assert_eq!(gateway.writes(), writes);

    let names = objects
        .map(|object| [&object["kind"], &object["metadata"]["name"]].map(|text| text.as_str().unwrap().to_owned()));
    for [kind, name] in &names {
        world.delete(kind, name).await;
    }
    for [kind, name] in &names {
        world.until_gone(kind, name).await;
    }
    assert_eq!(tenant.inventory().await, [""; 0]);
}
