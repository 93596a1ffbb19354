//! The node groups at one moment, and the one write that resizes a group.

use std::collections::HashMap;
use std::sync::Arc;

use engine::autoscale::group::{self, Member, Resize};
use engine::autoscale::health::{Counts, NodeFacts, NodeState};
use engine::autoscale::up::Totals;
use engine::autoscale::{Backoff, Rules, ScalingHistory, pods};
use engine::lifecycle::NodeView;
use engine::time::next_minute;
use engine::{Explanation, Reason, count};
use http::StatusCode;
use itertools::Itertools;
use jiff::Timestamp;

use machinist::api::autoscaler::{self as annotations, Sizes, names as upstream};
use machinist::api::{Invalid, names, schedules};
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Meta};
use serde_json::json;

use super::{Autoscaler, AutoscalerSettings, SettingsProblem};
use crate::fleet::deployment::{Deployment, Deployments};
use crate::fleet::machine::Machine;
use crate::fleet::snapshot::Scheduling;
use crate::fleet::{Fleet, ServedApi, Suspension};

/// How often a resize is sent again that met nothing but a newer status.
const MAX_RESIZE_TRIES: usize = 5;

/// What is remembered of the groups, by their deployments' uids. Losing it starts a wait anew, or costs one more try.
#[derive(Default)]
pub struct GroupMemory {
    /// Since when a group has had fewer machines than its target.
    short_since: HashMap<Arc<str>, Timestamp>,
    /// The backoffs that could not be stored on their deployments.
    pub unstored_backoffs: HashMap<Arc<str>, Backoff>,
    /// Until when a group is not written to, since the last write failed.
    pub unwritable_until: HashMap<Arc<str>, Timestamp>,
}

pub struct GroupMachine {
    pub machine: Arc<dyn Machine>,
    pub node: Option<Arc<Node>>,
    /// The machine is not in the deployment's newest set.
    pub is_outdated: bool,
}

pub struct NodeGroup {
    pub name: String,
    pub api: Arc<ServedApi>,
    pub deployment: Arc<dyn Deployment>,
    /// Why the count cannot be changed now, if it cannot.
    pub why_not_scalable: Option<String>,
    pub newest_set: Option<Arc<str>>,
    pub sizes: Sizes,
    pub target: u32,
    pub rules: Rules,
    pub history: ScalingHistory,
    pub machines: Vec<GroupMachine>,
    /// Each of the `machines` as the engine counts it.
    pub members: Vec<Member>,
    short_since: Option<Timestamp>,
    observed_at: Timestamp,
}

