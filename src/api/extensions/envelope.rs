//! The spec fields that Infrastructure, ControlPlane and Worker share.

use std::borrow::Cow;
use std::fmt;

use k8s_openapi::ByteString;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use crate::api::gardener::SecretRef;
use crate::api::{self, Invalid};

#[skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
// The type and the class are immutable: otherwise the extension that served the object would leave its finalizer
// behind.
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "self.type == oldSelf.type", "fieldPath": ".type", "message": "cannot change"},
    {"rule": "has(self.class) ? has(oldSelf.class) && self.class == oldSelf.class : !has(oldSelf.class)", "fieldPath": ".class", "message": "cannot change"},
]))]
pub struct CommonSpec {
    /// The kind of cloud. Only objects of type openstack are served.
    pub r#type: String,
    /// The class of extension that is meant. Only objects with none, or with shoot, are served.
    pub class: Option<String>,
    /// The OpenStack region.
    pub region: String,
    /// The Secret with the credentials.
    pub secret_ref: SecretRef,
    /// Settings of the API group openstack.provider.extensions.gardener.cloud/v1alpha1.
    pub provider_config: Option<Embedded>,
}

/// A spec of which only the common fields have been parsed. Those fields say which extension serves the object, and are
/// enough to delete it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Envelope {
    #[serde(flatten)]
    pub common: CommonSpec,
    #[serde(flatten)]
    pub rest: Embedded,
}

impl Envelope {
    pub fn is_ours(&self) -> bool {
        self.common.r#type == "openstack" && matches!(self.common.class.as_deref(), None | Some("" | "shoot"))
    }

    /// Parses the whole spec.
    pub fn open<T: DeserializeOwned>(&self) -> Result<T, Invalid> {
        api::read("spec", &serde_json::json!(self))
    }
}

/// An embedded object that the API server stores without validating or pruning it.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct Embedded(pub Map<String, Value>);

impl Embedded {
    pub fn of(value: &impl Serialize) -> Self {
        Self(serde_json::json!(value).as_object().cloned().unwrap_or_default())
    }

    pub fn value(&self) -> Value {
        self.0.clone().into()
    }
}

/// Prints only the keys, since the values may hold user data.
impl fmt::Debug for Embedded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

impl JsonSchema for Embedded {
    fn schema_name() -> Cow<'static, str> {
        "Embedded".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

/// Binary data, which is serialized as base64.
#[derive(Clone, Deserialize, Serialize)]
pub struct Bytes(pub ByteString);

impl Bytes {
    pub fn get(&self) -> &[u8] {
        &self.0.0
    }
}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.get().len())
    }
}

impl JsonSchema for Bytes {
    fn schema_name() -> Cow<'static, str> {
        "Bytes".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "byte"})
    }
}
