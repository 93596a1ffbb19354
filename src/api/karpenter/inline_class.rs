//! A Provisioner's `spec.provider`, which has the fields of a MachineClass.

use serde_json::{Map, Value, json};

use crate::api::gardener::{ClassSpec, MachineClass};
use crate::api::labels::Labels;
use crate::api::{self, Invalid, Kind, names};

pub const FIELD: &str = "spec.provider";
const CLASS_FIELDS: [&str; 5] = ["provider", "providerSpec", "secretRef", "credentialsSecretRef", "nodeTemplate"];

/// Validates the inline provider, and returns it as a MachineClass's fields. Of its metadata, only our annotations
/// count.
pub fn class_fields(inline: &Map<String, Value>) -> Result<Value, Invalid> {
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
