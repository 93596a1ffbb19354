//! One pool of a Worker, validated and completed from the cloud profile.

use std::collections::{BTreeMap, BTreeSet};

use engine::worker_pool::Limits;
use machinist::api::extensions::{self, Capacities, MachineType};
use machinist::api::openstack::node_class::DataVolume;
use machinist::api::openstack::profile::DEFAULT_ARCHITECTURE;
use machinist::api::openstack::worker::{ImageInUse, WorkerConfig};
use machinist::api::openstack::{Typed, given, template, unsupported};
use machinist::api::{Invalid, Quantity, labels};
use sha2::{Digest, Sha256};

use crate::adapters::extensions::ClusterConfig;

pub struct Pool<'a> {
    /// The pool's path in the Worker, such as `spec.pools[0]`.
    pub field: String,
    /// The pool as the Worker's spec gives it.
    pub given: &'a extensions::Pool,
    pub config: WorkerConfig,
    pub user_data: Vec<u8>,
    pub image: ImageInUse,
    /// The ID of the pool's server group. It is empty if the pool has none.
    pub server_group: String,
    pub limits: Limits,
    pub data_volumes: Vec<DataVolume>,
    /// The size of the pool's own volume, in GiB.
    volume_size: Option<u32>,
    machine_type: Option<&'a MachineType>,
}

fn sha256(data: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(data))
}

/// Parses a size into GiB, rounded up. Gardener's extension reads only the digits, so 50 and 50G are 50 GiB too.
fn gibibytes(size: &str) -> Option<u32> {
    let size = size.trim();
    let exact = || u128::try_from(size.parse::<Quantity>().ok()?.millis()).ok()?.div_ceil(1000 << 30).try_into().ok();
    size.trim_end_matches('G').parse().ok().or_else(exact).filter(|size| *size > 0)
}

/// Reads the size of the `volume` with this path.
fn size(volume: &str, text: &str) -> Result<u32, Invalid> {
    gibibytes(text)
        .ok_or_else(|| Invalid::new(format!("{volume}.size"), format!("{text:?} is not a size such as 50Gi")))
}

