//! Scale-up: decides which node groups grow for the pending pods, and by how much.

use std::collections::HashSet;
use std::fmt;

use itertools::Itertools;

use super::expander::{self, ExpansionOption};
use super::{Expander, SimilarityRules};
use crate::schedule::resources::{CPU, MEMORY};
use crate::schedule::{Growth, InstanceType, Plan, Problem, Resources};
use crate::{Reason, count};

/// A node group. It belongs to the problem's pool of the same index, which has one instance type.
#[derive(Clone, Debug, Default)]
pub struct Group {
    pub target: u32,
    pub max: u32,
    pub skip_reason: Option<SkipReason>,
    /// The most nodes that the group may add while it is only probed.
    pub probe_allowance: Option<u32>,
    pub priority: Option<i64>,
    pub price: Option<u64>,
    /// A random number for the `random` expander, which also breaks all remaining ties.
    pub tie_breaker: u64,
}

/// Why a group cannot grow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SkipReason {
    NotReady,
    Backoff,
    MaxSize,
    TotalNodes,
    Total(&'static str),
    /// The group has reached the limit for one scale-up, and can grow again in the next reconcile.
    Round,
}

impl SkipReason {
    pub fn reason(self) -> Reason {
        match self {
            Self::NotReady => Reason::NotReady,
            Self::Backoff => Reason::Backoff,
            Self::MaxSize => Reason::MaxSize,
            Self::TotalNodes | Self::Total(_) | Self::Round => Reason::ClusterLimit,
        }
    }
}

impl fmt::Display for SkipReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotReady => write!(f, "not ready for scale-up"),
            Self::Backoff => write!(f, "in backoff after failed scale-up"),
            Self::MaxSize => write!(f, "max node group size reached"),
            Self::TotalNodes => write!(f, "max total nodes in cluster reached"),
            Self::Total(resource) => write!(f, "max cluster {resource} limit reached"),
            Self::Round => write!(f, "max nodes per scale-up reached"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Policy {
    pub expanders: Vec<Expander>,
    pub balance: Option<SimilarityRules>,
    /// The most nodes that one scale-up may add to each group.
    pub max_at_once: u32,
}

/// Cluster-wide totals, used for limits, usage and remaining room. Resources are in thousandths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub nodes: i64,
    pub cpu: i64,
    pub memory: i64,
}

impl Totals {
    pub fn add(&mut self, capacity: &Resources, nodes: i64) {
        self.nodes = self.nodes.saturating_add(nodes);
        self.cpu = self.cpu.saturating_add(capacity.get(CPU).saturating_mul(nodes));
        self.memory = self.memory.saturating_add(capacity.get(MEMORY).saturating_mul(nodes));
    }

    #[must_use]
    pub fn less(self, other: Self) -> Self {
        Self {
            nodes: self.nodes.saturating_sub(other.nodes),
            cpu: self.cpu.saturating_sub(other.cpu),
            memory: self.memory.saturating_sub(other.memory),
        }
    }

    /// Returns how many nodes of this capacity fit in each total, with the reason to report if none does.
    pub(super) fn nodes_that_fit(self, capacity: &Resources) -> [(i64, SkipReason); 3] {
        let of = |left: i64, name| (left.checked_div(capacity.get(name)).unwrap_or(i64::MAX), SkipReason::Total(name));
        [(self.nodes, SkipReason::TotalNodes), of(self.cpu, CPU), of(self.memory, MEMORY)]
    }
}

#[derive(Debug)]
pub struct Outcome {
    pub increases: Vec<u32>,
    /// The reason that each group cannot grow beyond these increases. It takes precedence over the plan's obstacles.
    pub skip_reasons: Vec<Option<SkipReason>>,
    /// A real pod gets no node only because of the cluster's totals.
    pub is_at_cluster_limit: bool,
    pub plan: Plan,
}

#[derive(Clone)]
struct Sizes<'a> {
    groups: &'a [Group],
    types: Vec<&'a InstanceType>,
    increases: Vec<u32>,
    room: Totals,
    max_at_once: u32,
}

