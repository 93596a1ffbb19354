//! The keys of `status.state`, where an object remembers what was made for it and where.

use machinist::api::extensions::Status;
use machinist::api::openstack::Typed;
use machinist::api::openstack::infrastructure::InfrastructureState;

/// The ID of the project that holds the object's cloud resources.
pub const PROJECT: &str = "machinist/project";
/// The region that holds the object's cloud resources.
pub const REGION: &str = "machinist/region";
/// The prefix of the names of a Worker's server groups.
pub const SERVER_GROUP_PREFIX: &str = "machinist/server-group-prefix";
/// The name of an Infrastructure's floating pool, under the key that Gardener's extension uses.
pub const FLOATING_POOL_NAME: &str = "FloatingNetworkName";
/// The ID of an Infrastructure's floating pool, under the key that Gardener's extension uses.
pub const FLOATING_POOL_ID: &str = "FloatingNetwork";

/// The keys of a Secret that the profile's Keystone settings can fill in.
pub const KEYSTONE_KEYS: [&str; 3] = ["authURL", "caCert", "insecure"];

/// Reads the state. A state of another kind, such as Terraform's, counts as empty.
pub fn read<Details>(status: &Status<Details>) -> InfrastructureState {
    InfrastructureState::decode("status.state", status.state.as_ref()).unwrap_or_default()
}

/// Replaces the state, unless the `status` already has the same.
pub fn write<Details>(status: &mut Status<Details>, state: &InfrastructureState) {
    if *state != read(status) {
        status.state = Some(state.encode());
    }
}

/// Stores the profile's Keystone settings, for a deletion that comes after the Cluster is gone.
pub fn set_keystone(state: &mut InfrastructureState, keystone: &[(&str, &str)]) {
    for key in KEYSTONE_KEYS {
        let value = keystone.iter().find(|(name, _)| *name == key).map_or("", |(_, value)| value);
        state.set(&format!("machinist/{key}"), value);
    }
}

/// Returns the Keystone settings that [`set_keystone`] has stored.
pub fn keystone(state: &InfrastructureState) -> Vec<(&'static str, &str)> {
    KEYSTONE_KEYS.into_iter().filter_map(|key| Some((key, state.get(&format!("machinist/{key}"))?))).collect()
}
