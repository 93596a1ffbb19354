//! Both ways with upstream's real programs and a real OpenStack. The cluster is its own management cluster.

use std::collections::BTreeSet;

use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::sandbox::Process;
use serde_json::{Value, json};

use super::clusters::{authority, endpoint};
use super::node_pools::class_of;
use crate::harness::autoscaler::{MAX, MIN, NO_SCALE_DOWN_DELAY};
use crate::harness::cluster_api::{self, deployment, object, open_crd, speak_v1beta2};
use crate::harness::node_pool::{POOL, node_pool};
use crate::harness::objects::{Merge, condition, is_deleted, name, says, secret};
use crate::harness::openstack::gateway::Gateway;
use crate::harness::openstack::rig::Tenant;
use crate::harness::peers::{CORE, PROVIDERS};
use crate::harness::provisioner::{label, workload};
use crate::harness::{World, extend_timeout, until};

const INFRASTRUCTURE: &str = "infrastructure.cluster.x-k8s.io/v1beta1";
const BOOTSTRAP: &str = "bootstrap.cluster.x-k8s.io/v1beta2";
const FLAVORS: [&str; 2] = ["c1-m2", "c2-m4"];

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Instead,
    OnTop,
}

struct Lab {
    core: Option<Process>,
    _providers: Vec<Process>,
    _gateway: Gateway,
    tenant: Tenant,
    world: World,
}

fn provider_object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

fn flavor(name: &str) -> Value {
    cluster_api::reference(INFRASTRUCTURE, "OpenStackMachineTemplate", name)
}

fn join() -> Value {
    cluster_api::reference(BOOTSTRAP, "KubeadmConfigTemplate", "join")
}

fn pool(name: &str, replicas: u32) -> Value {
    let machine =
        json!({"version": "v1.34.3", "bootstrap": {"configRef": join()}, "infrastructureRef": flavor(FLAVORS[0])});
    deployment(name, replicas).with(json!({"spec": {"selector": {"matchLabels": {}}, "template": {"spec": machine}}}))
}

impl Lab {
    /// Starts the programs, and returns once the Cluster `main` is initialized. The chart is given the `values`.
    async fn start(way: Way, values: &str) -> Self {
        speak_v1beta2();
        extend_timeout();
        // The OpenStack provider watches this kind, of which it needs no object.
        let images = open_crd("openstack.k-orc.cloud", "Image", &["v1alpha1"], json!({}));
        let own = [Api::Gardener, Api::NodePool].into_iter().chain((way == Way::Instead).then_some(Api::ClusterApi));
        let crds = format!("# {}\n{}\n---\n{images}", rand::random::<u32>(), own.map(Api::manifests).join(""));
        let (mut world, tenant) = tokio::join!(World::plain(&crds), Tenant::new());
        world.api = Api::ClusterApi;
        if let Some(binary) = std::env::var_os("MACHINIST_BINARY") {
            world.binary = std::path::absolute(binary).unwrap();
        }
        world.configure(values).await;
        let core = if way == Way::OnTop { Some(world.install_peer(CORE).await) } else { None };
        let mut providers = Vec::new();
        for program in PROVIDERS {
            providers.push(world.install_peer(program).await);
        }
        let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/cluster-api/providers");
        world.kubectl(&format!("apply --dry-run=server --filename={example}")).await;
        world.sandbox.start_controllers().await.unwrap();
        world.start_cloud(&["--join=openstack://"]).await;
        world.start_manager(&[&NO_SCALE_DOWN_DELAY[..], &["--consolidate-after=1s"]].concat()).await;

        let gateway = Gateway::start(None).await;
        let (network, subnet) = tenant.network().await;
        let clouds = tenant.clouds_yaml(&gateway.keystone());
        let infrastructure = json!({
            "identityRef": {"name": "clouds", "cloudName": "mine"},
            "network": {"id": network},
            "subnets": [{"id": subnet}],
            "disableExternalNetwork": true,
            "disableAPIServerFloatingIP": true,
            "controlPlaneEndpoint": endpoint(&world),
        });
        let template = |name| {
            let server = json!({"flavor": name, "image": {"filter": {"name": "node-image"}}});
            provider_object(INFRASTRUCTURE, "OpenStackMachineTemplate", name, json!({"template": {"spec": server}}))
        };
        let registration =
            json!({"nodeRegistration": {"kubeletExtraArgs": [{"name": "cloud-provider", "value": "external"}]}});
        let bootstrap = json!({"template": {"spec": {"joinConfiguration": registration}}});
        let reference = cluster_api::reference(INFRASTRUCTURE, "OpenStackCluster", "main");
        world.create_all([authority(&world), secret("clouds", json!({"clouds.yaml": clouds}))]).await;
        world.create_all(FLAVORS.map(template)).await;
        world.create(provider_object(BOOTSTRAP, "KubeadmConfigTemplate", "join", bootstrap)).await;
        world.create(provider_object(INFRASTRUCTURE, "OpenStackCluster", "main", infrastructure)).await;
        world.create(object("Cluster", "main", json!({"infrastructureRef": reference}))).await;

        let lab = Self { core, _providers: providers, _gateway: gateway, tenant, world };
        if way == Way::OnTop {
            lab.add_control_plane_machine().await;
        }
        lab.world.until_condition("Cluster", "main", "ControlPlaneInitialized", "True").await;
        lab
    }

