//! Playing kubelet for the VMs of a cloud that boots none, such as an OpenStack with a fake hypervisor.

use tracing::warn;

use super::Sim;
use super::vm::{Power, Vm};
use crate::api::{cluster_api, gardener, karpenter, labels};
use crate::cloud::{self, protocol::Placement};
use crate::cluster::{Cache, Cluster, Error, Stored, vm_id};
use crate::controllers::MachineKind;

pub async fn start(sim: Sim, cluster: &Cluster, prefix: String) -> Result<(), Error> {
    watch::<gardener::Machine>(sim.clone(), cluster, prefix.clone()).await?;
    let cluster_api = watch::<cluster_api::Machine>(sim.clone(), cluster, prefix.clone()).await;
    for outcome in [cluster_api, watch::<karpenter::Machine>(sim, cluster, prefix).await] {
        match outcome {
            Err(error) if error.is_forbidden() => warn!("those Machines will not join: {error}"),
            outcome => outcome?,
        }
    }
    Ok(())
}

async fn watch<K: MachineKind>(sim: Sim, cluster: &Cluster, prefix: String) -> Result<(), Error> {
    Cache::<Stored<K>>::start_as(cluster, &[], true).await?.subscribe(move |change| {
        let Some(machine) = change.versions().last() else { return };
        if let Some(provider_id) = K::record(machine).provider_id.filter(|id| id.starts_with(&prefix))
            && let Err(error) = follow(&sim, machine, vm_id(provider_id), change.new.is_some())
        {
            warn!(machine = %machine.key(), "{error}");
        }
    });
    Ok(())
}

fn follow<K: MachineKind>(sim: &Sim, machine: &Stored<K>, id: &str, exists: bool) -> Result<(), cloud::Error> {
    let mut inventory = sim.fleet.lock();
    match (inventory.get(id), exists) {
        (Some(vm), false) if vm.guest => inventory.change(id, |vm| vm.power = Power::Deleted).map(drop),
        (None, true) => {
            let (kind, offering) = sim.catalogue.choose(&Placement::default())?;
            let mut vm = Vm::new(K::record(machine).node_name.unwrap_or(machine.name()), kind, offering);
            if let Some(launch) = machine.json_annotation::<karpenter::Launch>(karpenter::names::LAUNCH) {
                (vm.capacity, vm.allocatable) = (launch.capacity, launch.allocatable);
            }
            // Only the real cloud knows these, and the manager fills them in.
            vm.labels.retain(|key, _| ![labels::ZONE, labels::REGION, labels::INSTANCE_TYPE].contains(&key.as_str()));
            // The Node of a deleted Machine may be gone already, and must not come back.
            inventory
                .put(Vm { provider_id: format!("openstack:///{id}"), registered: machine.deleted, guest: true, ..vm })
                .map(drop)
        }
        _ => Ok(()),
    }
}
