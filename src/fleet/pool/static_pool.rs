//! A Provisioner with a fixed number of replicas, as `engine::static_pool` sees it.

use std::sync::Arc;

use engine::keep::{Blocker, Removal};
use engine::lifecycle::Stage;
use engine::schedule::{self, Launch, Quota};
use engine::static_pool::{self, Hold, Launcher, Member, Resize};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::labels::ZONE;

use super::ReadyProvisioner;
use crate::fleet::machine::Machine;
use crate::fleet::snapshot::Scheduling;

/// What brings a static pool to its size.
#[derive(Default)]
pub struct StaticPlan {
    pub launches: Vec<Launch>,
    /// How many machines the pool lacks, those of the `launches` included.
    pub lacking: usize,
    pub removals: Vec<Arc<dyn Machine>>,
    /// The pool is adopting machines, and removes none until they are all its own.
    pub is_postponed: bool,
}

impl StaticPlan {
    /// The launches name the pool by this `index`, and are at most `max_launches`.
    pub fn decide(
        scheduling: &Scheduling,
        ready: &ReadyProvisioner,
        index: usize,
        max_launches: usize,
        now: Timestamp,
    ) -> Self {
        let Some(replicas) = ready.spec.replicas else { return Self::default() };
        let mut machines = ready.machines();
        machines.retain(|machine| !machine.deleted);
        // A machine that has just been adopted has no status yet, and would be taken for the least useful.
        let is_arriving = |machine: &Arc<dyn Machine>| {
            machine.state().adopted.is_some() && machine.observed().progress.stage == Stage::Creating
        };
        let is_adopting = ready.adoptees > 0 || machines.iter().any(is_arriving);
        let replicas = replicas.saturating_sub(engine::count(0..ready.adoptees));
        // Only a pool that has too many has to rank them, which takes a look at all their pods.
        let is_ranked = machines.len() > replicas as usize;
        let members =
            machines.iter().map(|machine| member(scheduling, ready, &**machine, is_ranked, now)).collect_vec();
        match static_pool::resize(replicas, &members) {
            Resize::Remove(_) if is_adopting => Self { is_postponed: true, ..Self::default() },
            Resize::Remove(going) => {
                Self { removals: going.into_iter().map(|each| machines[each].clone()).collect(), ..Self::default() }
            }
            Resize::Launch(lacking) => {
                let daemons = scheduling.daemon_templates();
                let mut launcher = static_launcher(ready, &daemons);
                let chosen = std::iter::from_fn(|| launcher.launch()).take(lacking.min(max_launches));
                Self {
                    launches: chosen.map(|launch| Launch { pool: index, ..launch }).collect(),
                    lacking,
                    ..Self::default()
                }
            }
        }
    }
}

/// Why a static pool launches no more, where no single quota is the cause.
pub const NOTHING_LAUNCHES: &str = "its limit of nodes or a quota is reached, or nothing can be launched";

impl ReadyProvisioner {
    /// Names the quota that has no room for a machine of any of the pool's types, if there is one.
    pub fn quota_obstacle(&self) -> Option<String> {
        let pool = &self.resolved.pool;
        let is_exceeded = |quota: &&Quota| pool.types.iter().all(|each| each.quota_use.get(&quota.id) > quota.left);
        pool.quotas.iter().find(is_exceeded).map(|quota| format!("another machine would exceed {quota}"))
    }
}

pub fn static_launcher<'a>(ready: &ReadyProvisioner, daemons: &'a [schedule::Pod]) -> Launcher<'a> {
    let staying = ready.machines().into_iter().filter(|machine| !machine.deleted);
    let zones = staying.filter_map(|machine| Some(machine.state().launch.as_ref()?.zone.clone()));
    Launcher::new(ready.pool(), daemons, ZONE, zones)
}

fn member(
    scheduling: &Scheduling,
    ready: &ReadyProvisioner,
    machine: &dyn Machine,
    is_ranked: bool,
    now: Timestamp,
) -> Member {
    let occupancy = is_ranked.then(|| ready.api.occupancy(machine)).flatten();
    let blockers = occupancy.map(|occupancy| occupancy.blockers(Removal::Replacement)).unwrap_or_default();
    let hold = |blocker: &Blocker| match blocker {
        Blocker::LocalVolume(_) | Blocker::ProtectedNode { .. } => Hold::Node,
        _ => Hold::Pod,
    };
    let is_expired = || machine.provisioned().is_some_and(|own| own.lifetime().is_expired(now));
    Member {
        stage: machine.observed().progress.stage,
        is_in_command: machine.is_in_command(),
        is_replacement: machine.is_replacement(),
        is_drifted: is_ranked && (ready.drift(machine).is_some() || is_expired()),
        hold: blockers.iter().map(hold).max().unwrap_or(Hold::None),
        cost: scheduling.target.disruption_cost(machine.node().filter(|_| is_ranked).as_deref()),
    }
}
