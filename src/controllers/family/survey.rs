//! Sets and their machines at one moment, as the engine counts them.

use std::sync::Arc;

use engine::Reason;
use engine::count;
use engine::keep::Removal;
use engine::rollout::set::{self, Kept, Member, Plan};
use engine::rollout::sizes::{self, Rollout, Sizes};
use engine::rollout::{Allowance, Bounds, ReplicaState, SetView, Strategy};
use jiff::Timestamp;
use machinist::api::labels::Labels;
use machinist::api::removal::VOLUME_PINS;
use machinist::api::{Invalid, Kind};
use machinist::cluster::Stored;

use super::ownership::Parent;
use super::revisions;
use crate::controllers::{MachineKind, Occupancy};

/// Finds what is on a machine's node.
pub type Occupancies<'a, M> = &'a dyn Fn(&Stored<M>) -> Option<Occupancy>;

pub struct Survey<S: Kind, M: Kind> {
    pub set: Arc<Stored<S>>,
    pub machines: Vec<(Arc<Stored<M>>, Member)>,
    pub view: SetView,
    /// When time alone will next change a machine's standing.
    pub ripens: Option<Timestamp>,
}

impl<S: Parent, M: MachineKind> Survey<S, M> {
    /// `judge` gives what a machine is worth, and when time alone will change that.
    ///
    /// Of what keeps a node, only local volumes are looked at. Its pods matter only to a set that shrinks.
    pub fn of(
        set: Arc<Stored<S>>,
        machines: Vec<Arc<Stored<M>>>,
        judge: impl Fn(&Stored<M>) -> (Member, Option<Timestamp>),
        occupancy: Occupancies<M>,
    ) -> Self {
        let mut ripens = None;
        let judged = machines.into_iter().map(|machine| {
            let (mut member, changes_at) = judge(&machine);
            ripens = ripens.into_iter().chain(changes_at).min();
            if machine.deleted && M::record(&machine).held_for == Some(Reason::LocalVolume.as_str()) {
                member.state = ReplicaState::SetAside;
            }
            let kept = match occupancy(&machine) {
                Some(occupancy) => Kept::by(occupancy.kept_volume(Removal::Replacement).as_slice()),
                // Its cluster cannot be seen, so what was last known of it stands.
                None if machine.annotation(VOLUME_PINS).is_some() => Kept::ByLocalVolume,
                None => Kept::No,
            };
            (machine, member.kept(kept))
        });
        let machines: Vec<_> = judged.collect();
        let replicas = set.spec.as_ref().ok().filter(|_| !set.deleted).and_then(S::replicas).unwrap_or(0);
        let view = SetView { replicas, counts: machines.iter().map(|(_, member)| *member).collect() };
        Self { set, machines, view, ripens }
    }

    /// A drain that waits for a person holds up its own rollout, and is set aside once the `deployment` begins another.
    #[must_use]
    pub fn without_stuck_drains<D: Parent>(
        mut self,
        deployment: Option<&Stored<D>>,
        occupancy: Occupancies<M>,
    ) -> Self {
        if deployment.is_none_or(|deployment| revisions::of(deployment).saturating_sub(revisions::of(&self.set)) < 2) {
            return self;
        }
        for (machine, member) in self.machines.iter_mut().filter(|(machine, _)| machine.deleted) {
            let blockers = occupancy(machine).map(|occupancy| occupancy.blockers(Removal::Replacement));
            if blockers.iter().flatten().any(|blocker| !blocker.ends_by_itself()) {
                member.state = ReplicaState::SetAside;
            }
        }
        self.view.counts = self.members().into_iter().collect();
        self
    }
}

impl<S: Parent, M: Kind> Survey<S, M> {
    /// Completes what keeps each machine from this `removal`, which takes a look at every pod.
    pub fn weigh_pods(&mut self, occupancy: Occupancies<M>, removal: Removal) {
        for (machine, member) in &mut self.machines {
            member.kept = occupancy(machine).map_or(member.kept, |occupancy| Kept::by(&occupancy.blockers(removal)));
        }
        self.view.counts = self.machines.iter().map(|(_, member)| *member).collect();
    }

    pub fn members(&self) -> Vec<Member> {
        self.machines.iter().map(|(_, member)| *member).collect()
    }

    /// The plan within its deployment's `bounds`, for a `family` that includes it.
    pub fn plan<D: Kind>(&mut self, bounds: Option<Bounds>, family: &[SetView], occupancy: Occupancies<M>) -> Plan {
        if self.view.counts.staying() > self.view.replicas {
            self.weigh_pods(occupancy, Removal::Replacement);
        }
        let allowance = match self.set.parent::<D>() {
            Some(_) => Allowance::within(bounds, self.view.replicas, family),
            None => Allowance::UNBOUNDED,
        };
        set::plan(self.view.replicas, &self.members(), allowance)
    }

    /// The machines that a plan names.
    pub fn named(&self, indexes: &[usize]) -> impl Iterator<Item = Arc<Stored<M>>> {
        indexes.iter().map(|&index| self.machines[index].0.clone())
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

    /// Where several old sets could shrink, their pods decide which does so first.
    #[must_use]
    pub fn weighed(mut self, occupancy: Occupancies<M>) -> Self {
        if self.old.iter().filter(|old| old.view.counts.available > 0).count() > 1 {
            self.old.iter_mut().for_each(|old| old.weigh_pods(occupancy, Removal::Replacement));
        }
        self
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
        self.all().filter(|survey| survey.view.counts.total > 0).try_for_each(|Survey { set, .. }| {
            set.spec
                .as_ref()
                .map(drop)
                .map_err(|invalid| Invalid::new(format!("MachineSet {}", set.name()), invalid.to_string()))
        })
    }
}
