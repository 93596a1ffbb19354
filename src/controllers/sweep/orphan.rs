//! What the sweep finds, and whom it asks whether that is in use.

use std::sync::Arc;

use engine::orphans::Claims;
use machinist::cloud::VmRef;
use machinist::cloud::protocol::Owner;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, vm_id};

use crate::controllers::Reach;

/// One API's Machines.
#[async_trait::async_trait]
pub trait Roster: Send + Sync {
    fn group(&self) -> String;

    fn node_finalizer(&self) -> &'static str;

    /// For the VM with this provider ID, or else for leftovers, that has the `owner`'s marks.
    fn claims(&self, owner: &Key, provider_id: Option<&str>) -> Claims;

    /// The clusters beside the target that this namespace's machines may join.
    fn clusters_in(&self, namespace: &str) -> Vec<Reach>;

    fn may_own(&self, node: &Node) -> bool;

    async fn catch_up(&self) -> Result<(), Error>;

    async fn refresh(&self, owner: &Key) -> Result<(), Error>;
}

/// A VM, or all that is left of one.
#[derive(Clone)]
pub struct Orphan {
    pub roster: Arc<dyn Roster>,
    /// The class whose driver listed it.
    pub class: Key,
    pub owner: Owner,
    pub provider_id: Option<String>,
    /// As the driver gives it.
    pub node_name: Option<String>,
    /// That listing has failed since, or left it out.
    pub unlisted: bool,
    /// For people.
    pub what: String,
}

impl Orphan {
    pub fn machine(&self) -> Key {
        Key::new(&self.owner.namespace, &self.owner.name)
    }

    /// The namespace whose classes may allow its deletion.
    pub fn home(&self) -> &str {
        if self.owner.namespace.is_empty() { &self.class.namespace } else { &self.owner.namespace }
    }

    pub fn claims(&self) -> Claims {
        self.roster.claims(&self.machine(), self.provider_id.as_deref())
    }

    pub fn vm_ref(&self) -> VmRef {
        VmRef {
            owner: self.owner.clone(),
            provider_id: self.provider_id.clone().unwrap_or_default(),
            state: String::new(),
        }
    }

    /// The same, whichever class lists it.
    pub fn id(&self) -> String {
        let id = self.provider_id.as_deref().map(vm_id).unwrap_or_default();
        format!("{}/{}/{id}", self.owner.api_group, self.machine())
    }
}
