//! Converts a pod's spec into the requests and constraints that the scheduler reads.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use engine::schedule::resources::{CPU, PODS};
use engine::schedule::selection::{NODE_NAME, PodSelector, Requirement, Term, Test, Toleration};
use engine::schedule::{Affinity, HostPort, Needs, PodTerm, Resources, Spread};
use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::workload::ContainerRequests;
use crate::api::Quantity;
use crate::api::labels::{self, Labels};
use crate::api::names::RESERVED;

pub struct ParsedNeeds {
    /// The pod's needs. The requests and the ports are right even if `error` is set.
    pub needs: Needs,
    /// Why a constraint could not be read.
    pub error: Option<String>,
}

impl ParsedNeeds {
    /// Returns the needs, unless a constraint could not be read.
    pub fn into_complete(self) -> Option<Needs> {
        self.error.is_none().then_some(self.needs)
    }
}

pub fn read(namespace: &str, labels: &Labels, spec: &core::PodSpec, status: Option<&core::PodStatus>) -> ParsedNeeds {
    let toleration = |given: &core::Toleration| Toleration {
        key: given.key.clone().unwrap_or_default(),
        value: (given.operator.as_deref() != Some("Exists")).then(|| given.value.clone().unwrap_or_default()),
        effect: given.effect.clone().unwrap_or_default(),
    };
    let selector =
        spec.node_selector.iter().flatten().map(|(key, value)| Requirement::equal(labels::unaliased(key), value));
    let mut needs = Needs {
        namespace: namespace.into(),
        priority: spec.priority.unwrap_or(0),
        requests: requests(spec, status),
        selector: selector.collect(),
        // Reservation tolerations are left out: each names a machine, so pods that are otherwise alike would differ.
        tolerations: spec.tolerations.iter().flatten().map(toleration).filter(|each| each.key != RESERVED).collect(),
        ports: ports(spec),
        ..Needs::default()
    };
    let error = read_constraints(&mut needs, labels, spec).err();
    ParsedNeeds { needs, error }
}

pub fn amounts(list: Option<&BTreeMap<String, resource::Quantity>>) -> Resources {
    let amount = |name: &str, text: &str| {
        let millis = text.parse::<Quantity>().map_or(0, |amount| amount.saturated_millis()).max(0);
        // Only CPU comes in fractions.
        if name == CPU { millis } else { millis.saturating_add(999) / 1000 * 1000 }
    };
    list.into_iter().flatten().map(|(name, text)| (name, amount(name, &text.0))).collect()
}

fn is_sidecar(container: &core::Container) -> bool {
    container.restart_policy.as_deref() == Some("Always")
}

/// Returns what kube-scheduler counts for one of a pod's containers.
fn requests_of(container: &core::Container, status: Option<&core::PodStatus>) -> Resources {
    let given = container.resources.iter().flat_map(|given| [&given.limits, &given.requests]);
    // A limit stands in for a missing request, which matters in a template.
    let lists = given.map(|list| amounts(list.as_ref())).collect_vec();
    let mut wanted: Resources = lists.iter().flat_map(Resources::iter).collect();

    let Some(status) = status else { return wanted };
    let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses).flatten();
    let Some(own) = statuses.find(|own| own.name == container.name) else { return wanted };
    let Some(actual) = &own.resources else { return wanted };
    // A container that is being resized holds the largest of what it wants, is allocated and has. A resize that the
    // kubelet has refused for good holds nothing.
    let is_refusal = |condition: &core::PodCondition| {
        condition.type_ == "PodResizePending" && condition.reason.as_deref() == Some("Infeasible")
    };
    if status.conditions.iter().flatten().any(is_refusal) {
        wanted = Resources::default();
    }
    wanted.raise_to(&amounts(actual.requests.as_ref()));
    wanted.raise_to(&amounts(own.allocated_resources.as_ref()));
    wanted
}

/// Returns the requests of the containers that run for as long as the pod does.
pub fn container_requests(spec: &core::PodSpec, status: Option<&core::PodStatus>) -> ContainerRequests {
    long_running(spec).map(|container| (container.name.clone(), requests_of(container, status))).collect()
}