impl NodeGroup {
    pub fn view(&self) -> group::Group<'_> {
        group::Group {
            name: &self.name,
            target: self.target,
            min: self.sizes.min,
            members: &self.members,
            history: &self.history,
            provision_time: self.rules.provision_time,
            short_since: self.short_since,
            now: self.observed_at,
        }
    }

    pub fn uid(&self) -> &Arc<str> {
        &self.deployment.id.uid
    }

    pub fn is_scalable(&self) -> bool {
        self.why_not_scalable.is_none()
    }

    /// Returns the machines that have a Node.
    pub fn nodes(&self) -> impl Iterator<Item = (&GroupMachine, &Member, &Arc<Node>)> + Clone {
        let machines = self.machines.iter().zip(&self.members);
        machines.filter_map(|(machine, member)| Some((machine, member, machine.node.as_ref()?)))
    }

    /// Makes the group what it would be after the `resize`, and writes nothing. Only a preview does that.
    pub fn assume(&mut self, resize: Resize) {
        self.target = resize.target;
        self.history = resize.history;
        for index in resize.dismissed {
            self.members[index].going = true;
        }
    }

    /// Changes the count and names the machines that go with it, all in one write, so that a crash cannot part them.
    ///
    /// It fails if the deployment has been edited since it was observed, or if one of those machines has gone anyway.
    pub async fn resize(&self, resize: &Resize, now: Timestamp) -> Result<(), Error> {
        let Some(Deployments { deployments, machines, .. }) = &self.api.deployments else { return Ok(()) };
        let seen = &self.deployment;
        let conflict = |why| Error::conflict(&format!("scale MachineDeployment {}", seen.key()), why);

        let mut patch =
            json!({"metadata": {"annotations": {names::SCALING_HISTORY: json!(resize.history).to_string()}}});
        if resize.target != self.target {
            patch["spec"] = json!({"replicas": resize.target});
        }
        let dismissed = resize.dismissed.iter().map(|&index| &self.machines[index].machine).collect_vec();
        if !dismissed.is_empty() {
            let (annotation, value) =
                seen.dismissal(&dismissed.iter().map(|machine| machine.name()).collect_vec(), now);
            patch["metadata"]["annotations"][annotation] = value.into();
        }
        for machine in dismissed {
            let live = machines.refresh(machine.key()).await?.filter(|live| !live.deleted);
            let live = live.ok_or_else(|| conflict("a machine has gone meanwhile"))?;
            // Upstream's controller reads only this mark, so it has to be there before the count falls.
            if seen.suspension() == Some(Suspension::Upstream) {
                machines.amend(&live, live.dismissal_patch(Some(now))).await?;
            }
        }
        for _ in 0..MAX_RESIZE_TRIES {
            let is_unedited = |latest: &Meta| {
                latest.id.uid == seen.id.uid
                    && latest.generation == seen.generation
                    && latest.annotations == seen.annotations
            };
            let latest = deployments.get(seen.key()).filter(|latest| is_unedited(latest));
            let latest = latest.ok_or_else(|| conflict("it has changed"))?;
            match deployments.patch(&*latest, patch.clone()).await {
                Err(error) if error.has_status(StatusCode::CONFLICT) => {}
                outcome => return outcome.map(drop),
            }
        }
        Err(conflict("it keeps changing"))
    }
}

pub struct NodeGroups {
    /// The groups are in the order of their names.
    pub groups: Vec<NodeGroup>,
    pub problems: Vec<SettingsProblem>,
    /// The counts of every Node, and of the groups' machines that have none.
    pub counts: Counts,
    /// The totals of the Nodes that stay.
    pub totals: Totals,
}

/// Whether a flag or an annotation gives the deployment sizes, valid or not.
pub(super) fn may_be_node_group(settings: &AutoscalerSettings, deployment: &dyn Deployment) -> bool {
    let has_sizes = [names::MIN_SIZE, names::MAX_SIZE].iter().any(|size| deployment.annotation(size).is_some());
    (has_sizes || settings.named_sizes(deployment.key()).is_some())
        && !deployment.suspension().is_some_and(Suspension::is_disowned)
}

impl NodeGroups {
    pub fn observe(fleet: &Fleet, autoscaler: &Autoscaler, now: Timestamp) -> Self {
        let Autoscaler { scheduling, settings, .. } = autoscaler;
        let mut observer = Observer { scheduling, settings, problems: Vec::new(), now };
        let mut groups = observer.find_groups(fleet);
        let mut counts = Counts::default();
        {
            let mut memory = autoscaler.memory.lock();
            memory.recall(&mut groups, now);
            for until in memory.unwritable_until.values() {
                counts.expect_change(*until);
            }
        }

        if groups.iter().any(|group| group.deployment.annotation(names::SIZE_SCHEDULE).is_some()) {
            counts.expect_change(next_minute(now));
        }
        let mut totals = Totals::default();
        let members: HashMap<&str, &Member> =
            groups.iter().flat_map(NodeGroup::nodes).map(|(_, member, node)| (node.name(), member)).collect();
        for node in scheduling.target.nodes.all() {
            let member = members.get(node.name());
            let state = member.and_then(|member| member.node);
            counts.add(state.unwrap_or_else(|| observer.node_state(&node, false, &settings.rules)));
            if member.is_none_or(|member| !member.going) {
                totals.add(&node.capacity, 1);
            }
        }
        for own in groups.iter().map(|group| group.view().counts()) {
            counts.unregistered += own.unregistered;
            counts.long_unregistered += own.long_unregistered;
            if let Some(moment) = own.changes_at {
                counts.expect_change(moment);
            }
        }
        Self { groups, problems: observer.problems, counts, totals }
    }

