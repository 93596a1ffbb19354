//! NodePools whose VMs a Cluster API provider makes.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::clusters::hosted_cluster;
use super::providers::clones;
use crate::harness::cluster_api::{crds, speak_v1beta2};
use crate::harness::node_pool::{node_class, node_pool, overlay};
use crate::harness::objects::{Merge, name, says};
use crate::harness::provider::{Contract, Provider, reference, template};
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
    world.start_cloud(&["--join=box://"]).await;
    world.start_manager(&["--consolidate-after=1s"]).await;
    world.sandbox.start_controllers().await.unwrap();
    world.create(template("BootConfigTemplate", "boot", json!({}))).await;
    world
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
            .patch("BoxMachineTemplate", "large", json!({"status": {"capacity": {"cpu": "8", "memory": "16Gi"}}}))
            .await;
        let offered = until_it_says("True").await["status"]["instanceTypes"].take();
        assert!(offered[0]["name"] == "small" && offered[1]["zones"] == json!(["rack-1", "rack-2"]), "{offered}");

        let pool = node_pool("pool", json!({}), json!({"disruption": {"consolidateAfter": "0s"}}));
        let web = workload("Deployment", "web", "1", json!({"nodeSelector": {ZONE: "rack-2"}}));
        world.create_all([pool, web.with(json!({"spec": {"replicas": 7}}))]).await;
        world.until_all_run("web", 7).await;
        let claim = world.until_claims("pool", &["large"]).await.remove(0);
        let machine = world.until_condition("Machine", &name(&claim), "Available", "True").await;
        assert!(
            machine["spec"]["failureDomain"] == "rack-2"
                && machine["spec"]["providerID"] == claim["status"]["providerID"]
        );
        assert_eq!(world.get("BoxMachine", &name(&claim)).await["spec"]["size"], "large");
        let status = world.inspect("status").await;
        assert_eq!(status.matches(&name(&claim)).count(), 0, "{status}");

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
