//! Reports the pods that are bound to simulated Nodes as running, and finishes the deletion of terminating pods.
//!
//! A pod takes the `initialDelaySeconds` of its readiness probes to start, counted from the second of its binding.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::schedule::Shared;
use engine::time::after;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::inventory::Inventory;
use super::vm::{Power, Vm};
use crate::cluster::{Cache, Cached, Cluster, Error, Identity, Key, Lookup, Reconciler, Requeue};

enum Task {
    Start {
        at: Timestamp,
        /// The name and the image of each container.
        containers: Vec<(String, String)>,
    },
    Terminate,
}

struct Pod {
    id: Identity,
    /// The name of the pod's Node and the task for that Node's kubelet, if there is anything to do.
    work: Option<(Shared<str>, Task)>,
}

impl Cached for Pod {
    type Wire = core::Pod;

    const IS_NUMEROUS: bool = true;

    fn from_wire(id: Identity, core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let spec = spec.unwrap_or_default();
        let status = status.unwrap_or_default();
        let task = match metadata.deletion_grace_period_seconds {
            Some(0) if metadata.finalizers.is_some() => None,
            // A grace period of 0 without a finalizer means that a delete was cut short, so the kubelet repeats it.
            Some(_) => Some(Task::Terminate),
            None if status.phase.as_ref().is_some_and(|phase| phase != "Pending") => None,
            None => Some(Task::Start {
                at: start_time(&spec, &status),
                containers: spec
                    .containers
                    .into_iter()
                    .map(|container| (container.name, container.image.unwrap_or_default()))
                    .collect(),
            }),
        };
        Self { id, work: spec.node_name.map(Shared::from).zip(task) }
    }

    fn id(&self) -> &Identity {
        &self.id
    }

    fn lookups(&self) -> Vec<Lookup> {
        self.work.iter().map(|(node, _)| Lookup::OnNode(node.clone())).collect()
    }
}

pub struct Pods {
    inventory: Arc<Inventory>,
    cache: Arc<Cache<Pod>>,
    reconciler: Reconciler,
    /// The id of the VM behind each Node.
    hosts: Mutex<HashMap<String, String>>,
}

impl Pods {
    pub async fn start(cluster: &Cluster, inventory: Arc<Inventory>) -> Result<Arc<Self>, Error> {
        let cache = Cache::start(cluster, &[]).await?;
        let pods = Arc::new(Self {
            inventory,
            cache,
            reconciler: Reconciler::new("pod", Duration::ZERO),
            hosts: Mutex::default(),
        });
        let this = pods.clone();
        pods.cache.subscribe(move |change| {
            if let Some(pod) = &change.new
                && pod.work.is_some()
            {
                this.reconciler.trigger(&pod.id.key);
            }
        });
        let this = pods.clone();
        tokio::spawn(
            async move { this.reconciler.run(&CancellationToken::new(), |key| this.clone().reconcile(key)).await },
        );
        Ok(pods)
    }

    /// Starts and terminates the pods of the VM's Node from now on, for as long as the VM runs.
    pub fn serve_node(&self, vm: &Vm) {
        self.hosts.lock().insert(vm.name.clone(), vm.id().to_owned());
        for pod in self.cache.find(&Lookup::OnNode(vm.name.as_str().into())) {
            self.reconciler.trigger(&pod.id.key);
        }
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(pod) = self.cache.get(&key) else { return Ok(Requeue::OnChange) };
        let Some((node, task)) = &pod.work else { return Ok(Requeue::OnChange) };
        let host = self.hosts.lock().get(&**node).cloned();
        match (host.and_then(|id| self.inventory.lock().get(&id)).filter(|vm| vm.power == Power::On), task) {
            (None, _) => {}
            (Some(_), Task::Terminate) => self.cache.delete_now(&pod).await?,
            (Some(_), Task::Start { at, .. }) if Timestamp::now() < *at => return Ok(Requeue::At(*at)),
            (Some(vm), Task::Start { containers, .. }) => {
                let mut patch = running_status(&vm, containers);
                patch["metadata"]["resourceVersion"] = pod.id.version.to_string().into();
                self.cache.patch_status(&pod, Patch::Strategic(patch)).await?;
            }
        }
        Ok(Requeue::OnChange)
    }
}

fn start_time(spec: &core::PodSpec, status: &core::PodStatus) -> Timestamp {
    let probes = spec.containers.iter().filter_map(|container| container.readiness_probe.as_ref());
    let delay = probes.filter_map(|probe| u64::try_from(probe.initial_delay_seconds?).ok()).max();
    let scheduled = status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled");
    let bound = scheduled.and_then(|condition| condition.last_transition_time.as_ref());
    bound.zip(delay).map_or(Timestamp::MIN, |(bound, delay)| after(bound.0, Duration::from_secs(delay)))
}

fn running_status(vm: &Vm, containers: &[(String, String)]) -> Value {
    let now = Time(Timestamp::now());
    let conditions = ["PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let container = |(name, image): &(String, String)| {
        let state = json!({"running": {"startedAt": now}});
        json!({
            "name": name,
            "image": image,
            "imageID": "",
            "ready": true,
            "started": true,
            "restartCount": 0,
            "state": state,
        })
    };
    json!({"status": {
        "phase": "Running",
        "hostIP": vm.ip,
        "startTime": now,
        "conditions": conditions,
        "containerStatuses": containers.iter().map(container).collect::<Vec<_>>(),
    }})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_pod_is_terminated_until_only_a_finalizer_keeps_it() {
        for (grace_period, finalizers, is_terminated) in
            [(30, None, true), (30, Some(["a/b"]), true), (0, None, true), (0, Some(["a/b"]), false)]
        {
            let metadata = json!({"deletionGracePeriodSeconds": grace_period, "finalizers": finalizers});
            let wire = json!({"metadata": metadata, "spec": {"nodeName": "node", "containers": []}});
            let wire: core::Pod = serde_json::from_value(wire).unwrap();
            let pod = Pod::from_wire(Identity::of(&wire.metadata), wire);
            assert_eq!(matches!(pod.work, Some((_, Task::Terminate))), is_terminated, "{metadata}");
        }
    }
}