    /// Whether the deployment with this uid is one of the groups.
    pub fn contains(&self, deployment: Option<&Arc<str>>) -> bool {
        deployment.is_some_and(|uid| self.groups.iter().any(|group| group.uid() == uid))
    }
}

impl GroupMemory {
    /// Adds to the `groups` what is remembered of them, and forgets what has run out.
    fn recall(&mut self, groups: &mut [NodeGroup], now: Timestamp) {
        let was_short = std::mem::take(&mut self.short_since);
        self.unstored_backoffs.retain(|_, backoff| now < backoff.until());
        self.unwritable_until.retain(|_, until| now < *until);
        for group in groups {
            if self.unwritable_until.contains_key(group.uid()) {
                group.why_not_scalable = Some("the last write to it failed".into());
            }
            if staying(&group.members) < group.target {
                let since = was_short.get(group.uid()).copied().unwrap_or(now);
                group.short_since = Some(since);
                self.short_since.insert(group.uid().clone(), since);
            }
            if let Some(backoff) = self.unstored_backoffs.get(group.uid()) {
                group.history.backoff = Some(backoff.clone());
            }
        }
    }
}

fn staying(members: &[Member]) -> u32 {
    count(members.iter().filter(|member| !member.going))
}

struct Observer<'a> {
    scheduling: &'a Scheduling,
    settings: &'a AutoscalerSettings,
    problems: Vec<SettingsProblem>,
    now: Timestamp,
}

