//! What a class and its Secret can ask for.

use http::Method;
use machinist::sandbox::Authority;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, machine, says, secret};
use crate::harness::openstack::Stack;
use crate::harness::openstack::gateway::{Fault, Gateway};
use crate::harness::openstack::objects::server_id;
use crate::harness::openstack::rig::id;

fn allowed(port: &Value) -> Vec<&str> {
    let mut ranges: Vec<_> = port["allowed_address_pairs"]
        .as_array()
        .unwrap()
        .iter()
        .map(|pair| pair["ip_address"].as_str().unwrap())
        .collect();
    ranges.sort_unstable();
    ranges
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn every_field_of_the_provider_spec_reaches_the_server() {
    let stack = Stack::new().await;
    let Stack { world, tenant, .. } = &stack;
    let (pods, _) = tenant.network().await;
    let (storage, _) = tenant.make_network("a (b) & c", "10.2.0.0/24").await;
    let group = id(&tenant.create("neutron/security-groups", "security_group", json!({"name": "web & db"})).await);
    let servers = id(&tenant
        .create("nova/os-server-groups", "server_group", json!({"name": "g", "policies": ["soft-affinity"]}))
        .await);
    let image = id(&tenant.get("glance/images?name=node-image-2").await["images"][0]);
    let both = json!({"securityGroups": ["web & db"], "podNetworkCidr": "100.96.0.0/11"});
    let by_nova = json!({
        "networkID": null, "subnetIDs": null, "networks": [{"id": pods, "podNetwork": true}, {"name": "a (b) & c"}],
        "flavorName": "c2-m4-diskless", "rootDiskSize": 11, "useConfigDrive": true, "serverGroupID": servers,
    });
    let by_us =
        json!({"rootDiskSize": 13, "rootDiskType": "__DEFAULT__", "imageID": image, "availabilityZone": "zone-b"});
    let before = tenant.inventory().await;
    for (name, spec) in [("by-nova", by_nova), ("by-us", by_us)] {
        let mut class = stack.class(name, both.clone()).await;
        class["providerSpec"]["spec"] = class["providerSpec"]["spec"].take().with(spec);
        world.create_all([class, machine(name, name)]).await;
    }
    let uuids = [
        server_id(&world.until_phase("by-nova", "Running").await),
        server_id(&world.until_phase("by-us", "Running").await),
    ];

    let ports = tenant.list("ports").await;
    let volumes = tenant.list("volumes").await;
    let port = |server: &str, network: &str| {
        ports.iter().find(|port| port["device_id"] == server && port["network_id"] == network).unwrap()
    };
    for server in &uuids {
        assert_eq!(allowed(port(server, &pods)), ["10.244.0.0/16", "100.96.0.0/11"]);
        assert_eq!(port(server, &pods)["security_groups"], json!([group]));
    }
    assert_eq!(allowed(port(&uuids[0], &storage)), [""; 0]);
    assert_eq!(port(&uuids[1], &pods)["name"], "by-us");
    assert!(
        ["kubernetes.io-cluster-test", "kubernetes.io-role-node"]
            .iter()
            .all(|tag| says(&port(&uuids[1], &pods)["tags"], tag))
    );

    let volume = |size: u32| volumes.iter().find(|volume| volume["size"] == size).unwrap();
    assert_eq!(
        [&volume(11)["attachments"][0]["server_id"], &volume(13)["attachments"][0]["server_id"]],
        [&uuids[0], &uuids[1]]
    );
    assert_eq!(
        [&volume(13)["name"], &volume(13)["availability_zone"], &volume(13)["metadata"]["kubernetes.io-role-node"]],
        ["by-us", "zone-b", "1"]
    );
    assert_eq!(tenant.get(&format!("nova/servers/{}", uuids[0])).await["server"]["config_drive"], "True");
    assert_eq!(tenant.list("server_groups").await[0]["members"], json!([uuids[0]]));

    // A Machine can be deleted even if its class has become invalid since.
    for name in ["by-nova", "by-us"] {
        world.patch("MachineClass", name, json!({"providerSpec": {"spec": {"region": "elsewhere", "typo": 1}}})).await;
        world.delete("Machine", name).await;
    }
    for name in ["by-nova", "by-us"] {
        world.until_gone("Machine", name).await;
    }
    crate::harness::until("Nova has deleted its volume", async || tenant.inventory().await == before).await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn each_kind_of_login_works_and_a_private_authority_is_trusted_only_if_given() {
    let stack = Stack::new().await;
    let authority = Authority::new().unwrap();
    let Stack { world, tenant, .. } = &stack;
    let secure = Gateway::start(Some(&authority)).await;
    let path = format!("keystone/users/{}/application_credentials", tenant.user);
    let credential = tenant.create(&path, "application_credential", json!({"name": "operator"})).await;
    let by_password = tenant.credentials().with(json!({"authURL": secure.keystone()}));
    let trusting = by_password.clone().with(json!({"caCert": authority.certificate().replace('\n', "\r\n")}));
    let by_secret =
        trusting.clone().with(json!({"password": null, "applicationCredentialSecret": credential["secret"]}));
    let logins = [
        (
            "by-id",
            by_secret.clone().with(json!({"applicationCredentialID": credential["id"], "username": null})),
            "Running",
        ),
        ("by-name", by_secret.clone().with(json!({"applicationCredentialName": "operator"})), "Running"),
        (
            "by-ids",
            trusting.clone().with(
                json!({"tenantName": null, "tenantID": tenant.project, "domainName": null, "domainID": "default"}),
            ),
            "Running",
        ),
        ("insecure", by_password.clone().with(json!({"insecure": "true"})), "Running"),
        ("untrusted", by_password, "certificate"),
        (
            "client",
            trusting.with(json!({"clientCert": authority.certificate()})),
            "clientCert: client certificates are not supported",
        ),
        ("revoked", by_secret.with(json!({"applicationCredentialID": "0000"})), "Unauthenticated"),
    ];
    for (name, data, _) in &logins {
        let class = stack.class(name, json!({})).await.with(json!({"credentialsSecretRef": {"name": name}}));
        world.create_all([secret(name, data.clone()), class, machine(name, name)]).await;
    }
    for (name, _, outcome) in logins {
        world.until_object("Machine", name, |machine| says(&machine["status"], outcome)).await;
    }
    assert_eq!(tenant.list("servers").await.len(), 4);

    // A changed password takes a new login, and the old token is never used with it.
    let change = json!({"user": {"original_password": tenant.password, "password": "changed"}});
    tenant.call(Method::POST, &format!("keystone/users/{}/password", tenant.user), change).await;
    world.patch("Secret", "by-ids", json!({"stringData": {"password": "changed"}})).await;
    world.delete("Machine", "by-ids").await;
    world.until_gone("Machine", "by-ids").await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_request_that_is_carried_out_twice_leaves_one_of_everything() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    let with_volume = json!({"rootDiskSize": 10, "rootDiskType": "__DEFAULT__"});
    for (name, spec, request) in [
        ("ports", json!({}), "POST /neutron/v2.0/ports"),
        ("servers", json!({}), "POST /nova/v2.1/servers"),
        ("volumes", with_volume, "POST /cinder"),
    ] {
        gateway.once(request, Fault::Doubled);
        world.create_all([stack.class(name, spec).await, machine(name, name)]).await;
        let uuid = server_id(&world.until_phase(name, "Running").await);
        let servers: Vec<_> =
            tenant.list("servers").await.into_iter().filter(|server| server["name"] == name).collect();
        assert!(servers.len() == 1 && servers[0]["id"] == uuid && servers[0]["addresses"] != json!({}), "{servers:?}");
    }
    let made = [
        "networks nodes",
        "ports ports",
        "ports servers",
        "ports volumes",
        "servers ports",
        "servers servers",
        "servers volumes",
        "subnets nodes",
        "volumes volumes",
    ];
    assert_eq!(tenant.inventory().await, made);
}
