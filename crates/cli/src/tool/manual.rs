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
    let written =
        commands().into_iter().try_for_each(|(_, it)| clap_mangen::generate_to(it, &folder));
    written.with_context(|| format!("cannot write to {}", folder.display()))
}
