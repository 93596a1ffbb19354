//! Finding the pools' Nodes on which a DaemonSet's pod does not fit, and what would help each. `inspect` previews with
//! this.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::group::MAX_CLOCK_SKEW;
use engine::disrupt::DisruptionReason;
use engine::keep::{Removal, Succession};
use engine::lifecycle::Stage;
use engine::schedule::resources::PODS;
use engine::schedule::{self, DaemonRoom, Pool, Resources};
use engine::time::after;
use engine::{Explanation, Reason};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::names::{MAKING_ROOM, TOO_SMALL_FOR};
use machinist::cluster::kinds::{Node, Pod, Verdict};
use machinist::cluster::{Key, Lookup};

use crate::fleet::pool::{
    GroupTemplate, GroupTemplates, NodeGroup, NodeGroups, Provisioners, ReadyProvisioner, allowance, static_launcher,
};
use crate::fleet::snapshot::{Departure, Scheduling, Scope, would_return};
use crate::fleet::{Fleet, FleetMachine, Target, emptying, successors};

/// A pod that has waited this long has had its chance to preempt others, and for its predecessor to end.
pub const SETTLE_TIME: Duration = Duration::from_secs(10);

/// A Node that lacks the resources for its DaemonSets' pending pods.
pub struct Crowded {
    pub node: Arc<Node>,
    pub pods: Vec<Arc<Pod>>,
    shortage: Resources,
}

pub enum Remedy {
    /// These pods leave the Node.
    Move(Vec<Arc<Pod>>),
    /// The machine counts as drifted.
    Replace,
    UnderWay,
    None(Explanation),
}

pub struct Finding {
    pub crowded: Crowded,
    pub machine: FleetMachine,
    pub remedy: Remedy,
}

/// Returns the DaemonSets' pods that kube-scheduler has refused, by the names of their Nodes.
pub fn refused_daemons(target: &Target) -> BTreeMap<String, Vec<Arc<Pod>>> {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for pod in
        target.pods.find(&Lookup::Unbound).into_iter().filter(|pod| pod.verdict() == Some(&Verdict::Unschedulable))
    {
        if let Some(node) = pod.pending.as_ref().and_then(|pending| pending.daemon_node.clone()) {
            by_node.entry(node).or_default().push(pod);
        }
    }
    by_node
}

impl Crowded {
    /// Returns `None` if the `pods` are pending for another reason than room, or if pods that are ending will free it.
    pub fn of(target: &Target, node: &str, pods: Vec<Arc<Pod>>) -> Option<Self> {
        let node = target.nodes.get(&Key::global(node))?;
        let mut wanted = Resources::default();
        for pod in &pods {
            wanted.add(&pod.needs.requests);
        }
        let shortage =
            schedule::shortage(&node.allocatable, &target.requests_on(&node, |pod| pod.ends_at.is_none()), &wanted);
        (shortage != Resources::default()).then_some(Self { node, pods, shortage })
    }
}

/// The pools of both kinds at one moment.
pub struct Pools {
    provisioners: Provisioners,
    groups: Vec<NodeGroup>,
    /// There is one template for each group.
    templates: Vec<GroupTemplate>,
}

impl Pools {
    pub async fn observe(fleet: &Fleet, scheduling: &Scheduling, known: &GroupTemplates, now: Timestamp) -> Self {
        let (mut groups, mut templates) = (Vec::new(), Vec::new());
        if let Some(autoscaler) = &fleet.autoscaler {
            groups = NodeGroups::observe(fleet, autoscaler, now).groups;
            templates = known.observe(&scheduling.target, &autoscaler.settings, &groups, now).await;
        }
        Self { provisioners: Provisioners::observe(fleet, now), groups, templates }
    }

    /// Returns the pools as far as they can grow now.
    fn for_scheduler(&self, now: Timestamp) -> Vec<Pool> {
        let of_group = |(group, template): (&NodeGroup, &GroupTemplate)| {
            let can_grow = group.is_scalable() && group.history.backing_off(now).is_none();
            let template = template.template.as_ref().filter(|_| can_grow)?;
            // All nodes of a group hold as many pods, so a limit on that resource is one on nodes.
            let pods = template.capacity.get(PODS).saturating_mul(group.sizes.max.saturating_sub(group.target).into());
            Some(Pool { headroom: [(PODS, pods)].into_iter().collect(), ..template.pool() })
        };
        self.groups.iter().zip(&self.templates).filter_map(of_group).chain(self.provisioners.pools()).collect()
    }

