//! A Provisioner's inline `spec.provider`, as the MachineClass that it is stored as.

use kube::Resource;
use machinist::api::gardener::{ClassSpec, MachineClass};
use machinist::api::labels::Labels;
use machinist::api::{self, Invalid, Kind, names};
use machinist::cluster::{Error, Key, Meta, patch};
use serde_json::{Map, Value, json};

use super::KarpenterProvisioner;
use crate::fleet::pool::Provisioner;

const FIELD: &str = "spec.provider";
const CLASS_FIELDS: [&str; 5] = ["provider", "providerSpec", "secretRef", "credentialsSecretRef", "nodeTemplate"];

pub fn inline(provisioner: &KarpenterProvisioner) -> Option<&Map<String, Value>> {
    provisioner.wire.spec.as_ref().ok()?.provider.as_ref()
}

pub async fn write(provisioner: &KarpenterProvisioner) -> Result<(), Error> {
    let Some(inline) = inline(provisioner).filter(|_| !provisioner.deleted) else { return Ok(()) };
    let Ok(key) = provisioner.class() else { return Ok(()) };
    let wanted = class_fields(inline)?;
    let classes = &provisioner.api.context.classes.cache;
    match classes.get(&key) {
        None => classes.create_json(&key, &new_class(wanted, provisioner, &key)).await.map(drop),
        Some(class) if class.is_owned_by(provisioner) => {
            let mut annotations = class.annotations.clone();
            annotations.retain(|key, _| names::is_own(key) && key != names::ALLOW_SWEEP);
            let mut stored = class.spec.as_ref().map_or_else(|_| json!({}), |spec| json!(spec));
            stored["metadata"]["annotations"] = json!(annotations);
            classes.amend(&class, patch::between(&stored, &wanted)).await.map(drop)
        }
        Some(_) => Ok(()),
    }
}

pub fn assume(provisioner: &KarpenterProvisioner) -> Result<(), Invalid> {
    let Some(inline) = inline(provisioner) else { return Ok(()) };
    let class = new_class(class_fields(inline)?, provisioner, &provisioner.class()?);
    provisioner.api.context.classes.cache.assume(api::read(FIELD, &class)?);
    Ok(())
}

fn new_class(mut fields: Value, provisioner: &Meta, key: &Key) -> Value {
    let metadata =
        json!({"namespace": key.namespace, "name": key.name, "ownerReferences": [provisioner.as_controller()]});
    let envelope =
        json!({"apiVersion": MachineClass::api_version(&()), "kind": MachineClass::kind(&()), "metadata": metadata});
    json_patch::merge(&mut fields, &envelope);
    fields
}

/// Validates the inline provider, and returns it as a MachineClass's fields. Of its metadata, only our annotations
/// count.
fn class_fields(inline: &Map<String, Value>) -> Result<Value, Invalid> {
    let is_known = |key: &str| CLASS_FIELDS.contains(&key) || ["apiVersion", "kind", "metadata"].contains(&key);
    if let Some(unknown) = inline.keys().find(|key| !is_known(key)) {
        return Err(Invalid::new(
            format!("{FIELD}.{unknown}"),
            format!("a MachineClass has only {}", CLASS_FIELDS.join(", ")),
        ));
    }
    let inline = Value::from(inline.clone());
    let spec: ClassSpec = api::read(FIELD, &inline)?;
    MachineClass::validate(&spec)
        .map_err(|Invalid { field, problem }| Invalid::new(format!("{FIELD}.{field}"), problem))?;
    let annotations: Option<Labels> =
        api::read(&format!("{FIELD}.metadata.annotations"), &inline["metadata"]["annotations"])?;
    let mut fields = json!(spec);
    fields["metadata"]["annotations"] =
        annotations.into_iter().flatten().filter(|(key, _)| names::is_own(key)).collect();
    Ok(fields)
}
