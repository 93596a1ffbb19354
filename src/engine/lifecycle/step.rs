//! The next step for a machine.

use std::time::Duration;

use jiff::Timestamp;

use super::{Health, Note, Progress, Stage, Trouble, UnhealthyReason};
use crate::Reason;
use crate::keep::Blocker;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeView {
    /// There is no cluster to join.
    NotExpected,
    /// Its cluster cannot be reached.
    Unseen,
    Absent,
    NotReady,
    /// Ready, but a start-up taint still keeps pods away.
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

/// What the driver has said in this pass.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VmView {
    Unasked,
    Trouble(Trouble),
    /// There is no class, and so no driver to ask.
    NoClass(Trouble),
    Absent,
    /// Still being set up.
    Unfinished,
    Present {
        stopped: bool,
    },
}

/// Who has a say in a deleted machine's fate, and what they say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeletionGuard {
    /// It has no deployment.
    None,
    Consents,
    /// The deployment is protected, and it or its namespace was deleted.
    Objects {
        name: String,
    },
    /// It was deleted only because this was.
    DeletedWith(Cascade),
}

/// Something whose deletion takes every Machine with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cascade {
    Namespace,
    /// The CRD of its kind, or of its owner's.
    Definition(&'static str),
}

#[derive(Clone, Debug)]
pub struct MachineView {
    pub deleted: bool,
    /// It has our finalizer. No VM is made before it does.
    pub protected: bool,
    pub has_provider_id: bool,
    /// Something on it shows that a VM was asked for.
    pub may_have_vm: bool,
    /// Its status reports a failure, which has to be taken back once it is over.
    pub failing: bool,
    /// This installation has checked that the recorded VM is the machine's own.
    pub verified: bool,
    /// It came with its VM, as a restored Machine does.
    pub adopted: bool,
    pub force_deletion: bool,
    pub guard: DeletionGuard,
    /// Its guardian objected when it was last asked.
    pub was_kept: bool,
    /// It is deleted, and this local volume would be lost without consent.
    pub local_volume: Option<Blocker>,
    pub progress: Progress,
    pub creation_timeout: Duration,
    pub node: NodeView,
    /// It is deleted, and as far as the caches show, a drain would find nothing on its Node to wait for.
    pub vacant: bool,
    pub health: Health,
    pub vm: VmView,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    Idle,
    /// Add the finalizer; with `if_class_works`, only once a VM can be made, so that a machine which never had a
    /// chance needs no driver to be deleted.
    AddFinalizer {
        if_class_works: bool,
    },
    /// Ask the driver about the VM.
    ObserveVm,
    /// Ask the driver to make the VM, or to go on making it.
    Create,
    /// Store on the machine which VM is its own.
    RecordVm,
    /// Store the new stage, and go on.
    Enter(Stage, Note),
    /// Begin the stage anew, and go on.
    RestartClock(Note),
    /// Have it replaced, if the limits on healing allow: fail it, or with `retire` delete it.
    Remediate {
        why: String,
        retire: bool,
    },
    /// Keep the Node as its template says; look again at the given time.
    SyncNode(Option<Timestamp>),
    /// Say what is going on, and look again at the given time.
    Wait(Note, Timestamp),
    /// Say what is wrong, and try again ever more rarely.
    Retry(Stage, Trouble),
    Drain {
        vm_is_down: bool,
    },
    /// Cordon the Node and read its pods live. If it is still vacant, no drain has to be recorded.
    ConfirmVacant,
    /// Delete the VM, then the Node, then the finalizer.
    Delete,
    /// Remove the finalizer: there never was a VM.
    RemoveFinalizer,
}

