//! What Karpenter's kinds are looked up by.

use crate::api::karpenter::{Machine, Provisioner, names as upstream};
use crate::api::names;
use crate::api::state::{Launch, MachineState, PoolState};
use crate::cluster::{Indexed, Key, Lookup, Stored};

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
        self.annotation(names::PROVIDER_ID).or(self.status.provider_id.as_deref()).filter(|id| !id.is_empty())
    }
}

impl Indexed for Machine {
    type State = MachineState;

    fn lookups(machine: &Stored<Self>) -> Vec<Lookup> {
        let lookups = [
            machine.state.launch.as_ref().map(|launch| Lookup::UsesClass(launch.class_key())),
            machine.provisioner_name().map(|name| Lookup::ProvisionedBy(name.into())),
            machine.provider_id().and_then(Lookup::vm),
            machine.annotation(names::NODE_NAME).map(|name| Lookup::OnNode(name.into())),
        ];
        lookups.into_iter().flatten().collect()
    }
}

impl Indexed for Provisioner {
    type State = PoolState;

    fn lookups(_: &Stored<Self>) -> Vec<Lookup> {
        Vec::new()
    }
}
