//! Reading what the pools have learned from kube-scheduler's refusals. `engine::lessons` says what that is.

use std::collections::HashMap;
use std::sync::Arc;

use engine::lessons::{self, Lessons, Refusal};
use engine::schedule::{Needs, Shared};
use itertools::Itertools;
use machinist::api::names;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Error, Key, Meta};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::fleet::deployment::Deployment;
use crate::fleet::machine::Machine;
use crate::fleet::pool::Provisioner;
use crate::fleet::{Context, Fleet, ServedApi, Target};

/// A pool of either kind, as the object that stores its lessons.
#[derive(Clone)]
pub enum Learner {
    Provisioner(Arc<dyn Provisioner>),
    Group(Arc<dyn Deployment>),
}

fn digest(value: &Value) -> String {
    hex::encode(&Sha256::digest(value.to_string())[..8])
}

/// Returns the key under which a pool stores the refusal of this pod, and of the pods that follow it unchanged.
pub fn refusal_key(pod: &Pod, needs: &Needs) -> String {
    digest(&json!([pod.controller.as_deref().map_or(&*pod.id.uid, String::as_str), needs]))
}

impl Learner {
    /// Returns the pools that have something stored, whether or not that still holds.
    pub fn with_lessons(fleet: &Fleet) -> Vec<(Arc<ServedApi>, Self)> {
        let mut found = Vec::new();
        for api in &fleet.apis {
            let provisioners = api.provisioners.iter().flat_map(|all| all.all()).map(Self::Provisioner);
            let groups = api.deployments.iter().flat_map(|caches| caches.deployments.all()).map(Self::Group);
            let pools = provisioners.chain(groups).filter(|pool| pool.meta().annotation(names::LESSONS).is_some());
            found.extend(pools.filter(Self::is_served).map(|pool| (api.clone(), pool)));
        }
        found
    }

    pub fn meta(&self) -> &Meta {
        match self {
            Self::Provisioner(provisioner) => provisioner,
            Self::Group(deployment) => deployment,
        }
    }

    /// Returns the pool as the cache has it now, unless it is gone.
    pub fn latest(&self, api: &ServedApi) -> Option<Self> {
        let latest = match self {
            Self::Provisioner(own) => Self::Provisioner(api.provisioners.as_ref()?.get(own.key())?),
            Self::Group(own) => Self::Group(api.deployments.as_ref()?.deployments.get(own.key())?),
        };
        (latest.meta().id.uid == self.meta().id.uid).then_some(latest)
    }

    /// Returns the machines that are what the pool would launch now, as far as it knows.
    pub fn machines(&self, api: &ServedApi) -> Vec<Arc<dyn Machine>> {
        match self {
            Self::Provisioner(own) => api.machines_of_provisioner(own.key()),
            Self::Group(own) => {
                let all = api.deployments.iter().flat_map(|caches| caches.machines_of(own));
                all.filter(|machine| !machine.rollout_role().is_outdated).collect()
            }
        }
    }

    fn is_served(&self) -> bool {
        match self {
            Self::Provisioner(provisioner) => provisioner.suspension().is_none(),
            Self::Group(deployment) => matches!(deployment.suspension(), None | Some(super::Suspension::Upstream)),
        }
    }

    pub fn describe(&self) -> String {
        self.meta().title()
    }

    /// Returns the pool's lessons, which are none once the pool, its class or a DaemonSet has been edited.
    pub fn lessons(&self, context: &Context) -> Lessons {
        let stored = match self {
            Self::Provisioner(provisioner) => &provisioner.state().lessons,
            Self::Group(deployment) => &deployment.state().lessons,
        };
        stored.as_deref().filter(|stored| stored.setup == self.setup(context)).cloned().unwrap_or_default()
    }

    fn setup(&self, context: &Context) -> String {
        let (own, class) = match self {
            Self::Provisioner(provisioner) => {
                let spec = provisioner.spec().ok();
                // A kubelet's settings that are not the pool's own are not counted in its generation.
                let own = match spec.as_ref().filter(|spec| spec.node.kind.spelling.has_node_class) {
                    Some(spec) => json!([provisioner.generation, spec.node.kubelet]),
                    None => json!(provisioner.generation),
                };
                (own, spec.and_then(|spec| spec.class.ok()))
            }
            Self::Group(deployment) => (deployment.template(), deployment.spec().ok().and_then(|spec| spec.class)),
        };
        let inputs = context.target.as_deref().and_then(Target::started_inputs);
        let daemon_sets = inputs.iter().flat_map(|inputs| inputs.daemon_sets.all());
        let daemon_sets = daemon_sets.map(|set| (set.id.uid.clone(), set.generation)).sorted().collect_vec();
        digest(&json!([own, class.and_then(|class| context.classes.hash(&class)), daemon_sets]))
    }

