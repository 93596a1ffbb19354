//! Writing down what was chosen: as new Machines, or on one that was written by hand.

use std::sync::Arc;

use engine::Reason;
use engine::lifecycle::Trouble;
use engine::rollout::naming;
use engine::schedule::{self, Needs, Place, Problem, Shared};
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use machinist::api::gardener::names::ORDINAL;
use machinist::api::karpenter::{
    ClassRef, Inherited, Launch, Machine, MachineSpec, Provisioner, Replacement, Requests, Requirement, names,
    quantities, resources,
};
use machinist::api::labels::{ALIASES, INSTANCE_TYPE, Labels, ZONE};
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Error, Stored};
use serde_json::json;

use super::Provisioning;
use super::machine::report_unchosen;
use super::setbacks::OfferingId;
use super::supply::{Supply, Usages};
use crate::controllers::numbering::Numbering;
use crate::controllers::scheduling::catalogue::Lack;
use crate::controllers::scheduling::{ATTACHMENTS, promises};

pub struct Source {
    pub provisioner: Arc<Stored<Provisioner>>,
    pub supply: Supply,
}

#[derive(Clone, Copy)]
pub enum Occasion<'a> {
    Lone,
    /// The machines are reserved for their pods.
    Burst,
    /// They are the replacements of the move with this id.
    Command(&'a str),
}

impl Supply {
    /// The Machine's record of the choice, and the labels that its Node will have.
    fn settle(&self, chosen: &schedule::Launch) -> (Launch, Labels) {
        let kind = &self.pool.types[chosen.instance_type];
        let layers = [&chosen.chosen, &self.pool.labels, &kind.labels, &kind.offerings[chosen.offering].labels];
        let mut labels: Labels =
            layers.into_iter().flatten().map(|(key, value)| (key.clone(), value.clone())).collect();
        labels.retain(|key, _| key != names::REGISTERED && key != names::INITIALIZED);
        // A pod that asks for one of these was planned for by the key that it stands for.
        labels.extend(
            ALIASES.iter().filter_map(|(alias, key)| Some(((*alias).into(), labels.get(*key)?.clone()))).collect_vec(),
        );
        let OfferingId { class, class_hash, instance_type, zone, capacity_type } =
            self.offering(chosen.instance_type, chosen.offering);
        let launch = Launch {
            class_namespace: class.namespace.to_string(),
            class: class.name.to_string(),
            class_hash,
            setup: self.setup.clone(),
            instance_type,
            zone,
            capacity_type,
            price_micros: chosen.price,
            capacity: quantities(&kind.capacity),
            allocatable: quantities(&kind.allocatable),
            inherited: None,
        };
        (launch, labels)
    }
}

impl Source {
    fn machine(&self, name: &str, chosen: &schedule::Launch, pods: &[Arc<Pod>]) -> Machine {
        let (spec, (mut launch, labels)) =
            (self.provisioner.spec.clone().unwrap_or_default(), self.supply.settle(chosen));
        launch.inherited = Some(Inherited { labels: spec.labels, annotations: spec.annotations.clone() });
        let pinned = [names::PROVISIONER, INSTANCE_TYPE, ZONE, names::CAPACITY_TYPE];
        let mut requirements = spec.requirements;
        requirements.retain(|requirement| !pinned.contains(&requirement.key.as_str()));
        requirements.extend(pinned.iter().filter_map(|key| Some(Requirement::equal(key, labels.get(*key)?))));
        let mut requests = quantities(&chosen.requests);
        requests.retain(|resource, _| !resource.starts_with(ATTACHMENTS));
        let own_class = || ClassRef { name: self.supply.catalogue.class.to_string(), ..ClassRef::default() };
        let mut machine = Machine::new(
            name,
            MachineSpec {
                taints: spec.taints,
                startup_taints: spec.startup_taints,
                requirements,
                resources: Some(Requests { requests }),
                kubelet: spec.kubelet_configuration,
                machine_template_ref: Some(spec.provider_ref.unwrap_or_else(own_class)),
            },
        );
        let mut annotations = spec.annotations;
        annotations.extend(spec.provider.map(|inline| (names::INLINE_PROVIDER.into(), json!(inline).to_string())));
        annotations.insert(names::LAUNCH.into(), json!(launch).to_string());
        annotations.insert(names::PLANNED_PODS.into(), chosen.pods.iter().map(|&pod| pods[pod].tag()).join(","));
        (machine.metadata.labels, machine.metadata.annotations) = (Some(labels), Some(annotations));
        machine.metadata.owner_references =
            Some(vec![OwnerReference { controller: None, ..self.provisioner.as_controller() }]);
        machine
    }
}

impl Provisioning {
    /// The Provisioners that can be bought from, and a word on each of the others. Or else until when to wait for that.
    pub(super) fn sources(&self) -> Result<(Vec<Source>, Vec<String>), Timestamp> {
        let (mut sources, mut unusable) = (Vec::new(), Vec::new());
        for provisioner in self.served().into_iter().filter(|provisioner| !provisioner.deleted) {
            match self.supply(&provisioner) {
                Ok(supply) => sources.push(Source { provisioner, supply }),
                Err(Lack::Fetching(until)) if Timestamp::now() < until => return Err(until),
                Err(_) => unusable.push(format!("Provisioner {} is not Ready", provisioner.name())),
            }
        }
        Ok((sources, unusable))
    }

