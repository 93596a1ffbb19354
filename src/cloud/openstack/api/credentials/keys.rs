//! Reads credentials from the keys that machine-controller-manager's OpenStack provider has in its Secret.

use std::collections::BTreeMap;

use itertools::Itertools;

use super::{Credentials, NameOrId, authority, http_url, interface, invalid_key, text};
use crate::api::Invalid;
use crate::cluster::kinds::SecretData;

pub(super) fn read(secret: &SecretData) -> Result<Credentials, Invalid> {
    let text = |key: &str| text(secret, key);
    let named = |stem: &str| {
        Ok::<_, Invalid>(NameOrId { name: text(&format!("{stem}Name"))?, id: text(&format!("{stem}ID"))? })
    };
    for key in ["clientCert", "clientKey"] {
        if !text(key)?.is_empty() {
            return Err(invalid_key(key, "client certificates are not supported"));
        }
    }
    let auth_url_text = text("authURL")?;
    if auth_url_text.is_empty() {
        let keys = secret.keys().join(", ");
        return Err(invalid_key("authURL", &format!("is required, or the key clouds.yaml; it has only: {keys}")));
    }
    let mut credentials = Credentials {
        auth_url: http_url(&auth_url_text).map_err(|problem| invalid_key("authURL", problem))?,
        auth_url_text,
        authority: authority(secret, Credentials::AUTHORITY_KEY)?,
        insecure: is_insecure(secret)?,
        interface: interface(&text("interface")?).map_err(|problem| invalid_key("interface", problem))?,
        endpoint_overrides: BTreeMap::new(),
        default_region: String::new(),
        domain: named("domain")?,
        user_domain: named("userDomain")?,
        project: named("tenant")?,
        user: NameOrId { name: text("username")?, id: String::new() },
        password: text("password")?,
        application: named("applicationCredential")?,
        application_secret: text("applicationCredentialSecret")?,
    };
    // A project's name means nothing without its domain, whereas its ID needs none.
    if !credentials.domain.is_given() && !credentials.project.id.is_empty() {
        credentials.project.name.clear();
    }
    validate(&credentials).map(|()| credentials)
}

pub(super) fn is_insecure(secret: &SecretData) -> Result<bool, Invalid> {
    match text(secret, "insecure")?.as_str() {
        "" | "false" => Ok(false),
        "true" => Ok(true),
        _ => Err(invalid_key("insecure", "must be true or false")),
    }
}

fn validate(credentials: &Credentials) -> Result<(), Invalid> {
    let Credentials { domain, user_domain, project, user, password, application, .. } = credentials;
    let require = |holds: bool, key, problem| if holds { Ok(()) } else { Err(invalid_key(key, problem)) };
    let by_password = credentials.uses_password();
    require(password.is_empty() != by_password, "password", "give either it or applicationCredentialSecret")?;
    require(
        by_password || application.is_given(),
        "applicationCredentialID",
        "is required, or applicationCredentialName",
    )?;
    if by_password || application.id.is_empty() {
        require(user.is_given(), "username", "is required")?;
        require(domain.is_given() || user_domain.is_given(), "domainName", "is required, or domainID")?;
    }
    if by_password {
        // Without a project Keystone still issues a token, but Nova lists no servers with that token.
        require(project.is_given(), "tenantName", "is required, or tenantID")?;
        require(project.name.is_empty() || domain.is_given(), "domainName", "is required, or domainID or tenantID")?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(changes: &[(&str, &str)]) -> Result<Credentials, Invalid> {
        let standard = [
            ("authURL", "https://keystone.invalid/v3"),
            ("domainName", "d"),
            ("tenantName", "t"),
            ("username", "u"),
            ("password", "p"),
        ];
        Credentials::read(&standard.iter().chain(changes).map(|&(key, value)| (key.into(), value.into())).collect())
    }

    #[test]
    fn values_are_read_as_editors_save_them() {
        for password in ["a\"b\\c", "a\"b\\c\n", "a\"b\\c\r\n", "\u{feff}a\"b\\c\r\n"] {
            assert_eq!(read(&[("password", password)]).map(|read| read.password), Ok("a\"b\\c".into()));
        }
    }

    #[test]
    fn only_a_password_asks_for_a_scope() {
        let login_body = |changes| read(changes).unwrap().login_body()["auth"].take();
        assert_eq!(login_body(&[])["scope"], json!({"project": {"name": "t", "domain": {"name": "d"}}}));
        let by_id =
            login_body(&[("password", ""), ("applicationCredentialID", "i"), ("applicationCredentialSecret", "s")]);
        assert_eq!(by_id["identity"]["application_credential"], json!({"id": "i", "secret": "s"}));
        assert!(by_id["scope"].is_null());
    }

    #[test]
    fn a_project_id_needs_no_domain() {
        let horizon = read(&[("domainName", ""), ("userDomainName", "users"), ("tenantID", "1")]).unwrap().login_body();
        assert_eq!(horizon["auth"]["scope"], json!({"project": {"id": "1"}}));
        assert_eq!(horizon["auth"]["identity"]["password"]["user"]["domain"], json!({"name": "users"}));
    }

    #[test]
    fn a_bad_secret_is_refused_by_its_key() {
        for (key, value, named) in [
            ("authURL", "", "authURL"),
            ("authURL", "keystone:5000", "authURL"),
            ("authURL", "https://me:pw@keystone.invalid", "authURL"),
            ("clientCert", "x", "clientCert"),
            ("clientKey", "x", "clientKey"),
            ("caCert", "/etc/ssl/ca.pem", "caCert"),
            ("insecure", "yes", "insecure"),
            ("interface", "private", "interface"),
            ("tenantName", "", "tenantName"),
            ("domainName", "", "domainName"),
            ("username", "", "username"),
            ("password", "\n", "password"),
            ("applicationCredentialSecret", "s", "password"),
        ] {
            assert_eq!(read(&[(key, value)]).err().unwrap().field, format!("the Secret's {named}"));
        }
    }
}
