//! Names on the wire, spelled as Karpenter spells them.

pub const GROUP: &str = "karpenter.sh";
pub const FINALIZER: &str = "karpenter.sh/termination";

pub const PROVISIONER: &str = "karpenter.sh/provisioner-name";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const REGISTERED: &str = "karpenter.sh/registered";
pub const INITIALIZED: &str = "karpenter.sh/initialized";

pub const DO_NOT_EVICT: &str = "karpenter.sh/do-not-evict";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const DO_NOT_CONSOLIDATE: &str = "karpenter.sh/do-not-consolidate";
/// The taint of a Node whose Machine is in a command.
pub const DISRUPTED: &str = "karpenter.sh/disrupted";
pub const INLINE_PROVIDER: &str = "compatibility.karpenter.sh/provider";
