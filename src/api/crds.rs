//! The CustomResourceDefinitions, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::capacity_buffer::CapacityBuffer;
use super::karpenter::v1;
use super::{cluster_api, extensions, gardener, karpenter};

/// Marks a CRD as one of ours, whose objects no other controller is expected to serve. The value is the API's name.
pub const LABEL: &str = "machinist/api";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Api {
    Gardener,
    ClusterApi,
    /// Gardener's Infrastructure, ControlPlane and Worker for OpenStack. Users name this API `openstack`.
    Extensions,
    Provisioner,
    NodePool,
}

/// One file of `crds/`.
pub struct Crd {
    pub name: String,
    pub yaml: String,
}

impl Api {
    pub const ALL: [Self; 5] = [Self::Gardener, Self::ClusterApi, Self::Extensions, Self::Provisioner, Self::NodePool];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gardener => "gardener",
            Self::ClusterApi => "cluster-api",
            Self::Extensions => "openstack",
            Self::Provisioner => "provisioner",
            Self::NodePool => "nodepool",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|api| api.name() == name)
    }

    pub fn group(self) -> &'static str {
        match self {
            Self::Gardener => gardener::names::GROUP,
            Self::ClusterApi => cluster_api::names::GROUP,
            Self::Extensions => extensions::names::GROUP,
            Self::Provisioner | Self::NodePool => karpenter::names::GROUP,
        }
    }

    /// Whether the API's pools launch machines for pods, and so need a cluster that has pods.
    pub fn has_provisioners(self) -> bool {
        matches!(self, Self::Provisioner | Self::NodePool)
    }

    pub fn definitions(self) -> Vec<CustomResourceDefinition> {
        match self {
            Self::Gardener => vec![
                gardener::MachineClass::crd(),
                gardener::MachineDeployment::crd(),
                gardener::Machine::crd(),
                gardener::MachineSet::crd(),
                gardener::standalone::MachineTemplate::crd(),
            ],
            Self::ClusterApi => cluster_api::crds::definitions(),
            Self::Extensions => vec![
                extensions::Cluster::crd(),
                extensions::ControlPlane::crd(),
                extensions::Infrastructure::crd(),
                extensions::Worker::crd(),
            ],
            Self::Provisioner => vec![karpenter::Machine::crd(), karpenter::Provisioner::crd()],
            Self::NodePool => {
                vec![v1::NodeClaim::crd(), v1::NodeClass::crd(), v1::NodeOverlay::crd(), v1::NodePool::crd()]
            }
        }
    }

    /// Returns the names of the CRDs without which the API cannot be served.
    pub fn required_crds(self) -> Vec<String> {
        let is_required = |kind: &str| match self {
            Self::ClusterApi => cluster_api::crds::REQUIRED_KINDS.contains(&kind),
            // Only Cluster API's Machines use a MachineTemplate.
            _ => kind != "MachineTemplate",
        };
        let required = self.definitions().into_iter().filter(|crd| is_required(&crd.spec.names.kind));
        required.filter_map(|crd| crd.metadata.name).collect()
    }

    pub fn crds(self) -> Vec<Crd> {
        self.definitions().into_iter().map(|definition| render(self.name(), &definition)).collect()
    }

    /// Returns all of this API's CRDs as one multi-document YAML text.
    pub fn manifests(self) -> String {
        self.crds().into_iter().map(|crd| crd.yaml).collect()
    }
}

/// The folder of CapacityBuffer's CRD, which goes where the pods are and serves every kind of pool.
pub const CAPACITY_BUFFER: &str = "capacity-buffer";

pub fn capacity_buffer() -> Crd {
    render(CAPACITY_BUFFER, &CapacityBuffer::crd())
}

/// Returns the name of each folder of `crds/`.
pub fn folders() -> impl Iterator<Item = &'static str> {
    Api::ALL.map(Api::name).into_iter().chain([CAPACITY_BUFFER])
}

/// Returns the CRDs of one of the [`folders`].
pub fn in_folder(name: &str) -> Vec<Crd> {
    Api::named(name).map_or_else(|| vec![capacity_buffer()], Api::crds)
}

