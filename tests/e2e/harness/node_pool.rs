//! NodePools and what they go with.

use machinist::api::crds::Api;
use serde_json::{Value, json};

use super::objects::{Merge, class, condition, is_deleted, says};
use super::provisioner::{TYPE, label};
use super::{World, until_some};

pub const POOL: &str = "karpenter.sh/nodepool";
pub const CAPACITY_TYPE: &str = "karpenter.sh/capacity-type";

pub fn crds() -> String {
    [Api::Gardener, Api::Provisioner, Api::NodePool].map(Api::manifests).concat()
}

/// Returns a NodeClass of the MachineClass `a`, unless the `spec` names another.
pub fn node_class(name: &str, spec: Value) -> Value {
    let spec = json!({"machineClassRef": {"name": "a"}}).with(spec);
    json!({"apiVersion": "machinist.dev/v1alpha1", "kind": "NodeClass", "metadata": {"name": name}, "spec": spec})
}

fn claim_spec(spec: Value) -> Value {
    json!({"nodeClassRef": {"group": "machinist.dev", "kind": "NodeClass", "name": "a"}, "requirements": []}).with(spec)
}

/// Returns a NodePool of the NodeClass `a`. The `template` is merged into `spec.template.spec`.
pub fn node_pool(name: &str, template: Value, spec: Value) -> Value {
    let spec = json!({"template": {"spec": claim_spec(template)}}).with(spec);
    json!({"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "metadata": {"name": name}, "spec": spec})
}

pub fn node_claim(name: &str, spec: Value) -> Value {
    json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "metadata": {"name": name}, "spec": claim_spec(spec)})
}

pub fn overlay(name: &str, spec: Value) -> Value {
    let spec = json!({"requirements": []}).with(spec);
    json!({"apiVersion": "karpenter.sh/v1alpha1", "kind": "NodeOverlay", "metadata": {"name": name}, "spec": spec})
}

/// Returns the part of a NodePool's spec that keeps even its empty nodes.
pub fn never_consolidated() -> Value {
    json!({"disruption": {"consolidateAfter": "Never"}})
}

impl World {
    /// Starts a cloud and a manager on these CRDs, with the MachineClass and the NodeClass `a`.
    pub async fn for_node_pools(crds: &str, catalogue: Option<Value>, flags: &[&str]) -> Self {
        let mut world = Self::bare(crds).await;
        world.api = Api::Provisioner;
        match catalogue {
            Some(catalogue) => world.start_cloud_offering(&catalogue).await,
            None => world.start_cloud(&[]).await,
        }
        world.create_all([class("a", json!({})), node_class("a", json!({}))]).await;
        world.start_manager(flags).await;
        world
    }

    /// Starts all that [`Self::for_node_pools`] does, and the rest of a control plane.
    pub async fn with_node_pools(catalogue: Option<Value>, flags: &[&str]) -> Self {
        let mut world = Self::for_node_pools(&crds(), catalogue, flags).await;
        world.sandbox.start_controllers().await.unwrap();
        world
    }

    pub async fn start_cloud_offering(&mut self, catalogue: &Value) {
        self.sandbox.write("catalogue.json", &catalogue.to_string()).unwrap();
        self.start_cloud(&["--catalogue=catalogue.json"]).await;
    }

    pub async fn edit_node_pool(&self, name: &str, template: Value, spec: Value) {
        self.patch("NodePool", name, json!({"spec": json!({"template": {"spec": template}}).with(spec)})).await;
    }

    pub async fn claims_of(&self, pool: &str) -> Vec<Value> {
        self.list("NodeClaim").await.into_iter().filter(|claim| label(claim, POOL) == pool).collect()
    }

    /// Waits until the pool's claims are Ready, at rest, and of these sorted instance `types`. Returns them.
    pub async fn until_claims(&self, pool: &str, types: &[&str]) -> Vec<Value> {
        until_some(&format!("{pool} has claims of {types:?}"), async || {
            let mut claims = self.claims_of(pool).await;
            claims.sort_by_key(|claim| label(claim, TYPE).to_owned());
            let is_at_rest = |claim: &Value| {
                let is_moving = ["machinist/move", "machinist/replaces"]
                    .iter()
                    .any(|key| says(&claim["metadata"]["annotations"], key));
                condition(claim, "Ready")["status"] == "True" && !is_deleted(claim) && !is_moving
            };
            let has_types = claims.iter().map(|claim| label(claim, TYPE)).eq(types.iter().copied());
            (has_types && claims.iter().all(is_at_rest)).then_some(claims)
        })
        .await
    }

    /// Runs one of the commands that inspect a cluster, and returns all that it printed with single spaces.
    pub async fn inspect(&self, command: &str) -> String {
        let arguments: Vec<&str> = command.split(' ').chain(["--kubeconfig=admin.kubeconfig"]).collect();
        let printed = self.machinist(&arguments).await.unwrap_or_else(|error| error);
        printed.split_whitespace().collect::<Vec<_>>().join(" ")
    }
}
