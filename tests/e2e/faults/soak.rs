//! Every loop on one cluster, under random edits and storms.

use std::collections::HashSet;
use std::time::Duration;

use itertools::Itertools;
use machinist::api::crds::Api;
use machinist::cloud::protocol::CreateRequest;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::rig::{APIS, MORTAL, PASSWORD, Rig, Storm, WRITES, until_none};
use crate::harness::chart::ACCOUNT;
use crate::harness::objects::{Merge, deployment, is_deleted, name, says};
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
        let storm = *Storm::ALL.choose(&mut random).unwrap();
        eprintln!("{:.0?}: {storm:?}, {} VMs so far", started.elapsed(), rig.world.vms().await.len());
        rig.edit(&mut random).await;
        // The last manager has to live long enough for a leak to show.
        if started.elapsed() < span * 2 / 5 && random.random_bool(0.7) {
            rig.proxy.cut_after_writes_to(WRITES, random.random_range(1..15));
            let end = Instant::now() + Duration::from_secs(10);
            until("it is cut off, or has too little to do", async || rig.proxy.is_down() || Instant::now() > end).await;
            rig.start_manager(usize::MAX).await;
        }
        rig.unleash(storm, Duration::from_secs(30)).await;
        for seconds in [if storm == Storm::Lag { 40 } else { 15 }, 10] {
            let end = Instant::now() + Duration::from_secs(seconds);
            while Instant::now() < end {
                rig.check_budgets(&mut statuses).await;
                memory.extend((started.elapsed() > span / 2).then(|| rig.resident_kib()));
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
            rig.calm();
        }
    }
    until_none("it is at rest", async || rig.loose_ends(&APIS).await).await;
    // By us, or because their Node went without a drain.
    let audit = std::fs::read_to_string(rig.world.sandbox.path("audit.log")).unwrap();
    let is_forced = |line: &&str| {
        [r#""verb":"delete""#, r#""resource":"pods""#].iter().all(|words| line.contains(words))
            && [ACCOUNT, "pod-garbage-collector"].iter().any(|user| line.contains(user))
    };
    assert_eq!(audit.lines().find(is_forced), None);
    rig.world.delete("PodDisruptionBudget", "web").await;
    rig.clear(&APIS).await;

    let (third, fourth) = memory.split_at(memory.len() / 2);
    let [first, last] = [third, fourth].map(|quarter| *quarter.iter().sorted().nth(quarter.len() / 2).unwrap());
    let vms = rig.world.vms().await;
    eprintln!("{} VMs in all. The heap's median was {first} KiB in the third quarter, and then {last}", vms.len());
    assert!(last <= first + first / 10);
    for (prefix, at_first) in [("gardeners", 3), ("clusters", 3), (MORTAL, 3), ("scaled-", 0), ("own", 1)] {
        let made = vms.iter().filter(|vm| vm.name.starts_with(prefix)).count();
        assert!(made > at_first, "the loop for {prefix} had no work");
    }
    let (events, log) = (json!(rig.world.list("Event").await).to_string(), rig.world.manager.as_ref().unwrap().log());
    assert!(events.contains("DeprovisioningTerminating"), "there was no move");
    let told: String = statuses.into_iter().chain([events, log]).collect();
    let token = |create: &CreateRequest| String::from_utf8(create.user_data[7..].into()).unwrap();
    let tokens: Vec<_> = rig.tap.script().creates.iter().map(token).collect();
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
        let node = json!({"spec": {"taints": [{"key": MORTAL, "effect": "NoExecute"}]}});
        self.world
            .create(deployment(MORTAL, REPLICAS).with(json!({"spec": {"template": {"spec": {"nodeTemplate": node}}}})))
            .await;
        self.world.api = Api::Provisioner;
        let budget = json!({"metadata": {"annotations": {"machinist/disruption-budget": MOVES_AT_ONCE.to_string()}}});
        let spec = json!({"maxUnavailable": 2, "selector": {"matchLabels": {"app": "web"}}});
        let all = (POOLS.len() + 1) * REPLICAS as usize;
        until("the pools are up", async || {
            self.world.live_vms().await >= all && self.loose_ends(&APIS).await.is_empty()
        })
        .await;
        self.world
            .create_all([
                provisioner("own", json!({"consolidation": {"enabled": true}})).with(budget),
                workload("Deployment", "web", "1500m", json!({})),
                json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "web"}, "spec": spec}),
            ])
            .await;
    }

    async fn edit(&mut self, random: &mut StdRng) {
        let (api, name) = *POOLS.choose(random).unwrap();
        self.world.api = api;
        let class = self.world.of_class(["a", "b"].choose(random).unwrap());
        self.world.patch("MachineDeployment", name, json!({"spec": class})).await;
        self.world.patch("Deployment", "web", json!({"spec": {"replicas": random.random_range(3..40)}})).await;
        let mut mortals = self.world.vms().await;
        mortals.retain(|vm| vm.name.starts_with(MORTAL) && !vm.deleted);
        if random.random_bool(0.3) && mortals.len() == REPLICAS as usize {
            self.world.meddle("delete", &mortals[0].name).await;
        }
        self.world.api = Api::Provisioner;
    }

    /// Adds the statuses to those `seen`.
    async fn check_budgets(&self, seen: &mut HashSet<String>) {
        let mut keep = |machines: &[Value]| {
            seen.extend(machines.iter().map(|machine| machine["status"].to_string()));
        };
        for (api, pool) in POOLS {
            let mut machines = self.world.list_of(api, "Machine").await;
            keep(&machines);
            for kind in ["MachineDeployment", "MachineSet"] {
                keep(&self.world.list_of(api, kind).await);
            }
            machines.retain(|machine| name(machine).starts_with(pool));
            let is_up = |machine: &&Value| !is_deleted(machine) && says(&machine["status"], r#""phase":"Running""#);
            let (all, up) = (machines.len(), machines.iter().filter(is_up).count());
            assert!(all <= REPLICAS as usize + 1 && up >= REPLICAS as usize, "{pool} has {all} machines, {up} running");
        }
        keep(&self.world.list("Provisioner").await);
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
