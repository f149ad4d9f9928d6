//! The `zklb` command.

fn main() -> std::process::ExitCode {
    zklb_cli::launch("warn", zklb_cli::tool::run)
}
