//! `karpenter.sh/v1`: NodePool and NodeClaim, with the NodeOverlays and the NodeClass that they go with.

mod disruption;
mod node_claim;
mod node_class;
mod node_overlay;
mod node_pool;
mod parts;
#[cfg(test)]
mod tests;

pub use disruption::{Budget, BudgetReason, ConsolidationPolicy, Disruption};
pub use node_claim::{NodeClaim, NodeClaimSpec, NodeClaimStatus};
pub use node_class::{InstanceTypeSummary, MachineClassRef, NodeClass, NodeClassSpec, NodeClassStatus};
pub use node_overlay::{NodeOverlay, NodeOverlaySpec, NodeOverlayStatus};
pub use node_pool::{NodePool, NodePoolSpec, NodePoolStatus, TemplateSpec};
pub use parts::{NodeClassRef, Operator, Period, PeriodOrNever, Requirement, is_restricted, is_well_known};
