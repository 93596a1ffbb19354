//! What shows that work is unfinished.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::objects::{class_of, condition, is_deleted, name, says};
use super::provisioner::{TYPE, label};
use super::{World, until};

/// A pool whose VMs vanish, and its taint. No pod may run there, since it would go without a drain.
pub const MORTAL: &str = "mortal";
/// Marks of work that is under way.
const PASSING: [&str; 8] = [
    "machinist/move",
    "machinist/replaces",
    "machinist/updating-to",
    "machinist/dismissed",
    "machinist/taken",
    "trigger-deletion",
    "scale-down-disabled",
    "-for-update",
];

/// Waits until the `probe` finds nothing, and shows what it finds meanwhile.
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

impl World {
    /// What keeps the fleet of these APIs from being at rest, with one Node and one VM for each Machine.
    /// The `servers` are the VMs that are not in the simulated cloud.
    pub async fn loose_ends(&self, apis: &[Api], servers: usize) -> Vec<String> {
        let (mut ends, mut machines) = (Vec::new(), Vec::new());
        let mut note = |is_loose: bool, object: &Value, what: &str| {
            ends.extend(is_loose.then(|| format!("{} {what}", name(object))));
        };
        let (nodes, mut objects) = (self.list("Node").await, Vec::new());
        for &api in apis {
            machines.extend(self.list_of(api, "Machine").await);
            for kind in ["MachineDeployment", "MachineSet"].into_iter().filter(|_| api != Api::Provisioner) {
                objects.extend(self.list_of(api, kind).await);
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
            note(
                machine["metadata"]["finalizers"].as_array().map(Vec::len) != Some(1),
                machine,
                "lacks its one finalizer",
            );
        }
        for node in &nodes {
            // The autoscaler's opinion of a node stays for as long as it holds.
            let taints = node["spec"]["taints"].as_array().into_iter().flatten();
            let is_tainted = taints
                .filter(|taint| !["DeletionCandidate", "not-ready", MORTAL].iter().any(|key| says(taint, key)))
                .count()
                > 0;
            note(is_tainted || node["spec"]["unschedulable"] == true, node, &format!("has {}", node["spec"]));
        }
        for object in objects.iter().chain(&machines).chain(&nodes) {
            note(is_deleted(object), object, "is being deleted");
            let marks = json!([object["metadata"]["annotations"], object["metadata"]["labels"]]);
            for mark in PASSING {
                note(says(&marks, mark), object, mark);
            }
        }
        for pod in self.list("Pod").await {
            note(pod["status"]["phase"] != "Running" || is_deleted(&pod), &pod, "does not run");
            note(!nodes.iter().any(|node| pod["spec"]["nodeName"] == name(node)), &pod, "has no Node");
        }
        for token in self.list_in("kube-system", "Secret").await {
            note(true, &token, "is left");
        }
        let counts = [machines.len(), nodes.len(), self.live_vms().await + servers];
        ends.extend((counts != [counts[0]; 3]).then(|| format!("Machines, Nodes and VMs are {counts:?}")));
        ends
    }

    /// Each Machine's name, and its set's class or, for a Provisioner's, its instance type.
    pub async fn machine_classes(&self, api: Api) -> Vec<(String, String)> {
        let sets = if api == Api::Provisioner { Vec::new() } else { self.list_of(api, "MachineSet").await };
        let class = |machine: &Value| {
            if api == Api::Provisioner {
                return label(machine, TYPE).to_owned();
            }
            let set = sets.iter().find(|set| machine["metadata"]["ownerReferences"][0]["name"] == name(set));
            set.map_or("gone", |set| class_of(&set["spec"]["template"]["spec"])).to_owned()
        };
        self.list_of(api, "Machine").await.iter().map(|machine| (name(machine), class(machine))).collect()
    }

    /// The objects of this kind that have a finalizer.
    pub async fn finalized(&self, kind: &str) -> Vec<String> {
        let held = self.list(kind).await.into_iter().filter(|object| object["metadata"]["finalizers"].is_array());
        held.map(|object| format!("{kind} {} has a finalizer", name(&object))).collect()
    }
}
