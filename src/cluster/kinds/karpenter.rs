//! What Karpenter's kinds are looked up by.

use crate::api::karpenter::v1::{NodeClaim, NodeClass, NodeOverlay, NodePool, Operator};
use crate::api::karpenter::{Machine, Provisioner, names as upstream};
use crate::api::names;
use crate::api::state::{Launch, MachineState, PoolState};
use crate::cluster::{Indexed, Key, Lookup, Meta, Stored};

impl Launch {
    pub fn class_key(&self) -> Key {
        Key::new(&self.class_namespace, &self.class)
    }
}

impl Stored<Machine> {
    pub fn provisioner_name(&self) -> Option<&str> {
        self.labels.get(upstream::PROVISIONER).map(String::as_str)
    }

    pub fn provider_id(&self) -> Option<&str> {
        provider_id(self, self.status.provider_id.as_deref())
    }
}

impl Stored<NodeClaim> {
    /// A handwritten claim that requires a pool's label is going to get it, and so is held to that pool's limits.
    pub fn node_pool_name(&self) -> Option<&str> {
        let required = || {
            let mut requirements = self.spec.as_ref().ok()?.requirements.iter();
            requirements.find(|each| each.key == upstream::NODE_POOL && each.operator == Operator::In)?.values.first()
        };
        self.labels.get(upstream::NODE_POOL).or_else(required).map(String::as_str)
    }

    pub fn provider_id(&self) -> Option<&str> {
        provider_id(self, self.status.provider_id.as_deref())
    }
}

fn provider_id<'a>(machine: &'a Meta, in_status: Option<&'a str>) -> Option<&'a str> {
    machine.annotation(names::PROVIDER_ID).or(in_status).filter(|id| !id.is_empty())
}

fn machine_lookups(machine: &Meta, state: &MachineState, pool: Option<&str>, provider_id: Option<&str>) -> Vec<Lookup> {
    let lookups = [
        state.launch.as_ref().map(|launch| Lookup::UsesClass(launch.class_key())),
        pool.map(|name| Lookup::ProvisionedBy(name.into())),
        provider_id.and_then(Lookup::vm),
        machine.annotation(names::NODE_NAME).map(|name| Lookup::OnNode(name.into())),
    ];
    lookups.into_iter().flatten().collect()
}

impl Indexed for Machine {
    type State = MachineState;

    fn lookups(machine: &Stored<Self>) -> Vec<Lookup> {
        machine_lookups(machine, &machine.state, machine.provisioner_name(), machine.provider_id())
    }
}

impl Indexed for NodeClaim {
    type State = MachineState;

    fn lookups(claim: &Stored<Self>) -> Vec<Lookup> {
        // Another Karpenter's claim is in no pool of ours. Its VM is looked up, so that no sweep takes it for an orphan.
        let pool = claim.node_pool_name().filter(|_| !claim.is_foreign);
        let class = claim.spec.iter().filter(|_| !claim.is_foreign).map(|spec| spec.node_class_ref.name.as_str());
        let mut lookups = machine_lookups(claim, &claim.state, pool, claim.provider_id());
        lookups.extend(class.map(|name| Lookup::UsesNodeClass(name.into())));
        lookups
    }
}

impl Indexed for Provisioner {
    type State = PoolState;
}

impl Indexed for NodePool {
    type State = PoolState;
}

impl Indexed for NodeClass {
    type State = ();
}

impl Indexed for NodeOverlay {
    type State = ();
}
