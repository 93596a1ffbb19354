//! The credentials for Keystone, and the login request that they make.

mod clouds_yaml;
mod keys;

use std::collections::BTreeMap;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use url::Url;

use super::Service;
use crate::api::Invalid;
use crate::api::openstack::clouds_yaml::KEY as CLOUDS_YAML;
use crate::cluster::kinds::SecretData;

/// A value that the Secret does not give is empty. The type has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Credentials {
    pub auth_url: Url,
    /// The URL as the Secret has it, without the normalisation of `auth_url`.
    pub auth_url_text: String,
    /// The CA certificates to trust, in PEM.
    pub authority: String,
    pub insecure: bool,
    /// Which of the catalog's endpoints are used: `public`, `internal` or `admin`.
    pub interface: String,
    pub(super) endpoint_overrides: BTreeMap<Service, Url>,
    /// The region of a class that names none.
    pub default_region: String,
    /// The project's domain, which is also the user's unless `user_domain` is given.
    pub domain: NameOrId,
    pub user_domain: NameOrId,
    pub project: NameOrId,
    pub user: NameOrId,
    pub password: String,
    pub application: NameOrId,
    pub application_secret: String,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct NameOrId {
    pub name: String,
    pub id: String,
}

impl NameOrId {
    pub fn is_given(&self) -> bool {
        !self.name.is_empty() || !self.id.is_empty()
    }

    /// Returns the reference for a login request. The name wins over the ID, because upstream sends only the name, so
    /// an ID beside it has never been checked.
    fn json(&self) -> Value {
        if self.name.is_empty() { json!({"id": self.id}) } else { json!({"name": self.name}) }
    }
}

impl Credentials {
    /// The key of a Secret that names one of the clouds in its `clouds.yaml`.
    pub const CLOUD_KEY: &str = "cloud";
    pub const AUTHORITY_KEY: &str = "caCert";
    /// The keys whose values may stay in error messages, which they make easier to understand. `clouds.yaml` is among
    /// them because a session redacts the one secret that it takes from there.
    pub const PUBLIC_KEYS: [&str; 12] = [
        "authURL",
        Self::AUTHORITY_KEY,
        "insecure",
        "interface",
        "domainName",
        "domainID",
        "userDomainName",
        "userDomainID",
        "tenantName",
        "tenantID",
        Self::CLOUD_KEY,
        CLOUDS_YAML,
    ];

    pub fn read(secret: &SecretData) -> Result<Self, Invalid> {
        match secret.get(CLOUDS_YAML).filter(|_| Self::is_clouds_yaml(secret)) {
            Some(file) => clouds_yaml::read(file, secret),
            None => keys::read(secret),
        }
    }

    /// Whether the Secret's `clouds.yaml` is what counts. Keys that name a user or an application credential win.
    pub fn is_clouds_yaml(secret: &SecretData) -> bool {
        let identities = ["username", "applicationCredentialID", "applicationCredentialName"];
        secret.contains_key(CLOUDS_YAML) && !identities.iter().any(|key| secret.contains_key(*key))
    }

    /// Keystone can lock a user out after wrong passwords, but not after wrong application credentials.
    pub fn uses_password(&self) -> bool {
        self.application_secret.is_empty()
    }

    /// Returns the body of the request for a token.
    pub(super) fn login_body(&self) -> Value {
        let mut user = self.user.json();
        if !self.user.name.is_empty() {
            user["domain"] = if self.user_domain.is_given() { &self.user_domain } else { &self.domain }.json();
        }
        if self.uses_password() {
            user["password"] = self.password.as_str().into();
            let mut project = self.project.json();
            if !self.project.name.is_empty() {
                project["domain"] = self.domain.json();
            }
            return json!({"auth": {
                "identity": {"methods": ["password"], "password": {"user": user}},
                "scope": {"project": project},
            }});
        }
        let credential = match self.application.id.as_str() {
            "" => json!({"name": self.application.name, "user": user, "secret": self.application_secret}),
            id => json!({"id": id, "secret": self.application_secret}),
        };
        json!({"auth": {"identity": {"methods": ["application_credential"], "application_credential": credential}}})
    }
}

fn invalid_key(key: &str, problem: &str) -> Invalid {
    Invalid::new(format!("the Secret's {key}"), problem)
}

/// Returns the text of one of the Secret's keys, which is empty if the key is missing.
fn text(secret: &SecretData, key: &str) -> Result<String, Invalid> {
    let value =
        str::from_utf8(secret.get(key).map_or(&[], Vec::as_slice)).map_err(|_| invalid_key(key, "is not UTF-8"))?;
    // Files that a Secret is made from end in a newline, and some editors begin them with a byte order mark.
    Ok(value.trim_start_matches('\u{feff}').trim().to_owned())
}

/// Returns the CA certificates under this `key` of the Secret.
fn authority(secret: &SecretData, key: &str) -> Result<String, Invalid> {
    let pem = text(secret, key)?;
    let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    if pem.is_empty() || certificates.is_ok_and(|all| !all.is_empty()) {
        Ok(pem)
    } else {
        Err(invalid_key(key, "is not a PEM certificate"))
    }
}

fn http_url(text: &str) -> Result<Url, &'static str> {
    let is_plain =
        |url: &Url| matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none();
    let problem =
        if text.is_empty() { "is required" } else { "must be an http or https URL, without a user or a password" };
    Url::parse(text).ok().filter(is_plain).ok_or(problem)
}

/// Older clients spell an interface as `publicURL`.
fn interface(text: &str) -> Result<String, &'static str> {
    match text.to_lowercase().trim_end_matches("url") {
        "" => Ok("public".into()),
        known @ ("public" | "internal" | "admin") => Ok(known.into()),
        _ => Err("must be public, internal or admin"),
    }
}
