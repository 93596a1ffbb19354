//! The model that every loop works on: machines, deployments and pools, whichever API they are stored in.
//!
//! Each trait here is implemented once for each API, by that API's adapter. A method either reads the wire object, or
//! returns the patch that would store something in it. Nothing in this folder names a wire type.

pub mod buffers;
mod cascade;
pub mod cluster;
mod context;
pub mod deployment;
pub mod emptying;
pub mod health;
mod lessons;
pub mod machine;
pub mod numbering;
mod object;
mod occupancy;
pub mod pacer;
pub mod pool;
mod pool_kind;
pub mod rollout_room;
mod served_api;
pub mod snapshot;
pub mod successors;
mod target;

use std::ops::Deref;
use std::sync::Arc;

use futures::future::try_join_all;
use machinist::api::crds::Api;
use machinist::cluster::Error;

pub use self::cascade::Cascades;
pub use self::context::{Context, MachineDefaults, OrphanSettings, Settings};
pub use self::lessons::{Learner, Refusals, refusal_key};
use self::machine::Machine;
pub use self::object::{Adapted, ORPHAN_FINALIZER, Object, StatusUpdate, Suspension, stand_back};
pub use self::occupancy::Occupancy;
use self::pool::Autoscaler;
pub use self::pool_kind::{PoolEvents, PoolKind};
pub use self::served_api::{Adapter, Affected, MachineTemplate, ServedApi};
use self::snapshot::Scheduling;
pub use self::target::{Connection, DrainRule, DrainRules, Target};

/// Everything that one manager serves.
pub struct Fleet {
    pub context: Arc<Context>,
    pub apis: Vec<Arc<ServedApi>>,
    /// This is there if any pool is served, since only pools plan for pods.
    pub scheduling: Option<Arc<Scheduling>>,
    /// This is there if node groups are served.
    pub autoscaler: Option<Arc<Autoscaler>>,
}

impl Fleet {
    pub fn api(&self, api: Api) -> Option<&Arc<ServedApi>> {
        self.apis.iter().find(|served| served.api == api)
    }

    pub fn provisioner_apis(&self) -> impl Iterator<Item = &Arc<ServedApi>> {
        self.apis.iter().filter(|api| api.provisioners.is_some())
    }

    pub fn has_provisioners(&self) -> bool {
        self.provisioner_apis().next().is_some()
    }

    /// Brings the caches that the loops count by up to the present.
    pub async fn catch_up(&self) -> Result<(), Error> {
        let classes = &self.context.classes;
        classes.cache.catch_up().await?;
        if self.api(Api::Gardener).is_none() {
            classes.gardener_machines.catch_up().await?;
        }
        try_join_all(self.apis.iter().map(|api| api.catch_up()).collect::<Vec<_>>()).await?;
        match &self.autoscaler {
            Some(autoscaler) => autoscaler.config_maps.catch_up().await,
            None => Ok(()),
        }
    }
}

/// A machine together with its API, for a loop that works on the machines of several.
#[derive(Clone)]
pub struct FleetMachine {
    pub api: Arc<ServedApi>,
    pub machine: Arc<dyn Machine>,
}

impl Deref for FleetMachine {
    type Target = dyn Machine;

    fn deref(&self) -> &Self::Target {
        &*self.machine
    }
}
