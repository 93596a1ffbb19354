//! Reads credentials from a Secret, with the keys of machine-controller-manager's OpenStack provider.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};
use url::Url;

use crate::api::Invalid;
use crate::cluster::kinds::SecretData;

/// The credentials for Keystone. A value that the Secret does not give is empty. The type has no `Debug`, so that it
/// cannot be logged.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Credentials {
    pub auth_url: Url,
    /// The `authURL` as the Secret has it, without the normalisation of `auth_url`.
    pub auth_url_text: String,
    /// The CA certificates to trust, in PEM.
    pub authority: String,
    pub insecure: bool,
    pub domain: NameOrId,
    pub user_domain: NameOrId,
    pub project: NameOrId,
    pub username: String,
    pub password: String,
    pub application: NameOrId,
    pub application_secret: String,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct NameOrId {
    pub name: String,
    pub id: String,
}

impl NameOrId {
    fn is_given(&self) -> bool {
        !self.name.is_empty() || !self.id.is_empty()
    }

    /// Returns the reference for a login request. The name wins over the ID, because upstream sends only the name, so
    /// an ID beside it has never been checked.
    fn json(&self) -> Value {
        if self.name.is_empty() { json!({"id": self.id}) } else { json!({"name": self.name}) }
    }
}

fn invalid_key(key: &str, problem: &str) -> Invalid {
    Invalid::new(format!("the Secret's {key}"), problem)
}

impl Credentials {
    /// The keys whose values are not secret. They stay in error messages, which they make easier to understand.
    pub const PUBLIC_KEYS: [&str; 9] = [
        "authURL",
        "caCert",
        "insecure",
        "domainName",
        "domainID",
        "userDomainName",
        "userDomainID",
        "tenantName",
        "tenantID",
    ];

    pub fn read(secret: &SecretData) -> Result<Self, Invalid> {
        let text = |key: &str| {
            let value = str::from_utf8(secret.get(key).map_or(&[], Vec::as_slice))
                .map_err(|_| invalid_key(key, "is not UTF-8"))?;
            // Files that a Secret is made from end in a newline, and some editors begin them with a byte order mark.
            Ok::<_, Invalid>(value.trim_start_matches('\u{feff}').trim().to_owned())
        };
        let named = |stem: &str| {
            Ok::<_, Invalid>(NameOrId { name: text(&format!("{stem}Name"))?, id: text(&format!("{stem}ID"))? })
        };
        for key in ["clientCert", "clientKey"] {
            if !text(key)?.is_empty() {
                return Err(invalid_key(key, "client certificates are not supported"));
            }
        }
        let credentials = Self {
            auth_url: keystone_url(&text("authURL")?)?,
            auth_url_text: text("authURL")?,
            authority: text("caCert")?,
            insecure: match text("insecure")?.as_str() {
                "" | "false" => false,
                "true" => true,
                _ => return Err(invalid_key("insecure", "must be true or false")),
            },
            domain: named("domain")?,
            user_domain: named("userDomain")?,
            project: named("tenant")?,
            username: text("username")?,
            password: text("password")?,
            application: named("applicationCredential")?,
            application_secret: text("applicationCredentialSecret")?,
        };
        credentials.validate().map(|()| credentials)
    }

    fn validate(&self) -> Result<(), Invalid> {
        let require = |holds: bool, key, problem| if holds { Ok(()) } else { Err(invalid_key(key, problem)) };
        let certificates: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(self.authority.as_bytes()).collect();
        require(
            self.authority.is_empty() || certificates.is_ok_and(|all| !all.is_empty()),
            "caCert",
            "is not a PEM certificate",
        )?;
        let by_password = self.application_secret.is_empty();
        require(self.password.is_empty() != by_password, "password", "give either it or applicationCredentialSecret")?;
        require(
            by_password || self.application.is_given(),
            "applicationCredentialID",
            "is required, or applicationCredentialName",
        )?;
        if by_password || self.application.id.is_empty() {
            require(!self.username.is_empty(), "username", "is required")?;
            require(self.domain.is_given(), "domainName", "is required, or domainID")?;
        }
        // Without a project Keystone still issues a token, but Nova lists no servers with that token.
        require(!by_password || self.project.is_given(), "tenantName", "is required, or tenantID")
    }

    /// Returns the body of the request for a token.
    pub(super) fn login_body(&self) -> Value {
        let domain = if self.user_domain.is_given() { &self.user_domain } else { &self.domain };
        let mut user = json!({"name": self.username, "domain": domain.json()});
        if self.application_secret.is_empty() {
            user["password"] = self.password.as_str().into();
            let mut project = self.project.json();
            project["domain"] = self.domain.json();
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

fn keystone_url(text: &str) -> Result<Url, Invalid> {
    let plain =
        |url: &Url| matches!(url.scheme(), "http" | "https") && url.username().is_empty() && url.password().is_none();
    let problem =
        if text.is_empty() { "is required" } else { "must be an http or https URL, without a user or a password" };
    Url::parse(text).ok().filter(plain).ok_or_else(|| invalid_key("authURL", problem))
}

#[cfg(test)]
mod tests {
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
    fn a_bad_secret_is_refused_by_its_key() {
        for (key, value, named) in [
            ("authURL", "", "authURL"),
            ("authURL", "keystone:5000", "authURL"),
            ("authURL", "https://me:pw@keystone.invalid", "authURL"),
            ("clientCert", "x", "clientCert"),
            ("clientKey", "x", "clientKey"),
            ("caCert", "/etc/ssl/ca.pem", "caCert"),
            ("insecure", "yes", "insecure"),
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
