//! What every command has: a command line, a log, a terminal, signals and an exit status.

pub(crate) mod access_log;
pub(crate) mod command_line;
pub(crate) mod launch;
pub(crate) mod log;
pub(crate) mod signals;
pub(crate) mod systemd;
pub(crate) mod terminal;
pub(crate) mod variables;
