//! A recording: what a release had stored in the cluster and in the cloud at one moment.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::civil::DateTime;
use jiff::{SignedDuration, Timestamp};
use regex_lite::{Captures, Regex};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::harness::objects::name;
use crate::harness::{World, etcd};

/// The built-in objects that are recorded: the prefix of their keys in etcd, and their kind.
const BUILT_IN: [(&str, &str); 10] = [
    // This namespace's uid is the default name of the installation.
    ("namespaces/kube-system", "Namespace"),
    ("minions/", "Node"),
    ("pods/", "Pod"),
    ("deployments/", "Deployment"),
    ("replicasets/", "ReplicaSet"),
    ("poddisruptionbudgets/", "PodDisruptionBudget"),
    ("serviceaccounts/default/default", "ServiceAccount"),
    ("secrets/", "Secret"),
    ("configmaps/default/machinist-", "ConfigMap"),
    ("configmaps/kube-system/cluster-autoscaler-", "ConfigMap"),
];
/// The keys in etcd of custom resources begin with their group, which ends in one of these.
const GROUPS: [&str; 5] =
    ["machinist.dev", "machine.sapcloud.io", "x-k8s.io", "karpenter.sh", "extensions.gardener.cloud"];
const CLOUD_STATE: &str = "vms.jsonl";

/// One line of a recording's file.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Entry {
    RecordedAt(Timestamp),
    Object {
        key: String,
        value: Value,
    },
    /// A line of the simulated cloud's state file.
    Vm(Value),
    /// A request that changed something in OpenStack, and the ID of what it made.
    Request {
        method: String,
        path: String,
        body: Value,
        created: Option<String>,
    },
    /// A value that differs between two OpenStack rigs or projects, such as an image's ID.
    Variable {
        name: String,
        value: String,
    },
}

pub struct Recording(pub Vec<Entry>);

impl Recording {
    pub async fn of(world: &World) -> Self {
        let mut entries = vec![Entry::RecordedAt(Timestamp::now())];
        for (key, entry) in etcd::entries(&world.sandbox).await {
            let (first, name) = key.split_once('/').unwrap_or_default();
            let mut value = if let Some((_, kind)) = BUILT_IN.iter().find(|(start, _)| key.starts_with(start)) {
                world.get(kind, name).await
            } else if GROUPS.iter().any(|group| first.ends_with(group)) {
                serde_json::from_slice(&BASE64_STANDARD.decode(entry["value"].as_str().unwrap()).unwrap()).unwrap()
            } else {
                continue;
            };
            if let Some(metadata) = value.get_mut("metadata").and_then(Value::as_object_mut) {
                // The API server maintains these two fields itself.
                metadata.remove("managedFields");
                metadata.remove("resourceVersion");
                entries.push(Entry::Object { key, value: with_plain_data(value) });
            }
        }
        let journal = std::fs::read_to_string(world.sandbox.path(CLOUD_STATE)).unwrap();
        let changes = journal.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let vms: BTreeMap<String, Value> = changes.map(|vm| (name_of_vm(&vm), vm)).collect();
        entries.extend(vms.into_values().map(Entry::Vm));
        Self(entries)
    }

    /// Reads a recording, and moves every time in it forward by the recording's age, as if the upgrade took no time.
    pub fn load(format: &str, name: &str) -> Self {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/formats").join(format);
        let text = std::fs::read_to_string(folder.join(name).with_extension("jsonl")).unwrap();
        let Some(Entry::RecordedAt(then)) = Self::parse(&text).0.into_iter().next() else {
            panic!("the recording {name} does not begin with its time");
        };
        Self::parse(&shift_times(&text, Timestamp::now().as_second() - then.as_second()))
    }

    /// Writes the recording to the folder that `MACHINIST_RECORD_TO` names.
    pub fn save(&self, name: &str) {
        let folder = PathBuf::from(std::env::var_os("MACHINIST_RECORD_TO").expect("set MACHINIST_RECORD_TO"));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join(name).with_extension("jsonl"), self.text()).unwrap();
    }

    fn parse(text: &str) -> Self {
        Self(text.lines().map(|line| serde_json::from_str(line).unwrap()).collect())
    }

    fn text(&self) -> String {
        self.0.iter().map(|entry| serde_json::to_string(entry).unwrap() + "\n").collect()
    }

    pub fn replace(&mut self, old: &str, new: &str) {
        *self = Self::parse(&self.text().replace(old, new));
    }

    /// Returns the objects of this kind, in any API.
    pub fn objects(&self, kind: &str) -> Vec<&Value> {
        let objects = self.0.iter().filter_map(|entry| match entry {
            Entry::Object { value, .. } => Some(value),
            _ => None,
        });
        objects.filter(|object| object["kind"] == kind).collect()
    }

    /// Returns the objects of this kind whose names begin with the `pool`'s name.
    pub fn of_pool(&self, pool: &str, kind: &str) -> Vec<&Value> {
        self.objects(kind).into_iter().filter(|object| name(object).starts_with(pool)).collect()
    }

    /// Writes the objects straight to etcd, since the API server would give each a new uid. The cloud must not run yet.
    pub async fn restore(&self, world: &World) {
        let mut puts = Vec::new();
        let mut journal = String::new();
        for entry in &self.0 {
            match entry {
                Entry::Object { key, value } => puts.push(etcd::put(key, &with_encoded_data(value.clone()))),
                Entry::Vm(vm) => journal += &(vm.to_string() + "\n"),
                _ => {}
            }
        }
        etcd::apply(&world.sandbox, &puts).await;
        world.sandbox.write(CLOUD_STATE, &journal).unwrap();
    }
}

fn name_of_vm(vm: &Value) -> String {
    format!("{} {}", vm["name"], vm["providerID"])
}

/// A Secret is recorded as text, so that the times and IDs in it can be replaced like all others.
fn with_plain_data(object: Value) -> Value {
    convert_secret(object, ["data", "stringData"], |text| {
        String::from_utf8(BASE64_STANDARD.decode(text).unwrap()).unwrap()
    })
}

fn with_encoded_data(object: Value) -> Value {
    convert_secret(object, ["stringData", "data"], |text| BASE64_STANDARD.encode(text))
}

fn convert_secret(mut object: Value, [from, to]: [&str; 2], convert: impl Fn(&str) -> String) -> Value {
    if object["kind"] == "Secret"
        && let Some(Value::Object(data)) = object.as_object_mut().unwrap().remove(from)
    {
        object[to] = data.into_iter().map(|(key, value)| (key, json!(convert(value.as_str().unwrap())))).collect();
    }
    object
}

/// Moves the RFC 3339 times, and the Unix times that the autoscaler's taints have as values.
fn shift_times(text: &str, seconds: i64) -> String {
    let times = Regex::new(r#"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)|"value":"(\d{10})""#).unwrap();
    let shift = |found: &Captures| match found.get(1) {
        Some(time) => (time.as_str().parse::<DateTime>().unwrap() + SignedDuration::from_secs(seconds)).to_string(),
        None => format!(r#""value":"{}""#, found[2].parse::<i64>().unwrap() + seconds),
    };
    times.replace_all(text, shift).into_owned()
}

#[test]
fn times_are_shifted_wherever_they_stand() {
    let before = r#"{"a":"{\"since\":\"2026-12-31T23:59:59.5Z\"}","value":"1800000000"}"#;
    assert_eq!(shift_times(before, 61), r#"{"a":"{\"since\":\"2027-01-01T00:01:00.5Z\"}","value":"1800000061"}"#);
}
