//! Works out which new node each pod was planned for. Without that, a pod that fits anywhere might take the only new
//! node that another pod can use.
//!
//! A *seat* is the room for one pod on a replacement node. An evicted pod comes back as a new pod, its successor, so a
//! seat is named not after the pod but after what the two have in common: their controller, or else their namespace and
//! requests. The successor takes the seat that the evicted pod has left.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use jiff::Timestamp;

use crate::schedule::{Place, Readiness};

/// Once this many machines that were launched for one pod are up and empty, no more are launched for it, since another
/// would fare no better.
pub const MAX_UNUSED_LAUNCHES: usize = 3;

/// A node that pods were planned for.
#[derive(Clone, Debug)]
pub struct PlannedNode<'a> {
    /// The node's index in the scheduling problem.
    pub index: usize,
    pub created: Timestamp,
    pub readiness: Readiness,
    /// Whether the node runs any pod that is not a DaemonSet's.
    pub is_used: bool,
    /// The tags of the pods that were planned for the node.
    pub planned_pods: Vec<&'a str>,
    /// The number of seats that no pod on the node has taken yet, by [`SeekingPod::seat`]. This is `None` unless the
    /// node is a replacement.
    pub free_seats: Option<BTreeMap<String, usize>>,
}

#[derive(Clone, Debug)]
pub struct SeekingPod<'a> {
    pub tag: &'a str,
    /// The name of the seat that the pod needs, which its successor shares.
    pub seat: String,
    /// Whether the pod has no node, as opposed to being on a node that is being emptied.
    pub is_pending: bool,
}

struct Nomination {
    /// The newest node that was planned for the pod.
    node: usize,
    /// How many of the nodes that were planned for the pod are up, and empty.
    unused_launches: usize,
}

#[derive(Default)]
pub struct Seats<'a> {
    /// The nominated node of each pod, by the pod's tag. Closed nodes are never nominated.
    nominations: HashMap<&'a str, Nomination>,
    /// The replacements that pods were planned for, open or not, by the pods' tags.
    replacements: HashMap<&'a str, usize>,
}

/// Takes one of the `free` seats with this name, and returns whether there was one.
pub fn take_seat(free: &mut BTreeMap<String, usize>, seat: &str) -> bool {
    match free.get_mut(seat) {
        Some(left) if *left > 0 => {
            *left -= 1;
            true
        }
        _ => false,
    }
}

impl<'a> Seats<'a> {
    /// Nominates a node for each pod that was planned for one, and gives the free seats to pending pods in the order of
    /// `seeking`.
    pub fn assign(nodes: Vec<PlannedNode<'a>>, seeking: &[SeekingPod<'a>]) -> Self {
        let mut seats = Self::default();
        let mut open_replacements = Vec::new();
        for node in nodes.into_iter().sorted_by_key(|node| (node.readiness == Readiness::Starting, node.created)) {
            seats.nominate_planned_pods(&node);
            if let Some(free) = node.free_seats.filter(|_| node.readiness != Readiness::Closed) {
                open_replacements.push((node.index, free));
            }
        }
        for (node, mut free) in open_replacements {
            for pod in seeking.iter().filter(|pod| seats.place(pod.tag) == Place::Nominated(node)) {
                take_seat(&mut free, &pod.seat);
            }
            for pod in seeking.iter().filter(|pod| pod.is_pending) {
                if !seats.nominations.contains_key(pod.tag) && take_seat(&mut free, &pod.seat) {
                    seats.nominations.insert(pod.tag, Nomination { node, unused_launches: 0 });
                }
            }
        }
        seats
    }

    fn nominate_planned_pods(&mut self, node: &PlannedNode<'a>) {
        for &pod in &node.planned_pods {
            if node.readiness != Readiness::Closed {
                let nomination = self.nominations.entry(pod).or_insert(Nomination { node: 0, unused_launches: 0 });
                nomination.node = node.index;
                nomination.unused_launches += usize::from(node.readiness == Readiness::Up && !node.is_used);
            }
            if node.free_seats.is_some() {
                self.replacements.insert(pod, node.index);
            }
        }
    }

    pub fn place(&self, pod: &str) -> Place {
        self.nominations.get(pod).map_or(Place::Wanted, |nomination| Place::Nominated(nomination.node))
    }

    pub fn replacement_for(&self, pod: &str) -> Option<usize> {
        self.replacements.get(pod).copied()
    }

    /// Whether kube-scheduler has left so many machines unused that were launched for the pod that no more are
    /// launched.
    pub fn is_given_up(&self, pod: &str) -> bool {
        self.nominations.get(pod).is_some_and(|nomination| nomination.unused_launches >= MAX_UNUSED_LAUNCHES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    fn node(index: usize, readiness: Readiness) -> PlannedNode<'static> {
        let created = at(index.try_into().unwrap());
        PlannedNode { index, created, readiness, is_used: false, planned_pods: vec!["pod"], free_seats: None }
    }

    #[test]
    fn a_pod_waits_for_the_newest_open_node_until_too_many_stand_empty() {
        use Readiness::{Closed, Starting, Up};
        for (readinesses, place, is_given_up) in [
            (&[][..], Place::Wanted, false),
            (&[Closed], Place::Wanted, false),
            (&[Starting, Up], Place::Nominated(0), false),
            (&[Up, Up, Closed], Place::Nominated(1), false),
            (&[Up, Up, Starting], Place::Nominated(2), false),
            (&[Up, Up, Up], Place::Nominated(2), true),
        ] {
            let nodes = readinesses.iter().enumerate().map(|(index, readiness)| node(index, *readiness));
            let seats = Seats::assign(nodes.collect(), &[]);
            assert_eq!((seats.place("pod"), seats.is_given_up("pod")), (place, is_given_up), "{readinesses:?}");
        }
        let used = (0..3).map(|index| PlannedNode { is_used: true, ..node(index, Up) });
        assert!(!Seats::assign(used.collect(), &[]).is_given_up("pod"));
    }

    #[test]
    fn a_successor_takes_the_seat_that_its_predecessor_has_left() {
        let pod = |tag, seat: &str, is_pending| SeekingPod { tag, seat: seat.into(), is_pending };
        let predecessor = || pod("pod", "web", false);
        let successor = || pod("successor", "web", true);
        for (readiness, free, seeking, expected) in [
            (Readiness::Starting, 1, vec![successor()], Place::Nominated(7)),
            (Readiness::Starting, 0, vec![successor()], Place::Wanted),
            (Readiness::Starting, 1, vec![predecessor(), successor()], Place::Wanted),
            (Readiness::Starting, 2, vec![predecessor(), successor()], Place::Nominated(7)),
            (Readiness::Starting, 1, vec![pod("earlier", "web", true), successor()], Place::Wanted),
            (Readiness::Starting, 1, vec![pod("successor", "db", true)], Place::Wanted),
            (Readiness::Closed, 1, vec![successor()], Place::Wanted),
        ] {
            let replacement = PlannedNode { free_seats: Some([("web".into(), free)].into()), ..node(7, readiness) };
            let seats = Seats::assign(vec![replacement], &seeking);
            assert_eq!(seats.place("successor"), expected, "{readiness:?} {free} {seeking:?}");
            assert_eq!(seats.replacement_for("pod"), Some(7));
        }
    }
}
