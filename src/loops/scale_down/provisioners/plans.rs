//! The plans of the running commands: keeping each from one snapshot to the next, and steering successors by them.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use engine::disrupt::DisruptionReason;
use engine::schedule::{Destination, Evacuation, Launch, Place, Placement, Plan, Problem, Simulator};
use itertools::Itertools;
use jiff::Timestamp;
use machinist::cluster::kinds::Pod;

use super::Disruption;
use super::commands::RunningCommand;
use super::static_replacements::StaticReplacements;
use crate::fleet::buffers::Placeholder;
use crate::fleet::pacer::Steering;
use crate::fleet::pool::{OfferingId, Provisioners};
use crate::fleet::snapshot::{Departure, Host, Scope, Snapshot};
use crate::fleet::{FleetMachine, Target, successors};
use machinist::api::state::DeletedBy;

/// A plan that goes by names and uids, since indexes hold for one snapshot only.
#[derive(Clone, Default)]
pub struct RememberedPlan {
    /// Each pod's uid, with the name of its host.
    targets: Vec<(Arc<str>, Arc<str>)>,
    /// The same for the placeholders, which no taint has to steer.
    placeholders: Vec<(Arc<str>, Arc<str>)>,
    launches: Vec<RememberedLaunch>,
}

#[derive(Clone)]
struct RememberedLaunch {
    /// The uid of the Provisioner.
    provisioner: Arc<str>,
    offering: OfferingId,
    launch: Launch,
    pods: Vec<Arc<str>>,
}

impl RememberedPlan {
    pub fn of(plan: &Plan, snapshot: &Snapshot, provisioners: &Provisioners) -> Self {
        let uid = |pod: usize| snapshot.pods[pod].id.uid.clone();
        let targets = |of_placeholders: bool| {
            let own =
                plan.placements.iter().filter(|(pod, _)| snapshot.pods[*pod].needs.is_placeholder == of_placeholders);
            let target = |&(pod, destination): &(usize, Destination)| match destination {
                Destination::Node(host) => Some((uid(pod), snapshot.hosts[host].name().into())),
                Destination::Launch(_) => None,
            };
            own.filter_map(target).collect()
        };
        let launches = plan.launches.iter().map(|launch| {
            let ready = &provisioners.ready[launch.pool];
            RememberedLaunch {
                provisioner: ready.provisioner.id.uid.clone(),
                offering: ready.resolved.offering(launch.instance_type, launch.offering),
                launch: launch.clone(),
                pods: launch.pods.iter().copied().map(uid).collect(),
            }
        });
        Self { targets: targets(false), placeholders: targets(true), launches: launches.collect() }
    }

    pub fn target_names(&self) -> impl Iterator<Item = &Arc<str>> {
        self.targets.iter().map(|(_, host)| host)
    }
}

impl RememberedLaunch {
    /// Returns the launch by the indexes of these `provisioners`, if they still have its offering.
    fn among(&self, provisioners: &Provisioners) -> Option<Launch> {
        let pool = provisioners.ready.iter().position(|ready| ready.provisioner.id.uid == self.provisioner)?;
        let resolved = &provisioners.ready[pool].resolved;
        let types = &resolved.pool.types;
        let instance_type = types.iter().position(|each| each.name == self.offering.instance_type)?;
        let is_same = |offering: &usize| resolved.offering(instance_type, *offering) == self.offering;
        let offering = (0..types[instance_type].offerings.len()).find(is_same)?;
        Some(Launch { pool, instance_type, offering, pods: Vec::new(), ..self.launch.clone() })
    }
}

/// Whether the pods of a running command still have a place.
pub enum Outlook {
    /// They have, on the plan's nodes and launches. Only a command that is yet to launch has launches.
    Placed(Plan),
    /// They would have, if the command went back to launch more, and it would still pay.
    NeedsMore(Plan),
    /// They have none, since pending pods are about to take their replacement.
    Contested,
    NoPlace,
}

