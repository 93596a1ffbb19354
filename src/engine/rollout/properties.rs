//! Property test: a rollout holds its bounds and converges, for any order of reconciles, boots, failures and edits.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::set::{self, Member};
use super::sizes::{self, Rollout};
use super::{Allowance, Bounds, Portion, ReplicaState, SetView, Strategy as Update};

const TEMPLATES: usize = 3;

#[derive(Clone, Debug)]
enum Event {
    ReconcileDeployment,
    /// The manager dies after writing the sizes of only these sets.
    ReconcileDeploymentPartly([bool; TEMPLATES]),
    ReconcileSet(usize),
    /// A machine takes its next natural step: it becomes available, moves to the current set once updated, or is gone.
    Proceed(usize, usize),
    Become(usize, usize, ReplicaState),
    /// The user lowers a machine's priority, so that it is removed first.
    Prefer(usize, usize),
    Scale(u32),
    Edit(usize),
    Pause(bool),
    Obstruct(bool),
    ChangeStrategy(Update),
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Set {
    replicas: u32,
    members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq)]
struct World {
    replicas: u32,
    strategy: Update,
    template: usize,
    paused: bool,
    obstructed: bool,
    sets: [Set; TEMPLATES],
}

impl World {
    fn converged(replicas: u32, strategy: Update) -> Self {
        let mut world =
            Self { replicas, strategy, template: 0, paused: false, obstructed: false, sets: Default::default() };
        world.settle();
        world
    }

    fn bounds(&self) -> Bounds {
        self.strategy.bounds(self.replicas)
    }

    fn views(&self) -> [SetView; TEMPLATES] {
        let counts = |set: &Set| set.members.iter().copied().collect();
        self.sets.each_ref().map(|set| SetView { replicas: set.replicas, counts: counts(set) })
    }

    fn count(&self, wanted: impl Fn(ReplicaState) -> bool) -> u32 {
        let members = self.sets.iter().flat_map(|set| &set.members);
        members.filter(|member| wanted(member.state)).count().try_into().unwrap()
    }

    fn plan(&self) -> sizes::Sizes {
        let mut old = self.views().to_vec();
        let current = Some(old.remove(self.template));
        let obstacle = self.obstructed.then_some("the driver is down");
        let Self { replicas, strategy, paused, .. } = *self;
        sizes::plan(&Rollout { replicas, strategy, paused, obstacle, current, old: &old })
    }

    fn reconcile_deployment(&mut self, written: [bool; TEMPLATES]) {
        let plan = self.plan();
        let mut sizes = plan.old;
        sizes.insert(self.template, plan.current.unwrap());
        assert!(sizes.iter().sum::<u32>() <= self.bounds().ceiling, "sizes {sizes:?} pass the ceiling: {self:?}");

        let kept = |sizes: &[u32]| -> u32 {
            self.views().iter().zip(sizes).map(|(set, &size)| set.counts.available.min(size)).sum()
        };
        let before = kept(&self.views().map(|set| set.replicas));
        assert!(kept(&sizes) >= before.min(self.bounds().floor), "sizes {sizes:?} pass the floor: {self:?}");

        for (index, set) in self.sets.iter_mut().enumerate().filter(|(index, _)| written[*index]) {
            set.replicas = sizes[index];
        }
        if written != [true; TEMPLATES] {
            return;
        }

        let available = self.count(|state| state == ReplicaState::Available);
        let mut select = plan.select;
        for (index, set) in self.sets.iter_mut().enumerate() {
            for member in &mut set.members {
                member.arriving = false;
                if select > 0 && index != self.template && member.state == ReplicaState::Available {
                    member.state = ReplicaState::Updating;
                    select -= 1;
                }
            }
        }
        assert!(
            select == 0 && available - plan.select >= available.min(self.bounds().floor),
            "too many selected: {self:?}"
        );
    }

    fn reconcile_set(&mut self, index: usize) {
        let before = self.clone();
        let bounds = self.bounds();
        let mut allowance = Allowance::within(Some(bounds), self.sets[index].replicas, &self.views());
        if self.strategy.closes_old_sets() && index != self.template {
            allowance.create = 0;
        }
        let alone = self.views().iter().filter(|set| !set.is_empty()).count() == 1;
        let set = &mut self.sets[index];
        let plan = set::plan(set.replicas, &set.members, allowance);
        // A plain scale-down obeys the user's choice of machine and spares a machine that is being updated, even if a
        // less useful machine then stays.
        let users_choice = alone
            && set.replicas >= bounds.replicas
            && (plan.remove.iter().any(|&i| set.members[i].priority < 3)
                || set.members.iter().any(|member| member.arriving || member.state == ReplicaState::Updating));
        for &removed in &plan.remove {
            set.members[removed].state = ReplicaState::Going;
        }
        set.members.extend(std::iter::repeat_n(Member::of(ReplicaState::Joining), plan.create as usize));

        assert!(self.count(|_| true) <= before.count(|_| true).max(bounds.ceiling), "over the ceiling: {before:?}");
        let available = |world: &Self| world.count(|state| state == ReplicaState::Available);
        assert!(users_choice || available(self) >= available(&before).min(bounds.floor), "under the floor: {before:?}");
    }

