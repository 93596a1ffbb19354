//! Pools, which are where new nodes come from. There are two kinds:
//!
//! - A [`NodeGroup`] is a deployment with a minimum and a maximum size. It has one instance type, and grows and shrinks
//!   by its count.
//! - A [`Provisioner`] launches each machine by itself, of whichever instance type suits the pods best.
//!
//! Both describe themselves to the scheduler as an `engine::schedule::Pool`.

mod autoscaler;
mod autoscaler_metrics;
mod group;
mod group_template;
mod launch;
mod provisioner;
mod resolved;
mod unavailable;

pub use self::autoscaler::{Autoscaler, AutoscalerSettings, ScaleDownSettings, SettingsProblem, UnneededNodes};
pub use self::group::{NodeGroup, NodeGroups};
pub use self::group_template::{GroupTemplate, GroupTemplates, describe_next_node};
pub use self::launch::{LaunchPurpose, Launched, launch_machines};
pub use self::provisioner::{
    DisruptionSettings, NewMachine, Provisioner, ProvisionerReport, ProvisionerSettings, ProvisionerSpec,
    ProvisionerStatus, drift, launch_failure_reason, reservation_taint, usage,
};
pub use self::resolved::{Provisioners, ReadyProvisioner, ResolvedPool, observed_allocatable};
pub use self::unavailable::{OfferingId, UnavailableOfferings};
