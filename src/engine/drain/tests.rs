use super::*;
use crate::time::at;

fn drain(pods: &[PodView]) -> Drain<'_> {
    let policy = Policy::new(Duration::from_secs(600), None);
    Drain { policy, started: at(0), force_requested: false, vm_is_down: false, unattended: false, pods, volumes: &[] }
}

fn pod() -> PodView {
    PodView { name: "ns/web".into(), ..Default::default() }
}

fn budget(name: &str) -> Budget {
    Budget { name: name.into(), has_room: false, never_has_room: false }
}

fn refused(second: i64, budgets: &[Budget]) -> [PodView; 1] {
    [PodView {
        refusal: Some(Refusal { at: at(second), message: "no".into(), outdated: true }),
        budgets: budgets.to_vec(),
        ..pod()
    }]
}

/// What is evicted, what is deleted, and when to look again.
#[track_caller]
fn actions(drain: &Drain, now: i64) -> (Vec<usize>, Vec<usize>, i64) {
    match plan(drain, at(now)) {
        Plan::Continue { evict, delete, look_again, .. } => (evict, delete, look_again.as_second()),
        other => panic!("the drain ended: {other:?}"),
    }
}

#[track_caller]
fn wait(drain: &Drain, now: i64) -> String {
    match plan(drain, at(now)) {
        Plan::Continue { wait: Some(wait), .. } => wait.to_string(),
        other => panic!("the drain waits for nothing: {other:?}"),
    }
}

#[test]
fn everything_goes_but_the_pods_that_end_with_their_node() {
    let pods = [PodView { stays: true, ..pod() }, pod(), PodView { ends_at: Some(at(3)), ..pod() }];
    assert_eq!(actions(&drain(&pods), 1), (vec![1], vec![], 13));
    assert_eq!(plan(&drain(&pods[..1]), at(1)), Plan::Done);
    assert_eq!(plan(&drain(&[PodView { finished: true, ends_at: Some(at(0)), ..pod() }]), at(1)), Plan::Done);
    assert_eq!(wait(&drain(&pods), 13), "pod ns/web has outlived its grace period");
}

#[test]
fn f6_a_refused_eviction_is_repeated_at_a_bounded_rate() {
    let blocked = refused(5, &[budget("a")]);
    assert_eq!(actions(&drain(&blocked), 6), (vec![], vec![], 25));
    assert_eq!(actions(&drain(&blocked), 25).0, [0]);
    let unblocked = refused(5, &[Budget { has_room: true, ..budget("a") }]);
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
        (vec![budget("ns/a")], "pod ns/web waits for room in PodDisruptionBudget ns/a"),
        (vec![impossible], "PodDisruptionBudget ns/a is misconfigured and requires zero voluntary evictions"),
        (vec![budget("ns/a"), budget("ns/b")], "it has several PodDisruptionBudgets (ns/a, ns/b)"),
    ] {
        let said = wait(&drain(&refused(0, &budgets)), 1);
        assert!(said.contains("pod ns/web") && said.ends_with(expected), "{said}");
    }
}

#[test]
fn each_retry_is_twenty_seconds_of_patience() {
    let policy = Policy::new(Duration::from_secs(600), Some(2));
    let after_refusal = |second, now| actions(&Drain { policy, ..drain(&refused(second, &[budget("a")])) }, now);
    assert_eq!(after_refusal(30, 35), (vec![], vec![], 41));
    assert_eq!(after_refusal(30, 41).0, [0]);
    assert_eq!(after_refusal(41, 41).1, [0]);
}

#[test]
fn force_needs_a_reason() {
    let pods = refused(590, &[budget("a")]);
    let force = |why| Plan::Force { pods: vec![0], why };
    assert_eq!(actions(&drain(&pods), 600), (vec![], vec![], 601));
    assert_eq!(plan(&drain(&pods), at(601)), force(Forced::Timeout));

    let never = Drain { policy: Policy::NEVER_FORCE, ..drain(&pods) };
    assert_eq!(actions(&never, 99_999), (vec![0], vec![], 100_019));
    assert_eq!(plan(&Drain { force_requested: true, ..never }, at(1)), force(Forced::Requested));
    assert_eq!(plan(&Drain { vm_is_down: true, ..never }, at(1)), force(Forced::VmIsDown));
}

#[test]
fn volumes_are_awaited_until_the_timeout() {
    let attached = Drain { volumes: &["data".to_owned()], ..drain(&[]) };
    assert_eq!(wait(&attached, 1), "waiting for volume data to detach");
    assert_eq!(plan(&attached, at(601)), Plan::Force { pods: vec![], why: Forced::Timeout });
}

#[test]
fn the_outlook_says_when_force_will_come() {
    let outlook = |policy, pods: &[PodView]| {
        let drain = Drain { policy, ..drain(pods) };
        drain.outlook(&plan(&drain, at(1))).map(|outlook| (outlook.blocked, outlook.forced_at))
    };
    let impatient = Policy::new(Duration::from_secs(600), Some(2));
    assert_eq!(outlook(impatient, &[pod()]), Some((false, Some(at(600)))));
    assert_eq!(outlook(impatient, &refused(0, &[])), Some((true, Some(at(40)))));
    assert_eq!(outlook(Policy::NEVER_FORCE, &refused(0, &[])), Some((true, None)));
    assert_eq!(outlook(impatient, &[]), None);
}

#[test]
fn a_pod_that_comes_back_matters_only_to_a_budget_and_is_evicted_slowly() {
    let back = PodView { tolerates_cordon: true, created: at(5), ready: true, budgets: vec![budget("a")], ..pod() };
    let pods = [back.clone()];
    assert_eq!(actions(&drain(&pods), 6), (vec![], vec![], 25));
    assert_eq!(wait(&drain(&pods), 6), "pod ns/web tolerates the cordon, and came after it");
    assert_eq!(actions(&drain(&pods), 25).0, [0]);
    assert_eq!(actions(&Drain { started: at(6), ..drain(&pods) }, 6).0, [0]);
    for harmless in [
        PodView { budgets: vec![], ..back.clone() },
        PodView { ready: false, ..back.clone() },
        PodView { ends_at: Some(at(55)), ..back },
    ] {
        assert_eq!(plan(&drain(&[harmless]), at(25)), Plan::Done);
    }
}

#[test]
fn a_spared_pod_is_awaited_and_an_unattended_one_is_not() {
    assert_eq!(actions(&drain(&[PodView { spared: true, ..pod() }]), 0).0, [0; 0]);
    assert_eq!(plan(&drain(&[PodView { spared: true, finished: true, ..pod() }]), at(0)), Plan::Done);
    assert_eq!(actions(&Drain { unattended: true, ..drain(&[pod()]) }, 0).0, [0]);
    let evicted = [PodView { ends_at: Some(at(30)), ..pod() }];
    assert_eq!(plan(&Drain { unattended: true, ..drain(&evicted) }, at(0)), Plan::Done);
}