impl Outlook {
    /// Where a limit forbids a launch, the `plan` has none, and puts the pods on nodes that go later.
    fn after_launch(plan: Plan) -> Self {
        if plan.launches.is_empty() { Self::Placed(plan) } else { Self::NeedsMore(plan) }
    }
    fn plan(&self) -> Option<&Plan> {
        match self {
            Self::Placed(plan) | Self::NeedsMore(plan) => Some(plan),
            Self::Contested | Self::NoPlace => None,
        }
    }
}

/// Returns a snapshot in which the pods of every Provisioner's machine may move.
pub fn snapshot(disruption: &Disruption, provisioners: &Provisioners, now: Timestamp) -> Snapshot {
    let scheduling = &disruption.scheduling;
    let scope = Scope::of(&disruption.fleet, &scheduling.target, now);
    let going = scope.hosts.iter().filter(|host| host.departure == Departure::Going);
    let pods_on = |host: &Host| host.node.as_ref().map(|node| scheduling.target.pods_on(node)).unwrap_or_default();
    let forced_out = going.flat_map(|host| pods_on(host).into_iter().filter(|pod| host.is_about_to_force_out(pod)));
    let forced_out: HashSet<Arc<str>> = forced_out.map(|pod| pod.id.uid.clone()).collect();
    let is_our_choice = |host: &&Host| {
        host.machine.as_ref().is_some_and(|(_, machine)| {
            !machine.deleted || machine.state().deleted_by.is_some_and(DeletedBy::is_voluntary)
        })
    };
    let voluntary: HashSet<String> = scope
        .hosts
        .iter()
        .filter(|host| host.departure != Departure::Staying)
        .filter(is_our_choice)
        .map(|host| host.name().into())
        .collect();
    let stays_for_long = |pod: &Pod| {
        let is_voluntary = pod.node.as_deref().is_some_and(|node| voluntary.contains(node));
        let view = if is_voluntary { successors::eviction_view } else { Target::eviction_view };
        view(&scheduling.target, pod).needs_intervention() && !forced_out.contains(&pod.id.uid)
    };
    let evacuates = |host: &Host| match host.departure {
        Departure::Going => true,
        // The nodes of the running commands are emptied one command at a time, each at its own price.
        Departure::Planned | Departure::Surge => !host.is_provisioned(),
        Departure::Staying | Departure::Later => false,
    };
    let mut snapshot = scheduling.snapshot(Scope {
        pools: provisioners.pools(),
        evacuates: &evacuates,
        // A pod that no drain can evict until someone acts must not keep another node for that long.
        serves: &|pod| pod.node.is_none() || !stays_for_long(pod),
        movable: Some(&|_, host| host.is_provisioned()),
        ..scope
    });
    // A placeholder moves like a pod, so that its machine can be replaced by a cheaper one.
    let hosts = snapshot.hosts_by_uid();
    let place = |Placeholder { pod, host }: &Placeholder| {
        let host =
            host.as_ref().and_then(|uid| hosts.get(uid).copied()).filter(|&host| !evacuates(&snapshot.hosts[host]));
        let on =
            |host: usize| if snapshot.hosts[host].is_provisioned() { Place::Movable(host) } else { Place::Bound(host) };
        (pod.clone(), host.map_or(Place::Wanted, on))
    };
    let placeholders = scheduling.buffers.headroom().placeholders.iter().map(place).collect_vec();
    snapshot.add_placeholders(placeholders.into_iter());
    snapshot
}

/// The cluster as it will be once the running commands have ended.
pub struct Simulation<'a> {
    pub simulator: Simulator<'a>,
    /// One entry for each running command.
    pub outlooks: Vec<Outlook>,
    /// The hosts of all those commands' replacements.
    pub replacements: Vec<usize>,
}

pub struct Planner<'a> {
    disruption: &'a Disruption,
    provisioners: &'a Provisioners,
    snapshot: &'a Snapshot,
    pub replacements: StaticReplacements<'a>,
}

impl<'a> Planner<'a> {
    pub fn new(disruption: &'a Disruption, provisioners: &'a Provisioners, snapshot: &'a Snapshot) -> Self {
        Self {
            disruption,
            provisioners,
            snapshot,
            replacements: StaticReplacements::new(&disruption.scheduling, provisioners),
        }
    }

