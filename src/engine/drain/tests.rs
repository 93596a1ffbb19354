use std::sync::Arc;

use super::*;
use crate::keep::Budget;
use crate::time::at;

const TEN_MINUTES: Option<Duration> = Some(Duration::from_secs(600));

fn drain(pods: &[PodView]) -> Drain<'_> {
    Drain {
        removal: Removal::Replacement,
        policy: Policy::default(),
        started: at(0),
        force_requested: false,
        vm_is_down: false,
        dead_at: None,
        blocker: None,
        pods,
        volumes: &[],
    }
}

fn pod() -> PodView {
    PodView { pod: keep::Pod { name: "ns/web".into(), ready: true, ..Default::default() }, ..Default::default() }
}

fn with(change: impl FnOnce(&mut keep::Pod)) -> PodView {
    let mut view = pod();
    change(&mut view.pod);
    view
}

fn daemon() -> PodView {
    PodView { tolerates_cordon: true, ..with(|pod| pod.controller = Controller::DaemonSet) }
}

fn budget(name: &str) -> Budget {
    Budget { name: name.into(), ..Budget::default() }
}

fn refused(second: i64, budgets: &[Budget]) -> [PodView; 1] {
    [PodView {
        refusal: Some(Refusal { at: at(second), message: "no".into(), outdated: true }),
        ..with(|pod| pod.budgets = budgets.iter().cloned().map(Arc::new).collect())
    }]
}

/// Returns the pods that are evicted, the pods that are deleted, and the second of the next reconcile.
#[track_caller]
fn actions(drain: &Drain, now: i64) -> (Vec<usize>, Vec<usize>, i64) {
    match plan(drain, at(now)) {
        Plan::Continue(next) => (next.evict, next.delete, next.requeue_at.as_second()),
        other => panic!("the drain ended: {other:?}"),
    }
}

#[track_caller]
fn wait(drain: &Drain, now: i64) -> String {
    match plan(drain, at(now)) {
        Plan::Continue(Continuation { wait: Some(wait), .. }) => wait.to_string(),
        other => panic!("the drain waits for nothing: {other:?}"),
    }
}

#[test]
fn an_order_begins_once_the_pods_of_all_lower_ones_are_gone() {
    let of = |order, critical| PodView { critical, order, ..pod() };
    let ending = PodView { ends_at: Some(at(30)), ..of(-5, false) };
    for (pods, evicted) in [
        (vec![of(10, false), of(0, false), of(-5, false), of(-5, false)], vec![2, 3]),
        (vec![of(10, false), of(0, false), ending], vec![]),
        (vec![of(10, false), of(0, true), of(0, false)], vec![2]),
        (vec![of(10, false), of(0, true)], vec![1]),
    ] {
        assert_eq!(actions(&drain(&pods), 1).0, evicted);
    }
}

#[test]
fn everything_goes_but_the_pods_that_end_with_their_node() {
    let static_pod = with(|pod| pod.controller = Controller::Kubelet);
    let skipped = with(|pod| pod.eviction_preference = EvictionPreference::Skip);
    let pods = [static_pod, skipped, pod(), PodView { ends_at: Some(at(3)), ..pod() }];
    assert_eq!(actions(&drain(&pods), 1), (vec![2], vec![], 13));
    assert_eq!(plan(&drain(&pods[..2]), at(1)), Plan::Done);
    let finished = PodView { ends_at: Some(at(0)), ..with(|pod| pod.phase = Phase::Finished) };
    assert_eq!(plan(&drain(&[finished]), at(1)), Plan::Done);
}

#[test]
fn ordinary_pods_go_first_then_critical_ones_then_volumes_then_daemons() {
    let critical = |view| PodView { critical: true, ..view };
    let pods = [critical(daemon()), daemon(), critical(pod()), pod()];
    let volumes = ["data".to_owned()];
    for (pods, volumes, evicted) in [
        (&pods[..], &volumes[..], vec![3]),
        (&pods[..3], &volumes, vec![2]),
        (&pods[..2], &volumes, vec![]),
        (&pods[..2], &[], vec![1]),
        (&pods[..1], &[], vec![0]),
    ] {
        assert_eq!(actions(&Drain { volumes, ..drain(pods) }, 1).0, evicted);
    }
    let stopping = [critical(pod()), PodView { ends_at: Some(at(30)), ..pod() }];
    assert_eq!(actions(&drain(&stopping), 1).0, [0; 0]);
}

