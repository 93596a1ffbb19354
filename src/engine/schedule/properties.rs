//! Checks the plans for random problems against a slow and literal reading of kube-scheduler's rules. The checker
//! shares only the matching of single labels and taints with the scheduler.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::selection::{HOSTNAME, Requirement, Term, Test, Toleration, holds};
use super::tests::{ZONE, amounts, cores_left, labels, pool, term};
use super::*;
use crate::lifecycle::node::Taint;

struct Generator(StdRng);

impl Generator {
    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.0.random_range(0..choices.len())].clone()
    }

    /// Generates up to three values. Each further value has a chance of `percent` in a hundred.
    fn some<T>(&mut self, percent: u32, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        let mut values = Vec::new();
        while values.len() < 3 && self.0.random_ratio(percent, 100) {
            values.push(make(self));
        }
        values
    }

    fn requirement(&mut self) -> Requirement {
        let (key, value) = self.pick(&[
            (ZONE, "a"),
            (ZONE, "b"),
            ("type", "c-4"),
            ("type", "r-8"),
            ("pool", "two"),
            ("team", "1"),
            ("team", "2"),
        ]);
        Requirement::new(
            key,
            self.pick(&[
                Test::In(vec![value.into()]),
                Test::In(vec![value.into(), "c".into()]),
                Test::NotIn(vec![value.into()]),
                Test::Exists,
            ]),
        )
    }

    fn term(&mut self) -> PodTerm {
        term(self.pick(&[ZONE, ZONE, HOSTNAME, HOSTNAME, "team"]), self.pick(&["x", "y", "z"]))
    }

    fn taints(&mut self) -> Vec<Taint> {
        self.some(20, |generator| {
            Taint::new(generator.pick(&["t", "u"]), "", generator.pick(&["NoSchedule", "PreferNoSchedule"]))
        })
    }

    fn spread(&mut self) -> Spread {
        let required = self.0.random_bool(0.8);
        let honours_affinity = self.0.random_bool(0.8);
        let honours_taints = self.0.random_bool(0.3);
        Spread {
            over: self.term(),
            max_skew: self.pick(&[1, 1, 2]),
            min_domains: self.pick(&[1, 1, 3]),
            required,
            honours_affinity,
            honours_taints,
        }
    }

    fn pod(&mut self, place: Place) -> Pod {
        let mut needs = Needs {
            priority: self.pick(&[0, 0, 1]),
            requests: amounts(self.pick(&[0, 1, 1, 2, 3, 9]), self.pick(&[1, 2, 7, 20]), 1),
            selector: self.some(15, Self::requirement),
            tolerations: self.some(30, |generator| Toleration {
                key: generator.pick(&["t", "u", ""]).into(),
                ..Toleration::default()
            }),
            ports: self.some(10, |generator| HostPort {
                address: generator.pick(&[None, Some("1".into()), Some("2".into())]),
                protocol: "TCP".into(),
                port: 80,
            }),
            ..Needs::default()
        };
        if place == Place::Everywhere {
            needs.requests = amounts(self.pick(&[0, 1]), 1, 1);
            return Pod { needs: Shared::new(needs), labels: Shared::default(), place };
        }
        needs.terms = self.some(15, |generator| vec![generator.requirement()]);
        needs.volumes = self.some(10, |generator| vec![vec![generator.requirement()]]);
        needs.preferred_terms = self.some(10, |generator| vec![generator.requirement()]);
        needs.spreads = self.some(25, Self::spread);
        needs.affinity = Affinity { required: self.some(15, Self::term), preferred: self.some(10, Self::term) };
        needs.anti_affinity = Affinity { required: self.some(15, Self::term), preferred: self.some(10, Self::term) };
        Pod { needs: Shared::new(needs), labels: Shared::new(labels(&[("app", self.pick(&["x", "y", "z"]))])), place }
    }

    fn pool(&mut self, name: &str) -> Pool {
        let mut pool = Pool { weight: self.pick(&[0, 0, 1]), taints: self.taints(), ..pool(name) };
        pool.choices = self.some(40, |generator| {
            Requirement::new("team", generator.pick(&[Test::Exists, Test::In(vec!["1".into(), "2".into()])]))
        });
        pool.requirements =
            self.some(20, |generator| Requirement::new(ZONE, Test::NotIn(vec![generator.pick(&["a", "b"]).into()])));
        pool.headroom =
            self.some(30, |generator| ("cpu", generator.pick(&[0, 5000, 12_000, 30_000]))).into_iter().collect();
        for offering in pool.types.iter_mut().flat_map(|kind| &mut kind.offerings) {
            offering.available = self.0.random_bool(0.9);
        }
        pool
    }

    fn problem<'a>(&mut self, node_labels: &'a [Labels]) -> Problem<'a> {
        let mut problem = Problem { pools: vec![self.pool("one"), self.pool("two")], ..Problem::default() };
        let quotas = self.some(25, |generator| cores_left(generator.pick(&[0, 5, 12, 30]))).concat();
        for pool in &mut problem.pools {
            pool.quotas.clone_from(&quotas);
        }
        for (index, labels) in node_labels.iter().enumerate().take(self.pick(&[0, 2, 4])) {
            let readiness = self.pick(&[Readiness::Up, Readiness::Up, Readiness::Starting, Readiness::Closed]);
            problem.nodes.push(Node {
                name: "",
                labels,
                taints: self.taints(),
                allocatable: amounts(self.pick(&[2, 8]), 32, 10).into(),
                readiness,
            });
            if readiness != Readiness::Starting {
                problem.pods.extend(self.some(60, |generator| {
                    let place = generator.pick(&[Place::Bound(index), Place::Bound(index), Place::Leaving(index)]);
                    generator.pod(place)
                }));
            }
        }
        problem.pods.extend(self.some(40, |generator| generator.pod(Place::Everywhere)).into_iter().take(2));
        for _ in 0..self.pick(&[1, 3, 8]) {
            problem.pods.extend(vec![self.pod(Place::Wanted); self.pick(&[1, 2, 7])]);
        }
        problem
    }
}