    /// Lets the running `commands` claim the room for their pods, those that are furthest first.
    ///
    /// A node that a pending pod is placed on cannot go. So such a pod gets a Provisioner's node only if no other has
    /// room, and one of the `candidates` or of the commands' targets last of all.
    pub fn simulate<'p>(
        &self,
        problem: &'p Problem,
        commands: &[RunningCommand],
        candidates: impl IntoIterator<Item = usize>,
    ) -> Simulation<'p> {
        let by_name = self.snapshot.hosts_by_name();
        let by_machine = self.snapshot.provisioned_hosts();
        let hosts_of = |machines: &[FleetMachine]| {
            machines.iter().filter_map(|machine| by_machine.get(&*machine.id.uid).copied()).collect_vec()
        };
        let recall = |command: &RunningCommand| {
            let memory = self.disruption.memory.lock();
            memory.commands.get(&command.record.id).map(|own| (own.plan.clone(), own.is_extended)).unwrap_or_default()
        };
        let remembered = commands.iter().map(recall).collect_vec();
        let replacements = commands.iter().flat_map(|command| hosts_of(&command.replacements)).collect_vec();

        let targets = remembered.iter().flat_map(|(plan, _)| plan.target_names());
        let targets = targets.filter_map(|name| by_name.get(&**name).copied()).chain(replacements.iter().copied());
        let provisioned = self.snapshot.hosts.iter().positions(Host::is_provisioned);
        let mut simulator =
            Simulator::sparing(problem, &targets.chain(candidates).chain(provisioned).unique().collect_vec());
        for &host in &replacements {
            simulator.close(host);
        }
        for host in self.snapshot.going_later() {
            simulator.set_aside(host);
        }

        simulator.expect(commands.len());
        let mut outlooks = commands.iter().map(|_| Outlook::NoPlace).collect_vec();
        let progress =
            |command: &RunningCommand| (!command.record.draining, !command.has_launched(), command.record.since);
        for (index, command) in commands.iter().enumerate().sorted_by_key(|(_, command)| progress(command)) {
            let (plan, is_extended) = &remembered[index];
            let nodes = hosts_of(&command.machines);
            let own_nodes = hosts_of(&command.replacements);
            let pods = nodes.iter().flat_map(|&node| simulator.pods_on(node)).collect_vec();
            let plan = self.restore(plan, &pods, &own_nodes, &by_name);
            let is_yet_to_launch = !command.has_launched() && command.replacements.is_empty();
            let replacement =
                command.machines.first().filter(|_| is_yet_to_launch).and_then(|machine| self.replacements.of(machine));
            let with_launches = Evacuation {
                replacement: replacement.as_ref(),
                max_price: command.left_to_spend(),
                placement: Placement::Planned(&plan),
                own_nodes: &own_nodes,
                is_forced: command.record.reason != DisruptionReason::Underutilized,
                nodes: &nodes,
            };
            let max_price = if command.has_launched() { 0 } else { with_launches.max_price };
            let no_place = if own_nodes.iter().any(|&node| simulator.is_needed(node)) {
                Outlook::Contested
            } else {
                Outlook::NoPlace
            };
            outlooks[index] = match simulator.settle(&Evacuation { max_price, ..with_launches }) {
                Ok(plan) => Outlook::Placed(plan),
                Err(_) if !command.has_launched() => Outlook::NoPlace,
                Err(_) => match simulator.consider(&with_launches) {
                    Ok(plan) if *is_extended && !plan.launches.is_empty() => no_place,
                    _ => simulator.settle(&with_launches).map_or(no_place, Outlook::after_launch),
                },
            };
        }
        Simulation { simulator, outlooks, replacements }
    }

    /// Returns the `remembered` plan for these `pods` by the snapshot's indexes. The `replacements` list their pods
    /// themselves, so that part outlives a restart.
    fn restore(
        &self,
        remembered: &RememberedPlan,
        pods: &[usize],
        replacements: &[usize],
        hosts: &HashMap<&str, usize>,
    ) -> Plan {
        let mut unplaced: HashMap<&str, usize> =
            pods.iter().map(|&pod| (&*self.snapshot.pods[pod].id.uid, pod)).collect();
        let mut plan = Plan::default();
        for (uid, host) in remembered.targets.iter().chain(&remembered.placeholders) {
            if let Some(&host) = hosts.get(&**host) {
                plan.placements.extend(unplaced.remove(&**uid).map(|pod| (pod, Destination::Node(host))));
            }
        }
        for &host in replacements {
            let listed = self.snapshot.hosts[host].planned_pods();
            for &pod in pods.iter().filter(|&&pod| listed.contains(&self.snapshot.pods[pod].tag())) {
                plan.placements.extend(
                    unplaced.remove(&*self.snapshot.pods[pod].id.uid).map(|pod| (pod, Destination::Node(host))),
                );
            }
        }
        for remembered in &remembered.launches {
            let own = remembered.pods.iter().filter_map(|uid| unplaced.remove(&**uid)).collect_vec();
            if let Some(launch) = remembered.among(self.provisioners).filter(|_| !own.is_empty()) {
                plan.placements.extend(own.into_iter().map(|pod| (pod, Destination::Launch(plan.launches.len()))));
                plan.launches.push(launch);
            }
        }
        plan
    }

    /// Returns the `outlooks` of the running `commands` in the form that outlasts the snapshot.
    pub fn update(&self, commands: &[RunningCommand], outlooks: &[Outlook]) -> PlanUpdate {
        let hosts = self.snapshot.hosts.iter().filter(|host| host.node.is_some() && host.is_provisioned());
        let headroom = self.disruption.scheduling.buffers.headroom();
        let holds_headroom = |host: &&Host| host.uid().is_some_and(|uid| headroom.holder_on(uid).is_some());
        let update = |(command, outlook): (&RunningCommand, &Outlook)| CommandUpdate {
            id: command.record.id.clone(),
            plan: outlook.plan().map(|plan| RememberedPlan::of(plan, self.snapshot, self.provisioners)),
            is_stranded: command.record.draining && !matches!(outlook, Outlook::Placed(_)),
        };
        PlanUpdate {
            commands: commands.iter().zip(outlooks).map(update).collect(),
            closable: hosts.clone().map(|host| host.name().into()).collect(),
            with_headroom: hosts.filter(holds_headroom).map(|host| host.name().into()).collect(),
        }
    }
}

