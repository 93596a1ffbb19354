//! Property tests: no remover takes a node for which [`blockers`] finds a blocker, whatever is on the node.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::autoscale::health::NodeState;
use crate::autoscale::screen;
use crate::disrupt::DisruptionReason;
use crate::drain::{self, Drain, PodView, Policy, Refusal};
use crate::keep::*;
use crate::lifecycle::{self, MachineView, NodeView, Stage, Step, VmView};
use crate::rollout::forecast::{Pool, Set};
use crate::rollout::set::{Kept, Member};
use crate::rollout::{Portion, ReplicaState, Strategy as Update};
use crate::time::at;

fn budget() -> impl Strategy<Value = Arc<Budget>> {
    (0..2u32, any::<bool>()).prop_map(|(room, lets_unready_pods_go)| {
        Arc::new(Budget { name: "budget".into(), room, lets_unready_pods_go, ..Budget::default() })
    })
}

fn pod() -> impl Strategy<Value = Pod> {
    use Controller::{DaemonSet, Job, Kubelet, Other};
    let controller = select(&[Controller::None, Job, DaemonSet, Kubelet, Other, Other][..]);
    let eviction_preference = select(
        &[
            EvictionPreference::Unspecified,
            EvictionPreference::Unspecified,
            EvictionPreference::SafeToEvict,
            EvictionPreference::Skip,
            EvictionPreference::Protected("mark"),
        ][..],
    );
    let phase = select(&[Phase::Pending, Phase::Running, Phase::Running, Phase::Finished][..]);
    let parts = (controller, eviction_preference, phase, any::<bool>(), prop::collection::vec(budget(), 0..3));
    parts.prop_map(|(controller, eviction_preference, phase, ready, budgets)| Pod {
        controller,
        eviction_preference,
        phase,
        ready,
        budgets,
        ..Pod::default()
    })
}

fn node() -> impl Strategy<Value = Node> {
    let forbids = select(&[Forbids::Consolidation, Forbids::ScaleDown, Forbids::Disruption][..]);
    let mark = prop::option::weighted(0.2, forbids.prop_map(|forbids| Mark { annotation: "mark", forbids }));
    let volume = prop::option::weighted(0.3, Just(LocalVolume { name: "disk".into(), claim: "data".into() }));
    (mark, volume, any::<bool>(), prop::collection::vec(pod(), 0..4)).prop_map(|(mark, volume, consent, pods)| Node {
        name: "node".into(),
        marks: mark.into_iter().collect(),
        local_volumes: volume.into_iter().collect(),
        may_discard_volumes: consent,
        pods,
    })
}

