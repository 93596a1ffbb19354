//! The node groups as they stand, which each of the loops begins by reading.

use std::collections::HashMap;
use std::sync::Arc;

use engine::autoscale::group::{self, Member, Resize};
use engine::autoscale::health::{Counts, NodeFacts, NodeState};
use engine::autoscale::up::Totals;
use engine::autoscale::{Backoff, Rules, ScalingHistory, pods};
use engine::count;
use engine::lifecycle::NodeView;
use engine::schedule::Readiness;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::{self as api, Sizes, names};
use machinist::api::cluster_api::names::{MAX_SIZE, MIN_SIZE};
use machinist::api::crds::Api;
use machinist::cluster::kinds::Node;
use machinist::cluster::{Error, Key};
use serde_json::json;

use super::Autoscaler;
use super::scalable::{Annotations, Deployment, Machine, Scalable};
use crate::controllers::scheduling::Host;

/// By the deployments' uids. Losing it starts a wait anew, or costs one more try.
#[derive(Default)]
pub struct Memory {
    short_since: HashMap<Arc<str>, Timestamp>,
    /// Those that could not be stored.
    pub backoffs: HashMap<Arc<str>, Backoff>,
    /// Until when a group is not written to, since the last write failed.
    pub unwritable: HashMap<Arc<str>, Timestamp>,
}

pub struct Group {
    pub name: String,
    pub deployment: Deployment,
    pub api: Arc<dyn Scalable>,
    pub sizes: Sizes,
    pub target: u32,
    pub rules: Rules,
    pub ledger: ScalingHistory,
    /// One for each of the deployment's machines.
    pub members: Vec<Member>,
    short_since: Option<Timestamp>,
    now: Timestamp,
}

impl Group {
    pub fn view(&self) -> group::Group<'_> {
        let Self { name, target, members, ledger, short_since, now, .. } = self;
        let (min, provision_time) = (self.sizes.min, self.rules.provision_time);
        group::Group {
            name,
            target: *target,
            min,
            members,
            ledger,
            provision_time,
            short_since: *short_since,
            now: *now,
        }
    }

    pub fn uid(&self) -> &Arc<str> {
        &self.deployment.id.uid
    }

    pub fn is_scalable(&self) -> bool {
        self.deployment.replicas.is_ok()
    }

    pub fn nodes(&self) -> impl Iterator<Item = (&Machine, &Member, &Arc<Node>)> + Clone {
        let machines = self.deployment.machines.iter().zip(&self.members);
        machines.filter_map(|(machine, member)| Some((machine, member, machine.node.as_ref()?)))
    }

    /// Those of its machines that are on their way out.
    pub fn emptying(&self) -> impl Iterator<Item = Host> {
        self.nodes().filter(|(machine, ..)| machine.going).map(|(_, _, node)| {
            let mut host = Host::new(Some(node.clone()), "");
            (host.readiness, host.emptying) = (Readiness::Closed, true);
            host
        })
    }

    pub async fn resize(&self, resize: &Resize) -> Result<(), Error> {
        let mut patch = json!({"metadata": {"annotations": {names::LEDGER: json!(resize.ledger).to_string()}}});
        if resize.target != self.target {
            patch["spec"] = json!({"replicas": resize.target});
        }
        let dismissed = resize.dismissed.iter().map(|&index| &self.deployment.machines[index].key).collect_vec();
        self.api.resize(&self.deployment, patch, &dismissed).await
    }
}

/// Something that the user has to mend.
#[derive(Clone, Debug, PartialEq)]
pub struct Complaint {
    pub about: Option<k8s_openapi::api::core::v1::ObjectReference>,
    pub reason: &'static str,
    pub message: String,
}

impl Complaint {
    pub fn of(deployment: &Deployment, reason: &'static str, problem: impl std::fmt::Display) -> Self {
        let message = format!("MachineDeployment {}: {problem}", deployment.id.key);
        Self { about: Some(deployment.reference.clone()), reason, message }
    }
}

pub struct Fleet {
    /// In the order of their names.
    pub groups: Vec<Group>,
    pub complaints: Vec<Complaint>,
    /// Of every Node, and of the groups' machines that have none.
    pub counts: Counts,
    /// Of the Nodes that stay.
    pub totals: Totals,
    pub now: Timestamp,
}

impl Autoscaler {
    pub(super) fn fleet(&self) -> Fleet {
        let (now, mut complaints) = (Timestamp::now(), Vec::new());
        let mut groups = self.discover(&mut complaints, now);
        let mut memory = self.groups.lock();
        let before = std::mem::take(&mut memory.short_since);
        memory.backoffs.retain(|_, backoff| now < backoff.until());
        memory.unwritable.retain(|_, until| now < *until);
        for group in &mut groups {
            if memory.unwritable.contains_key(group.uid()) {
                group.deployment.replicas = Err("the last write to it failed".into());
            }
            if count(group.members.iter().filter(|member| !member.going)) < group.target {
                let since = *group.short_since.insert(before.get(group.uid()).copied().unwrap_or(now));
                memory.short_since.insert(group.uid().clone(), since);
            }
            group.ledger.backoff = memory.backoffs.get(group.uid()).cloned().or(group.ledger.backoff.take());
        }
        let (mut counts, mut totals) = (Counts::default(), Totals::default());
        memory.unwritable.values().for_each(|&until| counts.expect_change(until));
        drop(memory);

        let states = groups
            .iter()
            .flat_map(Group::nodes)
            .map(|(machine, member, node)| (node.name(), (member.node, machine.going)));
        let states: HashMap<_, _> = states.collect();
        for node in self.scheduling.target.nodes.all() {
            let (state, going) = states.get(node.name()).copied().unwrap_or_default();
            counts.add(state.unwrap_or_else(|| self.state(&node, false, &self.settings.rules, now)));
            totals.add(&node.capacity, (!going).into());
        }
        for own in groups.iter().map(|group| group.view().counts()) {
            counts.unregistered += own.unregistered;
            counts.long_unregistered += own.long_unregistered;
            own.changes_at.inspect(|&moment| counts.expect_change(moment));
        }
        Fleet { groups, complaints, counts, totals, now }
    }