    fn apply(&mut self, event: &Event) {
        match *event {
            Event::ReconcileDeployment => self.reconcile_deployment([true; TEMPLATES]),
            Event::ReconcileDeploymentPartly(written) => self.reconcile_deployment(written),
            Event::ReconcileSet(index) => self.reconcile_set(index),
            Event::Scale(replicas) => self.replicas = replicas,
            Event::Edit(template) => self.template = template,
            Event::Pause(paused) => self.paused = paused,
            Event::Obstruct(obstructed) => self.obstructed = obstructed,
            Event::ChangeStrategy(strategy) => self.strategy = strategy,
            Event::Proceed(set, index) | Event::Become(set, index, _) | Event::Prefer(set, index) => {
                let members = &mut self.sets[set].members;
                let Some(index) = index.checked_rem(members.len()) else { return };
                match (event, members[index].state) {
                    (Event::Proceed(..), ReplicaState::Going) => drop(members.remove(index)),
                    (Event::Proceed(..), ReplicaState::Updating) if set != self.template => {
                        let updated = Member { arriving: true, ..members.remove(index) };
                        self.sets[self.template].members.push(updated);
                    }
                    (_, ReplicaState::Going | ReplicaState::Failed) => {}
                    (Event::Become(.., state), _) => members[index].state = *state,
                    (Event::Prefer(..), _) => members[index].priority = 1,
                    _ => members[index].state = ReplicaState::Available,
                }
            }
        }
    }

    /// Lets everything run until nothing changes. Old machines that are unavailable stay unavailable: they must block
    /// nothing but an in-place update, which has to wait for them.
    fn settle(&mut self) {
        for _ in 0..200 {
            let before = self.clone();
            self.apply(&Event::ReconcileDeployment);
            for set in 0..TEMPLATES {
                self.apply(&Event::ReconcileSet(set));
                for index in (0..self.sets[set].members.len()).rev() {
                    let going = self.sets[set].members[index].state == ReplicaState::Going;
                    if set == self.template || going || self.strategy.is_in_place() {
                        self.apply(&Event::Proceed(set, index));
                    } else if self.strategy == Update::OnDelete {
                        self.apply(&Event::Become(set, index, ReplicaState::Going));
                    }
                }
            }
            if *self == before {
                return;
            }
        }
        panic!("never settles: {self:?}");
    }
}

/// Generates the update strategies of every API.
fn update() -> impl Strategy<Value = Update> {
    let portion = || prop_oneof![(0..4u32).prop_map(Portion::Count), (0..120u32).prop_map(Portion::Percent)];
    prop_oneof![
        6 => (portion(), portion()).prop_map(|(surge, unavailable)| Update::Rolling { surge, unavailable }),
        3 => (portion(), portion())
            .prop_map(|(surge, unavailable)| Update::InPlace { surge, unavailable, manual: false }),
        1 => Just(Update::Recreate),
        1 => Just(Update::OnDelete),
    ]
}

fn event() -> impl Strategy<Value = Event> {
    let machine = || (0..TEMPLATES, 0..16usize);
    let new_state = prop::sample::select(
        &[
            ReplicaState::Unhealthy,
            ReplicaState::Failed,
            ReplicaState::Going,
            ReplicaState::Ready,
            ReplicaState::Preserved,
        ][..],
    );
    prop_oneof![
        10 => Just(Event::ReconcileDeployment),
        3 => any::<[bool; TEMPLATES]>().prop_map(Event::ReconcileDeploymentPartly),
        20 => (0..TEMPLATES).prop_map(Event::ReconcileSet),
        25 => machine().prop_map(|(set, index)| Event::Proceed(set, index)),
        6 => (machine(), new_state).prop_map(|((set, index), state)| Event::Become(set, index, state)),
        2 => machine().prop_map(|(set, index)| Event::Prefer(set, index)),
        2 => (0..12u32).prop_map(Event::Scale),
        4 => (0..TEMPLATES).prop_map(Event::Edit),
        2 => prop::bool::weighted(0.3).prop_map(Event::Pause),
        1 => prop::bool::weighted(0.3).prop_map(Event::Obstruct),
        1 => update().prop_map(Event::ChangeStrategy),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_order_of_events_holds_the_bounds_and_converges(
        replicas in 0..12u32,
        strategy in update(),
        events in prop::collection::vec(event(), 0..120),
    ) {
        let mut world = World::converged(replicas, strategy);
        for event in &events {
            world.apply(event);
        }
        world.paused = false;
        world.obstructed = false;
        world.settle();

        prop_assert_eq!(world.views()[world.template].counts.available, world.replicas);
        prop_assert_eq!(world.count(|_| true), world.replicas);
        prop_assert_eq!(world.plan().wait, None);
    }
}
