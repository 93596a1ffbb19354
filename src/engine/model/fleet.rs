//! A deployment with two templates, as the API server, the cloud and the manager's memory hold it.
//!
//! Each event makes at most one write. The model spells out what the controllers add to the engine: the reconciles of a
//! deployment and its sets never overlap, a reconcile sees its own writes, a scale-down reads the deployment live, and
//! a delete has the version that it saw as a precondition.

use std::time::Duration;

use jiff::Timestamp;

use crate::Reason;
use crate::lifecycle::{DeletionGuard, Health, MachineView, NodeView, Progress, Stage, Step, Trouble, VmView};
use crate::rollout::set::{self, Member};
use crate::rollout::sizes::{self, Rollout};
use crate::rollout::{Allowance, Bounds, ReplicaState, SetView, Strategy};
use crate::time::at;

const TIMEOUT: Duration = Duration::from_secs(60);
const NOW: i64 = 100;

/// The strategy and the engine functions under test. The functions are fields so that a test can swap in a broken one.
#[derive(Clone, Copy)]
pub struct Rules {
    pub strategy: Strategy,
    /// How many machines the deployment may have above its replicas.
    pub max_surge: usize,
    /// How far the number of available machines may fall below the replicas.
    pub max_unavailable: usize,
    pub allowance: fn(Option<Bounds>, u32, &[SetView]) -> Allowance,
    pub step: fn(&MachineView, Timestamp) -> Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    replicas: u32,
    template: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Vm {
    #[default]
    None,
    Booting,
    /// The VM exists, but its Node never joins.
    NeverJoins,
    Up,
    Destroyed,
}

/// The driver's answer in the current reconcile of a machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Answer {
    #[default]
    None,
    Lost,
    Absent,
    Present,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(clippy::struct_excessive_bools, reason = "each is a fact of its own")]
struct Machine {
    set: usize,
    stage: Stage,
    deleted: bool,
    recorded: bool,
    vm: Vm,
    /// The manager's cache shows the Node. This field and the two below exist only in the manager's memory.
    node_seen: bool,
    answer: Answer,
    to_delete: bool,
}

/// An invariant that an event has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Violation {
    Ceiling,
    Floor,
    LeakedVm,
    DuplicateVm,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fleet {
    spec: Spec,
    sizes: [u32; 2],
    /// The machines are kept sorted, so that states which differ only in machine names are equal.
    machines: Vec<Machine>,
    /// The manager's copy of the spec, by which the bounds are judged.
    seen: Spec,
    /// The resizes that the current reconcile has yet to write. Its pending deletes are in `Machine::to_delete`.
    resizes: [Option<u32>; 2],
    /// How many machines the current reconcile has yet to create in each set.
    creates: [u32; 2],
    edits_left: u8,
    boot_failures_left: u8,
    pub violation: Option<Violation>,
}

/// One step of the model. A `usize` is the index of the set or the machine that the event concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    WatchSpec,
    WatchNode(usize),
    Boot(usize),
    Step(usize),
    PlanSizes,
    Resize(usize),
    PlanSet(usize),
    Delete(usize),
    Create(usize),
    Edit(Spec),
    FailBoot(usize),
    LoseReply(usize),
    Restart,
}

impl Event {
    /// Whether the event is an edit or a failure, rather than a normal step towards the spec.
    pub fn is_edit_or_failure(self) -> bool {
        matches!(self, Self::Edit(_) | Self::FailBoot(_) | Self::LoseReply(_) | Self::Restart)
    }
}

impl Machine {
    fn has_vm(self) -> bool {
        !matches!(self.vm, Vm::None | Vm::Destroyed)
    }

    fn is_available(self) -> bool {
        self.stage == Stage::Running && self.vm == Vm::Up && !self.deleted
    }

    fn view(self) -> MachineView {
        let since = at(if self.vm == Vm::NeverJoins && self.stage == Stage::Joining { 0 } else { NOW });
        MachineView {
            deleted: self.deleted,
            has_finalizer: true,
            has_provider_id: self.recorded,
            may_have_vm: self.recorded,
            failing: false,
            verified: self.recorded,
            adopted: false,
            force_deletion: false,
            guard: DeletionGuard::Unprotected,
            was_kept: false,
            local_volume: None,
            progress: Progress { stage: self.stage, since: Some(since), held_since: None },
            creation_timeout: TIMEOUT,
            node: if self.node_seen { NodeView::Usable { since: None } } else { NodeView::Absent },
            vacant: false,
            provider_is_watched: false,
            awaits_bootstrap: false,
            has_health_check: false,
            node_has_registered: false,
            deletion: crate::lifecycle::deletion::Deletion::default(),
            health: Health::default(),
            vm: match self.answer {
                Answer::None => VmView::Unasked,
                Answer::Lost => VmView::Trouble(Trouble::new(Reason::DriverUnavailable, "")),
                Answer::Absent => VmView::Absent,
                Answer::Present => VmView::Present { stopped: false },
            },
        }
    }

