fn main() -> std::process::ExitCode {
    machinist::cli::main()
}
