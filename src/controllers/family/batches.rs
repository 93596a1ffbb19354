//! Creating and deleting a set's Machines.

use std::sync::Arc;

use engine::keep::Removal;
use futures::future::join_all;
use machinist::api::removal::{BY_MANAGER, DELETED_BY};
use machinist::cluster::{Error, Stored};

use super::ownership::Parent;
use super::{Families, Survey};
use crate::controllers::numbering::Numbering;
use crate::controllers::{MachineKind, Occupancy, machine};

/// What became of a batch.
#[derive(Default)]
pub struct Batch {
    /// In words, if anything was done.
    pub done: Option<String>,
    pub refusal: Option<Error>,
}

impl<D: Parent, S: Parent, M: MachineKind> Families<D, S, M> {
    pub async fn delete_machines(&self, set: &Stored<S>, doomed: &[Arc<Stored<M>>]) -> Result<Batch, Error> {
        if !doomed.is_empty() {
            self.sets.confirm(set).await?;
        }
        // A deletion that was cut short must not leave its mark, or the user's own would not count as theirs.
        for machine in self.machines.find(&set.children()) {
            let is_marked = !machine.deleted && machine.annotation(DELETED_BY) == Some(BY_MANAGER);
            if is_marked && doomed.iter().all(|doomed| doomed.key() != machine.key()) {
                self.machines.annotate(&machine, DELETED_BY, None).await?;
            }
        }
        let mut deletes = Vec::new();
        for machine in doomed {
            deletes.push(async {
                machine::delete(&self.machines, machine, BY_MANAGER).await.map(|()| machine.name().to_owned())
            });
        }
        self.account(set, "Delete", join_all(deletes).await)
    }

    /// Says on a Machine that its set would delete why it stays.
    pub fn announce_kept(&self, machine: &Stored<M>, occupancy: Option<Occupancy>) {
        let volume = occupancy.and_then(|occupancy| occupancy.kept_volume(Removal::Replacement));
        if let Some(volume) = volume.filter(|_| !machine.deleted) {
            self.events.warning(
                machine,
                volume.reason().as_str(),
                &format!("The machine is kept: {}", volume.advice()),
            );
        }
    }

    /// `create` is given a Machine's name and its ordinal, with which it has to annotate it.
    pub async fn create_machines<F: Future<Output = Result<(), Error>>>(
        &self,
        own: &Survey<S, M>,
        count: u32,
        name: impl Fn(u64) -> String,
        create: impl Fn(String, u64) -> F,
    ) -> Result<Batch, Error> {
        let (set, own) = (&own.set, own.machines.iter().map(|(machine, _)| &**machine).collect());
        let numbering = Numbering { parents: &self.sets, machines: &self.machines, parent: set, own, name };
        let outcomes = numbering.create(count as usize, |_, name, ordinal| create(name, ordinal)).await?;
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
        match outcomes.into_iter().filter_map(Result::err).min_by_key(Error::is_conflict) {
            Some(error) if error.is_conflict() => Err(error),
            refusal => Ok(Batch { done, refusal }),
        }
    }
}
