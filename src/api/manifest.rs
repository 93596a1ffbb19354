//! Reading manifests, and merging them into stored objects as `kubectl apply` would.

use std::error::Error;
use std::io::Read;

use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::reader::read_strictly;
use super::{Invalid, Kind, cluster_api, without_nulls};

const MAX_BYTES: usize = 16 << 20;
const MAX_DEPTH: usize = 64;
/// The most YAML events that aliases may expand to, so that a small file cannot exhaust memory.
const MAX_ALIAS_EXPANSION: usize = 250_000;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The metadata fields that the API server sets. They appear in the output of `kubectl get`, and are ignored.
const SERVER_SET_METADATA: [&str; 8] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

/// An error in a manifest, with where it was found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct ManifestError {
    place: String,
    problem: String,
}

/// One object from a manifest file.
#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    /// The file name and the document's number, for errors. Empty documents are not counted.
    place: String,
    pub group: String,
    pub version: String,
    pub kind: String,
    pub object: Value,
}

pub fn read(file: &str, mut bytes: impl Read) -> Result<Vec<Manifest>, ManifestError> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        legacy_octal_numbers: true,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MAX_ALIAS_EXPANSION },
        budget: serde_saphyr::budget! {
            max_reader_input_bytes: Some(MAX_BYTES),
            max_depth: MAX_DEPTH,
            max_documents: MAX_BYTES,
            max_events: MAX_BYTES,
            max_nodes: MAX_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents = serde_saphyr::read_with_options::<_, Value>(&mut bytes, options);
    let mut manifests = Vec::new();
    for (index, document) in documents.filter(|document| !matches!(document, Ok(Value::Null))).enumerate() {
        let place = format!("{file}, document {}", index + 1);
        match document {
            Ok(document) => unpack(place, document, &mut manifests)?,
            Err(error) => return Err(ManifestError { place, problem: error.source().unwrap_or(&error).to_string() }),
        }
    }
    Ok(manifests)
}

/// Adds the object, or each item of a List, to `manifests`, without its status and its server-set metadata.
fn unpack(place: String, mut object: Value, manifests: &mut Vec<Manifest>) -> Result<(), ManifestError> {
    let text = |field: &str| {
        let given = object[field].as_str().filter(|text| !text.is_empty()).map(String::from);
        given.ok_or_else(|| ManifestError {
            place: place.clone(),
            problem: format!("{field}: a Kubernetes object must have one"),
        })
    };
    let kind = text("kind")?;
    let api_version = text("apiVersion")?;
    if kind.ends_with("List") && object.get("items").is_some() {
        let items = super::read::<Option<Vec<Value>>>("items", &object["items"]);
        let items = items.map_err(|invalid| ManifestError { place: place.clone(), problem: invalid.to_string() })?;
        for (index, item) in items.into_iter().flatten().enumerate() {
            unpack(format!("{place}, items[{index}]"), item, manifests)?;
        }
        return Ok(());
    }
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|field, _| !SERVER_SET_METADATA.contains(&field.as_str()));
    }
    let (group, version) = api_version.split_once('/').unwrap_or(("", &api_version));
    manifests.push(Manifest { place, group: group.into(), version: version.into(), kind, object });
    Ok(())
}

/// Reads a value and rejects unknown fields. Nulls are dropped first, since in a manifest a null removes a field.
fn read_without_nulls<T: DeserializeOwned>(field: &str, value: &Value) -> Result<T, Invalid> {
    read_strictly(field, &without_nulls(value.clone()))
}

impl Manifest {
    pub fn is<K: kube::Resource<DynamicType = ()>>(&self) -> bool {
        self.group == K::group(&()) && self.kind == K::kind(&())
    }

    /// Whether the manifest is in a version that the type `K` reads.
    pub fn has_version_of<K: kube::Resource<DynamicType = ()>>(&self) -> bool {
        let older = if self.group == cluster_api::names::GROUP { cluster_api::OLDER_VERSIONS } else { &[] };
        self.version == K::version(&()) || older.contains(&self.version.as_str())
    }

    pub fn name(&self) -> Option<&str> {
        self.object["metadata"]["name"].as_str().filter(|name| !name.is_empty())
    }

