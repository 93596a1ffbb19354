//! JSON merge patches that hold only what changed.

use serde::Serialize;
use serde_json::{Map, Value, json};

/// Returns the patch that turns `old` into `new`, or `None` if they are the same. Stored fields that neither value has
/// are left alone.
pub fn between<T: Serialize>(old: &T, new: &T) -> Option<Value> {
    difference(&json!(old), json!(new))
}

/// Returns the patch that adds `finalizer` if `held` and otherwise removes it, or `None` if nothing would change.
pub fn finalizer(finalizers: &[String], finalizer: &str, held: bool) -> Option<Value> {
    let others = finalizers.iter().map(String::as_str).filter(|other| *other != finalizer);
    let mut wanted: Vec<&str> = others.collect();
    if held {
        wanted.push(finalizer);
    }
    (wanted.len() != finalizers.len()).then(|| json!({"metadata": {"finalizers": wanted}}))
}

fn difference(old: &Value, new: Value) -> Option<Value> {
    match (old, new) {
        (old, new) if *old == new => None,
        (Value::Object(old), Value::Object(new)) => {
            let removed = old.keys().filter(|key| !new.contains_key(*key));
            let mut patch: Map<_, _> = removed.map(|key| (key.clone(), Value::Null)).collect();
            for (key, value) in new {
                if let Some(change) = difference(old.get(&key).unwrap_or(&Value::Null), value) {
                    patch.insert(key, change);
                }
            }
            (!patch.is_empty()).then_some(patch.into())
        }
        (_, new) => Some(new),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_sets_removes_and_replaces_lists_whole() {
        let old = json!({"same": 1, "gone": 1, "map": {"a": 1, "b": 1}, "list": [1, 2]});
        let new = json!({"same": 1, "added": 1, "map": {"a": 1, "b": 2}, "list": [1]});
        assert_eq!(between(&old, &new), Some(json!({"gone": null, "added": 1, "map": {"b": 2}, "list": [1]})));
        assert_eq!(between(&old, &old), None);
    }
}