    fn state(self) -> ReplicaState {
        let MachineView { progress, node, .. } = self.view();
        if self.deleted {
            ReplicaState::Going
        } else {
            ReplicaState::of(progress, false, node, Duration::ZERO, at(NOW)).0
        }
    }
}

impl Fleet {
    pub fn converged(replicas: u32, edits_left: u8) -> Self {
        let spec = Spec { replicas, template: 0 };
        let up = Machine { stage: Stage::Running, recorded: true, vm: Vm::Up, node_seen: true, ..Machine::default() };
        Self {
            spec,
            sizes: [replicas, 0],
            machines: vec![up; replicas as usize],
            seen: spec,
            resizes: [None; 2],
            creates: [0; 2],
            edits_left,
            boot_failures_left: 1,
            violation: None,
        }
    }

    pub fn matches_spec(&self) -> bool {
        self.machines.len() == self.spec.replicas as usize
            && self.machines.iter().all(|machine| machine.set == self.spec.template && machine.is_available())
    }

    /// Returns the part of the state that the API server and the cloud hold.
    pub fn stored(&self) -> impl PartialEq {
        let machines = self.machines.iter().map(|each| (each.set, each.stage, each.deleted, each.recorded, each.vm));
        (self.spec, self.sizes, machines.collect::<Vec<_>>())
    }

    pub fn ordinary_events(&self) -> impl Iterator<Item = Event> {
        let of_machines = [Event::Delete, Event::Boot, Event::WatchNode, Event::Step];
        let of_machines = (0..self.machines.len()).flat_map(move |index| of_machines.map(|event| event(index)));
        let of_sets = [Event::Resize, Event::Create, Event::PlanSet].into_iter().flat_map(|event| [event(0), event(1)]);
        of_machines.chain([Event::WatchSpec]).chain(of_sets).chain([Event::PlanSizes])
    }

    pub fn edits_and_failures(&self) -> impl Iterator<Item = Event> {
        let Spec { replicas, template } = self.spec;
        let edits = [(replicas, 1 - template), (replicas.saturating_sub(1), template), (3.min(replicas + 1), template)];
        let edits = edits.map(|(replicas, template)| Event::Edit(Spec { replicas, template }));
        let failures = (0..self.machines.len()).flat_map(|index| [Event::FailBoot(index), Event::LoseReply(index)]);
        failures.chain(edits).chain([Event::Restart])
    }

    /// Returns the state after `event`, or `None` if the event cannot happen or changes nothing.
    pub fn after(&self, event: Event, rules: &Rules) -> Option<Self> {
        let mut next = self.clone();
        let bounds = rules.strategy.bounds(self.seen.replicas);
        let replicas = self.seen.replicas as usize;
        let is_deleting = self.machines.iter().any(|machine| machine.to_delete);
        let is_idle = !is_deleting && self.resizes == [None; 2] && self.creates == [0; 2];
        let is_booting = |index: usize| self.machines[index].vm == Vm::Booting;
        match event {
            Event::WatchSpec if is_idle => next.seen = self.spec,
            Event::WatchNode(index) => next.machines[index].node_seen = self.machines[index].vm == Vm::Up,
            Event::Boot(index) if is_booting(index) => next.machines[index].vm = Vm::Up,
            Event::Step(index) => next.step(index, rules, Answer::Present),
            Event::PlanSizes if is_idle => next.plan_sizes(rules),
            Event::Resize(set) => next.sizes[set] = next.resizes[set].take()?,
            Event::PlanSet(set) if is_idle => {
                next.plan_set(set, (rules.allowance)(Some(bounds), self.sizes[set], &self.views()));
            }
            Event::Delete(index) if self.machines[index].to_delete => {
                next.machines[index] =
                    Machine { to_delete: false, deleted: true, answer: Answer::None, ..self.machines[index] };
                let available = next.machines.iter().filter(|machine| machine.is_available()).count();
                if self.machines[index].is_available() && available < replicas.saturating_sub(rules.max_unavailable) {
                    next.record(Violation::Floor);
                }
            }
            Event::Create(set) if !is_deleting => {
                next.creates[set] = self.creates[set].checked_sub(1)?;
                next.machines.push(Machine { set, ..Machine::default() });
                if next.machines.len() > replicas + rules.max_surge {
                    next.record(Violation::Ceiling);
                }
            }
            Event::Edit(spec) if spec != self.spec => {
                next.edits_left = self.edits_left.checked_sub(1)?;
                next.spec = spec;
            }
            Event::FailBoot(index) if is_booting(index) => {
                next.boot_failures_left = self.boot_failures_left.checked_sub(1)?;
                next.machines[index].vm = Vm::NeverJoins;
            }
            Event::LoseReply(index) if !self.machines[index].recorded => next.step(index, rules, Answer::Lost),
            Event::Restart => {
                next.abandon_reconcile();
                next.seen = self.spec;
                for machine in &mut next.machines {
                    machine.answer = Answer::None;
                    machine.node_seen = machine.vm == Vm::Up;
                }
            }
            _ => return None,
        }
        next.machines.sort_unstable();
        (next != *self).then_some(next)
    }

