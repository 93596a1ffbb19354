//! What the manager stores in annotations, since upstream's CRDs prune unknown fields and a restore loses the status.
//!
//! The annotations are parsed once, when an object enters the cache. Every later release must be able to read them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use engine::autoscale::ScalingHistory;
use engine::disrupt::DisruptionReason;
use engine::lessons::Lessons;
use engine::successor_first::Failure;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

use super::cluster_api::Blueprint;
use super::labels::Labels;
use super::removal::{DELETED_BY, VOLUME_PINS};
use super::{Invalid, KubeletConfiguration, Quantities, names};

/// The annotations of one kind, parsed.
pub trait State: Send + Sync {
    fn read(annotations: &Labels) -> Self;

    /// Returns the error of an unreadable annotation whose value cannot be worked out again. An object with such an
    /// error must be left as it is.
    fn fatal_error(&self) -> Option<&Invalid> {
        None
    }
}

impl State for () {
    fn read(_: &Labels) {}
}

/// An annotation of ours that cannot be parsed. The loop that writes the annotation reports the error, and works the
/// value out anew.
#[derive(Clone, Debug)]
pub struct Unreadable {
    pub key: &'static str,
    pub error: Invalid,
}

struct Parser<'a> {
    annotations: &'a Labels,
    unreadable: Vec<Unreadable>,
}

impl Parser<'_> {
    fn json<T: DeserializeOwned>(&mut self, key: &'static str) -> Option<T> {
        self.parse(key, |text| serde_json::from_str(text))
    }

    fn text<T: FromStr<Err: Display>>(&mut self, key: &'static str) -> Option<T> {
        self.parse(key, str::parse)
    }

    fn parse<T, E: Display>(&mut self, key: &'static str, parse: impl FnOnce(&str) -> Result<T, E>) -> Option<T> {
        match parse(self.annotations.get(key)?) {
            Ok(value) => Some(value),
            Err(error) => {
                let problem =
                    format!("it cannot be read ({error}); put it back, or remove it to have it worked out anew");
                let error = Invalid::new(format!("metadata.annotations[{key}]"), problem);
                self.unreadable.push(Unreadable { key, error });
                None
            }
        }
    }
}

#[derive(Debug, Default)]
pub struct MachineState {
    pub vm: Option<Box<VerifiedVm>>,
    /// Why the manager deleted the machine. This is `None` if a user deleted it, or if it is not deleted.
    pub deleted_by: Option<DeletedBy>,
    /// The Node's labels that its local volumes are pinned to, kept for when the Node is gone or cannot be read.
    pub volume_pins: Option<Labels>,
    /// The number that the machine's name is derived from.
    pub ordinal: Option<u64>,
    /// The resource version at which the machine was first seen with an autoscaler's priority.
    pub prioritised: Option<u64>,
    /// When the machine's preservation ends. It is stored here if the CRD has no field for it.
    pub preserved_until: Option<Timestamp>,
    pub blueprint: Option<Box<Blueprint>>,
    pub launch: Option<Box<Launch>>,
    /// The keys of the labels that a handwritten machine got with its launch.
    pub chosen_labels: Vec<String>,
    pub reservation: Option<Reservation>,
    /// The command that is removing the machine.
    pub command: Option<Box<Command>>,
    pub replacement: Option<Box<Replacement>>,
    pub adopted: Option<Box<Adopted>>,
    pub unreadable: Vec<Unreadable>,
}

impl State for MachineState {
    fn read(annotations: &Labels) -> Self {
        let mut parser = Parser { annotations, unreadable: Vec::new() };
        let pin = |text: &str| text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
        // Only a user's own deletion is consent to lose data, so a damaged mark must not pass for none.
        let deleted_by = parser.text(DELETED_BY).or(annotations.get(DELETED_BY).map(|_| DeletedBy::Manager));
        Self {
            vm: parser.json(names::VERIFIED_VM),
            deleted_by,
            volume_pins: annotations.get(VOLUME_PINS).map(|list| list.split(',').filter_map(pin).collect()),
            ordinal: parser.text(names::ORDINAL),
            prioritised: parser.text(names::PRIORITISED),
            preserved_until: parser.text(names::PRESERVED_UNTIL),
            blueprint: parser.json(names::BLUEPRINT),
            launch: parser.parse(names::LAUNCH, Launch::parse).map(Box::new),
            chosen_labels: parser.json(names::CHOSEN_LABELS).unwrap_or_default(),
            reservation: parser.text(names::RESERVED),
            command: parser.json(names::COMMAND),
            replacement: parser.json(names::REPLACES),
            adopted: parser.json(names::ADOPTED),
            unreadable: parser.unreadable,
        }
    }

