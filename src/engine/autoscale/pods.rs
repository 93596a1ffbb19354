//! Node utilisation, and the Cluster Autoscaler's rules on which pods block a scale-down. These rules add to those of
//! [`crate::keep`].

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;

use super::{Rules, share};
use crate::schedule::Resources;
use crate::schedule::resources::{CPU, MEMORY};
use crate::time::after;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Owner {
    #[default]
    None,
    /// A ReplicaSet or a ReplicationController.
    Replicator,
    /// A Job or a StatefulSet.
    Usual,
    Custom,
    DaemonSet,
    Kubelet,
}

/// What a pod's own manifest says about moving it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mobility {
    pub owner: Owner,
    pub safe_to_evict: bool,
    pub has_local_storage: bool,
}

impl Mobility {
    pub fn needs_place(self) -> bool {
        !matches!(self.owner, Owner::DaemonSet | Owner::Kubelet)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct PodFacts {
    pub mobility: Mobility,
    /// The pod's creation time, if the pod is in kube-system.
    pub system_since: Option<Timestamp>,
    /// The number of replicas that the pod's controller has.
    pub replicas: u32,
    /// The number of PodDisruptionBudgets that select the pod.
    pub budgets: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockingPodReason {
    FewReplicas,
    NotReplicated,
    System,
    LocalStorage,
}

impl fmt::Display for BlockingPodReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::FewReplicas => "has fewer replicas than --min-replica-count",
            Self::NotReplicated => "has no controller that is known to bring it back",
            Self::System => "is in kube-system, and has no PodDisruptionBudget",
            Self::LocalStorage => "has local storage",
        })
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub min_replicas: u32,
    pub custom_controllers_block: bool,
    /// How long after its creation a kube-system pod without a PodDisruptionBudget blocks a scale-down. With `None`,
    /// such a pod never blocks.
    pub system_blocks: Option<Duration>,
    pub local_storage_blocks: bool,
    pub ignores_daemons: bool,
    pub ignores_mirrors: bool,
}

impl Policy {
    pub fn blocker(self, pod: PodFacts, now: Timestamp) -> Option<BlockingPodReason> {
        let Mobility { owner, safe_to_evict, has_local_storage } = pod.mobility;
        let blocks_as_system_pod = pod.budgets == 0
            && pod.system_since.zip(self.system_blocks).is_some_and(|(since, time)| now < after(since, time));
        match owner {
            Owner::Kubelet | Owner::DaemonSet => None,
            Owner::Replicator if pod.replicas < self.min_replicas => Some(BlockingPodReason::FewReplicas),
            _ if safe_to_evict => None,
            Owner::Custom if self.custom_controllers_block => Some(BlockingPodReason::NotReplicated),
            _ if blocks_as_system_pod => Some(BlockingPodReason::System),
            _ if has_local_storage && self.local_storage_blocks => Some(BlockingPodReason::LocalStorage),
            _ => None,
        }
    }

    /// Returns the node's utilisation, and the highest utilisation at which the `rules` allow its removal. On a node
    /// with GPUs, only the GPUs count.
    pub fn utilisation<'a>(
        self,
        rules: &Rules,
        allocatable: &Resources,
        pods: &(impl Iterator<Item = (Owner, &'a Resources)> + Clone),
    ) -> (u64, u64) {
        let is_ignored = |owner| match owner {
            Owner::DaemonSet => self.ignores_daemons,
            Owner::Kubelet => self.ignores_mirrors,
            _ => false,
        };
        let of = |name: &str| {
            let mut used = 0i64;
            let mut whole = allocatable.get(name);
            for (owner, requests) in pods.clone() {
                if is_ignored(owner) {
                    whole = whole.saturating_sub(requests.get(name));
                } else {
                    used = used.saturating_add(requests.get(name));
                }
            }
            share(used, whole)
        };
        match gpu(allocatable) {
            Some(gpu) => (of(gpu), rules.gpu_utilisation),
            None => (of(CPU).max(of(MEMORY)), rules.utilisation),
        }
    }
}

/// Returns the name of the node's GPU resource, if it has one.
pub fn gpu(allocatable: &Resources) -> Option<&str> {
    allocatable.iter().find(|(name, amount)| name.ends_with("/gpu") && *amount > 0).map(|(name, _)| name)
}

/// Returns the larger of the shares of a node's CPU and memory that these `requests` take.
pub fn dominant_share(requests: &Resources, allocatable: &Resources) -> u64 {
    let share_of = |name| share(requests.get(name), allocatable.get(name));
    share_of(CPU).max(share_of(MEMORY))
}

#[cfg(test)]
mod tests {
    use super::super::RULES;
    use super::*;
    use crate::schedule::tests::amounts;
    use crate::time::at;

    const STRICT: Policy = Policy {
        min_replicas: 2,
        custom_controllers_block: true,
        system_blocks: Some(Duration::from_secs(3600)),
        local_storage_blocks: true,
        ignores_daemons: false,
        ignores_mirrors: false,
    };
    const LAX: Policy = Policy {
        min_replicas: 0,
        custom_controllers_block: false,
        system_blocks: None,
        local_storage_blocks: false,
        ignores_daemons: true,
        ignores_mirrors: true,
    };

    #[test]
    fn the_first_rule_that_fits_a_pod_decides() {
        let pod = |owner, safe_to_evict, has_local_storage| PodFacts {
            mobility: Mobility { owner, safe_to_evict, has_local_storage },
            system_since: None,
            replicas: 2,
            budgets: 0,
        };
        let plain = pod(Owner::Replicator, false, false);
        for (pod, strict, lax) in [
            (plain, None, None),
            (pod(Owner::Kubelet, false, true), None, None),
            (pod(Owner::DaemonSet, false, true), None, None),
            (PodFacts { replicas: 1, ..plain }, Some(BlockingPodReason::FewReplicas), None),
            (pod(Owner::Custom, true, true), None, None),
            (pod(Owner::Custom, false, false), Some(BlockingPodReason::NotReplicated), None),
            (PodFacts { system_since: Some(at(1)), ..plain }, Some(BlockingPodReason::System), None),
            (PodFacts { system_since: Some(at(1)), budgets: 1, ..plain }, None, None),
            (PodFacts { system_since: Some(at(0)), ..plain }, None, None),
            (pod(Owner::Usual, false, true), Some(BlockingPodReason::LocalStorage), None),
        ] {
            assert_eq!([STRICT, LAX].map(|policy| policy.blocker(pod, at(3600))), [strict, lax], "{pod:?}");
        }
    }

    #[test]
    fn utilisation_is_of_the_fullest_resource_or_the_gpu() {
        let requests = [(Owner::DaemonSet, amounts(2, 1, 1)), (Owner::Usual, amounts(2, 3, 1))];
        let pods = requests.iter().map(|(owner, requests)| (*owner, requests));
        let mut allocatable = amounts(8, 11, 9);
        assert_eq!(STRICT.utilisation(&RULES, &allocatable, &pods), (500_000, 500_000));
        assert_eq!(LAX.utilisation(&RULES, &allocatable, &pods), (333_333, 500_000));
        allocatable.set("amd.com/gpu", 1000);
        assert_eq!(STRICT.utilisation(&RULES, &allocatable, &pods), (0, 250_000));
    }
}
