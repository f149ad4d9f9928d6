//! `zklb completions`: tab completion for all three commands.

use std::io::{self, Write};

use clap::CommandFactory;
use clap_complete::Shell;

use crate::config::command_line::CommandLine;
use crate::{runner, tool, work_server};

#[derive(Debug, clap::Args)]
#[command(after_help = "bash, zsh:  source <(zklb completions bash)\n\
                        fish:       zklb completions fish | source")]
pub(crate) struct Flags {
    /// The shell to write for
    shell: Shell,

    /// Only this command, as for a file in the shell's folder of completions
    #[arg(value_parser = ["zklb", "work-server", "client-runner"])]
    command: Option<String>,
}

/// The three commands, by name.
pub(super) fn commands() -> [(&'static str, clap::Command); 3] {
    [
        ("zklb", CommandLine::<tool::Flags>::command()),
        ("work-server", CommandLine::<work_server::Flags>::command()),
        ("client-runner", CommandLine::<runner::Flags>::command()),
    ]
}

pub(crate) fn run(Flags { shell, command: only }: Flags) -> anyhow::Result<()> {
    // The generator panics on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    for (name, command) in commands() {
        if only.as_ref().is_none_or(|only| only == name) {
            clap_complete::generate(shell, &mut without_hidden(&command, name), name, &mut script);
        }
    }
    Ok(io::stdout().write_all(&script)?)
}

/// The generator would offer hidden subcommands too.
fn without_hidden(command: &clap::Command, name: &'static str) -> clap::Command {
    let shown = command.get_subcommands().filter(|subcommand| !subcommand.is_hide_set());
    (clap::Command::new(name).version(env!("CARGO_PKG_VERSION")))
        .args(command.get_arguments().cloned())
        .subcommands(shown.cloned())
}
