//! Whether a server's settings go together. None may be without effect, and none may open a door unasked.

use std::net::SocketAddr;

use zklb_registry::Protocol;

use super::Builder;
use crate::error::BindError;

impl Builder {
    /// Call it once the kind of server is set.
    pub(crate) fn vet(&self) -> Result<(), BindError> {
        match (&self.advertise, self.unused_setting()) {
            (Some((host, _)), _) if host.is_wildcard() => Err(BindError::Wildcard(host.clone())),
            _ if self.ha && self.service.is_none() => Err(BindError::StandbyWithoutService),
            (_, Some((setting, reason))) => Err(BindError::Unused { setting, reason }),
            _ => Ok(()),
        }
    }

    /// A program takes its forwarder's connections for local ones, and may trust them with no password. So a forwarder
    /// is open to other hosts only if the user has said which, or has chosen its address.
    pub(crate) fn vet_exposure(&self, address: SocketAddr) -> Result<(), BindError> {
        let is_chosen = self.ip.is_some() || self.says_who_may_connect();
        match &self.forwarding {
            Some(forwarding) if !is_chosen && !address.ip().to_canonical().is_loopback() => {
                Err(BindError::Exposed { address, program: forwarding.program.clone() })
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn says_who_may_connect(&self) -> bool {
        self.allowed.is_some()
            || self.tls.as_ref().is_some_and(zklb_net::tls::authenticates_clients)
    }

    /// The first setting that differs from its default and means nothing to this kind of server, and why.
    fn unused_setting(&self) -> Option<(&'static str, &'static str)> {
        let default = Self::new();
        let is_framed = self.protocol == Protocol::Framed;
        let is_followed = self.stream_protocol.is_some();
        let of_sessions = [
            ("max_frame", self.max_frame != default.max_frame),
            ("max_buffered", self.max_buffered != default.max_buffered),
            ("max_requests", self.settings.max_requests.is_some()),
            ("stateless", self.is_stateless),
        ];
        let of_hellos = [("max_hello", self.max_hello != default.max_hello)];
        let of_consent = [("rebalance_streams", self.rebalances_streams)];
        let of_streams = [("stream_protocol", is_followed), of_consent[0]];
        let of_ports = [
            ("ip", self.ip.is_some()),
            ("allow", self.allowed.is_some()),
            ("hello_timeout", self.settings.hello_timeout != default.settings.hello_timeout),
            ("max_handshakes", self.max_handshakes != default.max_handshakes),
        ];
        let of_plain = [("accept_proxy", self.forwards(|it| it.accepts_proxy))];
        let off_the_path = "an observer is not between the program and its clients";
        let rules: [(bool, &[_], _); 8] = [
            (!is_framed, &of_sessions, "it is for framed sessions, not streams"),
            (self.protocol == Protocol::Tcp, &of_hellos, "these clients say no hello"),
            (is_framed, &of_streams, "it is for an Acceptor or a forwarder, not framed sessions"),
            (self.is_external, &of_streams, off_the_path),
            (self.is_external, &of_ports, off_the_path),
            (self.ha, &of_consent, "an active/standby server has no peer to move streams to"),
            (self.forwarding.is_none() && !is_followed, &of_consent, "it needs a stream_protocol"),
            (self.protocol != Protocol::Tcp, &of_plain, "it needs a plain forwarder"),
        ];
        rules.into_iter().filter(|(applies, ..)| *applies).find_map(|(_, settings, reason)| {
            settings.iter().find(|(_, is_set)| *is_set).map(|(name, _)| (*name, reason))
        })
    }
}
