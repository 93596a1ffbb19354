//! Infrastructure, ControlPlane and Worker, as far as they need no cloud.

use base64::Engine;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::objects::{Merge, deployment, machine, name, says, secret};
use crate::harness::openstack::all_crds;
use crate::harness::openstack::objects::{cluster, example, example_text, infrastructure, profile, text_of, worker};
use crate::harness::{World, until};

const KEYSTONE: &str = "https://keystone.invalid/v3";
const MISCONFIGURED: &str = "ERR_CONFIGURATION_PROBLEM";

/// Starts a world in which only the `openstack` loops run, so that no Machine is created and no cloud is called.
pub async fn without_machines(crds: &str) -> World {
    let mut world = World::plain(crds).await;
    world.configure("controllers={openstack}").await;
    world.start_manager(&[]).await;
    world
}

pub async fn with_inputs(world: World) -> World {
    let login = json!({"domainName": "d", "tenantName": "t", "username": "u", "password": "a\"b\\c\n"});
    world
        .create_all([
            secret("cloudprovider", login),
            secret("user-data", json!({"userData": "one"})),
            cluster(KEYSTONE),
        ])
        .await;
    world
}

/// Returns a patch that gives an object the provider status of a finished Infrastructure.
pub fn built() -> Value {
    let networks = json!({"id": "net", "floatingPool": {"id": "pool", "name": "public"}, "subnets": [{"purpose": "nodes", "id": "sub"}]});
    let status = json!({"node": {"keyName": "key"}, "securityGroups": [{"purpose": "nodes", "id": "sg", "name": "group"}], "networks": networks});
    json!({"spec": {"infrastructureProviderStatus": status}})
}

/// Gives each deployment the status of a finished rollout, as the `gardener` loops would, and waits for the Worker.
pub async fn roll_out(world: &World) -> Value {
    world.until_operation("Worker", "pools", "Processing", "rolled out").await;
    // The order is reversed because, once its pool is removed, `inline` is deleted as soon as `general` has rolled out.
    for deployment in world.list("MachineDeployment").await.into_iter().rev() {
        let replicas = &deployment["spec"]["replicas"];
        let generation = &deployment["metadata"]["generation"];
        let status = json!({"observedGeneration": generation, "replicas": replicas, "updatedReplicas": replicas, "availableReplicas": replicas});
        world.patch("MachineDeployment", &name(&deployment), json!({"status": status})).await;
    }
    world.until_succeeded("Worker", "pools").await
}

