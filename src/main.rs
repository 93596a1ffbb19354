//! The command line and the loops. They are not in the library, so that editing them rebuilds neither it nor a test.

mod cli;
mod controllers;
#[cfg(test)]
mod test_support;

fn main() -> std::process::ExitCode {
    cli::main()
}
