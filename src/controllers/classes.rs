//! From a MachineClass's name to something that can make VMs, for every API.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use machinist::api::gardener::names::{FINALIZER, SECRET_FINALIZER};
use machinist::api::gardener::{Machine, MachineClass};
use machinist::api::openstack::class::{PROVIDER, ServerSpec};
use machinist::cloud::protocol::Class;
use machinist::cloud::{ClassDriver, Drivers};
use machinist::cluster::kinds::{Secret, Secrets};
use machinist::cluster::{self, Cache, Cluster, Key, Lookup, Stored};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard};
use tokio::time::Instant;

/// How long one check of a driver answers for all who ask.
const CHECK_LASTS: Duration = Duration::from_secs(1);

struct Checked {
    at: Instant,
    /// Of the class and its Secrets.
    versions: Vec<u64>,
    outcome: Result<(), Trouble>,
}

/// Locked during a check, so that those who ask meanwhile share its outcome.
type LastCheck = Arc<AsyncMutex<Option<Checked>>>;
type ClassWithSecrets = (Arc<Stored<MachineClass>>, Vec<Arc<Secret>>);

pub struct Classes {
    pub cache: Arc<Cache<Stored<MachineClass>>>,
    pub secrets: Arc<Secrets>,
    /// Gardener's, which are in the same API as the classes.
    pub machines: Arc<Cache<Stored<Machine>>>,
    cluster: Cluster,
    secret_namespaces: Vec<String>,
    drivers: Drivers,
    take_over: bool,
    checks: Arc<Mutex<HashMap<Key, LastCheck>>>,
    finalizers: AsyncMutex<()>,
}

fn bad_class(class: &Key, problem: impl std::fmt::Display) -> Trouble {
    Trouble::new(Reason::BadClass, format!("MachineClass {}: {problem}", class.name))
}

impl Classes {
    pub async fn start(
        cluster: &Cluster,
        namespaces: &[String],
        secret_namespaces: Vec<String>,
        drivers: Drivers,
        take_over: bool,
        optional: bool,
    ) -> Result<Self, cluster::Error> {
        let mut with_secrets = namespaces.to_vec();
        if !namespaces.is_empty() {
            with_secrets.extend(secret_namespaces.iter().filter(|extra| !namespaces.contains(extra)).cloned());
        }
        let vault = if cluster.is_read_only() { Cluster::imaginary() } else { cluster.clone() };
        let (cache, secrets, machines) = tokio::try_join!(
            Cache::start_as(cluster, namespaces, optional),
            Cache::start(&vault, &with_secrets),
            Cache::start_as(cluster, namespaces, optional)
        )?;
        let (checks, finalizers) = Default::default();
        let classes = Self {
            cache,
            secrets,
            machines,
            cluster: cluster.clone(),
            secret_namespaces,
            drivers,
            take_over,
            checks,
            finalizers,
        };
        let checks = classes.checks.clone();
        classes.cache.subscribe(move |change| {
            if let (Some(gone), None) = (&change.old, &change.new) {
                checks.lock().remove(gone.key());
            }
        });
        Ok(classes)
    }

    /// Calls `subscriber` with a class's key when it, or a Secret of it, changes.
    pub fn subscribe(&self, subscriber: impl Fn(&Key) + Clone + Send + Sync + 'static) {
        let (cache, for_secrets) = (self.cache.clone(), subscriber.clone());
        self.cache.subscribe(move |change| change.versions().take(1).for_each(|class| subscriber(class.key())));
        self.secrets.subscribe(move |change| {
            let users =
                change.versions().take(1).flat_map(|secret| cache.find(&Lookup::UsesSecret(secret.id.key.clone())));
            users.for_each(|class| for_secrets(class.key()));
        });
    }

    /// See [`ClassSpec::hash`](machinist::api::gardener::ClassSpec::hash).
    pub fn hash(&self, key: &Key) -> Option<String> {
        Some(self.cache.get(key)?.spec.as_ref().ok()?.hash())
    }

    /// What is wrong with the class that takes neither its Secrets nor its driver to see.
    pub fn flaw(&self, key: &Key) -> Option<String> {
        let Some(class) = self.cache.get(key) else { return Some(format!("MachineClass {} does not exist", key.name)) };
        let invalid = match &class.spec {
            Err(invalid) => Some(invalid.clone()),
            Ok(spec) if spec.provider.as_deref() == Some(PROVIDER) => {
                ServerSpec::parse(&Value::from(spec.provider_spec.clone().unwrap_or_default()).to_string()).err()
            }
            Ok(_) => None,
        };
        invalid.map(|invalid| bad_class(key, invalid).message)
    }

    pub fn may_use(&self, class: &Key, secret: &Key) -> bool {
        class.namespace == secret.namespace
            || self.secret_namespaces.iter().any(|allowed| **allowed == *secret.namespace)
    }

