use std::collections::BTreeMap;
use std::sync::LazyLock;

use engine::schedule::overlay::{Overlay, PriceChange};
use engine::schedule::resources::{CPU, MEMORY, NODES, PODS, STORAGE};
use kube::CustomResource;
use regex_lite::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::{Operator, Requirement};
use crate::api::condition::Conditions;
use crate::api::{Invalid, Kind, Quantities, Quantity, labels, resources};

const PRICE: &str = "^[0-9]{1,9}([.][0-9]+)?$";
const ADJUSTMENT: &str = "^([-+]([0-9]{0,9}[.])?[0-9]+|[+]([0-9]{0,9}[.])?[0-9]+%|-[0-9]{1,2}([.][0-9]+)?%|-100%)$";
const NOT_A_PRICE: &str = "must be a number such as \"0.25\"";
const NOT_AN_ADJUSTMENT: &str =
    "must be a signed amount or percentage, such as \"+0.1\" or \"-20%\", down to \"-100%\"";
const ONE_PRICE: &str = "price and priceAdjustment cannot be set together";
const BUILT_IN: [&str; 5] = [CPU, MEMORY, STORAGE, PODS, NODES];
const ONLY_EXTENDED: &str = "only extended resources can be added";
const PLAIN_REQUIREMENTS: &str = "NotIn needs at least one value, and there is no minValues here";

/// What to change, and on which instance types and offerings.
#[skip_serializing_none]
#[derive(CustomResource, Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[kube(
    group = "karpenter.sh",
    version = "v1alpha1",
    kind = "NodeOverlay",
    status = "NodeOverlayStatus",
    category = "karpenter",
    shortname = "overlays"
)]
#[kube(
    doc = "A NodeOverlay corrects the prices and the extended resources that NodePools plan with. It changes no Node."
)]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = r#".status.conditions[?(@.type=="Ready")].status"#))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Weight", type_ = "integer", json_path = ".spec.weight", priority = 1))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "!has(self.price) || !has(self.priceAdjustment)", "message": ONE_PRICE}]))]
pub struct NodeOverlaySpec {
    /// On the labels of instance types, of offerings and of the NodePool.
    #[schemars(length(max = 100), extend("x-kubernetes-validations" = [{
        "rule": "self.all(each, !has(each.minValues) && (each.operator != 'NotIn' || has(each.values) && size(each.values) > 0))",
        "message": PLAIN_REQUIREMENTS,
    }]))]
    pub requirements: Vec<Requirement>,
    /// The price of an hour, in place of the driver's.
    #[schemars(length(max = 32), extend("x-kubernetes-validations" = [{"rule": format!("self.matches('{PRICE}')"), "message": NOT_A_PRICE}]))]
    pub price: Option<String>,
    /// Instead, a signed amount or percentage to add to the driver's price.
    #[schemars(length(max = 32), extend("x-kubernetes-validations" = [{"rule": format!("self.matches('{ADJUSTMENT}')"), "message": NOT_AN_ADJUSTMENT}]))]
    pub price_adjustment: Option<String>,
    /// Extended resources that the Nodes will have, from a device plugin or the kubelet.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("maxProperties" = 100, "x-kubernetes-validations" = [
        {"rule": format!("self.all(key, !(key in {BUILT_IN:?}))"), "message": ONLY_EXTENDED},
    ]))]
    pub capacity: Quantities,
    /// Of the overlays that set the same thing, the one with the highest weight does.
    #[schemars(range(min = 1, max = 10_000))]
    pub weight: Option<u32>,
}

/// What the manager last saw.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default)]
pub struct NodeOverlayStatus {
    /// ValidationSucceeded and Ready are False if it is invalid, or conflicts with another of the same weight.
    #[serde(skip_serializing_if = "Conditions::is_empty")]
    #[schemars(schema_with = "Conditions::standard_schema")]
    pub conditions: Conditions,
}

impl NodeOverlaySpec {
    pub fn read(&self, name: &str) -> Result<Overlay, Invalid> {
        Ok(Overlay {
            name: name.into(),
            weight: self.weight.unwrap_or(0),
            requirements: self.requirements.iter().filter_map(Requirement::read).collect(),
            price: self.price_change()?,
            capacity: resources(&self.capacity),
        })
    }

    fn price_change(&self) -> Result<Option<PriceChange>, Invalid> {
        static PATTERNS: LazyLock<[Regex; 2]> =
            LazyLock::new(|| [PRICE, ADJUSTMENT].map(|pattern| Regex::new(pattern).expect("the pattern is valid")));
        // A quantity is read exactly, and in thousandths. So thousands of one are millionths of the number.
        let millionths = |number: &str| i64::try_from(format!("{number}k").parse::<Quantity>().ok()?.millis()).ok();
        let change = match (self.price.as_deref(), self.price_adjustment.as_deref()) {
            (None, None) => return Ok(None),
            (Some(_), Some(_)) => return Err(Invalid::new("spec", ONE_PRICE)),
            (Some(price), None) => {
                let amount = millionths(price).filter(|_| PATTERNS[0].is_match(price));
                PriceChange::Set(amount.ok_or_else(|| Invalid::new("spec.price", NOT_A_PRICE))?.unsigned_abs())
            }
            (None, Some(adjustment)) => {
                let amount = millionths(adjustment.trim_end_matches('%')).filter(|_| PATTERNS[1].is_match(adjustment));
                let amount = amount.ok_or_else(|| Invalid::new("spec.priceAdjustment", NOT_AN_ADJUSTMENT))?;
                if adjustment.ends_with('%') { PriceChange::AddShare(amount / 100) } else { PriceChange::Add(amount) }
            }
        };
        Ok(Some(change))
    }
}

impl Kind for NodeOverlay {
    type Spec = NodeOverlaySpec;
    type Status = NodeOverlayStatus;

    fn validate(spec: &NodeOverlaySpec) -> Result<(), Invalid> {
        Requirement::validate_all("spec", &spec.requirements)?;
        let is_odd = |each: &Requirement| {
            each.min_values.is_some() || (each.operator == Operator::NotIn && each.values.is_empty())
        };
        if let Some(index) = spec.requirements.iter().position(is_odd) {
            return Err(Invalid::new(format!("spec.requirements[{index}]"), PLAIN_REQUIREMENTS));
        }
        for (resource, amount) in &spec.capacity {
            labels::validate("spec.capacity", resource, "")?;
            if BUILT_IN.contains(&resource.as_str()) || amount.millis() < 0 {
                return Err(Invalid::new(
                    format!("spec.capacity[{resource}]"),
                    format!("{ONLY_EXTENDED}, and none negative"),
                ));
            }
        }
        spec.price_change().map(drop)
    }
}
