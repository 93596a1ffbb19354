//! What a pass builds on: the Cluster, the Infrastructure, the credentials and the project.

use std::sync::Arc;

use machinist::api::Invalid;
use machinist::api::extensions::{Embedded, Surroundings};
use machinist::api::openstack::infrastructure::{InfrastructureState, InfrastructureStatus};
use machinist::api::openstack::profile::{self, CloudProfileConfig};
use machinist::api::openstack::{Typed, unsupported};
use machinist::cloud::openstack::{Credentials, Project};
use machinist::cloud::protocol::Owner;
use machinist::cluster::kinds::SecretData;
use machinist::cluster::{Key, Lookup, Stored};
use serde_json::json;

use super::pass::{Extension, Pass};
use super::problem::Problem;

/// The keys of the state that say where things were made. The Keystone settings are there for a deletion that comes
/// after the Cluster's.
const PROJECT: &str = "machinist/project";
const REGION: &str = "machinist/region";
pub const KEYSTONE: [&str; 3] = ["authURL", "caCert", "insecure"];

pub fn credentials_secret<K: Extension>(object: &Stored<K>) -> Option<Key> {
    let reference = &object.spec.as_ref().ok()?.common.secret_ref;
    reference.resolve(&object.key().namespace).map(|(namespace, name)| Key::new(namespace, name))
}

/// The Cluster, and the profile in it.
pub struct Setting {
    pub surroundings: Arc<Surroundings>,
    pub profile: CloudProfileConfig,
}

impl<K: Extension> Pass<K> {
    pub fn region(&self) -> &str {
        &self.spec.common.region
    }

    pub fn namespace(&self) -> &str {
        &self.object.key().namespace
    }

    pub fn owner(&self) -> Owner {
        Owner {
            installation: self.parent.context.installation.clone(),
            api_group: K::group(&()).into(),
            kind: String::new(),
            namespace: self.namespace().into(),
            name: self.object.name().into(),
        }
    }

    fn in_cluster(&self, invalid: &Invalid) -> Problem {
        Problem::misconfigured(format!("Cluster {}: {invalid}", self.namespace()))
    }

    pub fn surroundings(&self) -> Result<Arc<Surroundings>, Problem> {
        let cluster = self.parent.clusters.get(&Key::global(self.namespace())).ok_or_else(|| {
            Problem::missing(format!(
                "there is no Cluster named {}, like the namespace, to carry the profile",
                self.namespace()
            ))
        })?;
        cluster.surroundings.clone().map_err(|invalid| self.in_cluster(&invalid))
    }

    pub fn setting(&self) -> Result<Setting, Problem> {
        let surroundings = self.surroundings()?;
        if surroundings.shoot.spec.networking.ip_families.iter().any(|family| family != "IPv4") {
            return Err(self.in_cluster(&unsupported("spec.shoot.spec.networking.ipFamilies", "dual-stack or IPv6")));
        }
        let profile =
            CloudProfileConfig::decode(profile::FIELD, surroundings.cloud_profile.spec.provider_config.as_ref());
        Ok(Setting { profile: profile.map_err(|invalid| self.in_cluster(&invalid))?, surroundings })
    }

    /// The one that the spec `given`s, else that of the namespace's Infrastructure.
    pub fn infrastructure(&self, given: Option<&Embedded>) -> Result<InfrastructureStatus, Problem> {
        const FIELD: &str = "spec.infrastructureProviderStatus";
        if given.is_some_and(|given| !given.0.is_empty()) {
            return Ok(InfrastructureStatus::decode(FIELD, given)?);
        }
        let all = self.parent.infrastructures.cache.find(&Lookup::InNamespace(self.namespace().into()));
        let [infrastructure] = &all[..] else {
            return Err(Problem::missing(format!(
                "{FIELD} is not set, and the namespace has {} Infrastructures",
                all.len()
            )));
        };
        let name = infrastructure.name();
        let status = infrastructure.status.provider_status.as_ref();
        let status = status.ok_or_else(|| Problem::missing(format!("the Infrastructure {name} is not ready yet")))?;
        Ok(InfrastructureStatus::decode(&format!("Infrastructure {name}: status.providerStatus"), Some(status))?)
    }

