//! Tests against upstream's own CRDs and examples, which are not part of this repository. `MACHINIST_UPSTREAM` names a
//! folder with `crds/` and `examples/` under each of `gardener/`, `cluster-api/` and `karpenter/`, samples in
//! `autoscaler/`, CRDs that have v1beta2 in `cluster-api-v1.14/crds/`, and one CRD in `capacity-buffer/`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use machinist::api::autoscaler::Priorities;
use machinist::api::autoscaler::status::Status;
use machinist::api::crds::{Api, Crd, capacity_buffer};
use machinist::api::openstack::Typed;
use machinist::api::openstack::control_plane::ControlPlaneConfig;
use machinist::api::openstack::infrastructure::InfrastructureConfig;
use machinist::api::openstack::profile::CloudProfileConfig;
use machinist::api::openstack::template::ServerTemplate;
use machinist::api::openstack::worker::WorkerConfig;
use serde_json::{Value, json};

use crate::api::the_manager_reports_bad_objects_and_serves_the_rest;
use crate::cluster_api::providers::{cluster, machines_are_made_rolled_and_deleted_by_the_contract, management};
use crate::cluster_api::v1beta2::assert_at_rest;
use crate::extensions::{built, roll_out, with_inputs, without_machines};
use crate::harness::cluster_api::speak_v1beta2;
use crate::harness::node_pool::{CAPACITY_TYPE, POOL};
use crate::harness::objects::{Merge, class, name};
use crate::harness::openstack::all_crds;
use crate::harness::openstack::objects::{example, worker};
use crate::harness::provider::{Contract, Provider, provider_deployment};
use crate::harness::provisioner::{buffer, label, pending, pod_template};
use crate::harness::{World, until, until_some};
use crate::{node_pool, take_over};

/// These kinds are our own, or have a CRD only so that other programs can list them.
const UNCOMPARED: [&str; 4] = ["machinetemplates.", "nodeclasses.", "ipaddress", "machinepools."];

fn upstream(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("MACHINIST_UPSTREAM").expect("MACHINIST_UPSTREAM is not set")).join(path)
}

fn folder(name: &str) -> PathBuf {
    upstream("gardener").join(name)
}

fn their_crd(name: &str) -> String {
    let project = match name.split_once('.').unwrap().1 {
        "cluster.x-k8s.io" => "cluster-api-v1.14",
        "karpenter.sh" => "karpenter",
        "autoscaling.x-k8s.io" => {
            return std::fs::read_to_string(upstream("capacity-buffer/autoscaling.x-k8s.io_capacitybuffers.yaml"))
                .unwrap();
        }
        _ => "gardener",
    };
    crd_of(project, name)
}

fn crd_of(project: &str, name: &str) -> String {
    let (plural, group) = name.split_once('.').unwrap();
    std::fs::read_to_string(upstream(&format!("{project}/crds/{group}_{plural}.yaml"))).unwrap()
}

/// Returns those of our CRDs that upstream has too.
fn shared(apis: &[Api]) -> impl Iterator<Item = Crd> {
    apis.iter().copied().flat_map(Api::crds).filter(|crd| !UNCOMPARED.iter().any(|own| crd.name.starts_with(own)))
}

fn theirs_of(apis: &[Api]) -> String {
    shared(apis).map(|crd| their_crd(&crd.name) + "\n---\n").collect()
}

fn their_crds() -> String {
    theirs_of(&[Api::Gardener, Api::Extensions])
}

fn their_cluster_api() -> String {
    theirs_of(&[Api::ClusterApi]) + &Api::Gardener.manifests()
}

/// Returns the CRDs of Cluster API 1.10, which serve no v1beta2.
fn their_older_cluster_api() -> String {
    let kinds = shared(&[Api::ClusterApi]).filter(|crd| !crd.name.starts_with("machinedrainrules."));
    kinds.map(|crd| crd_of("cluster-api", &crd.name) + "\n---\n").collect::<String>() + &Api::Gardener.manifests()
}

/// Returns the type of each field of the `schema`, by its path.
fn fields(path: &str, schema: &Value) -> BTreeMap<String, Value> {
    let properties = schema["properties"].as_object().into_iter().flatten();
    let inner = properties
        .map(|(name, field)| (format!("{path}.{name}"), field))
        .chain(schema.get("items").map(|items| (format!("{path}[]"), items)));
    inner.flat_map(|(path, field)| fields(&path, field)).chain([(path.to_owned(), schema["type"].clone())]).collect()
}

