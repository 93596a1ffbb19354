//! The engine's consolidation over days of changing load, on the benchmarks' model of a fleet.

#[path = "../../../benches/schedule/cases.rs"]
#[expect(dead_code, reason = "the rest is for the benchmark")]
mod cases;
#[path = "../../../benches/schedule/model.rs"]
mod model;

use rand::RngExt;
use rand::seq::IndexedRandom;

use self::model::Fleet;

/// Consolidates once, checks the budget and the price, and returns whether any node was removed.
fn consolidate_once(fleet: &mut Fleet) -> bool {
    let pods = |fleet: &Fleet| fleet.machines.iter().map(|machine| machine.pods.len()).sum::<usize>();
    let price = fleet.price();
    let budget = fleet.budget();
    let before = pods(fleet);
    let gone = fleet.consolidate();
    assert!(gone <= budget && pods(fleet) == before);
    assert!(gone == 0 || fleet.price() < price, "{gone} nodes went, and the price from {price} to {}", fleet.price());
    gone > 0
}

#[test]
fn f15_every_consolidation_lowers_the_price_and_a_steady_load_settles() {
    let mut fleet = Fleet::new(cases::catalogue().unwrap(), 1);
    let workloads = cases::case("medium").unwrap().0;
    let mut consolidations = 0;
    for hour in 0..72 {
        let arrivals = if (8..18).contains(&(hour % 24)) { fleet.random.random_range(10..40) } else { 2 };
        let arrivals = workloads.sample(&mut fleet.random, arrivals).cloned().collect();
        fleet.add(arrivals);
        fleet.remove_random_pods(0.15);
        consolidations += (0..2).take_while(|_| consolidate_once(&mut fleet)).count();
    }
    assert!(consolidations > 50, "{consolidations}");
    assert!((0..50).any(|_| !consolidate_once(&mut fleet)));
    assert!(!consolidate_once(&mut fleet));
}
