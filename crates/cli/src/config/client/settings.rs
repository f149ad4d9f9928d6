//! The settings that a listener and a session client share: how servers are found, picked and avoided.

use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::Arg;
use zklb_client::{BreakerMode, Builder, Client, ClientTls, Policy, Servers};
use zklb_registry::settings;

use crate::config::error::ConfigError;
use crate::config::role::flags_of;
use crate::config::shared::Zone;
use crate::config::sidecar::ShareSession;
use crate::config::sources::Sources;
use crate::config::tls::ClientTlsConfig;
use crate::config::values::{OrOff, SettingFlag, parser};
use crate::config::zookeeper::{ServiceConfig, ZooKeeperConfig};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Picking servers")]
pub(super) struct ClientSettings {
    /// Use these servers, and no ZooKeeper; a listener takes them for plain TCP programs
    #[arg(long, env = "ZKLB_SERVERS", value_name = "HOST:PORT,...", value_parser = servers)]
    servers: Option<Servers>,

    /// Keep the list of servers here, to start while ZooKeeper is down
    #[arg(long, env = "ZKLB_CACHE_FILE", value_name = "FILE")]
    cache_file: Option<PathBuf>,

    /// least-connections, round-robin, random, response-time or hash
    #[arg(setting = &settings::POLICY, value_parser = parser(&settings::POLICY))]
    policy: Policy,

    /// The most that hash gives a server, as a multiple of its share
    #[arg(setting = &settings::HASH_BOUND, value_parser = parser(&settings::HASH_BOUND))]
    hash_bound: OrOff<f64>,

    #[command(flatten)]
    zone: Zone,

    /// How long a connection or a request waits for a server
    #[arg(setting = &settings::CONNECT_TIMEOUT, value_parser = parser(&settings::CONNECT_TIMEOUT))]
    connect_timeout: Duration,

    /// The interval of pings; a server that misses three is dead
    #[arg(setting = &settings::HEARTBEAT, value_parser = parser(&settings::HEARTBEAT))]
    heartbeat: Duration,

    #[command(flatten)]
    breakers: Breakers,

    #[command(flatten)]
    tls: ClientTlsConfig,

    #[command(flatten)]
    discovery: Discovery,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Circuit breakers")]
struct Breakers {
    /// auto, or closed so that no breaker trips
    #[arg(setting = &settings::BREAKER, value_parser = parser(&settings::BREAKER))]
    breaker: BreakerMode,

    /// The failed dials or hang-ups in a row that open a breaker
    #[arg(setting = &settings::BREAKER_DIALS, value_parser = parser(&settings::BREAKER_DIALS))]
    breaker_dials: NonZeroU32,

    /// How long a breaker stays open before a trial
    #[arg(setting = &settings::BREAKER_PAUSE, value_parser = parser(&settings::BREAKER_PAUSE))]
    breaker_pause: Duration,
}

/// The settings that mean nothing with a fixed list of servers. The library itself warns of a zone and a cache file.
#[derive(Debug, clap::Args)]
struct Discovery {
    #[command(flatten)]
    service: ServiceConfig,

    /// Skip servers' records that are larger than this
    #[arg(setting = &settings::MAX_RECORD, value_parser = parser(&settings::MAX_RECORD))]
    max_record: usize,
}

fn servers(text: &str) -> anyhow::Result<Servers> {
    Ok(zklb_net::address_list(text, None)?.into())
}

/// What [`ClientSettings::load`] makes.
pub(super) struct LoadedClient {
    pub(super) builder: Builder,
    /// The name of the service, which is empty for a fixed list of servers.
    pub(super) service: String,
    pub(super) tls: Option<ClientTls>,
}

impl ClientSettings {
    /// Decides between a fixed list and ZooKeeper. The list wins, unless only `--zk` is explicit.
    pub(super) fn choose_source(&mut self, sources: &Sources) {
        if sources.is_explicit("zk") && !sources.is_explicit("servers") {
            self.servers = None;
        }
        if self.servers.is_some() {
            let flags = flags_of::<Discovery>();
            let unused = Vec::from_iter(flags.iter().filter_map(Arg::get_long));
            sources.warn_if(true, &unused, "with --servers, which uses no ZooKeeper");
        }
    }

    /// Makes a client's builder, for which it reads any TLS files and password.
    pub(super) fn load(&self, share: ShareSession<'_>) -> Result<LoadedClient, ConfigError> {
        let tls = self.tls.load()?;
        let (service, servers) = match &self.servers {
            Some(servers) => (String::new(), servers.clone()),
            None => {
                let service = self.discovery.service.load()?.max_record(self.discovery.max_record);
                (service.name().to_owned(), share(service).into())
            }
        };
        let builder = Client::builder(servers)
            .heartbeat(self.heartbeat)
            .connect_timeout(self.connect_timeout)
            .policy(self.policy.clone())
            .hash_bound(self.hash_bound)
            .zone(self.zone.name().unwrap_or_default())
            .breaker(self.breakers.breaker)
            .breaker_dials(self.breakers.breaker_dials.get())
            .breaker_pause(self.breakers.breaker_pause)
            .tls(tls.clone());
        let builder = self.cache_file.iter().fold(builder, Builder::cache_file);
        Ok(LoadedClient { builder, service, tls })
    }

    pub(super) fn zookeeper(&self) -> &ZooKeeperConfig {
        &self.discovery.service.zookeeper
    }

    /// The cache file, if it is in use. A fixed list of servers is never cached.
    pub(super) fn cache_file(&self) -> Option<&Path> {
        self.cache_file.as_deref().filter(|_| self.servers.is_none())
    }
}
