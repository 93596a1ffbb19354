//! A Machine's spec, and what it wants on its Node.

use engine::drain::Policy;
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::lifecycle::{NodeView, Stage, UnhealthyReason};
use engine::rollout::replica::ReplicaFacts;
use jiff::Timestamp;
use machinist::api::gardener::{NodeTemplate, Phase, names};
use machinist::api::state::MachineState;
use machinist::api::{GoDuration, Invalid, labels, names as own};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, Meta, patch};
use serde_json::{Map, Value, json};

use super::{GardenerMachine, deployment_status, in_place, machine_status, scaler};
use crate::fleet::machine::{
    DesiredDrain, DesiredMachine, FoundVm, InPlaceUpdatable, Machine, MachineReport, ManagedNodeSettings,
    NodeCondition, ObservedMachine, Preservable, RolloutRole,
};
use crate::fleet::{Connection, Object};

const TERMINATING: &str = "Terminating";

impl Object for GardenerMachine {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }
}

#[async_trait::async_trait]
impl Machine for GardenerMachine {
    fn state(&self) -> &MachineState {
        &self.wire.state
    }

    fn desired(&self) -> Result<DesiredMachine, &Invalid> {
        let spec = self.wire.spec.as_ref()?;
        let defaults = &self.api.context.settings.defaults;
        let annotated_timeout = self.parsed_annotation(names::CREATION_TIMEOUT);
        let drain_timeout = spec.drain_timeout.as_ref().map(GoDuration::get).or(defaults.drain_timeout);
        let policy = Policy::new(drain_timeout, spec.max_evict_retries.or(defaults.max_evict_retries));
        Ok(DesiredMachine {
            // With a timeout of zero, every VM would be made only to be replaced, so zero stands for the default.
            creation_timeout: GoDuration::unless_zero(annotated_timeout.as_ref().or(spec.creation_timeout.as_ref())),
            health_timeout: GoDuration::unless_zero(spec.health_timeout.as_ref()),
            disables_health_timeout: spec.disable_health_timeout == Some(true),
            node_conditions: spec.node_conditions.clone(),
            force_deletion: names::forces_deletion(&self.labels),
            drain: DesiredDrain { policy, phases: None },
            node: spec.node_template.as_ref().map(NodeTemplate::settings).unwrap_or_default(),
            ..DesiredMachine::default()
        })
    }

