//! The simulated cloud as a driver.

use std::sync::Arc;

use engine::time::after;
use k8s_openapi::api::core::v1::Taint;
use serde::Deserialize;

use super::catalogue::{CPU_QUOTA, cores};
use super::inventory::VmStore;
use super::vm::{Marks, Power, Vm};
use super::{Sim, node};
use crate::api::{self, GoDuration, Quantity};
use crate::cloud::protocol::{
    CheckRequest, CheckResponse, Class, CreateRequest, CreateResponse, DeleteRequest, DeleteResponse, GetRequest,
    GetResponse, InstanceTypesRequest, InstanceTypesResponse, ListRequest, ListResponse, Notice, NoticesRequest,
    NoticesResponse, Placement, Quota,
};
use crate::cloud::{Driver, Error, ErrorKind};
use crate::cluster::vm_id;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct ProviderSpec {
    instance_type: String,
    zone: String,
    boot_time: Option<GoDuration>,
    /// The most that is added at random to each VM's boot time.
    boot_jitter: Option<GoDuration>,
    initialize_time: Option<GoDuration>,
    fault: Option<Fault>,
    /// If not empty, limits the fault to VMs of these instance types, zones or capacity types.
    fault_in: Vec<String>,
    /// How much less memory a VM's kubelet reports than the catalogue promises.
    hidden_memory: Option<Quantity>,
}

/// A failure that a class asks the simulated cloud to inject.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
enum Fault {
    NeverJoins,
    OutOfCapacity,
    /// The class passes its check, but creating a VM fails.
    Refused,
    /// The VM is created, but the call fails.
    LostReply,
    /// A third of all calls fail.
    Flaky,
}

impl ProviderSpec {
    fn of(class: Option<&Class>) -> Result<Self, Error> {
        let text = class.map(|class| class.provider_spec.as_str()).filter(|text| !text.is_empty()).unwrap_or("{}");
        let value = serde_json::from_str(text)
            .map_err(|error| ErrorKind::BadClass.because(format!("providerSpec: {error}")))?;
        let spec: Self =
            api::read("providerSpec", &value).map_err(|invalid| ErrorKind::BadClass.because(invalid.to_string()))?;
        if spec.fault == Some(Fault::Flaky) && rand::random_ratio(1, 3) {
            return Err(ErrorKind::Transient.because("the cloud is flaky"));
        }
        Ok(spec)
    }

    /// Injects the `Flaky` fault, and ignores mistakes in the class. Calls about existing VMs must work even after
    /// their class has become invalid.
    fn inject_flakiness(class: Option<&Class>) -> Result<(), Error> {
        match Self::of(class) {
            Err(error) if error.kind == ErrorKind::Transient => Err(error),
            _ => Ok(()),
        }
    }

    fn placement(&self, given: Option<Placement>) -> Placement {
        let given = given.unwrap_or_default();
        let or = |given: String, own: &String| if given.is_empty() { own.clone() } else { given };
        Placement {
            instance_type: or(given.instance_type, &self.instance_type),
            zone: or(given.zone, &self.zone),
            ..given
        }
    }
}

fn is_of(vm: &Vm, installation: &str) -> bool {
    vm.exists() && vm.marks.as_ref().is_some_and(|marks| marks.installation == installation)
}

fn find_by_provider_id(store: &VmStore, provider_id: &str) -> Option<Arc<Vm>> {
    store.get(vm_id(provider_id)).filter(|vm| vm.exists() && !vm.guest)
}

/// Finds the VM with these `marks`. In a take-over, a VM with the owner's name and no marks counts too: it stands for a
/// VM that machine-controller-manager created.
fn find_by_owner(store: &VmStore, marks: &Marks, class: Option<&Class>) -> Option<Arc<Vm>> {
    if let Some(vm) = store.with_marks(marks).into_iter().next() {
        return Some(vm);
    }
    if !class.is_some_and(|class| class.take_over) {
        return None;
    }
    store.history().find(|vm| vm.exists() && vm.marks.is_none() && vm.name == marks.name).cloned()
}

impl Sim {
    fn quota(&self, store: &VmStore) -> Option<Quota> {
        let limit = self.catalogue.cpu_quota?;
        let used = store.history().filter(|vm| vm.exists()).map(|vm| cores(&vm.capacity)).sum();
        Some(Quota { id: CPU_QUOTA.into(), unit: "cores".into(), limit, used })
    }
}

#[async_trait::async_trait]
impl Driver for Sim {
    async fn check(&self, request: CheckRequest) -> Result<CheckResponse, Error> {
        self.catalogue.choose(&ProviderSpec::of(request.class.as_ref())?.placement(None)).map(|_| CheckResponse {})
    }

