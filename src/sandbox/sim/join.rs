//! Playing kubelet for the VMs of a cloud that boots none, such as an OpenStack with a fake hypervisor.

use tracing::warn;

use super::Sim;
use super::vm::{Power, Vm};
use crate::api::gardener::Machine;
use crate::api::labels;
use crate::cloud::{self, protocol::Placement};
use crate::cluster::{Cache, Cluster, Error, Stored, vm_id};

pub async fn start(sim: Sim, cluster: &Cluster, prefix: String) -> Result<(), Error> {
    Cache::<Stored<Machine>>::start(cluster, &[]).await?.subscribe(move |change| {
        let Some(machine) = change.versions().last() else { return };
        let provider_id = machine.spec.as_ref().ok().and_then(|spec| spec.provider_id());
        if let Some(provider_id) = provider_id.filter(|id| id.starts_with(&prefix))
            && let Err(error) = follow(&sim, machine, vm_id(provider_id), change.new.is_some())
        {
            warn!(machine = %machine.key(), "{error}");
        }
    });
    Ok(())
}

fn follow(sim: &Sim, machine: &Stored<Machine>, id: &str, exists: bool) -> Result<(), cloud::Error> {
    let mut inventory = sim.fleet.lock();
    match (inventory.get(id), exists) {
        (Some(vm), false) if vm.guest => inventory.change(id, |vm| vm.power = Power::Deleted).map(drop),
        (None, true) => {
            let (kind, offering) = sim.catalogue.choose(&Placement::default())?;
            let mut vm = Vm::new(machine.status.node_name().unwrap_or(machine.name()), kind, offering);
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