#[tokio::test]
async fn a_pool_becomes_a_class_a_secret_and_a_deployment_in_each_zone() {
    let world = with_inputs(without_machines(&all_crds()).await).await;
    let types = json!([{"name": "c2-m4", "cpu": "2", "memory": "4Gi"}]);
    world.patch("Cluster", "default", json!({"spec": {"cloudProfile": {"spec": {"machineTypes": types}}}})).await;
    let pool = json!({
        "minimum": 3, "maximum": 9, "maxSurge": 1, "nodeAgentSecretName": "agent", "volume": {"size": "50Gi"},
        "labels": {"example.com/team": "a"}, "taints": [{"key": "k", "effect": "NoSchedule"}],
        "machineControllerManager": {"machineDrainTimeout": "10m", "nodeConditions": ["A", "B"]},
        "clusterAutoscaler": {"scaleDownUnneededTime": "5m"}, "dataVolumes": [{"name": "extra", "size": "1Gi", "encrypted": true}],
        "providerConfig": {"nodeTemplate": {"capacity": {"gpu": 1}}, "machineLabels": [{"name": "cost", "value": "7"}]},
    });
    world.create(worker(std::slice::from_ref(&pool)).with(built())).await;
    let status = roll_out(&world).await["status"].take();
    let ranges = json!([{"name": "default-general-z1", "minimum": 2, "maximum": 5}, {"name": "default-general-z2", "minimum": 1, "maximum": 4}]);
    assert_eq!(status["machineDeployments"], ranges);
    assert!(says(&status["lastOperation"], "no effect here: spec.pools[0].dataVolumes[].encrypted"), "{status}");

    let class_name = "default-general-z2-9b6b6";
    let class = world.get("MachineClass", class_name).await;
    let second = world.get("MachineDeployment", "default-general-z2").await;
    let server = json!({
        "region": "RegionOne", "availabilityZone": "zone-b", "flavorName": "c2-m4", "imageName": "node-image", "keyName": "key",
        "networkID": "net", "subnetIDs": ["sub"], "securityGroups": ["group"], "podNetworkCIDRs": ["10.244.0.0/16"], "rootDiskSize": 50,
        "dataVolumes": [{"name": "extra", "sizeGiB": 1}],
        "tags": {"example.com-team": "a", "cost": "7", "kubernetes.io-cluster-default": "1", "kubernetes.io-role-node": "1"},
    });
    assert_eq!(class["providerSpec"]["spec"], server);
    assert_eq!(class["nodeTemplate"]["capacity"], json!({"cpu": "2", "gpu": "1", "memory": "4Gi"}));
    let stored = world.get("Secret", class_name).await;
    assert_eq!([text_of(&stored, "userData"), text_of(&stored, "authURL")], ["one", KEYSTONE]);
    let spec = &second["spec"];
    assert_eq!(
        [&spec["replicas"], &spec["minReadySeconds"], &spec["strategy"]["rollingUpdate"]["maxSurge"]],
        [1, 0, 1]
    );
    assert_eq!(
        [&spec["template"]["spec"]["drainTimeout"], &spec["template"]["spec"]["nodeConditions"]],
        ["10m", "A,B"]
    );
    let annotations = &second["metadata"]["annotations"];
    let sizes = ["min", "max"]
        .map(|end| &annotations[format!("cluster.x-k8s.io/cluster-api-autoscaler-node-group-{end}-size")]);
    assert_eq!(
        (sizes, &annotations["autoscaler.gardener.cloud/scale-down-unneeded-time"]),
        ([&json!("1"), &json!("4")], &json!("5m"))
    );

    // Fields that others have set stay, a reconcile with nothing to do writes to no child, and a deleted class is
    // created again.
    let theirs = json!({"spec": {"replicas": 3, "template": {"metadata": {"annotations": {"restarted": "now"}}}}});
    let edited = world.patch("MachineDeployment", "default-general-z2", theirs).await;
    world
        .patch(
            "MachineDeployment",
            "default-general-z2",
            json!({"status": {"observedGeneration": 2, "replicas": 3, "updatedReplicas": 3, "availableReplicas": 3}}),
        )
        .await;
    let before = world.manager_writes().len();
    assert_eq!(world.reconcile("Worker", "pools").await["status"]["lastOperation"]["type"], "Reconcile");
    let others: Vec<_> = world
        .manager_writes()
        .split_off(before)
        .into_iter()
        .filter(|write| {
            !["workers", "leases", "events", "configmaps"].contains(&write["objectRef"]["resource"].as_str().unwrap())
        })
        .collect();
    assert_eq!(
        (others, &world.get("MachineDeployment", "default-general-z2").await["spec"]),
        (Vec::new(), &edited["spec"])
    );
    world.delete("MachineClass", class_name).await;
    world
        .until_object("MachineClass", class_name, |again| {
            !again.is_null() && again["metadata"]["uid"] != class["metadata"]["uid"]
        })
        .await;

    world.patch("Cluster", "default", json!({"spec": {"shoot": {"spec": {"hibernation": {"enabled": true}}}}})).await;
    world
        .until_object("MachineDeployment", "default-general-z2", |deployment| deployment["spec"]["replicas"] == 0)
        .await;
    world.until_operation("Worker", "pools", "Processing", "rolled out").await;
    world.create(deployment("theirs", 0)).await;
    world.delete("Worker", "pools").await;
    world.until_gone("Worker", "pools").await;
    assert_eq!([world.names("MachineDeployment").await, world.names("MachineClass").await], [vec!["theirs"], vec![]]);
    assert_eq!(world.names("Secret").await, ["cloudprovider", "user-data"]);
}

