//! How each API names the things that messages about disruption refer to.

#[derive(Clone, Copy, Debug)]
pub struct Spelling {
    /// The kind of the pool.
    pub pool: &'static str,
    /// The field that has the labels and annotations for a pool's Nodes.
    pub node_metadata: &'static str,
    /// The field that has their taints and requirements.
    pub node_spec: &'static str,
    /// The setting for how long a node's pods must not have changed before it is consolidated.
    pub consolidate_after: &'static str,
    /// The setting for how long a node must have been empty.
    pub empty_after: &'static str,
    /// The setting for how many nodes may be leaving at once.
    pub budget: &'static str,
    /// The kubelet's settings and the MachineClass come from a NodeClass.
    pub has_node_class: bool,
}

impl Spelling {
    pub const PROVISIONER: Self = Self {
        pool: "Provisioner",
        node_metadata: "spec",
        node_spec: "spec",
        consolidate_after: "--consolidate-after",
        empty_after: "ttlSecondsAfterEmpty",
        budget: "machinist/disruption-budget",
        has_node_class: false,
    };

    pub const NODE_POOL: Self = Self {
        pool: "NodePool",
        node_metadata: "spec.template.metadata",
        node_spec: "spec.template.spec",
        consolidate_after: "consolidateAfter",
        empty_after: "consolidateAfter",
        budget: "spec.disruption.budgets",
        has_node_class: true,
    };
}