#[derive(Clone)]
struct Machine<'a> {
    labels: Labels,
    taints: &'a [Taint],
    allocatable: &'a Resources,
    pods: Vec<&'a Pod>,
}

fn any_holds(terms: &[Term], labels: &Labels) -> bool {
    terms.is_empty() || terms.iter().any(|term| holds(term, labels))
}

fn selects(term: &PodTerm, pod: &Pod) -> bool {
    !matches!(pod.place, Place::Leaving(_)) && term.pods.labels.as_ref().is_some_and(|term| holds(term, &pod.labels))
}

impl<'a> Machine<'a> {
    fn launched(problem: &'a Problem, launch: &Launch, name: usize) -> Self {
        let pool = &problem.pools[launch.pool];
        let kind = &pool.types[launch.instance_type];
        let own = labels(&[(HOSTNAME, &format!("new-{name}"))]);
        let layers = [&pool.labels, &kind.labels, &kind.offerings[launch.offering].labels, &launch.chosen, &own];
        let labels = layers.into_iter().flat_map(Clone::clone).collect();
        Self { labels, taints: &pool.taints, allocatable: &kind.allocatable, pods: Vec::new() }.with_daemons(problem)
    }

    fn with_daemons(mut self, problem: &'a Problem) -> Self {
        for daemon in problem.pods.iter().filter(|pod| pod.place == Place::Everywhere) {
            if self.accepts(daemon) {
                self.pods.push(daemon);
            }
        }
        self
    }

    fn is_chosen_by(&self, needs: &Needs) -> bool {
        holds(&needs.selector, &self.labels) && any_holds(&needs.terms, &self.labels)
    }

    fn is_tolerated_by(&self, needs: &Needs) -> bool {
        self.taints.iter().all(|taint| {
            taint.effect == "PreferNoSchedule" || needs.tolerations.iter().any(|each| each.tolerates(taint))
        })
    }

    fn fits(&self, pod: &Pod) -> bool {
        let used = |name: &str| self.pods.iter().map(|other| other.needs.requests.get(name)).sum::<i64>();
        let fits = |(name, amount): (&str, i64)| amount == 0 || used(name) + amount <= self.allocatable.get(name);
        self.accepts(pod) && pod.needs.requests.iter().all(fits)
    }

    fn accepts(&self, pod: &Pod) -> bool {
        let needs = &pod.needs;
        let mut ports = self.pods.iter().flat_map(|other| &other.needs.ports);
        self.is_chosen_by(needs)
            && self.is_tolerated_by(needs)
            && needs.volumes.iter().all(|terms| any_holds(terms, &self.labels))
            && !ports.any(|taken| {
                needs.ports.iter().any(|port| {
                    [None, taken.address.as_ref()].contains(&port.address.as_ref()) || taken.address.is_none()
                })
            })
    }
}

