//! Each mistake is reported by its field, creates nothing, and heals once it is corrected.

use http::Method;
use serde_json::json;

use crate::harness::objects::{Merge, condition, deployment, machine, says, secret};
use crate::harness::openstack::Stack;
use crate::harness::openstack::gateway::Fault;
use crate::harness::openstack::objects::{example, infrastructure, worker};
use crate::harness::openstack::rig::Tenant;

const NO_SUCH_ID: &str = "00000000-0000-4000-8000-000000000000";

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_wrong_class_shows_on_the_machine_and_its_deployment() {
    let stack = Stack::new().await;
    let Stack { world, tenant, gateway } = &stack;
    let good = stack.class("", json!({})).await;
    let flavor = format!("late-{}", tenant.project);
    let spec = |spec| json!({"providerSpec": {"spec": spec}});
    let wrong = tenant.credentials().with(json!({"authURL": gateway.keystone(), "password": "not-this-one"}));
    world.create(secret("wrong", wrong)).await;
    let mistakes = [
        (
            "password",
            json!({"credentialsSecretRef": {"name": "wrong"}}),
            "The request you have made requires authentication".into(),
        ),
        (
            "flavor",
            spec(json!({"flavorName": flavor})),
            format!("flavorName: Flavor {flavor} could not be found; the choices are c1-m2"),
        ),
        (
            "image",
            spec(json!({"imageName": "in:node-image,x"})),
            "imageName: Image in:node-image,x could not be found".into(),
        ),
        ("image-id", spec(json!({"imageID": NO_SUCH_ID})), format!("imageID: Image {NO_SUCH_ID} could not be found")),
        (
            "network",
            spec(json!({"networkID": NO_SUCH_ID})),
            format!("networkID: Network {NO_SUCH_ID} could not be found; the choices are nodes, public"),
        ),
        ("path", spec(json!({"subnetIDs": ["../ports"]})), "../ports could not be found".into()),
        ("range", spec(json!({"podNetworkCIDRs": ["10.0.0.0/33"]})), "is not a CIDR".into()),
        ("zone", spec(json!({"availabilityZone": "zone-x"})), "zone-x could not be found".into()),
        ("region", spec(json!({"region": "RegionTwo"})), "spec.region: the cloud has no Nova in region".into()),
        ("key", spec(json!({"keyName": "nobody"})), "Key pair nobody could not be found".into()),
        ("disk", spec(json!({"flavorName": "c2-m4-diskless"})), "set rootDiskSize".into()),
    ];
    for (name, mistake, _) in &mistakes {
        let template = json!({"spec": {"template": {"spec": {"class": {"name": name}}}}});
        world
            .create_all([
                good.clone().with(json!({"metadata": {"name": name}})).with(mistake.clone()),
                deployment(name, 1).with(template),
            ])
            .await;
    }
    for (name, _, words) in &mistakes {
        let pool =
            world.until_object("MachineDeployment", name, |pool| says(&pool["status"]["failedMachines"], words)).await;
        let failed = &pool["status"]["failedMachines"][0];
        assert_eq!(
            failed["lastOperation"]["errorCode"],
            if *name == "password" { "Unauthenticated" } else { "InvalidArgument" }
        );
        assert!(says(&condition(&pool, "ReplicaFailure"), words), "{pool}");
        world.until_last_operation(failed["name"].as_str().unwrap(), words).await;
    }
    assert_eq!(gateway.writes(), [""; 0]);

    Tenant::make_flavor(&flavor, json!({})).await;
    world.patch("Secret", "wrong", json!({"stringData": {"password": tenant.password}})).await;
    world.patch("MachineClass", "network", json!({"providerSpec": good["providerSpec"]})).await;
    for name in ["flavor", "password", "network"] {
        let healed = |pool: &serde_json::Value| {
            pool["status"]["availableReplicas"] == 1 && condition(pool, "ReplicaFailure").is_null()
        };
        world.until_object("MachineDeployment", name, healed).await;
    }
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn a_wrong_extension_object_has_the_right_code() {
    let Stack { world, tenant, .. } = &Stack::new().await;
    let configure =
        async |config| world.patch("Infrastructure", "nodes", json!({"spec": {"providerConfig": config}})).await;
    let set_password = async |password: &str| {
        world.patch("Secret", "cloudprovider", json!({"stringData": {"password": password}})).await
    };
    let limit_routers = async |count: u32| {
        Tenant::admin()
            .call(Method::PUT, &format!("neutron/quotas/{}", tenant.project), json!({"quota": {"router": count}}))
            .await
    };
    set_password("not-this-one").await;
    limit_routers(0).await;
    world.create(infrastructure().with(json!({"spec": {"providerConfig": {"floatingPoolName": "pubic", "networks": {"workers": "10.250.0.0/33"}}}}))).await;
    world.until_error("Infrastructure", "nodes", "requires authentication", "ERR_INFRA_UNAUTHENTICATED").await;
    world.until_warning("nodes", "requires authentication").await;
    set_password(&tenant.password).await;
    world
        .until_error(
            "Infrastructure",
            "nodes",
            "floatingPoolName: Network pubic could not be found",
            "ERR_CONFIGURATION_PROBLEM",
        )
        .await;
    assert_eq!(tenant.inventory().await, [""; 0]);
    configure(json!({"floatingPoolName": "public"})).await;
    world
        .until_error("Infrastructure", "nodes", "10.250.0.0/33 is not in a CIDR format", "ERR_CONFIGURATION_PROBLEM")
        .await;
    configure(json!({"networks": {"workers": null, "worker": "10.250.0.0/19"}})).await;
    world
        .until_error("Infrastructure", "nodes", "Quota exceeded for resources: ['router']", "ERR_INFRA_QUOTA_EXCEEDED")
        .await;
    limit_routers(1).await;
    let healed = world.until_succeeded("Infrastructure", "nodes").await;
    assert!(healed["status"]["lastError"].is_null() && healed["status"]["lastOperation"]["type"] == "Create");
    assert_eq!(
        tenant.inventory().await,
        [
            "keypairs default",
            "networks default",
            "ports ",
            "routers default",
            "security_groups default-nodes",
            "subnets default"
        ]
    );

    world.create(example("control-plane").with(json!({"spec": {"providerConfig": {"zone": "zone-x"}}}))).await;
    world
        .until_error(
            "ControlPlane",
            "cloud-provider",
            "spec.providerConfig.zone: The availability zone zone-x",
            "ERR_CONFIGURATION_PROBLEM",
        )
        .await;
    world.patch("ControlPlane", "cloud-provider", json!({"spec": {"providerConfig": {"zone": "zone-a"}}})).await;
    world.until_succeeded("ControlPlane", "cloud-provider").await;

    let pool =
        |flavor: &str| worker(&[json!({"machineType": flavor, "zones": ["zone-a"], "minimum": 1, "maximum": 1})]);
    tenant.set_quotas(json!({"cores": 1})).await;
    world.create(pool("c9-m9")).await;
    world.until_error("Worker", "pools", "Flavor c9-m9 could not be found", "ERR_CONFIGURATION_PROBLEM").await;
    world.patch("Worker", "pools", pool("c2-m4")).await;
    world
        .until_object("Worker", "pools", |worker| {
            says(&worker["status"]["lastError"]["codes"], "ERR_INFRA_QUOTA_EXCEEDED")
        })
        .await;
    tenant.set_quotas(json!({"cores": 2})).await;
    world.until_succeeded("Worker", "pools").await;
    assert_eq!(tenant.list("servers").await.len(), 1);
}

#[tokio::test]
#[ignore = "needs the OpenStack rig"]
async fn an_error_that_repeats_the_request_gives_no_secret_away() {
    let stack = Stack::with(Tenant::new().await, &["--log-level=debug"]).await;
    let Stack { world, tenant, gateway } = &stack;
    // The user data is short, so that it is not redacted merely for being a long run of base64.
    world.patch("Secret", "user-data", json!({"stringData": {"userData": "join-me"}})).await;
    gateway.once("POST /keystone", Fault::Echoed);
    gateway.once("GET /nova", Fault::Echoed);
    gateway.once("POST /nova", Fault::Echoed);
    world.create_all([stack.class("a", json!({})).await, machine("one", "a")]).await;
    world.until_phase("one", "Running").await;
    let told = world.manager.as_ref().unwrap().log() + &json!(world.list("Event").await).to_string();
    assert!(
        ["Keystone answered 400", "cannot list flavors", "cannot create the server"]
            .iter()
            .all(|error| told.contains(error)),
        "{told}"
    );
    for secret in [tenant.password.rsplit('#').next().unwrap(), "am9pbi1tZQ", "gAAAA"] {
        assert!(!told.contains(secret), "{secret} is in {told}");
    }
    assert!(told.contains(r#"user_data\":\"[redacted]"#), "{told}");
}
