//! A class's annotations that say which flavors it offers, where, and at what price.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::{Pattern, read_annotation};
use crate::api::{Invalid, Quantity, labels};

const FLAVORS: &str = "machinist/flavors";
pub const ZONES: &str = "machinist/zones";
const ARCHITECTURE: &str = "machinist/architecture";
const GPU_RESOURCE: &str = "machinist/gpu-resource";
const GPU_ALIASES: &str = "machinist/gpu-aliases";
const IGNORE_QUOTAS: &str = "machinist/ignore-quotas";
pub const OVERRIDES: &str = "machinist/flavor-overrides";

#[derive(Debug)]
pub struct FlavorSettings {
    flavors: Vec<Pattern>,
    gpu_aliases: Vec<Pattern>,
    pub zones: Vec<String>,
    pub architecture: Option<String>,
    /// This is the way out on a cloud that reports quotas which it does not enforce.
    pub ignores_quotas: bool,
    pub gpu_resource: String,
    pub per_vcpu: Price,
    pub per_gib: Price,
    pub per_gpu: Price,
    pub overrides: BTreeMap<String, Override>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Override {
    pub price: Option<Price>,
    pub architecture: Option<String>,
    pub capacity: BTreeMap<String, Quantity>,
}

/// A price per hour, in millionths of the currency's unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "serde_json::Value")]
pub struct Price(pub u64);

impl TryFrom<serde_json::Value> for Price {
    type Error = String;

    fn try_from(value: serde_json::Value) -> Result<Self, String> {
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
        // A `Quantity` is exact to a thousandth, so parsing a thousand times the price is exact to a millionth.
        let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((&text, "0"));
        let times_thousand =
            exponent.parse::<i16>().ok().map(|exponent| format!("{digits}e{}", i32::from(exponent) + 3));
        let micros = times_thousand.and_then(|text| u64::try_from(text.parse::<Quantity>().ok()?.millis()).ok());
        micros.map(Self).ok_or_else(|| format!("{text:?} is not a price such as 0.025"))
    }
}

impl FlavorSettings {
    pub fn read<'a>(annotation: impl Fn(&str) -> Option<&'a str>) -> Result<Self, Invalid> {
        let text = |key| annotation(key).map(str::trim).filter(|text| !text.is_empty());
        let bad = |key: &str, problem: String| Invalid::new(format!("annotation {key}"), problem);
        let list =
            |key| text(key).unwrap_or_default().split([',', '\n']).map(str::trim).filter(|item| !item.is_empty());
        let patterns = |key| list(key).map(str::parse).collect::<Result<_, _>>().map_err(|problem| bad(key, problem));
        let rate = |key, default| {
            Price::try_from(serde_json::Value::from(text(key).unwrap_or(default))).map_err(|problem| bad(key, problem))
        };
        let gpu_resource = text(GPU_RESOURCE).unwrap_or("nvidia.com/gpu");
        labels::validate(&format!("annotation {GPU_RESOURCE}"), gpu_resource, "")?;
        Ok(Self {
            flavors: patterns(FLAVORS)?,
            gpu_aliases: patterns(GPU_ALIASES)?,
            zones: list(ZONES).map(String::from).collect(),
            architecture: text(ARCHITECTURE).map(String::from),
            ignores_quotas: text(IGNORE_QUOTAS).is_some_and(|text| text.eq_ignore_ascii_case("true")),
            gpu_resource: gpu_resource.into(),
            per_vcpu: rate("machinist/price-per-vcpu", "0.03")?,
            per_gib: rate("machinist/price-per-gib", "0.004")?,
            per_gpu: rate("machinist/price-per-gpu", "1")?,
            overrides: read_annotation(OVERRIDES, annotation(OVERRIDES).unwrap_or_default())?,
        })
    }

    pub fn allows(&self, flavor: &str) -> bool {
        Pattern::select(&self.flavors, flavor)
    }

    pub fn is_gpu(&self, alias: &str) -> bool {
        Pattern::select(&self.gpu_aliases, alias)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn prices_are_exact() {
        for (price, micros) in [(json!("0.07"), 70_000), (json!(1.000_001), 1_000_001), (json!(1e-6), 1), (json!(0), 0)]
        {
            assert_eq!(Price::try_from(price), Ok(Price(micros)));
        }
        for price in ["-1", "0,07", "$1", "1m", ""] {
            assert!(Price::try_from(json!(price)).is_err(), "{price}");
        }
    }

    #[test]
    fn a_bad_annotation_is_named() {
        for (key, text) in [
            (FLAVORS, "~("),
            (GPU_RESOURCE, "a b"),
            ("machinist/price-per-gib", "cheap"),
            (OVERRIDES, "big: {prize: 1}"),
            (OVERRIDES, "big: {capacity: {cpu: many}}"),
            (OVERRIDES, "{"),
        ] {
            let invalid = FlavorSettings::read(|asked| (asked == key).then_some(text)).unwrap_err();
            assert!(invalid.field.contains(key), "{invalid}");
        }
    }
}
