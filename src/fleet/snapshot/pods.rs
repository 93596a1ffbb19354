//! Sorts a snapshot's pods into those that need a place and those that have one.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use engine::keep::Controller;
use engine::schedule::{Needs, Place, Readiness, Resources, Shared};
use itertools::Itertools;
use machinist::cluster::Key;
use machinist::cluster::kinds::{Pod, Verdict};

use super::volumes::{ATTACHMENTS, Of};
use super::{Departure, Host, Inputs, Scope, Snapshot, would_return};
use crate::fleet::pacer::Landing;
use crate::fleet::{Target, emptying};

pub struct PodSorter<'a> {
    pub target: &'a Target,
    pub inputs: &'a Inputs,
    pub scope: &'a Scope<'a>,
    pub hosts: &'a [Host],
}

/// The pods that need a place, and those that have one, each with the index of its host.
struct Sorted<'a> {
    seeking: Vec<&'a Arc<Pod>>,
    placed: Vec<(&'a Arc<Pod>, usize)>,
}

impl PodSorter<'_> {
    /// Adds `all` pods to the `snapshot`, and returns the hosts' allocatable where attach limits change that.
    pub fn fill(&self, snapshot: &mut Snapshot, all: &[Arc<Pod>], landings: &[Landing]) -> Vec<Shared<Resources>> {
        let by_name: HashMap<&str, usize> = self
            .hosts
            .iter()
            .enumerate()
            .filter_map(|(index, host)| Some((host.node.as_ref()?.name(), index)))
            .collect();
        let evicted: HashSet<&str> = landings.iter().map(|landing| &*landing.pod.id.uid).collect();
        let Sorted { seeking, placed } = self.sort(all, &by_name, &evicted);
        // Lists that grew by doubling would leave the allocator with as much memory again.
        snapshot.reserve(seeking.len() + placed.len() + landings.len());

        self.add_seeking(snapshot, &seeking, &placed, landings, &by_name);
        let counts_volumes = self.scope.movable.is_some() || snapshot.pods.iter().any(|pod| !pod.claims.is_empty());
        let replacements = self.replacements();
        let mut attached = HashSet::new();
        for &(pod, host) in &placed {
            let place = match self.replacement_of(pod, host, &replacements) {
                _ if pod.node.is_none() => Place::Preempting(host),
                _ if pod.ends_at.is_none() && pod.release().is_some() => Place::Bound(host),
                _ if pod.ends_at.is_some() || evicted.contains(&*pod.id.uid) => self.place_of_terminating(host),
                _ if pod.is_workload() && self.scope.movable.is_some_and(|movable| movable(pod, &self.hosts[host])) => {
                    Place::Movable(host)
                }
                replacement => Place::Bound(replacement.unwrap_or(host)),
            };
            let of = if matches!(place, Place::Movable(_)) { Of::Successor } else { Of::Pod };
            let needs = counts_volumes.then(|| self.inputs.needs(pod, of, |claim| attached.insert((host, claim))).ok());
            snapshot.push(pod, needs.flatten().unwrap_or_else(|| pod.needs.clone()), place);
        }
        self.with_attach_limits(snapshot, |node, claim| {
            by_name.get(node).is_some_and(|&host| attached.contains(&(host, claim)))
        })
    }

    fn place_of_terminating(&self, host: usize) -> Place {
        // A successor waits for its predecessor wherever it goes, so the pods of a node that is drained are left out.
        if self.scope.is_for_now && self.hosts[host].readiness != Readiness::Closed {
            Place::Terminating(host)
        } else {
            Place::Leaving(host)
        }
    }

    /// Returns the replacement that each pod of a running command is planned for, by the pod's tag.
    fn replacements(&self) -> HashMap<&str, usize> {
        let replacements = self.hosts.iter().enumerate().filter(|(_, host)| host.is_replacement());
        replacements.flat_map(|(index, host)| host.planned_pods().into_iter().map(move |tag| (tag, index))).collect()
    }

    fn replacement_of(&self, pod: &Pod, host: usize, replacements: &HashMap<&str, usize>) -> Option<usize> {
        let is_leaving = !replacements.is_empty() && pod.is_workload() && (self.scope.evacuates)(&self.hosts[host]);
        is_leaving.then(|| replacements.get(pod.tag()).copied())?
    }

    /// Returns the newest open host that each pod was planned for, by the pod's tag. Without that, a pod that fits
    /// anywhere might take the only new node that another pod can use.
    fn nominations(&self) -> HashMap<&str, usize> {
        let open = self.hosts.iter().enumerate().filter(|(_, host)| host.readiness != Readiness::Closed);
        let planned = open.filter(|(_, host)| !host.planned_pods().is_empty()).sorted_by_key(|(_, host)| {
            (host.readiness == Readiness::Starting, host.provisioned_machine().map(|machine| machine.created))
        });
        planned.flat_map(|(index, host)| host.planned_pods().into_iter().map(move |tag| (tag, index))).collect()
    }

    fn sort<'a>(&self, all: &'a [Arc<Pod>], by_name: &HashMap<&str, usize>, evicted: &HashSet<&str>) -> Sorted<'a> {
        let Self { target, scope, hosts, .. } = self;
        let is_evacuated: Vec<bool> = hosts.iter().map(scope.evacuates).collect();
        let replacements = self.replacements();
        // Only the drain itself sees the pods that make way for a DaemonSet where they are.
        let making_way = if scope.is_for_now { HashSet::new() } else { emptying::pods_making_way(target) };
        let must_move = |pod: &Pod, host: usize| {
            // A pod with a replacement counts as being there already.
            let is_provided_for =
                || hosts[host].departure == Departure::Planned && replacements.contains_key(pod.tag());
            (is_evacuated[host] || making_way.contains(&*pod.id.uid))
                && would_return(pod)
                && !evicted.contains(&*pod.id.uid)
                && !is_provided_for()
                && (target.eviction_view(pod).is_evictable() || hosts[host].is_about_to_force_out(pod))
        };
        let mut seeking = Vec::new();
        let mut placed = Vec::with_capacity(all.len());
        for pod in all.iter().filter(|pod| !pod.is_finished()) {
            let nominated = if let Some(Verdict::Nominated(node)) = pod.verdict() { Some(node) } else { None };
            match pod.node.as_ref().or(nominated).and_then(|node| by_name.get(&**node).copied()) {
                None if pod.is_unschedulable() || (pod.is_untried() && scope.movable.is_some()) => seeking.push(pod),
                None => {}
                Some(host) if must_move(pod, host) => seeking.push(pod),
                // The scheduler expects such a pod by its DaemonSet's template.
                Some(host)
                    if pod.controller_kind == Controller::DaemonSet && hosts[host].readiness == Readiness::Starting => {
                }
                Some(host) => placed.extend((scope.counts)(pod).then_some((pod, host))),
            }
        }
        seeking.retain(|pod| (scope.serves)(pod));
        seeking.sort_by_key(|pod| (pod.created, &pod.id.key));
        if scope.movable.is_some() {
            // Any order that is always the same would do. Sorting by host first spares most comparisons reading a pod.
            placed.sort_unstable_by_key(|&(pod, host)| (host, &pod.id.uid));
        }
        Sorted { seeking, placed }
    }

    /// Adds the pods that need a place, and the successors that do not exist yet. A successor has its predecessor's
    /// entry in [`Snapshot::pods`].
    fn add_seeking(
        &self,
        snapshot: &mut Snapshot,
        seeking: &[&Arc<Pod>],
        placed: &[(&Arc<Pod>, usize)],
        landings: &[Landing],
        by_name: &HashMap<&str, usize>,
    ) {
        let target_of = |landing: &Landing| by_name.get(landing.target.as_deref()?).copied();
        let mut nominations = self.nominations();
        for landing in landings {
            match (&landing.successor, target_of(landing)) {
                (Some(successor), Some(target)) => drop(nominations.insert(successor.tag(), target)),
                (Some(_), None) => {}
                (None, target) => {
                    let needs = self.inputs.successor_needs(&landing.pod).unwrap_or_else(|_| landing.pod.needs.clone());
                    snapshot.push(&landing.pod, needs, target.map_or(Place::Wanted, Place::Nominated));
                }
            }
        }
        let steering = self.target.pacer.steering();
        let mut claim_users = None;
        for &pod in seeking {
            let steered = || by_name.get(&**steering.targets.get(&pod.id.uid)?);
            let place =
                nominations.get(pod.tag()).or_else(steered).map_or(Place::Wanted, |&host| Place::Nominated(host));
            let needs = match pod.node {
                Some(_) => self.inputs.successor_needs(pod),
                None => self.pending_needs(pod, placed, &mut claim_users),
            };
            match needs {
                Ok(needs) => snapshot.push(pod, needs, place),
                Err(why) => snapshot.unserved.push((pod.clone(), why)),
            }
        }
    }

    /// Returns what the pod asks of its place, or why no machine would help it. `claim_users` is filled on demand.
    fn pending_needs(
        &self,
        pod: &Pod,
        placed: &[(&Arc<Pod>, usize)],
        claim_users: &mut Option<HashMap<Key, Key>>,
    ) -> Result<Shared<Needs>, String> {
        let needs = self.inputs.pending_needs(pod)?;
        if let Some(why) = self.scope.refusals.why_stopped(pod, &needs, self.target) {
            return Err(why);
        }
        let storage = &self.inputs.storage;
        for claim in storage.exclusive_claims(pod) {
            let users = claim_users.get_or_insert_with(|| {
                let running = placed.iter().map(|(pod, _)| pod).filter(|pod| pod.ends_at.is_none());
                let claims = |pod: &Arc<Pod>| {
                    storage.exclusive_claims(pod).into_iter().zip(std::iter::repeat(pod.id.key.clone()))
                };
                running.flat_map(|pod| claims(pod)).collect()
            });
            let user = users.entry(claim.clone()).or_insert_with(|| pod.id.key.clone());
            if *user != pod.id.key {
                return Err(format!(
                    "its PersistentVolumeClaim {} is ReadWriteOncePod, and pod {user} uses it",
                    claim.name
                ));
            }
        }
        Ok(needs)
    }

    /// Gives every instance type the number of volumes that it can attach, for each CSI driver in use. Returns the same
    /// for the hosts, or nothing if no pod has such a volume.
    fn with_attach_limits(
        &self,
        snapshot: &mut Snapshot,
        is_used: impl Fn(&str, Key) -> bool,
    ) -> Vec<Shared<Resources>> {
        let with_volumes = snapshot.problem_pods.iter().zip(&snapshot.pods).filter(|(_, pod)| !pod.claims.is_empty());
        let requests = with_volumes.flat_map(|(pod, _)| pod.needs.requests.iter());
        let drivers: BTreeSet<&str> = requests.filter_map(|(name, _)| name.strip_prefix(ATTACHMENTS)).collect();
        if drivers.is_empty() {
            return Vec::new();
        }
        let limits = self.inputs.storage.attach_limits(drivers.into_iter(), &self.target.nodes);
        for instance_type in snapshot.pools.iter_mut().flat_map(|pool| &mut pool.types) {
            limits.grant(&mut instance_type.allocatable, None, &instance_type.labels);
        }
        // A new machine takes longer than a volume takes to detach, so only an eviction waits for that.
        let lingering = self.scope.is_for_now.then(|| self.inputs.storage.lingering_attachments(self.target, is_used));
        let allocatable = |host: &Host| {
            let mut allocatable = Resources::clone(&host.allocatable);
            limits.grant(&mut allocatable, Some(host.name()), host.labels());
            if let Some(taken) = lingering.as_ref().and_then(|lingering| lingering.get(host.name())) {
                allocatable.spend(taken, 1);
            }
            Shared::new(allocatable)
        };
        self.hosts.iter().map(allocatable).collect()
    }
}