#[tokio::test]
async fn a_pool_rolls_for_new_user_data_and_survives_its_image_leaving_the_profile() {
    let world = with_inputs(without_machines(&all_crds()).await).await;
    let regional = json!([{"name": "node", "versions": [{"version": "1.0.0", "image": "any", "regions": [{"name": "RegionOne", "id": "here"}]}]}]);
    world.patch("Cluster", "default", profile(json!({"machineImages": regional}))).await;
    let pool = json!({"zones": ["zone-a"]});
    let inline = json!({"name": "inline", "zones": ["zone-a"], "userDataSecretRef": null, "userData": base64::prelude::BASE64_STANDARD.encode("two")});
    world.create(worker(&[pool.clone(), inline]).with(built())).await;
    let images = roll_out(&world).await["status"]["providerStatus"]["machineImages"].take();
    assert_eq!(images, json!([{"name": "node", "version": "1.0.0", "architecture": "amd64", "id": "here"}]));
    let classes = world.names("MachineClass").await;
    assert_eq!(text_of(&world.get("Secret", &classes[1]).await, "userData"), "two");

    world.patch("Cluster", "default", profile(json!({"machineImages": []}))).await;
    world.patch("Secret", "user-data", json!({"stringData": {"userData": "new"}})).await;
    let deployment = world
        .until_object("MachineDeployment", "default-general-z1", |deployment| deployment["metadata"]["generation"] == 2)
        .await;
    let class =
        world.get("MachineClass", deployment["spec"]["template"]["spec"]["class"]["name"].as_str().unwrap()).await;
    assert!(name(&class) != classes[0] && class["providerSpec"]["spec"]["imageID"] == "here", "{class}");

    // A pool that is removed from the spec is deleted only once the other pools have rolled out.
    world.patch("Worker", "pools", worker(&[pool])).await;
    world.until_operation("Worker", "pools", "Processing", "rolled out").await;
    assert_eq!(world.names("MachineDeployment").await.len(), 2);
    roll_out(&world).await;
    assert_eq!(
        [world.names("MachineDeployment").await, world.names("MachineClass").await],
        [["default-general-z1"], [&name(&class)]]
    );
}