    /// Upstream's core drains and deletes Nodes only in a Cluster that has a control plane which it knows of.
    async fn add_control_plane_machine(&self) {
        let server = json!({"flavor": FLAVORS[0], "image": {"filter": {"name": "node-image"}}});
        let spec = json!({
            "clusterName": "main",
            "bootstrap": {"dataSecretName": "control-plane"},
            "infrastructureRef": cluster_api::reference(INFRASTRUCTURE, "OpenStackMachine", "control-plane"),
        });
        let labelled = json!({"metadata": {"labels": {"cluster.x-k8s.io/control-plane": ""}}});
        let objects = [
            secret("control-plane", json!({"value": "#cloud-config"})),
            provider_object(INFRASTRUCTURE, "OpenStackMachine", "control-plane", server),
            object("Machine", "control-plane", spec).with(labelled),
        ];
        self.world.create_all(objects).await;
        self.world.until_phase("control-plane", "Running").await;
        self.world.kubectl("cordon control-plane").await;
    }

    async fn workers(&self, prefix: &str) -> Vec<Value> {
        self.world.list("Machine").await.into_iter().filter(|machine| name(machine).starts_with(prefix)).collect()
    }

    /// Waits until the deployment has so many Machines, all available and none of them `old`. Returns their names.
    async fn until_available(&self, deployment: &str, replicas: usize, old: &[String]) -> Vec<String> {
        until(&format!("{deployment} has {replicas} available Machines"), async || {
            let status = self.world.get("MachineDeployment", deployment).await["status"].take();
            let counts =
                ["replicas", "availableReplicas", "upToDateReplicas"].map(|count| status[count].as_u64().unwrap_or(0));
            let machines = self.workers(deployment).await;
            let is_new = |machine: &Value| !old.contains(&name(machine)) && !is_deleted(machine);
            counts == [replicas as u64; 3] && machines.len() == replicas && machines.iter().all(is_new)
        })
        .await;
        self.workers(deployment).await.iter().map(name).collect()
    }

    async fn roll_to(&self, name: &str) {
        self.world.edit_pool(json!({"template": {"spec": {"infrastructureRef": flavor(name)}}})).await;
    }

    /// Checks that the manager has written Cluster API's statuses only if it ran instead of the core.
    async fn assert_one_controller(&self, way: Way) {
        let is_status = |write: &Value| {
            write["objectRef"]["apiGroup"] == "cluster.x-k8s.io" && write["objectRef"]["subresource"] == "status"
        };
        assert_eq!(self.world.manager_writes().iter().any(is_status), way == Way::Instead);
        assert!(self.world.events_with_reason("OtherController").await.is_empty());
    }

    /// Waits until nothing is left of the Machines whose names have this `prefix`, in the cluster or in the cloud.
    async fn until_nothing_is_left_of(&self, prefix: &str) {
        for kind in ["Machine", "OpenStackMachine", "OpenStackServer", "KubeadmConfig", "Secret", "Node"] {
            let is_clear = async || !self.world.names(kind).await.iter().any(|name| name.starts_with(prefix));
            until(&format!("no {kind} of {prefix} is left"), is_clear).await;
        }
        let left = self.tenant.inventory().await;
        assert!(!left.iter().any(|resource| resource.contains(&format!(" {prefix}"))), "{left:?}");
    }
}

