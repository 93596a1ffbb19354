//! Takes over the resources that machine-controller-manager created, which are called legacy resources here.
//!
//! machine-controller-manager recognises its servers, ports and volumes by the class's ownership tags and by their
//! names. We add our owner marks beside those tags, and from then on treat the resources like our own.

use std::collections::{BTreeMap, BTreeSet};

use http::Method;
use serde_json::json;

use super::MachineScope;
use crate::api::gardener::names::GROUP;
use crate::api::openstack::template::ServerTemplate;

use crate::cloud::openstack::api::resources::{Port, Server, Volume};
use crate::cloud::openstack::{Failure, marks};
use crate::cloud::protocol::{Class, Owner};

/// The ownership tags that machine-controller-manager puts on the resources of a class's cluster.
#[derive(Hash)]
pub struct LegacyTags(BTreeSet<String>);

impl LegacyTags {
    /// Returns the class's tags, or `None` if this manager has not taken over, or the class is invalid or has no tags.
    pub fn of(class: &Class) -> Option<Self> {
        if !class.take_over {
            return None;
        }
        // Without tags every server would match.
        Some(Self(ServerTemplate::parse(&class.provider_spec).ok()?.port_tags)).filter(|tags| !tags.0.is_empty())
    }

    /// Returns whether the `metadata` of a server or a volume has all of the tags and no owner marks.
    pub fn matches(&self, metadata: &BTreeMap<String, String>) -> bool {
        marks::from_metadata(metadata).is_none() && self.0.iter().all(|tag| metadata.contains_key(tag))
    }

    pub fn matches_port(&self, port: &Port) -> bool {
        marks::from_description(&port.description).is_none() && self.0.iter().all(|tag| port.tags.contains(tag))
    }

    /// Returns the owner of a legacy resource: the Gardener Machine that has the resource's `name`.
    pub fn owner(class: &Class, installation: &str, name: &str) -> Owner {
        Owner {
            installation: installation.into(),
            api_group: GROUP.into(),
            kind: String::new(),
            namespace: class.namespace.clone(),
            name: name.into(),
        }
    }
}

/// Adds the owner's marks to the legacy ports, volumes and servers that are named after the Machine.
pub(super) async fn add_marks(scope: &MachineScope<'_>) -> Result<(), Failure> {
    let Some(legacy_tags) = &scope.servers.legacy_tags else { return Ok(()) };
    let project = scope.project;
    let name = &scope.owner.name;
    let metadata = json!({"metadata": marks::metadata(scope.owner)});
    for port in project.list::<Port>(&[("name", name), ("project_id", &project.id)]).await? {
        if port.name == *name && legacy_tags.matches_port(&port) {
            project.update::<Port>(&port.id, json!({"description": marks::description(scope.owner)})).await?;
        }
    }
    // A Cinder that is missing, down or closed to us must not hold up the take-over. The sweep knows a legacy volume
    // without our marks too.
    for volume in project.list::<Volume>(&[("name", name)]).await.unwrap_or_default() {
        if volume.name == *name && legacy_tags.matches(&volume.metadata) {
            project.act::<Volume>(Method::POST, &volume.id, "metadata", metadata.clone()).await?;
        }
    }
    for server in scope.servers.list_legacy().await? {
        let marking = async {
            for tag in marks::ServerTag::all(scope.owner) {
                project.tag::<Server>(&server.id, &tag).await?;
            }
            // The metadata comes last: once a server has it, the server is found only by our tags.
            project.act::<Server>(Method::POST, &server.id, "metadata", metadata.clone()).await
        };
        // A server that is busy, or whose deletion has finished since it was listed, is skipped.
        if let Err(failure) = marking.await
            && !failure.is_conflict()
            && !failure.is_not_found()
        {
            return Err(failure);
        }
    }
    Ok(())
}
