//! What a node group's next Node will be like: as its sources describe it, or better, as a real Node of it is.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::lessons::Lessons;
use crate::lifecycle::node::{SETTLE_TIME, Taint};
use crate::schedule::resources::{CPU, MEMORY, PODS};
use crate::schedule::selection::Labels;
use crate::schedule::{InstanceType, Offering, Pool, Resources, Shared};
use crate::time::after;

const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";

/// Whether a kubelet measures the resource, and would undo any other amount.
pub fn is_measured(resource: &str) -> bool {
    ["cpu", "memory", "pods", "ephemeral-storage"].contains(&resource) || resource.starts_with("hugepages-")
}

/// A Node that does not exist yet. A source that knows only a part of it leaves the rest empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeTemplate {
    pub capacity: Resources,
    pub allocatable: Resources,
    pub labels: Labels,
    pub taints: Vec<Taint>,
}

impl NodeTemplate {
    /// Lays `other` over this template. All of its capacity is taken to be allocatable, unless it says otherwise.
    pub fn overlay(&mut self, other: Self) {
        for (name, amount) in other.capacity.iter() {
            self.capacity.set(name, amount);
            self.allocatable.set(name, amount);
        }
        for (name, amount) in other.allocatable.iter() {
            self.allocatable.set(name, amount);
        }
        self.labels.extend(other.labels);
        self.taints.retain(|taint| !other.taints.iter().any(|new| new.same_slot(taint)));
        self.taints.extend(other.taints);
    }

    /// Gives the template the room and the labels that a group's node turned out to have.
    pub fn correct(&mut self, lessons: &Lessons) {
        for lesson in lessons.instance_types.values() {
            for (name, room) in lesson.room.iter() {
                self.allocatable.set(name, room);
            }
            lesson.correct(&mut self.labels);
        }
    }

    /// Whether the template says enough to plan with.
    pub fn is_complete(&self) -> bool {
        [CPU, MEMORY].iter().all(|name| self.capacity.get(name) > 0)
    }

    /// Whether a Node with this much `allocatable` lacks a device. A Node is Ready before its device plugins are.
    pub fn has_devices_beyond(&self, allocatable: &Resources) -> bool {
        self.capacity.iter().any(|(name, amount)| !is_measured(name) && amount > 0 && allocatable.get(name) == 0)
    }

    /// Returns the group as the scheduler's pool, which has this one instance type.
    pub fn pool(&self) -> Pool {
        let Self { capacity, allocatable, labels, taints } = self.clone();
        let offerings = vec![Offering { labels: Shared::default(), price: 1, available: true, reservation: None }];
        let instance_type = InstanceType { labels, capacity, allocatable, offerings, ..InstanceType::default() };
        Pool { taints, types: vec![instance_type], ..Pool::default() }
    }
}

/// A Node of the group that has joined and is Ready.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    pub labels: &'a Labels,
    pub taints: &'a [Taint],
    pub capacity: &'a Resources,
    pub allocatable: &'a Resources,
    pub created: Timestamp,
    pub machine_created: Timestamp,
    /// The Node's machine is in an old set.
    pub is_outdated: bool,
}

/// What is known of a group now.
pub struct Sources<'a> {
    /// The driver, the class, the deployment and its annotations, each laid over the one before.
    pub described: &'a NodeTemplate,
    /// The class cannot be asked about, so a change in the description is no news.
    pub class_is_broken: bool,
    /// The uid of the deployment's newest set.
    pub newest_set: Option<Arc<str>>,
    pub samples: &'a [Sample<'a>],
    /// How long a Node may take to get its devices.
    pub provision_time: Duration,
    /// Whether a label with this key belongs to one Node alone.
    pub is_own_label: &'a dyn Fn(&str) -> bool,
    /// Whether a new Node would not keep this taint.
    pub is_transient_taint: &'a dyn Fn(&Taint) -> bool,
    /// Returns what the static pods of the sample with this index ask for.
    pub static_requests: &'a dyn Fn(usize) -> Resources,
}

