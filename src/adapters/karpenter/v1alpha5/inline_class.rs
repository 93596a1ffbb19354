//! A Provisioner's inline `spec.provider`, as the MachineClass that it is stored as.

use kube::Resource;
use machinist::api::gardener::MachineClass;
use machinist::api::karpenter::inline_class::{FIELD, class_fields};
use machinist::api::{self, Invalid, names};
use machinist::cluster::{Error, Key, Meta, patch};
use serde_json::{Map, Value, json};

use super::KarpenterProvisioner;

pub fn inline(provisioner: &KarpenterProvisioner) -> Option<&Map<String, Value>> {
    provisioner.wire.spec.as_ref().ok()?.provider.as_ref()
}

pub fn class_key(provisioner: &KarpenterProvisioner) -> Key {
    Key::new(&provisioner.api.context.settings.default_class_namespace, &format!("provisioner-{}", provisioner.name()))
}

pub async fn write(provisioner: &KarpenterProvisioner) -> Result<(), Error> {
    let Some(inline) = inline(provisioner).filter(|_| !provisioner.deleted) else { return Ok(()) };
    let key = class_key(provisioner);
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
    let class = new_class(class_fields(inline)?, provisioner, &class_key(provisioner));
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
