//! An object that is being converted, and what is to be said about it.

use itertools::Itertools;
use machinist::api::manifest::{Manifest, ManifestError};
use machinist::api::{self, Kind, names, removal};
use serde_json::{Value, json};

/// These annotations of ours are the settings that a NodePool has too.
const SETTINGS: [&str; 4] = [removal::DISCARD_LOCAL_VOLUMES, names::PAUSED, names::WINDOWS, names::BUDGET];
/// These prefixes of labels and annotations belong to tools and controllers, which write them anew if they need them.
const TOOL_PREFIXES: [&str; 8] = [
    "kubectl.kubernetes.io/",
    "deployment.kubernetes.io/",
    "karpenter.sh/",
    "compatibility.karpenter.sh/",
    "cluster.x-k8s.io/",
    "machinedeployment.clusters.x-k8s.io/",
    "autoscaler.gardener.cloud/",
    "capacity.cluster-autoscaler.kubernetes.io/",
];

pub struct Source<'a> {
    pub manifest: &'a Manifest,
    all: &'a [Manifest],
    warnings: Vec<String>,
}

impl<'a> Source<'a> {
    pub fn new(manifest: &'a Manifest, all: &'a [Manifest]) -> Self {
        Self { manifest, all, warnings: Vec::new() }
    }

    pub fn title(&self) -> String {
        format!("{} {}", self.manifest.kind, self.manifest.name().unwrap_or_default())
    }

    pub fn annotations(&self) -> Result<api::labels::Labels, ManifestError> {
        let annotations =
            api::read::<Option<_>>("metadata.annotations", &self.manifest.object["metadata"]["annotations"]);
        Ok(annotations.map_err(|invalid| self.manifest.error(invalid))?.unwrap_or_default())
    }

    /// Finds an object in the input whose kind ends in `kind`. The namespaces must match only if both objects name one.
    pub fn referent(&self, kind: &str, name: &str) -> Option<&'a Manifest> {
        let is_beside =
            |other: &Manifest| other.namespace().zip(self.manifest.namespace()).is_none_or(|(one, other)| one == other);
        self.all.iter().find(|other| other.kind.ends_with(kind) && other.name() == Some(name) && is_beside(other))
    }

    /// Returns the labels and annotations that the NodePool takes over.
    pub fn metadata(&self) -> Value {
        let is_kept = |key: &str| {
            SETTINGS.contains(&key)
                || !(names::is_own(key) || TOOL_PREFIXES.iter().any(|prefix| key.starts_with(prefix)))
        };
        let kept = |part: &str| -> Value {
            let all = self.manifest.object["metadata"][part].as_object().into_iter().flatten();
            all.filter(|(key, _)| is_kept(key)).map(|(key, value)| (key, value.clone())).collect()
        };
        json!({"labels": kept("labels"), "annotations": kept("annotations")})
    }

    pub fn warn(&mut self, message: impl AsRef<str>) {
        self.warnings.push(format!("{}: {}", self.title(), message.as_ref()));
    }

    /// Warns of the fields of the object at this `path`, such as `spec.template`, other than those that are `carried`.
    pub fn warn_of_rest(&mut self, path: &str, carried: &[&str]) {
        let object = path.split('.').fold(&self.manifest.object, |value, field| &value[field]);
        let rest = other_fields(object, carried).map(|field| format!("{path}.{field}")).join(", ");
        if !rest.is_empty() {
            self.warn(format!("a NodePool has nothing for {rest}."));
        }
    }

    pub fn into_warnings(self) -> Vec<String> {
        self.warnings
    }
}

/// Returns the spec, if a manager would accept it.
pub fn spec_of<K: Kind + kube::Resource<DynamicType = ()>>(manifest: &Manifest) -> Result<K::Spec, ManifestError> {
    if !manifest.has_version_of::<K>() {
        return Err(manifest.error(format!("apiVersion: only {} can be converted", K::api_version(&()))));
    }
    let applied = manifest.over(None);
    manifest.check::<K>(&applied)?;
    let field = K::SPEC_FIELD.unwrap_or_default();
    api::read(field, applied.get(field).unwrap_or(&applied)).map_err(|invalid| manifest.error(invalid))
}

/// Returns the names of the fields that are set in the `object`, and are not among those `carried`.
pub fn other_fields<'v>(object: &'v Value, carried: &'v [&str]) -> impl Iterator<Item = &'v str> {
    let set = object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null() && **value != json!({}));
    set.map(|(field, _)| field.as_str()).filter(|field| !carried.contains(field))
}
