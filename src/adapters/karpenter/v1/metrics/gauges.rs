//! The pools, Nodes and pods as they are at a scrape.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use engine::keep::Phase;
use engine::schedule::Resources;
use machinist::api::karpenter::names::{CAPACITY_TYPE, NODE_POOL};
use machinist::api::karpenter::v1::{NodeClaim, NodePool};
use machinist::api::labels::{self as well_known, ARCHITECTURE, INSTANCE_TYPE, OS, REGION, ZONE};
use machinist::api::resources;
use machinist::cluster::kinds::{Node, Pod};
use machinist::cluster::{Key, Stored};
use prometheus_client::encoding::DescriptorEncoder;

use super::{Labels, gauge, labels};
use crate::adapters::karpenter::v1::claim_status::{CONSOLIDATABLE, DRIFTED, EMPTY, EXPIRED};
use crate::adapters::karpenter::v1::{NodePools, Pool};
use crate::fleet::Object;

/// The labels of a Node that its series and those of its pods have, each with its name there.
const NODE_LABELS: [(&str, &str); 5] = [
    ("nodepool", NODE_POOL),
    ("zone", ZONE),
    ("arch", ARCHITECTURE),
    ("capacity_type", CAPACITY_TYPE),
    ("instance_type", INSTANCE_TYPE),
];

pub struct State<'a> {
    api: &'a NodePools,
    pools: Vec<Arc<Stored<NodePool>>>,
    claims: Vec<Arc<Stored<NodeClaim>>>,
    /// The names of the claims' Nodes.
    managed: HashSet<String>,
}

/// Returns a sample for each resource, in cores, bytes or pieces.
#[expect(clippy::cast_precision_loss, reason = "Prometheus stores floats anyway")]
fn by_resource(labels: &Labels, amounts: &Resources) -> Vec<(Labels, f64)> {
    let valid = amounts.iter().filter(|(resource, _)| well_known::validate("", resource, "").is_ok());
    let sample = |(resource, millis): (&str, i64)| {
        let resource = ("resource_type", resource.to_lowercase().replace('-', "_"));
        ([&labels[..], &[resource]].concat(), millis as f64 / 1000.0)
    };
    valid.map(sample).collect()
}

impl<'a> State<'a> {
    pub fn observe(api: &'a Arc<NodePools>) -> Self {
        let mut pools = api.pools.all();
        pools.retain(|pool| Pool::new(pool.clone(), api).suspension().is_none());
        let mut claims = api.claims.all();
        claims.retain(|claim| api.serves(claim));
        let managed = claims.iter().filter_map(|claim| claim.status.node_name.clone()).collect();
        Self { api, pools, claims, managed }
    }

    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.claims.is_empty()
    }

    pub fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        self.encode_pools(encoder)?;
        self.encode_nodes(encoder)?;
        if self.api.context.settings.pod_metrics {
            let pods = self.api.target.pods.all();
            gauge(encoder, "pods_state", "1 for each pod.", &mut pods.iter().filter_map(|pod| self.pod_sample(pod)))?;
        }
        Ok(())
    }

    fn encode_pools(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let of_pools = |amounts: fn(&Stored<NodePool>) -> Resources| {
            self.pools.iter().flat_map(move |pool| by_resource(&labels([("nodepool", pool.name())]), &amounts(pool)))
        };
        let mut usage = of_pools(|pool| resources(&pool.status.resources));
        gauge(encoder, "nodepools_usage", "The capacity of a NodePool's machines.", &mut usage)?;
        let mut limits = of_pools(|pool| pool.spec.as_ref().map(|spec| resources(&spec.limits)).unwrap_or_default());
        gauge(encoder, "nodepools_limit", "The most capacity that a NodePool's machines may have.", &mut limits)?;

        let reason_of = |claim: &Arc<Stored<NodeClaim>>| {
            let has = |kind| claim.status.conditions.is(kind, "True");
            let reasons = [
                (has(EXPIRED), "expired"),
                (has(DRIFTED), "drifted"),
                (has(CONSOLIDATABLE) && has(EMPTY), "empty"),
                (has(CONSOLIDATABLE), "underutilized"),
            ];
            reasons.into_iter().find(|(holds, _)| *holds && !claim.deleted).map(|(_, reason)| reason)
        };
        let mut eligible = ["expired", "drifted", "empty", "underutilized"].into_iter().map(|reason| {
            let claims = engine::count(self.claims.iter().filter(|claim| reason_of(claim) == Some(reason)));
            (labels([("reason", reason)]), claims.into())
        });
        gauge(encoder, "voluntary_disruption_eligible_nodes", "Nodes that have a reason to go.", &mut eligible)
    }

    /// Another Karpenter reports the Nodes of its own pools, and a dashboard would add the two up.
    fn is_reported(&self, node: &Node) -> bool {
        !node.has_label(NODE_POOL) || self.managed.contains(node.name())
    }

    fn placement(&self, node: Option<&Node>) -> Labels {
        let label = |key| node.and_then(|node| node.label(key)).unwrap_or_default();
        let is_managed = node.is_some_and(|node| self.managed.contains(node.name()));
        let mut labels = labels(NODE_LABELS.map(|(name, key)| (name, label(key))));
        labels.push(("managed", is_managed.to_string()));
        labels
    }

    fn encode_nodes(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let target = &self.api.target;
        let mut nodes = target.nodes.all();
        nodes.retain(|node| self.is_reported(node));
        let mut encode = |name, help, amounts: &dyn Fn(&Node) -> Resources| {
            let mut samples = nodes.iter().flat_map(|node| {
                let label = |key| node.label(key).unwrap_or_default();
                let own = labels([("node_name", node.name()), ("region", label(REGION)), ("os", label(OS))]);
                by_resource(&[own, self.placement(Some(node))].concat(), &amounts(node))
            });
            gauge(encoder, name, help, &mut samples)
        };
        encode("nodes_allocatable", "What a Node has for pods.", &|node| Resources::clone(&node.allocatable))?;
        encode("nodes_total_pod_requests", "What its pods ask for.", &|node| target.requests_on(node, |_| true))?;
        encode("nodes_total_daemon_requests", "What its DaemonSets' pods ask for.", &|node| {
            target.requests_on(node, |pod| pod.belongs_to_node() && !pod.is_static())
        })
    }

    fn pod_sample(&self, pod: &Pod) -> Option<(Labels, f64)> {
        let node = pod.node.as_ref().and_then(|name| self.api.target.nodes.get(&Key::global(name)));
        if node.as_ref().is_some_and(|node| !self.is_reported(node)) {
            return None;
        }
        let phase = match pod.phase {
            Phase::Pending => "Pending",
            Phase::Running => "Running",
            Phase::Finished if pod.has_failed => "Failed",
            Phase::Finished => "Succeeded",
        };
        let own = labels([
            ("name", &pod.id.key.name),
            ("namespace", &pod.id.key.namespace),
            ("node", pod.node.as_deref().unwrap_or_default()),
            ("scheduled", &pod.node.is_some().to_string()),
            ("phase", phase),
            ("ready", &pod.ready.to_string()),
        ]);
        Some(([own, self.placement(node.as_deref())].concat(), 1.0))
    }
}
