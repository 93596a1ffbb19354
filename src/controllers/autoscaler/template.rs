//! What a group's next Node will be like.

use std::sync::Arc;
use std::time::Duration;

use engine::autoscale::health::NodeState;
use engine::autoscale::pods::Owner;
use engine::lifecycle::node::Taint;
use engine::schedule::resources::{CPU, MEMORY, PODS};
use engine::schedule::selection::HOSTNAME;
use engine::schedule::{InstanceType, Offering, Pool, Resources, Shared};
use engine::time::after;
use futures::future::join_all;
use jiff::Timestamp;
use machinist::api::autoscaler::{Promise, names};
use machinist::api::karpenter::resources;
use machinist::api::labels::{ARCHITECTURE, INSTANCE_TYPE, Labels, OS, REGION, UNINITIALIZED, ZONE};
use machinist::api::{cluster_api, gardener};
use machinist::cluster::kinds::{Node, is_measured};

use super::Autoscaler;
use super::groups::{Complaint, Fleet, Group};
use super::scalable::Machine;
use crate::controllers::scheduling::catalogue::{Catalogue, Lack, USUAL_PODS};

/// By then a Node has the labels and devices, and has lost the taints, that agents see to.
const SETTLED_AFTER: Duration = Duration::from_secs(60);
/// For a provider's template, which no pod should wait long for.
const PATIENCE: Duration = Duration::from_secs(2);
const ASK_AGAIN: Duration = Duration::from_secs(10);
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

/// What is remembered of a group.
#[derive(Default)]
pub struct Known {
    /// By its provider's template, and when that was last asked for.
    provided: (Promise, Timestamp),
    /// What was said of its next Node, and since when.
    set: Option<Arc<str>>,
    described: Template,
    since: Timestamp,
    /// What such a Node was like. It serves again once the group has none.
    seen: Option<Template>,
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
        now < after(node.created, group.rules.provision_time)
            && self.template.as_ref().unwrap_or(&self.described).node.capacity.iter().any(lacks)
    }

    fn offer(&mut self, catalogue: &Catalogue, zone: Option<&String>) {
        let Some(kind) = catalogue.types.iter().find(|kind| kind.name == catalogue.default_type) else { return };
        let zone = zone.or(Some(&catalogue.default_zone)).filter(|zone| !zone.is_empty());
        self.price = catalogue.price(&kind.name, zone.map_or("", |zone| zone));
        let mut labels = kind.labels.clone();
        labels.extend(zone.map(|zone| (ZONE.into(), zone.clone())));
        self.described.lay(Promise { capacity: kind.capacity.clone(), labels, taints: Vec::new() });
        self.described.allocatable.clone_from(&kind.allocatable);
    }
}

impl Autoscaler {
    pub(super) async fn prospects(&self, fleet: &Fleet) -> Vec<Prospect> {
        let ask = async |group: &Group| {
            let asked = self.growth.lock().known.get(group.uid()).map(|known| known.provided.1);
            // A real Node would be laid over it.
            if asked.is_some_and(|asked| group.view().joined() > 0 || fleet.now < after(asked, ASK_AGAIN)) {
                return;
            }
            let answer = tokio::time::timeout(PATIENCE, group.api.promise(&group.deployment.id.key)).await;
            let mut memory = self.growth.lock();
            let (promise, asked) = &mut memory.known.entry(group.uid().clone()).or_default().provided;
            *asked = fleet.now;
            match answer {
                Ok(Ok(answer)) => *promise = answer,
                Ok(Err(error)) => tracing::warn!("{error}"),
                Err(_) => tracing::warn!(group = group.name, "its provider's template was not read in time"),
            }
        };
        join_all(fleet.groups.iter().map(ask)).await;
        let known = &mut self.growth.lock().known;
        known.retain(|uid, _| fleet.groups.iter().any(|group| group.uid() == uid));
        fleet
            .groups
            .iter()
            .map(|group| self.prospect(group, known.entry(group.uid().clone()).or_default(), fleet.now))
            .collect()
    }

