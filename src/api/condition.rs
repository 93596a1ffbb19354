use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub const READY: &str = "Ready";
/// On a Machine of any API: something stops it that would stop its replacement too.
pub const HELD: &str = "Held";
/// On a Machine of any API: its drain waits for something that does not go.
pub const DRAIN_BLOCKED: &str = "DrainBlocked";
/// Upstream's CRDs take no more.
const LONGEST_REASON: usize = 256;
const LONGEST_MESSAGE: usize = 10_240;

#[derive(Clone, Copy, Debug)]
pub enum Severity {
    Error,
    Warning,
    Info,
}

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    /// What the condition is about.
    pub r#type: String,
    /// True, False or Unknown.
    pub status: String,
    /// Error, Warning or Info, while it is False.
    pub severity: Option<String>,
    /// The cause, as one word for programs.
    pub reason: Option<String>,
    /// The cause, for people.
    pub message: Option<String>,
    /// When its status or its reason last changed.
    pub last_transition_time: Option<Time>,
}

pub fn clipped(text: &str, longest: usize) -> Option<String> {
    Some(text[..text.floor_char_boundary(longest)].to_owned()).filter(|text| !text.is_empty())
}

impl Condition {
    pub fn new(kind: &str, status: &str, reason: &str, message: &str) -> Self {
        let (reason, message) = (clipped(reason, LONGEST_REASON), clipped(message, LONGEST_MESSAGE));
        Self { r#type: kind.into(), status: status.into(), reason, message, ..Self::default() }
    }

    pub fn holds(kind: &str) -> Self {
        Self::new(kind, "True", "", "")
    }

    pub fn fails(kind: &str, severity: Severity, reason: &str, message: &str) -> Self {
        Self { severity: Some(format!("{severity:?}")), ..Self::new(kind, "False", reason, message) }
    }

    #[must_use]
    pub fn renamed(&self, kind: &str) -> Self {
        Self { r#type: kind.into(), last_transition_time: None, ..self.clone() }
    }

    pub fn since(&self) -> Option<Timestamp> {
        Some(self.last_transition_time.as_ref()?.0)
    }

    /// Its reason and its message.
    pub fn reason_and_message(&self) -> (&str, &str) {
        (self.reason.as_deref().unwrap_or_default(), self.message.as_deref().unwrap_or_default())
    }

    /// Whether it is False for more than the time that things take.
    pub fn is_bad(&self) -> bool {
        self.rank() < 2
    }

    /// The worst comes first.
    pub fn rank(&self) -> u8 {
        match (self.status.as_str(), self.severity.as_deref()) {
            ("False", Some("Error")) => 0,
            ("False", Some("Warning")) => 1,
            ("False", _) => 2,
            ("True", _) => 3,
            _ => 4,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(transparent)]
pub struct Conditions(Vec<Condition>);

impl Conditions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, kind: &str) -> Option<&Condition> {
        self.0.iter().find(|condition| condition.r#type == kind)
    }

    pub fn is(&self, kind: &str, status: &str) -> bool {
        self.get(kind).is_some_and(|condition| condition.status == status)
    }

    pub fn reason(&self, kind: &str) -> Option<&str> {
        self.get(kind)?.reason.as_deref()
    }

    /// One without a time keeps the time that it had, unless its status or its reason is new.
    pub fn set(&mut self, mut condition: Condition) {
        let same = self
            .get(&condition.r#type)
            .filter(|old| (&old.status, &old.reason) == (&condition.status, &condition.reason));
        let since = condition.since().or(same.and_then(Condition::since)).unwrap_or_else(Timestamp::now);
        condition.last_transition_time = Some(Time(since));
        self.remove(&condition.r#type);
        self.0.push(condition);
        self.0.sort_by(|one, other| (one.r#type != READY, &one.r#type).cmp(&(other.r#type != READY, &other.r#type)));
    }

    pub fn remove(&mut self, kind: &str) {
        self.0.retain(|condition| condition.r#type != kind);
    }

    pub fn put(&mut self, kind: &str, condition: Option<Condition>) {
        match condition {
            Some(condition) => self.set(condition),
            None => self.remove(kind),
        }
    }

    /// Makes Ready a copy of the worst of these.
    pub fn summarise(&mut self, kinds: &[&str]) {
        let worst = kinds.iter().filter_map(|kind| self.get(kind)).min_by_key(|condition| condition.rank());
        self.put(READY, worst.map(|worst| worst.renamed(READY)));
    }
}
