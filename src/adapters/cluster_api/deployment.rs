//! A MachineDeployment's spec, and what it writes on its sets.

use std::time::Duration;

use engine::Reason;
use engine::autoscale::ErrorInfo;
use engine::autoscale::template::NodeTemplate;
use engine::lifecycle::Trouble;
use engine::rollout::naming;
use engine::time::after;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::cluster_api::{
    self as wire, Condition, CrdSchema, MachineSpec, Metadata, Propagation, Template, names,
};
use machinist::api::labels::{Selector, ZONE};
use machinist::api::names::MAX_SIZE;
use machinist::api::state::PoolState;
use machinist::api::{Invalid, gardener, names as own};
use machinist::cluster::{Error, Key};
use serde_json::{Value, json};

use super::conditions::INFRASTRUCTURE_READY;
use super::metadata::ManagedMetadata;
use super::templates::{self, ResolvedTemplates};
use super::{CapiDeployment, CapiMachine, CapiSet, DEPLOYMENT_KIND, conditions, deployment_status};
use crate::fleet::deployment::{
    Deployment, DeploymentReport, DeploymentSpec, DeploymentStatus, MachineSet, Scalable, SetRole, SetUpdate,
    TemplateSummary,
};
use crate::fleet::machine::Machine;
use crate::fleet::{Connection, Object, StatusUpdate, Suspension};

impl CapiDeployment {
    fn readable_spec(&self) -> Result<&wire::DeploymentSpec, Invalid> {
        self.wire.spec.as_ref().map_err(Clone::clone)
    }

    fn cluster(&self, spec: &wire::DeploymentSpec) -> Key {
        self.key().sibling(&spec.cluster_name)
    }

    fn cluster_key(&self) -> Option<Key> {
        Some(self.cluster(self.wire.spec.as_ref().ok()?))
    }

    /// Returns the spec with what upstream's webhook would have filled in, as far as other programs read that.
    fn defaulted_spec(&self) -> Result<wire::DeploymentSpec, Invalid> {
        let mut spec = self.readable_spec()?.clone();
        let name_label = (names::DEPLOYMENT_NAME, self.name());
        spec.template.complete(&mut spec.selector, &spec.cluster_name, name_label, self.annotation(MAX_SIZE).is_some());
        spec.template.ensure_usable(&spec.selector, name_label, &self.key().namespace)?;
        spec.history_limit(&self.annotations).and(spec.progress_deadline(&self.annotations))?;
        // After a hand-back, upstream's controller would fail on a deployment that lacks these.
        if self.api.schema() == CrdSchema::V1beta2 {
            spec.rollout.get_or_insert_default().strategy = Some(self.readable_spec()?.rollout_strategy());
            spec.template.spec.version = spec.template.spec.full_version();
        }
        Ok(spec)
    }

    /// Without a Cluster, the machines of a class's driver join the manager's target cluster.
    fn joins_target(&self, spec: &wire::DeploymentSpec) -> bool {
        spec.template.spec.infrastructure_ref.is_ours() && self.api.clusters.get(&self.cluster(spec)).is_none()
    }

    fn class_of(&self, machine: &MachineSpec) -> Option<Key> {
        Some(self.key().sibling(self.api.own_template(self.key(), machine)?.class_name()))
    }

