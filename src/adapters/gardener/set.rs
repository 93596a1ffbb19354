//! A MachineSet's spec, and the Machines that it makes.

use std::time::Duration;

use engine::lifecycle::Trouble;
use engine::rollout::naming;
use engine::rollout::replica::DeletePolicy;
use jiff::Timestamp;
use kube::api::ObjectMeta;
use machinist::api::gardener::{self as wire, MachineSpec, MachineTemplate, names};
use machinist::api::labels::Selector;
use machinist::api::state::PoolState;
use machinist::api::{GoDuration, Invalid, names as own};
use machinist::cluster::{Error, Meta, patch};
use serde_json::{Value, json};

use super::{GardenerMachine, GardenerSet, set_status};
use crate::fleet::deployment::{Freezable, MachineFactory, MachinePatches, MachineSet, Scalable, SetReport, SetSpec};
use crate::fleet::{Object, StatusUpdate};

/// Returns the set's template as its deployment had it.
pub fn deployment_template(spec: &wire::SetSpec) -> MachineTemplate {
    let mut template = spec.effective_template();
    template.metadata.labels.remove(names::TEMPLATE_HASH);
    template
}

pub fn is_frozen_and_stays_so(set: &Meta) -> bool {
    set.labels.contains_key(names::FREEZE) && set.annotation(names::UNFREEZE).is_none()
}

/// Returns the patch that sets or removes the freeze label of a set or a deployment, and clears a request to thaw.
pub fn freeze_patch(object: &Meta, frozen: bool) -> Option<Value> {
    let label = frozen.then_some("True");
    let is_due =
        object.labels.get(names::FREEZE).map(String::as_str) != label || object.annotation(names::UNFREEZE).is_some();
    is_due.then(|| json!({"metadata": {"labels": {names::FREEZE: label}, "annotations": {names::UNFREEZE: null}}}))
}

impl Object for GardenerSet {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }
}

impl Scalable for GardenerSet {
    fn state(&self) -> &PoolState {
        &self.wire.state
    }

    fn selector(&self) -> Option<&Selector> {
        Some(&self.wire.spec.as_ref().ok()?.selector)
    }

    fn replicas(&self) -> Option<u32> {
        let omission_means_zero = || {
            self.controller().is_some()
                || self.api.omissions.means_zero(self)
                || self.api.machines.find(&self.children()).iter().all(|machine| machine.deleted)
        };
        self.wire.spec.as_ref().ok()?.replicas.or_else(|| omission_means_zero().then_some(0))
    }

    fn default_replicas(&self, formerly: Option<u32>) -> Result<u32, Invalid> {
        Ok(formerly.unwrap_or(0))
    }

    fn defaults_patch(&self) -> Result<Option<Value>, Invalid> {
        self.wire.spec.as_ref().map_err(Clone::clone)?;
        Ok(patch::finalizer(&self.finalizers, names::FINALIZER, true))
    }

    fn template_identity(&self) -> Option<String> {
        Some(self.wire.spec.as_ref().ok()?.effective_template().identity())
    }

    fn template(&self) -> Value {
        json!(self.wire.spec.as_ref().ok().map(deployment_template))
    }
}

