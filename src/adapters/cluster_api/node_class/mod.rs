//! The driver of a NodeClass with `clusterAPI`. A NodeClaim's VM is a Machine of the claim's name that has no set.
//!
//! Whoever runs the Machine, upstream's core or our own machine loop, has the providers make and delete the VM. The
//! claim's loop does everything else, the drain included.

mod instance_types;
mod kubeadm;
mod launch;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::time::Duration;

use engine::lifecycle::Stage;
use engine::time::between;
use jiff::Timestamp;
use machinist::api::MADE_FOR;
use machinist::api::cluster_api::node_class::{ClusterApiSpec, FIELD, TemplateRef};
use machinist::api::cluster_api::{self as wire, HELD, Reference, names};
use machinist::api::karpenter::names::GROUP as KARPENTER;
use machinist::api::labels::{INSTANCE_TYPE, Labels};
use machinist::cloud::protocol::{
    Address, AddressType, CheckRequest, CheckResponse, Class, CreateRequest, CreateResponse, DeleteRequest,
    DeleteResponse, GetRequest, GetResponse, InstanceTypesRequest, InstanceTypesResponse, Leftover, ListRequest,
    ListResponse, Notice, NoticesRequest, NoticesResponse, ON_DEMAND, Owner, Placement, Vm, VmStatus,
};
use machinist::cloud::{Driver, Error, ErrorKind};
use machinist::cluster::{self, Key, Lookup, Stored};
use serde_json::json;

use super::cluster::spec_of;
use super::conditions::INFRASTRUCTURE_READY;
use super::machine_status::BOOTSTRAP_CONFIG_READY;
use super::{ClusterApi, machine_status};
use crate::fleet::Connection;

/// Providers retry by themselves, so a failure that is not final has to last this long before the claim gives up.
const FAILURE_GRACE: Duration = Duration::from_secs(30);

pub struct MachineDriver {
    pub api: Arc<ClusterApi>,
}

/// A NodeClass's `clusterAPI`, and the key of its Cluster.
struct Settings {
    spec: ClusterApiSpec,
    cluster: Key,
}

/// Returns the claim that an object with these `annotations` was made for, if it was made for one.
pub fn owner_of(annotations: &Labels) -> Option<Owner> {
    let (kind, name) = annotations.get(MADE_FOR)?.split_once('/')?;
    Some(Owner::new(annotations.get(names::INSTALLATION)?, KARPENTER, kind, &Key::global(name)))
}

#[expect(clippy::needless_pass_by_value, reason = "it is given to `map_err`")]
fn from_cluster(error: cluster::Error) -> Error {
    if error.is_permanent() { ErrorKind::BadClass } else { ErrorKind::Transient }.because(error.to_string())
}

impl MachineDriver {
    fn settings(&self, class: Option<&Class>) -> Result<Settings, Error> {
        let text = class.map(|class| class.provider_spec.as_str()).unwrap_or_default();
        let spec: ClusterApiSpec =
            serde_json::from_str(text).map_err(|error| ErrorKind::BadClass.because(error.to_string()))?;
        let namespace =
            spec.cluster_ref.namespace.as_deref().unwrap_or(&self.api.context.settings.default_class_namespace);
        Ok(Settings { cluster: Key::new(namespace, &spec.cluster_ref.name), spec })
    }

