//! The metadata of a custom resource, which is all that most of our writes need to know of it.

use std::any::Any;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ObjectReference;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use kube::api::{ObjectMeta, Patch, TypeMeta};
use serde_json::{Value, json};

use super::writers::{LAST_APPLIED, Writers};
use super::{Cache, Error, Identified, Identity, Key, Lookup, patch};
use crate::api::labels::Labels;

pub struct Meta {
    pub id: Identity,
    pub labels: Labels,
    pub annotations: Labels,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
    pub generation: Option<i64>,
    pub created: Timestamp,
    pub deleted: bool,
    pub writers: Writers,
    /// Returns the object's kind and API version. A function pointer takes less memory in each object than two strings.
    kind_and_version: fn() -> TypeMeta,
    /// The version that the object was read in, if that is not its type's own.
    older_version: Option<&'static &'static str>,
}

/// A custom resource in a cache, or a view of one.
pub trait ApiObject: Deref<Target = Meta> + Identified + Any + Send + Sync {}

impl<T: Deref<Target = Meta> + Identified + Any + Send + Sync> ApiObject for T {}

impl Meta {
    pub(super) fn new<K: Resource<DynamicType = ()>>(
        id: Identity,
        metadata: ObjectMeta,
        older_version: Option<&'static &'static str>,
    ) -> Self {
        let writers = Writers::of(&metadata);
        let mut annotations = metadata.annotations.unwrap_or_default();
        annotations.remove(LAST_APPLIED);
        Self {
            id,
            labels: metadata.labels.unwrap_or_default(),
            annotations,
            finalizers: metadata.finalizers.unwrap_or_default(),
            owners: metadata.owner_references.unwrap_or_default(),
            generation: metadata.generation,
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            deleted: metadata.deletion_timestamp.is_some(),
            writers,
            kind_and_version: TypeMeta::resource::<K>,
            older_version,
        }
    }

    /// The garbage collector cannot follow a reference to a version that is not served.
    fn type_meta(&self) -> TypeMeta {
        let mut own = (self.kind_and_version)();
        if let Some((version, (group, _))) = self.older_version.zip(own.api_version.split_once('/')) {
            own.api_version = format!("{group}/{version}");
        }
        own
    }

    pub fn key(&self) -> &Key {
        &self.id.key
    }

    pub fn name(&self) -> &str {
        &self.id.key.name
    }

    pub fn kind(&self) -> String {
        (self.kind_and_version)().kind
    }

    /// Returns the kind and the name, as a message begins with them.
    pub fn title(&self) -> String {
        format!("{} {}", self.kind(), self.name())
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    /// Parses an annotation that users or other programs write. Our own annotations are parsed in
    /// [`state`](crate::api::state).
    pub fn parsed_annotation<T: FromStr>(&self, key: &str) -> Option<T> {
        self.annotation(key)?.parse().ok()
    }

    /// Returns the entries of an annotation that is a list, separated by commas.
    pub fn listed_annotation(&self, key: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.annotation(key)
            .into_iter()
            .flat_map(|list| list.split(','))
            .map(str::trim)
            .filter(|entry| !entry.is_empty())
    }

    /// Whether the annotation is there, and does not say `false`.
    pub fn is_marked(&self, key: &str) -> bool {
        self.annotation(key).is_some_and(|value| !value.eq_ignore_ascii_case("false"))
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers.iter().any(|held| held == finalizer)
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owners.iter().find(|owner| owner.controller == Some(true))
    }

    pub fn is_owned_by(&self, owner: &Self) -> bool {
        self.owners.iter().any(|reference| *reference.uid == *owner.id.uid)
    }

    /// Returns the lookup that finds the objects which this one controls.
    pub fn children(&self) -> Lookup {
        Lookup::OwnedBy(self.id.uid.clone())
    }

    /// Returns this object's key with the name `Kind/name`, which is how [`MADE_FOR`](crate::api::MADE_FOR) names it.
    pub fn qualified_key(&self) -> Key {
        self.key().sibling(&format!("{}/{}", self.kind(), self.name()))
    }

    /// Returns a value that changes with every change of the object except a change of its status. A loop that was
    /// triggered by its own status writes would never back off.
    pub fn intent(&self) -> impl PartialEq {
        self.intent_without(None)
    }

    /// Like [`Self::intent`], but ignores the `annotation`, in which the kind keeps a part of its status.
    pub fn intent_without(&self, annotation: Option<&'static str>) -> impl PartialEq {
        let others: Vec<_> = self.annotations.iter().filter(|(key, _)| Some(key.as_str()) != annotation).collect();
        (&self.id.uid, self.generation, self.deleted, &self.labels, others, &self.finalizers, &self.owners)
    }

    pub fn as_controller(&self) -> OwnerReference {
        let TypeMeta { api_version, kind } = self.type_meta();
        OwnerReference {
            api_version,
            kind,
            name: self.name().into(),
            uid: self.id.uid.to_string(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }

    pub fn object_reference(&self) -> ObjectReference {
        let TypeMeta { api_version, kind } = self.type_meta();
        ObjectReference {
            api_version: Some(api_version),
            kind: Some(kind),
            namespace: self.key().scope().map(Into::into),
            name: Some(self.name().into()),
            uid: Some(self.id.uid.to_string()),
            ..ObjectReference::default()
        }
    }
}

/// The methods that write return the object as it is afterwards, and send nothing if nothing would change.
impl<T: ApiObject + ?Sized> Cache<T> {
    /// Returns the key of the `child`'s controller, if that is of this cache's kind in any version.
    pub fn controller_key(&self, child: &Meta) -> Option<Key> {
        let owner = child.controller()?;
        let resource = self.resource();
        let is_of_kind = owner.kind == resource.kind && owner.api_version.split('/').next() == Some(&resource.group);
        is_of_kind.then(|| child.key().sibling(&owner.name))
    }

    /// Returns the object that has the name of the `child`'s controller. It may be a newer object of the same name.
    pub fn controller_by_name(&self, child: &Meta) -> Option<Arc<T>> {
        self.get(&self.controller_key(child)?)
    }

    pub fn controller_of(&self, child: &Meta) -> Option<Arc<T>> {
        self.controller_by_name(child).filter(|controller| child.is_owned_by(controller))
    }

    /// Patches the object, if there is a `patch`.
    pub async fn amend(&self, object: &Arc<T>, patch: Option<Value>) -> Result<Arc<T>, Error> {
        match patch {
            Some(patch) => self.patch(object, patch).await,
            None => Ok(object.clone()),
        }
    }

    /// Patches the status, if there is a `patch`. The patch holds the fields within `status`.
    pub async fn amend_status(&self, object: &Arc<T>, patch: Option<Value>) -> Result<Arc<T>, Error> {
        match patch {
            Some(status) => self.patch_status(object, Patch::Merge(json!({"status": status}))).await,
            None => Ok(object.clone()),
        }
    }

    /// Sets an annotation, or with `None` removes it.
    pub async fn annotate(&self, object: &Arc<T>, key: &str, value: Option<&str>) -> Result<Arc<T>, Error> {
        let differs = object.annotation(key) != value;
        self.amend(object, differs.then(|| json!({"metadata": {"annotations": {key: value}}}))).await
    }

    pub async fn set_finalizer(&self, object: &Arc<T>, finalizer: &str, held: bool) -> Result<Arc<T>, Error> {
        self.amend(object, patch::finalizer(&object.finalizers, finalizer, held)).await
    }
}