fn columns(version: &Value) -> Vec<[Value; 4]> {
    let columns = version["additionalPrinterColumns"].as_array().into_iter().flatten();
    columns.map(|column| ["name", "type", "jsonPath", "priority"].map(|key| column[key].clone())).collect()
}

#[test]
#[ignore = "needs MACHINIST_UPSTREAM"]
fn each_version_of_our_cluster_api_has_all_that_upstreams_has() {
    for crd in shared(&[Api::ClusterApi]) {
        let [ours, theirs] = [&crd.yaml, &their_crd(&crd.name)]
            .map(|yaml| serde_saphyr::from_str::<Value>(yaml).unwrap()["spec"].take());
        for name in ["kind", "plural", "singular"] {
            assert_eq!(ours["names"][name], theirs["names"][name]);
        }
        let is_cluster = crd.name.starts_with("clusters.");
        for ours in ours["versions"].as_array().unwrap() {
            let title = format!("{} {}", crd.name, ours["name"]);
            let theirs =
                theirs["versions"].as_array().unwrap().iter().find(|version| version["name"] == ours["name"]).unwrap();
            // A Cluster has no columns for what we refuse.
            assert!(is_cluster || columns(ours) == columns(theirs), "{title}: {:?}", columns(theirs));
            assert_eq!(ours["subresources"]["scale"], theirs["subresources"]["scale"], "{title}");

            let [ours, theirs] = [ours, theirs].map(|version| fields("", &version["schema"]["openAPIV3Schema"]));
            let open = [
                ".metadata.",
                ".v1beta2.",
                ".deprecated.",
                ".nodeInfo.",
                ".topology.",
                ".clusterNetwork.",
                ".controlPlane.",
            ];
            let is_left_out = |path: &str| {
                open.iter().any(|open| path.contains(open))
                    || (is_cluster && path.starts_with(".status.") && !ours.contains_key(path))
            };
            let missing: Vec<_> =
                theirs.iter().filter(|(path, kind)| !is_left_out(path) && ours.get(*path) != Some(kind)).collect();
            assert!(missing.is_empty(), "{title} lacks {missing:?}");
        }
    }
}

#[test]
#[ignore = "needs MACHINIST_UPSTREAM"]
fn our_crds_have_all_that_upstreams_have() {
    for crd in shared(&Api::ALL).filter(|crd| !crd.name.ends_with("x-k8s.io")).chain([capacity_buffer()]) {
        let [ours, theirs] = [&crd.yaml, &their_crd(&crd.name)]
            .map(|yaml| serde_saphyr::from_str::<Value>(yaml).unwrap()["spec"].take());
        for name in ["kind", "plural", "singular", "shortNames"] {
            assert_eq!(ours["names"][name], theirs["names"][name]);
        }
        let ours = &ours["versions"][0];
        let versions = theirs["versions"].as_array().unwrap();
        let theirs = versions.iter().find(|version| version["name"] == ours["name"]).unwrap();
        // A Cluster has no status to serve.
        assert!(ours["subresources"] == theirs["subresources"] || crd.name.starts_with("clusters."), "{}", crd.name);
        let adds_columns = crd.name.ends_with("karpenter.sh") || crd.name.starts_with("capacitybuffers.");
        let has_more = adds_columns && columns(ours).starts_with(&columns(theirs));
        assert!(has_more || columns(ours) == columns(theirs), "{}", crd.name);

        let [mut ours, mut theirs] = [ours, theirs].map(|version| fields("", &version["schema"]["openAPIV3Schema"]));
        // Upstream leaves a template's metadata open, where we describe it.
        ours.retain(|path, _| !path.contains(".metadata.") || crd.name.starts_with("nodepools."));
        // We leave a kubelet's settings open, and still take the user data that older pools carried themselves.
        theirs.retain(|path, _| !path.contains(".kubeletConfig."));
        ours.remove(".spec.pools[].userData");
        if crd.name.starts_with("nodeoverlays.") {
            // We have this field only to refuse it.
            ours.remove(".spec.requirements[].minValues");
        }
        if !theirs.contains_key(".status.conditions[].observedGeneration") {
            // One type is the condition of every API.
            ours.remove(".status.conditions[].observedGeneration");
        }
        let missing: Vec<_> = theirs.iter().filter(|(path, kind)| ours.get(*path) != Some(kind)).collect();
        assert!(missing.is_empty(), "{} lacks {missing:?}", crd.name);
        assert_eq!(ours, theirs, "{}", crd.name);
    }
}

