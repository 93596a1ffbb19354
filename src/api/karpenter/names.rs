//! Names on the wire: Karpenter's, and then ours.

pub const GROUP: &str = "karpenter.sh";
pub const FINALIZER: &str = "karpenter.sh/termination";

pub const PROVISIONER: &str = "karpenter.sh/provisioner-name";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";
pub const REGISTERED: &str = "karpenter.sh/registered";
pub const INITIALIZED: &str = "karpenter.sh/initialized";

pub const DO_NOT_EVICT: &str = "karpenter.sh/do-not-evict";
pub const DO_NOT_DISRUPT: &str = "karpenter.sh/do-not-disrupt";
pub const DO_NOT_CONSOLIDATE: &str = "karpenter.sh/do-not-consolidate";
/// The taint of a Node whose Machine is in a move.
pub const DISRUPTED: &str = "karpenter.sh/disrupted";
pub const INLINE_PROVIDER: &str = "compatibility.karpenter.sh/provider";

/// On a Machine: its [`Launch`](super::Launch).
pub const LAUNCH: &str = "machinist/launch";
/// On a Machine that was written by hand: the keys of the labels that came with its launch, as a JSON list.
pub const CHOSEN_LABELS: &str = "machinist/chosen-labels";
/// On such a Machine, while what was begun for an offering without capacity is being deleted.
pub const GIVING_WAY: &str = "machinist/giving-way";
/// On a Machine: the pods that it was planned for, by the last group of their uids, separated by commas.
pub const PLANNED_PODS: &str = "machinist/planned-pods";
/// On a Machine, whether its Node is to be reserved for those pods: true, false, or [`HELD`]. Also the taint.
pub const RESERVED: &str = "machinist/reserved";
/// It stays reserved until the move that it is a replacement in has ended.
pub const HELD: &str = "held";
/// On a Machine: the [`Command`](super::Command) that is removing it.
pub const MOVE: &str = "machinist/move";
/// On a Machine: its part as a [`Replacement`](super::Replacement).
pub const REPLACES: &str = "machinist/replaces";
/// On a Provisioner, the user's: how many of its Nodes may be leaving at once, and when.
pub const BUDGET: &str = "machinist/disruption-budget";
pub const WINDOWS: &str = "machinist/disruption-windows";
/// On a Provisioner: while it is there, its budget is none.
pub const PAUSED: &str = "machinist/paused";
/// The taint that a kubelet registers with, until its Node has all of its labels.
pub const UNREGISTERED: &str = "machinist/unregistered";
/// On a Machine: what the driver said of its VM.
pub const PROVIDER_ID: &str = "machinist/provider-id";
pub const NODE_NAME: &str = "machinist/node-name";
/// On a Provisioner: what its Nodes have [`Observed`](super::Observed).
pub const OBSERVED: &str = "machinist/observed";
/// On a Provisioner: the namespace of its class. Only a manager that serves that namespace acts on it.
pub const SERVED_FROM: &str = "machinist/served-from";
