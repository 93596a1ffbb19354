//! Model checking: every interleaving of a small fleet's events, decided by the real engine.

mod fleet;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use parking_lot::Mutex;
use petgraph::algo::kosaraju_scc;
use petgraph::graphmap::DiGraphMap;
use stateright::{Checker, HasDiscoveries, Model, Property};

use self::fleet::{Event, Fleet, Rules, Violation};
use super::lifecycle::{self, MachineView, Note, Stage, Step};
use super::rollout::{Allowance, Portion, Strategy};

const WRITES_END: &str = "its writes come to an end";

struct Deployment {
    rules: Rules,
    start: Fleet,
    hasher: RandomState,
    /// The hashes of the states that are known to converge.
    converging: Mutex<HashSet<u64>>,
    /// The graph of ordinary events between the states' hashes. An edge holds its event only if the event writes.
    transitions: Mutex<DiGraphMap<u64, Option<Event>>>,
}

impl Deployment {
    fn new(rules: Rules, replicas: u32, edits: u8) -> Self {
        Self {
            rules,
            start: Fleet::converged(replicas, edits),
            hasher: RandomState::new(),
            converging: Mutex::default(),
            transitions: Mutex::default(),
        }
    }

    /// Whether some order of events brings `fleet` to its spec, with nothing left to do.
    fn converges(&self, fleet: &Fleet) -> bool {
        let mut fleet = fleet.clone();
        let mut visited = HashSet::new();
        while !self.converging.lock().contains(&self.hasher.hash_one(&fleet)) {
            if !visited.insert(self.hasher.hash_one(&fleet)) {
                return false;
            }
            let next = fleet.ordinary_events().find_map(|event| fleet.after(event, &self.rules));
            match next {
                Some(next) => fleet = next,
                None if fleet.matches_spec() => break,
                None => return false,
            }
        }
        self.converging.lock().extend(visited);
        true
    }

    /// Returns the writes that some order of events repeats for ever, although nothing goes wrong. If there are none
    /// and every state converges, then every fair order converges. stateright's own `eventually` does not see cycles.
    fn endless_writes(&self) -> Vec<Event> {
        let transitions = self.transitions.lock();
        let cycles = kosaraju_scc(&*transitions).into_iter().enumerate();
        let cycle_of: HashMap<_, _> =
            cycles.flat_map(|(cycle, states)| states.into_iter().map(move |state| (state, cycle))).collect();
        transitions
            .all_edges()
            .filter(|(from, to, _)| cycle_of[from] == cycle_of[to])
            .filter_map(|(.., write)| *write)
            .collect()
    }

    /// Runs the checker. Returns the properties that do not hold, each with the events that show it.
    fn check(self, until: HasDiscoveries) -> BTreeMap<&'static str, Vec<Event>> {
        let checker = self.checker().finish_when(until).spawn_bfs().join();
        println!("{} states", checker.unique_state_count());
        let mut broken: BTreeMap<_, _> =
            checker.discoveries().into_iter().map(|(property, path)| (property, path.into_actions())).collect();
        let endless = checker.model().endless_writes();
        if !endless.is_empty() {
            broken.insert(WRITES_END, endless);
        }
        broken
    }
}

impl Model for Deployment {
    type State = Fleet;
    type Action = Event;

    fn init_states(&self) -> Vec<Fleet> {
        vec![self.start.clone()]
    }

    fn actions(&self, fleet: &Fleet, events: &mut Vec<Event>) {
        events.extend(fleet.ordinary_events().chain(fleet.edits_and_failures()));
    }

