//! Finding the MachineDrainRule that applies to a pod.

use std::sync::Arc;

use engine::keep::EvictionPreference;
use machinist::api::cluster_api::{Cluster, DrainBehavior, DrainRuleSpec, Machine, MachineDrainRule};
use machinist::api::labels::Labels;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Cache, Key, Lookup, Stored};

use crate::fleet::{DrainRule, DrainRules, Target};

const NAMESPACE_NAME: &str = "kubernetes.io/metadata.name";

pub struct MachineDrainRules {
    pub rules: Arc<Cache<Stored<MachineDrainRule>>>,
    pub machines: Arc<Cache<Stored<Machine>>>,
    pub clusters: Arc<Cache<Stored<Cluster>>>,
}

impl MachineDrainRules {
    fn machine_of(&self, target: &Target, pod: &Pod) -> Option<Arc<Stored<Machine>>> {
        let node = target.nodes.get(&Key::global(pod.node.as_deref()?))?;
        let by_vm = node.provider_id.as_deref().and_then(Lookup::vm);
        self.machines.find_map(&by_vm.unwrap_or_else(|| Lookup::OnNode(node.name().into())), Some)
    }
}

impl DrainRules for MachineDrainRules {
    fn rule_for(&self, target: &Target, pod: &Pod) -> Option<DrainRule> {
        if self.rules.count() == 0 {
            return None;
        }
        let machine = self.machine_of(target, pod)?;
        let cluster = self.clusters.get(&machine.key().sibling(&machine.spec.as_ref().ok()?.cluster_name));
        let cluster_labels = cluster.map(|cluster| cluster.labels.clone()).unwrap_or_default();
        let name = &pod.id.key.namespace;
        let namespace = target.started_inputs().and_then(|inputs| inputs.namespaces.get(&Key::global(name)));
        let namespace_labels = namespace
            .map_or_else(|| Labels::from([(NAMESPACE_NAME.into(), name.to_string())]), |found| found.labels.clone());

        // The cache finds the rules in the order of their names.
        let drain = self.rules.find_map(&Lookup::InNamespace(machine.key().namespace.clone()), |rule| {
            let spec = rule.spec.as_ref().ok()?;
            let applies = spec.is_for_machine(&machine.labels, &cluster_labels)
                && spec.is_for_pod(&pod.labels, &namespace_labels);
            applies.then_some(spec.drain)
        })?;
        Some(match drain.behavior {
            DrainBehavior::Drain => DrainRule::Evict { order: drain.order.unwrap_or(0) },
            DrainBehavior::Skip => DrainRule::Prefer(EvictionPreference::Skip),
            DrainBehavior::WaitCompleted => DrainRule::Prefer(EvictionPreference::Protected("a MachineDrainRule")),
        })
    }

    fn selects_namespaces(&self) -> bool {
        self.rules.all().iter().any(|rule| rule.spec.as_ref().is_ok_and(DrainRuleSpec::selects_namespaces))
    }
}
