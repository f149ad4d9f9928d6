//! The configuration of a server of framed sessions, which is what `work-server` is by default.

use std::num::NonZeroU32;
use std::sync::LazyLock;

use zklb_registry::settings;
use zklb_server::{Builder, ServerTls};

use super::settings::{Admission, Registration};
use crate::config::error::ConfigError;
use crate::config::role::{Role, flags_of};
use crate::config::shared::{AccessLogFile, AdminPort};
use crate::config::sources::Sources;
use crate::config::tls::ServerTlsConfig;
use crate::config::values::{OrOff, SettingFlag, parser};
use crate::config::zookeeper::ServiceConfig;

pub(crate) static FRAMED_SERVER: Role = Role {
    name: "session server",
    selector: None,
    flags: LazyLock::new(flags_of::<FramedServerConfig>),
};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Serving sessions")]
pub(crate) struct FramedServerConfig {
    /// Run this many requests of a session at once, replying out of order
    #[arg(long, env = "ZKLB_CONCURRENCY", value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub(crate) concurrency: Option<u16>,

    /// The most requests to run at once; more are rejected
    #[arg(setting = &settings::MAX_REQUESTS, value_parser = parser(&settings::MAX_REQUESTS))]
    max_requests: OrOff<NonZeroU32>,

    /// The largest request or reply
    #[arg(setting = &settings::MAX_FRAME, value_parser = parser(&settings::MAX_FRAME))]
    max_frame: usize,

    /// The most memory for all unanswered requests and unread replies
    #[arg(setting = &settings::MAX_BUFFERED, value_parser = parser(&settings::MAX_BUFFERED))]
    max_buffered: usize,

    #[command(flatten)]
    admission: Admission,

    #[command(flatten)]
    registration: Registration,

    #[command(flatten)]
    tls: ServerTlsConfig,

    #[command(flatten)]
    pub(crate) admin: AdminPort,

    #[command(flatten)]
    pub(crate) access_log: AccessLogFile,

    #[command(flatten)]
    pub(crate) service: ServiceConfig,
}

impl FramedServerConfig {
    pub(super) fn read(sources: &Sources) -> Result<Self, ConfigError> {
        let config: Self = sources.fill()?;
        config.admission.warn_of_unused(sources);
        Ok(config)
    }

    pub(crate) fn port(&self) -> u16 {
        self.admission.port
    }

    /// Makes the server's builder. Also returns its TLS settings, by which the caller can reload their files.
    pub(crate) fn builder(&self) -> Result<(Builder, Option<ServerTls>), ConfigError> {
        let tls = self.tls.load()?;
        let server = self
            .admission
            .apply(self.registration.builder(self.service.load()?))
            .max_hello(self.admission.max_hello)
            .max_requests(self.max_requests)
            .max_frame(self.max_frame)
            .max_buffered(self.max_buffered)
            .tls(tls.clone());
        Ok((server, tls))
    }
}
