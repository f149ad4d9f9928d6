//! `client-runner`: a console on one session, many sessions under load, or a listener for plain TCP.

mod console;
mod lines;
pub(crate) mod load;
pub(crate) mod options;
mod progress;
mod summary;

use std::env;
use std::time::Duration;

use anyhow::bail;
use tokio::time::timeout;
use zklb_client::{Client, ClientTls, ConnectError, Monitor};
use zklb_log::info;

use self::load::Plan;
use self::options::RequestOptions;
use crate::config::client::{CLIENT_ROLES, ClientConfig, SessionClientConfig};
use crate::config::role::WithRoles;
use crate::config::sources::Sources;
use crate::process::admin::Admin;
use crate::process::terminal::print_line;
use crate::process::{raise_descriptor_limit, reload, signals};
use crate::sidecars;

/// Connects to the least loaded servers, and fails over
///
/// It has two roles. With --listen it is a listener, which balances plain TCP clients. Otherwise it is a session client, which holds --sessions or is a console: each line is a request, and "exit" ends.
#[derive(Debug, clap::Args)]
#[command(name = "client-runner", version, allow_negative_numbers = true, with_roles = &CLIENT_ROLES)]
#[command(
    after_help = "What \"zklb config\" sets overrules the flag of the same name, except --drain-timeout."
)]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,
}

/// Runs until the input ends, the duration is over or a signal comes.
pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    match ClientConfig::read(&flags.sources)? {
        ClientConfig::Sessions(config) => run_sessions(&config).await,
        ClientConfig::Listener(config) => {
            let is_set = env::var_os("ZKLB_PROTOCOL").is_some_and(|value| !value.is_empty());
            if is_set && config.protocol().is_none() {
                info!("ZKLB_PROTOCOL is for servers; a listener reads ZKLB_LISTEN_PROTOCOL");
            }
            sidecars::run_alone(&*config).await
        }
    }
}

async fn run_sessions(config: &SessionClientConfig) -> anyhow::Result<()> {
    raise_descriptor_limit()?;
    let stop = signals::stop()?;
    let admin = Admin::bind(config.admin.admin).await?;
    let (client, tls) = config.builder()?;
    // With no TLS files to reload, SIGHUP keeps its default action, so that the command ends with its terminal.
    let zookeeper_has_tls = config.zookeeper().has_tls();
    let _reload = (tls.is_some() || zookeeper_has_tls)
        .then(|| reload::on_hangup(tls, ClientTls::reload, zookeeper_has_tls))
        .transpose()?;
    let client = config.log_in(client.build())?;
    let _admin = admin.map(|admin| admin.serve(client.monitor(), Monitor::metrics, Monitor::ready));
    let options = RequestOptions {
        idempotent: config.idempotent,
        key: config.key.clone(),
        fallback: config.fallback.clone().map(Into::into),
    };
    let outcome = match config.sessions {
        None => console::run(&client, &options, stop).await,
        Some(sessions) => {
            run_load(&client, Plan { sessions, rate: config.rate, options }, config, stop).await
        }
    };
    client.close().await;
    outcome
}

async fn run_load(
    client: &Client,
    plan: Plan,
    config: &SessionClientConfig,
    signal: impl Future<Output = ()>,
) -> anyhow::Result<()> {
    let stop = async {
        let _ = timeout(config.duration.unwrap_or(Duration::MAX), signal).await;
    };
    let summary = load::run(client, plan, stop).await?;
    print_line(if config.output.json {
        serde_json::to_string(&summary)?
    } else {
        summary.to_string()
    })?;
    if summary.opened == 0 { never_connected(client) } else { Ok(()) }
}

fn never_connected(client: &Client) -> anyhow::Result<()> {
    match client.last_connect_error().unwrap_or(ConnectError::TimedOut) {
        error @ ConnectError::NoDirectory { .. } => {
            bail!(r#"never got a session: {error}, start one with "zklb zookeeper", or pass --zk"#)
        }
        error => bail!("never got a session: {error}"),
    }
}
