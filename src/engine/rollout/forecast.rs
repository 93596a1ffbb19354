//! Forecasts a deployment's rollout by simulating it with the manager's own decisions.
//!
//! The simulation assumes that every new machine comes up and every drain ends, each in the same time.

use super::set::{self, Member};
use super::sizes::{self, Rollout, Wait};
use super::{Allowance, ReplicaState, SetView, Strategy};

/// The largest deployment that is forecast. Simulating a larger one, a machine at a time, would take minutes.
pub const MAX_FORECAST_REPLICAS: u32 = 10_000;

#[derive(Clone, Debug, Default)]
pub struct Set {
    pub replicas: u32,
    pub members: Vec<Member>,
}

#[derive(Clone, Debug)]
pub struct Pool<'a> {
    pub replicas: u32,
    pub strategy: Strategy,
    pub paused: bool,
    /// Why no machine can be created now. While it is set, no new machine comes up.
    pub obstacle: Option<&'a str>,
    /// The old sets, oldest first, followed by the current set if `has_current` is true.
    pub sets: Vec<Set>,
    pub has_current: bool,
}

/// Identifies a machine of the input: the index of its set, and its index among that set's members.
pub type Origin = (usize, usize);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Forecast {
    /// How many machines each set creates. If the rollout creates a new set, that set has an extra entry at the end.
    pub made: Vec<u32>,
    /// The machines that are removed, in the order of their removal.
    pub removed: Vec<Origin>,
    /// The machines that would be removed in the end, if they had no local volumes.
    pub withheld: Vec<Origin>,
    pub updated: Vec<Origin>,
    /// How often the rollout waits for new or updated machines.
    pub waves: u32,
    /// The most machines that exist at any time.
    pub peak: u32,
    /// The fewest machines that are available at any time.
    pub lowest: u32,
    /// What the rollout would still be waiting for at the end.
    pub wait: Option<Wait>,
}

struct Simulation<'a> {
    pool: Pool<'a>,
    /// The origin of each member, indexed like the sets and their members. A machine that the simulation created has
    /// none.
    origins: Vec<Vec<Option<Origin>>>,
    forecast: Forecast,
}

impl Pool<'_> {
    fn views(&self) -> Vec<SetView> {
        let view = |set: &Set| SetView { replicas: set.replicas, counts: set.members.iter().copied().collect() };
        self.sets.iter().map(view).collect()
    }

    fn old_set_count(&self) -> usize {
        self.sets.len() - usize::from(self.has_current)
    }

    /// Returns the sizes that the deployment's next reconcile would give its sets.
    pub fn sizes(&self) -> sizes::Sizes {
        let Self { replicas, strategy, paused, obstacle, .. } = *self;
        let views = self.views();
        let (old, current) = views.split_at(self.old_set_count());
        sizes::plan(&Rollout { replicas, strategy, paused, obstacle, current: current.first().copied(), old })
    }

    pub fn forecast(self) -> Forecast {
        let origins = |(set, own): (usize, &Set)| (0..own.members.len()).map(|member| Some((set, member))).collect();
        let origins: Vec<Vec<_>> = self.sets.iter().enumerate().map(origins).collect();
        // This bound on the steps is far more than any rollout takes.
        let mut steps = 100 + 8 * (self.replicas as usize + origins.iter().map(Vec::len).sum::<usize>());
        let forecast = Forecast { made: vec![0; self.sets.len()], lowest: u32::MAX, ..Forecast::default() };
        let mut simulation = Simulation { pool: self, origins, forecast };
        while steps > 0 && (simulation.reconcile() || simulation.advance_time()) {
            steps -= 1;
        }
        simulation.forecast
    }
}

