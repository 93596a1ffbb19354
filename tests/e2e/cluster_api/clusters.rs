//! The Cluster loop.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::providers::{clones, management};
use crate::harness::cluster_api::{crds, object, open_crd, speak_v1beta2};
use crate::harness::objects::{Merge, condition, is_deleted, says, secret};
use crate::harness::provider::{self, Contract, Provider, provider_deployment, reference};
use crate::harness::{World, until};

/// Returns the Secret with the CA of the `world`'s own API server, for the Cluster `main`.
pub fn authority(world: &World) -> Value {
    let read = |file| std::fs::read_to_string(world.sandbox.path(file)).unwrap();
    let labels = json!({"cluster.x-k8s.io/cluster-name": "main"});
    secret("main-ca", json!({"tls.crt": read("ca.crt"), "tls.key": read("ca.key")}))
        .with(json!({"metadata": {"labels": labels}, "type": "cluster.x-k8s.io/secret"}))
}

pub fn endpoint(world: &World) -> Value {
    let kubeconfig: Value = serde_json::from_slice(&std::fs::read(world.sandbox.kubeconfig("admin")).unwrap()).unwrap();
    let port = kubeconfig["clusters"][0]["cluster"]["server"].as_str().unwrap().rsplit(':').next().unwrap();
    json!({"host": "127.0.0.1", "port": port.parse::<u16>().unwrap()})
}

/// Returns the Cluster `main`, whose control plane is the `world`'s own, with what it refers to.
pub fn hosted_cluster(world: &World) -> [Value; 3] {
    [
        authority(world),
        provider::object("BoxCluster", "main", json!({"willServeAt": endpoint(world)})),
        object("Cluster", "main", json!({"infrastructureRef": reference("BoxCluster", "main")})),
    ]
}

async fn a_cluster_is_set_up_and_deleted_in_order(contract: Contract) {
    let world = management(&crds(), contract).await;
    let [authority, infrastructure, cluster] = hosted_cluster(&world);
    let test = async {
        world.create(cluster).await;
        world.until_condition("Cluster", "main", "InfrastructureReady", "BoxCluster main does not exist").await;
        world.create(infrastructure).await;
        let cluster = world.until_condition("Cluster", "main", "InfrastructureReady", "True").await;
        assert_eq!(cluster["spec"]["controlPlaneEndpoint"], endpoint(&world));
        assert!(says(&condition(&cluster, "RemoteConnectionProbe"), "main-ca with the cluster's CA"), "{cluster}");
        assert_eq!(condition(&cluster, "ControlPlaneInitialized")["status"], "False");
        let domains = world.kubectl("get cluster main --output=jsonpath={.status.failureDomains[*].name}").await;
        assert_eq!(domains, "rack-1 rack-2");

        world.create(authority.clone().with(json!({"stringData": {"tls.key": "none"}}))).await;
        world.until_condition("Cluster", "main", "RemoteConnectionProbe", "tls.key is no").await;
        world.patch("Secret", "main-ca", json!({"stringData": authority["stringData"]})).await;
        world.create(provider_deployment("pool", "main", 2)).await;
        world.until_rolled_out().await;
        let counted =
            world.until_object("Cluster", "main", |cluster| cluster["status"]["workers"]["availableReplicas"] == 2);
        assert_eq!(counted.await["status"]["phase"], "Provisioned");
        world.kubectl("wait cluster/main --for=condition=Available --timeout=120s").await;
        let kubeconfig = world.get("Secret", "main-kubeconfig").await;
        let text = BASE64_STANDARD.decode(kubeconfig["data"]["value"].as_str().unwrap()).unwrap();
        world.sandbox.write("issued.kubeconfig", str::from_utf8(&text).unwrap()).unwrap();
        assert!(world.kubectl("auth whoami --kubeconfig=issued.kubeconfig").await.contains("system:masters"));
        assert_eq!(kubeconfig["metadata"]["ownerReferences"][0]["kind"], "Cluster");

        world.patch("Cluster", "main", json!({"spec": {"paused": true}})).await;
        world.until_condition("MachineDeployment", "pool", "Paused", "Its Cluster").await;
        world.delete("Cluster", "main").await;
        world.until_condition("Cluster", "main", "Paused", "True").await;
        world.until_idle().await;
        assert!(!is_deleted(&world.get("MachineDeployment", "pool").await));
        assert_eq!(world.get("Secret", "main-kubeconfig").await["data"], kubeconfig["data"]);

        world.patch("Cluster", "main", json!({"spec": {"paused": false}})).await;
        world.until_gone("Cluster", "main").await;
        assert_eq!(clones(&world).await, [[""; 0]; 2]);
        for kind in ["MachineDeployment", "Machine", "BoxCluster", "Node"] {
            assert_eq!(world.names(kind).await, [""; 0], "{kind}");
        }
    };
    Provider { contract, management: &world, workloads: &[("main", &world)] }.during(test).await;
}

