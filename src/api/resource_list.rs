//! A list of resources on the wire, such as a Node's capacity.

use std::collections::BTreeMap;

use engine::schedule::Resources;
use engine::schedule::resources::format_quantity;

use super::Quantity;

pub type Quantities = BTreeMap<String, Quantity>;

pub fn resources(quantities: &Quantities) -> Resources {
    quantities.iter().map(|(name, amount)| (name, amount.saturated_millis())).collect()
}

/// Leaves out the resources whose amount is zero.
pub fn quantities(resources: &Resources) -> Quantities {
    let listed = resources.iter().filter(|(_, amount)| *amount != 0);
    listed.filter_map(|(name, amount)| Some((name.into(), format_quantity(name, amount).parse().ok()?))).collect()
}

/// Like [`quantities`], but lists the resources that are `always` wanted even at zero.
pub fn quantities_with(resources: &Resources, always: &[&str]) -> Quantities {
    let zeros = always.iter().map(|name| ((*name).into(), Quantity::from_millis(0)));
    zeros.chain(quantities(resources)).collect()
}
