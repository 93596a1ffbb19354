//! Every loop on one cluster, under random edits and storms.

use std::collections::HashSet;
use std::time::Duration;

use machinist::api::crds::Api;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::rig::{APIS, PASSWORD, Rig, Storm, until_none};
use crate::harness::objects::{Merge, is_deleted, name, says};
use crate::harness::provisioner::{provisioner, workload};
use crate::harness::{seed, until};

/// Each has these replicas, a surge of 1, and may have none unavailable.
const POOLS: [(Api, &str); 2] = [(Api::Gardener, "gardeners"), (Api::ClusterApi, "clusters")];
const REPLICAS: u32 = 3;
const MOVES_AT_ONCE: usize = 2;

pub async fn run(span: Duration) {
    let (mut rig, mut random, started) =
        (Rig::start(Api::Provisioner).await, StdRng::seed_from_u64(seed()), Instant::now());
    rig.populate().await;
    let (mut memory, mut statuses) = (Vec::new(), HashSet::new());
    while started.elapsed() < span {
        // The last manager has to live long enough for a leak to show.
        if started.elapsed() < span / 3 && random.random_bool(0.5) {
            rig.start_manager(usize::MAX).await;
        }
        let storm = *Storm::ALL.choose(&mut random).unwrap();
        eprintln!("{:.0?}: {storm:?}, {} VMs so far", started.elapsed(), rig.world.vms().await.len());
        rig.unleash(storm, Duration::from_secs(30)).await;
        rig.edit(&mut random).await;
        for seconds in [if storm == Storm::Lag { 40 } else { 15 }, 10] {
            let end = Instant::now() + Duration::from_secs(seconds);
            while Instant::now() < end {
                rig.check_budgets(&mut statuses).await;
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            rig.calm();
        }
        memory.extend((started.elapsed() > span / 2).then(|| rig.resident_kib()));
    }
    until_none("it is at rest", async || rig.loose_ends(&APIS).await).await;
    rig.world.delete("PodDisruptionBudget", "web").await;
    rig.clear(&APIS).await;

    let (first, last) = (memory[0], memory[memory.len() - 1]);
    eprintln!(
        "{} VMs in all. In the second half, the manager went from {first} to {last} KiB",
        rig.world.vms().await.len()
    );
    assert!(last <= first + first / 10, "{memory:?}");
    let is_forced = |write: &&Value| write["verb"] == "delete" && write["objectRef"]["resource"] == "pods";
    assert_eq!(rig.world.writes(false).iter().find(is_forced), None);
    let (events, log) = (json!(rig.world.list("Event").await).to_string(), rig.world.manager.as_ref().unwrap().log());
    let told: String = statuses.into_iter().chain([events, log]).collect();
    let tokens: Vec<_> = rig
        .tap
        .script()
        .creates
        .iter()
        .map(|create| String::from_utf8(create.user_data[7..].into()).unwrap())
        .collect();
    for secret in tokens.iter().map(String::as_str).chain([PASSWORD, "panicked"]) {
        assert!(!told.contains(secret), "{secret} is in a log, an event or a status");
    }
}

impl Rig {
    async fn populate(&mut self) {
        for (api, name) in POOLS {
            self.world.api = api;
            let bounds = json!({"spec": {"strategy": self.world.pool(0, 1, 0)["spec"]["strategy"]}});
            let fixed = json!({"metadata": {"annotations": null}});
            self.world.create(self.world.group(name, "a", [REPLICAS; 3]).with(bounds).with(fixed)).await;
            self.world.create(self.world.group(&format!("scaled-{name}"), "a", [0, 0, 2])).await;
        }
        self.world.api = Api::Provisioner;
        let budget = json!({"metadata": {"annotations": {"machinist/disruption-budget": MOVES_AT_ONCE.to_string()}}});
        let spec = json!({"maxUnavailable": 2, "selector": {"matchLabels": {"app": "web"}}});
        self.world
            .create_all([
                provisioner("own", json!({"consolidation": {"enabled": true}})).with(budget),
                workload("Deployment", "web", "1500m", json!({})),
                json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": spec}),
            ])
            .await;
        let all = POOLS.len() * REPLICAS as usize;
        until("the pools are up", async || {
            self.world.live_vms().await >= all && self.loose_ends(&APIS).await.is_empty()
        })
        .await;
    }

    async fn edit(&mut self, random: &mut StdRng) {
        let (api, name) = *POOLS.choose(random).unwrap();
        self.world.api = api;
        let class = self.world.of_class(["a", "b"].choose(random).unwrap());
        self.world.patch("MachineDeployment", name, json!({"spec": class})).await;
        self.world.patch("Deployment", "web", json!({"spec": {"replicas": random.random_range(3..40)}})).await;
        self.world.api = Api::Provisioner;
    }

    /// Adds the Machines' statuses to those `seen`.
    async fn check_budgets(&self, seen: &mut HashSet<String>) {
        let mut keep = |machines: &[Value]| {
            seen.extend(machines.iter().map(|machine| machine["status"].to_string()));
        };
        for (api, pool) in POOLS {
            let mut machines = self.world.list_of(api, "Machine").await;
            keep(&machines);
            machines.retain(|machine| name(machine).starts_with(pool));
            let is_up = |machine: &&Value| !is_deleted(machine) && says(&machine["status"], r#""phase":"Running""#);
            let (all, up) = (machines.len(), machines.iter().filter(is_up).count());
            assert!(all <= REPLICAS as usize + 1 && up >= REPLICAS as usize, "{pool} has {all} machines, {up} running");
        }
        let machines = self.world.list_of(Api::Provisioner, "Machine").await;
        keep(&machines);
        let moving = machines.iter().filter(|machine| !machine["metadata"]["annotations"]["machinist/move"].is_null());
        assert!(moving.count() <= MOVES_AT_ONCE, "{machines:?}");
    }

    fn resident_kib(&self) -> u64 {
        let status =
            std::fs::read_to_string(format!("/proc/{}/status", self.world.manager.as_ref().unwrap().id())).unwrap();
        status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"))
            .unwrap()
            .trim_end_matches("kB")
            .trim()
            .parse()
            .unwrap()
    }
}
