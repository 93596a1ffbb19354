//! Cuts the plan for one command out of the plan for the end state.
//!
//! Alike pods can take each other's places. So a command's pods take places on existing nodes first, and then on as few
//! of the planned launches as will do.

use std::collections::HashMap;

use indexmap::IndexMap;
use itertools::Itertools;

use crate::schedule::{Destination, Launch, Plan, Simulator};

/// For each kind of pod, the node or the launch of each of its places.
type ByKind = HashMap<usize, Vec<usize>>;

/// The places that the end state has for pods, and that no command has taken yet.
pub struct Places {
    on_nodes: ByKind,
    on_launches: ByKind,
    launches: Vec<Launch>,
}

/// A command's part of the places.
#[derive(Default)]
pub struct Cut {
    pub plan: Plan,
    /// The pods that have no place yet, by their kind.
    waiting: IndexMap<usize, Vec<usize>>,
    /// The end state's index of each of the plan's launches.
    launches: Vec<usize>,
}

impl Cut {
    /// Gives up to `count` waiting pods of this kind the `destination`.
    fn place(&mut self, kind: usize, count: usize, destination: Destination) {
        let pods = &mut self.waiting[&kind];
        self.plan.placements.extend(pods.drain(pods.len().saturating_sub(count)..).map(|pod| (pod, destination)));
    }
}

impl Places {
    /// The places on the `closed` nodes are left for a later wave.
    pub fn of(simulator: &Simulator, end_state: &Plan, closed: &[usize]) -> Self {
        let mut this =
            Self { on_nodes: ByKind::new(), on_launches: ByKind::new(), launches: end_state.launches.clone() };
        for &(pod, destination) in &end_state.placements {
            let (places, index) = match destination {
                Destination::Node(node) if closed.contains(&node) => continue,
                Destination::Node(node) => (&mut this.on_nodes, node),
                Destination::Launch(launch) => (&mut this.on_launches, launch),
            };
            places.entry(simulator.kind_of(pod)).or_default().push(index);
        }
        this
    }

    /// Gives the pods of these `nodes` the places that there are for them on existing nodes.
    pub fn cut(&self, simulator: &Simulator, nodes: &[usize]) -> Cut {
        let mut cut = Cut::default();
        for pod in nodes.iter().flat_map(|&node| simulator.pods_on(node)) {
            cut.waiting.entry(simulator.kind_of(pod)).or_default().push(pod);
        }
        for (kind, count) in cut.waiting.iter().map(|(&kind, pods)| (kind, pods.len())).collect_vec() {
            for &node in self.on_nodes.get(&kind).into_iter().flatten().take(count) {
                cut.place(kind, 1, Destination::Node(node));
            }
        }
        cut
    }

    /// Gives the rest of the `cut`'s pods places on launches that cost at most `max_price`, if there are such.
    pub fn with_launches(&self, mut cut: Cut, max_price: u64) -> Option<Cut> {
        loop {
            cut.waiting.retain(|_, pods| !pods.is_empty());
            if cut.waiting.is_empty() {
                return Some(cut);
            }
            let mut takers = IndexMap::<usize, Vec<(usize, usize)>>::new();
            for (&kind, pods) in &cut.waiting {
                let unused = self.on_launches.get(&kind)?.iter().filter(|launch| !cut.launches.contains(launch));
                for (places, &launch) in unused.sorted().dedup_with_count() {
                    takers.entry(launch).or_default().push((kind, places.min(pods.len())));
                }
            }
            let pods_per_price = |(launch, pods): &(usize, Vec<(usize, usize)>)| {
                let pods: usize = pods.iter().map(|(_, count)| count).sum();
                ((pods as u128) << 64) / u128::from(self.launches[*launch].price.max(1))
            };
            let (best, pods) = takers.into_iter().max_by_key(pods_per_price)?;
            for (kind, count) in pods {
                cut.place(kind, count, Destination::Launch(cut.launches.len()));
            }
            cut.launches.push(best);
            cut.plan.launches.push(self.launches[best].clone());
            if cut.plan.price() > max_price {
                return None;
            }
        }
    }

    /// Takes the `cut`'s places. A launch belongs to one command, so its other places are left for a later wave.
    pub fn take(&mut self, simulator: &Simulator, cut: &Cut) {
        for &(pod, destination) in &cut.plan.placements {
            if let (Destination::Node(_), Some(places)) = (destination, self.on_nodes.get_mut(&simulator.kind_of(pod)))
            {
                places.remove(0);
            }
        }
        if !cut.launches.is_empty() {
            for places in self.on_launches.values_mut() {
                places.retain(|launch| !cut.launches.contains(launch));
            }
        }
    }
}