    /// Makes a set's `spec` and `metadata` what the `update` says.
    fn update_set(
        &self,
        own: &wire::DeploymentSpec,
        update: &SetUpdate,
        spec: &mut wire::SetSpec,
        metadata: &mut ManagedMetadata,
    ) {
        if update.role != SetRole::Empty {
            // Old sets get the timeouts too, since a drain that is stuck is most often an old machine's.
            spec.template.spec.follow_timeouts(&own.template.spec);
            if spec.deletion_order() != own.deletion_order() {
                (spec.deletion, spec.delete_policy) = (own.deletion, own.v1beta1_rolling_update().delete_policy);
            }
        }
        match update.role {
            SetRole::Current { .. } => {
                let hash_label = spec.template.metadata.labels.remove_entry(names::TEMPLATE_HASH);
                spec.template.metadata = own.template.metadata.clone();
                spec.template.metadata.labels.extend(hash_label.clone());
                spec.template.metadata.labels.insert(names::DEPLOYMENT_NAME.into(), names::label_value(self.name()));
                spec.selector = own.selector.clone();
                spec.selector.match_labels.extend(hash_label);
                spec.template.spec.follow(&own.template.spec);
                spec.min_ready_seconds = own.min_ready_seconds;
                spec.machine_naming.clone_from(&own.machine_naming);
                spec.machine_naming_strategy.clone_from(&own.machine_naming_strategy);

                let mut annotations = self.annotations.clone();
                annotations.retain(|key, _| names::is_inherited(key));
                metadata.receive(&Metadata { labels: spec.template.metadata.labels.clone(), annotations });
                metadata.annotate(names::DISABLE_CREATE, None);
            }
            SetRole::Replaced => {
                metadata.annotate(names::DISABLE_CREATE, own.strategy().closes_old_sets().then(|| "true".into()));
            }
            SetRole::Old | SetRole::Empty => {}
        }
        spec.replicas = update.replicas.or(spec.replicas);
        DEPLOYMENT_KIND.annotations.write(update, &mut metadata.entries.annotations);
    }
}

impl Object for CapiDeployment {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        self.api.suspension(self, self.cluster_key().as_ref())
    }

    fn paused_status_patch(&self, now: Timestamp) -> Option<Value> {
        let stored = &self.wire.status.conditions;
        let reason = self.api.why_paused(self, self.cluster_key().as_ref())?;
        let stopped = deployment_status::with_deadline_stopped(stored, now);
        let paused = conditions::paused(&stopped, self, self.api.schema(), reason);
        (paused != *stored).then(|| json!({"conditions": paused}))
    }

    fn last_rival_write(&self) -> Option<Timestamp> {
        self.writers.cluster_api_status
    }
}

impl Scalable for CapiDeployment {
    fn state(&self) -> &PoolState {
        &self.wire.state
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.wire.spec.as_ref().ok()?.selector)
    }

    fn replicas(&self) -> Option<u32> {
        self.wire.spec.as_ref().ok()?.replicas
    }

    fn default_replicas(&self, formerly: Option<u32>) -> Result<u32, Invalid> {
        wire::default_replicas(&self.annotations, formerly)
    }

    fn defaults_patch(&self) -> Result<Option<Value>, Invalid> {
        let spec = self.defaulted_spec()?;
        let before = ManagedMetadata::of(self);
        let mut metadata = before.clone();
        metadata.label_with_cluster(&spec.cluster_name);
        metadata.own_by_cluster(self.api.cluster_as_owner(&self.cluster(&spec)));
        metadata.add_finalizer(names::DEPLOYMENT_FINALIZER);
        Ok(metadata.patch_with_spec(&before, self.readable_spec()?, &spec))
    }

    fn template_identity(&self) -> Option<String> {
        Some(self.wire.spec.as_ref().ok()?.template.spec.identity())
    }

    fn template(&self) -> Value {
        json!(self.defaulted_spec().ok().map(|spec| spec.template))
    }
}

#[async_trait::async_trait]
impl Deployment for CapiDeployment {
    fn spec(&self) -> Result<DeploymentSpec, &Invalid> {
        let spec = self.wire.spec.as_ref()?;

        Ok(DeploymentSpec {
            strategy: spec.strategy(),
            paused: spec.is_paused(),
            class: self.class_of(&spec.template.spec),
            history_limit: spec.history_limit(&self.annotations).ok(),
            progress_deadline: spec.progress_deadline(&self.annotations).ok(),
            rollout_after: spec.rollout_after(),
            rollback_to: None,
            rolls_on_class_edit: false,
            max_remediations: spec.max_in_flight(),
        })
    }