#[test]
fn a_daemon_is_ended_once_and_only_if_its_vm_goes() {
    let [turned_down] = refused(1, &[budget("a")]);
    assert_eq!(actions(&drain(&[PodView { refusal: turned_down.refusal, ..daemon() }]), 1).1, [0]);
    assert_eq!(actions(&drain(&[PodView { ends_at: Some(at(30)), ..daemon() }]), 1).0, [0; 0]);
    for replacement in [PodView { created: at(1), ..daemon() }, PodView { replaces_daemon: true, ..daemon() }] {
        assert_eq!(plan(&drain(&[replacement]), at(99)), Plan::Done);
    }
    assert_eq!(plan(&Drain { removal: Removal::Maintenance, ..drain(&[daemon()]) }, at(1)), Plan::Done);
    assert_eq!(plan(&Drain { vm_is_down: true, ..drain(&[daemon()]) }, at(1)), Plan::Done);
}

#[test]
fn a_pod_that_never_ends_is_named_and_then_left_to_end_with_its_vm() {
    let pods = [PodView { ends_at: Some(at(30)), ..pod() }];
    assert_eq!(wait(&drain(&pods), 40), "pod ns/web has outlived its grace period");
    assert_eq!(actions(&drain(&pods), 89), (vec![], vec![], 90));
    assert_eq!(plan(&drain(&pods), at(90)), Plan::Done);
}

#[test]
fn f6_a_refused_eviction_is_repeated_at_a_bounded_rate() {
    let blocked = refused(5, &[budget("a")]);
    assert_eq!(actions(&drain(&blocked), 6), (vec![], vec![], 25));
    assert_eq!(actions(&drain(&blocked), 25).0, [0]);
    let unblocked = refused(5, &[Budget { room: 1, ..budget("a") }]);
    assert_eq!(actions(&drain(&unblocked), 5), (vec![], vec![], 6));
    assert_eq!(actions(&drain(&unblocked), 6).0, [0]);
    let mut refused_despite_room = unblocked;
    refused_despite_room[0].refusal.as_mut().unwrap().outdated = false;
    assert_eq!(actions(&drain(&refused_despite_room), 6), (vec![], vec![], 25));
}

#[test]
fn f6_the_wait_names_the_pod_and_its_budgets() {
    let impossible = Budget { never_has_room: true, ..budget("ns/a") };
    for (budgets, expected) in [
        (vec![], "the eviction of pod ns/web was refused: no"),
        (vec![budget("ns/a")], "PodDisruptionBudget ns/a allows no eviction of pod ns/web"),
        (vec![impossible], "PodDisruptionBudget ns/a is misconfigured and requires zero voluntary evictions"),
        (vec![budget("ns/a"), budget("ns/b")], "it has several PodDisruptionBudgets (ns/a, ns/b)"),
    ] {
        let message = wait(&drain(&refused(0, &budgets)), 1);
        assert!(message.contains("pod ns/web") && message.ends_with(expected), "{message}");
    }
}

#[test]
fn each_retry_adds_twenty_seconds_to_the_eviction_timeout() {
    let policy = Policy::new(None, Some(2));
    let after_refusal = |second, now| actions(&Drain { policy, ..drain(&refused(second, &[budget("a")])) }, now);
    assert_eq!(after_refusal(30, 35), (vec![], vec![], 41));
    assert_eq!(after_refusal(30, 41).0, [0]);
    assert_eq!(after_refusal(41, 41).1, [0]);
}

#[test]
fn force_needs_a_reason() {
    let pods = refused(590, &[budget("a")]);
    let usual = drain(&pods);
    let force = |why| Plan::Force { pods: vec![0], why };
    assert_eq!(actions(&usual, 99_999), (vec![0], vec![], 100_019));
    assert_eq!(plan(&Drain { force_requested: true, ..usual }, at(1)), force(Forced::Requested));
    assert_eq!(plan(&Drain { vm_is_down: true, ..usual }, at(1)), force(Forced::VmIsDown));

    let timed = Drain { policy: Policy::new(TEN_MINUTES, None), ..usual };
    assert_eq!(actions(&timed, 600), (vec![], vec![], 601));
    assert_eq!(plan(&timed, at(601)), force(Forced::Timeout));
}

