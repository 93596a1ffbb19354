//! The scheduler's speed, and the price of its plans and of a fleet that has settled: `cargo bench --bench schedule`.

#![allow(clippy::cast_precision_loss, reason = "figures are printed to a few digits")]

mod cases;
mod model;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use engine::autoscale::{Expander, up};
use engine::schedule::{self, InstanceType, Needs, Place, Plan, Pod, Problem};
use itertools::Itertools;
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;

use self::model::{Fleet, Machine};

/// Plans five times, and returns the plan and the median time in seconds.
fn timed(problem: &Problem) -> Result<(Plan, f64)> {
    let mut runs = [(); 5].map(|()| {
        let started = Instant::now();
        (schedule::plan(problem), started.elapsed().as_secs_f64())
    });
    runs.sort_by(|one, other| one.1.total_cmp(&other.1));
    let [_, _, (plan, seconds), ..] = runs;
    ensure!(plan.placements.len() == problem.pods.len(), "pods were left over: {:?}", plan.unschedulable.first());
    Ok((plan, seconds))
}

/// Returns the price by Karpenter's method: the largest pod first, onto the machine with the fewest pods for which some
/// instance type is still large enough.
fn first_fit_decreasing(pods: &[Pod], types: &[InstanceType]) -> u64 {
    let vector = |resources: &schedule::Resources| ["cpu", "memory", "pods"].map(|name| resources.get(name));
    let types: Vec<_> = types.iter().map(|kind| (vector(&kind.allocatable), kind.offerings[0].price)).collect();
    let prices = |used: [i64; 3]| {
        types.iter().filter(move |(free, _)| (0..3).all(|axis| used[axis] <= free[axis])).map(|(_, price)| *price)
    };
    let mut pods: Vec<_> = pods.iter().map(|pod| vector(&pod.needs.requests)).collect();
    pods.sort_by_key(|&pod| Reverse(pod));
    let mut machines: Vec<[i64; 3]> = Vec::new();
    for pod in pods {
        let with = |used: [i64; 3]| [0, 1, 2].map(|axis| used[axis] + pod[axis]);
        machines.sort_by_key(|used| used[2]);
        match machines.iter_mut().find(|used| prices(with(**used)).next().is_some()) {
            Some(used) => *used = with(*used),
            None => machines.push(pod),
        }
    }
    machines.into_iter().filter_map(|used| prices(used).min()).sum()
}

fn prices(title: &str, types: &[InstanceType], has_reference: bool) -> Result<()> {
    println!(
        "\n| {title} | pods | machines | ms | price | to reference | first-fit-decreasing |\n| --- |{}",
        " --: |".repeat(6)
    );
    let mut all = Vec::new();
    for name in cases::CASES {
        let (pods, reference) = cases::case(name)?;
        all.push((name.to_owned(), pods, has_reference.then_some(reference)));
    }
    all.extend([100, 1000].map(|workloads| (format!("{workloads} sizes"), cases::varied(workloads), None)));
    for (name, pods, reference) in all {
        let count = pods.len();
        let first_fit = first_fit_decreasing(&pods, types) as f64 / 1e6;
        let (plan, seconds) = timed(&cases::problem(pods, types.to_vec()))?;
        let machines = plan.launches.len();
        let price = plan.price() as f64;
        let above =
            reference.map(|reference| format!("{:+.1}%", 100.0 * (price / reference as f64 - 1.0))).unwrap_or_default();
        println!(
            "| {name} | {count} | {machines} | {:.0} | {:.3} | {above} | {first_fit:.3} |",
            seconds * 1e3,
            price / 1e6
        );
    }
    Ok(())
}

/// Prices many small services with anti-affinity. No packing of them is cheaper than the best of the same pods without.
fn spread_services() -> Result<()> {
    type Size = fn(&mut StdRng) -> (i64, i64);
    println!(
        "\n| 660 services of 3 replicas | types | machines | ms | price | to the same pods without anti-affinity |"
    );
    println!("| --- | --- |{}", " --: |".repeat(4));
    let sizes: [(&str, Size); 4] = [
        ("10m, 32Mi", |_| (10, 32)),
        ("100m, 128Mi", |_| (100, 128)),
        ("20m, 256Mi", |_| (20, 256)),
        ("up to 200m, 512Mi", |random| (random.random_range(10..200), random.random_range(32..512))),
    ];
    let all = cases::catalogue()?;
    let c_16 = all.iter().filter(|kind| kind.name == "c-16").cloned().collect_vec();
    for ((title, size), (offered, types)) in sizes.into_iter().cartesian_product([("all", &all), ("c-16", &c_16)]) {
        let pods = cases::spread_services(660, size);
        let unconstrained = |pod: &Pod| {
            let needs = Needs { requests: pod.needs.requests.clone(), ..Needs::default() };
            Pod { needs: needs.into(), ..pod.clone() }
        };
        let best = schedule::plan(&cases::problem(pods.iter().map(unconstrained).collect(), types.clone())).price();
        let (plan, seconds) = timed(&cases::problem(pods, types.clone()))?;
        let price = plan.price() as f64;
        println!(
            "| {title} | {offered} | {} | {:.0} | {:.3} | {:.3} |",
            plan.launches.len(),
            seconds * 1e3,
            price / 1e6,
            price / best as f64
        );
    }
    Ok(())
}

