//! `machinist convert`: from other kinds of pool to a NodePool and its NodeClass. It reads manifests, and no cluster.

mod node_group;
mod node_pool;
mod provisioner;
mod source;
#[cfg(test)]
mod tests;

use std::time::Duration;

use kube::Resource;
use machinist::api::gardener::standalone::MachineTemplate;
use machinist::api::karpenter::v1::{MachineClassRef, NodeClass, NodeClassRef, NodePool};
use machinist::api::manifest::{Manifest, ManifestError};
use machinist::api::{self, Invalid, Kind, cluster_api, gardener, karpenter, labels};
use serde_json::{Value, json};

use self::source::Source;

pub struct Options {
    /// This overrides the class that an object uses.
    pub machine_class: Option<MachineClassRef>,
    /// This overrides the object's own name.
    pub name: Option<String>,
    pub namespace: String,
}

#[derive(Default)]
pub struct Converted {
    /// Each class comes before its pool.
    pub objects: Vec<Value>,
    pub pools: usize,
    /// What could not be carried over, and what has to be done by hand.
    pub warnings: Vec<String>,
}

/// What one object turns into. Null fields are left out.
struct Conversion {
    /// The NodePool's spec, without its reference to the class.
    spec: Value,
    /// Annotations for the NodePool, beside those that it takes over.
    annotations: Value,
    /// The NodeClass's name, if it is not the pool's.
    class_name: Option<String>,
    machine_class: MachineClassRef,
    kubelet: Value,
    /// A MachineClass that has to be applied too.
    new_machine_class: Option<Value>,
}

impl Conversion {
    fn new(spec: Value, machine_class: MachineClassRef) -> Self {
        Self {
            spec,
            annotations: json!({}),
            class_name: None,
            machine_class,
            kubelet: Value::Null,
            new_machine_class: None,
        }
    }
}

pub fn convert(manifests: &[Manifest], options: &Options) -> Result<Converted, ManifestError> {
    let mut converted = Converted::default();
    for manifest in manifests {
        let mut source = Source::new(manifest, manifests);
        let conversion = if manifest.is::<karpenter::Provisioner>() {
            provisioner::convert(&mut source, options)?
        } else if manifest.is::<gardener::MachineDeployment>() {
            node_group::convert_gardener(&mut source, options)?
        } else if manifest.is::<cluster_api::MachineDeployment>() {
            node_group::convert_cluster_api(&mut source, options)?
        } else if manifest.is::<NodePool>() && NodePool::is_foreign(&manifest.object["spec"]) {
            node_pool::convert(&mut source, options)?
        } else {
            let is_referred_to = manifest.is::<gardener::MachineClass>()
                || manifest.is::<MachineTemplate>()
                || manifest.kind.ends_with("NodeClass");
            if !is_referred_to {
                converted.warnings.push(format!("{} is left out: there is nothing to convert.", source.title()));
            }
            continue;
        };
        for object in objects(&mut source, conversion, options).map_err(|invalid| manifest.error(invalid))? {
            converted.add(object).map_err(|problem| manifest.error(problem))?;
        }
        converted.pools += 1;
        converted.warnings.extend(source.into_warnings());
    }
    Ok(converted)
}

impl Converted {
    /// Several pools may share a class.
    fn add(&mut self, object: Value) -> Result<(), String> {
        let identity = |object: &Value| (object["kind"].clone(), object["metadata"]["name"].clone());
        match self.objects.iter().find(|earlier| identity(earlier) == identity(&object)) {
            None => self.objects.push(object),
            Some(earlier) if *earlier == object => {}
            Some(_) => {
                let [kind, name] =
                    [&object["kind"], &object["metadata"]["name"]].map(|text| text.as_str().unwrap_or_default());
                return Err(format!(
                    "an earlier object also turns into {kind} {name}: convert them one by one, with --name"
                ));
            }
        }
        Ok(())
    }
}

fn objects(source: &mut Source, conversion: Conversion, options: &Options) -> Result<Vec<Value>, Invalid> {
    let Conversion { mut spec, annotations, class_name, machine_class, kubelet, new_machine_class } = conversion;
    let name = options.name.as_deref().or(source.manifest.name());
    let name = name.filter(|name| labels::is_domain(name) && labels::is_value(name));
    let name =
        name.ok_or_else(|| Invalid::new("metadata.name", "a NodePool's must be at most 63 of a-z, 0-9, '-' and '.'"))?;
    let class_name = class_name.as_deref().unwrap_or(name);

    spec["template"]["spec"]["nodeClassRef"] = json!(NodeClassRef::ours(class_name));
    let mut metadata = source.metadata();
    json_patch::merge(&mut metadata, &json!({"name": name, "annotations": annotations}));
    let class = json!({"machineClassRef": machine_class, "kubelet": kubelet});
    let class = checked::<NodeClass>(&json!({"name": class_name}), &class)?;
    Ok(new_machine_class.into_iter().chain([class, checked::<NodePool>(&metadata, &spec)?]).collect())
}

/// Returns the object, if a manager would accept it.
fn checked<K: Kind + Resource<DynamicType = ()>>(metadata: &Value, spec: &Value) -> Result<Value, Invalid> {
    let object = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "spec": spec});
    let object = tidied(object);
    let checked = api::read_strictly("spec", &object["spec"]).and_then(|spec| K::validate(&spec));
    checked.map_err(|Invalid { field, problem }| Invalid::new(format!("as a {}, {field}", K::kind(&())), problem))?;
    Ok(object)
}

/// Leaves out the fields that are null or an empty object, and quotes fractions, which the API server takes only as text.
fn tidied(value: Value) -> Value {
    match value {
        Value::Object(fields) => {
            let fields = fields.into_iter().map(|(name, field)| (name, tidied(field)));
            fields.filter(|(_, field)| !field.is_null() && *field != json!({})).collect()
        }
        Value::Array(items) => items.into_iter().map(tidied).collect(),
        Value::Number(fraction) if fraction.is_f64() => fraction.to_string().into(),
        other => other,
    }
}

/// Spells a duration in the largest unit that divides it.
fn period(duration: Duration) -> String {
    match duration.as_secs() {
        seconds if seconds == 0 || seconds % 60 != 0 => format!("{seconds}s"),
        seconds if seconds % 3600 != 0 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    }
}
