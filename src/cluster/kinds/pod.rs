use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::pods::{Mobility, Owner};
use engine::keep::{Controller, EvictionPreference, Phase};
use engine::lifecycle::node::Taint;
use engine::schedule::selection::{NODE_NAME, Test};
use engine::schedule::{Needs, Shared};
use engine::time::deadline;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::api::PostParams;
use serde_json::{Value, json};

use super::needs;
use super::workload::ContainerRequests;
use crate::api::autoscaler::names as autoscaler;
use crate::api::cluster_api::names::DRAIN;
use crate::api::karpenter::names::{DO_NOT_DISRUPT, DO_NOT_EVICT};
use crate::api::labels::Labels;
use crate::api::names::{RESERVED, SUCCESSOR};
use crate::api::state::{Release, Successor};
use crate::api::{GoDuration, removal};
use crate::cluster::{Cached, Cluster, Error, Identity, Key, Lookup};

/// The priority of `system-cluster-critical`. Only the system's own two priority classes may have as much.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const DELETION_COST: &str = "controller.kubernetes.io/pod-deletion-cost";

#[derive(Debug)]
pub struct Pod {
    pub id: Identity,
    pub node: Option<Shared<str>>,
    pub labels: Shared<Labels>,
    pub needs: Shared<Needs>,
    /// Why a part of `needs` could not be read.
    pub needs_error: Option<Shared<String>>,
    /// The scheduling state, which is kept only while the pod waits for a node.
    pub pending: Option<Box<Pending>>,
    /// The uid of the pod's controller, which would replace it. A released pod goes on counting as its ReplicaSet's.
    pub controller: Option<Shared<String>>,
    pub controller_kind: Controller,
    /// This applies unless a [`Self::protection`] is in force.
    pub eviction_preference: EvictionPreference,
    pub protection: Option<Box<Protection>>,
    grace_seconds: u32,
    pub deletion_cost: i32,
    pub mobility: Mobility,
    pub created: Timestamp,
    pub tolerates_cordon: bool,
    pub ready: bool,
    pub phase: Phase,
    pub has_failed: bool,
    /// When the pod's grace period ends, if it is being deleted.
    pub ends_at: Option<Timestamp>,
    pub claims: Box<[PodClaim]>,
    /// What each container asks for now, if the pod has been resized in place.
    pub resized: Option<Shared<ContainerRequests>>,
    pub successor: Option<Box<Successor>>,
    pub successor_first: Option<bool>,
    /// The pod names a disk directly, without a claim that could say whether nodes may share it.
    pub has_inline_disk: bool,
}

/// A `karpenter.sh/do-not-disrupt` that says neither `true` nor `false`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Protection {
    /// The value is a duration, which ends at this time. The time is `None` until the pod has started.
    Until(Option<Timestamp>),
    /// The value cannot be read. It protects the pod for good, since a typing mistake must not get the pod evicted.
    Unreadable(String),
}

#[derive(Debug)]
pub struct PodClaim {
    pub name: String,
    /// Whether the claim is for an ephemeral volume, and so is deleted with the pod.
    pub ephemeral: bool,
}

#[derive(Debug)]
pub struct Pending {
    pub verdict: Verdict,
    /// The Machines whose reservation taint the pod tolerates.
    pub reservations: Vec<String>,
    /// How old the pod must be before a node group scales up for it.
    pub scale_up_delay: Duration,
    /// kube-scheduler's words for why the pod has no node.
    pub message: Shared<String>,
    /// When kube-scheduler last changed those words. It writes nothing after a try that ends as the last one did.
    pub refused_at: Option<Timestamp>,
    /// The Node that a DaemonSet's pod is for.
    pub daemon_node: Option<String>,
}

/// What kube-scheduler has decided about a pod that has no node.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The scheduler has not tried the pod yet.
    None,
    Unschedulable,
    /// The pod is nominated to this node, where other pods are being preempted.
    Nominated(Shared<str>),
    /// The pod has a scheduling gate, or waits for another scheduler.
    Deferred,
}

impl Pending {
    fn new(
        annotations: &Labels,
        spec: &core::PodSpec,
        status: &core::PodStatus,
        refused_at: Option<Timestamp>,
        daemon_node: Option<String>,
    ) -> Self {
        let reserved = spec.tolerations.iter().flatten().filter(|each| each.key.as_deref() == Some(RESERVED));
        let delay = annotations.get(autoscaler::SCALE_UP_DELAY);
        Self {
            verdict: verdict(spec, status),
            reservations: reserved.filter_map(|each| each.value.clone()).collect(),
            scale_up_delay: delay.and_then(|text| GoDuration::above_zero(text.trim()).ok()).unwrap_or_default(),
            message: Shared::new(scheduled(status).and_then(|condition| condition.message.clone()).unwrap_or_default()),
            refused_at,
            daemon_node,
        }
    }
}

