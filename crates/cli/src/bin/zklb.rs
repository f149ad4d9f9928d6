//! The `zklb` command.

fn main() -> std::process::ExitCode {
    zklb_cli::launch(zklb_cli::tool::run)
}