    fn fatal_error(&self) -> Option<&Invalid> {
        let fatal = self
            .unreadable
            .iter()
            .find(|record| [names::LAUNCH, names::BLUEPRINT, names::ADOPTED].contains(&record.key));
        fatal.map(|record| &record.error)
    }
}

impl MachineState {
    pub fn is_unreadable(&self, key: &str) -> bool {
        self.unreadable.iter().any(|record| record.key == key)
    }
}

/// The state of a deployment, a set or a Provisioner.
#[derive(Debug, Default)]
pub struct PoolState {
    /// The lowest ordinal that a new machine may have.
    pub next_ordinal: Option<u64>,
    pub scaling_history: Option<Box<ScalingHistory>>,
    /// The `rolloutAfter` that a set was made for.
    pub rollout_after: Option<Timestamp>,
    pub observed: Option<ObservedAllocatable>,
    pub lessons: Option<Box<Lessons>>,
    pub unreadable: Vec<Unreadable>,
}

impl State for PoolState {
    fn read(annotations: &Labels) -> Self {
        let mut parser = Parser { annotations, unreadable: Vec::new() };
        Self {
            next_ordinal: parser.text(names::NEXT_ORDINAL),
            scaling_history: parser.json(names::SCALING_HISTORY),
            rollout_after: parser.text(names::ROLLOUT_AFTER),
            observed: parser.json(names::OBSERVED),
            lessons: parser.json(names::LESSONS),
            unreadable: parser.unreadable,
        }
    }
}

/// The record of a machine's VM, written once the driver has confirmed that the VM belongs to the machine.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct VerifiedVm {
    pub installation: String,
    #[serde(rename = "providerID")]
    pub provider_id: String,
    /// The VM's zone, region and instance type, for a Node that nothing else labels.
    #[serde(default)]
    pub node_labels: Labels,
    /// Whether the machine referred to this VM before we had created one for it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopted: bool,
    /// The image that the VM was made from, if the driver says.
    #[serde(default, rename = "imageID", skip_serializing_if = "Option::is_none")]
    pub image_id: Option<String>,
}

/// What a machine was before a pool of another API took it over.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Adopted {
    /// The kind that the VM's owner marks go on naming.
    pub kind: String,
    pub created: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum DeletedBy {
    Manager,
    /// The manager deleted the machine to replace it in a rollout, so its drain waits for room.
    Rollout,
    /// The manager deleted the machine because its static pool's schedule has lowered the size. Its drain is voluntary.
    Schedule,
    /// The manager deleted the machine because someone deleted its Node.
    NodeDeletion,
    /// The manager deleted the machine because its cloud is about to take the VM away.
    Interruption,
}

impl DeletedBy {
    /// Whether the manager has chosen the moment, so that the machine's pods leave as they have room and successors.
    pub fn is_voluntary(self) -> bool {
        matches!(self, Self::Rollout | Self::Schedule)
    }
}

/// Whether a new Node is kept for the pods that it was planned for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
pub enum Reservation {
    /// The Node is reserved until those pods have come, or for a short time.
    #[strum(serialize = "true")]
    ForPlannedPods,
    /// The pods could not be given the toleration. Format 1 has `held` on a replacement, which needs no reservation.
    #[strum(to_string = "false", serialize = "held")]
    Refused,
}

impl Reservation {
    pub fn as_str(self) -> &'static str {
        self.into()
    }
}

/// What was chosen for a Provisioner's machine.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Launch {
    pub class_namespace: String,
    pub class: String,
    /// The class's [`ClassSpec::hash`](crate::api::gardener::ClassSpec::hash) at the launch.
    pub class_hash: String,
    /// A hash of the class and of the kubelet's settings, which is all that bears on what is allocatable.
    pub setup: String,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: String,
    pub price_micros: u64,
    pub capacity: Quantities,
    pub allocatable: Quantities,
    /// The metadata that the machine got from its Provisioner. This is `None` for a handwritten machine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub inherited: Option<Inherited>,
    /// The kubelet's settings, where they come from a class that may be edited or go.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet: Option<Box<KubeletConfiguration>>,
    /// The capacity reservation that the VM is in.
    #[serde(default, rename = "reservationID", skip_serializing_if = "Option::is_none")]
    pub reservation_id: Option<String>,
    /// The image that the driver had named for the instance type.
    #[serde(default, rename = "imageID", skip_serializing_if = "Option::is_none")]
    pub image_id: Option<String>,
    /// The [stored format](FORMAT) of the release that launched the machine. This is 0 before format 5.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub format: u32,
}

