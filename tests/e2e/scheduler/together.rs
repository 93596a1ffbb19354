//! A node group, a Provisioner and a rollout at once, under pods with priorities, budgets and spreads.

use http::Method;
use machinist::api::crds::Api;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

use super::{HOST, deployment, spread, term};
use crate::harness::autoscaler::NO_SCALE_DOWN_DELAY;
use crate::harness::objects::{Merge, class, is_deleted, name, says};
use crate::harness::provisioner::{TYPE, ZONE, one_of, provisioner};
use crate::harness::rest::path;
use crate::harness::{World, extend_timeout, seed, until};

const APPS: usize = 6;
/// The cluster is at rest once every loop has decided this often without changing anything.
const QUIET_DECISIONS: usize = 4;

fn constraint(app: &str, random: &mut StdRng) -> Value {
    let apart = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term(HOST, app)]}});
    let choices = [
        json!({}),
        json!({"affinity": apart}),
        json!({"topologySpreadConstraints": [spread(ZONE, app, "DoNotSchedule")]}),
        json!({"topologySpreadConstraints": [spread(ZONE, app, "ScheduleAnyway")]}),
    ];
    choices
        .choose(random)
        .unwrap()
        .clone()
        .with(json!({"priorityClassName": random.random_bool(0.4).then_some("high")}))
}

impl World {
    /// Returns the pods and the VMs if so many `pods` run and nothing is under way.
    async fn resting_state(&self, pods: usize) -> Option<(Vec<String>, usize)> {
        let all = self.list("Pod").await;
        let nodes = self.list("Node").await;
        let mut machines = self.list_of(Api::Provisioner, "Machine").await;
        machines.extend(self.list("Machine").await);
        let is_busy =
            |machine: &Value| is_deleted(machine) || says(&machine["metadata"]["annotations"], "machinist/move");
        let is_at_rest = all.len() == pods
            && all.iter().all(|pod| pod["status"]["phase"] == "Running" && !is_deleted(pod))
            && nodes.iter().all(|node| node["spec"]["taints"].is_null())
            && !machines.iter().any(is_busy)
            && [nodes.len(), self.live_vms().await] == [machines.len(); 2];
        let vms = self.vms().await.len();
        is_at_rest.then(|| (all.iter().map(name).collect(), vms))
    }

    async fn let_both_scale_downs_decide(&self) {
        for (controller, api, kind, pool) in [
            ("disruption", Api::Provisioner, "Provisioner", "own"),
            ("scale-down", Api::Gardener, "MachineDeployment", "pool"),
        ] {
            let before = self.reconciles(controller).await;
            let poke = json!({"metadata": {"annotations": {"example.com/poke": before.to_string()}}});
            self.send(Method::PATCH, &path(api, kind, pool), &poke).await.unwrap();
            until("the loop has decided", async || self.reconciles(controller).await > before).await;
        }
    }

    async fn until_at_rest(&self, pods: usize) -> (Vec<String>, usize) {
        let (mut last, mut quiet) = (None, 0);
        until("the cluster is at rest", async || {
            self.let_both_scale_downs_decide().await;
            let state = self.resting_state(pods).await;
            quiet = if state.is_some() && state == last { quiet + 1 } else { 0 };
            last = state;
            quiet == QUIET_DECISIONS
        })
        .await;
        last.unwrap()
    }
}

#[tokio::test]
async fn all_kinds_of_removal_at_once_come_to_rest_and_stay_there() {
    extend_timeout();
    let mut random = StdRng::seed_from_u64(seed());
    let world = World::with_both_kinds_of_pool(
        &[&NO_SCALE_DOWN_DELAY[..], &["--consolidate-after=0s", "--disruption-retry-after=10m"]].concat(),
    )
    .await;
    world.kubectl("create priorityclass high --value=1000").await;
    let own = provisioner(
        "own",
        json!({"providerRef": {"name": "any"}, "requirements": [one_of(TYPE, &["c-2", "c-4", "c-8"])]}),
    );
    world.create_all([class("any", json!({"bootTime": "1s"})), world.group("pool", "a", [2, 2, 4])]).await;
    world.send(Method::POST, &path(Api::Provisioner, "Provisioner", ""), &own).await.unwrap();
    world.until_rolled_out().await;
    let apps: Vec<String> = (0..APPS).map(|index| format!("app{index}")).collect();
    for app in &apps {
        let cpu = ["300m", "700m", "1100m"].choose(&mut random).unwrap();
        world.create(deployment(app, 5, cpu, constraint(app, &mut random))).await;
        world.kubectl(&format!("create poddisruptionbudget {app} --selector=app={app} --max-unavailable=1")).await;
    }
    world.until_at_rest(5 * APPS).await;

    let mut pods = 0;
    for app in &apps {
        let replicas = random.random_range(1..=3);
        world.scale(app, replicas).await;
        pods += replicas as usize;
    }
    let (evicted, preempted) = (world.evicted().len(), world.events_with_reason("Preempted").await.len());
    let consolidate = json!({"spec": {"consolidation": {"enabled": true}}});
    world.send(Method::PATCH, &path(Api::Provisioner, "Provisioner", "own"), &consolidate).await.unwrap();
    world.roll_to("b").await;
    world.until_rolled_out().await;
    let rest = world.until_at_rest(pods).await;

    let evictions = world.evicted().len() - evicted;
    eprintln!("{evictions} evictions for {pods} pods");
    // Without any delay a pod may be moved once by each of the three.
    assert!(evictions <= 3 * pods, "{evictions} evictions for {pods} pods");
    let without_room = world.events_with_reason("EvictedWithoutRoom").await.len();
    assert!(without_room > 0 || world.events_with_reason("Preempted").await.len() == preempted, "a pod was preempted");
    for _ in 0..2 * QUIET_DECISIONS {
        world.let_both_scale_downs_decide().await;
        assert_eq!(world.resting_state(pods).await.as_ref(), Some(&rest));
    }
}
