//! The `millpond` tool.

fn main() -> std::process::ExitCode {
    millpond_cli::main()
}
