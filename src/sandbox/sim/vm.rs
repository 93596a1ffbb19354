//! One simulated VM.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use engine::time::between;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Taint;
use serde::{Deserialize, Serialize};

use super::catalogue::{InstanceType, Offering};
use crate::api::Quantity;
use crate::api::labels::{self, Labels};
use crate::cloud::protocol::{self, Address, AddressType, Placement, VmStatus};
use crate::cluster::vm_id;

const REGION: &str = "region-1";
/// The labels of every simulated Node. Pods that must really run use `machinist/simulated` to avoid these Nodes.
pub const COMMON_LABELS: [(&str, &str); 2] = [(labels::REGION, REGION), ("machinist/simulated", "true")];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Power {
    On,
    Stopped,
    /// Deleted behind the manager's back.
    Destroyed,
    Deleted,
}

/// A VM's owner marks, as the state file stores them.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Marks {
    pub installation: String,
    api_group: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    kind: String,
    namespace: String,
    pub name: String,
}

impl From<protocol::Owner> for Marks {
    fn from(protocol::Owner { installation, api_group, kind, namespace, name }: protocol::Owner) -> Self {
        Self { installation, api_group, kind, namespace, name }
    }
}

impl From<Marks> for protocol::Owner {
    fn from(Marks { installation, api_group, kind, namespace, name }: Marks) -> Self {
        Self { installation, api_group, kind, namespace, name }
    }
}

/// A simulated VM. It is written as a line of the state file, so it holds neither user data nor credentials.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Vm {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub name: String,
    pub marks: Option<Marks>,
    pub instance_type: String,
    pub zone: String,
    pub capacity_type: String,
    pub price_micros: u64,
    #[serde(default, rename = "reservationID", skip_serializing_if = "String::is_empty")]
    pub reservation_id: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub image: String,
    /// The cloud has given notice that it will take the VM away.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interrupted: bool,
    pub ip: Ipv4Addr,
    pub capacity: BTreeMap<String, Quantity>,
    pub allocatable: BTreeMap<String, Quantity>,
    pub labels: Labels,
    pub taints: Vec<Taint>,
    pub created: Timestamp,
    /// When the kubelet registers the Node, or `None` if it never does.
    pub joins_at: Option<Timestamp>,
    /// When the Node gets its provider ID and loses the uninitialized taint, or `None` if it registers as initialized.
    pub initializes_at: Option<Timestamp>,
    pub power: Power,
    /// Whether the kubelet has registered the Node. Like a real kubelet, it does so only once.
    pub registered: bool,
    /// Whether this is another cloud's VM, for which only the kubelet is simulated.
    #[serde(skip)]
    pub guest: bool,
}

impl Vm {
    /// Returns a running VM that joins at once and has no owner marks.
    pub fn new(name: &str, kind: &InstanceType, offering: &Offering) -> Self {
        let hostname = name[..name.floor_char_boundary(63)].trim_end_matches(['.', '-']);
        let well_known = [
            ("kubernetes.io/hostname", hostname),
            (labels::OS, "linux"),
            (labels::ARCHITECTURE, &kind.architecture),
            (labels::INSTANCE_TYPE, &kind.name),
            (labels::ZONE, &offering.zone),
        ];
        let mut labels = kind.labels.clone();
        labels
            .extend(well_known.into_iter().chain(COMMON_LABELS).map(|(key, value)| (key.to_owned(), value.to_owned())));
        let mut capacity = kind.capacity.clone();
        capacity.entry("pods".into()).or_insert(Quantity::from_millis(110_000));
        let now = Timestamp::now();
        Self {
            provider_id: format!("sim:///{}", uuid::Uuid::new_v4()),
            name: name.to_owned(),
            marks: None,
            instance_type: kind.name.clone(),
            zone: offering.zone.clone(),
            capacity_type: offering.capacity_type.clone(),
            price_micros: offering.price_micros(),
            reservation_id: offering.reservation_id().into(),
            image: String::new(),
            interrupted: false,
            // The address is from 198.18.0.0/15, which is reserved for tests.
            ip: Ipv4Addr::from_bits(0xC612_0000 | rand::random_range(1..0x1_FFFF)),
            allocatable: capacity.clone(),
            capacity,
            labels,
            taints: Vec::new(),
            created: now,
            joins_at: Some(now),
            initializes_at: None,
            power: Power::On,
            registered: false,
            guest: false,
        }
    }

    pub fn id(&self) -> &str {
        vm_id(&self.provider_id)
    }

    pub fn exists(&self) -> bool {
        matches!(self.power, Power::On | Power::Stopped)
    }

    pub fn describe(&self) -> protocol::Vm {
        let now = Timestamp::now();
        let status = match self.power {
            Power::On if self.joins_at > Some(now) => VmStatus::Starting,
            Power::On => VmStatus::Running,
            _ => VmStatus::Stopped,
        };
        protocol::Vm {
            provider_id: self.provider_id.clone(),
            node_name: self.name.clone(),
            status: status.into(),
            message: String::new(),
            addresses: vec![Address { r#type: AddressType::InternalIp.into(), address: self.ip.to_string() }],
            placement: Some(Placement {
                instance_type: self.instance_type.clone(),
                zone: self.zone.clone(),
                capacity_type: self.capacity_type.clone(),
                reservation_id: self.reservation_id.clone(),
            }),
            image_id: self.image.clone(),
            region: REGION.into(),
            age_seconds: between(self.created, now).as_secs(),
            owner: self.marks.clone().map(Into::into),
            foreign: false,
        }
    }
}
