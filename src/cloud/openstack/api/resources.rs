//! The fields that we read of each kind of resource. All but the ID may be absent or null.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::{DefaultOnError, DefaultOnNull, serde_as};

use super::{Named, Service};

pub trait Resource: DeserializeOwned + Send + Sync {
    const SERVICE: Service;
    const PATH: &'static str;
    /// The path that lists resources of this kind with all their fields.
    const LISTING: &'static [&'static str];
    /// The JSON key that holds a single resource.
    const ONE: &'static str;
    /// The JSON key that holds a list of resources.
    const MANY: &'static str;
}

macro_rules! resource {
    ($name:ident in $service:ident at $path:literal $(/ $detail:literal)?, $one:literal, $many:literal {
        $($(#[$attribute:meta])* $field:ident: $type:ty,)*
    }) => {
        #[derive(Clone, Debug, Deserialize)]
        pub struct $name {
            pub id: String,
            $(
                $(#[$attribute])*
                #[serde(default, deserialize_with = "serde_with::As::<DefaultOnNull>::deserialize")]
                pub $field: $type,
            )*
        }

        resource!($name in $service at $path $(/ $detail)?, $one, $many);
    };
    ($name:ident in $service:ident at $path:literal $(/ $detail:literal)?, $one:literal, $many:literal) => {
        impl Resource for $name {
            const SERVICE: Service = Service::$service;
            const PATH: &'static str = $path;
            const LISTING: &'static [&'static str] = &[$path $(, $detail)?];
            const ONE: &'static str = $one;
            const MANY: &'static str = $many;
        }
    };
}

resource!(Server in Nova at "servers" / "detail", "server", "servers" {
    name: String,
    status: String,
    #[serde(rename = "OS-EXT-STS:task_state")]
    task_state: String,
    #[serde(rename = "OS-EXT-AZ:availability_zone")]
    zone: String,
    tenant_id: String,
    created: UtcTime,
    updated: UtcTime,
    metadata: BTreeMap<String, String>,
    addresses: BTreeMap<String, Vec<ServerAddress>>,
    key_name: String,
    flavor: Value,
    image: Value,
    fault: Value,
});

#[derive(Clone, Debug, Deserialize)]
pub struct ServerAddress {
    pub addr: String,
    #[serde(rename = "OS-EXT-IPS:type")]
    pub kind: Option<String>,
}

resource!(Flavor in Nova at "flavors" / "detail", "flavor", "flavors" {
    name: String,
    vcpus: u32,
    ram: u32,
    disk: u32,
    #[serde(rename = "OS-FLV-DISABLED:disabled")]
    disabled: bool,
    /// Before microversion 2.61 a list leaves these out.
    extra_specs: Option<BTreeMap<String, String>>,
});

resource!(ServerGroup in Nova at "os-server-groups", "server_group", "server_groups" {
    name: String,
    policies: Vec<String>,
    members: Vec<String>,
});

#[derive(Debug, Deserialize)]
pub struct KeyPair {
    #[serde(default)]
    pub name: String,
    pub public_key: String,
}

/// An item of the list of key pairs, which wraps each.
#[derive(Debug, Deserialize)]
pub struct ListedKeyPair {
    pub keypair: KeyPair,
}
resource!(KeyPair in Nova at "os-keypairs", "keypair", "keypairs");

#[derive(Clone, Debug, Deserialize)]
pub struct Zone {
    #[serde(rename = "zoneName")]
    pub name: String,
    #[serde(rename = "zoneState", default)]
    state: Value,
}

impl Zone {
    /// A zone whose hosts are all disabled is still listed.
    pub fn is_available(&self) -> bool {
        self.state["available"] != false
    }
}

/// An availability zone of Cinder, which need not be one of Nova's.
#[derive(Debug, Deserialize)]
pub struct VolumeZone {
    #[serde(rename = "zoneName")]
    pub name: String,
}
resource!(VolumeZone in Cinder at "os-availability-zone", "zone", "availabilityZoneInfo");
resource!(Zone in Nova at "os-availability-zone", "zone", "availabilityZoneInfo");

resource!(Image in Glance at "images", "image", "images" {
    name: String,
    status: String,
    min_disk: u32,
    min_ram: u32,
    /// The size of the image's file and of the disk in it, in bytes.
    size: u64,
    virtual_size: u64,
    created_at: UtcTime,
    tags: Vec<String>,
    architecture: String,
    hw_architecture: String,
});

resource!(Attachment in Cinder at "attachments", "attachment", "attachments" {
    volume_id: String,
    #[serde(rename = "instance")]
    server_id: String,
});

resource!(Volume in Cinder at "volumes" / "detail", "volume", "volumes" {
    name: String,
    status: String,
    created_at: UtcTime,
    metadata: BTreeMap<String, String>,
});

resource!(VolumeType in Cinder at "types", "volume_type", "volume_types" {
    name: String,
});

resource!(Network in Neutron at "networks", "network", "networks" {
    name: String,
    description: String,
    admin_state_up: bool,
    #[serde(rename = "router:external")]
    external: bool,
    shared: bool,
    project_id: String,

    /// This is `None` on a cloud where port security cannot be turned off.
    #[serde(rename = "port_security_enabled")]
    security_enabled: Option<bool>,
    subnets: Vec<String>,
});

resource!(Subnet in Neutron at "subnets", "subnet", "subnets" {
    name: String,
    description: String,
    network_id: String,
    ip_version: u8,
    cidr: String,
    enable_dhcp: bool,
    dns_nameservers: Vec<String>,
});

resource!(Router in Neutron at "routers", "router", "routers" {
    name: String,
    description: String,
    admin_state_up: bool,
    external_gateway_info: Gateway,
    routes: Vec<Value>,
});

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Gateway {
    pub network_id: String,
    pub enable_snat: Option<bool>,
    pub external_fixed_ips: Vec<FixedIp>,
}

resource!(Port in Neutron at "ports", "port", "ports" {
    name: String,
    description: String,
    created_at: UtcTime,
    network_id: String,
    device_id: String,
    device_owner: String,
    fixed_ips: Vec<FixedIp>,
    security_groups: Vec<String>,
    #[serde(rename = "port_security_enabled")]
    security_enabled: Option<bool>,
    allowed_address_pairs: Vec<AddressPair>,
    #[serde(rename = "binding:vnic_type")]
    vnic_type: String,
    tags: Vec<String>,
});

resource!(FloatingIp in Neutron at "floatingips", "floatingip", "floatingips" {
    description: String,
    created_at: UtcTime,
    floating_network_id: String,
    port_id: String,
});

#[derive(Clone, Debug, Deserialize)]
pub struct FixedIp {
    pub subnet_id: String,
    pub ip_address: String,
}

#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct AddressPair {
    pub ip_address: String,
    pub mac_address: Option<String>,
}

resource!(SecurityGroup in Neutron at "security-groups", "security_group", "security_groups" {
    name: String,
    description: String,
    project_id: String,
    #[serde(rename = "security_group_rules")]
    rules: Vec<SecurityGroupRule>,
});

resource!(SecurityGroupRule in Neutron at "security-group-rules", "security_group_rule", "security_group_rules" {
    description: String,
    direction: String,
    ethertype: String,
    protocol: Option<String>,
    port_range_min: Option<u16>,
    port_range_max: Option<u16>,
    remote_ip_prefix: Option<String>,
    remote_group_id: Option<String>,
});

macro_rules! named {
    ($($kind:ident by $id:ident as $noun:literal,)*) => {$(
        impl Named for $kind {
            const NOUN: &'static str = $noun;

            fn id(&self) -> &str { &self.$id }
            fn name(&self) -> &str { &self.name }
        }
    )*};
}

named! {
    Flavor by id as "Flavor",
    Image by id as "Image",
    KeyPair by name as "Key pair",
    Network by id as "Network",
    Router by id as "Router",
    SecurityGroup by id as "Security group",
    ServerGroup by id as "Server group",
    Subnet by id as "Subnet",
    VolumeType by id as "Volume type",
    VolumeZone by name as "The volume availability zone",
    Zone by name as "The availability zone",
}

/// A time in UTC, which Cinder writes without a zone. A value that cannot be read counts as unknown.
#[serde_as]
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct UtcTime(#[serde_as(as = "DefaultOnError")] String);

impl UtcTime {
    /// Returns the seconds since this time, or zero if the time is unknown, so that nothing is thought old by mistake.
    pub fn age_seconds(&self) -> u64 {
        let then = self.0.parse::<Timestamp>().or_else(|_| format!("{}Z", self.0).parse());
        then.map_or(0, |then| engine::time::between(then, Timestamp::now()).as_secs())
    }
}
