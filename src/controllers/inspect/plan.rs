//! What would follow from manifests, or from the cluster as it is.

use std::collections::{BTreeMap, HashMap, HashSet};

use engine::count;
use engine::disrupt::forecast::{Exchange, forecast};
use engine::keep::{Blocker, Removal};
use engine::rollout::forecast::{Forecast, MOST_REPLICAS, Origin};
use engine::rollout::{ReplicaState, sizes};
use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::api::manifest::Manifest;
use machinist::cluster::Lookup;
use serde::Serialize;
use serde_json::Value;

use super::causes::{differences, kept_back, unknown_types};
use super::explain::NO_SOURCE;
use super::model::{Deployment, Machine, Outlook, Placing, Price, Provisioner, Shape, Subject};
use super::overlay::Overlaid;
use super::{Error, Inspector};
use crate::controllers::scheduling::catalogue::Lack;

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub changes: Vec<Change>,
    /// Pending pods that would get no machine.
    pub unplaced: Vec<Unplaced>,
    pub warnings: Vec<String>,
    /// What could change machines, and is missing from the rest. With any, the plan has failed.
    pub not_previewed: Vec<String>,
    pub price_before: Price,
    pub price_after: Price,
}

/// Of one deployment or Provisioner. Machines are given by their names.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    pub object: Subject,
    pub causes: Vec<String>,
    /// Beyond those that replace one.
    pub created: u32,
    pub replaced: Vec<String>,
    pub updated_in_place: Vec<String>,
    pub removed: Vec<String>,
    /// All the VMs that it would make.
    pub new_machines: Vec<NewMachines>,
    pub waves: u32,
    pub peak_machines: u32,
    pub lowest_available: u32,
    pub pods_moved: Vec<String>,
    pub blockers: Vec<String>,
    /// Those of the machines that would go, or wait for consent to.
    pub local_volumes: Vec<LocalVolume>,
    /// What it would be left waiting for.
    pub then_waits: Option<String>,
    pub price_before: Price,
    pub price_after: Price,
}

#[derive(Debug, Serialize)]
pub struct NewMachines {
    pub count: usize,
    #[serde(flatten)]
    pub shape: Shape,
}

#[derive(Debug, Serialize)]
pub struct LocalVolume {
    pub machine: String,
    pub volume: String,
    pub claim: String,
    /// Its data would be lost. Otherwise it keeps its machine.
    pub discarded: bool,
}

#[derive(Debug, Serialize)]
pub struct Unplaced {
    pub pods: Vec<String>,
    pub reasons: Vec<String>,
}

/// What becomes of a pool's machines.
#[derive(Default)]
struct Fates<'a> {
    all: Vec<&'a Machine>,
    new: Vec<Shape>,
    /// Those that are only removed come first.
    gone: Vec<&'a Machine>,
    replaced: usize,
    /// They would go, but for their local volumes.
    withheld: Vec<&'a Machine>,
    /// They are drained for it.
    updated: Vec<&'a Machine>,
    /// They only get new settings.
    amended: Vec<&'a Machine>,
}

