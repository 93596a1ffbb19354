//! The command line and the loops. They are not in the library, so that editing them rebuilds neither it nor a test.
//!
//! Imports point down this list, never up: `cli`, `manager`, `inspect`, `loops`, `adapters`, `fleet`, and the library.

mod adapters;
mod cli;
mod convert;
mod fleet;
mod inspect;
mod loops;
mod manager;
#[cfg(test)]
mod test_support;

fn main() -> std::process::ExitCode {
    cli::main()
}
