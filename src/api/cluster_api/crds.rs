//! The CRDs of Cluster API. They serve v1beta1 beside v1beta2 with no webhook: the API server only changes
//! `apiVersion`, and both versions have the fields of both.

use itertools::Itertools;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use serde_json::{Value, json};

use super::{Cluster, Machine, MachineDeployment, MachineDrainRule, MachineHealthCheck, MachineSet, names};

const IPAM_GROUP: &str = "ipam.cluster.x-k8s.io";

/// A manager serves the API if these kinds are installed, and does without the others.
pub const REQUIRED_KINDS: [&str; 4] = ["MachineDeployment", "MachineHealthCheck", "Machine", "MachineSet"];

pub fn definitions() -> Vec<CustomResourceDefinition> {
    let refusal =
        json!([{"rule": "false", "message": "machinist does not serve MachinePools: use a MachineDeployment"}]);
    let own = [
        Cluster::crd(),
        MachineDeployment::crd(),
        MachineDrainRule::crd(),
        MachineHealthCheck::crd(),
        Machine::crd(),
        MachineSet::crd(),
    ];
    let for_others = [
        for_other_programs(IPAM_GROUP, "IPAddressClaim", "ipaddressclaims", &Value::Null),
        for_other_programs(IPAM_GROUP, "IPAddress", "ipaddresses", &Value::Null),
        for_other_programs(names::GROUP, "MachinePool", "machinepools", &refusal),
    ];
    let all = own.into_iter().map(|crd| json!(crd)).chain(for_others).map(with_v1beta1);
    let all = all.sorted_by_key(|crd| crd["metadata"]["name"].to_string());
    all.map(|crd| serde_json::from_value(crd).expect("it is still a CRD")).collect()
}

/// Returns the CRD of a kind that we do nothing with. Providers and clusterctl fail unless they can list it.
fn for_other_programs(group: &str, kind: &str, plural: &str, rules: &Value) -> Value {
    let open = json!({"type": "object", "description": "machinist does not read it.", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({
        "type": "object",
        "description": "This kind exists since providers and clusterctl list it.",
        "properties": {"spec": open, "status": open},
        "x-kubernetes-validations": rules,
    });
    json!({
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.to_lowercase()},
            "versions": [{"name": "v1beta2", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}, "subresources": {"status": {}}}],
        },
    })
}

fn with_v1beta1(mut crd: Value) -> Value {
    let mut newer = crd["spec"]["versions"][0].take();
    if crd["spec"]["names"]["kind"] == "Machine" {
        // The manager adds the other version's spelling to these, which must not conflict with the user's next apply.
        let spec = &mut newer["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
        spec["infrastructureRef"]["x-kubernetes-map-type"] = "granular".into();
        spec["bootstrap"]["properties"]["configRef"]["x-kubernetes-map-type"] = "granular".into();
    }
    let mut older = newer.clone();
    older["name"] = "v1beta1".into();
    older["storage"] = false.into();
    let kind = crd["spec"]["names"]["kind"].as_str().unwrap_or_default();
    if let Some(columns) = v1beta1_columns(kind) {
        older["additionalPrinterColumns"] = columns;
    }
    if kind == "Cluster" {
        let schema = &mut older["schema"]["openAPIV3Schema"];
        schema["required"].take();
        // A client of v1beta1 expects a map here, and could read no Cluster that had the list.
        schema["properties"]["status"]["properties"].as_object_mut().map(|status| status.remove("failureDomains"));
    }
    // The defaults are all those of v1beta1's fields, which an object of v1beta2 should not show.
    remove_defaults(&mut newer["schema"]["openAPIV3Schema"]);
    for version in [&mut newer, &mut older] {
        // Providers' templates contain `matchLabels: null`, which server-side apply accepts only for a field that has a
        // default.
        let labels = "/schema/openAPIV3Schema/properties/spec/properties/selector/properties/matchLabels";
        if let Some(labels) = version.pointer_mut(labels) {
            labels["default"] = json!({});
        }
    }
    crd["spec"]["versions"] = json!([newer, older]);
    crd
}

fn remove_defaults(schema: &mut Value) {
    let Some(schema) = schema.as_object_mut() else { return };
    schema.remove("default");
    let properties = schema.get_mut("properties").and_then(Value::as_object_mut);
    properties.into_iter().flat_map(|properties| properties.values_mut()).for_each(remove_defaults);
}

/// Returns the columns of a kind whose columns differ between the versions.
fn v1beta1_columns(kind: &str) -> Option<Value> {
    let column = |name: &str, kind: &str, path: &str| json!({"name": name, "type": kind, "jsonPath": path});
    let text = |name, path| column(name, "string", path);
    let count = |name, field: &str| column(name, "integer", &format!(".status.{field}"));
    let cluster = text("Cluster", ".spec.clusterName");
    let desired = json!({"name": "Desired", "type": "integer", "jsonPath": ".spec.replicas", "priority": 10});
    let [replicas, ready] = [count("Replicas", "replicas"), count("Ready", "readyReplicas")];
    let phase = text("Phase", ".status.phase");
    let age = column("Age", "date", ".metadata.creationTimestamp");
    let version = text("Version", ".spec.template.spec.version");
    Some(match kind {
        "MachineDeployment" => {
            let [updated, unavailable] =
                [count("Updated", "updatedReplicas"), count("Unavailable", "unavailableReplicas")];
            json!([cluster, desired, replicas, ready, updated, unavailable, phase, age, version])
        }
        "MachineSet" => {
            json!([cluster, desired, replicas, ready, count("Available", "availableReplicas"), age, version])
        }
        "Machine" => {
            let [node, provider_id] =
                [text("NodeName", ".status.nodeRef.name"), text("ProviderID", ".spec.providerID")];
            json!([cluster, node, provider_id, phase, age, text("Version", ".spec.version")])
        }
        "MachineHealthCheck" => {
            let [expected, healthy] =
                [count("ExpectedMachines", "expectedMachines"), count("CurrentHealthy", "currentHealthy")];
            json!([cluster, expected, text("MaxUnhealthy", ".spec.maxUnhealthy"), healthy, age])
        }
        _ => return None,
    })
}