    pub async fn provider(&self, key: &Key) -> Result<ClassDriver, Trouble> {
        let (class, secrets) = self.parts(key)?;
        let spec = class.spec.as_ref().map_err(|invalid| bad_class(key, invalid))?;
        let found = self.drivers.find(spec.provider.as_deref().unwrap_or_default());
        let (provider, driver) = found.map_err(|problem| bad_class(key, format!("provider: {problem}")))?;
        let mut class = Class {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            provider: provider.to_owned(),
            provider_spec: Value::from(spec.provider_spec.clone().unwrap_or_default()).to_string(),
            annotations: class.annotations.clone(),
            take_over: self.take_over,
            ..Class::default()
        };
        for secret in &secrets {
            class.secret_data.extend(secret.data(&self.cluster).await?.clone());
        }
        Ok(ClassDriver::new(driver, class, self.cluster.fence()))
    }

    /// What a bootstrap Secret holds.
    pub async fn user_data(&self, key: &Key) -> Result<Vec<u8>, Trouble> {
        let missing =
            |what| Trouble::new(Reason::ReferenceNotFound, format!("bootstrap.dataSecretName: Secret {key} {what}"));
        let secret = self.secrets.get(key).ok_or_else(|| missing("does not exist"))?;
        secret.data(&self.cluster).await?.get("value").cloned().ok_or_else(|| missing("has no key named value"))
    }

    /// Asks the driver whether VMs of the class could be made now.
    pub async fn check(&self, key: &Key) -> Result<(), Trouble> {
        let (class, secrets) = self.parts(key)?;
        let versions: Vec<u64> = secrets.iter().map(|secret| secret.id.version).chain([class.id.version]).collect();
        let slot = self.checks.lock().entry(key.clone()).or_default().clone();
        let mut last = slot.lock().await;
        if let Some(last) = last.as_ref().filter(|last| last.versions == versions && last.at.elapsed() < CHECK_LASTS) {
            return last.outcome.clone();
        }
        let outcome = async { Ok(self.provider(key).await?.check(self.peer_states(&class)).await?) }.await;
        *last = Some(Checked { at: Instant::now(), versions, outcome: outcome.clone() });
        outcome
    }

    fn peer_states(&self, class: &Stored<MachineClass>) -> Vec<String> {
        let login = |class: &Stored<MachineClass>| {
            let (spec, own) = (class.spec.as_ref().ok()?, class.key().namespace.clone());
            let secret = spec.secrets(&own).last().map(|(_, namespace, name)| Key::new(namespace, name))?;
            Some((secret, own, spec.provider.clone()))
        };
        let Some(own) = login(class) else { return Vec::new() };
        let mut peers = self.cache.find(&Lookup::UsesSecret(own.0.clone()));
        peers.retain(|peer| login(peer).as_ref() == Some(&own));
        let state = |machine: Arc<Stored<Machine>>| machine.status.last_known_state.clone();
        peers.iter().filter_map(|peer| self.machines.find_map(&Lookup::UsesClass(peer.key().clone()), state)).collect()
    }

    /// Makes sure that neither the class nor its Secrets can vanish. It comes before the first call for a VM.
    pub async fn protect(&self, key: &Key) -> Result<Result<(), Trouble>, cluster::Error> {
        let _exclusive = self.lock_finalizers().await;
        let (class, secrets) = match self.parts(key) {
            Ok(parts) => parts,
            Err(trouble) => return Ok(Err(trouble)),
        };
        let doomed_secret = secrets.iter().any(|secret| secret.deleted && !secret.has_finalizer(SECRET_FINALIZER));
        if doomed_secret || (class.deleted && !class.has_finalizer(FINALIZER)) {
            return Ok(Err(bad_class(key, "it, or a Secret of it, is being deleted")));
        }
        self.cache.set_finalizer(&class, FINALIZER, true).await?;
        for secret in &secrets {
            self.secrets.set_finalizer(secret, SECRET_FINALIZER, true).await?;
        }
        Ok(Ok(()))
    }

    /// Held from seeing that nothing uses a class or a Secret until its finalizer is off, so that no new use slips in.
    pub async fn lock_finalizers(&self) -> MutexGuard<'_, ()> {
        self.finalizers.lock().await
    }

    fn parts(&self, key: &Key) -> Result<ClassWithSecrets, Trouble> {
        let missing = || Trouble::new(Reason::BadClass, format!("MachineClass {} does not exist", key.name));
        let class = self.cache.get(key).ok_or_else(missing)?;
        let spec = class.spec.as_ref().map_err(|invalid| bad_class(key, invalid))?;
        let secrets = spec.secrets(&key.namespace).map(|(field, namespace, name)| {
            let secret = Key::new(namespace, name);
            if !self.may_use(key, &secret) {
                let remedy = format!("start the manager with --secret-namespace {namespace} to allow it");
                return Err(bad_class(key, format!("{field}: Secret {secret} is in another namespace; {remedy}")));
            }
            self.secrets.get(&secret).ok_or_else(|| bad_class(key, format!("{field}: Secret {secret} does not exist")))
        });
        let secrets = secrets.collect::<Result<_, _>>()?;
        Ok((class, secrets))
    }
}
