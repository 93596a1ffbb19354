use std::path::Path;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

use crate::harness::objects::{Merge, pool, says};
use crate::harness::{MACHINIST, World, programs, until, until_some};

#[tokio::test]
async fn crds_prints_the_bytes_of_the_crds_folder() {
    let stored = |api: &str| -> Vec<u8> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("crds").join(api);
        let mut files: Vec<_> = folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
        files.sort();
        files.iter().flat_map(|file| std::fs::read(file).unwrap()).collect()
    };
    for (named, apis) in [
        (&[][..], &["gardener", "cluster-api", "openstack", "provisioner", "nodepool", "capacity-buffer"][..]),
        (&["gardener"], &["gardener"]),
    ] {
        let printed = Command::new(MACHINIST).arg("crds").args(named).output().await.unwrap().stdout;
        assert!(printed == apis.iter().flat_map(|api| stored(api)).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn an_idle_fleet_causes_no_writes_even_after_a_restart() {
    let mut world = World::unmanaged().await;
    world.start_cloud(&["--heartbeat=500ms"]).await;
    world.start_manager(&[]).await;
    let template =
        json!({"metadata": {"labels": {"a": "1"}}, "spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}});
    world.create(pool(4, 2, 0).with(json!({"spec": {"template": {"spec": {"nodeTemplate": template}}}}))).await;
    world.until_rolled_out().await;
    world.roll_to("b").await;
    world.until_rolled_out().await;
    for set in world.names("MachineSet").await {
        let counts = |set: &Value| {
            [&set["status"]["replicas"], &set["status"]["availableReplicas"]] == [&set["spec"]["replicas"]; 2]
        };
        world.until_object("MachineSet", &set, counts).await;
    }
    world.until_object("MachineClass", "a", |class| class["metadata"]["finalizers"].is_null()).await;
    for node in world.names("Node").await {
        world.until_object("Node", &node, |node| !says(&node["metadata"]["annotations"], "scale-down")).await;
    }

    let mut manager = world.manager.take().unwrap();
    manager.signal(Signal::TERM).unwrap();
    assert!(until_some("it has stopped", async || manager.exit_status()).await.success());
    let lines: Vec<Value> = manager.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["span"]["object"] == "default/pool" && line["reason"] == "ScalingMachineSet"));
    assert!(lines.iter().all(|line| line["level"] == "INFO"), "{}", manager.log());

    // A new manager reconciles every object. The kubelets' heartbeats measure how long the test waits for a write.
    let started = jiff::Timestamp::now();
    world.start_manager(&[]).await;
    let heartbeats = world.cloud_writes().len();
    until("each kubelet has renewed its Lease ten times", async || world.cloud_writes().len() >= heartbeats + 40).await;
    let since = |write: &Value| {
        write["requestReceivedTimestamp"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap() > started
    };
    let news = |write: &Value| since(write) && write["objectRef"]["resource"] != "leases";
    assert_eq!(world.manager_writes().into_iter().filter(news).collect::<Vec<_>>(), [Value::Null; 0]);
}

#[tokio::test]
async fn the_manager_starts_only_where_it_is_meant_to() {
    let world = World::plain("").await;
    let refusal = async |flags: &[&str]| {
        let own = flags.iter().any(|flag| flag.starts_with("--kubeconfig"));
        let kubeconfig = if own { "--log-level=error" } else { "--kubeconfig=admin.kubeconfig" };
        let said = world.machinist(&[&["run", kubeconfig], flags].concat()).await.unwrap_err();
        let complaint: Vec<&str> = said.lines().filter(|line| !line.contains(" INFO ")).collect();
        assert_eq!(complaint.len(), 1, "{said}");
        complaint[0].to_owned()
    };
    assert!(refusal(&["--controllers=gardener"]).await.contains("install the CRDs"));
    world.sandbox.install_crds(&crate::api::lax_crds()).await.unwrap();
    assert!(refusal(&[]).await.contains("--controllers gardener"));
    assert!(refusal(&["--target-kubeconfig=absent"]).await.contains("--target-kubeconfig"));
    assert!(refusal(&["--driver=sim"]).await.contains("NAME=ADDRESS"));
    assert!(refusal(&["--namspace=a"]).await.contains("--namespace"));
    assert!(refusal(&["--listen=8080"]).await.contains("--listen"));
    assert!(refusal(&["--controllers=gardener", "--namespace=absent"]).await.contains("absent"));

    world.sandbox.write_kubeconfig("stranger", "no-such-token").unwrap();
    assert!(refusal(&["--kubeconfig=stranger.kubeconfig"]).await.contains("Unauthorized"));
    let admin = std::fs::read_to_string(world.sandbox.kubeconfig("admin")).unwrap();
    let port = regex_lite::Regex::new(r"127.0.0.1:\d+").unwrap();
    world.sandbox.write("closed", &port.replace(&admin, world.endpoint.as_str())).unwrap();
    assert!(refusal(&["--kubeconfig=closed"]).await.contains(&world.endpoint));
    world.sandbox.write("broken", "users: [{name: a, user: {token: hunter2").unwrap();
    let said = refusal(&["--kubeconfig=broken"]).await;
    assert!(said.contains("kubeconfig broken") && !said.contains("hunter2"), "{said}");
}

/// Returns the command that runs the demo, with `scratch` as its home and its temporary folder.
async fn demo(scratch: &Path) -> Command {
    let mut command = Command::new(MACHINIST);
    let programs = programs().await;
    let folders = ["etcd", "kube-apiserver", "kubectl"].map(|name| programs.path(name).parent().unwrap().to_owned());
    let path =
        std::env::join_paths(folders.into_iter().chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())));
    command.arg("demo").current_dir(scratch).env("PATH", path.unwrap()).env("TMPDIR", scratch).env("HOME", scratch);
    command.env("KUBECONFIG", scratch.join("mine")).stdout(Stdio::piped()).kill_on_drop(true);
    command
}

async fn until_nothing_is_left(scratch: &Path) {
    until("the demo's files are gone", async || scratch.read_dir().unwrap().next().is_none()).await;
    until("the demo's processes are gone", async || {
        let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
        !processes
            .filter_map(|process| process.path().join("cwd").read_link().ok())
            .any(|folder| folder.starts_with(scratch))
    })
    .await;
}

#[tokio::test]
async fn the_demo_rolls_stays_up_and_cleans_up_after_ctrl_c() {
    let scratch = tempfile::tempdir().unwrap();
    let mut demo = demo(scratch.path()).await.spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    let mut printed = String::new();
    while !printed.contains("export PATH") {
        printed += &(lines.next_line().await.unwrap().expect(&printed) + "\n");
    }
    assert!(printed.contains("running: small  0, large 10   pods ready 21"), "{printed}");

    assert!(printed.contains("pods pending  0, ready 30"), "{printed}");
    assert!(printed.contains("The lone replica was Ready throughout"), "{printed}");
    assert!(printed.contains("pods pending  0, ready 36") && printed.contains("No pod waited for a VM"), "{printed}");
    let exports: Vec<&str> = printed.lines().filter(|line| line.contains("export")).collect();
    let script = format!(
        "{}\nkubectl --cache-dir=\"$KUBECONFIG.cache\" get nodes --selector=pool=workers --no-headers",
        exports.join("\n")
    );
    let nodes = Command::new("sh").args(["-c", &script]).output().await.unwrap().stdout;
    assert_eq!(String::from_utf8(nodes).unwrap().matches(" Ready ").count(), 10);

    kill_process(Pid::from_raw(demo.id().unwrap().try_into().unwrap()).unwrap(), Signal::INT).unwrap();
    assert!(demo.wait().await.unwrap().success());
    until_nothing_is_left(scratch.path()).await;
}

#[tokio::test]
async fn a_killed_demo_leaves_nothing_behind() {
    let scratch = tempfile::tempdir().unwrap();
    let mut demo = demo(scratch.path()).await.arg("--once").spawn().unwrap();
    let mut lines = BufReader::new(demo.stdout.take().unwrap()).lines();
    while !lines.next_line().await.unwrap().unwrap().contains("are running") {}
    assert_eq!(scratch.path().read_dir().unwrap().count(), 1);
    demo.kill().await.unwrap();
    until_nothing_is_left(scratch.path()).await;
}

#[tokio::test]
async fn the_demo_with_once_exits_at_its_end() {
    let scratch = tempfile::tempdir().unwrap();
    let output = demo(scratch.path()).await.arg("--once").output().await.unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    assert!(
        printed.contains("Rolled in") && printed.contains("All are gone") && !printed.contains("export"),
        "{printed}"
    );
    until_nothing_is_left(scratch.path()).await;
}
