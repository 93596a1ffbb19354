//! Reading manifests, and laying them over what is stored as `kubectl apply` would.

use std::error::Error;
use std::io::Read;

use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::reader::read_strictly;
use super::{Invalid, Kind, without_nulls};

const MOST_BYTES: usize = 16 << 20;
const MOST_DEPTH: usize = 64;
/// Of values that aliases stand for.
const MOST_EXPANDED: usize = 250_000;
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The API server's, in what `kubectl get` prints.
const NOT_INTENT: [&str; 8] = [
    "uid",
    "resourceVersion",
    "generation",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "managedFields",
    "selfLink",
];

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{place}: {problem}")]
pub struct Flaw {
    place: String,
    problem: String,
}

/// One object.
#[derive(Clone, Debug, PartialEq)]
pub struct Manifest {
    /// The file and the document, where empty ones are not counted.
    place: String,
    pub group: String,
    pub version: String,
    pub kind: String,
    pub object: Value,
}

pub fn read(file: &str, mut bytes: impl Read) -> Result<Vec<Manifest>, Flaw> {
    let options = serde_saphyr::options! {
        with_snippet: false,
        legacy_octal_numbers: true,
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_EXPANDED },
        budget: serde_saphyr::budget! {
            max_reader_input_bytes: Some(MOST_BYTES),
            max_depth: MOST_DEPTH,
            max_documents: MOST_BYTES,
            max_events: MOST_BYTES,
            max_nodes: MOST_BYTES,
            enforce_alias_anchor_ratio: false,
        },
    };
    let documents = serde_saphyr::read_with_options::<_, Value>(&mut bytes, options);
    let mut manifests = Vec::new();
    for (index, document) in documents.filter(|document| !matches!(document, Ok(Value::Null))).enumerate() {
        let place = format!("{file}, document {}", index + 1);
        match document {
            Ok(document) => unpack(place, document, &mut manifests)?,
            Err(error) => return Err(Flaw { place, problem: error.source().unwrap_or(&error).to_string() }),
        }
    }
    Ok(manifests)
}

fn unpack(place: String, mut object: Value, manifests: &mut Vec<Manifest>) -> Result<(), Flaw> {
    let text = |field: &str| {
        let given = object[field].as_str().filter(|text| !text.is_empty()).map(String::from);
        given.ok_or_else(|| Flaw {
            place: place.clone(),
            problem: format!("{field}: a Kubernetes object must have one"),
        })
    };
    let (kind, api_version) = (text("kind")?, text("apiVersion")?);
    if kind.ends_with("List") && object.get("items").is_some() {
        let items = super::read::<Option<Vec<Value>>>("items", &object["items"]);
        let items = items.map_err(|invalid| Flaw { place: place.clone(), problem: invalid.to_string() })?;
        let mut items = items.into_iter().flatten().enumerate();
        return items.try_for_each(|(index, item)| unpack(format!("{place}, items[{index}]"), item, manifests));
    }
    object.as_object_mut().map(|fields| fields.remove("status"));
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|field, _| !NOT_INTENT.contains(&field.as_str()));
    }
    let (group, version) = api_version.split_once('/').unwrap_or(("", &api_version));
    manifests.push(Manifest { place, group: group.into(), version: version.into(), kind, object });
    Ok(())
}

/// In a manifest, null removes a field.
fn strictly<T: DeserializeOwned>(field: &str, value: &Value) -> Result<T, Invalid> {
    read_strictly(field, &without_nulls(value.clone()))
}

impl Manifest {
    pub fn is<K: kube::Resource<DynamicType = ()>>(&self) -> bool {
        self.group == K::group(&()) && self.kind == K::kind(&())
    }

    pub fn name(&self) -> Option<&str> {
        self.object["metadata"]["name"].as_str().filter(|name| !name.is_empty())
    }

    pub fn namespace(&self) -> Option<&str> {
        self.object["metadata"]["namespace"].as_str().filter(|name| !name.is_empty())
    }

    /// It is in a dump only because its owner is.
    pub fn is_controlled(&self) -> bool {
        self.object["metadata"]["ownerReferences"]
            .as_array()
            .is_some_and(|owners| owners.iter().any(|owner| owner["controller"] == true))
    }

    pub fn flaw(&self, problem: impl std::fmt::Display) -> Flaw {
        let name = self.name().map(|name| format!(" {name}")).unwrap_or_default();
        Flaw { place: format!("{} ({}{name})", self.place, self.kind), problem: problem.to_string() }
    }

