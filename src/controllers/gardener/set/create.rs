//! Making a set's new Machines.

use std::collections::BTreeSet;

use futures::future::join_all;
use kube::api::ObjectMeta;
use serde_json::json;

use crate::api::GoDuration;
use crate::api::gardener::{Machine, MachineSet, MachineSpec, MachineTemplate, names};
use crate::cluster::{Error, Stored};
use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::Survey;
use crate::engine::rollout::naming;

impl Gardener {
    /// Returns the name or the failure of each Machine.
    pub(super) async fn create_machines(
        &self,
        own: &Survey,
        template: &MachineTemplate,
        count: u32,
    ) -> Result<Vec<Result<String, Error>>, Error> {
        let set = &own.set;
        let name = |ordinal| naming::machine_name(set.name(), &set.id.uid, ordinal);
        let ordinal_of = |machine: &Stored<Machine>| {
            machine.parsed_annotation(names::ORDINAL).filter(|&ordinal| name(ordinal) == machine.name())
        };
        let recorded = set.parsed_annotation(names::NEXT_ORDINAL);
        let mut in_use: BTreeSet<u64> = own.machines.iter().filter_map(|(machine, _)| ordinal_of(machine)).collect();
        // The record is lost if the set is replaced by a manifest.
        let start = recorded.unwrap_or_else(|| naming::next_ordinal(0, &in_use, None));
        let free =
            (start..=u64::MAX).filter(|&ordinal| self.machines.get(&set.key().sibling(&name(ordinal))).is_none());
        let ordinals: Vec<u64> = free.take(count as usize).collect();

        let protected = !ordinals.is_empty() && self.class_works(set, template).await;
        let mut template = template.clone();
        let class_hash =
            self.context.classes.hash(&set.key().sibling(template.spec.class_name())).filter(|_| protected);
        template.metadata.annotations.extend(class_hash.map(|hash| (names::CLASS_HASH.into(), hash)));
        if let Some(timeout) = set.parsed_annotation::<GoDuration>(names::CREATION_TIMEOUT) {
            template.metadata.annotations.insert(names::CREATION_TIMEOUT.into(), timeout.to_string());
        }
        let (mut outcomes, mut first_failed) = (Vec::new(), None);
        // Batches double, so that whatever refuses every Machine is asked only once.
        while outcomes.len() < ordinals.len() && first_failed.is_none() {
            let batch = &ordinals[outcomes.len()..ordinals.len().min(2 * outcomes.len() + 1)];
            let machines: Vec<Machine> =
                batch.iter().map(|&ordinal| new_machine(set, &template, name(ordinal), ordinal, protected)).collect();
            let created = join_all(machines.iter().map(|machine| self.machines.create(machine))).await;
            for (&ordinal, outcome) in batch.iter().zip(created) {
                match outcome {
                    Ok(_) => drop(in_use.insert(ordinal)),
                    Err(_) => first_failed = first_failed.or(Some(ordinal)),
                }
                outcomes.push(outcome.map(|machine| machine.name().to_owned()));
            }
        }

        let next = naming::next_ordinal(start, &in_use, first_failed);
        if next != recorded.unwrap_or(0) {
            let patch = json!({"metadata": {"annotations": {names::NEXT_ORDINAL: next.to_string()}}});
            self.sets.patch_any_version(set, patch).await?;
        }
        Ok(outcomes)
    }

    async fn class_works(&self, set: &Stored<MachineSet>, template: &MachineTemplate) -> bool {
        let checked = self.context.classes.check(&set.key().sibling(template.spec.class_name())).await;
        checked.inspect_err(|trouble| self.context.events.warning(set, "FailedCreate", &trouble.message)).is_ok()
    }
}

/// A `protected` Machine starts with our finalizer, which saves a write. Any other gets it once its class works.
fn new_machine(
    set: &Stored<MachineSet>,
    template: &MachineTemplate,
    name: String,
    ordinal: u64,
    protected: bool,
) -> Machine {
    let mut metadata = template.metadata.clone();
    metadata.annotations.entry(names::PRIORITY.into()).or_insert(names::DEFAULT_PRIORITY.to_string());
    metadata.annotations.insert(names::ORDINAL.into(), ordinal.to_string());
    metadata.finalizers.retain(|finalizer| finalizer != names::FINALIZER);
    metadata.finalizers.extend(protected.then(|| names::FINALIZER.into()));
    Machine {
        metadata: ObjectMeta {
            name: Some(name),
            namespace: Some(set.key().namespace.to_string()),
            labels: Some(metadata.labels),
            annotations: Some(metadata.annotations),
            finalizers: Some(metadata.finalizers),
            owner_references: Some(vec![set.as_controller()]),
            ..ObjectMeta::default()
        },
        spec: MachineSpec { provider_id: None, ..template.spec.clone() },
        status: None,
    }
}
