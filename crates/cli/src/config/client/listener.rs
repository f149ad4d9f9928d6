//! The configuration of a listener: `client-runner --listen`.

use std::net::SocketAddr;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use clap::builder::BoolishValueParser;
use zklb_server::StreamProtocol;
use zklb_sidecar::Listener;
use zklb_sidecar::agent::{RoleSpec, Sidecar};

use super::settings::{ClientSettings, LoadedClient};
use crate::config::database::ListenerDatabase;
use crate::config::error::ConfigError;
use crate::config::role::{Role, Selector, flags_of};
use crate::config::shared::{AllowList, DrainTimeout, Keepalive, ProcessConfig};
use crate::config::sidecar::{Port, ShareSession, SidecarConfig};
use crate::config::sources::Sources;
use crate::config::values::{ProtocolName, listening_address};
use crate::config::zookeeper::ZooKeeperConfig;

pub(crate) static LISTENER: Role = Role {
    name: "listener",
    selector: Some(Selector { setting: "listen", limitation: "sees no requests" }),
    flags: LazyLock::new(flags_of::<ListenerConfig>),
};

/// The settings that a listener takes neither from the top of the agent's file nor from the servers' variables.
///
/// A host's listeners are usually for other services than its servers. A listener that followed the servers' protocol
/// would insert bytes into a stream of another protocol, or consent to lossy moves that nobody chose for it.
pub(crate) const NOT_INHERITED_BY_LISTENERS: [&str; 2] = ["protocol", "rebalance-streams"];

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Listening")]
pub(crate) struct ListenerConfig {
    /// Relay connections made here to a server: 7000 on loopback, :7000 on every address, or IP:PORT
    #[arg(long, env = "ZKLB_LISTEN", value_name = "ADDR", value_parser = listening_address)]
    listen: SocketAddr,

    /// The protocol that clients speak; with it the listener levels and drains observed programs, and follows a database's roles
    #[arg(long, env = "ZKLB_LISTEN_PROTOCOL", ignore_case = true)]
    protocol: Option<ProtocolName>,

    /// With --protocol, also make moves for balance that can lose something
    #[arg(long, env = "ZKLB_LISTEN_REBALANCE_STREAMS", value_parser = BoolishValueParser::new())]
    rebalance_streams: bool,

    /// Send plain servers each client's address, in PROXY protocol version 2
    #[arg(long, env = "ZKLB_LISTEN_PROXY_PROTOCOL", value_parser = BoolishValueParser::new())]
    proxy_protocol: bool,

    #[command(flatten)]
    allowed: AllowList,

    #[command(flatten)]
    drain: DrainTimeout,

    #[command(flatten)]
    keepalive: Keepalive,

    #[command(flatten)]
    database: ListenerDatabase,

    #[command(flatten)]
    client: ClientSettings,

    #[command(flatten)]
    process: ProcessConfig,
}

impl ListenerConfig {
    pub(super) fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let mut config: Self = sources.fill()?;
        let has_protocol = config.protocol.is_some();
        sources.refuse_if(!has_protocol, &["rebalance-streams"], "needs --protocol")?;
        config.rebalance_streams &= has_protocol;
        config.client.choose_source(sources);
        ListenerDatabase::check(config.protocol(), sources)?;
        Ok(config)
    }

    pub(crate) fn protocol(&self) -> Option<StreamProtocol> {
        self.protocol.map(Into::into)
    }
}

impl SidecarConfig for ListenerConfig {
    fn role(&self) -> &'static Role {
        &LISTENER
    }

    fn spec(&self, share: ShareSession<'_>) -> Result<RoleSpec, ConfigError> {
        let LoadedClient { builder: client, service, tls } = self.client.load(share)?;
        let (database, reload_database_tls) = self.database.load(self.protocol())?;
        let listener = Listener::builder()
            .database(database)
            .protocol(self.protocol())
            .rebalance_streams(self.rebalance_streams)
            .proxy_protocol(self.proxy_protocol)
            .allow(self.allowed.allow.clone())
            .drain_timeout(self.drain.drain_timeout)
            .relaying(self.keepalive.relaying());
        let mut spec =
            RoleSpec::new(service, Sidecar::Listener { listener, client, address: self.listen });
        spec.reload_tls =
            tls.map(|tls| Arc::new(move || tls.reload()) as _).or(reload_database_tls);
        Ok(spec)
    }

    fn process(&self) -> ProcessConfig {
        self.process.clone()
    }

    fn zookeeper(&self) -> &ZooKeeperConfig {
        self.client.zookeeper()
    }

    fn ports(&self) -> Vec<Port> {
        vec![self.listen.into()]
    }

    fn cache_file(&self) -> Option<&Path> {
        self.client.cache_file()
    }
}
