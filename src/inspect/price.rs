//! What machines cost, and what kind of VM they have.

use std::collections::HashMap;
use std::fmt;
use std::iter::Sum;

use engine::schedule::resources;
use jiff::Timestamp;
use serde::{Serialize, Serializer};

use super::views::MachineView;
use super::{Inspector, Kind, Subject};
use crate::fleet::pool::Provisioners;

/// What each machine costs now.
pub struct PriceList<'a> {
    inspector: &'a Inspector,
    /// Today's price of each machine in a Ready pool, with NodeOverlays applied. Consolidation uses the same.
    of_ready_pools: HashMap<Subject, u64>,
}

impl<'a> PriceList<'a> {
    pub fn observe(inspector: &'a Inspector) -> Self {
        let mut of_ready_pools = HashMap::new();
        for pool in Provisioners::observe(&inspector.fleet, Timestamp::now()).ready {
            for machine in pool.machines() {
                let Some(launch) = &machine.state().launch else { continue };
                let subject = Subject::new(Kind::Machine, pool.api.api, machine.key());
                of_ready_pools.insert(subject, pool.resolved.current_price(launch));
            }
        }
        Self { inspector, of_ready_pools }
    }

    /// A machine that is not in a Ready pool has its price at launch, or else the one in its class's catalogue.
    pub fn of(&self, MachineView { subject, shape, class, .. }: &MachineView) -> Price {
        let listed = || self.inspector.catalogue(class.as_ref())?.price(&shape.instance_type, &shape.zone);
        Price::of(self.of_ready_pools.get(subject).copied().or(shape.price).or_else(listed))
    }

    pub fn total(&self, machines: &[MachineView]) -> Price {
        machines.iter().map(|machine| self.of(machine)).sum()
    }
}

/// The price of some machines for an hour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Price {
    #[serde(rename = "perHour", serialize_with = "in_units")]
    pub micros: u64,
    /// How many machines have no known price, and so are missing from `micros`.
    pub unpriced_machines: u32,
}

#[expect(clippy::cast_precision_loss, reason = "no price comes near 2^53")]
#[expect(clippy::trivially_copy_pass_by_ref, reason = "serde passes a reference")]
fn in_units<S: Serializer>(micros: &u64, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_f64(*micros as f64 / 1e6)
}

impl Price {
    /// Returns the price of one machine.
    pub fn of(micros: Option<u64>) -> Self {
        Self { micros: micros.unwrap_or(0), unpriced_machines: micros.is_none().into() }
    }

    pub fn without(self, part: Self) -> Self {
        Self {
            micros: self.micros.saturating_sub(part.micros),
            unpriced_machines: self.unpriced_machines.saturating_sub(part.unpriced_machines),
        }
    }
}

impl Sum for Price {
    fn sum<I: Iterator<Item = Self>>(prices: I) -> Self {
        prices.fold(Self::default(), |sum, price| Self {
            micros: sum.micros.saturating_add(price.micros),
            unpriced_machines: sum.unpriced_machines.saturating_add(price.unpriced_machines),
        })
    }
}

impl fmt::Display for Price {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.micros, self.unpriced_machines) {
            (micros, 0) => f.write_str(&resources::price(micros)),
            (0, _) => f.write_str("?"),
            (micros, _) => write!(f, "{}+?", resources::price(micros)),
        }
    }
}

/// The instance type and the zone of a VM. A field that is not known is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Shape {
    pub instance_type: String,
    pub zone: String,
    #[serde(skip)]
    pub price: Option<u64>,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.instance_type.is_empty() { "of an unknown type" } else { &self.instance_type })?;
        if self.zone.is_empty() { Ok(()) } else { write!(f, " in {}", self.zone) }
    }
}
