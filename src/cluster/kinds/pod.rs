use std::time::Duration;

use engine::autoscale::pods::{Mobility, Owner};
use engine::schedule::{Needs, Shared};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use kube::Api;
use kube::api::PostParams;
use kube::core::{Selector, SelectorExt};
use serde_json::{Value, json};

use super::needs;
use crate::api::GoDuration;
use crate::api::autoscaler::names as autoscaler;
use crate::api::karpenter::names::{DO_NOT_DISRUPT, DO_NOT_EVICT, RESERVED};
use crate::api::labels::Labels;
use crate::cluster::{Cached, Cluster, Error, Identity, Lookup};

#[derive(Debug)]
pub struct Pod {
    pub id: Identity,
    pub node: Option<Shared<str>>,
    pub labels: Shared<Labels>,
    pub needs: Shared<Needs>,
    /// What cannot be read of them.
    pub flaw: Option<Shared<String>>,
    /// Only until it has a node.
    pub pending: Option<Box<Pending>>,
    /// The uid of what would replace it.
    pub controller: Option<Shared<String>>,
    /// An annotation says that it is not to be evicted.
    pub protected: bool,
    /// A DaemonSet's or a static pod.
    pub belongs_to_node: bool,
    pub mobility: Mobility,
    pub created: Timestamp,
    pub tolerates_cordon: bool,
    pub ready: bool,
    pub finished: bool,
    /// When its grace period ends, if it is being deleted.
    pub ends_at: Option<Timestamp>,
    pub claims: Box<[String]>,
}

#[derive(Debug)]
pub struct Pending {
    pub verdict: Verdict,
    /// The Machines whose reservation it tolerates.
    pub reservations: Vec<String>,
    /// How old it must be for a group to grow.
    pub scale_up_delay: Duration,
}

/// What kube-scheduler has made of a pod that has no node.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is about to be tried.
    None,
    Unschedulable,
    /// Others are making room for it there.
    Nominated(Shared<str>),
    /// It is gated, or waits for another scheduler.
    Deferred,
}

impl Pod {
    /// The last group of its uid: short, and as good as unique.
    pub fn tag(&self) -> &str {
        self.id.uid.rsplit('-').next().unwrap_or_default()
    }

    /// Whether a drain would evict it.
    pub fn is_workload(&self) -> bool {
        !self.belongs_to_node && !self.finished && self.ends_at.is_none()
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        self.pending.as_ref().map(|pending| &pending.verdict)
    }

    /// Whether only a new machine could help it.
    pub fn is_unschedulable(&self) -> bool {
        self.verdict() == Some(&Verdict::Unschedulable) && !self.belongs_to_node
    }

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

    const IS_NUMEROUS: bool = true;

