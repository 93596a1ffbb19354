//! The `spec.openstack` of a NodeClass.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::Typed;
use crate::api::labels::DOMAIN_PATTERN;
use crate::api::{Invalid, is_default, labels};

pub const FIELD: &str = "spec.openstack";
const ONE_WAY_TO_JOIN: &str = "give exactly one of join and userDataSecretRef";
const ONE_IMAGE_SELECTOR: &str = "give exactly one of name, id and tags";
const ONE_NETWORK_SELECTOR: &str = "give exactly one of name and id";

/// Returns a CEL rule that exactly one of the `fields` is set.
pub fn exactly_one_of(fields: &[&str], message: &str) -> Value {
    let tests: Vec<String> = fields.iter().map(|field| format!("has(self.{field})")).collect();
    json!({"rule": format!("[{}].exists_one(set, set)", tests.join(", ")), "message": message})
}

/// Fails unless exactly one of the alternatives `is_set`.
pub fn require_one(field: &str, is_set: &[bool], problem: &str) -> Result<(), Invalid> {
    if is_set.iter().filter(|is_set| **is_set).count() == 1 { Ok(()) } else { Err(Invalid::new(field, problem)) }
}

/// Unset fields are never serialised, so that a new field changes the hash of no existing class.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [exactly_one_of(&["join", "userDataSecretRef"], ONE_WAY_TO_JOIN)]))]
pub struct OpenStackSpec {
    /// The Secret with the key clouds.yaml.
    pub clouds_secret_ref: CloudsSecretRef,
    /// The region. By default it is the one in clouds.yaml, or the cloud's only one.
    pub region: Option<String>,
    /// The availability zones that new servers may be in. By default they are all of the region's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub zones: Vec<String>,
    /// The flavors that new servers may have, as names or as patterns such as c* and !*-old. By default they are all
    /// on which the image can boot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub flavors: Vec<String>,
    /// The image. Servers are replaced when this selects another one.
    pub image: ImageSelector,
    /// A server gets one port in each of these networks, in this order.
    #[schemars(length(min = 1, max = 16))]
    pub networks: Vec<NetworkSpec>,
    /// The names or IDs of the security groups of every port that has port security. By default it is the project's
    /// group named default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub security_groups: Vec<String>,
    /// A volume to boot from, in place of the flavor's disk.
    pub root_volume: Option<RootVolume>,
    /// Further volumes, which are empty, are attached in this order, and are deleted with their server.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(max = 24))]
    pub data_volumes: Vec<DataVolume>,
    /// The name or ID of an existing server group.
    pub server_group: Option<String>,
    /// The name of a key pair of the credentials' user.
    pub key_pair: Option<String>,
    /// Metadata for the servers and their volumes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub metadata: BTreeMap<String, String>,
    /// Whether the user data is on a config drive, for a network without a metadata service.
    pub config_drive: Option<bool>,
    /// Has the manager write the user data.
    pub join: Option<Join>,
    /// The Secret with user data of your own, in which placeholders such as <<BOOTSTRAP_TOKEN>> are filled in.
    pub user_data_secret_ref: Option<UserDataSecretRef>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct CloudsSecretRef {
    /// A namespace that the manager serves. By default it is the manager's first --namespace, or else default.
    #[schemars(length(max = 63), pattern(DOMAIN_PATTERN))]
    pub namespace: Option<String>,
    /// The Secret's name.
    #[schemars(length(max = 253), pattern(DOMAIN_PATTERN))]
    pub name: String,
    /// The entry of clouds.yaml to use. It may be left out if there is only one.
    pub cloud: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct UserDataSecretRef {
    /// By default the namespace of cloudsSecretRef. Another one needs --secret-namespace.
    #[schemars(length(max = 63), pattern(DOMAIN_PATTERN))]
    pub namespace: Option<String>,
    /// The Secret's name.
    #[schemars(length(max = 253), pattern(DOMAIN_PATTERN))]
    pub name: String,
    /// The key that holds the user data. The default is userData.
    pub key: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [exactly_one_of(&["name", "id", "tags"], ONE_IMAGE_SELECTOR)]))]
pub struct ImageSelector {
    /// The name of exactly one active image.
    pub name: Option<String>,
    /// The image's ID.
    pub id: Option<String>,
    /// Selects the newest active image that has all of these tags.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(length(min = 1))]
    pub tags: Vec<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [exactly_one_of(&["name", "id"], ONE_NETWORK_SELECTOR)]))]
