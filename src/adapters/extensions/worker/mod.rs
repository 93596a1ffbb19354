//! Translates a Worker into a Secret, a MachineClass and a MachineDeployment for each pool and zone, and reads those
//! objects back.

pub mod observed;
mod pool;
mod zone;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use machinist::api::extensions::{Deployments, WorkerSpec};
use machinist::api::gardener::MachineClass;
use machinist::api::openstack::infrastructure::InfrastructureStatus;
use machinist::api::openstack::worker::ImageInUse;
use machinist::cluster::kinds::SecretData;
use machinist::cluster::{Key, Stored};
use serde_json::{Value, json};

pub use self::pool::Pool;
pub use self::zone::{Shared, ZonePlan};
use super::state::KEYSTONE_KEYS;

/// Returns the first of each group of `images` that have the same name, version and architecture.
pub fn distinct_images<'a>(images: impl Iterator<Item = &'a ImageInUse>) -> Vec<ImageInUse> {
    let mut distinct: Vec<ImageInUse> = Vec::new();
    for image in images {
        if !distinct.iter().any(|other| other.is_like(image)) {
            distinct.push(image.clone());
        }
    }
    distinct
}

/// Lists the deployments in the Worker's status. Gardener waits for the time to advance after it has asked for a
/// reconcile, so the time is also set if the reconcile `is_requested`.
pub fn report_deployments(status: &mut Deployments, plans: &[ZonePlan], is_requested: bool, now: Timestamp) {
    let ranges = Some(plans.iter().map(ZonePlan::range).collect());
    if is_requested || status.machine_deployments != ranges {
        status.machine_deployments = ranges;
        status.machine_deployments_last_update_time = Some(Time(now));
    }
}

/// Returns the paths of the Worker's settings that have no effect here.
pub fn not_applied(spec: &WorkerSpec, pools: &[Pool], infrastructure: &InfrastructureStatus) -> Vec<String> {
    let mut fields: Vec<String> = pools.iter().flat_map(Pool::not_applied).collect();
    if spec.ssh_public_key.is_some() && infrastructure.node.key_name.is_empty() {
        fields.push("spec.sshPublicKey".into());
    }
    fields
}

/// Returns the patch that has the `class` use the `credentials` Secret, or `None` if the class already does.
pub fn credentials_patch(class: &Stored<MachineClass>, credentials: &Key) -> Option<Value> {
    let reference = class.spec.as_ref().ok().and_then(|spec| spec.credentials_secret_ref.as_ref());
    let current = reference.and_then(|reference| reference.resolve(&class.key().namespace));
    if current == Some((&credentials.namespace, &credentials.name)) {
        return None;
    }
    Some(json!({"credentialsSecretRef": {"namespace": credentials.namespace, "name": credentials.name}}))
}

/// Returns the data of a class's Secret with its Keystone settings replaced.
pub fn with_keystone(data: &SecretData, keystone: &[(&str, &str)]) -> SecretData {
    let mut data = data.clone();
    data.retain(|key, _| !KEYSTONE_KEYS.contains(&key.as_str()));
    data.extend(keystone.iter().map(|&(key, value)| (key.into(), value.into())));
    data
}
