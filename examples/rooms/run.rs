//! A whole run: start the servers and the bots, deploy, inject faults, and audit.

use std::cell::Cell;
use std::env;
use std::fs::{self, File};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use futures_util::future::{join_all, try_join_all};
use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use zklb_client::{Client, Events};

use crate::Flags;
use crate::bot::{Bot, Counts};
use crate::log::Log;
use crate::protocol::Entry;

const BOTS: usize = 60;
const ROOMS: usize = 12;
/// How long the bots edit undisturbed after each step.
const CALM: Duration = Duration::from_secs(1);

pub async fn all(flags: &Flags) -> anyhow::Result<()> {
    let folder = flags.data.display();
    let lock = fs::create_dir_all(&flags.data).and_then(|()| File::create(flags.data.join("lock")));
    let lock = lock.with_context(|| format!("cannot write to {folder}"))?;
    lock.try_lock().with_context(|| format!("another run is using {folder}"))?;
    let log = Log::open(&flags.data)?;
    // The last run may have had another ensemble, with other tokens.
    log.0.transaction(|db| Ok(db.execute("DELETE FROM owners", ())?)).await?;

    let servers = vec![Server::start(flags).await?, Server::start(flags).await?];
    let client = Client::builder(flags.service()?).heartbeat(Duration::from_secs(1)).build();
    let joined = try_join_all((0..BOTS).map(|number| join(&client, flags, number))).await?;
    let (bots, events): (Vec<_>, Vec<_>) = joined.into_iter().unzip();
    let mut run = Run { flags, log, bots: &bots, servers, began: Instant::now() };

    let stop = CancellationToken::new();
    let edit_and_audit = async {
        let steps = async {
            let _stop = stop.drop_guard_ref();
            run.steps().await
        };
        tokio::try_join!(steps, async {
            Ok(join_all(bots.iter().map(|bot| bot.edit(&stop))).await)
        })?;
        run.audit().await
    };
    tokio::select! {
        outcome = edit_and_audit => outcome?,
        outcome = try_join_all(bots.iter().zip(events).map(|(bot, events)| bot.follow(events))) => drop(outcome?),
    }
    client.close().await;
    Ok(())
}

async fn join(client: &Client, flags: &Flags, number: usize) -> anyhow::Result<(Bot, Events)> {
    let room = format!("room-{}", number % ROOMS);
    let (session, events) = client.with_key(&room).connect_with_events().await?;
    let name = format!("bot-{number}");
    let path = flags.data.join(format!("{name}.jsonl"));
    let (acknowledged, seen, counts) = Default::default();
    Ok((Bot { name, room, session, path, acknowledged, seen, counts }, events))
}

struct Server {
    process: Child,
    port: u16,
}

impl Server {
    async fn start(flags: &Flags) -> anyhow::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(["--serve", "--zk", &flags.zk, "--data"]).arg(&flags.data);
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(process.stdout.take().context("no output")?).lines();
        let port = lines.next_line().await?.context("a server has failed")?.parse()?;
        Ok(Self { process, port })
    }

    fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        let pid = self.process.id().and_then(|pid| Pid::from_raw(pid.cast_signed()));
        Ok(kill_process(pid.context("a server has ended")?, signal)?)
    }
}

struct Run<'a> {
    flags: &'a Flags,
    log: Log,
    bots: &'a [Bot],
    servers: Vec<Server>,
    began: Instant,
}

