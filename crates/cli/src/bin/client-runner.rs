//! The `client-runner` command.

fn main() -> std::process::ExitCode {
    zklb_cli::launch("info", zklb_cli::runner::run)
}