pub struct NetworkSpec {
    /// The network's name.
    pub name: Option<String>,
    /// The network's ID.
    pub id: Option<String>,
    /// The names or IDs of the subnets that the port has an address in. For dual-stack, name one of each IP family.
    /// By default Neutron chooses.
    #[serde(default, skip_serializing_if = "is_default")]
    pub subnets: Vec<String>,
    /// The port's vNIC type, such as direct for SR-IOV. The default is normal.
    pub port_type: Option<String>,
    /// Whether the port has port security. By default it is as in the network.
    pub port_security: Option<bool>,
    /// The security groups of this port, in place of the class's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub security_groups: Vec<String>,
    /// Further addresses or CIDRs that the port may send from, such as the pod range of a CNI without an overlay.
    #[serde(default, skip_serializing_if = "is_default")]
    pub allowed_address_pairs: Vec<String>,
    /// The name or ID of the external network in which the port gets a floating IP.
    #[serde(rename = "floatingIPNetwork")]
    pub floating_ip_network: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct RootVolume {
    /// The volume's size.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1))]
    pub size_gib: u32,
    /// The name or ID of its volume type. By default Cinder chooses.
    pub r#type: Option<String>,
    /// Its availability zone in Cinder. By default it is the server's, if Cinder has a zone of that name.
    pub zone: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(!deny_unknown_fields)]
pub struct DataVolume {
    /// The volume is called MACHINE-NAME, with this as the NAME.
    #[schemars(length(max = 63), pattern(DOMAIN_PATTERN))]
    pub name: String,
    /// The volume's size.
    #[serde(rename = "sizeGiB")]
    #[schemars(range(min = 1))]
    pub size_gib: u32,
    /// The name or ID of its volume type. By default Cinder chooses.
    pub r#type: Option<String>,
    /// Its availability zone in Cinder. By default it is the server's, if Cinder has a zone of that name.
    pub zone: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Join {
    /// Runs kubeadm join through cloud-init, with the endpoint and the CA of the ConfigMap kube-public/cluster-info.
    pub kubeadm: KubeadmJoin,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct KubeadmJoin {
    /// Whether a cloud-controller-manager initialises the Nodes. By default that is so if one holds the Lease
    /// kube-system/cloud-controller-manager.
    pub cloud_controller_manager: Option<bool>,
}

/// The form in which the built-in driver gets a NodeClass as its providerSpec.
impl Typed for OpenStackSpec {
    const API_VERSION: &'static str = "machinist.dev/v1alpha1";
    const KIND: &'static str = "NodeClass";
}

impl OpenStackSpec {
    /// Checks only what finding the Secrets depends on. A mistake in the rest must not keep a server from being
    /// deleted, so [`super::template::ServerTemplate`] checks that.
    pub fn validate(&self) -> Result<(), Invalid> {
        require_one(FIELD, &[self.join.is_some(), self.user_data_secret_ref.is_some()], ONE_WAY_TO_JOIN)?;
        let clouds = &self.clouds_secret_ref;
        labels::validate_reference(&format!("{FIELD}.cloudsSecretRef"), clouds.namespace.as_deref(), &clouds.name)?;
        self.user_data_secret_ref.as_ref().map_or(Ok(()), |secret| {
            labels::validate_reference(&format!("{FIELD}.userDataSecretRef"), secret.namespace.as_deref(), &secret.name)
        })
    }

    /// Returns all that a server is made from. Machines store a hash of it, so no release may change its form.
    ///
    /// Other credentials, zones or flavors leave an existing server as it would be made today.
    pub fn server_settings(&self) -> Value {
        let mut settings = json!(Self { zones: Vec::new(), flavors: Vec::new(), ..self.clone() });
        settings["cloudsSecretRef"] = Value::Null;
        settings
    }
}

impl ImageSelector {
    pub(super) fn validate(&self, field: &str) -> Result<(), Invalid> {
        require_one(field, &[self.name.is_some(), self.id.is_some(), !self.tags.is_empty()], ONE_IMAGE_SELECTOR)
    }
}

impl NetworkSpec {
    pub(super) fn validate(&self, field: &str) -> Result<(), Invalid> {
        require_one(field, &[self.name.is_some(), self.id.is_some()], ONE_NETWORK_SELECTOR)
    }
}
