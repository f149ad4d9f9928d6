//! Which of a service's servers a client can use.

use std::net::SocketAddr;

use bytes::Bytes;
use zklb_registry::{Address, Entry, Locality, Protocol, Record};
use zklb_wire::Origin;

/// Decides whether a connector may dial a listed server.
pub type MayDial = Box<dyn Fn(&Address) -> bool + Send + Sync>;
/// Makes the first bytes of a connection to a plain server, such as a PROXY header. The origin is the stream's, or
/// `None` for a probe. The two addresses are the local and the remote end of the new connection.
pub type Preamble = fn(Option<Origin>, SocketAddr, SocketAddr) -> Bytes;

/// What a client opens.
pub(crate) enum Mode {
    Sessions,
    Streams {
        may_dial: MayDial,
        preamble: Option<Preamble>,
        keeps_spares: bool,
    },
    /// Streams to plain servers only.
    Sockets,
}

pub(super) struct Filter {
    pub(super) mode: Mode,
    pub(super) tls: bool,
    /// Tells which loopback addresses are this host's. A fixed list has none, and all its servers are dialled.
    pub(super) locality: Option<Locality>,
}

impl Filter {
    pub(super) fn is_framed(&self) -> bool {
        matches!(self.mode, Mode::Sessions)
    }

    pub(super) fn passes(&self, entry: &Entry) -> bool {
        self.agrees_on_tls(entry)
            && self.speaks(entry)
            && self.reaches(entry)
            && self.may_dial(&entry.record.address)
    }

    pub(super) fn may_dial(&self, server: &Address) -> bool {
        match &self.mode {
            Mode::Sessions | Mode::Sockets => true,
            Mode::Streams { may_dial, .. } => may_dial(server),
        }
    }

    /// Why none of `entries` passes, in words that follow "no servers of NAME". `None` if neither protocol, TLS
    /// nor loopback is to blame.
    pub(super) fn explain(&self, entries: &[Entry]) -> Option<String> {
        if let Some(cause) = self.explain_loopback(entries) {
            return Some(format!("can be used from this host: {cause}"));
        }
        let (other_protocol, same_protocol): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| !self.speaks(entry));
        let mismatched = same_protocol.iter().filter(|entry| !self.agrees_on_tls(entry)).count();
        let wanted = match self.mode {
            Mode::Sessions => "framed sessions",
            Mode::Streams { .. } => "plain TCP",
            Mode::Sockets => "plain TCP with no forwarder",
        };
        Some(match (mismatched, other_protocol.len()) {
            (0, 0) => return None,
            (0, others) => format!("take {wanted}; {others} speak another protocol"),
            _ if self.tls => format!("take TLS; {mismatched} are without it"),
            _ => format!("take a client without TLS; {mismatched} require it"),
        })
    }

    /// Names the first of `entries` that would pass but for its loopback address, and says what to do about it.
    pub(super) fn explain_loopback(&self, entries: &[Entry]) -> Option<String> {
        let is_unreachable =
            |it: &&Entry| self.speaks(it) && self.agrees_on_tls(it) && !self.reaches(it);
        let Record { address, loopback, protocol, .. } =
            &entries.iter().find(is_unreachable)?.record;
        let place = match loopback {
            Some(loopback) => format!("is on the loopback of another host, {}", loopback.host),
            None => {
                return Some(format!(
                    "{address} is a loopback address, and its record does not say of which host; upgrade its \
                     observer, or have that server listen on its host's own address and advertise it"
                ));
            }
        };
        let example = match protocol {
            Protocol::Tcp => format!(", as --observe 0.0.0.0:{} does", address.port()),
            _ => String::new(),
        };
        Some(format!(
            "{address} {place}; have that server listen on its host's own address and advertise it{example}"
        ))
    }

    fn reaches(&self, entry: &Entry) -> bool {
        self.locality.as_ref().is_none_or(|locality| locality.reaches(&entry.record))
    }

    fn speaks(&self, Entry { record, .. }: &Entry) -> bool {
        match self.mode {
            Mode::Sessions => record.protocol == Protocol::Framed,
            Mode::Streams { .. } => matches!(record.protocol, Protocol::Stream | Protocol::Tcp),
            Mode::Sockets => record.protocol == Protocol::Tcp,
        }
    }

    /// Whether the record's use of TLS matches the client's. This only saves a futile dial: a record can never make
    /// a client drop TLS.
    fn agrees_on_tls(&self, entry: &Entry) -> bool {
        entry.record.tls == self.tls
    }
}
