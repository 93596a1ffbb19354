//! A manager with every loop, whose ways to the API server and to the cloud both lead through the test.

use std::sync::Arc;
use std::time::Duration;

use machinist::api::crds::Api;
use serde_json::{Value, json};

use crate::harness::autoscaler::HASTY;
use crate::harness::cluster_api::template;
use crate::harness::objects::{Merge, condition, is_deleted, name, says, secret};
use crate::harness::openstack::gateway::Gateway;
use crate::harness::openstack::rig::Tenant;
use crate::harness::proxy::{Proxy, Weather};
use crate::harness::tap::Tap;
use crate::harness::{World, be_patient, seed, until};

pub const APIS: [Api; 3] = [Api::Gardener, Api::ClusterApi, Api::Provisioner];
/// A pool whose VMs vanish, and its taint. No pod may run there, since it would go without a drain.
pub const MORTAL: &str = "mortal";
pub const PASSWORD: &str = "hunter-two";
/// All but events, Leases, and the ConfigMaps that only report.
pub const WRITES: &[&str] = &["/machine", "/provisioners", "/nodes", "/pods", "/secrets", "cloud"];
const JOIN: &str = "--join=openstack://";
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storm {
    Lag,
    BrokenWatches,
    Errors,
    /// Of the API server and the cloud.
    Restarts,
    ShortLists,
}

impl Storm {
    pub const ALL: [Self; 5] = [Self::Lag, Self::BrokenWatches, Self::Errors, Self::Restarts, Self::ShortLists];
}

pub struct Rig {
    pub world: World,
    pub proxy: Proxy,
    pub tap: Arc<Tap>,
    /// A real one, beside the simulated cloud.
    pub openstack: Option<(Tenant, Gateway)>,
}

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

impl Rig {
    /// With the classes `a` and `b`, whose VMs get a token.
    pub async fn start(api: Api) -> Self {
        Self::with(api, None).await
    }

    pub async fn with(api: Api, openstack: Option<(Tenant, Gateway)>) -> Self {
        be_patient();
        let apis = APIS.into_iter().chain(openstack.is_some().then_some(Api::OpenStack));
        let mut world = World::plain(&apis.map(Api::manifests).collect::<String>()).await;
        world.api = api;
        world.configure("controllers={*,autoscaler}").await;
        world.start_cloud(&[JOIN]).await;
        let (proxy, tap) = (Proxy::start(&world).await, Tap::start(&world).await);
        tap.script().behind = Some(proxy.clone());
        world.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await;
        world.create(secret("boot", json!({"userData": "<<BOOTSTRAP_TOKEN>>", "password": PASSWORD}))).await;
        for class in ["a", "b"] {
            let login = json!({"secretRef": {"name": "boot"}});
            world.create_all([tap.class(class, json!({})).with(login), template(class)]).await;
        }
        if api == Api::Provisioner {
            world.sandbox.start_controllers().await.unwrap();
        }
        let mut this = Self { world, proxy, tap, openstack };
        this.start_manager(usize::MAX).await;
        this
    }

    /// Kills the one that is running. The new one is cut off after so many `writes`.
    pub async fn start_manager(&mut self, writes: usize) {
        self.world.manager = None;
        self.calm();
        self.proxy.cut_after_writes_to(WRITES, writes);
        let flags = [
            "--kubeconfig=proxy.kubeconfig",
            // No Lease outlasts a restart of the API server.
            "--leader-elect=false",
            "--consolidate-after=1s",
            "--disruption-retry-after=1s",
            // A sweep that took a VM for an orphan would act at once.
            "--machine-safety-orphan-vms-period=1s",
            "--orphan-min-age=1s",
        ];
        self.world.start_manager(&[&flags[..], &HASTY].concat()).await;
    }

