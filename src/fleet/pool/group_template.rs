//! Gathering what is known of a deployment's next Node. `engine::autoscale::template` weighs it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use engine::Reason;
use engine::autoscale::health::NodeState;
use engine::autoscale::template::{Learned, NodeTemplate, Sample, Sources};
use engine::lifecycle::node::Taint;
use engine::schedule::resources::PODS;
use engine::time::after;
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use machinist::api::autoscaler::{annotated_template, names as upstream};
use machinist::api::labels::{ARCHITECTURE, Labels, OS, ZONE};
use machinist::api::{Invalid, names};
use machinist::cloud::catalogue::{DEFAULT_MAX_PODS, NotReady};
use machinist::cluster::kinds::Node;
use parking_lot::Mutex;

use super::{AutoscalerSettings, NodeGroup, SettingsProblem};
use crate::fleet::deployment::Deployment;
use crate::fleet::{Context, Learner, Target};

/// No pod should wait longer than this for an external provider's template to be read.
const PROVIDER_TIMEOUT: Duration = Duration::from_secs(2);
/// How often that template is read again while the group has no Node to learn from.
const PROVIDER_REFRESH: Duration = Duration::from_secs(10);

/// A deployment's next Node as its sources describe it.
pub struct DescribedNode {
    pub template: NodeTemplate,
    pub price: Option<u64>,
    /// Why the class's driver has not described the Node, if it has not.
    pub not_ready: Option<NotReady>,
    pub invalid_annotation: Option<Invalid>,
}

/// Lays each source over the one before: the driver, the class, what an external provider has `provided`, the
/// deployment, and its annotations.
pub fn describe_next_node(
    context: &Context,
    deployment: &dyn Deployment,
    provided: &NodeTemplate,
    now: Timestamp,
) -> DescribedNode {
    let mut described =
        DescribedNode { template: NodeTemplate::default(), price: None, not_ready: None, invalid_annotation: None };
    described.template.overlay(NodeTemplate {
        capacity: [(PODS, DEFAULT_MAX_PODS)].into_iter().collect(),
        labels: [(ARCHITECTURE, "amd64"), (OS, "linux")].map(|(key, value)| (key.into(), value.into())).into(),
        ..NodeTemplate::default()
    });
    let own = deployment.node_template();
    if let Some(class) = deployment.spec().ok().and_then(|spec| spec.class).filter(|_| !deployment.deleted) {
        let zone = own.labels.get(ZONE).map(String::as_str);
        match context.catalogues.get(&class, now) {
            Ok(catalogue) => {
                described.price = catalogue.default_price(zone);
                described.template.overlay(catalogue.default_node(zone).unwrap_or_default());
            }
            Err(not_ready) => described.not_ready = Some(not_ready),
        }
        described.template.overlay(context.classes.node_template(&class));
    }
    described.template.overlay(provided.clone());
    described.template.overlay(own);
    match annotated_template(&deployment.annotations) {
        Ok(annotated) => described.template.overlay(annotated),
        Err(invalid) => described.invalid_annotation = Some(invalid),
    }
    described
}

pub struct GroupTemplate {
    /// This is `None` if too little is known to plan with the group.
    pub template: Option<NodeTemplate>,
    /// The labels that the group's description gives, whatever its Nodes have shown.
    pub promised_labels: Labels,
    pub price: Option<u64>,
    /// The driver is yet to answer for the first time, and is worth waiting for until then.
    pub fetching_until: Option<Timestamp>,
    /// The class makes no VM now.
    pub class_is_broken: bool,
    pub problem: Option<SettingsProblem>,
}

impl GroupTemplate {
    /// Whether a Node of the `group` is still waiting for its device plugins.
    pub fn awaits_devices(&self, group: &NodeGroup, node: &Node, now: Timestamp) -> bool {
        now < after(node.created, group.rules.provision_time)
            && self.template.as_ref().is_some_and(|template| template.has_devices_beyond(&node.allocatable))
    }
}

#[derive(Default)]
struct Remembered {
    provided: NodeTemplate,
    provider_read_at: Option<Timestamp>,
    learned: Learned,
}

/// What is remembered of each group's Nodes, by its deployment's uid. Losing it costs an estimate in place of a real
/// Node, corrected by the group's stored lessons.
#[derive(Default)]
pub struct GroupTemplates(Mutex<HashMap<Arc<str>, Remembered>>);