    fn status(&self) -> DeploymentStatus {
        deployment_status::read(self)
    }

    fn connection(&self) -> Connection {
        match &self.wire.spec {
            Ok(spec) => self.api.connection(&self.cluster(spec), self.joins_target(spec)),
            Err(_) => Connection::NoCluster,
        }
    }

    async fn check_template(&self, is_beginning: bool) -> Result<(), Trouble> {
        let spec = self.readable_spec()?;
        let templates = ResolvedTemplates::get(&self.api, &self.cluster(spec), &spec.template.spec).await?;
        if is_beginning {
            let metadata = ManagedMetadata { entries: spec.template.metadata.clone(), ..ManagedMetadata::default() };
            for (template, _) in templates.externals() {
                template.dry_run(&self.api, self.name(), &metadata).await?;
            }
        }
        Ok(())
    }

    fn validate_template(&self, template: &Value) -> Result<(), Trouble> {
        let Ok(Template { spec, .. }) = machinist::api::read("", template) else { return Ok(()) };
        match self.class_of(&spec) {
            Some(class) => self.api.context.classes.validate(&class),
            None if spec.infrastructure_ref.is_ours() => {
                let message =
                    format!("MachineTemplate {} does not exist, or names no class", spec.infrastructure_ref.name);
                Err(Trouble::new(Reason::ReferenceNotFound, message))
            }
            None => Ok(()),
        }
    }

    async fn create_set(&self, update: &SetUpdate, now: Timestamp) -> Result<(), Error> {
        let own = self.readable_spec()?;
        let restart = own.rollout_after().filter(|time| *time <= now).map(|time| time.to_string());
        let identity = own.template.spec.identity() + restart.as_deref().unwrap_or_default();
        // If we have made this set already and the cache does not show it yet, the same name is chosen and conflicts.
        let hashes = (0..u32::MAX).map(|collisions| naming::template_hash(&identity, collisions));
        let mut candidates = hashes.map(|hash| (hash, self.key().sibling(&naming::set_name(self.name(), hash))));
        let Some((hash, key)) = candidates.find(|(_, key)| self.api.sets.get(key).is_none()) else { return Ok(()) };

        let mut spec = wire::SetSpec {
            cluster_name: own.cluster_name.clone(),
            template: own.template.clone(),
            ..wire::SetSpec::default()
        };
        let suffix = key.name.rsplit('-').next().unwrap_or_default();
        spec.template.metadata.labels.insert(names::TEMPLATE_HASH.into(), format!("{hash}-{suffix}"));
        let mut metadata = ManagedMetadata::for_child(self, &own.template.metadata);
        metadata.add_finalizer(names::SET_FINALIZER);
        metadata.annotate(own::ROLLOUT_AFTER, restart);
        self.update_set(own, update, &mut spec, &mut metadata);
        let metadata = metadata.into_object_meta(&key.namespace, &key.name);
        self.api.sets.create_in_spoken_version(&wire::MachineSet { metadata, spec, status: None }).await?;
        let message = format!("Created machine set {} with {} replicas", key.name, update.replicas.unwrap_or(0));
        self.api.context.events.normal(self, "SuccessfulCreate", &message);
        Ok(())
    }

    fn set_patch(&self, set: &dyn MachineSet, update: &SetUpdate) -> Option<Value> {
        let old_spec = CapiSet::from_model(set).wire.spec.as_ref().ok()?;
        let before = ManagedMetadata::of(set);
        let mut spec = old_spec.clone();
        let mut metadata = before.clone();
        self.update_set(self.wire.spec.as_ref().ok()?, update, &mut spec, &mut metadata);
        metadata.patch_with_spec(&before, old_spec, &spec)
    }

    fn status_update(&self, report: &DeploymentReport, _: Timestamp) -> StatusUpdate {
        deployment_status::update(self, report)
    }

