//! Gives random clusters and pods to our model and to kube-scheduler, and compares whether each finds the pod a node.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{HOST, bound_volume, mounting, spread, term};
use crate::harness::objects::{self, Merge, name, says};
use crate::harness::provisioner::{ZONE, containers, one_of, pending};
use crate::harness::{World, extend_timeout, seed, until_some};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const DRIVER: &str = "disks.example.com";
const NODES: usize = 4;
const PODS: usize = 40;
const ZONES: [&str; 3] = ["zone-a", "zone-b", "zone-c"];
const APPS: [&str; 3] = ["red", "green", "blue"];
const DISKS: [&str; 2] = ["ssd", "hdd"];

struct Generator(StdRng);

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices.choose(&mut self.0).unwrap().clone()
    }

    async fn create_cluster(&mut self, world: &World) {
        let storage = |kind: &str, name: &str| json!({"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}});
        for node in (0..NODES).map(|index| format!("node-{index}")) {
            let class = json!({"instanceType": self.pick(&["c-2", "c-4"]), "zone": self.pick(&ZONES)});
            world.create_all([objects::class(&node, class), objects::machine(&node, &node)]).await;
            world.until_phase(&node, "Running").await;
            world.until_object("Node", &node, |node| node["spec"]["taints"].is_null()).await;
            let taint = json!({"key": "team", "value": self.pick(&APPS), "effect": self.pick(&["NoSchedule", "PreferNoSchedule"])});
            let labels = json!({"disk": self.pick(&DISKS), "rack": self.pick(&[Some("1"), Some("2"), None])});
            let spec =
                json!({"taints": self.0.random_bool(0.4).then_some([taint]), "unschedulable": self.0.random_bool(0.1)});
            world.patch("Node", &node, json!({"metadata": {"labels": labels}, "spec": spec})).await;
            let driver = json!({"name": DRIVER, "nodeID": node, "allocatable": {"count": self.pick(&[1, 2])}});
            world.create(storage("CSINode", &node).with(json!({"spec": {"drivers": [driver]}}))).await;
        }
        let class = json!({"provisioner": DRIVER, "volumeBindingMode": "WaitForFirstConsumer"});
        let capacity = json!({"storageClassName": "disk", "capacity": "10Gi", "nodeTopology": {"matchLabels": {ZONE: self.pick(&ZONES)}}});
        let objects = [
            storage("CSIDriver", DRIVER).with(json!({"spec": {"storageCapacity": true}})),
            storage("StorageClass", "disk").with(class),
            storage("CSIStorageCapacity", "disk").with(capacity),
        ];
        world
            .sandbox
            .kubectl(&["create", "--filename=-"], &objects.map(|object| object.to_string()).concat())
            .await
            .unwrap();
    }

    /// Returns a part of a pod's spec. `claims` has the bound claims of earlier pods.
    async fn constraint(&mut self, world: &World, pod: &str, claims: &mut Vec<String>) -> Value {
        let (app, key) = (self.pick(&APPS), self.pick(&[ZONE, HOST, "rack"]));
        match self.0.random_range(0..11) {
            0 => json!({"nodeSelector": {"disk": self.pick(&DISKS)}}),
            1 => {
                let zones = one_of(ZONE, &[self.pick(&ZONES)]).with(json!({"operator": self.pick(&["In", "NotIn"])}));
                json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [zones]}]}}}})
            }
            2 => {
                json!({"tolerations": [self.pick(&[json!({"key": "team", "value": app}), json!({"key": "team", "operator": "Exists"})])]})
            }
            3 => json!({"affinity": {"podAffinity": {REQUIRED: [term(key, app)]}}}),
            4 => json!({"affinity": {"podAntiAffinity": {REQUIRED: [term(key, app)]}}}),
            5 | 6 => {
                let policies = json!({
                    "nodeTaintsPolicy": self.pick(&["Honor", "Ignore"]),
                    "nodeAffinityPolicy": self.pick(&["Honor", "Ignore"]),
                    "minDomains": self.pick(&[1, 1, 3]),
                });
                json!({"topologySpreadConstraints": [spread(key, app, "DoNotSchedule").with(policies)]})
            }
            7 => {
                let port = json!({"containerPort": 80, "hostPort": 80, "protocol": self.pick(&["TCP", "UDP"])});
                json!({"containers": [containers("100m", "100Mi")[0].clone().with(json!({"ports": [port]}))]})
            }
            8 if !claims.is_empty() => mounting(&self.pick(claims)),
            _ => {
                let claim = format!("{pod}-{}", self.0.random::<u32>());
                self.create_claim(world, &claim, claims).await;
                mounting(&claim)
            }
        }
    }

    /// Only one pod may use the claim. Our model does not know that pods which share a volume share its attachment.
    async fn create_claim(&mut self, world: &World, claim: &str, bound_claims: &mut Vec<String>) {
        let in_zone =
            json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [one_of(ZONE, &[self.pick(&ZONES)])]}]}});
        let by_label = json!({"metadata": {"labels": {ZONE: self.pick(&["zone-a", "zone-b__zone-c"])}}});
        let reach = self.pick(&[json!({}), by_label, json!({"spec": {"nodeAffinity": in_zone}})]);
        let [volume, bound] = bound_volume(claim, "ReadWriteOncePod", reach);
        if self.0.random_bool(0.3) {
            let requests = json!({"storage": self.pick(&["5Gi", "20Gi"])});
            let unbound = json!({"volumeName": null, "storageClassName": "disk", "resources": {"requests": requests}});
            world.create(bound.with(json!({"spec": unbound}))).await;
        } else {
            world.create(volume).await;
            world.until_object("PersistentVolume", claim, |volume| volume["status"]["phase"] == "Available").await;
            world.create(bound).await;
            world.until_object("PersistentVolumeClaim", claim, |claim| claim["status"]["phase"] == "Bound").await;
            bound_claims.push(claim.into());
        }
    }
}

