//! The part of a plan that is about one deployment.

use std::collections::HashSet;

use engine::rollout::ReplicaState;
use engine::rollout::forecast::Origin;
use engine::rollout::sizes::Wait;
use engine::{Reason, count};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::crds::Api;
use machinist::api::names::ROLL_ON_CLASS_EDIT;
use serde_json::Value;

use super::causes::Differences;
use super::change::{Change, Outcome};
use super::{Inputs, Plan, ensure_previewable};
use crate::inspect::preview::Placement;
use crate::inspect::price::Shape;
use crate::inspect::views::DeploymentView;
use crate::inspect::{Error, Inspector, Subject};

pub fn add(plan: &mut Plan, inputs: &Inputs, mut deployment: DeploymentView) -> Result<(), Error> {
    if let Some((replicas, _)) = inputs.preview.increases.get(&deployment.subject) {
        deployment.replicas = *replicas;
    }
    let subject = &deployment.subject;
    ensure_previewable(subject, "the size that it would grow to", deployment.replicas)?;
    if let Some(why) = why_not_previewed(inputs, &deployment) {
        plan.not_previewed.push(format!("{subject}: {why}"));
    }
    if deployment.released > 0 {
        plan.warnings.push(format!(
            "The selector of {subject} no longer matches {} of its machines, which would stay without it.",
            deployment.released
        ));
    }
    if let Some(why) = &deployment.halt {
        plan.warnings.push(format!("{subject} is left as it is: {why}"));
        return Ok(());
    }
    let change = Change::of(inputs, subject, play_rollout(inputs, &deployment));
    plan.warnings.extend(why_machines_stay(inputs, &deployment, change.as_ref()));
    let Some(change) = change else { return Ok(()) };
    for new in change.new_machines.iter().filter(|new| new.shape.price.is_none() && !new.shape.instance_type.is_empty())
    {
        plan.warnings.push(format!("{subject} asks for {}, which is not on offer.", new.shape));
    }
    plan.changes.push(change);
    Ok(())
}

/// Returns why the plan cannot say what would become of the deployment's machines.
fn why_not_previewed(Inputs { inspector, preview, .. }: &Inputs, deployment: &DeploymentView) -> Option<String> {
    let context = &inspector.fleet.context;
    // A class that is absent is known to be so for certain, and is reported as what the rollout waits for.
    let class = deployment.class_of(&deployment.template).filter(|class| context.classes.cache.get(class).is_some())?;
    if let (None, Some(Wait::Obstacle(why))) = (&deployment.halt, deployment.wait()) {
        return Some(why);
    }
    let not_ready = context.catalogues.get(&class, Timestamp::now()).err()?;
    let is_refused_as_not_ready = |placement: &Placement| {
        let Placement::Refused(objections) = placement else { return false };
        objections
            .iter()
            .any(|(pool, why)| pool.as_ref() == Some(&deployment.subject) && why.reason == Reason::NotReady)
    };
    let trouble = not_ready.trouble()?;
    preview.placements.values().any(is_refused_as_not_ready).then(|| trouble.message.clone())
}

fn play_rollout<'a>(Inputs { inspector, preview, .. }: &Inputs, deployment: &'a DeploymentView) -> Outcome<'a> {
    let mut input = deployment.forecast_input();
    let mut unneeded = 0;
    for (member, machine) in input.sets.iter_mut().flat_map(|set| &mut set.members).zip(deployment.machines()) {
        if preview.stay_reason(&machine.subject) == Some(Reason::Goes) {
            member.state = ReplicaState::Dismissed;
            unneeded += 1;
        }
    }
    input.replicas = input.replicas.saturating_sub(unneeded);
    let forecast = input.forecast();
    let machines_at = |origins: &[Origin]| {
        origins.iter().map(|&(set, member)| &deployment.sets[set].machines[member].0).collect_vec()
    };

    let templates = deployment.sets.iter().map(|set| &set.template).chain([&deployment.template]);
    let new = templates
        .zip(&forecast.made)
        .flat_map(|(template, &made)| vec![next_shape(inspector, deployment, template); made as usize]);
    let new = new.collect_vec();
    let mut removed = machines_at(&forecast.removed);
    let going: HashSet<&Subject> = removed.iter().map(|machine| &machine.subject).collect();
    let replaced = removed.split_off(removed.len().saturating_sub(new.len()));

    let mut causes =
        Vec::from_iter(resize_cause(deployment, preview.increases.get(&deployment.subject).map(|(_, cause)| *cause)));
    if unneeded > 0 {
        causes.push("the autoscaler, for nodes that are unneeded".into());
    }
    let old_sets = deployment.old_sets().iter().filter(|set| !set.machines.is_empty());
    causes.extend(old_sets.flat_map(|set| Differences::between(set, deployment).replacing).unique());
    let mut reconfigured = Vec::new();
    if let Some(current) = deployment.current() {
        let fields = Differences::between(current, deployment).in_place;
        let staying = current.machines.iter().map(|(machine, _)| machine);
        let staying = staying.filter(|machine| !machine.deleted && !going.contains(&machine.subject)).collect_vec();
        if !fields.is_empty() && !staying.is_empty() {
            causes.extend(fields.iter().map(|field| format!("{field} (in place)")));
            reconfigured = staying;
        }
    }
    if deployment.members().any(|(_, member)| member.state == ReplicaState::Failed) {
        causes.push("machines that have failed".into());
    }
    Outcome {
        causes,
        all: deployment.machines().collect(),
        new,
        removed,
        replaced,
        withheld: machines_at(&forecast.withheld).into_iter().filter(|machine| !machine.deleted).collect(),
        updated: machines_at(&forecast.updated),
        reconfigured,
        starts_successors_first: unneeded > 0 || deployment.old_sets().iter().any(|set| !set.machines.is_empty()),
        waves: forecast.waves,
        peak_machines: forecast.peak,
        lowest_available: forecast.lowest,
        then_waits: forecast.wait.filter(|wait| !matches!(wait, Wait::NewMachines(_))).map(|wait| wait.to_string()),
    }
}

