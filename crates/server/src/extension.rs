//! For building other kinds of server on this crate, such as proxies. An ordinary application needs only
//! [`Server`](crate::Server) or [`Acceptor`](crate::Acceptor).
//!
//! This module is lower-level than the rest of the crate, and may change in any release.
//!
//! | To | Use |
//! |---|---|
//! | Admit a connection, with or without a hello, once a step of your own has succeeded | [`StreamServer`] and [`StreamHandler`] |
//! | Keep a stream counted, and learn when it must leave, also outside tokio | [`StreamGuard`] |
//! | Register another program, which accepts its own connections | [`ExternalServer`] |
//! | Report health, and read a server's status and its peers' loads | [`ServerHandle`] |
//! | Replace a running server without its clients noticing | [`Builder::staged`], [`Stage`] and [`ServerHandle`] |

mod external;
mod handle;
mod stream_server;

use std::net::IpAddr;

pub use self::external::ExternalServer;
pub use self::handle::{Held, PeerReader, ServerHandle, ServerStatus};
pub use self::stream_server::{StreamOptions, StreamServer, UnboundStreamServer};
pub use crate::admission::origin::origin_across;
use crate::builder::Builder;
pub use crate::stage::{Identity, Stage};
pub use crate::state::status::Health;
pub use crate::state::traffic::TRAFFIC_PERIOD;
pub use crate::stream::adoption::StreamStatus;
pub use crate::stream::guard::StreamGuard;
pub use crate::stream::handler::{AdmittedStream, StreamHandler};

/// For use with the [`extension`](crate::extension) module.
impl Builder {
    /// Makes a [`StreamServer`] or an [`ExternalServer`] wait in [`Stage::Preparing`] until
    /// [`ServerHandle::set_stage`] moves it on. With a `predecessor`, it then takes over that server's record and
    /// continues its slow start.
    pub fn staged(mut self, predecessor: Option<Identity>) -> Self {
        self.first_stage = Stage::Preparing;
        self.predecessor = predecessor;
        self
    }

    /// Whether [`Self::ha`] is set. The streams and the record of such a server end with its term, so a successor
    /// cannot take them over.
    pub fn is_ha(&self) -> bool {
        self.ha
    }

    /// The protocol that was given to [`Self::stream_protocol`], if any.
    pub fn chosen_protocol(&self) -> Option<crate::StreamProtocol> {
        self.stream_protocol
    }

    /// The address that was given to [`Self::ip`], if any.
    pub fn chosen_ip(&self) -> Option<IpAddr> {
        self.ip
    }

    /// Whether the settings restrict who may connect, by [`Self::allow`] or by requiring client certificates.
    pub fn restricts_clients(&self) -> bool {
        self.allowed.is_some()
            || self.tls.as_ref().is_some_and(zklb_net::tls::authenticates_clients)
    }
}