    pub async fn secret_data(&self, field: &str, key: &Key) -> Result<SecretData, Problem> {
        let classes = &self.parent.context.classes;
        if !classes.may_use(self.object.key(), key) {
            let remedy = format!("start the manager with --secret-namespace {} to allow it", key.namespace);
            return Err(Problem::misconfigured(format!("{field}: Secret {key} is in another namespace; {remedy}")));
        }
        let secret = classes
            .secrets
            .get(key)
            .ok_or_else(|| Problem::missing(format!("{field}: Secret {key} does not exist")))?;
        Ok(secret.data(&self.parent.context.control).await?.clone())
    }

    /// The Secret's keys, and the `keystone` settings for those that it lacks.
    pub async fn credentials(&self, keystone: &[(&str, &str)]) -> Result<Credentials, Problem> {
        let key = credentials_secret(&self.object).ok_or_else(|| Invalid::new("spec.secretRef.name", "is required"))?;
        let mut data = self.secret_data("spec.secretRef", &key).await?;
        for (key, value) in keystone {
            data.entry((*key).into()).or_insert_with(|| (*value).into());
        }
        if !data.contains_key("authURL") {
            let message =
                format!("the Secret {key} has no authURL, and the profile no keystoneURL for region {}", self.region());
            return Err(Problem::misconfigured(message));
        }
        Credentials::read(&data).map_err(|invalid| Problem::misconfigured(format!("spec.secretRef: {invalid}")))
    }

    /// One of another kind, such as Terraform's, says nothing.
    pub fn state(&self) -> InfrastructureState {
        InfrastructureState::decode("status.state", self.status.state.as_ref()).unwrap_or_default()
    }

    pub fn set_state(&mut self, state: &InfrastructureState) {
        if *state != self.state() {
            self.status.state = Some(state.encode());
        }
    }

    /// Whether anything may have been made in the cloud.
    pub fn is_anchored(&self) -> bool {
        self.state().get(PROJECT).is_some()
    }

    /// The project that things were made in, if any were. The credentials are kept from being deleted.
    pub async fn project(&self, credentials: Credentials) -> Result<Project, Problem> {
        let state = self.state();
        let region = state.get(REGION).unwrap_or(self.region());
        if region != self.region() && !self.object.deleted {
            return Err(Invalid::new("spec.region", format!("cannot change: this lives in region {region}")).into());
        }
        self.hold_credentials().await?;
        let project = self.parent.context.openstack.project(credentials, region).await?;
        state.get(PROJECT).map_or(Ok(()), |expected| project.ensure_is(expected))?;
        project.check_region().await.map_err(|failure| failure.context("spec.region"))?;
        Ok(project)
    }

    /// Stores where things are about to be made, so that no other project's word is ever taken for them.
    pub async fn anchor(&mut self, project: &Project, setting: &Setting) -> Result<(), Problem> {
        let (mut state, keystone) = (self.state(), setting.profile.keystone(&project.region));
        state.set(PROJECT, &project.id);
        state.set(REGION, &project.region);
        for key in KEYSTONE {
            state.set(
                &format!("machinist/{key}"),
                keystone.iter().find(|(name, _)| *name == key).map_or("", |(_, value)| value),
            );
        }
        self.set_state(&state);
        Ok(self.save().await?)
    }

    /// For a deletion, which needs nothing of the spec but the Secret. `None` if the cloud is to be left as it is.
    pub async fn project_to_clean(&self) -> Result<Option<Project>, Problem> {
        if self.surroundings().is_ok_and(|surroundings| surroundings.shoot.is_force_deleted()) {
            return Ok(None);
        }
        let (state, setting) = (self.state(), self.setting());
        let remembered = KEYSTONE.into_iter().filter_map(|key| Some((key, state.get(&format!("machinist/{key}"))?)));
        let keystone = match &setting {
            Ok(setting) => setting.profile.keystone(state.get(REGION).unwrap_or(self.region())),
            Err(_) => remembered.collect(),
        };
        self.project(self.credentials(&keystone).await?).await.map(Some)
    }

    /// The annotation that says that something was made for this object.
    pub fn signature(&self) -> serde_json::Value {
        json!({machinist::api::MADE_FOR: self.object.made_for_it().name})
    }
}
