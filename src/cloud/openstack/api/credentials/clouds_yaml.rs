//! Reads credentials from a Secret's `clouds.yaml`. Other keys of the Secret give what that file cannot or often does
//! not hold: the cloud's name, the CA certificates, and the password.

use std::collections::BTreeMap;

use super::{Credentials, NameOrId, authority, http_url, interface, invalid_key, keys, text};
use crate::api::Invalid;
use crate::api::openstack::clouds_yaml::{Auth, Cloud, CloudsFile, KEY};
use crate::api::openstack::given;
use crate::cloud::openstack::api::Service;
use crate::cluster::kinds::SecretData;

/// The ID of the domain that the `openstack` client assumes.
const DEFAULT_DOMAIN: &str = "default";
/// The key under which Cluster API's OpenStack provider has the CA certificates.
const OTHER_AUTHORITY_KEY: &str = "cacert";

/// A key of a cloud's entry, and what is wrong with it.
type Mistake = (&'static str, &'static str);

pub(super) fn read(file: &[u8], secret: &SecretData) -> Result<Credentials, Invalid> {
    let file = CloudsFile::read(file).map_err(|problem| invalid_key(KEY, &problem))?;
    let wanted = text(secret, Credentials::CLOUD_KEY)?;
    let (name, cloud) = file.cloud(given(&wanted)).map_err(|problem| invalid_key(Credentials::CLOUD_KEY, &problem))?;

    let mut cloud = cloud.clone();
    for (value, key) in [(&mut cloud.auth.password, "password"), (&mut cloud.auth.auth_url, "authURL")] {
        if value.as_ref().is_none_or(String::is_empty) {
            *value = Some(text(secret, key)?);
        }
    }
    let has_other_key = secret.contains_key(OTHER_AUTHORITY_KEY);
    let authority = authority(secret, if has_other_key { OTHER_AUTHORITY_KEY } else { Credentials::AUTHORITY_KEY })?;
    let mut credentials = translate(&cloud, authority)
        .map_err(|(key, problem)| Invalid::new(format!("{KEY}: clouds.{name}.{key}"), problem))?;
    credentials.insecure |= keys::is_insecure(secret)?;
    Ok(credentials)
}

fn translate(cloud: &Cloud, authority: String) -> Result<Credentials, Mistake> {
    let auth = &cloud.auth;
    let require = |holds: bool, key, problem| if holds { Ok(()) } else { Err((key, problem)) };
    let is_known_type =
        ["", "password", "v3password", "v3applicationcredential"].contains(&&*first([&cloud.auth_type]));
    require(is_known_type, "auth_type", "must be password, v3password or v3applicationcredential")?;
    require(first([&cloud.cert]).is_empty(), "cert", "client certificates are not supported")?;

    let auth_url_text = first([&auth.auth_url]);
    let mut credentials = Credentials {
        auth_url: http_url(&auth_url_text).map_err(|problem| ("auth.auth_url", problem))?,
        auth_url_text,
        authority,
        insecure: flag(cloud.verify.as_deref(), "verify")? == Some(false)
            || flag(cloud.insecure.as_deref(), "insecure")? == Some(true),
        interface: interface(&first([&cloud.interface, &cloud.endpoint_type]))
            .map_err(|problem| ("interface", problem))?,
        endpoint_overrides: endpoint_overrides(cloud)?,
        default_region: cloud.region().unwrap_or_default().trim().into(),
        domain: NameOrId::default(),
        user_domain: NameOrId::default(),
        project: NameOrId::default(),
        user: NameOrId::default(),
        password: String::new(),
        application: NameOrId::default(),
        application_secret: String::new(),
    };
    if cloud.uses_application_credential() {
        credentials.application =
            reference(first([&auth.application_credential_id]), first([&auth.application_credential_name]));
        credentials.application_secret = first([&auth.application_credential_secret]);
        require(credentials.application.is_given(), "auth.application_credential_id", "is required")?;
        require(!credentials.application_secret.is_empty(), "auth.application_credential_secret", "is required")?;
    } else {
        // A password may begin or end with a space, and YAML has kept that only if it was quoted.
        credentials.password = auth.password.clone().unwrap_or_default();
        credentials.project =
            reference(first([&auth.project_id, &auth.tenant_id]), first([&auth.project_name, &auth.tenant_name]));
        let missing_password = "is required: Horizon leaves it out, so add it there or as the Secret's key password";
        require(!credentials.password.is_empty(), "auth.password", missing_password)?;
        require(credentials.project.is_given(), "auth.project_id", "is required, or project_name")?;
    }
    if credentials.application.id.is_empty() {
        credentials.user = reference(first([&auth.user_id]), first([&auth.username]));
        require(credentials.user.is_given(), "auth.username", "is required")?;
        (credentials.user_domain, credentials.domain) = domains(auth, cloud.default_domain.as_deref());
    }
    Ok(credentials)
}

