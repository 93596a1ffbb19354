//! A NodeClass with `spec.openstack`.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::harness::node_pool::{node_claim, node_pool};
use crate::harness::objects::{Merge, condition, machine, name, says, secret};
use crate::harness::openstack::Stack;
use crate::harness::openstack::objects::{PUBLIC_KEY, example_text, node_class, server_id};
use crate::harness::openstack::rig::{Tenant, id};
use crate::harness::provisioner::{TYPE, ZONE, one_of};
use crate::harness::{until, until_some, until_the_next_second};

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn every_field_reaches_the_server_and_all_goes_with_it() {
    let stack = Stack::with_node_classes(&[]).await;
    let Stack { world, tenant, .. } = &stack;
    let (nodes, subnet) = tenant.network().await;
    let six = json!({"name": "six", "network_id": nodes, "ip_version": 6, "cidr": "fd00:1::/64"});
    tenant.create("neutron/subnets", "subnet", six).await;
    tenant.route(&subnet).await;
    let (fast, _) = tenant.make_network("fast", "10.2.0.0/24").await;
    let group = id(&tenant.create("neutron/security-groups", "security_group", json!({"name": "web"})).await);
    // The group that counts is on the second page of its list.
    for index in 0..7 {
        let servers = json!({"name": format!("spread-{index}"), "policies": ["soft-anti-affinity"]});
        tenant.create("nova/os-server-groups", "server_group", servers).await;
    }
    let last = tenant.get("nova/os-server-groups?offset=6").await["server_groups"][0].take();
    tenant.create("nova/os-keypairs", "keypair", json!({"name": "admins", "public_key": PUBLIC_KEY})).await;
    let renewed = jiff::Timestamp::now().strftime("%FT%T.000000Z").to_string();
    let metadata = json!({"namespace": "kube-system", "name": "cloud-controller-manager"});
    world.create(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": {"renewTime": renewed}})).await;
    // Nova lists server groups in no fixed order, so the first page of them may differ.
    let inventory =
        async || tenant.inventory().await.into_iter().filter(|each| !each.starts_with("server_groups")).collect_vec();
    let before = inventory().await;

    // The rig's hosts have no PCI devices, so `baremetal` stands in for the port types of SR-IOV.
    let spec = json!({
        "networks": [
            {"name": "nodes", "subnets": ["nodes", "six"], "floatingIPNetwork": "public", "allowedAddressPairs": ["10.244.0.0/16"]},
            {"id": fast, "portType": "baremetal", "portSecurity": false},
        ],
        "securityGroups": ["web"], "serverGroup": last["name"], "keyPair": "admins", "metadata": {"team": "a & b"},
        "rootVolume": {"sizeGiB": 11}, "dataVolumes": [{"name": "data", "sizeGiB": 2, "type": "__DEFAULT__"}],
        "configDrive": true, "zones": ["zone-b"],
    });
    let claim = node_claim("one", json!({"requirements": [one_of(TYPE, &["c2-m4-diskless"])]}));
    world.create_all([node_class("a", spec), claim]).await;
    let uuid = server_id(&world.until_condition("NodeClaim", "one", "Ready", "True").await);

    let server = tenant.get(&format!("nova/servers/{uuid}")).await["server"].take();
    let fields = ["key_name", "config_drive", "OS-EXT-AZ:availability_zone"];
    assert_eq!(fields.map(|field| &server[field]), ["admins", "True", "zone-b"]);
    assert_eq!(server["metadata"]["team"], "a & b");
    assert_eq!(
        tenant.get(&format!("nova/os-server-groups/{}", id(&last))).await["server_group"]["members"],
        json!([uuid])
    );
    let ports = tenant.list("ports").await;
    let [first, second] = ["one", "one-1"].map(|name| ports.iter().find(|port| port["name"] == name).unwrap());
    assert!(
        first["security_groups"] == json!([group]) && says(&first["allowed_address_pairs"], "10.244.0.0/16"),
        "{first}"
    );
    assert!(second["binding:vnic_type"] == "baremetal" && second["port_security_enabled"] == false, "{second}");
    assert_eq!(tenant.list("floatingips").await[0]["port_id"], first["id"]);
    let addresses = first["fixed_ips"].as_array().unwrap().iter().map(|fixed| fixed["ip_address"].as_str().unwrap());
    let user_data = Tenant::user_data(&uuid).await;
    let node_ip = format!("node-ip, value: \"{}\"", addresses.sorted().join(","));
    assert!(user_data.contains(&node_ip) && user_data.contains("cloud-provider, value: \"external\""), "{user_data}");
    let volumes = tenant.list("volumes").await.into_iter().map(|volume| {
        assert!(volume["attachments"][0]["server_id"] == uuid && volume["metadata"]["machinist.machine"] == "one");
        format!("{} {} {}", volume["name"], volume["size"], volume["bootable"])
    });
    assert_eq!(volumes.sorted().collect_vec(), [r#""one" 11 "true""#, r#""one-data" 2 "false""#]);

    // A server can be deleted even if its class has become wrong since.
    world
        .patch(
            "NodeClass",
            "a",
            json!({"spec": {"openstack": {"metadata": {"a/b": ""}, "networks": [{"name": "gone"}]}}}),
        )
        .await;
    world.until_condition("NodeClass", "a", "Ready", "spec.openstack.metadata").await;
    world.delete("NodeClaim", "one").await;
    world.until_gone("NodeClaim", "one").await;
    assert_eq!(inventory().await, before);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_newer_image_with_the_tags_is_drift() {
    let Stack { world, tenant, .. } = &Stack::with_node_classes(&[]).await;
    let tagged = |name: &str| json!({"name": name, "tags": ["kube", "stable"]});
    let old = tenant.make_image(tagged("old"), true).await;
    let pool = node_pool("own", json!({"requirements": [one_of(ZONE, &["zone-a"])]}), json!({"replicas": 1}));
    world.create_all([node_class("a", json!({"image": {"name": null, "tags": ["stable", "kube"]}})), pool]).await;
    let first = world.until_claims("own", &["c1-m2"]).await.remove(0);
    assert_eq!(first["status"]["imageID"], old);

    until_the_next_second().await;
    // The new image does not fit the flavor of the running server.
    let new = tenant.make_image(tagged("new").with(json!({"min_disk": 30})), true).await;
    until_the_next_second().await;
    tenant.make_image(tagged("still uploading"), false).await;
    tenant.make_image(json!({"name": "untested", "tags": ["kube"]}), true).await;
    // An edit has the class read again before the five minutes are over, though perhaps from the driver's cache.
    let mut edits = 0;
    let second = until_some("the machine is replaced", async || {
        edits += 1;
        world.annotate("NodeClass", "a", "example.com/edits", edits.to_string()).await;
        world.claims_of("own").await.into_iter().exactly_one().ok().filter(|claim| name(claim) != name(&first))
    })
    .await;
    assert_eq!(second["status"]["imageID"], new);
    assert_eq!(tenant.list("servers").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_mistake_shows_in_ready_with_what_exists_and_touches_no_server() {
    let Stack { world, tenant, gateway } = &Stack::with_node_classes(&["--log-level=debug"]).await;
    world.create_all([node_class("a", json!({})), node_pool("own", json!({}), json!({"replicas": 1}))]).await;
    let running = world.until_claims("own", &["c1-m2"]).await.remove(0);
    let writes = gateway.writes();
    let mut impostor = tenant.clone();
    impostor.password = "mistyped-password".into();
    let mistyped = impostor.clouds_yaml(&gateway.keystone());
    let example = json!({"userData": example_text("user-data/rke2")});
    world.create_all([secret("mistyped", json!({"clouds.yaml": mistyped})), secret("example", example)]).await;

    let own_user_data = |reference: Value| json!({"join": null, "userDataSecretRef": reference});
    for (mistake, words) in [
        (
            json!({"cloudsSecretRef": {"cloud": "theirs"}}),
            "cloud: clouds.yaml has no cloud theirs; the choices are mine",
        ),
        (json!({"cloudsSecretRef": {"name": "mistyped"}}), "check the username, password, project and domains"),
        (json!({"cloudsSecretRef": {"name": "absent"}}), "cloudsSecretRef: Secret default/absent does not exist"),
        (
            json!({"region": "Two"}),
            "spec.openstack.region: the cloud has no Nova in region Two; the choices are RegionOne",
        ),
        (
            json!({"image": {"name": "node"}}),
            "image.name: Image node could not be found among the active ones; the choices are node-image",
        ),
        (
            json!({"image": {"name": null, "tags": ["x"]}}),
            "spec.openstack.image.tags: No active image has all of the tags x",
        ),
        (
            json!({"networks": [{"name": "net"}]}),
            "networks[0].name: Network net could not be found; the choices are nodes",
        ),
        (
            json!({"networks": [{"name": "nodes", "subnets": ["s"]}]}),
            "subnets: Subnet s could not be found; the choices are nodes",
        ),
        (
            json!({"networks": [{"name": "nodes", "floatingIPNetwork": "nodes"}]}),
            "could not be found; the choices are public",
        ),
        (
            json!({"securityGroups": ["web"]}),
            "securityGroups: Security group web could not be found; the choices are default",
        ),
        (
            json!({"flavors": ["c1-m3"]}),
            "spec.openstack.flavors: Flavor c1-m3 could not be found; the choices are c1-m2",
        ),
        (json!({"networks": [{"name": "public"}]}), "networks[0].name: Network public is external and not shared"),
        (json!({"networks": [{"name": "nodes", "portType": "sriov"}]}), "portType: there is no port type sriov"),
        (json!({"flavors": ["*-diskless"]}), "set spec.openstack.rootVolume.sizeGiB"),
        (json!({"zones": ["c"]}), "zones: The availability zone c could not be found; the choices are zone-a, zone-b"),
        (json!({"keyPair": "mine"}), "spec.openstack.keyPair: Key pair mine could not be found; there is none"),
        (json!({"rootVolume": {"sizeGiB": 20, "type": "ssd"}}), "rootVolume.type: Volume type ssd could not be found"),
        (own_user_data(json!({"name": "example"})), "still has the example's placeholder SERVER_ADDRESS"),
        (own_user_data(json!({"name": "example", "key": "value"})), "the Secret has no key value, only: userData"),
    ] {
        let patch = json!([{"op": "replace", "path": "/spec", "value": node_class("a", mistake)["spec"]}]).to_string();
        world.sandbox.kubectl(&["patch", "nodeclass", "a", "--type=json", "--patch", &patch], "").await.unwrap();
        world.until_condition("NodeClass", "a", "Ready", words).await;
    }
    assert_eq!(gateway.writes(), writes);
    assert_eq!(world.claims_of("own").await.iter().map(name).collect_vec(), [name(&running)]);
    let told = [world.manager.as_ref().unwrap().log(), json!(world.list("Event").await).to_string()].concat();
    assert!(!told.contains("mistyped-password") && !told.contains(tenant.password.rsplit('#').next().unwrap()));
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_sweep_asks_once_for_all_the_classes_of_a_project() {
    let mut stack = Stack::with_node_classes(&[]).await;
    let mut counts = Vec::new();
    for classes in [0..1, 1..10] {
        for index in classes {
            let class = format!("class-{index}");
            stack.world.create(node_class(&class, json!({"metadata": {"index": class}}))).await;
            stack.world.until_condition("NodeClass", &class, "Ready", "True").await;
        }
        let before = stack.gateway.log("").len();
        stack.world.start_manager(&[]).await;
        until("it has swept", async || stack.world.reconciles("sweep").await > 0).await;
        let is_ready = |class: &Value| condition(class, "Ready")["status"] == "True";
        assert!(stack.world.list("NodeClass").await.iter().all(is_ready));
        let requests = stack.gateway.log("").split_off(before);
        counts.push(
            requests
                .iter()
                .filter(|each| ["/servers", "/ports", "/volumes"].iter().any(|path| each.request.contains(path)))
                .count(),
        );
    }
    assert_eq!(counts, [3, 3]);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_machine_class_takes_clouds_yaml_too() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    let path = format!("keystone/users/{}/application_credentials", tenant.user);
    let credential = tenant.create(&path, "application_credential", json!({"name": "operator"})).await;
    let auth = json!({
        "auth_url": gateway.keystone(), "application_credential_id": credential["id"],
        "application_credential_secret": credential["secret"],
    });
    let clouds = json!({"clouds": {"other": {}, "mine": {"auth": auth, "auth_type": "v3applicationcredential"}}});
    let mut class = stack.class("a", json!({})).await;
    class["credentialsSecretRef"]["name"] = "file".into();
    world
        .create_all([
            secret("file", json!({"clouds.yaml": clouds.to_string(), "cloud": "mine"})),
            class,
            machine("one", "a"),
        ])
        .await;
    world.until_phase("one", "Running").await;
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn plan_follows_an_edit_of_the_flavors_and_a_mistyped_namespace_abandons_no_claim() {
    let Stack { world, tenant, .. } = &Stack::with_node_classes(&[]).await;
    let pool = |replicas| node_pool("own", json!({}), json!({"replicas": replicas}));
    world.create_all([node_class("a", json!({})), pool(1)]).await;
    let running = world.until_claims("own", &["c1-m2"]).await.remove(0);
    let edited = [node_class("a", json!({"flavors": ["c8-*"]})), pool(2)];
    world.sandbox.write("edited.yaml", &edited.iter().join("\n---\n")).unwrap();
    until("the flavors are published", async || world.inspect("status").await.contains("an hour")).await;
    let plan = world.inspect("plan -f edited.yaml").await;
    assert!(plan.contains("c8-m32"), "{plan}");

    let in_namespace = |namespace| json!({"spec": {"openstack": {"cloudsSecretRef": {"namespace": namespace}}}});
    world.patch("NodeClass", "a", in_namespace("mistyped")).await;
    world.until_condition("NodeClass", "a", "Ready", "not served").await;
    world.delete("NodePool", "own").await;
    world.delete("NodeClaim", &name(&running)).await;
    world.until_condition("NodeClaim", &name(&running), "Held", "Secret mistyped/openstack does not exist").await;
    world.patch("NodeClass", "a", in_namespace("default")).await;
    world.until_gone("NodeClaim", &name(&running)).await;
    assert!(tenant.list("servers").await.is_empty());
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn user_data_from_a_secret_reaches_the_server_filled_in() {
    let Stack { world, .. } = &Stack::with_node_classes(&[]).await;
    let class = node_class("a", json!({"join": null, "userDataSecretRef": {"name": "own", "key": "boot"}}));
    let user_data = secret("own", json!({"boot": "hostname: <<MACHINE_NAME>>\n"}));
    world.create_all([user_data, class, node_claim("one", json!({}))]).await;
    let uuid = server_id(&world.until_condition("NodeClaim", "one", "Ready", "True").await);
    assert_eq!(Tenant::user_data(&uuid).await, "hostname: one\n");
}
