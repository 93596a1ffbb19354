//! The order in which a deleted machine goes, in every API:
//!
//! ```text
//! guards ─> pre-drain hooks ─> drain ─> pre-terminate hooks ─> VM ─> bootstrap object ─> Node ─> finalizer
//! ```

use std::time::Duration;

use jiff::Timestamp;

use super::step::missing_vm;
use super::{MachineView, NodeView, Note, Stage, Step, Trouble, VmView};
use crate::Reason;
use crate::keep::DISCARD_LOCAL_VOLUMES;
use crate::time::deadline;

/// What may keep the VM of a deleted machine, because the deletion looks like a slip.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeletionGuard {
    NoDeployment,
    /// The machine's deployment has nothing against the deletion.
    Unprotected,
    /// The machine's deployment is protected, and that deployment or its namespace was deleted.
    Protected {
        deployment: String,
    },
    /// The machine was deleted only because something else was.
    DeletedWith(Cascade),
}

/// Something whose deletion takes every Machine with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cascade {
    Namespace,
    /// The CRD of the machine's kind, or of its owner's.
    Crd(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    PreDrain,
    PreTerminate,
}

/// Which kinds of lifecycle hook are set on a machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct Hooks {
    pub pre_drain: bool,
    pub pre_terminate: bool,
}

/// The cluster that a machine's Node is in cannot be reached.
#[derive(Clone, Debug)]
pub struct Outage {
    pub trouble: Trouble,
    /// The machine's Node had registered.
    pub had_node: bool,
    /// The Node had local volumes when it was last seen, and no one has agreed to lose them.
    pub had_local_volumes: bool,
    /// The machine is already held for this outage.
    pub is_reported: bool,
    pub drain_timeout: Option<Duration>,
    /// The annotation with which a user skips the drain.
    pub skip_annotation: &'static str,
}

#[derive(Clone, Debug, Default)]
pub struct Deletion {
    /// This is `None` where the machine's API has no lifecycle hooks.
    pub hooks: Option<Hooks>,
    pub outage: Option<Outage>,
    /// The machine's whole cluster is being deleted, so its pods have nowhere to go.
    pub cluster_is_deleted: bool,
    pub skips_drain: bool,
    pub is_drained: bool,
}

pub(super) fn next(machine: &MachineView, now: Timestamp) -> Step {
    let is_terminating = machine.progress.stage == Stage::Deleting;
    // A machine that entered the drain only to be held there would have passed its pre-drain hooks by.
    let stays_in_stage = is_terminating || machine.deletion.hooks.is_some();
    let hold = |trouble| Step::Retry(if stays_in_stage { machine.progress.stage } else { Stage::Draining }, trouble);
    if !is_terminating && let Some(objection) = objection(machine) {
        return hold(objection);
    }
    match &machine.vm {
        // A class cannot go while a machine that used it exists.
        VmView::NoClass(_) if !machine.may_have_vm => Step::RemoveFinalizer,
        VmView::Trouble(trouble) | VmView::NoClass(trouble) => hold(trouble.clone()),
        VmView::Unasked if is_terminating && machine.verified => Step::Delete,
        VmView::Unasked | VmView::Unfinished | VmView::Awaited => Step::ObserveVm,
        VmView::Present { .. } if !machine.verified => Step::RecordVm,
        _ if is_terminating => Step::Delete,
        // Neither a timeout nor force is consent. A VM that is gone needs none.
        VmView::Present { .. } if let Some(volume) = &machine.local_volume => {
            hold(Trouble::new(Reason::LocalVolume, format!("the VM is kept: {}", volume.advice())))
        }
        VmView::Absent if machine.node.is_ready() && !machine.force_deletion => hold(missing_vm(machine.node)),
        _ if matches!(machine.node, NodeView::NotExpected | NodeView::Absent) => terminate(machine),
        _ => drain(machine, now),
    }
}

