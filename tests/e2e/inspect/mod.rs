//! `plan`, `explain`, `status` and `rollout`.

mod manifests;
mod plan;
mod rollout;
mod views;

use regex_lite::Regex;
use serde_json::{Value, json};

use crate::harness::{World, until};

const VIEWER: &str = "system:serviceaccount:default:viewer";

/// Writes `viewer.kubeconfig` for a user who may read the fleet but no Secret, and waits until the manager has
/// published the `classes`.
async fn create_viewer(world: &World, classes: &[&str]) {
    let own = "*.machine.sapcloud.io,*.cluster.x-k8s.io,*.karpenter.sh,*.machinist.dev,*.apps,*.policy,*.storage.k8s.io,*.batch";
    let rule = |resource: &str| {
        let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
        json!({"apiGroups": [group], "resources": [resource], "verbs": ["get", "list", "watch"]})
    };
    let core = "pods,nodes,namespaces,configmaps,persistentvolumes,persistentvolumeclaims";
    let rules: Vec<Value> = own.split(',').chain(core.split(',')).map(rule).collect();
    world.create(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "viewer"}, "rules": rules})).await;
    world.kubectl("create serviceaccount viewer").await;
    world.kubectl("create clusterrolebinding viewer --clusterrole=viewer --serviceaccount=default:viewer").await;
    world.sandbox.write_kubeconfig("viewer", world.kubectl("create token viewer").await.trim()).unwrap();
    let asks = ["auth", "can-i", "list", "pods", "--as", VIEWER];
    until("the role is in force", async || world.sandbox.kubectl(&asks, "").await.is_ok()).await;
    for class in classes {
        world.until_object("ConfigMap", &format!("machinist-class-{class}"), |map| !map.is_null()).await;
    }
}

/// Runs a `machinist` command as the viewer.
async fn run_as_viewer(world: &World, command: &str) -> Result<String, String> {
    world.machinist(&["--kubeconfig=viewer.kubeconfig"].into_iter().chain(command.split(' ')).collect::<Vec<_>>()).await
}

async fn run_as_viewer_json(world: &World, command: &str) -> Value {
    serde_json::from_str(&run_as_viewer(world, &format!("-o json {command}")).await.unwrap()).unwrap()
}

/// Writes the objects to `edit.yaml`.
fn write_edit(world: &World, objects: &[Value]) {
    let documents: Vec<String> = objects.iter().map(|object| serde_saphyr::to_string(object).unwrap()).collect();
    world.sandbox.write("edit.yaml", &documents.join("---\n")).unwrap();
}

fn assert_viewer_only_read(world: &World) {
    let log = std::fs::read_to_string(world.sandbox.path("audit.log")).unwrap();
    let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let verbs: std::collections::BTreeSet<_> =
        entries.filter(|entry| entry["user"]["username"] == VIEWER).map(|entry| entry["verb"].to_string()).collect();
    assert!(
        verbs.contains(r#""list""#)
            && verbs.iter().all(|verb| [r#""get""#, r#""list""#, r#""watch""#].contains(&&**verb)),
        "{verbs:?}"
    );
}

/// Masks the names, ages and times that differ from run to run, and keeps the columns aligned. Asserts that the output
/// fits 80 columns and has no colours.
fn normalize(output: &str) -> String {
    assert!(output.lines().all(|line| line.chars().count() <= 80) && !output.contains('\x1b'), "{output}");
    let masks = [
        (r"-[bcdfghjklmnpqrstvwxz2456789]{5}\b", "-xxxxx"),
        (r"for \d+[sm]\b", "for 1s"),
        (r"(?m) +\d+[sm]$", "   1s"),
        (r"(?m) +AGE$", "  AGE"),
        (r"for +1s", "for 1s"),
        (r"\d{4}-\d\d-\d\dT[0-9:.]+Z", "2000-01-01T00:00:00Z"),
    ];
    masks.iter().fold(output.into(), |text, (pattern, mask)| {
        Regex::new(pattern).unwrap().replace_all(&text, *mask).into_owned()
    })
}
