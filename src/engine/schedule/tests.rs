//! Tests of what the scheduler chooses, case by case. `properties` checks that plans respect every constraint.

use super::selection::{HOSTNAME, PodSelector, Requirement, Test, Toleration};
use super::*;
use crate::lifecycle::node::Taint;

pub const ZONE: &str = "zone";

pub fn labels(pairs: &[(&str, &str)]) -> Labels {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

pub fn amounts(cpu: i64, memory: i64, pods: i64) -> Resources {
    [("cpu", cpu * 1000), ("memory", memory * 1000), ("pods", pods * 1000)].into_iter().collect()
}

/// Returns a pool with the types `c-2`, `r-2` and so on up to 8 cores, in zones a, b and c. Larger types cost more per
/// core.
pub fn pool(name: &str) -> Pool {
    let instance_type = |(family, cores, memory, price): (&str, i64, i64, u64)| {
        let name = format!("{family}-{cores}");
        let capacity = amounts(cores, memory, 20);
        let offering =
            |zone| Offering { labels: Shared::new(labels(&[(ZONE, zone)])), price, available: true, reservation: None };
        InstanceType {
            labels: labels(&[("type", &name)]),
            name,
            allocatable: capacity.clone(),
            capacity,
            quota_use: [("cores", cores)].into_iter().collect(),
            offerings: ["a", "b", "c"].map(offering).into(),
        }
    };
    let types =
        [("c", 2, 4, 20), ("r", 2, 16, 30), ("c", 4, 8, 41), ("r", 4, 32, 61), ("c", 8, 16, 85), ("r", 8, 64, 125)];
    Pool {
        name: name.into(),
        labels: labels(&[("pool", name)]),
        types: types.map(instance_type).into(),
        ..Pool::default()
    }
}

/// Returns a quota of 20 cores, which the types of [`pool`] count against.
pub fn cores_left(left: i64) -> Vec<Quota> {
    vec![Quota { id: "cores".into(), limit: 20, unit: "cores".into(), left }]
}

pub fn term(key: &str, app: &str) -> PodTerm {
    let labels = Some(vec![Requirement::equal("app", app)]);
    PodTerm { key: key.into(), pods: PodSelector { labels, namespaces: vec![String::new()], namespace_labels: None } }
}

pub fn spread(key: &str, app: &str) -> Spread {
    Spread {
        over: term(key, app),
        max_skew: 1,
        min_domains: 1,
        required: true,
        honours_affinity: true,
        honours_taints: false,
    }
}

pub fn pods(count: usize, app: &str, cpu: i64, edit: impl FnOnce(&mut Needs)) -> Vec<Pod> {
    let mut needs = Needs { requests: amounts(cpu, 1, 1), ..Needs::default() };
    edit(&mut needs);
    vec![Pod { needs: Shared::new(needs), labels: Shared::new(labels(&[("app", app)])), place: Place::Wanted }; count]
}

pub fn placed(place: Place, pods: Vec<Pod>) -> Vec<Pod> {
    pods.into_iter().map(|pod| Pod { place, ..pod }).collect()
}

pub fn node(labels: &Labels, cpu: i64, readiness: Readiness) -> Node<'_> {
    Node { name: "node", labels, taints: Vec::new(), allocatable: amounts(cpu, 100, 20).into(), readiness }
}

/// Describes a plan: each launch as pool, type, zone and pod count, then why the other pods are unschedulable.
fn outcome(problem: &Problem) -> Vec<String> {
    let plan = plan(problem);
    let describe = |launch: &Launch| {
        let pool = &problem.pools[launch.pool];
        let instance_type = &pool.types[launch.instance_type];
        let chosen = launch.chosen.values().fold(String::new(), |all, value| all + " " + value);
        format!(
            "{} {} {} {}{chosen}",
            pool.name,
            instance_type.name,
            instance_type.offerings[launch.offering].labels[ZONE],
            launch.pods.len()
        )
    };
    let mut lines: Vec<String> = plan.launches.iter().map(describe).collect();
    lines.sort();
    lines.extend(plan.unschedulable.iter().map(|left| format!("{} left: {}", left.pods.len(), left.obstacles[0])));
    lines
}

