use crate::api::Invalid;
use crate::api::cluster_api::{Blueprint, Cluster, Machine, MachineDeployment, MachineHealthCheck, MachineSet, names};
use crate::api::gardener::standalone::MachineTemplate;
use crate::api::labels::Labels;
use crate::cluster::stored::check_record;
use crate::cluster::{Indexed, Key, Lookup, Stored};

fn placed(key: &Key, cluster: Option<&String>) -> Vec<Lookup> {
    let cluster = cluster.map(|name| Lookup::InCluster(key.sibling(name)));
    cluster.into_iter().chain([Lookup::InNamespace(key.namespace.clone())]).collect()
}

impl Indexed for Machine {
    fn check_records(annotations: &Labels) -> Result<(), Invalid> {
        check_record::<Blueprint>(annotations, names::BLUEPRINT)
    }

    fn lookups(machine: &Stored<Self>) -> Vec<Lookup> {
        let (key, Ok(spec)) = (machine.key(), &machine.spec) else { return Vec::new() };
        let blueprint = machine.parsed_annotation::<Blueprint>(names::BLUEPRINT);
        let secret = blueprint.as_ref().and(spec.bootstrap.data_secret());
        let lookups = [
            Some(Lookup::InCluster(key.sibling(&spec.cluster_name))),
            spec.provider_id().and_then(Lookup::vm),
            secret.map(|name| Lookup::UsesSecret(key.sibling(name))),
            blueprint.as_ref().and(machine.status.hostname()).map(|name| Lookup::OnNode(name.into())),
            blueprint.as_ref().map(|blueprint| Lookup::UsesClass(key.sibling(&blueprint.class))),
        ];
        lookups.into_iter().flatten().collect()
    }
}

impl Indexed for MachineSet {
    fn lookups(set: &Stored<Self>) -> Vec<Lookup> {
        placed(set.key(), set.spec.as_ref().ok().map(|spec| &spec.cluster_name))
    }
}

impl Indexed for MachineDeployment {
    fn lookups(deployment: &Stored<Self>) -> Vec<Lookup> {
        placed(deployment.key(), deployment.spec.as_ref().ok().map(|spec| &spec.cluster_name))
    }
}

impl Indexed for MachineHealthCheck {
    fn lookups(check: &Stored<Self>) -> Vec<Lookup> {
        placed(check.key(), check.spec.as_ref().ok().map(|spec| &spec.cluster_name))
    }
}

impl Indexed for Cluster {
    fn lookups(_: &Stored<Self>) -> Vec<Lookup> {
        Vec::new()
    }
}

impl Indexed for MachineTemplate {
    fn lookups(template: &Stored<Self>) -> Vec<Lookup> {
        let class = |spec: &Self::Spec| Lookup::UsesClass(template.key().sibling(spec.template.spec.class_name()));
        template.spec.iter().map(class).collect()
    }
}
