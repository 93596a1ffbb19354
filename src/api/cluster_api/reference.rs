use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::names;
use crate::api::{Invalid, extensions, gardener, labels};

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-map-type" = "atomic"))]
pub struct Reference {
    /// The object's API group. The version is the one that the contract label of its CRD names.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub api_group: String,
    /// The object's API group and version, as v1beta1 gives them in place of apiGroup.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub api_version: String,
    /// The object's kind.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub kind: String,
    /// The object's name.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// It may be left out: the object must be in the same namespace.
    pub namespace: Option<String>,
    /// The object's uid.
    pub uid: Option<String>,
    /// Not applied.
    pub resource_version: Option<String>,
    /// Not applied.
    pub field_path: Option<String>,
}

impl Reference {
    pub fn new(group: &str, kind: &str, name: &str) -> Self {
        Self { api_group: group.into(), kind: kind.into(), name: name.into(), ..Self::default() }
    }

    pub fn group(&self) -> &str {
        if self.api_group.is_empty() { self.group_of_version() } else { &self.api_group }
    }

    fn group_of_version(&self) -> &str {
        self.api_version.rsplit_once('/').map_or("", |(group, _)| group)
    }

    /// Whether the reference is to a MachineTemplate, whose VMs our own drivers create.
    pub fn is_ours(&self) -> bool {
        (self.group(), &*self.kind) == (gardener::names::GROUP, "MachineTemplate")
    }

    /// Returns the kind of an object that is cloned from the referenced template.
    pub fn cloned_kind(&self) -> &str {
        self.kind.strip_suffix("Template").unwrap_or(&self.kind)
    }

    /// Validates a reference to a provider's object. We would own and delete that object, so it must not be in an API
    /// group in which we have permissions for other purposes.
    pub(in crate::api) fn validate(&self, field: &str, is_template: bool) -> Result<(), Invalid> {
        let group = self.group();
        let bad = |part, problem: &str| Err(Invalid::new(format!("{field}.{part}"), problem));
        if !group.contains('.')
            || group.ends_with(".k8s.io")
            || [names::GROUP, gardener::names::GROUP, extensions::names::GROUP].contains(&group)
        {
            if self.api_version.is_empty() {
                bad("apiGroup", "must be a provider's")
            } else {
                bad("apiVersion", "must be a provider's, as GROUP/VERSION")
            }
        } else if !self.api_version.is_empty() && self.group_of_version() != group {
            bad("apiVersion", "must be of the apiGroup, or be left out")
        } else if self.kind.is_empty() || (is_template && self.cloned_kind() == self.kind) {
            bad("kind", if is_template { "must end in Template" } else { "is required" })
        } else {
            self.validate_name(field)
        }
    }

    pub(super) fn validate_name(&self, field: &str) -> Result<(), Invalid> {
        if !labels::is_domain(&self.name) {
            return Err(Invalid::new(format!("{field}.name"), "must name an object"));
        }
        Ok(())
    }

    /// Checks that the reference does not point outside `namespace`.
    pub fn ensure_within(&self, field: &str, namespace: &str) -> Result<(), Invalid> {
        if self.namespace.as_deref().is_some_and(|given| !given.is_empty() && given != namespace) {
            return Err(Invalid::new(format!("{field}.namespace"), format!("must be {namespace}, or be left out")));
        }
        Ok(())
    }

    /// Returns the fields whose change makes this a different reference. The API version and the namespace are not
    /// among them.
    pub(super) fn identity(&self) -> [&str; 6] {
        let [uid, version, path] =
            [&self.uid, &self.resource_version, &self.field_path].map(|part| part.as_deref().unwrap_or_default());
        [self.group(), &self.kind, &self.name, uid, version, path]
    }
}
