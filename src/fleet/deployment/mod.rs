//! The model of a deployment and of its sets.

mod report;
mod snapshot;

use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::ErrorInfo;
use engine::autoscale::template::NodeTemplate;
use engine::lifecycle::Trouble;
use engine::rollout::replica::DeletePolicy;
use engine::rollout::{Bounds, Portion, Strategy, history};
use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::api::labels::{Labels, Selector};
use machinist::api::state::PoolState;
use machinist::cluster::events::Recorder;
use machinist::cluster::{Cache, Error, Key, Meta};
use serde_json::Value;

pub use self::report::{
    ClassEdit, DeploymentReport, DeploymentStatus, Failure, MachineBatch, Operation, PROGRESSING, SetReport,
    StatusCounts, progressing_condition, progressing_state,
};
pub use self::snapshot::{DeploymentSets, SetSnapshot};
use super::machine::Machine;
use super::{Connection, Object, StatusUpdate};

/// How many of its former revisions a set remembers.
const FORMER_REVISIONS: usize = 100;

/// What holds for all deployments and sets of one API.
pub struct DeploymentKind {
    /// The rollout loops have these names in the metrics.
    pub deployment_loop_name: &'static str,
    pub set_loop_name: &'static str,
    pub deployment_finalizer: &'static str,
    pub set_finalizer: &'static str,
    pub annotations: RevisionAnnotations,
    /// The reason of the event that announces a set's new size.
    pub scaled_reason: &'static str,
    /// A child that stops matching its parent's selector is set free. That is not so where labels change in place.
    pub releases_children: bool,
    /// No set is made for a template before that template is known to work.
    pub validates_template_first: bool,
}

impl DeploymentKind {
    /// Records an event on the `deployment` if the size of its `set` changes.
    pub fn announce_size(&self, events: &Recorder, deployment: &Meta, set: &str, from: u32, to: u32) {
        if from != to {
            let direction = if to > from { "up" } else { "down" };
            events.normal(deployment, self.scaled_reason, &format!("Scaled {direction} machine set {set} to {to}"));
        }
    }
}

/// The keys of the annotations that a deployment writes on its sets.
pub struct RevisionAnnotations {
    pub revision: &'static str,
    pub history: &'static str,
    pub desired_replicas: &'static str,
    pub max_replicas: &'static str,
}

impl RevisionAnnotations {
    pub fn revision_of(&self, object: &Meta) -> u64 {
        object.parsed_annotation(self.revision).unwrap_or(0)
    }

    /// Writes into a set's `annotations` what the `update` says of its revision and its deployment's size.
    pub fn write(&self, update: &SetUpdate, annotations: &mut Labels) {
        if let SetRole::Current { newest_other_revision } = update.role {
            let own = annotations.get(self.revision).and_then(|text| text.parse().ok());
            let revision = history::current_revision(own, newest_other_revision);
            annotations.insert(self.revision.into(), revision.to_string());
            if let Some(former) = own.filter(|&own| own != revision) {
                let listed = annotations.get(self.history).into_iter().flat_map(|list| list.split(','));
                let list: Vec<String> = listed.map(Into::into).chain([former.to_string()]).collect();
                annotations.insert(self.history.into(), list[list.len().saturating_sub(FORMER_REVISIONS)..].join(","));
            }
        }
        if update.replicas.is_some() {
            annotations.insert(self.desired_replicas.into(), update.bounds.replicas.to_string());
            annotations.insert(self.max_replicas.into(), update.bounds.ceiling.to_string());
        }
    }

    /// Returns the deployment's replicas as they were when these `sets` of it were last sized.
    pub fn last_desired_replicas(&self, sets: &[Arc<dyn MachineSet>]) -> Option<u32> {
        let active = sets.iter().filter(|set| !set.deleted && set.replicas() > Some(0));
        active.filter_map(|set| set.parsed_annotation(self.desired_replicas)).max()
    }

    /// Returns the replicas that the deployment of these `sets` had before a manifest without any took them away.
    pub fn former_replicas(&self, sets: &[Arc<dyn MachineSet>]) -> Option<u32> {
        self.last_desired_replicas(sets)
            .or_else(|| sets.iter().filter_map(|set| set.replicas()).reduce(u32::saturating_add))
    }
}

/// The caches of one API's deployments, sets and machines.
#[derive(Clone)]
#[expect(clippy::struct_field_names, reason = "each field is named for its kind")]
pub struct Deployments {
    pub kind: &'static DeploymentKind,
    pub deployments: Arc<Cache<dyn Deployment>>,
    pub sets: Arc<Cache<dyn MachineSet>>,
    pub machines: Arc<Cache<dyn Machine>>,
}