    fn next_state(&self, fleet: &Fleet, event: Event) -> Option<Fleet> {
        let next = fleet.after(event, &self.rules)?;
        if !event.is_edit_or_failure() {
            let from = self.hasher.hash_one(fleet);
            let to = self.hasher.hash_one(&next);
            self.transitions.lock().add_edge(from, to, (fleet.stored() != next.stored()).then_some(event));
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("the ceiling holds", |_, fleet: &Fleet| fleet.violation != Some(Violation::Ceiling)),
            Property::always("the floor holds", |_, fleet: &Fleet| fleet.violation != Some(Violation::Floor)),
            Property::always("no VM is leaked", |_, fleet: &Fleet| fleet.violation != Some(Violation::LeakedVm)),
            Property::always("no VM is doubled", |_, fleet: &Fleet| fleet.violation != Some(Violation::DuplicateVm)),
            Property::always("it converges and stays", Self::converges),
        ]
    }
}

fn rolling(surge: u32, unavailable: u32) -> Rules {
    let strategy = Strategy::Rolling { surge: Portion::Count(surge), unavailable: Portion::Count(unavailable) };
    Rules {
        strategy,
        max_surge: surge as usize,
        max_unavailable: unavailable as usize,
        allowance: Allowance::within,
        step: lifecycle::next,
    }
}

#[test]
fn in_every_interleaving_the_bounds_hold_and_each_machine_has_one_vm() {
    let recreate = Rules { strategy: Strategy::Recreate, max_unavailable: usize::MAX, ..rolling(0, 0) };
    for (rules, replicas, edits) in
        [(rolling(1, 0), 2, 2), (rolling(0, 1), 2, 2), (rolling(1, 1), 3, 1), (recreate, 2, 2)]
    {
        let broken = Deployment::new(rules, replicas, edits).check(HasDiscoveries::AnyFailures);
        assert!(broken.is_empty(), "{:?} of {replicas}: {broken:?}", rules.strategy);
    }
}

#[test]
fn the_checker_catches_a_rule_that_is_broken_on_purpose() {
    let skips_vm_lookup = |machine: &_, now| match lifecycle::next(machine, now) {
        Step::ObserveVm if machine.deleted && !machine.has_provider_id => Step::RemoveFinalizer,
        step => step,
    };
    let never_fails = |machine: &_, now| match lifecycle::next(machine, now) {
        Step::Enter(Stage::Failed, _) => Step::Idle,
        step => step,
    };
    let creates_again = |machine: &_, now| match lifecycle::next(machine, now) {
        Step::Enter(Stage::Failed, _) => Step::Create,
        step => step,
    };
    let ignores_ceiling =
        |bounds, size, sets: &_| Allowance { create: u32::MAX, ..Allowance::within(bounds, size, sets) };
    let ignores_floor =
        |bounds, size, sets: &_| Allowance { remove_available: u32::MAX, ..Allowance::within(bounds, size, sets) };
    for (rules, property) in [
        (Rules { allowance: ignores_ceiling, ..rolling(1, 0) }, "the ceiling holds"),
        (Rules { allowance: ignores_floor, ..rolling(1, 0) }, "the floor holds"),
        (Rules { step: creates_again, ..rolling(1, 0) }, "no VM is doubled"),
        (Rules { step: skips_vm_lookup, ..rolling(1, 0) }, "no VM is leaked"),
        (Rules { step: never_fails, ..rolling(1, 0) }, "it converges and stays"),
    ] {
        let broken = Deployment::new(rules, 1, 2).check(HasDiscoveries::AnyOf([property].into()));
        assert!(broken.contains_key(property), "not {property:?} but {broken:?}");
    }
}

#[test]
fn the_checker_catches_a_flap_that_only_some_orders_of_events_show() {
    let flapping = |machine: &MachineView, now| match lifecycle::next(machine, now) {
        Step::SyncNode(Some(_)) => Step::Enter(Stage::Creating, Note::Creating),
        step => step,
    };
    let broken = Deployment::new(Rules { step: flapping, ..rolling(1, 0) }, 1, 1).check(HasDiscoveries::AnyFailures);
    assert_eq!(broken.into_keys().collect::<Vec<_>>(), [WRITES_END]);
}