/// What real Nodes of a group were like. That still serves once the group has none.
#[derive(Debug, Default)]
pub struct Learned {
    newest_set: Option<Arc<str>>,
    described: NodeTemplate,
    described_since: Timestamp,
    observed: Option<NodeTemplate>,
}

impl Learned {
    /// Learns from the `sources`, and returns the template that a real Node has given, if one has.
    pub fn update(&mut self, sources: &Sources, now: Timestamp) -> Option<&NodeTemplate> {
        let is_redescribed = self.described != *sources.described && !sources.class_is_broken;
        if self.newest_set != sources.newest_set || is_redescribed {
            let newest_set = sources.newest_set.clone();
            *self = Self { newest_set, described: sources.described.clone(), described_since: now, observed: None };
        }
        if let Some(observed) = self.observe(sources, now) {
            self.observed = Some(observed);
        }
        self.observed.as_ref()
    }

    /// Makes a template of the newest Node that is like the next one.
    fn observe(&self, sources: &Sources, now: Timestamp) -> Option<NodeTemplate> {
        let is_settled = |sample: &Sample| after(sample.created, SETTLE_TIME) <= now;
        let alike = || sources.samples.iter().enumerate().filter(|(_, sample)| self.is_like_next(sample, sources, now));
        let (index, sample) =
            alike().max_by_key(|(_, sample)| (!sample.is_outdated, is_settled(sample), sample.created))?;
        if !is_settled(sample) && self.observed.is_some() {
            return None;
        }

        let mut labels = sample.labels.clone();
        labels.retain(|key, _| !(sources.is_own_label)(key));
        // Someone may have tainted this one Node, or an agent may be yet to untaint it.
        let is_shared = |taint: &Taint| is_settled(sample) && alike().all(|(_, other)| other.taints.contains(taint));
        let mut taints = sample.taints.to_vec();
        taints.retain(|taint| !(sources.is_transient_taint)(taint) && is_shared(taint));

        let mut template = sources.described.clone();
        template.overlay(NodeTemplate { capacity: sample.capacity.clone(), labels, taints, ..NodeTemplate::default() });
        // A young Node may be yet to get a device that the description has.
        template.allocatable =
            if is_settled(sample) { Resources::default() } else { sources.described.allocatable.clone() };
        for (name, amount) in sample.allocatable.iter() {
            template.allocatable.set(name, amount);
        }
        template.allocatable.spend(&(sources.static_requests)(index), 1);
        Some(template)
    }

