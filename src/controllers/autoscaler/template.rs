//! What a group's next Node will be like.

use std::sync::Arc;

use jiff::Timestamp;

use super::Autoscaler;
use super::groups::{Complaint, Group};
use crate::api::autoscaler::{Promise, names};
use crate::api::karpenter::names::CAPACITY_TYPE;
use crate::api::karpenter::resources;
use crate::api::labels::{ARCHITECTURE, INSTANCE_TYPE, Labels, OS, REGION, UNINITIALIZED, ZONE};
use crate::api::{cluster_api, gardener};
use crate::cloud::protocol::ON_DEMAND;
use crate::cluster::Lookup;
use crate::cluster::kinds::{Node, is_measured};
use crate::controllers::scheduling::catalogue::{Catalogue, Lack, USUAL_PODS};
use crate::engine::autoscale::health::NodeState;
use crate::engine::autoscale::pods::Owner;
use crate::engine::lifecycle::node::Taint;
use crate::engine::schedule::resources::{CPU, MEMORY, PODS};
use crate::engine::schedule::selection::HOSTNAME;
use crate::engine::schedule::{InstanceType, Offering, Pool, Resources, Shared};
use crate::engine::time::after;

/// A new Node will not keep these.
const PASSING_TAINTS: [&str; 7] = [
    names::CANDIDATE,
    names::TO_BE_DELETED,
    UNINITIALIZED,
    gardener::names::CRITICAL_COMPONENTS_NOT_READY,
    gardener::names::PREFER_NO_SCHEDULE,
    cluster_api::names::UNINITIALIZED,
    cluster_api::names::OUTDATED,
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Template {
    pub node: Promise,
    pub allocatable: Resources,
}

impl Template {
    fn lay(&mut self, promise: Promise) {
        promise.capacity.iter().for_each(|(name, amount)| self.allocatable.set(name, amount));
        self.node.extend(promise);
    }

    fn is_whole(&self) -> bool {
        [CPU, MEMORY].iter().all(|name| self.node.capacity.get(name) > 0)
    }

    pub fn pool(&self) -> Pool {
        let Promise { capacity, labels, taints } = self.node.clone();
        let offerings = vec![Offering { labels: Shared::default(), price: 1, available: true }];
        let kind =
            InstanceType { name: String::new(), labels, capacity, allocatable: self.allocatable.clone(), offerings };
        Pool { taints, types: vec![kind], ..Pool::default() }
    }
}

/// What a Node was like, for when the group has none again. It holds while its set and its description do.
pub struct Seen {
    set: Option<Arc<str>>,
    described: Template,
    /// It is part of that, and is not asked for again while the group has a Node.
    provided: Promise,
    template: Template,
}

#[derive(Default)]
pub struct Prospect {
    pub template: Option<Template>,
    described: Template,
    pub price: Option<u64>,
    /// Its driver is yet to answer for the first time, and is worth waiting for until then.
    pub fetching: Option<Timestamp>,
    /// Its class makes no VM now.
    pub is_broken: bool,
    pub complaint: Option<Complaint>,
}

impl Prospect {
    /// A Node is Ready before its device plugins are.
    pub fn awaits_devices(&self, group: &Group, node: &Node, now: Timestamp) -> bool {
        let lacks = |(name, amount)| !is_measured(name) && amount > 0 && node.allocatable.get(name) == 0;
        now < after(node.created, group.rules.provision_time) && self.described.node.capacity.iter().any(lacks)
    }

    fn offer(&mut self, catalogue: &Catalogue, zone: Option<&String>) {
        let Some(kind) = catalogue.types.iter().find(|kind| kind.name == catalogue.default_type) else { return };
        let zone = zone.or(Some(&catalogue.default_zone)).filter(|zone| !zone.is_empty());
        let is_there = |offering: &&Offering| zone.is_none() || offering.labels.get(ZONE) == zone;
        let is_usual = |offering: &&Offering| offering.labels.get(CAPACITY_TYPE).is_some_and(|kind| kind == ON_DEMAND);
        self.price = kind.offerings.iter().filter(is_there).min_by_key(|each| !is_usual(each)).map(|each| each.price);
        let mut labels = kind.labels.clone();
        labels.extend(zone.map(|zone| (ZONE.into(), zone.clone())));
        self.described.lay(Promise { capacity: kind.capacity.clone(), labels, taints: Vec::new() });
        self.described.allocatable.clone_from(&kind.allocatable);
    }
}

impl Autoscaler {
    /// Each source is laid over the one before: the driver, the class, the deployment, its annotations, a real Node.
    pub(super) fn prospect(
        &self,
        group: &Group,
        provided: Option<Promise>,
        seen: &mut Option<Seen>,
        now: Timestamp,
    ) -> Prospect {
        let (deployment, mut prospect) = (&group.deployment, Prospect::default());
        let labels =
            Labels::from([(ARCHITECTURE, "amd64"), (OS, "linux")].map(|(key, value)| (key.into(), value.into())));
        prospect.described.lay(Promise {
            capacity: [(PODS, USUAL_PODS)].into_iter().collect(),
            labels,
            taints: Vec::new(),
        });
        if let Some(class) = &deployment.sketch.class {
            match self.scheduling.catalogues.of_working(class) {
                Ok(Ok(catalogue)) => prospect.offer(&catalogue, deployment.sketch.promise.labels.get(ZONE)),
                Ok(Err(_)) => {}
                Err(Lack::Fetching(until)) => prospect.fetching = Some(until),
                Err(Lack::Trouble(trouble)) => {
                    prospect.is_broken = true;
                    prospect.complaint = Some(Complaint::of(deployment, trouble.cause.reason(), trouble));
                }
            }
            let class = self.context.classes.cache.get(class);
            let promised = class.as_ref().and_then(|class| class.spec.as_ref().ok()?.node_template.as_ref());
            prospect.described.lay(promised.map(of_class).unwrap_or_default());
        }
        let provided = provided.or(seen.as_ref().map(|seen| seen.provided.clone())).unwrap_or_default();
        prospect.described.lay(provided.clone());
        prospect.described.lay(deployment.sketch.promise.clone());
        let annotated = Promise::annotated(&deployment.annotations).map(|promise| prospect.described.lay(promise));
        prospect.described.node.taints.retain(|taint| !self.is_passing(taint));

        let (set, described) = (deployment.newest_set.clone(), prospect.described.clone());
        // A class that cannot be asked about says nothing new.
        seen.take_if(|seen| seen.set != set || (seen.described != described && !prospect.is_broken));
        if let Some(template) = self.sample(group, &prospect, now) {
            *seen = Some(Seen { set, described: described.clone(), provided, template });
        }
        let usable = Some(described).filter(|described| annotated.is_ok() && described.is_whole());
        prospect.template = seen.as_ref().map(|seen| seen.template.clone()).or(usable);
        if let Err(invalid) = annotated {
            prospect.complaint = Some(Complaint::of(deployment, "InvalidAnnotation", invalid));
        } else if prospect.template.is_none() && prospect.fetching.is_none() && prospect.complaint.is_none() {
            let problem =
                format!("nothing says what its Nodes have: annotate it with {}cpu and /memory", names::CAPACITY);
            prospect.complaint = Some(Complaint::of(deployment, "NoNodeTemplate", problem));
        }
        prospect
    }

    /// From the newest Node that is like the next. A taint counts only if all such Nodes have it.
    fn sample(&self, group: &Group, prospect: &Prospect, now: Timestamp) -> Option<Template> {
        // An edit of a class replaces no machine.
        let agrees = |node: &Node, key| {
            node.label(key)
                .zip(prospect.described.node.labels.get(key))
                .is_none_or(|(real, described)| real == described)
        };
        let alike = group.nodes().filter(|(machine, member, node)| {
            member.has_joined()
                && member.node == Some(NodeState::Ready)
                && !machine.outdated
                && agrees(node, INSTANCE_TYPE)
                && !prospect.awaits_devices(group, node, now)
        });
        let (_, _, node) =
            alike.clone().filter(|(.., node)| node.capacity.get(PODS) > 0).max_by_key(|(.., node)| node.created)?;
        let (mut labels, mut taints) = (node.settings.labels.clone(), node.settings.taints.clone());
        labels.retain(|key, _| key != HOSTNAME && key != gardener::names::MACHINE_NAME);
        taints.retain(|taint| {
            !self.is_passing(taint) && alike.clone().all(|(.., other)| other.settings.taints.contains(taint))
        });
        let mut allocatable = Resources::clone(&node.allocatable);
        let pods = self.scheduling.target.pods.find(&Lookup::OnNode(node.id.key.name.clone()));
        let statics = pods.iter().filter(|pod| pod.mobility.owner == Owner::Kubelet);
        statics.for_each(|pod| allocatable.spend(&pod.needs.requests, 1));
        Some(Template { node: Promise { capacity: Resources::clone(&node.capacity), labels, taints }, allocatable })
    }

    fn is_passing(&self, Taint { key, .. }: &Taint) -> bool {
        PASSING_TAINTS.contains(&key.as_str())
            || ["node.kubernetes.io/", names::STATUS_TAINTS].iter().any(|prefix| key.starts_with(prefix))
            || self.settings.status_taints.contains(key)
            || self.is_startup_taint(key)
    }
}

fn of_class(class: &gardener::ClassNodeTemplate) -> Promise {
    let labels = [
        (INSTANCE_TYPE, Some(&class.instance_type)),
        (REGION, Some(&class.region)),
        (ZONE, Some(&class.zone)),
        (ARCHITECTURE, class.architecture.as_ref()),
    ];
    let given =
        |(key, value): (&str, Option<&String>)| Some((key.into(), value.filter(|text| !text.is_empty())?.clone()));
    Promise {
        capacity: resources(&class.promised()),
        labels: labels.into_iter().filter_map(given).collect(),
        taints: Vec::new(),
    }
}
