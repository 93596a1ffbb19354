//! What a deployment writes on its sets: their revisions and sizes. And deleting the oldest.

use std::collections::BTreeMap;

use engine::rollout::sizes::{Sizes, Wait};
use engine::rollout::{Bounds, history};
use machinist::cluster::{Error, Indexed, Stored};

use super::ownership::Parent;
use super::{Families, Family, Survey};

/// How many of its former numbers a set remembers.
const FORMER_REVISIONS: usize = 100;

pub type Annotations = BTreeMap<String, String>;

/// An API's annotations.
pub struct Keys {
    pub revision: &'static str,
    pub history: &'static str,
    pub desired: &'static str,
    pub max: &'static str,
}

/// A set, the size that it is to have, and whether it is the current one.
type Resizing<'a, S, M> = (&'a Survey<S, M>, u32, bool);

pub fn of<P: Parent>(object: &Stored<P>) -> u64 {
    object.parsed_annotation(P::KEYS.revision).unwrap_or(0)
}

pub fn note_bounds<S: Parent>(annotations: &mut Annotations, bounds: Bounds) {
    annotations.insert(S::KEYS.desired.into(), bounds.replicas.to_string());
    annotations.insert(S::KEYS.max.into(), bounds.ceiling.to_string());
}

impl<S: Parent, M: Indexed> Family<S, M> {
    /// Makes the current set's `annotations` give it the newest revision.
    pub fn renumber(&self, annotations: &mut Annotations) {
        let own = annotations.get(S::KEYS.revision).and_then(|text| text.parse().ok());
        let revision = history::current_revision(own, self.old.iter().map(|old| of(&old.set)));
        annotations.insert(S::KEYS.revision.into(), revision.to_string());
        if let Some(former) = own.filter(|&own| own != revision) {
            let listed = annotations.get(S::KEYS.history).into_iter().flat_map(|list| list.split(','));
            let list: Vec<String> = listed.map(Into::into).chain([former.to_string()]).collect();
            annotations.insert(S::KEYS.history.into(), list[list.len().saturating_sub(FORMER_REVISIONS)..].join(","));
        }
    }

    /// The current set's revision, unless the deployment shows it already.
    pub fn new_revision<D: Parent>(&self, deployment: &Stored<D>) -> Option<&str> {
        let revision = self.current.as_ref()?.set.annotation(S::KEYS.revision);
        revision.filter(|&revision| deployment.annotation(D::KEYS.revision) != Some(revision))
    }
}

impl<D: Parent, S: Parent, M: Indexed> Families<D, S, M> {
    /// The old sets come first: they shrink, and so make the room that the current one grows into.
    pub async fn resizings<'a>(
        &self,
        deployment: &Stored<D>,
        family: &'a Family<S, M>,
        sizes: &Sizes,
    ) -> Result<Vec<Resizing<'a, S, M>>, Error> {
        let old = family.old.iter().zip(&sizes.old).map(|(survey, &size)| (survey, size, false));
        let current = family.current.iter().zip(sizes.current).map(|(survey, size)| (survey, size, true));
        let resizings: Vec<_> = old.chain(current).filter(|(survey, ..)| !survey.set.deleted).collect();
        if resizings.iter().any(|(survey, size, _)| *size < survey.view.replicas) {
            self.deployments.confirm(deployment).await?;
        }
        Ok(resizings)
    }

    pub fn announce_size(&self, deployment: &Stored<D>, reason: &str, set: &str, from: u32, to: u32) {
        if from != to {
            let message = format!("Scaled {} machine set {set} to {to}", if to > from { "up" } else { "down" });
            self.events.normal(deployment, reason, &message);
        }
    }

    /// Only once a rollout is complete or paused. The `family` is asked for only then.
    pub async fn prune_history(
        &self,
        limit: Option<u32>,
        sizes: &Sizes,
        family: impl FnOnce() -> Family<S, M>,
    ) -> Result<(), Error> {
        if limit.is_none() || !matches!(sizes.wait, None | Some(Wait::Paused)) {
            return Ok(());
        }
        let family = family();
        for index in history::expired(&family.old_views(), limit) {
            let set = &family.old[index].set;
            if !set.deleted {
                self.sets.delete(set).await?;
            }
        }
        Ok(())
    }
}