    async fn create(&self, request: CreateRequest) -> Result<CreateResponse, Error> {
        let mut spec = ProviderSpec::of(request.class.as_ref())?;
        let marks =
            Marks::from(request.owner.ok_or_else(|| ErrorKind::BadClass.because("the request names no owner"))?);
        let done = |vm: &Vm| CreateResponse { done: true, vm: Some(vm.describe()), state: vm.id().to_owned() };
        let mut store = self.inventory.lock();
        if let Some(vm) = find_by_owner(&store, &marks, request.class.as_ref()) {
            return Ok(done(&vm));
        }

        let (kind, offering) = self.catalogue.choose(&spec.placement(request.placement))?;
        let is_listed =
            [&kind.name, &offering.zone, &offering.capacity_type].iter().any(|part| spec.fault_in.contains(part));
        if !spec.fault_in.is_empty() && !is_listed {
            spec.fault = None;
        }
        if spec.fault == Some(Fault::Refused) {
            return Err(ErrorKind::BadClass.because(format!("{} in {} is refused", kind.name, offering.zone)));
        }
        if spec.fault == Some(Fault::OutOfCapacity) {
            return Err(ErrorKind::Exhausted.because(format!("out of capacity for {} in {}", kind.name, offering.zone)));
        }
        if let Some(reservation) = &offering.reservation
            && store.history().filter(|vm| vm.exists() && vm.reservation_id == reservation.id).count()
                >= reservation.count as usize
        {
            return Err(ErrorKind::Exhausted.because(format!("the reservation {} is full", reservation.id)));
        }
        if let Some(quota) = self.quota(&store).filter(|quota| quota.used + cores(&kind.capacity) > quota.limit) {
            return Err(ErrorKind::Exhausted.because(format!("the quota of {} cores is used up", quota.limit)));
        }
        let mut vm = Vm { image: self.catalogue.image.clone(), ..Vm::new(&marks.name, kind, offering) };
        if let Some((memory, hidden)) = vm.capacity.get_mut("memory").zip(spec.hidden_memory.as_ref()) {
            *memory = Quantity::from_millis((memory.millis() - hidden.millis()).max(0));
        }
        let setup = request.node.unwrap_or_default();
        node::reserve(&mut vm, &setup.kubelet.unwrap_or_default())?;
        vm.labels.extend(setup.labels);
        vm.taints.extend(setup.taints.into_iter().map(|taint| Taint {
            key: taint.key,
            value: Some(taint.value).filter(|value| !value.is_empty()),
            effect: taint.effect,
            time_added: None,
        }));
        let duration =
            |given: &Option<GoDuration>| given.as_ref().map(GoDuration::get).filter(|duration| !duration.is_zero());
        let jitter = duration(&spec.boot_jitter).unwrap_or_default().mul_f64(rand::random());
        let booted = after(vm.created, duration(&spec.boot_time).unwrap_or_default() + jitter);
        vm.joins_at = (spec.fault != Some(Fault::NeverJoins)).then_some(booted);
        vm.initializes_at = duration(&spec.initialize_time).map(|duration| after(booted, duration));
        vm.marks = Some(marks);

        let vm = store.put(vm)?;
        match spec.fault {
            Some(Fault::LostReply) => Err(ErrorKind::Transient.because("the reply was lost")),
            _ => Ok(done(&vm)),
        }
    }

    async fn get(&self, request: GetRequest) -> Result<GetResponse, Error> {
        ProviderSpec::inject_flakiness(request.class.as_ref())?;
        let store = self.inventory.lock();
        let vm = match request.provider_id.as_str() {
            "" => request.owner.and_then(|owner| find_by_owner(&store, &owner.into(), request.class.as_ref())),
            provider_id => find_by_provider_id(&store, provider_id),
        };
        let vm = vm.ok_or_else(|| ErrorKind::NotFound.because("there is no such VM"))?;
        Ok(GetResponse { vm: Some(vm.describe()), state: vm.id().to_owned() })
    }

    async fn list(&self, request: ListRequest) -> Result<ListResponse, Error> {
        ProviderSpec::inject_flakiness(request.class.as_ref())?;
        let ours = |vm: &&Arc<Vm>| is_of(vm, &request.installation);
        Ok(ListResponse {
            vms: self.inventory.lock().history().filter(ours).map(|vm| vm.describe()).collect(),
            ..ListResponse::default()
        })
    }

    async fn delete(&self, request: DeleteRequest) -> Result<DeleteResponse, Error> {
        ProviderSpec::inject_flakiness(request.class.as_ref())?;
        let mut store = self.inventory.lock();
        let marks = request.owner.map(Marks::from);
        let mut to_delete = match &marks {
            Some(marks) if !request.keep_others => store.with_marks(marks),
            _ => Vec::new(),
        };
        if let Some(vm) = find_by_provider_id(&store, &request.provider_id)
            .filter(|vm| to_delete.iter().all(|other| other.id() != vm.id()))
        {
            if vm.marks.is_some() && vm.marks != marks {
                return Err(ErrorKind::NotAuthorised.because(format!("{} has another owner", vm.provider_id)));
            }
            to_delete.push(vm);
        }
        let mut done = true;
        for vm in to_delete {
            // The VM stays while its kubelet is busy, because a kubelet that is registering would leave a Node behind.
            match store.kubelet_lock(vm.id()).and_then(|lock| lock.try_lock_owned().ok()) {
                Some(_guard) => drop(store.update(vm.id(), |vm| vm.power = Power::Deleted)?),
                None => done = false,
            }
        }
        Ok(DeleteResponse { done, state: String::new() })
    }

