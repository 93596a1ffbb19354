//! One adapter for each API. An adapter implements the traits of `fleet`: it reads a wire object as the model, and
//! turns what a loop has decided into a patch. It has no queue, and knows no other adapter.

mod cluster_api;
pub mod driver;
pub mod extensions;
mod gardener;
mod karpenter;
mod start;

pub use self::start::{Adapters, FleetOptions};
