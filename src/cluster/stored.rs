//! A custom resource as it is stored, which need not be valid.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use kube::api::{ObjectMeta, Patch};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::writers::{LAST_APPLIED, Writers};
use super::{Cache, Cached, Error, Identity, Key, Lookup, patch};
use crate::api::{self, Invalid, Kind};

/// One that cannot be read is still there: it keeps its metadata, and the spec says what is wrong.
pub struct Stored<K: Kind> {
    pub id: Identity,
    pub labels: BTreeMap<String, String>,
    pub annotations: BTreeMap<String, String>,
    pub finalizers: Vec<String>,
    pub owners: Vec<OwnerReference>,
    pub generation: Option<i64>,
    pub created: Timestamp,
    pub deleted: bool,
    pub writers: Writers,
    pub spec: Result<K::Spec, Invalid>,
    pub status: K::Status,
}

/// What a kind is looked up by, beside its owner.
pub trait Indexed: Kind + Sized {
    fn lookups(stored: &Stored<Self>) -> Vec<Lookup>;

    /// Checks the annotations in which we record what cannot be found out again. A damaged one is not an absent one.
    fn check_records(_annotations: &BTreeMap<String, String>) -> Result<(), Invalid> {
        Ok(())
    }
}

/// For [`Indexed::check_records`].
pub(super) fn check_record<T: DeserializeOwned>(
    annotations: &BTreeMap<String, String>,
    key: &str,
) -> Result<(), Invalid> {
    let Some(Err(error)) = annotations.get(key).map(|text| serde_json::from_str::<T>(text)) else { return Ok(()) };
    let problem = format!("it cannot be read ({error}); put it back, or remove it to have it worked out anew");
    Err(Invalid::new(format!("metadata.annotations[{key}]"), problem))
}

impl<K: Kind> Stored<K> {
    pub fn key(&self) -> &Key {
        &self.id.key
    }

    pub fn name(&self) -> &str {
        &self.id.key.name
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn parsed_annotation<T: std::str::FromStr>(&self, key: &str) -> Option<T> {
        self.annotation(key)?.parse().ok()
    }

    /// The entries of one that is a list, separated by commas.
    pub fn listed_annotation(&self, key: &str) -> impl Iterator<Item = &str> + use<'_, K> {
        self.annotation(key).into_iter().flat_map(|list| list.split(',')).map(str::trim)
    }

    pub fn json_annotation<T: DeserializeOwned>(&self, key: &str) -> Option<T> {
        serde_json::from_str(self.annotation(key)?).ok()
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

    /// The key of its controller, if that is a `P`.
    pub fn parent<P: Kind>(&self) -> Option<Key> {
        // An owner may be named in any version of its API.
        let is_of_kind = |owner: &&OwnerReference| {
            owner.kind == P::kind(&()) && owner.api_version.split('/').next() == Some(&P::group(&()))
        };
        let owner = self.controller().filter(is_of_kind)?;
        Some(self.key().sibling(&owner.name))
    }

    /// Finds the objects that it controls.
    pub fn children(&self) -> Lookup {
        Lookup::OwnedBy(self.id.uid.clone())
    }

    /// What the objects that were made for it are annotated with.
    pub fn made_for_it(&self) -> Key {
        self.key().sibling(&format!("{}/{}", K::kind(&()), self.name()))
    }

    /// Everything but the status. A loop that woke for its own status would never back off.
    pub fn intent(&self) -> impl PartialEq {
        self.intent_but(None)
    }

    /// The same, for a kind that keeps a part of its status in this annotation.
    pub fn intent_but(&self, annotation: Option<&'static str>) -> impl PartialEq {
        let others: Vec<_> = self.annotations.iter().filter(|(key, _)| Some(key.as_str()) != annotation).collect();
        (&self.id.uid, self.generation, self.deleted, &self.labels, others, &self.finalizers, &self.owners)
    }

    pub fn as_controller(&self) -> OwnerReference {
        OwnerReference {
            api_version: K::api_version(&()).into(),
            kind: K::kind(&()).into(),
            name: self.name().into(),
            uid: self.id.uid.to_string(),
            controller: Some(true),
            block_owner_deletion: Some(true),
        }
    }
}

impl<K: Indexed> Cached for Stored<K> {
    type Wire = Unread<K>;

