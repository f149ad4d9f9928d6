//! `work-server`: an echo server that registers itself, or the sidecar of a plain TCP program.

use zklb_server::{Concurrent, Monitor, Request, ServerTls};

use crate::config::role::WithRoles;
use crate::config::server::{FramedServerConfig, SERVER_ROLES, ServerConfig};
use crate::config::sources::Sources;
use crate::process::admin::Admin;
use crate::process::{raise_descriptor_limit, reload, rotation, signals};
use crate::sidecars;

/// Registers a server in ZooKeeper, and keeps its number of connections there
///
/// It has three roles. With --forward it is a forwarder, which stands in front of a plain TCP program such as Redis.
/// With --observe it is an observer, which only counts that program's connections. Otherwise it is a session server,
/// whose sessions echo.
#[derive(Debug, clap::Args)]
#[command(name = "work-server", version, allow_negative_numbers = true, with_roles = &SERVER_ROLES)]
#[command(after_help = "What \"zklb config\" sets overrules the flag of the same name.")]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,
}

/// Serves until a signal, and then drains until a second one.
pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    match ServerConfig::read(&flags.sources)? {
        ServerConfig::Framed(config) => serve_echo(&config).await,
        ServerConfig::Sidecar(config) => sidecars::run_alone(&*config).await,
    }
}

async fn serve_echo(config: &FramedServerConfig) -> anyhow::Result<()> {
    raise_descriptor_limit()?;
    let _log = config.access_log.open()?;
    let _rotation = rotation::on_signals()?;
    let stop = signals::stop()?;
    let admin = Admin::bind(config.admin.admin).await?;
    let (server, tls) = config.builder()?;
    let _reload = reload::on_hangup(tls, ServerTls::reload, config.service.zookeeper.has_tls())?;
    let server = server.stateless(true).admin(admin.as_ref().and_then(|it| it.0.local_addr().ok()));
    let server = server.bind(config.port()).await?;
    let _admin = admin.map(|admin| admin.serve(server.monitor(), Monitor::metrics, Monitor::ready));
    let echo = |request: Request| async { Ok(request.into_payload()) };
    // The server runs on the runtime's worker threads, so that a new session starts without a switch of threads.
    let serving = match config.concurrency {
        None => tokio::spawn(server.serve(move |_| echo, stop)),
        Some(limit) => {
            tokio::spawn(server.serve(move |_| Concurrent::new(echo, limit.into()), stop))
        }
    };
    Ok(serving.await?)
}
