//! The part of a plan that is about one Provisioner.

use std::collections::HashMap;
use std::sync::Arc;

use engine::disrupt::forecast::{Exchange, forecast};
use engine::{Reason, count};
use itertools::Itertools;
use jiff::Timestamp;

use super::change::{Change, Outcome};
use super::{Inputs, Plan};
use crate::fleet::machine::Machine;
use crate::fleet::pool::NOTHING_LAUNCHES;
use crate::fleet::pool::{adoptees, adopts_from};
use crate::inspect::Inspector;
use crate::inspect::preview::Preview;
use crate::inspect::views::ProvisionerView;
use crate::loops::adoption::successor;
use crate::loops::scale_down::provisioners::drift_of;

pub fn add(plan: &mut Plan, inputs: &Inputs, provisioner: &ProvisionerView) {
    let subject = &provisioner.subject;
    match &provisioner.unusable {
        Some(why) => plan.not_previewed.push(format!("{subject}: {why}")),
        None => plan.warnings.extend(provisioner.problems.iter().map(|(problem, _)| format!("{subject}: {problem}"))),
    }
    let stays = provisioner.drifted().filter_map(|machine| inputs.preview.stays.get(&machine.subject));
    let messages = stays.filter(|(why, _)| why.reason != Reason::Goes).map(|(why, _)| &why.message);
    for (machines, why) in messages.sorted().dedup_with_count() {
        plan.warnings.push(format!("{subject}: {machines} of its drifted machines would stay for now. {why}"));
    }
    if let Some(lacking) = inputs.preview.shortfalls.get(subject) {
        let why = provisioner.quota_obstacle.as_deref().unwrap_or(NOTHING_LAUNCHES);
        plan.warnings.push(format!("{subject} would lack {lacking} of its replicas: {why}."));
    }
    add_adoption(plan, inputs.inspector, provisioner);
    plan.changes.extend(Change::of(inputs, subject, play_launches(&inputs.preview, provisioner)));
}

/// Adoption itself changes no machine. One that the NodePool would go on to replace makes the plan incomplete.
fn add_adoption(plan: &mut Plan, inspector: &Inspector, view: &ProvisionerView) {
    let ProvisionerView { subject, provisioner: pool, .. } = view;
    let fleet = &inspector.fleet;
    let Some((api, adapter)) = subject.api.and_then(|api| fleet.api(api)).zip(inspector.adapters.node_pools.as_ref())
    else {
        return;
    };
    let Some(from) = adopts_from(api, &**pool) else { return };
    let machines = adoptees(fleet, api, &**pool);
    let claims = machines
        .iter()
        .filter_map(|machine| adapter.read_claim(&successor(&fleet.context, &**pool, &**machine)?))
        .collect_vec();
    if !claims.is_empty() {
        plan.warnings.push(format!(
            "{subject} would adopt {} of the machines of provisioner/{from}, with their VMs.",
            claims.len()
        ));
    }
    if let Some(replicas) =
        view.replicas.filter(|replicas| !claims.is_empty() && *replicas as usize != claims.len() + view.machines.len())
    {
        plan.not_previewed
            .push(format!("{subject}: it would then go to {replicas} replicas, which is not what it adopts"));
    }
    let why_replaced = |claim: &Arc<dyn Machine>| match drift_of(api, &**pool, &**claim) {
        Some(drift) => Some(drift.message),
        None => claim.provisioned()?.lifetime().is_expired(Timestamp::now()).then(|| "expireAfter is over".into()),
    };
    for (count, why) in claims.iter().filter_map(why_replaced).sorted().dedup_with_count() {
        plan.not_previewed
            .push(format!("{subject}: it would then replace {count} of the machines that it adopts: {why}"));
    }
}

fn play_launches<'a>(preview: &Preview, provisioner: &'a ProvisionerView) -> Outcome<'a> {
    let by_subject: HashMap<_, _> = provisioner.machines().map(|machine| (&machine.subject, machine)).collect();
    let mut outcome = Outcome { all: provisioner.machines().collect(), ..Outcome::default() };
    let mut exchanges = Vec::new();
    for launches in &preview.launches {
        let new = launches
            .new
            .iter()
            .filter(|(owner, _)| *owner == provisioner.subject)
            .map(|(_, shape)| shape.clone())
            .collect_vec();
        let old = launches.old.iter().filter_map(|machine| by_subject.get(machine).copied()).collect_vec();
        if (!new.is_empty() || !old.is_empty()) && !outcome.causes.contains(&launches.cause) {
            outcome.causes.push(launches.cause.clone());
        }
        // The replacements may be another Provisioner's.
        let replaces = !launches.new.is_empty();
        exchanges.push(Exchange { new: new.len(), old: old.len(), replaces });
        outcome.new.extend(new);
        if replaces {
            outcome.replaced.extend(old);
        } else {
            outcome.removed.extend(old);
        }
    }
    let in_service = provisioner.machines().filter(|machine| machine.is_in_service()).count();
    let figures = forecast(outcome.all.len(), in_service, provisioner.budget, &exchanges);
    Outcome {
        withheld: provisioner
            .drifted()
            .filter(|machine| preview.stay_reason(&machine.subject) == Some(Reason::LocalVolume))
            .collect(),
        starts_successors_first: provisioner.replicas.is_none() || !outcome.replaced.is_empty(),
        waves: count(0..figures.waves),
        peak_machines: count(0..figures.peak),
        lowest_available: count(0..figures.lowest),
        ..outcome
    }
}
