//! `zklb manual-pages`, which the packages are built with.

use std::path::PathBuf;

use anyhow::Context;

use super::completions::commands;

#[derive(Debug, clap::Args)]
pub(crate) struct Flags {
    folder: PathBuf,
}

/// Writes a page for each command and subcommand.
pub(crate) fn run(Flags { folder }: Flags) -> anyhow::Result<()> {
    let mut named = commands().into_iter().map(|(name, command)| command.name(name));
    let written = named.try_for_each(|command| clap_mangen::generate_to(command, &folder));
    written.with_context(|| format!("cannot write to {}", folder.display()))
}
