//! Merges the demands of services that differ only in which pods they keep away from: their own.
//!
//! Take a hundred services of one size, each with three replicas that need a node each. They pack like one service of
//! three hundred replicas, of which a node may take a hundred. Dealing the units out in turn then separates the replicas.

use indexmap::IndexMap;
use itertools::Itertools;

use super::{Demand, PackedNode};
use crate::schedule::host_topology::HostTopology;

/// Fewer services than this pack as well by themselves.
const MIN_SERVICES: usize = 8;

pub struct Merged {
    pub demands: Vec<Demand>,
    /// The original demands that each merged demand stands for.
    members: Vec<Vec<usize>>,
}

impl Merged {
    pub fn new(demands: &[Demand]) -> Self {
        let users = demands.iter().flat_map(|demand| demand.host_topology.all_groups().unique()).counts();
        let shape = |index: usize| {
            let demand = &demands[index];
            let per_node = HostTopology::default().room_for(&demand.host_topology);
            let is_private = per_node < u32::MAX && demand.host_topology.all_groups().all(|group| users[&group] == 1);
            is_private.then_some((demand.offers, &demand.requests, demand.count, per_node))
        };
        let services = (0..demands.len()).filter_map(shape).counts();
        let mut alike = IndexMap::<_, Vec<usize>>::new();
        for index in 0..demands.len() {
            alike
                .entry(shape(index).filter(|shape| services[shape] >= MIN_SERVICES).ok_or(index))
                .or_default()
                .push(index);
        }
        let merge = |(key, members): (&Result<(_, _, _, u32), _>, &Vec<usize>)| {
            let mut demand = demands[members[0]].clone();
            if let Ok((.., per_node)) = key
                && let Some(group) = demands[members[0]].host_topology.groups().next()
            {
                let services = crate::count(members.iter());
                demand.count = demand.count.saturating_mul(services);
                demand.host_topology = HostTopology::member_of([group].into_iter());
                demand.host_topology.cap(group, services.saturating_mul(*per_node));
            }
            demand
        };
        Self { demands: alike.iter().map(merge).collect(), members: alike.into_values().collect() }
    }

    /// Returns the nodes with the original demands in place of the merged ones.
    pub fn deal_out(&self, mut nodes: Vec<PackedNode>) -> Vec<PackedNode> {
        let mut turns = self.members.iter().map(|members| members.iter().cycle()).collect_vec();
        for node in &mut nodes {
            let mut contents = Vec::new();
            for &(merged, count) in &node.contents {
                match self.members[merged][..] {
                    [only] => contents.push((only, count)),
                    _ => contents.extend(turns[merged].by_ref().take(count as usize).map(|&demand| (demand, 1))),
                }
            }
            node.contents = contents;
        }
        nodes
    }
}
