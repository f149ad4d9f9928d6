//! `client-runner`: a console on one session, many sessions under load, or a listener for plain TCP.

mod board;
mod client_flags;
mod console;
mod lines;
mod listen;
pub(crate) mod load;
pub(crate) mod options;
mod summary;

use std::convert::identity;
use std::future::pending;
use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use clap::builder::BoolishValueParser;
use tokio::time::timeout;
use zklb_client::{Client, ClientTls, ConnectError, Monitor, Servers};
use zklb_log::warn;
use zklb_registry::{Service, settings};
use zklb_sidecar::agent::{AgentSettings, RoleSpec, Sidecar};

use self::client_flags::ClientFlags;
use self::listen::ListenFlags;
use self::load::Plan;
use self::options::RequestOptions;
use crate::flags::admin::AdminFlags;
use crate::flags::reload;
use crate::flags::tls::ClientTlsFlags;
use crate::flags::zookeeper::ServiceFlags;
use crate::flags::{SettingFlag, parser, positive, time};
use crate::process::command_line::Typed;
use crate::process::launch::raise_descriptor_limit;
use crate::process::signals;
use crate::process::terminal::say;
use crate::sidecars;

const OF_LOAD: &[&str] = &["rate", "duration", "json"];
/// The flags that mean nothing with a fixed list of servers. The library speaks of a zone and a cache file.
const OF_ZOOKEEPER: &[&str] = &[
    "zk",
    "zk-user",
    "zk-password-file",
    "zk-auth",
    "zk-allow-cleartext-password",
    "zk-acl",
    "zk-tls-ca",
    "zk-tls-cert",
    "zk-tls-key",
    "session-timeout",
    "service",
    "registry-path",
    "max-record",
];

/// Whether `flag` means nothing to a listener.
pub(crate) fn is_of_sessions(flag: &str) -> bool {
    [&["sessions", "key", "idempotent"], OF_LOAD, listen::OF_REQUESTS].concat().contains(&flag)
}

/// Holds sessions on the least loaded servers, and fails over
///
/// With --listen it balances plain TCP clients. With neither that nor --sessions it is a console: each line is a request, and "exit" ends.
#[derive(Debug, clap::Args)]
#[command(name = "client-runner", version, allow_negative_numbers = true)]
#[command(after_help = "What \"zklb config\" sets overrules the flag of the same name.")]
pub struct Flags {
    #[command(flatten)]
    typed: Typed,

    /// Hold this many sessions, send requests on them, and report
    #[arg(long, env = "ZKLB_SESSIONS", value_name = "N", value_parser = sessions)]
    sessions: Option<u32>,

    /// Requests per second on each session; 0 only holds them
    #[arg(long, env = "ZKLB_RATE", default_value = "1", value_parser = rate)]
    rate: f64,

    /// Stop after this long [default: at SIGINT or SIGTERM]
    #[arg(long, env = "ZKLB_DURATION", value_name = "TIME", value_parser = time)]
    duration: Option<Duration>,

    /// Print the closing summary as one line of JSON
    #[arg(long, env = "ZKLB_JSON", value_parser = BoolishValueParser::new())]
    json: bool,

    /// The console's lines are safe to run twice, so send one again if its reply is lost or its handler fails
    #[arg(long, env = "ZKLB_IDEMPOTENT", value_parser = BoolishValueParser::new())]
    idempotent: bool,

    /// Mark no request idempotent, not even the filler that --sessions sends, so that none runs twice
    #[arg(long, env = "ZKLB_NO_RETRY", value_parser = BoolishValueParser::new())]
    no_retry: bool,

    /// Use these servers, and no ZooKeeper; under --listen they are plain ones
    #[arg(long, env = "ZKLB_SERVERS", value_name = "A:1,B:2", value_parser = servers)]
    servers: Option<Servers>,

    /// The key of every session, for --policy hash [default: the session's number, or at random]
    #[arg(long, env = "ZKLB_KEY", value_name = "TEXT")]
    key: Option<String>,

    /// What stands in for the reply to a request that fails
    #[arg(long, env = "ZKLB_FALLBACK", value_name = "TEXT")]
    fallback: Option<String>,

    /// Skip records larger than this
    #[arg(setting = &settings::MAX_RECORD, value_parser = parser(&settings::MAX_RECORD))]
    max_record: usize,

    #[command(flatten)]
    admin: AdminFlags,

    #[command(flatten)]
    client: ClientFlags,

    #[command(flatten)]
    plain: ListenFlags,

    #[command(flatten)]
    tls: ClientTlsFlags,

    #[command(flatten)]
    service: ServiceFlags,
}

fn sessions(text: &str) -> anyhow::Result<u32> {
    let sessions = positive(text).ok().map(NonZeroU32::get).filter(|n| *n <= 1_000_000);
    sessions.context("write a whole number from 1 to 1000000")
}

fn rate(text: &str) -> anyhow::Result<f64> {
    let rate = text.trim().parse().ok().filter(|rate| *rate == 0.0 || (1e-6..=1e6).contains(rate));
    rate.context("write 0, or a number from 0.000001 to 1000000")
}

