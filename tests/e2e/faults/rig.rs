//! A manager with every loop, whose ways to the API server and to the cloud both lead through the test.

use std::sync::Arc;
use std::time::Duration;

use machinist::api::crds::Api;
use serde_json::json;

use crate::harness::autoscaler::HASTY;
use crate::harness::cluster_api::template;
use crate::harness::leftovers::until_none;
use crate::harness::objects::{Merge, name, secret};
use crate::harness::openstack::gateway::Gateway;
use crate::harness::openstack::rig::Tenant;
use crate::harness::proxy::{Proxy, Weather};
use crate::harness::tap::Tap;
use crate::harness::{World, be_patient, seed};

pub const APIS: [Api; 3] = [Api::Gardener, Api::ClusterApi, Api::Provisioner];
pub const PASSWORD: &str = "hunter-two";
/// All but events, Leases, and the ConfigMaps that only report.
pub const WRITES: &[&str] = &["/machine", "/provisioners", "/nodes", "/pods", "/secrets", "cloud"];
const JOIN: &str = "--join=openstack://";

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

    pub async fn loose_ends(&self, apis: &[Api]) -> Vec<String> {
        let servers = match &self.openstack {
            Some((tenant, _)) => tenant.list("servers").await.len(),
            None => 0,
        };
        self.world.loose_ends(apis, servers).await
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
            ends.extend(self.world.finalized("MachineClass").await);
            ends
        })
        .await;
    }
}