    /// Stores the `lessons`, unless the pool has them already.
    pub async fn store(&self, api: &ServedApi, lessons: Lessons) -> Result<(), Error> {
        let text =
            (!lessons.is_empty()).then(|| json!(Lessons { setup: self.setup(&api.context), ..lessons }).to_string());
        if self.meta().annotation(names::LESSONS) == text.as_deref() {
            return Ok(());
        }
        let patch = json!({"metadata": {"annotations": {names::LESSONS: text}}});
        match (self, &api.provisioners, &api.deployments) {
            (Self::Provisioner(own), Some(all), _) => all.patch_any_version(&**own, patch).await.map(drop),
            (Self::Group(own), _, Some(caches)) => caches.deployments.patch_any_version(&**own, patch).await.map(drop),
            _ => Ok(()),
        }
    }
}

/// The refusals that all pools have stored, by their keys, each with the pool's kind and name.
#[derive(Default)]
pub struct Refusals(HashMap<String, Vec<(String, Refusal)>>);

impl Refusals {
    pub fn of(fleet: &Fleet) -> Self {
        let mut all = Self::default();
        for (_, pool) in Learner::with_lessons(fleet) {
            for (key, refusal) in pool.lessons(&fleet.context).refusals {
                all.0.entry(key).or_default().push((pool.describe(), refusal));
            }
        }
        all
    }

    fn of_pod(&self, pod: &Pod, needs: &Shared<Needs>) -> &[(String, Refusal)] {
        let known = (!self.0.is_empty()).then(|| self.0.get(&refusal_key(pod, needs)));
        known.flatten().map_or(&[], Vec::as_slice)
    }

    /// Says how the last machine for this pod has fared, if it was launched in vain.
    pub fn last(&self, pod: &Pod, needs: &Shared<Needs>) -> Option<String> {
        let (pool, refusal) = self.of_pod(pod, needs).iter().max_by_key(|(_, refusal)| refusal.at)?;
        Some(format!("kube-scheduler did not use node {} of {pool}, and said: {}", refusal.node, refusal.message))
    }

    /// Says why the pod gets no more machines, if that is so.
    pub fn why_stopped(&self, pod: &Pod, needs: &Shared<Needs>, target: &Target) -> Option<String> {
        let refusals = self.of_pod(pod, needs).iter().map(|(_, refusal)| refusal);
        let is_stopped = lessons::is_stopped(refusals, |node| target.nodes.get(&Key::global(node)).is_some());
        let last = self.last(pod, needs).filter(|_| is_stopped)?;
        Some(format!(
            "{last} It gets no more machines until the pod's spec, that pool, its class or a DaemonSet changes, or the \
             pool's annotation {} is removed",
            names::LESSONS
        ))
    }
}

#[cfg(test)]
mod tests {
    use machinist::cluster::{Cached, Identity};

    use super::*;

    /// A release that changed the key would launch machines again for the pods that its predecessor had stopped.
    #[test]
    fn the_key_of_a_refusal_is_the_same_in_every_release() {
        let term = json!({"topologyKey": "zone", "labelSelector": {"matchLabels": {"app": "web"}}});
        let spread = json!({"topologyKey": "zone", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"});
        let ports = json!([{"containerPort": 80, "hostPort": 80}]);
        let key = |name: &str, cpu: &str| {
            let owner =
                json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "web", "uid": "1", "controller": true});
            let spec = json!({
                "containers": [{"name": "main", "resources": {"requests": {"cpu": cpu}}, "ports": ports}],
                "nodeSelector": {"disk": "ssd"},
                "tolerations": [{"key": "team", "operator": "Exists"}],
                "affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
                "topologySpreadConstraints": [spread],
            });
            let metadata = json!({"namespace": "default", "name": name, "uid": name, "ownerReferences": [owner]});
            let wire: <Pod as Cached>::Wire =
                serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
            let pod = Pod::from_wire(Identity::of(&wire.metadata), wire);
            refusal_key(&pod, &pod.needs)
        };
        assert_eq!([key("web-0", "1"), key("web-1", "1")], ["46ae7a62d12965e8"; 2]);
        assert_ne!(key("web-0", "1"), key("web-0", "2"));
    }
}
