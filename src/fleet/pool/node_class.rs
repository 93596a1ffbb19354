//! The models of what a NodePool goes with: its class, and the overlays on its instance types.

use engine::lifecycle::Trouble;
use engine::schedule::overlay::Overlay;
use jiff::Timestamp;
use machinist::api::Invalid;
use machinist::cloud::catalogue::Catalogue;
use machinist::cluster::Key;
use serde_json::Value;

use crate::fleet::Object;

pub trait NodeClass: Object {
    /// Returns the key of the class that makes the VMs: a MachineClass, or this class itself.
    fn vm_class(&self) -> Result<Key, &Invalid>;

    /// Returns what the status says of the present spec, if anything: that the class is Ready, or why not and since when.
    fn readiness(&self) -> Option<Result<(), (Trouble, Option<Timestamp>)>>;

    fn status_patch(&self, outcome: Result<&Catalogue, &Trouble>) -> Option<Value>;
}

pub trait NodeOverlay: Object {
    fn overlay(&self) -> Result<Overlay, Invalid>;

    /// Returns the patch that says why the overlay is left out, or with `None` that it is not.
    fn status_patch(&self, problem: Option<&Trouble>) -> Option<Value>;
}
