//! The `zklb` command.

fn main() -> std::process::ExitCode {
    zklb_cli::zklb_main()
}
