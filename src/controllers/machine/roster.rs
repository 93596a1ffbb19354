//! What an API's Machines have to say to the sweep.

use engine::orphans::Claims;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key, Lookup};

use super::{MachineKind, MachineLoop, Safeguard};
use crate::controllers::Reach;
use crate::controllers::sweep::Roster;

#[async_trait::async_trait]
impl<K: MachineKind> Roster for MachineLoop<K> {
    fn group(&self) -> String {
        K::group(&()).into()
    }

    fn node_finalizer(&self) -> &'static str {
        K::NODE_FINALIZER
    }

    fn claims(&self, owner: &Key, provider_id: Option<&str>) -> Claims {
        let machine = self.machines.get(owner);
        let has_another = |machine| provider_id.is_some() && self.verified_vm(machine).is_some() && !machine.deleted;
        Claims {
            owner_exists: machine.is_some(),
            owner_has_another: machine.as_deref().is_some_and(has_another),
            recorded: provider_id.and_then(Lookup::vm).is_some_and(|vm| self.machines.any(&vm)),
            has_node: machine.is_some_and(|machine| match self.safeguard.reach(&machine) {
                Reach::Up(target) => target.nodes.of_vm(provider_id, None).is_some(),
                Reach::Nowhere => false,
                Reach::Connecting | Reach::Down(_) => true,
            }),
        }
    }

    fn clusters_in(&self, namespace: &str) -> Vec<Reach> {
        self.safeguard.clusters_in(namespace)
    }

    fn may_own(&self, node: &Node) -> bool {
        // A Machine that is being made, or cannot be read, has only its name to go by.
        let named = |namespace: &String| self.machines.get(&Key::new(namespace, node.name())).is_some();
        !self.near(node).is_empty() || self.context.namespaces.iter().any(named)
    }

    async fn catch_up(&self) -> Result<(), Error> {
        self.machines.catch_up().await
    }

    async fn refresh(&self, owner: &Key) -> Result<(), Error> {
        self.machines.refresh(owner).await.map(drop)
    }
}
