//! From a class's key to a driver that can make its VMs.

use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use itertools::Itertools;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::Instant;

use super::Classes;
use crate::api::names::DRIVER_STATE;
use crate::api::openstack::class::PROVIDER;
use crate::api::openstack::node_class::{FIELD, OpenStackSpec};
use crate::cloud::join::JoinOptions;
use crate::cloud::openstack::Credentials;
use crate::cloud::protocol::Class;
use crate::cloud::{ClassDriver, Driver, Spec, StoredClass, bad_class, placeholders};
use crate::cluster::kinds::SecretData;
use crate::cluster::{Key, Lookup};

/// For this long, one check of a driver answers for all who ask.
const CHECK_TTL: Duration = Duration::from_secs(1);

pub(super) struct Check {
    at: Instant,
    /// The resource versions of the class and its Secrets that were checked.
    versions: Vec<u64>,
    outcome: Result<(), Trouble>,
}

/// The lock is held during a check, so that those who ask meanwhile share its outcome.
pub(super) type LastCheck = Arc<AsyncMutex<Option<Check>>>;

impl Classes {
    /// Returns a driver that can find and delete VMs. It has user data only if that lies with the credentials.
    pub async fn driver(&self, key: &Key) -> Result<ClassDriver, Trouble> {
        let stored = self.require(key)?;
        let spec = stored.spec()?;
        let (provider, driver) = match spec {
            Spec::Machine(_) => {
                self.drivers.find(spec.provider()).map_err(|problem| bad_class(key, format!("provider: {problem}")))?
            }
            // No other driver knows a NodeClass's fields, whatever --driver has put in the built-in one's place.
            Spec::OpenStack(_) => (PROVIDER, self.drivers.openstack() as Arc<dyn Driver>),
            Spec::ClusterApi(_) => {
                (spec.provider(), self.drivers.cluster_api().map_err(|problem| bad_class(key, problem))?)
            }
        };
        let mut class = Class {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            provider: provider.to_owned(),
            provider_spec: spec.provider_spec(),
            annotations: stored.annotations.clone(),
            take_over: self.take_over,
            ..Class::default()
        };
        for secret in self.secrets_where(&stored, |each| !each.is_only_user_data)? {
            class.secret_data.extend(secret.data(&self.cluster).await?.clone());
        }
        if let Spec::OpenStack(spec) = spec {
            class
                .secret_data
                .extend(spec.clouds_secret_ref.cloud.clone().map(|name| (Credentials::CLOUD_KEY.into(), name.into())));
        }
        Ok(ClassDriver::new(driver, class, self.cluster.fence()))
    }

    /// Returns the driver with the class's user data, which has no value left to fill in by hand.
    pub async fn driver_for_new_vm(&self, key: &Key) -> Result<ClassDriver, Trouble> {
        let class = self.require(key)?;
        let mut driver = self.driver(key).await?;
        if let Spec::OpenStack(spec) = class.spec()? {
            driver = driver.with_user_data(self.node_class_user_data(&class, spec).await?);
        }
        match placeholders::unfilled(driver.user_data()) {
            Some(word) => {
                Err(bad_class(key, format!("the user data still has the example's placeholder {word}; fill it in")))
            }
            None => Ok(driver),
        }
    }

    async fn node_class_user_data(&self, class: &StoredClass, spec: &OpenStackSpec) -> Result<Vec<u8>, Trouble> {
        if let (Some(join), StoredClass::Node(stored)) = (&spec.join, class) {
            let info = self.cluster_info.get().await.map_err(|error| {
                let message = bad_class(class.key(), format!("{FIELD}.join.kubeadm: {error}")).message;
                Trouble::new(if error.is_outage() { Reason::ClusterUnreachable } else { Reason::BadClass }, message)
            })?;
            let runtime = stored.spec.iter().find_map(|spec| spec.kubelet.as_ref()?.container_runtime.as_ref());
            let options = JoinOptions {
                cloud_controller_manager: join.kubeadm.cloud_controller_manager,
                is_dual_stack: spec.networks.first().is_some_and(|network| network.subnets.len() > 1),
                names_runtime: runtime.is_some_and(|runtime| !runtime.is_empty()),
            };
            return Ok(info.user_data(&options).into());
        }
        let data_key =
            spec.user_data_secret_ref.as_ref().and_then(|secret| secret.key.as_deref()).unwrap_or("userData");
        let mut data = SecretData::new();
        for secret in self.secrets_where(class, |each| each.is_only_user_data)? {
            data.clone_from(secret.data(&self.cluster).await?);
        }
        data.remove(data_key).ok_or_else(|| {
            let keys = data.keys().join(", ");
            bad_class(class.key(), format!("{FIELD}.userDataSecretRef: the Secret has no key {data_key}, only: {keys}"))
        })
    }

    /// Returns what a bootstrap Secret holds.
    pub async fn user_data(&self, key: &Key) -> Result<Vec<u8>, Trouble> {
        let missing =
            |what| Trouble::new(Reason::ReferenceNotFound, format!("bootstrap.dataSecretName: Secret {key} {what}"));
        let secret = self.secrets.get(key).ok_or_else(|| missing("does not exist"))?;
        secret.data(&self.cluster).await?.get("value").cloned().ok_or_else(|| missing("has no key named value"))
    }

    /// Asks the driver whether VMs of the class could be made now.
    pub async fn check(&self, key: &Key) -> Result<(), Trouble> {
        let class = self.require(key)?;
        let secrets = self.secrets_where(&class, |_| true)?;
        let versions: Vec<u64> = secrets.iter().map(|secret| secret.id.version).chain([class.id.version]).collect();
        let slot = self.checks.lock().entry(key.clone()).or_default().clone();
        let mut last = slot.lock().await;
        if let Some(last) = last.as_ref().filter(|last| last.versions == versions && last.at.elapsed() < CHECK_TTL) {
            return last.outcome.clone();
        }
        let outcome = async { Ok(self.driver_for_new_vm(key).await?.check(self.peer_states(&class)).await?) }.await;
        *last = Some(Check { at: Instant::now(), versions, outcome: outcome.clone() });
        outcome
    }

    /// Returns the driver's state of one Machine of each class that logs in as this one does.
    fn peer_states(&self, class: &StoredClass) -> Vec<String> {
        // The clouds in one clouds.yaml may be different projects.
        let login = |class: &StoredClass| {
            let spec = class.spec().ok()?;
            let cloud = if let Spec::OpenStack(spec) = spec { spec.clouds_secret_ref.cloud.clone() } else { None };
            Some((self.secrets_of(class)?.pop()?, class.key().namespace.clone(), spec.provider().to_owned(), cloud))
        };
        let Some(own) = login(class) else { return Vec::new() };
        let mut peers = self.secret_users().of(&own.0);
        peers.retain(|peer| login(peer).as_ref() == Some(&own));
        let state_of = |peer: &StoredClass| {
            let users = Lookup::UsesClass(peer.key().clone());
            let of_claim =
                || self.node_claims.find_map(&users, |claim| claim.annotation(DRIVER_STATE).map(String::from));
            self.gardener_machines.find_map(&users, |machine| machine.status.last_known_state.clone()).or_else(of_claim)
        };
        peers.iter().filter_map(state_of).collect()
    }
}
