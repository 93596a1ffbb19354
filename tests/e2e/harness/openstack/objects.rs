//! The examples, moved into the namespace `default`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::harness::objects::{self, Merge};

/// This key is random bytes, so no private key exists for it.
pub const PUBLIC_KEY: &str = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIMSWcIWLLVFsJOpQ4Hn0bYK5Ikby1QevHHlrGZnbu12m test";

pub fn example_text(name: &str) -> String {
    std::fs::read_to_string(format!("{}/examples/openstack/{name}.yaml", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Returns an example of user data, filled in as the docs say.
pub fn user_data(name: &str, endpoint: &str, ca_hash: &str) -> String {
    example_text(&format!("user-data/{name}")).replace("API_ENDPOINT", endpoint).replace("CA_HASH", ca_hash)
}

/// Returns the ConfigMap that `kubeadm init` leaves for nodes that join.
pub fn cluster_info() -> Value {
    let authority = STANDARD.encode(machinist::sandbox::Authority::new().unwrap().certificate());
    let cluster = json!({"server": "https://192.0.2.1:6443", "certificate-authority-data": authority});
    json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"namespace": "kube-public", "name": "cluster-info"},
        "data": {"kubeconfig": json!({"clusters": [{"name": "", "cluster": cluster}]}).to_string()},
    })
}

/// Returns a NodeClass with the Secret `openstack`, in the network `nodes`. The `spec` is merged into `spec.openstack`.
pub fn node_class(name: &str, spec: Value) -> Value {
    let standard = json!({
        "cloudsSecretRef": {"name": "openstack"}, "image": {"name": "node-image"}, "networks": [{"name": "nodes"}],
        "flavors": ["c*"], "join": {"kubeadm": {}},
    });
    let spec = json!({"openstack": standard.with(spec)});
    json!({"apiVersion": "machinist.dev/v1alpha1", "kind": "NodeClass", "metadata": {"name": name}, "spec": spec})
}

pub fn example(name: &str) -> Value {
    serde_saphyr::from_str(&example_text(name)).unwrap()
}

/// Returns a patch that sets the provider config of a Cluster's cloud profile.
pub fn profile(config: Value) -> Value {
    json!({"spec": {"cloudProfile": {"spec": {"providerConfig": config}}}})
}

/// Returns the Cluster `default`, whose profile has the image versions 1.0.0 and 2.0.0.
pub fn cluster(keystone: &str) -> Value {
    let versions = json!([{"version": "1.0.0", "image": "node-image"}, {"version": "2.0.0", "image": "node-image-2"}]);
    let config = json!({
        "keystoneURL": keystone,
        "machineImages": [{"name": "node", "versions": versions}],
        "serverGroupPolicies": ["soft-anti-affinity"],
    });
    example("cluster").with(json!({"metadata": {"name": "default"}})).with(profile(config))
}

/// Returns the Infrastructure `nodes`, with a key pair.
pub fn infrastructure() -> Value {
    example("infrastructure").with(json!({"spec": {"sshPublicKey": STANDARD.encode(format!("{PUBLIC_KEY}\n"))}}))
}

/// Returns the Worker `pools`, with one copy of the example's pool for each patch.
pub fn worker(patches: &[Value]) -> Value {
    let worker = example("worker");
    let pools: Vec<Value> =
        patches.iter().map(|patch| worker["spec"]["pools"][0].clone().with(patch.clone())).collect();
    worker.with(json!({"spec": {"pools": pools}}))
}

/// Returns an OpenStack MachineClass. The `spec` has to add a network.
pub fn class(name: &str, spec: Value) -> Value {
    let standard = json!({
        "region": "RegionOne",
        "availabilityZone": "zone-a",
        "flavorName": "c1-m2",
        "imageName": "node-image",
        "podNetworkCIDRs": ["10.244.0.0/16"],
        "tags": {"kubernetes.io-cluster-test": "1", "kubernetes.io-role-node": "1"},
    });
    let config = json!({"apiVersion": "openstack.machine.gardener.cloud/v1alpha1", "kind": "MachineProviderConfig", "spec": standard.with(spec)});
    let secrets = json!({"secretRef": {"name": "user-data"}, "credentialsSecretRef": {"name": "cloudprovider"}});
    objects::class(name, config).with(json!({"provider": "OpenStack"})).with(secrets)
}

/// Returns the ID of the server in a Machine's or a NodeClaim's provider ID.
pub fn server_id(machine: &Value) -> String {
    let provider_id = machine["spec"]["providerID"].as_str().or(machine["status"]["providerID"].as_str());
    provider_id.unwrap().rsplit('/').next().unwrap().to_owned()
}

/// Returns the decoded value of one key of a Secret.
pub fn text_of(secret: &Value, key: &str) -> String {
    String::from_utf8(STANDARD.decode(secret["data"][key].as_str().unwrap()).unwrap()).unwrap()
}
