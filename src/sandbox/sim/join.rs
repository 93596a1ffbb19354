//! Simulates kubelets for the VMs of a cloud that boots none, such as an OpenStack with a fake hypervisor.

use tracing::warn;

use super::Sim;
use super::vm::{Power, Vm};
use crate::api::names;
use crate::api::state::{MachineState, State};
use crate::api::{cluster_api, gardener, karpenter, labels};
use crate::cloud::{self, protocol::Placement};
use crate::cluster::{Cache, Cluster, Error, Indexed, Stored, vm_id};

/// A kind of Machine whose VM can be a guest. Each API records the VM and the Node in its own fields.
trait GuestMachine: Indexed {
    fn provider_id(machine: &Stored<Self>) -> Option<&str>;

    fn node_name(machine: &Stored<Self>) -> Option<&str>;
}

impl GuestMachine for gardener::Machine {
    fn provider_id(machine: &Stored<Self>) -> Option<&str> {
        machine.spec.as_ref().ok()?.provider_id()
    }

    fn node_name(machine: &Stored<Self>) -> Option<&str> {
        machine.status.node_name()
    }
}

impl GuestMachine for cluster_api::Machine {
    fn provider_id(machine: &Stored<Self>) -> Option<&str> {
        machine.spec.as_ref().ok()?.provider_id()
    }

    fn node_name(machine: &Stored<Self>) -> Option<&str> {
        // The host name is the Node's name only if a driver reported it. Only a Machine with a driver has the blueprint
        // annotation.
        machine.annotation(names::BLUEPRINT).and(machine.status.hostname())
    }
}

impl GuestMachine for karpenter::Machine {
    fn provider_id(machine: &Stored<Self>) -> Option<&str> {
        machine.provider_id()
    }

    fn node_name(machine: &Stored<Self>) -> Option<&str> {
        machine.annotation(names::NODE_NAME)
    }
}

impl GuestMachine for karpenter::v1::NodeClaim {
    fn provider_id(claim: &Stored<Self>) -> Option<&str> {
        claim.provider_id()
    }

    fn node_name(claim: &Stored<Self>) -> Option<&str> {
        claim.annotation(names::NODE_NAME)
    }
}

pub(crate) async fn start(sim: Sim, cluster: &Cluster, prefix: String) -> Result<(), Error> {
    watch::<gardener::Machine>(sim.clone(), cluster, prefix.clone()).await?;
    let cluster_api = watch::<cluster_api::Machine>(sim.clone(), cluster, prefix.clone()).await;
    let claims = watch::<karpenter::v1::NodeClaim>(sim.clone(), cluster, prefix.clone()).await;
    for outcome in [cluster_api, claims, watch::<karpenter::Machine>(sim, cluster, prefix).await] {
        match outcome {
            Err(error) if error.is_forbidden() => warn!("those Machines will not join: {error}"),
            outcome => outcome?,
        }
    }
    Ok(())
}

async fn watch<K: GuestMachine>(sim: Sim, cluster: &Cluster, prefix: String) -> Result<(), Error> {
    Cache::<Stored<K>>::start_as(cluster, &[], true).await?.subscribe(move |change| {
        // The Machine behind a NodeClaim does not know how large its VM is, and the claim does.
        let is_for_claim = |machine: &&Stored<K>| machine.annotation(cluster_api::names::INSTALLATION).is_some();
        let Some(machine) = change.versions().last().filter(|machine| !is_for_claim(machine)) else { return };
        if let Some(provider_id) = K::provider_id(machine).filter(|id| id.starts_with(&prefix))
            && let Err(error) = sync_guest(&sim, machine, vm_id(provider_id), change.new.is_some())
        {
            warn!(machine = %machine.key(), "{error}");
        }
    });
    Ok(())
}

/// Adds a guest VM for a Machine that `exists`, and deletes the guest once the Machine is gone.
fn sync_guest<K: GuestMachine>(sim: &Sim, machine: &Stored<K>, id: &str, exists: bool) -> Result<(), cloud::Error> {
    let mut store = sim.inventory.lock();
    match (store.get(id), exists) {
        // The VM of a Machine that was handed over lives on as a NodeClaim's.
        (Some(vm), false) if vm.guest && machine.annotation(names::HANDED_TO).is_none() => {
            store.update(id, |vm| vm.power = Power::Deleted).map(drop)
        }
        (None, true) => {
            let (kind, offering) = sim.catalogue.choose(&Placement::default())?;
            let mut vm = Vm::new(K::node_name(machine).unwrap_or(machine.name()), kind, offering);
            if let Some(launch) = MachineState::read(&machine.annotations).launch {
                vm.capacity = launch.capacity;
                vm.allocatable = launch.allocatable;
            }
            // Only the real cloud knows these labels, and the manager fills them in.
            vm.labels.retain(|key, _| ![labels::ZONE, labels::REGION, labels::INSTANCE_TYPE].contains(&key.as_str()));
            // The Node of a deleted Machine may be gone already, and must not come back.
            store
                .put(Vm { provider_id: format!("openstack:///{id}"), registered: machine.deleted, guest: true, ..vm })
                .map(drop)
        }
        _ => Ok(()),
    }
}
