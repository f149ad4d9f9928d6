//! What a command inherits of its wrapper's environment.

use std::process::Command;
use std::{env, io};

use zklb_log::warn;

use crate::config::zookeeper::PASSWORD;

/// These are removed so that the mode of this lock does not decide that of a `zklb lock` within the command.
const LOCK_MODE_VARIABLES: [&str; 3] = ["ZKLB_SHARED", "ZKLB_WRITE", "ZKLB_ELECT_WATCH"];
/// What a health check sends often holds a program's password.
const CHECK_SEND: &str = "ZKLB_CHECK_SEND";

/// Gives `command` its fencing token, and none of our secrets.
pub(super) fn prepare(command: &mut Command, token: u64) -> io::Result<()> {
    if env::var_os(CHECK_SEND).is_some_and(|text| !text.is_empty()) {
        warn!(
            "the command does not get {CHECK_SEND}, which may be a secret; have it set that itself"
        );
    }
    for variable in LOCK_MODE_VARIABLES.into_iter().chain([PASSWORD, CHECK_SEND]) {
        command.env_remove(variable);
    }
    command.env("ZKLB_FENCING_TOKEN", token.to_string());
    // Otherwise any process of our user could read our own environment and memory in /proc.
    #[cfg(target_os = "linux")]
    rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
    Ok(())
}
