//! The scheduler's speed, and the price of its plans: `cargo bench --bench schedule`.

#![allow(clippy::cast_precision_loss, reason = "figures are printed to a few digits")]

mod cases;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, ensure};
use machinist::engine::schedule::{self, InstanceType, Plan, Pod, Problem};

/// The plan, and the median of five times in seconds.
fn timed(problem: &Problem) -> Result<(Plan, f64)> {
    let mut runs = [(); 5].map(|()| {
        let started = Instant::now();
        (schedule::plan(problem), started.elapsed().as_secs_f64())
    });
    runs.sort_by(|one, other| one.1.total_cmp(&other.1));
    let [_, _, (plan, seconds), ..] = runs;
    ensure!(plan.seats.len() == problem.pods.len(), "pods were left over: {:?}", plan.leftovers.first());
    Ok((plan, seconds))
}

/// Karpenter's method: the largest pod first, into the emptiest machine that some type could still be.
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
        let (count, first_fit) = (pods.len(), first_fit_decreasing(&pods, types) as f64 / 1e6);
        let (plan, seconds) = timed(&cases::problem(pods, types.to_vec()))?;
        let (machines, price) = (plan.launches.len(), plan.price() as f64);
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

fn main() -> Result<()> {
    println!("| pods of the mix | machines | ms | pods/s |\n| --: | --: | --: | --: |");
    for count in [2_000, 20_000, 200_000] {
        let (plan, seconds) = timed(&cases::mix(count))?;
        println!("| {count} | {} | {:.0} | {:.0} |", plan.launches.len(), seconds * 1e3, count as f64 / seconds);
    }
    prices("21 made-up types", &cases::catalogue()?, true)?;
    match std::env::var_os("MACHINIST_UPSTREAM").map(PathBuf::from) {
        Some(folder) => {
            let types = cases::real_types(&folder.join("karpenter/catalogues/aws-us-east-1.csv"))?;
            prices(&format!("{} real types", types.len()), &types, false)?;
        }
        None => println!("\nSKIPPED: real instance types, since MACHINIST_UPSTREAM is not set"),
    }
    Ok(())
}
