//! Kubernetes quantities, read exactly.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, de};
use serde_json::Value;
use serde_with::SerializeDisplay;

const PATTERN: &str = r"^[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,9})?$";
/// Kubernetes caps a quantity at the largest 64-bit integer.
const MAX_MILLIS: i128 = i64::MAX as i128 * 1000;

/// A quantity's value together with the text that the user wrote.
#[derive(Clone, Debug, PartialEq, Eq, SerializeDisplay)]
pub struct Quantity {
    text: Box<str>,
    millis: i128,
}

impl Quantity {
    /// Returns the value in thousandths, rounded away from zero as Kubernetes rounds it.
    pub fn millis(&self) -> i128 {
        self.millis
    }

    pub fn saturated_millis(&self) -> i64 {
        self.millis.try_into().unwrap_or(if self.millis < 0 { i64::MIN } else { i64::MAX })
    }

    pub fn from_millis(millis: i128) -> Self {
        let text = if millis % 1000 == 0 { (millis / 1000).to_string() } else { format!("{millis}m") };
        Self { text: text.into(), millis }
    }
}

/// Returns the exponents of two and of ten that a suffix stands for.
fn scale(suffix: &str) -> Option<(u32, i64)> {
    let binary = (0..).step_by(10).zip(["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|(twos, name)| (name, twos, 0));
    let decimal = (-9..).step_by(3).zip(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]);
    match binary.chain(decimal.map(|(tens, name)| (name, 0, tens))).find(|(name, ..)| *name == suffix) {
        Some((_, twos, tens)) => Some((twos, tens)),
        None => Some((0, suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into())),
    }
}

fn millis(text: &str) -> Option<i128> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let number_ends = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(number_ends);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let mut digits: Vec<u32> = whole.chars().chain(fraction.chars()).map(|c| c.to_digit(10)).collect::<Option<_>>()?;
    if digits.is_empty() {
        return None;
    }
    let (twos, tens) = scale(suffix)?;

    // Multiply digit by digit, least significant first, so that no precision is lost however long the number is.
    digits.reverse();
    digits.extend([0; 19]);
    let mut carry = 0i128;
    let product = digits.into_iter().map(|digit| {
        let sum = carry + (i128::from(digit) << twos);
        carry = sum / 10;
        sum % 10
    });

    let mut millis = 0i128;
    let mut inexact = false;
    let lowest_place = tens + 3 - i64::try_from(fraction.len()).ok()?;
    for (place, digit) in (lowest_place..).zip(product).filter(|(_, digit)| *digit > 0) {
        match u32::try_from(place) {
            Ok(place) => millis = millis.saturating_add(10i128.saturating_pow(place).saturating_mul(digit)),
            Err(_) => inexact = true,
        }
    }
    let millis = millis.saturating_add(inexact.into()).min(MAX_MILLIS);
    Some(if text.starts_with('-') { -millis } else { millis })
}

impl FromStr for Quantity {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let millis =
            millis(text.trim()).ok_or_else(|| format!("{text:?} is not a quantity such as 4, 500m or 1.5Gi"))?;
        Ok(Self { text: text.trim().into(), millis })
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => text.parse(),
            other => other.to_string().parse(),
        }
        .map_err(de::Error::custom)
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl JsonSchema for Quantity {
    fn schema_name() -> Cow<'static, str> {
        "Quantity".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true, "pattern": PATTERN})
    }
}

#[cfg(test)]
mod tests {
    use regex_lite::Regex;
    use serde_json::json;

    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (value, millis) in [
            (json!(4), 4000),
            (json!(0.5), 500),
            (json!("500m"), 500),
            (json!("1e3"), 1_000_000),
            (json!("1E-2"), 10),
            (json!("1E"), 10i128.pow(21)),
            (json!("1G"), 10i128.pow(12)),
            (json!("1.5Gi"), 1_610_612_736_000),
            (json!("+.5k"), 500_000),
            (json!("-2."), -2000),
            (json!("1n"), 1),
            (json!("1e-999999999"), 1),
            (json!("0e999999999"), 0),
            (json!("1.0000000000000000000000000000000000000000001Ki"), 1_024_001),
            (json!("9007199254740993"), 9_007_199_254_740_993_000),
            (json!("99Ei"), MAX_MILLIS),
            (json!("1e999999999"), MAX_MILLIS),
        ] {
            let quantity = Quantity::deserialize(&value).unwrap();
            assert_eq!(quantity.millis(), millis, "{value}");
            assert!(Regex::new(PATTERN).unwrap().is_match(&quantity.to_string()), "{value}");
        }
    }

    #[test]
    fn the_parser_and_the_schema_refuse_the_same() {
        for text in ["", ".", "Gi", "1GB", "1K", "1gi", "1.2.3", "1 Gi", "1e", "1e1.5", "--1", "1,5", "٣"] {
            assert!(text.parse::<Quantity>().is_err(), "{text:?}");
            assert!(!Regex::new(PATTERN).unwrap().is_match(text), "{text:?}");
        }
    }
}
