//! A custom resource as it is stored, which need not be valid.

use std::borrow::Cow;
use std::marker::PhantomData;
use std::ops::Deref;

use k8s_openapi::NamespaceResourceScope;
use kube::Resource;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Cached, Identity, Lookup, Meta};
use crate::api::state::State;
use crate::api::{self, Invalid, Kind};

/// A cached custom resource. An invalid object is cached too: it keeps its metadata, and its `spec` is the error.
pub struct Stored<K: Indexed> {
    meta: Meta,
    pub spec: Result<K::Spec, Invalid>,
    pub status: K::Status,
    pub state: K::State,
    /// See [`Kind::is_foreign`].
    pub is_foreign: bool,
}

/// A kind that we keep in a cache.
pub trait Indexed: Kind + Sized {
    /// What we store in the annotations of this kind.
    type State: State;

    /// Returns the index entries that are specific to this kind. Those that every kind has, such as the owner, are
    /// added.
    fn lookups(_stored: &Stored<Self>) -> Vec<Lookup> {
        Vec::new()
    }
}

impl<K: Indexed> Deref for Stored<K> {
    type Target = Meta;

    fn deref(&self) -> &Meta {
        &self.meta
    }
}

impl<K: Indexed> Cached for Stored<K> {
    type Wire = Unparsed<K>;

    const OLDER_VERSIONS: &[&str] = K::OLDER_VERSIONS;

    fn from_wire(id: Identity, Unparsed { parts: Parts { metadata, body }, .. }: Unparsed<K>) -> Self {
        let version = body["apiVersion"].as_str().and_then(|given| given.rsplit('/').next());
        let older_version = K::OLDER_VERSIONS.iter().find(|older| Some(**older) == version);
        let meta = Meta::new::<K>(id, metadata, older_version);
        let state = K::State::read(&meta.annotations);
        let raw_spec = K::SPEC_FIELD.map_or(&body, |field| &body[field]);
        let spec = api::read(K::SPEC_FIELD.unwrap_or_default(), raw_spec);
        let spec = spec.and_then(|spec| K::validate(&spec).map(|()| spec));
        let (spec, status) = match api::read::<Option<K::Status>>("status", &body["status"]) {
            Ok(status) => (spec, status.unwrap_or_default()),
            Err(invalid) => (Err(invalid), K::Status::default()),
        };
        let spec = match state.fatal_error() {
            Some(error) if spec.is_ok() => Err(error.clone()),
            _ => spec,
        };
        Self { meta, spec, status, state, is_foreign: K::is_foreign(raw_spec) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        let namespace = || self.key().namespace.clone();
        let mut lookups = K::lookups(self);
        lookups.push(match self.controller() {
            Some(owner) => Lookup::OwnedBy(owner.uid.as_str().into()),
            None => Lookup::OwnerlessIn(namespace()),
        });
        if self.spec.is_err() {
            lookups.push(Lookup::UnreadableIn(namespace()));
        }
        if let Some(maker) = self.annotation(api::MADE_FOR) {
            lookups.push(Lookup::MadeFor(self.key().sibling(maker)));
        }
        lookups
    }
}

/// A `K` of which only the metadata has been parsed, so that one bad object cannot fail a whole list.
#[derive(Deserialize)]
#[serde(bound = "", transparent)]
pub struct Unparsed<K> {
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

/// Splits off the metadata. `#[serde(flatten)]` would do the same, but copy the body twice.
impl TryFrom<Map<String, Value>> for Parts {
    type Error = Invalid;

    fn try_from(mut object: Map<String, Value>) -> Result<Self, Invalid> {
        let metadata = api::read("metadata", &object.remove("metadata").unwrap_or_default())?;
        Ok(Self { metadata, body: object.into() })
    }
}

impl<K: Kind> Resource for Unparsed<K> {
    type DynamicType = ();
    /// This scope also works for a cluster-scoped kind, whose keys have no namespace.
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
