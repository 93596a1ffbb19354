//! `machinist init openstack`.

use http::Method;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, says};
use crate::harness::openstack::Stack;
use crate::harness::openstack::objects::{PUBLIC_KEY, server_id};
use crate::harness::openstack::rig::{Tenant, id};
use crate::harness::provisioner::pending;
use crate::harness::until;

/// Returns the `spec.openstack` of the NodeClass that `init` prints.
async fn class_from(stack: &Stack, flags: &[&str]) -> Value {
    let manifests = serde_saphyr::from_multiple::<Value>(&stack.init(flags).await.unwrap()).unwrap();
    manifests[1]["spec"]["openstack"].clone()
}

async fn assert_stops(stack: &Stack, flags: &[&str], words: &str) {
    let said = stack.init(flags).await.unwrap_err();
    assert!(said.contains(words) && said.lines().count() == 1 && !said.contains(&stack.tenant.password), "{said}");
}

async fn make_group(tenant: &Tenant, name: &str) -> String {
    id(&tenant.create("neutron/security-groups", "security_group", json!({"name": name})).await)
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn one_command_and_a_pod_give_a_server_which_goes_with_the_pod() {
    let stack = Stack::with_node_classes(&[]).await;
    let Stack { world, tenant, gateway } = &stack;
    make_group(tenant, "nodes").await;
    let before = tenant.inventory().await;
    // The flavors are named because other tests add some that fit no host.
    stack.init_and_apply(&["--image=node-image", "--flavor=c*"]).await;
    let pool = world.get("NodePool", "default").await["spec"].take();
    assert_eq!([&pool["limits"]["cpu"], &pool["disruption"]["consolidateAfter"]], [&json!(100), &json!("1m")]);
    world.until_condition("NodeClass", "default", "Ready", "True").await;
    assert_eq!(gateway.writes(), [""; 0]);

    world.create(pending("web", "500m", json!({}))).await;
    world.until_placed("web").await;
    let user_data = Tenant::user_data(&server_id(&world.until_claims("default", &["c1-m2"]).await[0])).await;
    for words in ["192.0.2.1:6443", "karpenter.sh/nodepool=default", r#""kubeReserved":{"cpu":"100m""#] {
        assert!(user_data.contains(words), "{user_data}");
    }
    assert!(!user_data.contains("<<") && !user_data.contains("cloud-provider"), "{user_data}");
    assert!(world.list("MachineClass").await.is_empty());
    assert!(world.inspect("status").await.contains("c1-m2"));

    world.edit_node_pool("default", json!({}), json!({"disruption": {"consolidateAfter": "0s"}})).await;
    world.delete("Pod", "web").await;
    until("the claim is gone", async || world.names("NodeClaim").await.is_empty()).await;
    assert_eq!(tenant.inventory().await, before);

    // The credentials stay for as long as a class needs them.
    world.delete("Secret", "openstack").await;
    assert!(!world.get("Secret", "openstack").await.is_null());
    world.delete("NodeClass", "default").await;
    world.until_gone("Secret", "openstack").await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn what_is_not_given_is_the_clusters_or_the_only_choice_or_is_asked_for() {
    let stack = Stack::with_node_classes(&[]).await;
    let Stack { world, tenant, gateway } = &stack;
    let image = ["--image=node-image"];
    let (nodes, _) = tenant.network().await;

    let plain = class_from(&stack, &[image[0], &format!("--network={nodes}")]).await;
    assert_eq!([&plain["networks"], &plain["securityGroups"]], [&json!([{"name": "nodes"}]), &Value::Null]);

    let (other, _) = tenant.make_network("other", "10.2.0.0/24").await;
    let subnet = json!({"name": "second", "network_id": other, "ip_version": 4, "cidr": "10.3.0.0/24"});
    let subnet = id(&tenant.create("neutron/subnets", "subnet", subnet).await);
    let groups = [make_group(tenant, "web").await, make_group(tenant, "db").await];
    for (flags, words) in [
        (&[][..], "--image: is required; the choices are node-image, node-image-2"),
        (&["--image=node"], "--image: Image node could not be found among the active ones; the choices are node-image"),
        (&image, "--network: is required; the choices are nodes, other"),
        (
            &[image[0], "--network=nets"],
            "--network: Network nets could not be found; the choices are nodes, other, public",
        ),
        (&[image[0], "--network=nodes"], "--security-group: is required; the choices are db, web"),
        (
            &[image[0], "--network=nodes", "--security-group=web", "--flavor=c9"],
            "--flavor: Flavor c9 could not be found",
        ),
        (&["--os-cloud=theirs"], "--os-cloud: clouds.yaml has no cloud theirs; the choices are mine"),
        (&["--os-region-name=Two"], "--os-region-name: the cloud has no Nova in region Two; the choices are RegionOne"),
    ] {
        assert_stops(&stack, flags, words).await;
    }

    let pairs = json!([{"ip_address": "10.244.0.0/16"}, {"ip_address": "10.3.0.99"}]);
    let port = json!({
        "network_id": other, "fixed_ips": [{"subnet_id": subnet}], "security_groups": [groups[1]], "allowed_address_pairs": pairs,
    });
    let port = id(&tenant.create("neutron/ports", "port", port).await);
    tenant.create("nova/os-keypairs", "keypair", json!({"name": "admins", "public_key": PUBLIC_KEY})).await;
    let server = json!({
        "name": "first", "networks": [{"port": port}], "key_name": "admins",
        "imageRef": id(&tenant.get("glance/images?name=node-image-2").await["images"][0]),
        "flavorRef": id(tenant.list("flavors").await.iter().find(|flavor| flavor["name"] == "c1-m2").unwrap()),
    });
    let server = id(&tenant.create("nova/servers", "server", server).await);
    until("the server is built", async || says(&tenant.get(&format!("nova/servers/{server}")).await, "ACTIVE")).await;
    let node = json!({"metadata": {"name": "control"}, "spec": {"providerID": format!("openstack:///{server}")}});
    world.create(node.with(json!({"apiVersion": "v1", "kind": "Node"}))).await;
    let expected = json!({
        "cloudsSecretRef": {"namespace": "default", "name": "openstack", "cloud": "mine"}, "region": "RegionOne",
        "image": {"name": "node-image-2"}, "securityGroups": ["db"], "keyPair": "admins", "join": {"kubeadm": {}},
        "networks": [{"name": "other", "subnets": ["second"], "allowedAddressPairs": ["10.244.0.0/16"]}],
    });
    assert_eq!(class_from(&stack, &[]).await, expected);
    assert_eq!(gateway.writes(), [""; 0]);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn the_password_may_lie_apart_and_only_the_chosen_cloud_is_printed() {
    let stack = Stack::with_node_classes(&[]).await;
    let Stack { world, tenant, gateway } = &stack;
    let flags = ["--image=node-image", "--network=nodes", "--os-cloud=mine"];
    let file: Value = serde_saphyr::from_str(&tenant.clouds_yaml(&gateway.keystone())).unwrap();
    let clouds =
        json!({"mine": {"auth": {"password": null}}, "production": {"auth": {"password": "not-for-this-cluster"}}});
    world.sandbox.write("clouds.yaml", &file.with(json!({"clouds": clouds})).to_string()).unwrap();
    assert_stops(
        &stack,
        &[],
        "--os-cloud: is required, since clouds.yaml has several clouds; the choices are mine, production",
    )
    .await;
    assert_stops(&stack, &flags, "clouds.mine.auth.password: is required").await;

    let write_password = |password: &str| {
        world
            .sandbox
            .write("secure.yaml", &json!({"clouds": {"mine": {"auth": {"password": password}}}}).to_string())
            .unwrap();
    };
    write_password("mistyped");
    assert_stops(&stack, &flags, "clouds.mine.auth: cannot log in").await;
    write_password(&tenant.password);
    assert!(!stack.init(&flags).await.unwrap().contains("not-for-this-cluster"));

    let admin = Tenant::admin();
    for (method, role) in [(Method::PUT, "reader"), (Method::DELETE, "member")] {
        let role = id(&admin.get(&format!("keystone/roles?name={role}")).await["roles"][0]);
        admin
            .call(
                method,
                &format!("keystone/projects/{}/users/{}/roles/{role}", tenant.project, tenant.user),
                Value::Null,
            )
            .await;
    }
    assert_stops(&stack, &flags, "only the roles reader").await;
}
