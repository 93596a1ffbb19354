//! The next step for a machine.

use std::time::Duration;

use jiff::Timestamp;

use super::deletion::{self, Deletion, DeletionGuard, Hook};
use super::{Health, Note, Progress, Stage, Trouble, UnhealthyReason};
use crate::Reason;
use crate::keep::Blocker;
use crate::time::after;

/// How often a provider's object is read although its watch should announce a change, in case that watch fails.
pub const WATCH_FALLBACK: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeView {
    /// There is no cluster to join.
    NotExpected,
    /// The Node's cluster cannot be reached.
    Unseen,
    Absent,
    NotReady,
    /// The Node is Ready, but a startup taint still keeps pods away.
    Uninitialized,
    Usable {
        since: Option<Timestamp>,
    },
}

impl NodeView {
    pub(super) fn is_ready(self) -> bool {
        matches!(self, Self::Uninitialized | Self::Usable { .. })
    }
}

/// What the machine's infrastructure provider has said in this reconcile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum VmView {
    #[default]
    Unasked,
    Trouble(Trouble),
    /// There is no class, and so no driver to ask.
    NoClass(Trouble),
    /// The cloud does not know the VM. That may also mean that we asked the wrong project.
    Absent,
    /// The provider has deleted the VM, beyond doubt.
    Deleted,
    /// The driver is still setting the VM up, and has to be asked again.
    Unfinished,
    /// Another controller is still setting the VM up, and a watch will say when it is done.
    Awaited,
    Present {
        /// The VM is known not to be running.
        stopped: bool,
    },
}

impl VmView {
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Absent | Self::Deleted)
    }
}

