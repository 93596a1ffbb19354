//! The nodes of a round and the pods on them. Every place that a plan gives has passed [`Board::admits`].

use super::classes::{Classes, StanceId};
use super::groups::Domains;
use super::problem::Readiness;
use super::resources::Amounts;
use super::selection::Site;
use super::tally::Tally;
use super::topology::Topology;

#[derive(Clone)]
pub struct Host<'a> {
    pub site: Site<'a>,
    pub domains: Domains,
    pub free: Amounts,
    pub tally: Tally,
    pub readiness: Readiness,
}

impl Host<'_> {
    /// What fails here goes on failing as more pods come.
    pub fn suits(&self, classes: &Classes, stance: StanceId) -> bool {
        let stance = &classes.stances[stance];
        classes.all[stance.class].requests.fits_in(&self.free)
            && self.tally.room_for(&stance.tally) > 0
            && classes.groups.filters[stance.filter].admits(&self.site)
    }

    pub fn hold(&mut self, classes: &Classes, stance: StanceId, change: i32) {
        let stance = &classes.stances[stance];
        self.free.add(&classes.all[stance.class].requests, (-change).into());
        self.tally.add(&stance.tally, change);
    }

    /// Makes room for those of the `daemons` that would run here, and returns them. If they need more than there is,
    /// no other pod fits.
    pub fn expect(&mut self, classes: &Classes, daemons: &[StanceId]) -> Vec<StanceId> {
        let (whole, mut expected) = (self.free.clone(), daemons.to_vec());
        expected.retain(|&daemon| {
            let stance = &classes.stances[daemon];
            let has_the_means =
                classes.all[stance.class].requests.along(&whole).all(|(wanted, there)| wanted == 0 || there > 0);
            let runs = has_the_means
                && self.tally.room_for(&stance.tally) > 0
                && classes.groups.filters[stance.filter].admits(&self.site);
            if runs {
                self.hold(classes, daemon, 1);
            }
            runs
        });
        if self.free.0.iter().any(|free| *free < 0) {
            self.free.0.fill(0);
        }
        expected
    }
}

pub struct Board<'a> {
    pub hosts: Vec<Host<'a>>,
    pub topology: Topology,
}

impl<'a> Board<'a> {
    /// The host already holds its `daemons`.
    pub fn open(&mut self, classes: &Classes, host: Host<'a>, daemons: &[StanceId]) -> usize {
        self.hosts.push(host);
        self.count_host(classes, self.hosts.len() - 1, daemons, 1);
        self.hosts.len() - 1
    }

    /// As if the node, which has only its `daemons`, had never been.
    pub fn withdraw(&mut self, classes: &Classes, host: usize, daemons: &[StanceId]) {
        self.hosts[host].readiness = Readiness::Closed;
        self.count_host(classes, host, daemons, -1);
    }

    fn count_host(&mut self, classes: &Classes, host: usize, daemons: &[StanceId], change: i32) {
        self.topology.count_node(classes, &self.hosts[host].site, &self.hosts[host].domains, change);
        for &daemon in daemons {
            self.count_pod(classes, host, daemon, change);
        }
    }

    pub fn admits(&self, classes: &Classes, host: usize, id: StanceId) -> bool {
        let (host, stance) = (&self.hosts[host], &classes.stances[id]);
        let has_company = |&group| host.tally.count(group) > 0 || self.topology.may_found(classes, stance, group);
        host.suits(classes, id)
            && stance.companions.iter().all(has_company)
            && self.topology.objection(classes, stance, &host.domains, &std::iter::empty()).is_none()
    }

    /// Puts a pod there, or with a `change` of -1 takes it off.
    pub fn seat(&mut self, classes: &Classes, host: usize, stance: StanceId, change: i32) {
        self.hosts[host].hold(classes, stance, change);
        self.count_pod(classes, host, stance, change);
    }

    fn count_pod(&mut self, classes: &Classes, host: usize, stance: StanceId, change: i32) {
        let Host { site, domains, .. } = &self.hosts[host];
        let passes = |filter: usize| classes.groups.filters[filter].admits(site);
        self.topology.count_pod(classes, &classes.stances[stance], domains, passes, change);
    }
}
