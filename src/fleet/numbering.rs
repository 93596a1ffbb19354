//! Creating machines under derived names, so that a repeated create conflicts and no name is used twice.

use std::collections::BTreeSet;
use std::sync::Arc;

use engine::rollout::naming;
use futures::future::{BoxFuture, join_all};
use machinist::api::names::NEXT_ORDINAL;
use machinist::cluster::{ApiObject, Cache, Error};
use serde_json::json;

use super::machine::Machine;

/// One machine that is to be created.
pub struct NewName {
    /// The machine's place among those of one call.
    pub index: usize,
    pub name: String,
    /// The machine has to store this in [`ORDINAL`](machinist::api::names::ORDINAL).
    pub ordinal: u64,
}

pub type Create<'a> = dyn Fn(NewName) -> BoxFuture<'a, Result<(), Error>> + Send + Sync + 'a;

pub struct Numbering<'a, P: ?Sized> {
    pub parents: &'a Cache<P>,
    /// The set or Provisioner, which stores the next ordinal.
    pub parent: &'a P,
    pub next_ordinal: Option<u64>,
    pub machines: &'a Cache<dyn Machine>,
    /// The machines that the parent has.
    pub own: Vec<Arc<dyn Machine>>,
    /// Gives the name of the parent's machine with an ordinal.
    pub name: fn(&P, u64) -> String,
}

impl<P: ApiObject + ?Sized> Numbering<'_, P> {
    /// Moves the stored ordinal past all machines, since a crash or a replaced manifest may have left it behind.
    pub async fn repair(self) -> Result<(), Error> {
        let next = self.next_ordinal.unwrap_or(0);
        if self.own.iter().any(|machine| machine.state().ordinal.is_some_and(|ordinal| ordinal >= next)) {
            self.create(0, &|_| Box::pin(async { Ok(()) })).await?;
        }
        Ok(())
    }

    /// Creates `count` machines, and returns their names. The list ends with the first batch in which one failed.
    pub async fn create(self, count: usize, create: &Create<'_>) -> Result<Vec<Result<String, Error>>, Error> {
        let Self { parents, parent, next_ordinal, machines, own, name } = self;
        let name = |ordinal| name(parent, ordinal);
        let ordinal_of =
            |machine: &Arc<dyn Machine>| machine.state().ordinal.filter(|&ordinal| name(ordinal) == machine.name());
        let mut in_use: BTreeSet<u64> = own.iter().filter_map(ordinal_of).collect();
        // The stored ordinal is lost if a manifest replaces the parent.
        let start = next_ordinal.unwrap_or_else(|| naming::next_ordinal(0, &in_use, None));
        let free = (start..=u64::MAX).filter(|&ordinal| machines.get(&parent.key().sibling(&name(ordinal))).is_none());
        let ordinals: Vec<(usize, u64)> = free.take(count).enumerate().collect();

        let mut outcomes = Vec::new();
        let mut first_failed = None;
        // Batches double, so that whatever refuses every machine is asked only once.
        while outcomes.len() < ordinals.len() && first_failed.is_none() {
            let batch = &ordinals[outcomes.len()..ordinals.len().min(2 * outcomes.len() + 1)];
            let creates = batch.iter().map(|&(index, ordinal)| create(NewName { index, name: name(ordinal), ordinal }));
            for (&(_, ordinal), outcome) in batch.iter().zip(join_all(creates.collect::<Vec<_>>()).await) {
                if outcome.is_ok() {
                    in_use.insert(ordinal);
                } else {
                    first_failed.get_or_insert(ordinal);
                }
                outcomes.push(outcome.map(|()| name(ordinal)));
            }
        }
        let next = naming::next_ordinal(start, &in_use, first_failed);
        if next != next_ordinal.unwrap_or(0) {
            let patch = json!({"metadata": {"annotations": {NEXT_ORDINAL: next.to_string()}}});
            parents.patch_any_version(parent, patch).await?;
        }
        Ok(outcomes)
    }
}
