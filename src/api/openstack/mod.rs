//! The OpenStack settings of other objects. Most are embedded as JSON, and so have no CRD to check them.

pub mod class;
pub mod clouds_yaml;
pub mod control_plane;
pub mod flavors;
pub mod infrastructure;
pub mod node_class;
mod pattern;
pub mod profile;
pub mod rules;
pub mod template;
pub mod worker;

pub use pattern::Pattern;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Invalid;
use super::extensions::Embedded;

/// An embedded object that carries its own `apiVersion` and `kind`.
pub trait Typed: DeserializeOwned {
    const API_VERSION: &'static str = "openstack.provider.extensions.gardener.cloud/v1alpha1";
    const KIND: &'static str;

    /// Reads the object in `field`. If there is none, every field has its default.
    fn decode(field: &str, object: Option<&Embedded>) -> Result<Self, Invalid> {
        let mut fields = object.cloned().unwrap_or_default().0;
        for (key, expected) in [("apiVersion", Self::API_VERSION), ("kind", Self::KIND)] {
            if fields.remove(key).is_some_and(|given| given != expected) {
                return Err(Invalid::new(format!("{field}.{key}"), format!("must be {expected}")));
            }
        }
        super::read(field, &super::without_nulls(fields.into()))
    }

    fn encode(&self) -> Embedded
    where
        Self: Serialize,
    {
        let mut object = Embedded::of(self);
        object.0.extend([("apiVersion".into(), Self::API_VERSION.into()), ("kind".into(), Self::KIND.into())]);
        object
    }
}

#[derive(Debug, Default, serde::Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Switch {
    enabled: bool,
}

/// Returns the error for a setting that asks for a feature that we do not support.
pub fn unsupported(field: impl Into<String>, feature: &str) -> Invalid {
    Invalid::new(field, format!("{feature} is not supported"))
}

/// Returns the text unless it is empty, since Go clients write an unset string as an empty string.
pub fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

/// Reads an annotation that holds YAML, or JSON.
fn read_annotation<T: DeserializeOwned + Default>(key: &str, text: &str) -> Result<T, Invalid> {
    let field = format!("annotation {key}");
    let value = serde_saphyr::from_str::<serde_json::Value>(text)
        .map_err(|error| Invalid::new(&field, error.to_string().lines().next().unwrap_or_default()))?;
    if value.is_null() { Ok(T::default()) } else { super::read(&field, &value) }
}
