//! Property tests of our own parsers: no text makes a parser panic, and well-formed text is read with the right value.

use std::collections::BTreeMap;
use std::time::Duration;

use engine::health_check::Limit;
use engine::rollout::Portion;
use itertools::Itertools;
use jiff::Timestamp;
use proptest::prelude::*;
use serde_json::json;

use super::autoscaler::{self, Priorities, Sizes, annotated_template};
use super::labels::Labels;
use super::openstack::{Pattern, flavors, rules};
use super::{GoDuration, IntOrPercent, Invalid, Quantity, cluster_api, karpenter, labels, manifest};
use crate::test_support::{awkward_text, seeded};

fn annotated(key: &str, text: &str) -> Labels {
    BTreeMap::from([(key.into(), text.into())])
}

fn unhealthy(range: &str) -> Result<Option<Limit>, Invalid> {
    super::read::<cluster_api::CheckSpec>(
        "spec",
        &json!({"clusterName": "a", "selector": {}, "unhealthyRange": range}),
    )?
    .limit()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_text_is_read_or_refused_with_a_reason(text in awkward_text()) {
        let capacity = |name| annotated_template(&annotated(&format!("{}{name}", autoscaler::names::CAPACITY), &text));
        let budget = |key| karpenter::budget(&annotated(key, &text), None);
        let flavor = |name| flavors::FlavorSettings::read(|key| key.ends_with(name).then_some(&*text)).err();
        let rule = |rule| rules::Rule::all(false, &json!([rule]).to_string()).err();
        let invalids = ["cpu", "labels", "taints"].map(|name| capacity(name).err()).into_iter();
        let invalids = invalids.chain(["flavors", "gpu-resource", "per-vcpu", "overrides"].map(flavor)).chain([
            rule(json!({"from": format!("10.0.0.{text}")})),
            rule(json!({"from": "::/0", "protocol": text})),
            rule(json!({"from": "::/0", "protocol": "tcp", "ports": text})),
            unhealthy(&format!("[{text}]")).err(),
            budget(super::names::BUDGET).err(),
            budget(super::names::WINDOWS).err(),
            Sizes::annotated(&annotated(crate::api::names::MAX_SIZE, &text)).err(),
            Priorities::parse(Some(&text)).err(),
            rules::Rule::all(false, &text).err(),
            labels::validate("field", &text, &text).err(),
        ]);
        for invalid in invalids.flatten() {
            prop_assert!(!invalid.field.is_empty() && !invalid.problem.is_empty(), "{invalid}");
        }
        let quoted = [
            text.parse::<Quantity>().err(),
            text.parse::<GoDuration>().err(),
            text.parse::<Pattern>().err(),
            text.parse::<karpenter::v1::PeriodOrNever>().err(),
            text.parse::<engine::calendar::Schedule>().err(),
            autoscaler::fraction(&text).err(),
        ];
        for error in quoted.into_iter().flatten() {
            prop_assert!(error.contains(&format!("{text:?}")), "{error}");
        }
        if let Err(error) = manifest::read("f.yaml", text.as_bytes()) {
            prop_assert!(error.to_string().starts_with("f.yaml, document "), "{error}");
        }
    }

    #[test]
    fn a_quantity_has_its_value_however_it_is_spelt(amount in 0..1_000_000_000i128, power in 0..4u32) {
        let read = |text: String| text.parse::<Quantity>().unwrap().millis();
        let index = power as usize;
        prop_assert_eq!(read(Quantity::from_millis(amount).to_string()), amount);
        prop_assert_eq!(read(format!("-{}.{:03}", amount / 1000, amount % 1000)), -amount);
        prop_assert_eq!(read(format!("{amount}{}", ["", "Ki", "Mi", "Gi"][index])), (amount << (10 * power)) * 1000);
        let with_suffix = read(format!("{amount}{}", ["", "k", "M", "G"][index]));
        prop_assert_eq!(with_suffix, read(format!("{amount}e{}", 3 * power)));
        prop_assert_eq!(read(format!("{amount}u")), (amount + 999) / 1000);
    }

    #[test]
    fn a_duration_is_the_sum_of_its_parts(hours in 0..9000u64, minutes in 0..99u64, millis in 0..99_000u64) {
        let read: GoDuration = format!("{hours}h{minutes}m{millis}ms").parse().unwrap();
        prop_assert_eq!(read.get(), Duration::from_millis((hours * 60 + minutes) * 60_000 + millis));
        prop_assert_eq!(read.normalised().parse::<GoDuration>().unwrap().get(), read.get());
    }

    #[test]
    fn a_portion_comes_back_as_it_was_written(number: u32, is_share: bool) {
        let portion = IntOrPercent(if is_share { Portion::Percent(number) } else { Portion::Count(number) });
        prop_assert_eq!(json!(portion).to_string().trim_matches('"').parse(), Ok(portion));
    }

    #[test]
    fn a_range_is_read_only_with_its_lowest_first(low in 0..40u16, high in 0..40u16) {
        let read = unhealthy(&format!("[{low}-{high}]")).ok().flatten();
        prop_assert_eq!(read, (low <= high).then_some(Limit::Range(low.into()..=high.into())));
        let read = rules::Rule::all(false, &format!("[{{from: 10.0.0.0/8, protocol: tcp, ports: {low}-{high}}}]")).ok();
        prop_assert_eq!(read.and_then(|rules| rules.last()?.ports), (1..=high).contains(&low).then_some((low, high)));
    }

    #[test]
    fn a_window_is_open_for_just_its_minutes(
        day in 0..7i64,
        from in 0..1440i64,
        length in 1..=1440i64,
        minute in 0..10_080i64,
    ) {
        let name = ["Mon", "tue", "WED", "Thu", "Fri", "Sat", "Sun"][usize::try_from(day).unwrap()];
        let to = (from + length) % 1440;
        let text = format!("{name} {}:{:02} - {:02}:{:02}", from / 60, from % 60, to / 60, to % 60);
        let budget = karpenter::budget(&annotated(super::names::WINDOWS, &text), None).unwrap();
        let monday: Timestamp = "2024-01-01T00:00:00Z".parse().unwrap();
        let now = Timestamp::from_second(monday.as_second() + 60 * (day * 1440 + from + minute)).unwrap();
        prop_assert_eq!(budget.is_open(now), minute < length);
    }

    #[test]
    fn a_pattern_matches_whole_names_and_its_text_stays_text(text in awkward_text()) {
        let name = format!("x{}", text.replace(['*', '?'], ""));
        let matches = |pattern: &str, name: &str| pattern.parse::<Pattern>().is_ok_and(|pattern| pattern.matches(name));
        let longer = name.clone() + "y";
        let starred = name.clone() + "*";
        let escaping = format!("~x)|({text}");
        prop_assert!(matches(&name, &name) && !matches(&name, &longer) && matches(&starred, &longer));
        prop_assert!(!matches(&escaping, "x!"));
    }

    #[test]
    fn a_capacity_annotation_gives_its_labels(
        labels in prop::collection::btree_map("[a-z]{1,5}(\\.io/[a-z])?", "[a-z0-9]{0,5}", 1..4),
    ) {
        let key = format!("{}labels", autoscaler::names::CAPACITY);
        let text = labels.iter().map(|(key, value)| format!("{key}={value}")).join(", ");
        prop_assert_eq!(annotated_template(&annotated(&key, &text)).unwrap().labels, labels);
    }

    #[test]
    fn a_manifests_text_is_kept_in_yaml_and_in_json(text in awkward_text()) {
        let object = json!({"apiVersion": "v1", "kind": "ConfigMap", "data": {"key": text}});
        for file in [object.to_string(), serde_saphyr::to_string(&object).unwrap()] {
            prop_assert_eq!(&manifest::read("f", file.as_bytes()).unwrap()[0].object, &object);
        }
    }
}
