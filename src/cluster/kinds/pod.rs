use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Api;
use kube::api::PostParams;
use kube::core::{Selector, SelectorExt};
use serde_json::{Value, json};

use crate::api::labels::Labels;
use crate::cluster::{Cached, Cluster, Error, Identity, Lookup};

#[derive(Debug)]
pub struct Pod {
    pub id: Identity,
    pub node: Option<Arc<str>>,
    pub labels: Labels,
    /// A DaemonSet's or a static pod.
    pub belongs_to_node: bool,
    pub created: Timestamp,
    pub tolerates_cordon: bool,
    pub ready: bool,
    pub finished: bool,
    /// When its grace period ends, if it is being deleted.
    pub ends_at: Option<Timestamp>,
    pub claims: Vec<String>,
}

impl Pod {
    pub async fn evict(&self, cluster: &Cluster) -> Result<(), Error> {
        let Identity { key, uid, .. } = &self.id;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": key.name, "namespace": key.namespace},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let (api, params) = (Api::<core::Pod>::namespaced(cluster.client(), &key.namespace), PostParams::default());
        let request = api.create_subresource::<_, Value>("eviction", &key.name, &params, &eviction);
        cluster.write(|| format!("evict pod {key}"), request).await.map(drop)
    }
}

impl Cached for Pod {
    type Wire = core::Pod;

    fn from_wire(id: Identity, core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let tolerates_cordon = |toleration: &core::Toleration| {
            matches!(toleration.key.as_deref().unwrap_or_default(), "" | "node.kubernetes.io/unschedulable")
                && matches!(toleration.effect.as_deref().unwrap_or_default(), "" | "NoSchedule")
        };
        let mut owners = metadata.owner_references.iter().flatten();
        let is_daemon = owners.any(|owner| owner.controller == Some(true) && owner.kind == "DaemonSet");
        let is_static = metadata.annotations.is_some_and(|all| all.contains_key("kubernetes.io/config.mirror"));
        let claim = |volume: core::Volume| match volume.persistent_volume_claim {
            Some(claim) => Some(claim.claim_name),
            None => volume.ephemeral.map(|_| format!("{}-{}", id.key.name, volume.name)),
        };
        Self {
            node: spec.node_name.map(Arc::from),
            labels: metadata.labels.unwrap_or_default(),
            belongs_to_node: is_daemon || is_static,
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            tolerates_cordon: spec.tolerations.iter().flatten().any(tolerates_cordon),
            ready: status
                .conditions
                .iter()
                .flatten()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            finished: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            ends_at: metadata.deletion_timestamp.map(|time| time.0),
            claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
            id,
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        self.node.iter().cloned().map(Lookup::OnNode).collect()
    }
}

/// A PodDisruptionBudget.
#[derive(Debug)]
pub struct Budget {
    pub id: Identity,
    selector: Option<Selector>,
    pub has_room: bool,
    /// It allows no disruption although all of its pods are healthy.
    pub never_has_room: bool,
}

impl Budget {
    pub fn covers(&self, pod: &Pod) -> bool {
        self.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels))
    }
}

impl Cached for Budget {
    type Wire = PodDisruptionBudget;

    fn from_wire(id: Identity, budget: PodDisruptionBudget) -> Self {
        let status = budget.status.unwrap_or_default();
        let observed = status.observed_generation >= budget.metadata.generation;
        let undisturbed = status.disrupted_pods.is_none_or(|pods| pods.is_empty());
        let all_healthy = status.expected_pods > 0 && status.current_healthy >= status.expected_pods;
        Self {
            id,
            selector: budget.spec.and_then(|spec| spec.selector?.try_into().ok()),
            has_room: observed && status.disruptions_allowed > 0,
            never_has_room: observed && undisturbed && all_healthy && status.disruptions_allowed == 0,
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        vec![Lookup::InNamespace(self.id.key.namespace.clone())]
    }
}