/// Returns the rule by which kube-scheduler would reject the pod on the machine `at`, if there is one.
fn violated_rule(cluster: &[Machine], pod: &Pod, at: &Machine) -> Option<&'static str> {
    let needs = &pod.needs;
    let all = || cluster.iter().flat_map(|machine| machine.pods.iter().map(move |other| (machine, *other)));
    let is_same_domain =
        |key: &String, other: &Machine| at.labels.get(key).is_some_and(|value| other.labels.get(key) == Some(value));

    let is_wanted = |other: &Pod| needs.affinity.required.iter().all(|term| selects(term, other));
    let has_affine_pod =
        |term: &PodTerm| all().any(|(machine, other)| is_wanted(other) && is_same_domain(&term.key, machine));
    let is_counted =
        |machine: &Machine| needs.affinity.required.iter().any(|term| machine.labels.contains_key(&term.key));
    let is_first = is_wanted(pod) && !all().any(|(machine, other)| is_wanted(other) && is_counted(machine));
    let meets_affinity = needs
        .affinity
        .required
        .iter()
        .all(|term| at.labels.contains_key(&term.key) && (is_first || has_affine_pod(term)));

    let has_anti_affinity = |one: &Pod, other: &Pod, machine| {
        !matches!(one.place, Place::Leaving(_))
            && one
                .needs
                .anti_affinity
                .required
                .iter()
                .any(|term| selects(term, other) && is_same_domain(&term.key, machine))
    };
    let breaks_anti_affinity =
        all().any(|(machine, other)| has_anti_affinity(pod, other, machine) || has_anti_affinity(other, pod, machine));

    let spreads = || needs.spreads.iter().filter(|spread| spread.required);
    let is_even = |spread: &Spread| {
        let mut counts = BTreeMap::<&String, usize>::new();
        for machine in cluster {
            if spreads().all(|each| machine.labels.contains_key(&each.over.key))
                && (!spread.honours_affinity || machine.is_chosen_by(needs))
                && (!spread.honours_taints || machine.is_tolerated_by(needs))
            {
                *counts.entry(&machine.labels[&spread.over.key]).or_default() +=
                    machine.pods.iter().filter(|other| selects(&spread.over, other)).count();
            }
        }
        let min_count = counts.values().min().filter(|_| counts.len() >= spread.min_domains as usize).unwrap_or(&0);
        let here = at.labels.get(&spread.over.key).map(|domain| counts.get(domain).unwrap_or(&0));
        here.is_some_and(|here| here + usize::from(selects(&spread.over, pod)) <= min_count + spread.max_skew as usize)
    };
    let broken = [
        (!at.fits(pod), "node"),
        (!meets_affinity, "affinity"),
        (breaks_anti_affinity, "anti-affinity"),
        (!spreads().all(is_even), "spread"),
    ];
    broken.into_iter().find(|(is_broken, _)| *is_broken).map(|(_, rule)| rule)
}

