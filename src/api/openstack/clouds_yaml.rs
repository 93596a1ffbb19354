//! The `clouds.yaml` file of OpenStack's clients.

use std::collections::BTreeMap;

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_saphyr::Error;
use serde_with::skip_serializing_none;

/// The key under which a Secret holds the file.
pub const KEY: &str = "clouds.yaml";

/// None of these types has `Debug`, so that they cannot be logged. Keys that we do not use are ignored.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub struct CloudsFile {
    pub clouds: BTreeMap<String, Cloud>,
}

/// Every scalar is read as the text that was typed, so a password such as `0123` or `1e5` stays what it is.
#[skip_serializing_none]
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Cloud {
    pub auth: Auth,
    pub auth_type: Option<String>,
    pub region_name: Option<String>,
    /// Each region is a name, or a map with a `name`.
    pub regions: Option<Vec<Value>>,
    pub interface: Option<String>,
    pub endpoint_type: Option<String>,
    /// The path of a file with CA certificates.
    pub cacert: Option<String>,
    pub verify: Option<String>,
    pub insecure: Option<String>,
    pub cert: Option<String>,
    pub default_domain: Option<String>,
    pub compute_endpoint_override: Option<String>,
    pub network_endpoint_override: Option<String>,
    pub image_endpoint_override: Option<String>,
    pub block_storage_endpoint_override: Option<String>,
}

#[skip_serializing_none]
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Auth {
    pub auth_url: Option<String>,
    pub username: Option<String>,
    pub user_id: Option<String>,
    pub password: Option<String>,
    pub project_name: Option<String>,
    pub project_id: Option<String>,
    pub tenant_name: Option<String>,
    pub tenant_id: Option<String>,
    pub domain_name: Option<String>,
    pub domain_id: Option<String>,
    pub user_domain_name: Option<String>,
    pub user_domain_id: Option<String>,
    pub project_domain_name: Option<String>,
    pub project_domain_id: Option<String>,
    pub application_credential_id: Option<String>,
    pub application_credential_name: Option<String>,
    pub application_credential_secret: Option<String>,
}

impl CloudsFile {
    /// The error has the parser's own words only for the syntax, since its others may quote a password.
    pub fn read(bytes: &[u8]) -> Result<Self, String> {
        serde_saphyr::from_reader(bytes).map_err(|error: Error| {
            let place = error.location().map(|place| format!(" at line {}, column {}", place.line(), place.column()));
            let cause = match error.without_snippet() {
                _ if String::from_utf8_lossy(bytes).contains('\u{a0}') => "it has a no-break space in place of a space",
                Error::ExternalMessage { msg, .. } => msg,
                _ => "it needs the form clouds.NAME.auth, with one value for each key there",
            };
            format!("cannot be read{}: {cause}", place.unwrap_or_default())
        })
    }

    /// Returns the cloud with this `name`, or without a name the only one. The error lists the clouds that exist.
    pub fn cloud(&self, name: Option<&str>) -> Result<(&str, &Cloud), String> {
        let found = match name {
            Some(name) => self.clouds.get_key_value(name),
            None => self.clouds.iter().exactly_one().ok(),
        };
        found.map(|(name, cloud)| (name.as_str(), cloud)).ok_or_else(|| {
            let names = self.clouds.keys().join(", ");
            match name {
                _ if self.clouds.is_empty() => "clouds.yaml has no cloud".into(),
                Some(name) => format!("clouds.yaml has no cloud {name}; the choices are {names}"),
                None => format!("is required, since clouds.yaml has several clouds; the choices are {names}"),
            }
        })
    }
}

impl Cloud {
    /// Returns `region_name`, or else the one entry of `regions`.
    pub fn region(&self) -> Option<&str> {
        let only_listed = || {
            let region = self.regions.iter().flatten().exactly_one().ok()?;
            region.as_str().or(region["name"].as_str())
        };
        self.region_name.as_deref().filter(|name| !name.is_empty()).or_else(only_listed)
    }

    pub fn uses_application_credential(&self) -> bool {
        match self.auth_type.as_deref() {
            Some(kind) => kind == "v3applicationcredential",
            None => self.auth.application_credential_secret.is_some(),
        }
    }
}