#[tokio::test]
async fn in_v1beta1_a_cluster_is_set_up_and_deleted_in_order() {
    a_cluster_is_set_up_and_deleted_in_order(Contract::V1beta1).await;
}

#[tokio::test]
async fn in_v1beta2_a_cluster_is_set_up_and_deleted_in_order() {
    speak_v1beta2();
    a_cluster_is_set_up_and_deleted_in_order(Contract::V1beta2).await;
}

#[tokio::test]
async fn a_hosted_control_plane_is_followed_and_what_cannot_be_served_is_named() {
    const GROUP: &str = "controlplane.cluster.x-k8s.io";
    speak_v1beta2();
    let labelled = json!({"cluster.x-k8s.io/v1beta2": "v1"});
    let more = [
        open_crd(GROUP, "HostedControlPlane", &["v1"], labelled.clone()),
        open_crd(GROUP, "BareControlPlane", &["v1"], json!({})),
        open_crd("example.com", "FarControlPlane", &["v1"], labelled),
    ];
    let world = management(&format!("{}\n---\n{}", crds(), more.join("\n---\n")), Contract::V1beta2).await;
    let apply = async |name: &str, spec: Value| {
        let plane = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "HostedControlPlane", "metadata": {"name": name}, "spec": spec});
        world.sandbox.kubectl(&["apply", "--filename=-"], &plane.to_string()).await.unwrap();
    };
    apply("made-of-machines", json!({"machineTemplate": {}})).await;
    apply("main", json!({"controlPlaneEndpoint": endpoint(&world)})).await;

    let plane = |group, kind, name| json!({"controlPlaneRef": {"apiGroup": group, "kind": kind, "name": name}});
    for (name, spec, which, said) in [
        ("class", json!({"topology": {"version": "v1.34.0"}}), "Available", "spec.topology: a ClusterClass needs"),
        ("kubeadm", plane(GROUP, "KubeadmControlPlane", "a"), "Available", "KubeadmControlPlane a needs"),
        ("machines", plane(GROUP, "HostedControlPlane", "made-of-machines"), "Available", "is made of Machines"),
        ("missing", plane(GROUP, "HostedControlPlain", "a"), "ControlPlaneAvailable", "check the spelling"),
        (
            "unlabelled",
            plane(GROUP, "BareControlPlane", "a"),
            "ControlPlaneAvailable",
            "kubectl label crd barecontrolplanes",
        ),
        (
            "forbidden",
            plane("example.com", "FarControlPlane", "a"),
            "ControlPlaneAvailable",
            "add example.com to the chart's",
        ),
    ] {
        world.create(object("Cluster", name, spec)).await;
        world.until_condition("Cluster", name, which, said).await;
    }
    world.create(provider_deployment("refused", "machines", 1)).await;
    world.until_condition("MachineDeployment", "refused", "Paused", "Its Cluster is refused").await;
    assert!(world.names("MachineSet").await.is_empty());
    world.kubectl("delete cluster class kubeadm machines missing --timeout=120s").await;

    // None of those holds up another Cluster, whose provider writes the kubeconfig.
    world.create_all([authority(&world), object("Cluster", "main", plane(GROUP, "HostedControlPlane", "main"))]).await;
    world.until_object("Cluster", "main", |cluster| cluster["spec"]["controlPlaneEndpoint"] == endpoint(&world)).await;
    world.until_condition("Cluster", "main", "ControlPlaneInitialized", "NotInitialized").await;
    assert!(world.get("Secret", "main-kubeconfig").await.is_null());
    world.create(world.kubeconfig_secret("main", "admin").await).await;
    let ready = r#"{"status":{"initialization":{"controlPlaneInitialized":true}}}"#;
    world.kubectl(&format!("patch hostedcontrolplane main --subresource=status --type=merge --patch={ready}")).await;
    world.until_condition("Cluster", "main", "Available", "True").await;
    world.kubectl("delete cluster main --timeout=120s").await;
    assert_eq!(
        world.kubectl("get hostedcontrolplanes --output=jsonpath={.items[*].metadata.name}").await,
        "made-of-machines"
    );
}