async fn a_deployment_is_made_rolled_healed_and_deleted(way: Way) {
    let lab = Lab::start(way, "controllers={*,autoscaler}").await;
    let world = &lab.world;

    world.create(pool("pool", 2)).await;
    // Upstream's core never calls a Cluster available that has no `controlPlaneRef`.
    let cluster = if way == Way::Instead { "cluster/main " } else { "" };
    world.kubectl(&format!("wait md/pool {cluster}--for=condition=Available --timeout=240s")).await;
    let first = lab.until_available("pool", 2, &[]).await;
    world.until_object("Cluster", "main", |cluster| cluster["status"]["workers"]["availableReplicas"] == 2).await;
    let described = world.clusterctl("describe cluster main").await;
    assert!(described.contains("MachineDeployment/pool 2/2 2 2 2 True Available"), "{described}");
    assert!(world.inspect("status").await.contains("pool"));

    let manifest =
        pool("pool", 2).with(json!({"spec": {"template": {"spec": {"infrastructureRef": flavor(FLAVORS[1])}}}}));
    world.sandbox.write("pool.json", &manifest.to_string()).unwrap();
    let plan = world.inspect("plan --filename=pool.json").await;
    assert!(plan.contains("infrastructureRef.name: c1-m2 → c2-m4"), "{plan}");
    lab.roll_to(FLAVORS[1]).await;
    let rolled = lab.until_available("pool", 2, &first).await;

    let check = json!({
        "clusterName": "main",
        "selector": {"matchLabels": {"cluster.x-k8s.io/deployment-name": "pool"}},
        "checks": {"unhealthyNodeConditions": [{"type": "Smoke", "status": "True", "timeoutSeconds": 1}]},
    });
    world.create(object("MachineHealthCheck", "check", check)).await;
    world.set_condition(&rolled[0], "Smoke", "True").await;
    lab.until_available("pool", 2, &rolled[..1]).await;
    world.delete("MachineDeployment", "pool").await;
    lab.until_nothing_is_left_of("pool").await;

    lab.assert_one_controller(way).await;
}

async fn a_group_scales_from_zero_and_back(way: Way) {
    let lab = Lab::start(way, "controllers={*,autoscaler}").await;
    let world = &lab.world;
    // The group's capacity is what the OpenStack provider reports in its template's status.
    world.create(pool("group", 0).with(json!({"metadata": {"annotations": {MIN: "0", MAX: "3"}}}))).await;
    world.create(workload("Deployment", "job", "600m", json!({})).with(json!({"spec": {"replicas": 2}}))).await;
    world.until_all_run("job", 2).await;
    world.patch("Deployment", "job", json!({"spec": {"replicas": 1}})).await;
    world.until_replicas("group", 1).await;
    world.until_all_run("job", 1).await;
    world.delete("Deployment", "job").await;
    world.until_replicas("group", 0).await;
    lab.until_nothing_is_left_of("group").await;
    lab.assert_one_controller(way).await;
}

async fn a_node_pool_bursts_consolidates_and_goes_with_its_cluster(way: Way) {
    let lab = Lab::start(way, "").await;
    let world = &lab.world;

    let tainted = json!({"taints": [{"key": "burst", "effect": "NoSchedule"}]});
    let consolidating = json!({"disruption": {"consolidateAfter": "0s"}});
    world.create_all([class_of(join(), &FLAVORS.map(flavor)), node_pool("burst", tainted, consolidating)]).await;
    let tolerant = json!({"nodeSelector": {POOL: "burst"}, "tolerations": [{"key": "burst", "operator": "Exists"}]});
    world.create(workload("Deployment", "web", "500m", tolerant).with(json!({"spec": {"replicas": 10}}))).await;
    world.until_all_run("web", 10).await;
    let claim = world.list("NodeClaim").await.remove(0);
    let user_data =
        world.kubectl(&format!("get secret {} --template={{{{.data.value|base64decode}}}}", name(&claim))).await;
    assert!(user_data.contains("karpenter.sh/nodepool=burst") && user_data.contains("key: burst"), "{user_data}");
    assert!(!label(&claim, "topology.kubernetes.io/zone").is_empty());
    world.patch("Deployment", "web", json!({"spec": {"replicas": 1}})).await;
    world.until_claims("burst", &[FLAVORS[0]]).await;
    world.until_all_run("web", 1).await;

    world.delete("Cluster", "main").await;
    world.until_gone("Cluster", "main").await;
    lab.until_nothing_is_left_of("burst").await;
    world.until_gone("Secret", "main-kubeconfig").await;
    assert!(lab.tenant.list("servers").await.is_empty() && world.names("OpenStackCluster").await.is_empty());

    lab.assert_one_controller(way).await;
}

