//! The order in which a deleted cluster's parts go. Each part needs those after it in order to clean up.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Workers,
    /// These are the machines that run the control plane, without which no worker's Node could be removed.
    ControlPlaneMachines,
    ControlPlane,
    Infrastructure,
}

impl Part {
    pub const IN_ORDER_OF_DELETION: [Self; 4] =
        [Self::Workers, Self::ControlPlaneMachines, Self::ControlPlane, Self::Infrastructure];
}
