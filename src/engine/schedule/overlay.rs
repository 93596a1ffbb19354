//! Overlays: what a user says of prices and extended resources, laid over what a driver says.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use itertools::Itertools;

use super::problem::Pool;
use super::resources::{MEMORY, Resources};
use super::selection::{NodeAttributes, Term};

#[derive(Clone, Debug, Default)]
pub struct Overlay {
    pub name: String,
    /// Of the overlays that set the same thing, the one with the highest weight does.
    pub weight: u32,
    pub requirements: Term,
    pub price: Option<PriceChange>,
    pub capacity: Resources,
}

/// Amounts are in millionths of the currency.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PriceChange {
    Set(u64),
    Add(i64),
    /// Adds this many millionths of the price itself.
    AddShare(i64),
}

/// What overlays have done to one pool. Instance types and offerings are indexes into that pool.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    pub repriced: HashSet<(usize, usize)>,
    pub extended: HashSet<usize>,
    /// The names of the overlays that have set something.
    pub applied: HashSet<String>,
    /// The overlays that were left out.
    pub conflicts: Vec<Conflict>,
}

/// An overlay would set something that another of the same weight sets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub overlay: String,
    pub winner: String,
    pub instance_type: String,
}

/// One thing that an overlay can set.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Setting<'a> {
    Price { offering: usize },
    Resource(&'a str),
}

impl PriceChange {
    fn applied_to(self, price: u64) -> u64 {
        let change = match self {
            Self::Set(price) => return price,
            Self::Add(amount) => i128::from(amount),
            Self::AddShare(share) => i128::from(price) * i128::from(share) / 1_000_000,
        };
        (i128::from(price) + change).max(0).try_into().unwrap_or(u64::MAX)
    }
}

/// Changes the pool's instance types. Of two overlays that conflict, the one with the later name holds, as in Karpenter.
pub fn apply(overlays: &[Overlay], pool: &mut Pool) -> Outcome {
    let mut outcome = Outcome::default();
    let mut last_setter = HashMap::<(usize, Setting), &Overlay>::new();
    for overlay in overlays.iter().sorted_by_key(|overlay| Reverse((overlay.weight, &overlay.name))) {
        let settings = settings_of(overlay, pool);
        let conflict = settings.iter().find_map(|setting| {
            let winner = last_setter.get(setting).filter(|other| other.weight == overlay.weight)?;
            let instance_type = pool.types[setting.0].name.clone();
            Some(Conflict { overlay: overlay.name.clone(), winner: winner.name.clone(), instance_type })
        });
        if let Some(conflict) = conflict {
            outcome.conflicts.push(conflict);
            continue;
        }
        for (index, setting) in settings {
            if last_setter.insert((index, setting), overlay).is_none() {
                set(pool, index, setting, overlay, &mut outcome);
            }
        }
    }
    outcome
}

/// Returns what the overlay would set in the pool, each with the index of its instance type.
fn settings_of<'a>(overlay: &'a Overlay, pool: &Pool) -> Vec<(usize, Setting<'a>)> {
    let mut settings = Vec::new();
    for (index, instance_type) in pool.types.iter().enumerate() {
        let matching = instance_type.offerings.iter().positions(|offering| {
            let node = NodeAttributes::planned(pool, instance_type, offering, None);
            pool.requirements.iter().chain(&overlay.requirements).all(|requirement| node.meets(requirement))
        });
        let matching = matching.collect_vec();
        if !matching.is_empty() {
            settings.extend(overlay.capacity.iter().map(|(resource, _)| (index, Setting::Resource(resource))));
        }
        if overlay.price.is_some() {
            settings.extend(matching.into_iter().map(|offering| (index, Setting::Price { offering })));
        }
    }
    settings
}

fn set(pool: &mut Pool, index: usize, setting: Setting, overlay: &Overlay, outcome: &mut Outcome) {
    if !outcome.applied.contains(&overlay.name) {
        outcome.applied.insert(overlay.name.clone());
    }
    let instance_type = &mut pool.types[index];
    match setting {
        Setting::Price { offering } => {
            let price = &mut instance_type.offerings[offering].price;
            *price = overlay.price.map_or(*price, |change| change.applied_to(*price));
            outcome.repriced.insert((index, offering));
        }
        Setting::Resource(resource) => {
            let amount = overlay.capacity.get(resource);
            // A kubelet takes huge pages out of the memory that pods may ask for.
            if resource.starts_with("hugepages-") {
                let memory = instance_type.allocatable.get(MEMORY);
                instance_type.allocatable.set(MEMORY, memory.saturating_sub(amount).max(0));
            }
            instance_type.capacity.set(resource, amount);
            instance_type.allocatable.set(resource, amount);
            outcome.extended.insert(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::selection::Requirement;
    use crate::schedule::tests::{ZONE, pool};

    fn overlay(name: &str, weight: u32, requirements: &[(&str, &str)], price: PriceChange) -> Overlay {
        let requirements = requirements.iter().map(|(key, value)| Requirement::equal(key, value)).collect();
        Overlay { name: name.into(), weight, requirements, price: Some(price), ..Overlay::default() }
    }

    #[test]
    fn the_heaviest_overlay_that_matches_sets_a_price_and_a_tie_is_a_conflict() {
        use PriceChange::{Add, AddShare, Set};
        let all = |name, weight, price| overlay(name, weight, &[], price);
        let in_b = |name, weight, price| overlay(name, weight, &[(ZONE, "b")], price);
        for (overlays, prices, left_out) in [
            (vec![], [20, 20], vec![]),
            (vec![all("x", 0, Set(7))], [7, 7], vec![]),
            (vec![all("x", 0, Add(-50)), in_b("y", 1, AddShare(500_000))], [0, 30], vec![]),
            (vec![overlay("x", 0, &[("pool", "other")], Set(7))], [20, 20], vec![]),
            (vec![overlay("x", 0, &[("pool", "p"), ("type", "c-2")], AddShare(-1_000_000))], [0, 0], vec![]),
            (vec![all("x", 0, Set(7)), in_b("y", 0, Set(8))], [20, 8], vec!["x"]),
            (vec![all("x", 0, Set(7)), all("y", 0, Set(8)), in_b("z", 9, Add(1))], [8, 21], vec!["x"]),
        ] {
            let mut pool = pool("p");
            let outcome = apply(&overlays, &mut pool);
            assert_eq!([0, 1].map(|zone| pool.types[0].offerings[zone].price), prices, "{overlays:?}");
            assert_eq!(outcome.conflicts.iter().map(|conflict| &conflict.overlay).collect_vec(), left_out);
        }
    }

    #[test]
    fn overlays_of_one_weight_may_add_different_resources() {
        let adding = |name: &str, resource, amount| Overlay {
            name: name.into(),
            requirements: vec![Requirement::equal("type", "r-2")],
            capacity: [(resource, amount)].into_iter().collect(),
            ..Overlay::default()
        };
        let mut pool = pool("p");
        let outcome = apply(&[adding("x", "example.com/fuse", 1000), adding("y", "hugepages-2Mi", 4000)], &mut pool);
        assert_eq!((outcome.conflicts, outcome.extended), (vec![], [1].into()));
        let allocatable = ["example.com/fuse", "hugepages-2Mi", MEMORY].map(|name| pool.types[1].allocatable.get(name));
        assert_eq!(allocatable, [1000, 4000, 12_000]);
        assert_eq!(pool.types[0].capacity.get("example.com/fuse"), 0);
    }
}
