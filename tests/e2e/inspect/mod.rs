//! `plan`, `explain`, `status` and `rollout`.

mod manifests;
mod plan;
mod rollout;
mod views;

use regex_lite::Regex;
use serde_json::{Value, json};

use crate::harness::{World, until};

const VIEWER: &str = "system:serviceaccount:default:viewer";

impl World {
    /// Writes `viewer.kubeconfig`, for one who may read all but Secrets, once the manager has published the `classes`.
    async fn admit_viewer(&self, classes: &[&str]) {
        let own = "*.machine.sapcloud.io,*.cluster.x-k8s.io,*.karpenter.sh,*.apps,*.policy,*.storage.k8s.io,*.batch";
        let rule = |resource: &str| {
            let (resource, group) = resource.split_once('.').unwrap_or((resource, ""));
            json!({"apiGroups": [group], "resources": [resource], "verbs": ["get", "list", "watch"]})
        };
        let core = "pods,nodes,namespaces,configmaps,persistentvolumes,persistentvolumeclaims";
        let rules: Vec<Value> = own.split(',').chain(core.split(',')).map(rule).collect();
        self.create(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": "viewer"}, "rules": rules})).await;
        self.kubectl("create serviceaccount viewer").await;
        self.kubectl("create clusterrolebinding viewer --clusterrole=viewer --serviceaccount=default:viewer").await;
        self.sandbox.write_kubeconfig("viewer", self.kubectl("create token viewer").await.trim()).unwrap();
        let asks = ["auth", "can-i", "list", "pods", "--as", VIEWER];
        until("the role is in force", async || self.sandbox.kubectl(&asks, "").await.is_ok()).await;
        for class in classes {
            self.until_object("ConfigMap", &format!("machinist-class-{class}"), |map| !map.is_null()).await;
        }
    }

    async fn ask(&self, command: &str) -> Result<String, String> {
        self.machinist(&["--kubeconfig=viewer.kubeconfig"].into_iter().chain(command.split(' ')).collect::<Vec<_>>())
            .await
    }

    async fn ask_json(&self, command: &str) -> Value {
        serde_json::from_str(&self.ask(&format!("-o json {command}")).await.unwrap()).unwrap()
    }

    /// Puts the objects into `edit.yaml`.
    fn propose(&self, objects: &[Value]) {
        let documents: Vec<String> = objects.iter().map(|object| serde_saphyr::to_string(object).unwrap()).collect();
        self.sandbox.write("edit.yaml", &documents.join("---\n")).unwrap();
    }

    fn assert_viewer_only_read(&self) {
        let log = std::fs::read_to_string(self.sandbox.path("audit.log")).unwrap();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let verbs: std::collections::BTreeSet<_> = entries
            .filter(|entry| entry["user"]["username"] == VIEWER)
            .map(|entry| entry["verb"].to_string())
            .collect();
        assert!(
            verbs.contains(r#""list""#)
                && verbs.iter().all(|verb| [r#""get""#, r#""list""#, r#""watch""#].contains(&&**verb)),
            "{verbs:?}"
        );
    }
}

/// With what differs from run to run made the same, at the same width. It must fit a narrow terminal.
fn steady(output: &str) -> String {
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
