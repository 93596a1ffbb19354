//! The request bodies for the Secrets, MachineClasses and MachineDeployments that are made for an extension object.
//!
//! Each such object names its owner in the annotation [`MADE_FOR`].

use std::collections::BTreeMap;

use engine::extension::{self, Ownership};
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1 as core;
use kube::api::ObjectMeta;
use machinist::api::MADE_FOR;
use machinist::api::extensions::names::{FOR_CLASS, PURPOSE};
use machinist::api::labels::Labels;
use machinist::cluster::kinds::{Secret, SecretData};
use machinist::cluster::{Indexed, Meta, Stored, patch};
use serde_json::{Value, json};

use super::Problem;

/// Labels or annotations to set. An entry without a value is to be removed.
pub type MetadataEntries = BTreeMap<String, Option<String>>;

/// The labels and annotations that an owner manages. All others are left as they are.
pub struct MetadataEdits {
    pub labels: MetadataEntries,
    pub annotations: MetadataEntries,
}

/// Who reads a Secret that is made for an extension object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SecretPurpose {
    CloudProvider,
    MachineClass,
}

/// Fails unless the `owner` may write the existing object of this `kind` and `name`. See [`extension::ownership`].
pub fn claim(owner: &Meta, kind: &str, name: &str, made_for: Option<&str>, is_adoptable: bool) -> Result<(), Problem> {
    let ours = owner.qualified_key().name;
    match extension::ownership(&ours, made_for, is_adoptable) {
        Ownership::Ours => Ok(()),
        Ownership::OtherOwner(other) => Err(Problem::misconfigured(format!("the {kind} {name} belongs to {other}"))),
        Ownership::Unmarked => {
            let remedy = format!("delete it, or annotate it {MADE_FOR}={ours} to have it overwritten");
            Err(Problem::misconfigured(format!("the {kind} {name} exists and is left alone; {remedy}")))
        }
    }
}

pub fn new_secret(owner: &Meta, name: &str, data: &SecretData, purpose: SecretPurpose) -> core::Secret {
    let mut metadata = ObjectMeta { annotations: Some(owner_annotation(owner)), ..metadata(owner, name) };
    if purpose == SecretPurpose::MachineClass {
        metadata.labels = Some([(PURPOSE.into(), FOR_CLASS.into())].into());
    }
    core::Secret { metadata, data: Some(to_wire(data)), ..core::Secret::default() }
}

/// Returns the patch that adopts the `secret` and turns its `old` data into the `new`, or `None` if nothing would
/// change.
pub fn secret_patch(owner: &Meta, secret: &Secret, old: &SecretData, new: &SecretData) -> Option<Value> {
    let change = patch::between(&to_wire(old), &to_wire(new));
    if change.is_none() && secret.made_for.is_some() {
        return None;
    }
    Some(json!({"metadata": {"annotations": owner_annotation(owner)}, "data": change.unwrap_or(json!({}))}))
}

/// Returns the body of the request that creates a `K` for the `owner`.
pub fn new_object<K: Indexed>(owner: &Meta, name: &str, edits: MetadataEdits, spec: &K::Spec) -> Value {
    let metadata = edited(metadata(owner, name), owner, edits);
    let mut object = body::<K>(&metadata, Some(spec));
    object["apiVersion"] = K::api_version(&()).into();
    object["kind"] = K::kind(&()).into();
    object
}

/// Returns the patch that adopts the `existing` object and gives it the `edits` and the `spec`, or `None` if nothing
/// would change.
pub fn object_patch<K: Indexed>(
    owner: &Meta,
    existing: &Stored<K>,
    edits: MetadataEdits,
    spec: &K::Spec,
) -> Option<Value> {
    let metadata = ObjectMeta {
        labels: Some(existing.labels.clone()),
        annotations: Some(existing.annotations.clone()),
        ..ObjectMeta::default()
    };
    let old = body::<K>(&metadata, existing.spec.as_ref().ok());
    let new = body::<K>(&edited(metadata, owner, edits), Some(spec));
    patch::between(&old, &new)
}

fn body<K: Indexed>(metadata: &ObjectMeta, spec: Option<&K::Spec>) -> Value {
    let mut body = match K::SPEC_FIELD {
        Some(field) => json!({field: spec}),
        None => json!(spec),
    };
    body["metadata"] = json!(metadata);
    body
}

fn metadata(owner: &Meta, name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), namespace: Some(owner.key().namespace.to_string()), ..ObjectMeta::default() }
}

fn owner_annotation(owner: &Meta) -> Labels {
    [(MADE_FOR.into(), owner.qualified_key().name.to_string())].into()
}

/// Returns the `metadata` with the `edits` and the owner's annotation.
fn edited(mut metadata: ObjectMeta, owner: &Meta, edits: MetadataEdits) -> ObjectMeta {
    set_entries(metadata.labels.get_or_insert_default(), edits.labels);
    let annotations = metadata.annotations.get_or_insert_default();
    set_entries(annotations, edits.annotations);
    annotations.extend(owner_annotation(owner));
    metadata
}

fn set_entries(target: &mut Labels, entries: MetadataEntries) {
    for (key, value) in entries {
        match value {
            Some(value) => target.insert(key, value),
            None => target.remove(&key),
        };
    }
}

fn to_wire(data: &SecretData) -> BTreeMap<String, ByteString> {
    data.iter().map(|(key, value)| (key.clone(), ByteString(value.clone()))).collect()
}
