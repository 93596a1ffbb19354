//! On a real kubelet in an emulated VM. It needs root on Debian 12, buildah and jq, and takes a quarter of an hour.

use std::path::{Path, PathBuf};
use std::process::Command;

use machinist::sandbox::Process;
use serde_json::{Value, json};

use crate::chart::{restricted_namespace, try_out};
use crate::harness::World;
use crate::harness::objects::{Merge, condition, name, secret};

const RIGS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/rigs");
const TOKEN: [&str; 2] = ["rigged", "0123456789abcdef"];

/// `tests/rigs/node`, told where its programs and its disk image are.
fn node_rig(world: &World, mut command: Command) -> Command {
    let programs = world.sandbox.programs().path("kube-apiserver");
    let home =
        std::env::var_os("XDG_CACHE_HOME").map_or_else(|| std::env::home_dir().unwrap().join(".cache"), PathBuf::from);
    command.env("K8S_BIN", programs.parent().unwrap()).env("NODE_PREFIX", home.join("machinist/node-1.34"));
    command
}

async fn boot_node(world: &World, image: &Path) -> Process {
    let rig = || node_rig(world, world.sandbox.command(&Path::new(RIGS).join("node")));
    world.run(rig().args(["prepare", "."])).await.unwrap();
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
    world.sandbox.spawn("vm", rig().args(["boot", ".", "real", "user-data"]).arg(image)).unwrap()
}

#[tokio::test]
#[ignore = "needs root, buildah and a quarter of an hour"]
async fn the_image_installed_by_helm_rolls_a_deployment_on_a_real_kubelet() {
    let scratch = tempfile::tempdir().unwrap();
    let image = scratch.path().join("image.tar");
    assert!(
        Command::new(Path::new(RIGS).join("image"))
            .arg("localhost/machinist:test")
            .arg(&image)
            .status()
            .unwrap()
            .success()
    );
    let mut world = World::plain("").await;
    assert!(node_rig(&world, Command::new(Path::new(RIGS).join("node"))).arg("image").status().unwrap().success());

    world.sandbox.start_controllers().await.unwrap();
    let _vm = boot_node(&world, &image).await;
    // An emulated VM needs more patience than the harness has.
    let wait = async |what: &str| {
        let arguments: Vec<&str> =
            ["wait", "--namespace=fleet", "--timeout=10m"].into_iter().chain(what.split(' ')).collect();
        if let Err(error) = world.sandbox.kubectl(&arguments, "").await {
            let logs = "journalctl -u kubelet | tail -n 20; tail /var/log/containers/*";
            let mut rig = node_rig(&world, world.sandbox.command(&Path::new(RIGS).join("node")));
            let console = std::fs::read_to_string(world.sandbox.path("real/console.log"));
            panic!("{error}\n{console:?}\n{:?}", world.run(rig.args(["run", ".", "real", logs])).await);
        }
    };
    wait("--for=create node/real").await;
    wait("--for=condition=Ready node/real").await;

    restricted_namespace(&world).await;
    let release = "machinist CHART --namespace=fleet --wait --timeout=9m \
                   --set=sim.enabled=true,image.repository=localhost/machinist,image.tag=test";
    let printed = world.helm(&format!("install {release}")).await.unwrap();
    // This node has neither DNS nor Services, so the managers are told where the simulated cloud's pod is.
    let pods = world.list_in("fleet", "Pod").await;
    let sim = pods.iter().find(|pod| name(pod).contains("-sim-")).unwrap()["status"]["podIP"].as_str().unwrap();
    let alias = format!("--set=hostAliases[0].ip={sim},hostAliases[0].hostnames[0]=machinist-sim.fleet.svc");
    world.helm(&format!("upgrade {release} {alias}")).await.unwrap();

    world.sandbox.kubectl(&["apply", "--namespace=fleet", "--filename=-"], try_out(&printed)).await.unwrap();
    wait("--for=jsonpath={.status.availableReplicas}=3 mcd/try-out").await;
    let edit = json!({"spec": {"template": {"spec": {"class": {"name": "try-out-large"}}}}});
    world.patch("MachineDeployment", "fleet/try-out", edit).await;
    wait("--for=jsonpath={.status.observedGeneration}=2 mcd/try-out").await;
    wait(r#"--for=jsonpath={.status.conditions[?(@.type=="Progressing")].reason}=NewMachineSetAvailable mcd/try-out"#)
        .await;

    let nodes = world.list("Node").await;
    let kind = |node: &Value| node["metadata"]["labels"]["node.kubernetes.io/instance-type"].clone();
    assert_eq!(nodes.iter().map(kind).collect::<Vec<_>>(), [Value::Null, json!("m-8"), json!("m-8"), json!("m-8")]);
    let ready =
        world.list_in("fleet", "Pod").await.into_iter().filter(|pod| condition(pod, "Ready")["status"] == "True");
    assert_eq!(ready.map(|pod| pod["spec"]["nodeName"].clone()).collect::<Vec<_>>(), ["real"; 3]);

    world.helm("uninstall machinist --namespace=fleet --wait").await.unwrap();
    assert_eq!((world.list_in("fleet", "Machine").await.len(), world.list("Node").await.len()), (3, 4));
}
