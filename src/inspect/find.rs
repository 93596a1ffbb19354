//! Finding the one object that a person has named.

use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::cluster::Key;

use super::{Error, Inspector, Kind, Subject};

/// Each of the `kinds` may be confined to one API. A name without a `namespace` is looked for in all that are read.
pub fn find(
    inspector: &Inspector,
    kinds: &[(Kind, Option<Api>)],
    namespace: Option<&str>,
    name: &str,
) -> Result<Subject, Error> {
    let is_named = |object: &Subject| *object.key.name == *name && object.is_within(namespace);
    let mut found = Vec::new();
    for &(kind, api) in kinds {
        let all = objects(inspector, kind).into_iter();
        found.extend(all.filter(|object| is_named(object) && api.is_none_or(|api| object.api == Some(api))));
    }
    if found.len() > 1 {
        let choices = found.iter().map(Subject::in_full).join(" and ");
        return Err(Error::Refused(format!("which {name} do you mean? There are {choices}")));
    }
    found.pop().ok_or_else(|| {
        let is_namespaced = kinds.iter().any(|(kind, _)| kind.is_namespaced());
        let place = namespace.filter(|_| is_namespaced).map(|namespace| format!(" in the namespace {namespace}"));
        let kinds = kinds.iter().map(|(kind, _)| kind.word()).join(" or ");
        Error::Refused(format!("there is no {kinds} {name}{}", place.unwrap_or_default()))
    })
}

fn objects(Inspector { fleet, scheduling, .. }: &Inspector, kind: Kind) -> Vec<Subject> {
    let built_in = |key: &Key| Subject { kind, api: None, key: key.clone() };
    let mut objects = Vec::new();
    match kind {
        Kind::Pod => objects.extend(scheduling.target.pods.all().iter().map(|pod| built_in(&pod.id.key))),
        // A command that reads no Nodes knows them by their machines.
        Kind::Node if scheduling.target.cluster.is_offline() => {
            let machines = fleet.apis.iter().flat_map(|api| api.machines.all());
            let names = machines.filter_map(|machine| machine.observed().last_node_name.map(Key::global));
            objects.extend(names.unique().map(|name| built_in(&name)));
        }
        Kind::Node => objects.extend(scheduling.target.nodes.all().iter().map(|node| built_in(&node.id.key))),
        Kind::CapacityBuffer => {
            objects.extend(scheduling.buffers.cache.all().iter().map(|buffer| built_in(buffer.key())));
        }
        Kind::Machine | Kind::NodeClaim => {
            for api in &fleet.apis {
                objects.extend(
                    api.machines
                        .all()
                        .iter()
                        .filter(|machine| !machine.backs_claim())
                        .map(|machine| Subject::new(Kind::Machine, api.api, machine.key())),
                );
            }
        }
        Kind::Deployment => {
            for api in &fleet.apis {
                let deployments = api.deployments.iter().flat_map(|caches| caches.deployments.all());
                objects.extend(deployments.map(|deployment| Subject::new(kind, api.api, deployment.key())));
            }
            objects.sort();
        }
        Kind::Provisioner | Kind::NodePool => {
            for api in &fleet.apis {
                let pools = api.provisioners.iter().flat_map(|pools| pools.all());
                objects.extend(pools.map(|pool| Subject::new(Kind::Provisioner, api.api, pool.key())));
            }
        }
        Kind::NodeClass => {
            let classes = fleet.apis.iter().filter_map(|api| api.node_classes.as_ref()).flat_map(|all| all.all());
            objects.extend(classes.map(|class| Subject::new(kind, Api::NodePool, class.key())));
        }
        Kind::NodeOverlay => {
            let overlays = fleet.apis.iter().filter_map(|api| api.overlays.as_ref()).flat_map(|all| all.all());
            objects.extend(overlays.map(|overlay| Subject::new(kind, Api::NodePool, overlay.key())));
        }
        Kind::Set => {}
    }
    objects.retain(|object| object.kind == kind);
    objects
}
