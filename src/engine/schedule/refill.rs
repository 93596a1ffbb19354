//! Fills the free room of existing nodes with evicted pods, as tightly as bin-packing fills a new node.

use indexmap::IndexMap;
use itertools::Itertools;

use super::classes::ConstraintSetId;
use super::pack::{self, Demand};
use super::price_bound::Tariff;
use super::scheduler::{Assignment, Scheduler};
use super::successor::Successor;

/// The number of kinds of pod that are weighed against each other at once.
const MAX_KINDS: usize = 32;

/// Fills the `hosts` in turn from the `pods`, which are largest first, and returns the pods that are left.
pub fn refill(
    scheduler: &mut Scheduler,
    hosts: impl Iterator<Item = usize>,
    pods: &[Successor],
    tariff: Tariff,
) -> Vec<Successor> {
    let mut kinds = IndexMap::<ConstraintSetId, Vec<Successor>>::new();
    for &pod in pods {
        kinds.entry(pod.on_existing_node).or_default().push(pod);
    }
    let mut kinds = kinds.into_iter().collect_vec();
    for host in hosts {
        while fill_once(scheduler, host, &mut kinds, tariff) {
            kinds.retain(|(_, pods)| !pods.is_empty());
        }
    }
    kinds.into_iter().flat_map(|(_, pods)| pods).collect()
}

/// Returns whether the host has got a pod.
fn fill_once(
    scheduler: &mut Scheduler,
    host: usize,
    kinds: &mut [(ConstraintSetId, Vec<Successor>)],
    tariff: Tariff,
) -> bool {
    let Scheduler { cluster, classes, .. } = &*scheduler;
    let free = &cluster.hosts[host].free;
    let too_large = kinds.partition_point(|(constraints, _)| classes.requests(*constraints).0[0] > free.0[0].max(0));
    let admitted = |stride| {
        let sample = (too_large..kinds.len()).step_by(stride);
        sample.filter(|&kind| cluster.admits(classes, host, kinds[kind].0)).take(MAX_KINDS).collect_vec()
    };
    // A sample of a long list has pods of every size.
    let stride = (kinds.len() - too_large).div_ceil(MAX_KINDS).max(1);
    let mut sample = admitted(stride);
    if sample.is_empty() && stride > 1 {
        sample = admitted(1);
    }
    if sample.is_empty() {
        return false;
    }

    let demand = |&kind: &usize| Demand {
        offers: 0,
        requests: classes.requests(kinds[kind].0).clone(),
        host_topology: classes.constraint_sets[kinds[kind].0].host_topology.clone(),
        count: crate::count(kinds[kind].1.iter()),
    };
    let demands = sample.iter().map(demand).collect_vec();
    let values = demands.iter().map(|demand| tariff.of(&demand.requests).max(f64::MIN_POSITIVE)).collect_vec();
    let counts = pack::fill(free, &demands, &values);

    let before = scheduler.assignments.len();
    for (kind, count) in sample.into_iter().zip(counts) {
        let (constraints, pods) = &mut kinds[kind];
        for _ in 0..count {
            if scheduler.cluster.admits(&scheduler.classes, host, *constraints)
                && let Some(Successor { pod, .. }) = pods.pop()
            {
                scheduler.assign(Assignment { pod, host, constraints: *constraints });
            }
        }
    }
    scheduler.assignments.len() > before
}
