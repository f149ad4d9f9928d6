//! Which of a service's servers a client can use.

use std::net::SocketAddr;

use bytes::Bytes;
use zklb_registry::{Address, Entry, Locality, Protocol, Record};
use zklb_wire::Origin;

/// Tells whether the server that is listed at an address may be dialled.
pub type MayDial = Box<dyn Fn(&Address) -> bool + Send + Sync>;
/// Makes what a connection to a plain server begins with: that of a stream, or with no origin that of a probe.
/// The addresses are the local and the remote end of that connection.
pub type Preamble = fn(Option<Origin>, SocketAddr, SocketAddr) -> Bytes;

/// What a client opens.
pub(crate) enum Mode {
    Sessions,
    Streams { may_dial: MayDial, preamble: Option<Preamble> },
}

pub(super) struct Filter {
    pub(super) mode: Mode,
    pub(super) tls: bool,
    /// A fixed list has none, and is taken on trust.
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
            && match &self.mode {
                Mode::Sessions => true,
                Mode::Streams { may_dial, .. } => may_dial(&entry.record.address),
            }
    }

    /// Why none of `entries` passes, in words that follow "no servers of NAME". `None` if neither protocol, TLS
    /// nor loopback is to blame.
    pub(super) fn explain(&self, entries: &[Entry]) -> Option<String> {
        if let Some(cause) = self.explain_loopback(entries) {
            return Some(format!("can be used from this host: {cause}"));
        }
        let (foreign, ours): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| !self.speaks(entry));
        let at_odds = ours.iter().filter(|entry| !self.agrees_on_tls(entry)).count();
        let wanted = if self.is_framed() { "framed sessions" } else { "plain TCP" };
        Some(match (at_odds, foreign.len()) {
            (0, 0) => return None,
            (0, foreign) => format!("take {wanted}; {foreign} speak another protocol"),
            _ if self.tls => format!("take TLS; {at_odds} are without it"),
            _ => format!("take a client without TLS; {at_odds} require it"),
        })
    }

    /// Names the first of `entries` that would pass but for its loopback address, and says what to do about it.
    pub(super) fn explain_loopback(&self, entries: &[Entry]) -> Option<String> {
        let is_hidden =
            |it: &&Entry| self.speaks(it) && self.agrees_on_tls(it) && !self.reaches(it);
        let Record { address, loopback, protocol, .. } = &entries.iter().find(is_hidden)?.record;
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
        }
    }

    /// The record only saves a dial. What a client speaks depends on its own settings alone.
    fn agrees_on_tls(&self, entry: &Entry) -> bool {
        entry.record.tls == self.tls
    }
}