fn long_running(spec: &core::PodSpec) -> impl Iterator<Item = &core::Container> {
    spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(|each| is_sidecar(each)))
}

fn requests(spec: &core::PodSpec, status: Option<&core::PodStatus>) -> Resources {
    let mut total = Resources::default();
    let mut peak = Resources::default();
    for container in spec.init_containers.iter().flatten() {
        let mut while_running = total.clone();
        while_running.add(&requests_of(container, status));
        peak.raise_to(&while_running);
        if is_sidecar(container) {
            total = while_running;
        }
    }
    for container in &spec.containers {
        total.add(&requests_of(container, status));
    }
    total.raise_to(&peak);
    let pod_level = amounts(spec.resources.as_ref().and_then(|pod| pod.requests.as_ref()));
    for (name, amount) in pod_level.iter() {
        total.set(name, amount);
    }
    total.set(PODS, 1000);
    total.add(&amounts(spec.overhead.as_ref()));
    total
}

fn ports(spec: &core::PodSpec) -> Vec<HostPort> {
    let port = |port: &core::ContainerPort| {
        Some(HostPort {
            port: port
                .host_port
                .filter(|port| *port > 0)
                .or((spec.host_network == Some(true)).then_some(port.container_port))?,
            address: port.host_ip.clone().filter(|address| !["", "0.0.0.0"].contains(&address.as_str())),
            protocol: port.protocol.clone().unwrap_or("TCP".into()),
        })
    };
    let ports = long_running(spec).flat_map(|container| container.ports.iter().flatten()).filter_map(port);
    ports.chain(spec.volumes.iter().flatten().filter_map(exclusive_disk)).collect()
}

/// Returns a disk that the pod writes to directly, without a claim. Like a host port, it serves one pod of a node.
fn exclusive_disk(volume: &core::Volume) -> Option<HostPort> {
    let iscsi = volume.iscsi.iter().map(|disk| ("iSCSI", disk.iqn.clone(), disk.read_only));
    let rbd = volume
        .rbd
        .iter()
        .map(|disk| ("RBD", format!("{:?} {:?} {}", disk.monitors, disk.pool, disk.image), disk.read_only));
    let gce = volume.gce_persistent_disk.iter().map(|disk| ("GCE", disk.pd_name.clone(), disk.read_only));
    let ebs = volume.aws_elastic_block_store.iter().map(|disk| ("EBS", disk.volume_id.clone(), None));
    let (kind, name, _) = iscsi.chain(rbd).chain(gce).chain(ebs).find(|(.., read_only)| *read_only != Some(true))?;
    Some(HostPort { address: Some(name), protocol: kind.into(), port: 0 })
}

fn read_constraints(needs: &mut Needs, labels: &Labels, spec: &core::PodSpec) -> Result<(), String> {
    let affinity = spec.affinity.clone().unwrap_or_default();
    let namespace = needs.namespace.clone();
    let pods = |required: Option<Vec<core::PodAffinityTerm>>, preferred: Option<Vec<core::WeightedPodAffinityTerm>>| {
        let by_weight = preferred.iter().flatten().sorted_by_key(|term| Reverse(term.weight));
        Ok::<_, String>(Affinity {
            required: required.iter().flatten().map(|term| pod_term(&namespace, term)).try_collect()?,
            preferred: by_weight.map(|term| pod_term(&namespace, &term.pod_affinity_term)).try_collect()?,
        })
    };
    let pod_affinity = affinity.pod_affinity.unwrap_or_default();
    let pod_anti_affinity = affinity.pod_anti_affinity.unwrap_or_default();
    needs.anti_affinity = pods(
        pod_anti_affinity.required_during_scheduling_ignored_during_execution,
        pod_anti_affinity.preferred_during_scheduling_ignored_during_execution,
    )?;
    needs.affinity = pods(
        pod_affinity.required_during_scheduling_ignored_during_execution,
        pod_affinity.preferred_during_scheduling_ignored_during_execution,
    )?;
    let nodes = affinity.node_affinity.unwrap_or_default();
    needs.terms = node_terms(nodes.required_during_scheduling_ignored_during_execution.as_ref())?;
    let by_weight = nodes
        .preferred_during_scheduling_ignored_during_execution
        .iter()
        .flatten()
        .sorted_by_key(|term| Reverse(term.weight));
    needs.preferred_terms = by_weight.map(|term| node_term(&term.preference)).try_collect()?;
    let spreads = spec.topology_spread_constraints.iter().flatten();
    needs.spreads = spreads.map(|given| spread(&namespace, labels, given)).try_collect()?;
    match spec.resource_claims.iter().flatten().next() {
        Some(claim) => {
            Err(format!("it is not known which machines have a device for its resource claim {}", claim.name))
        }
        None => Ok(()),
    }
}