    fn from_wire(id: Identity, Unread { parts: Parts { metadata, body }, .. }: Unread<K>) -> Self {
        let spec = api::read(K::SPEC_FIELD.unwrap_or_default(), K::SPEC_FIELD.map_or(&body, |field| &body[field]));
        let spec = spec.and_then(|spec| K::validate(&spec).map(|()| spec));
        let (spec, status) = match api::read::<Option<K::Status>>("status", &body["status"]) {
            Ok(status) => (spec, status.unwrap_or_default()),
            Err(invalid) => (Err(invalid), K::Status::default()),
        };
        let writers = Writers::of(&metadata);
        let mut annotations = metadata.annotations.unwrap_or_default();
        annotations.remove(LAST_APPLIED);
        let spec = spec.and_then(|spec| K::check_records(&annotations).map(|()| spec));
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
            spec,
            status,
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        let namespace = || self.key().namespace.clone();
        let mut lookups = K::lookups(self);
        lookups.push(
            self.controller()
                .map_or(Lookup::OwnerlessIn(namespace()), |owner| Lookup::OwnedBy(owner.uid.as_str().into())),
        );
        lookups.extend(self.spec.is_err().then(|| Lookup::UnreadableIn(namespace())));
        lookups.extend(self.annotation(api::MADE_FOR).map(|maker| Lookup::MadeFor(self.key().sibling(maker))));
        lookups
    }
}

impl<K: Indexed> Cache<Stored<K>> {
    /// Writes what differs, and nothing if nothing does.
    pub async fn set_status(&self, object: &Arc<Stored<K>>, status: &K::Status) -> Result<Arc<Stored<K>>, Error> {
        match patch::between(&object.status, status) {
            Some(status) => self.patch_status(object, Patch::Merge(json!({"status": status}))).await,
            None => Ok(object.clone()),
        }
    }

    /// Sets or removes an annotation, if it differs.
    pub async fn annotate(
        &self,
        object: &Arc<Stored<K>>,
        key: &str,
        value: Option<&str>,
    ) -> Result<Arc<Stored<K>>, Error> {
        if object.annotation(key) == value {
            return Ok(object.clone());
        }
        self.patch(object, json!({"metadata": {"annotations": {key: value}}})).await
    }

    /// Writes the patch, if there is one.
    pub async fn amend(&self, object: &Arc<Stored<K>>, patch: Option<Value>) -> Result<Arc<Stored<K>>, Error> {
        match patch {
            Some(patch) => self.patch(object, patch).await,
            None => Ok(object.clone()),
        }
    }

    /// Sets or removes a label, if it differs.
    pub async fn label(
        &self,
        object: &Arc<Stored<K>>,
        key: &str,
        value: Option<&str>,
    ) -> Result<Arc<Stored<K>>, Error> {
        if object.labels.get(key).map(String::as_str) == value {
            return Ok(object.clone());
        }
        self.patch(object, json!({"metadata": {"labels": {key: value}}})).await
    }

    pub async fn set_finalizer(
        &self,
        object: &Arc<Stored<K>>,
        finalizer: &str,
        held: bool,
    ) -> Result<Arc<Stored<K>>, Error> {
        self.amend(object, patch::finalizer(&object.finalizers, finalizer, held)).await
    }
}

/// A `K` of which only the metadata has been read, so that one bad object cannot fail a whole list.
#[derive(Deserialize)]
#[serde(bound = "", transparent)]
pub struct Unread<K> {
    parts: Parts,
    #[serde(skip)]
    kind: PhantomData<K>,
}

#[derive(Deserialize)]
#[serde(try_from = "Map<String, Value>")]
struct Parts {
    metadata: ObjectMeta,
    body: Value,
}

/// `#[serde(flatten)]` would do the same, and copy the body twice.
impl TryFrom<Map<String, Value>> for Parts {
    type Error = Invalid;

    fn try_from(mut object: Map<String, Value>) -> Result<Self, Invalid> {
        let metadata = api::read("metadata", &object.remove("metadata").unwrap_or_default())?;
        Ok(Self { metadata, body: object.into() })
    }
}

impl<K: Kind> Resource for Unread<K> {
    type DynamicType = ();
    /// It serves for a kind without namespaces too, whose keys name none.
    type Scope = NamespaceResourceScope;

    fn kind(of: &()) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &()) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &()) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &()) -> Cow<'_, str> {
        K::plural(of)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.parts.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.parts.metadata
    }
}