    /// Returns the Node's machine if a pool has it, and the index of its Provisioner if that is what the pool is.
    fn machine_of(&self, node: &Node) -> Option<(FleetMachine, Option<usize>)> {
        let of_group = self.groups.iter().filter(|group| group.is_scalable()).find_map(|group| {
            let (own, ..) = group.nodes().find(|(.., own)| own.id.uid == node.id.uid)?;
            Some((FleetMachine { api: group.api.clone(), machine: own.machine.clone() }, None))
        });
        let of_provisioner = |(index, ready): (usize, &ReadyProvisioner)| {
            let is_its = |machine: &Arc<_>| {
                ready.api.provisioner_of(&**machine).is_some_and(|pool| pool.key() == ready.provisioner.key())
            };
            let machine = ready.api.machines_on(node).into_iter().find(is_its)?;
            Some((FleetMachine { api: ready.api.clone(), machine }, Some(index)))
        };
        of_group.or_else(|| self.provisioners.ready.iter().enumerate().find_map(of_provisioner))
    }
}

/// Whether a drain can take the pod off its node without anyone's help, and without its coming back there.
pub fn can_move(scheduling: &Scheduling, pod: &Pod) -> bool {
    let Scheduling { target, inputs, .. } = scheduling;
    let view = successors::eviction_view(target, pod);
    let is_free = view.is_evictable() && !view.needs_intervention() && view.succession != Succession::Failed;
    would_return(pod) && is_free && !pod.tolerates_cordon && !target.skips(pod) && inputs.successor_needs(pod).is_ok()
}

/// `started` is when the manager did.
pub fn decide(
    fleet: &Fleet,
    scheduling: &Scheduling,
    pools: &Pools,
    crowded: Vec<Crowded>,
    started: Timestamp,
    now: Timestamp,
) -> Vec<Finding> {
    let target = &scheduling.target;
    let names: HashSet<String> = crowded.iter().map(|crowded| crowded.node.name().into()).collect();
    let snapshot = scheduling.snapshot(Scope {
        pools: pools.for_scheduler(now),
        evacuates: &|host| matches!(host.departure, Departure::Surge | Departure::Planned | Departure::Going),
        movable: Some(&|pod, host| names.contains(host.name()) && can_move(scheduling, pod)),
        ..Scope::of(fleet, target, now)
    });
    let hosts = snapshot.hosts_by_name();
    let avoided = names.iter().filter_map(|name| hosts.get(name.as_str()).copied()).chain(snapshot.going_later());
    let problem = snapshot.problem();
    let mut room = DaemonRoom::new(&problem, &avoided.collect_vec());
    let mut turns = Turns::observe(fleet, scheduling, pools, now);

    let mut findings = Vec::new();
    for crowded in crowded {
        let Some(((machine, pool), &host)) = pools.machine_of(&crowded.node).zip(hosts.get(crowded.node.name())) else {
            continue;
        };
        let ready = pool.map(|pool| &pools.provisioners.ready[pool]);
        let is_leaving = !matches!(snapshot.hosts[host].departure, Departure::Staying | Departure::Later);
        let is_marked = crowded.node.annotation(MAKING_ROOM).is_some() || machine.annotation(TOO_SMALL_FOR).is_some();
        let remedy = if is_leaving || is_marked {
            Remedy::UnderWay
        } else if let Some(why) = obstacle(&machine, &crowded.node).or_else(|| port_conflict(target, &crowded)) {
            Remedy::None(why)
        } else if let Some(pods) = room.make(host, &crowded.shortage, is_foreseen(scheduling, &machine, &crowded)) {
            if turns.take(pool) {
                Remedy::Move(pods.into_iter().map(|pod| snapshot.pods[pod].clone()).collect())
            } else {
                Remedy::None(Explanation::new(Reason::Budget, "The disruption budgets allow no more for now"))
            }
        } else if ready.is_some_and(|ready| would_replacement_help(scheduling, ready, &machine, &crowded)) {
            if may_be_due_to_upgrade(&machine, &crowded, started) {
                let advice = "An earlier release launched the machine, and an upgrade replaces no VM. Delete this pod \
                    to have the machine replaced";
                Remedy::None(Explanation::new(Reason::DaemonSetDoesNotFit, advice))
            } else {
                Remedy::Replace
            }
        } else {
            let message = format!(
                "It lacks {}. Too few of its pods can move, and its pool cannot launch a large enough node",
                crowded.shortage
            );
            Remedy::None(Explanation::new(Reason::DaemonSetDoesNotFit, message))
        };
        findings.push(Finding { crowded, machine, remedy });
    }
    findings
}

/// Returns why the Node's pods are not to be touched, if they are not.
fn obstacle(machine: &FleetMachine, node: &Node) -> Option<Explanation> {
    let is_in_service = machine.observed().progress.stage == Stage::Running && !node.settings.unschedulable;
    if !is_in_service || !emptying::is_possible(&**machine, node) {
        return Some(Explanation::new(Reason::Waiting, "It is cordoned or not in service, or its drain has a hook"));
    }
    let blockers = machine.api.occupancy(&**machine)?.blockers_among(&[], Removal::Maintenance);
    blockers.first().map(|blocker| Explanation::new(blocker.reason(), blocker.advice()))
}

