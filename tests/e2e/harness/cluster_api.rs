//! Cluster API's objects, and a macro that runs one test on both Cluster API and Gardener's API.

use std::cell::Cell;

use machinist::api::crds::Api;
use serde_json::{Value, json};

/// Runs each of these functions, which take an [`Api`], as one test of Gardener's API and one of Cluster API.
macro_rules! for_both_apis {
    ($($test:ident),* $(,)?) => {
        $crate::harness::cluster_api::for_both_apis!(@ gardener Gardener $($test)*);
        $crate::harness::cluster_api::for_both_apis!(@ cluster_api ClusterApi $($test)*);
    };
    (@ $module:ident $api:ident $($test:ident)*) => {
        mod $module {
            $(#[tokio::test]
            async fn $test() {
                super::$test(machinist::api::crds::Api::$api).await;
            })*
        }
    };
}
pub(crate) use for_both_apis;

thread_local! {
    /// The version in which a test writes and reads Cluster API's objects. Each test has its own thread.
    static VERSION: Cell<&'static str> = const { Cell::new("v1beta1") };
}

/// Has this test use v1beta2 from now on. Any other uses v1beta1, as a program of an earlier release does.
pub fn speak_v1beta2() {
    VERSION.set("v1beta2");
}

pub fn api_version() -> String {
    format!("cluster.x-k8s.io/{}", VERSION.get())
}

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version(), "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// Returns a reference as the test's version spells it.
pub fn reference(api_version: &str, kind: &str, name: &str) -> Value {
    match api_version.split_once('/').filter(|_| VERSION.get() == "v1beta2") {
        Some((group, _)) => json!({"apiGroup": group, "kind": kind, "name": name}),
        None => json!({"apiVersion": api_version, "kind": kind, "name": name}),
    }
}

/// Returns a MachineTemplate that refers to the MachineClass of the same name.
pub fn template(name: &str) -> Value {
    let template = json!({"spec": {"class": {"kind": "MachineClass", "name": name}}});
    json!({"apiVersion": "machine.sapcloud.io/v1alpha1", "kind": "MachineTemplate", "metadata": {"name": name}, "template": template})
}

fn machine_spec(template: &str) -> Value {
    let reference = reference("machine.sapcloud.io/v1alpha1", "MachineTemplate", template);
    json!({"clusterName": "main", "bootstrap": {}, "infrastructureRef": reference})
}

/// Returns a Machine of the cluster `main`.
pub fn machine(name: &str, template: &str) -> Value {
    object("Machine", name, machine_spec(template))
}

/// Returns a MachineDeployment of the template `a` in the cluster `main`. All else is left to the defaults.
pub fn deployment(name: &str, replicas: u32) -> Value {
    let spec =
        json!({"clusterName": "main", "replicas": replicas, "selector": {}, "template": {"spec": machine_spec("a")}});
    object("MachineDeployment", name, spec)
}

/// Returns a CRD whose schema accepts any object.
pub fn open_crd(group: &str, kind: &str, versions: &[&str], labels: Value) -> String {
    let plural = kind.to_lowercase() + "s";
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let version = |name: &&str| json!({"name": name, "served": true, "storage": *name == versions[0], "schema": schema, "subresources": {"status": {}}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "labels": labels},
        "spec": {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions.iter().map(version).collect::<Vec<_>>()},
    })
    .to_string()
}

pub fn crds() -> String {
    [Api::Gardener, Api::ClusterApi].map(Api::manifests).concat()
}
