//! Observing the node groups, and asking the engine which of them are to grow. `inspect` previews with these.

use std::collections::HashMap;
use std::sync::Arc;

use engine::autoscale::Expander;
use engine::autoscale::group::Resize;
use engine::autoscale::template::NodeTemplate;
use engine::autoscale::up::{self, Outcome, SkipReason, Totals};
use engine::schedule::{Destination, Pool, Readiness, Resources};
use engine::time::after;
use engine::{Explanation, Reason};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::{Priorities, names};
use machinist::cloud::catalogue::Catalogue;
use machinist::cluster::kinds::Pod;
use machinist::cluster::{Cached, Lookup};
use parking_lot::Mutex;

use super::Declined;
use super::trials::Raises;
use crate::fleet::pool::{
    Autoscaler, AutoscalerSettings, GroupTemplate, GroupTemplates, NodeGroup, NodeGroups, SettingsProblem,
};
use crate::fleet::snapshot::{Departure, Host, Scope, Snapshot};
use crate::fleet::{Fleet, emptying};

/// Returns when a pod is old enough for a group to grow for it.
pub fn eligible_at(settings: &AutoscalerSettings, pod: &Pod) -> Timestamp {
    let delay = pod.pending.as_ref().map(|pending| pending.scale_up_delay.max(settings.new_pod_delay));
    delay.filter(|delay| !delay.is_zero()).map_or(Timestamp::MIN, |delay| after(pod.created, delay))
}

/// Returns the resizes that are due whatever is pending, each with the index of its group: up to a group's minimum, or
/// back from an increase that has failed.
pub fn corrections(settings: &AutoscalerSettings, groups: &NodeGroups) -> Vec<(usize, Resize)> {
    let scalable = groups.groups.iter().enumerate().filter(|(_, group)| group.is_scalable());
    scalable.filter_map(|(index, group)| Some((index, group.view().correction(settings.backoff)?))).collect()
}

pub struct GroupInputs {
    pub groups: NodeGroups,
    /// These two have one entry for each group.
    pub templates: Vec<GroupTemplate>,
    priorities: Vec<Option<i64>>,
    /// What is wrong with the templates or the priorities.
    pub problems: Vec<SettingsProblem>,
}

impl GroupInputs {
    /// Returns until when a plan should wait for drivers that are yet to answer for the first time.
    pub fn fetching_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.templates.iter().filter_map(|template| template.fetching_until).filter(|&until| now < until).min()
    }
}

pub struct GroupPlan {
    pub snapshot: Snapshot,
    pub outcome: Outcome,
    /// The index of the group that each pool of the plan stands for. A group without a template has no pool.
    pub pools: Vec<usize>,
    /// For each pool, the names of its hosts that are starting.
    pub starting: Vec<Vec<String>>,
}

pub struct GroupPlanner {
    fleet: Arc<Fleet>,
    autoscaler: Arc<Autoscaler>,
    templates: GroupTemplates,
    pub(super) raises: Raises,
    /// For each group's uid, the tags of the pods that the last plan placed on each upcoming node, the newest node
    /// last.
    ///
    /// If all were placed afresh, a pod that fits anywhere might take the only node that another pod can use.
    nominations: Mutex<HashMap<Arc<str>, Vec<Vec<String>>>>,
}

impl GroupPlanner {
    pub fn new(fleet: &Arc<Fleet>, autoscaler: &Arc<Autoscaler>) -> Self {
        Self {
            fleet: fleet.clone(),
            autoscaler: autoscaler.clone(),
            templates: GroupTemplates::default(),
            raises: Raises::default(),
            nominations: Mutex::default(),
        }
    }

    pub async fn observe(&self, groups: NodeGroups, now: Timestamp) -> GroupInputs {
        let Autoscaler { scheduling, settings, .. } = &*self.autoscaler;
        let templates = self.templates.observe(&scheduling.target, settings, &groups.groups, now).await;
        let mut problems = templates.iter().filter_map(|template| template.problem.clone()).collect_vec();
        let mut priorities = vec![None; groups.groups.len()];
        if settings.up.expanders.contains(&Expander::Priority) {
            problems.extend(self.read_priorities(&groups.groups, &mut priorities));
        }
        GroupInputs { groups, templates, priorities, problems }
    }