/// Times one scale-up of many node groups, with 6 pending pods for each group.
fn many_groups() -> Result<()> {
    println!("\n| groups | pods | nodes added | ms |\n| --: | --- | --: | --: |");
    for (count, has_own_pods) in [50, 200].into_iter().cartesian_product([true, false]) {
        let problem = cases::node_groups(count, has_own_pods);
        let groups = vec![up::Group { max: 5, ..up::Group::default() }; count];
        let room = up::Totals { nodes: i64::MAX, cpu: i64::MAX, memory: i64::MAX };
        let policy = up::Policy { expanders: vec![Expander::LeastWaste], balance: None, max_at_once: 1000 };
        let started = Instant::now();
        let plan = up::plan(&problem, &groups, room, &policy).plan;
        let millis = started.elapsed().as_millis();
        ensure!(plan.unschedulable.is_empty(), "pods were left over: {:?}", plan.unschedulable.first());
        let pods = if has_own_pods { "each select one group" } else { "fit every group" };
        println!("| {count} | {pods} | {} | {millis} |", plan.launches.len());
    }
    Ok(())
}

fn settling() -> Result<()> {
    println!(
        "\n| 60% of the pods leave | pods left | to a fresh plan, median | worst | evictions for each pod, median | worst |"
    );
    println!("| --- |{}", " --: |".repeat(5));
    let mut all: Vec<_> =
        cases::CASES.into_iter().map(|name| Ok((name, cases::case(name)?.0))).try_collect::<_, _, Error>()?;
    all.push(("100 sizes", cases::varied(100)));
    for (name, pods) in all {
        let mut counts = Vec::new();
        let mut above = Vec::new();
        let mut evictions = Vec::new();
        for seed in 0..9 {
            let mut fleet = Fleet::new(cases::catalogue()?, seed);
            fleet.add(pods.clone());
            fleet.remove_random_pods(0.6);
            ensure!((0..1000).any(|_| fleet.consolidate() == 0), "{name} does not settle");
            let left = fleet.machines.iter().flat_map(|machine| &machine.pods).cloned().collect_vec();
            counts.push(left.len() as f64);
            evictions.push(fleet.evicted as f64 / left.len() as f64);
            let fresh = schedule::plan(&cases::problem(left.iter().map(wanted).collect(), fleet.types.clone())).price();
            above.push(100.0 * (fleet.price() as f64 / fresh as f64 - 1.0));
        }
        for figures in [&mut counts, &mut above, &mut evictions] {
            figures.sort_by(f64::total_cmp);
        }
        println!(
            "| {name} | {} | {:+.1}% | {:+.1}% | {:.2} | {:.2} |",
            counts[4], above[4], above[8], evictions[4], evictions[8]
        );
    }
    Ok(())
}

fn wanted(pod: &Pod) -> Pod {
    Pod { place: Place::Wanted, ..pod.clone() }
}

/// Times one choice of consolidations in a large fleet. Each node has 30 pods from 3,000 workloads, and the cheapest
/// type with room for once or twice its pods.
fn large_fleets() -> Result<()> {
    println!("\n| 5,000 nodes, 150,000 pods | moves | ms |\n| --- | --: | --: |");
    for (title, spare) in
        [("each node of the cheapest type that holds its pods", 1), ("each with room for twice as many", 2)]
    {
        let mut fleet = Fleet::new(cases::catalogue()?, 1);
        let workloads = cases::small_workloads(3000);
        for _ in 0..5000 {
            let pods: Vec<Pod> = (0..30).filter_map(|_| workloads.choose(&mut fleet.random).cloned()).collect();
            let mut used = schedule::Resources::default();
            for pod in pods.iter().cycle().take(30 * spare) {
                used.add(&pod.needs.requests);
            }
            let kind = fleet
                .types
                .iter()
                .position(|kind| kind.allocatable.exceeded_by(&used).is_none())
                .context("no type is large enough")?;
            fleet.machines.push(Machine::new(kind, pods));
        }
        let problem = fleet.problem();
        let runs = [(); 3].map(|()| {
            let started = Instant::now();
            let commands = fleet.choose(&problem).commands.len();
            (started.elapsed().as_millis(), commands)
        });
        let (millis, commands) = runs.into_iter().sorted().nth(1).unwrap_or_default();
        println!("| {title} | {commands} | {millis} |");
    }
    Ok(())
}

fn main() -> Result<()> {
    println!("| pods of the mix | machines | ms | pods/s |\n| --: | --: | --: | --: |");
    for count in [2_000, 20_000, 200_000] {
        let (plan, seconds) = timed(&cases::mix(count))?;
        println!("| {count} | {} | {:.0} | {:.0} |", plan.launches.len(), seconds * 1e3, count as f64 / seconds);
    }
    prices("21 made-up types", &cases::catalogue()?, true)?;
    spread_services()?;
    many_groups()?;
    settling()?;
    large_fleets()?;
    match std::env::var_os("MACHINIST_UPSTREAM").map(PathBuf::from) {
        Some(folder) => {
            let types = cases::real_types(&folder.join("karpenter/catalogues/aws-us-east-1.csv"))?;
            prices(&format!("{} real types", types.len()), &types, false)?;
        }
        None => println!("\nSKIPPED: real instance types, since MACHINIST_UPSTREAM is not set"),
    }
    Ok(())
}
