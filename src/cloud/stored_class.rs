//! An object that says how VMs are made: a MachineClass, or a NodeClass that needs none.
//!
//! A class is known by its key. A NodeClass's key has no namespace, which tells the two kinds apart.

use std::fmt::Display;
use std::ops::Deref;
use std::sync::Arc;

use engine::Reason;
use engine::lifecycle::Trouble;
use serde_json::{Value, json};

use crate::api::cluster_api::node_class::{self as cluster_api, ClusterApiSpec};
use crate::api::gardener::{ClassSpec, MachineClass, class_hash};
use crate::api::karpenter::v1::NodeClass;
use crate::api::openstack::Typed;
use crate::api::openstack::class::PROVIDER;
use crate::api::openstack::node_class::{FIELD, OpenStackSpec};
use crate::cluster::{Key, Meta, Stored};

#[derive(Clone)]
pub enum StoredClass {
    Machine(Arc<Stored<MachineClass>>),
    Node(Arc<Stored<NodeClass>>),
}

/// The spec of a class that can be read.
#[derive(Clone, Copy)]
pub enum Spec<'a> {
    Machine(&'a ClassSpec),
    OpenStack(&'a OpenStackSpec),
    ClusterApi(&'a ClusterApiSpec),
}

/// A Secret that a class names.
pub struct SecretUse {
    pub field: String,
    pub key: Key,
    /// A Secret that has only user data is not needed to find or delete a VM.
    pub is_only_user_data: bool,
}

pub fn is_node_class(class: &Key) -> bool {
    class.namespace.is_empty()
}

/// Returns the class's kind and name, for a message.
pub fn class_title(class: &Key) -> String {
    format!("{} {}", if is_node_class(class) { "NodeClass" } else { "MachineClass" }, class.name)
}

pub fn bad_class(class: &Key, problem: impl Display) -> Trouble {
    Trouble::new(Reason::BadClass, format!("{}: {problem}", class_title(class)))
}

pub(super) fn missing_class(class: &Key) -> Trouble {
    Trouble::new(Reason::BadClass, format!("{} does not exist", class_title(class)))
}

impl Deref for StoredClass {
    type Target = Meta;

    fn deref(&self) -> &Meta {
        match self {
            Self::Machine(class) => class,
            Self::Node(class) => class,
        }
    }
}

impl StoredClass {
    /// Returns `None` for a NodeClass that refers to a MachineClass. One that cannot be read may be of either sort.
    pub(super) fn of_node_class(class: Arc<Stored<NodeClass>>) -> Option<Self> {
        class.spec.as_ref().map_or(true, |spec| spec.machine_class_ref.is_none()).then(|| Self::Node(class))
    }

    pub fn spec(&self) -> Result<Spec<'_>, Trouble> {
        let invalid = |invalid| bad_class(self.key(), invalid);
        match self {
            Self::Machine(class) => class.spec.as_ref().map(Spec::Machine).map_err(invalid),
            Self::Node(class) => {
                let spec = class.spec.as_ref().map_err(invalid)?;
                let openstack = spec.openstack.as_ref().map(Spec::OpenStack);
                openstack.or(spec.cluster_api.as_ref().map(Spec::ClusterApi)).ok_or_else(|| missing_class(self.key()))
            }
        }
    }

    /// Returns the namespace whose manager serves the class: a MachineClass's own, or that of a NodeClass's credentials
    /// or Cluster.
    pub(super) fn namespace<'a>(&'a self, default: &'a str) -> &'a str {
        match (self, self.spec()) {
            (Self::Machine(class), _) => &class.key().namespace,
            (_, Ok(Spec::OpenStack(spec))) => spec.clouds_secret_ref.namespace.as_deref().unwrap_or(default),
            (_, Ok(Spec::ClusterApi(spec))) => spec.cluster_ref.namespace.as_deref().unwrap_or(default),
            _ => default,
        }
    }
}

impl<'a> Spec<'a> {
    pub fn provider(self) -> &'a str {
        match self {
            Self::Machine(spec) => spec.provider.as_deref().unwrap_or_default(),
            Self::OpenStack(_) => PROVIDER,
            Self::ClusterApi(_) => cluster_api::PROVIDER,
        }
    }

    /// Returns the JSON that the driver gets.
    pub(super) fn provider_spec(self) -> String {
        let fields = match self {
            Self::Machine(spec) => spec.provider_spec.clone().unwrap_or_default(),
            Self::OpenStack(spec) => spec.encode().0,
            Self::ClusterApi(spec) => return json!(spec).to_string(),
        };
        Value::from(fields).to_string()
    }

    /// See [`ClassSpec::hash`].
    pub fn hash(self) -> String {
        match self {
            Self::Machine(spec) => spec.hash(),
            Self::OpenStack(spec) => class_hash(json!([PROVIDER, spec.server_settings()])),
            Self::ClusterApi(spec) => class_hash(json!([cluster_api::PROVIDER, spec.machine_settings()])),
        }
    }

    /// Like [`Self::hash`], but it also covers the fields that decide only which instance types are offered.
    pub fn offer_hash(self) -> String {
        match self {
            Self::Machine(spec) => spec.hash(),
            Self::OpenStack(spec) => class_hash(json!(spec)),
            Self::ClusterApi(spec) => class_hash(json!(spec)),
        }
    }

    /// Returns the Secrets of a class that is served in this `namespace`. The keys of a later one override those of
    /// an earlier one.
    pub(super) fn secrets(self, namespace: &str) -> Vec<SecretUse> {
        let secret = |field: String, namespace: &str, name: &str, is_only_user_data| SecretUse {
            field,
            key: Key::new(namespace, name),
            is_only_user_data,
        };
        match self {
            Self::Machine(spec) => spec
                .secrets(namespace)
                .map(|(field, namespace, name)| secret(field.into(), namespace, name, false))
                .collect(),
            Self::OpenStack(spec) => {
                let user_data = spec.user_data_secret_ref.as_ref().map(|given| {
                    let namespace = given.namespace.as_deref().unwrap_or(namespace);
                    secret(format!("{FIELD}.userDataSecretRef"), namespace, &given.name, true)
                });
                let clouds = secret(format!("{FIELD}.cloudsSecretRef"), namespace, &spec.clouds_secret_ref.name, false);
                user_data.into_iter().chain([clouds]).collect()
            }
            Self::ClusterApi(_) => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash(change: &Value) -> String {
        let mut spec = json!({
            "cloudsSecretRef": {"name": "s"}, "image": {"name": "i"}, "networks": [{"name": "n"}], "join": {"kubeadm": {}},
        });
        json_patch::merge(&mut spec, change);
        Spec::OpenStack(&serde_json::from_value(spec).unwrap()).hash()
    }

    #[test]
    fn a_node_classs_hash_never_changes_and_covers_only_what_a_server_is_made_from() {
        let stored = "ce862ca846a939c2";
        for same in
            [json!({}), json!({"cloudsSecretRef": {"name": "other"}, "zones": ["a"], "flavors": ["f"], "metadata": {}})]
        {
            assert_eq!(hash(&same), stored, "{same}");
        }
        for other in [json!({"image": {"name": "j"}}), json!({"keyPair": "k"}), json!({"rootVolume": {"sizeGiB": 9}})] {
            assert_ne!(hash(&other), stored, "{other}");
        }
    }
}