fn drain(machine: &MachineView, now: Timestamp) -> Step {
    let deletion = &machine.deletion;
    let stage = machine.progress.stage;
    if let Some(outage) = deletion.outage.as_ref().filter(|outage| outage.had_local_volumes) {
        let message = format!(
            "the VM is kept: it had local volumes when its cluster was last seen, and now {}. \
             To let them go, annotate the Machine {DISCARD_LOCAL_VOLUMES}=true.",
            outage.trouble
        );
        return Step::Retry(stage, Trouble::new(Reason::LocalVolume, message));
    }
    if deletion.cluster_is_deleted || deletion.outage.as_ref().is_some_and(|outage| !outage.had_node) {
        return terminate(machine);
    }
    if stage != Stage::Draining && deletion.hooks.is_some_and(|hooks| hooks.pre_drain) {
        return Step::AwaitHook(Hook::PreDrain);
    }
    if let Some(outage) = &deletion.outage {
        return during_outage(machine, outage, now);
    }
    let is_held = machine.progress.held_since.is_some();
    let is_untroubled = stage == Stage::Running && !is_held && machine.node.is_ready() && !machine.force_deletion;
    // Where there are hooks, users wait for the conditions that a drain sets, even for a vacant Node.
    let may_skip_drain = machine.vacant && is_untroubled && deletion.hooks.is_none();
    match machine.vm {
        VmView::Present { stopped: false } if may_skip_drain => Step::ConfirmVacant,
        _ if stage != Stage::Draining || is_held => Step::Enter(Stage::Draining, Note::Draining(None)),
        _ if deletion.is_drained => terminate(machine),
        VmView::Present { stopped } => Step::Drain { vm_is_down: stopped },
        _ => Step::Drain { vm_is_down: true },
    }
}

fn during_outage(machine: &MachineView, outage: &Outage, now: Timestamp) -> Step {
    let held_since = machine.progress.held_since.filter(|_| outage.is_reported);
    let give_up_at = held_since.zip(outage.drain_timeout).map(|(since, timeout)| deadline(since, timeout));
    if machine.deletion.skips_drain || machine.deletion.is_drained || give_up_at.is_some_and(|due| due <= now) {
        return terminate(machine);
    }
    let message =
        format!("{}; to go on without a drain, annotate the Machine {}", outage.trouble, outage.skip_annotation);
    Step::AwaitCluster(Trouble::new(outage.trouble.reason, message), give_up_at)
}

fn terminate(machine: &MachineView) -> Step {
    if machine.deletion.hooks.is_some_and(|hooks| hooks.pre_terminate) {
        Step::AwaitHook(Hook::PreTerminate)
    } else {
        Step::Enter(Stage::Deleting, Note::DeletingVm)
    }
}

fn objection(machine: &MachineView) -> Option<Trouble> {
    match &machine.guard {
        DeletionGuard::Protected { deployment } => Some(Trouble::new(
            Reason::Protected,
            format!("the VM is kept until MachineDeployment {deployment} loses its machinist/protect annotation"),
        )),
        DeletionGuard::DeletedWith(cascade) if machine.may_have_vm => {
            let (reason, what) = match cascade {
                Cascade::Namespace => (Reason::NamespaceDeleted, "the namespace".into()),
                Cascade::Crd(name) => (Reason::CrdDeleted, format!("the CRD {name}")),
            };
            let remedy = "the VM is kept until the Machine is annotated machinist/protect=false";
            Some(Trouble::new(reason, format!("{what} was deleted, so {remedy}")))
        }
        // Losing its deployment is no consent.
        DeletionGuard::NoDeployment if machine.was_kept && !machine.force_deletion => Some(Trouble::new(
            Reason::Protected,
            "the VM was protected, and is kept until the Machine is labelled force-deletion",
        )),
        DeletionGuard::NoDeployment | DeletionGuard::Unprotected | DeletionGuard::DeletedWith(_) => None,
    }
}

/// What becomes of the Node once the VM is gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeDeletion {
    Skip,
    /// The Node's cluster may come back until this time.
    Wait(Timestamp),
    /// A Node that `may_be_left` does not keep its machine if it cannot be deleted.
    Delete {
        may_be_left: bool,
    },
}

/// After the `timeout`, a Node that cannot be deleted is left behind.
pub fn node_deletion(machine: &MachineView, timeout: Option<Duration>, now: Timestamp) -> NodeDeletion {
    let give_up_at = timeout.map_or(Timestamp::MAX, |timeout| machine.progress.deadline(timeout, now));
    match &machine.deletion.outage {
        Some(_) if machine.deletion.cluster_is_deleted => NodeDeletion::Skip,
        // A control plane that is managed elsewhere outlives its Cluster, and would keep the Node for good.
        None if machine.deletion.cluster_is_deleted => NodeDeletion::Delete { may_be_left: true },
        Some(outage) if outage.had_node && now < give_up_at => NodeDeletion::Wait(give_up_at),
        _ => NodeDeletion::Delete { may_be_left: give_up_at <= now },
    }
}

