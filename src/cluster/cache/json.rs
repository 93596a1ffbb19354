//! Objects as raw JSON, so that one compiled copy of kube's watcher serves every kind.

use std::borrow::Cow;
use std::fmt;
use std::sync::OnceLock;

use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use kube::api::{ApiResource, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::cluster::Identity;

/// A watcher's event, with the object still as text.
pub enum JsonEvent {
    Init,
    InitApply(Box<RawValue>),
    InitDone,
    Apply(Identity, Box<RawValue>),
    Delete(Identity),
}

/// An object as raw JSON. `METADATA_ONLY` is a const parameter because the watcher asks the type, not a value, whether
/// to watch only metadata.
///
/// serde can keep the object as text only if an event's `type` comes before its `object`, which is how the API server
/// writes events.
#[derive(Clone, Deserialize)]
#[serde(transparent)]
struct Json<const METADATA_ONLY: bool> {
    text: Box<RawValue>,
    /// The metadata is parsed on demand, since the watcher never asks for the metadata of a listed object.
    #[serde(skip)]
    identity: OnceLock<ObjectMeta>,
}

pub fn watch<const METADATA_ONLY: bool>(
    client: Client,
    resource: &ApiResource,
    namespace: Option<&str>,
    config: watcher::Config,
) -> BoxStream<'static, watcher::Result<JsonEvent>> {
    let api: Api<Json<METADATA_ONLY>> = match namespace {
        Some(namespace) => Api::namespaced_with(client, namespace, resource),
        None => Api::all_with(client, resource),
    };
    let events = watcher::watcher(api, config).default_backoff();
    let events = events.map_ok(|event| match event {
        Event::Init => JsonEvent::Init,
        Event::InitApply(object) => JsonEvent::InitApply(object.text),
        Event::InitDone => JsonEvent::InitDone,
        Event::Apply(object) => JsonEvent::Apply(Identity::of(object.meta()), object.text),
        Event::Delete(object) => JsonEvent::Delete(Identity::of(object.meta())),
    });
    events.boxed()
}

/// Parses the object's namespace, name, uid and resource version. Skipping the rest of the metadata is much quicker.
pub fn identity(text: &RawValue) -> ObjectMeta {
    #[derive(Default, Deserialize)]
    struct Object {
        metadata: Metadata,
    }
    #[derive(Default, Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Metadata {
        namespace: Option<String>,
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
    }
    // The watcher starts over if it finds no version.
    let Object { metadata: Metadata { namespace, name, uid, resource_version } } =
        serde_json::from_str(text.get()).unwrap_or_default();
    ObjectMeta { namespace, name, uid, resource_version, ..ObjectMeta::default() }
}

impl<const METADATA_ONLY: bool> fmt::Debug for Json<METADATA_ONLY> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.meta().fmt(f)
    }
}

impl<const METADATA_ONLY: bool> Resource for Json<METADATA_ONLY> {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn metadata_api() -> bool {
        METADATA_ONLY
    }

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.kind)
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.group)
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.version)
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        Cow::from(&resource.plural)
    }

    fn meta(&self) -> &ObjectMeta {
        self.identity.get_or_init(|| identity(&self.text))
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        self.meta();
        self.identity.get_mut().expect("it has just been read")
    }
}