async fn accepted_examples(crds: &str) -> BTreeMap<String, Result<(), String>> {
    let world = World::bare(crds).await;
    let mut verdicts = BTreeMap::new();
    for file in folder("examples").read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let text = std::fs::read_to_string(&file).unwrap();
        let documents: Vec<Value> =
            if text.contains("machine.sapcloud.io") { serde_saphyr::from_multiple(&text).unwrap() } else { Vec::new() };
        for (index, mut object) in documents
            .into_iter()
            .enumerate()
            .filter(|(_, object)| object["apiVersion"] == "machine.sapcloud.io/v1alpha1")
        {
            object["metadata"]["namespace"] = "default".into();
            for validation in ["--validate=strict", "--validate=ignore"] {
                let apply = ["apply", "--dry-run=server", validation, "--filename=-"];
                let text = object.to_string();
                // A request that the API server drops says nothing about the example, and is sent again.
                let verdict = until_some("the API server answers", async || {
                    let verdict =
                        world.sandbox.kubectl(&apply, &text).await.map(drop).map_err(|error| error.to_string());
                    Some(verdict).filter(|verdict| !verdict.as_ref().is_err_and(|error| error.contains("stream error")))
                });
                verdicts.insert(format!("{} {index} {validation}", file.display()), verdict.await);
            }
        }
    }
    verdicts
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn every_example_that_upstream_accepts_is_accepted() {
    let mut theirs = accepted_examples(&their_crds()).await;
    theirs.retain(|_, verdict| verdict.is_ok());
    assert!(theirs.len() >= 8, "{theirs:?}");
    let mut ours = accepted_examples(&Api::Gardener.manifests()).await;
    ours.retain(|example, _| theirs.contains_key(example));
    assert_eq!(ours, theirs);
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn the_manager_runs_on_upstreams_crds() {
    the_manager_reports_bad_objects_and_serves_the_rest(&their_crds()).await;
}

fn documents(file: &std::path::Path) -> Vec<Value> {
    serde_saphyr::from_multiple(&std::fs::read_to_string(file).unwrap()).unwrap()
}

/// Reads each OpenStack setting within the `value`, and returns their kinds.
fn read_embedded(value: &Value) -> Vec<String> {
    let object = serde_json::from_value(value.clone()).ok();
    let outcome = match value["kind"].as_str() {
        Some(CloudProfileConfig::KIND) => CloudProfileConfig::decode("", object.as_ref()).map(drop),
        Some(InfrastructureConfig::KIND) => InfrastructureConfig::decode("", object.as_ref()).map(drop),
        Some(ControlPlaneConfig::KIND) => ControlPlaneConfig::decode("", object.as_ref()).map(drop),
        Some(WorkerConfig::KIND) => WorkerConfig::decode("", object.as_ref()).map(drop),
        Some("MachineProviderConfig") => ServerTemplate::parse(&value.to_string()).map(drop),
        _ => return value.as_object().into_iter().flat_map(|fields| fields.values()).flat_map(read_embedded).collect(),
    };
    assert_eq!(outcome, Ok(()), "{value}");
    vec![value["kind"].to_string()]
}

#[test]
#[ignore = "needs MACHINIST_UPSTREAM"]
fn every_openstack_setting_in_upstreams_examples_is_read() {
    let files = folder("examples").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let kinds: std::collections::BTreeSet<_> =
        files.flat_map(|file| documents(&file)).flat_map(|object| read_embedded(&object)).collect();
    assert_eq!(kinds.len(), 5, "{kinds:?}");
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn upstreams_oldest_and_newest_workers_become_deployments() {
    for file in ["extension-2020-worker.yaml", "extension-worker.yaml"] {
        let world = without_machines(&all_crds()).await;
        for object in documents(&folder("examples").join(file)) {
            let text = object.to_string().replace("shoot--foobar--openstack", "default");
            world.create(serde_json::from_str(&text).unwrap()).await;
        }
        world.until_operation("Worker", "worker", "Processing", "default-cpu-worker-z1").await;
        assert_eq!(world.list("MachineClass").await[0]["providerSpec"]["spec"]["imageID"], "openstackimageid");
    }
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn the_openstack_loops_run_on_upstreams_crds() {
    let world = with_inputs(without_machines(&their_crds()).await).await;
    world.create_all([example("control-plane").with(built()), worker(&[json!({})]).with(built())]).await;
    world.until_succeeded("ControlPlane", "cloud-provider").await;
    roll_out(&world).await;
    let generations = async || {
        world
            .list("MachineDeployment")
            .await
            .iter()
            .map(|each| (name(each), each["metadata"]["generation"].clone()))
            .collect::<Vec<_>>()
    };
    let before = generations().await;
    world.reconcile("Worker", "pools").await;
    assert_eq!((before.len(), generations().await), (2, before));
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn upstreams_fleet_at_rest_stays_as_it_is() {
    take_over::a_fleet_at_rest_stays_as_it_is(&their_crds()).await;
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn upstreams_rollout_is_finished_within_its_bounds() {
    take_over::a_rollout_is_finished_within_its_bounds(&their_crds()).await;
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn the_cluster_api_loops_run_on_upstreams_crds() {
    machines_are_made_rolled_and_deleted_by_the_contract(&their_older_cluster_api(), Contract::V1beta1).await;
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn the_cluster_api_loops_run_on_upstreams_crds_with_v1beta2() {
    speak_v1beta2();
    machines_are_made_rolled_and_deleted_by_the_contract(&their_cluster_api(), Contract::V1beta2).await;
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn upstreams_crds_keep_each_status_and_are_taken_over_only_by_name() {
    speak_v1beta2();
    let mut world = management(&their_cluster_api(), Contract::V1beta2).await;
    world.create_all([cluster("main"), world.kubeconfig_secret("main", "admin").await]).await;
    let test = async {
        world.create(provider_deployment("pool", "main", 2)).await;
        assert_eq!(world.until_rolled_out().await["spec"]["rollout"]["strategy"]["rollingUpdate"]["maxSurge"], 1);
        world.until_object("Cluster", "main", |cluster| cluster["status"]["workers"]["availableReplicas"] == 2).await;
        assert_at_rest(&world).await;
    };
    Provider { contract: Contract::V1beta2, management: &world, workloads: &[("main", &world)] }.during(test).await;

    world.configure("controllers={*,autoscaler}").await;
    world.start_manager(&[]).await;
    let said = "--controllers does not name cluster-api";
    until(said, async || world.manager.as_ref().unwrap().log().contains(said)).await;
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn cluster_apis_examples_apply_unchanged_and_are_understood() {
    let mut world = World::plain(&crate::harness::cluster_api::crds()).await;
    world.configure("allNamespaces=true").await;
    world.api = Api::ClusterApi;
    world.start_manager(&[]).await;
    world.kubectl("create namespace metal3").await;
    let mut accepted = 0;
    let mut refused = Vec::new();
    let files = upstream("cluster-api/examples").read_dir().unwrap().map(|entry| entry.unwrap().path());
    for file in files.filter(|file| file.extension().is_some_and(|extension| extension == "yaml")) {
        let text = std::fs::read_to_string(&file).unwrap();
        let stem = file.file_stem().unwrap().to_str().unwrap();
        let value = |variable: &str| match variable {
            "CLUSTER_NAMESPACE" => "default",
            "KUBERNETES_VERSION" => "v1.34.0",
            _ if ["COUNT", "SIZE", "REPLICAS"].iter().any(|end| variable.ends_with(end)) => "2",
            _ => stem,
        };
        let parts = text.split("${").enumerate().map(|(index, part)| match part.split_once('}') {
            Some((variable, rest)) if index > 0 => value(variable).to_owned() + rest,
            _ => part.into(),
        });
        for object in serde_saphyr::from_multiple::<Value>(&parts.collect::<String>()).unwrap() {
            let kind = object["kind"].as_str().unwrap();
            if !["MachineDeployment", "MachineHealthCheck"].contains(&kind) {
                continue;
            }
            if world.sandbox.kubectl(&["apply", "--filename=-"], &object.to_string()).await.is_err() {
                refused.push(stem.to_owned());
                continue;
            }
            let key = format!("{}/{}", object["metadata"]["namespace"].as_str().unwrap_or("default"), name(&object));
            let (which, said) = if kind == "MachineDeployment" {
                ("ReplicaFailure", "clusterName: Cluster")
            } else {
                ("RemediationAllowed", "True")
            };
            world.until_condition(kind, &key, which, said).await;
            accepted += 1;
        }
    }
    assert_eq!((accepted, refused), (6, vec!["metal3-strategy".to_owned()]));
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn the_provisioner_loops_run_on_upstreams_crds() {
    let crds = theirs_of(&[Api::Provisioner]) + &Api::Gardener.manifests();
    crate::provisioner::api::the_manager_finds_what_the_crd_lets_through(&crds).await;
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn karpenters_examples_apply_unchanged_and_are_understood() {
    let mut world = World::bare(&crate::harness::provisioner::crds()).await;
    world.api = Api::Provisioner;
    world.start_cloud(&[]).await;
    world.create_all(["my-provider", "default"].map(|name| class(name, json!({})))).await;
    world.start_manager(&[]).await;
    for example in ["100-cpu-limit", "bottlerocket", "general-purpose", "large-instances", "node-ttls", "spot"] {
        let provisioner = documents(&upstream(&format!("karpenter/examples/{example}.yaml"))).swap_remove(0);
        world.sandbox.kubectl(&["apply", "--validate=strict", "--filename=-"], &provisioner.to_string()).await.unwrap();
        world
            .until_condition("Provisioner", "default", "Ready", if example == "spot" { "In [spot]" } else { "True" })
            .await;
        world.delete("Provisioner", "default").await;
    }
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn the_node_pool_loops_run_on_upstreams_crds() {
    let class = Api::NodePool.crds().into_iter().find(|crd| crd.name.starts_with("nodeclasses.")).unwrap();
    let crds = theirs_of(&[Api::NodePool]) + &class.yaml + &Api::Gardener.manifests();
    let mut world = World::for_node_pools(&crds, None, &["--controllers=nodepool", "--consolidate-after=1s"]).await;
    world.sandbox.start_controllers().await.unwrap();
    assert!(node_pool::api::the_manager_finds_what_the_crds_let_through(&world).await >= 2);
    node_pool::life::a_claim_is_launched_and_given_back(&world).await;
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn karpenters_node_pools_serve_a_pod_with_only_their_class_changed() {
    let offerings = json!([{"zone": "a", "price": 1.0}, {"zone": "a", "capacityType": "spot", "price": 0.3}]);
    let only = json!({"name": "m-4", "capacity": {"cpu": 4, "memory": "16Gi", "pods": 110}, "offerings": offerings});
    let world = World::with_node_pools(Some(json!({"instanceTypes": [only]})), &[]).await;
    for (example, capacity_type) in [
        ("general-purpose", "on-demand"),
        ("kwok-default-nodepool", "on-demand"),
        ("max-node-lifetime", "on-demand"),
        ("min-values-family", "spot"),
    ] {
        let mut pool = documents(&upstream(&format!("karpenter/examples/v1/{example}.yaml"))).swap_remove(0);
        pool["spec"]["template"]["spec"]["nodeClassRef"] =
            json!({"group": "machinist.dev", "kind": "NodeClass", "name": "a"});
        world.sandbox.kubectl(&["apply", "--validate=strict", "--filename=-"], &pool.to_string()).await.unwrap();
        world.create(pending(example, "3", json!({"nodeSelector": {POOL: name(&pool)}}))).await;
        assert_eq!(label(&world.until_placed(example).await, CAPACITY_TYPE), capacity_type, "{example}");
    }
}

#[test]
#[ignore = "needs MACHINIST_UPSTREAM"]
fn the_autoscalers_status_is_written_back_as_it_was_read_and_its_priorities_are_understood() {
    let read = |name: &str| std::fs::read_to_string(upstream("autoscaler").join(name)).unwrap();
    let sample = read("status-sample.yaml");
    let any = |text: &str| serde_saphyr::from_str::<Value>(text).unwrap();
    assert_eq!(any(&Status::parse(&sample).unwrap().yaml()), any(&sample));
    let priorities = Priorities::parse(any(&read("priority-expander-configmap.yaml"))["data"]["priorities"].as_str());
    let priorities = priorities.unwrap();
    assert_eq!(
        ["a-t3.large", "m4.4xlarge-b", "t3xlarge"].map(|group| priorities.of(group)),
        [Some(10), Some(50), None]
    );
}

#[tokio::test]
#[ignore = "needs MACHINIST_UPSTREAM"]
async fn a_buffer_is_served_on_upstreams_crd() {
    let crds = crate::harness::node_pool::crds() + "\n---\n" + &their_crd(&capacity_buffer().name);
    let world = World::for_node_pools(&crds, None, &[]).await;
    let tolerant = json!({"tolerations": [{"operator": "Exists"}]});
    let pool = crate::harness::node_pool::node_pool("own", json!({}), json!({}));
    world.create_all([pool, pod_template("spare", "1", tolerant), buffer("spare", json!({"replicas": 2}))]).await;
    let served = world.until_condition("CapacityBuffer", "spare", "ReadyForProvisioning", "True").await;
    assert_eq!(served["status"]["podTemplateRef"]["name"], "spare");
    until("the room is launched", async || world.live_vms().await > 0).await;
}
