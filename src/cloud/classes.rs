//! From a MachineClass's name to a driver that can make its VMs. The machines of every API use these classes.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::autoscale::template::{NodeTemplate, is_measured};
use engine::lifecycle::Trouble;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard};
use tokio::time::Instant;

use super::protocol::Class;
use super::{ClassDriver, Drivers};
use crate::api::gardener::names::{FINALIZER, SECRET_FINALIZER};
use crate::api::gardener::{ClassNodeTemplate, ClassSpec, Machine, MachineClass};
use crate::api::labels::{ARCHITECTURE, INSTANCE_TYPE, REGION, ZONE};
use crate::api::openstack::class::{PROVIDER, ServerSpec};
use crate::api::{Quantities, resources};
use crate::cluster::kinds::{Secret, Secrets};
use crate::cluster::{Cache, Cluster, Error, Key, Lookup, Stored};

/// For this long, one check of a driver answers for all who ask.
const CHECK_TTL: Duration = Duration::from_secs(1);

struct Check {
    at: Instant,
    /// The resource versions of the class and its Secrets that were checked.
    versions: Vec<u64>,
    outcome: Result<(), Trouble>,
}

/// The lock is held during a check, so that those who ask meanwhile share its outcome.
type LastCheck = Arc<AsyncMutex<Option<Check>>>;

type ClassWithSecrets = (Arc<Stored<MachineClass>>, Vec<Arc<Secret>>);

pub struct ClassOptions {
    /// Any class may have its Secrets in these namespaces, beside its own.
    pub secret_namespaces: Vec<String>,
    pub drivers: Drivers,
    pub take_over: bool,
    /// Gardener's CRDs, which include that of the classes, need not be installed.
    pub optional: bool,
}

pub struct Classes {
    pub cache: Arc<Cache<Stored<MachineClass>>>,
    pub secrets: Arc<Secrets>,
    /// Gardener's Machines are in the same API as the classes, so they hold a class even where no one serves them.
    pub gardener_machines: Arc<Cache<Stored<Machine>>>,
    pub drivers: Drivers,
    cluster: Cluster,
    secret_namespaces: Vec<String>,
    take_over: bool,
    checks: Arc<Mutex<HashMap<Key, LastCheck>>>,
    finalizers: AsyncMutex<()>,
}

fn bad_class(class: &Key, problem: impl std::fmt::Display) -> Trouble {
    Trouble::new(Reason::BadClass, format!("MachineClass {}: {problem}", class.name))
}

pub(super) fn missing_class(class: &Key) -> Trouble {
    Trouble::new(Reason::BadClass, format!("MachineClass {} does not exist", class.name))
}

fn provider_spec(spec: &ClassSpec) -> String {
    Value::from(spec.provider_spec.clone().unwrap_or_default()).to_string()
}

impl Classes {
    pub const FINALIZER: &str = FINALIZER;
    pub const SECRET_FINALIZER: &str = SECRET_FINALIZER;

    pub async fn start(cluster: &Cluster, namespaces: &[String], options: ClassOptions) -> Result<Self, Error> {
        let ClassOptions { secret_namespaces, drivers, take_over, optional } = options;
        let mut with_secrets = namespaces.to_vec();
        if !namespaces.is_empty() {
            with_secrets.extend(secret_namespaces.iter().filter(|extra| !namespaces.contains(extra)).cloned());
        }
        // A person's command reads no Secret.
        let secrets_cluster = if cluster.is_read_only() { Cluster::offline() } else { cluster.clone() };
        let (cache, secrets, gardener_machines) = tokio::try_join!(
            Cache::<Stored<MachineClass>>::start_as(cluster, namespaces, optional),
            Cache::start(&secrets_cluster, &with_secrets),
            Cache::start_as(cluster, namespaces, optional)
        )?;
        let checks = Arc::<Mutex<HashMap<Key, LastCheck>>>::default();
        let last_checks = checks.clone();
        cache.subscribe(move |change| {
            if change.new.is_none() {
                last_checks.lock().remove(change.latest().key());
            }
        });
        Ok(Self {
            cache,
            secrets,
            gardener_machines,
            drivers,
            cluster: cluster.clone(),
            secret_namespaces,
            take_over,
            checks,
            finalizers: AsyncMutex::default(),
        })
    }

    /// Calls `subscriber` with a class's key when the class, or a Secret of it, changes.
    pub fn subscribe(&self, subscriber: impl Fn(&Key) + Clone + Send + Sync + 'static) {
        let for_classes = subscriber.clone();
        self.cache.subscribe(move |change| for_classes(change.latest().key()));
        let cache = self.cache.clone();
        self.secrets.subscribe(move |change| {
            for class in cache.find(&Lookup::UsesSecret(change.latest().id.key.clone())) {
                subscriber(class.key());
            }
        });
    }

    /// See [`ClassSpec::hash`].
    pub fn hash(&self, key: &Key) -> Option<String> {
        Some(self.cache.get(key)?.spec.as_ref().ok()?.hash())
    }

    fn read_node_template<T>(&self, key: &Key, read: impl FnOnce(&ClassNodeTemplate) -> T) -> Option<T> {
        self.cache.get(key)?.spec.as_ref().ok()?.node_template.as_ref().map(read)
    }

    /// Returns what the class itself says of its Nodes.
    pub fn node_template(&self, key: &Key) -> NodeTemplate {
        let translate = |class: &ClassNodeTemplate| {
            let labels = [
                (INSTANCE_TYPE, class.instance_type.as_str()),
                (REGION, &class.region),
                (ZONE, &class.zone),
                (ARCHITECTURE, class.architecture.as_deref().unwrap_or_default()),
            ];
            let labels = labels.into_iter().filter(|(_, value)| !value.is_empty());
            NodeTemplate {
                capacity: resources(&class.node_capacity()),
                labels: labels.map(|(key, value)| (key.into(), value.into())).collect(),
                ..NodeTemplate::default()
            }
        };
        self.read_node_template(key, translate).unwrap_or_default()
    }

