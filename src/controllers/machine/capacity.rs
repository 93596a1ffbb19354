//! Advertising a class's `virtualCapacity` on a Node.

use std::collections::BTreeMap;

use engine::lifecycle::node::NodeSettings;
use kube::api::Patch;
use machinist::api::Quantity;
use machinist::api::gardener::names::LAST_VIRTUAL_CAPACITY;
use machinist::cluster::Error;
use machinist::cluster::kinds::is_measured;
use serde_json::{Map, Value, json};

use super::{MachineKind, Pass, Wishes};

type Resources = BTreeMap<String, Quantity>;

impl<K: MachineKind> Pass<'_, K> {
    /// Writes the Node's status, and leaves the record of that among the settings that are `wanted`.
    pub(super) async fn advertise_capacity(
        &self,
        wishes: &Wishes,
        wanted: &mut NodeSettings,
        previous: &mut NodeSettings,
    ) -> Result<(), Error> {
        let (Some((target, node)), Some(class)) = (self.node(), self.context.classes.cache.get(&wishes.class)) else {
            return Ok(());
        };
        let Ok(class) = &class.spec else { return Ok(()) };
        let mut promised =
            class.node_template.as_ref().and_then(|node| node.virtual_capacity.clone()).unwrap_or_default();
        promised.retain(|resource, _| !is_measured(resource));
        let recorded = node.annotation(LAST_VIRTUAL_CAPACITY).and_then(|text| serde_json::from_str(text).ok());
        let recorded: Resources = recorded.unwrap_or_default();

        let actual =
            |resource| node.extended_capacity.get(resource).and_then(|(amount, _)| amount.parse::<Quantity>().ok());
        let withdrawn =
            recorded.keys().filter(|resource| !promised.contains_key(*resource) && actual(*resource).is_some());
        let differing = promised
            .iter()
            .filter(|(resource, amount)| actual(*resource).is_none_or(|actual| actual.millis() != amount.millis()));
        let changes = differing.map(|(resource, amount)| (resource.clone(), json!(amount)));
        let changes: Map<_, _> = changes.chain(withdrawn.map(|resource| (resource.clone(), Value::Null))).collect();
        if !changes.is_empty() {
            match target.nodes.patch_status(&node, Patch::Strategic(json!({"status": {"capacity": changes}}))).await {
                // A mistake here must not keep the machine from joining.
                Err(error) if error.is_permanent() => {
                    let message = format!("MachineClass {}: nodeTemplate.virtualCapacity: {error}", wishes.class.name);
                    self.context.events.warning(&self.machine, "BadClass", &message);
                    return Ok(());
                }
                outcome => drop(outcome?),
            }
        }
        previous.annotations.insert(LAST_VIRTUAL_CAPACITY.into(), String::new());
        if !promised.is_empty() {
            wanted.annotations.insert(LAST_VIRTUAL_CAPACITY.into(), json!(promised).to_string());
        }
        Ok(())
    }
}
