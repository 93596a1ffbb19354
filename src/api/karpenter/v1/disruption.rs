//! A NodePool's `spec.disruption`.

use engine::disrupt::{DisruptionReason, NodeLimit};
use engine::rollout::Portion;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::parts::period_schema;
use super::{Period, PeriodOrNever};
use crate::api::Invalid;

const NODES: &str = "must be a count such as \"2\", or a percentage up to \"100%\"";
const TOGETHER: &str = "schedule and duration must be set together";

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Disruption {
    /// WhenEmpty removes only empty nodes. WhenEmptyOrUnderutilized also moves pods to lower the price. Balanced does
    /// so only where the saving is worth the disturbance.
    pub consolidation_policy: ConsolidationPolicy,
    /// How long a node's pods must not have changed before that. Never keeps empty nodes too.
    pub consolidate_after: PeriodOrNever,
    /// How many nodes may be leaving at once. The smallest budget that is active and has the reason holds.
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "atomic"))]
    pub budgets: Vec<Budget>,
}

impl Default for Disruption {
    fn default() -> Self {
        Self {
            consolidation_policy: ConsolidationPolicy::WhenEmptyOrUnderutilized,
            consolidate_after: PeriodOrNever::of("0s"),
            budgets: vec![Budget { nodes: ten_percent(), reasons: None, schedule: None, duration: None }],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum ConsolidationPolicy {
    WhenEmpty,
    WhenEmptyOrUnderutilized,
    Balanced,
}

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.schedule) == has(self.duration)", "message": TOGETHER}]))]
pub struct Budget {
    /// A count, or a percentage of the pool's nodes that is rounded up.
    #[serde(default = "ten_percent")]
    #[schemars(length(max = 16), extend("x-kubernetes-validations" = [{"rule": "self.matches('^((100|[0-9]{1,2})%|[0-9]{1,9})$')", "message": NODES}]))]
    pub nodes: String,
    /// The reasons that the budget is for, by default all. Drifted covers expiry too.
    #[schemars(length(max = 50), extend("x-kubernetes-list-type" = "set"))]
    pub reasons: Option<Vec<BudgetReason>>,
    /// When the budget becomes active, as five cron fields or a name such as @daily, in UTC or the
    /// NodePool's machinist/time-zone. By default it always is.
    #[serde(default)]
    #[schemars(schema_with = "schedule_schema")]
    pub schedule: Option<String>,
    /// For how long it is active each time, in hours and minutes.
    #[serde(default)]
    #[schemars(schema_with = "duration_schema")]
    pub duration: Option<Period>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum BudgetReason {
    Underutilized,
    Empty,
    Drifted,
    Unhealthy,
}

fn ten_percent() -> String {
    "10%".into()
}

fn duration_schema(_: &mut SchemaGenerator) -> Schema {
    period_schema("", "^([0-9]+[hm]|[0-9]+h[0-9]+m)(0s)?$", "must be hours and minutes, such as 8h or 1h30m")
}

/// The API server has no cron parser, so a pattern checks each field's syntax and range.
fn schedule_schema(_: &mut SchemaGenerator) -> Schema {
    let values = [
        "[0-5]?[0-9]",
        "[01]?[0-9]|2[0-3]",
        "0?[1-9]|[12][0-9]|3[01]",
        "0?[1-9]|1[0-2]|(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)",
        "[0-7]|(?i:sun|mon|tue|wed|thu|fri|sat)",
    ];
    let fields = values.map(|value| {
        let range = format!("([*?]|({value})(-({value}))?)(/[1-9][0-9]?)?");
        format!("{range}(,{range})*")
    });
    let pattern = format!("^ *(@(annually|yearly|monthly|weekly|daily|midnight|hourly)|{}) *$", fields.join(" +"));
    json_schema!({
        "type": "string",
        "maxLength": 200,
        "x-kubernetes-validations": [{
            "rule": format!("self.matches('{pattern}')"),
            "message": "must be five cron fields, such as \"0 9 * * mon-fri\", or a name such as @daily",
        }],
    })
}

impl BudgetReason {
    /// Karpenter has no reason for expiry, since it keeps no budget for that. Healing has limits of its own.
    fn covers(self) -> &'static [DisruptionReason] {
        match self {
            Self::Underutilized => &[DisruptionReason::Underutilized],
            Self::Empty => &[DisruptionReason::Empty],
            Self::Drifted => &[DisruptionReason::Drifted, DisruptionReason::Expired],
            Self::Unhealthy => &[],
        }
    }
}

impl Disruption {
    pub fn limits(&self) -> Result<Vec<NodeLimit>, Invalid> {
        let read = |(index, budget): (usize, &Budget)| budget.read(&format!("spec.disruption.budgets[{index}]"));
        self.budgets.iter().enumerate().map(read).collect()
    }
}

impl Budget {
    fn read(&self, field: &str) -> Result<NodeLimit, Invalid> {
        let nodes = match self.nodes.strip_suffix('%') {
            Some(share) => share.parse().ok().filter(|share| *share <= 100).map(Portion::Percent),
            None => self.nodes.parse().ok().map(Portion::Count),
        };
        let schedule = match (&self.schedule, &self.duration) {
            (Some(schedule), Some(duration)) => {
                let schedule =
                    schedule.parse().map_err(|problem| Invalid::new(format!("{field}.schedule"), problem))?;
                Some((schedule, duration.get()))
            }
            (None, None) => None,
            _ => return Err(Invalid::new(field, TOGETHER)),
        };
        // An empty list counts as none, since a budget that forbids nothing cannot have been meant.
        let reasons = self.reasons.as_ref().filter(|reasons| !reasons.is_empty());
        Ok(NodeLimit {
            nodes: nodes.ok_or_else(|| Invalid::new(format!("{field}.nodes"), NODES))?,
            reasons: reasons.map(|reasons| reasons.iter().flat_map(|reason| reason.covers()).copied().collect()),
            schedule,
        })
    }
}
