//! The YAML in the status ConfigMap. It is written in the format of Cluster Autoscaler 1.30 to 1.34, and the formats of
//! later releases can be read too.

use engine::autoscale::health::Counts;
use jiff::Timestamp;
use serde::{Deserialize, Serialize, Serializer};
use serde_saphyr::DoubleQuoted;
use serde_with::skip_serializing_none;

use crate::api::is_default;

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub time: String,
    pub autoscaler_status: State,
    #[serde(skip_serializing_if = "is_default")]
    pub message: String,
    #[serde(skip_serializing_if = "is_default")]
    pub cluster_wide: Parts,
    #[serde(skip_serializing_if = "is_default")]
    pub node_groups: Vec<Parts>,
}

/// Every value that a `status` or `autoscalerStatus` field can have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub enum State {
    Running,
    Healthy,
    Unhealthy,
    InProgress,
    Backoff,
    NoActivity,
    CandidatesPresent,
    NoCandidates,
    #[default]
    #[serde(other)]
    Initializing,
}

/// The health, scale-up and scale-down conditions of a node group, or of the whole cluster if `name` is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Parts {
    #[serde(skip_serializing_if = "is_default")]
    pub name: String,
    pub health: Part,
    pub scale_up: Part,
    pub scale_down: Part,
}

/// A health, scale-up or scale-down condition. Each of the three uses only some of these fields.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Part {
    pub status: State,
    #[serde(skip_serializing_if = "is_default")]
    pub node_counts: NodeCounts,
    pub cloud_provider_target: Option<u32>,
    pub min_size: Option<u32>,
    pub max_size: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub backoff_info: BackoffInfo,
    #[serde(skip_serializing_if = "is_default")]
    pub candidates: u32,
    #[serde(serialize_with = "quoted")]
    pub last_probe_time: Option<Timestamp>,
    #[serde(serialize_with = "quoted")]
    pub last_transition_time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeCounts {
    #[serde(skip_serializing_if = "is_default")]
    registered: Registered,
    long_unregistered: u32,
    unregistered: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Registered {
    total: u32,
    ready: u32,
    not_started: u32,
    #[serde(skip_serializing_if = "is_default")]
    being_deleted: u32,
    #[serde(skip_serializing_if = "is_default")]
    unready: Unready,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
struct Unready {
    total: u32,
    resource_unready: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BackoffInfo {
    #[serde(skip_serializing_if = "is_default")]
    pub error_code: String,
    #[serde(skip_serializing_if = "is_default")]
    pub error_message: String,
}

/// Serializes a timestamp in double quotes, since a YAML 1.1 parser would read an unquoted timestamp as a date.
#[expect(clippy::ref_option, reason = "as serde passes it")]
fn quoted<S: Serializer>(time: &Option<Timestamp>, to: S) -> Result<S::Ok, S::Error> {
    time.map(|time| DoubleQuoted(time.to_string())).serialize(to)
}

impl From<Counts> for NodeCounts {
    fn from(counts: Counts) -> Self {
        let Counts { ready, not_started, being_deleted, resource_unready, unregistered, long_unregistered, .. } =
            counts;
        let unready = Unready { total: counts.unready, resource_unready };
        let registered = Registered { total: counts.registered(), ready, not_started, being_deleted, unready };
        Self { registered, long_unregistered, unregistered }
    }
}

/// Formats a timestamp as Go's `time.Time` prints it.
pub fn time(moment: Timestamp) -> String {
    moment.strftime("%Y-%m-%d %H:%M:%S%.f +0000 UTC").to_string()
}

impl Status {
    pub fn parse(text: &str) -> Option<Self> {
        serde_saphyr::from_str(text).ok()
    }

    pub fn yaml(&self) -> String {
        // Tools that parse the status line by line expect each value on a single line.
        let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
        serde_saphyr::to_string_with_options(self, options).unwrap_or_default()
    }

    fn parts(&mut self) -> impl Iterator<Item = (&str, [&mut Part; 3])> {
        let all = std::iter::once(&mut self.cluster_wide).chain(&mut self.node_groups);
        all.map(|Parts { name, health, scale_up, scale_down }| (name.as_str(), [health, scale_up, scale_down]))
    }

    /// Sets each condition's transition time to its probe time, unless the condition had the same status `before` and
    /// so keeps its old transition time. Returns whether anything but timestamps has changed.
    pub fn follow(&mut self, mut before: Self) -> bool {
        let mut known: std::collections::HashMap<_, _> = before.parts().collect();
        for (name, parts) in self.parts() {
            for (index, part) in parts.into_iter().enumerate() {
                let old = known.get_mut(name).map(|parts| &mut *parts[index]);
                let mut since = None;
                if let Some(old) = old
                    && old.status == part.status
                {
                    // A new probe time alone must not count as a change in the comparison below.
                    old.last_probe_time = part.last_probe_time;
                    since = old.last_transition_time;
                }
                part.last_transition_time = since.or(part.last_probe_time);
            }
        }
        *self != Self { time: self.time.clone(), ..before }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::at;

    fn status(probed: i64, ready: u32, state: State) -> Status {
        let part = |status| Part { status, last_probe_time: Some(at(probed)), ..Part::default() };
        let health = Part { node_counts: Counts { ready, ..Counts::default() }.into(), ..part(State::Healthy) };
        let cluster_wide =
            Parts { name: String::new(), health, scale_up: part(state), scale_down: part(State::NoCandidates) };
        Status { time: time(at(probed)), autoscaler_status: State::Running, cluster_wide, ..Status::default() }
    }

    #[test]
    fn a_transition_time_moves_only_with_the_status_and_what_is_zero_is_left_out() {
        let mut last = Status::default();
        for (mut next, changed) in [
            (status(0, 0, State::NoActivity), true),
            (status(1, 0, State::NoActivity), false),
            (status(2, 0, State::InProgress), true),
            (status(3, 1, State::InProgress), true),
        ] {
            assert_eq!(next.follow(last), changed);
            last = Status::parse(&next.yaml()).unwrap();
        }
        let expected = r#"time: 1970-01-01 00:00:03 +0000 UTC
autoscalerStatus: Running
clusterWide:
  health:
    status: Healthy
    nodeCounts:
      registered:
        total: 1
        ready: 1
        notStarted: 0
      longUnregistered: 0
      unregistered: 0
    lastProbeTime: "1970-01-01T00:00:03Z"
    lastTransitionTime: "1970-01-01T00:00:00Z"
  scaleUp:
    status: InProgress
    lastProbeTime: "1970-01-01T00:00:03Z"
    lastTransitionTime: "1970-01-01T00:00:02Z"
  scaleDown:
    status: NoCandidates
    lastProbeTime: "1970-01-01T00:00:03Z"
    lastTransitionTime: "1970-01-01T00:00:00Z"
"#;
        assert_eq!(last.yaml(), expected);
        assert_eq!(time(Timestamp::new(1, 546_750_000).unwrap()), "1970-01-01 00:00:01.54675 +0000 UTC");
    }
}
