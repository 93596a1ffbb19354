use crate::api::gardener::{Machine, MachineClass, MachineDeployment, MachineSet};
use crate::api::state::{MachineState, PoolState};
use crate::cluster::{Indexed, Key, Lookup, Stored};

impl Indexed for MachineClass {
    type State = ();

    fn lookups(class: &Stored<Self>) -> Vec<Lookup> {
        let secrets = class.spec.iter().flat_map(|spec| spec.secrets(&class.key().namespace));
        secrets.map(|(_, namespace, name)| Lookup::UsesSecret(Key::new(namespace, name))).collect()
    }
}

impl Indexed for Machine {
    type State = MachineState;

    fn lookups(machine: &Stored<Self>) -> Vec<Lookup> {
        let spec = machine.spec.as_ref().ok();
        let class = spec.map(|spec| Lookup::UsesClass(machine.key().sibling(spec.class_name())));
        let vm = spec.and_then(|spec| Lookup::vm(spec.provider_id()?));
        let node = machine.status.node_name().map(|name| Lookup::OnNode(name.into()));
        [class, vm, node].into_iter().flatten().collect()
    }
}

impl Indexed for MachineSet {
    type State = PoolState;

    fn lookups(set: &Stored<Self>) -> Vec<Lookup> {
        vec![Lookup::InNamespace(set.key().namespace.clone())]
    }
}

impl Indexed for MachineDeployment {
    type State = PoolState;

    fn lookups(deployment: &Stored<Self>) -> Vec<Lookup> {
        let key = deployment.key();
        let class = deployment.spec.iter().map(|spec| Lookup::UsesClass(key.sibling(spec.template.spec.class_name())));
        class.chain([Lookup::InNamespace(key.namespace.clone())]).collect()
    }
}
