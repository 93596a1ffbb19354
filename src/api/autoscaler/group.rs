//! The annotations of a node group.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::autoscale::Rules;
use engine::autoscale::template::NodeTemplate;
use engine::lifecycle::node::Taint;
use engine::schedule::resources::{CPU, GPU, MEMORY, PODS, STORAGE};

use super::names::{CAPACITY, CLUSTER_API_OPTION, GARDENER_OPTION};
use super::names::{MAX_SIZE, MIN_SIZE};
use crate::api::gardener::EFFECTS;
use crate::api::labels;
use crate::api::{GoDuration, Invalid, MAX_REPLICA_COUNT, Quantity, read_annotation};

type Annotations = BTreeMap<String, String>;

fn count(text: &str) -> Result<u32, String> {
    let count = text.parse::<i64>().ok().and_then(|count| count.try_into().ok());
    count
        .filter(|count| *count <= MAX_REPLICA_COUNT)
        .ok_or_else(|| format!("{text:?} is not a count from 0 to {MAX_REPLICA_COUNT}"))
}

/// In millionths.
pub fn fraction(text: &str) -> Result<u64, String> {
    let thousandths = text.parse::<Quantity>().ok().and_then(|amount| u64::try_from(amount.millis()).ok());
    let millionths = thousandths.filter(|amount| *amount <= 1000).map(|amount| amount * 1000);
    millionths.ok_or_else(|| format!("{text:?} is not a number from 0 to 1"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub min: u32,
    pub max: u32,
}

impl Sizes {
    /// Reads the size annotations. Returns `None` unless they make the deployment a node group.
    pub fn annotated(annotations: &Annotations) -> Result<Option<Self>, Invalid> {
        let min = read_annotation(annotations, MIN_SIZE, count)?;
        let max = read_annotation(annotations, MAX_SIZE, count)?;
        match (min.unwrap_or(0), max) {
            (_, Some(0)) | (0, None) => Ok(None),
            (min, Some(max)) if min <= max => Ok(Some(Self { min, max })),
            (min, _) => Err(Invalid::annotation(MAX_SIZE, format!("must be at least the minimum, {min}"))),
        }
    }
}

/// The `rules` with a group's own settings in either API's spelling, and those that cannot be read and are ignored.
pub fn overridden(mut rules: Rules, annotations: &Annotations) -> (Rules, Vec<Invalid>) {
    fn set<T>(rule: &mut T, all: &Annotations, flag: &str, parse: fn(&str) -> Result<T, String>) -> Vec<Invalid> {
        let keys = [format!("{CLUSTER_API_OPTION}{}", flag.replace('-', "")), format!("{GARDENER_OPTION}{flag}")];
        let mut apply =
            |key: String| read_annotation(all, &key, parse).map(|value| value.map(|value| *rule = value)).err();
        keys.into_iter().filter_map(&mut apply).collect()
    }
    let time: fn(&str) -> Result<Duration, String> = |text| text.parse().map(|given: GoDuration| given.get());
    let timeout: fn(&str) -> Result<Duration, String> = GoDuration::above_zero;
    let problems = [
        set(&mut rules.utilisation, annotations, "scale-down-utilization-threshold", fraction),
        set(&mut rules.gpu_utilisation, annotations, "scale-down-gpu-utilization-threshold", fraction),
        set(&mut rules.unneeded_time, annotations, "scale-down-unneeded-time", time),
        set(&mut rules.unready_time, annotations, "scale-down-unready-time", time),
        set(&mut rules.provision_time, annotations, "max-node-provision-time", timeout),
        set(&mut rules.startup_time, annotations, "max-node-startup-time", time),
    ];
    (rules, problems.concat())
}

/// Returns what a deployment's annotations say of its Nodes.
pub fn annotated_template(annotations: &Annotations) -> Result<NodeTemplate, Invalid> {
    let key = |name: &str| format!("{CAPACITY}{name}");
    let amount = |text: &str| match text.parse::<Quantity>()?.saturated_millis() {
        ..0 => Err(format!("{text:?} is negative")),
        amount => Ok(amount),
    };
    let gpu = read_annotation(annotations, &key("gpu-type"), |text| Ok(text.to_owned()))?.unwrap_or(GPU.into());
    let named = [("cpu", CPU), ("memory", MEMORY), ("ephemeral-disk", STORAGE), ("maxPods", PODS), ("gpu-count", &gpu)];
    let mut template = NodeTemplate::default();
    for (name, resource) in named {
        if let Some(amount) = read_annotation(annotations, &key(name), amount)? {
            template.capacity.set(resource, amount);
        }
    }
    template.labels = read_annotation(annotations, &key("labels"), |text| list(text, label))?.unwrap_or_default();
    template.taints = read_annotation(annotations, &key("taints"), |text| list(text, taint))?.unwrap_or_default();
    Ok(template)
}

fn list<T, All: FromIterator<T>>(text: &str, item: fn(&str) -> Result<T, String>) -> Result<All, String> {
    text.split(',').map(str::trim).filter(|text| !text.is_empty()).map(item).collect()
}

fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').map_or((text, ""), |(key, value)| (key.trim(), value.trim()));
    labels::validate("", key, value).map(|()| (key.into(), value.into())).map_err(|invalid| invalid.problem)
}

fn taint(text: &str) -> Result<Taint, String> {
    let split = text.rsplit_once(':').filter(|(_, effect)| EFFECTS.contains(&effect.trim()));
    let (pair, effect) = split.ok_or_else(|| format!("{text:?} must end in :{}", EFFECTS.join(" or :")))?;
    label(pair.trim()).map(|(key, value)| Taint { key, value, effect: effect.trim().into() })
}

#[cfg(test)]
mod tests {
    use super::*;

    const RULES: Rules = Rules {
        utilisation: 1,
        gpu_utilisation: 2,
        unneeded_time: Duration::from_secs(3),
        unready_time: Duration::from_secs(4),
        provision_time: Duration::from_secs(5),
        startup_time: Duration::from_secs(6),
    };

    fn annotations(prefix: &str, pairs: &[(&str, &str)]) -> Annotations {
        pairs.iter().map(|(key, value)| (format!("{prefix}{key}"), (*value).into())).collect()
    }

    #[test]
    fn sizes_are_read_or_refused_by_name() {
        for (min, max, expected) in [
            ("", "", Ok(None)),
            ("2", "0", Ok(None)),
            ("", " 3\n", Ok(Some(Sizes { min: 0, max: 3 }))),
            ("3", "3", Ok(Some(Sizes { min: 3, max: 3 }))),
            ("4", "3", Err(MAX_SIZE)),
            ("1", "", Err(MAX_SIZE)),
            ("-1", "3", Err(MIN_SIZE)),
            ("0", "100000", Ok(Some(Sizes { min: 0, max: 100_000 }))),
            ("100001", "100001", Err(MIN_SIZE)),
            ("1", "three", Err(MAX_SIZE)),
        ] {
            let sizes = Sizes::annotated(&annotations("", &[(MIN_SIZE, min), (MAX_SIZE, max)]));
            assert_eq!(
                sizes.map_err(|invalid| invalid.field),
                expected.map_err(|key| Invalid::annotation(key, "").field)
            );
        }
    }

    #[test]
    fn a_bad_override_costs_only_itself() {
        let mut given = annotations(
            CLUSTER_API_OPTION,
            &[("scaledownutilizationthreshold", "0.65"), ("maxnodeprovisiontime", "0s")],
        );
        given.extend(annotations(
            GARDENER_OPTION,
            &[
                ("scale-down-unneeded-time", "1m30s"),
                ("scale-down-unready-time", ""),
                ("scale-down-gpu-utilization-threshold", "50%"),
            ],
        ));
        let (rules, problems) = overridden(RULES, &given);
        assert_eq!(rules, Rules { utilisation: 650_000, unneeded_time: Duration::from_secs(90), ..RULES });
        assert_eq!(
            problems.iter().map(|each| &*each.problem).collect::<Vec<_>>(),
            ["\"50%\" is not a number from 0 to 1", "it must be above 0"]
        );
    }

    #[test]
    fn capacity_labels_and_taints_are_read() {
        let given = [
            ("cpu", "2"),
            ("memory", "8G"),
            ("gpu-count", "1"),
            ("labels", "a=b, c=,"),
            ("taints", "k=v:NoSchedule, j:NoExecute"),
        ];
        let promise = annotated_template(&annotations(CAPACITY, &given)).unwrap();
        assert_eq!(promise.capacity.to_string(), "cpu=2, memory=7812500Ki, nvidia.com/gpu=1");
        assert_eq!(promise.labels, annotations("", &[("a", "b"), ("c", "")]));
        assert_eq!(promise.taints, [Taint::new("k", "v", "NoSchedule"), Taint::new("j", "", "NoExecute")]);
        for bad in [("memory", "8GB"), ("cpu", "-1"), ("labels", "a b=c"), ("taints", "k=v")] {
            let refusal = annotated_template(&annotations(CAPACITY, &[bad])).unwrap_err();
            assert_eq!(refusal.field, format!("metadata.annotations[{CAPACITY}{}]", bad.0));
        }
    }
}