#[test]
fn a_node_that_is_not_ready_keeps_its_protections_until_it_is_dead() {
    let pods = [with(|pod| pod.eviction_preference = EvictionPreference::Protected("do-not-disrupt"))];
    let unready = Drain { dead_at: dead_at(at(100), TEN_MINUTES), ..drain(&pods) };
    assert_eq!(actions(&unready, 700), (vec![], vec![], 701));
    assert_eq!(plan(&unready, at(701)), Plan::Force { pods: vec![0], why: Forced::NodeIsDead });
}

#[test]
fn volumes_are_awaited_until_a_timeout() {
    let attached = Drain { volumes: &["data".to_owned()], ..drain(&[]) };
    assert_eq!(wait(&attached, 99_999), "waiting for volume data to detach");
    let timed = Drain { policy: Policy::new(TEN_MINUTES, None), ..attached };
    assert_eq!(plan(&timed, at(601)), Plan::Force { pods: vec![], why: Forced::Timeout });
}

#[test]
fn the_status_says_when_force_will_come() {
    let status = |policy, pods: &[PodView]| {
        let drain = Drain { policy, ..drain(pods) };
        drain.status(&plan(&drain, at(1))).map(|status| (status.blocked, status.forced_at))
    };
    let limited = Policy::new(TEN_MINUTES, Some(2));
    assert_eq!(status(limited, &[pod()]), Some((false, Some(at(600)))));
    assert_eq!(status(limited, &refused(0, &[])), Some((true, Some(at(40)))));
    assert_eq!(status(Policy::NEVER_FORCE, &refused(0, &[])), Some((true, None)));
    assert_eq!(status(limited, &[]), None);
}

#[test]
fn a_pod_that_comes_back_matters_only_to_a_budget_and_is_evicted_slowly() {
    let back = |change: fn(&mut keep::Pod)| {
        let mut view = with(|pod| pod.budgets = vec![Arc::new(budget("a"))]);
        change(&mut view.pod);
        PodView { tolerates_cordon: true, created: at(5), ..view }
    };
    let pods = [back(|_| ())];
    assert_eq!(actions(&drain(&pods), 6), (vec![], vec![], 25));
    assert_eq!(wait(&drain(&pods), 6), "pod ns/web tolerates the cordon, and came after it");
    assert_eq!(actions(&drain(&pods), 25).0, [0]);
    assert_eq!(actions(&Drain { started: at(6), ..drain(&pods) }, 6).0, [0]);
    for harmless in [
        back(|pod| pod.budgets.clear()),
        back(|pod| pod.ready = false),
        PodView { ends_at: Some(at(55)), ..back(|_| ()) },
    ] {
        assert_eq!(plan(&drain(&[harmless]), at(25)), Plan::Done);
    }
}

#[test]
fn a_blocker_is_awaited_while_the_other_pods_go() {
    let pods = [with(|pod| pod.controller = Controller::Job), pod()];
    assert_eq!(actions(&drain(&pods), 0).0, [1]);
    assert_eq!(wait(&drain(&pods), 0), "pod ns/web belongs to a Job that is still running");
    assert_eq!(actions(&Drain { removal: Removal::MachineDeletion, ..drain(&pods) }, 0).0, [0, 1]);

    let blocker = Blocker::ProtectedNode { node: "one".into(), annotation: "do-not-disrupt" };
    let protected = Drain { blocker: Some(&blocker), ..drain(&pods) };
    assert_eq!(actions(&protected, 0).0, [0; 0]);
    assert_eq!(wait(&protected, 0), "node one is protected by do-not-disrupt");
}

#[test]
fn under_a_grace_period_a_protected_pod_is_deleted_in_time_to_end_with_it() {
    let protected = with(|pod| pod.eviction_preference = EvictionPreference::Protected("mark"));
    let pods = [PodView { grace_period: Duration::from_secs(100), ..protected }, daemon()];
    let policy = Policy { timeout: TEN_MINUTES, ends_pods_in_time: true, ..Policy::default() };
    let in_time = Drain { policy, ..drain(&pods) };
    assert_eq!(actions(&in_time, 490), (vec![], vec![], 501));
    assert_eq!(actions(&in_time, 501), (vec![], vec![0], 521));
    let at_the_end = Drain { policy: Policy::new(TEN_MINUTES, None), ..in_time };
    assert_eq!(actions(&at_the_end, 501), (vec![], vec![], 521));
}
