//! A Machine's spec, and what it wants on its Node.

use std::sync::LazyLock;

use engine::drain::Policy;
use engine::lifecycle::NodeView;
use engine::lifecycle::deletion::Hooks;
use engine::lifecycle::node::{Entries, NodeSettings, Taint};
use engine::rollout::replica::ReplicaFacts;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::cluster_api::{self as wire, Blueprint, CrdSchema, MachineSpec, Propagation, names};
use machinist::api::state::MachineState;
use machinist::api::{Invalid, MADE_FOR, names as own};
use machinist::cloud::protocol::Placement;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, Stored};
use serde_json::{Value, json};

use super::metadata::ManagedMetadata;
use super::workload_clusters::kubeconfig_secret;
use super::{CapiMachine, DEPLOYMENT_KIND, cluster_status, conditions, machine_readiness, machine_status, templates};
use crate::fleet::health::HealthChecked;
use crate::fleet::machine::{
    BootstrapProvider, DesiredDrain, DesiredMachine, DrainPhases, FoundVm, InfrastructureProvider, Machine,
    MachineReport, ManagedNodeSettings, ObservedMachine, RolloutRole,
};
use crate::fleet::{Connection, Object, Suspension};

/// Our own `delete-machine` annotations have this before their time, which tells them from a user's.
const DISMISSED_AT: &str = "dismissed by machinist at ";

/// Whether an infrastructure provider makes the machine's VM, as opposed to a class's driver.
pub fn has_external_provider(machine: &Stored<wire::Machine>) -> bool {
    machine.spec.as_ref().is_ok_and(|spec| !spec.infrastructure_ref.is_ours())
}

/// Returns the annotations that hold up a deletion at the hook with this prefix.
pub fn hooks<'a>(machine: &'a Stored<wire::Machine>, prefix: &'a str) -> impl Iterator<Item = &'a String> {
    machine.annotations.keys().filter(move |key| key.starts_with(prefix))
}

/// Only upstream's core can finish such an update, and the Machine may be neither as it was nor as its spec says.
pub fn is_updated_by_upstream(machine: &Stored<wire::Machine>) -> bool {
    machine.annotations.keys().any(|key| key.starts_with(names::IN_PLACE_UPDATE))
}

impl CapiMachine {
    pub(super) fn readable_spec(&self) -> Result<&MachineSpec, &Invalid> {
        static IN_UPDATE: LazyLock<Invalid> = LazyLock::new(|| {
            let problem = "Cluster API's own controller has begun an update in place, so the Machine is not taken over; \
                           have that controller finish it, or remove these annotations";
            Invalid::annotation(&format!("{}*", names::IN_PLACE_UPDATE), problem)
        });
        if is_updated_by_upstream(&self.wire) && !self.api.installation.has_upstream() {
            return Err(&IN_UPDATE);
        }
        self.wire.spec.as_ref()
    }

    /// Returns whether the Machine's set is an old one, if it has a deployment.
    pub(super) fn is_outdated(&self) -> Option<bool> {
        let set = self.api.sets.controller_by_name(self)?;
        let deployment = self.api.deployments.controller_of(&set)?;
        let templates = set.spec.as_ref().ok().zip(deployment.spec.as_ref().ok());
        let differs = templates.is_some_and(|(set, own)| set.template.spec.identity() != own.template.spec.identity());
        Some(differs || self.rollout_role().is_outdated)
    }

    fn blueprint(&self) -> Option<&Blueprint> {
        self.wire.state.blueprint.as_deref().filter(|_| !has_external_provider(&self.wire))
    }

    /// Returns the blueprint that the Machine should record. Only what goes on the Node follows the template.
    async fn wanted_blueprint(&self, spec: &MachineSpec, cluster: &Key) -> Result<Option<Blueprint>, Error> {
        if let Some(recorded) = self.blueprint() {
            let template = self.api.own_template(self.key(), spec);
            return Ok(template.map(|template| Blueprint {
                node_template: template.node_template.unwrap_or_default(),
                ..recorded.clone()
            }));
        }
        if has_external_provider(&self.wire) {
            return Ok(None);
        }
        match templates::blueprint(&self.api, cluster, &spec.infrastructure_ref).await {
            // A machine that never had a VM needs no template to be deleted.
            Err(_) if self.deleted && !(self as &dyn Machine).may_have_vm() => Ok(None),
            outcome => outcome.map(Some),
        }
    }
}