    fn named(&self, key: &Key) -> Option<Sizes> {
        self.settings.named.iter().rfind(|(name, _)| name == key).map(|(_, sizes)| *sizes)
    }

    pub(super) fn may_be_group(&self, key: &Key, annotations: &Annotations) -> bool {
        self.named(key).is_some() || [MIN_SIZE, MAX_SIZE].iter().any(|size| annotations.contains_key(*size))
    }

    fn discover(&self, complaints: &mut Vec<Complaint>, now: Timestamp) -> Vec<Group> {
        let wanted = |key: &Key, annotations: &Annotations| self.may_be_group(key, annotations);
        let of_api = |api: &Arc<dyn Scalable>| {
            api.deployments(&self.scheduling, &wanted)
                .into_iter()
                .map(|deployment| (api.clone(), deployment))
                .collect_vec()
        };
        let found = self.apis.iter().flat_map(of_api).collect_vec();
        let by_key = found.iter().counts_by(|(_, deployment)| deployment.id.key.clone());
        let gardeners = found.iter().filter(|(_, deployment)| deployment.api == Api::Gardener);
        let by_name = gardeners.counts_by(|(_, deployment)| deployment.id.key.name.clone());
        for (key, _) in &self.settings.named {
            let problem = match by_key.get(key) {
                None => "no such MachineDeployment is served, or its Nodes join another cluster",
                Some(1) => continue,
                Some(_) => "two APIs have a MachineDeployment of that name; annotate the one that you mean",
            };
            let message = format!("--nodes {}.{}: {problem}", key.namespace, key.name);
            complaints.push(Complaint { about: None, reason: "InvalidNodeGroup", message });
        }

        let mut groups = Vec::new();
        for (api, deployment) in found {
            let key = &deployment.id.key;
            let sizes = match self.named(key).filter(|_| by_key[key] == 1) {
                Some(sizes) => Ok(Some(sizes).filter(|sizes| sizes.max > 0)),
                None => Sizes::annotated(&deployment.annotations),
            };
            let name = match deployment.api {
                Api::Gardener if by_name[&key.name] == 1 => key.name.to_string(),
                Api::Gardener => format!("{}.{}", key.namespace, key.name),
                _ => format!("MachineDeployment/{key}"),
            };
            match sizes {
                Ok(sizes) => {
                    groups.extend(sizes.map(|sizes| self.group(name, api, deployment, sizes, complaints, now)));
                }
                Err(invalid) => complaints.push(Complaint::of(&deployment, "InvalidAnnotation", invalid)),
            }
        }
        groups.sort_by(|one, other| one.name.cmp(&other.name));
        groups
    }

    fn group(
        &self,
        name: String,
        api: Arc<dyn Scalable>,
        deployment: Deployment,
        sizes: Sizes,
        complaints: &mut Vec<Complaint>,
        now: Timestamp,
    ) -> Group {
        let (rules, problems) = api::overridden(self.settings.rules, &deployment.annotations);
        complaints.extend(problems.iter().map(|invalid| Complaint::of(&deployment, "InvalidAnnotation", invalid)));
        let member = |machine: &Machine| Member {
            created: machine.created,
            going: machine.going,
            set_up: machine.set_up,
            node: machine.node.as_ref().map(|node| self.state(node, machine.going, &rules, now)),
            fault: machine.fault.clone(),
            held: machine.held,
        };
        let members = deployment.machines.iter().map(member).collect_vec();
        let ledger = deployment.annotations.get(names::LEDGER).and_then(|text| serde_json::from_str(text).ok());
        let target =
            deployment.replicas.clone().unwrap_or_else(|_| count(members.iter().filter(|member| !member.going)));
        Group {
            name,
            deployment,
            api,
            sizes,
            target,
            rules,
            ledger: ledger.unwrap_or_default(),
            members,
            short_since: None,
            now,
        }
    }

    fn state(&self, node: &Node, going: bool, rules: &Rules, now: Timestamp) -> NodeState {
        // Their taints only follow these conditions.
        let ails = ["DiskPressure", "NetworkUnavailable"].iter().any(|condition| node.is(condition));
        let has_accelerator = names::ACCELERATOR_LABELS.iter().any(|label| node.has_label(label));
        let facts = NodeFacts {
            going: going || node.has_taint(names::TO_BE_DELETED),
            usable: matches!(node.view(), NodeView::Usable { .. })
                && !ails
                && !node.settings.taints.iter().any(|taint| self.is_startup_taint(&taint.key)),
            lacks_resource: has_accelerator && pods::gpu(&node.allocatable).is_none(),
            created: node.created,
        };
        facts.state(rules.startup_time, now)
    }

    pub(super) fn is_startup_taint(&self, key: &str) -> bool {
        names::STARTUP_TAINTS.iter().any(|prefix| key.starts_with(prefix))
            || self.settings.startup_taints.iter().any(|given| given == key)
    }

    /// Provisioners' machines, and those of ours that are being emptied.
    pub(super) fn hosts(&self, fleet: &Fleet) -> Vec<Host> {
        let provisioned = self.karpenter.iter().flat_map(|karpenter| karpenter.hosts());
        provisioned.chain(fleet.groups.iter().flat_map(Group::emptying)).collect()
    }
}