fn servers(text: &str) -> anyhow::Result<Servers> {
    Ok(zklb_net::address_list(text, None)?.into())
}

impl Flags {
    /// The number of sessions or the address to listen on, if there is either.
    fn mode(&self) -> anyhow::Result<(Option<u32>, Option<SocketAddr>)> {
        let (sessions, listen) =
            self.typed.either(("sessions", self.sessions), ("listen", self.plain.listen))?;
        self.typed.refuse(sessions.is_none(), OF_LOAD, "needs --sessions")?;
        self.typed.refuse(
            listen.is_some(),
            &["idempotent"],
            "cannot be used with --listen, which sees no requests",
        )?;
        self.typed.forbid_both("idempotent", "no-retry")?;
        listen::vet(&self.typed, listen.is_some())?;
        Ok((sessions, listen))
    }

    /// A line of the console may be a payment, so it runs twice only by consent. The filler of a load run means nothing.
    fn is_idempotent(&self, is_load: bool) -> bool {
        self.typed.has("idempotent") || !self.no_retry && (self.idempotent || is_load)
    }

    /// Where the servers are found, and the name of any service. `join` gives that a session.
    fn servers(&self, join: impl FnOnce(Service) -> Service) -> anyhow::Result<(Servers, String)> {
        match self.servers.clone().filter(|_| self.typed.has("servers") || !self.typed.has("zk")) {
            Some(servers) => {
                for flag in OF_ZOOKEEPER.iter().filter(|flag| self.typed.has(flag)) {
                    warn!("--{flag} has no effect with --servers, which uses no ZooKeeper");
                }
                Ok((servers, String::new()))
            }
            None => {
                let service = self.service.service()?.max_record(self.max_record);
                let name = service.name().into();
                Ok((join(service).into(), name))
            }
        }
    }

    /// The listener that these describe.
    pub(crate) fn sidecar(
        &self,
        join: impl FnOnce(Service) -> Service,
    ) -> anyhow::Result<RoleSpec> {
        let address = self.mode()?.1.context("a listener needs --listen")?;
        let tls = self.tls.load()?;
        let (servers, service) = self.servers(join)?;
        let client = self.client.settings(servers).tls(tls.clone());
        let sidecar = Sidecar::Listener { listener: self.plain.listener(), client, address };
        let mut role = RoleSpec::new(service, sidecar);
        role.reload_tls = tls.map(|tls| Arc::new(move || tls.reload()) as _);
        Ok(role)
    }
}

async fn listen(flags: Flags) -> anyhow::Result<()> {
    let host = sidecars::Host::new()?;
    let _log = flags.plain.access_log.open()?;
    let role = flags.sidecar(|service| host.join(service))?;
    let _reload = reload::on_hangup(role.reload_tls.clone(), |reload| reload(), &flags.service)?;
    let settings = AgentSettings { admin: flags.admin.admin, ..flags.plain.process() };
    host.run(settings, vec![role], ()).await
}

/// Runs until the input ends, the duration is over or a signal comes.
pub async fn run(flags: Flags) -> anyhow::Result<()> {
    let (sessions, None) = flags.mode()? else { return listen(flags).await };
    raise_descriptor_limit()?;
    let signal = signals::stop()?;
    let admin = flags.admin.bind().await?;
    let tls = flags.tls.load()?;
    // A console or a load run that has nothing to reload ends with its terminal.
    let _reload = (tls.is_some() || flags.service.zookeeper.has_tls())
        .then(|| reload::on_hangup(tls.clone(), ClientTls::reload, &flags.service))
        .transpose()?;
    let client = flags.client.settings(flags.servers(identity)?.0).tls(tls).build();
    let _admin = admin.map(|admin| admin.serve(client.monitor(), Monitor::metrics, Monitor::ready));
    let idempotent = flags.is_idempotent(sessions.is_some());
    let fallback = flags.fallback.map(Into::into);
    let options = RequestOptions { idempotent, key: flags.key, fallback };

    let outcome = async {
        let Some(sessions) = sessions else {
            return console::run(&client, &options, signal).await;
        };
        let stop = async {
            tokio::select! {
                () = signal => {}
                _ = timeout(flags.duration.unwrap_or(Duration::MAX), pending::<()>()) => {}
            }
        };
        let summary =
            load::run(&client, Plan { sessions, rate: flags.rate, options }, stop).await?;
        say(if flags.json { serde_json::to_string(&summary)? } else { summary.to_string() })?;
        if summary.opened == 0 {
            return never_connected(&client);
        }
        Ok(())
    };
    let outcome = outcome.await;
    client.close().await;
    outcome
}

fn never_connected(client: &Client) -> anyhow::Result<()> {
    match client.last_connect_error().unwrap_or(ConnectError::TimedOut) {
        error @ ConnectError::NoDirectory { .. } => {
            bail!(r#"never got a session: {error}, start one with "zklb zookeeper", or pass --zk"#)
        }
        error => bail!("never got a session: {error}"),
    }
}