impl Object for CapiMachine {
    fn invalid(&self) -> Option<&Invalid> {
        self.readable_spec().err()
    }

    fn suspension(&self) -> Option<Suspension> {
        self.api.suspension(self, self.cluster().as_ref())
    }

    fn paused_status_patch(&self, _: Timestamp) -> Option<Value> {
        self.api.paused_patch(self, self.cluster().as_ref(), &self.wire.status.conditions)
    }

    fn last_rival_write(&self) -> Option<Timestamp> {
        // A control plane's provider, and whoever opens a readiness gate, may write under the same manager name.
        let has_other_writers = self.is_control_plane() || !machine_readiness::readiness_gates(&self.wire).is_empty();
        self.writers.cluster_api_status.filter(|_| !has_other_writers)
    }
}

#[async_trait::async_trait]
impl Machine for CapiMachine {
    fn state(&self) -> &MachineState {
        &self.wire.state
    }

    fn desired(&self) -> Result<DesiredMachine, &Invalid> {
        let spec = self.readable_spec()?;
        let timeouts = spec.timeouts();
        let phases = DrainPhases {
            skips_pods: self.annotation(names::EXCLUDE_DRAIN).is_some(),
            skip_annotation: names::EXCLUDE_DRAIN,
            skips_volumes: self.annotation(names::EXCLUDE_VOLUMES).is_some(),
            volume_timeout: timeouts.volume_detach,
        };
        Ok(DesiredMachine {
            placement: spec.zone().map(|zone| Placement { zone: zone.into(), ..Placement::default() }),
            user_data: spec.bootstrap.data_secret().map(|name| self.key().sibling(name)),
            awaits_bootstrap: spec.bootstrap.config_ref.is_some() && spec.bootstrap.data_secret().is_none(),
            drain: DesiredDrain { policy: Policy::new(timeouts.drain, None), phases: Some(phases) },
            hooks: Some(Hooks {
                pre_drain: hooks(&self.wire, names::PRE_DRAIN_HOOK).next().is_some(),
                pre_terminate: hooks(&self.wire, names::PRE_TERMINATE_HOOK).next().is_some(),
            }),
            node_deletion_timeout: timeouts.node_deletion,
            node: self.blueprint().map(|blueprint| blueprint.node_template.settings()).unwrap_or_default(),
            ..DesiredMachine::default()
        })
    }

