//! Running the pods that are bound to simulated Nodes, and ending those that are deleted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::schedule::Shared;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::Patch;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::fleet::Fleet;
use super::vm::{Power, Vm};
use crate::cluster::{Cache, Cached, Cluster, Error, Identity, Key, Lookup, Reconciler, Requeue};

enum Task {
    /// With the name and the image of each container.
    Start(Vec<(String, String)>),
    End,
}

struct Pod {
    id: Identity,
    /// What the kubelet of which Node has to do about it.
    work: Option<(Shared<str>, Task)>,
}

impl Cached for Pod {
    type Wire = core::Pod;

    const IS_NUMEROUS: bool = true;

    fn from_wire(id: Identity, core::Pod { metadata, spec, status }: core::Pod) -> Self {
        let spec = spec.unwrap_or_default();
        let task = match metadata.deletion_grace_period_seconds {
            Some(0) => None,
            Some(_) => Some(Task::End),
            None if status.and_then(|status| status.phase).is_some_and(|phase| phase != "Pending") => None,
            None => Some(Task::Start(
                spec.containers.into_iter().map(|it| (it.name, it.image.unwrap_or_default())).collect(),
            )),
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
    fleet: Arc<Fleet>,
    cache: Arc<Cache<Pod>>,
    queue: Reconciler,
    /// The id of the VM behind each Node.
    hosts: Mutex<HashMap<String, String>>,
}

impl Pods {
    pub async fn start(cluster: &Cluster, fleet: Arc<Fleet>) -> Result<Arc<Self>, Error> {
        let cache = Cache::start(cluster, &[]).await?;
        let pods =
            Arc::new(Self { fleet, cache, queue: Reconciler::new("pod", Duration::ZERO), hosts: Mutex::default() });
        let this = pods.clone();
        pods.cache.subscribe(move |change| {
            change.new.iter().filter(|pod| pod.work.is_some()).for_each(|pod| this.queue.trigger(&pod.id.key));
        });
        let this = pods.clone();
        tokio::spawn(async move { this.queue.run(&CancellationToken::new(), |key| this.clone().reconcile(key)).await });
        Ok(pods)
    }

    /// From now on, and while the VM runs, its Node's pods are looked after.
    pub fn attend(&self, vm: &Vm) {
        self.hosts.lock().insert(vm.name.clone(), vm.id().to_owned());
        self.cache
            .find(&Lookup::OnNode(vm.name.as_str().into()))
            .iter()
            .for_each(|pod| self.queue.trigger(&pod.id.key));
    }

    async fn reconcile(self: Arc<Self>, key: Key) -> Result<Requeue, Error> {
        let Some(pod) = self.cache.get(&key) else { return Ok(Requeue::OnChange) };
        let Some((node, task)) = &pod.work else { return Ok(Requeue::OnChange) };
        let host = self.hosts.lock().get(&**node).cloned();
        match (host.and_then(|id| self.fleet.lock().get(&id)).filter(|vm| vm.power == Power::On), task) {
            (None, _) => {}
            (Some(_), Task::End) => self.cache.delete_now(&pod).await?,
            (Some(vm), Task::Start(containers)) => {
                let mut patch = running(&vm, containers);
                patch["metadata"]["resourceVersion"] = pod.id.version.to_string().into();
                self.cache.patch_status(&pod, Patch::Strategic(patch)).await?;
            }
        }
        Ok(Requeue::OnChange)
    }
}

fn running(vm: &Vm, containers: &[(String, String)]) -> Value {
    let now = Time(Timestamp::now());
    let conditions = ["PodReadyToStartContainers", "Initialized", "ContainersReady", "Ready"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
    let container = |(name, image): &(String, String)| {
        let state = json!({"running": {"startedAt": now}});
        json!({"name": name, "image": image, "imageID": "", "ready": true, "started": true, "restartCount": 0, "state": state})
    };
    json!({"status": {
        "phase": "Running",
        "hostIP": vm.ip,
        "startTime": now,
        "conditions": conditions,
        "containerStatuses": containers.iter().map(container).collect::<Vec<_>>(),
    }})
}