impl Inspector {
    /// Those of the `manifests` that have no namespace go to this one. If it is `confined`, the deployments of
    /// namespaces that they do not touch are left out.
    pub async fn plan(&self, manifests: &[Manifest], namespace: &str, confined: bool) -> Result<Plan, Error> {
        let price_before: HashMap<_, _> =
            self.machines().iter().map(|machine| (machine.subject.clone(), self.price(machine))).collect();
        let mut overlaid = self.overlay(manifests, namespace).await?;
        let is_served = |subject: &Subject| subject.api.is_some_and(|api| self.served.contains(&api));
        let (mut deployments, mut warnings) = (self.deployments(&|_| true), std::mem::take(&mut overlaid.warnings));
        deployments.retain(|deployment| is_served(&deployment.subject));
        let mut not_previewed = std::mem::take(&mut overlaid.not_previewed);
        deployments.iter().try_for_each(|each| ensure_playable(&each.subject, "spec.replicas", each.replicas))?;
        let groups = self.loops.autoscaler.as_ref().map(|autoscaler| autoscaler.standings()).unwrap_or_default();
        let (groups, complaints) = groups;
        groups.iter().try_for_each(|(subject, group)| ensure_playable(subject, "its minimum size", group.sizes.min))?;
        if self.scheduling.target.pods.any(&Lookup::Unbound) {
            self.assume_nodes(&deployments);
        }
        let (outlook, mut changes) = (self.outlook(true).await, Vec::new());
        overlaid.namespaces.insert(namespace.into());
        deployments.retain(|Deployment { subject, .. }| {
            !confined
                || overlaid.namespaces.contains(&*subject.key.namespace)
                || (!manifests.is_empty() && outlook.increases.contains_key(subject))
        });
        for mut deployment in deployments {
            let subject = deployment.subject.clone();
            let cause = outlook.increases.get(&subject).map(|(replicas, cause)| {
                deployment.replicas = *replicas;
                format!("the autoscaler, for {cause}")
            });
            ensure_playable(&subject, "the size that it would grow to", deployment.replicas)?;
            not_previewed.extend(self.blind_spot(&deployment, &outlook).map(|why| format!("{subject}: {why}")));
            warnings.extend((deployment.released > 0).then(|| {
                format!(
                    "The selector of {subject} no longer matches {} of its machines, which would stay without it.",
                    deployment.released
                )
            }));
            warnings.extend(deployment.halt.as_ref().map(|why| format!("{subject} is left as it is: {why}")));
            if deployment.halt.is_none() {
                let change = self.roll(&deployment, cause, &outlook, &overlaid);
                warnings.extend(kept_back(&deployment, change.as_ref(), &overlaid.edited_classes));
                warnings.extend(change.iter().flat_map(unknown_types));
                changes.extend(change);
            }
        }
        for provisioner in self.provisioners().into_iter().filter(|provisioner| is_served(&provisioner.subject)) {
            let about = |text: &String| format!("{}: {text}", provisioner.subject);
            match &provisioner.unusable {
                Some(why) => not_previewed.push(about(why)),
                None => warnings.extend(provisioner.problems.iter().map(|(problem, _)| about(problem))),
            }
            let drifted = provisioner.machines.iter().filter(|(_, drift)| drift.is_some());
            let stays = drifted
                .filter_map(|(machine, _)| outlook.stays.get(&machine.subject))
                .map(|(why, _)| why)
                .filter(|why| why.0 != Outlook::GOES);
            let stays = stays.map(|(_, message)| message).sorted().dedup_with_count();
            warnings.extend(stays.map(|(machines, why)| {
                format!("{}: {machines} of its drifted machines would stay for now. {why}", provisioner.subject)
            }));
            changes.extend(self.provision(&provisioner, &outlook, &overlaid));
        }
        warnings.extend(complaints);

        let price_before: Price = price_before.into_values().collect();
        let mut price_after = price_before;
        for Change { price_before: old, price_after: new, .. } in &changes {
            price_after.micros = price_after.micros.saturating_add(new.micros).saturating_sub(old.micros);
            price_after.unpriced_machines =
                (price_after.unpriced_machines + new.unpriced_machines).saturating_sub(old.unpriced_machines);
        }
        Ok(Plan { changes, unplaced: self.unplaced(&outlook), warnings, not_previewed, price_before, price_after })
    }

    /// Why the plan cannot say what would become of the deployment's machines.
    fn blind_spot(&self, deployment: &Deployment, outlook: &Outlook) -> Option<String> {
        let (classes, class) = (&self.loops.context.classes, (deployment.source)(&deployment.template).0?);
        // That it is absent is known for certain, and is reported as what the rollout waits for.
        classes.cache.get(&class)?;
        if let (None, Some(sizes::Wait::Obstacle(why))) = (&deployment.halt, deployment.pool().sizes().wait) {
            return Some(why);
        }
        let Err(Lack::Trouble(lack)) = self.scheduling.catalogues.get(&class) else { return None };
        let is_unready_for = |placing: &Placing| {
            let Placing::Refused(objections) = placing else { return false };
            objections.iter().any(|(by, why)| by.as_ref() == Some(&deployment.subject) && why.0 == "NotReady")
        };
        outlook.placings.values().any(is_unready_for).then_some(lack.message)
    }

