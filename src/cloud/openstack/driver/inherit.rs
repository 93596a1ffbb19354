//! Taking over what machine-controller-manager made.
//!
//! That knows its servers, ports and volumes by the class's ownership tags and by their names. They are given our marks
//! beside those, and from then on are like any other.

use std::collections::BTreeMap;

use http::Method;
use serde_json::json;

use super::Estate;
use crate::api::gardener::names::GROUP;
use crate::api::openstack::class::ServerSpec;
use crate::cloud::openstack::api::Service;
use crate::cloud::openstack::api::resources::{Port, Server, Volume};
use crate::cloud::openstack::{Failure, marks};
use crate::cloud::protocol::{Class, Owner};

/// The tags of a class's cluster.
pub struct Heritage(Vec<String>);

impl Heritage {
    /// `None` unless the manager has taken over.
    pub fn of(class: &Class) -> Option<Self> {
        let spec = class.take_over.then(|| ServerSpec::parse(&class.provider_spec))?.ok()?;
        Some(Self(spec.ownership_tags().map(String::from).collect()))
    }

    /// For the metadata of a server or a volume.
    pub fn includes(&self, metadata: &BTreeMap<String, String>) -> bool {
        marks::from_metadata(metadata).is_none() && self.0.iter().all(|tag| metadata.contains_key(tag))
    }

    pub fn includes_port(&self, port: &Port) -> bool {
        marks::from_description(&port.description).is_none() && self.0.iter().all(|tag| port.tags.contains(tag))
    }

    pub fn heir(class: &Class, installation: &str, name: &str) -> Owner {
        Owner {
            installation: installation.into(),
            api_group: GROUP.into(),
            kind: String::new(),
            namespace: class.namespace.clone(),
            name: name.into(),
        }
    }
}

impl Estate<'_> {
    /// Nova takes no new marks on a server that is broken or busy, so one may have only the old ones for good.
    pub(super) fn owns(&self, server: &Server) -> bool {
        server.owner().as_ref() == Some(self.owner) || self.inherits(server)
    }

    /// By its ID alone, a copy of a Machine could get there first.
    fn inherits(&self, server: &Server) -> bool {
        let is_namesake = server.name == self.owner.name && server.tenant_id == self.project.id;
        is_namesake && self.heritage.as_ref().is_some_and(|heritage| heritage.includes(&server.metadata))
    }

    pub(super) async fn inherited_servers(&self) -> Result<Vec<Server>, Failure> {
        if self.heritage.is_none() {
            return Ok(Vec::new());
        }
        // Nova reads the name as a pattern. A Machine's has nothing special in it but dots, which match themselves.
        let mut servers = self.project.list::<Server>(&[("name", &self.owner.name)]).await?;
        servers.retain(|server| self.inherits(server));
        Ok(servers)
    }

    /// Marks what is named after the Machine.
    pub(super) async fn inherit(&self) -> Result<(), Failure> {
        let Some(heritage) = &self.heritage else { return Ok(()) };
        let (project, name, metadata) =
            (self.project, &self.owner.name, json!({"metadata": marks::metadata(self.owner)}));
        for port in project.list::<Port>(&[("name", name), ("project_id", &project.id)]).await? {
            if port.name == *name && heritage.includes_port(&port) {
                project.update::<Port>(&port.id, json!({"description": marks::description(self.owner)})).await?;
            }
        }
        if project.offers(Service::Cinder).await? {
            for volume in project.list::<Volume>(&[("name", name)]).await? {
                if volume.name == *name && heritage.includes(&volume.metadata) {
                    project.act::<Volume>(Method::POST, &volume.id, "metadata", metadata.clone()).await?;
                }
            }
        }
        for server in self.inherited_servers().await? {
            let marking = async {
                for tag in [marks::installation_tag(&self.owner.installation), marks::owner_tag(self.owner)] {
                    project.tag::<Server>(&server.id, &tag).await?;
                }
                // Last, since from then on it is found by the tags alone.
                project.act::<Server>(Method::POST, &server.id, "metadata", metadata.clone()).await
            };
            // It is busy, or its deletion has ended since it was listed.
            let is_moot = |failure: &Failure| failure.is_conflict() || failure.is_not_found();
            marking.await.or_else(|failure| if is_moot(&failure) { Ok(()) } else { Err(failure) })?;
        }
        Ok(())
    }
}