#[async_trait::async_trait]
impl MachineSet for GardenerSet {
    fn spec(&self) -> SetSpec<'_> {
        let spec = self.wire.spec.as_ref().ok();
        let min_ready =
            spec.and_then(|spec| spec.min_ready_seconds).filter(|_| !self.api.context.settings.ignore_min_ready);
        let is_updated_in_place = self.labels.contains_key(names::SCALE_UP_DISABLED);
        SetSpec {
            template_labels: spec.map(|spec| &spec.template.metadata.labels),
            min_ready: Duration::from_secs(min_ready.unwrap_or(0).into()),
            delete_policy: DeletePolicy::Oldest,
            precedence: 0,
            is_replaced: self.annotation(names::PREFER_NO_SCHEDULE).is_some(),
            is_updated_in_place,
            may_create: !is_updated_in_place && !is_frozen_and_stays_so(self),
            auto_preserve_max: spec.and_then(|spec| spec.auto_preserve_failed_machine_max).unwrap_or(0),
        }
    }

    fn last_count(&self) -> (Option<i64>, u32) {
        (self.wire.status.observed_generation, self.wire.status.replicas)
    }

    fn adopt_updated_patch(&self, machine: &Meta, from: &dyn MachineSet) -> Option<Value> {
        Some(super::in_place::move_patch(machine, from, self))
    }

    fn machine_name(&self, ordinal: u64) -> String {
        naming::machine_name(self.name(), &self.id.uid, ordinal)
    }

    async fn machine_factory(&self) -> Result<Box<dyn MachineFactory + '_>, Trouble> {
        let context = &self.api.context;
        let mut template = self.wire.spec.as_ref().map_err(Clone::clone)?.effective_template();
        let class = self.key().sibling(template.spec.class_name());
        let metadata = &mut template.metadata;
        metadata.finalizers.retain(|finalizer| finalizer != names::FINALIZER);
        match context.classes.check(&class).await {
            // Starting with the finalizer saves a write. Any other Machine gets it once its class works.
            Ok(()) => {
                metadata.finalizers.push(names::FINALIZER.into());
                metadata.annotations.extend(context.classes.hash(&class).map(|hash| (own::CLASS_HASH.into(), hash)));
            }
            Err(trouble) => context.events.warning(self, "FailedCreate", &trouble.message),
        }
        if let Some(timeout) = self.parsed_annotation::<GoDuration>(names::CREATION_TIMEOUT) {
            metadata.annotations.insert(names::CREATION_TIMEOUT.into(), timeout.to_string());
        }
        metadata.annotations.entry(names::PRIORITY.into()).or_insert(names::DEFAULT_PRIORITY.to_string());
        Ok(Box::new(Factory { set: self, template }))
    }

    fn machine_patches(&self) -> Box<MachinePatches<'_>> {
        let template =
            self.wire.spec.as_ref().ok().filter(|_| !self.deleted).map(|spec| spec.effective_template().spec);
        Box::new(move |machine| {
            let template = template.as_ref().filter(|_| !machine.deleted)?;
            let before = GardenerMachine::from_model(machine).wire.spec.as_ref().ok()?;
            let mut class = before.class.clone()?;
            class.kind.clone_from(&template.class.as_ref()?.kind);
            let after = MachineSpec { class: Some(class), provider_id: before.provider_id.clone(), ..template.clone() };
            let patch = (after != *before).then(|| patch::between(before, &after))??;
            Some(json!({"spec": patch}))
        })
    }

    fn status_update(&self, report: &SetReport, now: Timestamp) -> StatusUpdate {
        set_status::update(&self.wire, report, now)
    }

    fn freezable(&self) -> Option<&dyn Freezable> {
        Some(self)
    }
}

impl Freezable for GardenerSet {
    fn is_frozen(&self) -> bool {
        self.labels.contains_key(names::FREEZE)
    }

    fn is_thaw_requested(&self) -> bool {
        self.annotation(names::UNFREEZE).is_some()
    }

    fn freeze_patch(&self, frozen: bool) -> Option<Value> {
        freeze_patch(self, frozen)
    }

    fn frozen_message(&self, limit: u32) -> String {
        format!(
            "MachineSet {} came to have {limit} or more machines, and creates none until it has fewer, or is annotated {}.",
            self.name(),
            names::UNFREEZE,
        )
    }
}

struct Factory<'a> {
    set: &'a GardenerSet,
    template: MachineTemplate,
}

#[async_trait::async_trait]
impl MachineFactory for Factory<'_> {
    async fn create(&self, name: String, ordinal: u64) -> Result<(), Error> {
        let MachineTemplate { mut metadata, spec } = self.template.clone();
        metadata.annotations.insert(own::ORDINAL.into(), ordinal.to_string());
        let metadata = ObjectMeta {
            name: Some(name),
            namespace: Some(self.set.key().namespace.to_string()),
            labels: Some(metadata.labels),
            annotations: Some(metadata.annotations),
            finalizers: Some(metadata.finalizers),
            owner_references: Some(vec![self.set.as_controller()]),
            ..ObjectMeta::default()
        };
        let machine = wire::Machine { metadata, spec: MachineSpec { provider_id: None, ..spec }, status: None };
        self.set.api.machines.create(&machine).await.map(drop)
    }
}
