//! The classes that the machines of every API use, with their Secrets and finalizers.

mod driver;

use std::collections::HashMap;
use std::sync::Arc;

use engine::Reason;
use engine::autoscale::template::{NodeTemplate, is_measured};
use engine::lifecycle::Trouble;
use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, MutexGuard};

use self::driver::LastCheck;
use super::join::ClusterInfoReader;
use super::stored_class::{SecretUse, missing_class};
use super::{Drivers, Spec, StoredClass, bad_class, is_node_class};
use crate::api::gardener::names::{FINALIZER, SECRET_FINALIZER};
use crate::api::gardener::{ClassNodeTemplate, Machine, MachineClass};
use crate::api::karpenter::v1::{NodeClaim, NodeClass};
use crate::api::labels::{ARCHITECTURE, INSTANCE_TYPE, REGION, ZONE};
use crate::api::names::NODE_CLASS_FINALIZER;
use crate::api::openstack::class::PROVIDER;
use crate::api::openstack::template::ServerTemplate;
use crate::api::{Quantities, resources};
use crate::cluster::kinds::{Secret, Secrets};
use crate::cluster::{Cache, Cluster, Error, Key, Lookup, Stored};

pub struct ClassOptions {
    /// Any class may have its Secrets in these namespaces, beside its own.
    pub secret_namespaces: Vec<String>,
    pub drivers: Drivers,
    pub take_over: bool,
    /// Gardener's CRDs, which include that of the classes, need not be installed.
    pub optional: bool,
    pub serves_node_classes: bool,
    /// The namespace of the Secret of a NodeClass that names none.
    pub default_namespace: String,
    /// The cluster that the machines join.
    pub target: Option<Cluster>,
}

pub struct Classes {
    pub cache: Arc<Cache<Stored<MachineClass>>>,
    /// These two are empty unless NodePools are served.
    pub node_classes: Arc<Cache<Stored<NodeClass>>>,
    pub node_claims: Arc<Cache<Stored<NodeClaim>>>,
    pub secrets: Arc<Secrets>,
    /// Gardener's Machines are in the same API as the classes, so they hold a class even where no one serves them.
    pub gardener_machines: Arc<Cache<Stored<Machine>>>,
    pub drivers: Drivers,
    cluster: Cluster,
    cluster_info: ClusterInfoReader,
    namespaces: Vec<String>,
    default_namespace: Arc<str>,
    secret_namespaces: Vec<String>,
    take_over: bool,
    checks: Arc<Mutex<HashMap<Key, LastCheck>>>,
    finalizers: AsyncMutex<()>,
}

impl Classes {
    pub const FINALIZER: &str = FINALIZER;
    pub const SECRET_FINALIZER: &str = SECRET_FINALIZER;

    pub async fn start(cluster: &Cluster, namespaces: &[String], options: ClassOptions) -> Result<Self, Error> {
        let ClassOptions {
            secret_namespaces,
            drivers,
            take_over,
            optional,
            serves_node_classes,
            default_namespace,
            target,
        } = options;
        let mut with_secrets = namespaces.to_vec();
        if !namespaces.is_empty() {
            with_secrets.extend(secret_namespaces.iter().filter(|extra| !namespaces.contains(extra)).cloned());
        }
        // A person's command reads no Secret.
        let secrets_cluster = if cluster.is_read_only() { Cluster::offline() } else { cluster.clone() };
        let node_pool_cluster = if serves_node_classes { cluster.clone() } else { Cluster::offline() };
        let (cache, node_classes, node_claims, secrets, gardener_machines) = tokio::try_join!(
            Cache::<Stored<MachineClass>>::start_as(cluster, namespaces, optional),
            Cache::start(&node_pool_cluster, &[]),
            Cache::start(&node_pool_cluster, &[]),
            Cache::start(&secrets_cluster, &with_secrets),
            Cache::start_as(cluster, namespaces, optional)
        )?;
        let classes = Self {
            cache,
            node_classes,
            node_claims,
            secrets,
            gardener_machines,
            drivers,
            cluster: cluster.clone(),
            cluster_info: ClusterInfoReader::new(target),
            namespaces: namespaces.to_vec(),
            default_namespace: default_namespace.into(),
            secret_namespaces,
            take_over,
            checks: Arc::default(),
            finalizers: AsyncMutex::default(),
        };
        let checks = classes.checks.clone();
        classes.subscribe_to_objects(move |old, new| {
            if let (Some(gone), None) = (old, new) {
                checks.lock().remove(gone.key());
            }
        });
        Ok(classes)
    }

    pub fn get(&self, key: &Key) -> Option<StoredClass> {
        if is_node_class(key) {
            self.node_classes.get(key).and_then(StoredClass::of_node_class)
        } else {
            self.cache.get(key).map(StoredClass::Machine)
        }
    }

