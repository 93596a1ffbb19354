//! A real OpenStack, with a project of its own for each test, and the objects that tests apply to it.

pub mod gateway;
pub mod objects;
pub mod rig;

use machinist::api::crds::Api;
use serde_json::{Value, json};

use self::gateway::Gateway;
use self::rig::Tenant;
use super::objects::{Merge, secret};
use super::{World, be_patient};

pub fn all_crds() -> String {
    [Api::Gardener, Api::OpenStack].map(Api::manifests).concat()
}

/// A manager that reaches an empty project through a gateway, with kubelets for its servers.
pub struct Stack {
    pub world: World,
    pub tenant: Tenant,
    pub gateway: Gateway,
}

impl Stack {
    pub async fn new() -> Self {
        Self::with(Tenant::new().await, &[]).await
    }

    /// The Secrets `cloudprovider` and `user-data` and the Cluster are there. Only the Cluster names Keystone.
    pub async fn with(tenant: Tenant, flags: &[&str]) -> Self {
        Self::serving(&all_crds(), tenant, flags).await
    }

    /// With the example's class and Provisioner, which is given this patch.
    pub async fn provisioning(spec: Value) -> Self {
        let mut stack = Self::serving(&(all_crds() + &Api::Provisioner.manifests()), Tenant::new().await, &[]).await;
        stack.world.api = Api::Provisioner;
        let network = stack.class("unused", json!({})).await["providerSpec"]["spec"]["networkID"].take();
        let text = objects::example_text("provisioner/provisioner").replace("NETWORK_ID", network.as_str().unwrap());
        let [class, provisioner] = serde_saphyr::from_multiple::<Value>(&text).unwrap().try_into().unwrap();
        stack.world.create_all([class, provisioner.with(json!({"spec": spec}))]).await;
        stack
    }

    async fn serving(crds: &str, tenant: Tenant, flags: &[&str]) -> Self {
        be_patient();
        let (mut world, gateway) = (World::bare(crds).await, Gateway::start(None).await);
        world.start_cloud(&["--join=openstack://"]).await;
        world.start_manager(flags).await;
        world.admit_to(&tenant, &gateway).await;
        Self { world, tenant, gateway }
    }

    /// Makes a network, and returns a class in it, with a Secret that is complete by itself.
    pub async fn class(&self, name: &str, spec: Value) -> Value {
        self.world.patch("Secret", "cloudprovider", json!({"stringData": {"authURL": self.gateway.keystone()}})).await;
        let (network, subnet) = self.tenant.network().await;
        objects::class(name, json!({"networkID": network, "subnetIDs": [subnet]}).with(spec))
    }
}

impl World {
    /// Creates the Secrets `cloudprovider` and `user-data`, and the Cluster.
    pub async fn admit_to(&self, tenant: &Tenant, gateway: &Gateway) {
        let user_data = secret("user-data", json!({"userData": objects::example_text("user-data/kubeadm")}));
        let login = secret("cloudprovider", tenant.credentials());
        self.create_all([login, user_data, objects::cluster(&gateway.keystone())]).await;
    }

    /// Waits until the last operation is about the present spec, is in this `state`, and has the `words` in it.
    pub async fn until_operation(&self, kind: &str, name: &str, state: &str, words: &str) -> Value {
        self.until_object(kind, name, |object| {
            let (status, operation) = (&object["status"], &object["status"]["lastOperation"]);
            status["observedGeneration"] == object["metadata"]["generation"]
                && object["metadata"]["annotations"]["gardener.cloud/operation"].is_null()
                && operation["state"] == state
                && operation["description"].as_str().unwrap().contains(words)
        })
        .await
    }

    pub async fn until_succeeded(&self, kind: &str, name: &str) -> Value {
        self.until_operation(kind, name, "Succeeded", "").await
    }

    /// Waits for an error with the `words`, and checks its code.
    pub async fn until_error(&self, kind: &str, name: &str, words: &str, code: &str) {
        let object = self.until_operation(kind, name, "Error", words).await;
        assert_eq!(object["status"]["lastError"]["codes"], json!([code]), "{}", object["status"]);
    }

    /// Asks for a reconciliation as Gardener does, and waits until it has succeeded.
    pub async fn reconcile(&self, kind: &str, name: &str) -> Value {
        self.patch(kind, name, json!({"metadata": {"annotations": {"gardener.cloud/operation": "reconcile"}}})).await;
        self.until_succeeded(kind, name).await
    }
}