    /// Groups come first, as in the manager.
    pub(super) async fn outlook(&self, unhurried: bool) -> Outlook {
        let mut outlook = Outlook::default();
        if let Some(autoscaler) = &self.loops.autoscaler {
            autoscaler.preview(&mut outlook).await;
        }
        let karpenter = self.loops.karpenter.as_ref().filter(|_| self.served.contains(&Api::Provisioner));
        karpenter.inspect(|karpenter| karpenter.preview(&mut outlook, unhurried));
        outlook
    }

    fn roll(
        &self,
        deployment: &Deployment,
        scaled_by: Option<String>,
        outlook: &Outlook,
        overlaid: &Overlaid,
    ) -> Option<Change> {
        let mut pool = deployment.pool();
        let is_unneeded =
            |machine: &Machine| outlook.stays.get(&machine.subject).is_some_and(|(why, _)| why.0 == Outlook::GOES);
        let members = pool.sets.iter_mut().flat_map(|set| &mut set.members).zip(deployment.machines());
        let unneeded = count(
            members
                .filter(|(_, (machine, _))| is_unneeded(machine))
                .map(|(member, _)| member.state = ReplicaState::Dismissed),
        );
        pool.replicas = pool.replicas.saturating_sub(unneeded);
        let Forecast { made, removed, withheld, updated, waves, peak, lowest, wait } = pool.forecast();

        let machine = |&(set, member): &Origin| &deployment.sets[set].machines[member].0;
        let templates = deployment.sets.iter().map(|set| &set.template).chain([&deployment.template]);
        let new = templates
            .zip(made)
            .flat_map(|(template, made)| vec![self.next_shape(deployment, template); made as usize])
            .collect_vec();
        let current = deployment
            .current()
            .map(|set| (set, differences(deployment, set).1))
            .filter(|(_, fields)| !fields.is_empty());
        let gone = removed.iter().map(machine).collect_vec();
        let going: HashSet<&Subject> = gone.iter().map(|machine| &machine.subject).collect();
        let staying = current.iter().flat_map(|(set, _)| &set.machines).map(|(machine, _)| machine);
        let amended = staying.filter(|machine| !machine.deleted && !going.contains(&machine.subject)).collect_vec();

        let is_counted = |state: ReplicaState| !state.is_going() && state != ReplicaState::SetAside;
        let before = count(deployment.machines().filter(|(_, member)| is_counted(member.state)));
        let resized =
            (before != deployment.replicas).then(|| format!("spec.replicas: {before} → {}", deployment.replicas));
        let mut causes =
            Vec::from_iter(scaled_by.map(|by| format!("{by}: {before} → {}", deployment.replicas)).or(resized));
        causes.extend((unneeded > 0).then(|| "the autoscaler, for nodes that are unneeded".into()));
        let old = deployment.sets.iter().take(deployment.sets.len() - usize::from(deployment.has_current));
        causes
            .extend(old.filter(|set| !set.machines.is_empty()).flat_map(|set| differences(deployment, set).0).unique());
        causes.extend(
            current
                .iter()
                .filter(|_| !amended.is_empty())
                .flat_map(|(_, fields)| fields.iter().map(|field| format!("{field} (in place)"))),
        );
        causes.extend(
            deployment
                .machines()
                .any(|(_, member)| member.state == ReplicaState::Failed)
                .then(|| "machines that have failed".into()),
        );

        let all = deployment.machines().map(|(machine, _)| machine).collect();
        let fates = Fates {
            all,
            replaced: new.len().min(gone.len()),
            new,
            gone,
            withheld: withheld.iter().map(machine).filter(|machine| !machine.deleted).collect(),
            updated: updated.iter().map(machine).collect(),
            amended,
        };
        let then_waits = wait.filter(|wait| !matches!(wait, sizes::Wait::NewMachines(_))).map(|wait| wait.to_string());
        let change = self.change(&deployment.subject, causes, &fates, overlaid)?;
        Some(Change { waves, peak_machines: peak, lowest_available: lowest, then_waits, ..change })
    }

