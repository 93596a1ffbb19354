//! A pool of a fixed size: how many machines it lacks, what it launches, and which go when it has too many.

use std::cmp::Ordering;
use std::collections::HashMap;

use itertools::Itertools;

use crate::disrupt::balanced::DisruptionCost;
use crate::lifecycle::Stage;
use crate::schedule::selection::{Labels, Requirement, Test, Toleration};
use crate::schedule::{self, Launch, Needs, Place, Pod, Pool, Problem, Resources, Shared};

/// A machine of the pool that is not deleted.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub stage: Stage,
    pub is_in_command: bool,
    /// The machine was launched by a command that has not ended.
    pub is_replacement: bool,
    /// The machine has drifted or expired.
    pub is_drifted: bool,
    pub hold: Hold,
    pub cost: DisruptionCost,
}

/// What would hold up a machine's removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hold {
    None,
    /// Its drain would wait for a pod.
    Pod,
    /// A local volume or an annotation keeps the node itself, so it had better stay in service.
    Node,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resize {
    Launch(usize),
    /// Delete the members with these indexes.
    Remove(Vec<usize>),
}

pub fn resize(replicas: u32, members: &[Member]) -> Resize {
    // A replacement and the machine that it replaces fill one replica.
    let in_commands = members.iter().filter(|member| member.is_in_command).count();
    let replacements = members.iter().filter(|member| member.is_replacement).count();
    let size = members.len() - in_commands.min(replacements);
    let Some(surplus) = size.checked_sub(replicas as usize) else { return Resize::Launch(replicas as usize - size) };
    let is_free = |member: &Member| !member.is_in_command && !member.is_replacement && member.hold != Hold::Node;
    let free = members.iter().positions(is_free);
    Resize::Remove(free.sorted_by(|&one, &other| goes_before(&members[one], &members[other])).take(surplus).collect())
}

fn goes_before(one: &Member, other: &Member) -> Ordering {
    let rank = |member: &Member| {
        let usefulness = match member.stage {
            Stage::Creating => 0,
            Stage::Joining | Stage::Failed => 1,
            Stage::Unhealthy => 2,
            _ => 3,
        };
        let is_empty = member.cost == DisruptionCost::of_node(std::iter::empty());
        (member.hold, usefulness, !is_empty, !member.is_drifted)
    };
    rank(one).cmp(&rank(other)).then(one.cost.total_cmp(other.cost))
}

/// Chooses what a static pool launches: the cheapest offering that has room for its DaemonSets. Where several zones have
/// that price, it takes the one with the fewest machines.
pub struct Launcher<'a> {
    pool: Pool,
    daemons: &'a [Pod],
    zone_key: &'a str,
    /// What a node must have room for beside its DaemonSets.
    requests: Resources,
    machines_by_zone: HashMap<String, usize>,
    /// The cheapest launch in each zone that has one.
    cheapest: Vec<(String, Launch)>,
}

impl<'a> Launcher<'a> {
    /// `zones` has the zone of each machine that the pool has.
    pub fn new(pool: Pool, daemons: &'a [Pod], zone_key: &'a str, zones: impl Iterator<Item = String>) -> Self {
        let pool = Pool { is_static: false, ..pool };
        // Next to nothing leaves only the DaemonSets to decide.
        let requests =
            [schedule::resources::CPU, schedule::resources::MEMORY].map(|name| (name, 1)).into_iter().collect();
        let mut launcher =
            Self { pool, daemons, zone_key, requests, machines_by_zone: zones.counts(), cheapest: Vec::new() };
        launcher.find_cheapest();
        launcher
    }

    /// Has it choose among the offerings that also have room for these `requests`.
    #[must_use]
    pub fn with_room_for(mut self, requests: &Resources) -> Self {
        self.requests.raise_to(requests);
        self.find_cheapest();
        self
    }

    /// Returns the launch that takes the place of a machine in this `zone`. It stays there if it can, since the volumes
    /// of that machine's pods may.
    pub fn replacement(&self, zone: &str) -> Option<&Launch> {
        let in_zone = self.cheapest.iter().find(|(other, _)| other == zone);
        in_zone.or_else(|| self.best()).map(|(_, launch)| launch)
    }

    /// Returns the next launch, and counts it against the limits. Returns `None` if there can be no more.
    pub fn launch(&mut self) -> Option<Launch> {
        let (zone, launch) = self.best()?.clone();
        *self.machines_by_zone.entry(zone).or_default() += 1;
        let Pool { headroom, quotas, types, .. } = &mut self.pool;
        let instance_type = &types[launch.instance_type];
        headroom.spend(&instance_type.capacity, 1);
        let mut is_used_up = headroom.exceeded_by(&instance_type.capacity).is_some();
        for quota in quotas {
            let taken = instance_type.quota_use.get(&quota.id);
            quota.left = quota.left.saturating_sub(taken);
            is_used_up |= taken > quota.left;
        }
        if let Some(used) = instance_type.offerings[launch.offering].reservation.clone() {
            let offerings = types.iter_mut().flat_map(|each| &mut each.offerings);
            for shared in offerings.filter_map(|each| each.reservation.as_mut()).filter(|each| each.id == used.id) {
                shared.left = used.left.saturating_sub(1);
            }
            is_used_up |= used.left <= 1;
        }
        if is_used_up {
            self.find_cheapest();
        }
        Some(launch)
    }

