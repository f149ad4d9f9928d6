//! One server's turn in a rollout: drain it, wait until it is empty, run the command, wait until it is healthy, undrain
//! it.
//!
//! The drain is a kept one, so that a server which the command restarts comes back drained. Its record may still say
//! "healthy" of the old program, so the rollout asks for a check that begins after the command has ended.

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use zklb_lock::{Guard, Locks};
use zklb_log::plural;
use zklb_registry::{Address, DrainOrder, KeptOrder, Record, Registry};

use super::Flags;
use super::plan::Step;
use crate::process::terminal::{MAX_CAUSE, excerpt, print_line};
use crate::tool::command;
use crate::tool::drain::server::{Server, Terms};

/// How long `--force` waits for clients that may never leave.
const FORCED_WAIT: Duration = Duration::from_secs(10);

/// What all the turns of a rollout share.
pub(super) struct Rollout<'a> {
    pub(super) flags: &'a Flags,
    pub(super) registry: &'a Registry,
    pub(super) locks: &'a Locks,
    pub(super) guard: &'a Guard,
    pub(super) interrupted: &'a CancellationToken,
}

/// A turn that has not come to its end.
pub(super) struct Failure {
    pub(super) address: Address,
    pub(super) error: anyhow::Error,
    pub(super) is_drained: bool,
}

struct Turn<'a> {
    rollout: &'a Rollout<'a>,
    server: Server,
    /// What each of its lines begins with.
    label: String,
    deadline: Instant,
}

impl Rollout<'_> {
    /// `position` says which of how many servers this is.
    pub(super) async fn take_turn(&self, step: &Step, position: String) -> Result<(), Failure> {
        let address = step.names.address.clone();
        let mut turn = Turn {
            rollout: self,
            server: Server::at_address(self.registry, step.names.clone()),
            label: format!("{position} {address}"),
            deadline: Instant::now() + self.flags.timeout,
        };
        let Err(error) = turn.run(step.is_listed).await else { return Ok(()) };
        // Without an answer from ZooKeeper, it is safer to name a drain that was never ordered.
        let is_drained = turn.kept_order().await.map_or(true, |order| order.is_some());
        Err(Failure { address, error, is_drained })
    }
}

impl Turn<'_> {
    async fn run(&mut self, is_listed: bool) -> anyhow::Result<()> {
        if is_listed {
            self.look_up().await?;
            self.empty().await?;
        }
        let address = self.server.address();
        ensure!(
            self.rollout.guard.is_held(),
            "the rollout's lock was lost before the command for {address}"
        );
        self.say("running the command")?;
        let is_alone = self.rollout.flags.parallel.get() == 1;
        let running = command::spawn(&self.rollout.flags.command, &self.variables(), is_alone)?;
        running
            .finish(self.cut_short())
            .await
            .with_context(|| format!("the command for {address}"))?;
        self.wait_until_healthy().await?;
        if !self.server.names.is_of_rollout {
            self.server.order(DrainOrder::default(), true).await?;
            return self.say(
                "healthy; it stays drained until \"zklb undrain\", since it was drained before",
            );
        }
        self.server.names.withdraw(self.rollout.registry).await?;
        self.server
            .wait_until_draining_is(false)
            .await?
            .with_context(|| format!("{address} is no longer listed"))?;
        self.say("back in service")
    }

    /// The names of the server, for the command.
    fn variables(&self) -> [(&'static str, String); 4] {
        let KeptOrder { address, host, program, .. } = &self.server.names;
        // A server on another host's loopback is reached through that host.
        let host = host.as_ref().filter(|host| host.ip().is_some()).unwrap_or(address.host());
        [
            ("ZKLB_SERVICE", self.rollout.registry.service().name().into()),
            ("ZKLB_SERVER", address.to_string()),
            ("ZKLB_HOST", host.as_str().into()),
            ("ZKLB_PROGRAM", program.as_ref().unwrap_or(address).to_string()),
        ]
    }

    /// Finds the process that has the address now, and whether an operator has drained it.
    async fn look_up(&mut self) -> anyhow::Result<()> {
        let entry = self.server.entry().await?;
        let entry =
            entry.with_context(|| format!("{} is no longer listed", self.server.address()))?;
        let is_of_rollout = match self.kept_order().await? {
            Some(order) => order.is_of_rollout,
            None => !entry.record.is_draining(),
        };
        self.server.names = KeptOrder::for_server(&entry);
        self.server.names.is_of_rollout = is_of_rollout;
        Ok(())
    }

    async fn kept_order(&self) -> anyhow::Result<Option<KeptOrder>> {
        let KeptOrder { address, host, .. } = &self.server.names;
        let orders = KeptOrder::list(self.rollout.registry).await?;
        Ok(orders
            .into_iter()
            .find(|it| it.address == *address && (it.host.is_none() || it.host == *host)))
    }

    async fn empty(&self) -> anyhow::Result<()> {
        let Rollout { flags, locks, .. } = self.rollout;
        let address = self.server.address();
        let drain = self.server.drain(
            DrainOrder::default(),
            Terms { keep: true, force: flags.force },
            locks,
        );
        let record =
            self.in_time(drain).await.with_context(|| format!("{address} was being drained"))??;
        let mut left = record.unfinished();
        self.say(&format!("draining {}", plural(left, "session")))?;
        let may_never_empty = self.server.may_never_empty().await?;
        let patience = if may_never_empty && flags.force { FORCED_WAIT } else { Duration::MAX };
        let emptied = timeout(patience, self.server.wait_until_empty(record, &mut left));
        let emptied = self.in_time(emptied).await;
        let left = plural(left, "session");
        let hint = if may_never_empty { ", for which --force would not wait" } else { "" };
        let emptied = emptied.with_context(|| format!("{address} still has {left}{hint}"))?;
        emptied
            .unwrap_or_else(|_| self.say(&format!("going on with {left} left, because of --force")))
    }

    async fn wait_until_healthy(&self) -> anyhow::Result<()> {
        self.say("waiting until it is healthy")?;
        // JSON's readers keep 53 bits.
        let number = fastrand::u64(1..1 << 53);
        self.server.order(DrainOrder::default().with_check(number), true).await?;
        let mut latest = None;
        let checked = async {
            while latest.as_ref().is_none_or(|record: &Record| record.checked != Some(number)) {
                latest = self.server.next_record().await;
            }
        };
        let outcome = self.in_time(checked).await;
        let address = self.server.address();
        outcome.with_context(|| match latest {
            None => format!("{address} has not registered again"),
            Some(Record { down: Some(outage), .. }) => {
                format!("{address} is down ({})", excerpt(&outage.cause, MAX_CAUSE))
            }
            Some(_) => format!(
                "{address} has confirmed no check, as a zklb that is too old for a rollout cannot"
            ),
        })
    }

    /// Completes with the reason when the turn must end early.
    async fn cut_short(&self) -> anyhow::Error {
        match timeout_at(self.deadline, self.rollout.interrupted.cancelled()).await {
            Ok(()) => anyhow!("interrupted"),
            Err(_) => anyhow!(
                "the --timeout of {} has passed",
                humantime::format_duration(self.rollout.flags.timeout)
            ),
        }
    }

    async fn in_time<T>(&self, step: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            reason = self.cut_short() => Err(reason),
            done = step => Ok(done),
        }
    }

    fn say(&self, what: &str) -> anyhow::Result<()> {
        Ok(print_line(format_args!("{}: {what}", self.label))?)
    }
}