    /// Returns the capacity that the class gives its Nodes, in the user's own spelling.
    pub fn capacity(&self, key: &Key) -> Quantities {
        self.read_node_template(key, ClassNodeTemplate::node_capacity).unwrap_or_default()
    }

    /// Returns the resources that we advertise on the class's Nodes, or `None` if the class cannot be read.
    pub fn virtual_capacity(&self, key: &Key) -> Option<Quantities> {
        let class = self.cache.get(key)?;
        let template = class.spec.as_ref().ok()?.node_template.as_ref();
        let mut capacity = template.and_then(|template| template.virtual_capacity.clone()).unwrap_or_default();
        capacity.retain(|resource, _| !is_measured(resource));
        Some(capacity)
    }

    /// Checks all of the class that takes neither its Secrets nor its driver.
    pub fn validate(&self, key: &Key) -> Result<(), Trouble> {
        let class = self.cache.get(key).ok_or_else(|| missing_class(key))?;
        let spec = class.spec.as_ref().map_err(|invalid| bad_class(key, invalid))?;
        if spec.provider.as_deref() == Some(PROVIDER) {
            ServerSpec::parse(&provider_spec(spec)).map_err(|invalid| bad_class(key, invalid))?;
        }
        Ok(())
    }

    pub fn may_use(&self, class: &Key, secret: &Key) -> bool {
        class.namespace == secret.namespace
            || self.secret_namespaces.iter().any(|allowed| **allowed == *secret.namespace)
    }

    pub async fn driver(&self, key: &Key) -> Result<ClassDriver, Trouble> {
        let (class, secrets) = self.with_secrets(key)?;
        let spec = class.spec.as_ref().map_err(|invalid| bad_class(key, invalid))?;
        let found = self.drivers.find(spec.provider.as_deref().unwrap_or_default());
        let (provider, driver) = found.map_err(|problem| bad_class(key, format!("provider: {problem}")))?;
        let mut class = Class {
            namespace: key.namespace.to_string(),
            name: key.name.to_string(),
            provider: provider.to_owned(),
            provider_spec: provider_spec(spec),
            annotations: class.annotations.clone(),
            take_over: self.take_over,
            ..Class::default()
        };
        for secret in &secrets {
            class.secret_data.extend(secret.data(&self.cluster).await?.clone());
        }
        Ok(ClassDriver::new(driver, class, self.cluster.fence()))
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
        let (class, secrets) = self.with_secrets(key)?;
        let versions: Vec<u64> = secrets.iter().map(|secret| secret.id.version).chain([class.id.version]).collect();
        let slot = self.checks.lock().entry(key.clone()).or_default().clone();
        let mut last = slot.lock().await;
        if let Some(last) = last.as_ref().filter(|last| last.versions == versions && last.at.elapsed() < CHECK_TTL) {
            return last.outcome.clone();
        }
        let outcome = async { Ok(self.driver(key).await?.check(self.peer_states(&class)).await?) }.await;
        *last = Some(Check { at: Instant::now(), versions, outcome: outcome.clone() });
        outcome
    }

    /// Returns the driver's state of one Machine of each class that logs in as this one does.
    fn peer_states(&self, class: &Stored<MachineClass>) -> Vec<String> {
        let login = |class: &Stored<MachineClass>| {
            let spec = class.spec.as_ref().ok()?;
            let namespace = class.key().namespace.clone();
            let secret = spec.secrets(&namespace).last().map(|(_, namespace, name)| Key::new(namespace, name))?;
            Some((secret, namespace, spec.provider.clone()))
        };
        let Some(own) = login(class) else { return Vec::new() };
        let mut peers = self.cache.find(&Lookup::UsesSecret(own.0.clone()));
        peers.retain(|peer| login(peer).as_ref() == Some(&own));
        let state_of = |peer: &Arc<Stored<MachineClass>>| {
            let users = Lookup::UsesClass(peer.key().clone());
            self.gardener_machines.find_map(&users, |machine| machine.status.last_known_state.clone())
        };
        peers.iter().filter_map(state_of).collect()
    }

    /// Makes sure that neither the class nor its Secrets can vanish. That comes before the first call for a VM.
    pub async fn add_finalizers(&self, key: &Key) -> Result<(), Error> {
        let _exclusive = self.lock_finalizers().await;
        let (class, secrets) = self.with_secrets(key)?;
        let loses_secret = secrets.iter().any(|secret| secret.deleted && !secret.has_finalizer(SECRET_FINALIZER));
        if loses_secret || (class.deleted && !class.has_finalizer(FINALIZER)) {
            return Err(bad_class(key, "it, or a Secret of it, is being deleted").into());
        }
        self.cache.set_finalizer(&class, FINALIZER, true).await?;
        for secret in &secrets {
            self.secrets.set_finalizer(secret, SECRET_FINALIZER, true).await?;
        }
        Ok(())
    }

    /// Hold this lock from seeing that nothing uses a class or a Secret until its finalizer is off, so that no new use
    /// slips in.
    pub async fn lock_finalizers(&self) -> MutexGuard<'_, ()> {
        self.finalizers.lock().await
    }

    fn with_secrets(&self, key: &Key) -> Result<ClassWithSecrets, Trouble> {
        let class = self.cache.get(key).ok_or_else(|| missing_class(key))?;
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