    /// Like [`Self::get`], but asks the API server before it says that there is no such class.
    pub async fn get_or_refresh(&self, key: &Key) -> Result<Option<StoredClass>, Error> {
        Ok(if key.name.is_empty() {
            None
        } else if is_node_class(key) {
            self.node_classes.get_or_refresh(key).await?.and_then(StoredClass::of_node_class)
        } else {
            self.cache.get_or_refresh(key).await?.map(StoredClass::Machine)
        })
    }

    /// Returns the classes that this manager serves, MachineClasses first, in the order of their keys.
    pub fn all(&self) -> Vec<StoredClass> {
        let node_classes = self.node_classes.all().into_iter().filter_map(StoredClass::of_node_class);
        let mut all: Vec<_> = self.cache.all().into_iter().map(StoredClass::Machine).collect();
        all.extend(node_classes.filter(|class| self.serves(class.key())));
        all.sort_by_key(|class| (is_node_class(class.key()), class.key().clone()));
        all
    }

    /// Returns the namespace whose manager serves the class: a MachineClass's own, or that of a NodeClass's credentials
    /// or Cluster.
    pub fn namespace_of(&self, key: &Key) -> Arc<str> {
        match self.get(key) {
            Some(class) => class.namespace(&self.default_namespace).into(),
            None if is_node_class(key) => self.default_namespace.clone(),
            None => (*key.namespace).into(),
        }
    }

    pub fn serves(&self, key: &Key) -> bool {
        let namespace = self.namespace_of(key);
        self.namespaces.is_empty() || self.namespaces.iter().any(|served| **served == *namespace)
    }

    pub fn require_served(&self, key: &Key) -> Result<(), Trouble> {
        if self.serves(key) {
            return Ok(());
        }
        let problem = format!("is in a namespace that is not served: add --namespace {}", self.namespace_of(key));
        Err(if is_node_class(key) {
            let has_cluster = self.get(key).is_some_and(|class| matches!(class.spec(), Ok(Spec::ClusterApi(_))));
            let subject = if has_cluster {
                "spec.clusterAPI.clusterRef: the Cluster"
            } else {
                "spec.openstack.cloudsSecretRef: the Secret"
            };
            let message = bad_class(key, format!("{subject} {problem}")).message;
            Trouble::new(Reason::NamespaceNotServed, message)
        } else {
            Trouble::new(Reason::BadClass, format!("MachineClass {key} {problem}"))
        })
    }

    /// Calls `subscriber` with the old and the new version of each class that changes.
    pub fn subscribe_to_objects(
        &self,
        subscriber: impl Fn(Option<StoredClass>, Option<StoredClass>) + Clone + Send + Sync + 'static,
    ) {
        let for_node_classes = subscriber.clone();
        self.cache.subscribe(move |change| {
            subscriber(change.old.clone().map(StoredClass::Machine), change.new.clone().map(StoredClass::Machine));
        });
        self.node_classes.subscribe(move |change| {
            // We write a NodeClass's status from what its driver says, so a new status is no reason to ask again.
            if change.affects(|class| class.intent()) {
                let [old, new] =
                    [&change.old, &change.new].map(|class| class.clone().and_then(StoredClass::of_node_class));
                for_node_classes(old, new);
            }
        });
    }

    /// Calls `subscriber` with a class's key when the class, or a Secret of it, changes.
    pub fn subscribe(&self, subscriber: impl Fn(&Key) + Clone + Send + Sync + 'static) {
        let for_classes = subscriber.clone();
        self.subscribe_to_objects(move |old, new| {
            if let Some(class) = new.or(old) {
                for_classes(class.key());
            }
        });
        let users = self.secret_users();
        self.secrets.subscribe(move |change| {
            for class in users.of(&change.latest().id.key) {
                subscriber(class.key());
            }
        });
    }

    fn secret_users(&self) -> SecretUsers {
        SecretUsers {
            machine_classes: self.cache.clone(),
            node_classes: self.node_classes.clone(),
            default_namespace: self.default_namespace.clone(),
        }
    }

    /// Whether a class names the Secret, and may use it.
    pub fn is_secret_used(&self, secret: &Key) -> bool {
        let users = self.secret_users().of(secret);
        users.iter().any(|class| self.may_use(class.namespace(&self.default_namespace), secret))
    }

    /// Whether a class that cannot be read might name the Secret.
    pub fn may_secret_be_used(&self, secret: &Key) -> bool {
        self.cache.any(&Lookup::UnreadableIn(secret.namespace.clone()))
            || self.node_classes.any(&Lookup::UnreadableIn("".into()))
    }

    /// Returns the keys of the Secrets that the `class` names, or `None` if it cannot be read.
    pub fn secrets_of(&self, class: &StoredClass) -> Option<Vec<Key>> {
        let uses = class.spec().ok()?.secrets(class.namespace(&self.default_namespace));
        Some(uses.into_iter().map(|each| each.key).collect())
    }