    async fn instance_types(&self, request: InstanceTypesRequest) -> Result<InstanceTypesResponse, Error> {
        let (kind, offering) = self.catalogue.choose(&ProviderSpec::of(request.class.as_ref())?.placement(None))?;
        Ok(InstanceTypesResponse {
            instance_types: self.catalogue.describe(),
            default_type: kind.name.clone(),
            default_zone: offering.zone.clone(),
            quotas: self.quota(&self.inventory.lock()).into_iter().collect(),
        })
    }

    async fn notices(&self, request: NoticesRequest) -> Result<Option<NoticesResponse>, Error> {
        let store = self.inventory.lock();
        let notices =
            store.history().filter(|vm| vm.interrupted && is_of(vm, &request.installation)).map(|vm| Notice {
                provider_id: vm.provider_id.clone(),
                message: "the simulated cloud wants its capacity back".into(),
            });
        Ok(Some(NoticesResponse { notices: notices.collect() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cloud::protocol::{Kubelet, NodeSetup, Owner};
    use crate::sandbox::sim::Catalogue;

    fn owner(installation: &str) -> Owner {
        Owner { installation: installation.into(), name: "one".into(), ..Owner::default() }
    }

    fn create(installation: &str, provider_spec: &str) -> CreateRequest {
        let class = Class { provider_spec: provider_spec.into(), ..Class::default() };
        CreateRequest { class: Some(class), owner: Some(owner(installation)), ..CreateRequest::default() }
    }

    async fn listed(sim: &Sim, installation: &str) -> usize {
        sim.list(ListRequest { class: None, installation: installation.into() }).await.unwrap().vms.len()
    }

    #[tokio::test]
    async fn a_vm_is_found_by_its_marks_and_never_by_its_name() {
        let sim = Sim::open(Catalogue::default(), None).unwrap();
        let lossy = || create("ours", r#"{"fault": "LostReply"}"#);
        assert_eq!(sim.create(lossy()).await.unwrap_err().kind, ErrorKind::Transient);
        assert!(sim.create(lossy()).await.unwrap().done);
        let theirs = sim.create(create("theirs", "{}")).await.unwrap().vm.unwrap();
        assert_eq!((listed(&sim, "ours").await, listed(&sim, "theirs").await), (1, 1));

        let delete =
            |provider_id| DeleteRequest { owner: Some(owner("ours")), provider_id, ..DeleteRequest::default() };
        assert_eq!(sim.delete(delete(theirs.provider_id)).await.unwrap_err().kind, ErrorKind::NotAuthorised);
        assert!(sim.delete(delete(String::new())).await.unwrap().done);
        assert_eq!((listed(&sim, "ours").await, listed(&sim, "theirs").await), (0, 1));
    }

    #[tokio::test]
    async fn a_bad_class_names_its_mistake() {
        let sim = Sim::open(Catalogue::default(), None).unwrap();
        for (spec, expected) in [
            (r#"{"bootTime": "1hr"}"#, "providerSpec.bootTime: \"1hr\" is not a duration"),
            (r#"{"instancetype": "m-4"}"#, "providerSpec.instancetype: unknown field"),
            (r#"{"instanceType": "m-5"}"#, "there is no instance type \"m-5\""),
            (r#"{"zone": "zone-z"}"#, "m-4 is not offered for zone-z"),
        ] {
            let error = sim.create(create("ours", spec)).await.unwrap_err();
            assert!(error.kind == ErrorKind::BadClass && error.message.starts_with(expected), "{error}");
        }
    }

    #[tokio::test]
    async fn the_request_decides_placement_and_reservations() {
        let sim = Sim::open(Catalogue::default(), None).unwrap();
        let kubelet = Kubelet {
            kube_reserved: [("cpu".into(), "200m".into()), ("memory".into(), "1Gi".into())].into(),
            system_reserved: [("cpu".into(), "0.1".into())].into(),
            eviction_hard: [("memory.available".into(), "25%".into())].into(),
            max_pods: Some(30),
            pods_per_core: Some(10),
            ..Kubelet::default()
        };
        let request = CreateRequest {
            placement: Some(Placement { instance_type: "c-2".into(), ..Placement::default() }),
            node: Some(NodeSetup { kubelet: Some(kubelet), ..NodeSetup::default() }),
            ..create("ours", r#"{"instanceType": "m-8", "zone": "zone-b"}"#)
        };
        let vm = sim.create(request).await.unwrap().state;
        let vm = sim.inventory.lock().get(&vm).unwrap();
        assert_eq!((&*vm.instance_type, &*vm.zone, vm.price_micros), ("c-2", "zone-b", 85_000));
        assert_eq!(
            ["cpu", "memory", "pods"].map(|name| vm.allocatable[name].to_string()),
            ["1700m", "2147483648", "20"]
        );
        assert_eq!(sim.instance_types(InstanceTypesRequest::default()).await.unwrap().instance_types.len(), 21);
    }
}
