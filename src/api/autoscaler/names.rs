//! Names on the wire, spelled as the Cluster Autoscaler spells them.

pub const MIN_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size";
pub const MAX_SIZE: &str = "cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size";
pub const COMPONENT: &str = "cluster-autoscaler";
pub const STATUS_KEY: &str = "status";
pub const LAST_UPDATED: &str = "cluster-autoscaler.kubernetes.io/last-updated";
pub const PRIORITIES: &str = "cluster-autoscaler-priority-expander";
pub const PRIORITIES_KEY: &str = "priorities";

// On Nodes. The value of either taint is the Unix time at which it was first called for.
pub const CANDIDATE: &str = "DeletionCandidateOfClusterAutoscaler";
pub const TO_BE_DELETED: &str = "ToBeDeletedByClusterAutoscaler";
pub const STARTUP_TAINTS: [&str; 2] =
    ["startup-taint.cluster-autoscaler.kubernetes.io/", "ignore-taint.cluster-autoscaler.kubernetes.io/"];
pub const STATUS_TAINTS: &str = "status-taint.cluster-autoscaler.kubernetes.io/";
pub const DELAY_DELETION: &str = "delay-deletion.cluster-autoscaler.kubernetes.io/";
pub const ACCELERATOR_LABELS: [&str; 2] = ["gardener.cloud/accelerator", "cluster-api/accelerator"];

// On pods.
pub const SAFE_TO_EVICT: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";
pub const SAFE_LOCAL_VOLUMES: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes";
pub const DAEMON_POD: &str = "cluster-autoscaler.kubernetes.io/daemonset-pod";
pub const SCALE_UP_DELAY: &str = "cluster-autoscaler.kubernetes.io/pod-scale-up-delay";

// These are prefixes of annotations on deployments.
pub const CAPACITY: &str = "capacity.cluster-autoscaler.kubernetes.io/";
pub const GARDENER_OPTION: &str = "autoscaler.gardener.cloud/";
pub const CLUSTER_API_OPTION: &str = "cluster.x-k8s.io/autoscaling-options-";