/// The part of a drain that a step works on. Cluster API gives the parts timeouts and conditions of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DrainPhase {
    Whole,
    Pods,
    Volumes,
    /// DaemonSets' pods end last, since detaching a volume may need one of them.
    DaemonPods,
}

/// How far a drain in phases has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DrainProgress {
    pub pods_evicted: bool,
    pub volumes_awaited_since: Option<Timestamp>,
    pub is_complete: bool,
}

impl DrainProgress {
    /// Returns the phases that are still to come, in their order.
    pub fn remaining(self, skips_pods: bool, skips_volumes: bool) -> Vec<DrainPhase> {
        let phases = [
            (DrainPhase::Pods, skips_pods || self.pods_evicted),
            (DrainPhase::Volumes, skips_volumes || self.is_complete),
            (DrainPhase::DaemonPods, skips_pods || self.is_complete),
        ];
        phases.into_iter().filter(|(_, is_over)| !is_over).map(|(phase, _)| phase).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keep::Blocker;
    use crate::lifecycle::tests::{EARLY, LATE, RUNNING, USABLE, check, machine, trouble};
    use crate::lifecycle::{Progress, next};
    use crate::time::at;

    const BEGIN_DRAIN: Step = Step::Enter(Stage::Draining, Note::Draining(None));
    const TERMINATE: Step = Step::Enter(Stage::Deleting, Note::DeletingVm);
    const NO_HOOKS: Hooks = Hooks { pre_drain: false, pre_terminate: false };
    const BOTH_HOOKS: Hooks = Hooks { pre_drain: true, pre_terminate: true };

    fn deleted(stage: Stage, node: NodeView, vm: VmView) -> MachineView {
        MachineView { deleted: true, ..machine(stage, node, vm) }
    }

    fn with_hooks(hooks: Hooks) -> Deletion {
        Deletion { hooks: Some(hooks), ..Deletion::default() }
    }

    fn outage() -> Outage {
        Outage {
            trouble: trouble(Reason::ClusterUnreachable),
            had_node: true,
            had_local_volumes: false,
            is_reported: true,
            drain_timeout: Some(Duration::from_secs(60)),
            skip_annotation: "skip",
        }
    }

    #[test]
    fn hooks_come_before_the_drain_and_before_the_vm_goes() {
        let drained = |hooks| Deletion { is_drained: true, ..with_hooks(hooks) };
        let cluster_deleted = |hooks| Deletion { cluster_is_deleted: true, ..with_hooks(hooks) };
        for (stage, node, deletion, expected) in [
            (Stage::Running, USABLE, with_hooks(BOTH_HOOKS), Step::AwaitHook(Hook::PreDrain)),
            (Stage::Running, USABLE, with_hooks(NO_HOOKS), BEGIN_DRAIN),
            // A hook that is added once the drain has begun comes too late.
            (Stage::Draining, USABLE, with_hooks(BOTH_HOOKS), Step::Drain { vm_is_down: false }),
            (Stage::Draining, USABLE, drained(BOTH_HOOKS), Step::AwaitHook(Hook::PreTerminate)),
            (Stage::Draining, USABLE, drained(NO_HOOKS), TERMINATE),
            (Stage::Running, NodeView::Absent, with_hooks(BOTH_HOOKS), Step::AwaitHook(Hook::PreTerminate)),
            (Stage::Running, USABLE, cluster_deleted(BOTH_HOOKS), Step::AwaitHook(Hook::PreTerminate)),
            (Stage::Running, USABLE, cluster_deleted(NO_HOOKS), TERMINATE),
            (Stage::Deleting, USABLE, with_hooks(BOTH_HOOKS), Step::Delete),
        ] {
            check(&MachineView { deletion, vacant: true, ..deleted(stage, node, RUNNING) }, EARLY, &expected);
        }
    }

    #[test]
    fn a_hold_does_not_pass_a_hook_by() {
        let down = trouble(Reason::DriverUnavailable);
        let machine = deleted(Stage::Running, USABLE, VmView::Trouble(down.clone()));
        check(&MachineView { deletion: with_hooks(NO_HOOKS), ..machine }, EARLY, &Step::Retry(Stage::Running, down));
    }

    #[test]
    fn a_ready_node_puts_the_word_of_a_cloud_in_doubt_but_not_that_of_a_provider() {
        check(
            &deleted(Stage::Draining, USABLE, VmView::Absent),
            LATE,
            &Step::Retry(Stage::Draining, missing_vm(USABLE)),
        );
        check(&deleted(Stage::Draining, USABLE, VmView::Deleted), LATE, &Step::Drain { vm_is_down: true });
    }

    #[test]
    fn an_outage_holds_the_drain_until_its_timeout_or_the_users_word() {
        let step = |outage, skips_drain, now| {
            let machine = MachineView {
                progress: Progress { stage: Stage::Running, since: Some(at(0)), held_since: Some(at(0)) },
                deletion: Deletion { outage: Some(outage), skips_drain, ..with_hooks(NO_HOOKS) },
                ..deleted(Stage::Running, NodeView::Unseen, RUNNING)
            };
            next(&machine, at(now))
        };
        let held = Trouble::new(Reason::ClusterUnreachable, "why; to go on without a drain, annotate the Machine skip");
        for (outage, skips_drain, now, expected) in [
            (outage(), false, EARLY, Step::AwaitCluster(held.clone(), Some(at(61)))),
            (outage(), false, LATE, TERMINATE),
            (outage(), true, EARLY, TERMINATE),
            (Outage { had_node: false, ..outage() }, false, EARLY, TERMINATE),
            (Outage { drain_timeout: None, ..outage() }, false, LATE, Step::AwaitCluster(held.clone(), None)),
            // The time of a hold for another reason does not count.
            (Outage { is_reported: false, ..outage() }, false, LATE, Step::AwaitCluster(held, None)),
        ] {
            assert_eq!(step(outage, skips_drain, now), expected);
        }
        let kept = step(Outage { had_local_volumes: true, ..outage() }, true, LATE);
        assert!(matches!(kept, Step::Retry(_, Trouble { reason: Reason::LocalVolume, .. })), "{kept:?}");
    }

    #[test]
    fn a_node_is_left_behind_only_after_its_timeout_or_with_its_cluster() {
        let unreachable = || Deletion { outage: Some(outage()), ..Deletion::default() };
        let minute = Some(Duration::from_secs(60));
        for (deletion, timeout, now, expected) in [
            (Deletion::default(), None, LATE, NodeDeletion::Delete { may_be_left: false }),
            (Deletion::default(), minute, EARLY, NodeDeletion::Delete { may_be_left: false }),
            (Deletion::default(), minute, LATE, NodeDeletion::Delete { may_be_left: true }),
            (unreachable(), minute, EARLY, NodeDeletion::Wait(at(61))),
            (unreachable(), minute, LATE, NodeDeletion::Delete { may_be_left: true }),
            (Deletion { cluster_is_deleted: true, ..unreachable() }, None, EARLY, NodeDeletion::Skip),
        ] {
            let machine = MachineView { deletion, ..deleted(Stage::Deleting, USABLE, VmView::Deleted) };
            assert_eq!(node_deletion(&machine, timeout, at(now)), expected);
        }
    }

    #[test]
    fn a_drain_in_phases_goes_on_where_it_stopped() {
        use DrainPhase::{DaemonPods, Pods, Volumes};
        let new = DrainProgress::default();
        let evicted = DrainProgress { pods_evicted: true, ..new };
        for (progress, skips_pods, skips_volumes, expected) in [
            (new, false, false, &[Pods, Volumes, DaemonPods][..]),
            (new, true, false, &[Volumes]),
            (new, false, true, &[Pods, DaemonPods]),
            (evicted, false, false, &[Volumes, DaemonPods]),
            (DrainProgress { is_complete: true, ..evicted }, false, false, &[]),
        ] {
            assert_eq!(progress.remaining(skips_pods, skips_volumes), expected);
        }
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
        let sound = vacant(Stage::Running, USABLE, RUNNING);
        let begin = Step::Enter(Stage::Draining, Note::Draining(None));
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
        let protected = DeletionGuard::Protected { deployment: "pool".into() };
        for (guard, was_kept, force_deletion, kept) in [
            (protected.clone(), false, false, true),
            (protected, true, true, true),
            (DeletionGuard::NoDeployment, true, true, false),
            (DeletionGuard::NoDeployment, true, false, true),
            (DeletionGuard::Unprotected, true, false, false),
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
