//! Gardener's extension objects on a real OpenStack. The cloud is recorded as the requests that built it.

use http::Method;
use machinist::api::crds::Api;
use serde_json::json;

use super::recording::{Entry, Recording};
use super::{FORMAT, specs, use_recorded_binary};
use crate::harness::objects::name;
use crate::harness::openstack::gateway::Gateway;
use crate::harness::openstack::objects::{example, infrastructure, worker};
use crate::harness::openstack::rig::{Tenant, id};
use crate::harness::openstack::{Stack, all_crds};
use crate::harness::unfinished::machine_classes;
use crate::harness::{World, extend_timeout, until};

const NAME: &str = "openstack";
const EXTENSIONS: [(&str, &str); 3] =
    [("Infrastructure", "nodes"), ("ControlPlane", "cloud-provider"), ("Worker", "pools")];
const SWEEP: [&str; 2] = ["--machine-safety-orphan-vms-period=1s", "--orphan-min-age=1s"];

async fn empty_stack() -> Stack {
    extend_timeout();
    Stack { tenant: Tenant::new().await, gateway: Gateway::start(None).await, world: World::bare(&all_crds()).await }
}

/// Returns the values that differ from one rig or project to the next, by name.
async fn variables(Stack { tenant, gateway, .. }: &Stack) -> [(&'static str, String); 6] {
    let flavors = tenant.list("flavors").await;
    [
        ("keystone", gateway.keystone()),
        ("project", tenant.project.clone()),
        ("user", tenant.name.clone()),
        ("image", id(&tenant.get("glance/images?name=node-image").await["images"][0])),
        ("flavor", id(flavors.iter().find(|flavor| flavor["name"] == "c2-m4").unwrap())),
        ("external network", id(&tenant.get("neutron/networks?name=public").await["networks"][0])),
    ]
}

mod record {
    use super::*;

    #[tokio::test]
    #[ignore = "writes a recording, and needs the OpenStack rig"]
    async fn at_rest() {
        let mut stack = empty_stack().await;
        let world = &mut stack.world;
        use_recorded_binary(world);
        world.start_cloud(&["--join=openstack://"]).await;
        world.start_manager(&[]).await;
        world.create_openstack_inputs(&stack.tenant, &stack.gateway).await;
        // A server group is left out: its ID is part of a pool's hash, and cannot be given to a new one.
        let plain = json!({"zones": ["zone-a"], "minimum": 1, "maximum": 1});
        let stored =
            json!({"name": "stored", "zones": ["zone-b"], "minimum": 1, "maximum": 1, "volume": {"size": "12Gi"}});
        world.create_all([infrastructure(), example("control-plane"), worker(&[plain, stored])]).await;
        for (kind, name) in EXTENSIONS {
            world.until_succeeded(kind, name).await;
        }
        world.until_idle().await;

        let mut recording = Recording::of(world).await;
        for exchange in stack.gateway.log("") {
            let (method, path) = exchange.request.split_once(" /").unwrap();
            if method != "GET" && !path.starts_with("keystone") && exchange.status < 300 {
                let body = exchange.body;
                let created = exchange.created;
                recording.0.push(Entry::Request { method: method.into(), path: path.into(), body, created });
            }
        }
        recording.0.extend(variables(&stack).await.map(|(name, value)| Entry::Variable { name: name.into(), value }));
        recording.save(NAME);
    }
}

/// Builds the recorded cloud in the stack's project, and gives the recording the new IDs.
async fn rebuild_cloud(stack: &Stack, recording: &mut Recording) {
    let tenant = &stack.tenant;
    for (wanted, new) in variables(stack).await {
        let old = recording.0.iter().find_map(|entry| match entry {
            Entry::Variable { name, value } if name == wanted => Some(value.clone()),
            _ => None,
        });
        recording.replace(&old.unwrap(), &new);
    }
    for index in 0..recording.0.len() {
        let Entry::Request { method, path, body, created } = &recording.0[index] else { continue };
        if path.ends_with("/servers") {
            let is_ready = async || tenant.list("volumes").await.iter().all(|volume| volume["status"] != "creating");
            until("the root volume is ready", is_ready).await;
        }
        let reply = tenant.call(method.parse::<Method>().unwrap(), &Tenant::shorten(path), body.clone()).await;
        if let Some((old, new)) = created.clone().zip(Gateway::created_by(&reply)) {
            recording.replace(&old, &new);
        }
    }
    let are_built = async || tenant.list("servers").await.iter().all(|server| server["status"] == "ACTIVE");
    until("the servers are built", are_built).await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_project_at_rest_stays_as_it_is_and_all_in_it_is_known_by_its_marks() {
    let mut stack = empty_stack().await;
    let mut recording = Recording::load(FORMAT, NAME);
    rebuild_cloud(&stack, &mut recording).await;
    let Stack { world, tenant, gateway } = &mut stack;
    recording.restore(world).await;
    world.patch("Secret", "cloudprovider", json!({"stringData": tenant.credentials()})).await;
    world.start_cloud(&["--join=openstack://"]).await;
    world.start_manager(&SWEEP).await;

    for (kind, name) in EXTENSIONS {
        world.reconcile(kind, name).await;
    }
    world.until_swept().await;
    assert_eq!(gateway.writes(), [""; 0]);
    assert_eq!(specs(&Recording::of(world).await), specs(&recording));
    assert!(machine_classes(world, Api::Gardener).await.len() == 2 && tenant.list("volumes").await.len() == 1);

    // Only their marks tie a server, its port and its volume to this installation once their Machine is lost.
    world.manager = None;
    let lost = name(recording.objects("Machine").into_iter().find(|machine| name(machine).contains("stored")).unwrap());
    world.remove_machine_only(&lost).await;
    world.delete("Node", &lost).await;
    world.start_manager(&SWEEP).await;
    until("the orphan is swept", async || !tenant.inventory().await.iter().any(|item| item.ends_with(&lost))).await;

    for (kind, name) in EXTENSIONS {
        world.delete(kind, name).await;
    }
    for (kind, name) in EXTENSIONS {
        world.until_gone(kind, name).await;
    }
    assert_eq!(tenant.inventory().await, [""; 0]);
}
