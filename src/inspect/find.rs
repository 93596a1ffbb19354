//! Finding the one object that a person has named.

use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::cluster::Key;

use super::{Error, Inspector, Kind, Subject};
use crate::fleet::pool::Provisioners;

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
        let is_namespaced = kinds.iter().any(|(kind, _)| !matches!(kind, Kind::Node | Kind::Provisioner));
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
        Kind::Node => objects.extend(scheduling.target.nodes.all().iter().map(|node| built_in(&node.id.key))),
        Kind::Machine => {
            for api in &fleet.apis {
                objects.extend(api.machines.all().iter().map(|machine| Subject::new(kind, api.api, machine.key())));
            }
        }
        Kind::Deployment => {
            for api in &fleet.apis {
                let deployments = api.deployments.iter().flat_map(|caches| caches.deployments.all());
                objects.extend(deployments.map(|deployment| Subject::new(kind, api.api, deployment.key())));
            }
            objects.sort();
        }
        Kind::Provisioner => {
            let served = Provisioners::served(fleet);
            objects.extend(served.iter().map(|(api, provisioner)| Subject::new(kind, api.api, provisioner.key())));
        }
        Kind::Set => {}
    }
    objects
}