    /// Each source is laid over the one before: the driver, the class, the deployment, its annotations, a real Node.
    fn prospect(&self, group: &Group, known: &mut Known, now: Timestamp) -> Prospect {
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
                    prospect.complaint = Some(Complaint::of(deployment, trouble.reason.as_str(), trouble));
                }
            }
            let class = self.context.classes.cache.get(class);
            let promised = class.as_ref().and_then(|class| class.spec.as_ref().ok()?.node_template.as_ref());
            prospect.described.lay(promised.map(of_class).unwrap_or_default());
        }
        prospect.described.lay(known.provided.0.clone());
        prospect.described.lay(deployment.sketch.promise.clone());
        let annotated = Promise::annotated(&deployment.annotations).map(|promise| prospect.described.lay(promise));
        prospect.described.node.taints.retain(|taint| !self.is_passing(taint));

        // A class that cannot be asked about says nothing new.
        if known.set != deployment.newest_set || (known.described != prospect.described && !prospect.is_broken) {
            (known.set, known.described) = (deployment.newest_set.clone(), prospect.described.clone());
            (known.since, known.seen) = (now, None);
        }
        prospect.template.clone_from(&known.seen);
        known.seen = self.sample(group, &prospect, known.since, now).or(known.seen.take());
        let usable = Some(&prospect.described).filter(|described| annotated.is_ok() && described.is_whole());
        prospect.template = known.seen.as_ref().or(usable).cloned();
        if let Err(invalid) = annotated {
            prospect.complaint = Some(Complaint::of(deployment, "InvalidAnnotation", invalid));
        } else if prospect.template.is_none() && prospect.fetching.is_none() && prospect.complaint.is_none() {
            let problem =
                format!("nothing says what its Nodes have: annotate it with {}cpu and /memory", names::CAPACITY);
            prospect.complaint = Some(Complaint::of(deployment, "NoNodeTemplate", problem));
        }
        prospect
    }

    /// From the newest Node that is like the next, which has been described as it is `since` then.
    fn sample(&self, group: &Group, prospect: &Prospect, since: Timestamp, now: Timestamp) -> Option<Template> {
        let described = &prospect.described;
        // An edit of a class replaces no machine.
        let is_current = |machine: &Machine, node: &Node| {
            let types = node.label(INSTANCE_TYPE).zip(described.node.labels.get(INSTANCE_TYPE));
            !machine.outdated
                && (types.is_none_or(|(real, said)| real == said) || machine.created.as_second() >= since.as_second())
        };
        let alike = group.nodes().filter(|(machine, member, node)| {
            member.has_joined()
                && member.node == Some(NodeState::Ready)
                && node.capacity.get(PODS) > 0
                && (is_current(machine, node) || !described.is_whole())
                && !prospect.awaits_devices(group, node, now)
        });
        let is_settled = |node: &Node| after(node.created, SETTLED_AFTER) <= now;
        let (_, _, node) =
            alike.clone().max_by_key(|(machine, _, node)| (!machine.outdated, is_settled(node), node.created))?;
        let (mut labels, mut taints) = (node.settings.labels.clone(), node.settings.taints.clone());
        labels.retain(|key, _| key != HOSTNAME && key != gardener::names::MACHINE_NAME);
        // Someone may have tainted this one Node, or an agent may be yet to untaint it.
        let is_shared =
            |taint: &Taint| is_settled(node) && alike.clone().all(|(.., other)| other.settings.taints.contains(taint));
        taints.retain(|taint| !self.is_passing(taint) && is_shared(taint));
        let mut template = described.clone();
        template.node.extend(Promise { capacity: Resources::clone(&node.capacity), labels, taints });
        if is_settled(node) {
            template.allocatable = Resources::default();
        } else if prospect.template.is_some() {
            return None;
        }
        node.allocatable.iter().for_each(|(name, amount)| template.allocatable.set(name, amount));
        let pods = self.scheduling.target.pods_on(node);
        let statics = pods.iter().filter(|pod| pod.mobility.owner == Owner::Kubelet);
        statics.for_each(|pod| template.allocatable.spend(&pod.needs.requests, 1));
        Some(template)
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