/// The `scale_up` is what the autoscaler would raise the deployment for.
fn resize_cause(deployment: &DeploymentView, scale_up: Option<&str>) -> Option<String> {
    let is_counted = |state: ReplicaState| !state.is_going() && state != ReplicaState::SetAside;
    let before = count(deployment.members().filter(|(_, member)| is_counted(member.state)));
    let after = deployment.replicas;
    match scale_up {
        Some(cause) => Some(format!("the autoscaler, for {cause}: {before} → {after}")),
        None => (before != after).then(|| format!("spec.replicas: {before} → {after}")),
    }
}

fn next_shape(inspector: &Inspector, deployment: &DeploymentView, template: &Value) -> Shape {
    let Some(template) = deployment.deployment.read_template(template) else { return Shape::default() };
    let Some(catalogue) = inspector.catalogue(template.class.as_ref()) else { return Shape::default() };
    let instance_type = catalogue.default_type.clone();
    let zone = template.zone.unwrap_or_else(|| catalogue.default_zone.clone());
    Shape { price: catalogue.price(&instance_type, &zone), instance_type, zone }
}

/// Returns a warning about machines that a user might expect to be rolled, and that are not.
fn why_machines_stay(inputs: &Inputs, deployment: &DeploymentView, change: Option<&Change>) -> Option<String> {
    let subject = &deployment.subject;
    let going: HashSet<&str> =
        change.iter().flat_map(|change| change.replaced.iter().chain(&change.removed)).map(String::as_str).collect();
    let staying = deployment.machines().filter(|machine| !machine.deleted && !going.contains(machine.name()));
    let remedy = match subject.api {
        Some(Api::Gardener) => format!("Annotate it {ROLL_ON_CLASS_EDIT}=true, or run `machinist rollout restart`"),
        _ => "Run `machinist rollout restart` afterwards".into(),
    };
    let classes = staying.clone().filter_map(|machine| machine.class.as_ref());
    let edited = classes.filter(|class| inputs.overlaid.edited_classes.contains(class)).collect_vec();
    if let Some(class) = edited.first() {
        return Some(format!(
            "The edit of MachineClass {} will not roll the {} machines of {subject}. {remedy}.",
            class.name,
            edited.len()
        ));
    }
    if deployment.outdated_by_class > 0 && going.is_empty() {
        return Some(format!(
            "{} machines of {subject} predate an edit of their class, and stay. {remedy}.",
            deployment.outdated_by_class
        ));
    }
    let has_old_machines =
        deployment.current().is_none_or(|current| current.machines.len() < deployment.machines().count());
    if change.is_none()
        && has_old_machines
        && let Some(wait @ (Wait::Paused | Wait::Deletions(_) | Wait::Updates { .. } | Wait::Obstacle(_))) =
            deployment.wait()
    {
        return Some(format!("{subject} has old machines, but {wait}."));
    }
    let unhealthy = staying.filter(|machine| machine.stage.is_unhealthy()).count();
    (unhealthy > 0).then(|| format!("{unhealthy} machines of {subject} are unhealthy, and healing may replace them."))
}