impl Deployments {
    pub fn sets_of(&self, deployment: &Meta) -> Vec<Arc<dyn MachineSet>> {
        self.sets.find(&deployment.children())
    }

    /// Whether the deployment is replacing or updating machines now, as opposed to at rest or paused.
    pub fn is_rolling(&self, deployment: &dyn Deployment) -> bool {
        let is_active = deployment.spec().is_ok_and(|spec| !spec.paused && spec.strategy != Strategy::OnDelete);
        let has_machines = |set: &&Arc<dyn MachineSet>| self.machines.any(&set.children());
        let newest = self.newest_set(deployment).map(|set| set.id.uid.clone());
        let sets = self.sets_of(deployment);
        is_active
            && (deployment.status().is_rolling_class_edit
                || sets.iter().filter(has_machines).any(|set| Some(&set.id.uid) != newest.as_ref()))
    }

    pub fn machines_of(&self, deployment: &Meta) -> Vec<Arc<dyn Machine>> {
        self.sets_of(deployment).iter().flat_map(|set| self.machines.find(&set.children())).collect()
    }

    pub fn revision_of(&self, object: &Meta) -> u64 {
        self.kind.annotations.revision_of(object)
    }

    pub fn newest_set(&self, deployment: &Meta) -> Option<Arc<dyn MachineSet>> {
        self.sets_of(deployment).into_iter().max_by_key(|set| self.revision_of(set))
    }
}

/// What a deployment and a set have in common.
pub trait Scalable: Object {
    fn state(&self) -> &PoolState;

    /// Returns the selector, unless the object cannot be read.
    fn selector(&self) -> Option<&Selector>;

    /// Returns the count, unless the object cannot be read or a manifest has left the count out.
    fn replicas(&self) -> Option<u32>;

    /// Returns the count for an object that has none, and `formerly` had so many.
    fn default_replicas(&self, formerly: Option<u32>) -> Result<u32, Invalid>;

    /// Returns the patch that adds our finalizer, and the defaults that upstream's webhook would have filled in.
    fn defaults_patch(&self) -> Result<Option<Value>, Invalid>;

    /// Returns a text that is the same for two templates exactly if their machines need not replace one another.
    fn template_identity(&self) -> Option<String>;

    /// Returns the template as a deployment stores it, without the labels that the manager adds.
    fn template(&self) -> Value;
}

#[async_trait::async_trait]
pub trait Deployment: Scalable {
    fn spec(&self) -> Result<DeploymentSpec, &Invalid>;

    fn status(&self) -> DeploymentStatus;

    /// Returns the connection to the cluster that the deployment's next machine would join.
    fn connection(&self) -> Connection;

    /// Whether the deployment keeps its machines when it is deleted.
    fn is_protected(&self) -> bool {
        false
    }

    /// Checks that a machine could be made of the template now. Before a rollout `is_beginning`, it checks harder.
    async fn check_template(&self, is_beginning: bool) -> Result<(), Trouble>;

    /// Checks as much of the `template` as the caches show.
    fn validate_template(&self, template: &Value) -> Result<(), Trouble>;

    /// Carries out the API's own requests that come before any set is resized, such as marking dismissed machines.
    async fn prepare(&self, _now: Timestamp) -> Result<(), Error> {
        Ok(())
    }

    /// Creates the set for the current template.
    async fn create_set(&self, update: &SetUpdate, now: Timestamp) -> Result<(), Error>;

    fn set_patch(&self, set: &dyn MachineSet, update: &SetUpdate) -> Option<Value>;

    /// Returns the patch that ends a rollback, and gives the deployment the template of the set that it goes `to`.
    fn rollback_patch(&self, _to: Option<&dyn MachineSet>) -> Option<Value> {
        None
    }

    fn status_update(&self, report: &DeploymentReport, now: Timestamp) -> StatusUpdate;

    /// Returns the patch that has every machine replaced.
    fn restart_patch(&self, now: Timestamp) -> Value;

    /// Reads a template as [`Scalable::template`] spells it.
    fn read_template(&self, template: &Value) -> Option<TemplateSummary>;

    // The rest serves a deployment that is a node group.

    /// Returns the name by which the Cluster Autoscaler knows the group, unless that is the deployment's own.
    fn node_group_name(&self) -> Option<String> {
        None
    }

    /// Whether the deployment's Nodes join the cluster whose kube-system namespace has this uid.
    fn joins(&self, _cluster_uid: Option<&str>) -> bool {
        true
    }

    /// Returns why an autoscaler must not change the count now, where the API has a reason of its own.
    fn why_not_scalable(&self) -> Option<&'static str>;

    /// Returns the labels and taints that the deployment gives its next Node.
    fn node_template(&self) -> NodeTemplate;