    /// Returns the Cluster, if Machines could be made in it now and their Nodes would join the manager's target.
    fn usable_cluster(&self, key: &Key) -> Result<Arc<Stored<wire::Cluster>>, Error> {
        let problem = |kind: ErrorKind, what: &str| kind.because(format!("{FIELD}.clusterRef: Cluster {key} {what}"));
        let cluster = self.api.clusters.get(key).ok_or_else(|| problem(ErrorKind::BadClass, "does not exist"))?;
        if cluster.deleted {
            return Err(problem(ErrorKind::BadClass, "is being deleted"));
        } else if let Some(why) = self.api.why_paused(&cluster, Some(key)) {
            return Err(problem(ErrorKind::BadClass, &format!("gets no Machine. {why}")));
        } else if !cluster.status.has_infrastructure() {
            return Err(problem(ErrorKind::Transient, "has no infrastructure yet"));
        }
        match self.api.workload_clusters.connection(key) {
            Connection::Up(target) if self.api.workload_clusters.is_own_target(&target) => Ok(cluster),
            Connection::Connecting => Err(problem(ErrorKind::Transient, "is still being connected to")),
            Connection::Down(trouble) => Err(ErrorKind::Transient.because(trouble.message)),
            Connection::Up(_) | Connection::NoCluster => Err(problem(
                ErrorKind::BadClass,
                "is not the cluster whose pods the manager sees; see --target-kubeconfig",
            )),
        }
    }

    /// On our CRDs, a write in v1beta1 drops the Cluster's copy of the domains until its loop has restored that.
    async fn failure_domains(
        &self,
        cluster: &Stored<wire::Cluster>,
    ) -> Result<Option<wire::FailureDomains>, cluster::Error> {
        let reference = spec_of(cluster).and_then(|spec| spec.infrastructure_ref.as_ref());
        let Some(reference) = reference.filter(|_| cluster.status.failure_domains.is_none()) else {
            return Ok(cluster.status.failure_domains.clone());
        };
        let object = self.api.externals.get(&cluster.key().namespace, reference).await?;
        Ok(object.map(|object| wire::FailureDomains(object.at("/status/failureDomains").clone())))
    }

    /// Whether this deleted Machine is really going. It is not if it is paused, or is kept because its CRD was deleted.
    fn is_leaving(&self, machine: &Stored<wire::Machine>, cluster: &Key) -> bool {
        let has_upstream = self.api.installation.has_upstream();
        let stage = machine_status::read(machine, has_upstream).progress.stage;
        self.api.why_paused(machine, Some(cluster)).is_none()
            && (has_upstream || matches!(stage, Stage::Draining | Stage::Deleting))
    }

    /// Returns the Machine of the `owner`'s name, whoever has made it.
    async fn machine(&self, settings: &Settings, owner: &Owner) -> Result<Option<Arc<Stored<wire::Machine>>>, Error> {
        self.api.machines.get_or_refresh(&settings.cluster.sibling(&owner.name)).await.map_err(from_cluster)
    }

    /// Deletes the providers' objects that were made for a Machine which never came to be. Returns whether any are
    /// left.
    async fn delete_clones(
        &self,
        Settings { spec, cluster }: &Settings,
        owner: &Owner,
    ) -> Result<bool, cluster::Error> {
        let externals = &self.api.externals;
        let templates = spec.infrastructure_refs.iter().chain([&spec.bootstrap_ref]).map(TemplateRef::reference);
        let mut clones: Vec<_> =
            templates.map(|each| Reference::new(each.group(), each.cloned_kind(), &owner.name)).collect();
        clones.dedup();
        let mut are_left = false;
        for reference in &clones {
            if externals.is_installed(reference).await?
                && let Some(clone) = externals.get(&cluster.namespace, reference).await?
                && clone.object.metadata.annotations.as_ref().and_then(owner_of).as_ref() == Some(owner)
            {
                are_left = true;
                if clone.object.metadata.deletion_timestamp.is_none() {
                    externals.delete(&clone).await?;
                }
            }
        }
        Ok(are_left)
    }
}

