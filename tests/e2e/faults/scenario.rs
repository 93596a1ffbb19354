//! The kinds of work, how each is run under a crash or a storm, and how each has to end.

use std::time::Duration;

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::rig::{Rig, Storm};
use crate::harness::autoscaler::{MIN, replica};
use crate::harness::monitor::{Changes, Monitor};
use crate::harness::node_pool::{never_consolidated, node_pool};
use crate::harness::objects::{Merge, budget};
use crate::harness::provisioner::{of_types, provisioner, starting_in, workload};
use crate::harness::unfinished::{machine_classes, until_none};
use crate::harness::{World, until};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    Creation,
    Rollout,
    InPlace,
    Deletion,
    ScaleDown,
    Provisioning,
    Consolidation,
    StaticDrift,
    Adoption,
    /// A lone replica under `minAvailable: 1` leaves a machine that is replaced on request.
    SuccessorFirst,
}

/// A scenario that has been triggered.
struct Run {
    scenario: Scenario,
    /// How many VMs had been created and how many deleted before the trigger.
    before: [usize; 2],
    /// Checks the bounds, if the scenario has any.
    monitor: Option<Monitor>,
    /// Checks that a lone replica is always Ready, if the scenario has one.
    pods: Option<Changes>,
}

fn web() -> Value {
    workload("Deployment", "web", "3", json!({})).with(json!({"spec": {"replicas": 2}}))
}

/// Returns how many VMs have ever been created, and how many deleted.
async fn vm_counts(world: &World) -> [usize; 2] {
    let vms = world.vms().await;
    [vms.len(), vms.iter().filter(|vm| vm.deleted).count()]
}

impl Scenario {
    pub fn of(api: Api) -> &'static [Self] {
        match api {
            Api::Gardener => &[Self::Creation, Self::Rollout, Self::InPlace, Self::Deletion, Self::ScaleDown],
            Api::ClusterApi => &[Self::Creation, Self::Rollout, Self::Deletion, Self::ScaleDown],
            Api::NodePool => {
                &[Self::Provisioning, Self::Consolidation, Self::StaticDrift, Self::Adoption, Self::SuccessorFirst]
            }
            _ => &[Self::Provisioning, Self::Consolidation],
        }
    }

    /// Returns how many VMs a clean run creates and deletes, and the class or instance type of each machine that is
    /// left.
    fn end(self) -> ([usize; 2], &'static [&'static str]) {
        match self {
            Self::Creation => ([2, 0], &["a", "a"]),
            Self::Rollout => ([2, 2], &["b", "b"]),
            Self::InPlace => ([0, 0], &["b", "b"]),
            Self::Deletion => ([0, 2], &[]),
            Self::ScaleDown => ([0, 1], &["a"]),
            Self::Provisioning => ([2, 0], &["c-4", "c-4"]),
            Self::Consolidation => ([2, 1], &["c-4", "c-4"]),
            Self::StaticDrift | Self::SuccessorFirst => ([1, 1], &["c-4"]),
            Self::Adoption => ([0, 0], &["c-4", "c-4"]),
        }
    }

    /// Returns the highest number of machines and the lowest number of available ones, if the scenario has bounds.
    fn bounds(self) -> Option<(usize, usize)> {
        match self {
            Self::Rollout => Some((3, 2)),
            Self::InPlace => Some((2, 1)),
            _ => None,
        }
    }

    /// Returns about how many writes a clean run makes. Runs differ by a few status writes.
    pub fn writes(self) -> usize {
        match self {
            Self::Creation | Self::Provisioning | Self::Deletion | Self::ScaleDown | Self::StaticDrift => 24,
            Self::Adoption => 12,
            Self::SuccessorFirst => 30,
            Self::Rollout | Self::InPlace | Self::Consolidation => 50,
        }
    }

    async fn prepare(self, world: &World) {
        let only = |kind| of_types(&[kind]);
        let of_type = |kind| match world.api {
            Api::NodePool => node_pool("own", only(kind), never_consolidated()),
            _ => provisioner("own", only(kind)),
        };
        let in_place = json!({"type": "InPlaceUpdate", "rollingUpdate": null, "inPlaceUpdate": {"maxUnavailable": 1}});
        let pool = match self {
            Self::Creation => return,
            Self::Provisioning => return world.create_all([of_type("c-4")]).await,
            Self::Consolidation => {
                world.create_all([of_type("c-16"), web()]).await;
                return world.until_all_run("web", 2).await;
            }
            Self::SuccessorFirst => {
                let lone = workload("Deployment", "web", "1", starting_in(2, "1"));
                world.create_all([of_type("c-4"), lone, budget("web", "web", 1)]).await;
                return world.until_all_run("web", 1).await;
            }
            Self::StaticDrift => {
                world.create(node_pool("own", only("c-2"), json!({"replicas": 1}))).await;
                world.until_claims("own", &["c-2"]).await;
                return;
            }
            Self::Adoption => {
                let both = format!("{}{}", provisioner("own", only("c-4")), web());
                world.sandbox.kubectl(&["create", "--filename=-"], &both).await.unwrap();
                return world.until_all_run("web", 2).await;
            }
            Self::Rollout | Self::Deletion => world.pool(2, 1, 0),
            Self::InPlace => world.pool(2, 0, 1).with(json!({"spec": {"strategy": in_place}})),
            Self::ScaleDown => world.group("pool", "a", [2, 2, 2]),
        };
        world.create(pool).await;
        world.until_rolled_out().await;
        for node in world.names("Node").await {
            world.create(replica(&node, "100m", json!({"nodeName": node}))).await;
        }
    }

    async fn trigger(self, world: &World) {
        let loosened = json!({"spec": of_types(&["c-4", "c-16"]).with(json!({"consolidation": {"enabled": true}}))});
        match self {
            Self::Creation => world.create_all([world.pool(2, 1, 0)]).await,
            Self::Rollout | Self::InPlace => world.roll_to("b").await,
            Self::Deletion => world.delete("MachineDeployment", "pool").await,
            Self::ScaleDown => world.annotate("MachineDeployment", "pool", MIN, "1").await,
            Self::Provisioning => world.create_all([web()]).await,
            Self::StaticDrift => world.edit_node_pool("own", of_types(&["c-4"]), json!({})).await,
            Self::SuccessorFirst => {
                world.annotate("Node", &world.names("Node").await[0], "machinist/restart", "true").await;
            }
            Self::Adoption => {
                let adopts = json!({"metadata": {"annotations": {"machinist/adopts": "own"}}});
                world.create(node_pool("own", of_types(&["c-4"]), never_consolidated()).with(adopts)).await;
            }
            Self::Consolidation if world.api == Api::NodePool => {
                world
                    .edit_node_pool(
                        "own",
                        of_types(&["c-4", "c-16"]),
                        json!({"disruption": {"consolidateAfter": "0s"}}),
                    )
                    .await;
            }
            Self::Consolidation => drop(world.patch("Provisioner", "own", loosened).await),
        }
    }
}