fn check(problem: &Problem, plan: &Plan) -> Result<(), String> {
    let require = |holds: bool, what: &str| if holds { Ok(()) } else { Err(what.to_owned()) };
    let mut cluster: Vec<Machine> = Vec::new();
    for (index, node) in problem.nodes.iter().enumerate() {
        let pods = problem
            .pods
            .iter()
            .filter(|pod| [Place::Bound(index), Place::Leaving(index)].contains(&pod.place))
            .collect();
        let machine =
            Machine { labels: node.labels.clone(), taints: &node.taints, allocatable: &node.allocatable, pods };
        cluster.push(if node.readiness == Readiness::Starting { machine.with_daemons(problem) } else { machine });
    }
    for &(pod, destination) in &plan.placements {
        let at = match destination {
            Destination::Node(node) => {
                require(problem.nodes[node].readiness != Readiness::Closed, "a closed node is used")?;
                node
            }
            Destination::Launch(launch) => problem.nodes.len() + launch,
        };
        if at == cluster.len() {
            cluster.push(Machine::launched(problem, &plan.launches[at - problem.nodes.len()], at));
        }
        if let Some(rule) = violated_rule(&cluster, &problem.pods[pod], &cluster[at]) {
            return Err(format!("pod {pod} breaks a rule of {rule}"));
        }
        cluster[at].pods.push(&problem.pods[pod]);
    }
    require(cluster.len() == problem.nodes.len() + plan.launches.len(), "a launch is empty")?;

    let mut headroom: Vec<Resources> = problem.pools.iter().map(|pool| pool.headroom.clone()).collect();
    let mut quotas: Resources = problem.pools[0].quotas.iter().map(|quota| (&quota.id, quota.left)).collect();
    for (launch, machine) in plan.launches.iter().zip(&cluster[problem.nodes.len()..]) {
        let pool = &problem.pools[launch.pool];
        let kind = &pool.types[launch.instance_type];
        require(kind.offerings[launch.offering].available, "an offering is not available")?;
        require(
            holds(&pool.requirements, &machine.labels) && holds(&pool.choices, &machine.labels),
            "a pool's requirement is broken",
        )?;
        headroom[launch.pool].spend(&kind.capacity, 1);
        quotas.spend(&kind.quota_use, 1);
    }
    require(quotas.iter().all(|(_, left)| left >= 0), "a quota is exceeded")?;
    require(headroom.iter().flat_map(Resources::iter).all(|(_, left)| left >= 0), "a limit is broken")?;

    let left = || plan.unschedulable.iter().flat_map(|unschedulable| unschedulable.pods.iter().copied());
    let mut answered: Vec<usize> = plan.placements.iter().map(|(pod, _)| *pod).chain(left()).collect();
    answered.sort_unstable();
    require(
        answered.into_iter().eq((0..problem.pods.len()).filter(|&pod| problem.pods[pod].place == Place::Wanted)),
        "a pod is lost or doubled",
    )?;

    // Only spread and affinity may make us give up on a pod that one more machine would hold.
    for pod in left()
        .map(|pod| &problem.pods[pod])
        .filter(|pod| pod.needs.spreads.iter().all(|spread| !spread.required) && pod.needs.affinity.required.is_empty())
    {
        for (index, pool) in problem.pools.iter().enumerate().filter(|(_, pool)| pool.choices.is_empty()) {
            let is_allowed = |kind: &InstanceType| {
                headroom[index].exceeded_by(&kind.capacity).or(quotas.exceeded_by(&kind.quota_use)).is_none()
            };
            for (instance_type, kind) in pool.types.iter().enumerate().filter(|(_, kind)| is_allowed(kind)) {
                for offering in (0..kind.offerings.len()).filter(|&offering| kind.offerings[offering].available) {
                    let launch = Launch {
                        pool: index,
                        instance_type,
                        offering,
                        price: 0,
                        chosen: Labels::new(),
                        requests: Resources::default(),
                        pods: Vec::new(),
                        alternatives: None,
                    };
                    let machine = Machine::launched(problem, &launch, usize::MAX);
                    require(
                        !holds(&pool.requirements, &machine.labels) || violated_rule(&cluster, pod, &machine).is_some(),
                        "a pod is left that fits",
                    )?;
                }
            }
        }
    }
    Ok(())
}

fn node_labels() -> [Labels; 4] {
    let nodes = [
        &[(ZONE, "a"), (HOSTNAME, "0")][..],
        &[(ZONE, "b"), (HOSTNAME, "1"), ("team", "1")],
        &[(ZONE, "a"), (HOSTNAME, "2")],
        &[(HOSTNAME, "3")],
    ];
    nodes.map(labels)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        max_shrink_iters: 0,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_plan_keeps_every_rule(seed: u64) {
        let node_labels = node_labels();
        let problem = Generator(StdRng::seed_from_u64(seed)).problem(&node_labels);
        let plan = plan(&problem);
        prop_assert_eq!(check(&problem, &plan), Ok(()), "{:?}\n{:?}", problem.pods, plan);
    }
}

#[test]
fn the_checker_catches_a_pod_in_the_wrong_place() {
    let node_labels = node_labels();
    let mut caught = std::collections::BTreeSet::new();
    for seed in 0..300 {
        let problem = Generator(StdRng::seed_from_u64(seed)).problem(&node_labels);
        let mut plan = plan(&problem);
        if let [(_, first), .., (_, last)] = &mut plan.placements[..] {
            *last = *first;
            if let Err(error) = check(&problem, &plan)
                && let Some((_, rule)) = error.split_once("rule of ")
            {
                caught.insert(rule.to_owned());
            }
        }
    }
    assert_eq!(caught.iter().collect::<Vec<_>>(), ["affinity", "anti-affinity", "node", "spread"]);
}
