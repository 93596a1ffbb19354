//! What sets one API's Provisioners apart from another's, beyond how they are stored.

use engine::disrupt::Spelling;

pub struct PoolKind {
    pub spelling: Spelling,

    /// A Node gets these labels where no requirement speaks of their keys.
    pub default_labels: &'static [(&'static str, &'static str)],
    /// Says whether instance types give a label with this key, as opposed to the pool choosing it.
    pub is_well_known_label: fn(&str) -> bool,
    /// Requirements on [size labels](engine::schedule::size_labels) choose instance types, whatever the driver.
    pub has_size_labels: bool,
    pub events: PoolEvents,
}

/// The reasons of the events that the APIs name differently.
pub struct PoolEvents {
    /// A move begins to drain.
    pub terminating: &'static str,
    pub blocked: &'static str,
    pub undone: &'static str,
    /// No instance type meets the pool's requirements.
    pub unsatisfiable: &'static str,
}