#[tokio::test]
async fn an_edit_that_the_machines_could_not_follow_changes_nothing() {
    let world = with_inputs(without_machines(&all_crds()).await).await;
    let pools = |zones: [&str; 2]| worker(&[json!({"maximum": 20, "zones": zones})]).with(built());
    world.create(pools(["zone-a", "zone-b"])).await;
    roll_out(&world).await;
    let old_class = world.names("MachineClass").await.remove(0);
    world.create(machine("old", &old_class).with(json!({"spec": {"providerID": "openstack:///RegionOne/1"}}))).await;

    // During a rollout, the old class gets the new credentials and Keystone URL too.
    world.create(secret("other", json!({"applicationCredentialID": "i", "applicationCredentialSecret": "s"}))).await;
    world.patch("Secret", "user-data", json!({"stringData": {"userData": "new"}})).await;
    world.until_operation("Worker", "pools", "Processing", "rolled out").await;
    world.patch("Worker", "pools", json!({"spec": {"secretRef": {"name": "other"}}})).await;
    world.patch("Cluster", "default", profile(json!({"keystoneURL": "https://moved.invalid"}))).await;
    world.until_object("MachineClass", &old_class, |class| class["credentialsSecretRef"]["name"] == "other").await;
    world.until_object("Secret", &old_class, |secret| text_of(secret, "authURL") == "https://moved.invalid").await;

    let shoot = |id: Value| json!({"spec": {"shoot": {"status": {"technicalID": id}}}});
    let label = |value: Value| json!({"spec": {"replicas": 8, "template": {"metadata": {"labels": {"team": value}}}}});
    let zones = |zones| json!({"spec": {"pools": pools(zones)["spec"]["pools"]}});
    for (kind, name, edit, undo, words) in [
        ("Worker", "pools", zones(["zone-b", "zone-a"]), zones(["zone-a", "zone-b"]), "has servers in zone-a"),
        (
            "Worker",
            "pools",
            json!({"spec": {"region": "Two"}}),
            json!({"spec": {"region": "RegionOne"}}),
            "spec.region: cannot change",
        ),
        ("Cluster", "default", shoot("other".into()), shoot(Value::Null), "technicalID: cannot change"),
        (
            "MachineDeployment",
            "default-general-z1",
            label("a b".into()),
            label(Value::Null),
            "default-general-z1: spec.template",
        ),
    ] {
        world.patch(kind, name, edit).await;
        world.until_error("Worker", "pools", words, MISCONFIGURED).await;
        world.patch(kind, name, undo).await;
        world.until_operation("Worker", "pools", "Processing", "rolled out").await;
    }
    assert_eq!(
        world.list("MachineDeployment").await.iter().map(|each| &each["spec"]["replicas"]).collect::<Vec<_>>(),
        [8, 1]
    );
    let retype = world
        .sandbox
        .kubectl(&["patch", "worker", "pools", "--type=merge", r#"--patch={"spec":{"type":"aws"}}"#], "")
        .await;
    assert!(retype.unwrap_err().to_string().contains("spec.type: Invalid value"));
}

#[tokio::test]
async fn a_deployments_failure_has_the_right_code_before_any_machine_shows_it() {
    let world = with_inputs(without_machines(&all_crds()).await).await;
    // The driver refuses this class without asking a cloud.
    world.patch("Cluster", "default", json!({"spec": {"shoot": {"spec": {"networking": {"pods": "nonsense"}}}}})).await;
    world.create(worker(&[json!({"zones": ["zone-a"]})]).with(built())).await;
    world.until_operation("Worker", "pools", "Processing", "rolled out").await;
    let failure = json!({"type": "ReplicaFailure", "status": "True", "message": "the class does not work"});
    world
        .patch(
            "MachineDeployment",
            "default-general-z1",
            json!({"status": {"observedGeneration": 1, "conditions": [failure]}}),
        )
        .await;
    world.until_error("Worker", "pools", "the class does not work", MISCONFIGURED).await;
}

#[tokio::test]
async fn a_control_plane_becomes_three_secrets() {
    let world = with_inputs(without_machines(&all_crds()).await).await;
    let authority = machinist::sandbox::Authority::new().unwrap().certificate();
    let classes = json!([{"name": "outer", "floatingNetworkID": "own"}]);
    let config = json!({
        "keystoneURLs": [{"region": "RegionOne", "url": "https://near.invalid", "caCert": authority}],
        "constraints": {"floatingPools": [{"name": "pub*", "loadBalancerClasses": classes}], "loadBalancerProviders": [{"name": "ovn"}]},
        "dhcpDomain": "nova.local",
    });
    world.patch("Cluster", "default", profile(config)).await;
    world.create_all([secret("cloud-provider-disk-config", json!({"mine": "kept"})), example("control-plane")]).await;
    let expect = async |words, code| world.until_error("ControlPlane", "cloud-provider", words, code).await;
    expect("loadBalancerProvider: \"amphora\" is not among", MISCONFIGURED).await;
    let gates = json!({"featureGates": {"B": false, "A": true}});
    world
        .patch(
            "ControlPlane",
            "cloud-provider",
            json!({"spec": {"providerConfig": {"loadBalancerProvider": "ovn", "cloudControllerManager": gates}}}),
        )
        .await;
    expect("the namespace has 0 Infrastructures", "ERR_RETRYABLE_CONFIGURATION_PROBLEM").await;
    world.patch("ControlPlane", "cloud-provider", built()).await;
    expect("the Secret cloud-provider-disk-config exists and is left alone", MISCONFIGURED).await;
    world.delete("Secret", "cloud-provider-disk-config").await;
    world.until_succeeded("ControlPlane", "cloud-provider").await;

    let main = world.get("Secret", "cloud-provider-config").await;
    let file = text_of(&main, "cloudprovider.conf");
    for lines in [
        "auth-url=\"https://near.invalid\"\n",
        "password=\"a\\\"b\\\\c\"\nregion=\"RegionOne\"\nca-file=",
        "[Metadata]\nrequest-timeout=1m0s\ndhcp-domain=\"nova.local\"\n",
        "[LoadBalancerClass \"outer\"]\nfloating-network-id=\"own\"\n",
    ] {
        assert!(file.contains(lines), "{lines} is not in {file}");
    }
    assert_eq!(
        [text_of(&main, "feature-gates"), text_of(&main, "keystone-ca.crt")],
        ["--feature-gates=A=true,B=false", &authority]
    );

    world.patch("Secret", "cloudprovider", json!({"stringData": {"password": "rotated"}})).await;
    let rotated = async |name| text_of(&world.get("Secret", name).await, "cloudprovider.conf").contains("\"rotated\"");
    until("the files have the new password", async || {
        rotated("cloud-provider-disk-config-csi").await && rotated("cloud-provider-config").await
    })
    .await;
    world.delete("ControlPlane", "cloud-provider").await;
    world.until_gone("ControlPlane", "cloud-provider").await;
    assert_eq!(world.names("Secret").await, ["cloudprovider", "user-data"]);
}

#[tokio::test]
async fn what_is_out_of_scope_is_refused_by_name_and_other_types_are_left_alone() {
    let world = with_inputs(without_machines(&all_crds()).await).await;
    let config = |config| json!({"spec": {"providerConfig": config}});
    let operation = |operation| json!({"metadata": {"annotations": {"gardener.cloud/operation": operation}}});
    let other =
        world.create(infrastructure().with(json!({"metadata": {"name": "other"}, "spec": {"type": "aws"}}))).await;
    world.create(deployment("default-general-z1", 0)).await;
    for (index, (object, words)) in [
        (
            infrastructure().with(config(json!({"networks": {"ipv6": {"nodeCIDR": "fd00::/48"}}}))),
            "networks.ipv6.nodeCIDR: must be a /64",
        ),
        (
            infrastructure().with(config(json!({"networks": {"shareNetwork": {"enabled": true}}}))),
            "networks.shareNetwork: Manila",
        ),
        (infrastructure().with(operation("migrate")), "migrate: migration is not supported"),
        (
            infrastructure().with(json!({"spec": {"secretRef": {"namespace": "kube-system"}}})),
            "--secret-namespace kube-system",
        ),
        (
            example("control-plane").with(config(json!({"storage": {"csiManila": {"enabled": true}}}))),
            "storage.csiManila: Manila",
        ),
        (
            example("control-plane").with(config(json!({"cloudControllerManager": {"image": "x"}}))),
            "cloudControllerManager.image: unknown field",
        ),
        (worker(&[json!({})]).with(operation("restore")), "restore: migration is not supported"),
        (worker(&[json!({}), json!({})]), "spec.pools[1].name: another pool is called general"),
        (worker(&[json!({})]).with(built()), "the MachineDeployment default-general-z1 exists and is left alone"),
    ]
    .into_iter()
    .enumerate()
    {
        let kind = object["kind"].as_str().unwrap().to_owned();
        let name = format!("case-{index}");
        world.create(object.with(json!({"metadata": {"name": name}}))).await;
        let refused = world.until_object(&kind, &name, |object| says(&object["status"]["lastError"], words)).await;
        assert_eq!(refused["status"]["lastError"]["codes"], json!([MISCONFIGURED]));
    }
    let capabilities = json!({"spec": {"cloudProfile": {"spec": {"machineCapabilities": [{"name": "architecture"}]}}}});
    world.patch("Cluster", "default", capabilities).await;
    world
        .until_error(
            "Worker",
            "case-8",
            "machineCapabilities: choosing by capabilities is not supported",
            MISCONFIGURED,
        )
        .await;
    world
        .patch("Cluster", "default", json!({"spec": {"shoot": {"spec": {"networking": {"ipFamilies": ["IPv6"]}}}}}))
        .await;
    world.until_error("Worker", "case-8", "ipFamilies: IPv6 without IPv4", MISCONFIGURED).await;
    assert_eq!(world.get("Infrastructure", "other").await, other);

    // An Infrastructure that never created anything can be deleted without a cloud.
    world.delete("Infrastructure", "case-3").await;
    world.until_gone("Infrastructure", "case-3").await;
}

#[tokio::test]
async fn new_crds_without_their_rights_do_not_stop_a_manager() {
    let mut world = World::unmanaged().await;
    world.kubectl("delete role machinist:default:openstack").await;
    world.sandbox.install_crds(&Api::Extensions.manifests()).await.unwrap();
    world.start_manager(&[]).await;
    assert!(world.manager.as_ref().unwrap().log().contains("not serving openstack"));
    world.let_the_manager_work().await;
    let refusal = world
        .machinist(&["run", "--kubeconfig=manager.kubeconfig", "--namespace=default", "--controllers=*,openstack"])
        .await
        .unwrap_err();
    assert!(refusal.contains("may not get infrastructures"), "{refusal}");
}

#[test]
fn both_examples_of_user_data_pin_the_name_and_set_the_external_provider() {
    for (example, name, provider) in [
        ("kubeadm", "/nodeRegistration/name", "/nodeRegistration/kubeletExtraArgs/0"),
        ("k3s", "/node-name", "/kubelet-arg/0"),
    ] {
        let file =
            serde_saphyr::from_str::<Value>(&example_text(&format!("user-data/{example}"))).unwrap()["write_files"][0]
                ["content"]
                .take();
        let config: Value = serde_saphyr::from_str(file.as_str().unwrap()).unwrap();
        assert_eq!(config.pointer(name).unwrap(), "<<MACHINE_NAME>>");
        assert!(says(config.pointer(provider).unwrap(), "external"));
        assert!(
            ["API_ENDPOINT", "CA_HASH", "<<BOOTSTRAP_TOKEN>>"].iter().all(|placeholder| says(&config, placeholder))
        );
    }
}