    fn from_wire(id: Identity, core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let (spec, status) = (spec.unwrap_or_default(), status.unwrap_or_default());
        let tolerates_cordon = |toleration: &core::Toleration| {
            matches!(toleration.key.as_deref().unwrap_or_default(), "" | "node.kubernetes.io/unschedulable")
                && matches!(toleration.effect.as_deref().unwrap_or_default(), "" | "NoSchedule")
        };
        let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let (labels, annotations) = (metadata.labels.unwrap_or_default(), metadata.annotations.unwrap_or_default());
        let is_daemon = controller.is_some_and(|owner| owner.kind == "DaemonSet");
        let is_static = annotations.contains_key("kubernetes.io/config.mirror");
        let needs::Reading { mut needs, flaw } = needs::read(&id.key.namespace, &labels, &spec, Some(&status));
        if is_daemon {
            // Each names its own node, which would keep them from sharing their needs.
            needs.terms.clear();
        }
        let finished = matches!(status.phase.as_deref(), Some("Succeeded" | "Failed"));
        let pending = (spec.node_name.is_none() && metadata.deletion_timestamp.is_none() && !finished).then(|| {
            let reserved = spec.tolerations.iter().flatten().filter(|each| each.key.as_deref() == Some(RESERVED));
            Box::new(Pending {
                verdict: verdict(&spec, &status),
                reservations: reserved.filter_map(|each| each.value.clone()).collect(),
                scale_up_delay: annotations
                    .get(autoscaler::SCALE_UP_DELAY)
                    .and_then(|text| GoDuration::above_zero(text.trim()).ok())
                    .unwrap_or_default(),
            })
        });
        let claim = |volume: core::Volume| match volume.persistent_volume_claim {
            Some(claim) => Some(claim.claim_name),
            None => volume.ephemeral.map(|_| format!("{}-{}", id.key.name, volume.name)),
        };
        Self {
            mobility: mobility(controller.map(|owner| &*owner.kind), is_static, &annotations, &spec),
            node: spec.node_name.map(Shared::from),
            labels: Shared::new(labels),
            needs: Shared::from_ref(&needs),
            flaw: flaw.map(Shared::new),
            pending,
            controller: controller.map(|owner| Shared::new(owner.uid.clone())),
            protected: [DO_NOT_EVICT, DO_NOT_DISRUPT]
                .iter()
                .any(|key| annotations.get(*key).is_some_and(|value| value == "true")),
            belongs_to_node: is_daemon || is_static,
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            tolerates_cordon: spec.tolerations.iter().flatten().any(tolerates_cordon),
            ready: status
                .conditions
                .iter()
                .flatten()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            finished,
            ends_at: metadata.deletion_timestamp.map(|time| time.0),
            claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
            id,
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        match (&self.node, &self.pending) {
            (Some(node), _) => vec![Lookup::OnNode(node.clone())],
            (None, Some(_)) => vec![Lookup::Unbound, Lookup::UnboundPod(self.tag().into())],
            (None, None) => Vec::new(),
        }
    }
}

fn mobility(controller: Option<&str>, is_static: bool, annotations: &Labels, spec: &core::PodSpec) -> Mobility {
    let says = |key| annotations.get(key).and_then(|text| text.parse::<bool>().ok());
    let is_safe = |name: &str| {
        annotations
            .get(autoscaler::SAFE_LOCAL_VOLUMES)
            .is_some_and(|list| list.split(',').any(|safe| safe.trim() == name))
    };
    let is_local = |volume: &core::Volume| {
        volume.host_path.is_some()
            || volume.empty_dir.as_ref().is_some_and(|folder| folder.medium.as_deref() != Some("Memory"))
    };
    Mobility {
        owner: match controller {
            _ if is_static => Owner::Kubelet,
            _ if says(autoscaler::DAEMON_POD) == Some(true) => Owner::DaemonSet,
            Some("DaemonSet") => Owner::DaemonSet,
            Some("ReplicaSet" | "ReplicationController") => Owner::Replicator,
            Some("Job" | "StatefulSet") => Owner::Usual,
            Some(_) => Owner::Custom,
            None => Owner::None,
        },
        safe_to_evict: says(autoscaler::SAFE_TO_EVICT),
        has_local_storage: spec.volumes.iter().flatten().any(|volume| is_local(volume) && !is_safe(&volume.name)),
    }
}

fn verdict(spec: &core::PodSpec, status: &core::PodStatus) -> Verdict {
    let scheduled = status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled");
    match (status.nominated_node_name.as_deref(), scheduled) {
        (Some(node), _) if !node.is_empty() => Verdict::Nominated(node.into()),
        (_, Some(condition)) if condition.reason.as_deref() == Some("Unschedulable") => Verdict::Unschedulable,
        (_, None) if spec.scheduler_name.as_deref() == Some("default-scheduler") => Verdict::None,
        _ => Verdict::Deferred,
    }
}

/// A PodDisruptionBudget.
#[derive(Debug)]
pub struct Budget {
    pub id: Identity,
    selector: Option<Selector>,
    /// How many evictions it allows.
    pub room: u32,
    /// It allows no disruption although all of its pods are healthy.
    pub never_has_room: bool,
}

impl Budget {
    pub fn has_room(&self) -> bool {
        self.room > 0
    }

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
            room: if observed { status.disruptions_allowed.try_into().unwrap_or(0) } else { 0 },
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