    /// Fills in the `priorities` from their ConfigMap, and returns what is wrong with that.
    fn read_priorities(&self, groups: &[NodeGroup], priorities: &mut Vec<Option<i64>>) -> Option<SettingsProblem> {
        let key = self.autoscaler.settings.status.sibling(names::PRIORITIES);
        let map = self.autoscaler.config_maps.get(&key);
        let (reason, problem) = match map.as_ref().map(|map| Priorities::parse(map.priorities.as_deref())) {
            None => (Reason::PriorityConfigMapInvalid, "it does not exist".into()),
            Some(Err(invalid)) => (Reason::PriorityConfigMapInvalid, invalid.to_string()),
            Some(Ok(parsed)) => {
                *priorities = groups.iter().map(|group| parsed.of(&group.name)).collect();
                let unmatched = groups.iter().zip(&*priorities).filter(|(_, priority)| priority.is_none());
                match unmatched.map(|(group, _)| &group.name).collect_vec() {
                    unmatched if unmatched.is_empty() => return None,
                    unmatched if unmatched.len() == groups.len() => {
                        (Reason::PriorityConfigMapNoGroupMatched, "it matches no group".into())
                    }
                    unmatched => (
                        Reason::PriorityConfigMapNotMatchedGroup,
                        format!("it does not match {}", unmatched.iter().join(", ")),
                    ),
                }
            }
        };
        Some(SettingsProblem {
            object: map.map(|map| map.reference()),
            why: Explanation::new(reason, format!("ConfigMap {key}: {problem}")),
        })
    }

    pub fn decide(&self, inputs: &GroupInputs, now: Timestamp) -> GroupPlan {
        let Autoscaler { scheduling, settings, .. } = &*self.autoscaler;
        let making_way = emptying::pods_making_way(&scheduling.target);
        let take = |scope: Scope| {
            scheduling.snapshot(Scope {
                evacuates: &|host| host.departure == Departure::Going,
                // A pod that is being drained gets a node only once its successor has proved to need one.
                serves: &|pod| {
                    (pod.node.is_none() || making_way.contains(&pod.id.uid))
                        && pod.needs.priority >= settings.priority_cutoff
                        && eligible_at(settings, pod) <= now
                },
                ..scope
            })
        };
        let plan = self.plan(inputs, take, now);
        *self.nominations.lock() = plan.nominations(&inputs.groups.groups);
        plan
    }

    /// Plans on the snapshot that `take` makes of the scope, which has the groups' pools and their upcoming nodes.
    pub(super) fn plan(&self, inputs: &GroupInputs, take: impl FnOnce(Scope) -> Snapshot, now: Timestamp) -> GroupPlan {
        let Autoscaler { scheduling, settings, .. } = &*self.autoscaler;
        let groups = &inputs.groups.groups;
        let pools = inputs.templates.iter().positions(|template| template.template.is_some()).collect_vec();
        let starting =
            pools.iter().map(|&index| self.starting_hosts(&groups[index], &inputs.templates[index], now)).collect_vec();
        let starting_names =
            starting.iter().map(|hosts| hosts.iter().map(|host| host.name().to_owned()).collect_vec()).collect_vec();

        let mut scope = Scope::of(&self.fleet, &scheduling.target, now);
        let hosts = starting.into_iter().flatten().chain(std::mem::take(&mut scope.hosts)).collect();
        let snapshot = take(Scope { hosts, pools: self.pools(inputs), ..scope });
        let options = pools.iter().map(|&index| self.option(inputs, index, now)).collect_vec();
        let room = settings.max_totals.less(totals(&snapshot, &inputs.groups));
        let outcome = up::plan(&snapshot.problem(), &options, room, &settings.up);

        GroupPlan { snapshot, outcome, pools, starting: starting_names }
    }

