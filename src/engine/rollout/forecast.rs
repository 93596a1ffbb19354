//! What a deployment's rollout would come to, found by playing it with the manager's own decisions.
//!
//! Every new machine comes up and every drain ends, each in the same time.

use super::set::{self, Member};
use super::sizes::{self, Rollout, Wait};
use super::{Allowance, ReplicaState, SetView, Strategy};

/// Playing a larger one, a machine at a time, would take minutes.
pub const MOST_REPLICAS: u32 = 10_000;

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
    /// While there is one, no new machine comes up.
    pub obstacle: Option<&'a str>,
    /// Oldest first, and then the current one if it `has_current`.
    pub sets: Vec<Set>,
    pub has_current: bool,
}

/// A set, and one of its members, as they were given.
pub type Origin = (usize, usize);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Forecast {
    /// How many each set makes. There is one more than was given if a new set is made.
    pub made: Vec<u32>,
    /// In the order in which they go.
    pub removed: Vec<Origin>,
    /// Those that would go in the end, but for their local volumes.
    pub withheld: Vec<Origin>,
    pub updated: Vec<Origin>,
    /// How often it waits for new or updated machines.
    pub waves: u32,
    pub peak: u32,
    pub lowest: u32,
    /// What it would be left waiting for.
    pub wait: Option<Wait>,
}

struct Play<'a> {
    pool: Pool<'a>,
    /// Beside each set's members. A machine that the play has made has none.
    origins: Vec<Vec<Option<Origin>>>,
    forecast: Forecast,
}

impl Pool<'_> {
    fn views(&self) -> Vec<SetView> {
        let view = |set: &Set| SetView { replicas: set.replicas, counts: set.members.iter().copied().collect() };
        self.sets.iter().map(view).collect()
    }

    fn old(&self) -> usize {
        self.sets.len() - usize::from(self.has_current)
    }

    /// The next step.
    pub fn sizes(&self) -> sizes::Sizes {
        let Self { replicas, strategy, paused, obstacle, .. } = *self;
        let views = self.views();
        let (old, current) = views.split_at(self.old());
        sizes::plan(&Rollout { replicas, strategy, paused, obstacle, current: current.first().copied(), old })
    }

    pub fn forecast(self) -> Forecast {
        let origins = |(set, own): (usize, &Set)| (0..own.members.len()).map(|member| Some((set, member))).collect();
        let origins: Vec<Vec<_>> = self.sets.iter().enumerate().map(origins).collect();
        // Far more than any rollout takes.
        let mut steps = 100 + 8 * (self.replicas as usize + origins.iter().map(Vec::len).sum::<usize>());
        let forecast = Forecast { made: vec![0; self.sets.len()], lowest: u32::MAX, ..Forecast::default() };
        let mut play = Play { pool: self, origins, forecast };
        while steps > 0 && (play.act() || play.let_time_pass()) {
            steps -= 1;
        }
        play.forecast
    }
}

impl Play<'_> {
    /// One pass of the deployment and of each set. Returns whether anything changed.
    fn act(&mut self) -> bool {
        let (sizes, pool) = (self.pool.sizes(), &mut self.pool);
        if sizes.current.is_some() && !std::mem::replace(&mut pool.has_current, true) {
            pool.sets.push(Set::default());
            self.origins.push(Vec::new());
            self.forecast.made.push(0);
        }
        let (old, mut changed) = (pool.old(), sizes.select > 0);
        for (set, &size) in pool.sets.iter_mut().zip(sizes.old.iter().chain(&sizes.current)) {
            changed |= std::mem::replace(&mut set.replicas, size) != size;
        }
        let available = pool.sets[..old]
            .iter_mut()
            .flat_map(|set| &mut set.members)
            .filter(|each| each.state == ReplicaState::Available);
        available.take(sizes.select as usize).for_each(|member| member.state = ReplicaState::Updating);
        self.forecast.wait = sizes.wait;

        let (bounds, mut views) = (pool.strategy.bounds(pool.replicas), pool.views());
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

    /// Returns whether anything was under way.
    fn let_time_pass(&mut self) -> bool {
        let (old, boots) = (self.pool.old(), self.pool.obstacle.is_none());
        let (mut arrivals, mut has_come, mut has_gone) = (Vec::new(), false, false);
        for (index, (set, origins)) in self.pool.sets.iter_mut().zip(&mut self.origins).enumerate() {
            let mut kept = (Vec::new(), Vec::new());
            for (mut member, origin) in set.members.drain(..).zip(origins.drain(..)) {
                let before = member.state;
                if matches!(before, ReplicaState::Ready | ReplicaState::Updating)
                    || (boots && matches!(before, ReplicaState::New | ReplicaState::Erroring | ReplicaState::Joining))
                {
                    (member.state, has_come) = (ReplicaState::Available, true);
                }
                match before {
                    ReplicaState::Going => has_gone = true,
                    ReplicaState::Updating if index < old && self.pool.has_current => arrivals.push((member, origin)),
                    _ => kept.extend([(Member { arriving: false, ..member }, origin)]),
                }
            }
            (set.members, *origins) = kept;
        }
        for (member, origin) in arrivals {
            self.forecast.updated.extend(origin);
            self.pool.sets[old].members.push(member);
            self.origins[old].push(origin);
        }
        self.forecast.waves += u32::from(has_come);
        has_come || has_gone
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
    fn a_rollout_is_played_to_its_end() {
        let rolling = |surge, unavailable| Strategy::Rolling { surge, unavailable: Count(unavailable) };
        let in_place = |surge| Strategy::InPlace { surge: Count(surge), unavailable: Count(2), manual: false };
        let usual = rolling(Count(1), 0);
        // Made, removed, updated, waves, peak, lowest.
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
            let [removed, updated] = [removed, updated].map(|machines| u32::try_from(machines.len()).unwrap());
            assert_eq!(
                ([made.iter().sum(), removed, updated, waves, peak, lowest], found),
                (expected, wait),
                "{strategy:?}"
            );
        }
    }
}