impl Sizes<'_> {
    fn size(&self, index: usize) -> u32 {
        self.groups[index].target.saturating_add(self.increases[index])
    }

    /// Returns how many more nodes the group may add, or the reason that it may add none.
    fn allowance(&self, index: usize) -> Result<u32, SkipReason> {
        let own = [
            (self.groups[index].max.saturating_sub(self.size(index)).into(), SkipReason::MaxSize),
            (self.max_at_once.saturating_sub(self.increases[index]).into(), SkipReason::Round),
            (
                self.groups[index].probe_allowance.unwrap_or(u32::MAX).saturating_sub(self.increases[index]).into(),
                SkipReason::Backoff,
            ),
        ];
        if let Some(reason) = self.groups[index].skip_reason {
            return Err(reason);
        }
        own.into_iter().chain(self.room.nodes_that_fit(&self.types[index].capacity)).try_fold(
            u32::MAX,
            |max_nodes, (nodes, reason)| {
                if nodes > 0 { Ok(max_nodes.min(nodes.try_into().unwrap_or(max_nodes))) } else { Err(reason) }
            },
        )
    }

    fn add(&mut self, index: usize) {
        self.increases[index] += 1;
        self.room.add(&self.types[index].capacity, -1);
    }

    /// Divides `nodes` among these groups, giving one node at a time to the smallest group that can grow.
    fn share(&self, nodes: u32, among: &[usize]) -> Vec<(usize, u32)> {
        let mut after = self.clone();
        for _ in 0..nodes {
            let open = among.iter().filter(|&&index| after.allowance(index).is_ok());
            let Some(&smallest) = open.min_by_key(|&&index| after.size(index)) else { break };
            after.add(smallest);
        }
        among.iter().map(|&index| (index, after.increases[index] - self.increases[index])).collect()
    }
}

/// Plans a scale-up. The best group takes the pods that it can, then the best group for the remaining pods, and so on.
/// Placeholders get what is left of the limits.
pub fn plan(problem: &Problem, groups: &[Group], room: Totals, policy: &Policy) -> Outcome {
    let types = problem.pools.iter().filter_map(|pool| pool.types.first()).collect();
    let mut sizes = Sizes { groups, types, increases: vec![0; groups.len()], room, max_at_once: policy.max_at_once };
    let mut growth = Growth::new(problem);
    grow(&mut growth, &mut sizes, policy);
    let is_limited = |index| matches!(sizes.allowance(index), Err(SkipReason::TotalNodes | SkipReason::Total(_)));
    let is_at_cluster_limit = (0..groups.len()).any(|index| is_limited(index) && growth.would_serve(index));
    growth.turn_to_placeholders();
    grow(&mut growth, &mut sizes, policy);
    let skip_reasons = (0..groups.len()).map(|index| sizes.allowance(index).err()).collect();
    Outcome { increases: sizes.increases, skip_reasons, is_at_cluster_limit, plan: growth.finish() }
}

fn grow(growth: &mut Growth, sizes: &mut Sizes, policy: &Policy) {
    let groups = sizes.groups;
    while !growth.is_done() {
        let options =
            (0..groups.len()).filter_map(|index| expansion_option(growth, sizes, index, sizes.allowance(index).ok()?));
        let Some(best) = expander::choose(&policy.expanders, options.collect()) else { break };
        let mut peers = vec![best.index];
        for index in (0..groups.len()).filter(|&index| index != best.index && sizes.allowance(index).is_ok()) {
            let takes_them = |option: ExpansionOption| {
                let pods: HashSet<usize> = option.pods.into_iter().collect();
                best.pods.iter().all(|pod| pods.contains(pod))
            };
            if policy
                .balance
                .as_ref()
                .is_some_and(|similarity| similarity.are_similar(sizes.types[best.index], sizes.types[index]))
                && expansion_option(growth, sizes, index, u32::MAX).is_some_and(takes_them)
            {
                peers.push(index);
            }
        }
        let launches = growth.commit(&sizes.share(best.nodes, &peers));
        if launches.is_empty() {
            break;
        }
        for launch in launches {
            sizes.add(launch.pool);
        }
    }
}

