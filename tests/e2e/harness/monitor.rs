//! Watches a rollout from start to end, to check its bounds and its services without trusting the manager's counts.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::StreamExt;
use kube::core::WatchEvent;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::task::JoinSet;

use super::objects::{class_of, condition, is_deleted, name, says};
use super::provisioner::label;
use super::{World, rest, until};

/// Each change by its resource version: the kind, the object, and whether the object still exists. All kinds share one
/// etcd, so their resource versions put them in one order.
type History = BTreeMap<u64, (&'static str, Value, bool)>;
type State = BTreeMap<(&'static str, String), Value>;

/// Records every change to the objects of some kinds.
pub struct Changes {
    kinds: &'static [&'static str],
    start: State,
    history: Arc<Mutex<History>>,
    _tasks: JoinSet<()>,
}

/// Records every change of a Machine, a Node or a VM.
pub struct Monitor {
    changes: Changes,
    /// How many changes the cloud had made when the monitor started.
    cloud_changes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Extremes {
    /// The highest number of Machines, or of VMs if that was higher.
    pub max_machines: usize,
    pub min_available: usize,
    /// The highest number of classes that had machines at one time.
    pub max_classes: usize,
}

impl Changes {
    pub async fn watch(world: &World, kinds: &'static [&'static str]) -> Self {
        let history = Arc::<Mutex<History>>::default();
        let mut start = State::new();
        let mut tasks = JoinSet::new();
        for &kind in kinds {
            let list = world.get(kind, "").await;
            start.extend(list["items"].as_array().unwrap().iter().map(|object| ((kind, name(object)), object.clone())));
            let uri = format!("{}?watch=1&resourceVersion={}", rest::path(world.api, kind, ""), version(&list));
            let request = http::Request::get(uri).body(Vec::new()).unwrap();
            let client = world.cluster.client();
            let history = history.clone();
            tasks.spawn(async move {
                let mut events = client.request_events::<Value>(request).await.unwrap().boxed();
                while let Some(event) = events.next().await {
                    let (object, exists) = match event.unwrap() {
                        WatchEvent::Added(object) | WatchEvent::Modified(object) => (object, true),
                        WatchEvent::Deleted(object) => (object, false),
                        other => panic!("the watch broke: {other:?}"),
                    };
                    history.lock().insert(version(&object), (kind, object, exists));
                }
            });
        }
        Self { kinds, start, history, _tasks: tasks }
    }

    async fn catch_up(&self, world: &World) {
        until("the watches have caught up", async || {
            let seen = self.replay(|_| ());
            let mut live = BTreeSet::new();
            for kind in self.kinds {
                live.extend(world.list(kind).await.iter().map(version));
            }
            live == seen.values().map(version).collect()
        })
        .await;
    }

    /// Returns the least that the `count` of all objects has added up to at any one time since the start.
    pub async fn lowest(&self, world: &World, count: impl Fn(&Value) -> usize) -> usize {
        self.catch_up(world).await;
        let mut lowest = usize::MAX;
        self.replay(|state| lowest = lowest.min(state.values().map(&count).sum()));
        lowest
    }

    /// Returns the fewest pods that the `app` has had Ready and not terminating.
    pub async fn fewest_ready(&self, world: &World, app: &str) -> usize {
        let serves =
            |pod: &Value| label(pod, "app") == app && condition(pod, "Ready")["status"] == "True" && !is_deleted(pod);
        self.lowest(world, |pod| serves(pod).into()).await
    }

    fn replay(&self, mut visit: impl FnMut(&State)) -> State {
        let mut state = self.start.clone();
        visit(&state);
        for (kind, object, exists) in self.history.lock().values() {
            if *exists {
                state.insert((kind, name(object)), object.clone());
            } else {
                state.remove(&(*kind, name(object)));
            }
            visit(&state);
        }
        state
    }
}

impl Monitor {
    pub async fn start(world: &World) -> Self {
        Self { changes: Changes::watch(world, &["Machine", "Node"]).await, cloud_changes: vm_counts(world).len() - 1 }
    }

    /// Returns the extremes since the start, measured at every change of a Machine or a Node.
    pub async fn extremes(&self, world: &World) -> Extremes {
        self.changes.catch_up(world).await;
        let max_machines = vm_counts(world).into_iter().skip(self.cloud_changes).max().unwrap();
        let mut extremes = Extremes { max_machines, min_available: usize::MAX, max_classes: 0 };
        self.changes.replay(|state| {
            let machines: Vec<&Value> =
                state.iter().filter(|((kind, _), _)| *kind == "Machine").map(|(_, machine)| machine).collect();
            let available = machines
                .iter()
                .filter(|machine| state.get(&("Node", name(machine))).is_some_and(|node| is_available(machine, node)));
            let classes: BTreeSet<_> = machines.iter().map(|machine| class_of(&machine["spec"])).collect();
            extremes.max_machines = extremes.max_machines.max(machines.len());
            extremes.min_available = extremes.min_available.min(available.count());
            extremes.max_classes = extremes.max_classes.max(classes.len());
        });
        extremes
    }

    /// Asserts that the rollout reached its ceiling and its floor, and passed neither.
    pub async fn assert_bounds(&self, world: &World, ceiling: usize, floor: usize) {
        let extremes = self.extremes(world).await;
        assert_eq!((extremes.max_machines, extremes.min_available), (ceiling, floor), "(most VMs, fewest available)");
    }
}

/// Returns the number of live VMs at first, and after each change in the cloud's state file.
fn vm_counts(world: &World) -> Vec<usize> {
    let journal = std::fs::read_to_string(world.sandbox.path("vms.jsonl")).unwrap();
    let mut live = BTreeSet::new();
    let mut counts = vec![0];
    for line in journal.split_inclusive('\n').filter(|line| line.ends_with('\n')) {
        let vm: Value = serde_json::from_str(line).unwrap();
        let id = vm["providerID"].as_str().unwrap().to_owned();
        match vm["power"].as_str().unwrap() {
            "on" | "stopped" => live.insert(id),
            _ => live.remove(&id),
        };
        counts.push(live.len());
    }
    counts
}

fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap()
}

fn is_available(machine: &Value, node: &Value) -> bool {
    let usable = condition(node, "Ready")["status"] == "True" && !says(&node["spec"]["taints"], "uninitialized");
    usable && !is_deleted(machine) && node["spec"]["unschedulable"] != true
}
