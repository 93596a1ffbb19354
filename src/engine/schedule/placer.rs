//! Tentative placement: gives each pod an existing node, or else the topology domains of a node to be launched.
//!
//! Constraints across zones depend only on how many pods each zone has. Once that is decided, bin-packing has to
//! respect only the constraints within a node.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;
use itertools::Itertools;

use super::catalogue::{OfferCatalogue, OfferSetId, Partition};
use super::classes::{ClassId, ConstraintSet, ConstraintSetId, PodClasses};
use super::cluster_state::ClusterState;
use super::pack::Demand;
use super::resources::ResourceVector;

/// Comparing every host for every pod would take quadratic time.
const MAX_COMPARED_HOSTS: usize = 64;

/// The pods of one class that have no node yet.
#[derive(Clone)]
pub struct PendingPods {
    pub class: ClassId,
    pub pods: Vec<usize>,
    /// The constraint sets that are still to be tried for a starting or new node, strictest first.
    pub relaxations: Vec<ConstraintSetId>,
}

#[derive(Clone)]
pub enum Target {
    Host(usize),
    /// A new node from the partition with this index.
    NewNode(Rc<[Partition]>, usize),
}

pub struct Placement {
    pub queue_index: usize,
    pub pod: usize,
    pub constraints: ConstraintSetId,
    pub target: Target,
}

/// The demands to pack, and the placements that each demand stands for. All units of one demand have the same number of
/// placements.
#[derive(Default)]
pub struct PackingInput {
    pub demands: Vec<Demand>,
    pub placements: Vec<Vec<usize>>,
}

/// The new nodes that a constraint set allows.
struct NewNodeOptions {
    partitions: Rc<[Partition]>,
    /// The index and the lowest price of each partition that has an offer for the pod.
    viable: Vec<(usize, u64)>,
    /// The groups that the pod must share a node with, and that no DaemonSet pod is in.
    needed_groups: Vec<usize>,
}

pub struct Placer<'s, 'a> {
    classes: &'s PodClasses<'a>,
    cluster: &'s mut ClusterState<'a>,
    catalogue: &'s mut OfferCatalogue<'a>,
    launchable: FixedBitSet,
    /// How many more pods may go to new nodes.
    quota: usize,
    options: HashMap<ConstraintSetId, Rc<NewNodeOptions>>,
    /// The groups that some pod wants to share a node with.
    affinity_targets: FixedBitSet,
    /// The single-unit demands that a pod with affinity by host name may join.
    colocated: Vec<usize>,
    /// The index of each demand that is not in `colocated`, so that identical pods share one demand.
    demand_index: HashMap<Demand, usize>,
    pub placements: Vec<Placement>,
    pub input: PackingInput,
}

impl<'s, 'a> Placer<'s, 'a> {
    /// Places as many of the queue's pods as possible. `hosts` lists the ready hosts and the starting hosts. The
    /// cluster state counts the placed pods until [`Self::finish`].
    pub fn new(
        classes: &'s PodClasses<'a>,
        cluster: &'s mut ClusterState<'a>,
        catalogue: &'s mut OfferCatalogue<'a>,
        hosts: &[Vec<usize>; 2],
        queue: &[PendingPods],
        quota: usize,
    ) -> Self {
        let constraint_sets = queue.iter().flat_map(|pending| &pending.relaxations);
        let mut placer = Self {
            affinity_targets: constraint_sets
                .flat_map(|&constraints| classes.constraint_sets[constraints].host_affinity.iter().copied())
                .collect(),
            launchable: catalogue.within(&catalogue.headroom),
            classes,
            cluster,
            catalogue,
            quota,
            options: HashMap::new(),
            colocated: Vec::new(),
            demand_index: HashMap::new(),
            placements: Vec::new(),
            input: PackingInput::default(),
        };
        let mut next_pod = vec![0; queue.len()];
        // Repeat, because a pod may have affinity to a pod that comes later in the queue.
        loop {
            let before = placer.placements.len();
            for (index, pending) in queue.iter().enumerate() {
                let mut hosts = hosts.each_ref().map(Vec::as_slice);
                while let Some(&pod) = pending.pods.get(next_pod[index])
                    && let Some((constraints, target)) = placer.find(pending, &mut hosts)
                {
                    let placement = Placement { queue_index: index, pod, constraints, target };
                    placer.count(&placement, 1);
                    placer.placements.push(placement);
                    next_pod[index] += 1;
                }
            }
            if placer.placements.len() == before {
                return placer;
            }
        }
    }