fn outcome_of(pods: Vec<Pod>, pools: Vec<Pool>) -> Vec<String> {
    outcome(&Problem { pods, pools, ..Problem::default() })
}

#[test]
fn two_small_machines_are_launched_where_they_cost_less_than_one_large() {
    assert_eq!(outcome_of(pods(4, "x", 1, |_| ()), vec![pool("p")]), ["p c-2 a 2", "p c-2 a 2"]);
    let memory_heavy = pods(1, "y", 1, |needs| needs.requests = amounts(1, 15, 1));
    assert_eq!(outcome_of([memory_heavy, pods(1, "x", 1, |_| ())].concat(), vec![pool("p")]), ["p r-2 a 2"]);
}

#[test]
fn ready_and_starting_nodes_are_used_first() {
    let at = labels(&[(ZONE, "a")]);
    let nodes = [Readiness::Closed, Readiness::Starting, Readiness::Up].map(|readiness| node(&at, 3, readiness)).into();
    let pods = [
        pods(6, "x", 1, |_| ()),
        placed(Place::Bound(2), pods(1, "y", 1, |_| ())),
        placed(Place::Everywhere, pods(1, "d", 1, |_| ())),
    ];
    let plan = plan(&Problem { pods: pods.concat(), nodes, pools: vec![pool("p")], ..Problem::default() });
    let placements: Vec<Destination> = plan.placements.iter().map(|(_, destination)| *destination).collect();
    assert_eq!(
        placements,
        [
            Destination::Node(2),
            Destination::Node(2),
            Destination::Node(1),
            Destination::Node(1),
            Destination::Launch(0),
            Destination::Launch(1)
        ]
    );
}

#[test]
fn an_earlier_tight_plan_is_kept() {
    let at = Labels::new();
    let sized = |node| [3, 2, 2].map(|cpu| placed(Place::Nominated(node), pods(1, "x", cpu, |_| ()))).concat();
    let problem = Problem {
        pods: [sized(0), sized(1)].concat(),
        nodes: vec![node(&at, 7, Readiness::Starting); 2],
        pools: vec![pool("p")],
        ..Problem::default()
    };
    assert_eq!(outcome(&problem), [""; 0]);
    assert_eq!(outcome(&Problem { pods: placed(Place::Wanted, problem.pods), ..problem }), ["p c-2 a 1"]);
}

#[test]
fn weight_comes_before_price_and_limits_are_exact() {
    let expensive = |cpu: i64| Pool {
        weight: 1,
        headroom: [("cpu", cpu * 1000)].into_iter().collect(),
        requirements: vec![Requirement::equal("type", "r-2")],
        ..pool("dear")
    };
    assert_eq!(
        outcome_of(pods(3, "x", 2, |_| ()), vec![pool("p"), expensive(5)]),
        ["dear r-2 a 1", "dear r-2 a 1", "p c-2 a 1"]
    );
    assert_eq!(
        outcome_of(pods(2, "x", 2, |_| ()), vec![expensive(-1)]),
        ["2 left: another machine would exceed its limit of cpu"]
    );
    let urgent = pods(1, "y", 2, |needs| needs.priority = 1);
    assert_eq!(
        plan(&Problem {
            pods: [pods(2, "x", 2, |_| ()), urgent].concat(),
            pools: vec![expensive(2)],
            ..Problem::default()
        })
        .launches[0]
            .pods,
        [2]
    );
}

#[test]
fn pools_share_a_quota_which_is_the_reason_for_the_rest() {
    let within = |name, weight, left| Pool { weight, quotas: cores_left(left), ..pool(name) };
    let beyond = |pods| format!("{pods} left: another machine would exceed the cloud's quota of 20 cores");
    let seven = || pods(7, "x", 2, |_| ());
    assert_eq!(outcome_of(seven(), vec![within("p", 0, 5)]), ["p c-2 a 1".into(), "p c-2 a 1".into(), beyond(5)]);
    assert_eq!(outcome_of(seven(), vec![within("p", 1, 3), within("q", 0, 3)]), ["p c-2 a 1".into(), beyond(6)]);
    assert_eq!(outcome_of(seven(), vec![within("p", 0, -2)]), [beyond(7)]);
}

