//! A MachineDeployment's spec, and what it writes on its sets.

use std::time::Duration;

use engine::autoscale::ErrorInfo;
use engine::autoscale::template::NodeTemplate;
use engine::lifecycle::Trouble;
use engine::rollout::{Portion, Strategy, naming};
use itertools::Itertools;
use jiff::Timestamp;
use kube::api::ObjectMeta;
use machinist::api::autoscaler::Sizes;
use machinist::api::cluster_api::default_replicas;
use machinist::api::gardener::{self as wire, Outcome, names};
use machinist::api::labels::{Labels, RESTARTED_AT, Selector};
use machinist::api::state::PoolState;
use machinist::api::{Invalid, names as own};
use machinist::cluster::{Error, patch};
use serde_json::{Value, json};

use super::{DEPLOYMENT_KIND, GardenerDeployment, GardenerMachine, GardenerSet, deployment_status, scaler, set};
use crate::fleet::deployment::{
    Deployment, DeploymentReport, DeploymentSpec, DeploymentStatus, MachineSet, Scalable, SetRole, SetUpdate,
    TemplateSummary,
};
use crate::fleet::machine::Machine;
use crate::fleet::{Connection, Object, StatusUpdate};

impl Object for GardenerDeployment {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }
}

impl Scalable for GardenerDeployment {
    fn state(&self) -> &PoolState {
        &self.wire.state
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.wire.spec.as_ref().ok()?.selector)
    }

    fn replicas(&self) -> Option<u32> {
        self.wire.spec.as_ref().ok()?.replicas.or_else(|| self.omission_means_zero().then_some(0))
    }

    fn default_replicas(&self, formerly: Option<u32>) -> Result<u32, Invalid> {
        default_replicas(&self.annotations, formerly)
    }

    fn defaults_patch(&self) -> Result<Option<Value>, Invalid> {
        self.wire.spec.as_ref().map_err(Clone::clone)?;
        Ok(patch::finalizer(&self.finalizers, names::FINALIZER, true))
    }

    fn template_identity(&self) -> Option<String> {
        Some(self.wire.spec.as_ref().ok()?.template.identity())
    }

    fn template(&self) -> Value {
        json!(self.wire.spec.as_ref().ok().map(|spec| &spec.template))
    }
}

