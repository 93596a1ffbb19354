//! A manager that runs every loop, and that reaches both the API server and the cloud through the test's proxies.

use std::sync::Arc;
use std::time::Duration;

use machinist::api::crds::Api;
use serde_json::json;

use crate::harness::autoscaler::NO_SCALE_DOWN_DELAY;
use crate::harness::cluster_api::template;
use crate::harness::node_pool::node_class;
use crate::harness::objects::{Merge, name, secret};
use crate::harness::openstack::gateway::Gateway;
use crate::harness::openstack::rig::Tenant;
use crate::harness::proxy::{Proxy, RandomFaults};
use crate::harness::tap::Tap;
use crate::harness::unfinished::{unfinished_work, until_none, with_finalizers};
use crate::harness::{World, extend_timeout, seed};

pub const APIS: [Api; 4] = [Api::Gardener, Api::ClusterApi, Api::Provisioner, Api::NodePool];
pub const PASSWORD: &str = "hunter-two";
/// The paths of the writes that count towards a cut: all but events, Leases, and the ConfigMaps that only report.
pub const WRITES: &[&str] =
    &["/machine", "/provisioners", "/nodepools", "/nodeclaims", "/nodeclasses", "/nodes", "/pods", "/secrets", "cloud"];
const JOIN: &str = "--join=openstack://";

/// A fault other than a crash of the manager.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storm {
    Lag,
    BrokenWatches,
    Errors,
    /// The API server and the cloud restart.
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
    /// A project in a real OpenStack, which is used beside the simulated cloud.
    pub openstack: Option<(Tenant, Gateway)>,
}

impl Rig {
    /// Starts a rig with the classes `a` and `b`, whose VMs get a bootstrap token.
    pub async fn start(api: Api) -> Self {
        Self::with(api, None).await
    }

    pub async fn with(api: Api, openstack: Option<(Tenant, Gateway)>) -> Self {
        extend_timeout();
        let mut crds = APIS.map(Api::manifests).concat();
        if openstack.is_some() {
            crds += &Api::Extensions.manifests();
        }
        let mut world = World::plain(&crds).await;
        world.api = api;
        world.configure("controllers={*,autoscaler}").await;
        world.start_cloud(&[JOIN]).await;
        let proxy = Proxy::start(&world).await;
        let tap = Tap::start(&world).await;
        tap.script().proxy = Some(proxy.clone());
        world.create(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}})).await;
        world.create(secret("boot", json!({"userData": "<<BOOTSTRAP_TOKEN>>", "password": PASSWORD}))).await;
        for class in ["a", "b"] {
            let login = json!({"secretRef": {"name": "boot"}});
            world.create_all([tap.class(class, json!({})).with(login), template(class)]).await;
        }
        world.create(node_class("a", json!({}))).await;
        if api.has_provisioners() {
            world.sandbox.start_controllers().await.unwrap();
        }
        let mut this = Self { world, proxy, tap, openstack };
        this.start_manager(usize::MAX).await;
        this
    }

    /// Starts a manager in place of the running one. The new manager is cut off after so many `writes`.
    pub async fn start_manager(&mut self, writes: usize) {
        self.world.manager = None;
        self.end_storm();
        self.proxy.cut_after_writes_to(WRITES, writes);
        let flags = [
            "--kubeconfig=proxy.kubeconfig",
            // A Lease would expire during a restart of the API server.
            "--leader-elect=false",
            "--consolidate-after=1s",
            "--disruption-retry-after=1s",
            // With these two flags, a sweep that mistook a VM for an orphan would delete it at once.
            "--machine-safety-orphan-vms-period=1s",
            "--orphan-min-age=1s",
        ];
        self.world.start_manager(&[&flags[..], &NO_SCALE_DOWN_DELAY].concat()).await;
    }

    pub async fn start_storm(&mut self, storm: Storm, lag: Duration) {
        let none = RandomFaults::default();
        match storm {
            Storm::Lag => self.proxy.set_faults(RandomFaults { lag, ..none }),
            Storm::BrokenWatches => {
                self.proxy.set_faults(RandomFaults { max_watch_duration: Some(Duration::from_secs(2)), ..none });
            }
            Storm::Errors => {
                self.proxy.set_faults(RandomFaults { errors: 0.1, ..none });
                if let Some((_, gateway)) = &self.openstack {
                    gateway.storm(seed() + gateway.log("").len() as u64);
                }
            }
            Storm::ShortLists => self.tap.script().truncate_lists = true,
            Storm::Restarts => {
                self.world.cloud = None;
                self.world.restart_api_server().await;
                self.world.start_cloud(&[JOIN]).await;
            }
        }
        self.proxy.cut_after_writes_to(WRITES, usize::MAX);
    }

    pub fn end_storm(&self) {
        self.proxy.set_faults(RandomFaults::default());
        self.tap.script().truncate_lists = false;
        if let Some((_, gateway)) = &self.openstack {
            gateway.end_storm();
        }
    }

    pub async fn unfinished_work(&self, apis: &[Api]) -> Vec<String> {
        let servers = match &self.openstack {
            Some((tenant, _)) => tenant.list("servers").await.len(),
            None => 0,
        };
        unfinished_work(&self.world, apis, servers).await
    }

    /// Returns the APIs that the scenarios of this rig use. A NodePool adopts a Provisioner's Machines.
    pub fn apis(&self) -> Vec<Api> {
        if self.world.api == Api::NodePool { vec![Api::Provisioner, Api::NodePool] } else { vec![self.world.api] }
    }

    /// Deletes every deployment and Provisioner, and waits until nothing of their machines is left.
    pub async fn clear(&mut self, apis: &[Api]) {
        let own = self.world.api;
        // The workloads go first, or their pods would launch new machines while the old ones are drained.
        if apis.iter().any(|api| api.has_provisioners()) {
            self.world.delete("Deployment", "").await;
            until_none("the pods are gone", async || self.world.names("Pod").await).await;
        }
        // A new manager starts with caches that are up to date.
        self.start_manager(usize::MAX).await;
        for &api in apis {
            self.world.api = api;
            self.world.delete(if api.has_provisioners() { "Provisioner" } else { "MachineDeployment" }, "").await;
        }
        self.world.api = own;
        until_none("nothing is left", async || {
            let mut unfinished = self.unfinished_work(apis).await;
            for kind in ["Provisioner", "Machine", "NodePool", "NodeClaim", "ReplicaSet"] {
                unfinished.extend(self.world.list_of(Api::Provisioner, kind).await.iter().map(name));
            }
            unfinished.extend(self.world.names("Node").await);
            for kind in ["MachineClass", "NodeClass"] {
                unfinished.extend(with_finalizers(&self.world, kind).await);
            }
            unfinished
        })
        .await;
    }
}
