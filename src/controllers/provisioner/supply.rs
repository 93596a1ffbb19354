//! From a Provisioner, or a Machine that was written by hand, to the pool that the scheduler buys from.

use std::collections::HashMap;
use std::sync::Arc;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::schedule::{Pool, Resources, estimate, selection};
use itertools::Itertools;
use machinist::api::Invalid;
use machinist::api::karpenter::names::{self, CAPACITY_TYPE};
use machinist::api::karpenter::{
    KubeletConfiguration, Machine, Observed, Provisioner, ProvisionerSpec, Requirement, Taint, quantities, resources,
};
use machinist::api::labels::{ARCHITECTURE, Labels, OS, ZONE};
use machinist::cloud::protocol::ON_DEMAND;
use machinist::cluster::kinds::is_measured;
use machinist::cluster::{Key, Stored};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::Provisioning;
use super::setbacks::{OfferingId, Shunned};
use crate::controllers::scheduling::catalogue::{Catalogue, Lack};

const DEFAULTS: [(&str, &str); 3] = [(CAPACITY_TYPE, ON_DEMAND), (ARCHITECTURE, "amd64"), (OS, "linux")];

/// By the Provisioner's name, for those that have been counted.
pub type Usages = HashMap<String, Resources>;

/// A pool, with what a Machine from it has to record.
pub struct Supply {
    pub pool: Pool,
    pub catalogue: Arc<Catalogue>,
    /// See [`Launch::setup`](machinist::api::karpenter::Launch::setup).
    pub setup: String,
}

impl From<Invalid> for Lack {
    fn from(invalid: Invalid) -> Self {
        Self::Trouble(Trouble::new(Reason::InvalidSpec, invalid.to_string()))
    }
}

impl Supply {
    fn new(
        catalogue: Arc<Catalogue>,
        labels: &Labels,
        requirements: &[Requirement],
        kubelet: Option<&KubeletConfiguration>,
    ) -> Self {
        let (mut types, given) = (catalogue.types.clone(), kubelet.cloned().unwrap_or_default());
        let kubelet = given.completed();
        for kind in &mut types {
            kind.allocatable = kubelet.allocatable(&kind.allocatable);
        }
        let is_offered =
            |key: &str| ProvisionerSpec::is_well_known(key) || types.iter().any(|kind| kind.labels.contains_key(key));
        let by_label = labels.iter().map(|(key, value)| selection::Requirement::equal(key, value));
        let mut all = requirements.iter().filter_map(Requirement::read).chain(by_label).collect_vec();
        let unsaid = DEFAULTS.iter().filter(|(key, _)| all.iter().all(|each| each.key != *key));
        all.extend(unsaid.map(|(key, value)| selection::Requirement::equal(key, value)).collect_vec());
        let (requirements, choices) =
            all.into_iter().partition(|each| is_offered(&each.key) || labels.contains_key(&each.key));
        let setup = hex::encode(&Sha256::digest(json!([catalogue.class_hash, given]).to_string())[..8]);
        Self {
            pool: Pool { labels: labels.clone(), requirements, choices, types, ..Pool::default() },
            catalogue,
            setup,
        }
    }

    /// By its indexes in the pool.
    pub fn offering(&self, instance_type: usize, offering: usize) -> OfferingId {
        let kind = &self.pool.types[instance_type];
        let label = |key| kind.offerings[offering].labels.get(key).cloned().unwrap_or_default();
        OfferingId {
            class: self.catalogue.class.clone(),
            class_hash: self.catalogue.class_hash.clone(),
            instance_type: kind.name.clone(),
            zone: label(ZONE),
            capacity_type: label(CAPACITY_TYPE),
        }
    }

    fn set_aside(&mut self, shunned: &Shunned) {
        if shunned.offerings.is_empty() {
            return;
        }
        for kind in 0..self.pool.types.len() {
            for offering in 0..self.pool.types[kind].offerings.len() {
                self.pool.types[kind].offerings[offering].available =
                    !shunned.all && !shunned.offerings.contains(&self.offering(kind, offering));
            }
        }
    }
}

/// A Machine counts from when it is planned until it is gone.
pub fn usage(machines: &[Arc<Stored<Machine>>]) -> Resources {
    let mut total = Resources::default();
    machines.iter().filter_map(|machine| machine.launch()).for_each(|launch| total.add(&resources(&launch.capacity)));
    total
}

fn headroom(spec: &ProvisionerSpec, used: impl FnOnce() -> Resources) -> Resources {
    let Some(limits) = &spec.limits else { return Resources::default() };
    let mut left = resources(&limits.resources);
    left.spend(&used(), 1);
    left
}

impl Provisioning {
    pub(super) fn class_of(&self, provisioner: &Stored<Provisioner>) -> Result<Key, Invalid> {
        match &provisioner.spec.as_ref().map_err(Clone::clone)?.provider_ref {
            Some(class) => {
                class.resolve("spec.providerRef", self.home()).map(|(namespace, name)| Key::new(namespace, name))
            }
            None => Ok(Key::new(self.home(), &format!("provisioner-{}", provisioner.name()))),
        }
    }

