//! The `work-server` command.

fn main() -> std::process::ExitCode {
    zklb_cli::launch("info", zklb_cli::work_server::run)
}
