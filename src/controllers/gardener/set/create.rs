//! Making a set's new Machines.

use engine::rollout::naming;
use kube::api::ObjectMeta;
use machinist::api::GoDuration;
use machinist::api::gardener::{Machine, MachineSet, MachineSpec, MachineTemplate, names};
use machinist::cluster::{Error, Stored};

use crate::controllers::family::Batch;
use crate::controllers::gardener::Gardener;
use crate::controllers::gardener::family::Survey;

impl Gardener {
    pub(super) async fn create_machines(
        &self,
        own: &Survey,
        template: &MachineTemplate,
        count: u32,
    ) -> Result<Batch, Error> {
        let set = &own.set;
        let protected = count > 0 && self.class_works(set, template).await;
        let mut template = template.clone();
        let class_hash =
            protected.then(|| self.context.classes.hash(&set.key().sibling(template.spec.class_name()))).flatten();
        template.metadata.annotations.extend(class_hash.map(|hash| (names::CLASS_HASH.into(), hash)));
        if let Some(timeout) = set.parsed_annotation::<GoDuration>(names::CREATION_TIMEOUT) {
            template.metadata.annotations.insert(names::CREATION_TIMEOUT.into(), timeout.to_string());
        }
        let create = |name, ordinal| {
            let machine = new_machine(set, &template, name, ordinal, protected);
            async move { self.machines.create(&machine).await.map(drop) }
        };
        self.families
            .create_machines(own, count, |ordinal| naming::machine_name(set.name(), &set.id.uid, ordinal), create)
            .await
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