    /// Removes the placed pods from the cluster state, and returns the placements and what is to be packed.
    pub fn finish(mut self) -> (Vec<Placement>, PackingInput) {
        let placements = std::mem::take(&mut self.placements);
        for placement in &placements {
            self.count(placement, -1);
        }
        (placements, self.input)
    }

    fn count(&mut self, placement: &Placement, change: i32) {
        match &placement.target {
            Target::Host(host) => self.cluster.add_pod(self.classes, *host, placement.constraints, change),
            Target::NewNode(partitions, partition) => {
                let Partition { offers, domains, .. } = &partitions[*partition];
                let passes = |filter| self.catalogue.may_pass(*offers, filter);
                self.cluster.topology.count_pod(
                    self.classes,
                    &self.classes.constraint_sets[placement.constraints],
                    domains,
                    passes,
                    change,
                );
            }
        }
    }

    /// Finds a target for one of the `pending` pods. Hosts that can no longer fit these pods are dropped from the front
    /// of both lists of `hosts`.
    fn find(&mut self, pending: &PendingPods, hosts: &mut [&[usize]; 2]) -> Option<(ConstraintSetId, Target)> {
        let classes = self.classes;
        let class = &self.classes.all[pending.class];
        for hosts in &mut *hosts {
            let unfit = hosts.iter().take_while(|&&host| !self.cluster.hosts[host].fits(classes, class.hard)).count();
            *hosts = &hosts[unfit..];
        }
        let among = |cluster: &ClusterState, hosts: &[usize], constraints| {
            hosts
                .iter()
                .find(|&&host| cluster.admits(classes, host, constraints))
                .map(|&host| (constraints, Target::Host(host)))
        };
        // kube-scheduler will use a ready node, whatever the pod prefers.
        among(self.cluster, hosts[0], class.hard).or_else(|| {
            pending.relaxations.iter().find_map(|&constraints| {
                let starting = if constraints == class.relaxations[0] {
                    among(self.cluster, hosts[1], constraints)
                } else {
                    self.with_fewest_peers(hosts[1], constraints)
                };
                starting.or_else(|| Some((constraints, self.place_on_new_node(constraints)?)))
            })
        })
    }

    /// Finds a host for a pod that has lost a preference. Pods that cannot each have a host still share them evenly.
    fn with_fewest_peers(&self, hosts: &[usize], id: ConstraintSetId) -> Option<(ConstraintSetId, Target)> {
        let groups = &self.classes.constraint_sets[id].host_topology;
        let peers = |&&host: &&usize| groups.groups().map(|group| self.cluster.hosts[host].topology.count(group)).max();
        let admitting = hosts.iter().filter(|&&host| self.cluster.admits(self.classes, host, id));
        admitting.take(MAX_COMPARED_HOSTS).min_by_key(peers).map(|&host| (id, Target::Host(host)))
    }

    /// Chooses the partition of a new node for the pod, and adds the pod to a demand. The highest weight wins, then the
    /// fewest pods counted by spread constraints, then the lowest price.
    fn place_on_new_node(&mut self, id: ConstraintSetId) -> Option<Target> {
        let quota = self.quota.checked_sub(1)?;
        let classes = self.classes;
        let options = self.options(id);
        let constraints = &classes.constraint_sets[id];
        let topology = &self.cluster.topology;
        let offered = options.viable.iter().map(|&(partition, _)| &options.partitions[partition].domains);
        let allowed = options.viable.iter().filter(|&&(partition, _)| {
            topology.violated_key(classes, constraints, &options.partitions[partition].domains, &offered).is_none()
        });
        let ranked = allowed.sorted_by_key(|&&(partition, price)| {
            (
                Reverse(options.partitions[partition].weight),
                topology.spread_count(constraints, &options.partitions[partition].domains),
                price,
            )
        });
        let needed_groups = options
            .needed_groups
            .iter()
            .copied()
            .filter(|&group| !topology.is_first_member(classes, constraints, group))
            .collect_vec();
        let (partition, demand) = ranked.map(|&(partition, _)| partition).find_map(|partition| {
            let offers = options.partitions[partition].offers;
            Some((
                partition,
                if needed_groups.is_empty() {
                    self.demand(constraints, offers)
                } else {
                    self.join(constraints, offers, &needed_groups)?
                },
            ))
        })?;
        self.input.placements[demand].push(self.placements.len());
        self.quota = quota;
        Some(Target::NewNode(options.partitions.clone(), partition))
    }