macro_rules! in_both_ways {
    ($($test:ident),* $(,)?) => {
        $(mod $test {
            #[tokio::test]
            #[ignore = "needs MACHINIST_PEERS and the OpenStack rig"]
            async fn instead_of_the_core() {
                super::$test(super::Way::Instead).await;
            }

            #[tokio::test]
            #[ignore = "needs MACHINIST_PEERS and the OpenStack rig"]
            async fn on_top_of_the_core() {
                super::$test(super::Way::OnTop).await;
            }
        })*
    };
}

in_both_ways!(
    a_deployment_is_made_rolled_healed_and_deleted,
    a_group_scales_from_zero_and_back,
    a_node_pool_bursts_consolidates_and_goes_with_its_cluster,
);

/// Runs the commands of the docs that come after upstream's core has been stopped.
async fn retire_webhooks(world: &World) {
    let docs = include_str!("../../../docs/cluster-api.md");
    let steps =
        docs.split("```").find(|block| block.contains("kubectl delete validatingwebhookconfiguration")).unwrap();
    let script = steps.trim_start_matches("sh").replace("kubectl ", "\"$0\" --kubeconfig=admin.kubeconfig ");
    let mut shell = world.sandbox.command("/bin/sh".as_ref());
    world.run(shell.args(["-ec", &script]).arg(world.sandbox.programs().path("kubectl"))).await.unwrap();
}

#[tokio::test]
#[ignore = "needs MACHINIST_PEERS and the OpenStack rig"]
async fn taking_over_and_handing_back_replace_no_machine() {
    let mut lab = Lab::start(Way::OnTop, "controllers={cluster-api}").await;
    lab.world.create(pool("pool", 2)).await;
    let mut machines = lab.until_available("pool", 2, &[]).await;
    let grow = async |lab: &Lab, machines: &mut Vec<String>| {
        lab.world.edit_pool(json!({"replicas": machines.len() + 1})).await;
        let now = lab.until_available("pool", machines.len() + 1, &[]).await;
        assert!(machines.iter().all(|kept| now.contains(kept)), "{machines:?} {now:?}");
        assert_eq!(lab.tenant.list("servers").await.len(), now.len() + 1);
        *machines = now;
    };

    lab.core = None;
    retire_webhooks(&lab.world).await;
    grow(&lab, &mut machines).await;
    assert_eq!(lab.world.names("MachineSet").await.len(), 1);
    lab.world.kubectl("wait cluster/main --for=condition=Available --timeout=120s").await;
    // A deployment that machinist has made, and one that it has rolled, are handed back too.
    lab.world.create(pool("new", 1)).await;
    lab.roll_to(FLAVORS[1]).await;
    machines = lab.until_available("pool", 3, &machines).await;
    let new = lab.until_available("new", 1, &[]).await;

    lab.core = Some(lab.world.install_peer(CORE).await);
    let earlier_writes = lab.world.manager_writes().len();
    lab.world.patch("MachineDeployment", "new", json!({"spec": {"replicas": 2}})).await;
    assert!(lab.until_available("new", 2, &[]).await.contains(&new[0]));
    lab.world.delete("MachineDeployment", "new").await;
    lab.until_nothing_is_left_of("new").await;
    grow(&lab, &mut machines).await;
    let later = lab.world.manager_writes().split_off(earlier_writes);
    assert!(!later.iter().any(|write| says(&write["objectRef"], "cluster.x-k8s.io")), "{later:?}");
    assert!(lab.world.events_with_reason("OtherController").await.is_empty());
}