#[test]
fn a_costlier_plan_is_taken_if_only_that_fits_the_limit() {
    let mut limited = Pool { headroom: [("cpu", 4000)].into_iter().collect(), ..pool("p") };
    limited.types.retain(|instance_type| instance_type.name.starts_with('r'));
    limited.types[0].allocatable = amounts(1, 16, 20);
    limited.types[1].allocatable = amounts(3, 16, 20);
    for offering in &mut limited.types[0].offerings {
        offering.price = 10;
    }
    assert_eq!(outcome_of(pods(3, "x", 1, |_| ()), vec![limited]), ["p r-4 a 3"]);
}

#[test]
fn f11_a_daemon_is_charged_only_to_the_types_that_it_runs_on() {
    let daemon = |cpu, test| {
        placed(Place::Everywhere, pods(1, "d", cpu, |needs| needs.selector = vec![Requirement::new("type", test)]))
    };
    let large = || vec!["c-8".to_owned(), "r-8".into()];
    let daemons = [daemon(1, Test::NotIn(large())), daemon(3, Test::In(large()))].concat();
    assert_eq!(outcome_of([pods(1, "x", 1, |_| ()), daemons.clone()].concat(), vec![pool("p")]), ["p c-2 a 1"]);
    assert_eq!(outcome_of([pods(1, "x", 5, |_| ()), daemons.clone()].concat(), vec![pool("p")]), ["p c-8 a 1"]);
    assert!(
        outcome_of([pods(1, "x", 6, |_| ()), daemons].concat(), vec![pool("p")])[0]
            .contains("no instance type has room for cpu=6")
    );
}

#[test]
fn a_type_that_cannot_hold_its_daemons_is_not_launched() {
    let daemon = |app| placed(Place::Everywhere, pods(1, app, 2, |_| ()));
    let gpu = placed(Place::Everywhere, pods(1, "g", 4, |needs| needs.requests.set("gpu", 1000)));
    assert_eq!(
        outcome_of([pods(1, "x", 0, |_| ()), daemon("d"), daemon("e"), gpu].concat(), vec![pool("p")]),
        ["p c-4 a 1"]
    );
}

#[test]
fn spread_and_affinity_shape_the_machines() {
    let none = |_: &mut Needs| ();
    for (pods, expected) in [
        (
            pods(4, "x", 1, |needs| needs.spreads = vec![spread(ZONE, "x")]),
            &["p c-2 a 2", "p c-2 b 1", "p c-2 c 1"][..],
        ),
        (pods(2, "x", 1, |needs| needs.spreads = vec![spread(HOSTNAME, "x")]), &["p c-2 a 1", "p c-2 a 1"]),
        (pods(4, "x", 1, |needs| needs.affinity.required = vec![term(HOSTNAME, "x")]), &["p c-4 a 4"]),
        (
            pods(4, "x", 1, |needs| needs.anti_affinity.required = vec![term(ZONE, "x")]),
            &[
                "p c-2 a 1",
                "p c-2 b 1",
                "p c-2 c 1",
                "1 left: spread or pod affinity rules out every zone that it offers",
            ],
        ),
        (
            [pods(2, "y", 2, |needs| needs.affinity.required = vec![term(HOSTNAME, "x")]), pods(2, "x", 6, none)]
                .concat(),
            &["p c-8 a 2", "p c-8 a 2"],
        ),
        (
            [
                pods(1, "y", 2, |needs| needs.affinity.required = vec![term(ZONE, "x")]),
                pods(1, "x", 2, |needs| needs.selector = vec![Requirement::equal(ZONE, "c")]),
            ]
            .concat(),
            &["p c-2 c 1", "p c-2 c 1"],
        ),
        (
            pods(1, "y", 2, |needs| needs.affinity.required = vec![term(HOSTNAME, "x")]),
            &["1 left: the pod must share a node with another, and none of those has room"],
        ),
    ] {
        assert_eq!(outcome_of(pods, vec![pool("p")]), expected);
    }
}

#[test]
fn many_small_services_that_keep_apart_share_their_nodes() {
    let service = |index: usize| {
        let app = format!("app-{index}");
        pods(3, &app, 0, |needs| {
            needs.requests = [("cpu", 100), ("pods", 1000)].into_iter().collect();
            needs.anti_affinity.required.push(term(HOSTNAME, &app));
        })
    };
    let plan =
        plan(&Problem { pods: (0..40).flat_map(service).collect(), pools: vec![pool("own")], ..Problem::default() });
    assert_eq!((plan.launches.len(), plan.price()), (6, 6 * 20));
}