/// What a simulation has found for the running commands.
#[derive(Default)]
pub struct PlanUpdate {
    commands: Vec<CommandUpdate>,
    /// The Nodes that may be given a soft taint, which are the Provisioners' own.
    closable: HashSet<Arc<str>>,
    /// Those of them that hold headroom, and so look all the emptier to kube-scheduler.
    with_headroom: Vec<Arc<str>>,
}

struct CommandUpdate {
    id: String,
    plan: Option<RememberedPlan>,
    is_stranded: bool,
}

impl PlanUpdate {
    /// Remembers the plans, and tells the pacing loop where they want their pods.
    pub fn publish(&self, disruption: &Disruption, going_later: HashSet<Arc<str>>, now: Timestamp) {
        let mut memory = disruption.memory.lock();
        let mut steering = Steering { going_later, ..Steering::default() };
        let mut moves_pods = false;
        for CommandUpdate { id, plan, is_stranded } in &self.commands {
            let own = memory.command(id);
            own.stranded_since = is_stranded.then(|| own.stranded_since.unwrap_or(now));
            if let Some(plan) = plan {
                own.plan = plan.clone();
            }
            moves_pods |= !own.plan.targets.is_empty() || !own.plan.launches.is_empty();
            steering.targets.extend(own.plan.targets.iter().cloned());
            disruption.scheduling.buffers.remember_hosts(own.plan.placeholders.iter().cloned());
        }
        if moves_pods {
            let wanted: HashSet<&Arc<str>> = steering.targets.values().chain(&memory.receiving).collect();
            // A single target has no other to take turns with.
            let in_turn = wanted.iter().copied().filter(|_| wanted.len() > 1);
            let held = steering
                .going_later
                .iter()
                .chain(in_turn)
                .chain(&self.with_headroom)
                .filter(|name| self.closable.contains(*name));
            steering.held = held.cloned().collect();
        }
        drop(memory);
        disruption.scheduling.target.pacer.steer(steering);
    }
}
