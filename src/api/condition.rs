use engine::drain::Wait;
use engine::lifecycle::{Note, Progress};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

pub const READY: &str = "Ready";
/// The condition, on a Machine of any API, that says it is blocked by something that would block a replacement too.
pub const HELD: &str = "Held";
/// The condition, on a Machine of any API, that says its drain is waiting for something that does not go away.
pub const DRAIN_BLOCKED: &str = "DrainBlocked";
/// Upstream's CRDs reject a reason or a message that is longer than these limits.
const MAX_REASON_LENGTH: usize = 256;
const MAX_MESSAGE_LENGTH: usize = 10_240;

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
    /// The generation of the object that it is about.
    pub observed_generation: Option<i64>,
}

/// Truncates `text` to at most `max_length` bytes. Returns `None` if the result is empty.
pub fn truncated(text: &str, max_length: usize) -> Option<String> {
    Some(text[..text.floor_char_boundary(max_length)].to_owned()).filter(|text| !text.is_empty())
}

impl Condition {
    pub fn new(kind: &str, status: &str, reason: &str, message: &str) -> Self {
        let reason = truncated(reason, MAX_REASON_LENGTH);
        let message = truncated(message, MAX_MESSAGE_LENGTH);
        Self { r#type: kind.into(), status: status.into(), reason, message, ..Self::default() }
    }

    /// Returns a condition whose status is True.
    pub fn holds(kind: &str) -> Self {
        Self::new(kind, "True", "", "")
    }

    /// Returns a condition whose status is False.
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

    /// Returns the reason and the message, each empty if it is not set.
    pub fn reason_and_message(&self) -> (&str, &str) {
        (self.reason.as_deref().unwrap_or_default(), self.message.as_deref().unwrap_or_default())
    }

    /// Whether the condition is False with severity Error or Warning. Severity Info only means that something takes
    /// time.
    pub fn is_bad(&self) -> bool {
        self.rank() < 2
    }

    /// Returns a sort key that puts the most severe condition first.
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
    /// Sets or removes the Held and DrainBlocked conditions, which say what holds a machine up.
    pub fn report_obstacles(&mut self, progress: Progress, note: &Note) {
        let held = note.holds().map(|trouble| Condition::new(HELD, "True", trouble.reason.as_str(), &trouble.message));
        self.put(HELD, held.map(|held| Condition { last_transition_time: progress.held_since.map(Time), ..held }));
        self.report_drain_wait(note.drain_wait());
    }

    /// Returns the reason and the message of the condition of this `kind`, if it reports something bad.
    pub fn problem(&self, kind: &str) -> Option<(&str, &str)> {
        self.get(kind).filter(|condition| condition.is_bad()).map(Condition::reason_and_message)
    }

    pub fn report_drain_wait(&mut self, wait: Option<&Wait>) {
        self.put(
            DRAIN_BLOCKED,
            wait.map(|wait| Condition::new(DRAIN_BLOCKED, "True", wait.reason().as_str(), &wait.advice())),
        );
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Condition> {
        self.0.iter()
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Condition> {
        self.0.iter_mut()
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

    /// Adds or replaces a condition. If `condition` has no transition time, it keeps the stored condition's time,
    /// unless the status or the reason has changed.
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

    /// Sets the condition of this `kind`, or with `None` removes it.
    pub fn put(&mut self, kind: &str, condition: Option<Condition>) {
        match condition {
            Some(condition) => self.set(condition),
            None => self.remove(kind),
        }
    }

    /// Makes the conditions those of `metav1.Condition`, which must have a reason and a message, and has no severity.
    pub fn standardize(&mut self, generation: Option<i64>) {
        for condition in &mut self.0 {
            condition.reason.get_or_insert_with(|| condition.r#type.clone());
            condition.message.get_or_insert_default();
            condition.observed_generation = generation;
            condition.severity = None;
        }
    }

    pub(super) fn standard_schema(_: &mut SchemaGenerator) -> Schema {
        let text = |description: &str| json_schema!({"type": "string", "description": description});
        json_schema!({
            "type": "array",
            "x-kubernetes-list-type": "map",
            "x-kubernetes-list-map-keys": ["type"],
            "items": {
                "type": "object",
                "required": ["type", "status", "lastTransitionTime"],
                "properties": {
                    "type": text("What the condition is about."),
                    "status": text("True, False or Unknown."),
                    "reason": text("The cause, as one word for programs."),
                    "message": text("The cause, for people."),
                    "lastTransitionTime": {"type": "string", "format": "date-time", "description": "When its status or its reason last changed."},
                    "observedGeneration": {"type": "integer", "format": "int64", "description": "The generation of the object that it is about."},
                },
            },
        })
    }

    /// Sets Ready to a copy of the most severe of the conditions of these types.
    pub fn summarise(&mut self, kinds: &[&str]) {
        let worst = kinds.iter().filter_map(|kind| self.get(kind)).min_by_key(|condition| condition.rank());
        self.put(READY, worst.map(|worst| worst.renamed(READY)));
    }
}