    fn next_shape(&self, deployment: &Deployment, template: &Value) -> Shape {
        let (class, zone) = (deployment.source)(template);
        let Some(catalogue) = self.catalogue(class.as_ref()) else { return Shape::default() };
        let (instance_type, zone) = (catalogue.default_type.clone(), zone.unwrap_or(catalogue.default_zone.clone()));
        Shape { price: catalogue.price(&instance_type, &zone), instance_type, zone }
    }

    fn provision(&self, provisioner: &Provisioner, outlook: &Outlook, overlaid: &Overlaid) -> Option<Change> {
        let (subject, all) =
            (&provisioner.subject, provisioner.machines.iter().map(|(machine, _)| machine).collect_vec());
        let by_name: HashMap<_, _> = all.iter().map(|machine| (&machine.subject, *machine)).collect();
        let (mut fates, mut causes, mut replaced, mut exchanges) =
            (Fates::default(), Vec::new(), Vec::new(), Vec::new());
        for launch in &outlook.launches {
            let new =
                launch.new.iter().filter(|(owner, _)| owner == subject).map(|(_, shape)| shape.clone()).collect_vec();
            let old = launch.old.iter().filter_map(|(_, machine)| by_name.get(machine).copied()).collect_vec();
            causes.extend((!new.is_empty() || !old.is_empty()).then(|| launch.cause.clone()));
            exchanges.push(Exchange { new: new.len(), old: old.len(), replaces: !launch.new.is_empty() });
            if launch.new.is_empty() { &mut fates.gone } else { &mut replaced }.extend(old);
            fates.new.extend(new);
        }
        let in_service = all.iter().filter(|machine| machine.is_in_service()).count();
        let figures = forecast(all.len(), in_service, provisioner.budget, &exchanges);
        (fates.all, fates.replaced) = (all, replaced.len());
        fates.gone.extend(replaced);
        let is_withheld = |machine: &&Machine| {
            let stay = outlook.stays.get(&machine.subject).map(|(why, _)| why.0);
            stay == Some("LocalVolume")
        };
        let drifted = provisioner.machines.iter().filter(|(_, drift)| drift.is_some()).map(|(machine, _)| machine);
        fates.withheld = drifted.filter(is_withheld).collect();
        let [waves, peak_machines, lowest_available] =
            [figures.waves, figures.peak, figures.lowest].map(|number| count(0..number));
        Some(Change {
            waves,
            peak_machines,
            lowest_available,
            ..self.change(subject, causes.into_iter().unique().collect(), &fates, overlaid)?
        })
    }