/// Returns the Machine as a VM, once it has a provider ID.
fn as_vm(machine: &Stored<wire::Machine>) -> Option<Vm> {
    let spec = machine.spec.as_ref().ok()?;
    let status = &machine.status;
    let address = |stored: &machinist::api::Address| {
        let types =
            [AddressType::InternalIp, AddressType::ExternalIp, AddressType::InternalDns, AddressType::ExternalDns];
        let kind = types.into_iter().find(|kind| kind.kubernetes_name() == Some(&stored.r#type))?;
        Some(Address { r#type: kind.into(), address: stored.address.clone() })
    };
    let instance_type = machine.labels.get(INSTANCE_TYPE).cloned().unwrap_or_default();
    let owner = owner_of(&machine.annotations);
    Some(Vm {
        provider_id: spec.provider_id()?.into(),
        node_name: status.node_ref.as_ref().map(|node| node.name.clone()).unwrap_or_default(),
        // Any other status would let a drain break budgets, and a provider does not say that a VM has stopped.
        status: VmStatus::Running.into(),
        addresses: status.addresses.iter().filter_map(address).collect(),
        age_seconds: between(machine.created, Timestamp::now()).as_secs(),
        image_id: instance_types::image_id(spec.infrastructure_ref.cloned_kind(), &instance_type),
        placement: Some(Placement {
            instance_type,
            zone: spec.zone().unwrap_or_default().into(),
            capacity_type: ON_DEMAND.into(),
            ..Placement::default()
        }),
        foreign: owner.is_none(),
        owner,
        ..Vm::default()
    })
}

/// Returns why a Machine that has no VM yet is not going to get one.
fn launch_failure(machine: &Stored<wire::Machine>, has_upstream: bool) -> Option<Error> {
    let status = &machine.status;
    let because = |kind: ErrorKind, message: &str| Some(kind.because(format!("{}: {message}", machine.title())));
    // A Machine that someone has deleted is made again once it is gone.
    if machine.deleted {
        return None;
    }
    if let Some(held) = status.conditions.get(HELD).filter(|_| !has_upstream) {
        return because(ErrorKind::BadClass, held.reason_and_message().1);
    }
    let lasting = [BOOTSTRAP_CONFIG_READY, INFRASTRUCTURE_READY]
        .into_iter()
        .filter_map(|kind| status.conditions.get(kind))
        .find(|part| {
            machine_status::is_failure(part, true)
                && part.since().is_some_and(|since| between(since, Timestamp::now()) >= FAILURE_GRACE)
        });
    let (reason, message) = status.terminal_failure().or(lasting.map(wire::Condition::reason_and_message))?;
    because(ErrorKind::BuildFailed, if message.is_empty() { reason } else { message })
}

#[async_trait::async_trait]
impl Driver for MachineDriver {
    fn listing_scope(&self, class: &Class) -> Option<u64> {
        let mut hasher = DefaultHasher::new();
        self.settings(Some(class)).ok()?.cluster.hash(&mut hasher);
        Some(hasher.finish())
    }

    async fn check(&self, request: CheckRequest) -> Result<CheckResponse, Error> {
        let settings = self.settings(request.class.as_ref())?;
        self.usable_cluster(&settings.cluster)?;
        launch::bootstrap_template(&self.api, &settings).await.map_err(from_cluster)?;
        instance_types::templates(&self.api, &settings).await.map_err(from_cluster)?;
        Ok(CheckResponse {})
    }

    async fn instance_types(&self, request: InstanceTypesRequest) -> Result<InstanceTypesResponse, Error> {
        let settings = self.settings(request.class.as_ref())?;
        let cluster = self.usable_cluster(&settings.cluster)?;
        let domains = self.failure_domains(&cluster).await.map_err(from_cluster)?;
        let zones = domains.as_ref().map(wire::FailureDomains::names).unwrap_or_default();
        instance_types::offer(&self.api, &settings, &zones).await.map_err(from_cluster)
    }

    async fn create(&self, request: CreateRequest) -> Result<CreateResponse, Error> {
        let settings = self.settings(request.class.as_ref())?;
        let owner = request.owner.clone().unwrap_or_default();
        let Some(machine) = self.machine(&settings, &owner).await? else {
            self.usable_cluster(&settings.cluster)?;
            launch::create(&self.api, &settings, &owner, request).await.map_err(from_cluster)?;
            return Ok(CreateResponse::default());
        };
        if owner_of(&machine.annotations).as_ref() != Some(&owner) {
            return Err(ErrorKind::BadClass.because(format!("the name of Machine {} is taken", machine.key())));
        }
        match as_vm(&machine).filter(|_| machine.status.has_vm()) {
            Some(vm) => Ok(CreateResponse { done: true, vm: Some(vm), state: String::new() }),
            None => launch_failure(&machine, self.api.installation.has_upstream())
                .map_or(Ok(CreateResponse::default()), Err),
        }
    }

    async fn get(&self, request: GetRequest) -> Result<GetResponse, Error> {
        let settings = self.settings(request.class.as_ref())?;
        let machine = self.machine(&settings, &request.owner.unwrap_or_default()).await?;
        let vm = machine.and_then(|machine| as_vm(&machine));
        let vm = vm.filter(|vm| request.provider_id.is_empty() || vm.provider_id == request.provider_id);
        vm.map(|vm| GetResponse { vm: Some(vm), state: String::new() })
            .ok_or_else(|| ErrorKind::NotFound.because("there is no Machine with such a VM"))
    }

    async fn list(&self, request: ListRequest) -> Result<ListResponse, Error> {
        let settings = self.settings(request.class.as_ref())?;
        let mut listing = ListResponse::default();
        for machine in self.api.machines.find(&Lookup::InCluster(settings.cluster)) {
            let Some(owner) = owner_of(&machine.annotations).filter(|owner| owner.installation == request.installation)
            else {
                continue;
            };
            match as_vm(&machine) {
                Some(vm) => listing.vms.push(vm),
                None => listing.leftovers.push(Leftover {
                    kind: "Machine".into(),
                    id: machine.key().to_string(),
                    age_seconds: between(machine.created, Timestamp::now()).as_secs(),
                    owner: Some(owner),
                }),
            }
        }
        Ok(listing)
    }

    /// A claim goes with its Machine, so that its pool launches what the pods need while the drain lasts.
    async fn notices(&self, request: NoticesRequest) -> Result<Option<NoticesResponse>, Error> {
        let Settings { cluster, .. } = self.settings(request.class.as_ref())?;
        let mut leaving = self.api.machines.find(&Lookup::InCluster(cluster.clone()));
        leaving.retain(|machine| machine.deleted && self.is_leaving(machine, &cluster));
        let notices = leaving.iter().filter_map(|machine| {
            let vm = as_vm(machine).filter(|vm| !vm.foreign)?;
            Some(Notice { provider_id: vm.provider_id, message: format!("{} was deleted", machine.title()) })
        });
        Ok(Some(NoticesResponse { notices: notices.collect() }))
    }

    async fn delete(&self, request: DeleteRequest) -> Result<DeleteResponse, Error> {
        let settings = self.settings(request.class.as_ref())?;
        let owner = request.owner.unwrap_or_default();
        let machine = self.machine(&settings, &owner).await?;
        let Some(machine) = machine.filter(|machine| owner_of(&machine.annotations).as_ref() == Some(&owner)) else {
            let are_left = self.delete_clones(&settings, &owner).await.map_err(from_cluster)?;
            return Ok(DeleteResponse { done: !are_left, state: String::new() });
        };
        if let Some(why) = self.api.why_paused(&machine, Some(&settings.cluster)) {
            return Err(ErrorKind::Transient.because(format!("{} is paused. {why}", machine.title())));
        }
        // The claim's drain is over, and a second one would wait for the pods that the first has let stay.
        let skips = [names::EXCLUDE_DRAIN, names::EXCLUDE_VOLUMES];
        if !skips.iter().all(|key| machine.annotation(key).is_some()) {
            let patch = json!({"metadata": {"annotations": {skips[0]: "true", skips[1]: "true"}}});
            self.api.machines.patch_any_version(&machine, patch).await.map_err(from_cluster)?;
        }
        if !machine.deleted {
            self.api.machines.delete_any_version(&machine).await.map_err(from_cluster)?;
        }
        Ok(DeleteResponse::default())
    }
}
