//! Making a set's new Machines, and their providers' objects.

use engine::rollout::naming;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use machinist::api::cluster_api::{Machine, MachineSpec, Naming, SetSpec, names};
use machinist::api::gardener::names::ORDINAL;
use machinist::cluster::{Error, External};

use super::{Failure, Set, flowing};
use crate::controllers::cluster_api::Management;
use crate::controllers::cluster_api::family::Survey;
use crate::controllers::cluster_api::kit::{Kit, Mould};
use crate::controllers::cluster_api::metadata::Marks;

impl Management {
    pub(super) async fn create_machines(
        &self,
        own: &Survey,
        spec: &SetSpec,
        count: u32,
    ) -> Result<Result<(), Failure>, Error> {
        let set = &own.set;
        if count == 0 {
            return Ok(Ok(()));
        }
        let kit = match self.kit(&set.key().sibling(&spec.cluster_name), &spec.template.spec).await {
            Ok(kit) => kit,
            Err(trouble) => return Ok(Err(Failure::new(trouble.reason.as_str(), &trouble))),
        };
        let name = |ordinal| match spec.machine_naming_strategy.as_ref().and_then(|naming| naming.template.as_deref()) {
            Some(template) => naming::machine_name_by(
                |random| Naming::spell(template, &spec.cluster_name, set.name(), random),
                &set.id.uid,
                ordinal,
            ),
            None => naming::machine_name(set.name(), &set.id.uid, ordinal),
        };
        let create = |name, ordinal| self.create_machine(set, spec, &kit, name, ordinal);
        let Some(refusal) = self.families.create_machines(own, count, name, create).await?.refusal else {
            return Ok(Ok(()));
        };
        let concerns = |mould: &Option<Mould>| {
            mould.as_ref().is_some_and(|mould| refusal.to_string().contains(&format!(" {} ", mould.reference("").kind)))
        };
        let reason = match (concerns(&kit.bootstrap), concerns(&kit.infrastructure)) {
            (true, _) => "BootstrapTemplateCloningFailed",
            (_, true) => "InfrastructureTemplateCloningFailed",
            _ => "MachineCreationFailed",
        };
        Ok(Err(Failure::new(reason, &refusal)))
    }

    /// Its name is tried again until it is known to be made or refused, so clones that a crash has left are used.
    async fn create_machine(
        &self,
        set: &Set,
        spec: &SetSpec,
        kit: &Kit,
        name: String,
        ordinal: u64,
    ) -> Result<(), Error> {
        let flowing = flowing(set, spec);
        let mut marks = Marks::inheriting(set, &flowing);
        // A provider may run under a filter of its own, which the template then names.
        let mut for_clones =
            Marks { owners: vec![OwnerReference { controller: None, ..set.as_controller() }], ..marks.clone() };
        for_clones.metadata.labels.remove(names::WATCH_FILTER);
        for_clones.metadata.labels.extend(flowing.labels);

        marks.hold(names::MACHINE_FINALIZER);
        marks.annotate(ORDINAL, Some(ordinal.to_string()));
        marks.annotate(names::BLUEPRINT, kit.blueprint.as_ref().map(ToString::to_string));
        let template = &spec.template.spec;
        let mut wanted = MachineSpec {
            cluster_name: spec.cluster_name.clone(),
            version: template.full_version(),
            provider_id: None,
            ..template.clone()
        };
        wanted.bootstrap.config_ref = kit.bootstrap.as_ref().map(|mould| mould.reference(&name));
        kit.infrastructure.as_ref().inspect(|mould| wanted.infrastructure_ref = mould.reference(&name));
        let machine = Machine { metadata: marks.named(&set.key().namespace, &name), spec: wanted, status: None };

        self.try_out(kit, &name, &for_clones).await?;
        let making = async {
            for mould in kit.moulds() {
                match self.externals.create(&mould.clone_as(&name, for_clones.clone()), false).await {
                    Err(error) if error.is_already_exists() && self.spare_clone(set, mould, &name).await?.is_some() => {
                    }
                    outcome => outcome?,
                }
            }
            self.families.machines.create(&machine).await.map(drop)
        };
        let outcome = making.await;
        if outcome.as_ref().is_err_and(Error::is_permanent) {
            for mould in kit.moulds() {
                if let Ok(Some(clone)) = self.spare_clone(set, mould, &name).await {
                    self.externals.delete(&clone).await?;
                }
            }
        }
        outcome
    }

    /// A clone that the set has made, and that no Machine has taken.
    async fn spare_clone(&self, set: &Set, mould: &Mould, name: &str) -> Result<Option<External>, Error> {
        let clone = self.externals.get(&set.key().namespace, &mould.reference(name)).await?;
        let is_spare = |clone: &External| clone.object.owner_references().iter().any(|owner| *owner.uid == *set.id.uid);
        Ok(clone.filter(|clone| is_spare(clone) && clone.object.metadata.deletion_timestamp.is_none()))
    }
}