/// The number of the format that this release stores. `tests/formats/README.md` lists them.
pub const FORMAT: u32 = 5;

impl Launch {
    /// Returns the value of [`Self::kubelet`] for these `settings`.
    pub fn kubelet_record(settings: &KubeletConfiguration) -> Option<Box<KubeletConfiguration>> {
        (!super::is_default(settings)).then(|| Box::new(settings.clone()))
    }

    /// The kubelet's settings go into user data, so they are validated like those of a spec.
    fn parse(text: &str) -> Result<Self, String> {
        let launch: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let checked = launch.kubelet.as_ref().map_or(Ok(()), |kubelet| kubelet.validate("kubelet"));
        checked.map(|()| launch).map_err(|invalid| invalid.to_string())
    }
}

/// The labels and annotations that the Provisioner specified at the launch. The Machine's own metadata has more, and
/// may be edited.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Inherited {
    pub labels: Labels,
    pub annotations: Labels,
}

/// A decision to remove some machines and to launch their replacements. Users know it as a move.
///
/// Each machine that the command removes stores the whole command.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Command {
    pub id: String,
    pub reason: DisruptionReason,
    pub machines: Vec<String>,
    pub since: Timestamp,
    /// The most that the replacements may cost, if there is a limit.
    #[serde(rename = "mostMicros")]
    pub max_price: Option<u64>,
    /// How many replacements were created, once all have been.
    pub replacements: Option<usize>,
    /// The pods are being evicted. The machines are deleted once they have none left.
    pub draining: bool,
}

/// The record on a machine that a command launched as a replacement.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Replacement {
    /// The id of the [`Command`].
    pub id: String,
}

/// The record on a pod whose successor has been started first.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Successor {
    Starting(Release),
    Failed { at: Timestamp, why: Failure },
}

/// All that it takes to evict a released pod at the right moment, or to give it back to its ReplicaSet.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Release {
    pub since: Timestamp,
    /// How many other pods of the Deployment must be available before this one is evicted.
    pub needed: u32,
    pub pod_template_hash: String,
    pub replica_set: Owner,
    pub deployment: Owner,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Owner {
    pub name: String,
    pub uid: String,
}

/// The record on a Node that is cordoned while some of its pods make way for a DaemonSet's.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct MakingRoom {
    pub since: Timestamp,
    /// The uids of the pods that move.
    pub pods: Vec<String>,
}

/// What a Provisioner's Nodes really had allocatable.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct ObservedAllocatable {
    /// The amounts hold only for machines with this [`Launch::setup`].
    pub setup: String,
    /// The allocatable resources of each instance type.
    pub allocatable: BTreeMap<String, Quantities>,
    /// What the static pods of one Node ask for.
    #[serde(default, rename = "staticPods", skip_serializing_if = "Quantities::is_empty")]
    pub static_pods: Quantities,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(key: &str, value: &str) -> MachineState {
        MachineState::read(&[(key.into(), value.into())].into())
    }

    #[test]
    fn a_damaged_record_is_an_error_that_names_its_annotation() {
        for (key, is_fatal) in [
            (names::LAUNCH, true),
            (names::BLUEPRINT, true),
            (names::VERIFIED_VM, false),
            (names::COMMAND, false),
            (names::REPLACES, false),
            (names::RESERVED, false),
            (names::ORDINAL, false),
            (DELETED_BY, false),
        ] {
            let state = read(key, "{\"cut");
            assert_eq!(state.unreadable[0].error.field, format!("metadata.annotations[{key}]"));
            assert_eq!(state.fatal_error().is_some(), is_fatal, "{key}");
        }
        assert_eq!(read(DELETED_BY, "someone").deleted_by, Some(DeletedBy::Manager));
    }

    #[test]
    fn what_was_stored_is_read_and_written_as_it_was() {
        let command = r#"{"id":"1","reason":"drift","machines":["a"],"since":"2026-01-01T00:00:00Z","mostMicros":5,"replacements":null,"draining":false}"#;
        assert_eq!(serde_json::to_string(&read(names::COMMAND, command).command).unwrap(), command);
        assert_eq!(read(DELETED_BY, "node-deletion").deleted_by, Some(DeletedBy::NodeDeletion));
        assert_eq!(read(names::RESERVED, "held").reservation, Some(Reservation::Refused));
        let replacement = read(names::REPLACES, r#"{"id":"1","seats":{"web":2},"open":true}"#).replacement;
        assert_eq!(replacement.unwrap().id, "1");
    }
}
