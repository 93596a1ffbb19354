//! The cases on which the scheduler is measured.

use std::path::Path;

use anyhow::{Context, Result};
use engine::schedule::selection::{HOSTNAME, Labels, PodSelector, Requirement};
use engine::schedule::{InstanceType, Needs, Offering, Place, Pod, PodTerm, Pool, Problem, Resources, Shared, Spread};
use machinist::api::Quantity;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::Value;

const ZONE: &str = "topology.kubernetes.io/zone";
const MI: i64 = 1000 << 20;
pub const CASES: [&str; 4] = ["small", "medium", "large", "huge"];

fn resources(cpu: i64, memory: i64, pods: i64) -> Resources {
    [("cpu", cpu), ("memory", memory), ("pods", pods * 1000)].into_iter().collect()
}

fn labels(pairs: &[(&str, &str)]) -> Shared<Labels> {
    Shared::new(pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect())
}

fn pod(needs: Needs, labels: Shared<Labels>) -> Pod {
    Pod { needs: Shared::new(needs), labels, place: Place::Wanted }
}

fn plain(cpu: i64, memory: i64) -> Pod {
    pod(Needs { requests: resources(cpu, memory, 1), ..Needs::default() }, labels(&[]))
}

fn term(key: &str, (label, value): (&str, &str)) -> PodTerm {
    let labels = Some(vec![Requirement::equal(label, value)]);
    PodTerm { key: key.into(), pods: PodSelector { labels, namespaces: vec![String::new()], namespace_labels: None } }
}

fn instance_type(allocatable: Resources, price: u64, offered: &[(&str, &str)]) -> InstanceType {
    let offering = |&(zone, terms)| Offering {
        labels: labels(&[(ZONE, zone), ("capacity-type", terms)]),
        price,
        available: true,
        reservation: None,
    };
    InstanceType {
        capacity: allocatable.clone(),
        allocatable,
        offerings: offered.iter().map(offering).collect(),
        ..InstanceType::default()
    }
}

pub fn problem(pods: Vec<Pod>, types: Vec<InstanceType>) -> Problem<'static> {
    let headroom = [("cpu", i64::MAX), ("memory", i64::MAX)].into_iter().collect();
    Problem { pods, pools: vec![Pool { types, headroom, ..Pool::default() }], ..Problem::default() }
}

/// Returns the mix of Karpenter's scheduling benchmark: a fifth each of plain pods, spread by zone, spread by host,
/// affinity by zone and anti-affinity by host, on 400 instance types.
pub fn mix(count: usize) -> Problem<'static> {
    let offered = [("1", "spot"), ("2", "spot"), ("1", "on-demand"), ("2", "on-demand"), ("3", "on-demand")];
    let kind = |n: i64| {
        instance_type(resources(1000 * n - 100, (2048 * n - 10) * MI, 10 * n), 314_748 * n.unsigned_abs(), &offered)
    };
    let mut random = StdRng::seed_from_u64(42);
    let pod = |index: usize| {
        let [own, other] = [(); 2].map(|()| *["a", "b", "c", "d", "e", "f", "g"].choose(&mut random).unwrap_or(&""));
        let cpu = [100, 250, 500, 1000, 1500][random.random_range(0..5)];
        let memory = [100, 256, 512, 1024, 2048, 4096][random.random_range(0..6)];
        let mut needs = Needs { requests: resources(cpu, memory * MI, 1), ..Needs::default() };
        let label = [("label", own), ("label", own), ("label", own), ("affinity", own), ("app", "nginx")][index % 5];
        let spread = |key| Spread {
            over: term(key, ("label", other)),
            max_skew: 1,
            min_domains: 1,
            required: true,
            honours_affinity: true,
            honours_taints: false,
        };
        match index % 5 {
            1 => needs.spreads.push(spread(ZONE)),
            2 => needs.spreads.push(spread(HOSTNAME)),
            3 => needs.affinity.required.push(term(ZONE, label)),
            4 => needs.anti_affinity.required.push(term(HOSTNAME, label)),
            _ => {}
        }
        pod(needs, labels(&[label]))
    };
    problem((0..count).map(pod).collect(), (1..=400).map(kind).collect())
}

/// Returns the pods of so many workloads, each with its own size and 1 to 20 replicas.
pub fn varied(workloads: usize) -> Vec<Pod> {
    let mut random = StdRng::seed_from_u64(42);
    let workload = |_| {
        let cpu = 10 * random.random_range(5..400);
        let pod = plain(cpu, cpu * random.random_range(1..=10) * MI);
        std::iter::repeat_n(pod, random.random_range(1..=20))
    };
    (0..workloads).flat_map(workload).collect()
}

