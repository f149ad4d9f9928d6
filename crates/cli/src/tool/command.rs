//! Running the command of a rollout or a pause.
//!
//! The command stays in our process group, so that it can ask at the terminal as ssh does. It dies if we are killed,
//! since our znodes then go. What it leaves running at its end stays, since that may be the new server.

use std::ffi::OsString;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use crate::process::tree::descendants;
use crate::tool::wrapper::{Exec, withhold_secrets};

/// How long a command gets between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
const POLL: Duration = Duration::from_millis(20);

pub(super) struct Running(Child);

/// Fails if the program of `words` is not to be found, as after a typing mistake.
pub(super) fn check(words: &[OsString]) -> anyhow::Result<()> {
    let program = words.first().context("there is no command")?;
    let found = which::which(program).map(drop);
    found.map_err(|_| {
        anyhow!("cannot run {}: it is not found, or not executable", program.display())
    })
}

/// Starts `words` with these `variables`. It has our input only if it runs `alone`.
pub(super) fn spawn(
    words: &[OsString],
    variables: &[(&str, String)],
    alone: bool,
) -> anyhow::Result<Running> {
    let mut command = Command::from(Exec::command(words)?);
    command.stdin(if alone { Stdio::inherit() } else { Stdio::null() });
    withhold_secrets(command.as_std_mut())?;
    command.envs(variables.iter().cloned());
    command.spawn().map(Running).context("it cannot be started")
}

impl Running {
    /// Waits until the command has succeeded. Safe to cancel.
    pub(super) async fn wait(&mut self) -> anyhow::Result<()> {
        let status = self.0.wait().await?;
        ensure!(status.success(), "it has failed, with {status}");
        Ok(())
    }

    /// Waits until the command has succeeded. If `cut_short` completes first, the command is stopped.
    pub(super) async fn finish(
        mut self,
        cut_short: impl Future<Output = anyhow::Error>,
    ) -> anyhow::Result<()> {
        let reason = tokio::select! {
            biased;
            reason = cut_short => reason,
            outcome = self.wait() => return outcome,
        };
        self.stop().await;
        Err(reason.context("it was stopped"))
    }

    /// Stops the command and its descendants, such as the ssh that a shell has started.
    async fn stop(mut self) {
        let Some(command) = self.0.id().and_then(|id| Pid::from_raw(id.cast_signed())) else {
            return;
        };
        let mut left = [vec![command], descendants(command, &[])].concat();
        left.retain(|process| kill_process(*process, Signal::TERM).is_ok());
        let ended = async {
            let _ = self.0.wait().await;
            while left.iter().any(|process| test_kill_process(*process).is_ok()) {
                sleep(POLL).await;
            }
        };
        if timeout(GRACE, ended).await.is_err() {
            left.into_iter().for_each(|process| _ = kill_process(process, Signal::KILL));
        }
    }
}
