//! What bears on where a pod can run, beside the Nodes and the other pods.

use std::sync::Arc;

use engine::schedule::{self, Needs, Place, Shared};
use itertools::Itertools;
use machinist::cluster::kinds::{DaemonSet, Deployment, Namespace, Pod, ReplicaSet, StatefulSet, Template};
use machinist::cluster::{Cache, Error, Key, Lookup};

use super::volumes::{Of, Storage};
use crate::fleet::Target;

/// A kind that the manager may not list is taken to have no objects.
pub struct Inputs {
    pub namespaces: Arc<Cache<Namespace>>,
    pub daemon_sets: Arc<Cache<DaemonSet>>,
    pub deployments: Arc<Cache<Deployment>>,
    pub replica_sets: Arc<Cache<ReplicaSet>>,
    pub stateful_sets: Arc<Cache<StatefulSet>>,
    pub storage: Storage,
}

impl Inputs {
    pub async fn start(target: &Target) -> Result<Arc<Self>, Error> {
        let cluster = &target.cluster;
        let (namespaces, daemon_sets, deployments, replica_sets, stateful_sets, storage) = tokio::try_join!(
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
            Cache::start_if_allowed(cluster),
            Storage::start(target),
        )?;
        Ok(Arc::new(Self { namespaces, daemon_sets, deployments, replica_sets, stateful_sets, storage }))
    }

    /// Returns the template of the pod's controller, if that is of a kind that we know and still wants pods.
    pub fn template_of(&self, pod: &Pod) -> Option<Template> {
        let controller = Lookup::Uid(pod.controller.as_deref()?.as_str().into());
        let of_replica_set = self.replica_sets.find_map(&controller, |set| Some(set.workload.template.clone()));
        of_replica_set.or_else(|| self.stateful_sets.find_map(&controller, |set| Some(set.workload.template.clone())))
    }

    /// Returns the pod's ReplicaSet and the Deployment of that, if they still want pods.
    pub fn owners_of(&self, pod: &Pod) -> Option<(Arc<ReplicaSet>, Arc<Deployment>)> {
        let set = self.replica_sets.find_map(&Lookup::Uid(pod.controller.as_deref()?.as_str().into()), Some)?;
        let deployment = self.deployments.find_map(&Lookup::Uid((**set.owner.as_ref()?).into()), Some)?;
        (!deployment.deleted).then_some((set, deployment))
    }

    /// Returns what the pod's successor would ask of its place, or why that is not understood.
    pub fn successor_needs(&self, pod: &Pod) -> Result<Shared<Needs>, String> {
        self.needs(pod, Of::Successor, |_| true)
    }

    pub fn pending_needs(&self, pod: &Pod) -> Result<Shared<Needs>, String> {
        self.needs(pod, Of::Pod, |_| true)
    }

    /// `needs_attachment` is asked once for each claim whether it takes an attachment of its own.
    pub(super) fn needs(
        &self,
        pod: &Pod,
        of: Of,
        needs_attachment: impl FnMut(Key) -> bool,
    ) -> Result<Shared<Needs>, String> {
        if let Some(error) = &pod.needs_error {
            return Err(error.to_string());
        }
        let resized = pod.resized.as_ref().filter(|_| of == Of::Successor);
        if pod.claims.is_empty() && resized.is_none() {
            return Ok(pod.needs.clone());
        }
        let mut needs = Needs::clone(&pod.needs);
        // What has grown a pod may grow its successor too, as it is admitted. So a resize lowers no request here.
        if let Some((current, template)) = resized.zip(self.template_of(pod)) {
            needs.requests.add(&template.requests_beyond(current));
        }
        self.storage.add_to(&mut needs, pod, of, needs_attachment)?;
        Ok(Shared::new(needs))
    }

    /// Admission may have made a DaemonSet's pods larger than its template, so its newest pod is looked at too.
    pub(super) fn daemon_templates(&self, pods: &[Arc<Pod>]) -> Vec<schedule::Pod> {
        let daemons = pods.iter().filter(|pod| pod.belongs_to_node());
        let by_owner = daemons.filter_map(|pod| Some((pod.controller.as_deref()?.as_str(), pod)));
        let newest = by_owner.into_grouping_map().max_by_key(|_, pod| (pod.created, pod.id.uid.clone()));
        let template = |set: Arc<DaemonSet>| {
            let mut needs = set.needs.clone()?;
            if let Some(pod) = newest.get(&*set.id.uid) {
                needs.requests.raise_to(&pod.needs.requests);
            }
            Some(schedule::Pod { needs: Shared::new(needs), labels: set.labels.clone(), place: Place::Everywhere })
        };
        self.daemon_sets.all().into_iter().sorted_by_key(|set| set.id.key.clone()).filter_map(template).collect()
    }
}