impl Run<'_> {
    async fn steps(&mut self) -> anyhow::Result<()> {
        self.report("started").await;

        let joined = Server::start(self.flags).await?;
        until("the new server to get rooms", || self.bots_on(&joined) >= BOTS / 4).await?;
        self.servers.push(joined);
        self.report("a server has joined").await;

        for _ in 0..self.servers.len() {
            self.servers.push(Server::start(self.flags).await?);
            let mut old = self.servers.remove(0);
            old.signal(Signal::TERM)?;
            ensure!(old.process.wait().await?.success(), "a server has failed");
        }
        self.report("every server has been replaced").await;

        let killed = self.take_busiest();
        killed.signal(Signal::KILL)?;
        self.servers.push(Server::start(self.flags).await?);
        self.until_all_have_left(&killed).await?;
        self.report("a server has been killed").await;

        let frozen = self.take_busiest();
        self.freeze_before_a_write(&frozen).await?;
        self.until_all_have_left(&frozen).await?;
        frozen.signal(Signal::CONT)?;
        self.servers.push(frozen);
        self.report("a frozen server has resumed").await;
        Ok(())
    }

    /// While the log is locked, the server's edits come to wait just before their writes.
    async fn freeze_before_a_write(&self, server: &Server) -> anyhow::Result<()> {
        let execute = |sql| self.log.0.0.lock().execute_batch(sql);
        execute("BEGIN IMMEDIATE")?;
        sleep(Duration::from_millis(300)).await;
        server.signal(Signal::STOP)?;
        sleep(Duration::from_millis(200)).await;
        Ok(execute("COMMIT")?)
    }

    fn bots_on(&self, server: &Server) -> usize {
        self.bots
            .iter()
            .filter(|bot| bot.session.server().is_some_and(|it| it.port() == server.port))
            .count()
    }

    fn take_busiest(&mut self) -> Server {
        let busiest =
            (0..self.servers.len()).max_by_key(|index| self.bots_on(&self.servers[*index]));
        self.servers.remove(busiest.unwrap_or(0))
    }

    async fn until_all_have_left(&self, server: &Server) -> anyhow::Result<()> {
        let has_left = |bot: &Bot| bot.session.server().is_some_and(|it| it.port() != server.port);
        until("its rooms to have new owners", || self.bots.iter().all(has_left)).await
    }

    /// Prints what the bots have been through since the last report.
    async fn report(&self, step: &str) {
        sleep(CALM).await;
        let take = |count: fn(&Counts) -> &Cell<u32>| -> u32 {
            self.bots.iter().map(|bot| count(&bot.counts).take()).sum()
        };
        println!(
            "{:4.1} s  {step}: {} moves, {} catch-ups, {} failed calls; bots by server {:?}",
            self.began.elapsed().as_secs_f64(),
            take(|it| &it.moves),
            take(|it| &it.catch_ups),
            take(|it| &it.failed_calls),
            Vec::from_iter(self.servers.iter().map(|server| self.bots_on(server))),
        );
    }

    /// Checks that each bot has seen exactly its room's log, and that its acknowledged edits are in that.
    async fn audit(&self) -> anyhow::Result<()> {
        let mut edits = 0;
        for bot in self.bots {
            let logged = Vec::from_iter(
                self.log.read(&bot.room, 0).await?.into_iter().map(|(entry, _)| entry),
            );
            until("the last pushes", || bot.seen.get() >= logged.len() as i64).await?;
            let seen: Result<Vec<Entry>, _> =
                fs::read_to_string(&bot.path)?.lines().map(serde_json::from_str).collect();
            ensure!(seen? == logged, "{} differs from the log", bot.path.display());
            for (seq, text) in bot.acknowledged.take() {
                let mut same =
                    logged.iter().filter(|entry| entry.text == text).map(|entry| entry.seq);
                ensure!(
                    same.next() == Some(seq) && same.next().is_none(),
                    "{text:?} is not in the log once"
                );
                edits += 1;
            }
        }
        println!(
            "all {edits} acknowledged edits are in the log once, and no bot has a gap or a repeat"
        );
        Ok(())
    }
}

async fn until(what: &str, is_so: impl Fn() -> bool) -> anyhow::Result<()> {
    let poll = async {
        while !is_so() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    timeout(Duration::from_secs(20), poll)
        .await
        .with_context(|| format!("waited in vain for {what}"))
}
