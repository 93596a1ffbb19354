//! Gardener's extension objects, and a NodeClass, on a real OpenStack. The cloud is recorded as the requests that built it.

use http::Method;
use machinist::api::crds::Api;
use serde_json::json;

use super::recording::{Entry, Recording};
use super::{FORMAT, specs, use_recorded_binary};
use crate::harness::node_pool::node_pool;
use crate::harness::objects::{condition, name};
use crate::harness::openstack::gateway::Gateway;
use crate::harness::openstack::objects::{cluster_info, example, infrastructure, node_class, worker};
use crate::harness::openstack::rig::{Tenant, id};
use crate::harness::openstack::{Stack, all_crds};
use crate::harness::unfinished::machine_classes;
use crate::harness::{World, extend_timeout, until};

const NAME: &str = "openstack";
const NODE_CLASS: (&str, &str) = ("3", "openstack-node-class");
const EXTENSIONS: [(&str, &str); 3] =
    [("Infrastructure", "nodes"), ("ControlPlane", "cloud-provider"), ("Worker", "pools")];
const SWEEP: [&str; 2] = ["--machine-safety-orphan-vms-period=1s", "--orphan-min-age=1s"];

type Variables = Vec<(&'static str, String)>;

async fn empty_stack(crds: &str) -> Stack {
    extend_timeout();
    Stack { tenant: Tenant::new().await, gateway: Gateway::start(None).await, world: World::bare(crds).await }
}

/// Returns the values that differ from one rig or project to the next, by name.
async fn variables(Stack { tenant, gateway, .. }: &Stack) -> Variables {
    let flavors = tenant.list("flavors").await;
    vec![
        ("keystone", gateway.keystone()),
        ("project", tenant.project.clone()),
        ("user", tenant.name.clone()),
        ("image", id(&tenant.get("glance/images?name=node-image").await["images"][0])),
        ("flavor", id(flavors.iter().find(|flavor| flavor["name"] == "c2-m4").unwrap())),
        ("external network", id(&tenant.get("neutron/networks?name=public").await["networks"][0])),
    ]
}

/// A NodeClass's network is the user's own, and so is not among the recorded requests.
async fn variables_with_network(stack: &Stack) -> Variables {
    let (network, _) = stack.tenant.network().await;
    [variables(stack).await, vec![("network", network)]].concat()
}

mod record {
    use super::*;

    #[tokio::test]
    #[ignore = "writes a recording, and needs the OpenStack rig"]
    async fn at_rest() {
        let mut stack = empty_stack(&all_crds()).await;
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
        save(&stack, variables(&stack).await, NAME).await;
    }

    #[tokio::test]
    #[ignore = "writes a recording, and needs the OpenStack rig"]
    async fn node_class_at_rest() {
        let stack = Stack::with_node_classes(&[]).await;
        let spec = json!({"flavors": ["c2-m4"], "dataVolumes": [{"name": "data", "sizeGiB": 1}]});
        stack.world.create_all([node_class("a", spec), node_pool("own", json!({}), json!({"replicas": 1}))]).await;
        stack.world.until_claims("own", &["c2-m4"]).await;
        save(&stack, variables_with_network(&stack).await, NODE_CLASS.1).await;
    }

    async fn save(stack: &Stack, variables: Variables, name: &str) {
        stack.world.until_idle().await;
        let mut recording = Recording::of(&stack.world).await;
        for exchange in stack.gateway.log("") {
            let (method, path) = exchange.request.split_once(" /").unwrap();
            if method != "GET" && !path.starts_with("keystone") && exchange.status < 300 {
                let body = exchange.body;
                let created = exchange.created;
                recording.0.push(Entry::Request { method: method.into(), path: path.into(), body, created });
            }
        }
        recording.0.extend(variables.into_iter().map(|(name, value)| Entry::Variable { name: name.into(), value }));
        recording.save(name);
    }
}

/// Builds the recorded cloud in the stack's project, and gives the recording the new IDs.
async fn rebuild_cloud(stack: &Stack, recording: &mut Recording, variables: Variables) {
    let tenant = &stack.tenant;
    for (wanted, new) in variables {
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
            until("the volumes are ready", is_ready).await;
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
    let mut stack = empty_stack(&all_crds()).await;
    let mut recording = Recording::load(FORMAT, NAME);
    rebuild_cloud(&stack, &mut recording, variables(&stack).await).await;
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

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_node_classs_server_has_not_drifted_and_goes_with_all_that_it_has() {
    let mut stack = empty_stack(&(all_crds() + &Api::NodePool.manifests())).await;
    let mut recording = Recording::load(NODE_CLASS.0, NODE_CLASS.1);
    rebuild_cloud(&stack, &mut recording, variables_with_network(&stack).await).await;
    let Stack { world, tenant, gateway } = &mut stack;
    world.api = Api::NodePool;
    recording.restore(world).await;
    let clouds = json!({"clouds.yaml": tenant.clouds_yaml(&gateway.keystone())});
    world.patch("Secret", "openstack", json!({"stringData": clouds})).await;
    world.create(cluster_info()).await;
    world.start_cloud(&["--join=openstack://"]).await;
    world.start_manager(&SWEEP).await;

    // A second server shows that the pool has been judged against its class.
    let recorded = name(recording.objects("NodeClaim")[0]);
    world.patch("NodePool", "own", json!({"spec": {"replicas": 2}})).await;
    let claims = world.until_claims("own", &["c2-m4"; 2]).await;
    world.until_swept().await;
    assert!(claims.iter().any(|claim| name(claim) == recorded));
    assert!(condition(&world.get("NodeClaim", &recorded).await, "Drifted").is_null());
    assert!(gateway.writes().iter().all(|write| !write.starts_with("DELETE")));

    world.patch("NodePool", "own", json!({"spec": {"replicas": 0}})).await;
    world.until_claims("own", &[]).await;
    until("all is deleted", async || tenant.inventory().await == ["networks nodes", "subnets nodes"]).await;
}
