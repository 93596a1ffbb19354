//! Tests on real kubelets in emulated VMs. They need root on Debian 12, buildah and jq, and take a quarter of an hour.

use std::path::{Path, PathBuf};
use std::process::Command;

use machinist::api::{KubeletConfiguration, resources};
use machinist::sandbox::Process;
use serde_json::{Value, json};
use tokio::sync::RwLock;

use crate::chart::{restricted_namespace, try_out};
use crate::harness::monitor::Changes;
use crate::harness::objects::{Merge, budget, condition, name, pod, says, secret};
use crate::harness::openstack::Stack;
use crate::harness::openstack::objects::{infrastructure, server_id, user_data, worker};
use crate::harness::openstack::rig::Tenant;
use crate::harness::provisioner::{TYPE, ZONE, label, one_of, pending, starting_in, workload};
use crate::harness::{World, until, until_some};
use crate::release::Release;

const RIGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rigs");
const TOKEN: [&str; 2] = ["rigged", "0123456789abcdef"];

/// Shares the host's CPU: a guest that gets too little never catches up with its own timers. Tests with a small guest
/// take this lock for reading, and the test with a large guest takes it for writing.
static HOST: RwLock<()> = RwLock::const_new(());

/// Tells the `command`, which runs `tests/rigs/node`, where its programs and its disk image are.
fn node_rig(world: &World, mut command: Command) -> Command {
    let programs = world.sandbox.programs().path("kube-apiserver");
    let home =
        std::env::var_os("XDG_CACHE_HOME").map_or_else(|| std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    command.env("K8S_BIN", programs.parent().unwrap()).env("NODE_PREFIX", home.join("machinist/node-1.34"));
    command
}

fn sandboxed_rig(world: &World) -> Command {
    node_rig(world, world.sandbox.command(&Path::new(RIGS).join("node")))
}

async fn make_joinable(world: &mut World) {
    assert!(node_rig(world, Command::new(Path::new(RIGS).join("node"))).arg("image").status().unwrap().success());
    world.sandbox.start_controllers().await.unwrap();
    world.run(sandboxed_rig(world).args(["prepare", "."])).await.unwrap();
}

/// Runs `kubectl wait` with a timeout that suits an emulated VM. Panics with the `node`'s logs if the wait fails.
async fn wait(world: &World, node: &str, what: &str) {
    let arguments: Vec<&str> = ["wait", "--timeout=10m"].into_iter().chain(what.split(' ')).collect();
    if let Err(error) = world.sandbox.kubectl(&arguments, "").await {
        let logs = "journalctl -u kubelet | tail -n 20; tail /var/log/containers/*";
        let console = std::fs::read_to_string(world.sandbox.path(&format!("{node}/console.log")));
        panic!("{error}\n{console:?}\n{:?}", world.run(sandboxed_rig(world).args(["run", ".", node, logs])).await);
    }
}

async fn boot_node(world: &World, image: &Path) -> Process {
    let token = json!({
        "token-id": TOKEN[0],
        "token-secret": TOKEN[1],
        "usage-bootstrap-authentication": "true",
        "usage-bootstrap-signing": "true",
        "auth-extra-groups": "system:bootstrappers:kubeadm:default-node-token",
    });
    let kind = json!({"metadata": {"namespace": "kube-system"}, "type": "bootstrap.kubernetes.io/token"});
    world.create(secret(&format!("bootstrap-token-{}", TOKEN[0]), token).with(kind)).await;
    let join = json!([
        "kubeadm",
        "join",
        "10.96.0.1:443",
        "--token",
        TOKEN.join("."),
        "--discovery-token-unsafe-skip-ca-verification"
    ]);
    world.sandbox.write("user-data", &format!("#cloud-config\nruncmd: [{join}]\n")).unwrap();
    let mut boot = sandboxed_rig(world);
    world.sandbox.spawn("vm", boot.env("NODE_CORES", "2").args(["boot", ".", "real", "user-data"]).arg(image)).unwrap()
}

#[tokio::test]
#[ignore = "needs root, buildah and a quarter of an hour"]
async fn the_releases_chart_and_image_roll_a_deployment_on_a_real_kubelet() {
    let _host = HOST.write().await;
    let release = Release::build().await;
    let mut world = World::plain("").await;
    make_joinable(&mut world).await;
    let _vm = boot_node(&world, &release.file(".image.tar")).await;
    let wait = async |what: &str| wait(&world, "real", &format!("--namespace=fleet {what}")).await;
    wait("--for=create node/real").await;
    wait("--for=condition=Ready node/real").await;

    restricted_namespace(&world).await;
    let chart = release.file(".tgz");
    let release = format!("machinist {} --namespace=fleet --wait --timeout=9m --set=sim.enabled=true", chart.display());
    let printed = world.helm(&format!("install {release}")).await.unwrap();
    // This node has neither DNS nor Services, so the managers are told where the simulated cloud's pod is.
    let pods = world.list_in("fleet", "Pod").await;
    let sim = pods.iter().find(|pod| name(pod).contains("-sim-")).unwrap()["status"]["podIP"].as_str().unwrap();
    let alias = format!("--set=hostAliases[0].ip={sim},hostAliases[0].hostnames[0]=machinist-sim.fleet.svc");
    world.helm(&format!("upgrade {release} {alias}")).await.unwrap();

    world.sandbox.kubectl(&["apply", "--namespace=fleet", "--filename=-"], try_out(&printed)).await.unwrap();
    wait("--for=jsonpath={.status.nodes}=3 nodepool/try-out").await;
    let larger = [one_of(TYPE, &["m-8"])];
    world.edit_node_pool("try-out", json!({"requirements": larger}), json!({})).await;
    world.until_claims("try-out", &["m-8"; 3]).await;

    let nodes = world.list("Node").await;
    let kind = |node: &Value| node["metadata"]["labels"]["node.kubernetes.io/instance-type"].clone();
    assert_eq!(nodes.iter().map(kind).collect::<Vec<_>>(), [Value::Null, json!("m-8"), json!("m-8"), json!("m-8")]);
    let ready =
        world.list_in("fleet", "Pod").await.into_iter().filter(|pod| condition(pod, "Ready")["status"] == "True");
    assert_eq!(ready.map(|pod| pod["spec"]["nodeName"].clone()).collect::<Vec<_>>(), ["real"; 3]);

    world.helm("uninstall machinist --namespace=fleet --wait").await.unwrap();
    assert_eq!((world.list("NodeClaim").await.len(), world.list("Node").await.len()), (3, 4));
}

async fn use_example(world: &World, example: &str) {
    // This is the command that the docs give.
    let hash = "openssl x509 -pubkey -noout -in ca.crt | openssl pkey -pubin -outform der | sha256sum";
    let hash = world.run(world.sandbox.command(Path::new("sh")).args(["-c", hash])).await.unwrap();
    let user_data = user_data(example, "10.96.0.1:443", &hash[..64]);
    world.patch("Secret", "user-data", json!({"stringData": {"userData": user_data}})).await;
}

/// Boots a VM from the user data that the server was given. The `host`'s name differs from the Machine's, as on many
/// clouds.
async fn boot_server(world: &World, host: &str, server: &str) -> Process {
    world.sandbox.write("user-data", &Tenant::user_data(server).await).unwrap();
    let mut boot = sandboxed_rig(world);
    world.sandbox.spawn(host, boot.env("SERVER_ID", server).args(["boot", ".", host, "user-data"])).unwrap()
}

#[tokio::test]
#[ignore = "needs root, the OpenStack rig and five minutes"]
async fn a_real_node_joins_by_the_kubeadm_example_in_a_servers_user_data() {
    let _host = HOST.read().await;
    let Stack { mut world, tenant, .. } = Stack::new().await;
    world.cloud = None;
    make_joinable(&mut world).await;
    use_example(&world, "kubeadm").await;
    world.create_all([infrastructure(), worker(&[json!({"zones": ["zone-b"], "minimum": 1, "maximum": 1})])]).await;
    let machine = until_some("there is a Machine", async || world.names("Machine").await.pop()).await;
    let server = server_id(&world.until_phase(&machine, "Pending").await);

    let _vm = boot_server(&world, "host", &server).await;
    wait(&world, "host", &format!("--for=create node/{machine}")).await;
    wait(&world, "host", &format!("--for=condition=Ready node/{machine}")).await;
    assert_eq!(world.get("Node", &machine).await["spec"]["providerID"], format!("openstack:///{server}"));
    let token = name(&world.list_in("kube-system", "Secret").await[0]).replace("bootstrap-token-", "system:bootstrap:");
    assert_eq!(world.list("CertificateSigningRequest").await[0]["spec"]["username"], token);

    // Removing the taint is all that a cloud-controller-manager would add.
    assert_eq!(world.get("Machine", &machine).await["status"]["currentStatus"]["phase"], "Pending");
    world.kubectl(&format!("taint node {machine} node.cloudprovider.kubernetes.io/uninitialized-")).await;
    world.until_phase(&machine, "Running").await;
    assert_eq!(world.get("Node", &machine).await["metadata"]["labels"]["topology.kubernetes.io/zone"], "zone-b");

    let container = json!({"spec": {"containers": [{"name": "main", "image": "localhost/busybox:1"}]}});
    world.create_all([pod("guest", &machine).with(container), budget("keep", "guest", 1)]).await;
    wait(&world, "host", "--for=condition=Ready pod/guest").await;
    world.delete("Machine", &machine).await;
    world.until_last_operation(&machine, "guest").await;
    assert!(says(&json!(tenant.list("servers").await), &server));
    world.delete("PodDisruptionBudget", "keep").await;
    world.until_gone("Machine", &machine).await;
    // The drain used no force, so only the kubelet can have ended the pod. The kubelet removes the object a moment
    // later.
    let guest = world.get("Pod", "guest").await;
    assert!(guest.is_null() || matches!(guest["status"]["phase"].as_str(), Some("Failed" | "Succeeded")), "{guest}");
    let forced = world.events_with_reason("DrainForced").await;
    assert!(forced.is_empty(), "{forced:?}");
    assert!(world.get("Node", &machine).await.is_null() && !says(&json!(tenant.list("servers").await), &server));
}

#[tokio::test]
#[ignore = "needs root, the OpenStack rig and five minutes"]
async fn a_real_kubelet_takes_every_setting_of_a_provisioner_and_runs_the_pod() {
    let _host = HOST.read().await;
    let settings = json!({
        "clusterDNS": ["10.96.0.53"],
        "maxPods": 30,
        "podsPerCore": 9,
        "kubeReserved": {"cpu": "100m", "memory": "256Mi", "ephemeral-storage": "100Mi", "pid": "100"},
        "systemReserved": {"cpu": "50m", "memory": "64Mi"},
        "evictionHard": {"memory.available": "50Mi", "nodefs.available": "10Mi", "imagefs.available": "1%"},
        "evictionSoft": {"memory.available": "5%"},
        "evictionSoftGracePeriod": {"memory.available": "1m30s"},
        "evictionMaxPodGracePeriod": 20,
        "imageGCHighThresholdPercent": 99,
        "imageGCLowThresholdPercent": 98,
        "cpuCFSQuota": false,
    });
    let spec = json!({
        "kubeletConfiguration": settings.clone().with(json!({"containerRuntime": "containerd"})),
        "labels": {"team": "red", "node-restriction.kubernetes.io/trusted": "yes"},
        "taints": [{"key": "team", "value": "red", "effect": "NoSchedule"}],
        "startupTaints": [{"key": "warming", "effect": "NoSchedule"}],
    });
    let Stack { mut world, .. } = Stack::provisioning(spec).await;
    world.cloud = None;
    make_joinable(&mut world).await;
    use_example(&world, "kubeadm-provisioner").await;
    let container = json!({"name": "main", "image": "localhost/busybox:1", "resources": {"requests": {"cpu": "500m"}}});
    let wants = json!({"containers": [container], "nodeSelector": {ZONE: "zone-b"}, "tolerations": [{"key": "team", "operator": "Exists"}]});
    world.create(pending("guest", "1", wants)).await;
    let machine = world.first_machine_of("general").await;
    let estimate = world.until_condition("Machine", &machine, "MachineLaunched", "True").await["status"].take();
    let _vm = boot_server(&world, "host", estimate["providerID"].as_str().unwrap().rsplit('/').next().unwrap()).await;
    wait(&world, "host", &format!("--for=create node/{machine}")).await;
    wait(&world, "host", &format!("--for=condition=Ready node/{machine}")).await;
    world.until_condition("Machine", &machine, "Ready", "StartupTaintsExist").await;
    world.kubectl(&format!("taint node {machine} node.cloudprovider.kubernetes.io/uninitialized- warming-")).await;
    wait(&world, "host", "--for=condition=Ready pod/guest").await;

    let node = world.get("Node", &machine).await;
    assert_eq!(
        ["team", "node-restriction.kubernetes.io/trusted", ZONE].map(|key| label(&node, key)),
        ["red", "yes", "zone-b"]
    );
    assert_eq!(node["spec"]["taints"], json!([{"key": "team", "value": "red", "effect": "NoSchedule"}]));
    let by_kubelet = world.kubectl(&format!("get node {machine} --show-managed-fields --output=jsonpath={{.metadata.managedFields[?(@.manager==\"kubelet\")]}}")).await;
    assert!(by_kubelet.contains("f:team"), "{by_kubelet}");
    let stored =
        world.run(sandboxed_rig(&world).args(["run", ".", "host", "cat /var/lib/kubelet/config.yaml"])).await.unwrap();
    let stored: Value = serde_saphyr::from_str(&stored).unwrap();
    assert_eq!(stored.clone().with(settings.clone()), stored);

    // The emulated VM has the flavor's memory, but not its cores or its disk.
    let amounts = |list: &Value| resources(&serde_json::from_value(list.clone()).unwrap());
    let real = amounts(&node["status"]["allocatable"]);
    let kubelet = serde_json::from_value::<KubeletConfiguration>(settings).unwrap();
    assert_eq!(kubelet.completed().allocatable(&amounts(&node["status"]["capacity"])), real);
    assert!(
        (0..150_000 << 20).contains(&(real.get("memory") - amounts(&estimate["allocatable"]).get("memory"))),
        "{estimate}"
    );
    let replaced = world.until_condition("Machine", &machine, "Ready", "True").await;
    assert_eq!(amounts(&replaced["status"]["allocatable"]).get("memory"), real.get("memory"));
}

#[tokio::test]
#[ignore = "needs root, the OpenStack rig and five minutes"]
async fn init_and_a_pending_pod_give_a_real_node_and_nothing_is_left_once_the_pod_has_gone() {
    let _host = HOST.read().await;
    let mut stack = Stack::for_node_classes(&[]).await;
    stack.world.cloud = None;
    make_joinable(&mut stack.world).await;
    let Stack { world, tenant, .. } = &stack;
    let before = tenant.inventory().await;
    stack.init_and_apply(&["--image=node-image"]).await;
    let container = json!({"name": "main", "image": "localhost/busybox:1", "resources": {"requests": {"cpu": "500m"}}});
    world.create(pending("guest", "1", json!({"containers": [container]}))).await;

    let (claim, _vm) = boot_next_claim(world, "host", &[]).await;
    let server = server_id(&world.get("NodeClaim", &claim).await);
    wait(world, "host", "--for=condition=Ready pod/guest").await;
    let node = world.get("Node", &claim).await;
    assert_eq!(node["spec"]["providerID"], format!("openstack:///{server}"));
    assert_eq!([TYPE, "karpenter.sh/nodepool"].map(|key| label(&node, key)), ["c1-m2", "default"]);
    assert!(label(&node, ZONE).starts_with("zone-") && node["spec"]["taints"].is_null(), "{node}");
    assert_eq!(node["status"]["allocatable"]["cpu"], "900m");

    world.delete("Pod", "guest").await;
    wait(world, "host", &format!("--for=delete nodeclaim/{claim}")).await;
    assert_eq!(tenant.inventory().await, before);
}

/// Boots the VM of the NodeClaim that is none of the `known`, and returns the claim's name too.
async fn boot_next_claim(world: &World, host: &str, known: &[&str]) -> (String, Process) {
    let next = async || world.names("NodeClaim").await.into_iter().find(|claim| !known.contains(&claim.as_str()));
    let claim = until_some("there is a new claim", next).await;
    let server = server_id(&world.until_condition("NodeClaim", &claim, "Launched", "True").await);
    (claim, boot_server(world, host, &server).await)
}

#[tokio::test]
#[ignore = "needs root, the OpenStack rig and ten minutes"]
async fn a_lone_replicas_service_always_has_a_ready_endpoint_while_its_node_is_replaced() {
    let _host = HOST.write().await;
    let mut stack = Stack::for_node_classes(&[]).await;
    stack.world.cloud = None;
    make_joinable(&mut stack.world).await;
    stack.init_and_apply(&["--image=node-image"]).await;
    let world = &stack.world;
    let mut spec = starting_in(15, "100m");
    spec["containers"][0]["image"] = "localhost/busybox:1".into();
    // An emulated VM may take seconds to run a probe.
    spec["containers"][0]["readinessProbe"]["timeoutSeconds"] = 60.into();
    let ports = json!({"selector": {"app": "web"}, "ports": [{"port": 80}]});
    let service = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": ports});
    world.create_all([workload("Deployment", "web", "100m", spec), service]).await;

    let (old, _old_vm) = boot_next_claim(world, "first", &[]).await;
    wait(world, "first", "--for=condition=Available deployment/web").await;
    let ready = |slice: &Value| {
        let is_webs = label(slice, "kubernetes.io/service-name") == "web";
        let endpoints = slice["endpoints"].as_array().into_iter().flatten();
        endpoints.filter(|endpoint| is_webs && endpoint["conditions"]["ready"] == true).count()
    };
    until("the Service has its endpoint", async || world.list("EndpointSlice").await.iter().any(|it| ready(it) == 1))
        .await;
    let slices = Changes::watch(world, &["EndpointSlice"]).await;

    assert!(world.inspect(&format!("rollout restart node/{old}")).await.contains("will be replaced"));
    let (new, _new_vm) = boot_next_claim(world, "second", &[&old]).await;
    wait(world, "second", &format!("--for=delete nodeclaim/{old}")).await;
    until("one pod is left", async || world.names("Pod").await.len() == 1).await;
    assert_eq!(world.list("Pod").await[0]["spec"]["nodeName"], new);
    assert_eq!(slices.lowest(world, ready).await, 1);
}
