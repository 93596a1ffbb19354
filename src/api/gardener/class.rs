use std::collections::BTreeMap;

use engine::schedule::resources::GPU;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;
use sha2::{Digest, Sha256};

use crate::api::{Invalid, Kind, Quantity};

#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[kube(group = "machine.sapcloud.io", version = "v1alpha1", kind = "MachineClass", namespaced, no_spec)]
#[kube(
    shortname = "mcc",
    doc = "A MachineClass says how to make a VM. Editing one changes no existing machine, unless that is a Provisioner's."
)]
#[serde(rename_all = "camelCase")]
pub struct ClassSpec {
    /// The driver that makes the VMs: OpenStack, a NAME that the manager was given with --driver, or NAME//ADDRESS for
    /// one that listens on a loopback address or a Unix socket.
    pub provider: Option<String>,
    /// Settings for the driver, which gets them unchanged.
    #[schemars(with = "Option<Value>", extend("type" = "object", "x-kubernetes-preserve-unknown-fields" = true))]
    pub provider_spec: Option<Map<String, Value>>,
    /// A Secret whose `userData` key boots the VM. <<MACHINE_NAME>> and <<BOOTSTRAP_TOKEN>> in it are filled in. Its
    /// other keys go to the driver.
    pub secret_ref: Option<SecretRef>,
    /// A Secret with the cloud's credentials. Its keys win over those of secretRef.
    pub credentials_secret_ref: Option<SecretRef>,
    /// What a Node of this class looks like, known before any exists.
    pub node_template: Option<ClassNodeTemplate>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct SecretRef {
    /// The Secret's name.
    pub name: Option<String>,
    /// The Secret's namespace: the class's own, which is the default, or one that --secret-namespace allows.
    pub namespace: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-preserve-unknown-fields" = true))]
pub struct ClassNodeTemplate {
    /// The Node's resources, such as cpu, memory and gpu.
    pub capacity: BTreeMap<String, Quantity>,
    /// Resources that the Node is to advertise although no hardware backs them.
    pub virtual_capacity: Option<BTreeMap<String, Quantity>>,
    /// The instance type. It labels a Node for which neither the cloud nor the driver names one.
    pub instance_type: String,
    /// The region. It labels a Node for which neither the cloud nor the driver names one.
    pub region: String,
    /// The zone. It labels a Node for which neither the cloud nor the driver names one.
    pub zone: String,
    /// The processor architecture, such as amd64 or arm64.
    pub architecture: Option<String>,
}

impl ClassNodeTemplate {
    /// Returns the capacity, virtual capacity included, under the resource names that a Node uses.
    pub fn node_capacity(&self) -> BTreeMap<String, Quantity> {
        let mut capacity = self.capacity.clone();
        capacity.extend(self.virtual_capacity.clone().unwrap_or_default());
        // Gardener's classes list a resource `gpu`, mostly as 0. No Node has a resource of that name.
        if let Some(gpus) = capacity.remove("gpu")
            && gpus.millis() > 0
        {
            capacity.insert(GPU.into(), gpus);
        }
        capacity
    }
}

impl SecretRef {
    /// Returns the Secret's namespace and name, or `None` if the reference has no name.
    pub fn resolve<'a>(&'a self, own_namespace: &'a str) -> Option<(&'a str, &'a str)> {
        let given = |text: &'a Option<String>| text.as_deref().filter(|text| !text.is_empty());
        Some((given(&self.namespace).unwrap_or(own_namespace), given(&self.name)?))
    }
}

impl ClassSpec {
    /// Returns the instance type as far as it can be told without asking the driver.
    pub fn stated_instance_type(&self) -> Option<&str> {
        self.stated("instanceType", "flavorName").or(self.node_template.as_ref().map(|node| &*node.instance_type))
    }

    /// Returns the zone as far as it can be told without asking the driver.
    pub fn stated_zone(&self) -> Option<&str> {
        self.stated("zone", "availabilityZone").or(self.node_template.as_ref().map(|node| &*node.zone))
    }

    /// Reads a field of the providerSpec, by the names that the drivers that we know of have for it.
    fn stated(&self, simulated: &str, openstack: &str) -> Option<&str> {
        let spec = self.provider_spec.as_ref()?;
        spec.get(simulated).and_then(Value::as_str).or_else(|| spec.get("spec")?[openstack].as_str())
    }
    /// Returns a hash of everything that a VM is created from. Machines store the hash and may be replaced when it
    /// differs, so no release may change how it is computed.
    pub fn hash(&self) -> String {
        let driver = self.provider.as_deref().and_then(|provider| provider.split("//").next());
        let user_data = self.secret_ref.as_ref().and_then(|secret| secret.name.as_deref());
        class_hash(serde_json::json!([driver, self.provider_spec.clone().unwrap_or_default(), user_data]))
    }

    /// Returns each referenced Secret's field, namespace and name. The keys of a later Secret override those of an
    /// earlier Secret.
    pub fn secrets<'a>(&'a self, own_namespace: &'a str) -> impl Iterator<Item = (&'static str, &'a str, &'a str)> {
        [("secretRef", &self.secret_ref), ("credentialsSecretRef", &self.credentials_secret_ref)]
            .into_iter()
            .filter_map(move |(field, secret)| {
                let (namespace, name) = secret.as_ref()?.resolve(own_namespace)?;
                Some((field, namespace, name))
            })
    }
}

/// Returns the hash of the `settings` that a class of any kind makes VMs from.
pub fn class_hash(mut settings: Value) -> String {
    settings.sort_all_objects();
    hex::encode(&Sha256::digest(settings.to_string())[..8])
}

impl Kind for MachineClass {
    type Spec = ClassSpec;
    type Status = ();

    const SPEC_FIELD: Option<&'static str> = None;

    fn validate(spec: &ClassSpec) -> Result<(), Invalid> {
        match spec.provider.as_deref() {
            None | Some("") => Err(Invalid::new("provider", "must name a driver")),
            Some(_) => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    /// The expected hash was computed with `sha256sum`.
    #[test]
    fn the_hash_never_changes_and_ignores_addresses_and_credentials() {
        let class = json!({
            "provider": "sim//127.0.0.1:1",
            "providerSpec": {"b": 2, "a": 1},
            "secretRef": {"name": "boot"},
            "credentialsSecretRef": {"name": "login"},
        });
        assert_eq!(from_value::<ClassSpec>(class).unwrap().hash(), "155020a12057c155");
    }
}