#[async_trait::async_trait]
impl Deployment for GardenerDeployment {
    fn spec(&self) -> Result<DeploymentSpec, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        Ok(DeploymentSpec {
            strategy: spec.strategy(),
            paused: spec.is_paused(),
            class: Some(self.key().sibling(spec.template.spec.class_name())),
            history_limit: spec.revision_history_limit,
            progress_deadline: spec.progress_deadline_seconds.map(|seconds| Duration::from_secs(seconds.into())),
            rollout_after: None,
            rollback_to: spec.rollback_to.map(|rollback| rollback.revision.unwrap_or(0)),
            rolls_on_class_edit: self.is_marked(own::ROLL_ON_CLASS_EDIT),
            max_remediations: Portion::Count(1),
        })
    }

    fn status(&self) -> DeploymentStatus {
        deployment_status::read(&self.wire)
    }

    fn connection(&self) -> Connection {
        self.api.context.connection()
    }

    fn is_protected(&self) -> bool {
        self.is_marked(own::PROTECT)
    }

    async fn check_template(&self, _: bool) -> Result<(), Trouble> {
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        self.api.context.classes.check(&self.key().sibling(spec.template.spec.class_name())).await
    }

    fn validate_template(&self, template: &Value) -> Result<(), Trouble> {
        let class = self.read_template(template).and_then(|template| template.class);
        class.map_or(Ok(()), |class| self.api.context.classes.validate(&class))
    }

    async fn prepare(&self, now: Timestamp) -> Result<(), Error> {
        scaler::mark_listed_machines(self, now).await?;
        self.mirror_frozen_sets().await
    }

    async fn create_set(&self, update: &SetUpdate, _: Timestamp) -> Result<(), Error> {
        let spec = self.wire.spec.as_ref().map_err(Clone::clone)?;
        let collisions = self.wire.status.collision_count.unwrap_or(0);
        let hash = naming::template_hash(&spec.template.identity(), collisions);
        let key = self.key().sibling(&naming::set_name(self.name(), hash));
        // A set that has this name already must have another template, or it would be the current one.
        if self.api.sets.get(&key).is_some() {
            let status = json!({"collisionCount": collisions.saturating_add(1)});
            self.api.deployments.amend_status(&self.wire, Some(status)).await?;
            return Err(Error::conflict(&format!("create MachineSet {key}"), "the name is taken"));
        }

        let mut set = WrittenSet::default();
        set.spec.selector = spec.selector.clone();
        set.spec.selector.match_labels.insert(names::TEMPLATE_HASH.into(), hash.to_string());
        set.spec.template = spec.template.clone();
        set.spec.template.metadata.labels.insert(names::TEMPLATE_HASH.into(), hash.to_string());
        set.labels = set.spec.template.metadata.labels.clone();
        set.update(spec, &self.annotations, update);
        let metadata = ObjectMeta {
            name: Some(key.name.to_string()),
            namespace: Some(key.namespace.to_string()),
            labels: Some(set.labels),
            annotations: Some(set.annotations),
            finalizers: Some(vec![names::FINALIZER.into()]),
            owner_references: Some(vec![self.as_controller()]),
            ..ObjectMeta::default()
        };
        self.api.sets.create(&wire::MachineSet { metadata, spec: set.spec, status: None }).await?;
        DEPLOYMENT_KIND.announce_size(&self.api.context.events, self, &key.name, 0, update.replicas.unwrap_or(0));
        Ok(())
    }

    fn set_patch(&self, set: &dyn MachineSet, update: &SetUpdate) -> Option<Value> {
        let spec = GardenerSet::from_model(set).wire.spec.clone().ok()?;
        let mut written = WrittenSet { labels: set.labels.clone(), annotations: set.annotations.clone(), spec };
        let before = written.json();
        written.update(self.wire.spec.as_ref().ok()?, &self.annotations, update);
        patch::between(&before, &written.json())
    }

    fn rollback_patch(&self, to: Option<&dyn MachineSet>) -> Option<Value> {
        let before = self.wire.spec.as_ref().ok()?;
        let mut after = wire::DeploymentSpec { rollback_to: None, ..before.clone() };
        let mut annotations = Labels::new();
        if let Some(set) = to {
            after.template = set::deployment_template(GardenerSet::from_model(set).wire.spec.as_ref().ok()?);
            annotations.extend(inherited(&set.annotations));
        }
        Some(json!({"metadata": {"annotations": annotations}, "spec": patch::between(before, &after)}))
    }

    fn status_update(&self, report: &DeploymentReport, now: Timestamp) -> StatusUpdate {
        deployment_status::update(&self.wire, report, now)
    }

    fn restart_patch(&self, now: Timestamp) -> Value {
        json!({"spec": {"template": {"metadata": {"annotations": {RESTARTED_AT: now}}}}})
    }

    fn read_template(&self, template: &Value) -> Option<TemplateSummary> {
        let template: wire::MachineTemplate = machinist::api::read("", template).ok()?;
        let class = self.key().sibling(template.spec.class_name());
        Some(TemplateSummary { identity: template.identity(), class: Some(class), zone: None })
    }

    fn why_not_scalable(&self) -> Option<&'static str> {
        self.labels.contains_key(names::FREEZE).then_some("it is frozen")
    }

    fn node_template(&self) -> NodeTemplate {
        let template = self.wire.spec.as_ref().ok().and_then(|spec| spec.template.spec.node_template.as_ref());
        let node = template.map(wire::NodeTemplate::settings).unwrap_or_default();
        NodeTemplate { labels: node.labels, taints: node.taints, ..NodeTemplate::default() }
    }

    fn dismissed(&self) -> Vec<&str> {
        scaler::listed_machines(self).collect()
    }

    fn dismissal(&self, machines: &[&str], now: Timestamp) -> (&'static str, String) {
        let listed = self.annotation(names::TRIGGER_DELETION).map(String::from);
        let added = machines.iter().map(|machine| format!("{machine}~{now:.0}"));
        (names::TRIGGER_DELETION, listed.into_iter().chain(added).join(","))
    }

    fn scale_up_error(&self, machine: &dyn Machine) -> Option<ErrorInfo> {
        let last = GardenerMachine::from_model(machine).wire.status.last_operation.as_ref()?;
        let is_out_of_capacity = last.is(Outcome::Failed) && last.error_code.as_deref() == Some(names::EXHAUSTED);
        is_out_of_capacity.then(|| ErrorInfo::new(names::EXHAUSTED, last.description.as_deref().unwrap_or_default()))
    }
}

