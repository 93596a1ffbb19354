//! The loops that look after MachineClasses and NodeClasses: their finalizers, and what their drivers offer.

mod catalogues;
mod finalizers;
mod node_classes;
mod published;
mod templates;

pub use self::catalogues::CatalogueLoop;
pub use self::finalizers::FinalizerLoop;
pub use self::node_classes::NodeClassLoop;
pub use self::published::{PublishLoop, Published};
pub use self::templates::TemplateLoop;