fn requirement(key: &str, operator: &str, values: Option<&Vec<String>>) -> Result<Requirement, String> {
    let values = values.cloned().unwrap_or_default();
    let bound = || {
        let number = values.iter().exactly_one().ok().and_then(|value| value.parse().ok());
        number.ok_or_else(|| format!("{key} {operator} needs one whole number"))
    };
    let test = match operator {
        // A preferred term may list an invalid label value, which must not end up as a Machine's label.
        "In" => Test::In(values.into_iter().filter(|value| labels::is_value(value)).collect()),
        "NotIn" => Test::NotIn(values),
        "Exists" => Test::Exists,
        "DoesNotExist" => Test::DoesNotExist,
        "Gt" => Test::Gt(bound()?),
        "Lt" => Test::Lt(bound()?),
        _ => return Err(format!("the operator {operator} for {key} is not known")),
    };
    Ok(Requirement::new(key, test))
}

fn node_term(term: &core::NodeSelectorTerm) -> Result<Term, String> {
    let labels = term.match_expressions.iter().flatten().map(|each| (labels::unaliased(&each.key), each));
    let fields = term.match_fields.iter().flatten().map(|each| (NODE_NAME, each));
    labels.chain(fields).map(|(key, each)| requirement(key, &each.operator, each.values.as_ref())).collect()
}

pub fn node_terms(selector: Option<&core::NodeSelector>) -> Result<Vec<Term>, String> {
    let Some(selector) = selector else { return Ok(Vec::new()) };
    let mut terms: Vec<Term> = selector.node_selector_terms.iter().map(node_term).try_collect()?;
    terms.retain(|term| !term.is_empty());
    if terms.is_empty() { Err("a node affinity whose terms are all empty matches no node".into()) } else { Ok(terms) }
}

pub fn label_term(selector: Option<&LabelSelector>) -> Result<Option<Term>, String> {
    let Some(LabelSelector { match_labels, match_expressions }) = selector else { return Ok(None) };
    let labels = match_labels.iter().flatten().map(|(key, value)| Ok(Requirement::equal(key, value)));
    let expressions =
        match_expressions.iter().flatten().map(|each| requirement(&each.key, &each.operator, each.values.as_ref()));
    labels.chain(expressions).try_collect().map(Some)
}

/// Converts a pod affinity term. The API server has already merged the term's `matchLabelKeys` into its selector.
fn pod_term(namespace: &str, term: &core::PodAffinityTerm) -> Result<PodTerm, String> {
    let mut namespaces = term.namespaces.clone().unwrap_or_default();
    let namespace_labels = label_term(term.namespace_selector.as_ref())?;
    if namespaces.is_empty() && namespace_labels.is_none() {
        namespaces.push(namespace.into());
    }
    let pods = PodSelector { labels: label_term(term.label_selector.as_ref())?, namespaces, namespace_labels };
    Ok(PodTerm { key: labels::unaliased(&term.topology_key).into(), pods })
}

