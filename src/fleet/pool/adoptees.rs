//! The machines of another API that a pool is yet to adopt.

use std::sync::Arc;

use machinist::api::names::ADOPTS;
use machinist::cluster::Key;

use super::Provisioner;
use crate::fleet::machine::Machine;
use crate::fleet::{Fleet, ServedApi, Suspension};

/// Returns the key of the Provisioner whose machines this `pool` of the `api` takes over.
pub fn adopts_from(api: &ServedApi, pool: &dyn Provisioner) -> Option<Key> {
    pool.annotation(ADOPTS).filter(|_| !pool.deleted && api.node_classes.is_some()).map(Key::global)
}

/// Returns the APIs whose machines can be adopted.
pub fn adoptable_apis(fleet: &Fleet) -> impl Iterator<Item = &Arc<ServedApi>> {
    fleet.provisioner_apis().filter(|api| api.node_classes.is_none())
}

/// Whether the machine is to be adopted, now or once it has settled. One that was written by hand is not.
pub fn is_adoptable(machine: &dyn Machine) -> bool {
    let is_its_pools = machine.was_planned() || machine.provisioned().is_some_and(|own| own.owner().is_some());
    is_its_pools && (!machine.deleted || machine.suspension() == Some(Suspension::HandedOver))
}

/// Returns the machines that will be the `pool`'s, and so count against its limits and its replicas already.
pub fn adoptees(fleet: &Fleet, api: &ServedApi, pool: &dyn Provisioner) -> Vec<Arc<dyn Machine>> {
    let Some(from) = adopts_from(api, pool) else { return Vec::new() };
    let machines = adoptable_apis(fleet).flat_map(|source| source.machines_of_provisioner(&from));
    machines.filter(|machine| is_adoptable(&**machine) && api.machines.get(machine.key()).is_none()).collect()
}