impl Observer<'_> {
    fn find_groups(&mut self, fleet: &Fleet) -> Vec<NodeGroup> {
        let mut found = Vec::new();
        for api in &fleet.apis {
            let Some(caches) = &api.deployments else { continue };
            let mut deployments = caches.deployments.all();
            deployments.retain(|deployment| {
                may_be_node_group(self.settings, &**deployment) && self.scheduling.is_joined_by(&**deployment)
            });
            found.extend(deployments.into_iter().map(|deployment| (api, caches, deployment)));
        }
        let by_key = found.iter().counts_by(|(.., deployment)| deployment.key().clone());
        let plainly_named = found.iter().filter(|(.., deployment)| deployment.node_group_name().is_none());
        let by_name = plainly_named.counts_by(|(.., deployment)| deployment.key().name.clone());

        for (key, _) in &self.settings.named {
            let problem = match by_key.get(key) {
                None => "no such MachineDeployment is served, or its Nodes join another cluster",
                Some(1) => continue,
                Some(_) => "two APIs have a MachineDeployment of that name; annotate the one that you mean",
            };
            let message = format!("--nodes {}.{}: {problem}", key.namespace, key.name);
            self.problems
                .push(SettingsProblem { object: None, why: Explanation::new(Reason::InvalidNodeGroup, message) });
        }

        let mut groups = Vec::new();
        for (api, caches, deployment) in found {
            let key = deployment.key();
            let sizes = match self.settings.named_sizes(key) {
                Some(sizes) if by_key[key] == 1 => Ok(Some(sizes).filter(|sizes| sizes.max > 0)),
                _ => Sizes::annotated(&deployment.annotations),
            };
            let name = match deployment.node_group_name() {
                Some(name) => name,
                None if by_name[&key.name] == 1 => key.name.to_string(),
                None => format!("{}.{}", key.namespace, key.name),
            };
            match sizes {
                Ok(Some(sizes)) => groups.push(self.group(name, api, caches, deployment, sizes)),
                Ok(None) if deployment.annotation(names::SIZE_SCHEDULE).is_some() => {
                    let idle = Invalid::annotation(
                        names::SIZE_SCHEDULE,
                        "it has no effect without a minimum and a maximum size",
                    );
                    self.problems.push(SettingsProblem::of_deployment(&deployment, Reason::InvalidAnnotation, idle));
                }
                Ok(None) => {}
                Err(invalid) => {
                    self.problems.push(SettingsProblem::of_deployment(&deployment, Reason::InvalidAnnotation, invalid));
                }
            }
        }
        groups.sort_by(|one, other| one.name.cmp(&other.name));
        groups
    }

    fn group(
        &mut self,
        name: String,
        api: &Arc<ServedApi>,
        caches: &Deployments,
        deployment: Arc<dyn Deployment>,
        sizes: Sizes,
    ) -> NodeGroup {
        let sizes = self.scheduled(&*deployment, sizes);
        let (rules, invalid) = annotations::overridden(self.settings.rules, &deployment.annotations);
        for invalid in invalid.iter().chain(deployment.state().unreadable.iter().map(|record| &record.error)) {
            self.problems.push(SettingsProblem::of_deployment(&deployment, Reason::InvalidAnnotation, invalid));
        }

        let newest_set = caches.newest_set(&deployment).map(|set| set.id.uid.clone());
        let dismissed = deployment.dismissed();
        let mut machines = Vec::new();
        let mut members = Vec::new();
        for machine in caches.machines_of(&deployment) {
            let observed = machine.observed();
            let node = self.scheduling.target.nodes.of_vm(observed.provider_id, observed.node_name);
            let going = machine.deleted || dismissed.contains(&machine.name());
            members.push(Member {
                created: machine.created,
                going,
                set_up: !observed.progress.stage.needs_token(),
                node: node.as_ref().map(|node| self.node_state(node, going, &rules)),
                error: deployment.scale_up_error(&*machine),
                held: observed.hold.is_some(),
            });
            let is_outdated = machine.controller().map(|set| &*set.uid) != newest_set.as_deref();
            machines.push(GroupMachine { machine, node, is_outdated });
        }

        let replicas = match (deployment.invalid(), deployment.why_not_scalable()) {
            _ if deployment.deleted => Err("it is being deleted".into()),
            (Some(invalid), _) => Err(invalid.to_string()),
            (None, Some(why)) => Err(why.into()),
            (None, None) => deployment.replicas().ok_or_else(|| "its replicas are yet to be filled in".to_owned()),
        };
        NodeGroup {
            name,
            api: api.clone(),
            target: replicas.clone().unwrap_or_else(|_| staying(&members)),
            why_not_scalable: replicas.err(),
            history: deployment.state().scaling_history.as_deref().cloned().unwrap_or_default(),
            deployment,
            newest_set,
            sizes,
            rules,
            machines,
            members,
            short_since: None,
            observed_at: self.now,
        }
    }

    /// Returns the `sizes` with the minimum that the group's schedule gives it now.
    fn scheduled(&mut self, deployment: &dyn Deployment, sizes: Sizes) -> Sizes {
        let min = match schedules::of_pool(&deployment.annotations) {
            Ok(timetable) => timetable.map_or(sizes.min, |timetable| timetable.count(sizes.min, self.now)),
            // The schedule may be calling for all of the group's machines.
            Err(invalid) => {
                self.problems.push(SettingsProblem::of_deployment(deployment, Reason::InvalidAnnotation, invalid));
                deployment.replicas().unwrap_or(0).max(sizes.min)
            }
        };
        Sizes { min: min.min(sizes.max), ..sizes }
    }

    fn node_state(&self, node: &Node, going: bool, rules: &Rules) -> NodeState {
        // The taints for these conditions only follow them, so the conditions themselves are read.
        let is_impaired = ["DiskPressure", "NetworkUnavailable"].iter().any(|condition| node.is(condition));
        let has_startup_taint = node.settings.taints.iter().any(|taint| self.settings.is_startup_taint(taint));
        let has_accelerator = upstream::ACCELERATOR_LABELS.iter().any(|label| node.has_label(label));
        let facts = NodeFacts {
            going: going || node.has_taint(upstream::TO_BE_DELETED),
            usable: matches!(node.view(), NodeView::Usable { .. }) && !is_impaired && !has_startup_taint,
            lacks_resource: has_accelerator && pods::gpu(&node.allocatable).is_none(),
            created: node.created,
        };
        facts.state(rules.startup_time, self.now)
    }
}
