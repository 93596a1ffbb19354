//! The loops that look after MachineClasses: their finalizers, and what their drivers offer.

mod catalogues;
mod finalizers;
mod published;
mod templates;

pub use self::catalogues::CatalogueLoop;
pub use self::finalizers::FinalizerLoop;
pub use self::published::{PublishLoop, Published};
pub use self::templates::TemplateLoop;
