//! From a MachineDeployment to a NodePool that launches the same machines, and at most as many.

use std::time::Duration;

use engine::lifecycle::node::NodeSettings;
use engine::schedule::Resources;
use engine::schedule::resources::NODES;
use itertools::Itertools;
use machinist::api::autoscaler::names::{CLUSTER_API_OPTION, GARDENER_OPTION};
use machinist::api::autoscaler::{self, Sizes};
use machinist::api::gardener::ClassSpec;
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::api::karpenter::Taint;
use machinist::api::karpenter::names::CAPACITY_TYPE;
use machinist::api::karpenter::v1::{self, MachineClassRef, Requirement};
use machinist::api::labels::{INSTANCE_TYPE, Labels, ZONE};
use machinist::api::manifest::ManifestError;
use machinist::api::{self, GoDuration, cluster_api, gardener};
use machinist::cloud::protocol::ON_DEMAND;
use serde_json::{Value, json};

use super::source::{other_fields, spec_of};
use super::{Conversion, Options, Source, period};

/// The Cluster Autoscaler's default for --scale-down-unneeded-time.
const DEFAULT_UNNEEDED_TIME: Duration = Duration::from_mins(10);

/// What the two APIs' deployments have in common.
struct Group {
    replicas: u32,
    class: Option<String>,
    zone: Option<String>,
    node: NodeSettings,
    drain_timeout: Option<Duration>,
    is_paused: bool,
}

pub fn convert_gardener(source: &mut Source, options: &Options) -> Result<Conversion, ManifestError> {
    let spec = spec_of::<gardener::MachineDeployment>(source.manifest)?;
    source.warn_of_rest("spec", &["replicas", "selector", "template", "paused"]);
    source.warn_of_rest("spec.template.spec", &["class", "nodeTemplate", "drainTimeout"]);
    source.warn_of_rest("spec.template.spec.nodeTemplate.spec", &["taints"]);
    let machine = &spec.template.spec;
    let group = Group {
        replicas: spec.replicas.unwrap_or(0),
        class: Some(machine.class_name().into()),
        zone: None,
        node: machine.node_template.as_ref().map(gardener::NodeTemplate::settings).unwrap_or_default(),
        drain_timeout: GoDuration::unless_zero(machine.drain_timeout.as_ref()),
        is_paused: spec.is_paused(),
    };
    convert(source, group, options)
}

pub fn convert_cluster_api(source: &mut Source, options: &Options) -> Result<Conversion, ManifestError> {
    let spec = spec_of::<cluster_api::MachineDeployment>(source.manifest)?;
    source.warn_of_rest("spec", &["clusterName", "replicas", "selector", "template", "paused"]);
    let carried = ["clusterName", "infrastructureRef", "failureDomain", "nodeDrainTimeout", "deletion", "taints"];
    source.warn_of_rest("spec.template.spec", &carried);
    source.warn_of_rest("spec.template.spec.deletion", &["nodeDrainTimeoutSeconds"]);
    let cluster_api::Template { metadata, spec: machine } = &spec.template;
    let reference = &machine.infrastructure_ref;
    let template = source.referent(&reference.kind, &reference.name).filter(|_| reference.is_ours());
    let own = template.map(spec_of::<MachineTemplate>).transpose()?.map(|own| own.template.spec);
    let lost = template.map(|own| other_fields(&own.object["template"]["spec"], &["class", "nodeTemplate"]).join(", "));
    if let Some(lost) = lost.filter(|lost| !lost.is_empty()) {
        source.warn(format!("a NodePool has nothing for {lost} of MachineTemplate {}.", reference.name));
    }
    if template.is_none() && reference.is_ours() {
        source.warn(format!(
            "MachineTemplate {} is not in the input, so its labels and taints are left out.",
            reference.name
        ));
    }
    let only = |all: &Labels, is_for_nodes: fn(&str) -> bool| {
        all.clone().into_iter().filter(move |(key, _)| is_for_nodes(key))
    };
    let mut node = own
        .as_ref()
        .and_then(|own| own.node_template.as_ref())
        .map(gardener::NodeTemplate::settings)
        .unwrap_or_default();
    node.labels.extend(only(&metadata.labels, cluster_api::names::is_node_label));
    node.annotations.extend(only(&metadata.annotations, cluster_api::names::is_node_annotation));
    let (kept, initial): (Vec<_>, Vec<_>) =
        machine.taints().iter().partition(|taint| taint.propagation == cluster_api::Propagation::Always);
    node.taints.extend(kept.into_iter().map(cluster_api::Taint::read));
    for taint in initial {
        source.warn(format!("the taint {} is left out: add it to the NodePool's startupTaints.", taint.key));
    }
    let group = Group {
        replicas: spec.replicas.unwrap_or(1),
        class: own.map(|own| own.class_name().into()),
        zone: machine.zone().map(String::from),
        node,
        drain_timeout: machine.timeouts().drain,
        is_paused: spec.is_paused(),
    };
    convert(source, group, options)
}