    pub async fn unleash(&mut self, storm: Storm, lag: Duration) {
        let calm = Weather::default();
        match storm {
            Storm::Lag => self.proxy.set_weather(Weather { lag, ..calm }),
            Storm::BrokenWatches => {
                self.proxy.set_weather(Weather { watches_last: Some(Duration::from_secs(2)), ..calm });
            }
            Storm::Errors => {
                self.proxy.set_weather(Weather { errors: 0.1, ..calm });
                self.openstack.iter().for_each(|(_, gateway)| gateway.storm(seed() + gateway.log("").len() as u64));
            }
            Storm::ShortLists => self.tap.script().forgetful = true,
            Storm::Restarts => {
                self.world.cloud = None;
                self.world.restart_api_server().await;
                self.world.start_cloud(&[JOIN]).await;
            }
        }
        self.proxy.cut_after_writes_to(WRITES, usize::MAX);
    }

    pub fn calm(&self) {
        self.proxy.set_weather(Weather::default());
        self.tap.script().forgetful = false;
        self.openstack.iter().for_each(|(_, gateway)| gateway.calm());
    }

    /// What keeps the fleet of these APIs from being at rest, with one Node and one VM for each Machine.
    pub async fn loose_ends(&self, apis: &[Api]) -> Vec<String> {
        let (world, mut ends, mut machines) = (&self.world, Vec::new(), Vec::new());
        let mut note = |is_loose: bool, object: &Value, what: &str| {
            ends.extend(is_loose.then(|| format!("{} {what}", name(object))));
        };
        let (nodes, mut objects) = (world.list("Node").await, Vec::new());
        for &api in apis {
            machines.extend(world.list_of(api, "Machine").await);
            for kind in ["MachineDeployment", "MachineSet"].into_iter().filter(|_| api != Api::Provisioner) {
                objects.extend(world.list_of(api, kind).await);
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
        for pod in world.list("Pod").await {
            note(pod["status"]["phase"] != "Running" || is_deleted(&pod), &pod, "does not run");
            note(!nodes.iter().any(|node| pod["spec"]["nodeName"] == name(node)), &pod, "has no Node");
        }
        for token in world.list_in("kube-system", "Secret").await {
            note(true, &token, "is left");
        }
        let servers = match &self.openstack {
            Some((tenant, _)) => tenant.list("servers").await.len(),
            None => 0,
        };
        let counts = [machines.len(), nodes.len(), world.live_vms().await + servers];
        ends.extend((counts != [counts[0]; 3]).then(|| format!("Machines, Nodes and VMs are {counts:?}")));
        ends
    }

    /// The objects of this kind that have a finalizer.
    pub async fn finalized(&self, kind: &str) -> Vec<String> {
        let held = self.world.list(kind).await.into_iter().filter(|object| object["metadata"]["finalizers"].is_array());
        held.map(|object| format!("{kind} {} has a finalizer", name(&object))).collect()
    }

    /// Deletes all that makes machines, and waits until nothing of them is left.
    pub async fn clear(&mut self, apis: &[Api]) {
        let own = self.world.api;
        // First, or their pods would bring machines while the others are drained.
        if apis.contains(&Api::Provisioner) {
            self.world.delete("Deployment", "").await;
            until_none("the pods are gone", async || self.world.names("Pod").await).await;
        }
        // Its watches are up to date.
        self.start_manager(usize::MAX).await;
        for &api in apis {
            self.world.api = api;
            self.world.delete(if api == Api::Provisioner { "Provisioner" } else { "MachineDeployment" }, "").await;
        }
        self.world.api = own;
        until_none("nothing is left", async || {
            let mut ends = self.loose_ends(apis).await;
            for kind in ["Provisioner", "Machine", "ReplicaSet"] {
                ends.extend(self.world.list_of(Api::Provisioner, kind).await.iter().map(name));
            }
            ends.extend(self.world.names("Node").await);
            ends.extend(self.finalized("MachineClass").await);
            ends
        })
        .await;
    }
}