    pub fn namespace(&self) -> Option<&str> {
        self.object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty())
    }

    /// Whether the object has a controller. Such an object is in a dump only because its owner is.
    pub fn is_controlled(&self) -> bool {
        self.object["metadata"]["ownerReferences"]
            .as_array()
            .is_some_and(|owners| owners.iter().any(|owner| owner["controller"] == true))
    }

    pub fn error(&self, problem: impl std::fmt::Display) -> ManifestError {
        let name = self.name().map(|name| format!(" {name}")).unwrap_or_default();
        ManifestError { place: format!("{} ({}{name})", self.place, self.kind), problem: problem.to_string() }
    }

    /// Returns the `stored` object as it would be after this manifest was applied. Fields that an earlier apply set and
    /// that this manifest leaves out are removed.
    pub fn over(&self, stored: Option<Value>) -> Value {
        let mut stored = stored.unwrap_or_default();
        let metadata = &stored["metadata"];
        let by_client = metadata["annotations"][LAST_APPLIED].as_str().and_then(|text| serde_json::from_str(text).ok());
        let managers = metadata["managedFields"].as_array().into_iter().flatten();
        let by_server = managers
            .filter(|entry| entry["operation"] == "Apply")
            .map(|entry| managed_fields_as_object(&entry["fieldsV1"]));
        let earlier: Vec<Value> = by_client.map_or_else(|| by_server.collect(), |fields| vec![fields]);
        for mut fields in earlier {
            fields["metadata"] =
                json!({"labels": fields["metadata"]["labels"], "annotations": fields["metadata"]["annotations"]});
            prune(&mut stored, &without_nulls(fields), &self.object);
        }
        json_patch::merge(&mut stored, &self.object);
        stored
    }

    /// Reads `object` as one of Kubernetes' built-in kinds, after checking that the manifest has no unknown fields.
    pub fn typed<T: DeserializeOwned>(&self, object: &Value) -> Result<T, ManifestError> {
        read_without_nulls::<T>("", &self.object)
            .and_then(|_| super::read("", object))
            .map_err(|invalid| self.error(invalid))
    }

    /// Validates `applied` as one of our custom resources. A stored object may have fields that only a newer CRD knows,
    /// so unknown fields are rejected only in the manifest itself.
    pub fn check<K: Kind>(&self, applied: &Value) -> Result<(), ManifestError> {
        let mut body = self.object.as_object().cloned().unwrap_or_default();
        let metadata = body.remove("metadata").unwrap_or_default();
        body.retain(|field, _| field != "apiVersion" && field != "kind");
        let check = || {
            read_without_nulls::<Option<ObjectMeta>>("metadata", &metadata)?;
            if self.name().is_some_and(|name| !super::labels::is_domain(name)) {
                return Err(Invalid::new("metadata.name", "must be made of a-z, 0-9, '-' and '.'"));
            }
            let Some(field) = K::SPEC_FIELD else {
                read_without_nulls::<K::Spec>("", &body.into())?;
                return K::validate(&super::read("", applied)?);
            };
            let spec = body.remove(field).unwrap_or_default();
            if let Some(unknown) = body.keys().next() {
                return Err(Invalid::new(unknown, "there is no such field"));
            }
            read_without_nulls::<K::Spec>(field, &spec)?;
            K::validate(&super::read(field, &applied[field])?)
        };
        check().map_err(|invalid| self.error(invalid))
    }
}

/// Converts a `fieldsV1` set into an object with the same fields. A list counts as one value.
fn managed_fields_as_object(fields: &Value) -> Value {
    let named = fields
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, inner)| Some((key.strip_prefix("f:")?, managed_fields_as_object(inner))));
    Some(named.collect::<Value>()).filter(|fields| *fields != json!({})).unwrap_or(true.into())
}