    fn options(&mut self, id: ConstraintSetId) -> Rc<NewNodeOptions> {
        if let Some(known) = self.options.get(&id) {
            return known.clone();
        }
        let classes = self.classes;
        let constraints = &self.classes.constraint_sets[id];
        let mut offers = self.catalogue.admitted_by(classes, constraints.filter);
        let mut needed_groups = constraints.host_affinity.clone();
        if self.catalogue.daemons_have_host_constraints {
            needed_groups
                .retain(|&group| self.catalogue.offers.iter().all(|offer| offer.host.topology.count(group) == 0));
            let suited = self.catalogue.matching(|offer| {
                let has_affine_pod = |group| needed_groups.contains(group) || offer.host.topology.count(*group) > 0;
                offer.host.topology.room_for(&constraints.host_topology) > 0
                    && constraints.host_affinity.iter().all(has_affine_pod)
            });
            offers = self.catalogue.intern(&suited & self.catalogue.set(offers));
        }
        let offers = self.catalogue.with_min_values(offers, &classes.all[constraints.class].requests);
        let partitions = self.catalogue.partitions(offers, classes.keys_of(constraints));
        let price = |partition: &Partition| {
            self.lowest_price(self.catalogue.set(partition.offers), &classes.all[constraints.class].requests)
        };
        let viable =
            partitions.iter().enumerate().filter_map(|(index, partition)| Some((index, price(partition)?))).collect();
        self.options.entry(id).or_insert(Rc::new(NewNodeOptions { partitions, viable, needed_groups })).clone()
    }

    fn lowest_price(&self, offers: &FixedBitSet, requests: &ResourceVector) -> Option<u64> {
        let launchable =
            offers.ones().filter(|&offer| self.launchable[offer]).map(|offer| &self.catalogue.offers[offer]);
        launchable.filter(|offer| requests.fits_in(&offer.host.free)).map(|offer| offer.price).next()
    }

    fn demand(&mut self, constraints: &ConstraintSet, offers: OfferSetId) -> usize {
        let requests = self.classes.all[constraints.class].requests.clone();
        let demand = Demand { offers, requests, host_topology: constraints.host_topology.clone(), count: 0 };
        let mut index = self.input.demands.len();
        if constraints.host_topology.groups().any(|group| self.affinity_targets.contains(group)) {
            self.colocated.push(index);
        } else {
            index = *self.demand_index.entry(demand.clone()).or_insert(index);
        }
        if index == self.input.demands.len() {
            self.input.demands.push(demand);
            self.input.placements.push(Vec::new());
        }
        self.input.demands[index].count += 1;
        index
    }

    /// Merges the pod into the smallest co-located demand that has a pod of every `needed_groups` entry, and that still
    /// fits on one node. Returns the index of that demand.
    fn join(&mut self, constraints: &ConstraintSet, offers: OfferSetId, needed_groups: &[usize]) -> Option<usize> {
        let joinable = self.colocated.iter().copied().filter(|&index| {
            let host_topology = &self.input.demands[index].host_topology;
            needed_groups.iter().all(|&group| host_topology.count(group) > 0)
                && host_topology.room_for(&constraints.host_topology) > 0
        });
        let (index, offers, requests) =
            joinable.sorted_by_key(|&index| self.input.placements[index].len()).find_map(|index| {
                let demand = &self.input.demands[index];
                let offers = self.catalogue.set(demand.offers) & self.catalogue.set(offers);
                let mut requests = demand.requests.clone();
                requests.add(&self.classes.all[constraints.class].requests, 1);
                self.lowest_price(&offers, &requests).map(|_| (index, offers, requests))
            })?;
        let demand = &mut self.input.demands[index];
        demand.offers = self.catalogue.intern(offers);
        demand.requests = requests;
        demand.host_topology.add(&constraints.host_topology, 1);
        Some(index)
    }
}