impl Pod {
    /// Returns a pod that stands for a buffer's headroom. It has that buffer's key, and the buffer for its controller.
    pub fn placeholder(buffer: &Identity, uid: Arc<str>, needs: Shared<Needs>, labels: Shared<Labels>) -> Self {
        Self {
            id: Identity { uid, ..buffer.clone() },
            node: None,
            labels,
            needs,
            needs_error: None,
            pending: None,
            controller: Some(Shared::new(buffer.uid.to_string())),
            controller_kind: Controller::Other,
            eviction_preference: EvictionPreference::SafeToEvict,
            protection: None,
            grace_seconds: 0,
            deletion_cost: 0,
            mobility: Mobility::default(),
            created: Timestamp::MIN,
            tolerates_cordon: false,
            ready: false,
            phase: Phase::Pending,
            has_failed: false,
            ends_at: None,
            claims: Box::default(),
            resized: None,
            successor: None,
            successor_first: None,
            has_inline_disk: false,
        }
    }

    /// Returns how a message names the pod.
    pub fn title(&self) -> String {
        let kind = if self.needs.is_placeholder { "the headroom of CapacityBuffer" } else { "pod" };
        format!("{kind} {}", self.id.key)
    }

    /// Returns the last dash-separated group of the pod's uid, which is short and as good as unique.
    pub fn tag(&self) -> &str {
        self.id.uid.rsplit('-').next().unwrap_or_default()
    }

    /// Returns the record of the pod's release from its ReplicaSet, while its successor starts first.
    pub fn release(&self) -> Option<&Release> {
        if let Successor::Starting(release) = self.successor.as_deref()? { Some(release) } else { None }
    }

    /// Whether the pod serves, and nothing has begun to replace it.
    pub fn is_available(&self) -> bool {
        self.ready && self.is_workload() && self.release().is_none()
    }

    /// Whether this is a DaemonSet pod or a static pod.
    pub fn belongs_to_node(&self) -> bool {
        matches!(self.controller_kind, Controller::DaemonSet | Controller::Kubelet)
    }

    pub fn is_static(&self) -> bool {
        self.controller_kind == Controller::Kubelet
    }

    pub fn is_finished(&self) -> bool {
        self.phase == Phase::Finished
    }

    /// Whether the pod would need another node if its node were removed.
    pub fn is_workload(&self) -> bool {
        !self.belongs_to_node() && !self.is_finished() && self.ends_at.is_none()
    }

    /// Whether the pod has a system priority class, so that other pods may depend on it.
    pub fn is_critical(&self) -> bool {
        self.needs.priority >= CRITICAL_PRIORITY
    }

    pub fn grace_period(&self) -> Duration {
        Duration::from_secs(self.grace_seconds.into())
    }

    /// Returns when the pod's protection ends, if it is for a time that has begun.
    pub fn protected_until(&self) -> Option<Timestamp> {
        if let Protection::Until(end) = self.protection.as_deref()? { *end } else { None }
    }

    pub fn eviction_preference_at(&self, now: Timestamp) -> EvictionPreference {
        let is_protected = self.protection.is_some() && self.protected_until().is_none_or(|end| now < end);
        if is_protected { EvictionPreference::Protected(DO_NOT_DISRUPT) } else { self.eviction_preference }
    }

    pub fn owns_claim(&self, claim: &Key) -> bool {
        self.id.key.namespace == claim.namespace
            && self.claims.iter().any(|own| own.ephemeral && own.name == *claim.name)
    }

    /// Returns the fields that, together with its PodDisruptionBudgets, decide whether the pod blocks its node's
    /// removal.
    pub fn eviction_inputs(&self) -> impl PartialEq + use<> {
        (
            self.node.clone(),
            self.labels.clone(),
            self.controller_kind,
            self.eviction_preference,
            self.protection.clone(),
            self.phase,
            self.ready,
            self.ends_at,
            self.successor.clone(),
            self.successor_first,
        )
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        self.pending.as_ref().map(|pending| &pending.verdict)
    }

    /// Whether kube-scheduler found no node for the pod, so that only a new machine could help. DaemonSet pods and
    /// static pods do not count.
    pub fn is_unschedulable(&self) -> bool {
        self.verdict() == Some(&Verdict::Unschedulable) && !self.belongs_to_node()
    }

    /// Whether kube-scheduler has yet to try the pod.
    pub fn is_untried(&self) -> bool {
        self.verdict() == Some(&Verdict::None) && !self.belongs_to_node()
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.needs.tolerates(taint)
    }