    /// See [`Spec::hash`].
    pub fn hash(&self, key: &Key) -> Option<String> {
        Some(self.get(key)?.spec().ok()?.hash())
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
        let class = self.get(key)?;
        let Spec::Machine(spec) = class.spec().ok()? else { return Some(Quantities::new()) };
        let template = spec.node_template.as_ref();
        let mut capacity = template.and_then(|template| template.virtual_capacity.clone()).unwrap_or_default();
        capacity.retain(|resource, _| !is_measured(resource));
        Some(capacity)
    }

    /// Checks all of the class that takes neither its Secrets nor its driver.
    pub fn validate(&self, key: &Key) -> Result<(), Trouble> {
        let class = self.require(key)?;
        let spec = class.spec()?;
        if spec.provider() == PROVIDER {
            ServerTemplate::parse(&spec.provider_spec()).map_err(|invalid| bad_class(key, invalid))?;
        }
        Ok(())
    }

    /// Whether an object in this `namespace` may use the `secret`.
    pub fn may_use(&self, namespace: &str, secret: &Key) -> bool {
        *namespace == *secret.namespace || self.secret_namespaces.iter().any(|allowed| **allowed == *secret.namespace)
    }

    /// Makes sure that neither the class nor its Secrets can vanish. That comes before the first call for a VM.
    pub async fn add_finalizers(&self, key: &Key) -> Result<(), Error> {
        let _exclusive = self.lock_finalizers().await;
        let class = self.require(key)?;
        let secrets = self.secrets_where(&class, |_| true)?;
        let finalizer = if is_node_class(key) { NODE_CLASS_FINALIZER } else { FINALIZER };
        let loses_secret = secrets.iter().any(|secret| secret.deleted && !secret.has_finalizer(SECRET_FINALIZER));
        if loses_secret || (class.deleted && !class.has_finalizer(finalizer)) {
            return Err(bad_class(key, "it, or a Secret of it, is being deleted").into());
        }
        match &class {
            StoredClass::Machine(class) => drop(self.cache.set_finalizer(class, finalizer, true).await?),
            StoredClass::Node(class) => drop(self.node_classes.set_finalizer(class, finalizer, true).await?),
        }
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

    pub async fn remove_annotation(&self, class: &StoredClass, key: &str) -> Result<(), Error> {
        match class {
            StoredClass::Machine(class) => self.cache.annotate(class, key, None).await.map(drop),
            StoredClass::Node(class) => self.node_classes.annotate(class, key, None).await.map(drop),
        }
    }

    fn require(&self, key: &Key) -> Result<StoredClass, Trouble> {
        self.get(key).ok_or_else(|| missing_class(key))
    }

    /// Returns the `class`'s Secrets that are `wanted`, or says why one of them cannot be had.
    fn secrets_where(&self, class: &StoredClass, wanted: fn(&SecretUse) -> bool) -> Result<Vec<Arc<Secret>>, Trouble> {
        let namespace = class.namespace(&self.default_namespace);
        let find = |SecretUse { field, key: secret, .. }| {
            if !self.may_use(namespace, &secret) {
                let remedy = format!("start the manager with --secret-namespace {} to allow it", secret.namespace);
                return Err(bad_class(
                    class.key(),
                    format!("{field}: Secret {secret} is in another namespace; {remedy}"),
                ));
            }
            self.secrets
                .get(&secret)
                .ok_or_else(|| bad_class(class.key(), format!("{field}: Secret {secret} does not exist")))
        };
        class.spec()?.secrets(namespace).into_iter().filter(wanted).map(find).collect()
    }
}

/// Finds the classes that name a Secret. A subscriber can hold this, where it could not hold the [`Classes`].
struct SecretUsers {
    machine_classes: Arc<Cache<Stored<MachineClass>>>,
    node_classes: Arc<Cache<Stored<NodeClass>>>,
    default_namespace: Arc<str>,
}

impl SecretUsers {
    /// NodeClasses have no index by Secret, since its namespace may depend on the manager's flags.
    fn of(&self, secret: &Key) -> Vec<StoredClass> {
        let names_it = |class: &StoredClass| {
            let uses = class.spec().map(|spec| spec.secrets(class.namespace(&self.default_namespace)));
            uses.is_ok_and(|uses| uses.iter().any(|each| each.key == *secret))
        };
        let machine_classes = self.machine_classes.find(&Lookup::UsesSecret(secret.clone()));
        let node_classes = self.node_classes.all().into_iter().filter_map(StoredClass::of_node_class);
        machine_classes.into_iter().map(StoredClass::Machine).chain(node_classes.filter(names_it)).collect()
    }
}