fn convert(source: &mut Source, group: Group, options: &Options) -> Result<Conversion, ManifestError> {
    let manifest = source.manifest;
    let annotations = source.annotations()?;
    if annotations.contains_key(api::names::PROTECT) {
        source.warn(format!("a NodePool has no {}, so deleting it deletes its machines.", api::names::PROTECT));
    }
    let namespace = manifest.namespace().unwrap_or(&options.namespace);
    let own_class = group.class.clone().map(|name| MachineClassRef { namespace: Some(namespace.into()), name });
    let machine_class = options.machine_class.clone().or(own_class).ok_or_else(|| {
        manifest.error(
            "spec.template.spec.infrastructureRef: add our MachineTemplate to the input, or give --machine-class",
        )
    })?;

    let stated = autoscaler::annotated_template(&annotations).map_err(|invalid| manifest.error(invalid))?;
    let NodeSettings { mut labels, annotations: node_annotations, mut taints, .. } = group.node;
    if stated.capacity != Resources::default() {
        source.warn(
            "the annotations about its capacity are left out. A NodeOverlay can add what the driver does not list.",
        );
    }
    labels.extend(stated.labels);
    for (key, _) in labels.extract_if(.., |key, _| v1::is_restricted(key)) {
        source.warn(format!("a NodePool may not set the label {key}."));
    }
    let further: Vec<_> =
        stated.taints.into_iter().filter(|one| taints.iter().all(|other| !one.same_slot(other))).collect();
    taints.extend(further);

    let mut pool = json!({
        "template": {
            "metadata": {"labels": labels, "annotations": node_annotations},
            "spec": {
                "requirements": requirements(source, &machine_class, group.zone, &labels),
                "taints": (!taints.is_empty()).then(|| taints.iter().map(Taint::from).collect::<Vec<_>>()),
                "expireAfter": "Never",
                "terminationGracePeriod": group.drain_timeout.map(period),
            },
        },
    });
    let sizes = Sizes::annotated(&annotations).map_err(|invalid| manifest.error(invalid))?;
    json_patch::merge(&mut pool, &sizing(source, sizes, group.replicas, &annotations));
    source.warn("its machines are not adopted. Delete it once the NodePool is Ready, which drains them.");
    let annotations = json!({api::names::PAUSED: group.is_paused.then_some("true")});
    Ok(Conversion { annotations, ..Conversion::new(pool, machine_class) })
}

/// Keeps the pool to what the deployment launches, so that its limit of nodes bounds the price as before.
fn requirements(
    source: &mut Source,
    class: &MachineClassRef,
    zone: Option<String>,
    labels: &Labels,
) -> Vec<Requirement> {
    let given =
        source.referent("MachineClass", &class.name).and_then(|class| api::read::<ClassSpec>("", &class.object).ok());
    let stated = |field: fn(&ClassSpec) -> Option<&str>| {
        given.as_ref().and_then(field).filter(|text| !text.is_empty()).map(String::from)
    };
    let instance_type = stated(ClassSpec::stated_instance_type);
    if instance_type.is_none() && !labels.contains_key(INSTANCE_TYPE) {
        source.warn(format!(
            "the NodePool may launch any instance type, since the input has no MachineClass {} that names one.",
            class.name
        ));
    }
    let values = [
        (CAPACITY_TYPE, Some(ON_DEMAND.into())),
        (INSTANCE_TYPE, instance_type),
        (ZONE, zone.or(stated(ClassSpec::stated_zone))),
    ];
    let open = values.into_iter().filter(|(key, _)| !labels.contains_key(*key));
    open.filter_map(|(key, value)| Some(Requirement::among(key, vec![value?]))).collect()
}

/// Returns the fields of the spec that say how many machines there are.
fn sizing(source: &mut Source, sizes: Option<Sizes>, replicas: u32, annotations: &Labels) -> Value {
    match sizes {
        None => {
            source.warn("it has no sizes for the autoscaler, so the NodePool is static.");
            json!({"replicas": replicas})
        }
        Some(Sizes { min, max }) if min == max => json!({"replicas": max}),
        Some(Sizes { min, max }) => {
            if min > 0 {
                source
                    .warn(format!("a NodePool has no minimum size. A second one with replicas: {min} would keep it."));
            }
            let mut wait = DEFAULT_UNNEEDED_TIME;
            let is_option = |key: &str| key.starts_with(GARDENER_OPTION) || key.starts_with(CLUSTER_API_OPTION);
            for (key, value) in annotations.iter().filter(|(key, value)| is_option(key) && !value.is_empty()) {
                match value.trim().parse::<GoDuration>() {
                    Ok(given) if key.replace('-', "").ends_with("scaledownunneededtime") => wait = given.get(),
                    _ => source.warn(format!("a NodePool has nothing for the annotation {key}.")),
                }
            }
            json!({
                "limits": {NODES: max},
                "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": period(wait)},
            })
        }
    }
}
