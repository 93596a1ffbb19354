//! The user data with which a NodeClass's servers join a kubeadm cluster.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use engine::time::between;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use kube::config::Kubeconfig;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::ParsedCertificate;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Mutex;
use tokio::time::Instant;
use url::Url;

use super::openstack::NODE_IPS;
use crate::cluster::{Cluster, Error};

/// How long what was read of the cluster serves further machines.
const READ_TTL: Duration = Duration::from_secs(5);
/// A cloud-controller-manager whose Lease is older has been removed, rather than being restarted.
const MAX_LEASE_AGE: Duration = Duration::from_mins(10);

/// What a new node has to know of its cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterInfo {
    /// The API server's `HOST:PORT`.
    pub endpoint: String,
    ca_hashes: Vec<String>,
    has_cloud_controller_manager: bool,
}

/// What a class asks of the join.
pub struct JoinOptions {
    /// This overrides what the cluster shows.
    pub cloud_controller_manager: Option<bool>,
    /// A kubelet finds only one address by itself.
    pub is_dual_stack: bool,
    /// Without this, kubeadm looks for the runtime's socket.
    pub names_runtime: bool,
}

impl ClusterInfo {
    pub async fn read(cluster: &Cluster) -> Result<Self, Error> {
        let maps = Api::<ConfigMap>::namespaced(cluster.client(), "kube-public");
        let action = "get ConfigMap kube-public/cluster-info";
        let map = cluster.read(|| action.into(), maps.get_opt("cluster-info")).await?;
        let kubeconfig = map.and_then(|map| map.data?.remove("kubeconfig")).ok_or_else(|| {
            Error::permanent(action, "it is missing, so this is no kubeadm cluster; use userDataSecretRef")
        })?;

        let leases = Api::<Lease>::namespaced(cluster.client(), "kube-system");
        let action_on_lease = || "get Lease kube-system/cloud-controller-manager".into();
        let lease = cluster.read(action_on_lease, leases.get_opt("cloud-controller-manager")).await?;
        let renewed = lease.and_then(|lease| lease.spec?.renew_time);
        let is_held = renewed.is_some_and(|renewed| between(renewed.0, Timestamp::now()) < MAX_LEASE_AGE);
        Self::parse(&kubeconfig, is_held)
            .map_err(|problem| Error::permanent("use ConfigMap kube-public/cluster-info", problem))
    }

    fn parse(kubeconfig: &str, has_cloud_controller_manager: bool) -> Result<Self, &'static str> {
        let config = Kubeconfig::from_yaml(kubeconfig).ok();
        let cluster = config.and_then(|config| config.clusters.into_iter().next()?.cluster);
        let cluster = cluster.ok_or("its key kubeconfig has no cluster")?;
        // The host goes into a template, where a brace would be code.
        let is_plain = |host: &&str| host.chars().all(|each| each.is_ascii_alphanumeric() || "-_.:[]".contains(each));
        let endpoint = cluster
            .server
            .and_then(|server| Url::parse(&server).ok())
            .and_then(|url| Some(format!("{}:{}", url.host_str().filter(is_plain)?, url.port_or_known_default()?)));
        let pem = cluster.certificate_authority_data.and_then(|data| STANDARD.decode(data).ok()).unwrap_or_default();
        let certificates = CertificateDer::pem_slice_iter(&pem).flatten();
        let ca_hashes = certificates.filter_map(|certificate| public_key_hash(&certificate)).collect_vec();
        if ca_hashes.is_empty() {
            return Err("its kubeconfig has no certificate-authority-data");
        }
        Ok(Self {
            endpoint: endpoint.ok_or("its kubeconfig has no server URL")?,
            ca_hashes,
            has_cloud_controller_manager,
        })
    }

    /// Returns cloud-init's user data, with the placeholders for what differs from machine to machine.
    pub fn user_data(&self, options: &JoinOptions) -> String {
        let is_external = options.cloud_controller_manager.unwrap_or(self.has_cloud_controller_manager);
        let flags = [
            Some(("provider-id", "openstack:///{{ v1.instance_id }}")),
            Some(("node-labels", "<<NODE_LABELS>>")),
            Some(("register-with-taints", "<<NODE_TAINTS>>")),
            // Without a cloud-controller-manager, this flag would leave the Node tainted for ever.
            is_external.then_some(("cloud-provider", "external")),
            options.is_dual_stack.then_some(("node-ip", NODE_IPS)),
        ];
        let flags = flags.into_iter().flatten().map(|(name, value)| format!("{{name: {name}, value: \"{value}\"}}"));
        let socket =
            if options.names_runtime { "unix:///run/<<CONTAINER_RUNTIME>>/<<CONTAINER_RUNTIME>>.sock" } else { "" };
        format!(
            include_str!("join.yaml"),
            endpoint = self.endpoint,
            ca_hashes = json!(self.ca_hashes),
            socket = socket,
            flags = flags.format("\n          - "),
        )
    }
}

