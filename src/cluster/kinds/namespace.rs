use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use kube::api::ObjectMeta;

use crate::cluster::{Cluster, Error};

/// Read live: namespaces are not watched, since we may get only a few by name.
pub async fn namespace(cluster: &Cluster, name: &str) -> Result<ObjectMeta, Error> {
    let namespaces = Api::<Namespace>::all(cluster.client());
    Ok(cluster.read(|| format!("get the namespace {name}"), namespaces.get(name)).await?.metadata)
}
