//! Finds the signs that the manager's work is unfinished.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::objects::{class_of, condition, is_deleted, name, says};
use super::provisioner::{TYPE, label};
use super::{World, until};

/// The name of the soak's pool whose VMs vanish, and of its taint. The taint keeps pods off, since they would be lost
/// without a drain.
pub const VANISHING: &str = "mortal";
/// Parts of the labels and annotations that an object has only while work on it is under way.
const IN_PROGRESS_MARKERS: [&str; 9] = [
    "machinist/move",
    "machinist/handed-to",
    "machinist/replaces",
    "machinist/updating-to",
    "machinist/dismissed",
    "machinist/taken",
    "trigger-deletion",
    "scale-down-disabled",
    "-for-update",
];

/// Waits until the `probe` returns nothing, and prints what it returns meanwhile.
pub async fn until_none(what: &str, mut probe: impl AsyncFnMut() -> Vec<String>) {
    let mut last = Vec::new();
    until(what, async || {
        let found = probe().await;
        if found != last && !found.is_empty() {
            eprintln!("  {}", found.join("; "));
        }
        last = found;
        last.is_empty()
    })
    .await;
}

/// Describes everything that keeps the fleet of these APIs from being at rest, with one Node and one VM for each
/// Machine. `servers` is the number of VMs outside the simulated cloud.
pub async fn unfinished_work(world: &World, apis: &[Api], servers: usize) -> Vec<String> {
    let mut unfinished = Vec::new();
    let mut machines = Vec::new();
    let mut note = |is_unfinished: bool, object: &Value, what: &str| {
        if is_unfinished {
            unfinished.push(format!("{} {what}", name(object)));
        }
    };
    let nodes = world.list("Node").await;
    let mut objects = Vec::new();
    for &api in apis {
        machines.extend(world.list_of(api, "Machine").await);
        if !api.has_provisioners() {
            for kind in ["MachineDeployment", "MachineSet"] {
                objects.extend(world.list_of(api, kind).await);
            }
        }
    }
    for parent in &objects {
        let counts =
            [&parent["spec"]["replicas"], &parent["status"]["replicas"], &parent["status"]["availableReplicas"]];
        let is_observed = parent["status"]["observedGeneration"] == parent["metadata"]["generation"];
        let is_whole = counts.iter().all(|count| count.as_u64().unwrap_or(0) == counts[0].as_u64().unwrap_or(0));
        note(!is_observed || !is_whole, parent, "is not at its size");
    }
    for machine in &machines {
        let phases = [&machine["status"]["currentStatus"]["phase"], &machine["status"]["phase"]];
        let is_up = phases.contains(&&json!("Running")) || condition(machine, "Ready")["status"] == "True";
        note(!is_up, machine, "is not up");
        note(machine["metadata"]["finalizers"].as_array().map(Vec::len) != Some(1), machine, "lacks its one finalizer");
    }
    for node in &nodes {
        // The autoscaler's `DeletionCandidate` taint stays for as long as the node is unneeded, even at rest.
        let taints = node["spec"]["taints"].as_array().into_iter().flatten();
        let is_tainted = taints
            .filter(|taint| !["DeletionCandidate", "not-ready", VANISHING].iter().any(|key| says(taint, key)))
            .count()
            > 0;
        note(is_tainted || node["spec"]["unschedulable"] == true, node, &format!("has {}", node["spec"]));
    }
    for object in objects.iter().chain(&machines).chain(&nodes) {
        note(is_deleted(object), object, "is being deleted");
        let marks = json!([object["metadata"]["annotations"], object["metadata"]["labels"]]);
        for mark in IN_PROGRESS_MARKERS {
            note(says(&marks, mark), object, mark);
        }
    }
    for pod in world.list("Pod").await {
        note(pod["status"]["phase"] != "Running" || is_deleted(&pod), &pod, "does not run");
        note(!nodes.iter().any(|node| pod["spec"]["nodeName"] == name(node)), &pod, "has no Node");
        note(says(&pod["metadata"]["annotations"], "machinist/successor"), &pod, "is not its ReplicaSet's as before");
    }
    for token in world.list_in("kube-system", "Secret").await {
        note(true, &token, "is left");
    }
    let counts = [machines.len(), nodes.len(), world.live_vms().await + servers];
    if counts != [counts[0]; 3] {
        unfinished.push(format!("Machines, Nodes and VMs are {counts:?}"));
    }
    unfinished
}

/// Returns each Machine's name with its set's class or, for a Provisioner's Machine, its instance type.
pub async fn machine_classes(world: &World, api: Api) -> Vec<(String, String)> {
    let sets = if api.has_provisioners() { Vec::new() } else { world.list_of(api, "MachineSet").await };
    let class = |machine: &Value| {
        if api.has_provisioners() {
            return label(machine, TYPE).to_owned();
        }
        let set = sets.iter().find(|set| machine["metadata"]["ownerReferences"][0]["name"] == name(set));
        set.map_or("gone", |set| class_of(&set["spec"]["template"]["spec"])).to_owned()
    };
    world.list_of(api, "Machine").await.iter().map(|machine| (name(machine), class(machine))).collect()
}

/// Describes each object of this kind that has a finalizer.
pub async fn with_finalizers(world: &World, kind: &str) -> Vec<String> {
    let held = world.list(kind).await.into_iter().filter(|object| object["metadata"]["finalizers"].is_array());
    held.map(|object| format!("{kind} {} has a finalizer", name(&object))).collect()
}
