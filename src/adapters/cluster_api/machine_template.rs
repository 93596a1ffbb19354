//! Our own MachineTemplate, which lets a Cluster API Machine be made by a class's driver.

use machinist::api::gardener::standalone::{Platform, TemplateStatus};
use machinist::api::{Invalid, Quantities};
use machinist::cluster::{Key, patch};
use serde_json::Value;

use super::CapiTemplate;
use crate::fleet::{MachineTemplate, Object};

impl Object for CapiTemplate {
    fn invalid(&self) -> Option<&Invalid> {
        self.wire.spec.as_ref().err()
    }
}

impl MachineTemplate for CapiTemplate {
    fn class(&self) -> Result<Key, &Invalid> {
        Ok(self.key().sibling(self.wire.spec.as_ref()?.template.spec.class_name()))
    }

    fn status_patch(&self, capacity: Quantities, architecture: Option<String>) -> Option<Value> {
        let node_info = architecture.map(|architecture| Platform { architecture, operating_system: "linux".into() });
        patch::between(&self.wire.status, &TemplateStatus { capacity, node_info })
    }
}