#[tokio::test]
async fn deleting_the_clusters_crd_deletes_no_machine() {
    // The comment keeps this control plane, which loses a CRD, from being used for another test.
    let world = management(&format!("# loses a CRD\n{}", crds()), Contract::V1beta1).await;
    let test = async {
        world.create_all(hosted_cluster(&world)).await;
        world.create(provider_deployment("pool", "main", 1)).await;
        world.until_rolled_out().await;
        world.kubectl("delete crd clusters.cluster.x-k8s.io --wait=false").await;
        world.until_condition("Cluster", "main", "Deleting", "machinist/protect=false").await;
        world.until_idle().await;
        assert!(
            !is_deleted(&world.get("MachineDeployment", "pool").await) && !is_deleted(&world.list("Machine").await[0])
        );
        world.annotate("Cluster", "main", "machinist/protect", "false").await;
        until("all has gone", async || world.names("BoxCluster").await.is_empty()).await;
    };
    Provider { contract: Contract::V1beta1, management: &world, workloads: &[("main", &world)] }.during(test).await;
}

#[tokio::test]
async fn a_machine_can_be_applied_twice_and_goes_with_its_namespace_as_its_vm_does() {
    speak_v1beta2();
    let mut world = World::plain(&format!("# loses a namespace\n{}{}", crds(), Contract::V1beta2.crds())).await;
    world.api = Api::ClusterApi;
    world.kubectl("create namespace team").await;
    world.configure("allNamespaces=true").await;
    world.sandbox.start_controllers().await.unwrap();
    world.start_manager(&[]).await;
    let spec = json!({
        "clusterName": "main",
        "bootstrap": {"dataSecretName": "join"},
        "infrastructureRef": reference("BoxMachine", "one"),
    });
    let in_team = |object: Value| object.with(json!({"metadata": {"namespace": "team"}}));
    world
        .create_all(
            [object("Cluster", "main", json!({"paused": false})), provider::object("BoxMachine", "one", json!({}))]
                .map(in_team),
        )
        .await;
    let machine = in_team(object("Machine", "one", spec)).to_string();
    for _ in 0..2 {
        world.sandbox.kubectl(&["apply", "--server-side", "--filename=-"], &machine).await.unwrap();
        world
            .until_object("Machine", "team/one", |machine| {
                machine["spec"]["infrastructureRef"]["apiVersion"].is_string()
            })
            .await;
    }

    world.patch("Machine", "team/one", json!({"spec": {"providerID": "box:///one"}})).await;
    world.kubectl("delete namespace team --wait=false").await;
    world.until_gone("Machine", "team/one").await;
    world.until_gone("Cluster", "team/main").await;
}