    fn is_like_next(&self, sample: &Sample, sources: &Sources, now: Timestamp) -> bool {
        // An edit of a class replaces no machine, so a Node of the newest set may have the old instance type.
        let types = sample.labels.get(INSTANCE_TYPE).zip(sources.described.labels.get(INSTANCE_TYPE));
        let is_as_described = types.is_none_or(|(real, described)| real == described)
            || sample.machine_created.as_second() >= self.described_since.as_second();
        let is_current = !sample.is_outdated && is_as_described;
        let awaits_devices = now < after(sample.created, sources.provision_time)
            && self.observed.as_ref().unwrap_or(sources.described).has_devices_beyond(sample.allocatable);
        sample.capacity.get(PODS) > 0 && (is_current || !sources.described.is_complete()) && !awaits_devices
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::at;

    const NOW: i64 = 1000;

    fn resources(cpu: i64) -> Resources {
        [(CPU, cpu), (MEMORY, 8000), (PODS, 110_000)].into_iter().collect()
    }

    fn of_type(name: &str) -> Labels {
        [(INSTANCE_TYPE.into(), name.into()), ("own".into(), "x".into())].into()
    }

    fn described() -> NodeTemplate {
        let mut template = NodeTemplate::default();
        let labels = [(INSTANCE_TYPE.into(), "small".into())].into();
        template.overlay(NodeTemplate { capacity: resources(4000), labels, ..NodeTemplate::default() });
        template
    }

    fn learn(learned: &mut Learned, described: &NodeTemplate, samples: &[Sample]) -> Option<NodeTemplate> {
        let sources = Sources {
            described,
            class_is_broken: false,
            newest_set: None,
            samples,
            provision_time: Duration::from_secs(300),
            is_own_label: &|key| key == "own",
            is_transient_taint: &|taint| taint.key == "transient",
            static_requests: &|_| [(CPU, 100)].into_iter().collect(),
        };
        learned.update(&sources, at(NOW)).cloned()
    }

    fn sample<'a>(labels: &'a Labels, amounts: &'a Resources) -> Sample<'a> {
        let created = at(0);
        Sample {
            labels,
            taints: &[],
            capacity: amounts,
            allocatable: amounts,
            created,
            machine_created: created,
            is_outdated: false,
        }
    }

    #[test]
    fn a_later_source_wins_where_it_speaks() {
        let mut template = described();
        template.taints = vec![Taint::new("a", "old", "NoSchedule"), Taint::new("b", "", "NoSchedule")];
        let taints = vec![Taint::new("a", "new", "NoSchedule")];
        template.overlay(NodeTemplate {
            capacity: [(CPU, 2000)].into_iter().collect(),
            taints,
            ..NodeTemplate::default()
        });
        assert_eq!((&template.capacity, &template.allocatable), (&resources(2000), &resources(2000)));
        assert_eq!(template.taints, [Taint::new("b", "", "NoSchedule"), Taint::new("a", "new", "NoSchedule")]);
    }

    #[test]
    fn only_a_node_that_is_like_the_next_one_is_learned_from() {
        let small = of_type("small");
        let large = of_type("large");
        let amounts = resources(3000);
        let mut with_gpu = described();
        with_gpu.capacity.set("nvidia.com/gpu", 1000);
        let real = sample(&small, &amounts);
        for (case, described, sample, is_learned) in [
            ("alike", described(), real, true),
            ("of an old set", described(), Sample { is_outdated: true, ..real }, false),
            (
                "of an old set, with nothing else known",
                NodeTemplate::default(),
                Sample { is_outdated: true, ..real },
                true,
            ),
            ("made before its class was edited", described(), Sample { labels: &large, ..real }, false),
            ("made since", described(), Sample { labels: &large, machine_created: at(NOW), ..real }, true),
            ("still without its GPU", with_gpu.clone(), Sample { created: at(NOW - 100), ..real }, false),
            ("without a GPU for good", with_gpu, real, true),
        ] {
            let learned = learn(&mut Learned::default(), &described, &[sample]);
            assert_eq!(
                learned.as_ref().map(|template| template.allocatable.get(CPU)),
                is_learned.then_some(2900),
                "{case}"
            );
            assert!(learned.is_none_or(|template| !template.labels.contains_key("own")), "{case}");
        }
    }

    #[test]
    fn only_the_lasting_taints_of_all_nodes_are_expected() {
        let small = of_type("small");
        let amounts = resources(3000);
        let taints = ["shared", "transient", "single"].map(|key| Taint::new(key, "", "NoSchedule"));
        let older = Sample { taints: &taints[..2], ..sample(&small, &amounts) };
        let newer = Sample { taints: &taints, created: at(1), ..older };
        let young = Sample { created: at(NOW - 1), ..newer };
        for (samples, expected) in [(&[older, newer][..], &taints[..1]), (&[young], &[])] {
            assert_eq!(learn(&mut Learned::default(), &described(), samples).unwrap().taints, expected);
        }
    }

    #[test]
    fn what_was_learned_outlasts_the_nodes_but_not_an_edit() {
        let small = of_type("small");
        let amounts = resources(3000);
        let mut learned = Learned::default();
        let observed = learn(&mut learned, &described(), &[sample(&small, &amounts)]);
        assert!(observed.is_some());
        assert_eq!(learn(&mut learned, &described(), &[]), observed);
        assert_eq!(learn(&mut learned, &NodeTemplate { capacity: resources(8000), ..described() }, &[]), None);
    }
}
