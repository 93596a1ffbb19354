//! Names on the wire, spelled as Karpenter spells them.

pub const GROUP: &str = "karpenter.sh";
pub const FINALIZER: &str = "karpenter.sh/termination";

pub const PROVISIONER: &str = "karpenter.sh/provisioner-name";
pub const NODE_POOL: &str = "karpenter.sh/nodepool";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const REGISTERED: &str = "karpenter.sh/registered";
pub const INITIALIZED: &str = "karpenter.sh/initialized";

pub const DO_NOT_EVICT: &str = "karpenter.sh/do-not-evict";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const DO_NOT_CONSOLIDATE: &str = "karpenter.sh/do-not-consolidate";
/// The taint of a Node whose Machine is in a command.
pub const DISRUPTED: &str = "karpenter.sh/disrupted";
pub const INLINE_PROVIDER: &str = "compatibility.karpenter.sh/provider";

/// A kubelet registers with this taint if its user data was written for Karpenter.
pub const UNREGISTERED: &str = "karpenter.sh/unregistered";
/// With this label, a Node keeps the taints that it registered with, and gets none from its machine.
pub const DO_NOT_SYNC_TAINTS: &str = "karpenter.sh/do-not-sync-taints";

// Annotations on NodeClaims.
pub const TERMINATION_TIMESTAMP: &str = "karpenter.sh/nodeclaim-termination-timestamp";
pub const MIN_VALUES_RELAXED: &str = "karpenter.sh/nodeclaim-min-values-relaxed";
pub const PRICE_OVERLAY_APPLIED: &str = "karpenter.sh/price-overlay-applied";
pub const CAPACITY_OVERLAY_APPLIED: &str = "karpenter.sh/capacity-overlay-applied";

pub const NODE_CLASS_GROUP: &str = "machinist.dev";
/// The label that names a Node's NodeClass. Karpenter makes its key of the class's group and kind.
pub const NODE_CLASS: &str = "machinist.dev/nodeclass";
pub const NODE_CLASS_FINALIZER: &str = "machinist.dev/termination";
