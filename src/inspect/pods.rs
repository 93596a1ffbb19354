//! What `explain` says of single pods: how a drain would move one, and how a DaemonSet's pod gets room.

use std::sync::Arc;

use engine::successor_first::Replicas;
use engine::{Reason, count};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::kinds::Pod;

use super::{Detail, Inspector};
use crate::fleet::pool::GroupTemplates;
use crate::fleet::snapshot::{Scheduling, would_return};
use crate::fleet::successors;
use crate::loops::daemon_room::{self, Crowded, Pools, Remedy};

/// Says of each of the `pods` that its Deployment cannot spare whether its successor starts first, and if not, why.
pub fn successions(inspector: &Inspector, pods: &[Arc<Pod>]) -> Vec<Detail> {
    let Scheduling { target, inputs, .. } = &*inspector.scheduling;
    let owned = pods.iter().map(|pod| (pod, inputs.owners_of(pod).map(|(_, deployment)| deployment))).collect_vec();
    let siblings =
        successors::pods_of(target, inputs, owned.iter().filter_map(|(_, owner)| Some(&*owner.as_ref()?.id.uid)));
    let mut details = Vec::new();
    for (pod, deployment) in &owned {
        let name = &pod.id.key;
        if let Some(release) = pod.release().filter(|_| pod.is_workload()) {
            details.push(Detail::new(
                Reason::WaitingForSuccessor,
                format!("Pod {name} runs until its successor is Ready"),
                Some(release.since),
            ));
        }
        if !pod.is_available() || !would_return(pod) {
            continue;
        }
        let available = |uid: &str| count(siblings[uid].iter().filter(|pod| pod.is_available()));
        let replicas = Replicas {
            available: deployment.as_ref().map_or(u32::MAX, |deployment| available(&deployment.id.uid)),
            budget_room: successors::budget_room(target, pod),
            has_released_pod: false,
        };
        if let Some(obstacle) =
            successors::obstacle(target, inputs, pod, Timestamp::now()).filter(|_| replicas.has_none_to_spare())
        {
            let message = format!("The successor of pod {name} cannot start first: {obstacle}");
            details.push(Detail { remedy: obstacle.remedy(), ..Detail::new(Reason::EvictedFirst, message, None) });
        }
    }
    details
}

/// Returns the summary and the details for a DaemonSet's pod that kube-scheduler has refused.
pub async fn explain_daemon(inspector: &Inspector, pod: &Pod) -> (String, Vec<Detail>) {
    let Inspector { fleet, scheduling, .. } = inspector;
    let now = Timestamp::now();
    let refused = daemon_room::refused_daemons(&scheduling.target).into_iter();
    let crowded = refused.filter_map(|(node, pods)| Crowded::of(&scheduling.target, &node, pods)).collect();
    let pools = Pools::observe(fleet, scheduling, &GroupTemplates::default(), now).await;
    // The manager is taken to have seen each pod come that it has not had the time to act on.
    let started = now - daemon_room::SETTLE_TIME * 2;
    let mut findings = daemon_room::decide(fleet, scheduling, &pools, crowded, started, now).into_iter();
    let Some(finding) = findings.find(|finding| finding.crowded.pods.iter().any(|own| own.id.uid == pod.id.uid)) else {
        return ("is a DaemonSet's, and waits for something other than room on a pool's node".into(), Vec::new());
    };
    let (outcome, details) = match finding.remedy {
        Remedy::Move(pods) => {
            (format!("which {} is due to leave", pods.iter().map(|pod| pod.title()).join(" and ")), Vec::new())
        }
        Remedy::Replace => ("which is due to be replaced".into(), Vec::new()),
        Remedy::UnderWay => ("whose pods are to be moved".into(), Vec::new()),
        Remedy::None(why) => {
            ("and none is being made".into(), vec![Detail::new(why.reason, why.message, Some(pod.created))])
        }
    };
    (format!("is a DaemonSet's, and has no room on node/{}, {outcome}", finding.crowded.node.name()), details)
}
