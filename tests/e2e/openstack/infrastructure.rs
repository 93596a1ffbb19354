use http::Method;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, says};
use crate::harness::openstack::Stack;
use crate::harness::openstack::gateway::Fault;
use crate::harness::openstack::objects::{PUBLIC_KEY, infrastructure, profile};
use crate::harness::openstack::rig::{Tenant, id};
use crate::harness::until;

async fn rules(tenant: &Tenant, group: &str) -> Vec<String> {
    let group = tenant.get(&format!("neutron/security-groups/{group}")).await["security_group"].take();
    let fields = ["direction", "ethertype", "protocol", "port_range_min", "remote_ip_prefix"];
    let format_rule =
        |rule: &Value| fields.map(|field| rule[field].to_string().replace('"', "")).join(" ").replace(" null", "");
    let mut rules: Vec<_> = group["security_group_rules"].as_array().unwrap().iter().map(format_rule).collect();
    rules.sort();
    rules
}

async fn gateway_to_public(tenant: &Tenant) -> Value {
    json!({"network_id": id(&tenant.get("neutron/networks?name=public").await["networks"][0])})
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn it_is_built_reported_and_kept_in_repair() {
    let Stack { world, tenant, gateway } = &Stack::with(Tenant::new().await, &["--openstack-resync-period=2s"]).await;
    gateway.once("POST /neutron/v2.0/networks", Fault::Doubled);
    world.create(infrastructure()).await;
    let status = world.until_succeeded("Infrastructure", "nodes").await["status"].take();
    until("the spare network is gone", async || tenant.list("networks").await.len() == 1).await;
    let only = async |kind| {
        tenant.list(kind).await.into_iter().find(|item| item["description"] != "Default security group").unwrap()
    };
    let network = only("networks").await;
    let subnet = only("subnets").await;
    let router = only("routers").await;
    let group = only("security_groups").await;
    let public = &router["external_gateway_info"]["network_id"];
    let address = &router["external_gateway_info"]["external_fixed_ips"][0]["ip_address"];
    let expected = json!({
        "apiVersion": "openstack.provider.extensions.gardener.cloud/v1alpha1",
        "kind": "InfrastructureStatus",
        "node": {"keyName": "default"},
        "securityGroups": [{"purpose": "nodes", "id": group["id"], "name": "default-nodes"}],
        "networks": {
            "id": network["id"],
            "name": "default",
            "floatingPool": {"id": public, "name": "public"},
            "router": {"id": router["id"], "ip": address, "externalFixedIP": [address]},
            "subnets": [{"purpose": "nodes", "id": subnet["id"], "cidr": "10.250.0.0/19"}],
        },
    });
    assert_eq!(status["providerStatus"], expected);
    assert_eq!(status["egressCIDRs"], json!([format!("{}/32", address.as_str().unwrap())]));
    let standard = [
        "egress IPv4",
        "egress IPv6",
        "ingress IPv4",
        "ingress IPv4 tcp 10250 192.0.2.0/24",
        "ingress IPv4 tcp 30000 0.0.0.0/0",
        "ingress IPv4 udp 30000 0.0.0.0/0",
        "ingress IPv4 udp 8472 192.0.2.0/24",
    ];
    assert_eq!(rules(tenant, &id(&group)).await, standard);

    // A resync that finds all in order writes neither to the cloud nor to the cluster.
    let written = (gateway.writes(), world.manager_writes().iter().filter(|write| !says(write, "leases")).count());
    let looks = gateway.log("os-keypairs").len();
    until("it has looked twice more", async || gateway.log("os-keypairs").len() >= looks + 6).await;
    assert_eq!(
        (gateway.writes(), world.manager_writes().iter().filter(|write| !says(write, "leases")).count()),
        written
    );

    let put = async |path: String, body| tenant.call(Method::PUT, &format!("neutron/{path}"), body).await;
    let rule =
        group["security_group_rules"].as_array().unwrap().iter().find(|rule| rule["port_range_min"] == 10250).unwrap();
    tenant.delete(&format!("neutron/security-group-rules/{}", id(rule))).await;
    tenant.delete("nova/os-keypairs/default").await;
    put(
        format!("networks/{}", id(&network)),
        json!({"network": {"name": "renamed", "description": "mine", "admin_state_up": false}}),
    )
    .await;
    put(format!("subnets/{}", id(&subnet)), json!({"subnet": {"dns_nameservers": []}})).await;
    put(format!("routers/{}", id(&router)), json!({"router": {"external_gateway_info": null}})).await;
    put(format!("routers/{}/remove_router_interface", id(&router)), json!({"subnet_id": subnet["id"]})).await;
    until("all is repaired", async || {
        let now = only("networks").await;
        ["id", "name", "description", "admin_state_up"].iter().all(|field| now[field] == network[field])
            && only("subnets").await["dns_nameservers"] == json!(["9.9.9.9"])
            && only("routers").await["external_gateway_info"]["network_id"] == *public
            && tenant.list("ports").await.len() == 1
            && rules(tenant, &id(&group)).await == standard
            && says(&tenant.get("nova/os-keypairs/default").await, PUBLIC_KEY)
    })
    .await;

    // Our rules follow the annotation, and somebody else's stay.
    let theirs = json!({"security_group_id": group["id"], "direction": "ingress", "protocol": "icmp"});
    tenant.create("neutron/security-group-rules", "security_group_rule", theirs).await;
    let annotation = json!({"machinist/security-group-rules": "[{from: 192.0.2.0/24, protocol: 4}]"});
    world
        .patch(
            "Infrastructure",
            "nodes",
            json!({"metadata": {"annotations": annotation}, "spec": {"sshPublicKey": null}}),
        )
        .await;
    world.patch("Cluster", "default", profile(json!({"dnsServers": ["192.0.2.53", "2001:db8::53"]}))).await;
    until("the subnet has the new server", async || only("subnets").await["dns_nameservers"] == json!(["192.0.2.53"]))
        .await;
    world.reconcile("Infrastructure", "nodes").await;
    let changed = [
        standard[0],
        standard[1],
        standard[2],
        "ingress IPv4 4 192.0.2.0/24",
        "ingress IPv4 icmp",
        standard[4],
        standard[5],
    ];
    assert_eq!(
        (rules(tenant, &id(&group)).await, tenant.list("keypairs").await.len()),
        (changed.map(String::from).into(), 0)
    );
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_bad_edit_changes_nothing_and_a_deletion_waits_for_all_that_is_not_ours() {
    let Stack { world, tenant, .. } = &Stack::new().await;
    world.create(infrastructure()).await;
    let ours = world.until_succeeded("Infrastructure", "nodes").await["status"]["providerStatus"]["networks"].take();
    let router = json!({"name": "theirs", "external_gateway_info": gateway_to_public(tenant).await});
    let theirs = id(&tenant.create("neutron/routers", "router", router).await);
    let (_, subnet) = tenant.network().await;
    let before = tenant.inventory().await;
    let networks = |networks| json!({"providerConfig": {"networks": networks}});
    for (edit, words) in [
        (networks(json!({"workers": "10.251.0.0/19"})), "networks.workers: cannot change"),
        (networks(json!({"workers": "10.250.0.0/19", "router": {"id": theirs}})), "networks.router.id: cannot change"),
        (
            json!({"providerConfig": {"networks": {"router": null}}, "sshPublicKey": "c3NoLXJzYSBBQUFB"}),
            "spec.sshPublicKey: cannot create",
        ),
    ] {
        world.patch("Infrastructure", "nodes", json!({"spec": edit})).await;
        world.until_error("Infrastructure", "nodes", words, "ERR_CONFIGURATION_PROBLEM").await;
    }
    until("the former key is back", async || says(&json!(tenant.list("keypairs").await), PUBLIC_KEY)).await;
    world.patch("Infrastructure", "nodes", infrastructure()).await;
    world.until_succeeded("Infrastructure", "nodes").await;
    assert_eq!(tenant.inventory().await, before);

    // Someone else's router is attached to our subnet, and their subnet to our router.
    let port = id(&tenant.create("neutron/ports", "port", json!({"network_id": ours["id"]})).await);
    let links = [(theirs, json!({"port_id": port})), (id(&ours["router"]), json!({"subnet_id": subnet}))];
    for (router, link) in &links {
        tenant.call(Method::PUT, &format!("neutron/routers/{router}/add_router_interface"), link.clone()).await;
    }
    world.delete("Infrastructure", "nodes").await;
    for ((router, link), words) in links.into_iter().zip([&*port, "the router also serves another subnet"]) {
        world.until_operation("Infrastructure", "nodes", "Processing", words).await;
        let now = tenant.inventory().await;
        assert!(before.iter().all(|part| now.contains(part)), "{now:?}");
        tenant.call(Method::PUT, &format!("neutron/routers/{router}/remove_router_interface"), link).await;
    }
    world.until_gone("Infrastructure", "nodes").await;
    assert_eq!(tenant.inventory().await, ["networks nodes", "routers theirs", "subnets nodes"]);
    world.until_object("Secret", "cloudprovider", |secret| secret["metadata"]["finalizers"].is_null()).await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_given_router_and_network_are_used_and_left_as_they_were() {
    let Stack { world, tenant, .. } = &Stack::new().await;
    let router = id(&tenant.create("neutron/routers", "router", json!({"name": "given"})).await);
    let pool = json!({"name": "ranges", "prefixes": ["10.64.0.0/16"]});
    let pool = id(&tenant.create("neutron/subnetpools", "subnetpool", pool).await);
    let other = id(&tenant.create("neutron/networks", "network", json!({"name": "empty"})).await);
    let before = tenant.inventory().await;
    let networks =
        json!({"id": other, "router": {"id": router}, "workers": null, "subnetPool": {"id": pool, "prefixLength": 24}});
    world.create(infrastructure().with(json!({"spec": {"providerConfig": {"networks": networks}}}))).await;
    world.until_error("Infrastructure", "nodes", "has no external address", "ERR_CONFIGURATION_PROBLEM").await;
    let open = json!({"router": {"external_gateway_info": gateway_to_public(tenant).await}});
    tenant.call(Method::PUT, &format!("neutron/routers/{router}"), open).await;

    let networks =
        world.until_succeeded("Infrastructure", "nodes").await["status"]["providerStatus"]["networks"].take();
    assert_eq!(
        [&networks["id"], &networks["name"], &networks["router"]["id"], &networks["subnets"][0]["cidr"]],
        [&*other, "empty", &router, "10.64.0.0/24"]
    );
    assert_eq!(tenant.list("ports").await[0]["device_id"], router);
    // The cloud-controller-manager leaves such routes behind.
    let to_pods = json!({"router": {"routes": [{"destination": "10.244.1.0/24", "nexthop": "10.64.0.9"}]}});
    tenant.call(Method::PUT, &format!("neutron/routers/{router}"), to_pods).await;
    world.delete("Infrastructure", "nodes").await;
    world.until_gone("Infrastructure", "nodes").await;
    assert_eq!(tenant.inventory().await, before);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn what_gardeners_extension_recorded_is_adopted_and_never_deleted() {
    let Stack { mut world, tenant, .. } = Stack::new().await;
    world.manager = None;
    let (network, subnet) = tenant.make_network("default", "10.250.0.0/19").await;
    let router = json!({"name": "default", "external_gateway_info": gateway_to_public(&tenant).await});
    let router = id(&tenant.create("neutron/routers", "router", router).await);
    tenant
        .call(Method::PUT, &format!("neutron/routers/{router}/add_router_interface"), json!({"subnet_id": subnet}))
        .await;
    tenant.create("nova/os-keypairs", "keypair", json!({"name": "default", "public_key": PUBLIC_KEY})).await;
    let group = id(&tenant.create("neutron/security-groups", "security_group", json!({"name": "default-nodes"})).await);
    let their_rules = rules(&tenant, &group).await;
    let data = json!({"Network": network, "Subnet": subnet, "Router": router, "KeyPair": "default", "SecurityGroup": group, "ShareNetwork": "<deleted>"});
    world.create(infrastructure()).await;
    world
        .patch("Infrastructure", "nodes", json!({"status": {"state": {"kind": "InfrastructureState", "data": data}}}))
        .await;
    let before = tenant.inventory().await;

    world.start_manager(&[]).await;
    let status = world.until_succeeded("Infrastructure", "nodes").await["status"]["providerStatus"].take();
    assert_eq!(
        [&status["networks"]["subnets"][0]["id"], &status["networks"]["router"]["id"], &status["node"]["keyName"]],
        [&*subnet, &router, "default"]
    );
    assert_eq!((tenant.inventory().await.len(), rules(&tenant, &group).await.len()), (before.len(), 7));
    world.delete("Infrastructure", "nodes").await;
    world.until_gone("Infrastructure", "nodes").await;
    assert_eq!(tenant.inventory().await, before);
    assert_eq!(rules(&tenant, &group).await, their_rules);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn the_gateway_is_in_the_floating_subnet_that_the_profile_names() {
    let Stack { world, tenant, .. } = &Stack::new().await;
    let admin = Tenant::admin();
    // Most clouds let only an administrator choose the gateway's subnet.
    let role = id(&admin.get("keystone/roles?name=admin").await["roles"][0]);
    admin
        .call(
            Method::PUT,
            &format!("keystone/projects/{}/users/{}/roles/{role}", tenant.project, tenant.user),
            Value::Null,
        )
        .await;
    // Every project sees this network, so its name sorts last in the choices that other tests expect.
    let pool_name = format!("wide-{}", tenant.project);
    let pool =
        id(&admin.create("neutron/networks", "network", json!({"name": pool_name, "router:external": true})).await);
    for (name, range) in [("inner", "198.19.0.0/24"), ("outer-1", "198.19.1.0/24")] {
        admin
            .create(
                "neutron/subnets",
                "subnet",
                json!({"name": name, "network_id": pool, "ip_version": 4, "cidr": range}),
            )
            .await;
    }
    let pools = json!([{"name": pool_name, "defaultFloatingSubnet": "outer-*"}]);
    world
        .patch("Cluster", "default", profile(json!({"useSNAT": false, "constraints": {"floatingPools": pools}})))
        .await;
    world.create(infrastructure()).await;
    world
        .until_error(
            "Infrastructure",
            "nodes",
            "is not among the profile's floating pools",
            "ERR_CONFIGURATION_PROBLEM",
        )
        .await;

    world.patch("Infrastructure", "nodes", json!({"spec": {"providerConfig": {"floatingPoolName": pool_name}}})).await;
    assert!(says(&world.until_succeeded("Infrastructure", "nodes").await["status"]["egressCIDRs"], "198.19.1."));
    assert_eq!(tenant.list("routers").await[0]["external_gateway_info"]["enable_snat"], false);
}