impl GardenerDeployment {
    /// Whether a spec without `replicas` asks for zero machines, as opposed to the size that the deployment had.
    fn omission_means_zero(&self) -> bool {
        let has_minimum =
            || Sizes::annotated(&self.annotations).map_or(true, |sizes| sizes.is_some_and(|sizes| sizes.min > 0));
        if self.api.context.settings.autoscaler.is_some() && has_minimum() {
            return false;
        }
        self.api.omissions.means_zero(self)
            || DEPLOYMENT_KIND.annotations.former_replicas(&self.api.sets_of(self)).unwrap_or(0) == 0
    }

    /// A deployment has the freeze label exactly while one of its sets does, and passes a request to thaw on to them.
    async fn mirror_frozen_sets(&self) -> Result<(), Error> {
        let api = &self.api;
        let Some(deployment) = api.deployments.get(self.key()) else { return Ok(()) };
        let mut frozen = api.sets.find(&deployment.children());
        frozen.retain(|set| set::is_frozen_and_stays_so(set));
        if deployment.annotation(names::UNFREEZE).is_some() {
            for set in frozen.drain(..) {
                api.sets.annotate(&set, names::UNFREEZE, Some("True")).await?;
            }
        }
        api.deployments.amend(&deployment, set::freeze_patch(&deployment, !frozen.is_empty())).await.map(drop)
    }
}

/// The parts of a set that its deployment writes.
#[derive(Default)]
struct WrittenSet {
    labels: Labels,
    annotations: Labels,
    spec: wire::SetSpec,
}

impl WrittenSet {
    fn update(&mut self, deployment: &wire::DeploymentSpec, deployment_annotations: &Labels, update: &SetUpdate) {
        match update.role {
            SetRole::Current { .. } => {
                self.spec.template.spec = deployment.template.spec.clone();
                self.spec.min_ready_seconds = deployment.min_ready_seconds;
                self.spec.auto_preserve_failed_machine_max = deployment.auto_preserve_failed_machine_max;
                self.annotations.extend(inherited(deployment_annotations));
                self.mark_as_replaced(None);
            }
            SetRole::Replaced => self.mark_as_replaced(Some(deployment.strategy())),
            SetRole::Old | SetRole::Empty => {}
        }
        self.spec.replicas = update.replicas.or(self.spec.replicas);
        DEPLOYMENT_KIND.annotations.write(update, &mut self.annotations);
    }

    /// Says by which strategy, if by any, the set's machines are being replaced. Their Nodes are marked accordingly.
    fn mark_as_replaced(&mut self, strategy: Option<Strategy>) {
        self.annotations.remove(names::PREFER_NO_SCHEDULE);
        self.labels.remove(names::SCALE_UP_DISABLED);
        if strategy.is_some_and(|strategy| strategy != Strategy::Recreate) {
            self.annotations.insert(names::PREFER_NO_SCHEDULE.into(), "True".into());
        }
        if strategy.is_some_and(Strategy::is_in_place) {
            self.labels.insert(names::SCALE_UP_DISABLED.into(), "true".into());
        }
    }

    fn json(&self) -> Value {
        json!({"metadata": {"labels": self.labels, "annotations": self.annotations}, "spec": self.spec})
    }
}

/// Returns the annotations that a deployment and its current set share.
fn inherited(annotations: &Labels) -> impl Iterator<Item = (String, String)> {
    annotations.iter().filter(|(key, _)| names::is_inherited(key)).map(|(key, value)| (key.clone(), value.clone()))
}