    /// `None` if nothing would change. The figures of its rollout are left to the caller.
    fn change(&self, object: &Subject, causes: Vec<String>, fates: &Fates, overlaid: &Overlaid) -> Option<Change> {
        let Fates { all, new, gone, replaced, withheld, updated, amended } = fates;
        if new.is_empty() && [gone, withheld, updated, amended].iter().all(|machines| machines.is_empty()) {
            return None;
        }
        let names = |machines: &[&Machine]| {
            machines.iter().map(|machine| machine.subject.key.name.to_string()).sorted().collect_vec()
        };
        let (mut pods_moved, mut blockers) = (Vec::new(), Vec::new());
        let drained = gone.iter().map(|machine| (machine, Removal::Replacement));
        for (machine, removal) in drained.chain(updated.iter().map(|machine| (machine, Removal::Maintenance))) {
            let Some((occupancy, node)) = machine.occupancy.as_ref().zip(machine.node.as_ref()) else { continue };
            let mut pods = occupancy.pods();
            pods.extend(overlaid.succeeded.get(&node.id.key.name).into_iter().flatten().cloned());
            pods_moved.extend(pods.iter().filter(|pod| pod.is_workload()).map(|pod| pod.id.key.to_string()));
            blockers.extend(occupancy.blockers_among(&pods, removal));
        }
        let going: HashSet<&Subject> = gone.iter().map(|machine| &machine.subject).collect();
        let staying = all.iter().filter(|machine| !machine.deleted && !going.contains(&machine.subject));
        let (removed, replaced) = gone.split_at(gone.len() - replaced);
        Some(Change {
            object: object.clone(),
            causes,
            created: count(replaced.len()..new.len()),
            replaced: names(replaced),
            updated_in_place: names(&[&updated[..], amended].concat()),
            removed: names(removed),
            new_machines: new
                .iter()
                .sorted()
                .dedup_with_count()
                .map(|(count, shape)| NewMachines { count, shape: shape.clone() })
                .collect(),
            waves: 0,
            peak_machines: 0,
            lowest_available: 0,
            pods_moved: pods_moved.into_iter().sorted().collect(),
            blockers: describe_blockers(&blockers),
            local_volumes: gone.iter().chain(withheld).flat_map(|machine| local_volumes(machine)).collect(),
            then_waits: None,
            price_before: all.iter().map(|machine| self.price(machine)).collect(),
            price_after: staying
                .map(|machine| self.price(machine))
                .chain(new.iter().map(|shape| shape.price))
                .collect(),
        })
    }

    fn unplaced(&self, outlook: &Outlook) -> Vec<Unplaced> {
        let mut by_reasons = BTreeMap::<Vec<String>, Vec<String>>::new();
        for pod in self.scheduling.target.pods.find(&Lookup::Unbound) {
            if let Some(Placing::Refused(objections)) = outlook.placings.get(&pod.id.uid) {
                let reasons = objections
                    .iter()
                    .map(|(by, (_, why))| by.as_ref().map_or(why.clone(), |by| format!("{by}: {why}")));
                by_reasons
                    .entry(reasons.chain(objections.is_empty().then(|| NO_SOURCE.into())).collect())
                    .or_default()
                    .push(pod.id.key.to_string());
            }
        }
        by_reasons
            .into_iter()
            .map(|(reasons, pods)| Unplaced { pods: pods.into_iter().sorted().collect(), reasons })
            .collect()
    }
}

fn ensure_playable(deployment: &Subject, what: &str, size: u32) -> Result<(), Error> {
    if size > MOST_REPLICAS {
        return Err(Error::Refused(format!("{deployment}: {what}: a preview takes at most {MOST_REPLICAS}")));
    }
    Ok(())
}

fn local_volumes(machine: &Machine) -> Vec<LocalVolume> {
    let Some(occupancy) = &machine.occupancy else { return Vec::new() };
    let describe = |volume: engine::keep::LocalVolume| LocalVolume {
        machine: machine.subject.key.name.to_string(),
        volume: volume.name,
        claim: volume.claim,
        discarded: occupancy.may_discard_volumes(),
    };
    occupancy.local_volumes().into_iter().map(describe).collect()
}

/// One for each budget, however many pods it has.
fn describe_blockers(blockers: &[Blocker]) -> Vec<String> {
    let cause = |blocker: &Blocker| match blocker {
        Blocker::Budget { budget, .. } | Blocker::ImpossibleBudget { budget, .. } => budget.clone(),
        Blocker::SeveralBudgets { budgets, .. } => budgets.concat(),
        other => other.to_string(),
    };
    let waits = blockers
        .iter()
        .map(|blocker| (cause(blocker), blocker.to_string()))
        .sorted()
        .dedup_by_with_count(|one, other| one.0 == other.0);
    waits.map(|(pods, (_, first))| if pods > 1 { format!("{first} ({pods} pods in all)") } else { first }).collect()
}
