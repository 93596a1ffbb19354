//! A plan for the placeholders with one kind of pool, in terms that are the same for both kinds.

use std::collections::HashMap;
use std::sync::Arc;

use engine::Explanation;
use engine::autoscale::up::SkipReason;
use engine::schedule::{self, Destination, Obstacle, Plan, Readiness, Unschedulable};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::kinds::Pod;

use crate::fleet::Fleet;
use crate::fleet::pool::Provisioners;
use crate::fleet::snapshot::{Departure, Host, Scheduling, Scope, Snapshot};
use crate::loops::scale_up::{Declined, GroupInputs, GroupPlan, GroupPlanner};

pub struct StagePool {
    /// The uid of the deployment or the Provisioner.
    pub uid: Arc<str>,
    pub title: String,
    /// The IDs of the quotas that it draws on.
    pub quotas: Vec<String>,
    /// What a node group has beyond a Provisioner.
    pub group: Option<StageGroup>,
}

pub struct StageGroup {
    /// Its index among the [`GroupInputs`].
    pub index: usize,
    pub price: Option<u64>,
    skip_reason: Option<SkipReason>,
    /// The names of its hosts that are starting.
    starting: Vec<String>,
}

pub struct Stage {
    pub snapshot: Snapshot,
    pub plan: Plan,
    /// These are the plan's pools, in its order.
    pub pools: Vec<StagePool>,
    /// A real pod gets no node only because of the cluster's totals.
    pub is_at_cluster_limit: bool,
}

/// Takes a snapshot in which every pod that is about to need room comes before the `placeholders`.
fn snapshot(
    scheduling: &Scheduling,
    scope: Scope,
    serves: &dyn Fn(&Pod) -> bool,
    placeholders: &[Arc<Pod>],
) -> Snapshot {
    let evacuates = |host: &Host| matches!(host.departure, Departure::Surge | Departure::Planned | Departure::Going);
    let mut snapshot = scheduling.snapshot(Scope { evacuates: &evacuates, serves, ..scope });
    let last_hosts = scheduling.buffers.last_hosts();
    let by_name = snapshot.hosts_by_name();
    // A machine lists the placeholders that it was launched for, which outlasts a restart.
    let listed = snapshot.hosts.iter().enumerate().filter(|(_, host)| host.readiness != Readiness::Closed);
    let listed: HashMap<&str, usize> =
        listed.flat_map(|(index, host)| host.planned_pods().into_iter().map(move |tag| (tag, index))).collect();
    let last_host = |pod: &Pod| {
        let remembered = last_hosts.get(&pod.id.uid).and_then(|name| by_name.get(&**name));
        remembered
            .filter(|&&host| snapshot.hosts[host].readiness != Readiness::Closed)
            .or(listed.get(pod.tag()))
            .copied()
    };
    let floating = placeholders.iter().filter(|pod| serves(pod)).map(|pod| (pod.clone(), last_host(pod))).collect_vec();
    snapshot.add_floating(floating.into_iter());
    snapshot
}

impl Stage {
    /// Returns the pods that are left to the Provisioners too.
    pub fn of_groups(
        fleet: &Fleet,
        scheduling: &Scheduling,
        (planner, inputs): (&GroupPlanner, &GroupInputs),
        placeholders: &[Arc<Pod>],
        now: Timestamp,
    ) -> (Self, Declined) {
        let plan = planner.plan(inputs, |scope| snapshot(scheduling, scope, &|_| true, placeholders), now);
        let declined = fleet.autoscaler.as_ref().map_or(Declined::All, |autoscaler| plan.declined(autoscaler));
        let GroupPlan { snapshot, outcome, pools, starting } = plan;
        let pool = |(pool, (index, starting)): (usize, (usize, _))| {
            let group = &inputs.groups.groups[index];
            let price = inputs.templates[index].price;
            StagePool {
                uid: group.uid().clone(),
                title: group.deployment.title(),
                quotas: snapshot.quotas_of(pool),
                group: Some(StageGroup { index, price, skip_reason: outcome.skip_reasons[pool], starting }),
            }
        };
        let pools = pools.into_iter().zip(starting).enumerate().map(pool).collect();
        (Self { pools, snapshot, plan: outcome.plan, is_at_cluster_limit: outcome.is_at_cluster_limit }, declined)
    }

    pub fn of_provisioners(
        fleet: &Fleet,
        scheduling: &Scheduling,
        provisioners: &Provisioners,
        declined: &Declined,
        placeholders: &[Arc<Pod>],
        now: Timestamp,
    ) -> Self {
        let scope = Scope { pools: provisioners.pools(), ..Scope::of(fleet, &scheduling.target, now) };
        let snapshot = snapshot(scheduling, scope, &|pod| declined.contains(pod), placeholders);
        let pools = provisioners.ready.iter().enumerate().map(|(pool, ready)| StagePool {
            uid: ready.provisioner.id.uid.clone(),
            title: ready.provisioner.title(),
            quotas: snapshot.quotas_of(pool),
            group: None,
        });
        Self { plan: schedule::plan(&snapshot.problem()), pools: pools.collect(), snapshot, is_at_cluster_limit: false }
    }

    /// Returns the uid of the pool that has or would have the node, if a pool has.
    pub fn pool_of(&self, fleet: &Fleet, destination: Destination) -> Option<Arc<str>> {
        let host = match destination {
            Destination::Launch(launch) => return Some(self.pools[self.plan.launches[launch].pool].uid.clone()),
            Destination::Node(host) => &self.snapshot.hosts[host],
        };
        let of_provisioner = || {
            let (api, machine) = host.machine.as_ref()?;
            Some(fleet.api(*api)?.provisioner_of(&**machine)?.id.uid.clone())
        };
        let is_starting_in =
            |pool: &&StagePool| pool.group.iter().flat_map(|group| &group.starting).any(|name| name == host.name());
        host.deployment
            .clone()
            .or_else(of_provisioner)
            .or_else(|| Some(self.pools.iter().find(is_starting_in)?.uid.clone()))
    }

    /// Says what each pool has against these `pods`.
    pub fn objections<'a>(&'a self, pods: &'a Unschedulable) -> impl Iterator<Item = Explanation> + 'a {
        self.pools.iter().zip(&pods.obstacles).map(|(pool, obstacle)| {
            // A group's obstacles take no account of its sizes, and end on these two where nothing else is in the way.
            let would_fit = matches!(obstacle, Obstacle::Company | Obstacle::Topology(_));
            let (reason, why) = match pool.group.as_ref().and_then(|group| group.skip_reason).filter(|_| would_fit) {
                None => (obstacle.reason(), obstacle.to_string()),
                Some(skipped) => (skipped.reason(), skipped.to_string()),
            };
            Explanation::new(reason, format!("{}: {why}", pool.title))
        })
    }
}
