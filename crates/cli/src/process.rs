//! What a command has to do with its process: the logs, the terminal, signals, the admin port and the exit status.

pub(crate) mod access_log;
pub(crate) mod admin;
pub(crate) mod exit;
pub(crate) mod log;
pub(crate) mod pid_file;
pub(crate) mod reload;
pub(crate) mod rotation;
pub(crate) mod signals;
pub(crate) mod systemd;
pub(crate) mod terminal;
pub(crate) mod tree;
pub(crate) mod upgrade;

use anyhow::Context;

/// Raises the soft limit on open files to the hard one, since every connection takes a descriptor or two.
pub(crate) fn raise_descriptor_limit() -> anyhow::Result<u64> {
    rlimit::increase_nofile_limit(u64::MAX).context("cannot raise the limit on open files")
}
