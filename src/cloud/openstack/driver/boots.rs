//! Following all of a project's boots with one list.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::Mutex as AsyncMutex;
use tokio::time::Instant;

use super::Estate;
use crate::cloud::openstack::api::resources::{Resource, Server};
use crate::cloud::openstack::{Failure, marks};

const LIST_LASTS: Duration = Duration::from_secs(2);

/// By project, region and installation.
#[derive(Default)]
pub struct Boots(Mutex<HashMap<[String; 3], Arc<AsyncMutex<Building>>>>);

struct Building {
    listed: Instant,
    servers: HashSet<String>,
}

#[derive(Deserialize)]
struct Entry {
    id: String,
}

impl Boots {
    pub(super) async fn note(&self, estate: &Estate<'_>, server: &str) {
        self.of(estate).lock().await.servers.insert(server.into());
    }

    /// "No" proves nothing: the caller then looks at the server itself.
    pub(super) async fn is_building(&self, estate: &Estate<'_>, server: &str) -> Result<bool, Failure> {
        let building = self.of(estate);
        let mut building = building.lock().await;
        if building.servers.contains(server) && building.listed.elapsed() >= LIST_LASTS {
            let filters = [("tags", &*marks::installation_tag(&estate.owner.installation)), ("status", "BUILD")];
            let entries = estate.project.list_as::<Server, Entry>(&[Server::PATH], &filters).await?;
            *building =
                Building { listed: Instant::now(), servers: entries.into_iter().map(|entry| entry.id).collect() };
        }
        Ok(building.servers.contains(server))
    }

    fn of(&self, Estate { project, owner, .. }: &Estate) -> Arc<AsyncMutex<Building>> {
        let key = [&project.id, &project.region, &owner.installation].map(String::clone);
        let new = || Arc::new(Building { listed: Instant::now(), servers: HashSet::new() }.into());
        self.0.lock().entry(key).or_insert_with(new).clone()
    }
}
