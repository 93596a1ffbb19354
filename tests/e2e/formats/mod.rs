//! Today's manager, started on what an earlier release stored. `tests/formats/` holds the recordings.

mod clusters;
mod node_pools;
mod openstack;
mod providers;
mod record;
mod recording;
mod successors;

use std::collections::BTreeMap;

use itertools::Itertools;
use machinist::api::crds::Api;
use serde_json::Value;

use self::recording::Recording;
use crate::harness::autoscaler::NO_SCALE_DOWN_DELAY;
use crate::harness::objects::{is_deleted, name, says};
use crate::harness::unfinished::{machine_classes, unfinished_work, until_none};
use crate::harness::{World, until};

const FORMAT: &str = "1";
const APIS: [Api; 3] = [Api::Gardener, Api::ClusterApi, Api::Provisioner];
/// The names of the two MachineDeployments and the Provisioner, with which their machines' names begin.
const GARDENER: &str = "gardener";
const CLUSTER_API: &str = "cluster-api";
const PROVISIONER: &str = "karpenter";

/// The expected end of a pool: its name, how many VMs it has ever had, and each machine's class or instance type.
type End = (&'static str, usize, &'static [&'static str]);

const AT_REST: [End; 3] = [(GARDENER, 2, &["a", "a"]), (CLUSTER_API, 2, &["a", "a"]), (PROVISIONER, 1, &["c-16"])];

async fn empty_world() -> World {
    let mut world = World::plain(&APIS.map(Api::manifests).concat()).await;
    world.configure("controllers={*,autoscaler}").await;
    world
}

/// Uses the binary that `MACHINIST_BINARY` names, if any, so that another build can make a recording.
fn use_recorded_binary(world: &mut World) {
    if let Some(binary) = std::env::var_os("MACHINIST_BINARY") {
        world.binary = std::path::absolute(binary).unwrap();
    }
}

/// Starts a manager whose loops remove machines without delay, so that a misread fleet would lose some during the test.
async fn start_manager(world: &mut World, kubeconfig: &str) {
    let flags = [
        kubeconfig,
        "--leader-elect=false",
        "--consolidate-after=1s",
        "--disruption-retry-after=1s",
        "--machine-safety-orphan-vms-period=1s",
        "--orphan-min-age=1s",
    ];
    world.start_manager(&[&flags[..], &NO_SCALE_DOWN_DELAY].concat()).await;
}

struct Upgrade {
    world: World,
    recording: Recording,
}

impl Upgrade {
    async fn from(name: &str) -> Self {
        Self::of(empty_world().await, Recording::load(FORMAT, name)).await
    }

    async fn of(mut world: World, recording: Recording) -> Self {
        recording.restore(&world).await;
        world.start_cloud(&[]).await;
        world.sandbox.start_controllers().await.unwrap();
        start_manager(&mut world, "--kubeconfig=manager.kubeconfig").await;
        Self { world, recording }
    }

    /// Waits until the `changed` pools have reached their ends. All other pools must have just the VMs that they had at
    /// rest.
    async fn ends_with(&self, changed: &[End]) {
        let ends: BTreeMap<&str, &End> = AT_REST.iter().chain(changed).map(|end| (end.0, end)).collect();
        let unfinished = async || {
            let mut unfinished = unfinished_work(&self.world, &APIS, 0).await;
            let vms = self.world.vms().await;
            let mut machines = Vec::new();
            for api in APIS {
                machines.extend(machine_classes(&self.world, api).await);
            }
            for &&(pool, ever_made, classes) in ends.values() {
                let made = vms.iter().filter(|vm| vm.name.starts_with(pool)).count();
                assert!(made <= ever_made, "{pool} has had {made} VMs, not {ever_made}");
                let found = machines.iter().filter(|(name, _)| name.starts_with(pool)).map(|(_, class)| class);
                let found = found.collect_vec();
                if made != ever_made || found != classes {
                    unfinished.push(format!("{pool} has had {made} VMs, and has {found:?}"));
                }
            }
            unfinished
        };
        until_none("the work is finished", unfinished).await;
        self.world.until_swept().await;
        self.world.until_idle().await;
        until_none("the work stays finished", unfinished).await;
        self.assert_no_force();
    }

    fn assert_no_force(&self) {
        let log = self.world.manager.as_ref().unwrap().log();
        assert!(!["panicked", "OrphanDeleted", "DrainForced"].iter().any(|word| log.contains(word)), "{log}");
    }
}

/// Returns the spec of each Machine and MachineSet, by its uid.
fn specs(recording: &Recording) -> BTreeMap<String, Value> {
    let objects = recording.objects("Machine").into_iter().chain(recording.objects("MachineSet"));
    objects.map(|object| (object["metadata"]["uid"].to_string(), object["spec"].clone())).collect()
}

#[tokio::test]
async fn a_fleet_at_rest_stays_as_it_is_and_its_vms_are_known_by_their_marks() {
    let mut upgrade = Upgrade::from("at-rest").await;
    upgrade.ends_with(&[]).await;
    let now = Recording::of(&upgrade.world).await;
    assert_eq!(specs(&now), specs(&upgrade.recording));
    for object in ["Machine", "MachineDeployment"].iter().flat_map(|kind| now.objects(kind)) {
        assert!(!says(&object["status"], "Drifted") && !says(&object["status"], "ClassEdited"), "{object}");
    }

    // Once its Machine is lost, only a VM's owner marks tie it to this installation.
    let world = &mut upgrade.world;
    world.manager = None;
    let mut lost = Vec::new();
    for api in APIS {
        world.api = api;
        let machine = world.names("Machine").await.remove(0);
        world.orphan_vm(&machine).await;
        world.delete("Node", &machine).await;
        lost.push(machine);
    }
    start_manager(world, "--kubeconfig=manager.kubeconfig").await;
    world.until_metric("machinist_orphans_deleted_total 3").await;
    let deleted = world.vms().await.into_iter().filter(|vm| vm.deleted).map(|vm| vm.name);
    assert_eq!(deleted.sorted().collect_vec(), lost.into_iter().sorted().collect_vec());
}

#[tokio::test]
async fn a_rollout_is_finished_with_the_sets_that_it_had() {
    let upgrade = Upgrade::from("rollout").await;
    upgrade.ends_with(&[(GARDENER, 4, &["b", "b"]), (CLUSTER_API, 4, &["b", "b"])]).await;
    let recorded = upgrade.recording.objects("MachineSet").into_iter().map(name).collect_vec();
    for set in Recording::of(&upgrade.world).await.objects("MachineSet") {
        assert!(recorded.contains(&name(set)), "{set}");
    }
}

#[tokio::test]
async fn an_update_in_place_is_finished_on_the_same_vms() {
    Upgrade::from("update-in-place").await.ends_with(&[(GARDENER, 2, &["b", "b"])]).await;
}

#[tokio::test]
async fn a_drain_keeps_to_its_budget_and_is_then_finished() {
    let upgrade = Upgrade::from("drain").await;
    let world = &upgrade.world;
    until("each drain has tried again", async || {
        let evictions =
            world.manager_writes().into_iter().filter(|write| write["objectRef"]["subresource"] == "eviction");
        evictions.map(|write| write["objectRef"]["name"].to_string()).unique().count() >= 4
    })
    .await;
    world.until_idle().await;
    let staying = world.list("Pod").await.iter().filter(|pod| !is_deleted(pod)).map(name).collect_vec();
    assert_eq!(staying, upgrade.recording.objects("Pod").into_iter().map(name).collect_vec());

    world.delete("PodDisruptionBudget", "").await;
    let ends: [End; 3] = [(GARDENER, 3, &["a", "a"]), (CLUSTER_API, 3, &["a", "a"]), (PROVISIONER, 2, &["c-16"])];
    upgrade.ends_with(&ends).await;
}

#[tokio::test]
async fn a_consolidation_that_is_launching_goes_on_with_its_replacements() {
    Upgrade::from("consolidation-launching").await.ends_with(&[(PROVISIONER, 3, &["c-4", "c-4"])]).await;
}

#[tokio::test]
async fn a_consolidation_that_is_draining_is_finished() {
    Upgrade::from("consolidation-draining").await.ends_with(&[(PROVISIONER, 3, &["c-4", "c-4"])]).await;
}

#[tokio::test]
async fn a_reservation_gets_its_pods_and_ends() {
    Upgrade::from("reservation").await.ends_with(&[("burst", 2, &["c-2", "c-2"])]).await;
}

#[tokio::test]
async fn a_scale_up_is_finished_and_not_repeated() {
    Upgrade::from("scale-up").await.ends_with(&[(GARDENER, 3, &["a", "a", "a"])]).await;
}

#[tokio::test]
async fn a_scale_down_that_has_only_tainted_takes_one_machine_and_leaves_no_taint() {
    Upgrade::from("scale-down-tainted").await.ends_with(&[(GARDENER, 2, &["a"])]).await;
}

async fn a_committed_scale_down_takes_the_machine_that_it_chose(pool: &'static str) {
    let upgrade = Upgrade::from(&format!("scale-down-{pool}")).await;
    upgrade.ends_with(&[(pool, 2, &["a"])]).await;
    let nodes = upgrade.recording.objects("Node").into_iter();
    let unchosen = nodes.filter(|node| !says(&node["spec"], "ToBeDeletedByClusterAutoscaler"));
    assert_eq!(upgrade.world.names("Node").await, unchosen.map(name).collect_vec());
}

#[tokio::test]
async fn a_scale_down_of_gardener_takes_the_machine_that_it_chose() {
    a_committed_scale_down_takes_the_machine_that_it_chose(GARDENER).await;
}

#[tokio::test]
async fn a_scale_down_of_cluster_api_takes_the_machine_that_it_chose() {
    a_committed_scale_down_takes_the_machine_that_it_chose(CLUSTER_API).await;
}
