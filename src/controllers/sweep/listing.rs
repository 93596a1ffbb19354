//! Asking every class's driver what it holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use engine::lifecycle::Trouble;
use machinist::api::{karpenter, labels};
use machinist::cloud::protocol::{ListResponse, Owner, Vm};
use machinist::cluster::Key;
use tracing::warn;

use super::Sweep;
use super::orphan::{Orphan, Roster};

impl Sweep {
    /// What a class has listed before counts until it is known to be gone, or the rest might seem few enough to delete.
    pub(super) async fn list(&self) -> Vec<Orphan> {
        let mut orphans = BTreeMap::<String, Orphan>::new();
        // In order, so that an orphan is reported on the same class each time.
        let mut classes = self.context.classes.cache.all();
        classes.sort_by_key(|class| class.key().clone());
        for class in classes {
            let listing = async { Ok(self.provider(class.key()).await?.list(&self.context.installation).await?) };
            let listing: Result<ListResponse, Trouble> = listing.await;
            if let Err(trouble) = &listing {
                warn!("cannot look for orphans: {trouble}");
                self.memory.lock().note_failure();
            }
            let has_failed = listing.is_err();
            let ListResponse { vms, leftovers } = listing.unwrap_or_default();
            let vms = vms.into_iter().map(|vm| {
                let node_name = Some(vm.node_name).filter(|name| !name.is_empty());
                (vm.owner, format!("the VM {}", vm.provider_id), Some(vm.provider_id), node_name)
            });
            let leftovers =
                leftovers.into_iter().map(|left| (left.owner, format!("the {} {}", left.kind, left.id), None, None));
            for (owner, what, provider_id, node_name) in vms.chain(leftovers) {
                let Some((roster, owner)) = owner.and_then(|owner| Some((self.roster_of(&owner)?, owner))) else {
                    continue;
                };
                let what = format!("{what} of the Machine {}", Key::new(&owner.namespace, &owner.name));
                let orphan =
                    Orphan { roster, class: class.key().clone(), owner, provider_id, node_name, unlisted: false, what };
                // It is reported where its owner would look.
                let at_home = *class.key().namespace == *orphan.owner.namespace;
                let is_new = orphans
                    .get(&orphan.id())
                    .is_none_or(|known| known.unlisted || (at_home && known.class.namespace != class.key().namespace));
                if is_new && orphan.claims().is_orphan() {
                    orphans.insert(orphan.id(), orphan);
                }
            }
            for known in self.seen_through(class.key()) {
                if !orphans.contains_key(&known.id()) && (has_failed || self.may_exist(&known).await) {
                    orphans.insert(known.id(), Orphan { unlisted: true, ..known });
                }
            }
        }
        orphans.into_values().collect()
    }

    fn seen_through(&self, class: &Key) -> Vec<Orphan> {
        self.memory
            .lock()
            .seen
            .values()
            .map(|(_, known)| known)
            .filter(|known| known.class == *class)
            .cloned()
            .collect()
    }

    /// A listing may come back short. Only a VM can be asked for.
    async fn may_exist(&self, orphan: &Orphan) -> bool {
        let found = async { Ok::<_, Trouble>(self.provider(&orphan.class).await?.get(orphan.vm_ref()).await?) };
        let is_own = |(vm, _): (Vm, _)| vm.owner.as_ref() == Some(&orphan.owner);
        orphan.provider_id.is_some() && found.await.map_or(true, |found| found.is_some_and(is_own))
    }

    /// `None` for what another manager serves, whose Machines we cannot see.
    fn roster_of(&self, owner: &Owner) -> Option<Arc<dyn Roster>> {
        let served = owner.installation == self.context.installation
            && labels::is_domain(&owner.name)
            && match owner.api_group.as_str() {
                karpenter::names::GROUP => owner.namespace.is_empty(),
                _ => self.context.serves(&owner.namespace) && labels::is_domain(&owner.namespace),
            };
        self.rosters.iter().find(|roster| served && roster.group() == owner.api_group).cloned()
    }
}