fn render(folder: &str, definition: &CustomResourceDefinition) -> Crd {
    let mut crd = json!(definition);
    crd["metadata"]["labels"] = json!({LABEL: folder});
    // Deleting a CRD deletes every object of its kind.
    crd["metadata"]["annotations"] = json!({
        "helm.sh/resource-policy": "keep",
        "argocd.argoproj.io/sync-options": "Prune=false,Delete=false",
        "kustomize.toolkit.fluxcd.io/prune": "disabled",
    });
    if definition.spec.names.kind == "MachineTemplate" {
        // Cluster API's conversion webhook fails for any object that refers to a kind without a contract label.
        for contract in cluster_api::names::CONTRACTS {
            crd["metadata"]["labels"][contract] = "v1alpha1".into();
        }
    }
    for version in crd["spec"]["versions"].as_array_mut().into_iter().flatten() {
        let schema = &mut version["schema"]["openAPIV3Schema"];
        let properties = &mut schema["properties"];
        properties["apiVersion"] = json!({"type": "string", "description": "The API group and version."});
        properties["kind"] = json!({"type": "string", "description": "The kind of object."});
        properties["metadata"] = json!({"type": "object"});
        normalize_schema(schema);
    }
    let yaml = serde_saphyr::to_string(&crd).expect("JSON can be written as YAML");
    Crd { name: definition.metadata.name.clone().unwrap_or_default(), yaml: format!("---\n{yaml}") }
}

/// Rewrites a schema that was derived from Rust types to follow Kubernetes' conventions.
fn normalize_schema(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    // Without `nullable`, the API server drops or defaults a null, and never stores it.
    schema.remove("nullable");
    schema.remove("title");
    if let Some(Value::Array(choices)) = schema.get_mut("enum") {
        choices.retain(|choice| !choice.is_null());
    }
    if let Some(Value::String(description)) = schema.get_mut("description") {
        *description = description.replace('\n', " ");
    }
    // Rust's unsigned types are Go's signed ones with a minimum.
    if let Some(Value::String(format)) = schema.get_mut("format")
        && format.starts_with("uint")
    {
        format.remove(0);
        if schema.get("minimum").and_then(Value::as_f64).is_none_or(|minimum| minimum <= 0.0) {
            schema.insert("minimum".into(), json!(0));
        }
    }
    for (keyword, inner) in schema {
        match (keyword.as_str(), inner) {
            ("properties", Value::Object(properties)) => {
                for property in properties.values_mut() {
                    normalize_schema(property);
                }
            }
            ("items" | "additionalProperties", inner) => normalize_schema(inner),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[test]
    fn the_crds_folder_is_current() {
        let update = std::env::var_os("UPDATE_CRDS").is_some();
        // A chart cannot read outside its own folder, so it has a copy.
        for (name, root) in folders().flat_map(|name| [(name, "crds"), (name, "deploy/files/crds")]) {
            let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join(root).join(name);
            for crd in in_folder(name) {
                let file = folder.join(format!("{}.yaml", crd.name));
                if update {
                    std::fs::create_dir_all(&folder).unwrap();
                    std::fs::write(&file, &crd.yaml).unwrap();
                }
                let stored = std::fs::read_to_string(&file).unwrap_or_default();
                assert!(stored == crd.yaml, "{} is stale: run `UPDATE_CRDS=1 cargo test --lib crds`", file.display());
            }
            assert_eq!(
                folder.read_dir().unwrap().count(),
                in_folder(name).len(),
                "a stray file in {}",
                folder.display()
            );
        }
    }

    fn assert_described(path: &str, schema: &Value) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            // The API server allows no description of an object's own metadata.
            assert!(field["description"].is_string() || path == ".metadata", "{path} has no description");
            assert_described(&path, field);
            assert_described(&path, &field["items"]);
        }
    }

    #[test]
    fn every_field_is_described() {
        for crd in folders().flat_map(in_folder) {
            let crd: Value = serde_saphyr::from_str(&crd.yaml).unwrap();
            assert_described("", &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]);
        }
    }
}