fn expansion_option<'a>(
    growth: &mut Growth,
    sizes: &Sizes<'a>,
    index: usize,
    max_nodes: u32,
) -> Option<ExpansionOption<'a>> {
    let launches = growth.estimate(index, max_nodes);
    let mut requests = Resources::default();
    for launch in launches {
        requests.add(&launch.requests);
    }
    let pods = launches.iter().flat_map(|launch| launch.pods.iter().copied()).collect_vec();
    let group = &sizes.groups[index];
    let capacity = &sizes.types[index].capacity;
    if pods.is_empty() {
        return None;
    }
    Some(ExpansionOption { index, group, nodes: count(launches.iter()), pods, requests, capacity })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::schedule::selection::{HOSTNAME, Requirement};
    use crate::schedule::tests::{ZONE, amounts, labels, node, pods, spread, term};
    use crate::schedule::{Obstacle, Offering, Pod, Pool, Readiness, Shared};

    const AMPLE: Totals = Totals { nodes: i64::MAX, cpu: i64::MAX, memory: i64::MAX };

    fn pool((cores, zone): (i64, &str)) -> Pool {
        let capacity = amounts(cores, cores, 20);
        let instance_type = InstanceType {
            labels: labels(&[(ZONE, zone)]),
            allocatable: capacity.clone(),
            capacity,
            offerings: vec![Offering { labels: Shared::default(), price: 1, available: true, reservation: None }],
            ..InstanceType::default()
        };
        Pool { types: vec![instance_type], ..Pool::default() }
    }

    fn policy(expanders: &[Expander]) -> Policy {
        Policy { expanders: expanders.into(), balance: None, max_at_once: 1000 }
    }

    fn problem(pods: Vec<Pod>, pools: &[(i64, &str)]) -> Problem<'static> {
        Problem { pods, pools: pools.iter().copied().map(pool).collect(), ..Problem::default() }
    }

    fn group(max: u32) -> Group {
        Group { max, ..Group::default() }
    }

    #[test]
    fn each_expander_has_its_own_favourite_and_the_rest_go_to_the_next() {
        let problem = problem(pods(6, "web", 3, |_| {}), &[(3, "a"), (8, "a"), (32, "a"), (4, "a"), (7, "a")]);
        let groups = [
            Group { tie_breaker: 5, price: Some(30), ..group(4) },
            Group { tie_breaker: 4, price: Some(40), priority: Some(-5), ..group(9) },
            Group { tie_breaker: 3, price: Some(320), ..group(9) },
            Group { tie_breaker: 2, priority: Some(7), ..group(5) },
            Group { tie_breaker: 1, ..group(9) },
        ];
        for (chain, expected) in [
            (&[Expander::LeastWaste][..], [4, 0, 0, 0, 1]),
            (&[Expander::LeastNodes], [0, 0, 1, 0, 0]),
            (&[Expander::Random], [0, 0, 0, 0, 3]),
            (&[Expander::Priority], [0, 1, 0, 5, 0]),
            (&[Expander::Price], [0, 3, 0, 0, 0]),
            (&[Expander::MostPods, Expander::Priority], [0, 3, 0, 0, 0]),
        ] {
            assert_eq!(plan(&problem, &groups, AMPLE, &policy(chain)).increases, expected, "{chain:?}");
        }
    }

    #[test]
    fn groups_grow_only_within_the_quota_that_they_share() {
        let mut problem = problem(pods(9, "web", 2, |_| {}), &[(2, "a"), (2, "b")]);
        for pool in &mut problem.pools {
            pool.quotas = crate::schedule::tests::cores_left(7);
            pool.types[0].quota_use.set("cores", 2);
        }
        let outcome = plan(&problem, &[group(2), group(2)], AMPLE, &policy(&[]));
        assert_eq!(outcome.increases.iter().sum::<u32>(), 3);
        assert_eq!(outcome.plan.unschedulable[0].obstacles[0].reason(), crate::Reason::Quota);
    }

    #[test]
    fn limits_hold_and_are_named() {
        let problem = problem(pods(9, "web", 2, |_| {}), &[(2, "a")]);
        for (group, room, expected) in [
            (Group { target: 2, ..group(5) }, AMPLE, (3, SkipReason::MaxSize)),
            (Group { skip_reason: Some(SkipReason::Backoff), ..group(9) }, AMPLE, (0, SkipReason::Backoff)),
            (group(9), Totals { nodes: 4, ..AMPLE }, (4, SkipReason::TotalNodes)),
            (group(9), Totals { cpu: 5000, ..AMPLE }, (2, SkipReason::Total(CPU))),
            (group(9), Totals { memory: -1, ..AMPLE }, (0, SkipReason::Total(MEMORY))),
        ] {
            let outcome = plan(&problem, &[group], room, &policy(&[]));
            assert_eq!((outcome.increases[0], outcome.skip_reasons[0].unwrap()), expected);
            assert_eq!(outcome.plan.unschedulable[0].pods.len(), 9 - expected.0 as usize);
        }
    }

    #[test]
    fn alike_groups_share_an_increase_if_they_fit_the_same_pods() {
        let balanced = SimilarityRules { ignored_labels: vec![ZONE.into()], ..SimilarityRules::default() };
        let policy = Policy { balance: Some(balanced), ..policy(&[]) };
        let groups = [
            Group { target: 3, ..group(9) },
            Group { tie_breaker: 1, ..group(9) },
            group(1),
            Group { tie_breaker: 1, ..group(9) },
        ];
        let pools = [(2, "a"), (2, "b"), (2, "c"), (3, "a")];
        let free = problem(pods(6, "web", 2, |_| {}), &pools);
        assert_eq!(plan(&free, &groups, AMPLE, &policy).increases, [1, 4, 1, 0]);
        let tied = problem(pods(6, "web", 2, |needs| needs.selector = vec![Requirement::equal(ZONE, "a")]), &pools);
        assert_eq!(plan(&tied, &groups, AMPLE, &policy).increases, [6, 0, 0, 0]);
    }

    #[test]
    fn a_spread_grows_every_zone_and_a_preference_none() {
        let zones = ["a", "b"].map(|zone| labels(&[(ZONE, zone)]));
        let groups = [group(9), group(9)];
        let mut spreading =
            problem(pods(8, "web", 1, |needs| needs.spreads = vec![spread(ZONE, "web")]), &[(2, "a"), (2, "b")]);
        spreading.nodes = zones.iter().map(|zone| node(zone, 0, Readiness::Up)).collect();
        assert_eq!(plan(&spreading, &groups, AMPLE, &policy(&[])).increases, [2, 2]);

        let preferring = pods(4, "web", 1, |needs| needs.anti_affinity.preferred = vec![term(HOSTNAME, "web")]);
        let outcome = plan(
            &problem([preferring, pods(1, "big", 5, |_| {})].concat(), &[(4, "a")]),
            &groups[..1],
            AMPLE,
            &policy(&[]),
        );
        assert_eq!(outcome.increases, [1]);
        assert!(matches!(outcome.plan.unschedulable[0].obstacles[..], [Obstacle::TooLarge(_)]));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: prop::test_runner::RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn no_limit_is_broken_and_no_pod_waits_that_a_group_could_take(
            sizes in prop::collection::vec((1..6usize, 1..9i64), 1..6),
            given in prop::collection::vec((1..9i64, 0..5u32, any::<u64>()), 1..5),
            cores in 0..60i64,
            expander in 0..6usize,
            balanced: bool,
        ) {
            let all = sizes.iter().flat_map(|&(count, cpu)| pods(count, "web", cpu, |_| {})).collect();
            let problem = problem(all, &given.iter().map(|&(cores, ..)| (cores, "a")).collect_vec());
            let groups = given.iter().map(|&(_, max, tie_breaker)| Group { tie_breaker, ..group(max) }).collect_vec();
            let policy = Policy { balance: balanced.then(SimilarityRules::default), ..policy(&[Expander::ALL[expander].1]) };
            let room = Totals { cpu: cores * 1000, ..AMPLE };
            let Outcome { increases, plan, .. } = plan(&problem, &groups, room, &policy);

            let spent: i64 = given.iter().zip(&increases).map(|(given, &nodes)| given.0 * i64::from(nodes)).sum();
            prop_assert!(spent <= cores);
            prop_assert_eq!(plan.launches.len(), increases.iter().sum::<u32>() as usize);
            prop_assert!(plan.launches.iter().all(|launch| launch.requests.get(CPU) <= given[launch.pool].0 * 1000));
            let smallest = plan.unschedulable.iter().map(|left| problem.pods[left.pods[0]].needs.requests.get(CPU)).min();
            for (&(size, max, _), nodes) in given.iter().zip(increases) {
                prop_assert!(nodes <= max);
                prop_assert!(nodes == max || spent + size > cores || smallest.is_none_or(|cpu| cpu > size * 1000));
            }
        }
    }
}
