//! What `init` learns from the cluster that the servers are to join.

use itertools::Itertools;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Namespace, Node, Secret};
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use machinist::cloud::join::ClusterInfo;
use machinist::cloud::openstack::setup::ClusterNode;
use machinist::cluster::{Cluster, Error, vm_id};

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
/// The chart puts this label on the manager's Deployment.
const MANAGER_LABEL: &str = "app.kubernetes.io/name=machinist";
/// A sample of the Nodes is enough to see what they have in common.
const MAX_NODES: u32 = 200;

pub async fn nodes(cluster: &Cluster) -> Result<Vec<ClusterNode>, Error> {
    let api = Api::<Node>::all(cluster.client());
    let nodes = cluster.read(|| "list Nodes".into(), api.list(&ListParams::default().limit(MAX_NODES))).await?;
    let describe = |node: Node| {
        let by_provider = node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref()).map(vm_id);
        let by_firmware =
            node.status.as_ref().and_then(|status| status.node_info.as_ref()).map(|info| &*info.system_uuid);
        ClusterNode {
            name: node.name_any(),
            ids: by_provider.into_iter().chain(by_firmware).map(String::from).collect(),
            is_control_plane: node.labels().contains_key(CONTROL_PLANE),
        }
    };
    Ok(nodes.into_iter().map(describe).collect())
}

/// Returns the namespace that the chart is installed in, if there is exactly one.
pub async fn manager_namespace(cluster: &Cluster) -> Option<String> {
    let api = Api::<Deployment>::all(cluster.client());
    let params = ListParams::default().labels(MANAGER_LABEL);
    let deployments = cluster.read(|| "list Deployments".into(), api.list_metadata(&params)).await.ok()?;
    deployments.iter().filter_map(ResourceExt::namespace).unique().exactly_one().ok()
}

pub async fn missing_namespace(cluster: &Cluster, name: &str) -> Option<String> {
    let api = Api::<Namespace>::all(cluster.client());
    let found = cluster.read(|| format!("get Namespace {name}"), api.get_metadata_opt(name)).await.ok()?;
    found.is_none().then(|| format!("the namespace {name} does not exist: install machinist, or give --namespace"))
}

pub async fn missing_secret(cluster: &Cluster, namespace: &str, name: &str) -> Option<String> {
    let api = Api::<Secret>::namespaced(cluster.client(), namespace);
    let found = cluster.read(|| format!("get Secret {namespace}/{name}"), api.get_metadata_opt(name)).await.ok()?;
    found.is_none().then(|| format!("--user-data-secret: the Secret {namespace}/{name} does not exist yet"))
}

/// Returns why a server could not join the cluster with kubeadm, as far as that shows here.
pub async fn join_problem(cluster: &Cluster) -> Option<String> {
    match ClusterInfo::read(cluster).await {
        Ok(ClusterInfo { endpoint, .. }) => {
            let is_local = ["127.", "localhost:", "[::1]"].iter().any(|start| endpoint.starts_with(start));
            is_local
                .then(|| format!("kube-public/cluster-info names the API server {endpoint}, which no server can reach"))
        }
        Err(error) => Some(error.to_string()),
    }
}
