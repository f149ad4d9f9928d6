//! What a command inherits of its wrapper's environment.

use std::process::Command;
use std::{env, io};

use zklb_log::warn;

use crate::config::zookeeper::PASSWORD;

/// These are removed so that the mode of this lock does not decide that of a `zklb lock` within the command.
const LOCK_MODE_VARIABLES: [&str; 3] = ["ZKLB_SHARED", "ZKLB_WRITE", "ZKLB_ELECT_WATCH"];
/// A health check often holds a program's password.
const CHECKS: [&str; 3] = ["ZKLB_CHECK_SEND", "ZKLB_CHECK_HTTP", "ZKLB_CHECK_COMMAND"];

/// Gives `command` its fencing token, and none of our secrets.
pub(super) fn prepare(command: &mut Command, token: u64) -> io::Result<()> {
    for variable in LOCK_MODE_VARIABLES {
        command.env_remove(variable);
    }
    withhold_secrets(command.env("ZKLB_FENCING_TOKEN", token.to_string()))
}

/// Keeps our secrets from `command`.
pub(crate) fn withhold_secrets(command: &mut Command) -> io::Result<()> {
    for check in CHECKS {
        if env::var_os(check).is_some_and(|text| !text.is_empty()) {
            warn!(
                "the command does not get {check}, which may be a secret; have it set that itself"
            );
        }
        command.env_remove(check);
    }
    command.env_remove(PASSWORD);
    // Otherwise any process of our user could read our own environment and memory in /proc.
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    Ok(())
}
