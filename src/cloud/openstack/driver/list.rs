//! Lists an installation's servers in a project, and the ports and volumes whose owner has no server.

use std::collections::HashSet;

use super::take_over::LegacyTags;
use crate::cloud::openstack::api::Service;
use crate::cloud::openstack::api::resources::{Port, Server, Volume};
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::{Class, Leftover, ListResponse, Owner, Vm};

pub(crate) async fn all(project: &Project, class: &Class, installation: &str) -> Result<ListResponse, Failure> {
    let legacy_tags = LegacyTags::of(class);
    let owner = |marked: Option<Owner>, matches_tags: &dyn Fn(&LegacyTags) -> bool, name: &str| {
        let is_legacy = legacy_tags.as_ref().is_some_and(matches_tags);
        let legacy_owner = is_legacy.then(|| LegacyTags::owner(class, installation, name));
        marked.or(legacy_owner).filter(|owner| owner.installation == installation)
    };

    let tag = marks::installation_tag(installation);
    let filter = if legacy_tags.is_some() { &[][..] } else { &[("tags", &*tag)] };
    let vm = |server: &Server| {
        let owner = owner(server.owner(), &|legacy_tags| legacy_tags.matches(&server.metadata), &server.name)?;
        let vm = server.vm(&project.region, &owner.api_group);
        Some(Vm { owner: Some(owner), foreign: false, ..vm })
    };
    let vms: Vec<Vm> = project.list::<Server>(filter).await?.iter().filter_map(vm).collect();

    let ports = project.list::<Port>(&[("project_id", &project.id)]).await?.into_iter().map(|port| {
        let is_unused_legacy = |legacy_tags: &LegacyTags| port.device_id.is_empty() && legacy_tags.matches_port(&port);
        (
            "port",
            owner(marks::from_description(&port.description), &is_unused_legacy, &port.name),
            port.id,
            port.created_at,
        )
    });
    let volumes =
        if project.has_service(Service::Cinder).await? { project.list::<Volume>(&[]).await? } else { Vec::new() };
    let volumes = volumes.into_iter().map(|volume| {
        let is_unused_legacy =
            |legacy_tags: &LegacyTags| volume.status != "in-use" && legacy_tags.matches(&volume.metadata);
        (
            "volume",
            owner(marks::from_metadata(&volume.metadata), &is_unused_legacy, &volume.name),
            volume.id,
            volume.created_at,
        )
    });
    let with_vm: HashSet<_> = vms.iter().filter_map(|vm| vm.owner.as_ref()).collect();
    let leftovers = ports.chain(volumes).filter_map(|(kind, owner, id, created)| {
        let owner = owner.filter(|owner| !with_vm.contains(owner))?;
        Some(Leftover { kind: kind.into(), id, age_seconds: created.age_seconds(), owner: Some(owner) })
    });
    Ok(ListResponse { leftovers: leftovers.collect(), vms })
}