    fn observed(&self) -> ObservedMachine<'_> {
        machine_status::read(&self.wire, self.api.installation.has_upstream())
    }

    fn class(&self) -> Option<Key> {
        Some(self.key().sibling(&self.blueprint()?.class))
    }

    fn cluster(&self) -> Option<Key> {
        Some(self.key().sibling(&self.wire.spec.as_ref().ok()?.cluster_name))
    }

    fn connection(&self) -> Connection {
        match (self.cluster(), self.blueprint()) {
            (Some(cluster), Some(blueprint)) => self.api.connection(&cluster, blueprint.joins_target),
            (Some(cluster), None) if has_external_provider(&self.wire) => self.api.connection(&cluster, false),
            _ => Connection::NoCluster,
        }
    }

    fn phase(&self) -> String {
        self.wire.status.phase.clone().unwrap_or("Pending".into())
    }

    fn status_message(&self) -> Option<&str> {
        machine_status::message(&self.wire)
    }

    fn status_changes_at(&self) -> Option<Timestamp> {
        let is_waiting = !self.wire.status.conditions.is(conditions::AVAILABLE, "True");
        self.available_at(&self.wire.status).filter(|_| is_waiting)
    }

    fn is_control_plane(&self) -> bool {
        self.labels.contains_key(names::CONTROL_PLANE)
    }

    fn backs_claim(&self) -> bool {
        self.annotation(names::INSTALLATION).is_some() && self.annotation(MADE_FOR).is_some()
    }

    fn rollout_role(&self) -> RolloutRole {
        let revisions = &DEPLOYMENT_KIND.annotations;
        let set = self.api.sets.controller_by_name(self);
        let deployment = set.as_ref().and_then(|set| self.api.deployments.controller_of(set));
        let is_outdated = set
            .zip(deployment)
            .is_some_and(|(set, deployment)| revisions.revision_of(&set) < revisions.revision_of(&deployment));
        RolloutRole { is_outdated, ..RolloutRole::default() }
    }

    fn is_marked_for_deletion(&self) -> bool {
        !self.deleted && self.annotation(names::DELETE_MACHINE).is_some()
    }

    fn dismissed_at(&self) -> Option<Timestamp> {
        self.annotation(names::DELETE_MACHINE)?.strip_prefix(DISMISSED_AT)?.parse().ok()
    }

    fn dismissal_patch(&self, at: Option<Timestamp>) -> Option<Value> {
        let is_the_users = self.annotation(names::DELETE_MACHINE).is_some() && self.dismissed_at().is_none();
        let mark = at.map(|at| format!("{DISMISSED_AT}{at:.0}"));
        (!is_the_users).then(|| json!({"metadata": {"annotations": {names::DELETE_MACHINE: mark}}}))
    }

    fn replica_facts(&self, node: Option<&Node>) -> ReplicaFacts {
        let observed = self.observed();
        let is_marked = self.is_marked_for_deletion();
        ReplicaFacts {
            awaits_remediation: observed.awaits_remediation,
            has_terminal_failure: self.wire.status.has_failed(),
            is_erroring: observed.failing,
            gates: self.gates(node),
            priority: (!is_marked).into(),
            chosen: is_marked.into(),
            ..ReplicaFacts::default()
        }
    }

    async fn defaults_patch(&self) -> Result<Option<Value>, Error> {
        let Ok(before) = self.readable_spec() else { return Ok(None) };
        if self.deleted && !self.has_finalizer(names::MACHINE_FINALIZER) {
            return Ok(None);
        }
        let cluster = self.key().sibling(&before.cluster_name);
        let stored = ManagedMetadata::of(self);
        let mut metadata = stored.clone();
        let mut spec = before.clone();
        if !self.deleted {
            before.ensure_within("spec", &cluster.namespace)?;
            spec.version = before.full_version().or(spec.version);
            if self.api.schema() == CrdSchema::Both && spec.provider_id().is_none() {
                for reference in spec.provider_references_mut() {
                    self.api.spell_both_ways(reference, &cluster.namespace).await;
                }
            }
            metadata.label_with_cluster(&cluster.name);
            metadata.own_by_cluster(self.api.cluster_as_owner(&cluster));
            // A provider's object has to be deleted with the Machine, even if no VM is ever made.
            if has_external_provider(&self.wire) || spec.bootstrap.config_ref.is_some() {
                metadata.add_finalizer(names::MACHINE_FINALIZER);
            }
        }
        if let Some(blueprint) = self.wanted_blueprint(before, &cluster).await? {
            metadata.annotate(own::BLUEPRINT, Some(blueprint.to_string()));
        }
        Ok(metadata.patch_with_spec(&stored, before, &spec))
    }

    fn vm_patch(&self, vm: &FoundVm) -> Value {
        json!({"spec": {"providerID": vm.provider_id}})
    }

    fn status_patch(
        &self,
        report: &MachineReport,
        node: Option<&Node>,
        view: NodeView,
        now: Timestamp,
    ) -> Option<Value> {
        machine_status::patch_between(&self.wire.status, &machine_status::updated(self, report, node, view, now))
    }

    fn node_settings(&self, desired: &DesiredMachine, current: &NodeSettings) -> ManagedNodeSettings {
        let mut wanted = desired.node.clone();
        let owned =
            self.blueprint().map(|blueprint| blueprint.node_template.record_as_last_applied(current, &mut wanted));
        let mut settings = ManagedNodeSettings { wanted, owned: owned.unwrap_or_default() };

        // Two annotations on the Node list the keys that were copied from the Machine, so that they can be removed.
        let copied_before = |list| {
            let keys = current.annotations.get(list).into_iter().flat_map(|keys| keys.split(','));
            keys.map(|key| (key.into(), String::new()))
        };
        settings.owned.labels.extend(copied_before(names::LABELS_FROM_MACHINE));
        settings.owned.annotations.extend(copied_before(names::ANNOTATIONS_FROM_MACHINE));
        let labels = filtered(&self.labels, names::is_node_label);
        let annotations = filtered(&self.annotations, names::is_node_annotation);
        let controller = self.controller();
        for (key, value) in [
            (names::LABELS_FROM_MACHINE, Some(labels.keys().join(","))),
            (names::ANNOTATIONS_FROM_MACHINE, Some(annotations.keys().join(","))),
            (names::CLUSTER_NAME, self.cluster().map(|cluster| cluster.name.to_string())),
            (names::CLUSTER_NAMESPACE, Some(self.key().namespace.to_string())),
            (names::MACHINE, Some(self.name().into())),
            (names::OWNER_KIND, controller.map(|set| set.kind.clone())),
            (names::OWNER_NAME, controller.map(|set| set.name.clone())),
        ] {
            settings.set_annotation(key, value);
        }
        settings.wanted.labels.extend(labels);
        settings.wanted.annotations.extend(annotations);

        propagate_taints(&mut settings, self.wire.spec.as_ref().map(MachineSpec::taints).unwrap_or_default(), current);
        // A bootstrap provider sets this taint to keep pods away until the labels are there.
        settings.set_taint(Taint::new(names::UNINITIALIZED, "", "NoSchedule"), false);
        settings.set_taint(Taint::new(names::OUTDATED, "", "PreferNoSchedule"), self.rollout_role().is_outdated);
        settings
    }

    async fn is_cluster_deleted(&self) -> Result<bool, Error> {
        let joins_target = self.blueprint().is_some_and(|blueprint| blueprint.joins_target);
        let Some(cluster) = self.cluster().filter(|_| !joins_target) else { return Ok(false) };
        match self.api.clusters.get(&cluster) {
            Some(cluster) => Ok(cluster.deleted && !cluster_status::is_kept(&cluster.status)),
            None if self.connection().outage().is_none() || self.api.has_cluster(&cluster).await? => Ok(false),
            None => Ok(self.api.context.classes.secrets.refresh(&kubeconfig_secret(&cluster)).await?.is_none()),
        }
    }

    fn external_provider(&self) -> Option<&dyn InfrastructureProvider> {
        has_external_provider(&self.wire).then_some(self)
    }

    fn bootstrap_provider(&self) -> Option<&dyn BootstrapProvider> {
        self.wire.spec.as_ref().is_ok_and(|spec| spec.bootstrap.config_ref.is_some()).then_some(self)
    }

    fn health_checked(&self) -> Option<&dyn HealthChecked> {
        Some(self)
    }
}

fn filtered(entries: &Entries, keep: fn(&str) -> bool) -> Entries {
    entries.iter().filter(|(key, _)| keep(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// An annotation on the Node lists the taints that are kept there. Its absence shows that the Node is new.
fn propagate_taints(settings: &mut ManagedNodeSettings, taints: &[wire::Taint], current: &NodeSettings) {
    let listed = current.annotations.get(names::TAINTS_FROM_MACHINE);
    let kept_before = listed.into_iter().flat_map(|list| list.split(',')).filter_map(|entry| entry.rsplit_once(':'));
    settings.owned.taints.extend(kept_before.map(|(key, effect)| Taint::new(key, "", effect)));

    let is_kept = |taint: &&wire::Taint| taint.propagation == Propagation::Always;
    settings
        .wanted
        .taints
        .extend(taints.iter().filter(|taint| listed.is_none() || is_kept(taint)).map(wire::Taint::read));
    let kept = taints.iter().filter(is_kept).map(|taint| format!("{}:{}", taint.key, taint.effect));
    settings.set_annotation(names::TAINTS_FROM_MACHINE, Some(kept.sorted().join(",")));
}
