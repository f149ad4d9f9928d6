//! The `work-server` command.

fn main() -> std::process::ExitCode {
    zklb_cli::work_server_main()
}
