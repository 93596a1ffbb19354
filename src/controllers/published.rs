//! What the manager leaves in the cluster for commands that have no way to the cloud: a ConfigMap beside each class, with
//! its instance types and the flags that decide what becomes of machines.

use std::collections::BTreeMap;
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
use machinist::cloud::protocol::InstanceTypesResponse;
use machinist::cluster::{Cluster, Error, Key, Reconciler, Requeue};
use prost::Message;
use tokio_util::sync::CancellationToken;
use tracing::warn;

use super::Context;

const LABEL: &str = "machinist/instance-types";
const PREFIX: &str = "machinist-class-";
const TYPES: &str = "instance-types.pb.gz";
const CLASS_HASH: &str = "class-hash";
const FLAGS: &str = "flags";
const REFRESH: Duration = Duration::from_hours(1);
const MOST_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq)]
pub struct Published {
    pub class: Key,
    /// Of the class when the driver was asked.
    pub class_hash: String,
    pub offered: InstanceTypesResponse,
    pub flags: Vec<String>,
}

impl Published {
    /// In the `namespace`, or in all.
    pub async fn list(cluster: &Cluster, namespace: Option<&str>) -> Result<Vec<Self>, Error> {
        let maps = namespace
            .map_or_else(|| Api::<ConfigMap>::all(cluster.client()), |name| Api::namespaced(cluster.client(), name));
        let found = cluster.read(|| "list ConfigMaps".into(), maps.list(&ListParams::default().labels(LABEL))).await?;
        Ok(found.iter().filter_map(Self::read).collect())
    }

    fn read(map: &ConfigMap) -> Option<Self> {
        let (data, mut bytes) = (map.data.as_ref()?, Vec::new());
        GzDecoder::new(&map.binary_data.as_ref()?.get(TYPES)?.0[..]).take(MOST_BYTES).read_to_end(&mut bytes).ok()?;
        Some(Self {
            class: Key::new(&map.namespace()?, map.name_any().strip_prefix(PREFIX)?),
            class_hash: data.get(CLASS_HASH)?.clone(),
            offered: InstanceTypesResponse::decode(&bytes[..]).ok()?,
            flags: serde_json::from_str(data.get(FLAGS)?).ok()?,
        })
    }

    fn spell(&self, name: &str, owner: OwnerReference) -> ConfigMap {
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

pub(crate) async fn publish(context: &Arc<Context>, flags: &[String], stop: &CancellationToken) {
    let queue = Arc::new(Reconciler::new("publish", Duration::from_secs(1)));
    let wake = queue.clone();
    context.classes.subscribe(move |class| wake.trigger(class));
    let pass = |class| {
        let (context, flags) = (context.clone(), flags.to_vec());
        async move {
            match publish_class(&context, class, flags).await {
                // Nothing that the manager does depends on it.
                Err(error) if error.is_permanent() => {
                    warn!("{error}; `machinist plan` will lack this class's prices");
                    Ok(Requeue::At(after(Timestamp::now(), REFRESH)))
                }
                outcome => outcome,
            }
        }
    };
    queue.run(stop, pass).await;
}

async fn publish_class(context: &Context, key: Key, flags: Vec<String>) -> Result<Requeue, Error> {
    let (classes, cluster, later) = (&context.classes, &context.control, Requeue::At(after(Timestamp::now(), REFRESH)));
    let Some((class, class_hash)) = classes.cache.get(&key).filter(|class| !class.deleted).zip(classes.hash(&key))
    else {
        return Ok(Requeue::OnChange);
    };
    let offered = async { Ok::<_, Trouble>(classes.provider(&key).await?.instance_types().await?) }.await;
    let later = match &offered {
        Err(trouble) if trouble.reason == Reason::DriverUnavailable => {
            Requeue::At(after(Timestamp::now(), Duration::from_mins(1)))
        }
        // Credentials that are refused must not be tried again and again.
        _ => later,
    };
    let (maps, name) =
        (Api::<ConfigMap>::namespaced(cluster.client(), &key.namespace), format!("{PREFIX}{}", key.name));
    let action = |verb: &str| format!("{verb} ConfigMap {}", key.sibling(&name));
    let stored = cluster.read(|| action("get"), maps.get_opt(&name)).await?;
    // The flags are due all the same.
    let known = || stored.as_ref().and_then(Published::read).map(|known| (known.class_hash, known.offered));
    let (class_hash, offered) = offered.ok().map(|offered| (class_hash, offered)).or_else(known).unwrap_or_default();
    let wanted = Published { class: key.clone(), class_hash, offered, flags };
    let map = wanted.spell(&name, class.as_controller());
    match stored {
        None => drop(cluster.write(|| action("create"), maps.create(&PostParams::default(), &map)).await?),
        Some(stored) if !stored.labels().contains_key(LABEL) => {
            return Err(Error::permanent(&action("write"), "it is not ours"));
        }
        Some(stored)
            if Published::read(&stored) == Some(wanted) && stored.owner_references() == map.owner_references() => {}
        Some(_) => drop(
            cluster.write(|| action("patch"), maps.patch(&name, &PatchParams::default(), &Patch::Merge(map))).await?,
        ),
    }
    Ok(later)
}
