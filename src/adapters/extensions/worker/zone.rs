//! Translates one pool in one zone into a Secret, a MachineClass and a MachineDeployment.

use engine::worker_pool::{Limits, Zone};
use itertools::Itertools;
use machinist::api::extensions::{CommonSpec, DeploymentRange, names};
use machinist::api::gardener::{
    ClassNodeTemplate, ClassRef, ClassSpec, DeploymentSpec, DeploymentStrategy, MachineSpec, NodeSpec, NodeTemplate,
    RollingUpdate, SecretRef, StrategyType, TemplateMeta,
};
use machinist::api::labels::{self, Labels, Selector};
use machinist::api::names::{MAX_SIZE, MIN_SIZE};
use machinist::api::openstack::class::{self, MachineProviderConfig, OWNERSHIP_TAGS, ServerSpec};
use machinist::api::openstack::infrastructure::{InfrastructureStatus, NODES, NODES_IPV6, PODS};
use machinist::api::openstack::{Typed, given};
use machinist::api::{IntOrPercent, Invalid};
use machinist::cluster::kinds::SecretData;

use super::pool::Pool;
use crate::adapters::extensions::objects::{MetadataEdits, MetadataEntries};

/// What all of a Worker's pools have in common.
pub struct Shared<'a> {
    /// The cluster's technical ID, which the names of the deployments begin with.
    pub cluster: &'a str,
    pub namespace: &'a str,
    pub common: &'a CommonSpec,
    pub keystone: &'a [(&'a str, &'a str)],
    pub infrastructure: &'a InfrastructureStatus,
    pub pod_ranges: Vec<String>,
    pub hibernated: bool,
}

/// The desired objects of one pool in one zone.
pub struct ZonePlan<'a> {
    /// The name of the deployment.
    pub name: String,
    /// The name of the class, and also of the class's Secret.
    pub class_name: String,
    pub zone: &'a str,
    pub pool: &'a Pool<'a>,
    shared: &'a Shared<'a>,
    place: Zone,
    limits: Limits,
}

impl<'a> ZonePlan<'a> {
    /// Returns a plan for each of the pool's zones.
    pub fn all(pool: &'a Pool<'a>, shared: &'a Shared<'a>) -> Result<Vec<Self>, Invalid> {
        let of = engine::count(pool.given.zones.iter());
        (0..).zip(&pool.given.zones).map(|(index, zone)| Self::new(pool, shared, zone, Zone { index, of })).collect()
    }

    fn new(pool: &'a Pool<'a>, shared: &'a Shared<'a>, zone: &'a str, place: Zone) -> Result<Self, Invalid> {
        let name = format!("{}-{}-z{}", shared.cluster, pool.given.name, place.index + 1);
        if !labels::is_value(&name) || !labels::is_domain(&name) {
            let problem = format!("the deployment's name, {name}, must be at most 63 of a-z, 0-9 and '-'");
            return Err(Invalid::new(format!("{}.name", pool.field), problem));
        }
        if shared.infrastructure.networks.id.is_empty() {
            return Err(Invalid::new("the InfrastructureStatus", "has no networks.id"));
        }
        let class_name = format!("{name}-{}", pool.hash());
        let plan = Self { name, class_name, zone, pool, shared, place, limits: pool.limits.within(place) };
        plan.node_template().validate(&format!("{}: nodeTemplate", pool.field))?;
        Ok(plan)
    }

    /// Whether the class of this name is the deployment's, under the present hash or an earlier one.
    pub fn has_class(&self, class: &str) -> bool {
        class.rsplit_once('-').is_some_and(|(deployment, _hash)| deployment == self.name)
    }

    /// Returns the deployment's entry in the Worker's status.
    pub fn range(&self) -> DeploymentRange {
        let preserved = self
            .pool
            .given
            .machine_controller_manager
            .as_ref()
            .and_then(|settings| settings.auto_preserve_failed_machine_max);
        DeploymentRange {
            name: self.name.clone(),
            minimum: self.limits.minimum,
            maximum: self.limits.maximum,
            priority: self.pool.given.priority,
            auto_preserve_failed_machine_max: preserved.map(|total| self.place.share(total)),
        }
    }

