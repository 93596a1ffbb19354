//! NodePools whose VMs a Cluster API provider makes.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::clusters::hosted_cluster;
use super::providers::clones;
use crate::harness::cluster_api::{crds, object, speak_v1beta2};
use crate::harness::node_pool::{node_class, node_pool, overlay};
use crate::harness::objects::{Merge, is_deleted, name, says};
use crate::harness::provider::{Contract, Provider, provider_deployment, reference, template};
use crate::harness::provisioner::{TYPE, label, one_of, workload};
use crate::harness::{World, until};

const CONTRACT: Contract = Contract::V1beta2;
const ZONE: &str = "topology.kubernetes.io/zone";

/// Returns the NodeClass `a` of the Cluster `main`.
pub fn class_of(bootstrap: Value, infrastructure: &[Value]) -> Value {
    let spec = json!({"clusterRef": {"name": "main"}, "version": "v1.34.3", "bootstrapRef": bootstrap, "infrastructureRefs": infrastructure});
    let mut class = node_class("a", json!({"clusterAPI": spec}));
    class["spec"].as_object_mut().unwrap().remove("machineClassRef");
    class
}

pub fn box_class(sizes: &[&str]) -> Value {
    let sizes: Vec<_> = sizes.iter().map(|size| reference("BoxMachineTemplate", size)).collect();
    class_of(reference("BootConfigTemplate", "boot"), &sizes)
}

pub fn sized_template(name: &str, cpu: u32) -> Value {
    let key = |name| format!("capacity.cluster-autoscaler.kubernetes.io/{name}");
    let annotations = json!({key("cpu"): cpu.to_string(), key("memory"): format!("{}Gi", cpu * 2)});
    template("BoxMachineTemplate", name, json!({"size": name})).with(json!({"metadata": {"annotations": annotations}}))
}

pub async fn empty_world() -> World {
    speak_v1beta2();
    let mut world = World::bare(&(crds() + &Api::NodePool.manifests() + &CONTRACT.crds())).await;
    world.api = Api::ClusterApi;
    world
}

/// The cloud's kubelets join for the provider's VMs.
pub fn provider(world: &World) -> Provider<'_> {
    Provider { contract: CONTRACT, management: world, workloads: &[] }
}

async fn started_world() -> World {
    let mut world = empty_world().await;
    start(&mut world).await;
    world
}

async fn start(world: &mut World) {
    world.start_cloud(&["--join=box://"]).await;
    world.start_manager(&["--consolidate-after=1s"]).await;
    world.sandbox.start_controllers().await.unwrap();
    world.create(template("BootConfigTemplate", "boot", json!({}))).await;
}

