use std::sync::Arc;

use super::*;
use crate::keep::{self, Blocker, Budget, EvictionPreference, Removal, Succession};
use crate::time::at;

#[test]
fn a_pod_is_released_only_where_its_deployment_has_none_to_spare() {
    use Departure::{Evict, Release, Wait};
    for (available, budget_room, expected) in [
        (1, None, [Release { needed: 1 }, Wait, Wait]),
        (2, None, [Evict, Release { needed: 1 }, Wait]),
        (9, None, [Evict, Evict, Evict]),
        (3, Some(0), [Release { needed: 3 }, Wait, Wait]),
        (4, Some(1), [Evict, Release { needed: 3 }, Wait]),
    ] {
        let mut replicas = Replicas { available, budget_room, has_released_pod: false };
        assert_eq!([(); 3].map(|()| replicas.next_departure()), expected, "{available} {budget_room:?}");
    }
}

#[test]
fn a_released_pod_is_evicted_once_its_successor_is_ready_and_is_never_left_behind() {
    use Failure::{NotCreated, NotReady};
    use Step::{Evict, GiveBack, Wait};
    let seconds = Duration::from_secs;
    let ready = Progress {
        may_overlap: true,
        replicas: 1,
        existing: 1,
        available: 1,
        available_since: at(20),
        min_ready: Duration::ZERO,
        progress_deadline: seconds(600),
    };
    let starting = Progress { available: 0, ..ready };
    let of = |deployment| Released {
        since: at(0),
        needed: 1,
        is_ready: true,
        drain: DrainState::Running,
        budget_has_room: true,
        deployment: Some(deployment),
    };
    for (name, released, now, expected) in [
        ("ready", of(ready), 20, Evict),
        ("ready, after a long outage of the manager", of(ready), 9999, Evict),
        ("starting", of(starting), 599, Wait(at(600))),
        ("too slow", of(starting), 600, GiveBack(Some(NotReady))),
        ("no deadline", of(Progress { progress_deadline: Duration::MAX, ..starting }), 0, Wait(at(1800))),
        ("not ready for long enough", of(Progress { min_ready: seconds(30), ..ready }), 49, Wait(at(50))),
        ("not created yet", of(Progress { existing: 0, ..starting }), 59, Wait(at(60))),
        ("never created", of(Progress { existing: 0, ..starting }), 60, GiveBack(Some(NotCreated))),
        ("the budget lags", Released { budget_has_room: false, ..of(ready) }, 20, Wait(at(600))),
        (
            "one of three",
            Released { needed: 3, ..of(Progress { replicas: 3, existing: 3, ..ready }) },
            0,
            Wait(at(600)),
        ),
        ("scaled down", Released { needed: 3, ..of(ready) }, 20, Evict),
        ("scaled to zero", of(Progress { replicas: 0, ..ready }), 20, GiveBack(None)),
        ("changed to Recreate", of(Progress { may_overlap: false, ..starting }), 20, GiveBack(None)),
        ("deleted", Released { deployment: None, ..of(ready) }, 20, GiveBack(None)),
        ("the drain is taken back", Released { drain: DrainState::Over, ..of(ready) }, 20, GiveBack(None)),
        ("it serves no more", Released { is_ready: false, ..of(starting) }, 20, Evict),
        ("another manager's", Released { drain: DrainState::Unknown, ..of(ready) }, 20, Wait(at(3600))),
        ("nobody's", Released { drain: DrainState::Unknown, ..of(ready) }, 3600, GiveBack(None)),
    ] {
        assert_eq!(released.next(at(now)), expected, "{name}");
    }
}

#[test]
fn two_pods_overlap_only_where_nothing_says_that_they_must_not() {
    let budget = |asks_first| Arc::new(Budget { name: "ns/web".into(), asks_first, ..Budget::default() });
    let plain = keep::Pod { budgets: vec![budget(false)], ..keep::Pod::default() };
    let asking = keep::Pod { budgets: vec![budget(true)], ..keep::Pod::default() };
    let twice = keep::Pod { budgets: vec![budget(false); 2], ..keep::Pod::default() };
    let protected = keep::Pod { eviction_preference: EvictionPreference::Protected("x"), ..keep::Pod::default() };
    let of = |pod, opt_ins: &[bool]| Facts {
        pod,
        strategy: Some(Strategy::Surges),
        opt_ins: opt_ins.into(),
        exclusive_volume: None,
        tolerates_drain: false,
        would_leave_budget: false,
        recent_failure: None,
        refusal: None,
    };
    let opted_in = || of(&plain, &[true]);
    for (facts, expected) in [
        (of(&plain, &[]), None),
        (of(&asking, &[]), Some(Obstacle::BudgetAsksFirst("ns/web".into()))),
        (of(&asking, &[true]), None),
        (of(&plain, &[true, false]), Some(Obstacle::OptedOut)),
        (of(&twice, &[true]), Some(Obstacle::SeveralBudgets)),
        (of(&protected, &[true]), Some(Obstacle::Protected)),
        (Facts { strategy: None, ..opted_in() }, Some(Obstacle::NoDeployment)),
        (Facts { strategy: Some(Strategy::Recreate), ..opted_in() }, Some(Obstacle::Recreate)),
        (Facts { strategy: Some(Strategy::NoSurge), ..opted_in() }, Some(Obstacle::NoSurge)),
        (Facts { exclusive_volume: Some("data"), ..opted_in() }, Some(Obstacle::Volume("data".into()))),
        (Facts { tolerates_drain: true, ..opted_in() }, Some(Obstacle::ToleratesDrain)),
        (Facts { would_leave_budget: true, ..opted_in() }, Some(Obstacle::BudgetSelectsRevision)),
        (Facts { recent_failure: Some(Failure::NotReady), ..opted_in() }, Some(Obstacle::Failed(Failure::NotReady))),
    ] {
        assert_eq!(facts.clone().obstacle(), expected, "{facts:?}");
    }
}

#[test]
fn a_successor_lifts_a_budget_and_its_failure_stops_only_consolidation() {
    let blockers = |succession, budget: Option<bool>| {
        let budget = budget.map(|yields_to_surge| Arc::new(Budget { yields_to_surge, ..Budget::default() }));
        let pod = keep::Pod { ready: true, succession, budgets: Vec::from_iter(budget), ..keep::Pod::default() };
        [Removal::Consolidation, Removal::Replacement].map(|removal| pod.blocker(removal).as_ref().map(Blocker::reason))
    };
    let [budget, not_ready] = [crate::Reason::PodDisruptionBudget, crate::Reason::SuccessorNotReady].map(Some);
    assert_eq!(blockers(Succession::MayStartFirst, Some(true)), [None, None]);
    assert_eq!(blockers(Succession::MayStartFirst, Some(false)), [budget, budget]);
    assert_eq!(blockers(Succession::Started, Some(false)), [None, None]);
    assert_eq!(blockers(Succession::AfterEviction, Some(true)), [budget, budget]);
    assert_eq!(blockers(Succession::Failed, Some(true)), [not_ready, budget]);
    assert_eq!(blockers(Succession::Failed, None), [not_ready, None]);
}