    /// Returns the data of the class's Secret. It includes the profile's Keystone settings, since the driver reads only
    /// Secrets. Where the credentials have the same key, the driver prefers theirs.
    pub fn secret(&self) -> SecretData {
        let keystone = self.shared.keystone.iter().map(|&(key, value)| (key.into(), value.into()));
        keystone.chain([("userData".into(), self.pool.user_data.clone())]).collect()
    }

    pub fn class_metadata(&self) -> MetadataEdits {
        MetadataEdits { labels: self.class_labels(), annotations: self.class_annotations() }
    }

    fn class_labels(&self) -> MetadataEntries {
        let image = &self.pool.image;
        let value = |text: &str| Some(text.replace('+', "_")).filter(|value| labels::is_value(value));
        let labels = [
            (names::PURPOSE, names::FOR_CLASS),
            ("operatingSystemName", &image.name),
            ("operatingSystemVersion", &image.version),
        ];
        labels.map(|(key, text)| (key.into(), value(text))).into()
    }

    fn class_annotations(&self) -> MetadataEntries {
        let group = self.shared.infrastructure.nodes_security_group();
        [(class::SECURITY_GROUP_ID.into(), group.and_then(|group| given(&group.id)).map(String::from))].into()
    }

    pub fn class(&self) -> ClassSpec {
        let Self { pool, shared, .. } = self;
        let secret =
            |(namespace, name): (&str, &str)| SecretRef { name: Some(name.into()), namespace: Some(namespace.into()) };
        let capacities = pool.capacities();
        let node_template = if capacities.capacity.is_empty() {
            None
        } else {
            Some(ClassNodeTemplate {
                capacity: capacities.capacity,
                virtual_capacity: Some(capacities.virtual_capacity).filter(|resources| !resources.is_empty()),
                instance_type: pool.given.machine_type.clone(),
                region: shared.common.region.clone(),
                zone: self.zone.into(),
                architecture: Some(pool.image.architecture().into()),
            })
        };
        ClassSpec {
            provider: Some(class::PROVIDER.into()),
            provider_spec: Some(MachineProviderConfig { spec: self.server() }.encode().0),
            secret_ref: Some(secret((shared.namespace, &self.class_name))),
            credentials_secret_ref: shared.common.secret_ref.resolve(shared.namespace).map(secret),
            node_template,
        }
    }

    fn server(&self) -> ServerSpec {
        let Self { pool, shared: Shared { infrastructure, cluster, .. }, .. } = self;
        let as_key = |name: &str| name.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_:. ".contains(c), "-");
        let labels =
            pool.given.labels.iter().chain(pool.config.machine_labels.iter().map(|label| (&label.name, &label.value)));
        let ownership = [format!("{}{cluster}", OWNERSHIP_TAGS[0]), format!("{}node", OWNERSHIP_TAGS[1])];
        let nodes_group = infrastructure.nodes_security_group().map(|group| group.name.clone());
        let (root_disk_size, root_disk_type) = pool.root_disk();
        let subnets = [NODES, NODES_IPV6].into_iter().filter_map(|purpose| infrastructure.subnet(purpose));
        let pod_ranges = self.shared.pod_ranges.iter().cloned().chain(infrastructure.range(PODS).map(String::from));
        ServerSpec {
            region: self.shared.common.region.clone(),
            availability_zone: self.zone.into(),
            flavor_name: pool.given.machine_type.clone(),
            key_name: infrastructure.node.key_name.clone(),
            image_id: pool.image.id.clone(),
            image_name: if pool.image.id.is_empty() { pool.image.image.clone() } else { String::new() },
            security_groups: nodes_group.into_iter().chain(pool.config.additional_security_groups.clone()).collect(),
            tags: labels
                .map(|(key, value)| (as_key(key), value.clone()))
                .chain(ownership.map(|key| (key, "1".into())))
                .collect(),
            network_id: infrastructure.networks.id.clone(),
            subnet_ids: subnets.map(|subnet| subnet.id.clone()).collect(),
            pod_network_cidrs: pod_ranges.unique().collect(),
            data_volumes: pool.data_volumes.clone(),
            root_disk_size,
            root_disk_type,
            server_group_id: pool.server_group.clone(),
            ..ServerSpec::default()
        }
    }

