use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use serde_with::skip_serializing_none;

use super::{Conditions, CrdSchema, Gate, Reference, Unread, unread_schema};
use crate::api::{Invalid, Kind};

/// Where the cluster is, and which providers' objects belong to it.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(group = "cluster.x-k8s.io", version = "v1beta2", kind = "Cluster", namespaced, status = "ClusterStatus")]
#[kube(shortname = "cl", category = "cluster-api")]
#[kube(
    doc = "A Cluster is what Machines join. Its control plane is hosted or managed elsewhere. Deleting it deletes its Machines."
)]
#[kube(printcolumn(
    name = "Available",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Available")].status"#
))]
#[kube(printcolumn(name = "W Desired", type_ = "integer", json_path = ".status.workers.desiredReplicas"))]
#[kube(printcolumn(name = "W Current", type_ = "integer", json_path = ".status.workers.replicas", priority = "10"))]
#[kube(printcolumn(name = "W Ready", type_ = "integer", json_path = ".status.workers.readyReplicas", priority = "10"))]
#[kube(printcolumn(name = "W Available", type_ = "integer", json_path = ".status.workers.availableReplicas"))]
#[kube(printcolumn(name = "W Up-to-date", type_ = "integer", json_path = ".status.workers.upToDateReplicas"))]
#[kube(printcolumn(
    name = "Paused",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Paused")].status"#,
    priority = "10"
))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct ClusterSpec {
    /// If true, nothing is done about the Cluster or its Machines, here or by providers.
    pub paused: Option<bool>,
    /// A provider's object, such as an OpenStackCluster, for the networks and the failure domains.
    #[schemars(extend("x-kubernetes-map-type" = "granular"))]
    pub infrastructure_ref: Option<Reference>,
    /// A provider's object for a hosted control plane. One that is made of Machines is refused.
    #[schemars(extend("x-kubernetes-map-type" = "granular"))]
    pub control_plane_ref: Option<Reference>,
    /// The address of the API server. By default it is copied from a provider's object.
    pub control_plane_endpoint: Option<Endpoint>,
    /// The ranges of pods and Services, for providers to read.
    #[serde(default)]
    #[schemars(schema_with = "unread_schema")]
    pub cluster_network: Option<Unread>,
    /// Further conditions of the Cluster, which other controllers set, that must hold for it to be Available.
    #[schemars(length(max = 32))]
    pub availability_gates: Option<Vec<Gate>>,
    /// A Cluster that has this is refused, since ClusterClasses need Cluster API's own controller.
    #[serde(default)]
    #[schemars(schema_with = "unread_schema")]
    pub topology: Option<Unread>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Endpoint {
    /// A host name or an IP address.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub host: String,
    /// The port.
    #[serde(default)]
    #[schemars(with = "u32", range(max = 65535))]
    pub port: u16,
}

impl Endpoint {
    /// Returns the API server's URL, unless a part of it is yet to be filled in.
    pub fn url(&self) -> Option<String> {
        let Self { host, port } = self;
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        (!host.is_empty() && *port > 0).then(|| format!("https://{host}:{port}"))
    }
}

/// What the manager last saw.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    /// Pending, Provisioning, Provisioned or Deleting. Failed if the Cluster is refused.
    pub phase: Option<String>,
    /// The generation of the spec that this status is about.
    pub observed_generation: Option<i64>,
    /// What providers wait for. Neither field goes back.
    pub initialization: Option<ClusterInitialization>,
    /// The zones, as the infrastructure provider gives them.
    #[schemars(schema_with = "FailureDomains::schema")]
    pub failure_domains: Option<FailureDomains>,
    /// The counts of the Machines.
    pub workers: Option<WorkerCounts>,
    /// Available says whether the cluster and its workers can be used, and the others say why not.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// In v1beta1, in place of initialization.infrastructureProvisioned.
    pub infrastructure_ready: bool,
    /// In v1beta1, in place of initialization.controlPlaneInitialized.
    pub control_plane_ready: bool,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub control_plane: Option<Unread>,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub deprecated: Option<Unread>,
    /// Not written.
    #[schemars(schema_with = "unread_schema")]
    pub v1beta2: Option<Unread>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct ClusterInitialization {
    /// Whether the infrastructure provider has set the cluster up.
    pub infrastructure_provisioned: Option<bool>,
    /// Whether there is an API server to join.
    pub control_plane_initialized: Option<bool>,
}

#[skip_serializing_none]
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct WorkerCounts {
    /// How many machines are wanted.
    pub desired_replicas: Option<u32>,
    /// How many there are, those being deleted included.
    pub replicas: Option<u32>,
    /// How many are Ready.
    pub ready_replicas: Option<u32>,
    /// How many are Available.
    pub available_replicas: Option<u32>,
    /// How many no rollout is going to replace.
    pub up_to_date_replicas: Option<u32>,
}

/// A list in v1beta2 and its contract, and a map by name in v1beta1.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct FailureDomains(pub Value);

impl FailureDomains {
    /// Returns each domain's name and its other fields, in the order of the names.
    fn by_name(&self) -> std::collections::BTreeMap<&str, Map<String, Value>> {
        let listed = self.0.as_array().into_iter().flatten().filter_map(|each| Some((each["name"].as_str()?, each)));
        let mapped = self.0.as_object().into_iter().flatten().map(|(name, each)| (name.as_str(), each));
        let fields = |each: &Value| {
            let known = ["controlPlane", "attributes"].into_iter();
            known.filter_map(|field| Some((field.to_owned(), each.get(field)?.clone()))).collect()
        };
        listed.chain(mapped).filter(|(name, _)| !name.is_empty()).map(|(name, each)| (name, fields(each))).collect()
    }

    pub fn names(&self) -> Vec<&str> {
        self.by_name().into_keys().collect()
    }

    /// Returns the domains as a CRD with this `schema` stores them, or `None` if there are none.
    pub fn stored_as(&self, schema: CrdSchema) -> Option<Self> {
        let by_name = Some(self.by_name()).filter(|by_name| !by_name.is_empty())?;
        if !schema.has_v1beta2() {
            return Some(Self(json!(by_name)));
        }
        let entry = |(name, mut fields): (&str, Map<String, Value>)| {
            fields.insert("name".into(), name.into());
            Value::from(fields)
        };
        Some(Self(by_name.into_iter().map(entry).collect()))
    }

    fn schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "array", "items": {"type": "object", "required": ["name"], "properties": {
            "name": {"type": "string", "description": "What a Machine's failureDomain names."},
            "controlPlane": {"type": "boolean", "description": "Whether a control plane may run there."},
            "attributes": {"type": "object", "description": "The provider's own.", "additionalProperties": {"type": "string"}},
        }}})
    }
}

