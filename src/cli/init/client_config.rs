//! Finds a cloud's settings where the `openstack` client does: in `clouds.yaml`, `secure.yaml` and the environment.

use std::env;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail};
use itertools::Itertools;
use machinist::api::openstack::clouds_yaml::{Cloud, CloudsFile, KEY};
use machinist::cloud::openstack::Credentials;
use serde_json::{Value, json};

/// The name that a cloud from the environment gets in the Secret.
const UNNAMED_CLOUD: &str = "openstack";

/// One cloud's settings, complete in themselves.
pub struct ClientConfig {
    pub name: String,
    cloud: Cloud,
    /// The content of the file that `cacert` names.
    authority: Option<String>,
}

impl ClientConfig {
    pub fn load(name: Option<&str>) -> Result<Self> {
        let (name, mut cloud) = match read_files()? {
            _ if name.is_none() && env::var_os("OS_AUTH_URL").is_some() => (UNNAMED_CLOUD.into(), from_environment()?),
            Some(file) => {
                let (name, cloud) = file.cloud(name).map_err(|problem| anyhow!("--os-cloud: {problem}"))?;
                (name.to_owned(), cloud.clone())
            }
            None => {
                let folders = folders().iter().map(|folder| folder.display()).join(", ");
                bail!("there is no clouds.yaml in {folders}; download it from Horizon, or set OS_CLIENT_CONFIG_FILE")
            }
        };
        if !cloud.uses_application_credential() && cloud.auth.password.as_ref().is_none_or(String::is_empty) {
            cloud.auth.password = Some(missing_password(&name)?);
        }
        let read = |path: String| {
            let in_home = path.strip_prefix("~/").and_then(|rest| Some(env::home_dir()?.join(rest)));
            std::fs::read_to_string(in_home.unwrap_or(path.clone().into()))
                .with_context(|| format!("{KEY}: clouds.{name}.cacert: cannot read {path}"))
        };
        let path = cloud.cacert.take().or_else(|| env::var("OS_CACERT").ok()).filter(|path| !path.is_empty());
        let authority = path.map(read).transpose()?;
        Ok(Self { name, cloud, authority })
    }

    /// Returns the keys of a Secret that holds this cloud, and none of the file's others.
    pub fn secret_data(&self) -> Result<Vec<(&'static str, String)>> {
        let file = CloudsFile { clouds: [(self.name.clone(), self.cloud.clone())].into() };
        let authority = self.authority.clone().map(|pem| (Credentials::AUTHORITY_KEY, pem));
        Ok([(KEY, serde_saphyr::to_string(&file)?)].into_iter().chain(authority).collect())
    }
}

fn folders() -> Vec<PathBuf> {
    let config_home = env::var_os("XDG_CONFIG_HOME").map(PathBuf::from);
    let of_user = config_home.into_iter().chain(env::home_dir().map(|home| home.join(".config")));
    let shared = ["/etc/xdg", "/etc"].map(PathBuf::from);
    [".".into()].into_iter().chain(of_user.chain(shared).map(|folder| folder.join("openstack"))).unique().collect()
}

/// Reads the file that the environment `variable` names, or else the first with this `stem` in the usual folders.
fn read_file(stem: &str, variable: &str) -> Result<Option<CloudsFile>> {
    let usual = folders().into_iter().cartesian_product(["yaml", "yml", "json"]);
    let mut usual = usual.map(|(folder, extension)| folder.join(format!("{stem}.{extension}")));
    let named = env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from);
    let Some(path) = named.or_else(|| usual.find(|path| path.is_file())) else { return Ok(None) };
    let file = std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
    CloudsFile::read(&file).map(Some).map_err(|problem| anyhow!("{} {problem}", path.display()))
}

/// Returns `clouds.yaml` with `secure.yaml` laid over it.
fn read_files() -> Result<Option<CloudsFile>> {
    let Some(clouds) = read_file("clouds", "OS_CLIENT_CONFIG_FILE")? else { return Ok(None) };
    let mut merged = json!(clouds);
    if let Some(secure) = read_file("secure", "OS_CLIENT_SECURE_FILE")? {
        json_patch::merge(&mut merged, &json!(secure));
    }
    Ok(Some(serde_json::from_value(merged)?))
}

/// Reads the variables of an openrc file, which are named after the keys of `clouds.yaml`.
fn from_environment() -> Result<Cloud> {
    let variables = env::vars_os().filter_map(|(key, value)| {
        let key = key.to_str()?.strip_prefix("OS_")?.to_lowercase();
        Some((key, value.into_string().ok().filter(|value| !value.is_empty())?))
    });
    let mut cloud: Value = variables.filter(|(key, _)| key != "regions").collect();
    cloud["auth"] = cloud.clone();
    Ok(serde_json::from_value(cloud)?)
}

/// Horizon leaves the password out of the file that it hands out.
fn missing_password(cloud: &str) -> Result<String> {
    if let Some(password) = env::var("OS_PASSWORD").ok().filter(|password| !password.is_empty()) {
        return Ok(password);
    }
    let terminal = console::Term::stderr();
    if !terminal.is_term() {
        bail!("{KEY}: clouds.{cloud}.auth.password: is required; add it there or to secure.yaml, or set OS_PASSWORD");
    }
    terminal.write_str(&format!("Password for the cloud {cloud}: "))?;
    Ok(terminal.read_secure_line()?)
}
