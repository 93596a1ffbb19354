//! Cluster API's objects, and what lets one test run on it and on Gardener's API alike.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::World;
use super::objects::{self, Merge, name, secret};

/// Runs each of these functions, which take an [`Api`], as a test of both.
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

pub fn object(kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": "cluster.x-k8s.io/v1beta1", "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// For the class of the same name.
pub fn template(name: &str) -> Value {
    let template = json!({"spec": {"class": {"kind": "MachineClass", "name": name}}});
    json!({"apiVersion": "machine.sapcloud.io/v1alpha1", "kind": "MachineTemplate", "metadata": {"name": name}, "template": template})
}

fn machine_spec(template: &str) -> Value {
    let reference = json!({"apiVersion": "machine.sapcloud.io/v1alpha1", "kind": "MachineTemplate", "name": template});
    json!({"clusterName": "main", "bootstrap": {}, "infrastructureRef": reference})
}

/// In the cluster `main`.
pub fn machine(name: &str, template: &str) -> Value {
    object("Machine", name, machine_spec(template))
}

/// Of the template `a` in the cluster `main`, with all else left to the defaults.
pub fn deployment(name: &str, replicas: u32) -> Value {
    let spec =
        json!({"clusterName": "main", "replicas": replicas, "selector": {}, "template": {"spec": machine_spec("a")}});
    object("MachineDeployment", name, spec)
}

/// A CRD that takes any object.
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

impl World {
    /// With the classes `a` and `b`, and for Cluster API a template for each.
    pub async fn of(api: Api) -> Self {
        if api == Api::Gardener {
            return Self::new().await;
        }
        let mut world = Self::unmanaged_cluster_api(&crds()).await;
        world.start_manager(&[]).await;
        world
    }

    pub async fn unmanaged_cluster_api(crds: &str) -> Self {
        let mut world = Self::bare(crds).await;
        world.api = Api::ClusterApi;
        world.start_cloud(&[]).await;
        world.offer([objects::class("a", json!({})), objects::class("b", json!({}))]).await;
        world
    }

    /// Creates the classes, so that deployments of this API can use them.
    pub async fn offer(&self, classes: impl IntoIterator<Item = Value>) {
        for class in classes {
            self.create_all((self.api == Api::ClusterApi).then(|| template(&name(&class)))).await;
            self.create(class).await;
        }
    }

    /// The deployment `pool`, of the class `a`.
    pub fn pool(&self, replicas: u32, surge: impl Into<Value>, unavailable: impl Into<Value>) -> Value {
        let mut gardeners = objects::pool(replicas, surge, unavailable);
        if self.api == Api::Gardener {
            return gardeners;
        }
        deployment("pool", replicas).with(json!({"spec": {"strategy": gardeners["spec"]["strategy"].take()}}))
    }

    /// The edit of a deployment's spec that rolls it to the `class`.
    pub fn of_class(&self, class: &str) -> Value {
        let field = if self.api == Api::Gardener { "class" } else { "infrastructureRef" };
        json!({"template": {"spec": {field: {"name": class}}}})
    }

    /// One of the annotations that number a set or a deployment.
    pub fn noted<'a>(&self, object: &'a Value, key: &str) -> &'a Value {
        let prefix =
            if self.api == Api::Gardener { "deployment.kubernetes.io" } else { "machinedeployment.clusters.x-k8s.io" };
        &object["metadata"]["annotations"][format!("{prefix}/{key}")]
    }

    /// The Secret through which the manager of another world reaches this one as the `cluster`.
    pub async fn kubeconfig_secret(&self, cluster: &str, user: &str) -> Value {
        let flattened = self.kubectl(&format!("config view --raw --flatten --kubeconfig={user}.kubeconfig")).await;
        secret(&format!("{cluster}-kubeconfig"), json!({"value": flattened}))
    }
}
