//! Reads and writes etcd directly. The running API server sees the changes through its watch.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use machinist::sandbox::Sandbox;
use serde_json::{Value, json};

use super::http_client;

const PREFIX: &str = "/registry/";
const AFTER_PREFIX: &str = "/registry0";
const OPERATIONS_PER_TRANSACTION: usize = 128;

async fn call(sandbox: &Sandbox, method: &str, request: Value) -> Value {
    let reply = http_client().post(format!("{}/v3/kv/{method}", sandbox.etcd())).json(&request).send().await;
    reply.unwrap().error_for_status().unwrap().json().await.unwrap()
}

/// Returns all of etcd's entries, by their keys below `/registry/`.
pub async fn entries(sandbox: &Sandbox) -> BTreeMap<String, Value> {
    let range = json!({"key": BASE64_STANDARD.encode(PREFIX), "range_end": BASE64_STANDARD.encode(AFTER_PREFIX)});
    let entries: Vec<Value> = serde_json::from_value(call(sandbox, "range", range).await["kvs"].take()).unwrap();
    let key = |entry: &Value| BASE64_STANDARD.decode(entry["key"].as_str().unwrap()).unwrap().split_off(PREFIX.len());
    entries.into_iter().map(|entry| (String::from_utf8(key(&entry)).unwrap(), entry)).collect()
}

/// Returns the operation that stores the object at this key below `/registry/`. The API server reads any kind as JSON.
pub fn put(key: &str, object: &Value) -> Value {
    let [key, value] = [format!("{PREFIX}{key}"), object.to_string()].map(|text| BASE64_STANDARD.encode(text));
    json!({"request_put": {"key": key, "value": value}})
}

pub async fn apply(sandbox: &Sandbox, operations: &[Value]) {
    for operations in operations.chunks(OPERATIONS_PER_TRANSACTION) {
        call(sandbox, "txn", json!({"success": operations})).await;
    }
}