impl GroupTemplates {
    /// Returns one template for each of the `groups`.
    pub async fn observe(
        &self,
        target: &Target,
        settings: &AutoscalerSettings,
        groups: &[NodeGroup],
        now: Timestamp,
    ) -> Vec<GroupTemplate> {
        join_all(groups.iter().map(|group| self.read_provider(group, now)).collect_vec()).await;
        let mut all = self.0.lock();
        all.retain(|uid, _| groups.iter().any(|group| group.uid() == uid));
        groups
            .iter()
            .map(|group| template_of(target, settings, group, all.entry(group.uid().clone()).or_default(), now))
            .collect()
    }

    async fn read_provider(&self, group: &NodeGroup, now: Timestamp) {
        let read_at = self.0.lock().get(group.uid()).and_then(|remembered| remembered.provider_read_at);
        // A real Node would be laid over the answer.
        if read_at.is_some_and(|read_at| group.view().joined() > 0 || now < after(read_at, PROVIDER_REFRESH)) {
            return;
        }
        let answer = tokio::time::timeout(PROVIDER_TIMEOUT, group.deployment.provider_node_template()).await;
        let mut all = self.0.lock();
        let remembered = all.entry(group.uid().clone()).or_default();
        remembered.provider_read_at = Some(now);
        match answer {
            Ok(Ok(provided)) => remembered.provided = provided,
            Ok(Err(error)) => tracing::warn!("{error}"),
            Err(_) => tracing::warn!(group = group.name, "its provider's template was not read in time"),
        }
    }
}

fn template_of(
    target: &Target,
    settings: &AutoscalerSettings,
    group: &NodeGroup,
    remembered: &mut Remembered,
    now: Timestamp,
) -> GroupTemplate {
    let deployment = &*group.deployment;
    let mut described = describe_next_node(&group.api.context, deployment, &remembered.provided, now);
    described.template.taints.retain(|taint| !is_transient(settings, taint));
    let promised_labels = described.template.labels.clone();
    let lessons = Learner::Group(group.deployment.clone()).lessons(&group.api.context);
    described.template.correct(&lessons);
    let (fetching_until, broken) = match described.not_ready {
        Some(NotReady::Fetching(until)) => (Some(until), None),
        Some(NotReady::Broken(trouble)) => (None, Some(trouble)),
        Some(NotReady::NoInstanceTypes(_)) | None => (None, None),
    };

    let ready = group
        .nodes()
        .filter(|(_, member, _)| member.has_joined() && member.node == Some(NodeState::Ready))
        .collect_vec();
    let samples = ready.iter().map(|(machine, member, node)| Sample {
        labels: &node.settings.labels,
        taints: &node.settings.taints,
        capacity: &node.capacity,
        allocatable: &node.allocatable,
        created: node.created,
        machine_created: member.created,
        is_outdated: machine.is_outdated,
    });
    let sources = Sources {
        described: &described.template,
        class_is_broken: broken.is_some(),
        newest_set: group.newest_set.clone(),
        samples: &samples.collect_vec(),
        provision_time: group.rules.provision_time,
        is_own_label: &|key| names::PER_NODE_LABELS.contains(&key),
        is_transient_taint: &|taint| is_transient(settings, taint),
        static_requests: &|index| target.static_requests(ready[index].2),
    };
    let observed = remembered.learned.update(&sources, now).cloned();
    let is_described = described.invalid_annotation.is_none() && described.template.is_complete();
    let mut template = observed.or(is_described.then_some(described.template));
    if let Some(template) = &mut template {
        template.overlay(NodeTemplate { taints: lessons.taints(now).into(), ..NodeTemplate::default() });
    }

    let problem = if let Some(invalid) = described.invalid_annotation {
        Some(SettingsProblem::of_deployment(deployment, Reason::InvalidAnnotation, invalid))
    } else if let Some(trouble) = &broken {
        Some(SettingsProblem::of_deployment(deployment, trouble.reason, trouble))
    } else if template.is_none() && fetching_until.is_none() {
        let problem =
            format!("nothing says what its Nodes have: annotate it with {}cpu and /memory", upstream::CAPACITY);
        Some(SettingsProblem::of_deployment(deployment, Reason::NoNodeTemplate, problem))
    } else {
        None
    };
    GroupTemplate {
        template,
        promised_labels,
        price: described.price,
        fetching_until,
        class_is_broken: broken.is_some(),
        problem,
    }
}

/// Whether a new Node would not keep the taint.
fn is_transient(settings: &AutoscalerSettings, taint: &Taint) -> bool {
    names::is_transient(taint)
        || taint.key.starts_with(upstream::STATUS_TAINTS)
        || settings.status_taints.contains(&taint.key)
        || settings.is_startup_taint(taint)
}
