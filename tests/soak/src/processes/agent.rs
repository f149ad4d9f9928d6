//! A real `zklb agent`, with the sidecars of the two HTTP/2 services, as an operator upgrades and reloads it.

use std::fmt::Write;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, ensure};
use tokio::time::{sleep, timeout};
use zklb_testkit::{Process, Signal, without_settings};

use crate::members::{
    FORWARDED_HTTP2, Member, OBSERVED_HTTP2, POLL_INTERVAL, Role, SESSION_TIMEOUT, SETTLE_WITHIN,
};
use crate::processes::workers::{Spec, ZK_PASSWORD, ZK_USER};

/// The agent's processes are killed when this is dropped.
pub(crate) struct Agent {
    spec: Spec,
    process: Process,
    /// The process that is taking over, during an upgrade.
    successor: Option<Process>,
    reloads: u32,
    /// How many bytes `process` had logged when it was last told to reload.
    logged_before_reload: usize,
}

impl Agent {
    pub(crate) fn start(spec: Spec) -> anyhow::Result<Self> {
        write_config(&spec, 0)?;
        let process = spawn(&spec)?;
        Ok(Self { spec, process, successor: None, reloads: 0, logged_before_reload: 0 })
    }

    /// Waits until the agent says that all its roles have started.
    pub(crate) async fn ready(&mut self) -> anyhow::Result<()> {
        self.wait_for_log(0, " ready\n").await
    }

    pub(crate) fn check_running(&mut self) -> anyhow::Result<()> {
        ensure!(self.process.is_running(), "{} has exited", self.spec.member);
        Ok(())
    }

    pub(crate) fn begin_upgrade(&mut self) -> anyhow::Result<()> {
        self.successor = Some(spawn(&self.spec)?);
        Ok(())
    }

    /// Waits until the successor has taken over, and the old process has exited with status 0.
    pub(crate) async fn finish_upgrade(&mut self) -> anyhow::Result<()> {
        let successor = self.successor.take().context("no upgrade has begun")?;
        let mut old = std::mem::replace(&mut self.process, successor);
        let outcome = async {
            self.ready().await?;
            let status = old.exit().await;
            ensure!(status.success(), "the old {} has ended with {status}", self.spec.member);
            Ok(())
        }
        .await;
        self.spec.save_log(&old);
        outcome
    }

    pub(crate) fn begin_reload(&mut self) -> anyhow::Result<()> {
        self.reloads += 1;
        write_config(&self.spec, self.reloads)?;
        self.logged_before_reload = self.process.stderr().len();
        self.process.signal(Signal::HUP);
        Ok(())
    }

    pub(crate) async fn finish_reload(&mut self) -> anyhow::Result<()> {
        self.wait_for_log(self.logged_before_reload, " reloaded ").await
    }

    /// Runs `zklb VERB` for `program`, with this agent's way to ZooKeeper.
    pub(crate) async fn order(&self, verb: &str, program: Member) -> anyhow::Result<()> {
        let address = format!("127.0.0.1:{}", self.spec.address_of(program)?.advertised);
        let mut command = zklb(&self.spec)?;
        let mut order =
            Process::spawn(command.args([verb, &address, "--service", program.service()]));
        ensure!(order.exit().await.success(), "cannot {verb} {program}: {}", order.stderr());
        Ok(())
    }

    /// Waits until the log has `text` after its first `skipped` bytes.
    async fn wait_for_log(&mut self, skipped: usize, text: &str) -> anyhow::Result<()> {
        let logged = timeout(SETTLE_WITHIN, async {
            while !self.process.stderr()[skipped..].contains(text) {
                self.check_running()?;
                sleep(POLL_INTERVAL).await;
            }
            Ok(())
        })
        .await;
        logged.with_context(|| format!("{} does not log {text:?}", self.spec.member))?
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        for process in [&self.process].into_iter().chain(&self.successor) {
            self.spec.save_log(process);
        }
    }
}

/// A command for the `zklb` that was built beside the soak, with the variables by which it reaches ZooKeeper.
fn zklb(spec: &Spec) -> anyhow::Result<Command> {
    let mut command = without_settings(Command::new(env::current_exe()?.with_file_name("zklb")));
    command.env("ZKLB_ZK", &spec.ensemble);
    command.env("ZKLB_SESSION_TIMEOUT", format!("{}ms", SESSION_TIMEOUT.as_millis()));
    if spec.pki.is_some() {
        command.env("ZKLB_ZK_USER", ZK_USER).env("ZKLB_ZK_PASSWORD", ZK_PASSWORD);
    }
    Ok(command)
}

fn spawn(spec: &Spec) -> anyhow::Result<Process> {
    Ok(Process::spawn(zklb(spec)?.args(["agent", "--config"]).arg(config_path(spec))))
}

fn config_path(spec: &Spec) -> PathBuf {
    spec.folder.join(format!("{}.toml", spec.member))
}

/// Every role's `drain-timeout` depends on `reloads`, so that each reload makes each role hand over to a new one.
fn write_config(spec: &Spec, reloads: u32) -> anyhow::Result<()> {
    let mut text =
        format!("control = '{}.sock'\ndrain-timeout = '{}s'\n", spec.member, 60 + reloads);
    if spec.member.1 == 0 {
        let [forwarded, observed] = spec.http2_listeners;
        writeln!(
            text,
            "[[listener]]\nservice = '{FORWARDED_HTTP2}'\nlisten = '127.0.0.1:{forwarded}'"
        )?;
        writeln!(
            text,
            "[[listener]]\nservice = '{OBSERVED_HTTP2}'\nlisten = '127.0.0.1:{observed}'"
        )?;
        writeln!(text, "protocol = 'http2'")?;
    } else {
        for program in Role::Http2Program.members() {
            let address = spec.address_of(program)?;
            writeln!(text, "[[server]]\nservice = '{}'", program.service())?;
            if program.is_forwarded() {
                // The programs speak too little of HTTP/2 to answer a check in it.
                writeln!(text, "forward = '127.0.0.1:{}'\ncheck-tcp = true", address.port)?;
                writeln!(
                    text,
                    "bind = '127.0.0.1'\nport = {}\nprotocol = 'http2'",
                    address.advertised
                )?;
            } else {
                writeln!(text, "observe = '127.0.0.1:{}'", address.port)?;
            }
        }
    }
    Ok(fs::write(config_path(spec), text)?)
}