    /// Records a violation, unless an earlier one is recorded.
    fn record(&mut self, violation: Violation) {
        self.violation.get_or_insert(violation);
    }

    fn abandon_reconcile(&mut self) {
        self.resizes = [None; 2];
        self.creates = [0; 2];
        for machine in &mut self.machines {
            machine.to_delete = false;
        }
    }

    fn views(&self) -> [SetView; 2] {
        let counts =
            |set| self.machines.iter().filter(|each| each.set == set).map(|each| Member::of(each.state())).collect();
        [0, 1].map(|set| SetView { replicas: self.sizes[set], counts: counts(set) })
    }

    fn plan_sizes(&mut self, Rules { strategy, .. }: &Rules) {
        let views = self.views();
        let Spec { replicas, template } = self.seen;
        let current = Some(views[template]);
        let old = &[views[1 - template]];
        let plan = sizes::plan(&Rollout { replicas, strategy: *strategy, paused: false, obstacle: None, current, old });
        let mut wanted = [plan.current.unwrap(), plan.old[0]];
        wanted.rotate_left(template);
        if self.seen != self.spec && (0..2).any(|set| wanted[set] < self.sizes[set]) {
            self.seen = self.spec;
        } else {
            self.resizes = [0, 1].map(|set| (wanted[set] != self.sizes[set]).then_some(wanted[set]));
        }
    }

    fn plan_set(&mut self, set: usize, allowance: Allowance) {
        let mut own: Vec<_> = self.machines.iter_mut().filter(|machine| machine.set == set).collect();
        let members: Vec<_> = own.iter().map(|machine| Member::of(machine.state())).collect();
        let plan = set::plan(self.sizes[set], &members, allowance);
        for &index in &plan.remove {
            own[index].to_delete = true;
        }
        self.creates[set] = plan.create;
    }

    /// Takes one lifecycle step for a machine. If the step is a create, the driver answers with `created`. The driver
    /// finds a VM that it has already made by the machine's owner marks.
    fn step(&mut self, index: usize, rules: &Rules, created: Answer) {
        let before = self.machines[index];
        let mut machine = before;
        match (rules.step)(&before.view(), at(NOW)) {
            Step::ObserveVm => machine.answer = if before.has_vm() { Answer::Present } else { Answer::Absent },
            Step::Create => {
                if before.recorded || before.vm == Vm::Destroyed {
                    self.record(Violation::DuplicateVm);
                }
                machine.vm = before.vm.max(Vm::Booting);
                machine.answer = created;
            }
            Step::RecordVm => machine.recorded = true,
            Step::Enter(stage, _) => machine.stage = stage,
            Step::Retry(stage, _) => {
                machine.stage = stage;
                machine.answer = Answer::None;
            }
            Step::Drain { .. } => machine.stage = Stage::Deleting,
            Step::Delete if before.has_vm() => machine.vm = Vm::Destroyed,
            Step::Delete | Step::RemoveFinalizer => {
                if before.has_vm() {
                    self.record(Violation::LeakedVm);
                }
                self.machines.remove(index);
                return;
            }
            Step::Idle | Step::SyncNode(_) | Step::Wait(..) => machine.answer = Answer::None,
            other => panic!("nothing here calls for {other:?}"),
        }
        self.machines[index] = machine;
        if before.to_delete && (before.stage, before.recorded) != (machine.stage, machine.recorded) {
            self.abandon_reconcile();
        }
    }
}
