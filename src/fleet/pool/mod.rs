//! Pools, which are where new nodes come from. There are two kinds:
//!
//! - A [`NodeGroup`] is a deployment with a minimum and a maximum size. It has one instance type, and grows and shrinks
//!   by its count.
//! - A [`Provisioner`] launches each machine by itself, of whichever instance type suits the pods best. A
//!   NodePool is a Provisioner too, as far as this model goes.
//!
//! Both describe themselves to the scheduler as an `engine::schedule::Pool`.

mod adoptees;
mod autoscaler;
mod autoscaler_metrics;
mod budgets;
pub mod drift;
mod group;
mod group_template;
mod launch;
mod node_class;
mod provisioner;
mod resolved;
mod static_pool;
mod unavailable;

pub use self::adoptees::{adoptable_apis, adoptees, adopts_from, is_adoptable};
pub use self::autoscaler::{Autoscaler, AutoscalerSettings, ScaleDownSettings, SettingsProblem, UnneededNodes};
pub use self::budgets::{allowance, budgeted_machines};
pub use self::drift::drift;
pub use self::group::{NodeGroup, NodeGroups};
pub use self::group_template::{GroupTemplate, GroupTemplates, describe_next_node};
pub use self::launch::{LaunchPurpose, Launched, launch_machines};
pub use self::node_class::{NodeClass, NodeOverlay};
pub use self::provisioner::{
    Alternatives, DisruptionSettings, NewMachine, Provisioner, ProvisionerReport, ProvisionerSettings, ProvisionerSpec,
    ProvisionerStatus, launch_failure_reason, launch_usage, reservation_taint, usage,
};
pub use self::resolved::{Provisioners, ReadyProvisioner, ResolvedPool, observed_allocatable};
pub use self::static_pool::{NOTHING_LAUNCHES, StaticPlan, static_launcher};
pub use self::unavailable::{OfferingId, UnavailableOfferings};