    /// Returns a pool for each group that has a template, with the quotas of its class.
    fn pools(&self, inputs: &GroupInputs) -> Vec<Pool> {
        let ledger = &self.fleet.context.catalogues.quotas;
        // The ledger counts machines, so it lacks the replicas that have none yet.
        let mut promised = Resources::default();
        let mut pools = Vec::new();
        for (group, template) in inputs.groups.groups.iter().zip(&inputs.templates) {
            let Some(mut pool) = template.template.as_ref().map(NodeTemplate::pool) else { continue };
            if let Some(catalogue) = self.catalogue_with_quotas(group)
                && let Some(taken) = catalogue.quota_use(None)
            {
                let replicas = group.view().upcoming().without_machine;
                promised.add(&taken.iter().map(|(id, each)| (id, each.saturating_mul(replicas.into()))).collect());
                pool.quotas = ledger.current(&catalogue.quotas);
                pool.types[0].quota_use = taken.clone();
            }
            pools.push(pool);
        }
        for quota in pools.iter_mut().flat_map(|pool| &mut pool.quotas) {
            quota.left = quota.left.saturating_sub(promised.get(&quota.id));
        }
        pools
    }

    fn catalogue_with_quotas(&self, group: &NodeGroup) -> Option<Arc<Catalogue>> {
        self.fleet.context.catalogues.with_quotas(&group.deployment.spec().ok()?.class?)
    }

    /// Returns whether the quotas of the groups that the `plan` grows are recent enough. Those that are not are read
    /// again, like those that keep a pod from a node.
    pub(super) fn ensure_fresh_quotas(&self, inputs: &GroupInputs, plan: &GroupPlan) -> bool {
        let Outcome { increases, plan: schedule, .. } = &plan.outcome;
        let ensure = |pool: usize| self.ensure_fresh_quotas_of(&inputs.groups.groups[plan.pools[pool]]);
        for pods in &schedule.unschedulable {
            for pool in pods.obstacles.iter().positions(|obstacle| obstacle.reason() == Reason::Quota) {
                ensure(pool);
            }
        }
        let stale = increases.iter().positions(|&increase| increase > 0).filter(|&pool| !ensure(pool)).collect_vec();
        stale.is_empty()
    }

    pub(super) fn ensure_fresh_quotas_of(&self, group: &NodeGroup) -> bool {
        self.catalogue_with_quotas(group)
            .is_none_or(|catalogue| self.fleet.context.catalogues.ensure_fresh_quotas(&catalogue))
    }

    /// Forgets the last plan's nominations to so many new `nodes` of the group, which it has not got.
    pub(super) fn withdraw(&self, group: &NodeGroup, nodes: u32) {
        if let Some(nominated) = self.nominations.lock().get_mut(group.uid()) {
            nominated.truncate(nominated.len().saturating_sub(nodes as usize));
        }
    }

    /// Returns the group with this `index` as an option for the expander.
    fn option(&self, inputs: &GroupInputs, index: usize, now: Timestamp) -> up::Group {
        let group = &inputs.groups.groups[index];
        let template = &inputs.templates[index];
        let is_ready = !template.class_is_broken
            && group.is_scalable()
            && group.view().is_healthy(self.autoscaler.settings.tolerance);
        let skip_reason = if group.history.backing_off(now).is_some() {
            Some(SkipReason::Backoff)
        } else {
            (!is_ready).then_some(SkipReason::NotReady)
        };
        up::Group {
            target: group.target,
            max: group.sizes.max,
            skip_reason,
            probe_allowance: group.view().probe_allowance(self.autoscaler.settings.backoff),
            priority: inputs.priorities[index],
            price: template.price,
            tie_breaker: rand::random(),
        }
    }

