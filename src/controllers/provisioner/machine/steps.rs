//! The steps that only this API has: registering the Node, reserving it, and going when that is all that is left.

use engine::Reason;
use engine::lifecycle::node::{NodeSettings, Taint};
use engine::lifecycle::{NodeView, Stage, Trouble, VmView};
use engine::reservation;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use machinist::api::cluster_api::names::DRIVER_STATE;
use machinist::api::karpenter::{Machine, names};
use machinist::api::removal::{BY_MANAGER, BY_NODE_DELETION, POOL_DISCARDS_LOCAL_VOLUMES};
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Error, Requeue, patch};
use serde_json::json;

use super::{conditions, reservation, setback_reason};
use crate::controllers::machine::{self, Flow, Pass, Wishes};
use crate::controllers::provisioner::disruption::CLOSED;
use crate::controllers::provisioner::setbacks::OfferingId;

/// For each machine, so that one with many pods does not keep the others waiting.
const PATCHES_AT_ONCE: usize = 4;

impl Pass<'_, Machine> {
    pub(super) async fn steer(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        let consents = self.parent.safeguard.consent(&self.machine) == Some(true);
        self.annotate(POOL_DISCARDS_LOCAL_VOLUMES, consents.then_some("true")).await?;
        let node = self.node().map(|(_, node)| node).filter(|_| self.verified_vm().is_some());
        if let Some(node) = &node {
            self.attend(node, wishes).await?;
        }
        let is_launching = self.progress().stage == Stage::Creating && self.machine.provider_id().is_none();
        let was_planned = self.machine.planned_pods().next().is_some();
        let setback = match &self.answer {
            VmView::Trouble(trouble) if trouble.reason == Reason::OutOfCapacity => Some(trouble.clone()),
            _ => conditions::launch_failure(&self.machine, Timestamp::now()).filter(|_| was_planned),
        };
        match (self.progress().stage, setback) {
            _ if self.machine.deleted => Ok(Flow::Common),
            _ if node.is_some_and(|node| node.deleted) => {
                self.go(BY_NODE_DELETION, "NodeDeleted", "Deleting the machine: its Node was deleted").await
            }
            (Stage::Failed, _) => self.give_up().await,
            _ if !is_launching => self.invite_pods().await,
            _ if self.machine.annotation(names::GIVING_WAY).is_some() => self.start_over(wishes).await,
            (_, Some(trouble)) => self.give_way(wishes, trouble, was_planned).await,
            (_, None) => Ok(Flow::Common),
        }
    }

    /// One with a local volume stays, and comes back into service if its Node recovers.
    async fn give_up(&self) -> Result<Flow, Error> {
        if let Some(volume) = self.kept_volume() {
            let message = format!("The machine is kept: {}", volume.advice());
            self.context.events.warning(&self.machine, volume.reason().as_str(), &message);
            return Ok(Flow::Common);
        }
        machine::delete(&self.parent.machines, &self.machine, BY_MANAGER).await.map(|()| Flow::Until(Requeue::NOW))
    }

    async fn go(&self, by: &str, reason: &str, message: &str) -> Result<Flow, Error> {
        machine::delete(&self.parent.machines, &self.machine, by).await?;
        self.context.events.warning(&self.machine, reason, message);
        Ok(Flow::Until(Requeue::NOW))
    }

    /// Its pods are planned anew. A Machine that was written by hand stays, and gets the next offering.
    async fn give_way(&mut self, wishes: &Wishes, trouble: Trouble, was_planned: bool) -> Result<Flow, Error> {
        let shared = &self.parent.safeguard;
        shared.setbacks.record(OfferingId::from(self.machine.launch().unwrap_or_default()), trouble.clone());
        if trouble.reason != Reason::OutOfCapacity {
            shared.scheduling.catalogues.outdate(&wishes.class);
        }
        if was_planned {
            return self.go(BY_MANAGER, setback_reason(&trouble), &trouble.message).await;
        }
        self.context.events.warning(&self.machine, setback_reason(&trouble), &trouble.message);
        self.annotate(names::GIVING_WAY, Some("true")).await.map(|()| Flow::Again)
    }

    /// Whatever the driver has begun goes first, or it would be taken for a VM of the next offering.
    async fn start_over(&mut self, wishes: &Wishes) -> Result<Flow, Error> {
        if !self.discard_vm(wishes).await? {
            return self.save().await.map(|_| Flow::Until(Requeue::Backoff));
        }
        let chosen: Vec<String> = self.machine.json_annotation(names::CHOSEN_LABELS).unwrap_or_default();
        let mut patch =
            json!({"metadata": {"annotations": {names::LAUNCH: null, names::GIVING_WAY: null, DRIVER_STATE: null}}});
        for key in &chosen {
            patch["metadata"]["labels"][key] = json!(null);
        }
        self.parent.machines.patch(&self.machine, patch).await.map(|_| Flow::Until(Requeue::OnChange))
    }

    /// Timing it out would drain pods that are doing well, past the limits on healing.
    fn is_past_waiting(&self, node: &Node) -> bool {
        let (now, target) = (Timestamp::now(), &self.parent.safeguard.target);
        self.progress().stage == Stage::Joining
            && self.progress().deadline(self.context.defaults.creation_timeout, now) <= now
            && matches!(node.view(), NodeView::Usable { .. })
            && target.pods_on(node).iter().any(|pod| !pod.belongs_to_node() && !pod.is_finished())
    }

    async fn attend(&self, node: &Node, wishes: &Wishes) -> Result<(), Error> {
        let is_reserved = self.is_reserved(node);
        self.change_node(|settings| {
            let mut settings =
                if node.has_label(names::REGISTERED) { settings.clone() } else { registered(settings, &wishes.node) };
            settings
                .taints
                .retain(|taint| taint.key != names::UNREGISTERED && (is_reserved || taint.key != names::RESERVED));
            let lacks = |taint: &Taint| !node.has_taint(&taint.key) && node.has_label(names::REGISTERED);
            settings.taints.extend(reservation(&self.machine).filter(|taint| is_reserved && lacks(taint)));
            if self.machine.annotation(names::MOVE).is_some() || self.machine.status.conditions.is(CLOSED, "True") {
                settings.taints.extend(Some(Taint::new(names::DISRUPTED, "", "NoSchedule")).filter(lacks));
            } else {
                settings.taints.retain(|taint| taint.key != names::DISRUPTED);
            }
            settings
        })
        .await?;
        let Some((target, node)) = self.node().filter(|(_, node)| !node.deleted && !self.machine.deleted) else {
            return Ok(());
        };
        let is_new = !node.has_label(names::INITIALIZED)
            && (conditions::awaited(&self.machine, &node).is_none() || self.is_past_waiting(&node));
        let mut patch = patch::finalizer(&node.finalizers, names::FINALIZER, true).unwrap_or_default();
        if is_new {
            patch["metadata"]["labels"][names::INITIALIZED] = "true".into();
        }
        if patch.is_null() { Ok(()) } else { target.nodes.patch(&node, patch).await.map(drop) }
    }

    fn is_reserved(&self, node: &Node) -> bool {
        let shared = &self.parent.safeguard;
        if self.machine.annotation(names::RESERVED) == Some(names::HELD) {
            return shared.settings.reserve;
        }
        let has_begun = !node.has_label(names::REGISTERED) || node.has_taint(names::RESERVED);
        if !has_begun || !shared.settings.reserve || reservation(&self.machine).is_none() {
            return false;
        }
        let ready_since = node.is("Ready").then(|| node.ready_changed().unwrap_or(node.created));
        let end = reservation::holds_until(
            shared.settings.reserve_for,
            !shared.awaited_by(&self.machine).is_empty(),
            node.created,
            ready_since,
            Timestamp::now(),
        );
        end.inspect(|&end| self.parent.wake_at(self.machine.key(), end)).is_some()
    }

    /// Lets the planned pods past the reservation. If that is refused, there is none.
    async fn invite_pods(&mut self) -> Result<Flow, Error> {
        let is_over = self.node().is_some_and(|(_, node)| !node.has_taint(names::RESERVED));
        let shared = &self.parent.safeguard;
        let Some(taint) = reservation(&self.machine).filter(|_| !is_over && shared.settings.reserve) else {
            return Ok(Flow::Common);
        };
        let toleration = json!({"key": taint.key, "operator": "Equal", "value": taint.value, "effect": taint.effect});
        let invite = async |pod: &Pod| {
            let Some(pending) = pod.pending.as_ref().filter(|pending| !pending.reservations.contains(&taint.value))
            else {
                return Ok(());
            };
            let (path, value) = if pod.needs.tolerations.is_empty() && pending.reservations.is_empty() {
                ("/spec/tolerations", json!([toleration]))
            } else {
                ("/spec/tolerations/-", toleration.clone())
            };
            match shared.target.pods.add_to(pod, path, value).await {
                Err(error) if !error.is_conflict() => Err(error),
                _ => Ok(()),
            }
        };
        let (pods, mut patches) = (shared.awaited_by(&self.machine), Vec::new());
        for pod in &pods {
            patches.push(invite(pod));
        }
        match stream::iter(patches).buffer_unordered(PATCHES_AT_ONCE).try_collect().await {
            Ok(()) => Ok(Flow::Common),
            Err(error) if !error.is_permanent() => Err(error),
            Err(error) => {
                self.context.events.warning(
                    &self.machine,
                    "NotReserved",
                    &format!("Its Node is not reserved for its pods: {error}"),
                );
                self.annotate(names::RESERVED, Some("false")).await.map(|()| Flow::Again)
            }
        }
    }
}

/// A kubelet that was given our taints may have lost a startup taint already, which must not come back.
fn registered(node: &NodeSettings, wanted: &NodeSettings) -> NodeSettings {
    let mut wanted = wanted.clone();
    if node.taints.iter().any(|taint| taint.key == names::UNREGISTERED) {
        wanted.taints.retain(|taint| taint.key == names::RESERVED);
    }
    wanted.labels.insert(names::REGISTERED.into(), "true".into());
    node.following(&wanted, &NodeSettings::default(), &wanted.labels)
}
