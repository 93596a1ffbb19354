//! From an empty project to a rolled pool, and back.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use crate::harness::objects::{name, says};
use crate::harness::openstack::Stack;
use crate::harness::openstack::gateway::{Fault, Gateway};
use crate::harness::openstack::objects::{example, infrastructure, server_id, text_of, worker};
use crate::harness::openstack::rig::{TOKEN_LIFETIME, Tenant, id};
use crate::harness::{World, seed, until};

/// Returns a Worker of ten machines, two of which have a root volume and a server group.
fn pools(version: &str) -> Value {
    let image = json!({"version": version});
    let special = json!({
        "name": "special", "machineImage": image, "zones": ["zone-b"],
        "volume": {"size": "12Gi", "type": "__DEFAULT__"},
        "providerConfig": {"serverGroup": {"policy": "soft-anti-affinity"}},
    });
    worker(&[json!({"machineImage": image, "minimum": 8, "maximum": 8, "maxSurge": 4}), special])
}

/// Asserts that the project has exactly one connected server for each of ten Running Machines, and returns the
/// Machines.
async fn ten_running(world: &World, tenant: &Tenant, image: &str) -> Vec<Value> {
    world.until_succeeded("Worker", "pools").await;
    let machines = world.list("Machine").await;
    let servers = tenant.list("servers").await;
    let ports = tenant.list("ports").await;
    assert_eq!((machines.len(), tenant.list("volumes").await.len()), (10, 2));
    assert_eq!(servers.iter().map(id).collect::<BTreeSet<_>>(), machines.iter().map(server_id).collect());
    let image = id(&tenant.get(&format!("glance/images?name={image}")).await["images"][0]);
    for machine in &machines {
        let server = servers.iter().find(|server| id(server) == server_id(machine)).unwrap();
        assert_eq!(
            (&machine["status"]["currentStatus"]["phase"], &server["status"]),
            (&json!("Running"), &json!("ACTIVE"))
        );
        assert!(server["image"] == "" || server["image"]["id"] == image, "{server}");
        let port = ports.iter().find(|port| port["device_id"] == server["id"]).unwrap();
        assert_eq!(port["allowed_address_pairs"][0]["ip_address"], "10.244.0.0/16");
    }
    machines
}

