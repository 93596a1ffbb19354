//! All that an installation has in a project.

use std::collections::HashSet;

use super::inherit::Heritage;
use crate::cloud::openstack::api::Service;
use crate::cloud::openstack::api::resources::{Port, Server, Volume};
use crate::cloud::openstack::{Failure, Project, marks};
use crate::cloud::protocol::{Class, Leftover, ListResponse, Owner, Vm};

pub(crate) async fn all(project: &Project, class: &Class, installation: &str) -> Result<ListResponse, Failure> {
    let heritage = Heritage::of(class);
    let owner = |marked: Option<Owner>, inherited: &dyn Fn(&Heritage) -> bool, name: &str| {
        let heir =
            heritage.as_ref().filter(|heritage| inherited(heritage)).map(|_| Heritage::heir(class, installation, name));
        marked.or(heir).filter(|owner| owner.installation == installation)
    };

    let tag = marks::installation_tag(installation);
    let filter = if heritage.is_some() { &[][..] } else { &[("tags", &*tag)] };
    let vm = |server: &Server| {
        let owner = owner(server.owner(), &|heritage| heritage.includes(&server.metadata), &server.name)?;
        let vm = server.vm(&project.region, &owner.api_group);
        Some(Vm { owner: Some(owner), foreign: false, ..vm })
    };
    let vms: Vec<Vm> = project.list::<Server>(filter).await?.iter().filter_map(vm).collect();

    let ports = project.list::<Port>(&[("project_id", &project.id)]).await?.into_iter().map(|port| {
        let is_spare = |heritage: &Heritage| port.device_id.is_empty() && heritage.includes_port(&port);
        ("port", owner(marks::from_description(&port.description), &is_spare, &port.name), port.id, port.created_at)
    });
    let volumes = if project.offers(Service::Cinder).await? { project.list::<Volume>(&[]).await? } else { Vec::new() };
    let volumes = volumes.into_iter().map(|volume| {
        let is_spare = |heritage: &Heritage| volume.status != "in-use" && heritage.includes(&volume.metadata);
        ("volume", owner(marks::from_metadata(&volume.metadata), &is_spare, &volume.name), volume.id, volume.created_at)
    });
    let with_vm: HashSet<_> = vms.iter().filter_map(|vm| vm.owner.as_ref()).collect();
    let leftovers = ports.chain(volumes).filter_map(|(kind, owner, id, created)| {
        let owner = owner.filter(|owner| !with_vm.contains(owner))?;
        Some(Leftover { kind: kind.into(), id, age_seconds: created.age_seconds(), owner: Some(owner) })
    });
    Ok(ListResponse { leftovers: leftovers.collect(), vms })
}