/// Returns the user's domain and the project's. Where only one is given, it stands for both.
fn domains(auth: &Auth, default: Option<&str>) -> (NameOrId, NameOrId) {
    let of_user = reference(first([&auth.user_domain_id]), first([&auth.user_domain_name]));
    let of_project = reference(first([&auth.project_domain_id]), first([&auth.project_domain_name]));
    let of_both = reference(first([&auth.domain_id]), first([&auth.domain_name]));
    let of_cloud = reference(default.unwrap_or_default().into(), String::new());
    let choose = |own: &NameOrId, other: &NameOrId| {
        let found = [own, &of_both, &of_cloud, other].into_iter().find(|domain| domain.is_given());
        found.cloned().unwrap_or_else(|| reference(DEFAULT_DOMAIN.into(), String::new()))
    };
    (choose(&of_user, &of_project), choose(&of_project, &of_user))
}

/// Returns the first of the `values` that is set and not blank.
fn first<const N: usize>(values: [&Option<String>; N]) -> String {
    values.into_iter().flatten().find_map(|value| given(value.trim())).unwrap_or_default().into()
}

/// The ID wins over the name, as it does in Keystone.
fn reference(id: String, name: String) -> NameOrId {
    NameOrId { name: if id.is_empty() { name } else { String::new() }, id }
}

fn flag(value: Option<&str>, key: &'static str) -> Result<Option<bool>, Mistake> {
    match value.unwrap_or_default().to_lowercase().as_str() {
        "" => Ok(None),
        "true" | "yes" | "on" => Ok(Some(true)),
        "false" | "no" | "off" => Ok(Some(false)),
        _ => Err((key, "must be true or false")),
    }
}

