use std::sync::Arc;

use engine::keep;
use engine::rollout::Portion;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::core::{Selector, SelectorExt};

use super::Pod;
use crate::api::labels::Labels;
use crate::api::{IntOrPercent, removal};
use crate::cluster::{Cached, Identity, Lookup};

/// A PodDisruptionBudget.
#[derive(Debug)]
pub struct Budget {
    pub id: Identity,
    selector: Option<Selector>,
    pub state: Arc<keep::Budget>,
    pub successor_first: Option<bool>,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.selects(&pod.labels)
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(labels))
    }
}

impl Cached for Budget {
    type Wire = PodDisruptionBudget;

    fn from_wire(id: Identity, budget: PodDisruptionBudget) -> Self {
        let spec = budget.spec.unwrap_or_default();
        let status = budget.status.unwrap_or_default();
        let observed = status.observed_generation >= budget.metadata.generation;
        let undisturbed = status.disrupted_pods.is_none_or(|pods| pods.is_empty());
        let all_healthy = status.expected_pods > 0 && status.current_healthy >= status.expected_pods;
        let healthy_enough = status.desired_healthy > 0 && status.current_healthy >= status.desired_healthy;
        let always_allows = spec.unhealthy_pod_eviction_policy.as_deref() == Some("AlwaysAllow");
        let is_minimum =
            matches!(spec.min_available, Some(IntOrString::Int(_))) || status.desired_healthy >= status.expected_pods;
        let portion = |given: &Option<IntOrString>| IntOrPercent::of(given.as_ref()?);
        let state = keep::Budget {
            name: id.key.to_string(),
            room: if observed { status.disruptions_allowed.try_into().unwrap_or(0) } else { 0 },
            never_has_room: observed && undisturbed && all_healthy && status.disruptions_allowed == 0,
            lets_unready_pods_go: always_allows || healthy_enough,
            yields_to_surge: observed && healthy_enough && is_minimum,
            asks_first: portion(&spec.max_unavailable)
                .is_some_and(|portion| matches!(portion, Portion::Count(0) | Portion::Percent(0)))
                || portion(&spec.min_available) == Some(Portion::Percent(100)),
        };
        Self {
            id,
            selector: spec.selector.and_then(|selector| selector.try_into().ok()),
            state: Arc::new(state),
            successor_first: budget.metadata.annotations.as_ref().and_then(removal::successor_first),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        vec![Lookup::InNamespace(self.id.key.namespace.clone())]
    }
}