pub fn next(machine: &MachineView, now: Timestamp) -> Step {
    if machine.deleted {
        if machine.protected { retire(machine) } else { Step::Idle }
    } else if machine.protected {
        super::health::next(machine, now).unwrap_or_else(|| bring_up(machine, now))
    } else {
        match &machine.vm {
            VmView::Trouble(trouble) | VmView::NoClass(trouble) => Step::Retry(machine.progress.stage, trouble.clone()),
            _ => Step::AddFinalizer { if_class_works: !machine.has_provider_id },
        }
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
        (VmView::Absent, _) => fail(missing_vm(machine.node)),
        (VmView::Unfinished, _) if overdue => time_out(None),
        (VmView::Unfinished, _) => Step::Wait(Note::Creating, machine.progress.next_poll(now)),

        // A machine that records a VM never gets another.
        (VmView::Unasked, Stage::Creating) if !machine.has_provider_id => Step::Create,
        (VmView::Unasked, _) if !machine.verified || stage == Stage::Creating => Step::ObserveVm,
        (VmView::Present { .. }, _) if !machine.verified => Step::RecordVm,

        (_, Stage::Creating) if machine.node == NodeView::NotExpected => Step::Enter(Stage::Running, up),
        (_, Stage::Creating) => Step::Enter(Stage::Joining, Note::Creating),
        (_, Stage::Joining) if can_join => Step::Enter(Stage::Running, up),
        // Pods may be running there, so it is for healing, and its limits, to decide.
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

fn retire(machine: &MachineView) -> Step {
    let stage = if machine.progress.stage == Stage::Deleting { Stage::Deleting } else { Stage::Draining };
    let has_node = !matches!(machine.node, NodeView::NotExpected | NodeView::Absent);
    let is_untroubled = machine.progress.stage == Stage::Running
        && machine.progress.held_since.is_none()
        && machine.node.is_ready()
        && !machine.force_deletion;
    if let Some(objection) = objection(machine).filter(|_| stage != Stage::Deleting) {
        return Step::Retry(stage, objection);
    }
    match &machine.vm {
        // A class cannot go while a machine that used it exists.
        VmView::NoClass(_) if !machine.may_have_vm => Step::RemoveFinalizer,
        VmView::Trouble(trouble) | VmView::NoClass(trouble) => Step::Retry(stage, trouble.clone()),
        VmView::Unasked if stage == Stage::Deleting && machine.verified => Step::Delete,
        VmView::Unasked | VmView::Unfinished => Step::ObserveVm,
        VmView::Present { .. } if !machine.verified => Step::RecordVm,
        _ if stage == Stage::Deleting => Step::Delete,
        // Neither a timeout nor force is consent. A VM that is gone needs none.
        VmView::Present { .. } if let Some(volume) = &machine.local_volume => {
            Step::Retry(stage, Trouble::new(Reason::LocalVolume, format!("the VM is kept: {}", volume.advice())))
        }
        VmView::Absent if machine.node.is_ready() && !machine.force_deletion => {
            Step::Retry(stage, missing_vm(machine.node))
        }
        _ if !has_node => Step::Enter(Stage::Deleting, Note::DeletingVm),
        VmView::Present { stopped: false } if machine.vacant && is_untroubled => Step::ConfirmVacant,
        _ if machine.progress.stage != stage || machine.progress.held_since.is_some() => {
            Step::Enter(stage, Note::Draining(None))
        }
        VmView::Absent => Step::Drain { vm_is_down: true },
        VmView::Present { stopped } => Step::Drain { vm_is_down: *stopped },
    }
}

fn objection(machine: &MachineView) -> Option<Trouble> {
    match &machine.guard {
        DeletionGuard::Objects { name } => Some(Trouble::new(
            Reason::Protected,
            format!("the VM is kept until MachineDeployment {name} loses its machinist/protect annotation"),
        )),
        DeletionGuard::DeletedWith(container) if machine.may_have_vm => {
            let (reason, what) = match container {
                Cascade::Namespace => (Reason::NamespaceDeleted, "the namespace".into()),
                Cascade::Definition(name) => (Reason::CrdDeleted, format!("the CRD {name}")),
            };
            let way_out = "the VM is kept until the Machine is annotated machinist/protect=false";
            Some(Trouble::new(reason, format!("{what} was deleted, so {way_out}")))
        }
        // Losing its deployment is no consent.
        DeletionGuard::None if machine.was_kept && !machine.force_deletion => Some(Trouble::new(
            Reason::Protected,
            "the VM was protected, and is kept until the Machine is labelled force-deletion",
        )),
        DeletionGuard::None | DeletionGuard::Consents | DeletionGuard::DeletedWith(_) => None,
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

    const USABLE: NodeView = NodeView::Usable { since: None };
    const RUNNING: VmView = VmView::Present { stopped: false };
    const TIMEOUT: Duration = Duration::from_secs(60);
    const EARLY: i64 = 10;
    const LATE: i64 = 100;

    pub fn machine(stage: Stage, node: NodeView, vm: VmView) -> MachineView {
        MachineView {
            deleted: false,
            protected: true,
            has_provider_id: stage != Stage::Creating,
            may_have_vm: stage != Stage::Creating,
            failing: false,
            verified: stage != Stage::Creating,
            adopted: false,
            force_deletion: false,
            guard: DeletionGuard::None,
            was_kept: false,
            local_volume: None,
            progress: Progress { stage, since: Some(at(0)), held_since: None },
            creation_timeout: TIMEOUT,
            node,
            vacant: false,
            health: Health::default(),
            vm,
        }
    }

    fn deleted(stage: Stage, node: NodeView, vm: VmView) -> MachineView {
        MachineView { deleted: true, ..machine(stage, node, vm) }
    }

    fn trouble(reason: Reason) -> Trouble {
        Trouble::new(reason, "why")
    }

    #[track_caller]
    fn check(machine: &MachineView, now: i64, expected: &Step) {
        assert_eq!(&next(machine, at(now)), expected);
    }

    #[test]
    fn a_machine_is_protected_created_recorded_and_joined() {
        let new = machine(Stage::Creating, NodeView::Absent, VmView::Unasked);
        check(&MachineView { protected: false, ..new.clone() }, EARLY, &Step::AddFinalizer { if_class_works: true });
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
        let ailing = MachineView { health, ..machine(Stage::Joining, USABLE, VmView::Unasked) };
        check(&ailing, EARLY, &Step::SyncNode(Some(at(61))));
        check(&ailing, LATE, &Step::Enter(Stage::Unhealthy, Note::Unhealthy(unhealthy_reason)));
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
        let full = machine(Stage::Creating, NodeView::Absent, VmView::Trouble(trouble(Reason::OutOfCapacity)));
        check(&full, EARLY, &Step::Retry(Stage::Creating, trouble(Reason::OutOfCapacity)));
        check(&full, LATE, &timed_out(Some(trouble(Reason::OutOfCapacity))));
    }

    #[test]
    fn no_drain_starts_while_the_driver_is_down() {
        check(&deleted(Stage::Running, USABLE, VmView::Unasked), EARLY, &Step::ObserveVm);
        let down = trouble(Reason::DriverUnavailable);
        let held = deleted(Stage::Running, USABLE, VmView::Trouble(down.clone()));
        check(&held, EARLY, &Step::Retry(Stage::Draining, down));
        check(&deleted(Stage::Running, USABLE, RUNNING), EARLY, &Step::Enter(Stage::Draining, Note::Draining(None)));
    }

    #[test]
    fn only_a_sound_machine_with_a_vacant_node_may_skip_the_drain() {
        let vacant = |stage, node, vm| MachineView { vacant: true, ..deleted(stage, node, vm) };
        let (sound, begin) =
            (vacant(Stage::Running, USABLE, RUNNING), Step::Enter(Stage::Draining, Note::Draining(None)));
        check(&sound, EARLY, &Step::ConfirmVacant);
        check(&MachineView { force_deletion: true, ..sound.clone() }, EARLY, &begin);
        check(&MachineView { verified: false, ..sound }, EARLY, &Step::RecordVm);
        check(&vacant(Stage::Running, NodeView::NotReady, RUNNING), EARLY, &begin);
        check(&vacant(Stage::Running, USABLE, VmView::Unasked), EARLY, &Step::ObserveVm);
        check(&vacant(Stage::Draining, USABLE, RUNNING), EARLY, &Step::Drain { vm_is_down: false });
    }

    #[test]
    fn f22_only_the_cloud_can_say_that_a_vm_is_down() {
        let draining = |node, vm| deleted(Stage::Draining, node, vm);
        let drain = |vm_is_down| Step::Drain { vm_is_down };
        check(&draining(NodeView::NotReady, RUNNING), LATE, &drain(false));
        check(&draining(NodeView::NotReady, VmView::Present { stopped: true }), LATE, &drain(true));
        check(&draining(NodeView::NotReady, VmView::Absent), LATE, &drain(true));
        check(&draining(USABLE, VmView::Absent), LATE, &Step::Retry(Stage::Draining, missing_vm(USABLE)));
        check(&MachineView { force_deletion: true, ..draining(USABLE, VmView::Absent) }, LATE, &drain(true));
    }

    #[test]
    fn a_missing_class_blocks_deletion_only_where_there_is_a_vm() {
        let no_class = || VmView::NoClass(trouble(Reason::BadClass));
        check(&deleted(Stage::Creating, NodeView::Absent, no_class()), EARLY, &Step::RemoveFinalizer);
        let blocked = Step::Retry(Stage::Draining, trouble(Reason::BadClass));
        check(&MachineView { has_provider_id: false, ..deleted(Stage::Running, USABLE, no_class()) }, EARLY, &blocked);
        check(&deleted(Stage::Running, USABLE, no_class()), EARLY, &blocked);
    }

    #[test]
    fn a_protected_machine_goes_only_with_consent() {
        let objects = DeletionGuard::Objects { name: "pool".into() };
        for (guard, was_kept, force_deletion, kept) in [
            (objects.clone(), false, false, true),
            (objects, true, true, true),
            (DeletionGuard::None, true, true, false),
            (DeletionGuard::None, true, false, true),
            (DeletionGuard::Consents, true, false, false),
        ] {
            let machine = MachineView { force_deletion, guard, was_kept, ..deleted(Stage::Draining, USABLE, RUNNING) };
            let step = next(&machine, at(LATE));
            assert_eq!(matches!(step, Step::Retry(_, Trouble { reason: Reason::Protected, .. })), kept, "{machine:?}");
        }
    }

    #[test]
    fn a_deleted_namespace_keeps_a_vm_even_against_force() {
        let in_namespace = |stage, vm| MachineView {
            guard: DeletionGuard::DeletedWith(Cascade::Namespace),
            force_deletion: true,
            ..deleted(stage, USABLE, vm)
        };
        let step = next(&in_namespace(Stage::Running, RUNNING), at(LATE));
        assert!(matches!(step, Step::Retry(_, Trouble { reason: Reason::NamespaceDeleted, .. })), "{step:?}");
        check(&in_namespace(Stage::Creating, VmView::Unasked), LATE, &Step::ObserveVm);
    }

    #[test]
    fn a_local_volume_keeps_a_vm_for_as_long_as_that_exists() {
        let volume = crate::keep::LocalVolume { name: "disk".into(), claim: "db/data".into() };
        for (stage, node, vm, kept) in [
            (Stage::Running, USABLE, RUNNING, true),
            (Stage::Draining, NodeView::NotReady, VmView::Present { stopped: true }, true),
            (Stage::Failed, NodeView::Absent, RUNNING, true),
            (Stage::Draining, NodeView::NotReady, VmView::Absent, false),
        ] {
            let local_volume = Some(Blocker::LocalVolume(volume.clone()));
            let machine = MachineView { local_volume, force_deletion: true, ..deleted(stage, node, vm) };
            let step = next(&machine, at(LATE));
            assert_eq!(
                matches!(step, Step::Retry(_, Trouble { reason: Reason::LocalVolume, .. })),
                kept,
                "{machine:?}"
            );
        }
    }

    #[test]
    fn a_vm_is_deleted_only_once_it_is_known_to_be_ours() {
        let deleting = deleted(Stage::Deleting, USABLE, VmView::Unasked);
        check(&deleting, EARLY, &Step::Delete);
        check(&MachineView { verified: false, ..deleting }, EARLY, &Step::ObserveVm);
    }
}
