//! Rolling a deployment's machines from old sets to the current one.
//!
//! Two decisions share the work. [`sizes`] says how large each set should be. [`set`] says which machines a set
//! creates or removes now, within an [`Allowance`] worked out from the whole family at that moment. The second
//! is what holds the bounds, so they hold however late, often or out of order the first is made.

mod bounds;
mod counts;
pub mod forecast;
pub mod history;
pub mod marked;
pub mod naming;
pub mod omitted;
pub mod overshoot;
pub mod progress;
#[cfg(test)]
mod properties;
pub mod replica;
pub mod room;
pub mod set;
pub mod sizes;

pub use bounds::Portion;
pub use bounds::{Allowance, Bounds, Strategy};
pub use counts::{ReplicaCounts, ReplicaState, SetView};