    /// As its spec and its class give it, before anything is learnt from its machines.
    pub(super) fn bare_supply(&self, provisioner: &Stored<Provisioner>) -> Result<Supply, Lack> {
        let (spec, class) = (provisioner.spec.as_ref().map_err(Clone::clone)?, self.class_of(provisioner)?);
        let is_another = |class: Arc<Stored<_>>| !class.owners.iter().any(|owner| *owner.uid == *provisioner.id.uid);
        if spec.provider.is_some() && self.context.classes.cache.get(&class).is_some_and(is_another) {
            return Err(Invalid::new(
                "spec.provider",
                format!("it needs the name of MachineClass {class}, which is not its own"),
            )
            .into());
        }
        let supply = Supply::new(
            self.scheduling.catalogues.get(&class)?,
            &spec.labels,
            &spec.requirements,
            spec.kubelet_configuration.as_ref(),
        );
        if let Some(contradiction) = supply.pool.contradiction() {
            return Err(Lack::Trouble(Trouble::new(
                Reason::Unsatisfiable,
                format!("spec.requirements: {contradiction}"),
            )));
        }
        Ok(supply)
    }

    pub(super) fn supply(&self, provisioner: &Stored<Provisioner>) -> Result<Supply, Lack> {
        let (mut supply, spec) = (self.bare_supply(provisioner)?, provisioner.spec.as_ref().map_err(Clone::clone)?);
        let machines = self.machines_of(provisioner.key());
        let observed = self.observed(provisioner, &supply.setup, &machines);
        estimate::correct(&mut supply.pool.types, |name| observed.allocatable.get(name).map(resources));
        supply.set_aside(&self.setbacks.of(&supply.catalogue));
        let pool = &mut supply.pool;
        pool.labels.insert(names::PROVISIONER.into(), provisioner.name().into());
        // A pod may ask for these two, which every Node gets in the end.
        pool.labels.extend([names::REGISTERED, names::INITIALIZED].map(|key| (key.into(), "true".into())));
        (pool.name, pool.weight) = (provisioner.name().into(), spec.weight.unwrap_or(0));
        (pool.taints, pool.headroom) =
            (spec.taints.iter().map(Taint::read).collect(), headroom(spec, || usage(&machines)));
        Ok(supply)
    }

    /// For a Machine that has no launch yet. One that names a Provisioner is held to its limits.
    pub(super) fn supply_for(&self, machine: &Stored<Machine>, usages: &mut Usages) -> Result<Supply, Lack> {
        const FIELD: &str = "spec.machineTemplateRef";
        let spec = machine.spec.as_ref().map_err(Clone::clone)?;
        let class =
            spec.machine_template_ref.as_ref().ok_or_else(|| Invalid::new(FIELD, "must name a MachineClass"))?;
        let (namespace, name) = class.resolve(FIELD, self.home())?;
        let mut supply = Supply::new(
            self.scheduling.catalogues.get(&Key::new(namespace, name))?,
            &machine.labels,
            &spec.requirements,
            spec.kubelet.as_ref(),
        );
        // One that came with its VM needs no more capacity.
        if machine.provider_id().is_none() {
            supply.set_aside(&self.setbacks.of(&supply.catalogue));
            if let Some(provisioner) = machine.provisioner().and_then(|name| self.provisioners.get(&Key::global(name)))
                && let Ok(limited) = &provisioner.spec
            {
                let used = usages.entry(provisioner.name().into());
                supply.pool.headroom =
                    headroom(limited, || used.or_insert_with(|| usage(&self.machines_of(provisioner.key()))).clone());
            }
        }
        Ok(supply)
    }

    /// What is recorded, overruled by the Nodes that there are: by the smallest of each instance type.
    pub(super) fn observed(
        &self,
        provisioner: &Stored<Provisioner>,
        setup: &str,
        machines: &[Arc<Stored<Machine>>],
    ) -> Observed {
        let recorded =
            provisioner.json_annotation::<Observed>(names::OBSERVED).filter(|recorded| recorded.setup == setup);
        let mut observed = recorded.unwrap_or_else(|| Observed { setup: setup.into(), ..Observed::default() });
        let seen = machines.iter().filter_map(|machine| {
            let (launch, node) = (machine.launch().filter(|launch| launch.setup == setup)?, self.node_of(machine)?);
            Some((launch.instance_type, node.allocatable.clone()))
        });
        for (name, nodes) in seen.unique().into_group_map() {
            let amounts = nodes
                .iter()
                .flat_map(|node| node.iter())
                .filter(|(resource, amount)| is_measured(resource) && *amount > 0);
            observed.allocatable.insert(name, quantities(&amounts.into_grouping_map().min().into_iter().collect()));
        }
        observed
    }
}
