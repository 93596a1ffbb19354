//! The controllers that bring an evicted pod back, and what its successor will ask for.

use std::sync::Arc;

use engine::schedule::{Resources, Shared};
use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1 as core;

use super::needs;
use crate::cluster::{Cached, Identity, Lookup};

/// The requests of each container of a pod or a template, by the container's name.
pub type ContainerRequests = Vec<(String, Resources)>;

pub struct PodTemplate {
    pub requests: Shared<ContainerRequests>,
}

impl PodTemplate {
    /// Returns `None` for a controller that wants no pods, as most of a Deployment's ReplicaSets do.
    fn of(replicas: Option<i32>, template: Option<core::PodTemplateSpec>) -> Option<Self> {
        let spec = template?.spec.filter(|_| replicas != Some(0))?;
        Some(Self { requests: Shared::new(needs::container_requests(&spec, None)) })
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

pub struct ReplicaSet {
    id: Identity,
    pub template: Option<Arc<PodTemplate>>,
}

pub struct StatefulSet {
    id: Identity,
    pub template: Option<Arc<PodTemplate>>,
}

fn lookups(id: &Identity, template: Option<&Arc<PodTemplate>>) -> Vec<Lookup> {
    template.map(|_| Lookup::Uid(id.uid.clone())).into_iter().collect()
}

impl Cached for ReplicaSet {
    type Wire = apps::ReplicaSet;

    fn from_wire(id: Identity, set: apps::ReplicaSet) -> Self {
        Self { id, template: set.spec.and_then(|spec| PodTemplate::of(spec.replicas, spec.template)).map(Arc::new) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        lookups(&self.id, self.template.as_ref())
    }
}

impl Cached for StatefulSet {
    type Wire = apps::StatefulSet;

    fn from_wire(id: Identity, set: apps::StatefulSet) -> Self {
        Self {
            id,
            template: set.spec.and_then(|spec| PodTemplate::of(spec.replicas, Some(spec.template))).map(Arc::new),
        }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        lookups(&self.id, self.template.as_ref())
    }
}