async fn journey(world: &World, tenant: &Tenant, at_rest: impl AsyncFn(&[Value])) {
    world.create_all([pools("1.0.0"), example("control-plane"), infrastructure()]).await;
    let first = ten_running(world, tenant, "node-image").await;
    world.until_succeeded("ControlPlane", "cloud-provider").await;
    at_rest(&first).await;

    world.patch("Worker", "pools", pools("2.0.0")).await;
    let second = ten_running(world, tenant, "node-image-2").await;
    assert!(second.iter().all(|new| first.iter().all(|old| server_id(old) != server_id(new))));
    until("the old classes are gone", async || world.list("MachineClass").await.len() == 3).await;

    // Everything is deleted at once, starting with the objects that the others depend on.
    let to_delete = [
        ("Cluster", "default"),
        ("Secret", "cloudprovider"),
        ("Infrastructure", "nodes"),
        ("ControlPlane", "cloud-provider"),
        ("Worker", "pools"),
    ];
    for (kind, name) in to_delete {
        world.delete(kind, name).await;
    }
    for (kind, name) in to_delete {
        world.until_gone(kind, name).await;
    }
    assert_eq!(tenant.inventory().await, [""; 0]);
    until("only the user data is left", async || world.names("Secret").await == ["user-data"]).await;
    for kind in ["Machine", "MachineSet", "MachineDeployment", "MachineClass", "Node"] {
        assert_eq!(world.names(kind).await, [""; 0], "{kind}");
    }
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn an_empty_project_gets_ten_servers_which_roll_and_go() {
    let Stack { world, tenant, gateway } =
        Stack::with(Tenant::new().await, &["--log-level=debug", "--installation=ours"]).await;
    let began = Instant::now();
    journey(&world, &tenant, async |machines| {
        let machine = name(&machines[0]);
        let uuid = server_id(&machines[0]);
        let server = tenant.get(&format!("nova/servers/{uuid}")).await["server"].take();
        assert_eq!(machines[0]["spec"]["providerID"], format!("openstack:///RegionOne/{uuid}"));
        assert_eq!(world.get("Node", &machine).await["spec"]["providerID"], format!("openstack:///{uuid}"));
        assert_eq!(
            [&server["name"], &server["key_name"], &server["OS-EXT-AZ:availability_zone"]],
            [&*machine, "default", "zone-a"]
        );
        let metadata = json!({
            "kubernetes.io-cluster-default": "1",
            "kubernetes.io-role-node": "1",
            "machinist.installation": "ours",
            "machinist.api-group": "machine.sapcloud.io",
            "machinist.namespace": "default",
            "machinist.machine": machine,
        });
        assert_eq!(server["metadata"], metadata);
        assert!(says(&machines[0]["status"]["addresses"], server["addresses"]["default"][0]["addr"].as_str().unwrap()));
        assert_eq!(tenant.list("server_groups").await[0]["members"].as_array().unwrap().len(), 2);
        let config = text_of(&world.get("Secret", "cloud-provider-config").await, "cloudprovider.conf");
        assert!(config.contains(&format!("subnet-id={}", tenant.list("subnets").await[0]["id"])), "{config}");

        // Each server is looked up before it is created and once it is built. In between, one list polls them all.
        let lookups = gateway.log("machinist%3Amachine").len();
        assert!((20..=45).contains(&lookups), "{lookups} lookups of single servers");
        assert!(!gateway.log("status=BUILD").is_empty() && gateway.log(&format!("/servers/{uuid}")).is_empty());
    })
    .await;

    let logins = gateway.log("/auth/tokens").len();
    let lifetimes = usize::try_from(began.elapsed().as_secs() / (TOKEN_LIFETIME.as_secs() * 8 / 10)).unwrap();
    assert!((2..=lifetimes + 1).contains(&logins), "{logins} logins in {:?}", began.elapsed());
    assert_eq!(gateway.log("POST /nova/v2.1/servers").len(), 20);
    let metrics = crate::harness::http_get(&world.endpoint, "/metrics").await.unwrap().1;
    assert!(
        metrics.contains(r#"machinist_openstack_requests_total{service="nova",method="POST",code="202"} 20"#),
        "{metrics}"
    );
    assert!(!gateway.log("marker=").is_empty(), "no list had a second page");
    let told = world.manager.as_ref().unwrap().log() + &json!(world.list("Event").await).to_string();
    assert!(!told.contains(tenant.password.rsplit('#').next().unwrap()));
    assert!(!world.sandbox.path(".osc").exists(), "a token cache is on disk");
}

/// Starts a manager and kills it after a random number of requests to the cloud, over and over.
async fn kill_now_and_then(world: &World, gateway: &Gateway, kills: &mut u32) {
    let mut random = StdRng::seed_from_u64(seed());
    loop {
        let manager = world.start_another_manager("manager", &["--leader-elect=false"], "leading").await;
        let due = gateway.log("").len() + random.random_range(20..160);
        while gateway.log("").len() < due {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        drop(manager);
        *kills += 1;
    }
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn it_ends_clean_in_spite_of_kills_lost_replies_and_refusals() {
    let Stack { mut world, tenant, gateway } = Stack::new().await;
    world.manager = None;
    gateway.storm(seed());
    let creations =
        ["POST /nova/v2.1/servers", "POST /nova/v2.1/os-keypairs", "POST /nova/v2.1/os-server-groups", "POST /cinder"];
    let in_neutron = [
        "POST /neutron/v2.0/networks",
        "POST /neutron/v2.0/subnets",
        "POST /neutron/v2.0/routers",
        "POST /neutron/v2.0/security-groups",
        "POST /neutron/v2.0/ports",
    ];
    for creation in creations.into_iter().chain(in_neutron) {
        gateway.once(creation, Fault::Dropped);
    }

    let mut kills = 0;
    tokio::select! {
        () = Box::pin(journey(&world, &tenant, async |_| ())) => {}
        () = kill_now_and_then(&world, &gateway, &mut kills) => {}
    }
    assert!(kills >= 5, "only {kills} kills");
    for fault in [Fault::Dropped, Fault::Refused(401), Fault::Refused(429), Fault::Refused(503)] {
        assert!(gateway.log("").iter().filter(|exchange| exchange.fault == Some(fault)).count() >= 5, "{fault:?}");
    }
}
