//! The controllers that bring an evicted pod back, and the pods that their templates would make.

use std::time::Duration;

use engine::rollout::Portion;
use engine::schedule::{Needs, Resources, Shared};
use engine::successor_first::Strategy;
use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1 as core;

use super::needs;
use crate::api::labels::{Labels, POD_TEMPLATE_HASH};
use crate::api::{IntOrPercent, removal};
use crate::cluster::{Cached, Identity, Lookup};

/// The requests of each container of a pod or a template, by the container's name.
pub type ContainerRequests = Vec<(String, Resources)>;

/// A pod template. Most revisions of a workload share all of its parts.
#[derive(Clone, PartialEq)]
pub struct Template {
    requests: Shared<ContainerRequests>,
    /// The error says why a constraint could not be read.
    pub needs: Result<Shared<Needs>, Shared<String>>,
    pub labels: Shared<Labels>,
}

impl Template {
    fn of(owner: &Identity, template: core::PodTemplateSpec) -> Self {
        let spec = template.spec.unwrap_or_default();
        let mut labels = template.metadata.and_then(|metadata| metadata.labels).unwrap_or_default();
        labels.remove(POD_TEMPLATE_HASH);
        let needs::ParsedNeeds { needs, error } = needs::read(&owner.key.namespace, &labels, &spec, None);
        Self {
            requests: Shared::new(needs::container_requests(&spec, None)),
            needs: error.map_or_else(|| Ok(Shared::from_ref(&needs)), |error| Err(Shared::new(error))),
            labels: Shared::new(labels),
        }
    }

    /// Returns by how much this template's containers ask for more than the `current` ones of a pod.
    pub fn requests_beyond(&self, current: &ContainerRequests) -> Resources {
        let mut beyond = Resources::default();
        for (name, wanted) in self.requests.iter() {
            let Some((_, current)) = current.iter().find(|(own, _)| own == name) else { continue };
            beyond.add(
                &wanted.iter().map(|(resource, amount)| (resource, (amount - current.get(resource)).max(0))).collect(),
            );
        }
        beyond
    }
}

/// What a Deployment, a ReplicaSet and a StatefulSet have in common.
#[derive(Clone, PartialEq)]
pub struct Workload {
    pub replicas: u32,
    pub template: Template,
}

impl Workload {
    fn of(owner: &Identity, replicas: Option<i32>, template: core::PodTemplateSpec) -> Self {
        Self { replicas: replicas.unwrap_or(1).unsigned_abs(), template: Template::of(owner, template) }
    }

    /// Only a controller that wants pods is indexed, which leaves out most of a Deployment's ReplicaSets.
    fn lookups(&self, id: &Identity, owner: Option<&Shared<str>>) -> Vec<Lookup> {
        let by_owner = owner.map(|uid| Lookup::OwnedBy((&**uid).into()));
        if self.replicas == 0 {
            Vec::new()
        } else {
            [Lookup::Uid(id.uid.clone())].into_iter().chain(by_owner).collect()
        }
    }
}

pub struct Deployment {
    pub id: Identity,
    pub workload: Workload,
    pub strategy: Strategy,
    pub successor_first: Option<bool>,
    pub min_ready: Duration,
    pub progress_deadline: Duration,
    pub deleted: bool,
}

pub struct ReplicaSet {
    pub id: Identity,
    pub workload: Workload,
    /// The uid of its controller.
    pub owner: Option<Shared<str>>,
}

pub struct StatefulSet {
    id: Identity,
    pub workload: Workload,
}

pub struct PodTemplate {
    id: Identity,
    pub generation: Option<i64>,
    pub template: Template,
}

impl Cached for Deployment {
    type Wire = apps::Deployment;

    fn from_wire(id: Identity, apps::Deployment { metadata, spec, .. }: apps::Deployment) -> Self {
        let spec = spec.unwrap_or_default();
        let strategy = spec.strategy.unwrap_or_default();
        let max_surge = strategy.rolling_update.and_then(|rolling| IntOrPercent::of(&rolling.max_surge?));
        let seconds = |given: Option<i32>, default| Duration::from_secs(given.unwrap_or(default).unsigned_abs().into());
        Self {
            workload: Workload::of(&id, spec.replicas, spec.template),
            strategy: match max_surge {
                _ if strategy.type_.as_deref() == Some("Recreate") => Strategy::Recreate,
                Some(Portion::Count(0) | Portion::Percent(0)) => Strategy::NoSurge,
                _ => Strategy::Surges,
            },
            successor_first: metadata.annotations.as_ref().and_then(removal::successor_first),
            min_ready: seconds(spec.min_ready_seconds, 0),
            progress_deadline: seconds(spec.progress_deadline_seconds, 600),
            deleted: metadata.deletion_timestamp.is_some(),
            id,
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        self.workload.lookups(&self.id, None)
    }
}

impl Cached for ReplicaSet {
    type Wire = apps::ReplicaSet;

    fn from_wire(id: Identity, apps::ReplicaSet { metadata, spec, .. }: apps::ReplicaSet) -> Self {
        let spec = spec.unwrap_or_default();
        let controller = metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true));
        let workload = Workload::of(&id, spec.replicas, spec.template.unwrap_or_default());
        Self { id, workload, owner: controller.map(|owner| owner.uid.as_str().into()) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        self.workload.lookups(&self.id, self.owner.as_ref())
    }
}

impl Cached for StatefulSet {
    type Wire = apps::StatefulSet;

    fn from_wire(id: Identity, set: apps::StatefulSet) -> Self {
        let spec = set.spec.unwrap_or_default();
        Self { workload: Workload::of(&id, spec.replicas, spec.template), id }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        self.workload.lookups(&self.id, None)
    }
}

impl Cached for PodTemplate {
    type Wire = core::PodTemplate;

    fn from_wire(id: Identity, core::PodTemplate { metadata, template }: core::PodTemplate) -> Self {
        Self { generation: metadata.generation, template: Template::of(&id, template.unwrap_or_default()), id }
    }

    fn id(&self) -> &Identity {
        &self.id
    }
}