    pub async fn evict(&self, cluster: &Cluster) -> Result<(), Error> {
        let Identity { key, uid, .. } = &self.id;
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": key.name, "namespace": key.namespace},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let api = Api::<core::Pod>::namespaced(cluster.client(), &key.namespace);
        let params = PostParams::default();
        let request = api.create_subresource::<_, Value>("eviction", &key.name, &params, &eviction);
        cluster.write(|| format!("evict pod {key}"), request).await.map(drop)
    }
}

impl Cached for Pod {
    type Wire = core::Pod;

    const IS_NUMEROUS: bool = true;

    fn from_wire(id: Identity, core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let tolerates_cordon = |toleration: &core::Toleration| {
            matches!(toleration.key.as_deref().unwrap_or_default(), "" | "node.kubernetes.io/unschedulable")
                && matches!(toleration.effect.as_deref().unwrap_or_default(), "" | "NoSchedule")
        };
        let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let labels = metadata.labels.unwrap_or_default();
        let annotations = metadata.annotations.unwrap_or_default();
        let successor = annotations.get(SUCCESSOR).and_then(|record| serde_json::from_str(record).ok());
        // A released pod that has a controller again has been given back by someone else.
        let successor = successor.filter(|record| controller.is_none() || matches!(record, Successor::Failed { .. }));
        let (controller, controller_kind) = match (controller, &successor) {
            (None, Some(Successor::Starting(release))) => Some((release.replica_set.uid.clone(), "ReplicaSet")),
            (controller, _) => controller.map(|owner| (owner.uid.clone(), &*owner.kind)),
        }
        .unzip();
        let is_daemon = controller_kind == Some("DaemonSet");
        let is_static = annotations.contains_key("kubernetes.io/config.mirror");
        let needs::ParsedNeeds { mut needs, error } = needs::read(&id.key.namespace, &labels, &spec, Some(&status));
        // Each DaemonSet pod's affinity names its own node, which would keep the pods from sharing one `Needs`.
        let daemon_terms = if is_daemon { std::mem::take(&mut needs.terms) } else { Vec::new() };
        let daemon_node = || {
            daemon_terms.iter().flatten().find_map(|requirement| match &requirement.test {
                Test::In(names) if requirement.key == NODE_NAME => names.first().cloned(),
                _ => None,
            })
        };
        let phase = match status.phase.as_deref() {
            Some("Succeeded" | "Failed") => Phase::Finished,
            Some("Pending") => Phase::Pending,
            _ => Phase::Running,
        };
        let finished = phase == Phase::Finished;
        let writes_to = |subresource: &'static str| {
            metadata
                .managed_fields
                .iter()
                .flatten()
                .filter(move |write| write.subresource.as_deref() == Some(subresource))
        };
        let resized = writes_to("resize").next().map(|_| Shared::new(needs::container_requests(&spec, Some(&status))));
        let is_pending = spec.node_name.is_none() && metadata.deletion_timestamp.is_none() && !finished;
        let refused_at = || writes_to("status").filter_map(|write| Some(write.time.as_ref()?.0)).max();
        let pending =
            is_pending.then(|| Box::new(Pending::new(&annotations, &spec, &status, refused_at(), daemon_node())));
        let claim = |volume: core::Volume| match volume.persistent_volume_claim {
            Some(claim) => Some(PodClaim { name: claim.claim_name, ephemeral: false }),
            None => {
                volume.ephemeral.map(|_| PodClaim { name: format!("{}-{}", id.key.name, volume.name), ephemeral: true })
            }
        };
        Self {
            mobility: mobility(controller_kind, is_static, &annotations, &spec),
            eviction_preference: eviction_preference(&labels, &annotations),
            protection: protection(&annotations, &status).map(Box::new),
            grace_seconds: spec.termination_grace_period_seconds.unwrap_or(30).max(0).try_into().unwrap_or(u32::MAX),
            deletion_cost: annotations.get(DELETION_COST).and_then(|cost| cost.parse().ok()).unwrap_or(0),
            has_failed: status.phase.as_deref() == Some("Failed"),
            node: spec.node_name.map(Shared::from),
            labels: Shared::new(labels),
            needs: Shared::from_ref(&needs),
            needs_error: error.map(Shared::new),
            pending,
            controller: controller.map(Shared::new),
            controller_kind: match controller_kind {
                _ if is_static => Controller::Kubelet,
                Some("DaemonSet") => Controller::DaemonSet,
                Some("Job") => Controller::Job,
                Some(_) => Controller::Other,
                None => Controller::None,
            },
            created: metadata.creation_timestamp.map(|time| time.0).unwrap_or_default(),
            tolerates_cordon: spec.tolerations.iter().flatten().any(tolerates_cordon),
            ready: status
                .conditions
                .iter()
                .flatten()
                .any(|condition| condition.type_ == "Ready" && condition.status == "True"),
            phase,
            ends_at: metadata.deletion_timestamp.map(|time| time.0),
            successor: successor.map(Box::new),
            successor_first: removal::successor_first(&annotations),
            has_inline_disk: spec.volumes.iter().flatten().any(is_inline_disk),
            claims: spec.volumes.into_iter().flatten().filter_map(claim).collect(),
            resized,
            id,
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        match (&self.node, &self.pending) {
            (Some(node), _) if self.release().is_some() && self.is_workload() => {
                vec![Lookup::OnNode(node.clone()), Lookup::Released]
            }
            (Some(node), _) => vec![Lookup::OnNode(node.clone())],
            (None, Some(_)) => vec![Lookup::Unbound, Lookup::UnboundPod(self.tag().into())],
            (None, None) => Vec::new(),
        }
    }
}

