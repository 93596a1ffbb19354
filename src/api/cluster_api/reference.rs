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
    /// The object's API group and version.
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
    pub fn group(&self) -> &str {
        self.api_version.rsplit_once('/').map_or("", |(group, _)| group)
    }

    /// Whether it is a MachineTemplate, whose VMs our own drivers make.
    pub fn is_ours(&self) -> bool {
        (self.group(), &*self.kind) == (gardener::names::GROUP, "MachineTemplate")
    }

    /// What an object cloned from this template is.
    pub fn cloned_kind(&self) -> &str {
        self.kind.strip_suffix("Template").unwrap_or(&self.kind)
    }

    /// For an object of a provider. We would own and delete it, so it may be of no kind that we have other rights to.
    pub(super) fn validate(&self, field: &str, is_template: bool) -> Result<(), Invalid> {
        let (group, bad) = (self.group(), |part, problem: &str| Err(Invalid::new(format!("{field}.{part}"), problem)));
        if !group.contains('.')
            || group.ends_with(".k8s.io")
            || [names::GROUP, gardener::names::GROUP, extensions::names::GROUP].contains(&group)
        {
            bad("apiVersion", "must be a provider's, as GROUP/VERSION")
        } else if self.kind.is_empty() || (is_template && self.cloned_kind() == self.kind) {
            bad("kind", if is_template { "must end in Template" } else { "is required" })
        } else {
            self.validate_name(field)
        }
    }

    pub(super) fn validate_name(&self, field: &str) -> Result<(), Invalid> {
        labels::is_domain(&self.name)
            .then_some(())
            .ok_or_else(|| Invalid::new(format!("{field}.name"), "must name an object"))
    }

    pub fn ensure_within(&self, field: &str, namespace: &str) -> Result<(), Invalid> {
        match self.namespace.as_deref().filter(|given| !given.is_empty() && *given != namespace) {
            Some(_) => Err(Invalid::new(format!("{field}.namespace"), format!("must be {namespace}, or be left out"))),
            None => Ok(()),
        }
    }

    /// All that counts as a change: neither its version nor its namespace does.
    pub(super) fn identity(&self) -> [&str; 6] {
        let [uid, version, path] =
            [&self.uid, &self.resource_version, &self.field_path].map(|part| part.as_deref().unwrap_or_default());
        [self.group(), &self.kind, &self.name, uid, version, path]
    }
}