#[derive(Clone, Debug)]
pub struct MachineView {
    pub deleted: bool,
    /// No VM is made before the machine has our finalizer.
    pub has_finalizer: bool,
    pub has_provider_id: bool,
    /// Something on the machine shows that a VM was asked for.
    pub may_have_vm: bool,
    /// The status reports a failure, which has to be taken back once it is over.
    pub failing: bool,
    /// The machine records a VM that is known to be its own.
    pub verified: bool,
    /// The machine came with its VM, as a restored Machine does.
    pub adopted: bool,
    pub force_deletion: bool,
    pub guard: DeletionGuard,
    /// The machine is held since a protected deployment kept it when that was last checked.
    pub was_kept: bool,
    /// The machine is deleted, and this local volume would be lost without consent.
    pub local_volume: Option<Blocker>,
    pub progress: Progress,
    pub creation_timeout: Duration,
    pub node: NodeView,
    /// The machine is deleted, and as far as the caches show, a drain would find nothing on its Node to wait for.
    pub vacant: bool,
    pub health: Health,
    pub vm: VmView,
    /// A watch announces the loss of the VM, so no one has to poll for that.
    pub provider_is_watched: bool,
    /// A bootstrap provider has yet to write the user data.
    pub awaits_bootstrap: bool,
    /// Health checks decide whether the machine is replaced, so neither its timeouts nor its `health` do.
    pub has_health_check: bool,
    /// The machine's Node exists and has a provider ID.
    pub node_has_registered: bool,
    pub deletion: Deletion,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Do nothing until something changes.
    Idle,
    /// Bring the status of a failed machine up to date, and then do nothing until something changes.
    RefreshStatus,
    /// With `if_class_works`, the finalizer is added only once a VM can be made. So a machine that never had a chance
    /// needs no driver to be deleted.
    AddFinalizer {
        if_class_works: bool,
    },
    ObserveVm,
    /// Ask the provider to make the VM, or to go on making it.
    Create,
    /// Store on the machine which VM is its own.
    RecordVm,
    /// Store the new stage, and go on.
    Enter(Stage, Note),
    /// Begin the stage anew, and go on.
    RestartClock(Note),
    /// Have the machine replaced, if the limits on healing allow: fail it, or with `retire` delete it.
    Remediate {
        why: String,
        retire: bool,
    },
    /// Record a failure with this message that the machine never recovers from.
    FailForGood(&'static str),
    /// Keep the Node as its template says, and look again at the given time.
    SyncNode(Option<Timestamp>),
    /// Say what is going on, and look again at the given time.
    Wait(Note, Timestamp),
    /// Say what is wrong, and try again ever more rarely.
    Retry(Stage, Trouble),
    /// Say that the Node's cluster cannot be reached, and try again by the given time at the latest.
    AwaitCluster(Trouble, Option<Timestamp>),
    /// Say that a lifecycle hook holds up the deletion.
    AwaitHook(Hook),
    Drain {
        vm_is_down: bool,
    },
    /// Cordon the Node and read its pods live. If it is still vacant, no drain has to be recorded.
    ConfirmVacant,
    /// Delete the VM, the bootstrap object and the Node in this order, and then remove the finalizer.
    Delete,
    /// Let a machine go that never had a VM.
    RemoveFinalizer,
}

pub fn next(machine: &MachineView, now: Timestamp) -> Step {
    if machine.deleted {
        return if machine.has_finalizer { deletion::next(machine, now) } else { Step::Idle };
    }
    let by_health = if machine.has_health_check { beside_health_check(machine, now) } else { None };
    if let Some(step) = by_health {
        return step;
    }
    if machine.has_finalizer {
        return super::health::next(machine, now).unwrap_or_else(|| bring_up(machine, now));
    }
    match &machine.vm {
        VmView::Trouble(trouble) | VmView::NoClass(trouble) => Step::Retry(machine.progress.stage, trouble.clone()),
        _ => Step::AddFinalizer { if_class_works: !machine.has_provider_id },
    }
}

/// Returns the step of a machine that health checks watch, where that differs from any other machine's.
fn beside_health_check(machine: &MachineView, now: Timestamp) -> Option<Step> {
    let is_down = matches!(machine.node, NodeView::Absent | NodeView::NotReady) && !machine.provider_is_watched;
    let is_held = machine.progress.held_since.is_some() || machine.failing;
    match (machine.progress.stage, &machine.vm) {
        (Stage::Failed, _) => Some(Step::RefreshStatus),
        (Stage::Creating, _) if machine.awaits_bootstrap && !machine.has_provider_id => {
            Some(Step::Wait(Note::Creating, after(now, WATCH_FALLBACK)))
        }
        _ if !machine.verified => None,
        // The Node need not be Ready: none is, until a control plane that waits for this machine has a network.
        (Stage::Joining, _) if machine.node_has_registered => Some(Step::Enter(Stage::Running, Note::Joined)),
        (Stage::Running, VmView::Unasked) if is_down => Some(Step::ObserveVm),
        (Stage::Running, VmView::Absent) if is_down => Some(Step::FailForGood("The VM is gone.")),
        // Nothing announces that a driver's VM has gone.
        (Stage::Running, VmView::Present { .. }) if is_down && !is_held && machine.has_finalizer => {
            Some(Step::SyncNode(Some(machine.progress.next_poll(now))))
        }
        _ => None,
    }
}

fn bring_up(machine: &MachineView, now: Timestamp) -> Step {
    let stage = machine.progress.stage;
    let deadline = machine.progress.deadline(machine.creation_timeout, now);
    let overdue = matches!(stage, Stage::Creating | Stage::Joining) && deadline <= now;
    let time_out = |last| Step::Enter(Stage::Failed, Note::TimedOut { timeout: machine.creation_timeout, last });
    let fail = |trouble: Trouble| match trouble {
        trouble if overdue && !trouble.holds() => time_out(Some(trouble)),
        trouble => Step::Retry(stage, trouble),
    };
    let up = if machine.node == NodeView::NotExpected { Note::Created } else { Note::Joined };
    let can_join = matches!(machine.node, NodeView::NotExpected | NodeView::Usable { .. })
        && machine.health.unhealthy_reason.is_none();
    let held = machine.progress.held_since.is_some() || machine.failing;

    match (&machine.vm, stage) {
        (_, Stage::Failed) => Step::Idle,
        (VmView::Trouble(trouble) | VmView::NoClass(trouble), _) => fail(trouble.clone()),
        (VmView::Absent | VmView::Deleted, _) => fail(missing_vm(machine.node)),
        (VmView::Unfinished | VmView::Awaited, _) if overdue => time_out(None),
        (VmView::Unfinished, _) => Step::Wait(Note::Creating, machine.progress.next_poll(now)),

        (VmView::Awaited, _) => Step::Wait(Note::Creating, after(now, WATCH_FALLBACK)),
        // A machine that records a VM never gets another.
        (VmView::Unasked, Stage::Creating) if !machine.has_provider_id => Step::Create,
        (VmView::Unasked, _) if !machine.verified || stage == Stage::Creating => Step::ObserveVm,
        (VmView::Present { .. }, _) if !machine.verified => Step::RecordVm,

        (_, Stage::Creating) if machine.node == NodeView::NotExpected => Step::Enter(Stage::Running, up),
        (_, Stage::Creating) => Step::Enter(Stage::Joining, Note::Creating),
        (_, Stage::Joining) if can_join => Step::Enter(Stage::Running, up),
        // Pods may be running on the Node, so healing and its limits decide.
        (_, Stage::Joining)
            if overdue
                && let (NodeView::Usable { .. }, Some(unhealthy_reason)) =
                    (machine.node, &machine.health.unhealthy_reason) =>
        {
            Step::Enter(Stage::Unhealthy, Note::Unhealthy(unhealthy_reason.clone()))
        }
        // No timeout runs out, and no hold ends, until the driver has answered.
        (VmView::Unasked, Stage::Joining) if overdue || held => Step::ObserveVm,
        // A whole restored fleet may be waiting for the same thing.
        (_, Stage::Joining) if overdue && machine.adopted => Step::Enter(
            Stage::Unhealthy,
            Note::Unhealthy(machine.health.unhealthy_reason.clone().unwrap_or(UnhealthyReason::NodeMissing)),
        ),
        (_, Stage::Joining) if overdue => time_out(None),
        (_, Stage::Joining) if held => Step::Enter(stage, Note::Creating),
        (_, Stage::Joining) => Step::SyncNode(Some(deadline)),
        (_, Stage::Running) if held => Step::Enter(Stage::Running, up),
        _ => Step::SyncNode(None),
    }
}

pub(super) fn missing_vm(node: NodeView) -> Trouble {
    if node.is_ready() {
        let message = "the cloud does not know the VM, yet its Node is Ready: check the class's credentials";
        Trouble::new(Reason::VmInDoubt, message)
    } else {
        Trouble::new(Reason::VmMissing, "the VM that spec.providerID names does not exist")
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::time::at;

    pub const USABLE: NodeView = NodeView::Usable { since: None };
    pub const RUNNING: VmView = VmView::Present { stopped: false };
    const TIMEOUT: Duration = Duration::from_secs(60);
    pub const EARLY: i64 = 10;
    pub const LATE: i64 = 100;

    pub fn machine(stage: Stage, node: NodeView, vm: VmView) -> MachineView {
        MachineView {
            deleted: false,
            has_finalizer: true,
            has_provider_id: stage != Stage::Creating,
            may_have_vm: stage != Stage::Creating,
            failing: false,
            verified: stage != Stage::Creating,
            adopted: false,
            force_deletion: false,
            guard: DeletionGuard::NoDeployment,
            was_kept: false,
            local_volume: None,
            progress: Progress { stage, since: Some(at(0)), held_since: None },
            creation_timeout: TIMEOUT,
            node,
            vacant: false,
            health: Health::default(),
            vm,
            provider_is_watched: false,
            awaits_bootstrap: false,
            has_health_check: false,
            node_has_registered: false,
            deletion: Deletion::default(),
        }
    }

    pub fn trouble(reason: Reason) -> Trouble {
        Trouble::new(reason, "why")
    }

    #[track_caller]
    pub fn check(machine: &MachineView, now: i64, expected: &Step) {
        assert_eq!(&next(machine, at(now)), expected);
    }

    #[test]
    fn a_machine_gets_its_finalizer_and_is_created_recorded_and_joined() {
        let new = machine(Stage::Creating, NodeView::Absent, VmView::Unasked);
        check(
            &MachineView { has_finalizer: false, ..new.clone() },
            EARLY,
            &Step::AddFinalizer { if_class_works: true },
        );
        check(&new, EARLY, &Step::Create);
        let made = MachineView { vm: RUNNING, ..new };
        check(&made, EARLY, &Step::RecordVm);
        let recorded = MachineView { has_provider_id: true, verified: true, ..made };
        check(&recorded, LATE, &Step::Enter(Stage::Joining, Note::Creating));
        let alone = MachineView { node: NodeView::NotExpected, ..recorded };
        check(&alone, EARLY, &Step::Enter(Stage::Running, Note::Created));
        check(&machine(Stage::Joining, NodeView::Uninitialized, VmView::Unasked), EARLY, &Step::SyncNode(Some(at(61))));
        check(&machine(Stage::Joining, USABLE, VmView::Unasked), LATE, &Step::Enter(Stage::Running, Note::Joined));
        check(&machine(Stage::Running, USABLE, VmView::Unasked), LATE, &Step::SyncNode(None));
        let unhealthy_reason = UnhealthyReason::Condition { name: "DiskPressure".into(), status: "True".into() };
        let health = Health { unhealthy_reason: Some(unhealthy_reason.clone()), ..Health::default() };
        let unhealthy = MachineView { health, ..machine(Stage::Joining, USABLE, VmView::Unasked) };
        check(&unhealthy, EARLY, &Step::SyncNode(Some(at(61))));
        check(&unhealthy, LATE, &Step::Enter(Stage::Unhealthy, Note::Unhealthy(unhealthy_reason)));
        let recovered = MachineView { failing: true, ..machine(Stage::Running, USABLE, VmView::Unasked) };
        check(&recovered, LATE, &Step::Enter(Stage::Running, Note::Joined));
    }

    #[test]
    fn a_machine_that_records_a_vm_never_gets_another() {
        let restored = |vm| MachineView { has_provider_id: true, ..machine(Stage::Creating, NodeView::Absent, vm) };
        check(&restored(VmView::Unasked), EARLY, &Step::ObserveVm);
        check(&restored(VmView::Absent), EARLY, &Step::Retry(Stage::Creating, missing_vm(NodeView::Absent)));
        let nodeless = MachineView { adopted: true, ..machine(Stage::Joining, NodeView::Absent, RUNNING) };
        check(&nodeless, LATE, &Step::Enter(Stage::Unhealthy, Note::Unhealthy(UnhealthyReason::NodeMissing)));
    }

    #[test]
    fn the_creation_timeout_runs_out_only_while_the_driver_works() {
        let joining = |vm| machine(Stage::Joining, NodeView::NotReady, vm);
        let timed_out = |last| Step::Enter(Stage::Failed, Note::TimedOut { timeout: TIMEOUT, last });
        check(&joining(VmView::Unasked), LATE, &Step::ObserveVm);
        check(&joining(RUNNING), LATE, &timed_out(None));
        for reason in [Reason::DriverUnavailable, Reason::NotAuthorised, Reason::BadClass, Reason::ForeignVm] {
            check(&joining(VmView::Trouble(trouble(reason))), LATE, &Step::Retry(Stage::Joining, trouble(reason)));
        }
        for reason in [Reason::OutOfCapacity, Reason::LaunchFailed] {
            let failing = machine(Stage::Creating, NodeView::Absent, VmView::Trouble(trouble(reason)));
            check(&failing, EARLY, &Step::Retry(Stage::Creating, trouble(reason)));
            check(&failing, LATE, &timed_out(Some(trouble(reason))));
        }
    }

    #[test]
    fn a_machine_that_a_health_check_watches_is_never_timed_out() {
        let checked = |stage, node, vm| MachineView {
            has_health_check: true,
            creation_timeout: Duration::MAX,
            ..machine(stage, node, vm)
        };
        let wait = Step::Wait(Note::Creating, at(LATE + 30));
        let new = checked(Stage::Creating, NodeView::Absent, VmView::Unasked);
        let down = |vm| checked(Stage::Running, NodeView::NotReady, vm);
        let joining = checked(Stage::Joining, NodeView::NotReady, VmView::Unasked);
        for (machine, expected) in [
            (new.clone(), Step::Create),
            (MachineView { awaits_bootstrap: true, ..new.clone() }, wait.clone()),
            (MachineView { vm: VmView::Awaited, ..new }, wait),
            (joining.clone(), Step::SyncNode(Some(Timestamp::MAX))),
            (MachineView { node_has_registered: true, ..joining }, Step::Enter(Stage::Running, Note::Joined)),
            (down(VmView::Unasked), Step::ObserveVm),
            (down(RUNNING), Step::SyncNode(Some(at(LATE + 10)))),
            (MachineView { provider_is_watched: true, ..down(RUNNING) }, Step::SyncNode(None)),
            (MachineView { has_finalizer: false, ..down(RUNNING) }, Step::AddFinalizer { if_class_works: false }),
            (down(VmView::Absent), Step::FailForGood("The VM is gone.")),
            (checked(Stage::Failed, USABLE, VmView::Deleted), Step::RefreshStatus),
        ] {
            check(&machine, LATE, &expected);
        }
    }
}
