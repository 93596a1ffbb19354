//! A real control plane on loopback and a simulated cloud, for the demo, the tests and the benchmarks.

mod certificates;
mod control_plane;
mod processes;
mod programs;
pub mod sim;

pub use certificates::Authority;
pub use control_plane::{Purpose, Sandbox, free_port};
pub use processes::Process;
pub use programs::{Programs, Suite};
