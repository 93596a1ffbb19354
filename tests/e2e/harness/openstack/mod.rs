//! A real OpenStack, with a project of its own for each test, and the objects that tests apply to it.

pub mod gateway;
pub mod objects;
pub mod rig;

use machinist::api::crds::Api;
use serde_json::{Value, json};

use self::gateway::Gateway;
use self::rig::Tenant;
use super::objects::{Merge, secret};
use super::{World, extend_timeout};

pub fn all_crds() -> String {
    [Api::Gardener, Api::Extensions].map(Api::manifests).concat()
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

    /// Starts a stack with the Secrets `cloudprovider` and `user-data`, and the Cluster. Only the Cluster has
    /// Keystone's URL.
    pub async fn with(tenant: Tenant, flags: &[&str]) -> Self {
        Self::serving(&all_crds(), tenant, flags).await
    }

    /// Starts a stack with the example's class and Provisioner. The `spec` is merged into the Provisioner's.
    pub async fn provisioning(spec: Value) -> Self {
        let mut stack = Self::serving(
            &(all_crds() + &[Api::Provisioner, Api::NodePool].map(Api::manifests).concat()),
            Tenant::new().await,
            &[],
        )
        .await;
        stack.world.api = Api::Provisioner;
        let network = stack.class("unused", json!({})).await["providerSpec"]["spec"]["networkID"].take();
        let text = objects::example_text("provisioner/provisioner").replace("NETWORK_ID", network.as_str().unwrap());
        let [class, provisioner] = serde_saphyr::from_multiple::<Value>(&text).unwrap().try_into().unwrap();
        stack.world.create_all([class, provisioner.with(json!({"spec": spec}))]).await;
        stack
    }

    /// Starts a stack for NodePools, with the network `nodes`, the Secret `openstack` and a `clouds.yaml`.
    pub async fn for_node_classes(flags: &[&str]) -> Self {
        let mut stack = Self::serving(&(all_crds() + &Api::NodePool.manifests()), Tenant::new().await, flags).await;
        stack.world.api = Api::NodePool;
        stack.tenant.network().await;
        let clouds = stack.tenant.clouds_yaml(&stack.gateway.keystone());
        stack.world.sandbox.write("clouds.yaml", &clouds).unwrap();
        stack.world.create(secret("openstack", json!({"clouds.yaml": clouds}))).await;
        stack
    }

    /// Like [`Self::for_node_classes`], with a scheduler, and with a cluster that looks like kubeadm's.
    pub async fn with_node_classes(flags: &[&str]) -> Self {
        let mut stack = Self::for_node_classes(flags).await;
        stack.world.create(objects::cluster_info()).await;
        stack.world.sandbox.start_controllers().await.unwrap();
        stack
    }

    /// Runs `machinist init openstack` with these `flags`.
    pub async fn init(&self, flags: &[&str]) -> Result<String, String> {
        let mut command = self.world.sandbox.command(&self.world.binary);
        // The tester's own settings must not lead it to a real cloud.
        for (key, _) in std::env::vars().filter(|(key, _)| key.starts_with("OS_") || key == "XDG_CONFIG_HOME") {
            command.env_remove(key);
        }
        command.args(["init", "openstack", "--kubeconfig=admin.kubeconfig", "--namespace=default"]).args(flags);
        self.world.run(&mut command).await
    }

    pub async fn init_and_apply(&self, flags: &[&str]) {
        let manifests = self.init(flags).await.unwrap();
        self.world.sandbox.kubectl(&["apply", "--filename=-"], &manifests).await.unwrap();
    }

    async fn serving(crds: &str, tenant: Tenant, flags: &[&str]) -> Self {
        extend_timeout();
        let mut world = World::bare(crds).await;
        let gateway = Gateway::start(None).await;
        world.start_cloud(&["--join=openstack://"]).await;
        world.start_manager(flags).await;
        world.create_openstack_inputs(&tenant, &gateway).await;
        Self { world, tenant, gateway }
    }

    /// Creates a network, and returns a class that uses it. Adds Keystone's URL to the Secret, so the class needs no
    /// Cluster.
    pub async fn class(&self, name: &str, spec: Value) -> Value {
        self.world.patch("Secret", "cloudprovider", json!({"stringData": {"authURL": self.gateway.keystone()}})).await;
        let (network, subnet) = self.tenant.network().await;
        objects::class(name, json!({"networkID": network, "subnetIDs": [subnet]}).with(spec))
    }
}