impl ClusterStatus {
    pub fn has_infrastructure(&self) -> bool {
        self.infrastructure_ready
            || self.initialization.is_some_and(|done| done.infrastructure_provisioned == Some(true))
    }
}

impl Kind for Cluster {
    /// v1beta1 lets a Cluster have no spec.
    type Spec = Option<ClusterSpec>;
    type Status = ClusterStatus;

    const OLDER_VERSIONS: &[&str] = super::OLDER_VERSIONS;

    fn validate(spec: &Self::Spec) -> Result<(), Invalid> {
        let Some(ClusterSpec { infrastructure_ref, control_plane_ref, .. }) = spec else { return Ok(()) };
        infrastructure_ref.iter().try_for_each(|reference| reference.validate("spec.infrastructureRef", false))?;
        control_plane_ref.iter().try_for_each(|reference| reference.validate("spec.controlPlaneRef", false))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failure_domains_of_either_contract_are_stored_in_either_version() {
        let list = json!([{"name": "a", "controlPlane": true}, {"name": "b"}]);
        let map = json!({"b": {"unknown": 1}, "a": {"controlPlane": true}});
        for given in [list.clone(), map].map(FailureDomains) {
            assert_eq!(given.names(), ["a", "b"]);
            assert_eq!(given.stored_as(CrdSchema::Both).unwrap().0, list);
            assert_eq!(given.stored_as(CrdSchema::V1beta1).unwrap().0, json!({"a": {"controlPlane": true}, "b": {}}));
        }
        assert_eq!(FailureDomains(json!("a")).stored_as(CrdSchema::Both), None);
    }
}