#[tokio::test]
async fn templates_are_instance_types_and_a_claim_is_a_machine() {
    let world = started_world().await;
    let test = async {
        let until_it_says = async |said: &str| world.until_condition("NodeClass", "a", "Ready", said).await;
        world.create(box_class(&["small", "large"])).await;
        until_it_says("Cluster default/main does not exist").await;
        world.create_all(hosted_cluster(&world)).await;
        world.create(sized_template("small", 2)).await;
        until_it_says("infrastructureRefs[1]: BoxMachineTemplate default/large does not exist").await;
        world.create(template("BoxMachineTemplate", "large", json!({"size": "large"}))).await;
        until_it_says("annotate it with capacity.cluster-autoscaler.kubernetes.io/cpu").await;
        world
            .patch("BoxMachineTemplate", "large", json!({"status": {"capacity": {"cpu": "8", "memory": "8Gi"}}}))
            .await;
        let offered = until_it_says("True").await["status"]["instanceTypes"].take();
        assert!(offered[0]["name"] == "small" && offered[1]["zones"] == json!(["rack-1", "rack-2"]), "{offered}");

        let pool = node_pool("pool", json!({}), json!({"disruption": {"consolidateAfter": "0s"}}));
        let web = workload("Deployment", "web", "1", json!({"nodeSelector": {ZONE: "rack-2"}}));
        world.create_all([pool, web.with(json!({"spec": {"replicas": 8}}))]).await;
        world.until_all_run("web", 8).await;
        let claim = world.until_claims("pool", &["large"]).await.remove(0);
        let machine = world.until_condition("Machine", &name(&claim), "Available", "True").await;
        assert!(
            machine["spec"]["failureDomain"] == "rack-2"
                && machine["spec"]["providerID"] == claim["status"]["providerID"]
        );
        assert_eq!(world.get("BoxMachine", &name(&claim)).await["spec"]["size"], "large");
        let status = world.inspect("status").await;
        assert_eq!(status.matches(&name(&claim)).count(), 1, "the claim stands for its Machine: {status}");

        world.patch("Deployment", "web", json!({"spec": {"replicas": 1}})).await;
        let small = name(&world.until_claims("pool", &["small"]).await[0]);
        assert_eq!(
            (world.names("Machine").await, clones(&world).await),
            (vec![small.clone()], [vec![small.clone()], vec![small.clone()]])
        );

        // An overlay's price decides, and so does a template that leaves the class.
        world.create(overlay("cheap", json!({"requirements": [one_of(TYPE, &["large"])], "price": "0.01"}))).await;
        world.until_claims("pool", &["large"]).await;
        world.patch("NodeClass", "a", json!({"spec": box_class(&["small"])["spec"]})).await;
        let small = name(&world.until_claims("pool", &["small"]).await[0]);

        world.delete("Machine", &small).await;
        world.until_gone("NodeClaim", &small).await;
        world.until_claims("pool", &["small"]).await;
        world.delete("Deployment", "web").await;
        world.until_claims("pool", &[]).await;
        assert_eq!(clones(&world).await, [[""; 0]; 2]);
        assert!(world.names("Machine").await.is_empty() && world.names("Node").await.is_empty());
    };
    provider(&world).during(test).await;
}

#[tokio::test]
async fn a_template_that_fails_gives_way_and_a_deleted_cluster_gets_no_machine() {
    let world = started_world().await;
    let test = async {
        let broken =
            sized_template("broken", 2).with(json!({"spec": {"template": {"spec": {"fail": "no such image"}}}}));
        world.create_all(hosted_cluster(&world)).await;
        world.create_all([broken, sized_template("large", 8), box_class(&["broken", "large"])]).await;
        let pool = node_pool("pool", json!({}), json!({"disruption": {"consolidateAfter": "Never"}}));
        world.create_all([pool, workload("Deployment", "web", "1", json!({}))]).await;
        world.until_all_run("web", 1).await;
        assert_eq!(label(&world.until_claims("pool", &["large"]).await[0], TYPE), "large");
        assert!(
            world.events_with_reason("LaunchFailed").await.iter().any(|event| event.message.contains("no such image"))
        );

        world.delete("Cluster", "main").await;
        world.until_gone("Cluster", "main").await;
        until("no claim is left", async || world.names("NodeClaim").await.is_empty()).await;
        assert!(says(&world.until_condition("NodeClass", "a", "Ready", "False").await, "Cluster default/main"));
        assert_eq!(clones(&world).await, [[""; 0]; 2]);
        assert!(world.names("Machine").await.is_empty());
    };
    provider(&world).during(test).await;
}

/// Creates a Cluster, and a static pool of one machine in it. Returns that machine's name.
async fn one_claim(world: &World) -> String {
    world.create_all(hosted_cluster(world)).await;
    world
        .create_all([
            sized_template("small", 2),
            box_class(&["small"]),
            node_pool("pool", json!({}), json!({"replicas": 1})),
        ])
        .await;
    name(&world.until_claims("pool", &["small"]).await[0])
}

