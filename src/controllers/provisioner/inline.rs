//! An inline provider becomes a MachineClass, so that its Secrets are protected and its VMs swept like any other's.

use kube::Resource;
use machinist::api::gardener::{ClassSpec, MachineClass};
use machinist::api::karpenter::Provisioner;
use machinist::api::{self, Invalid, Kind};
use machinist::cluster::{Error, Key, Stored, patch};
use serde_json::{Map, Value, json};

use super::Provisioning;

const CLASS_FIELDS: [&str; 5] = ["provider", "providerSpec", "secretRef", "credentialsSecretRef", "nodeTemplate"];

pub fn new_class(mut class: Value, provisioner: &Stored<Provisioner>, key: &Key) -> Value {
    let metadata =
        json!({"namespace": key.namespace, "name": key.name, "ownerReferences": [provisioner.as_controller()]});
    let envelope =
        json!({"apiVersion": MachineClass::api_version(&()), "kind": MachineClass::kind(&()), "metadata": metadata});
    json_patch::merge(&mut class, &envelope);
    class
}

impl Provisioning {
    pub(super) async fn write_class(&self, provisioner: &Stored<Provisioner>) -> Result<Result<(), Invalid>, Error> {
        let inline =
            provisioner.spec.as_ref().ok().and_then(|spec| spec.provider.as_ref()).filter(|_| !provisioner.deleted);
        let (Some(inline), Ok(key)) = (inline, self.class_of(provisioner)) else { return Ok(Ok(())) };
        let wanted = match read_inline(inline) {
            Ok(wanted) => wanted,
            Err(invalid) => return Ok(Err(invalid)),
        };
        let classes = &self.context.classes.cache;
        match classes.get(&key) {
            None => drop(classes.create_json(&key, &new_class(wanted, provisioner, &key)).await?),
            Some(class) if class.owners.iter().any(|owner| *owner.uid == *provisioner.id.uid) => {
                let mut stored = class.spec.as_ref().map_or_else(|_| json!({}), |spec| json!(spec));
                let mut annotations = class.annotations.clone();
                annotations.retain(|key, _| key.starts_with("machinist/") && key != api::gardener::names::ALLOW_SWEEP);
                stored["metadata"]["annotations"] = json!(annotations);
                classes.amend(&class, patch::between(&stored, &wanted)).await?;
            }
            Some(_) => {}
        }
        Ok(Ok(()))
    }
}

/// As the fields of a MachineClass. Of its metadata, our annotations are taken.
pub fn read_inline(inline: &Map<String, Value>) -> Result<Value, Invalid> {
    const FIELD: &str = "spec.provider";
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
    let annotations: Option<api::labels::Labels> =
        api::read(&format!("{FIELD}.metadata.annotations"), &inline["metadata"]["annotations"])?;
    let mut class = json!(spec);
    class["metadata"]["annotations"] =
        annotations.into_iter().flatten().filter(|(key, _)| key.starts_with("machinist/")).collect();
    Ok(class)
}
