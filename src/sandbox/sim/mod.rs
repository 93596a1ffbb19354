//! A simulated cloud: an ordinary remote driver that also simulates the kubelet of each of its VMs.

mod agent;
mod catalogue;
pub mod console;
mod driver;
mod inventory;
mod join;
mod kubelet;
mod node;
mod pods;
mod vm;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub use catalogue::Catalogue;
use tonic::service::Routes;

use self::inventory::Inventory;
use crate::cloud::remote;
use crate::cluster::Cluster;

#[derive(Clone)]
pub struct Sim {
    inventory: Arc<Inventory>,
    catalogue: Arc<Catalogue>,
}

impl Sim {
    /// Opens the simulated cloud. With a `state` file, its VMs survive a restart.
    pub fn open(catalogue: Catalogue, state: Option<&Path>) -> Result<Self> {
        Ok(Self { inventory: Arc::new(Inventory::open(state)?), catalogue: Arc::new(catalogue) })
    }

    /// Returns the gRPC routes of the driver protocol and the console.
    pub fn routes(&self) -> Routes {
        remote::routes(Arc::new(self.clone())).add_service(console::service(self.clone()))
    }

    /// Starts the simulated kubelets, which register the VMs as Nodes of the `cluster`.
    pub async fn play_kubelets(&self, cluster: &Cluster, heartbeat: Duration) -> Result<()> {
        Ok(kubelet::Kubelets::start(self.inventory.clone(), cluster, heartbeat).await?)
    }

    /// Also simulates a kubelet for each of the `cluster`'s Machines whose provider ID starts with `prefix`.
    pub async fn join(&self, cluster: &Cluster, prefix: String) -> Result<()> {
        Ok(join::start(self.clone(), cluster, prefix).await?)
    }
}
