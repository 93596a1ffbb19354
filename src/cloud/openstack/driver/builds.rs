//! Tracks all of a project's building servers with one list request, instead of one request for each server.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::Instant;

use super::MachineScope;
use crate::cloud::openstack::Failure;
use crate::cloud::openstack::api::resources::{Resource, Server};
use crate::cloud::openstack::marks::ServerTag;

/// How long a list of the building servers is reused.
const LIST_TTL: Duration = Duration::from_secs(2);

/// The servers that are building, by project, region and installation.
#[derive(Default)]
pub struct BuildTracker(Mutex<HashMap<[String; 3], Arc<AsyncMutex<Building>>>>);

struct Building {
    listed_at: Instant,
    servers: HashSet<String>,
}

#[derive(Deserialize)]
struct Entry {
    id: String,
}

impl BuildTracker {
    pub(super) async fn track(&self, scope: &MachineScope<'_>, server: &str) {
        self.building(scope).lock().await.servers.insert(server.into());
    }

    /// Returns whether the server is known to be building. `false` proves nothing, so the caller then reads the server
    /// itself.
    pub(super) async fn is_building(&self, scope: &MachineScope<'_>, server: &str) -> Result<bool, Failure> {
        let building = self.building(scope);
        let mut building = building.lock().await;
        if building.servers.contains(server) && building.listed_at.elapsed() >= LIST_TTL {
            let tag = ServerTag::of_installation(&scope.owner.installation);
            let filters = [tag.filter(), ("status", "BUILD")];
            let entries = scope.project.list_as::<Server, Entry>(&[Server::PATH], &filters).await?;
            *building =
                Building { listed_at: Instant::now(), servers: entries.into_iter().map(|entry| entry.id).collect() };
        }
        Ok(building.servers.contains(server))
    }

    fn building(&self, MachineScope { project, owner, .. }: &MachineScope) -> Arc<AsyncMutex<Building>> {
        let key = [&project.id, &project.region, &owner.installation].map(String::clone);
        let new = || Arc::new(Building { listed_at: Instant::now(), servers: HashSet::new() }.into());
        self.0.lock().entry(key).or_insert_with(new).clone()
    }
}