fn endpoint_overrides(cloud: &Cloud) -> Result<BTreeMap<Service, url::Url>, Mistake> {
    let overrides = [
        (Service::Nova, "compute_endpoint_override", &cloud.compute_endpoint_override),
        (Service::Neutron, "network_endpoint_override", &cloud.network_endpoint_override),
        (Service::Glance, "image_endpoint_override", &cloud.image_endpoint_override),
        (Service::Cinder, "block_storage_endpoint_override", &cloud.block_storage_endpoint_override),
    ];
    let given = overrides.into_iter().filter_map(|(service, key, url)| Some((service, key, given(url.as_ref()?)?)));
    given.map(|(service, key, url)| Ok((service, http_url(url).map_err(|problem| (key, problem))?))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const HORIZON: &str = r#"
# This is a clouds.yaml file, which can be used by OpenStack tools as a source
clouds:
  openstack:
    auth:
      auth_url: https://keystone.invalid:5000
      username: "me"
      project_id: 12e45678
      project_name: "demo"
      user_domain_name: "Users"
    regions:
    - RegionOne
    interface: "internal"
    identity_api_version: 3
"#;

    fn read(file: impl Into<Vec<u8>>, more: &[(&str, &str)]) -> Result<Credentials, Invalid> {
        let more = more.iter().map(|&(key, value)| (key.into(), value.into()));
        Credentials::read(&more.chain([(KEY.into(), file.into())]).collect())
    }

    /// Reads a file with one cloud, which has these further lines in flow style.
    fn with(auth: &str, rest: &str) -> Result<Credentials, Invalid> {
        read(format!("clouds: {{a: {{auth: {{auth_url: 'http://k.invalid', {auth}}}, {rest}}}}}"), &[])
    }

    #[test]
    fn horizons_file_is_read_however_it_was_saved() {
        let utf16 = format!("\u{feff}{HORIZON}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [HORIZON.into(), format!("\u{feff}{}", HORIZON.replace('\n', "\r\n")).into_bytes(), utf16] {
            let credentials = read(file, &[("password", "secret\n")]).unwrap();
            let user = json!({"name": "me", "domain": {"name": "Users"}, "password": "secret"});
            let login = json!({
                "identity": {"methods": ["password"], "password": {"user": user}},
                "scope": {"project": {"id": "12e45678"}},
            });
            assert_eq!(credentials.login_body()["auth"], login);
            assert_eq!([credentials.interface, credentials.default_region], ["internal", "RegionOne"]);
        }
    }

    #[test]
    fn a_password_stays_the_text_that_was_typed() {
        for (typed, password) in [("0123", "0123"), ("1e5", "1e5"), ("no", "no"), ("1.50", "1.50"), ("' a '", " a ")] {
            let credentials = with(&format!("username: u, project_id: p, password: {typed}"), "");
            assert_eq!(credentials.map(|read| read.password), Ok(password.into()));
        }
    }

    #[test]
    fn a_missing_domain_is_taken_from_the_other_or_is_the_default() {
        for (given, user, project) in [
            ("", json!({"id": "default"}), json!({"id": "default"})),
            ("domain_name: d", json!({"name": "d"}), json!({"name": "d"})),
            ("user_domain_name: u", json!({"name": "u"}), json!({"name": "u"})),
            ("user_domain_name: u, project_domain_id: p", json!({"name": "u"}), json!({"id": "p"})),
        ] {
            let login = with(&format!("username: u, password: p, tenant_name: t, {given}"), "").unwrap().login_body();
            assert_eq!(login["auth"]["identity"]["password"]["user"]["domain"], user, "{given}");
            assert_eq!(login["auth"]["scope"]["project"], json!({"name": "t", "domain": project}), "{given}");
        }
    }

    #[test]
    fn an_application_credential_sends_no_scope_and_no_password() {
        let auth = "application_credential_id: i, application_credential_secret: s, project_id: p, password: old";
        let login = with(auth, "auth_type: v3applicationcredential, verify: False, endpoint_type: adminURL").unwrap();
        let identity =
            json!({"methods": ["application_credential"], "application_credential": {"id": "i", "secret": "s"}});
        assert_eq!(login.login_body(), json!({"auth": {"identity": identity}}));
        assert!(login.insecure && login.interface == "admin");
    }

    #[test]
    fn a_mistake_is_named_and_no_secret_is_quoted() {
        let two = "clouds: {a: {}, b: {}}";
        let login = "username: u, password: hunter2, project_id: p";
        for (outcome, said) in [
            (read(HORIZON, &[]), "clouds.yaml: clouds.openstack.auth.password: is required"),
            (read(two, &[]), "cloud: is required, since clouds.yaml has several clouds; the choices are a, b"),
            (read(two, &[("cloud", "c")]), "cloud: clouds.yaml has no cloud c; the choices are a, b"),
            (
                read("clouds:\n  a:\n    auth: hunter2\n", &[]),
                "at line 3, column 11: it needs the form clouds.NAME.auth",
            ),
            (read("password: 'hunter2", &[]), "cannot be read at line"),
            (read("password: *hunter2", &[]), "cannot be read at line"),
            (with("password: [hunter2]", ""), "one value for each key"),
            (read("password:\u{a0}hunter2: x\n\t", &[]), "no-break space"),
            (with(login, "auth_type: v3oidcpassword"), "clouds.a.auth_type: must be"),
            (with(login, "interface: private"), "clouds.a.interface: must be"),
            (with(login, "cert: me.pem"), "clouds.a.cert: client certificates"),
            (with(login, "compute_endpoint_override: nova"), "clouds.a.compute_endpoint_override: must be"),
            (with("username: u, password: hunter2", ""), "clouds.a.auth.project_id: is required"),
        ] {
            let message = outcome.err().unwrap().to_string();
            assert!(message.contains(said) && !message.contains("hunter2"), "{message}");
        }
    }

    #[test]
    fn keys_that_name_a_user_win_over_the_file() {
        let keys = ["username", "password", "domainName", "tenantName"].map(|key| (key, "x"));
        let credentials = read(HORIZON, &[&keys[..], &[("authURL", "http://other.invalid")]].concat()).unwrap();
        assert_eq!(credentials.auth_url_text, "http://other.invalid");
    }
}