impl Rig {
    /// Runs the scenario, and returns how many writes the first manager made. If that manager reaches `cut` writes, it
    /// is killed and a second manager finishes the work.
    pub async fn run_with_crash(&mut self, scenario: Scenario, cut: usize) -> usize {
        eprintln!("{scenario:?}, killed after write {cut}");
        let run = self.begin(scenario, cut).await;
        until("it is cut off, or done", async || self.proxy.is_down() || run.unfinished(self).await.is_empty()).await;
        let made = cut - self.proxy.cancel_cut();
        if made == cut {
            until("its last write is through", async || self.proxy.is_down()).await;
            self.start_manager(usize::MAX).await;
        }
        run.finish(self).await;
        made
    }

    /// Runs the scenario, and starts the storm after so many `writes`.
    pub async fn run_with_storm(&mut self, scenario: Scenario, storm: Storm, writes: usize) {
        let failures = self.proxy.failures();
        loop {
            eprintln!("{scenario:?}, with {storm:?} after write {writes}");
            let mut run = self.begin(scenario, writes).await;
            until("it is cut off", async || self.proxy.is_down()).await;
            if storm == Storm::Restarts {
                // The watches would not survive a restart of the API server.
                run.monitor = None;
                run.pods = None;
            }
            self.start_storm(storm, Duration::from_secs(30)).await;
            run.finish(self).await;
            // A short run may get no error by chance, and is then repeated.
            if storm != Storm::Errors || self.proxy.failures() > failures {
                return;
            }
        }
    }

    /// Triggers the scenario while no manager runs, and then starts a manager that is cut off after so many `writes`.
    async fn begin(&mut self, scenario: Scenario, writes: usize) -> Run {
        scenario.prepare(&self.world).await;
        until_none("it is at rest", async || self.unfinished_work(&self.apis()).await).await;
        self.world.manager = None;
        let monitor = if scenario.bounds().is_some() { Some(Monitor::start(&self.world).await) } else { None };
        let pods =
            if scenario == Scenario::SuccessorFirst { Some(Changes::watch(&self.world, &["Pod"]).await) } else { None };
        let run = Run { scenario, before: vm_counts(&self.world).await, monitor, pods };
        scenario.trigger(&self.world).await;
        self.start_manager(writes).await;
        run
    }
}

impl Run {
    /// Describes how the fleet differs from the end of a clean run.
    async fn unfinished(&self, rig: &Rig) -> Vec<String> {
        let world = &rig.world;
        let (vms, kinds) = self.scenario.end();
        let now = vm_counts(world).await;
        let done = [0, 1].map(|index| now[index] - self.before[index]);
        assert!(done[0] <= vms[0] && done[1] <= vms[1], "{done:?} VMs were made and deleted, not {vms:?}");
        if done != vms {
            return vec![format!("{done:?} VMs have been made and deleted")];
        }
        let found: Vec<String> = machine_classes(world, world.api).await.into_iter().map(|(_, class)| class).collect();
        if found == kinds {
            rig.unfinished_work(&rig.apis()).await
        } else {
            vec![format!("the machines are {found:?}")]
        }
    }

    async fn finish(self, rig: &mut Rig) {
        until_none("it has ended as a clean run does", async || self.unfinished(rig).await).await;
        rig.proxy.catch_up(&rig.world).await;
        until_none("old news has changed nothing", async || self.unfinished(rig).await).await;
        if let Some((monitor, (ceiling, floor))) = self.monitor.as_ref().zip(self.scenario.bounds()) {
            monitor.assert_bounds(&rig.world, ceiling, floor).await;
        }
        if let Some(pods) = &self.pods {
            assert_eq!((pods.fewest_ready(&rig.world, "web").await, rig.world.names("Pod").await.len()), (1, 1));
            rig.world.delete("PodDisruptionBudget", "web").await;
        }
        rig.clear(&rig.apis()).await;
        assert_eq!(vm_counts(&rig.world).await[0], self.before[0] + self.scenario.end().0[0], "a VM came late");
        let log = rig.world.manager.as_ref().unwrap().log();
        // The sweep must not have deleted anything, since that would hide a leaked VM.
        assert!(!log.contains("panicked") && !log.contains("OrphanDeleted"), "{log}");
    }
}
