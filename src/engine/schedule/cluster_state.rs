//! The simulated cluster: its nodes and the pods on them. Every assignment in a plan has passed
//! [`ClusterState::admits`], except that a pod nominated for a starting node passes only [`Host::fits`].

use super::classes::{ConstraintSetId, PodClasses};
use super::groups::Domains;
use super::host_topology::HostTopology;
use super::problem::Readiness;
use super::resources::ResourceVector;
use super::selection::NodeAttributes;
use super::topology::Topology;

/// An existing or planned node and the pods on it, like kube-scheduler's `NodeInfo`.
#[derive(Clone)]
pub struct Host<'a> {
    pub attributes: NodeAttributes<'a>,
    pub domains: Domains,
    pub free: ResourceVector,
    pub topology: HostTopology,
    pub readiness: Readiness,
}

impl Host<'_> {
    /// Checks resources, host ports, per-node caps, node affinity and taints. A pod that fails these checks keeps
    /// failing them as more pods are added.
    pub fn fits(&self, classes: &PodClasses, constraints: ConstraintSetId) -> bool {
        let constraints = &classes.constraint_sets[constraints];
        classes.all[constraints.class].requests.fits_in(&self.free)
            && self.topology.room_for(&constraints.host_topology) > 0
            && classes.groups.filters[constraints.filter].admits(&self.attributes)
    }

    /// Counts a pod against this host, or removes the pod if `change` is -1.
    pub fn add_pod(&mut self, classes: &PodClasses, constraints: ConstraintSetId, change: i32) {
        let constraints = &classes.constraint_sets[constraints];
        self.free.add(&classes.all[constraints.class].requests, (-change).into());
        self.topology.add(&constraints.host_topology, change);
    }

    /// Reserves room for the `daemons` that would run on this host, and returns them. If they request more than the
    /// host has, no other pod fits.
    pub fn reserve_daemons(&mut self, classes: &PodClasses, daemons: &[ConstraintSetId]) -> Vec<ConstraintSetId> {
        let allocatable = self.free.clone();
        let mut expected = daemons.to_vec();
        expected.retain(|&daemon| {
            let constraints = &classes.constraint_sets[daemon];
            let has_resources = classes.all[constraints.class]
                .requests
                .zip(&allocatable)
                .all(|(wanted, there)| wanted == 0 || there > 0);
            let runs = has_resources
                && self.topology.room_for(&constraints.host_topology) > 0
                && classes.groups.filters[constraints.filter].admits(&self.attributes);
            if runs {
                self.add_pod(classes, daemon, 1);
            }
            runs
        });
        if self.free.0.iter().any(|free| *free < 0) {
            self.free.0.fill(0);
        }
        expected
    }
}

pub struct ClusterState<'a> {
    pub hosts: Vec<Host<'a>>,
    pub topology: Topology,
}

impl<'a> ClusterState<'a> {
    /// Adds a host and returns its index. The host must already have reserved room for its `daemons`.
    pub fn add_host(&mut self, classes: &PodClasses, host: Host<'a>, daemons: &[ConstraintSetId]) -> usize {
        self.hosts.push(host);
        self.count_host(classes, self.hosts.len() - 1, daemons, 1);
        self.hosts.len() - 1
    }

    /// Undoes [`Self::add_host`] for a host that runs only its `daemons`. The host keeps its index, and is closed.
    pub fn remove_host(&mut self, classes: &PodClasses, host: usize, daemons: &[ConstraintSetId]) {
        self.hosts[host].readiness = Readiness::Closed;
        self.count_host(classes, host, daemons, -1);
    }

    fn count_host(&mut self, classes: &PodClasses, host: usize, daemons: &[ConstraintSetId], change: i32) {
        self.topology.count_node(classes, &self.hosts[host].attributes, &self.hosts[host].domains, change);
        for &daemon in daemons {
            self.count_pod(classes, host, daemon, change);
        }
    }

    /// Returns whether the pod passes every filter on this host, pod affinity and topology spread included.
    pub fn admits(&self, classes: &PodClasses, host: usize, id: ConstraintSetId) -> bool {
        let host = &self.hosts[host];
        let constraints = &classes.constraint_sets[id];
        let has_affine_pod =
            |&group| host.topology.count(group) > 0 || self.topology.is_first_member(classes, constraints, group);
        host.fits(classes, id)
            && constraints.host_affinity.iter().all(has_affine_pod)
            && self.topology.violated_key(classes, constraints, &host.domains, &std::iter::empty()).is_none()
    }

    /// Adds a pod to the host, or removes the pod if `change` is -1.
    pub fn add_pod(&mut self, classes: &PodClasses, host: usize, constraints: ConstraintSetId, change: i32) {
        self.hosts[host].add_pod(classes, constraints, change);
        self.count_pod(classes, host, constraints, change);
    }

    fn count_pod(&mut self, classes: &PodClasses, host: usize, constraints: ConstraintSetId, change: i32) {
        let Host { attributes, domains, .. } = &self.hosts[host];
        let passes = |filter: usize| classes.groups.filters[filter].admits(attributes);
        self.topology.count_pod(classes, &classes.constraint_sets[constraints], domains, passes, change);
    }
}
