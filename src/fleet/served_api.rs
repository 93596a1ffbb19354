//! One API as the loops see it: the caches of its kinds, and how its objects belong to one another.

use std::sync::Arc;

use engine::keep::Removal;
use engine::lifecycle::Stage;
use machinist::api::crds::Api;
use machinist::api::names::RESTART;
use machinist::api::state::DeletedBy;
use machinist::api::{Invalid, Quantities, removal};
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Cache, Error, Key, Lookup, Subscribers};
use serde_json::{Value, json};

use super::cluster::WorkloadCluster;
use super::deployment::{Deployment, Deployments, MachineSet};
use super::health::HealthCheck;
use super::machine::Provisioned;
use super::machine::{Machine, MachineKind};
use super::pool::{NodeClass, NodeOverlay, Provisioner};
use super::{Connection, Context, Object, Occupancy, Target};

/// The objects that a change outside our own kinds concerns, such as that of a Cluster or of a provider's object.
pub enum Affected {
    Machine(Key),
    /// The deployments and sets that this lookup finds.
    Deployments(Lookup),
    /// Everything of the workload cluster with this key.
    Cluster(Key),
    /// The object of the workload cluster with this key, and none of its machines.
    ClusterItself(Key),
    /// There is a new connection to a workload cluster, whose caches the loops have to watch.
    NewConnection(Arc<Target>),
}

/// What an adapter knows beyond single objects.
#[async_trait::async_trait]
pub trait Adapter: Send + Sync {
    /// Begins to tell `affected` of the changes of what the API's objects refer to. Only the leader calls this.
    fn watch_references(self: Arc<Self>, _affected: &Arc<Subscribers<Affected>>) {}

    /// Returns the clusters, beside the target, that the machines of this namespace may join.
    fn workload_clusters(&self, _namespace: &str) -> Vec<Connection> {
        Vec::new()
    }

    /// Returns the patch that marks a Node as belonging to no Machine, if the API has such a mark and the Node lacks
    /// it.
    fn unmanaged_node_patch(&self, _node: &Node) -> Option<Value> {
        None
    }

    /// Tells the API's users that a drain has evicted the pod, or has deleted it by force.
    fn report_eviction(&self, _machine: &dyn Machine, _pod: &Pod, _is_forced: bool) {}

