//! From a pod's spec to what the scheduler reads of it.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use engine::schedule::resources::{CPU, PODS};
use engine::schedule::selection::{NODE_NAME, PodSelector, Requirement, Term, Test, Toleration};
use engine::schedule::{Affinity, HostPort, Needs, PodTerm, Resources, Spread};
use itertools::Itertools;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::api::resource;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use crate::api::Quantity;
use crate::api::karpenter::names::RESERVED;
use crate::api::labels::{self, Labels};

pub struct Reading {
    /// Its requests and ports are right in any case.
    pub needs: Needs,
    /// What could not be read.
    pub flaw: Option<String>,
}

impl Reading {
    pub fn whole(self) -> Option<Needs> {
        self.flaw.is_none().then_some(self.needs)
    }
}

pub fn read(namespace: &str, labels: &Labels, spec: &core::PodSpec, status: Option<&core::PodStatus>) -> Reading {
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
        // Those for a reservation would set every machine's pods apart.
        tolerations: spec.tolerations.iter().flatten().map(toleration).filter(|each| each.key != RESERVED).collect(),
        ports: ports(spec),
        ..Needs::default()
    };
    let flaw = read_constraints(&mut needs, labels, spec).err();
    Reading { needs, flaw }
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

fn requests(spec: &core::PodSpec, status: Option<&core::PodStatus>) -> Resources {
    let statuses = || {
        status
            .into_iter()
            .flat_map(|status| status.container_statuses.iter().chain(&status.init_container_statuses))
            .flatten()
    };
    let of = |container: &core::Container| {
        let given = container.resources.iter().flat_map(|given| [&given.limits, &given.requests]);
        // A limit stands in for a missing request, which matters in a template.
        let lists = given.map(|list| amounts(list.as_ref())).collect_vec();
        let mut wanted: Resources = lists.iter().flat_map(Resources::iter).collect();
        // While it is being resized, it holds the larger amount.
        let actual =
            statuses().find(|status| status.name == container.name).and_then(|status| status.resources.as_ref());
        wanted.raise_to(&amounts(actual.and_then(|actual| actual.requests.as_ref())));
        wanted
    };
    let (mut total, mut peak) = (Resources::default(), Resources::default());
    for container in spec.init_containers.iter().flatten() {
        let mut meanwhile = total.clone();
        meanwhile.add(&of(container));
        peak.raise_to(&meanwhile);
        if is_sidecar(container) {
            total = meanwhile;
        }
    }
    spec.containers.iter().for_each(|container| total.add(&of(container)));
    total.raise_to(&peak);
    let of_pod = amounts(spec.resources.as_ref().and_then(|pod| pod.requests.as_ref()));
    of_pod.iter().chain([(PODS, 1000)]).for_each(|(name, amount)| total.set(name, amount));
    total.add(&amounts(spec.overhead.as_ref()));
    total
}

fn ports(spec: &core::PodSpec) -> Vec<HostPort> {
    let lasting = spec.containers.iter().chain(spec.init_containers.iter().flatten().filter(|each| is_sidecar(each)));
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
    lasting.flat_map(|container| container.ports.iter().flatten()).filter_map(port).collect()
}

fn read_constraints(needs: &mut Needs, labels: &Labels, spec: &core::PodSpec) -> Result<(), String> {
    let (affinity, namespace) = (spec.affinity.clone().unwrap_or_default(), needs.namespace.clone());
    let pods = |required: Option<Vec<core::PodAffinityTerm>>, preferred: Option<Vec<core::WeightedPodAffinityTerm>>| {
        let heaviest = preferred.iter().flatten().sorted_by_key(|term| Reverse(term.weight));
        Ok::<_, String>(Affinity {
            required: required.iter().flatten().map(|term| pod_term(&namespace, term)).try_collect()?,
            preferred: heaviest.map(|term| pod_term(&namespace, &term.pod_affinity_term)).try_collect()?,
        })
    };
    let (near, apart) = (affinity.pod_affinity.unwrap_or_default(), affinity.pod_anti_affinity.unwrap_or_default());
    needs.anti_affinity = pods(
        apart.required_during_scheduling_ignored_during_execution,
        apart.preferred_during_scheduling_ignored_during_execution,
    )?;
    needs.affinity = pods(
        near.required_during_scheduling_ignored_during_execution,
        near.preferred_during_scheduling_ignored_during_execution,
    )?;
    let nodes = affinity.node_affinity.unwrap_or_default();
    needs.terms = node_terms(nodes.required_during_scheduling_ignored_during_execution.as_ref())?;
    let heaviest = nodes
        .preferred_during_scheduling_ignored_during_execution
        .iter()
        .flatten()
        .sorted_by_key(|term| Reverse(term.weight));
    needs.preferred_terms = heaviest.map(|term| node_term(&term.preference)).try_collect()?;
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
        // A preference may list what no label can be, and must not get a Machine labelled so.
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

fn label_term(selector: Option<&LabelSelector>) -> Result<Option<Term>, String> {
    let Some(LabelSelector { match_labels, match_expressions }) = selector else { return Ok(None) };
    let labels = match_labels.iter().flatten().map(|(key, value)| Ok(Requirement::equal(key, value)));
    let expressions =
        match_expressions.iter().flatten().map(|each| requirement(&each.key, &each.operator, each.values.as_ref()));
    labels.chain(expressions).try_collect().map(Some)
}

/// The API server has merged its `matchLabelKeys` into the selector.
fn pod_term(namespace: &str, term: &core::PodAffinityTerm) -> Result<PodTerm, String> {
    let (mut namespaces, namespace_labels) =
        (term.namespaces.clone().unwrap_or_default(), label_term(term.namespace_selector.as_ref())?);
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

    fn reading(spec: &Value, status: &Value) -> Reading {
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
            assert_eq!(reading(&spec, &Value::Null).needs.requests.to_string(), expected, "{spec}");
        }
        let shrinking = reading(&json!({"containers": [cpu("1")]}), &json!({"containerStatuses": [cpu("2")]}));
        assert_eq!(shrinking.needs.requests.to_string(), "cpu=2, pods=1");
    }

    #[test]
    fn a_constraint_that_cannot_be_read_is_named() {
        let required = |term| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}});
        for (spec, said) in [
            (
                required(json!({"matchExpressions": [{"key": "a", "operator": "Gt", "values": ["x"]}]})),
                "a Gt needs one whole number",
            ),
            (required(json!({"matchExpressions": [{"key": "a", "operator": "Near"}]})), "operator Near"),
            (required(json!({})), "matches no node"),
            (json!({"resourceClaims": [{"name": "gpu"}]}), "resource claim gpu"),
        ] {
            assert!(reading(&spec, &Value::Null).flaw.is_some_and(|flaw| flaw.contains(said)), "{spec}");
        }
    }
}
