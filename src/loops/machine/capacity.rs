//! Advertising a class's `virtualCapacity` on a Node.

use engine::Reason;
use kube::api::Patch;
use machinist::api::names::LAST_VIRTUAL_CAPACITY;
use machinist::api::{Quantities, Quantity};
use machinist::cluster::Error;
use serde_json::{Map, Value, json};

use super::pass::Pass;
use crate::fleet::machine::ManagedNodeSettings;

/// Writes the Node's capacity, and adds the annotation that records it to the `settings` that the caller then writes.
pub async fn advertise(pass: &Pass<'_>, settings: &mut ManagedNodeSettings) -> Result<(), Error> {
    let Some(((target, node), class)) = pass.target_and_node().zip(pass.machine.class()) else { return Ok(()) };
    let Some(wanted) = pass.context.classes.virtual_capacity(&class) else { return Ok(()) };
    let recorded: Quantities =
        node.annotation(LAST_VIRTUAL_CAPACITY).and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    let actual =
        |resource| node.extended_capacity.get(resource).and_then(|(amount, _)| amount.parse::<Quantity>().ok());

    let mut changes = Map::new();
    for (resource, amount) in &wanted {
        if actual(resource).is_none_or(|actual| actual.millis() != amount.millis()) {
            changes.insert(resource.clone(), json!(amount));
        }
    }
    for resource in recorded.keys().filter(|resource| !wanted.contains_key(*resource) && actual(*resource).is_some()) {
        changes.insert(resource.clone(), Value::Null);
    }
    if !changes.is_empty() {
        match target.nodes.patch_status(&node, Patch::Strategic(json!({"status": {"capacity": changes}}))).await {
            Ok(_) => {}
            // A mistake in the class's capacity must not keep the machine from joining.
            Err(error) if error.is_permanent() => {
                pass.warn(
                    Reason::BadClass,
                    &format!("MachineClass {}: nodeTemplate.virtualCapacity: {error}", class.name),
                );
                return Ok(());
            }
            Err(error) => return Err(error),
        }
    }
    settings.set_annotation(LAST_VIRTUAL_CAPACITY, (!wanted.is_empty()).then(|| json!(wanted).to_string()));
    Ok(())
}