#[test]
fn a_preference_is_dropped_where_a_limit_allows_no_more_machines() {
    let apart = pods(4, "web", 1, |needs| needs.spreads.push(Spread { required: false, ..spread(HOSTNAME, "web") }));
    let limited = Pool { headroom: [("cpu", 4000)].into_iter().collect(), ..pool("own") };
    assert_eq!(plan(&Problem { pods: apart, pools: vec![limited], ..Problem::default() }).placements.len(), 4);
}

#[test]
fn preferences_are_relaxed_in_order() {
    let zone = |zone| vec![Requirement::equal(ZONE, zone)];
    assert_eq!(
        outcome_of(pods(1, "x", 1, |needs| needs.terms = vec![zone("d"), zone("c"), zone("a")]), vec![pool("p")]),
        ["p c-2 c 1"]
    );
    assert_eq!(
        outcome_of(pods(1, "x", 1, |needs| needs.preferred_terms = vec![zone("d"), zone("b")]), vec![pool("p")]),
        ["p c-2 b 1"]
    );
    // Preferred anti-affinity is relaxed before the preferred zone is.
    let conflicting = pods(2, "x", 1, |needs| {
        needs.preferred_terms = vec![zone("b")];
        needs.anti_affinity.preferred = vec![term(ZONE, "x")];
    });
    assert_eq!(outcome_of(conflicting, vec![pool("p")]), ["p c-2 b 2"]);
    let soft_tainted = || Pool { weight: 1, taints: vec![Taint::new("a", "", "PreferNoSchedule")], ..pool("shy") };
    assert_eq!(outcome_of(pods(1, "x", 1, |_| ()), vec![soft_tainted(), pool("p")]), ["p c-2 a 1"]);
    assert_eq!(outcome_of(pods(1, "x", 1, |_| ()), vec![soft_tainted()]), ["shy c-2 a 1"]);
}

#[test]
fn pods_choose_the_values_of_a_pools_own_labels() {
    let open = |test| vec![Pool { choices: vec![Requirement::new("team", test)], ..pool("p") }];
    let wants = |test| pods(1, "x", 1, |needs| needs.selector = vec![Requirement::new("team", test)]);
    let one = |value: &str| Test::In(vec![value.into()]);
    assert_eq!(
        outcome_of([wants(one("red")), wants(one("blue"))].concat(), open(Test::Exists)),
        ["p c-2 a 1 blue", "p c-2 a 1 red"]
    );
    assert_eq!(outcome_of(wants(Test::Gt(6)), open(Test::Lt(9))), ["p c-2 a 1 7"]);
    assert_eq!(
        outcome_of(wants(one("red")), open(one("blue"))),
        ["1 left: none of its nodes would have team In [red]"]
    );
    let anywhere = ["a", "b", "c"].map(|zone| vec![Requirement::equal(ZONE, zone)]).to_vec();
    assert_eq!(
        outcome_of(pods(1, "x", 1, |needs| needs.volumes = vec![anywhere; 40]), open(one("red"))),
        ["p c-2 a 1 red"]
    );
    let spread = pods(2, "x", 1, |needs| needs.spreads = vec![spread("team", "x")]);
    assert_eq!(outcome_of(spread, open(Test::In(vec!["1".into(), "2".into()]))), ["p c-2 a 1 1", "p c-2 a 1 2"]);
}

#[test]
fn an_unschedulable_pod_gets_the_reason() {
    let tainted = || vec![Pool { taints: vec![Taint::new("gpu", "yes", "NoSchedule")], ..pool("p") }];
    assert_eq!(
        outcome_of(pods(1, "x", 1, |_| ()), tainted()),
        ["1 left: the pod does not tolerate the taint gpu=yes:NoSchedule"]
    );
    assert_eq!(
        outcome_of(pods(1, "x", 1, |needs| needs.tolerations = vec![Toleration::default()]), tainted()),
        ["p c-2 a 1"]
    );
    let mut full = pool("p");
    for offering in full.types.iter_mut().flat_map(|instance_type| &mut instance_type.offerings[..2]) {
        offering.available = false;
    }
    assert_eq!(outcome_of(pods(1, "x", 1, |_| ()), vec![full.clone()]), ["p c-2 c 1"]);
    assert!(
        outcome_of(
            pods(1, "x", 1, |needs| needs.volumes = vec![vec![vec![Requirement::equal(ZONE, "a")]]]),
            vec![full]
        )[0]
        .contains("out of capacity")
    );
    let port = |needs: &mut Needs| needs.ports = vec![HostPort { address: None, protocol: "TCP".into(), port: 80 }];
    assert!(
        outcome_of([pods(1, "x", 1, port), placed(Place::Everywhere, pods(1, "d", 0, port))].concat(), vec![pool("p")])
            [0]
        .contains("host port")
    );
}