    fn restart_patch(&self, now: Timestamp) -> Value {
        // A set that was made within the second of the restart would pass for a new one.
        let sets = self.api.sets.find(&self.children());
        let newest = sets.iter().map(|set| set.created.max(set.state.rollout_after.unwrap_or_default())).max();
        let restart = now.max(after(newest.unwrap_or_default(), Duration::from_secs(1)));
        let restart = format!("{restart:.0}");
        if self.api.schema().has_v1beta2() {
            json!({"spec": {"rollout": {"after": restart}}})
        } else {
            json!({"spec": {"rolloutAfter": restart}})
        }
    }

    fn read_template(&self, template: &Value) -> Option<TemplateSummary> {
        let Template { spec, .. } = machinist::api::read("", template).ok()?;
        Some(TemplateSummary {
            identity: spec.identity(),
            class: self.class_of(&spec),
            zone: spec.zone().map(Into::into),
        })
    }

    fn node_group_name(&self) -> Option<String> {
        Some(format!("MachineDeployment/{}", self.key()))
    }

    fn joins(&self, cluster_uid: Option<&str>) -> bool {
        let Ok(spec) = &self.wire.spec else { return false };
        let cluster = self.cluster(spec);
        let is_target = |identity: String| cluster_uid == Some(&identity);
        self.joins_target(spec)
            || self.api.workload_clusters.identity(&cluster).is_some_and(is_target)
            || (self.api.context.control.is_read_only() && self.api.has_node_in_target(&cluster))
    }

    fn why_not_scalable(&self) -> Option<&'static str> {
        let has_paused_set =
            || self.api.sets.find(&self.children()).iter().any(|set| set.annotation(names::PAUSED).is_some());
        (self.api.why_paused(self, self.cluster_key().as_ref()).is_some() || has_paused_set())
            .then_some("it, or a set of it, is paused")
    }

    fn node_template(&self) -> NodeTemplate {
        let Ok(wire::DeploymentSpec { template, .. }) = &self.wire.spec else { return NodeTemplate::default() };
        let node = self.api.own_template(self.key(), &template.spec).and_then(|own| own.node_template);
        let mut node = node.as_ref().map(gardener::NodeTemplate::settings).unwrap_or_default();
        node.labels.extend(template.metadata.labels.clone().into_iter().filter(|(key, _)| names::is_node_label(key)));
        node.labels.extend(template.spec.zone().map(|zone| (ZONE.into(), zone.into())));
        let kept = template.spec.taints().iter().filter(|taint| taint.propagation == Propagation::Always);
        node.taints.extend(kept.map(wire::Taint::read));
        NodeTemplate { labels: node.labels, taints: node.taints, ..NodeTemplate::default() }
    }

    async fn provider_node_template(&self) -> Result<NodeTemplate, Error> {
        let reference = self.wire.spec.as_ref().ok().map(|spec| &spec.template.spec.infrastructure_ref);
        let Some(reference) = reference.filter(|reference| !reference.is_ours()) else {
            return Ok(NodeTemplate::default());
        };
        let template = self.api.externals.get(&self.key().namespace, reference).await?;
        Ok(template.as_ref().map(templates::reported_node).unwrap_or_default())
    }

    fn dismissed(&self) -> Vec<&str> {
        self.listed_annotation(own::DISMISSED).collect()
    }

    fn dismissal(&self, machines: &[&str], _: Timestamp) -> (&'static str, String) {
        (own::DISMISSED, self.dismissed().iter().chain(machines).join(","))
    }

    fn scale_up_error(&self, machine: &dyn Machine) -> Option<ErrorInfo> {
        let status = &CapiMachine::from_model(machine).wire.status;
        let infrastructure = status.conditions.get(INFRASTRUCTURE_READY).map(Condition::reason_and_message);
        let shortage = infrastructure.filter(|(reason, _)| Reason::stored(reason) == Reason::OutOfCapacity);
        let (reason, message) = status.terminal_failure().or(shortage)?;
        let message = if message.is_empty() { reason } else { message };
        Some(ErrorInfo::new("ProvisioningFailed", message))
    }
}
