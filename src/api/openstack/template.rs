//! What a server is made from. A MachineClass and a NodeClass spell that differently, and the driver sees only this.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use itertools::Itertools;

use super::class::{self, MachineProviderConfig, ServerSpec};
use super::node_class::{DataVolume, FIELD, NetworkSpec, OpenStackSpec};
use super::{Typed, given};
use crate::api::extensions::Embedded;
use crate::api::{Invalid, labels};

/// Nova's limit on the length of a metadata key or value.
const MAX_METADATA_LENGTH: usize = 255;

/// A value together with the field that it came from, so that an error can name the field. An unset value is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Setting {
    pub field: String,
    pub value: String,
}

impl Setting {
    pub fn new(field: impl Into<String>, value: impl Into<String>) -> Self {
        Self { field: field.into(), value: value.into() }
    }

    fn optional(field: String, value: Option<&String>) -> Self {
        Self { field, value: value.cloned().unwrap_or_default() }
    }

    fn each(field: &str, values: impl IntoIterator<Item = impl Into<String>>) -> Vec<Self> {
        values.into_iter().map(|value| Self::new(field, value)).collect()
    }

    pub fn given(&self) -> Option<&Self> {
        Some(self).filter(|setting| !setting.value.is_empty())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ImageChoice {
    Id(Setting),
    Name(Setting),
    /// The newest active image that has all of these tags.
    Newest {
        field: String,
        tags: Vec<String>,
    },
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortTemplate {
    pub network: Setting,
    pub subnets: Vec<Setting>,
    pub vnic_type: Option<String>,
    pub port_security: Option<bool>,
    pub security_groups: Vec<Setting>,
    pub address_pairs: Vec<Setting>,
    pub floating_network: Setting,
}

/// A volume that the driver makes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct VolumeTemplate {
    /// What follows the machine's name in the volume's. The root volume has none.
    pub suffix: Option<String>,
    pub size_gib: u32,
    pub volume_type: Setting,
    pub zone: Setting,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerTemplate {
    /// A NodeClass leaves the flavor and the zone to each machine, and follows its image.
    pub is_node_class: bool,
    pub region: Setting,
    pub flavor: Setting,
    pub zone: Setting,
    /// The patterns for the flavors that are offered, and the zones that they are offered in.
    pub offered_flavors: Vec<Setting>,
    pub offered_zones: Vec<Setting>,
    pub image: ImageChoice,
    pub ports: Vec<PortTemplate>,
    /// The size of the root volume in GiB, or zero for the flavor's disk. Nova makes it unless it is in `volumes`.
    pub root_volume_gib: u32,
    pub root_volume_field: String,
    pub volumes: Vec<VolumeTemplate>,
    pub server_group: Setting,
    pub key_pair: Setting,
    pub metadata: BTreeMap<String, String>,
    /// The tags by which machine-controller-manager would recognise the ports.
    pub port_tags: BTreeSet<String>,
    pub config_drive: bool,
}

impl ServerTemplate {
    /// Reads and validates a class's providerSpec.
    pub fn parse(json: &str) -> Result<Self, Invalid> {
        let object: Embedded =
            serde_json::from_str(json).map_err(|error| Invalid::new("providerSpec", error.to_string()))?;
        if object.0.get("kind").is_some_and(|kind| kind == OpenStackSpec::KIND) {
            Self::of_node_class(&OpenStackSpec::decode(FIELD, Some(&object))?)
        } else {
            Self::of_machine_class(&MachineProviderConfig::decode("providerSpec", Some(&object))?.spec)
        }
    }

    pub fn has_floating_ips(&self) -> bool {
        self.ports.iter().any(|port| port.floating_network.given().is_some())
    }

    fn of_machine_class(spec: &ServerSpec) -> Result<Self, Invalid> {
        spec.validate()?;
        let setting = |name, value: &str| Setting::new(class::field(name), value);
        let port = |network, is_pod_network: bool| PortTemplate {
            network,
            subnets: Setting::each(&class::field("subnetIDs"), spec.subnets()),
            security_groups: Setting::each(&class::field("securityGroups"), &spec.security_groups),
            address_pairs: Setting::each(
                &class::field("podNetworkCIDRs"),
                spec.pod_ranges().into_iter().filter(|_| is_pod_network),
            ),
            ..PortTemplate::default()
        };
        let single = given(&spec.network_id).map(|id| port(setting("networkID", id), true));
        let listed = spec
            .networks
            .iter()
            .map(|network| port(setting("networks", given(&network.id).unwrap_or(&network.name)), network.pod_network));
        // Nova can make a root volume too, but not of a given type or in a given zone.
        let is_root_ours = !spec.root_disk_type.is_empty() || !spec.root_disk_zone.is_empty();
        let root = is_root_ours.then(|| VolumeTemplate {
            suffix: None,
            size_gib: spec.root_disk_size,
            volume_type: setting("rootDiskType", &spec.root_disk_type),
            zone: setting("rootDiskZone", &spec.root_disk_zone),
        });
        Ok(Self {
            is_node_class: false,
            region: setting("region", &spec.region),
            flavor: setting("flavorName", &spec.flavor_name),
            zone: setting("availabilityZone", &spec.availability_zone),
            offered_flavors: Vec::new(),
            offered_zones: Vec::new(),
            image: match given(&spec.image_id) {
                Some(id) => ImageChoice::Id(setting("imageID", id)),
                None => ImageChoice::Name(setting("imageName", &spec.image_name)),
            },
            ports: single.into_iter().chain(listed).collect(),
            root_volume_gib: spec.root_disk_size,
            root_volume_field: "rootDiskSize".into(),
            volumes: root.into_iter().chain(data_volumes(&class::field("dataVolumes"), &spec.data_volumes)?).collect(),
            server_group: setting("serverGroupID", &spec.server_group_id),
            key_pair: setting("keyName", &spec.key_name),
            metadata: spec.tags.clone(),
            port_tags: spec.ownership_tags().map(String::from).collect(),
            config_drive: spec.use_config_drive,
        })
    }

    fn of_node_class(spec: &OpenStackSpec) -> Result<Self, Invalid> {
        let field = |name: &str| format!("{FIELD}.{name}");
        spec.image.validate(&field("image"))?;
        validate_metadata(&field("metadata"), &spec.metadata)?;
        if spec.networks.is_empty() {
            return Err(Invalid::new(field("networks"), "must name at least one network"));
        }
        let security_groups = Setting::each(&field("securityGroups"), &spec.security_groups);
        let networks = spec.networks.iter().enumerate();
        let ports =
            networks.map(|(index, network)| port(&field(&format!("networks[{index}]")), network, &security_groups));
        let root = spec.root_volume.as_ref().map(|root| VolumeTemplate {
            suffix: None,
            size_gib: root.size_gib,
            volume_type: Setting::optional(field("rootVolume.type"), root.r#type.as_ref()),
            zone: Setting::optional(field("rootVolume.zone"), root.zone.as_ref()),
        });
        Ok(Self {
            is_node_class: true,
            region: Setting::optional(field("region"), spec.region.as_ref()),
            flavor: Setting::new("the instance type", ""),
            zone: Setting::new("the zone", ""),
            offered_flavors: Setting::each(&field("flavors"), &spec.flavors),
            offered_zones: Setting::each(&field("zones"), &spec.zones),
            image: match (&spec.image.id, &spec.image.name) {
                (Some(id), _) => ImageChoice::Id(Setting::new(field("image.id"), id)),
                (_, Some(name)) => ImageChoice::Name(Setting::new(field("image.name"), name)),
                _ => ImageChoice::Newest { field: field("image.tags"), tags: spec.image.tags.clone() },
            },
            ports: ports.try_collect()?,
            root_volume_gib: root.as_ref().map_or(0, |root| root.size_gib),
            root_volume_field: field("rootVolume.sizeGiB"),
            volumes: root.into_iter().chain(data_volumes(&field("dataVolumes"), &spec.data_volumes)?).collect(),
            server_group: Setting::optional(field("serverGroup"), spec.server_group.as_ref()),
            key_pair: Setting::optional(field("keyPair"), spec.key_pair.as_ref()),
            metadata: spec.metadata.clone(),
            port_tags: BTreeSet::new(),
            config_drive: spec.config_drive.unwrap_or(false),
        })
    }
}

/// Neutron's vNIC types.
const PORT_TYPES: [&str; 11] = [
    "normal",
    "direct",
    "direct-physical",
    "macvtap",
    "baremetal",
    "virtio-forwarder",
    "smart-nic",
    "vdpa",
    "remote-managed",
    "accelerator-direct",
    "accelerator-direct-physical",
];

fn port(path: &str, spec: &NetworkSpec, class_groups: &[Setting]) -> Result<PortTemplate, Invalid> {
    let field = |name: &str| format!("{path}.{name}");
    spec.validate(path)?;
    let is_address = |text: &&String| text.parse::<IpNet>().is_ok() || text.parse::<IpAddr>().is_ok();
    if let Some(text) = spec.allowed_address_pairs.iter().find(|text| !is_address(text)) {
        return Err(Invalid::new(field("allowedAddressPairs"), format!("{text:?} is no address or CIDR")));
    }
    if let Some(text) = spec.port_type.as_deref().filter(|text| !PORT_TYPES.contains(text)) {
        let problem = format!("there is no port type {text}; the choices are {}", PORT_TYPES.join(", "));
        return Err(Invalid::new(field("portType"), problem));
    }
    let own_groups = Setting::each(&field("securityGroups"), &spec.security_groups);
    Ok(PortTemplate {
        network: match &spec.id {
            Some(id) => Setting::new(field("id"), id),
            None => Setting::optional(field("name"), spec.name.as_ref()),
        },
        subnets: Setting::each(&field("subnets"), &spec.subnets),
        vnic_type: spec.port_type.clone(),
        port_security: spec.port_security,
        security_groups: if own_groups.is_empty() { class_groups.to_vec() } else { own_groups },
        address_pairs: Setting::each(&field("allowedAddressPairs"), &spec.allowed_address_pairs),
        floating_network: Setting::optional(field("floatingIPNetwork"), spec.floating_ip_network.as_ref()),
    })
}

/// Validates the data `volumes` in the field with this `path`.
pub fn data_volumes(path: &str, volumes: &[DataVolume]) -> Result<Vec<VolumeTemplate>, Invalid> {
    let template = |(index, volume): (usize, &DataVolume)| {
        let field = |name: &str| format!("{path}[{index}].{name}");
        if !labels::is_domain(&volume.name) || volumes[..index].iter().any(|other| other.name == volume.name) {
            return Err(Invalid::new(field("name"), "must be of a-z, 0-9 and '-', and be no other volume's"));
        }
        if volume.size_gib == 0 {
            return Err(Invalid::new(field("sizeGiB"), "must be at least 1"));
        }
        Ok(VolumeTemplate {
            suffix: Some(volume.name.clone()),
            size_gib: volume.size_gib,
            volume_type: Setting::optional(field("type"), volume.r#type.as_ref()),
            zone: Setting::optional(field("zone"), volume.zone.as_ref()),
        })
    };
    volumes.iter().enumerate().map(template).collect()
}

fn validate_metadata(field: &str, metadata: &BTreeMap<String, String>) -> Result<(), Invalid> {
    for (key, value) in metadata {
        let is_key = (1..=MAX_METADATA_LENGTH).contains(&key.len())
            && key.chars().all(|character| character.is_ascii_alphanumeric() || "-_:. ".contains(character));
        let problem = if !is_key {
            "must have 1 to 255 letters, digits, spaces or any of -_:."
        } else if key.starts_with("machinist.") {
            "is reserved for the owner's marks"
        } else if value.chars().count() > MAX_METADATA_LENGTH {
            "has a value of over 255 characters"
        } else {
            continue;
        };
        return Err(Invalid::new(field, format!("the key {key:?} {problem}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn of_machine_class(change: &Value) -> Result<ServerTemplate, Invalid> {
        let mut spec = json!({
            "region": "r", "availabilityZone": "z", "flavorName": "f", "imageName": "i", "networkID": "n",
            "tags": {"kubernetes.io-cluster-a": "1", "kubernetes.io-role-node": "1"},
        });
        spec.as_object_mut().unwrap().extend(change.as_object().unwrap().clone());
        ServerTemplate::parse(&json!({"kind": "MachineProviderConfig", "spec": spec}).to_string())
    }

    fn of_node_class(change: &Value) -> Result<ServerTemplate, Invalid> {
        let mut spec = json!({
            "kind": "NodeClass", "cloudsSecretRef": {"name": "s"}, "image": {"name": "i"}, "networks": [{"name": "n"}],
        });
        json_patch::merge(&mut spec, change);
        ServerTemplate::parse(&spec.to_string())
    }

    fn values(settings: &[Setting]) -> Vec<&str> {
        settings.iter().map(|setting| setting.value.as_str()).collect()
    }

    #[test]
    fn old_and_new_fields_of_a_machine_class_are_merged() {
        let template = of_machine_class(&json!({
            "subnetID": "b", "subnetIDs": ["c", "a", "b"], "rootDiskType": null,
            "podNetworkCidr": "10.0.0.0/8", "podNetworkCIDRs": ["fd00::/48"],
        }));
        let port = &template.unwrap().ports[0];
        assert_eq!(values(&port.subnets), ["a", "b", "c"]);
        assert_eq!(values(&port.address_pairs), ["10.0.0.0/8", "fd00::/48"]);
    }

    #[test]
    fn a_bad_machine_class_is_refused_by_its_field() {
        for (change, name) in [
            (json!({"flavourName": "f"}), "flavourName"),
            (json!({"region": ""}), "region"),
            (json!({"imageName": null}), "imageID"),
            (json!({"networks": [{"id": "a"}]}), "networkID"),
            (json!({"networkID": "", "networks": [{"id": "a", "name": "b"}]}), "networks[0]"),
            (json!({"networkID": "", "networks": [{"id": "a"}], "subnetID": "s"}), "subnetIDs"),
            (json!({"podNetworkCidr": "10.0.0.0/33"}), "podNetworkCIDRs"),
            (json!({"rootDiskSize": -1}), "rootDiskSize"),
            (json!({"rootDiskType": "ssd"}), "rootDiskType"),
            (json!({"rootDiskZone": "nova"}), "rootDiskZone"),
            (json!({"dataVolumes": [{"name": "a", "sizeGiB": 0}]}), "dataVolumes[0].sizeGiB"),
            (json!({"tags": {"kubernetes.io-role-node": "1"}}), "tags"),
        ] {
            assert_eq!(of_machine_class(&change).unwrap_err().field, class::field(name), "{change}");
        }
        assert_eq!(ServerTemplate::parse(r#"{"kind": "Other"}"#).unwrap_err().field, "providerSpec.kind");
    }

    #[test]
    fn a_bad_node_class_is_refused_by_its_field() {
        let volume = json!({"name": "a", "sizeGiB": 1});
        for (change, name) in [
            (json!({"image": {"id": "x"}}), "image"),
            (json!({"image": {"name": null}}), "image"),
            (json!({"networks": []}), "networks"),
            (json!({"networks": [{"name": "a"}, {}]}), "networks[1]"),
            (json!({"networks": [{"id": "a", "allowedAddressPairs": ["pods"]}]}), "networks[0].allowedAddressPairs"),
            (json!({"dataVolumes": [volume, volume]}), "dataVolumes[1].name"),
            (json!({"metadata": {"a/b": "c"}}), "metadata"),
            (json!({"metadata": {"machinist.machine": "other"}}), "metadata"),
            (json!({"metadata": {"a": "x".repeat(256)}}), "metadata"),
        ] {
            assert_eq!(of_node_class(&change).unwrap_err().field, format!("{FIELD}.{name}"), "{change}");
        }
    }

    #[test]
    fn a_ports_own_groups_replace_those_of_the_class() {
        let networks = json!([{"name": "a"}, {"name": "b", "securityGroups": ["own"]}]);
        let ports = of_node_class(&json!({"securityGroups": ["all"], "networks": networks})).unwrap().ports;
        assert_eq!([values(&ports[0].security_groups), values(&ports[1].security_groups)], [["all"], ["own"]]);
    }
}