fn is_inline_disk(volume: &core::Volume) -> bool {
    volume.aws_elastic_block_store.is_some()
        || volume.azure_disk.is_some()
        || volume.cinder.is_some()
        || volume.fc.is_some()
        || volume.gce_persistent_disk.is_some()
        || volume.iscsi.is_some()
        || volume.portworx_volume.is_some()
        || volume.rbd.is_some()
        || volume.vsphere_volume.is_some()
}

fn flag(annotations: &Labels, key: &str) -> Option<bool> {
    annotations.get(key)?.trim().to_ascii_lowercase().parse().ok()
}

fn protection(annotations: &Labels, status: &core::PodStatus) -> Option<Protection> {
    let text = annotations.get(DO_NOT_DISRUPT).filter(|_| flag(annotations, DO_NOT_DISRUPT).is_none())?;
    Some(match GoDuration::above_zero(text.trim()) {
        Ok(duration) => Protection::Until(status.start_time.as_ref().map(|start| deadline(start.0, duration))),
        Err(_) => Protection::Unreadable(text.clone()),
    })
}

/// Reads the labels and annotations by which a pod forbids or allows its eviction. The keys of each API apply on the
/// nodes of every API, and a protection wins over a permission.
fn eviction_preference(labels: &Labels, annotations: &Labels) -> EvictionPreference {
    let annotated = |key| flag(annotations, key);
    match labels.get(DRAIN).map(String::as_str) {
        _ if annotated(DO_NOT_DISRUPT) == Some(true) => EvictionPreference::Protected(DO_NOT_DISRUPT),
        _ if annotated(DO_NOT_EVICT) == Some(true) => EvictionPreference::Protected(DO_NOT_EVICT),
        _ if annotated(autoscaler::SAFE_TO_EVICT) == Some(false) => {
            EvictionPreference::Protected(autoscaler::SAFE_TO_EVICT)
        }
        Some("wait-completed") => EvictionPreference::Protected(DRAIN),
        Some("skip") => EvictionPreference::Skip,
        _ if [autoscaler::SAFE_TO_EVICT, autoscaler::DAEMON_POD].map(annotated).contains(&Some(true)) => {
            EvictionPreference::SafeToEvict
        }
        _ => EvictionPreference::Unspecified,
    }
}

fn mobility(controller: Option<&str>, is_static: bool, annotations: &Labels, spec: &core::PodSpec) -> Mobility {
    let annotated = |key| flag(annotations, key);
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
            _ if annotated(autoscaler::DAEMON_POD) == Some(true) => Owner::DaemonSet,
            Some("DaemonSet") => Owner::DaemonSet,
            Some("ReplicaSet" | "ReplicationController") => Owner::Replicator,
            Some("Job" | "StatefulSet") => Owner::Usual,
            Some(_) => Owner::Custom,
            None => Owner::None,
        },
        safe_to_evict: annotated(autoscaler::SAFE_TO_EVICT) == Some(true),
        has_local_storage: spec.volumes.iter().flatten().any(|volume| is_local(volume) && !is_safe(&volume.name)),
    }
}

fn scheduled(status: &core::PodStatus) -> Option<&core::PodCondition> {
    status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled")
}

fn verdict(spec: &core::PodSpec, status: &core::PodStatus) -> Verdict {
    match (status.nominated_node_name.as_deref(), scheduled(status)) {
        (Some(node), _) if !node.is_empty() => Verdict::Nominated(node.into()),
        (_, Some(condition)) if condition.reason.as_deref() == Some("Unschedulable") => Verdict::Unschedulable,
        (_, None) if spec.scheduler_name.as_deref() == Some("default-scheduler") => Verdict::None,
        _ => Verdict::Deferred,
    }
}
