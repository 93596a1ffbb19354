//! How Gardener's autoscaler names the machines to remove: it lists them on their deployment, and the list is then
//! copied to the Machines as a priority and a time.

use std::sync::Arc;

use jiff::Timestamp;
use machinist::api::gardener::{Machine, names};
use machinist::api::labels;
use machinist::cluster::{Error, Meta, Stored};
use serde_json::json;

use super::{GardenerDeployment, GardenerMachine};

/// The priority that puts a machine first in the order of deletion.
const LOWEST_PRIORITY: &str = "1";

/// Parses `NAME` or `NAME~TIME`.
fn entry(text: &str) -> Option<(&str, Option<Timestamp>)> {
    let (name, time) = match text.split_once('~') {
        Some((name, time)) => (name.trim(), Some(time.trim().parse().ok()?)),
        None => (text, None),
    };
    labels::is_domain(name).then_some((name, time))
}

pub fn listed_machines(deployment: &Meta) -> impl Iterator<Item = &str> {
    deployment.listed_annotation(names::TRIGGER_DELETION).filter_map(|entry| Some(entry.split('~').next()?.trim()))
}

fn has_lowest_priority(machine: &Meta) -> bool {
    machine.annotation(names::PRIORITY) == Some(LOWEST_PRIORITY)
}

/// A Machine's mark counts only once the time of the autoscaler's last change has reached the time of that mark.
fn is_marked_by(machine: &Meta, scaler_time: Option<Timestamp>) -> bool {
    let marked_at = machine.parsed_annotation::<Timestamp>(names::MARKED_FOR_DELETION);
    has_lowest_priority(machine) && marked_at.is_some() && marked_at <= scaler_time
}

pub fn is_dismissed(machine: &GardenerMachine) -> bool {
    if !has_lowest_priority(machine) {
        return false;
    }
    let Some(set) = machine.api.sets.controller_by_name(machine) else { return false };
    let deployment = machine.api.deployments.controller_by_name(&set);
    let deployment_time = deployment.as_ref().and_then(|deployment| deployment.parsed_annotation(names::SCALER_TIME));
    // While there is a list, a mark on any other machine is left over, and `mark_listed_machines` has yet to remove it.
    let with_list = deployment.filter(|deployment| deployment.annotation(names::TRIGGER_DELETION).is_some());
    is_marked_by(machine, deployment_time.max(set.parsed_annotation(names::SCALER_TIME)))
        && with_list.is_none_or(|deployment| listed_machines(&deployment).any(|name| name == machine.name()))
}

/// Returns the resource version at which the Machine was first seen with the lowest priority, if it has that.
pub fn prioritised_at(machine: &Stored<Machine>) -> Option<u64> {
    has_lowest_priority(machine).then(|| machine.state.prioritised.unwrap_or(machine.id.version))
}

/// Marks the Machines that the deployment lists, and takes those that are gone off the list.
pub async fn mark_listed_machines(deployment: &GardenerDeployment, now: Timestamp) -> Result<(), Error> {
    let Some(list) = deployment.annotation(names::TRIGGER_DELETION) else { return Ok(()) };
    let api = &deployment.api;
    let scaler_time = deployment.parsed_annotation::<Timestamp>(names::SCALER_TIME);
    let default_time = scaler_time.unwrap_or(Timestamp::from_second(now.as_second()).unwrap_or_default());
    let listed = read_list(deployment, default_time).await?;

    // A later time than this would also dismiss a machine whose removal was once begun and then abandoned.
    let latest = listed.iter().map(|(_, time)| *time).max().max(scaler_time);
    for machine in api.sets.find(&deployment.children()).iter().flat_map(|set| api.machines.find(&set.children())) {
        let is_marked = is_marked_by(&machine, latest);
        let annotations = match listed.iter().find(|(listed, _)| listed.key() == machine.key()) {
            Some((_, time)) if !is_marked => {
                json!({names::PRIORITY: LOWEST_PRIORITY, names::MARKED_FOR_DELETION: time})
            }
            None if is_marked && !machine.deleted && !listed.is_empty() => {
                json!({names::PRIORITY: names::DEFAULT_PRIORITY.to_string(), names::MARKED_FOR_DELETION: null})
            }
            _ => continue,
        };
        api.machines.patch_any_version(&machine, json!({"metadata": {"annotations": annotations}})).await?;
    }

    let entries: Vec<String> = listed.iter().map(|(machine, time)| format!("{}~{time}", machine.name())).collect();
    let remaining = Some(entries.join(",")).filter(|remaining| !remaining.is_empty());
    if remaining.as_deref() != Some(list) || latest != scaler_time {
        let annotations = json!({names::TRIGGER_DELETION: remaining, names::SCALER_TIME: latest});
        api.deployments.patch(&deployment.wire, json!({"metadata": {"annotations": annotations}})).await?;
    }
    Ok(())
}

/// Returns the listed Machines that are the deployment's own and are not deleted yet, each with its time.
async fn read_list(
    deployment: &GardenerDeployment,
    default_time: Timestamp,
) -> Result<Vec<(Arc<Stored<Machine>>, Timestamp)>, Error> {
    let api = &deployment.api;
    let mut listed = Vec::new();
    for text in deployment.listed_annotation(names::TRIGGER_DELETION) {
        let Some((name, time)) = entry(text) else {
            let message = format!("{}: {text:?} is not NAME or NAME~TIME, and is dropped", names::TRIGGER_DELETION);
            api.context.events.warning(deployment, "InvalidAnnotation", &message);
            continue;
        };
        let Some(machine) = api.machines.get_or_refresh(&deployment.key().sibling(name)).await? else { continue };
        let is_own = api.sets.controller_by_name(&machine).is_some_and(|set| set.is_owned_by(deployment));
        if is_own && !machine.deleted {
            listed.push((machine, time.unwrap_or(default_time)));
        }
    }
    Ok(listed)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::test_support::{at, awkward_text, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn an_entry_is_a_name_and_perhaps_a_time(name in "[a-z][a-z0-9]{0,9}", second in 0..1i64 << 32, text in awkward_text()) {
            let timed = format!("{name} ~ {}", at(second));
            prop_assert_eq!([entry(&name), entry(&timed)], [None, Some(at(second))].map(|time| Some((&*name, time))));
            prop_assert!(entry(&text).is_none_or(|(name, _)| !name.contains(['~', ',', '/', ' '])));
        }
    }
}
