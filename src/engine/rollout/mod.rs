//! Rolling a deployment's machines from old sets to the current one.
//!
//! Two decisions share the work. [`sizes`] says how large each set should be. [`set`] says which machines a set
//! creates or removes now, within an [`Allowance`] worked out from the whole family at that moment. The second
//! is what holds the bounds, so they hold however late, often or out of order the first is made.

mod bounds;
mod census;
pub(crate) mod forecast;
pub(crate) mod history;
pub(crate) mod marked;
pub(crate) mod naming;
pub(crate) mod overshoot;
pub(crate) mod progress;
#[cfg(test)]
mod properties;
pub(crate) mod set;
pub(crate) mod sizes;

pub use bounds::Portion;
pub(crate) use bounds::{Allowance, Bounds, Strategy};
pub(crate) use census::{Census, SetView, Standing};