impl Simulation<'_> {
    /// Reconciles the deployment and each set once. Returns whether anything changed.
    fn reconcile(&mut self) -> bool {
        let sizes = self.pool.sizes();
        let pool = &mut self.pool;
        if sizes.current.is_some() && !pool.has_current {
            pool.has_current = true;
            pool.sets.push(Set::default());
            self.origins.push(Vec::new());
            self.forecast.made.push(0);
        }
        let old = pool.old_set_count();
        let mut changed = sizes.select > 0;
        for (set, &size) in pool.sets.iter_mut().zip(sizes.old.iter().chain(&sizes.current)) {
            changed |= set.replicas != size;
            set.replicas = size;
        }
        let available = pool.sets[..old]
            .iter_mut()
            .flat_map(|set| &mut set.members)
            .filter(|each| each.state == ReplicaState::Available);
        for member in available.take(sizes.select as usize) {
            member.state = ReplicaState::Updating;
        }
        self.forecast.wait = sizes.wait;

        let bounds = pool.strategy.bounds(pool.replicas);
        let mut views = pool.views();
        self.forecast.withheld.clear();
        for (index, (set, origins)) in pool.sets.iter_mut().zip(&mut self.origins).enumerate() {
            let plan = set::plan(set.replicas, &set.members, Allowance::within(Some(bounds), set.replicas, &views));
            let is_closed = index < old && pool.has_current && pool.strategy.closes_old_sets();
            let create = if is_closed { 0 } else { plan.create };
            self.forecast.withheld.extend(plan.withheld.iter().filter_map(|&member| origins[member]));
            for &member in &plan.remove {
                set.members[member].state = ReplicaState::Going;
                match origins[member] {
                    Some(origin) => self.forecast.removed.push(origin),
                    None => self.forecast.made[index] = self.forecast.made[index].saturating_sub(1),
                }
            }
            set.members.extend((0..create).map(|_| Member { order: i64::MAX, ..Member::of(ReplicaState::New) }));
            origins.resize(set.members.len(), None);
            self.forecast.made[index] += create;
            if create > 0 || !plan.remove.is_empty() {
                changed = true;
                views[index].counts = set.members.iter().copied().collect();
            }
        }
        self.forecast.peak = self.forecast.peak.max(SetView::sum(&views, |set| set.counts.total));
        self.forecast.lowest = self.forecast.lowest.min(SetView::sum(&views, |set| set.counts.available));
        changed
    }

    /// Finishes every boot, update and drain that is under way. Returns whether there was any.
    fn advance_time(&mut self) -> bool {
        let old = self.pool.old_set_count();
        let boots = self.pool.obstacle.is_none();
        let mut arrivals = Vec::new();
        let mut any_became_available = false;
        let mut any_terminated = false;
        for (index, (set, origins)) in self.pool.sets.iter_mut().zip(&mut self.origins).enumerate() {
            let mut staying = Vec::new();
            let mut staying_origins = Vec::new();
            for (mut member, origin) in set.members.drain(..).zip(origins.drain(..)) {
                let before = member.state;
                if matches!(before, ReplicaState::Ready | ReplicaState::Updating)
                    || (boots && matches!(before, ReplicaState::New | ReplicaState::Erroring | ReplicaState::Joining))
                {
                    member.state = ReplicaState::Available;
                    any_became_available = true;
                }
                match before {
                    ReplicaState::Going => any_terminated = true,
                    ReplicaState::Updating if index < old && self.pool.has_current => arrivals.push((member, origin)),
                    _ => {
                        staying.push(Member { arriving: false, ..member });
                        staying_origins.push(origin);
                    }
                }
            }
            set.members = staying;
            *origins = staying_origins;
        }
        for (member, origin) in arrivals {
            self.forecast.updated.extend(origin);
            self.pool.sets[old].members.push(member);
            self.origins[old].push(origin);
        }
        self.forecast.waves += u32::from(any_became_available);
        any_became_available || any_terminated
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rollout::Portion::{Count, Percent};

    fn pool(replicas: u32, strategy: Strategy, old: u32) -> Pool<'static> {
        let sets = vec![Set { replicas: old, members: vec![Member::of(ReplicaState::Available); old as usize] }];
        Pool { replicas, strategy, paused: false, obstacle: None, sets, has_current: false }
    }

    #[test]
    fn a_rollout_is_simulated_to_its_end() {
        let rolling = |surge, unavailable| Strategy::Rolling { surge, unavailable: Count(unavailable) };
        let in_place = |surge| Strategy::InPlace { surge: Count(surge), unavailable: Count(2), manual: false };
        let usual = rolling(Count(1), 0);
        // The expected numbers are: made, removed, updated, waves, peak, lowest.
        for (pool, expected, wait) in [
            (pool(10, usual, 10), [10, 10, 0, 10, 11, 10], None),
            (pool(1000, rolling(Percent(10), 0), 1000), [1000, 1000, 0, 10, 1100, 1000], None),
            (pool(6, rolling(Count(0), 2), 6), [6, 6, 0, 3, 6, 4], None),
            (pool(4, Strategy::Recreate, 6), [4, 6, 0, 1, 6, 0], None),
            (pool(6, in_place(0), 6), [0, 0, 6, 3, 6, 4], None),
            (pool(6, in_place(1), 6), [1, 1, 5, 2, 7, 4], None),
            (pool(3, Strategy::OnDelete, 3), [0, 0, 0, 0, 3, 3], Some(Wait::Deletions(3))),
            (Pool { has_current: true, ..pool(250, usual, 3) }, [247, 0, 0, 1, 250, 3], None),
            (Pool { has_current: true, ..pool(1, usual, 3) }, [0, 2, 0, 0, 3, 1], None),
            (Pool { paused: true, ..pool(4, usual, 3) }, [1, 0, 0, 1, 4, 3], Some(Wait::Paused)),
            (Pool { obstacle: Some("no"), ..pool(3, usual, 3) }, [1, 0, 0, 0, 4, 3], Some(Wait::Obstacle("no".into()))),
        ] {
            let strategy = pool.strategy;
            let Forecast { made, removed, updated, waves, peak, lowest, wait: found, .. } = pool.forecast();
            let removed = crate::count(removed.iter());
            let updated = crate::count(updated.iter());
            assert_eq!(
                ([made.iter().sum(), removed, updated, waves, peak, lowest], found),
                (expected, wait),
                "{strategy:?}"
            );
        }
    }
}