    /// Reads what an external provider's template says of the next Node, which takes a request.
    async fn provider_node_template(&self) -> Result<NodeTemplate, Error> {
        Ok(NodeTemplate::default())
    }

    /// Returns the names of the machines that an autoscaler has lowered the count for.
    fn dismissed(&self) -> Vec<&str>;

    /// Returns the annotation, and its value, that adds these `machines` to the dismissed ones.
    fn dismissal(&self, machines: &[&str], now: Timestamp) -> (&'static str, String);

    /// Returns why one of the deployment's machines gets no VM, where that should back its group off.
    fn scale_up_error(&self, machine: &dyn Machine) -> Option<ErrorInfo>;
}

#[derive(Clone)]
pub struct DeploymentSpec {
    pub strategy: Strategy,
    pub paused: bool,
    pub class: Option<Key>,
    pub history_limit: Option<u32>,
    pub progress_deadline: Option<Duration>,
    /// Once this time has passed, a set that was made before it is an old one.
    pub rollout_after: Option<Timestamp>,
    /// The revision that the user wants to go back to. 0 is the one before the newest.
    pub rollback_to: Option<u64>,
    /// The machines that predate an edit of their class are to be replaced.
    pub rolls_on_class_edit: bool,
    /// How many unhealthy machines may be under replacement at once.
    pub max_remediations: Portion,
}

pub struct TemplateSummary {
    /// See [`Scalable::template_identity`].
    pub identity: String,
    pub class: Option<Key>,
    pub zone: Option<String>,
}

/// What a deployment wants of one of its sets.
pub struct SetUpdate {
    pub role: SetRole,
    /// This is `None` for a set that is at zero and stays there.
    pub replicas: Option<u32>,
    pub bounds: Bounds,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetRole {
    /// The set follows all of the deployment that needs no new VM, and has the newest revision.
    Current { newest_other_revision: Option<u64> },
    /// The set has machines that a rollout is replacing, so their Nodes are to be marked.
    Replaced,
    /// The set has machines, but no rollout has begun.
    Old,
    /// The set is only history.
    Empty,
}

#[async_trait::async_trait]
pub trait MachineSet: Scalable {
    fn spec(&self) -> SetSpec<'_>;

    /// Returns the generation that the status has observed, and how many machines it counted then.
    fn last_count(&self) -> (Option<i64>, u32);

    fn machine_name(&self, ordinal: u64) -> String;

    /// Returns what makes machines of the template, or else why none can be made now.
    async fn machine_factory(&self) -> Result<Box<dyn MachineFactory + '_>, Trouble>;

    /// Returns a function that gives, for each machine, the patch with all of the template that needs no new VM.
    fn machine_patches(&self) -> Box<MachinePatches<'_>>;

    fn status_update(&self, report: &SetReport, now: Timestamp) -> StatusUpdate;

    /// Returns the patch that moves a `machine` that was updated in place here, and marks it as arriving.
    fn adopt_updated_patch(&self, _machine: &Meta, _from: &dyn MachineSet) -> Option<Value> {
        None
    }

    /// Returns how the set is frozen, where the API freezes a set that has far too many machines.
    fn freezable(&self) -> Option<&dyn Freezable> {
        None
    }
}

pub type MachinePatches<'a> = dyn Fn(&dyn Machine) -> Option<Value> + 'a;

/// For a set that cannot be read, each field is empty or has the API's default.
pub struct SetSpec<'a> {
    pub template_labels: Option<&'a Labels>,
    pub min_ready: Duration,
    pub delete_policy: DeletePolicy,
    /// Of two sets with the deployment's template, the one with the higher precedence is the current one.
    pub precedence: u32,
    /// A rollout is replacing the set's machines, and the set says so for their Nodes' sake.
    pub is_replaced: bool,
    /// The set's machines are to be updated in place.
    pub is_updated_in_place: bool,
    pub may_create: bool,
    /// How many failed machines the set preserves of its own accord.
    pub auto_preserve_max: u32,
}

#[async_trait::async_trait]
pub trait MachineFactory: Send + Sync {
    /// Creates the machine, which stores its `ordinal`, with whatever other objects it needs.
    async fn create(&self, name: String, ordinal: u64) -> Result<(), Error>;
}

pub trait Freezable: Send + Sync {
    fn is_frozen(&self) -> bool;

    /// Whether the user has asked for the set to be thawed.
    fn is_thaw_requested(&self) -> bool;

    /// Returns the patch that freezes or thaws the set, and clears the user's request.
    fn freeze_patch(&self, frozen: bool) -> Option<Value>;

    /// Returns the message for a set that froze at this `limit` of machines.
    fn frozen_message(&self, limit: u32) -> String;
}