    fn observed(&self) -> ObservedMachine<'_> {
        machine_status::read(&self.wire)
    }

    fn class(&self) -> Option<Key> {
        Some(self.key().sibling(self.wire.spec.as_ref().ok()?.class_name()))
    }

    fn connection(&self) -> Connection {
        self.api.context.connection()
    }

    fn phase(&self) -> String {
        match self.wire.status.phase() {
            Phase::Empty => "Creating".into(),
            Phase::Other(phase) => phase.clone(),
            phase => format!("{phase:?}"),
        }
    }

    fn status_message(&self) -> Option<&str> {
        machine_status::message(&self.wire.status)
    }

    fn rollout_role(&self) -> RolloutRole {
        let api = &self.api;
        let Some(set) = api.sets.controller_by_name(self) else { return RolloutRole::default() };
        let Some(deployment) = api.deployments.controller_by_name(&set) else { return RolloutRole::default() };
        let is_replaced = |set: &Meta| set.annotation(names::PREFER_NO_SCHEDULE).is_some();
        let rolls_class_edit = deployment_status::is_rolling_class_edit(&deployment.status);
        let rolls_template = || {
            let sets = api.sets.find(&deployment.children());
            sets.iter().any(|set| is_replaced(set) && api.machines.any(&set.children()))
        };
        let predates_class_edit =
            || (self as &dyn Machine).predates_class_edit(|class| api.context.classes.hash(&class));
        RolloutRole {
            is_pinned: api.context.settings.pin_nodes && (rolls_class_edit || rolls_template()),
            is_outdated: is_replaced(&set) || (rolls_class_edit && predates_class_edit()),
            is_update_candidate: is_replaced(&set) && set.labels.contains_key(names::SCALE_UP_DISABLED),
        }
    }

    fn replica_facts(&self, node: Option<&Node>) -> ReplicaFacts {
        let phase = self.wire.status.phase();
        ReplicaFacts {
            is_dismissed: scaler::is_dismissed(self),
            is_erroring: *phase == Phase::CrashLoopBackOff,
            is_selected_for_update: *phase == Phase::Running
                && node.is_some_and(|node| node.has_label(names::SELECTED_FOR_UPDATE)),
            has_unknown_phase: matches!(phase, Phase::Other(_)),
            preservation: Some(self.preservation(node)),
            priority: self.parsed_annotation(names::PRIORITY).unwrap_or(names::DEFAULT_PRIORITY),
            marked: self.parsed_annotation(names::MARKED_FOR_DELETION),
            chosen: scaler::prioritised_at(&self.wire).unwrap_or(0),
            arriving: self.labels.contains_key(names::UPDATE_RESULT),
            ..ReplicaFacts::default()
        }
    }

    async fn defaults_patch(&self) -> Result<Option<Value>, Error> {
        let prioritised = scaler::prioritised_at(&self.wire).map(|version| version.to_string());
        let wanted = [(own::CLASS_HASH, self.class_hash_to_record()), (own::PRIORITISED, prioritised)];
        let changed = wanted.into_iter().filter(|(key, value)| self.annotation(key) != value.as_deref());
        let annotations: Map<String, Value> = changed.map(|(key, value)| (key.into(), json!(value))).collect();
        Ok((!self.deleted && !annotations.is_empty()).then(|| json!({"metadata": {"annotations": annotations}})))
    }

    fn vm_patch(&self, vm: &FoundVm) -> Value {
        let mut patch = json!({"spec": {"providerID": vm.provider_id}});
        if let Some(node_name) = vm.node_name.as_ref().filter(|name| labels::is_value(name)) {
            patch["metadata"]["labels"][names::NODE] = json!(node_name);
        }
        if self.annotation(names::PRIORITY).is_none() {
            patch["metadata"]["annotations"][names::PRIORITY] = names::DEFAULT_PRIORITY.to_string().into();
        }
        patch
    }

    fn status_patch(&self, report: &MachineReport, node: Option<&Node>, _: NodeView, now: Timestamp) -> Option<Value> {
        let before = &self.wire.status;
        let after = machine_status::updated(before.clone(), report, node, now);
        (after != *before).then(|| patch::between(before, &after))?
    }

    fn node_settings(&self, desired: &DesiredMachine, current: &NodeSettings) -> ManagedNodeSettings {
        let role = self.rollout_role();
        let is_preserved = self.observed().preserved_until.is_some();
        let template = self.wire.spec.as_ref().ok().and_then(|spec| spec.node_template.clone()).unwrap_or_default();
        let mut wanted = desired.node.clone();
        let owned = template.record_as_last_applied(current, &mut wanted);
        let mut settings = ManagedNodeSettings { wanted, owned };

        if labels::is_value(self.name()) {
            settings.wanted.labels.insert(names::MACHINE_NAME.into(), self.name().into());
        }
        if role.is_update_candidate {
            settings.wanted.labels.insert(names::CANDIDATE_FOR_UPDATE.into(), "true".into());
        }
        settings.set_annotation(names::NOT_MANAGED, None);

        // A user's own `scale-down-disabled` must outlast ours, so it is neither claimed nor removed.
        let is_true = |key| current.annotations.get(key).is_some_and(|value| value == "true");
        let is_pinned = role.is_pinned || is_preserved;
        if is_true(names::SCALE_DOWN_DISABLED_BY_US) || (is_pinned && !is_true(names::SCALE_DOWN_DISABLED)) {
            for key in [names::SCALE_DOWN_DISABLED, names::SCALE_DOWN_DISABLED_BY_US] {
                settings.set_annotation(key, is_pinned.then(|| "true".into()));
            }
        }
        let has_failed = *self.wire.status.phase() == Phase::Failed;
        settings.set_taint(Taint::new(names::PREFER_NO_SCHEDULE, "True", "PreferNoSchedule"), role.is_outdated);
        settings.set_taint(Taint::new(names::PRESERVED, "", "NoSchedule"), is_preserved && has_failed);
        settings
    }

    fn terminating_condition(&self, node: &Node) -> Option<NodeCondition> {
        let (reason, message) = if node.is("Ready") {
            ("ScaleDown", "Machine Controller is scaling down machine")
        } else {
            ("Unhealthy", "Machine Controller is terminating failed machine")
        };
        (!node.is(TERMINATING)).then(|| NodeCondition {
            kind: TERMINATING,
            status: true,
            reason,
            message: message.into(),
        })
    }

    fn unhealthy_reason(&self, node: &Node) -> Option<UnhealthyReason> {
        in_place::failure(self.wire.status.phase(), node)
    }

    fn preservable(&self) -> Option<&dyn Preservable> {
        Some(self)
    }

    fn updatable(&self) -> Option<&dyn InPlaceUpdatable> {
        Some(self)
    }
}

impl GardenerMachine {
    /// The hash follows the class until a VM is made from it. A VM that predates the annotation is taken to fit.
    fn class_hash_to_record(&self) -> Option<String> {
        let observed = self.observed();
        let recorded = self.annotation(own::CLASS_HASH);
        let is_retrying =
            observed.progress.stage == Stage::Creating && observed.failing && observed.provider_id.is_none();
        let is_due = is_retrying || (recorded.is_none() && self.controller().is_some());
        let current = if is_due { self.class().and_then(|class| self.api.context.classes.hash(&class)) } else { None };
        current.or(recorded.map(Into::into))
    }
}
