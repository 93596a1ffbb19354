//! Creating Machines under derived names, so that a repeated create conflicts and no name is used twice.

use std::collections::BTreeSet;

use engine::rollout::naming;
use futures::future::join_all;
use machinist::api::gardener::names::{NEXT_ORDINAL, ORDINAL};
use machinist::cluster::{Cache, Error, Indexed, Stored};
use serde_json::json;

pub struct Numbering<'a, P: Indexed, M: Indexed, Name> {
    pub parents: &'a Cache<Stored<P>>,
    pub machines: &'a Cache<Stored<M>>,
    /// It records the next ordinal.
    pub parent: &'a Stored<P>,
    pub own: Vec<&'a Stored<M>>,
    pub name: Name,
}

impl<P: Indexed, M: Indexed, Name: Fn(u64) -> String> Numbering<'_, P, M, Name> {
    /// `create` is given a Machine's index, its name, and its ordinal, with which it has to annotate it. The outcomes
    /// are the names, and end with the first batch in which one failed.
    pub async fn create<F: Future<Output = Result<(), Error>>>(
        self,
        count: usize,
        create: impl Fn(usize, String, u64) -> F,
    ) -> Result<Vec<Result<String, Error>>, Error> {
        let Self { parents, machines, parent, own, name } = self;
        let mut in_use = BTreeSet::new();
        for machine in own {
            in_use.extend(machine.parsed_annotation(ORDINAL).filter(|&ordinal: &u64| name(ordinal) == machine.name()));
        }
        let recorded = parent.parsed_annotation(NEXT_ORDINAL);
        // The record is lost if the parent is replaced by a manifest.
        let start = recorded.unwrap_or_else(|| naming::next_ordinal(0, &in_use, None));
        let free = (start..=u64::MAX).filter(|&ordinal| machines.get(&parent.key().sibling(&name(ordinal))).is_none());
        let ordinals: Vec<(usize, u64)> = free.take(count).enumerate().collect();
        let (mut outcomes, mut first_failed) = (Vec::new(), None);
        // Batches double, so that whatever refuses every Machine is asked only once.
        while outcomes.len() < ordinals.len() && first_failed.is_none() {
            let batch = &ordinals[outcomes.len()..ordinals.len().min(2 * outcomes.len() + 1)];
            let creates: Vec<F> = batch.iter().map(|&(index, ordinal)| create(index, name(ordinal), ordinal)).collect();
            for (&(_, ordinal), outcome) in batch.iter().zip(join_all(creates).await) {
                match outcome {
                    Ok(()) => drop(in_use.insert(ordinal)),
                    Err(_) => first_failed = first_failed.or(Some(ordinal)),
                }
                outcomes.push(outcome.map(|()| name(ordinal)));
            }
        }
        let next = naming::next_ordinal(start, &in_use, first_failed);
        if next != recorded.unwrap_or(0) {
            parents
                .patch_any_version(parent, json!({"metadata": {"annotations": {NEXT_ORDINAL: next.to_string()}}}))
                .await?;
        }
        Ok(outcomes)
    }
}
