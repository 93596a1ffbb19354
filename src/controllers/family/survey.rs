//! Sets and their machines at one moment, as the engine counts them.

use std::sync::Arc;

use engine::count;
use engine::rollout::set::{self, Member, Plan};
use engine::rollout::sizes::{self, Rollout, Sizes};
use engine::rollout::{Allowance, Bounds, SetView, Strategy};
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::{Invalid, Kind};
use machinist::cluster::Stored;

use super::ownership::Parent;
use super::revisions;

pub struct Survey<S: Kind, M: Kind> {
    pub set: Arc<Stored<S>>,
    pub machines: Vec<(Arc<Stored<M>>, Member)>,
    pub view: SetView,
    /// When time alone will next change a machine's standing.
    pub ripens: Option<Timestamp>,
}

impl<S: Parent, M: Kind> Survey<S, M> {
    /// `judge` gives what a machine is worth, and when time alone will change that.
    pub fn of(
        set: Arc<Stored<S>>,
        machines: Vec<Arc<Stored<M>>>,
        judge: impl Fn(&Stored<M>) -> (Member, Option<Timestamp>),
    ) -> Self {
        let mut ripens = None;
        let judged = machines.into_iter().map(|machine| {
            let (member, changes_at) = judge(&machine);
            ripens = ripens.into_iter().chain(changes_at).min();
            (machine, member)
        });
        let machines: Vec<_> = judged.collect();
        let replicas = set.spec.as_ref().ok().filter(|_| !set.deleted).and_then(S::replicas).unwrap_or(0);
        let view = SetView { replicas, census: machines.iter().map(|(_, member)| member.standing).collect() };
        Self { set, machines, view, ripens }
    }

    pub fn members(&self) -> Vec<Member> {
        self.machines.iter().map(|(_, member)| *member).collect()
    }

    /// The plan within its deployment's `bounds`, for a `family` that includes it, and the machines that it dooms.
    pub fn plan<D: Kind>(&self, bounds: Option<Bounds>, family: &[SetView]) -> (Plan, Vec<&Stored<M>>) {
        let allowance = match self.set.parent::<D>() {
            Some(_) => Allowance::within(bounds, self.view.replicas, family),
            None => Allowance::UNBOUNDED,
        };
        let plan = set::plan(self.view.replicas, &self.members(), allowance);
        let doomed = plan.remove.iter().map(|&index| &*self.machines[index].0).collect();
        (plan, doomed)
    }

    /// How many machines have all of these.
    pub fn labelled(&self, labels: &Labels) -> u32 {
        let has_all = |machine: &Stored<M>| labels.iter().all(|(key, value)| machine.labels.get(key) == Some(value));
        count(self.machines.iter().filter(|(machine, _)| has_all(machine)))
    }
}

/// A deployment's sets.
pub struct Family<S: Kind, M: Kind> {
    /// Found by its template, never by its hash or its name, which differ between releases and controllers.
    pub current: Option<Survey<S, M>>,
    /// Oldest revision first.
    pub old: Vec<Survey<S, M>>,
}

impl<S: Parent, M: Kind> Family<S, M> {
    /// The current set is the oldest of those with the lowest `rank`. One that has none cannot be it.
    pub fn of<R: Ord>(mut old: Vec<Survey<S, M>>, rank: impl Fn(&Stored<S>, &S::Spec) -> Option<R>) -> Self {
        old.sort_by_key(|survey| survey.set.created);
        let ranked = old.iter().enumerate().filter(|(_, survey)| !survey.set.deleted);
        let ranked =
            ranked.filter_map(|(index, Survey { set, .. })| Some((rank(set, set.spec.as_ref().ok()?)?, index)));
        let current = ranked.min().map(|(_, index)| old.remove(index));
        old.sort_by_key(|survey| revisions::of(&survey.set));
        Self { current, old }
    }

    pub fn all(&self) -> impl Iterator<Item = &Survey<S, M>> {
        self.current.iter().chain(&self.old)
    }

    pub fn old_views(&self) -> Vec<SetView> {
        self.old.iter().map(|survey| survey.view).collect()
    }

    pub fn sum(&self, count: impl Fn(&SetView) -> u32) -> u32 {
        self.all().map(|survey| count(&survey.view)).fold(0, u32::saturating_add)
    }

    pub fn sizes(&self, replicas: u32, strategy: Strategy, paused: bool, obstacle: Option<&str>) -> Sizes {
        let (current, old) = (self.current.as_ref().map(|current| current.view), &self.old_views());
        sizes::plan(&Rollout { replicas, strategy, paused, obstacle, current, old })
    }

    /// An unreadable set with machines may be the current one, so anything done without it could double them.
    pub fn ensure_readable(&self) -> Result<(), Invalid> {
        self.all().filter(|survey| survey.view.census.total > 0).try_for_each(|Survey { set, .. }| {
            set.spec
                .as_ref()
                .map(drop)
                .map_err(|invalid| Invalid::new(format!("MachineSet {}", set.name()), invalid.to_string()))
        })
    }
}