/// Asks `explain`, about a copy of the pod that kube-scheduler leaves alone.
async fn has_room_by_our_model(world: &World, pod: &Value) -> (bool, String) {
    world.create_unschedulable(pod.clone().with(json!({"spec": {"schedulerName": "nobody"}}))).await;
    let answer = world.machinist(&["explain", "pod", &name(pod), "--kubeconfig=admin.kubeconfig"]).await.unwrap();
    world.delete("Pod", &name(pod)).await;
    (answer.contains("has room on node/"), answer)
}

/// A pod that gets a node stays there.
async fn has_room_by_kube_scheduler(world: &World, pod: &Value) -> (bool, Value) {
    world.create(pod.clone()).await;
    let stored = until_some("kube-scheduler has tried the pod", async || {
        world.provision_volumes().await;
        let stored = world.get("Pod", &name(pod)).await;
        (stored["spec"]["nodeName"].is_string() || says(&stored["status"], "Unschedulable")).then_some(stored)
    })
    .await;
    let has_room = stored["spec"]["nodeName"].is_string();
    if !has_room {
        world.delete("Pod", &name(pod)).await;
    }
    (has_room, stored["status"].clone())
}

#[tokio::test]
async fn our_model_and_kube_scheduler_agree_on_which_pods_have_room() {
    extend_timeout();
    let world = World::with_both_kinds_of_pool(&[]).await;
    let mut generator = Generator(StdRng::seed_from_u64(seed()));
    generator.create_cluster(&world).await;
    let mut claims = Vec::new();
    for index in 0..PODS {
        let pod_name = format!("{}-{index}", generator.pick(&APPS));
        let mut pod = pending(&pod_name, generator.pick(&["100m", "300m", "1200m"]), json!({}));
        for _ in 0..generator.pick(&[1, 2, 3]) {
            pod = pod.with(json!({"spec": generator.constraint(&world, &pod_name, &mut claims).await}));
        }
        let (ours, explanation) = has_room_by_our_model(&world, &pod).await;
        let (theirs, status) = has_room_by_kube_scheduler(&world, &pod).await;
        // A spread by host counts on one more host without pods, which a pool could add. So our model may be stricter.
        if theirs && pod["spec"]["topologySpreadConstraints"][0]["topologyKey"] == HOST {
            continue;
        }
        assert_eq!(
            ours,
            theirs,
            "{pod}\n{explanation}\n{status}\n{}",
            world.kubectl("get nodes,pods --output=wide --show-labels").await
        );
    }
}

/// Starts a cluster of one Node with four CPUs.
async fn with_one_node() -> World {
    let world = World::with_both_kinds_of_pool(&[]).await;
    world.create(objects::machine("node", "a")).await;
    world.until_phase("node", "Running").await;
    world.until_object("Node", "node", |node| node["spec"]["taints"].is_null()).await;
    world
}

async fn assert_both_find_room(world: &World, pod: &Value, expected: bool) {
    let (ours, explanation) = has_room_by_our_model(world, pod).await;
    let (theirs, status) = has_room_by_kube_scheduler(world, pod).await;
    assert_eq!((ours, theirs), (expected, expected), "{}\n{explanation}\n{status}", name(pod));
    if theirs {
        world.kubectl(&format!("delete pod {}", name(pod))).await;
    }
}

#[tokio::test]
async fn both_keep_room_for_a_pod_that_has_preempted_another() {
    let world = with_one_node().await;
    world.kubectl("create priorityclass high --value=1000").await;
    world
        .create(pending("victim", "2", json!({})).with(json!({"metadata": {"finalizers": ["example.com/slow"]}})))
        .await;
    world.until_all_run("victim", 1).await;
    assert_both_find_room(&world, &pending("before", "1", json!({})), true).await;

    world.create(pending("urgent", "3", json!({"priorityClassName": "high"}))).await;
    world.until_object("Pod", "urgent", |pod| pod["status"]["nominatedNodeName"] == "node").await;
    assert_both_find_room(&world, &pending("after", "1", json!({})), false).await;
}

#[tokio::test]
async fn both_count_the_larger_size_of_a_pod_that_is_being_resized() {
    let world = with_one_node().await;
    world.create(pending("java", "3", json!({}))).await;
    world.until_all_run("java", 1).await;
    // The simulated kubelet reports no resources, so the test does.
    let report = async |cpu: &str| {
        let resources = &containers(cpu, "100Mi")[0]["resources"];
        let patch = json!([{"op": "add", "path": "/status/containerStatuses/0/resources", "value": resources}]);
        world.kubectl(&format!("patch pod java --subresource=status --type=json --patch={patch}")).await;
    };
    let resize = async |cpu: &str| {
        let patch = json!({"spec": {"containers": containers(cpu, "100Mi")}});
        world.kubectl(&format!("patch pod java --subresource=resize --patch={patch}")).await;
    };
    report("3").await;

    resize("1").await;
    assert_both_find_room(&world, &pending("while-shrinking", "2", json!({})), false).await;
    report("1").await;
    assert_both_find_room(&world, &pending("once-shrunk", "2", json!({})), true).await;
    resize("3").await;
    assert_both_find_room(&world, &pending("while-growing", "2", json!({})), false).await;
    world.kubectl(r#"patch pod java --subresource=status --patch={"status":{"conditions":[{"type":"PodResizePending","status":"True","reason":"Infeasible"}]}}"#).await;
    assert_both_find_room(&world, &pending("once-refused", "2", json!({})), true).await;
}
