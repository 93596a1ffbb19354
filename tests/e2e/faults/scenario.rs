//! The kinds of work, and how each has to end.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::rig::Rig;
use crate::harness::World;
use crate::harness::autoscaler::{MIN, replica};
use crate::harness::leftovers::until_none;
use crate::harness::monitor::Monitor;
use crate::harness::objects::Merge;
use crate::harness::provisioner::{TYPE, one_of, provisioner, workload};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    Creation,
    Rollout,
    InPlace,
    Deletion,
    ScaleDown,
    Provisioning,
    Consolidation,
}

/// A scenario that has been set off.
pub struct Run {
    scenario: Scenario,
    /// How many VMs had been made, and deleted.
    before: [usize; 2],
    /// For a scenario with bounds.
    pub monitor: Option<Monitor>,
}

fn web() -> Value {
    workload("Deployment", "web", "3", json!({})).with(json!({"spec": {"replicas": 2}}))
}

async fn tally(world: &World) -> [usize; 2] {
    let vms = world.vms().await;
    [vms.len(), vms.iter().filter(|vm| vm.deleted).count()]
}

impl Scenario {
    pub fn of(api: Api) -> &'static [Self] {
        match api {
            Api::Gardener => &[Self::Creation, Self::Rollout, Self::InPlace, Self::Deletion, Self::ScaleDown],
            Api::ClusterApi => &[Self::Creation, Self::Rollout, Self::Deletion, Self::ScaleDown],
            _ => &[Self::Provisioning, Self::Consolidation],
        }
    }

    /// The VMs that are made and deleted, and of each machine that is left, its set's class or its instance type.
    fn end(self) -> ([usize; 2], &'static [&'static str]) {
        match self {
            Self::Creation => ([2, 0], &["a", "a"]),
            Self::Rollout => ([2, 2], &["b", "b"]),
            Self::InPlace => ([0, 0], &["b", "b"]),
            Self::Deletion => ([0, 2], &[]),
            Self::ScaleDown => ([0, 1], &["a"]),
            Self::Provisioning => ([2, 0], &["c-4", "c-4"]),
            Self::Consolidation => ([2, 1], &["c-4", "c-4"]),
        }
    }

    /// The most machines, and the fewest available.
    fn bounds(self) -> Option<(usize, usize)> {
        match self {
            Self::Rollout => Some((3, 2)),
            Self::InPlace => Some((2, 1)),
            _ => None,
        }
    }

    /// About how many a clean run makes. Runs differ by a few writes of status.
    pub fn writes(self) -> usize {
        match self {
            Self::Creation | Self::Provisioning | Self::Deletion | Self::ScaleDown => 24,
            Self::Rollout | Self::InPlace | Self::Consolidation => 50,
        }
    }

    async fn prepare(self, world: &World) {
        let of_type = |kind| provisioner("own", json!({"requirements": [one_of(TYPE, &[kind])]}));
        let in_place = json!({"type": "InPlaceUpdate", "rollingUpdate": null, "inPlaceUpdate": {"maxUnavailable": 1}});
        let pool = match self {
            Self::Creation => return,
            Self::Provisioning => return world.create_all([of_type("c-4")]).await,
            Self::Consolidation => {
                world.create_all([of_type("c-16"), web()]).await;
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

    async fn set_off(self, world: &World) {
        let loosened =
            json!({"spec": {"requirements": [one_of(TYPE, &["c-4", "c-16"])], "consolidation": {"enabled": true}}});
        match self {
            Self::Creation => world.create_all([world.pool(2, 1, 0)]).await,
            Self::Rollout | Self::InPlace => world.roll_to("b").await,
            Self::Deletion => world.delete("MachineDeployment", "pool").await,
            Self::ScaleDown => world.annotate("MachineDeployment", "pool", MIN, "1").await,
            Self::Provisioning => world.create_all([web()]).await,
            Self::Consolidation => drop(world.patch("Provisioner", "own", loosened).await),
        }
    }
}

impl Rig {
    /// It is set off while no manager runs. The one that takes it up is cut off after so many `writes`.
    pub async fn begin(&mut self, scenario: Scenario, writes: usize) -> Run {
        scenario.prepare(&self.world).await;
        until_none("it is at rest", async || self.loose_ends(&[self.world.api]).await).await;
        self.world.manager = None;
        let monitor = if scenario.bounds().is_some() { Some(Monitor::start(&self.world).await) } else { None };
        let run = Run { scenario, before: tally(&self.world).await, monitor };
        scenario.set_off(&self.world).await;
        self.start_manager(writes).await;
        run
    }
}

impl Run {
    /// How the fleet differs from the end of a clean run.
    pub async fn unfinished(&self, rig: &Rig) -> Vec<String> {
        let (world, (vms, kinds)) = (&rig.world, self.scenario.end());
        let now = tally(world).await;
        let done = [0, 1].map(|index| now[index] - self.before[index]);
        assert!(done[0] <= vms[0] && done[1] <= vms[1], "{done:?} VMs were made and deleted, not {vms:?}");
        if done != vms {
            return vec![format!("{done:?} VMs have been made and deleted")];
        }
        let found: Vec<String> = world.machine_classes(world.api).await.into_iter().map(|(_, class)| class).collect();
        if found == kinds { rig.loose_ends(&[world.api]).await } else { vec![format!("the machines are {found:?}")] }
    }

    pub async fn finish(self, rig: &mut Rig) {
        until_none("it has ended as a clean run does", async || self.unfinished(rig).await).await;
        rig.proxy.catch_up(&rig.world).await;
        until_none("old news has changed nothing", async || self.unfinished(rig).await).await;
        if let Some((monitor, (ceiling, floor))) = self.monitor.as_ref().zip(self.scenario.bounds()) {
            monitor.assert_bounds(&rig.world, ceiling, floor).await;
        }
        rig.clear(&[rig.world.api]).await;
        assert_eq!(tally(&rig.world).await[0], self.before[0] + self.scenario.end().0[0], "a VM came late");
        let log = rig.world.manager.as_ref().unwrap().log();
        // The sweep would hide a leak.
        assert!(!log.contains("panicked") && !log.contains("OrphanDeleted"), "{log}");
    }
}
