//! A simulated cloud: an ordinary remote driver that also plays the kubelet of each of its VMs.

mod agent;
mod catalogue;
pub mod console;
mod driver;
mod fleet;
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

use self::fleet::Fleet;
use crate::cloud::remote;
use crate::cluster::Cluster;

#[derive(Clone)]
pub struct Sim {
    fleet: Arc<Fleet>,
    catalogue: Arc<Catalogue>,
}

impl Sim {
    /// With a `state` file it has the VMs that it had before.
    pub fn open(catalogue: Catalogue, state: Option<&Path>) -> Result<Self> {
        Ok(Self { fleet: Arc::new(Fleet::open(state)?), catalogue: Arc::new(catalogue) })
    }

    /// The driver protocol and the console.
    pub fn routes(&self) -> Routes {
        remote::routes(Arc::new(self.clone())).add_service(console::service(self.clone()))
    }

    /// From now on, its VMs are Nodes of the `cluster`.
    pub async fn play_kubelets(&self, cluster: &Cluster, heartbeat: Duration) -> Result<()> {
        Ok(kubelet::Kubelets::start(self.fleet.clone(), cluster, heartbeat).await?)
    }

    /// From now on, so are the `cluster`'s Machines whose provider IDs start with `prefix`.
    pub async fn join(&self, cluster: &Cluster, prefix: String) -> Result<()> {
        Ok(join::start(self.clone(), cluster, prefix).await?)
    }
}
