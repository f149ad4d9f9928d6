//! `zklb dashboard`: the cluster in a browser, and for Prometheus.

use std::net::SocketAddr;

use zklb_client::ClientTls;

use crate::config::sources::Sources;
use crate::config::values::listening_address;
use crate::config::zookeeper::ServiceConfig;
use crate::process::admin::listen;
use crate::process::reload;
use crate::process::signals;
use crate::process::terminal::print_line;
use crate::tool::status::survey;

#[derive(Debug, clap::Args)]
#[command(after_help = "It shows every service, unless --service names one.")]
pub(crate) struct Flags {
    #[command(flatten)]
    sources: Sources,

    /// Where to serve the page, /metrics and /targets, with no password
    #[arg(long, env = "ZKLB_DASHBOARD_LISTEN", value_name = "ADDR")]
    #[arg(default_value = "127.0.0.1:8080", value_parser = listening_address)]
    listen: SocketAddr,

    #[command(flatten)]
    service: ServiceConfig,
}

pub(crate) async fn run(flags: Flags) -> anyhow::Result<()> {
    let stop = signals::stop()?;
    let listener = listen(flags.listen, "--listen").await?;
    let _reload = reload::on_hangup(None, ClientTls::reload, flags.service.zookeeper.has_tls())?;
    let mut survey = survey(flags.service, !flags.sources.is_set("service"))?;
    print_line(format_args!("http://{}/", listener.local_addr()?))?;
    tokio::select! {
        () = stop => {}
        never = zklb_web::dashboard(listener, &mut survey) => match never {},
    }
    survey.close().await;
    Ok(())
}