#[test]
fn contradictory_requirements_are_named() {
    let with = |requirements: &[(&str, &str)]| {
        Pool {
            requirements: requirements.iter().map(|(key, value)| Requirement::equal(key, value)).collect(),
            ..pool("p")
        }
        .contradiction()
    };
    assert_eq!(with(&[(ZONE, "a"), ("type", "c-2")]), None);
    assert_eq!(with(&[(ZONE, "a"), (ZONE, "b")]).unwrap(), "no value of zone meets zone In [a] and zone In [b]");
    assert_eq!(
        with(&[(ZONE, "a"), ("type", "x")]).unwrap(),
        "no instance type is offered with zone In [a] and type In [x]"
    );
}

#[test]
fn min_values_keeps_a_node_small_enough_for_that_many_types_or_refuses_the_pod() {
    let mut own = pool("p");
    // The largest type is the cheapest for each core, but only two types are that large.
    own.types[4].offerings.iter_mut().for_each(|offering| offering.price = 50);
    let with = |count| vec![Pool { min_values: vec![MinValues { key: "type".into(), count }], ..own.clone() }];
    assert_eq!(outcome_of(pods(8, "x", 1, |_| ()), with(2)), ["p c-8 a 8"]);
    assert_eq!(outcome_of(pods(8, "x", 1, |_| ()), with(3)), ["p c-2 a 2"; 4]);
    let refused = "1 left: the instance types that would do have fewer than 3 values of type (minValues)";
    assert_eq!(outcome_of(pods(1, "x", 5, |_| ()), with(3)), [refused]);
    assert_eq!(
        outcome_of(pods(1, "x", 1, |needs| needs.selector.push(Requirement::equal("type", "c-2"))), with(3)),
        [refused]
    );

    let plan = plan(&Problem { pods: pods(1, "x", 3, |_| ()), pools: with(3), ..Problem::default() });
    assert_eq!(plan.launches[0].alternatives, Some(Alternatives { instance_types: vec![2, 4, 3, 5], price: Some(61) }));
    assert_eq!(with(7)[0].contradiction().unwrap(), "minValues of type is 7, and its instance types have 6");
}

#[test]
fn a_reservation_is_used_first_and_only_as_far_as_it_goes_for_all_pools_together() {
    let reserved = |name| {
        let mut own = pool(name);
        own.types.truncate(1);
        own.types[0].offerings[2].price = 0;
        own.types[0].offerings[2].reservation = Some(CapacityReservation { id: "r".into(), left: 2 });
        own
    };
    let of_pool = |name, count| pods(count, name, 2, |needs| needs.selector.push(Requirement::equal("pool", name)));
    let launches = outcome_of([of_pool("p", 2), of_pool("q", 2)].concat(), vec![reserved("p"), reserved("q")]);
    assert_eq!((launches.len(), launches.iter().filter(|launch| launch.contains("c-2 c")).count()), (4, 2));
    let only_reserved = Pool { requirements: vec![Requirement::equal(ZONE, "c")], ..reserved("p") };
    let out = "1 left: every offering that would do is out of capacity or cannot be launched";
    assert_eq!(outcome_of(of_pool("p", 3), vec![only_reserved]), ["p c-2 c 1", "p c-2 c 1", out]);
}

#[test]
fn a_static_pool_launches_nothing_for_pods() {
    let pools = vec![Pool { is_static: true, ..pool("p") }];
    assert_eq!(outcome_of(pods(1, "x", 1, |_| ()), pools), ["1 left: it has a fixed number of replicas"]);
}
