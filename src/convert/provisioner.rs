//! From a Provisioner to the NodePool that adopts its Machines. None of them may drift or expire for that.

use std::time::Duration;

use kube::Resource;
use machinist::api::gardener::MachineClass;
use machinist::api::karpenter::v1::MachineClassRef;
use machinist::api::karpenter::{self, Provisioner, ProvisionerSpec, Requirement, inline_class, names};
use machinist::api::labels::unaliased;
use machinist::api::manifest::ManifestError;
use machinist::api::{Invalid, names as own};
use serde_json::{Value, json};

use super::source::spec_of;
use super::{Conversion, Options, Source, period};

pub fn convert(source: &mut Source, options: &Options) -> Result<Conversion, ManifestError> {
    let manifest = source.manifest;
    let name = manifest.name().unwrap_or_default();
    let spec = spec_of::<Provisioner>(manifest)?;
    let annotations = source.annotations()?;
    karpenter::budget(&annotations, None).map_err(|invalid| manifest.error(invalid))?;
    let (machine_class, new_machine_class) = class(name, &spec, options).map_err(|invalid| manifest.error(invalid))?;
    if options.machine_class.is_some() {
        source.warn("its machines will be replaced, unless --machine-class makes the same VMs as its own class.");
    }
    source.warn(format!(
        "new Nodes have the label {} in place of {}. Change the pods that select by it.",
        names::NODE_POOL,
        names::PROVISIONER
    ));

    let after = |seconds: Option<u64>| seconds.map_or("Never".into(), |seconds| period(Duration::from_secs(seconds)));
    let consolidates = spec.consolidation.as_ref().is_some_and(|consolidation| consolidation.enabled == Some(true));
    let pool = json!({
        "template": {
            "metadata": {"labels": spec.labels, "annotations": spec.annotations},
            "spec": {
                "requirements": requirements(&spec),
                "taints": Some(&spec.taints).filter(|taints| !taints.is_empty()),
                "startupTaints": Some(&spec.startup_taints).filter(|taints| !taints.is_empty()),
                "expireAfter": after(spec.ttl_seconds_until_expired),
            },
        },
        "disruption": {
            "consolidationPolicy": if consolidates { "WhenEmptyOrUnderutilized" } else { "WhenEmpty" },
            "consolidateAfter": after(if consolidates { Some(0) } else { spec.ttl_seconds_after_empty }),
            "budgets": [{"nodes": annotations.get(own::BUDGET).map_or("10%", |nodes| nodes.trim())}],
        },
        "limits": manifest.object["spec"]["limits"]["resources"],
        "weight": spec.weight,
    });
    Ok(Conversion {
        annotations: json!({own::ADOPTS: name, own::BUDGET: null}),
        kubelet: manifest.object["spec"]["kubeletConfiguration"].clone(),
        new_machine_class,
        ..Conversion::new(pool, machine_class)
    })
}

/// Spells out what a Provisioner takes for granted, since a NodePool that is silent may buy spot capacity.
fn requirements(spec: &ProvisionerSpec) -> Vec<Requirement> {
    let is_given = |key: &str| {
        let required = spec.requirements.iter().map(|requirement| &requirement.key);
        required.chain(spec.labels.keys()).any(|given| unaliased(given) == key)
    };
    let defaults = ProvisionerSpec::DEFAULT_LABELS.into_iter().filter(|(key, _)| !is_given(key));
    spec.requirements.iter().cloned().chain(defaults.map(|(key, value)| Requirement::equal(key, value))).collect()
}

/// Returns the reference to the class, and the class itself if the Provisioner has it inline.
fn class(name: &str, spec: &ProvisionerSpec, options: &Options) -> Result<(MachineClassRef, Option<Value>), Invalid> {
    let hint = |Invalid { field, problem }| Invalid::new(field, format!("{problem}; --machine-class names another"));
    match (&options.machine_class, &spec.provider_ref) {
        (Some(given), _) => Ok((given.clone(), None)),
        (None, Some(class)) => Ok((MachineClassRef::of(class, "spec.providerRef").map_err(hint)?, None)),
        (None, None) => {
            // The class that the manager has stored goes with the Provisioner, so the copy has a name of its own.
            let name = format!("nodepool-{}", options.name.as_deref().unwrap_or(name));
            let mut class = inline_class::class_fields(&spec.provider.clone().unwrap_or_default()).map_err(hint)?;
            let annotations = Some(class["metadata"]["annotations"].take()).filter(|all| *all != json!({}));
            let envelope = json!({
                "apiVersion": MachineClass::api_version(&()),
                "kind": MachineClass::kind(&()),
                "metadata": {"namespace": options.namespace, "name": name, "annotations": annotations},
            });
            json_patch::merge(&mut class, &envelope);
            Ok((MachineClassRef { namespace: Some(options.namespace.clone()), name }, Some(class)))
        }
    }
}