#[tokio::test]
async fn no_set_or_health_check_takes_a_claims_machine() {
    let world = started_world().await;
    let test = async {
        let claim = one_claim(&world).await;
        let all = json!({"matchLabels": {"cluster.x-k8s.io/cluster-name": "main"}});
        let template = provider_deployment("", "main", 0)["spec"]["template"]
            .take()
            .with(json!({"metadata": {"labels": all["matchLabels"]}}));
        world.annotate("Machine", &claim, "cluster.x-k8s.io/remediate-machine", "").await;
        world
            .create(object(
                "MachineSet",
                "all",
                json!({"clusterName": "main", "replicas": 0, "selector": all, "template": template}),
            ))
            .await;
        world.create(object("MachineHealthCheck", "all", json!({"clusterName": "main", "selector": all}))).await;
        world.until_object("MachineHealthCheck", "all", |check| check["status"]["expectedMachines"] == 0).await;
        world
            .until_object("MachineSet", "all", |set| {
                set["status"]["observedGeneration"] == set["metadata"]["generation"]
            })
            .await;
        let machine = world.get("Machine", &claim).await;
        assert!(!is_deleted(&machine) && !says(&machine["status"], "WaitingForRemediation"), "{machine}");

        // The class's zones outlast a write in v1beta1, which has no such list.
        world.annotate("Cluster", "main", "cluster.x-k8s.io/paused", "").await;
        world.until_condition("NodeClass", "a", "Ready", "the annotation cluster.x-k8s.io/paused").await;

        world.kubectl("annotate clusters.v1beta1.cluster.x-k8s.io main cluster.x-k8s.io/paused-").await;
        let class = world.until_condition("NodeClass", "a", "Ready", "True").await;
        assert_eq!(class["status"]["instanceTypes"][0]["zones"], json!(["rack-1", "rack-2"]));
    };
    provider(&world).during(test).await;
}

#[tokio::test]
async fn the_sweep_finds_the_machine_of_a_lost_claim() {
    let mut world = started_world().await;
    provider(&world).during(async { drop(one_claim(&world).await) }).await;
    let claim = world.names("NodeClaim").await.remove(0);
    world.manager = None;
    world.patch("NodeClaim", &claim, json!({"metadata": {"finalizers": null}})).await;
    world.delete("NodeClaim", &claim).await;
    world
        .start_manager(&["--machine-safety-orphan-vms-period=1s", "--orphan-min-age=1s", "--leader-elect=false"])
        .await;
    until("the sweep has found it", async || !world.events_with_reason("OrphanInUse").await.is_empty()).await;

    // This is what the docs tell a user to do about an orphan that is in use.
    world.delete("Node", &claim).await;
    provider(&world).during(world.until_gone("Machine", &claim)).await;
}

#[tokio::test]
async fn a_claim_goes_with_its_machine_while_a_budget_still_holds_the_drain() {
    let world = started_world().await;
    let test = async {
        let claim = one_claim(&world).await;
        world.create(workload("Deployment", "web", "1", json!({}))).await;
        world.until_all_run("web", 1).await;
        world.kubectl("create pdb web --selector=app=web --min-available=1").await;
        world.delete("Machine", &claim).await;
        world.until_event(&claim, "InstanceTerminating", "was deleted").await;
        until("there is a new Node", async || world.names("Node").await.len() == 2).await;
        assert_eq!(world.list("Pod").await[0]["spec"]["nodeName"], claim);
        world.delete("PodDisruptionBudget", "web").await;
        world.until_gone("NodeClaim", &claim).await;
    };
    provider(&world).during(test).await;
}

#[tokio::test]
async fn deleting_the_machines_crd_drains_no_claim() {
    let mut world =
        World::bare(&format!("# loses a CRD\n{}{}{}", crds(), Api::NodePool.manifests(), CONTRACT.crds())).await;
    speak_v1beta2();
    world.api = Api::ClusterApi;
    start(&mut world).await;
    let test = async {
        let claim = one_claim(&world).await;
        world.kubectl("delete crd machines.cluster.x-k8s.io --wait=false").await;
        world.until_condition("Machine", &claim, "Held", "CRDDeleted").await;
        let polls = async || {
            let metrics = world.until_metric(r#"call="notices""#).await;
            let is_count = |line: &&str| line.starts_with("machinist_driver_calls_total") && line.contains("notices");
            metrics.lines().find(is_count).unwrap().rsplit(' ').next().unwrap().parse::<u32>().unwrap()
        };
        let before = polls().await;
        until("the driver has been asked twice", async || polls().await >= before + 2).await;
        assert!(!is_deleted(&world.get("NodeClaim", &claim).await));
    };
    provider(&world).during(test).await;
}