/// Simulates the deletion of the node's Machine for a day, with no timeout set. Returns whether its VM is deleted.
///
/// The simulated eviction API follows its own rules, and knows nothing of [`blockers`].
fn deletion_ends(node: &Node, removal: Removal, critical: u8) -> Result<bool, TestCaseError> {
    let found = blockers(node, removal);
    let machine = MachineView {
        deleted: true,
        local_volume: found.iter().find(|blocker| blocker.is_local_volume()).cloned(),
        ..lifecycle::tests::machine(
            Stage::Draining,
            NodeView::Usable { since: None },
            VmView::Present { stopped: false },
        )
    };
    if !matches!(lifecycle::next(&machine, at(86_400)), Step::Drain { .. }) {
        return Ok(false);
    }
    let view = |(index, pod): (usize, &Pod)| PodView {
        pod: pod.clone(),
        critical: critical >> index & 1 == 1,
        ..PodView::default()
    };
    let mut pods: Vec<PodView> = node.pods.iter().enumerate().map(view).collect();
    for hour in 1..=24 {
        let now = at(hour * 3600);
        let drain = Drain {
            removal,
            policy: Policy::default(),
            started: at(1),
            force_requested: false,
            vm_is_down: false,
            dead_at: None,
            blocker: found.iter().find(|blocker| matches!(blocker, Blocker::ProtectedNode { .. })),
            pods: &pods,
            volumes: &[],
        };
        let drain::Plan::Continue(next) = drain::plan(&drain, now) else { return Ok(true) };
        for index in next.delete {
            prop_assert_eq!(pods[index].pod.controller, Controller::DaemonSet);
            pods[index].ends_at = Some(now);
        }
        for index in next.evict {
            let view = &mut pods[index];
            prop_assert!(view.pod.blocker(removal).is_none_or(|blocker| blocker.is_budget()), "{view:?}");
            let is_allowed = match &view.pod.budgets[..] {
                _ if view.pod.phase != Phase::Running => true,
                [] => true,
                [only] => only.room > 0 || (only.lets_unready_pods_go && !view.pod.ready),
                _ => false,
            };
            view.ends_at = is_allowed.then_some(now);
            view.refusal = Some(Refusal { at: now, message: String::new(), outdated: false });
        }
    }
    Ok(false)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn provisioners_and_the_autoscaler_leave_exactly_the_blocked_nodes(node in node()) {
        use DisruptionReason::{Underutilized, Drifted, Empty, Expired};
        for reason in [Expired, Drifted, Empty, Underutilized] {
            let found = blockers(&node, reason.removal());
            // A command's drain runs as a replacement, and must find no blocker that the command overlooked.
            prop_assert!(!found.is_empty() || deletion_ends(&node, Removal::Replacement, 0)?);
        }
        let found = blockers(&node, Removal::Consolidation);
        let idle = screen::Facts {
            enabled: true,
            cluster_is_healthy: true,
            group_is_scalable: true,
            group_has_spare: true,
            pinned: false,
            blockers: &found,
            state: Some(NodeState::Ready),
            set_up: true,
            removes_unready: true,
            utilisation: 0,
            threshold: 1,
        };
        prop_assert_eq!(screen::keeps(idle).is_some(), !found.is_empty());
    }

    #[test]
    fn a_deletion_ends_exactly_if_nothing_blocks_the_node(node in node(), critical in any::<u8>()) {
        for removal in [Removal::Replacement, Removal::Maintenance, Removal::NodeDeletion, Removal::MachineDeletion] {
            let is_unblocked = blockers(&node, removal).is_empty();
            prop_assert_eq!(deletion_ends(&node, removal, critical)?, is_unblocked, "{:?}", removal);
        }
    }

    #[test]
    fn rollouts_scale_downs_and_healing_take_blocked_nodes_last_and_no_local_volume(
        nodes in prop::collection::vec((node(), prop::bool::weighted(0.2)), 1..7),
        replicas in 0..7u32,
        (surge, unavailable) in (0..3u32, 0..3u32),
        has_current in any::<bool>(),
    ) {
        let member = |(node, failed): &(Node, bool)| {
            let state = if *failed { ReplicaState::Failed } else { ReplicaState::Available };
            Member::of(state).kept(Kept::by(&blockers(node, Removal::Replacement)))
        };
        let members: Vec<Member> = nodes.iter().map(member).collect();
        let strategy = Update::Rolling { surge: Portion::Count(surge), unavailable: Portion::Count(unavailable) };
        let sets = vec![Set { replicas: crate::count(members.iter()), members: members.clone() }];
        let pool = Pool { replicas, strategy, paused: false, obstacle: None, sets, has_current };
        let removed: Vec<usize> = pool.forecast().removed.into_iter().map(|(_, index)| index).collect();

        for &index in &removed {
            prop_assert!(nodes[index].0.local_volumes.is_empty() || nodes[index].0.may_discard_volumes);
        }
        let staying = (0..members.len()).filter(|index| !removed.contains(index));
        let staying = staying.sorted_by_key(|&index| members[index].kept);
        let available = removed.iter().copied().chain(staying).filter(|&index| !nodes[index].1);
        prop_assert!(available.map(|index| members[index].kept).is_sorted());
    }

    #[test]
    fn the_sweep_leaves_a_blocked_node(node in node()) {
        let policy = crate::orphans::Policy { report_only: false, min_age: Duration::ZERO, limit: usize::MAX };
        let in_use = blockers(&node, Removal::Replacement).into_iter().next().map(crate::orphans::VmUse::Kept);
        let orphan = crate::orphans::Orphan { namespace: "", age: Duration::MAX, allowed: 1, in_use: in_use.as_ref() };
        prop_assert_eq!(crate::orphans::plan(&[orphan], policy) == [crate::orphans::Verdict::Delete], in_use.is_none());
    }
}
