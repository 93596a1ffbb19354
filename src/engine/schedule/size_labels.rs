//! The labels by which Karpenter's providers tell an instance type's size, such as `karpenter.k8s.aws/instance-cpu`.
//!
//! NodePools that were written for those providers bound their sizes with them. Their values follow from the capacity,
//! so they hold on any cloud.

use super::resources::{CPU, GPU, MEMORY, Resources};

const MEBIBYTE: i64 = 1000 << 20;

/// Returns the resource that the label counts, and the amount of one unit.
fn measure(key: &str) -> Option<(&'static str, i64)> {
    let (_, name) = key.strip_prefix("karpenter.")?.split_once('/')?;
    match name.strip_prefix("instance-").or(name.strip_prefix("sku-"))? {
        "cpu" => Some((CPU, 1000)),
        "memory" => Some((MEMORY, MEBIBYTE)),
        "gpu-count" => Some((GPU, 1000)),
        _ => None,
    }
}

/// Whether the `key` is that of a size label.
pub fn is_one(key: &str) -> bool {
    measure(key).is_some()
}

/// Returns those of the `keys` that a node with this `capacity` has, with their values.
pub fn of<'a>(keys: impl Iterator<Item = &'a str>, capacity: &Resources) -> impl Iterator<Item = (String, String)> {
    keys.filter_map(|key| {
        let (resource, unit) = measure(key)?;
        let count = capacity.get(resource) / unit;
        (count > 0).then(|| (key.into(), count.to_string()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_label_follows_from_the_capacity() {
        let capacity = [(CPU, 4000), (MEMORY, 8192 * MEBIBYTE)].into_iter().collect();
        for (key, expected) in [
            ("karpenter.k8s.aws/instance-cpu", Some("4")),
            ("karpenter.azure.com/sku-memory", Some("8192")),
            ("karpenter.k8s.aws/instance-gpu-count", None),
            ("karpenter.k8s.aws/instance-family", None),
            ("example.com/instance-cpu", None),
        ] {
            assert_eq!(of([key].into_iter(), &capacity).next().map(|(_, value)| value).as_deref(), expected, "{key}");
        }
    }
}
