//! `machinist plan`: what would follow from manifests, or from the cluster as it is.

mod causes;
mod change;
mod deployment;
mod nodes;
mod provisioner;

use std::collections::BTreeMap;

use engine::rollout::forecast::MAX_FORECAST_REPLICAS;
use itertools::Itertools;
use machinist::api::manifest::Manifest;
use machinist::cluster::Lookup;
use serde::Serialize;

pub use self::change::{Change, LocalVolume};
use super::details::NO_POOL;
use super::overlay::{Overlaid, overlay};
use super::preview::{Horizon, Placement, Preview};
use super::price::{Price, PriceList};
use super::{BufferRow, Error, Inspector, Subject, buffers, node_pools};

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    pub changes: Vec<Change>,
    /// The pending pods that would get no machine.
    pub unplaced: Vec<Unplaced>,
    /// The price of each buffer is a part of its machines'.
    pub buffers: Vec<BufferRow>,
    pub warnings: Vec<String>,
    /// What could change machines, and is missing from the rest. If there is any, the plan has failed.
    pub not_previewed: Vec<String>,
    pub price_before: Price,
    pub price_after: Price,
}

#[derive(Debug, Serialize)]
pub struct Unplaced {
    pub pods: Vec<String>,
    pub reasons: Vec<String>,
}

/// What the plan for each deployment and Provisioner is worked out from.
struct Inputs<'a> {
    inspector: &'a Inspector,
    overlaid: Overlaid,
    preview: Preview,
    prices: PriceList<'a>,
}

/// A manifest without a namespace goes to this `namespace`. A plan that is `confined` leaves out the deployments of
/// the namespaces that the `manifests` do not touch.
pub async fn plan(
    inspector: &Inspector,
    manifests: &[Manifest],
    namespace: &str,
    confined: bool,
) -> Result<Plan, Error> {
    let machines = inspector.machines();
    let price_before = PriceList::observe(inspector).total(&machines);
    let overlaid = overlay(inspector, manifests, namespace).await?;
    // The manifests may change the price of the machines that stay.
    let prices = PriceList::observe(inspector);
    let repriced = prices.total(&machines);
    let mut deployments = inspector.deployments(|_| true);
    deployments.retain(|deployment| inspector.is_served(&deployment.subject));
    for deployment in &deployments {
        ensure_previewable(&deployment.subject, "spec.replicas", deployment.replicas)?;
    }
    let groups = inspector.node_groups();
    for (group, sizes) in &groups.sizes {
        ensure_previewable(group, "its minimum size", sizes.min)?;
    }
    let without_room =
        deployments.iter().map(|deployment| nodes::pods_without_room(inspector, deployment)).collect_vec();
    if inspector.scheduling.target.pods.any(&Lookup::Unbound) {
        nodes::assume_after_rollouts(inspector, &deployments, &groups);
    }

    let mut plan = Plan {
        warnings: overlaid.warnings.clone(),
        not_previewed: overlaid.not_previewed.clone(),
        price_before,
        ..Plan::default()
    };
    let inputs = Inputs { inspector, overlaid, prices, preview: Preview::of(inspector, Horizon::Eventually).await };
    for (deployment, without_room) in deployments.into_iter().zip(without_room) {
        let subject = &deployment.subject;
        let is_touched = *subject.key.namespace == *namespace
            || inputs.overlaid.namespaces.contains(&*subject.key.namespace)
            || (!manifests.is_empty() && inputs.preview.increases.contains_key(subject));
        if is_touched || !confined {
            deployment::add(&mut plan, &inputs, deployment)?;
            plan.warnings.extend(without_room);
        }
    }
    for provisioner in inspector.provisioners().iter().filter(|provisioner| inspector.is_served(&provisioner.subject)) {
        provisioner::add(&mut plan, &inputs, provisioner);
    }
    plan.warnings.extend(groups.problems);
    let left_out = node_pools::of_overlays(inspector).into_iter().filter_map(|each| Some((each.object?, each.message)));
    plan.warnings.extend(left_out.map(|(overlay, why)| format!("{overlay}: {why}")));
    plan.unplaced = unplaced(&inputs);
    plan.buffers = buffers::rows(inspector);
    let problems = plan.buffers.iter().filter_map(|row| Some((&row.object, row.problem.as_ref()?)));
    plan.warnings.extend(problems.map(|(buffer, problem)| format!("{buffer}: {}", problem.message)));
    let added: Price = plan.changes.iter().map(|change| change.price_after).chain([repriced]).sum();
    plan.price_after = added.without(plan.changes.iter().map(|change| change.price_before).sum());
    Ok(plan)
}

/// The engine plays a rollout machine by machine, so an absurd size would take all memory.
fn ensure_previewable(deployment: &Subject, what: &str, size: u32) -> Result<(), Error> {
    if size > MAX_FORECAST_REPLICAS {
        return Err(Error::Refused(format!("{deployment}: {what}: a preview takes at most {MAX_FORECAST_REPLICAS}")));
    }
    Ok(())
}

/// Groups the pods that get no machine by their reasons.
fn unplaced(Inputs { inspector, preview, .. }: &Inputs) -> Vec<Unplaced> {
    let mut by_reasons = BTreeMap::<Vec<String>, Vec<String>>::new();
    for pod in inspector.scheduling.target.pods.find(&Lookup::Unbound) {
        let Some(Placement::Refused(objections)) = preview.placements.get(&pod.id.uid) else { continue };
        let reasons = objections.iter().map(|(pool, why)| match pool {
            Some(pool) => format!("{pool}: {}", why.message),
            None => why.message.clone(),
        });
        let reasons = if objections.is_empty() { vec![NO_POOL.into()] } else { reasons.collect() };
        by_reasons.entry(reasons).or_default().push(pod.id.key.to_string());
    }
    by_reasons
        .into_iter()
        .map(|(reasons, pods)| Unplaced { pods: pods.into_iter().sorted().collect(), reasons })
        .collect()
}