/// Removes from `stored` the fields that the `earlier` apply set and that the manifest applied `now` leaves out.
fn prune(stored: &mut Value, earlier: &Value, now: &Value) {
    let (Some(stored), Some(earlier)) = (stored.as_object_mut(), earlier.as_object()) else { return };
    for (field, inner) in earlier {
        match stored.get_mut(field) {
            Some(value) if inner.is_object() => {
                prune(value, inner, &now[field]);
                if *value == json!({}) {
                    stored.remove(field);
                }
            }
            _ if now.get(field).is_none() => drop(stored.remove(field)),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::gardener::MachineDeployment;

    const CLEAN: &str = "apiVersion: machine.sapcloud.io/v1alpha1
kind: MachineDeployment
metadata: {name: pool}
spec:
  selector: {matchLabels: {name: pool}}
  template:
    metadata: {labels: {name: pool}}
    spec: {class: {name: a}}
";

    fn objects(bytes: &[u8]) -> Result<Vec<Value>, ManifestError> {
        let checked = |manifest: Manifest| {
            manifest.check::<MachineDeployment>(&manifest.over(None)).map(|()| manifest.over(None))
        };
        read("f.yaml", bytes)?.into_iter().map(checked).collect()
    }

    #[test]
    fn a_file_gives_the_same_however_it_was_kept() {
        let expected = objects(CLEAN.as_bytes()).unwrap();
        let mut dumped = expected[0].clone();
        dumped["status"] = json!({"new": 1});
        dumped["metadata"]["uid"] = "1".into();
        dumped["spec"]["template"]["metadata"]["creationTimestamp"] = Value::Null;
        let list =
            serde_json::to_string_pretty(&json!({"apiVersion": "v1", "kind": "List", "items": [dumped]})).unwrap();
        for bytes in [
            format!("\u{feff}# ours\r\n---\r\n{}---\r\n# none\r\n---\r\n", CLEAN.replace('\n', " \r\n")).into_bytes(),
            CLEAN
                .replace("matchLabels: {name: pool}", "matchLabels: &own {name: pool}")
                .replace("{labels: {name: pool}", "{labels: {<<: *own}")
                .into_bytes(),
            list.replace("  ", "\t").into_bytes(),
            format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ] {
            assert_eq!(objects(&bytes).as_ref(), Ok(&expected), "{}", String::from_utf8_lossy(&bytes));
        }
    }

    #[test]
    fn an_error_names_the_file_the_document_and_the_field() {
        let bomb = (1..10).fold("a0: &a0 [1]\n".to_owned(), |text, n| {
            text + &format!("a{n}: &a{n} [{}]\n", format!("*a{}, ", n - 1).repeat(9))
        });
        for (second, expected) in [
            (
                CLEAN.replace("class:", "klass:"),
                " (MachineDeployment pool): spec.template.spec.klass: there is no such field",
            ),
            (CLEAN.replace("template:", "templat:"), "spec.templat: there is no such field"),
            (
                CLEAN.replace("{name: pool}\nspec", "{name: pool, lables: {}}\nspec"),
                "metadata.lables: there is no such field",
            ),
            (CLEAN.replace("{name: pool}\nspec", "{name: Pööl}\nspec"), "metadata.name: must be made of"),
            (format!("{CLEAN}replicas: 3"), "replicas: there is no such field"),
            (format!("{CLEAN}  replicas: three"), "spec.replicas: invalid type"),
            (CLEAN.replace("{labels: {name: pool}}", "{}"), "spec.selector: must match"),
            (format!("{CLEAN}spec: {{}}"), "duplicate"),
            ("- a".into(), "kind: a Kubernetes object must have one"),
            ("[".repeat(100) + &"]".repeat(100), "Depth"),
            (bomb, "limit"),
        ] {
            let error = objects(format!("---\n---\n{CLEAN}---\n{second}").as_bytes()).unwrap_err().to_string();
            assert!(error.starts_with("f.yaml, document 2") && error.contains(expected), "{error}");
        }
    }

    #[test]
    fn what_an_earlier_apply_set_is_dropped_and_what_others_set_is_kept() {
        let manifest = read("", &b"{apiVersion: v1, kind: A, spec: {kept: 2}}"[..]).unwrap().remove(0);
        let spec = json!({"kept": 1, "ours": {"a": 1}, "theirs": 1});
        let by_client =
            json!({"annotations": {LAST_APPLIED: json!({"spec": {"kept": 1, "ours": {"a": 1}}}).to_string()}});
        let fields = |operation, spec| json!({"operation": operation, "fieldsV1": {"f:spec": spec}});
        let applied = fields("Apply", json!({"f:ours": {"f:a": {}}}));
        let updated = fields("Update", json!({"f:theirs": {}}));
        let by_server = json!({"managedFields": [applied, updated]});
        for metadata in [by_client, by_server] {
            assert_eq!(
                manifest.over(Some(json!({"metadata": metadata, "spec": spec})))["spec"],
                json!({"kept": 2, "theirs": 1})
            );
        }
    }
}
