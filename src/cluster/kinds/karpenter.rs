use crate::api::Invalid;
use crate::api::karpenter::{Command, Launch, Machine, Provisioner, Replacement, names};
use crate::api::labels::Labels;
use crate::cluster::stored::check_record;
use crate::cluster::{Indexed, Key, Lookup, Stored};

impl Stored<Machine> {
    pub fn launch(&self) -> Option<Launch> {
        self.json_annotation(names::LAUNCH)
    }

    pub fn in_move(&self) -> Option<Command> {
        self.json_annotation(names::MOVE)
    }

    pub fn replacing(&self) -> Option<Replacement> {
        self.json_annotation(names::REPLACES)
    }

    pub fn provisioner(&self) -> Option<&str> {
        self.labels.get(names::PROVISIONER).map(String::as_str)
    }

    pub fn provider_id(&self) -> Option<&str> {
        self.annotation(names::PROVIDER_ID).or(self.status.provider_id.as_deref()).filter(|id| !id.is_empty())
    }

    /// As [`Pod::tag`](super::Pod::tag) spells them.
    pub fn planned_pods(&self) -> impl Iterator<Item = &str> {
        self.annotation(names::PLANNED_PODS).into_iter().flat_map(|list| list.split(','))
    }
}

impl Indexed for Machine {
    fn check_records(annotations: &Labels) -> Result<(), Invalid> {
        check_record::<Launch>(annotations, names::LAUNCH)
    }

    fn lookups(machine: &Stored<Self>) -> Vec<Lookup> {
        let lookups = [
            machine.launch().map(|launch| Lookup::UsesClass(Key::new(&launch.class_namespace, &launch.class))),
            machine.provisioner().map(|name| Lookup::ProvisionedBy(name.into())),
            machine.provider_id().and_then(Lookup::vm),
            machine.annotation(names::NODE_NAME).map(|name| Lookup::OnNode(name.into())),
        ];
        lookups.into_iter().flatten().collect()
    }
}

impl Indexed for Provisioner {
    fn lookups(_: &Stored<Self>) -> Vec<Lookup> {
        Vec::new()
    }
}
