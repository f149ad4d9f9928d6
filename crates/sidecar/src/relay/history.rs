//! What has happened on a stream so far, for the access log and for the list of connections.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use zklb_log::access::{self, Arrival, Connection, Ending, Volume};
use zklb_protocols::{Activity, Peer, WorkUnit};

#[derive(Clone, Copy)]
pub(crate) struct History {
    pub(crate) arrival: Arrival,
    pub(crate) volume: Volume,
    /// When bytes last passed.
    pub(crate) active_at: Instant,
    /// The peer whose output ended first.
    pub(crate) first_to_close: Option<Peer>,
}

/// A [`History`] in the hand-over format. Its times are milliseconds of the wall clock, which processes share.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct SavedHistory {
    client: SocketAddr,
    started: u64,
    pub(super) active: u64,
    bytes_in: u64,
    bytes_out: u64,
}

/// An open stream, as an operator is shown it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct LiveConnection {
    /// How long it has been open.
    pub duration_ms: u64,
    /// How long ago bytes last passed.
    pub idle_ms: u64,
    /// The name of its service.
    pub service: String,
    /// The client's address and port.
    pub client: SocketAddr,
    /// The server or the program that it leads to.
    pub server: String,
    /// The bytes that the client has sent.
    pub bytes_in: u64,
    /// The bytes that the client has been sent.
    pub bytes_out: u64,
    /// The work that it has lately given its server.
    #[serde(default)]
    pub work: f64,
    /// What `work` counts. `None` if it comes from a process that does not measure any.
    pub work_unit: Option<WorkUnit>,
    /// Why a database's session cannot move, as far as that is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pinned: Option<String>,
}

impl History {
    pub(crate) fn new(arrival: Arrival) -> Self {
        Self { arrival, volume: Volume::default(), active_at: arrival.at, first_to_close: None }
    }

    /// What the access log is to say of a stream on which the socket of `peer` has failed.
    pub(crate) fn ending_of_failure(&self, peer: Peer, cause: ErrorKind) -> Ending {
        match (Ending::failure(as_logged(peer), cause), self.first_to_close) {
            (Ending::Closed(_), Some(first)) => Ending::Closed(as_logged(first)),
            // A client resets when it closes with a server's goodbye unread, or writes after it.
            (Ending::Reset(access::Peer::Client), Some(Peer::Server)) => {
                Ending::Closed(access::Peer::Server)
            }
            (ending, _) => ending,
        }
    }

    pub(crate) fn save(&self) -> SavedHistory {
        let now = Instant::now();
        let wall = wall_clock();
        let [started, active] = [self.arrival.at, self.active_at]
            .map(|at| wall.saturating_sub(now - at).as_secs_f64() * 1e3)
            .map(|milliseconds| milliseconds.round() as u64);
        let Volume { bytes_in, bytes_out } = self.volume;
        SavedHistory { client: self.arrival.client, started, active, bytes_in, bytes_out }
    }

    /// With nothing `saved`, the stream begins now, and its client is its `peer`.
    pub(crate) fn restore(
        saved: Option<SavedHistory>,
        peer: impl FnOnce() -> Option<SocketAddr>,
    ) -> Self {
        let Some(SavedHistory { client, started, active, bytes_in, bytes_out }) = saved else {
            return Self::new(Arrival::now(peer().unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into())));
        };
        let now = Instant::now();
        let wall = wall_clock();
        let [at, active_at] = [started, active].map(|at| {
            now.checked_sub(wall.saturating_sub(Duration::from_millis(at))).unwrap_or(now)
        });
        let volume = Volume { bytes_in, bytes_out };
        Self { volume, active_at, ..Self::new(Arrival { client, at }) }
    }
}

/// `peer` as the access log names it.
pub(crate) fn as_logged(peer: Peer) -> access::Peer {
    match peer {
        Peer::Client => access::Peer::Client,
        Peer::Server => access::Peer::Server,
    }
}

fn wall_clock() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

impl LiveConnection {
    pub(crate) fn new(
        connection: &Connection<'_>,
        active_at: Instant,
        activity: Option<&Activity>,
        pinned: Option<String>,
    ) -> Self {
        let Connection { service, arrival, server, volume, .. } = connection;
        // A stream that is never asked to leave has no meter, so its whole life stands in for its recent past.
        let lifelong = || volume.total() as f64 / arrival.at.elapsed().as_secs_f64().max(1.0);
        Self {
            work: activity.map_or_else(lifelong, |it| it.work(Instant::now()).lasting),
            work_unit: Some(activity.map_or(WorkUnit::Bytes, Activity::unit)),
            duration_ms: arrival.at.elapsed().as_millis() as u64,
            idle_ms: active_at.elapsed().as_millis() as u64,
            service: (*service).into(),
            client: arrival.client,
            server: server.map(ToString::to_string).unwrap_or_default(),
            bytes_in: volume.bytes_in,
            bytes_out: volume.bytes_out,
            pinned,
        }
    }
}