/// Returns the pin by which kubeadm checks a CA certificate.
fn public_key_hash(certificate: &CertificateDer) -> Option<String> {
    let public_key = ParsedCertificate::try_from(certificate).ok()?.subject_public_key_info();
    Some(format!("sha256:{}", hex::encode(Sha256::digest(public_key))))
}

/// Reads the target cluster's [`ClusterInfo`] once for all the machines that are being made.
pub(super) struct ClusterInfoReader {
    target: Option<Cluster>,
    last: Mutex<Option<(Instant, ClusterInfo)>>,
}

impl ClusterInfoReader {
    pub fn new(target: Option<Cluster>) -> Self {
        Self { target, last: Mutex::default() }
    }

    pub async fn get(&self) -> Result<ClusterInfo, Error> {
        let target = self.target.as_ref().ok_or_else(|| Error::permanent("join", "there is no target cluster"))?;
        let mut last = self.last.lock().await;
        if let Some((_, info)) = last.as_ref().filter(|(at, _)| at.elapsed() < READ_TTL) {
            return Ok(info.clone());
        }
        let info = ClusterInfo::read(target).await?;
        Ok(last.insert((Instant::now(), info)).1.clone())
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, KeyPair, PublicKeyData};
    use serde_json::Value;

    use super::*;

    fn kubeconfig(server: &str, keys: &[&KeyPair]) -> String {
        let pem = keys.iter().map(|key| CertificateParams::default().self_signed(*key).unwrap().pem()).join("");
        let cluster = json!({"server": server, "certificate-authority-data": STANDARD.encode(pem)});
        json!({"clusters": [{"name": "", "cluster": cluster}], "contexts": null, "users": null}).to_string()
    }

    /// Returns the JoinConfiguration in the user data.
    fn join_configuration(info: &ClusterInfo, options: &JoinOptions) -> Value {
        let user_data: Value = serde_saphyr::from_str(&info.user_data(options)).unwrap();
        serde_saphyr::from_str(user_data["write_files"][1]["content"].as_str().unwrap()).unwrap()
    }

    #[test]
    fn the_endpoint_and_every_ca_come_from_cluster_info() {
        let keys = [(); 2].map(|()| KeyPair::generate().unwrap());
        let hashes =
            keys.each_ref().map(|key| format!("sha256:{}", hex::encode(Sha256::digest(key.subject_public_key_info()))));
        let options = JoinOptions { cloud_controller_manager: None, is_dual_stack: false, names_runtime: false };
        for (server, endpoint) in
            [("https://api.invalid", "api.invalid:443"), ("https://[fd00::1]:6443/", "[fd00::1]:6443")]
        {
            let info = ClusterInfo::parse(&kubeconfig(server, &keys.each_ref()), false).unwrap();
            let expected =
                json!({"apiServerEndpoint": endpoint, "token": "<<BOOTSTRAP_TOKEN>>", "caCertHashes": hashes});
            assert_eq!(join_configuration(&info, &options)["discovery"]["bootstrapToken"], expected);
        }
        for broken in ["{".into(), kubeconfig("https://a.invalid", &[]), kubeconfig("https://{{x}}", &[&keys[0]])] {
            assert!(ClusterInfo::parse(&broken, false).is_err(), "{broken}");
        }
    }

    #[test]
    fn the_kubelet_waits_for_a_cloud_controller_manager_only_if_there_is_one() {
        let kubeconfig = kubeconfig("https://api.invalid", &[&KeyPair::generate().unwrap()]);
        for (is_running, stated, is_external) in
            [(false, None, false), (true, None, true), (true, Some(false), false), (false, Some(true), true)]
        {
            let options = JoinOptions { cloud_controller_manager: stated, is_dual_stack: true, names_runtime: false };
            let join = join_configuration(&ClusterInfo::parse(&kubeconfig, is_running).unwrap(), &options);
            let flags = join["nodeRegistration"]["kubeletExtraArgs"].as_array().unwrap();
            assert_eq!(flags.contains(&json!({"name": "cloud-provider", "value": "external"})), is_external);
            assert!(flags.contains(&json!({"name": "node-ip", "value": NODE_IPS})));
        }
    }
}
