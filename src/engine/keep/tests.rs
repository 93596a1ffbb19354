use super::*;

const REMOVALS: [Removal; 6] = [
    Removal::Consolidation,
    Removal::Emptiness,
    Removal::Replacement,
    Removal::Maintenance,
    Removal::NodeDeletion,
    Removal::MachineDeletion,
];

fn pod() -> Pod {
    Pod { name: "ns/web".into(), ready: true, ..Pod::default() }
}

fn exhausted() -> Budget {
    Budget { name: "ns/web".into(), ..Budget::default() }
}

/// Returns one character for each of the `REMOVALS`: `k` if a blocker keeps the node, and `-` if none does.
fn blocked_removals(node: &Node) -> String {
    REMOVALS.iter().map(|&removal| if blockers(node, removal).is_empty() { '-' } else { 'k' }).collect()
}

#[test]
fn each_kind_of_pod_keeps_its_node_from_the_removals_that_would_lose_it() {
    let of = |controller, eviction_preference| Pod { controller, eviction_preference, ..pod() };
    let protected = EvictionPreference::Protected("do-not-disrupt");
    let budgets = vec![Arc::new(exhausted())];
    for (pod, expected) in [
        (pod(), "------"),
        (of(Controller::None, EvictionPreference::Unspecified), "kkkk--"),
        (of(Controller::Job, EvictionPreference::Unspecified), "kkkk--"),
        (of(Controller::None, EvictionPreference::SafeToEvict), "------"),
        (of(Controller::Job, EvictionPreference::SafeToEvict), "------"),
        (of(Controller::None, EvictionPreference::Skip), "------"),
        (of(Controller::Other, protected), "kkkkkk"),
        (of(Controller::DaemonSet, protected), "------"),
        (of(Controller::Kubelet, protected), "------"),
        (Pod { phase: Phase::Pending, ..of(Controller::None, EvictionPreference::Unspecified) }, "kkkk--"),
        (Pod { phase: Phase::Finished, ..of(Controller::Job, protected) }, "------"),
        (Pod { terminating: true, ..of(Controller::None, protected) }, "------"),
        (Pod { budgets: budgets.clone(), ..of(Controller::Other, EvictionPreference::SafeToEvict) }, "kkkkkk"),
        (Pod { budgets, ..of(Controller::None, EvictionPreference::Unspecified) }, "kkkkkk"),
    ] {
        assert_eq!(blocked_removals(&Node { pods: vec![pod.clone()], ..Node::default() }), expected, "{pod:?}");
    }
}

#[test]
fn volumes_and_annotations_keep_a_node_without_pods() {
    let local_volumes = vec![LocalVolume { name: "disk".into(), claim: "db/data".into() }];
    let marked = |forbids| Node { marks: vec![Mark { annotation: "mark", forbids }], ..Node::default() };
    for (node, expected) in [
        (Node { local_volumes: local_volumes.clone(), ..Node::default() }, "kkk-k-"),
        (Node { local_volumes, may_discard_volumes: true, ..Node::default() }, "------"),
        (marked(Forbids::Consolidation), "k-----"),
        (marked(Forbids::ScaleDown), "kk----"),
        (marked(Forbids::Disruption), "kkkk--"),
    ] {
        assert_eq!(blocked_removals(&node), expected, "{node:?}");
    }
}

#[test]
fn a_budget_keeps_a_node_exactly_when_the_eviction_api_would_refuse() {
    let roomy = Budget { room: 1, ..exhausted() };
    let lenient = Budget { lets_unready_pods_go: true, ..exhausted() };
    let unready = Pod { ready: false, ..pod() };
    let pending = Pod { ready: false, phase: Phase::Pending, ..pod() };
    // Each case expects two answers: whether the eviction is refused, and whether it is charged to a budget.
    for (pod, budgets, expected) in [
        (pod(), vec![], (false, false)),
        (pod(), vec![roomy.clone()], (false, true)),
        (pod(), vec![exhausted()], (true, true)),
        (pod(), vec![lenient.clone()], (true, true)),
        (unready.clone(), vec![lenient.clone()], (false, false)),
        (unready.clone(), vec![exhausted()], (true, true)),
        (unready.clone(), vec![roomy.clone()], (false, true)),
        (unready, vec![lenient, roomy.clone()], (true, false)),
        (pending.clone(), vec![exhausted()], (false, false)),
        (pending, vec![exhausted(), roomy], (false, false)),
    ] {
        let pod = Pod { budgets: budgets.into_iter().map(Arc::new).collect(), ..pod };
        assert_eq!((pod.blocker(Removal::Replacement).is_some(), pod.charged_budget().is_some()), expected, "{pod:?}");
    }
}

#[test]
fn a_blocker_that_only_a_person_can_lift_comes_first() {
    let pods = [Controller::Job, Controller::None].map(|controller| Pod { controller, ..pod() }).into();
    let found = blockers(&Node { pods, ..Node::default() }, Removal::Replacement);
    assert_eq!(
        found.iter().map(Blocker::reason).collect::<Vec<_>>(),
        [crate::Reason::PodWithoutController, crate::Reason::RunningJob]
    );
}