/// Room would not help a pod whose host port is taken, and the pod that has the port would meet it on any other Node.
fn port_conflict(target: &Target, crowded: &Crowded) -> Option<Explanation> {
    let wanted = crowded.pods.iter().flat_map(|pod| &pod.needs.ports).collect_vec();
    let has_one = |pod: &Arc<Pod>| pod.needs.ports.iter().any(|port| wanted.iter().any(|own| own.conflicts_with(port)));
    let mut running =
        target.pods_on(&crowded.node).into_iter().filter(|pod| !pod.is_finished() && pod.ends_at.is_none());
    let holder = running.find(has_one)?;
    Some(Explanation::new(Reason::DaemonSetDoesNotFit, format!("Pod {} has its host port", holder.id.key)))
}

/// Whether the plan for a new node of the machine's kind would count these DaemonSets. If it would not, as when they
/// select a label that an agent adds later, each new node would be as crowded.
fn is_foreseen(scheduling: &Scheduling, machine: &FleetMachine, crowded: &Crowded) -> bool {
    let promised = machine.provisioned().and_then(|own| own.node_spec().ok()).map(|spec| spec.labels);
    let sets = scheduling.inputs.daemon_sets.all();
    crowded.pods.iter().all(|pod| {
        let set = sets.iter().find(|set| pod.controller.as_deref().is_some_and(|uid| **uid == *set.id.uid));
        let needs = set.and_then(|set| set.needs.as_ref());
        needs.is_some_and(|needs| promised.as_ref().is_none_or(|labels| needs.selects(labels)))
    })
}

/// A machine that is newer than the DaemonSets was planned with them, so its replacement would be no better.
fn would_replacement_help(
    scheduling: &Scheduling,
    ready: &ReadyProvisioner,
    machine: &FleetMachine,
    crowded: &Crowded,
) -> bool {
    let edited = scheduling.inputs.daemon_sets.all().iter().map(|set| set.edited).max().unwrap_or_default();
    let pods = scheduling.target.workload_of(&crowded.node);
    // A static pool has one machine in place of one, and any other pool as many as the pods need.
    let mut requests = Resources::default();
    for pod in &pods {
        if ready.spec.replicas.is_some() {
            requests.add(&pod.needs.requests);
        } else {
            requests.raise_to(&pod.needs.requests);
        }
    }
    machine.created <= after(edited, MAX_CLOCK_SKEW)
        && is_foreseen(scheduling, machine, crowded)
        && static_launcher(ready, &scheduling.daemon_templates()).with_room_for(&requests).launch().is_some()
}

/// Whether the pods may have been pending under a release that replaced no machine for that.
fn may_be_due_to_upgrade(machine: &FleetMachine, crowded: &Crowded, started: Timestamp) -> bool {
    const FIRST_FORMAT: u32 = 5;
    machine.state().launch.as_ref().is_none_or(|launch| launch.format < FIRST_FORMAT)
        && crowded.pods.iter().all(|pod| pod.created < started)
}

/// On how many more Nodes the budgets allow pods to be moved.
struct Turns {
    provisioners: Vec<usize>,
    groups: usize,
    cluster: usize,
}

impl Turns {
    fn observe(fleet: &Fleet, scheduling: &Scheduling, pools: &Pools, now: Timestamp) -> Self {
        let allowance = allowance(fleet, scheduling, &pools.provisioners, now);
        let nodes = pools.groups.iter().flat_map(NodeGroup::nodes);
        let draining = nodes.filter(|(own, _, node)| emptying::since(&*own.machine, node).is_some()).count();
        let max_drains = fleet.autoscaler.as_ref().map_or(0, |autoscaler| autoscaler.settings.down.max_drains);
        Self {
            provisioners: allowance.pools.iter().map(|pool| pool.get(DisruptionReason::Drifted)).collect(),
            groups: (max_drains as usize).saturating_sub(draining),
            cluster: allowance.fleet,
        }
    }

    /// The `pool` is the index of a Provisioner, or `None` for any node group.
    fn left(&mut self, pool: Option<usize>) -> &mut usize {
        pool.map_or(&mut self.groups, |pool| &mut self.provisioners[pool])
    }

    /// Counts one more Node, unless the budgets allow none.
    fn take(&mut self, pool: Option<usize>) -> bool {
        let is_allowed = *self.left(pool) > 0 && self.cluster > 0;
        if is_allowed {
            *self.left(pool) -= 1;
            self.cluster -= 1;
        }
        is_allowed
    }
}