    pub fn deployment_metadata(&self) -> MetadataEdits {
        let labels = [(names::POOL.into(), Some(self.pool.given.name.clone()))].into();
        MetadataEdits { labels, annotations: self.deployment_annotations() }
    }

    fn deployment_annotations(&self) -> MetadataEntries {
        let settings = self.pool.given.cluster_autoscaler.clone().unwrap_or_default();
        let tuning = [
            ("scale-down-utilization-threshold", settings.scale_down_utilization_threshold),
            ("scale-down-gpu-utilization-threshold", settings.scale_down_gpu_utilization_threshold),
            ("scale-down-unneeded-time", settings.scale_down_unneeded_time),
            ("scale-down-unready-time", settings.scale_down_unready_time),
            ("max-node-provision-time", settings.max_node_provision_time),
        ];
        // A hibernated pool has the bounds zero, or an autoscaler would wake it.
        let sizes = [(MIN_SIZE, self.limits.minimum), (MAX_SIZE, self.limits.maximum)];
        let sizes =
            sizes.map(|(key, size)| (key.into(), Some(if self.shared.hibernated { 0 } else { size }.to_string())));
        tuning
            .map(|(key, value)| (format!("autoscaler.gardener.cloud/{key}"), value))
            .into_iter()
            .chain(sizes)
            .collect()
    }

    /// Returns the deployment's spec. The fields that the Worker does not set, such as a pause or the template's
    /// annotations, keep their `existing` values.
    pub fn deployment(&self, existing: Option<&DeploymentSpec>) -> DeploymentSpec {
        let mut spec = existing.cloned().unwrap_or_default();
        let own = Labels::from([("name".into(), self.name.clone())]);
        spec.replicas = Some(self.limits.replicas(spec.replicas.unwrap_or(0), self.shared.hibernated));
        spec.template.metadata.labels.extend(own.clone());
        spec.selector = Selector { match_labels: own, ..spec.selector };
        spec.min_ready_seconds = Some(0);
        spec.revision_history_limit = Some(0);
        spec.auto_preserve_failed_machine_max = self.range().auto_preserve_failed_machine_max;
        spec.strategy = Some(DeploymentStrategy {
            r#type: Some(StrategyType::RollingUpdate),
            rolling_update: Some(RollingUpdate {
                max_surge: Some(IntOrPercent(self.limits.surge)),
                max_unavailable: Some(IntOrPercent(self.limits.unavailable)),
            }),
            in_place_update: None,
        });
        let settings = self.pool.given.machine_controller_manager.clone().unwrap_or_default();
        let class = spec.template.spec.class.take().unwrap_or_default();
        spec.template.spec = MachineSpec {
            class: Some(ClassRef { kind: Some("MachineClass".into()), name: Some(self.class_name.clone()), ..class }),
            provider_id: None,
            node_template: Some(self.node_template()),
            creation_timeout: settings.machine_creation_timeout,
            drain_timeout: settings.machine_drain_timeout,
            max_evict_retries: settings.max_evict_retries,
            health_timeout: settings.machine_health_timeout,
            disable_health_timeout: settings.disable_health_timeout,
            node_conditions: settings.node_conditions.map(|conditions| conditions.join(",")),
            in_place_update_timeout: settings.in_place_update_timeout,
            machine_preserve_timeout: settings.machine_preserve_timeout,
        };
        spec
    }

    fn node_template(&self) -> NodeTemplate {
        let pool = self.pool.given;
        let zones = [names::CINDER_ZONE, names::MANILA_ZONE].map(|key| (key.into(), self.zone.into()));
        let labels = pool.labels.clone().into_iter().chain(zones).collect();
        NodeTemplate {
            metadata: Some(TemplateMeta { labels, annotations: pool.annotations.clone(), finalizers: Vec::new() }),
            spec: Some(NodeSpec { taints: pool.taints.clone(), ..NodeSpec::default() }),
        }
    }
}
