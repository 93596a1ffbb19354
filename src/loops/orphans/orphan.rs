//! What a sweep finds, and which Machines have a claim to it.

use std::sync::Arc;

use engine::orphans::Claims;
use machinist::cloud::VmRef;
use machinist::cloud::protocol::Owner;
use machinist::cluster::{Key, Lookup, vm_id};

use crate::fleet::machine::Machine;
use crate::fleet::{Connection, Fleet, ServedApi};

/// A VM, or all that is left of one, such as its ports and volumes.
#[derive(Clone)]
pub struct Orphan {
    /// The API of the Machine that the owner marks name.
    pub api: Arc<ServedApi>,
    /// The class whose driver listed the orphan.
    pub class: Key,
    pub owner: Owner,
    /// This is `None` for leftovers without a VM.
    pub provider_id: Option<String>,
    /// The name that the driver says the VM's Node has.
    pub node_name: Option<String>,
    /// An earlier listing had the orphan, and the last one has failed or left it out.
    pub is_unlisted: bool,
    pub description: String,
}

impl Orphan {
    /// Returns the namespace whose classes may permit the orphan's deletion.
    pub fn namespace(&self) -> &str {
        if self.owner.namespace.is_empty() { &self.class.namespace } else { &self.owner.namespace }
    }

    pub fn claims(&self, fleet: &Fleet) -> Claims {
        let provider_id = self.provider_id.as_deref();
        let machine = self.api.machines.get(&self.owner.key());
        let has_another_vm = |machine: &dyn Machine| {
            provider_id.is_some()
                && !machine.deleted
                && machine.verified_vm(&fleet.context.settings.installation).is_some()
        };
        Claims {
            owner_exists: machine.is_some(),
            owner_has_another: machine.as_deref().is_some_and(has_another_vm),
            recorded: provider_id.and_then(Lookup::vm).is_some_and(|vm| {
                // A NodeClaim's Cluster API Machine is itself the listed VM, so it does not count as an owner.
                fleet.apis.iter().flat_map(|api| api.machines.find(&vm)).any(|machine| !machine.backs_claim())
            }),
            has_node: machine.is_some_and(|machine| match machine.connection() {
                Connection::Up(target) => target.nodes.of_vm(provider_id, None).is_some(),
                Connection::NoCluster => false,
                Connection::Connecting | Connection::Down(_) => true,
            }),
        }
    }

    pub fn vm_ref(&self) -> VmRef {
        VmRef {
            owner: self.owner.clone(),
            provider_id: self.provider_id.clone().unwrap_or_default(),
            state: String::new(),
        }
    }

    pub fn owner_id(&self) -> String {
        format!("{}/{}/{}", self.owner.api_group, self.owner.machine_kind(), self.owner.key())
    }

    /// Returns an id that is the same whichever class lists the orphan.
    pub fn id(&self) -> String {
        format!("{}/{}", self.owner_id(), self.provider_id.as_deref().map(vm_id).unwrap_or_default())
    }
}
