//! The Helm chart, from which every test's manager gets its rights and its arguments.

use std::collections::BTreeMap;
use std::path::PathBuf;

use http::Method;
use machinist::sandbox::{Programs, Suite};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{World, bin_dir, until};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy");
pub const ACCOUNT: &str = "system:serviceaccount:default:machinist";

pub async fn helm() -> PathBuf {
    let folder = bin_dir().filter(|folder| folder.join("helm").exists());
    Programs::find(Suite::Helm, folder.as_deref(), &|_| ()).await.unwrap().path("helm")
}

pub fn of_kind<'a>(objects: &'a [Value], suffix: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"].as_str().is_some_and(|kind| kind.ends_with(suffix)))
}

impl World {
    /// Runs helm as the administrator, with `CHART` standing for the chart.
    pub async fn helm(&self, command: &str) -> Result<String, String> {
        let arguments: Vec<&str> =
            command.split_whitespace().map(|word| if word == "CHART" { CHART } else { word }).collect();
        self.run(self.sandbox.command(&helm().await).arg("--kubeconfig=admin.kubeconfig").args(arguments)).await
    }

    /// The release `machinist` in `default`, with these values for `--set`.
    pub async fn render(&self, values: &str) -> Vec<Value> {
        // Most tests ask for the same.
        static RENDERED: Mutex<BTreeMap<String, Vec<Value>>> = Mutex::new(BTreeMap::new());
        if let Some(objects) = RENDERED.lock().get(values) {
            return objects.clone();
        }
        let command = format!("template machinist CHART --kube-version=1.34.0 --set=crds.install=false,{values}");
        let objects = serde_saphyr::from_multiple(&self.helm(&command).await.unwrap()).unwrap();
        RENDERED.lock().entry(values.into()).or_insert(objects).clone()
    }

    /// Gives the manager the chart's rights and no others, and its arguments.
    pub async fn configure(&mut self, values: &str) {
        let objects = self.render(values).await;
        for object in ["ServiceAccount", "Role", "RoleBinding"].iter().flat_map(|kind| of_kind(&objects, kind)) {
            self.apply(object).await;
        }
        // The authorizer follows by a watch.
        for role in of_kind(&objects, "Role") {
            let rule = &role["rules"][0];
            let attributes = json!({
                "namespace": role["metadata"]["namespace"],
                "group": rule["apiGroups"][0],
                "resource": rule["resources"][0],
                "name": rule["resourceNames"][0],
                "verb": rule["verbs"][0],
            });
            let review = json!({"spec": {"user": ACCOUNT, "resourceAttributes": attributes}});
            let reviews = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
            until("the role is in force", async || {
                self.send(Method::POST, reviews, &review).await.unwrap()["status"]["allowed"] == true
            })
            .await;
        }
        self.issue_token().await;
        if let Some(deployment) = of_kind(&objects, "Deployment").next() {
            self.arguments =
                serde_json::from_value(deployment["spec"]["template"]["spec"]["containers"][0]["args"].clone())
                    .unwrap();
        }
    }

    /// Writes `manager.kubeconfig` with a new token of the chart's ServiceAccount.
    pub async fn issue_token(&self) {
        let path = "/api/v1/namespaces/default/serviceaccounts/machinist/token";
        let issued = self.send(Method::POST, path, &json!({"spec": {}})).await.unwrap();
        self.sandbox.write_kubeconfig("manager", issued["status"]["token"].as_str().unwrap()).unwrap();
    }
}
