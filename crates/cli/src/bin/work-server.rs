//! The `work-server` command.

fn main() -> std::process::ExitCode {
    zklb_cli::launch(zklb_cli::work_server::run)
}