    /// Brings the caches that the loops do not see up to the present.
    async fn catch_up(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// An object that names a class, and tells autoscalers in its status what that class's Nodes would have.
pub trait MachineTemplate: Object {
    fn class(&self) -> Result<Key, &Invalid>;

    fn status_patch(&self, capacity: Quantities, architecture: Option<String>) -> Option<Value>;
}

/// A kind that the API does not have is `None`.
pub struct ServedApi {
    pub api: Api,
    pub context: Arc<Context>,
    pub machine_kind: &'static MachineKind,
    pub machines: Arc<Cache<dyn Machine>>,
    pub deployments: Option<Deployments>,
    pub provisioners: Option<Arc<Cache<dyn Provisioner>>>,
    pub node_classes: Option<Arc<Cache<dyn NodeClass>>>,
    pub overlays: Option<Arc<Cache<dyn NodeOverlay>>>,
    pub health_checks: Option<Arc<Cache<dyn HealthCheck>>>,
    pub clusters: Option<Arc<Cache<dyn WorkloadCluster>>>,
    pub templates: Option<Arc<Cache<dyn MachineTemplate>>>,
    pub adapter: Arc<dyn Adapter>,
    pub affected: Arc<Subscribers<Affected>>,
}

impl ServedApi {
    /// Returns an API that has nothing but machines.
    pub fn new(
        api: Api,
        context: &Arc<Context>,
        adapter: Arc<dyn Adapter>,
        machine_kind: &'static MachineKind,
        machines: Arc<Cache<dyn Machine>>,
    ) -> Self {
        Self {
            api,
            context: context.clone(),
            machine_kind,
            machines,
            deployments: None,
            provisioners: None,
            node_classes: None,
            overlays: None,
            health_checks: None,
            clusters: None,
            templates: None,
            adapter,
            affected: Arc::default(),
        }
    }

    /// Brings the caches that the loops count by up to the present.
    pub async fn catch_up(&self) -> Result<(), Error> {
        self.machines.catch_up().await?;
        if let Some(Deployments { deployments, sets, .. }) = &self.deployments {
            tokio::try_join!(deployments.catch_up(), sets.catch_up())?;
        }
        self.catch_up_on_provisioners().await?;
        self.adapter.catch_up().await
    }

    /// Lists the Provisioners, and the NodeClasses that they may depend on, from the API server itself.
    pub async fn catch_up_on_provisioners(&self) -> Result<(), Error> {
        if let Some(provisioners) = &self.provisioners {
            provisioners.catch_up().await?;
        }
        match &self.node_classes {
            Some(classes) => classes.catch_up().await,
            None => Ok(()),
        }
    }

    /// Calls `subscriber` with the target cluster, and from then on with each workload cluster that is connected to.
    pub fn subscribe_to_clusters(&self, subscriber: impl Fn(&Arc<Target>) + Send + Sync + 'static) {
        if let Some(target) = &self.context.target {
            subscriber(target);
        }
        self.affected.subscribe(move |affected| {
            if let Affected::NewConnection(target) = affected {
                subscriber(target);
            }
        });
    }

    /// Returns the machines that the Node may belong to.
    pub fn machines_on(&self, node: &Node) -> Vec<Arc<dyn Machine>> {
        let by_vm = node.provider_id.as_deref().and_then(Lookup::vm);
        self.machines.find(&by_vm.unwrap_or_else(|| Lookup::OnNode(node.name().into())))
    }

    pub fn machines_of_provisioner(&self, provisioner: &Key) -> Vec<Arc<dyn Machine>> {
        self.machines.find(&Lookup::ProvisionedBy(provisioner.name.clone()))
    }

    pub fn set_of(&self, machine: &dyn Machine) -> Option<Arc<dyn MachineSet>> {
        self.deployments.as_ref()?.sets.controller_by_name(machine)
    }

    pub fn deployment_of(&self, machine: &dyn Machine) -> Option<Arc<dyn Deployment>> {
        let set = self.set_of(machine)?;
        self.deployments.as_ref()?.deployments.controller_by_name(&set)
    }

    pub fn provisioner_of(&self, machine: &dyn Machine) -> Option<Arc<dyn Provisioner>> {
        self.provisioners.as_ref()?.get(&machine.provisioned()?.provisioner()?)
    }

    /// Returns the key of what would replace the machine: its deployment, or else its set or its Provisioner.
    pub fn pool_key(&self, machine: &dyn Machine) -> Option<Key> {
        let Some(Deployments { deployments, sets, .. }) = &self.deployments else {
            return machine.provisioned()?.provisioner();
        };
        let set = sets.controller_key(machine)?;
        sets.get(&set).and_then(|set| deployments.controller_key(&set)).or(Some(set))
    }

    /// Returns whether the machine's set, deployment or Provisioner lets local volumes go, if one speaks of them.
    pub fn pool_consent(&self, machine: &dyn Machine) -> Option<bool> {
        if let Some(set) = self.set_of(machine) {
            return removal::consent(&set.annotations)
                .or_else(|| removal::consent(&self.deployment_of(machine)?.annotations));
        }
        machine.provisioned()?.provisioner()?;
        match self.provisioner_of(machine) {
            Some(provisioner) => removal::consent(&provisioner.annotations),
            // The Provisioner is gone, and the machine has a copy of what it last said.
            None => machine.annotation(removal::POOL_DISCARDS_LOCAL_VOLUMES).map(|_| true),
        }
    }

    /// Whether a user has asked for this very machine to be replaced. An annotation that comes from a template does not
    /// count, since each replacement would have it too.
    pub fn is_restart_requested(&self, machine: &dyn Machine) -> bool {
        let asks = |value: Option<&str>| value.is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
        if !asks(machine.annotation(RESTART)) && !machine.node().is_some_and(|node| asks(node.annotation(RESTART))) {
            return false;
        }
        let inherited = machine.state().launch.as_ref().and_then(|launch| launch.inherited.as_ref());
        let from_pool = inherited.is_some_and(|inherited| inherited.annotations.contains_key(RESTART));
        let from_set =
            self.set_of(machine).is_some_and(|set| set.template()["metadata"]["annotations"][RESTART].is_string());
        let from_node_template = machine.provisioned().is_none()
            && machine.desired().is_ok_and(|desired| desired.node.annotations.contains_key(RESTART));
        !(from_pool || from_set || from_node_template)
    }

    /// Returns what is on the machine's node, unless it never had one or its cluster cannot be seen.
    pub fn occupancy(&self, machine: &dyn Machine) -> Option<Occupancy> {
        Occupancy::of(machine, &machine.connection(), self.pool_consent(machine))
    }

    /// Returns why the machine goes, or would go, as far as the caches show.
    pub fn removal_of(&self, machine: &dyn Machine) -> Removal {
        match machine.state().deleted_by {
            _ if !machine.deleted && machine.observed().progress.stage == Stage::Vacating => Removal::Maintenance,
            _ if !machine.deleted => Removal::Replacement,
            // A VM that its cloud takes away does not wait for a Job to end.
            Some(DeletedBy::NodeDeletion | DeletedBy::Interruption) => Removal::NodeDeletion,
            None if !self.is_removed_by_pool(machine) => Removal::MachineDeletion,
            _ => Removal::Replacement,
        }
    }

    /// Whether a deleted machine goes along with its set or Provisioner, or by a command.
    fn is_removed_by_pool(&self, machine: &dyn Machine) -> bool {
        if let Some(Deployments { sets, .. }) = &self.deployments {
            return sets.controller_key(machine).is_some() && sets.controller_of(machine).is_none_or(|set| set.deleted);
        }
        machine.is_in_command() || self.has_lost_provisioner(machine)
    }

    /// Whether the Provisioner that owns the machine is deleted or gone.
    fn has_lost_provisioner(&self, machine: &dyn Machine) -> bool {
        let Some((provisioners, provisioned)) = self.provisioners.as_ref().zip(machine.provisioned()) else {
            return false;
        };
        let is_gone =
            |owner: Key| provisioners.get(&owner).is_none_or(|found| found.deleted || !machine.is_owned_by(&found));
        provisioned.owner().is_some_and(is_gone)
    }

    /// Reads the machine's set or Provisioner from the API server itself.
    pub async fn refresh_owner(&self, machine: &dyn Machine) -> Result<(), Error> {
        if let Some(Deployments { sets, .. }) = &self.deployments
            && let Some(set) = sets.controller_key(machine)
        {
            sets.refresh(&set).await?;
        }
        if let Some(provisioners) = &self.provisioners
            && let Some(owner) = machine.provisioned().and_then(Provisioned::owner)
        {
            provisioners.refresh(&owner).await?;
        }
        Ok(())
    }

    /// Deletes this very version of the machine. It first records `by` whom, so that the drain does not take the
    /// deletion for the user's consent to lose data.
    pub async fn delete_machine(&self, machine: &dyn Machine, by: DeletedBy) -> Result<(), Error> {
        if machine.observed().provider_id.is_none() || machine.state().deleted_by == Some(by) {
            return self.machines.delete(machine).await;
        }
        let mark = json!({"metadata": {"annotations": {removal::DELETED_BY: <&str>::from(by)}}});
        let marked = self.machines.patch(machine, mark).await?;
        self.machines.delete(&*marked).await
    }
}
