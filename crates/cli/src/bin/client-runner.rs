//! The `client-runner` command.

fn main() -> std::process::ExitCode {
    zklb_cli::client_runner_main()
}