fn spread(namespace: &str, own: &Labels, given: &core::TopologySpreadConstraint) -> Result<Spread, String> {
    let same = given.match_label_keys.iter().flatten().filter_map(|key| Some(Requirement::equal(key, own.get(key)?)));
    let labels = label_term(given.label_selector.as_ref())?.map(|term| term.into_iter().chain(same).collect_vec());
    // For kube-scheduler, an empty selector counts no pod.
    let pods = PodSelector {
        labels: labels.filter(|term| !term.is_empty()),
        namespaces: vec![namespace.into()],
        namespace_labels: None,
    };
    Ok(Spread {
        over: PodTerm { key: labels::unaliased(&given.topology_key).into(), pods },
        max_skew: given.max_skew.max(1).unsigned_abs(),
        min_domains: given.min_domains.unwrap_or(1).unsigned_abs(),
        required: given.when_unsatisfiable != "ScheduleAnyway",
        honours_affinity: given.node_affinity_policy.as_deref() != Some("Ignore"),
        honours_taints: given.node_taints_policy.as_deref() == Some("Honor"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn parse(spec: &Value, status: &Value) -> ParsedNeeds {
        let status = serde_json::from_value::<Option<_>>(status.clone()).unwrap();
        read("default", &Labels::new(), &serde_json::from_value(spec.clone()).unwrap(), status.as_ref())
    }

    #[test]
    fn requests_follow_kubernetes_rule() {
        let cpu = |cpu: &str| json!({"name": "main", "resources": {"requests": {"cpu": cpu}}});
        let sidecar =
            |cpu: &str| json!({"name": "side", "restartPolicy": "Always", "resources": {"requests": {"cpu": cpu}}});
        let limited =
            json!({"name": "main", "resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "2", "a.b/gpu": "1"}}});
        for (spec, expected) in [
            (json!({"containers": [cpu("1"), cpu("500m")]}), "cpu=1500m, pods=1"),
            (json!({"containers": [cpu("1")], "initContainers": [cpu("3"), cpu("2")]}), "cpu=3, pods=1"),
            (json!({"containers": [cpu("1")], "initContainers": [sidecar("2")]}), "cpu=3, pods=1"),
            (json!({"containers": [cpu("1")], "initContainers": [cpu("4"), sidecar("2")]}), "cpu=4, pods=1"),
            (json!({"containers": [cpu("1")], "initContainers": [sidecar("2"), cpu("4")]}), "cpu=6, pods=1"),
            (
                json!({"containers": [cpu("1")], "overhead": {"cpu": "250m", "memory": "0.5"}}),
                "cpu=1250m, memory=1, pods=1",
            ),
            (json!({"containers": [cpu("1")], "resources": {"requests": {"cpu": "5"}}}), "cpu=5, pods=1"),
            (json!({"containers": [limited]}), "a.b/gpu=1, cpu=1, pods=1"),
        ] {
            assert_eq!(parse(&spec, &Value::Null).needs.requests.to_string(), expected, "{spec}");
        }
        let shrinking = parse(&json!({"containers": [cpu("1")]}), &json!({"containerStatuses": [cpu("2")]}));
        assert_eq!(shrinking.needs.requests.to_string(), "cpu=2, pods=1");
        let conditions = json!([{"type": "PodResizePending", "status": "True", "reason": "Infeasible"}]);
        let refused = json!({"containerStatuses": [cpu("2")], "conditions": conditions});
        assert_eq!(parse(&json!({"containers": [cpu("9")]}), &refused).needs.requests.to_string(), "cpu=2, pods=1");
    }

    #[test]
    fn a_constraint_that_cannot_be_read_is_named() {
        let required = |term| {
            let selector = json!({"nodeSelectorTerms": [term]});
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}})
        };
        for (spec, expected) in [
            (
                required(json!({"matchExpressions": [{"key": "a", "operator": "Gt", "values": ["x"]}]})),
                "a Gt needs one whole number",
            ),
            (required(json!({"matchExpressions": [{"key": "a", "operator": "Near"}]})), "operator Near"),
            (required(json!({})), "matches no node"),
            (json!({"resourceClaims": [{"name": "gpu"}]}), "resource claim gpu"),
        ] {
            assert!(parse(&spec, &Value::Null).error.is_some_and(|error| error.contains(expected)), "{spec}");
        }
    }
}
