//! Karpenter's two APIs. Both have pools that launch machines one by one, and store a machine's life in conditions.

mod machine;
mod pool;
mod stages;
pub mod v1;
pub mod v1alpha5;

use crate::fleet::{Context, Suspension};

/// These kinds have no namespace, so several managers may see one object. It belongs to the manager of its class.
fn suspension(context: &Context, class_namespace: Option<&str>) -> Option<Suspension> {
    class_namespace.filter(|namespace| !context.settings.serves(namespace)).map(|_| Suspension::OtherManager)
}
