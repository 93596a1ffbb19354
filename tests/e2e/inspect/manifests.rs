//! `plan --offline`, which needs no cluster.

use std::io::Write;
use std::process::{Command, Stdio};

use itertools::Itertools;

use super::normalize;
use crate::harness::MACHINIST;
use crate::harness::autoscaler::{MAX, MIN};

/// Runs `machinist plan --offline`, and returns its exit code and all that it printed.
fn plan(flags: &str, input: &[u8]) -> (i32, String) {
    let mut command = Command::new(MACHINIST);
    command.current_dir(env!("CARGO_MANIFEST_DIR")).env("KUBECONFIG", "/dev/null");
    command
        .args(["plan", "--offline", "--catalogue=tests/packing/catalogue.yaml", "--detailed-exitcode"])
        .args(flags.split(' '));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    // The command may fail before it has read all of its input.
    drop(child.stdin.take().unwrap().write_all(input));
    let output = child.wait_with_output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn the_examples_are_planned_without_a_cluster() {
    let (code, printed) = plan("-f examples -f examples/cluster-api -f examples/nodepool", b"");
    insta::assert_snapshot!("offline", normalize(&printed));
    assert_eq!(code, 2);
    assert_eq!(plan("-f examples/classes.yaml", b"").0, 0);
}

#[test]
fn what_is_left_out_or_not_on_offer_is_a_warning() {
    let pool = [include_str!("../../../examples/classes.yaml"), include_str!("../../../examples/deployment.yaml")]
        .join("---\n");
    let hook = "{apiVersion: batch/v1, kind: Job, metadata: {generateName: hook-}, spec: {template: {spec: {containers: []}}}}";
    let cluster_api = &crate::harness::cluster_api::deployment("pool", 1).to_string().replace(r#""a""#, r#""absent""#);
    let cluster_api = &cluster_api.replace(r#""bootstrap":{}"#, r#""bootstrap":{"dataSecretName":"join"}"#);
    for (input, said) in [
        (pool.replace("sapcloud", "sapclod"), r#"its group "machine.sapclod.io" is not known"#),
        (pool.replace("kind: MachineDeployment", "kind: Machinedeployment"), "must be spelt MachineDeployment"),
        (pool.replace("kind: MachineDeployment", "kind: MachineDeployment."), "a kind must be made of"),
        (pool.replace("m-4", "m-44"), "asks for m-44"),
        (cluster_api.into(), "MachineTemplate absent does not exist"),
        (cluster_api.replace("machine.sapcloud.io", "example.com"), "MachineTemplate absent, which was not found"),
        (hook.into(), "there is no NodePool, Provisioner or node group"),
        (
            include_str!("../../../examples/nodepool/nodepool.yaml")
                .replace("group: machinist.dev", "group: example.com"),
            "its class is another provider's",
        ),
    ] {
        let (code, printed) = plan("-f -", input.as_bytes());
        assert!(code != 1 && printed.split_whitespace().join(" ").contains(said), "{code}: {printed}");
    }
}

#[test]
fn what_would_change_machines_and_cannot_be_previewed_is_a_failure() {
    let object =
        |api: &str, kind: &str| format!("{{apiVersion: {api}, kind: {kind}, metadata: {{name: own}}, spec: {{}}}}");
    let provisioner = include_str!("../../../examples/openstack/provisioner/provisioner.yaml");
    let classless = include_str!("../../../examples/provisioner/provisioner.yaml");
    let group = |size: &str| {
        let sizes = format!("metadata:\n  annotations: {{{MIN}: '{size}', {MAX}: '{size}'}}\n");
        let deployment = include_str!("../../../examples/deployment.yaml").replacen("metadata:\n", &sizes, 1);
        format!("{}---\n{deployment}", include_str!("../../../examples/classes.yaml"))
    };
    for (input, said) in [
        (object("karpenter.sh/v1", "NodeClaim"), "NodeClaim own: this kind cannot be previewed"),
        (object("extensions.gardener.cloud/v1alpha1", "Worker"), "Worker own: this kind cannot be previewed"),
        (object("cluster.x-k8s.io/v1beta1", "MachineSet"), "MachineSet own: this kind cannot be previewed"),
        (provisioner.replace("imageName", "imagename"), "imagename"),
        (classless.into(), "does not exist"),
        (group("10001"), "deployment/workers: its minimum size: a preview takes at most 10000"),
        (group("2000000000"), "is not a count from 0 to 100000"),
    ] {
        let (code, printed) = plan("-f - -- --controllers=*,autoscaler", input.as_bytes());
        assert!(code == 1 && printed.contains(said) && !printed.contains("No machine would"), "{code}: {printed}");
    }

    let mut command = Command::new(MACHINIST);
    command.current_dir(env!("CARGO_MANIFEST_DIR")).env("KUBECONFIG", "/dev/null");
    let uncatalogued = command.args(["plan", "--offline", "-f", "examples/openstack/provisioner"]).output().unwrap();
    assert!(!uncatalogued.status.success() && String::from_utf8_lossy(&uncatalogued.stderr).contains("--catalogue"));
}

#[test]
fn a_mistake_is_named_and_too_much_is_refused() {
    let workload = "apiVersion: apps/v1\nkind: Deployment\nmetadata: {name: web}\nspec:\n  selector: {}\n  template: {spec: {containers: [{name: a}]}}\n";
    let deployment = include_str!("../../../examples/deployment.yaml");
    for (flags, input, said) in [
        (
            "-f -",
            workload.replace("name: a", "name: a, resorces: {}"),
            "standard input, document 1 (Deployment web): spec.template.spec.containers[0].resorces",
        ),
        ("-f -", format!("{workload}  replicas: 2000000000"), "at most 200000 pods"),
        ("-f -", deployment.replace("replicas: 10", "replicas: 20000"), "spec.replicas: a preview takes at most 10000"),
        ("-f -", deployment.replace("replicas: 10", "replicas: 2000000000"), "spec.replicas: must be at most 100000"),
        (
            "-f -",
            deployment.replace("kind: MachineDeployment", "kind: MachineDeploymnet"),
            "machine.sapcloud.io has no such kind",
        ),
        ("-f -", deployment.replace("v1alpha1", "v2"), "only machine.sapcloud.io/v1alpha1 is served"),
        ("-f -", "# nothing\n".into(), "holds no object"),
        ("-f -", format!("a: {}", "b".repeat(17 << 20)), "limit"),
        ("-f absent.yaml", String::new(), "cannot read absent.yaml"),
        ("-f examples --output=xml", String::new(), "xml"),
    ] {
        let (code, printed) = plan(flags, input.as_bytes());
        assert!(code == 1 && printed.contains(said), "{code}: {printed}");
    }
}