    pub(super) async fn launch_all(
        &self,
        launches: &[schedule::Launch],
        pods: &[Arc<Pod>],
        sources: &[Source],
        occasion: Occasion<'_>,
    ) -> Result<(), Error> {
        let mut batches = Vec::new();
        for (pool, launches) in launches.iter().into_group_map_by(|launch| launch.pool) {
            batches.push(self.launch_from(&sources[pool], launches, pods, occasion));
        }
        join_all(batches).await.into_iter().collect()
    }

    async fn launch_from(
        &self,
        source: &Source,
        launches: Vec<&schedule::Launch>,
        pods: &[Arc<Pod>],
        occasion: Occasion<'_>,
    ) -> Result<(), Error> {
        let (parent, launches) = (&*source.provisioner, &launches);
        let create = |index: usize, name: String, ordinal: u64| async move {
            let (chosen, mut machine) = (launches[index], source.machine(&name, launches[index], pods));
            let annotations = machine.metadata.annotations.get_or_insert_default();
            annotations.insert(ORDINAL.into(), ordinal.to_string());
            annotations.extend(match occasion {
                Occasion::Lone => None,
                Occasion::Burst => Some((names::RESERVED.into(), "true".into())),
                Occasion::Command(id) => {
                    let seats = chosen.pods.iter().counts_by(|&pod| promises::seat(&pods[pod])).into_iter().collect();
                    Some((names::REPLACES.into(), json!(Replacement { id: id.into(), seats, open: false }).to_string()))
                }
            });
            let (machine, offering) =
                (self.machines.create(&machine).await?, source.supply.offering(chosen.instance_type, chosen.offering));
            let message =
                format!("Launching {offering} for {} pods, which ask for {}", chosen.pods.len(), chosen.requests);
            self.context.events.normal(&machine, "Planned", &message);
            Ok(())
        };
        let own = self.machines_of(parent.key());
        let name = |ordinal| naming::machine_name(parent.name(), &parent.id.uid, ordinal);
        let numbering = Numbering {
            parents: &self.provisioners,
            machines: &self.machines,
            parent,
            own: own.iter().map(Arc::as_ref).collect(),
            name,
        };
        let outcomes = numbering.create(launches.len(), create).await?;
        let mut nominated = Vec::new();
        for (launch, name) in launches.iter().zip(&outcomes) {
            nominated.extend(name.iter().flat_map(|name| launch.pods.iter().map(|&pod| (&*pods[pod], name.as_str()))));
        }
        self.planner.nominate(nominated.into_iter().filter(|(pod, _)| pod.node.is_none()));
        let refusal = outcomes.into_iter().find_map(Result::err);
        if let Some(refusal) = refusal.as_ref().filter(|error| error.is_permanent()) {
            self.context.events.warning(parent, "FailedCreate", &refusal.to_string());
        }
        refusal.map_or(Ok(()), Err)
    }

    /// Whether some are left without a choice.
    pub(super) async fn choose_for_handwritten(&self) -> Result<bool, Error> {
        let mut machines = self.machines.all();
        machines.retain(|machine| !machine.deleted && machine.annotation(names::LAUNCH).is_none());
        machines.sort_by_key(|machine| (machine.created, machine.key().clone()));
        let (mut some_left, mut usages) = (false, Usages::new());
        for machine in machines {
            // Thousands may be stuck as they were, with nothing to write.
            tokio::task::yield_now().await;
            let written = match self.choose(&machine, &mut usages) {
                Ok((launch, labels)) => {
                    let added = labels.keys().filter(|key| !machine.labels.contains_key(*key)).collect_vec();
                    let annotations = json!({names::LAUNCH: json!(launch).to_string(), names::CHOSEN_LABELS: json!(added).to_string()});
                    let patch = json!({"metadata": {"labels": labels, "annotations": annotations}});
                    let written = self.machines.patch(&machine, patch).await;
                    if let (Ok(_), Some(used)) = (&written, machine.provisioner().and_then(|name| usages.get_mut(name)))
                    {
                        used.add(&resources(&launch.capacity));
                    }
                    written
                }
                Err(lack) => {
                    some_left = true;
                    let Lack::Trouble(trouble) = lack else { continue };
                    self.context.events.warning(&machine, trouble.reason.as_str(), &trouble.message);
                    self.machines.set_status(&machine, &report_unchosen(&machine, trouble)).await
                }
            };
            match written {
                Err(error) if error.is_permanent() => {
                    self.context.events.warning(&machine, "FailedUpdate", &error.to_string());
                }
                outcome => drop(outcome?),
            }
        }
        Ok(some_left)
    }

    fn choose(&self, machine: &Stored<Machine>, usages: &mut Usages) -> Result<(Launch, Labels), Lack> {
        let supply = self.supply_for(machine, usages)?;
        let asked =
            machine.spec.iter().flat_map(|spec| &spec.resources).map(|asked| resources(&asked.requests)).next_back();
        let needs = Needs { requests: asked.unwrap_or_default(), ..Needs::default() };
        let pod = schedule::Pod { needs: Shared::new(needs), labels: Shared::default(), place: Place::Wanted };
        let plan = schedule::plan(&Problem { pods: vec![pod], pools: vec![supply.pool.clone()], ..Problem::default() });
        plan.launches.first().map(|chosen| supply.settle(chosen)).ok_or_else(|| {
            let obstacle = || plan.leftovers.iter().flat_map(|leftover| &leftover.obstacles).join("");
            let why = supply.pool.contradiction().unwrap_or_else(obstacle);
            Lack::Trouble(Trouble::new(Reason::Unsatisfiable, format!("spec.requirements and spec.resources: {why}")))
        })
    }
}
