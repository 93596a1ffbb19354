//! A deployment with two templates, as the API server, the cloud and the manager's memory hold it.
//!
//! Each event makes at most one write. What the controllers add to the engine is written out here: a family's passes take
//! turns, a pass sees its own writes, a shrink reads the deployment live, and a delete names the version that it saw.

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

/// The engine's functions are named here so that a test can break one.
#[derive(Clone, Copy)]
pub struct Rules {
    pub strategy: Strategy,
    /// By how many machines the user has let it be over its replicas, and under them.
    pub leeway: (usize, usize),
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
    /// It never joins.
    Dud,
    Up,
    Destroyed,
}

/// What the driver has said in the pass that is under way.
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
    /// The rest is only in the manager's memory.
    node_seen: bool,
    answer: Answer,
    doomed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Breach {
    Ceiling,
    Floor,
    Leak,
    Twin,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Fleet {
    spec: Spec,
    sizes: [u32; 2],
    /// Sorted, since names make no difference.
    machines: Vec<Machine>,
    /// The manager's copy of the spec, by which the bounds are judged.
    seen: Spec,
    /// The writes that the pass under way has yet to make, beside deleting the doomed.
    resizes: [Option<u32>; 2],
    creates: [u32; 2],
    edits_left: u8,
    duds_left: u8,
    pub breach: Option<Breach>,
}

/// Of a set or a machine, by its index.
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
    pub fn is_upset(self) -> bool {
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
        let since = at(if self.vm == Vm::Dud && self.stage == Stage::Joining { 0 } else { NOW });
        MachineView {
            deleted: self.deleted,
            protected: true,
            has_provider_id: self.recorded,
            may_have_vm: self.recorded,
            failing: false,
            verified: self.recorded,
            adopted: false,
            force_deletion: false,
            guard: DeletionGuard::Consents,
            was_kept: false,
            local_volume: None,
            progress: Progress { stage: self.stage, since: Some(since), held_since: None },
            creation_timeout: TIMEOUT,
            node: if self.node_seen { NodeView::Usable { since: None } } else { NodeView::Absent },
            vacant: false,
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
    pub fn at_rest(replicas: u32, edits_left: u8) -> Self {
        let spec = Spec { replicas, template: 0 };
        let up = Machine { stage: Stage::Running, recorded: true, vm: Vm::Up, node_seen: true, ..Machine::default() };
        let (sizes, machines) = ([replicas, 0], vec![up; replicas as usize]);
        Self {
            spec,
            sizes,
            machines,
            seen: spec,
            resizes: [None; 2],
            creates: [0; 2],
            edits_left,
            duds_left: 1,
            breach: None,
        }
    }

    pub fn is_as_wanted(&self) -> bool {
        self.machines.len() == self.spec.replicas as usize
            && self.machines.iter().all(|machine| machine.set == self.spec.template && machine.is_available())
    }

    /// What the API server and the cloud hold.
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

    pub fn upsets(&self) -> impl Iterator<Item = Event> {
        let Spec { replicas, template } = self.spec;
        let edits = [(replicas, 1 - template), (replicas.saturating_sub(1), template), (3.min(replicas + 1), template)];
        let edits = edits.map(|(replicas, template)| Event::Edit(Spec { replicas, template }));
        let failures = (0..self.machines.len()).flat_map(|index| [Event::FailBoot(index), Event::LoseReply(index)]);
        failures.chain(edits).chain([Event::Restart])
    }

    /// `None` if the event cannot happen, or changes nothing.
    pub fn after(&self, event: Event, rules: &Rules) -> Option<Self> {
        let (mut next, bounds) = (self.clone(), rules.strategy.bounds(self.seen.replicas));
        let (replicas, (surge, unavailable)) = (self.seen.replicas as usize, rules.leeway);
        let is_deleting = self.machines.iter().any(|machine| machine.doomed);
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
            Event::Delete(index) if self.machines[index].doomed => {
                next.machines[index] =
                    Machine { doomed: false, deleted: true, answer: Answer::None, ..self.machines[index] };
                let available = next.machines.iter().filter(|machine| machine.is_available()).count();
                next.note(
                    Breach::Floor,
                    self.machines[index].is_available() && available < replicas.saturating_sub(unavailable),
                );
            }
            Event::Create(set) if !is_deleting => {
                next.creates[set] = self.creates[set].checked_sub(1)?;
                next.machines.push(Machine { set, ..Machine::default() });
                next.note(Breach::Ceiling, next.machines.len() > replicas + surge);
            }
            Event::Edit(spec) if spec != self.spec => {
                (next.spec, next.edits_left) = (spec, self.edits_left.checked_sub(1)?);
            }
            Event::FailBoot(index) if is_booting(index) => {
                (next.machines[index].vm, next.duds_left) = (Vm::Dud, self.duds_left.checked_sub(1)?);
            }
            Event::LoseReply(index) if !self.machines[index].recorded => next.step(index, rules, Answer::Lost),
            Event::Restart => {
                next.abandon_pass();
                next.seen = self.spec;
                for machine in &mut next.machines {
                    (machine.answer, machine.node_seen) = (Answer::None, machine.vm == Vm::Up);
                }
            }
            _ => return None,
        }
        next.machines.sort_unstable();
        (next != *self).then_some(next)
    }

    fn note(&mut self, breach: Breach, has_happened: bool) {
        self.breach = self.breach.or(has_happened.then_some(breach));
    }

    fn abandon_pass(&mut self) {
        (self.resizes, self.creates) = Default::default();
        self.machines.iter_mut().for_each(|machine| machine.doomed = false);
    }

    fn views(&self) -> [SetView; 2] {
        let counts =
            |set| self.machines.iter().filter(|each| each.set == set).map(|each| Member::of(each.state())).collect();
        [0, 1].map(|set| SetView { replicas: self.sizes[set], counts: counts(set) })
    }

    fn plan_sizes(&mut self, Rules { strategy, .. }: &Rules) {
        let (views, Spec { replicas, template }) = (self.views(), self.seen);
        let (current, old) = (Some(views[template]), &[views[1 - template]]);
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
        plan.remove.iter().for_each(|&index| own[index].doomed = true);
        self.creates[set] = plan.create;
    }

    /// A create gets the answer `created`. The driver finds a VM that it has made by the machine's marks.
    fn step(&mut self, index: usize, rules: &Rules, created: Answer) {
        let before = self.machines[index];
        let mut machine = before;
        match (rules.step)(&before.view(), at(NOW)) {
            Step::ObserveVm => machine.answer = if before.has_vm() { Answer::Present } else { Answer::Absent },
            Step::Create => {
                self.note(Breach::Twin, before.recorded || before.vm == Vm::Destroyed);
                (machine.vm, machine.answer) = (before.vm.max(Vm::Booting), created);
            }
            Step::RecordVm => machine.recorded = true,
            Step::Enter(stage, _) => machine.stage = stage,
            Step::Retry(stage, _) => (machine.stage, machine.answer) = (stage, Answer::None),
            Step::Drain { .. } => machine.stage = Stage::Deleting,
            Step::Delete if before.has_vm() => machine.vm = Vm::Destroyed,
            Step::Delete | Step::RemoveFinalizer => {
                self.note(Breach::Leak, before.has_vm());
                self.machines.remove(index);
                return;
            }
            Step::Idle | Step::SyncNode(_) | Step::Wait(..) => machine.answer = Answer::None,
            other => panic!("nothing here calls for {other:?}"),
        }
        self.machines[index] = machine;
        if before.doomed && (before.stage, before.recorded) != (machine.stage, machine.recorded) {
            self.abandon_pass();
        }
    }
}