    /// The `stored` object once this has been applied to it. What an earlier apply set and this leaves out is dropped.
    pub fn over(&self, stored: Option<Value>) -> Value {
        let mut stored = stored.unwrap_or_default();
        let metadata = &stored["metadata"];
        let by_client = metadata["annotations"][LAST_APPLIED].as_str().and_then(|text| serde_json::from_str(text).ok());
        let managers = metadata["managedFields"].as_array().into_iter().flatten();
        let by_server = managers.filter(|entry| entry["operation"] == "Apply").map(|entry| owned(&entry["fieldsV1"]));
        let earlier: Vec<Value> = by_client.map_or_else(|| by_server.collect(), |fields| vec![fields]);
        for mut fields in earlier {
            fields["metadata"] =
                json!({"labels": fields["metadata"]["labels"], "annotations": fields["metadata"]["annotations"]});
            prune(&mut stored, &without_nulls(fields), &self.object);
        }
        json_patch::merge(&mut stored, &self.object);
        stored
    }

    /// For one of Kubernetes' own kinds.
    pub fn typed<T: DeserializeOwned>(&self, object: &Value) -> Result<T, Flaw> {
        strictly::<T>("", &self.object).and_then(|_| super::read("", object)).map_err(|invalid| self.flaw(invalid))
    }

    /// For one of ours. A stored object may have fields that a newer CRD knows, so only the manifest is held to ours.
    pub fn check<K: Kind>(&self, applied: &Value) -> Result<(), Flaw> {
        let mut body = self.object.as_object().cloned().unwrap_or_default();
        let metadata = body.remove("metadata").unwrap_or_default();
        body.retain(|field, _| field != "apiVersion" && field != "kind");
        let check = || {
            strictly::<Option<ObjectMeta>>("metadata", &metadata)?;
            if self.name().is_some_and(|name| !super::labels::is_domain(name)) {
                return Err(Invalid::new("metadata.name", "must be made of a-z, 0-9, '-' and '.'"));
            }
            let Some(field) = K::SPEC_FIELD else {
                strictly::<K::Spec>("", &body.into())?;
                return K::validate(&super::read("", applied)?);
            };
            let spec = body.remove(field).unwrap_or_default();
            body.keys().next().map_or(Ok(()), |unknown| Err(Invalid::new(unknown, "there is no such field")))?;
            strictly::<K::Spec>(field, &spec)?;
            K::validate(&super::read(field, &applied[field])?)
        };
        check().map_err(|invalid| self.flaw(invalid))
    }
}

/// A set of managed fields as an object. A list counts as one value.
fn owned(fields: &Value) -> Value {
    let named = fields
        .as_object()
        .into_iter()
        .flatten()
        .filter_map(|(key, inner)| Some((key.strip_prefix("f:")?, owned(inner))));
    Some(named.collect::<Value>()).filter(|fields| *fields != json!({})).unwrap_or(true.into())
}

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

    fn objects(bytes: &[u8]) -> Result<Vec<Value>, Flaw> {
        let checked = |manifest: Manifest| {
            manifest.check::<MachineDeployment>(&manifest.over(None)).map(|()| manifest.over(None))
        };
        read("f.yaml", bytes)?.into_iter().map(checked).collect()
    }

    #[test]
    fn a_file_gives_the_same_however_it_was_kept() {
        let expected = objects(CLEAN.as_bytes()).unwrap();
        let mut dumped = expected[0].clone();
        (dumped["status"], dumped["metadata"]["uid"]) = (json!({"new": 1}), "1".into());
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
        for (second, said) in [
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
            let refusal = objects(format!("---\n---\n{CLEAN}---\n{second}").as_bytes()).unwrap_err().to_string();
            assert!(refusal.starts_with("f.yaml, document 2") && refusal.contains(said), "{refusal}");
        }
    }

    #[test]
    fn what_an_earlier_apply_set_is_dropped_and_what_others_set_is_kept() {
        let manifest = read("", &b"{apiVersion: v1, kind: A, spec: {kept: 2}}"[..]).unwrap().remove(0);
        let spec = json!({"kept": 1, "ours": {"a": 1}, "theirs": 1});
        let by_client =
            json!({"annotations": {LAST_APPLIED: json!({"spec": {"kept": 1, "ours": {"a": 1}}}).to_string()}});
        let fields = |operation, spec| json!({"operation": operation, "fieldsV1": {"f:spec": spec}});
        let by_server = json!({"managedFields": [fields("Apply", json!({"f:ours": {"f:a": {}}})), fields("Update", json!({"f:theirs": {}}))]});
        for metadata in [by_client, by_server] {
            assert_eq!(
                manifest.over(Some(json!({"metadata": metadata, "spec": spec})))["spec"],
                json!({"kept": 2, "theirs": 1})
            );
        }
    }
}