    /// Returns the group's nodes that pods may wait for, the oldest first, each as it will be once it is up.
    fn starting_hosts(&self, group: &NodeGroup, template: &GroupTemplate, now: Timestamp) -> Vec<Host> {
        let Some(node) = &template.template else { return Vec::new() };
        let upcoming = group.view().upcoming();
        let target = &self.autoscaler.scheduling.target;
        let settling = group.nodes().filter(|(own, member, node)| {
            let is_settling = || self.raises.is_settling(group, &*own.machine, node, target, now);
            member.has_joined() && (template.awaits_devices(group, node, now) || is_settling())
        });
        let machines =
            settling.map(|(machine, ..)| machine).chain(upcoming.members.iter().map(|&index| &group.machines[index]));

        let mut hosts = Vec::new();
        for own in machines.sorted_by_key(|own| own.machine.created) {
            let mut host = Host::new(own.node.clone(), &format!("{} {}", group.name, own.machine.name()));
            host.machine = Some((group.api.api, own.machine.clone()));
            hosts.push(host);
        }
        hosts.retain(|host| !host.is_cordoned());
        hosts.extend(
            (0..upcoming.without_machine.min(group.sizes.max))
                .map(|index| Host::new(None, &format!("{} {index}", group.name))),
        );

        let mut nominated = self.nominations.lock().get(group.uid()).cloned().unwrap_or_default();
        for host in hosts.iter_mut().rev() {
            host.taints.clone_from(&node.taints);
            host.expect(node.labels.clone(), &node.allocatable);
            host.expected_capacity = Some(node.capacity.clone());
            host.nominated_pods = nominated.pop().unwrap_or_default();
        }
        hosts
    }
}

/// Returns what counts against the cluster's limits. The snapshot has each node once, be it up or still to come.
fn totals(snapshot: &Snapshot, groups: &NodeGroups) -> Totals {
    let mut totals = Totals::default();
    let staying = snapshot
        .hosts
        .iter()
        .filter(|host| host.departure != Departure::Going || !groups.contains(host.deployment.as_ref()));
    for capacity in staying.filter_map(Host::capacity) {
        totals.add(capacity, 1);
    }
    totals
}

impl GroupPlan {
    fn nominations(&self, groups: &[NodeGroup]) -> HashMap<Arc<str>, Vec<Vec<String>>> {
        let plan = &self.outcome.plan;
        let tag = |pod: usize| self.snapshot.pods[pod].tag().to_owned();
        let placed = plan.placements.iter().filter_map(|&(pod, destination)| match destination {
            Destination::Node(host) => Some((self.snapshot.hosts[host].name(), tag(pod))),
            Destination::Launch(_) => None,
        });
        let mut placed = placed.into_group_map();
        let mut nominations = HashMap::new();
        for (pool, (&group, hosts)) in self.pools.iter().zip(&self.starting).enumerate() {
            let on_starting = hosts.iter().filter_map(|host| placed.remove(host.as_str()));
            let launches = plan.launches.iter().filter(|launch| launch.pool == pool);
            let on_new = launches.map(|launch| launch.pods.iter().copied().map(tag).collect());
            nominations.insert(groups[group].uid().clone(), on_starting.chain(on_new).collect());
        }
        nominations
    }

    /// Returns the pending pods that no group has or gets a node for.
    pub fn declined(&self, autoscaler: &Autoscaler) -> Declined {
        let Self { snapshot, outcome, .. } = self;
        let is_groups_own = |host: &Host| host.readiness == Readiness::Starting && !host.is_provisioned();
        let placed_elsewhere = outcome.plan.placements.iter().filter(
            |(_, destination)| matches!(destination, Destination::Node(host) if !is_groups_own(&snapshot.hosts[*host])),
        );
        let unschedulable = outcome.plan.unschedulable.iter().flat_map(|pods| &pods.pods);
        let mut expendable = autoscaler.scheduling.target.pods.find(&Lookup::Unbound);
        expendable.retain(|pod| pod.needs.priority < autoscaler.settings.priority_cutoff);

        let planned = placed_elsewhere.map(|(pod, _)| pod).chain(unschedulable).map(|&pod| &snapshot.pods[pod]);
        let pods = planned.chain(snapshot.unserved.iter().map(|(pod, _)| pod)).chain(&expendable);
        Declined::Pods(pods.map(|pod| pod.id.uid.clone()).collect())
    }
}