#[tokio::test]
#[ignore = "needs MACHINIST_PEERS and the OpenStack rig"]
async fn upstreams_core_can_be_installed_over_our_crds() {
    let mut lab = Lab::start(Way::Instead, "").await;
    lab.world.create(pool("pool", 2)).await;
    let machines = lab.until_available("pool", 2, &[]).await;

    lab.core = Some(lab.world.install_peer(CORE).await);
    lab.world.edit_pool(json!({"replicas": 3})).await;
    let now = lab.until_available("pool", 3, &[]).await;
    assert!(machines.iter().all(|kept| now.contains(kept)) && lab.tenant.list("servers").await.len() == 3);
}

/// What a process has cost so far.
struct Cost {
    requests: usize,
    cpu_ticks: u64,
    peak_kib: u64,
}

impl Cost {
    /// A user agent begins with its program's name. The test and the simulated cloud share ours, and have other users.
    fn of(world: &World, process: &Process, program: &str) -> Self {
        let read = |file| std::fs::read_to_string(format!("/proc/{}/{file}", process.id())).unwrap();
        let times = read("stat")
            .rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .skip(11)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum();
        let peak = read("status")
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok());
        let log = std::fs::read_to_string(world.sandbox.path("audit.log")).unwrap();
        let agent = format!(r#""userAgent":"{program}/"#);
        let is_request = |line: &&str| {
            let others = [r#""username":"admin""#, r#""username":"cloud""#, r#""resource":"leases""#];
            line.contains(&agent) && line.contains("ResponseComplete") && !others.iter().any(|mark| line.contains(mark))
        };
        Self { requests: log.lines().filter(is_request).count(), cpu_ticks: times, peak_kib: peak.unwrap() }
    }
}

/// Prints what a roll of 20 Machines costs whoever runs it, and checks that it keeps to its bounds.
async fn measure_a_roll(way: Way) {
    let mut lab = Lab::start(way, "controllers={cluster-api}").await;
    if way == Way::OnTop {
        lab.world.manager = None;
    }
    let world = &lab.world;
    let (process, program) =
        lab.core.as_ref().map_or_else(|| (world.manager.as_ref().unwrap(), "machinist"), |core| (core, CORE));
    let strategy = json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 4, "maxUnavailable": 0}});
    world.create(pool("pool", 20).with(json!({"spec": {"rollout": {"strategy": strategy}}}))).await;
    let old = lab.until_available("pool", 20, &[]).await;

    let (before, began) = (Cost::of(world, process, program), std::time::Instant::now());
    lab.roll_to(FLAVORS[1]).await;
    let (mut most, mut fewest, mut seen) = (0, 20, BTreeSet::new());
    for left in (0..20).step_by(4).rev() {
        until(&format!("at most {left} old Machines are left"), async || {
            let machines = lab.workers("pool").await;
            let available = machines
                .iter()
                .filter(|machine| !is_deleted(machine) && condition(machine, "NodeReady")["status"] == "True");
            (most, fewest) = (most.max(machines.len()), fewest.min(available.count()));
            seen.extend(machines.iter().map(name));
            machines.iter().filter(|machine| old.contains(&name(machine))).count() <= left
        })
        .await;
    }
    lab.until_available("pool", 20, &old).await;
    let after = Cost::of(world, process, program);
    println!(
        "{program}: {} requests, {} ms of CPU, {} MiB at its peak, {} s; at most {most} Machines, at least {fewest} ready",
        after.requests - before.requests,
        (after.cpu_ticks - before.cpu_ticks) * 10,
        after.peak_kib / 1024,
        began.elapsed().as_secs(),
    );
    assert!(most <= 24 && fewest >= 20 && seen.len() == 40);
}

#[tokio::test]
#[ignore = "is a benchmark, and needs MACHINIST_PEERS and the OpenStack rig"]
async fn benchmark_a_roll_by_machinist() {
    measure_a_roll(Way::Instead).await;
}

#[tokio::test]
#[ignore = "is a benchmark, and needs MACHINIST_PEERS and the OpenStack rig"]
async fn benchmark_a_roll_by_upstreams_core() {
    measure_a_roll(Way::OnTop).await;
}
