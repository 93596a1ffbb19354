//! Lists an installation's servers in a project, and the other resources whose owner has no server.

use std::collections::HashSet;

use itertools::Itertools;
use serde_json::json;

use super::take_over::LegacyTags;
use crate::cloud::openstack::api::Service;
use crate::cloud::openstack::api::resources::{FloatingIp, Port, Server, UtcTime, Volume};
use crate::cloud::openstack::marks::{self, ServerTag};
use crate::cloud::openstack::{Failure, Project};
use crate::cloud::protocol::{Class, Leftover, ListResponse, Owner, Vm};

/// The fields of a port that tell whose it is. The others are most of the reply.
const PORT_FIELDS: [&str; 6] = ["id", "name", "description", "created_at", "device_id", "tags"];

struct Lister<'a> {
    project: &'a Project,
    class: &'a Class,
    installation: &'a str,
    legacy_tags: Option<LegacyTags>,
}

/// Only the servers have to be listed. A service that is down or closed to us must not keep them from being swept.
pub(crate) async fn all(project: &Project, class: &Class, installation: &str) -> Result<ListResponse, Failure> {
    let lister = Lister { project, class, installation, legacy_tags: LegacyTags::of(class) };
    let vms = lister.servers().await?;
    let listings = [lister.ports().await, lister.floating_ips().await, lister.volumes().await];
    let (found, failures): (Vec<_>, Vec<_>) = listings.into_iter().partition_result();
    let with_vm: HashSet<_> = vms.iter().map(|vm| &vm.owner).collect();
    let leftovers = found.into_iter().flatten().filter(|leftover| !with_vm.contains(&leftover.owner)).collect();
    Ok(ListResponse { leftovers, problems: failures.into_iter().map(|failure| failure.message).collect(), vms })
}

fn leftover(kind: &str, id: &str, created: &UtcTime, owner: Owner) -> Leftover {
    Leftover { kind: kind.into(), id: id.into(), age_seconds: created.age_seconds(), owner: Some(owner) }
}

impl Lister<'_> {
    /// Returns the owner of the resource with this `name`, if that is of our installation.
    fn owner(&self, marked: Option<Owner>, is_legacy: impl Fn(&LegacyTags) -> bool, name: &str) -> Option<Owner> {
        let legacy = self.legacy_tags.as_ref().is_some_and(is_legacy);
        let legacy = legacy.then(|| LegacyTags::owner(self.class, self.installation, name));
        marked.or(legacy).filter(|owner| owner.installation == self.installation)
    }

    /// Returns the `filter` that narrows a list to our marks, unless legacy resources have to be found too.
    fn unless_legacy<'a>(&self, filter: (&'a str, &'a str)) -> Vec<(&'a str, &'a str)> {
        if self.legacy_tags.is_some() { Vec::new() } else { vec![filter] }
    }

    async fn servers(&self) -> Result<Vec<Vm>, Failure> {
        let tag = ServerTag::of_installation(self.installation);
        let servers = self.project.list::<Server>(&self.unless_legacy(tag.filter())).await?;
        let vm = |server: &Server| {
            let owner = self.owner(server.owner(), |tags| tags.matches(&server.metadata), &server.name)?;
            let vm = server.vm(&self.project.region, &owner.api_group);
            Some(Vm { owner: Some(owner), foreign: false, ..vm })
        };
        Ok(servers.iter().filter_map(vm).collect())
    }

    async fn ports(&self) -> Result<Vec<Leftover>, Failure> {
        let query = PORT_FIELDS.iter().map(|field| ("fields", *field)).chain([("project_id", &*self.project.id)]);
        let ports = self.project.list::<Port>(&query.collect_vec()).await?;
        let ours = ports.iter().filter_map(|port| {
            let is_unused_legacy = |tags: &LegacyTags| port.device_id.is_empty() && tags.matches_port(port);
            let owner = self.owner(marks::from_description(&port.description), is_unused_legacy, &port.name)?;
            Some(leftover("port", &port.id, &port.created_at, owner))
        });
        Ok(ours.collect())
    }

    async fn floating_ips(&self) -> Result<Vec<Leftover>, Failure> {
        let addresses = match self.project.list::<FloatingIp>(&[("project_id", &self.project.id)]).await {
            // A cloud that has only provider networks has no such kind.
            Err(failure) if failure.has(http::StatusCode::NOT_FOUND) => Vec::new(),
            listed => listed?,
        };
        let ours = addresses.iter().filter_map(|address| {
            let owner = self.owner(marks::from_description(&address.description), |_| false, "")?;
            Some(leftover("floating IP", &address.id, &address.created_at, owner))
        });
        Ok(ours.collect())
    }

    async fn volumes(&self) -> Result<Vec<Leftover>, Failure> {
        if !self.project.has_service(Service::Cinder).await? {
            return Ok(Vec::new());
        }
        let mark = json!({marks::INSTALLATION: self.installation}).to_string();
        let volumes = self.project.list::<Volume>(&self.unless_legacy(("metadata", &mark))).await?;
        let ours = volumes.iter().filter_map(|volume| {
            let is_unused_legacy = |tags: &LegacyTags| volume.status != "in-use" && tags.matches(&volume.metadata);
            let owner = self.owner(marks::from_metadata(&volume.metadata), is_unused_legacy, &volume.name)?;
            Some(leftover("volume", &volume.id, &volume.created_at, owner))
        });
        Ok(ours.collect())
    }
}