/// Returns three replicas each of `count` services, which must be on different nodes. `size` gives a service's
/// millicores and MiB.
pub fn spread_services(count: usize, size: impl Fn(&mut StdRng) -> (i64, i64)) -> Vec<Pod> {
    let mut random = StdRng::seed_from_u64(42);
    let service = |index: usize| {
        let name = index.to_string();
        let (cpu, memory) = size(&mut random);
        let mut needs = Needs { requests: resources(cpu, memory * MI, 1), ..Needs::default() };
        needs.anti_affinity.required.push(term(HOSTNAME, ("app", &name)));
        std::iter::repeat_n(pod(needs, labels(&[("app", &name)])), 3)
    };
    (0..count).flat_map(service).collect()
}

/// Returns one pod for each of `count` workloads, each with its own size.
pub fn small_workloads(count: usize) -> Vec<Pod> {
    let mut random = StdRng::seed_from_u64(42);
    let workload = |_| {
        let cpu = random.random_range(50..1000);
        plain(cpu, cpu * random.random_range(1..=8) * MI)
    };
    (0..count).map(workload).collect()
}

/// Returns `count` node groups, and as many workloads of 6 pods. Each workload has a size of its own.
pub fn node_groups(count: usize, each_selects_a_group: bool) -> Problem<'static> {
    let mut problem = Problem::default();
    for (index, memory) in (0..count).zip(100..) {
        let team = index.to_string();
        let types = vec![instance_type(resources(4000, 8192 * MI, 110), 1, &[("a", "on-demand")])];
        let selector = Vec::from_iter(each_selects_a_group.then(|| Requirement::equal("team", &team)));
        let needs = Needs { requests: resources(1000, memory * MI, 1), selector, ..Needs::default() };
        problem.pools.push(Pool { labels: [("team".into(), team)].into(), types, ..Pool::default() });
        problem.pods.extend(std::iter::repeat_n(pod(needs, labels(&[])), 6));
    }
    problem
}

fn read(path: &Path) -> Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn packing(file: &str) -> Result<Value> {
    Ok(serde_saphyr::from_str(&read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/packing").join(file))?)?)
}

fn millis(quantity: &Value) -> Result<i64> {
    Ok(serde_json::from_value::<Quantity>(quantity.clone())?.millis().try_into()?)
}

fn micros(price: &str) -> Result<u64> {
    Ok(format!("{:.0}", price.parse::<f64>()? * 1e6).parse()?)
}

/// Returns the pods of a packing case, and its reference price.
pub fn case(name: &str) -> Result<(Vec<Pod>, u64)> {
    let case = packing(&format!("{name}.json"))?;
    let mut pods = Vec::new();
    for shape in case["pods"].as_array().context("no pods")? {
        let count = shape["count"].as_u64().context("no count")?.try_into()?;
        pods.extend(std::iter::repeat_n(plain(millis(&shape["cpu"])?, millis(&shape["memory"])?), count));
    }
    Ok((pods, micros(&case["bestKnown"].to_string())?.min(micros(&case["firstFitDecreasing"].to_string())?)))
}

/// Returns the packing cases' instance types, less what their kubelets reserve.
pub fn catalogue() -> Result<Vec<InstanceType>> {
    let kind = |kind: &Value| {
        let allocatable =
            resources(millis(&kind["capacity"]["cpu"])? - 200, millis(&kind["capacity"]["memory"])? - 600 * MI, 110);
        let offered = ["zone-a", "zone-b", "zone-c"].map(|zone| (zone, "on-demand"));
        let name = kind["name"].as_str().context("no name")?.into();
        Ok(InstanceType {
            name,
            ..instance_type(allocatable, micros(&kind["offerings"][0]["price"].to_string())?, &offered)
        })
    };
    packing("catalogue.yaml")?["instanceTypes"].as_array().context("no instanceTypes")?.iter().map(kind).collect()
}

/// Reads instance types from a CSV table whose last four columns are allocatable millicores, allocatable MiB, pods and
/// the price.
pub fn real_types(table: &Path) -> Result<Vec<InstanceType>> {
    let kind = |line: &str| {
        let [.., cpu, memory, pods, price] = line.split(',').collect::<Vec<_>>()[..] else {
            anyhow::bail!("a short row: {line}")
        };
        let allocatable = resources(cpu.parse()?, memory.parse::<i64>()? * MI, pods.parse()?);
        Ok(instance_type(allocatable, micros(price)?, &[("a", "on-demand")]))
    };
    read(table)?.lines().skip(1).map(kind).collect()
}
