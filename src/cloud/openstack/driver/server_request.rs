//! The request that creates a server.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use itertools::Itertools;
use serde_json::{Value, json};

use super::resolve::Resolved;
use crate::api::Invalid;
use crate::api::openstack::template::ServerTemplate;
use crate::cloud::openstack::api::resources::Port;
use crate::cloud::openstack::marks::{self, ServerTag};
use crate::cloud::protocol::Owner;

/// The most bytes of user data that fit Nova's limit of 65,535 characters once they are in base64.
const MAX_USER_DATA_LENGTH: usize = 49_149;
/// Only the driver can fill this placeholder in, since the addresses are known once it has made the ports.
pub const NODE_IPS: &str = "<<NODE_IPS>>";

pub(super) fn check_user_data(user_data: &[u8]) -> Result<(), Invalid> {
    if user_data.len() > MAX_USER_DATA_LENGTH {
        let problem = format!("has {} bytes, and Nova takes {MAX_USER_DATA_LENGTH}", user_data.len());
        return Err(Invalid::new("the Secret's userData", problem));
    }
    Ok(())
}

/// Returns the metadata for a new server or volume: the class's own and the owner's marks.
pub(super) fn metadata(template: &ServerTemplate, owner: &Owner) -> Value {
    template.metadata.clone().into_iter().chain(marks::metadata(owner)).collect()
}

/// The `ports` and the IDs of the `volumes` are in the template's order.
pub(super) fn body(
    resolved: &Resolved,
    owner: &Owner,
    user_data: &[u8],
    ports: &[Port],
    volumes: &[String],
) -> Result<Value, Invalid> {
    let template = &resolved.template;
    let flavor = resolved.flavor.as_ref().ok_or_else(|| Invalid::new(&template.flavor.field, "is required"))?;
    let user_data = match (str::from_utf8(user_data), resolved.ports.first().zip(ports.first())) {
        (Ok(text), Some((wanted, port))) => text.replace(NODE_IPS, &node_ips(port, &wanted.subnets)).into_bytes(),
        _ => user_data.to_vec(),
    };
    check_user_data(&user_data)?;
    let mut server = json!({
        "name": owner.name,
        "flavorRef": flavor.id,
        "config_drive": template.config_drive,
        "metadata": metadata(template, owner),
        "tags": ServerTag::all(owner),
        "networks": ports.iter().map(|port| json!({"port": port.id})).collect_vec(),
    });
    let image = if template.root_volume_gib == 0 { &resolved.image.id } else { "" };
    let optional = [
        ("imageRef", image),
        ("availability_zone", &template.zone.value),
        ("key_name", &template.key_pair.value),
        ("user_data", &STANDARD.encode(user_data)),
    ];
    for (key, value) in optional.into_iter().filter(|(_, value)| !value.is_empty()) {
        server[key] = value.into();
    }
    if template.root_volume_gib > 0 || !volumes.is_empty() {
        server["block_device_mapping_v2"] = block_devices(resolved, volumes).into();
    }
    let mut body = json!({"server": server});
    if let Some(group) = &resolved.server_group {
        body["os:scheduler_hints"] = json!({"group": group.id});
    }
    Ok(body)
}

/// The driver's own volumes outlive a server that fails to build, so that they serve the next attempt.
fn block_devices(resolved: &Resolved, volumes: &[String]) -> Vec<Value> {
    let own = resolved.volumes.iter().zip(volumes).map(|(volume, id)| {
        let boot_index = if volume.template.suffix.is_none() { 0 } else { -1 };
        json!({
            "boot_index": boot_index, "source_type": "volume", "destination_type": "volume", "uuid": id,
            "delete_on_termination": false,
        })
    });
    let has_own_root = resolved.volumes.iter().any(|volume| volume.template.suffix.is_none());
    let from_image = (!has_own_root).then(|| {
        let mut root = json!({
            "boot_index": 0, "source_type": "image", "destination_type": "local", "uuid": resolved.image.id,
            "delete_on_termination": true,
        });
        if resolved.template.root_volume_gib > 0 {
            root["destination_type"] = "volume".into();
            root["volume_size"] = resolved.template.root_volume_gib.into();
        }
        root
    });
    from_image.into_iter().chain(own).collect()
}

/// Returns the `port`'s first address of each IP family, in the order of the `subnets`, as a kubelet's `--node-ip`.
fn node_ips(port: &Port, subnets: &[String]) -> String {
    let is_ipv6 = |address: &str| address.contains(':');
    let ordered = port.fixed_ips.iter().sorted_by_key(|fixed| {
        (subnets.iter().position(|id| *id == fixed.subnet_id).unwrap_or(usize::MAX), is_ipv6(&fixed.ip_address))
    });
    let addresses =
        ordered.map(|fixed| fixed.ip_address.as_str()).filter(|text| text.parse::<std::net::IpAddr>().is_ok());
    addresses.unique_by(|address| is_ipv6(address)).join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_gets_one_address_of_each_family_in_the_classs_order() {
        let fixed = [("six", "fd00::5"), ("four", "10.0.0.5"), ("more", "10.0.1.5"), ("odd", "$(reboot)")];
        let fixed = fixed.map(|(subnet, address)| json!({"subnet_id": subnet, "ip_address": address}));
        let port: Port = serde_json::from_value(json!({"id": "1", "fixed_ips": fixed})).unwrap();
        assert_eq!(node_ips(&port, &[]), "10.0.0.5,fd00::5");
        assert_eq!(node_ips(&port, &["odd".into(), "six".into(), "more".into()]), "fd00::5,10.0.1.5");
    }
}
