//! Creating and deleting a set's Machines.

use std::collections::BTreeSet;

use futures::future::join_all;
use serde_json::json;

use super::ownership::Parent;
use super::{Families, Survey};
use crate::api::gardener::names::{NEXT_ORDINAL, ORDINAL};
use crate::cluster::{Error, Indexed, Stored};
use crate::engine::rollout::naming;

/// What became of a batch.
#[derive(Default)]
pub struct Batch {
    /// In words, if anything was done.
    pub done: Option<String>,
    pub refusal: Option<Error>,
}

impl<D: Parent, S: Parent, M: Indexed> Families<D, S, M> {
    pub async fn delete_machines(&self, set: &Stored<S>, doomed: &[&Stored<M>]) -> Result<Batch, Error> {
        if !doomed.is_empty() {
            self.sets.confirm(set).await?;
        }
        let mut deletes = Vec::new();
        for machine in doomed {
            deletes.push(async { self.machines.delete(machine).await.map(|()| machine.name().to_owned()) });
        }
        self.account(set, "Delete", join_all(deletes).await)
    }

    /// `create` is given a Machine's name and its ordinal, with which it has to annotate it.
    pub async fn create_machines<F: Future<Output = Result<(), Error>>>(
        &self,
        own: &Survey<S, M>,
        count: u32,
        name: impl Fn(u64) -> String,
        create: impl Fn(String, u64) -> F,
    ) -> Result<Batch, Error> {
        let set = &own.set;
        let ordinal_of =
            |machine: &Stored<M>| machine.parsed_annotation(ORDINAL).filter(|&ordinal| name(ordinal) == machine.name());
        let recorded = set.parsed_annotation(NEXT_ORDINAL);
        let mut in_use: BTreeSet<u64> = own.machines.iter().filter_map(|(machine, _)| ordinal_of(machine)).collect();
        // The record is lost if the set is replaced by a manifest.
        let start = recorded.unwrap_or_else(|| naming::next_ordinal(0, &in_use, None));
        let free =
            (start..=u64::MAX).filter(|&ordinal| self.machines.get(&set.key().sibling(&name(ordinal))).is_none());
        let ordinals: Vec<u64> = free.take(count as usize).collect();

        let (mut outcomes, mut first_failed) = (Vec::new(), None);
        // Batches double, so that whatever refuses every Machine is asked only once.
        while outcomes.len() < ordinals.len() && first_failed.is_none() {
            let batch = &ordinals[outcomes.len()..ordinals.len().min(2 * outcomes.len() + 1)];
            let creates: Vec<F> = batch.iter().map(|&ordinal| create(name(ordinal), ordinal)).collect();
            for (&ordinal, outcome) in batch.iter().zip(join_all(creates).await) {
                match outcome {
                    Ok(()) => drop(in_use.insert(ordinal)),
                    Err(_) => first_failed = first_failed.or(Some(ordinal)),
                }
                outcomes.push(outcome.map(|()| name(ordinal)));
            }
        }

        let next = naming::next_ordinal(start, &in_use, first_failed);
        if next != recorded.unwrap_or(0) {
            self.sets
                .patch_any_version(set, json!({"metadata": {"annotations": {NEXT_ORDINAL: next.to_string()}}}))
                .await?;
        }
        self.account(set, "Create", outcomes)
    }

    /// A batch that met a stale cache fails the pass, to be made anew.
    fn account(&self, set: &Stored<S>, verb: &str, outcomes: Vec<Result<String, Error>>) -> Result<Batch, Error> {
        let done = match &outcomes.iter().flatten().collect::<Vec<_>>()[..] {
            [] => None,
            [only] => Some(format!("{verb}d machine {only}")),
            all => Some(format!("{verb}d {} machines", all.len())),
        };
        done.as_ref().inspect(|message| self.events.normal(set, &format!("Successful{verb}"), message));
        match outcomes.into_iter().filter_map(Result::err).min_by_key(Error::is_stale) {
            Some(error) if error.is_stale() => Err(error),
            refusal => Ok(Batch { done, refusal }),
        }
    }
}
