use crate::api::cluster_api::{Cluster, Machine, MachineDeployment, MachineDrainRule, MachineHealthCheck, MachineSet};
use crate::api::gardener::standalone::MachineTemplate;
use crate::api::state::{MachineState, PoolState};
use crate::cluster::{Indexed, Key, Lookup, Stored};

fn in_cluster_and_namespace(key: &Key, cluster: Option<&String>) -> Vec<Lookup> {
    let cluster = cluster.map(|name| Lookup::InCluster(key.sibling(name)));
    cluster.into_iter().chain([Lookup::InNamespace(key.namespace.clone())]).collect()
}

impl Indexed for Machine {
    type State = MachineState;

    fn lookups(machine: &Stored<Self>) -> Vec<Lookup> {
        let Ok(spec) = &machine.spec else { return Vec::new() };
        let key = machine.key();
        let blueprint = &machine.state.blueprint;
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
    type State = PoolState;

    fn lookups(set: &Stored<Self>) -> Vec<Lookup> {
        in_cluster_and_namespace(set.key(), set.spec.as_ref().ok().map(|spec| &spec.cluster_name))
    }
}

impl Indexed for MachineDeployment {
    type State = PoolState;

    fn lookups(deployment: &Stored<Self>) -> Vec<Lookup> {
        in_cluster_and_namespace(deployment.key(), deployment.spec.as_ref().ok().map(|spec| &spec.cluster_name))
    }
}

impl Indexed for MachineHealthCheck {
    type State = ();

    fn lookups(check: &Stored<Self>) -> Vec<Lookup> {
        in_cluster_and_namespace(check.key(), check.spec.as_ref().ok().map(|spec| &spec.cluster_name))
    }
}

impl Indexed for MachineDrainRule {
    type State = ();

    fn lookups(rule: &Stored<Self>) -> Vec<Lookup> {
        vec![Lookup::InNamespace(rule.key().namespace.clone())]
    }
}

impl Indexed for Cluster {
    type State = ();
}

impl Indexed for MachineTemplate {
    type State = ();

    fn lookups(template: &Stored<Self>) -> Vec<Lookup> {
        let class = |spec: &Self::Spec| Lookup::UsesClass(template.key().sibling(spec.template.spec.class_name()));
        template.spec.iter().map(class).collect()
    }
}
