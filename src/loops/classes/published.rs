//! What the manager leaves in the cluster for commands that have no way to the cloud: a ConfigMap beside each class,
//! with its instance types and the flags that decide what becomes of machines.

use std::collections::{BTreeMap, HashMap};
use std::io::{Read, Write};
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::time::after;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use jiff::Timestamp;
use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{ListParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use machinist::cloud::is_node_class;
use machinist::cloud::protocol::InstanceTypesResponse;
use machinist::cluster::{Cluster, Error, Key, Meta, Reconciler, Requeue};
use parking_lot::Mutex;
use prost::Message;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use crate::fleet::Context;
use crate::loops::Loop;

const LABEL: &str = "machinist/instance-types";
/// The name of a ConfigMap is one of these, followed by the name of its class.
const MACHINE_CLASS_PREFIX: &str = "machinist-class-";
const NODE_CLASS_PREFIX: &str = "machinist-nodeclass-";
// The keys of the ConfigMap's data.
const TYPES: &str = "instance-types.pb.gz";
const CLASS_HASH: &str = "class-hash";
const FLAGS: &str = "flags";

const REFRESH_INTERVAL: Duration = Duration::from_hours(1);
const RETRY_INTERVAL: Duration = Duration::from_mins(1);
/// The delay after a quota's use has changed, so that a burst of launches is published once.
const QUOTA_DELAY: Duration = Duration::from_secs(1);
const MAX_UNPACKED_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Published {
    pub class: Key,
    /// The ConfigMap's namespace, which for a NodeClass is that of its credentials.
    pub namespace: String,
    /// The class's `Spec::offer_hash` when its driver was asked.
    pub class_hash: String,
    pub offered: InstanceTypesResponse,
    pub flags: Vec<String>,
}

impl Published {
    /// Lists what is published in the `namespace`, or in all namespaces.
    pub async fn list(cluster: &Cluster, namespace: Option<&str>) -> Result<Vec<Self>, Error> {
        let maps = namespace
            .map_or_else(|| Api::<ConfigMap>::all(cluster.client()), |name| Api::namespaced(cluster.client(), name));
        let found = cluster.read(|| "list ConfigMaps".into(), maps.list(&ListParams::default().labels(LABEL))).await?;
        Ok(found.iter().filter_map(Self::read).collect())
    }

    fn read(map: &ConfigMap) -> Option<Self> {
        let data = map.data.as_ref()?;
        let mut bytes = Vec::new();
        GzDecoder::new(&map.binary_data.as_ref()?.get(TYPES)?.0[..])
            .take(MAX_UNPACKED_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        let (namespace, name) = (map.namespace()?, map.name_any());
        let class = match name.strip_prefix(NODE_CLASS_PREFIX) {
            Some(name) => Key::global(name),
            None => Key::new(&namespace, name.strip_prefix(MACHINE_CLASS_PREFIX)?),
        };
        Some(Self {
            class,
            namespace,
            class_hash: data.get(CLASS_HASH)?.clone(),
            offered: InstanceTypesResponse::decode(&bytes[..]).ok()?,
            flags: serde_json::from_str(data.get(FLAGS)?).ok()?,
        })
    }

    fn to_config_map(&self, name: &str, owner: OwnerReference) -> ConfigMap {
        let mut gzip = GzEncoder::new(Vec::new(), Compression::default());
        let packed = gzip.write_all(&self.offered.encode_to_vec()).and_then(|()| gzip.finish()).unwrap_or_default();
        ConfigMap {
            metadata: ObjectMeta {
                name: Some(name.into()),
                labels: Some(BTreeMap::from([(LABEL.into(), "true".into())])),
                owner_references: Some(vec![OwnerReference { block_owner_deletion: None, ..owner }]),
                ..ObjectMeta::default()
            },
            data: Some(
                [
                    (CLASS_HASH.into(), self.class_hash.clone()),
                    (FLAGS.into(), serde_json::json!(self.flags).to_string()),
                ]
                .into(),
            ),
            binary_data: Some([(TYPES.into(), ByteString(packed))].into()),
            immutable: None,
        }
    }
}

pub struct PublishLoop {
    context: Arc<Context>,
    reconciler: Reconciler,
    /// The IDs of each class's quotas. All classes that share a quota are published together, so that they agree on it.
    quota_ids: Mutex<HashMap<Key, Vec<String>>>,
}

impl PublishLoop {
    pub fn new(context: &Arc<Context>) -> Arc<Self> {
        let reconciler = Reconciler::new("publish", Duration::from_secs(1));
        Arc::new(Self { context: context.clone(), reconciler, quota_ids: Mutex::default() })
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let classes = &self.context.classes;
        let class = classes.get(&key).filter(|class| !class.deleted && classes.serves(&key));
        let class_hash = class.as_ref().and_then(|class| Some(class.spec().ok()?.offer_hash()));
        let Some((class, class_hash)) = class.zip(class_hash) else {
            self.quota_ids.lock().remove(&key);
            return Ok(Requeue::OnChange);
        };
        let mut offered = async { Ok::<_, Trouble>(classes.driver(&key).await?.instance_types().await?) }.await;
        if let Ok(offered) = &mut offered {
            self.context.catalogues.quotas.count_launches(&mut offered.quotas);
            self.quota_ids.lock().insert(key.clone(), offered.quotas.iter().map(|quota| quota.id.clone()).collect());
        }
        // Only a driver that is down is asked again soon. Credentials that are refused must not be tried over and over.
        let is_down = offered.as_ref().is_err_and(|trouble| trouble.reason == Reason::DriverUnavailable);
        let delay = match self.write(&class, offered.ok().map(|offered| (class_hash, offered))).await {
            Ok(()) if is_down => RETRY_INTERVAL,
            Ok(()) => REFRESH_INTERVAL,
            // Nothing that the manager itself does depends on the ConfigMap.
            Err(error) if error.is_permanent() => {
                warn!("{error}; `machinist plan` will lack this class's prices");
                REFRESH_INTERVAL
            }
            Err(error) => return Err(error),
        };
        Ok(Requeue::At(after(Timestamp::now(), delay)))
    }

    /// Without a new `answer` from the driver, the stored instance types stay. The quotas are dropped, as they go stale.
    async fn write(&self, class: &Meta, answer: Option<(String, InstanceTypesResponse)>) -> Result<(), Error> {
        let cluster = &self.context.control;
        let prefix = if is_node_class(class.key()) { NODE_CLASS_PREFIX } else { MACHINE_CLASS_PREFIX };
        let key = Key::new(&self.context.classes.namespace_of(class.key()), &format!("{prefix}{}", class.name()));
        let maps = Api::<ConfigMap>::namespaced(cluster.client(), &key.namespace);
        let action = |verb: &str| format!("{verb} ConfigMap {key}");
        let stored = cluster.read(|| action("get"), maps.get_opt(&key.name)).await?;
        let known = stored.as_ref().and_then(Published::read);
        let kept = |known: Published| (known.class_hash, InstanceTypesResponse { quotas: Vec::new(), ..known.offered });
        let (class_hash, offered) = answer.or_else(|| known.clone().map(kept)).unwrap_or_default();
        let wanted = Published {
            class: class.key().clone(),
            namespace: key.namespace.to_string(),
            class_hash,
            offered,
            flags: self.context.settings.published_flags.clone(),
        };
        let map = wanted.to_config_map(&key.name, class.as_controller());
        match stored {
            None => cluster.write(|| action("create"), maps.create(&PostParams::default(), &map)).await.map(drop),
            Some(stored) if !stored.labels().contains_key(LABEL) => {
                Err(Error::permanent(&action("write"), "it is not ours"))
            }
            Some(stored) if known == Some(wanted) && stored.owner_references() == map.owner_references() => Ok(()),
            Some(_) => cluster
                .write(|| action("patch"), maps.patch(&key.name, &PatchParams::default(), &Patch::Merge(map)))
                .await
                .map(drop),
        }
    }
}

#[async_trait::async_trait]
impl Loop for PublishLoop {
    fn watch(self: Arc<Self>) {
        let this = self.clone();
        self.context.classes.subscribe(move |class| this.reconciler.trigger(class));
        let this = self.clone();
        self.context.catalogues.quotas.changes.subscribe(move |quota| {
            for (class, _) in this.quota_ids.lock().iter().filter(|(_, ids)| ids.contains(quota)) {
                this.reconciler.trigger_after(class, QUOTA_DELAY);
            }
        });
    }

    async fn run(self: Arc<Self>, stop: CancellationToken) {
        self.reconciler.run(&stop, |key| self.clone().reconcile(key)).await;
    }
}
