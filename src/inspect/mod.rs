//! The answers of `machinist status`, `explain`, `plan` and `rollout`.
//!
//! A command fills the manager's own caches through a read-only client, and calls the loops' own observe and decide
//! steps. It never calls their apply steps, so what it shows is what the manager would do.

mod buffers;
mod catalogues;
mod details;
mod edit;
mod explain;
mod find;
mod node_pools;
mod overlay;
mod plan;
mod pods;
mod preview;
mod price;
mod rollout;
mod status;
mod subject;
mod views;

use std::sync::Arc;

use jiff::Timestamp;
use machinist::api::crds::Api;
use machinist::cloud::catalogue::Catalogue;
use machinist::cloud::protocol::InstanceTypesResponse;
use machinist::cluster::{self, Cluster, Key};

pub use self::buffers::BufferRow;
use self::catalogues::KnownTypes;
pub use self::details::Detail;
pub use self::edit::{Edit, edit};
pub use self::explain::{Explained, explain};
pub use self::find::find;
pub use self::plan::{Change, LocalVolume, Plan, plan};
pub use self::rollout::{Revision, RolloutState, history, rollout_state};
pub use self::status::{Row, Status, status};
pub use self::subject::{Kind, Subject};
use self::views::{DeploymentView, MachineView, ProvisionerView};
use crate::adapters::{Adapters, FleetOptions};
use crate::fleet::Fleet;
use crate::fleet::pool::{NodeGroups, Provisioners};
use crate::fleet::snapshot::Scheduling;
use crate::loops::classes::Published;

/// Every API that has machines. A command reads them all, whichever the manager serves.
const MACHINE_APIS: [Api; 4] = [Api::Gardener, Api::ClusterApi, Api::Provisioner, Api::NodePool];

/// The rest of a sentence about a pool or a claim that is not this manager's.
const LEFT_ALONE: &str = "is left alone: its class is another provider's, or in a namespace that is not served";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error(transparent)]
    Manifest(#[from] machinist::api::manifest::ManifestError),
    #[error("{0}")]
    Refused(String),
}

impl Error {
    fn gone(object: &Subject) -> Self {
        Self::Refused(format!("{object} has gone"))
    }
}

pub struct Inspector {
    adapters: Adapters,
    fleet: Arc<Fleet>,
    scheduling: Arc<Scheduling>,
    /// The APIs whose objects the manager acts on.
    served: Vec<Api>,
    known_types: KnownTypes,
}

impl Inspector {
    /// The `options` are the manager's. With `serves_all`, it is taken to act on every API rather than on those named.
    ///
    /// A `catalogue` stands for the instance types of every class, in place of those that are `published`.
    pub async fn start(
        mut options: FleetOptions,
        serves_all: bool,
        published: Vec<Published>,
        catalogue: Option<InstanceTypesResponse>,
    ) -> Result<Self, Error> {
        let named = std::mem::replace(&mut options.apis, MACHINE_APIS.into());
        options.control = options.control.read_only();
        options.target = options.target.map(Cluster::read_only);
        let adapters = Adapters::start(options).await?;
        let fleet = adapters.fleet.clone();
        let scheduling =
            fleet.scheduling.clone().ok_or_else(|| Error::Refused("the scheduler did not start".into()))?;
        let known_types = KnownTypes { published, catalogue };
        known_types.assume(&fleet.context);
        Ok(Self {
            adapters,
            fleet,
            scheduling,
            served: if serves_all { MACHINE_APIS.into() } else { named },
            known_types,
        })
    }

    fn serves_provisioners(&self) -> bool {
        self.served.iter().any(|api| api.has_provisioners())
    }

    fn is_served(&self, object: &Subject) -> bool {
        object.api.is_some_and(|api| self.served.contains(&api))
    }

    fn machines(&self) -> Vec<MachineView> {
        let mut views = Vec::new();
        for api in &self.fleet.apis {
            let mut machines = api.machines.all();
            // Another Karpenter's claims have none of our records, and would all look as if they were stuck.
            machines.retain(|machine| api.api != Api::NodePool || machine.suspension().is_none());
            machines.retain(|machine| !machine.backs_claim());
            views.extend(machines.iter().map(|machine| MachineView::of(api, &**machine)));
        }
        views
    }

    /// Returns the deployments whose keys are `wanted`, in the order of their names.
    fn deployments(&self, wanted: impl Fn(&Key) -> bool) -> Vec<DeploymentView> {
        let now = Timestamp::now();
        let mut views = Vec::new();
        for api in &self.fleet.apis {
            let Some(caches) = &api.deployments else { continue };
            let deployments = caches.deployments.all().into_iter().filter(|deployment| wanted(deployment.key()));
            views.extend(deployments.map(|deployment| DeploymentView::of(api, caches, deployment, now)));
        }
        views.sort_by(|one, other| one.subject.cmp(&other.subject));
        views
    }

    fn deployment(&self, object: &Subject) -> Result<DeploymentView, Error> {
        let found = self.deployments(|key| *key == object.key).into_iter().find(|found| found.subject == *object);
        found.ok_or_else(|| Error::gone(object))
    }

    fn provisioners(&self) -> Vec<ProvisionerView> {
        let now = Timestamp::now();
        let served = Provisioners::served(&self.fleet);
        served.into_iter().map(|(api, provisioner)| ProvisionerView::of(&api, provisioner, now)).collect()
    }

    fn provisioner(&self, object: &Subject) -> Result<ProvisionerView, Error> {
        self.ensure_not_left_alone(object)?;
        self.provisioners().into_iter().find(|found| found.subject == *object).ok_or_else(|| Error::gone(object))
    }

    pub fn ensure_not_left_alone(&self, object: &Subject) -> Result<(), Error> {
        if self.is_left_alone(object) { Err(Error::Refused(format!("{object} {LEFT_ALONE}"))) } else { Ok(()) }
    }

    fn is_left_alone(&self, object: &Subject) -> bool {
        let Some(api) = object.api.and_then(|api| self.fleet.api(api)) else { return false };
        let suspension = match object.kind {
            Kind::NodeClaim => api.machines.get(&object.key).and_then(|claim| claim.suspension()),
            Kind::Provisioner | Kind::NodePool => {
                api.provisioners.as_ref().and_then(|pools| pools.get(&object.key)?.suspension())
            }
            _ => None,
        };
        suspension.is_some()
    }

    fn node_groups(&self) -> preview::GroupViews {
        let now = Timestamp::now();
        let autoscaler = self.fleet.autoscaler.as_ref();
        let groups = autoscaler.map(|autoscaler| NodeGroups::observe(&self.fleet, autoscaler, now));
        groups.map(|groups| preview::GroupViews::of(groups, now)).unwrap_or_default()
    }

    fn catalogue(&self, class: Option<&Key>) -> Option<Arc<Catalogue>> {
        self.fleet.context.catalogues.get(class?, Timestamp::now()).ok()
    }
}