fn data_volumes(field: &str, volumes: &[extensions::DataVolume]) -> Result<Vec<DataVolume>, Invalid> {
    let translate = |(index, volume): (usize, &extensions::DataVolume)| {
        let size_gib = size(&format!("{field}[{index}]"), &volume.size)?;
        Ok(DataVolume { name: volume.name.clone(), size_gib, r#type: volume.r#type.clone(), zone: None })
    };
    let volumes = volumes.iter().enumerate().map(translate).collect::<Result<Vec<_>, _>>()?;
    template::data_volumes(field, &volumes).map(|_| volumes)
}

impl<'a> Pool<'a> {
    /// Reads and validates a pool. An image that has left the profile is looked up among the `remembered` images.
    pub fn read(
        field: String,
        pool: &'a extensions::Pool,
        user_data: Vec<u8>,
        cluster: &'a ClusterConfig,
        region: &str,
        remembered: &[ImageInUse],
    ) -> Result<Self, Invalid> {
        let bad = |name: &str, problem: String| Invalid::new(format!("{field}.{name}"), problem);
        let types = &cluster.context.cloud_profile.spec.machine_types;
        let machine_type = types.iter().find(|kind| kind.name == pool.machine_type);
        if machine_type.is_none() && !types.is_empty() {
            return Err(bad("machineType", format!("{} is not among the profile's machineTypes", pool.machine_type)));
        }
        let mut architectures =
            pool.architecture.as_deref().into_iter().chain(machine_type.and_then(|kind| kind.architecture.as_deref()));
        let architecture = architectures.find_map(given).unwrap_or(DEFAULT_ARCHITECTURE).into();
        let image = pool.machine_image.clone().ok_or_else(|| bad("machineImage", "is required".into()))?;
        let wanted = ImageInUse { name: image.name, version: image.version, architecture, ..ImageInUse::default() };
        let image =
            cluster.profile.image(&wanted, region)?.or(remembered.iter().find(|image| image.is_like(&wanted)).cloned());
        let image = image.ok_or_else(|| {
            let ImageInUse { name, version, architecture, .. } = wanted;
            bad("machineImage", format!("the profile has no {name} {version} for {architecture} in region {region}"))
        })?;
        let pool = Self {
            volume_size: pool
                .volume
                .as_ref()
                .map(|volume| size(&format!("{field}.volume"), &volume.size))
                .transpose()?,
            data_volumes: data_volumes(&format!("{field}.dataVolumes"), &pool.data_volumes)?,
            config: WorkerConfig::decode(&format!("{field}.providerConfig"), pool.provider_config.as_ref())?,
            limits: Limits {
                minimum: pool.minimum,
                maximum: pool.maximum,
                surge: pool.max_surge.0,
                unavailable: pool.max_unavailable.0,
            },
            server_group: String::new(),
            given: pool,
            field,
            user_data,
            image,
            machine_type,
        };
        pool.validate(&cluster.profile.server_group_policies)?;
        Ok(pool)
    }

    fn validate(&self, policies: &[String]) -> Result<(), Invalid> {
        let pool = self.given;
        let field = |name: &str| format!("{}.{name}", self.field);
        let require = |holds: bool, name, problem: &str| {
            if holds { Ok(()) } else { Err(Invalid::new(field(name), problem)) }
        };
        if let Some(strategy) =
            pool.update_strategy.as_deref().filter(|strategy| !["", "AutoRollingUpdate"].contains(strategy))
        {
            return Err(unsupported(field("updateStrategy"), strategy));
        }
        require(labels::is_domain(&pool.name), "name", "use a-z, 0-9 and '-'")?;
        require(!pool.zones.is_empty(), "zones", "must name at least one zone")?;
        require(pool.zones.iter().collect::<BTreeSet<_>>().len() == pool.zones.len(), "zones", "names a zone twice")?;
        require(pool.minimum <= pool.maximum, "minimum", "may not be above maximum")?;
        require(self.limits.can_roll(), "maxSurge", "may not be 0 if maxUnavailable is")?;
        for (key, value) in &pool.labels {
            labels::validate(&field("labels"), key, value)?;
        }

        let mut names = BTreeSet::new();
        let is_new =
            |name: &'_ String| !name.is_empty() && !pool.labels.contains_key(name) && names.insert(name.clone());
        let distinct = self.config.machine_labels.iter().map(|label| &label.name).all(is_new);
        require(
            distinct,
            "providerConfig.machineLabels",
            "each needs a name of its own, which is none of the pool's labels",
        )?;
        let groups = &self.config.additional_security_groups;
        let distinct = groups.iter().filter(|group| !group.is_empty()).collect::<BTreeSet<_>>().len() == groups.len();
        require(distinct, "providerConfig.additionalSecurityGroups", "has one that is empty, or is there twice")?;
        let Capacities { capacity, virtual_capacity } = self.capacities();
        require(
            capacity.values().chain(virtual_capacity.values()).all(|amount| amount.millis() >= 0),
            "nodeTemplate",
            "has a negative amount",
        )?;
        let Some(policy) = self.policy() else { return Ok(()) };
        let problem = format!("{policy:?} is not among the profile's serverGroupPolicies: {policies:?}");
        require(policies.iter().any(|offered| offered == policy), "providerConfig.serverGroup.policy", &problem)?;
        require(policy != "affinity" || pool.zones.len() == 1, "zones", "the policy affinity allows only one")
    }

    /// Returns the policy of the pool's server group, if the pool asks for a group.
    pub fn policy(&self) -> Option<&str> {
        self.config.server_group.as_ref().map(|group| group.policy.as_str())
    }

    /// Returns the name of the pool's server group for this `policy`, which is the name that Gardener's extension uses.
    pub fn server_group_name(&self, prefix: &str, policy: &str) -> String {
        let digest = sha256(format!("pool={},policy={policy}", self.given.name));
        format!("{prefix}{}", &digest[..8])
    }

    /// Returns the hash that ends the names of the pool's classes. Another hash replaces every VM, so no release may
    /// change the formula.
    pub fn hash(&self) -> String {
        let pool = self.given;
        let mut inputs = match pool.node_agent_secret_name.as_deref().and_then(given) {
            Some(name) => vec![name.to_owned()],
            None => vec![
                self.image.name.clone(),
                self.image.version.clone(),
                pool.machine_type.clone(),
                self.volume_size.unwrap_or(0).to_string(),
                self.volume_type().unwrap_or_default().into(),
                sha256(&self.user_data),
            ],
        };
        if let Some(group) = given(&self.server_group) {
            inputs.push(group.into());
        }
        let labels = self.config.machine_labels.iter().filter(|label| label.trigger_rolling_on_update);
        let mut labels: Vec<String> = labels.map(|label| format!("{}={}", label.name, label.value)).collect();
        let mut groups = self.config.additional_security_groups.clone();
        labels.sort();
        groups.sort();
        sha256(inputs.iter().chain(&labels).chain(&groups).map(sha256).collect::<String>())[..5].into()
    }

    fn volume_type(&self) -> Option<&str> {
        self.given.volume.as_ref()?.r#type.as_deref().and_then(given)
    }

    /// Returns the root disk's size in GiB and its type. Zero and empty stand for the flavor's own disk.
    pub fn root_disk(&self) -> (u32, String) {
        let storage =
            self.machine_type.map(|kind| &kind.storage).filter(|storage| !["", "default"].contains(&&*storage.r#type));
        match (self.volume_type(), storage) {
            (None, Some(storage)) => {
                let size = self.volume_size.or_else(|| gibibytes(&storage.size.as_ref()?.to_string()));
                (size.unwrap_or(0), storage.r#type.clone())
            }
            (kind, _) => (self.volume_size.unwrap_or(0), kind.unwrap_or_default().into()),
        }
    }

    pub fn capacities(&self) -> Capacities {
        let of_type = |kind: &MachineType| {
            let resources = [("cpu", &kind.cpu), ("gpu", &kind.gpu), ("memory", &kind.memory)];
            let capacity = resources.into_iter().filter_map(|(name, amount)| Some((name.to_owned(), amount.clone()?)));
            Capacities { capacity: capacity.collect(), virtual_capacity: BTreeMap::new() }
        };
        let mut all = self.given.node_template.clone().or(self.machine_type.map(of_type)).unwrap_or_default();
        all.capacity.extend(self.config.node_template.capacity.clone());
        all.virtual_capacity.extend(self.config.node_template.virtual_capacity.clone());
        all
    }

    /// Returns the paths of the pool's settings that have no effect here.
    pub fn not_applied(&self) -> Vec<String> {
        let encrypted = self.given.volume.as_ref().is_some_and(|volume| volume.encrypted == Some(true));
        // Gardener puts the Kubernetes version and the kubelet's config into the user data itself.
        let standalone = self.given.node_agent_secret_name.is_none();
        let settings = [
            ("dataVolumes[].encrypted", self.given.data_volumes.iter().any(|volume| volume.encrypted == Some(true))),
            ("kubeletDataVolumeName", self.given.kubelet_data_volume_name.is_some()),
            ("volume.encrypted", encrypted),
            ("kubernetesVersion", standalone && self.given.kubernetes_version.is_some()),
            ("kubeletConfig", standalone && self.given.kubelet_config.is_some()),
        ];
        settings.iter().filter(|(_, set)| *set).map(|(name, _)| format!("{}.{name}", self.field)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use machinist::api::openstack::profile::CloudProfileConfig;
    use serde_json::{Value, json};

    use super::*;

    fn with_pool<T>(change: &Value, user_data: &str, look: impl Fn(Pool) -> T) -> Result<T, Invalid> {
        let mut pool = json!({
            "name": "p", "machineType": "small", "machineImage": {"name": "os", "version": "1"}, "zones": ["a"],
            "minimum": 1, "maximum": 1, "maxSurge": 1, "maxUnavailable": 0,
        });
        pool.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        let types = json!([{"name": "small"}, {"name": "fast", "storage": {"type": "ssd", "size": "40Gi"}}]);
        let context = serde_json::from_value(json!({"cloudProfile": {"spec": {"machineTypes": types}}})).unwrap();
        let profile =
            "{serverGroupPolicies: [affinity], machineImages: [{name: os, versions: [{version: '1', image: os-1}]}]}";
        let profile = CloudProfileConfig::decode("", Some(&serde_saphyr::from_str(profile).unwrap()))?;
        let remembered =
            ImageInUse { name: "os".into(), version: "0".into(), id: "old".into(), ..ImageInUse::default() };
        let pool = serde_json::from_value(pool).unwrap();
        let cluster = ClusterConfig { context: Arc::new(context), profile };
        Pool::read("pool".into(), &pool, user_data.into(), &cluster, "eu", &[remembered]).map(look)
    }

    fn hash(change: &Value) -> String {
        with_pool(change, "data", |pool| pool.hash()).unwrap()
    }

    /// The expected hashes were worked out with `sha256sum`, from the formula in the manual.
    #[test]
    fn the_hash_never_changes() {
        let labels = json!([{"name": "b", "value": "2", "triggerRollingOnUpdate": true}, {"name": "a", "value": "1"}]);
        let config = json!({"machineLabels": labels, "additionalSecurityGroups": ["y", "x"]});
        assert_eq!(hash(&json!({"nodeAgentSecretName": "agent"})), "9b6b6");
        assert_eq!(
            hash(&json!({"nodeAgentSecretName": "agent", "providerConfig": config, "machineType": "fast"})),
            "c5b7c"
        );
        assert_eq!(hash(&json!({"volume": {"size": "50Gi", "type": "ssd"}})), "e7c47");
    }

    #[test]
    fn only_what_needs_a_new_server_changes_the_hash() {
        let same = [json!({"maximum": 9}), json!({"labels": {"a": "b"}}), json!({"zones": ["a", "b"]})];
        assert!(same.iter().all(|change| hash(change) == hash(&json!({}))));
        let other = [
            json!({}),
            json!({"machineType": "fast"}),
            json!({"volume": {"size": "9Gi"}}),
            json!({"machineImage": {"name": "os", "version": "0"}}),
        ];
        let hashes: BTreeSet<_> =
            other.iter().map(hash).chain(with_pool(&json!({}), "more", |pool| pool.hash())).collect();
        assert_eq!(hashes.len(), 5);
    }

    #[test]
    fn the_root_disk_is_the_pools_or_the_machine_types() {
        for (change, size, kind) in [
            (json!({}), 0, ""),
            (json!({"volume": {"size": "50"}}), 50, ""),
            (json!({"volume": {"size": "50G"}}), 50, ""),
            (json!({"volume": {"size": "1Ti", "type": "hdd"}, "machineType": "fast"}), 1024, "hdd"),
            (json!({"volume": {"size": "1.5Gi"}, "machineType": "fast"}), 2, "ssd"),
            (json!({"machineType": "fast"}), 40, "ssd"),
        ] {
            assert_eq!(with_pool(&change, "", |pool| pool.root_disk()).unwrap(), (size, kind.into()));
        }
    }

    #[test]
    fn a_bad_pool_is_refused_by_its_field() {
        let group = |policy| json!({"serverGroup": {"policy": policy}});
        for (change, name) in [
            (json!({"machineType": "huge"}), "machineType"),
            (json!({"machineImage": {"name": "os", "version": "2"}}), "machineImage"),
            (json!({"architecture": "arm64"}), "machineImage"),
            (json!({"volume": {"size": "big"}}), "volume.size"),
            (json!({"providerConfig": {"nodeTemplate": {"capacty": {}}}}), "providerConfig.nodeTemplate.capacty"),
            (
                json!({"providerConfig": {"additionalSecurityGroups": ["a", "a"]}}),
                "providerConfig.additionalSecurityGroups",
            ),
            (json!({"nodeTemplate": {"capacity": {"cpu": -1}}}), "nodeTemplate"),
            (json!({"zones": []}), "zones"),
            (json!({"minimum": 2}), "minimum"),
            (json!({"maxSurge": "0%"}), "maxSurge"),
            (json!({"providerConfig": group("anti-affinity")}), "providerConfig.serverGroup.policy"),
            (json!({"providerConfig": group("affinity"), "zones": ["a", "b"]}), "zones"),
        ] {
            assert_eq!(with_pool(&change, "", |_| ()).unwrap_err().field, format!("pool.{name}"));
        }
    }
}
