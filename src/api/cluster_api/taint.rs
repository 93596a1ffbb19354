use engine::lifecycle::node;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::names;
use crate::api::gardener::EFFECTS;
use crate::api::{Invalid, labels};

#[skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct Taint {
    /// What a pod's toleration must name.
    #[schemars(length(min = 1, max = 317))]
    pub key: String,
    /// What a toleration with the Equal operator must match.
    #[schemars(length(max = 63))]
    pub value: Option<String>,
    /// What becomes of a pod that does not tolerate it.
    #[schemars(extend("enum" = EFFECTS))]
    pub effect: String,
    /// Always keeps the taint on the Node for as long as it is listed. OnInitialization puts it there once, for
    /// something else to take off.
    pub propagation: Propagation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub enum Propagation {
    Always,
    OnInitialization,
}

impl Taint {
    pub fn read(&self) -> node::Taint {
        node::Taint::new(&self.key, self.value.as_deref().unwrap_or_default(), &self.effect)
    }

    /// Whether Kubernetes or Cluster API itself puts taints with this key on a Node.
    fn is_reserved(&self) -> bool {
        let key = self.key.as_str();
        [names::UNINITIALIZED, names::OUTDATED, "node-role.kubernetes.io/master"].contains(&key)
            || key.starts_with("node.cloudprovider.kubernetes.io/")
            || key.strip_prefix("node.kubernetes.io/").is_some_and(|name| name != "out-of-service")
    }

    pub(super) fn validate_all(field: &str, taints: &[Self]) -> Result<(), Invalid> {
        for (index, taint) in taints.iter().enumerate() {
            let field = format!("{field}[{index}]");
            labels::validate(&field, &taint.key, taint.value.as_deref().unwrap_or_default())?;
            if taint.is_reserved() {
                return Err(Invalid::new(field, format!("the key {} is reserved", taint.key)));
            }
            if taints[..index].iter().any(|earlier| earlier.read().same_slot(&taint.read())) {
                return Err(Invalid::new(field, "an earlier taint has the same key and effect"));
            }
        }
        Ok(())
    }
}