    fn best(&self) -> Option<&(String, Launch)> {
        self.cheapest.iter().min_by_key(|(zone, launch)| (launch.price, self.machines_by_zone.get(zone)))
    }

    fn find_cheapest(&mut self) {
        let offerings = self.pool.types.iter().flat_map(|each| &each.offerings);
        let zones = offerings.map(|offering| offering.labels.get(self.zone_key)).sorted().dedup();
        let in_zone = |zone: Option<&String>| Some((zone.cloned().unwrap_or_default(), self.cheapest_in(zone)?));
        self.cheapest = zones.filter_map(in_zone).collect();
    }

    fn cheapest_in(&self, zone: Option<&String>) -> Option<Launch> {
        let in_zone = zone.map_or(Test::DoesNotExist, |zone| Test::In(vec![zone.clone()]));

        let needs = Needs {
            requests: self.requests.clone(),
            selector: vec![Requirement::new(self.zone_key, in_zone)],
            tolerations: vec![Toleration::default()],
            ..Needs::default()
        };
        let pod = Pod { needs: Shared::new(needs), labels: Shared::new(Labels::new()), place: Place::Wanted };
        let pods = self.daemons.iter().cloned().chain([pod]).collect();
        let problem = Problem { pods, pools: vec![self.pool.clone()], ..Problem::default() };
        let mut launch = schedule::plan(&problem).launches.pop()?;
        launch.requests.spend(&self.requests, 1);
        Some(Launch { pods: Vec::new(), ..launch })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::schedule::CapacityReservation;
    use crate::schedule::tests::{ZONE, placed, pods, pool};

    fn with_pods(count: usize) -> Member {
        Member {
            stage: Stage::Running,
            is_in_command: false,
            is_replacement: false,
            is_drifted: false,
            hold: Hold::None,
            cost: DisruptionCost::of_node(std::iter::repeat_n((0, 0), count)),
        }
    }

    #[test]
    fn the_machines_that_are_missed_least_go_first_and_a_kept_node_never() {
        let members = [
            Member { hold: Hold::Node, ..with_pods(0) },
            Member { hold: Hold::Pod, ..with_pods(1) },
            with_pods(5),
            with_pods(2),
            Member { is_drifted: true, ..with_pods(9) },
            with_pods(0),
            Member { stage: Stage::Unhealthy, ..with_pods(9) },
            Member { stage: Stage::Creating, ..with_pods(0) },
        ];
        assert_eq!(resize(0, &members), Resize::Remove(vec![7, 6, 5, 4, 3, 2, 1]));
        assert_eq!(resize(7, &members), Resize::Remove(vec![7]));
        assert_eq!(resize(10, &members), Resize::Launch(2));
    }

    #[test]
    fn a_replacement_fills_the_replica_of_the_machine_that_it_replaces() {
        let old = Member { is_in_command: true, ..with_pods(1) };
        let new = Member { is_replacement: true, ..with_pods(0) };
        for members in [&[old][..], &[old, new], &[new]] {
            assert_eq!(resize(1, members), Resize::Remove(Vec::new()), "{members:?}");
        }
    }

    fn launches(pool: &Pool, daemons: &[Pod], zones: &[&str]) -> Vec<String> {
        let mut launcher = Launcher::new(pool.clone(), daemons, ZONE, zones.iter().map(ToString::to_string));
        let describe = |launch: Launch| {
            let instance_type = &pool.types[launch.instance_type];
            format!("{} {}", instance_type.name, instance_type.offerings[launch.offering].labels[ZONE])
        };
        std::iter::from_fn(|| launcher.launch()).take(3).map(describe).collect()
    }

    #[test]
    fn launches_end_with_the_quota() {
        let own = Pool { is_static: true, quotas: crate::schedule::tests::cores_left(5), ..pool("p") };
        assert_eq!(launches(&own, &[], &[]), ["c-2 a", "c-2 b"]);
    }

    #[test]
    fn launches_are_the_cheapest_that_hold_the_daemons_and_even_out_the_zones() {
        let mut own = Pool { is_static: true, ..pool("p") };
        assert_eq!(launches(&own, &[], &["a", "a", "c"]), ["c-2 b", "c-2 b", "c-2 c"]);
        let daemons = placed(Place::Everywhere, pods(1, "agent", 3, |_| {}));
        assert_eq!(launches(&own, &daemons, &[]), ["c-4 a", "c-4 b", "c-4 c"]);
        own.types[5].offerings[2].price = 0;
        own.types[5].offerings[2].reservation = Some(CapacityReservation { id: "r".into(), left: 2 });
        assert_eq!(launches(&own, &[], &[]), ["r-8 c", "r-8 c", "c-2 a"]);
        own.headroom.set("cpu", 16_000);
        assert_eq!(launches(&own, &[], &[]), ["r-8 c", "r-8 c"]);
    }
}
