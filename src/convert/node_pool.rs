//! From another provider's NodePool to one whose class is ours. Its spec stays as it was written.

use engine::schedule::size_labels;
use itertools::Itertools;
use machinist::api::karpenter::v1::MachineClassRef;
use machinist::api::labels::{INSTANCE_TYPE, REGION, ZONE, unaliased};
use machinist::api::manifest::ManifestError;
use machinist::api::{self, KubeletConfiguration};
use serde_json::{Map, Value, json};

use super::source::other_fields;
use super::{Conversion, Options, Source};

/// Providers' classes have the kubelet's settings under one of these names.
const KUBELET_FIELDS: [&str; 2] = ["kubelet", "kubeletConfiguration"];

pub fn convert(source: &mut Source, options: &Options) -> Result<Conversion, ManifestError> {
    let manifest = source.manifest;
    let mut spec = manifest.object["spec"].clone();
    let reference = spec["template"]["spec"]["nodeClassRef"].clone();
    let name = reference["name"]
        .as_str()
        .ok_or_else(|| manifest.error("spec.template.spec.nodeClassRef.name: it must have one"))?;
    let kind = reference["kind"].as_str().unwrap_or("NodeClass");

    let own_kubelet = match manifest.version.as_str() {
        "v1" => Value::Null,
        "v1beta1" => upgrade(source, &mut spec),
        _ => return Err(manifest.error("apiVersion: only karpenter.sh/v1 and v1beta1 can be converted")),
    };
    if spec["template"]["spec"]["requirements"].is_null() {
        spec["template"]["spec"]["requirements"] = json!([]);
    }
    let class = source.referent(kind, name).map(|class| &class.object["spec"]);
    let given = KUBELET_FIELDS.iter().find_map(|field| class?.get(field));
    let kubelet =
        known_settings(source, if own_kubelet.is_null() { given.unwrap_or(&Value::Null) } else { &own_kubelet });

    let machine_class = options.machine_class.clone().unwrap_or(MachineClassRef { namespace: None, name: name.into() });
    let lost = match class.map(|class| other_fields(class, &KUBELET_FIELDS).join(", ")) {
        Some(fields) if fields.is_empty() => String::new(),
        Some(fields) => format!(" That has to stand for {fields} of {kind} {name}."),
        None if !own_kubelet.is_null() => String::new(),
        None => format!(" {kind} {name} is not in the input, so any settings for the kubelet are left out."),
    };
    source.warn(format!("its VMs are now made of MachineClass {}.{lost}", machine_class.name));
    warn_of_requirements(source, &spec["template"]["spec"]["requirements"]);
    if options.name.is_none() {
        source
            .warn("the group of a nodeClassRef cannot be edited. In a cluster that has this pool, give a new --name.");
    }
    Ok(Conversion {
        class_name: own_kubelet.is_null().then(|| name.into()),
        kubelet,
        ..Conversion::new(spec, machine_class)
    })
}

/// Rewrites a spec of `v1beta1`, and returns the kubelet's settings, which that version has in the pool.
fn upgrade(source: &mut Source, spec: &mut Value) -> Value {
    let kubelet = spec["template"]["spec"]["kubelet"].clone();
    if other_fields(&spec["template"]["spec"]["resources"], &[]).next().is_some() {
        source.warn("a NodePool has nothing for spec.template.spec.resources.");
    }
    let expiry =
        spec.get_mut("disruption").and_then(Value::as_object_mut).and_then(|fields| fields.remove("expireAfter"));
    json_patch::merge(
        spec,
        &json!({"template": {"spec": {"kubelet": null, "resources": null, "expireAfter": expiry}}}),
    );
    if spec["disruption"]["consolidationPolicy"] == "WhenUnderutilized" {
        spec["disruption"]["consolidationPolicy"] = "WhenEmptyOrUnderutilized".into();
    }
    kubelet
}

/// Returns the settings that a NodeClass has too.
fn known_settings(source: &mut Source, kubelet: &Value) -> Value {
    let mut known = Map::new();
    for (field, value) in kubelet.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        match api::read_strictly::<KubeletConfiguration>("kubelet", &json!({field: value})) {
            Ok(_) => drop(known.insert(field.clone(), value.clone())),
            Err(invalid) => source.warn(format!("a setting is left out: {invalid}")),
        }
    }
    known.into()
}

fn warn_of_requirements(source: &mut Source, requirements: &Value) {
    let all = requirements.as_array().into_iter().flatten();
    let keys = all.filter_map(|requirement| Some((requirement["key"].as_str()?, requirement["values"][0].is_string())));
    for (key, has_values) in keys.unique() {
        let domain = key.split('/').next().unwrap_or_default();
        let is_providers =
            domain.starts_with("karpenter.") && domain != "karpenter.sh" || domain == "eks.amazonaws.com";
        if has_values && [INSTANCE_TYPE, ZONE, REGION].contains(&unaliased(key)) {
            source.warn(format!("the values of {key} have to be those of this cloud."));
        } else if is_providers && !size_labels::is_one(key) {
            source.warn(format!("{key} chooses no instance type, unless the driver gives its types that label."));
        }
    }
}
