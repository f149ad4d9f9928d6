//! Joins two sockets, so that each peer sees what it would see if it were connected to the other.
//!
//! An end of input passes on as one, and the other direction goes on. A failure passes on as a reset,
//! after the bytes that came before it.

pub(crate) mod end;
pub(crate) mod event_loop;
mod flow;
pub(crate) mod history;
pub(crate) mod jobs;
mod keepalive;
mod lingering;
#[cfg_attr(target_os = "linux", path = "relay/os/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "relay/os/portable.rs")]
pub(crate) mod os;
pub(crate) mod saved;
pub(crate) mod settings;
pub(crate) mod threads;
mod tls;

use std::fmt::Display;
use std::io::ErrorKind;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use bytes::Bytes;
use mio::Registry;
use mio::event::Event;
use mio::net::TcpStream;
use zklb_balance::StreamEvent;
use zklb_log::access::{self, Connection, Ending, Peer, Volume};
use zklb_net::KeepaliveTrigger;
use zklb_protocols::Follower;

use crate::relay::end::End;
use crate::relay::event_loop::{Context, Job, Next, Transferable};
use crate::relay::flow::{Flow, FlowError, Stop};
use crate::relay::history::{History, LiveConnection};
use crate::relay::keepalive::Keepalives;
use crate::relay::lingering::Lingering;
use crate::relay::saved::SavedStream;
use crate::relay::settings::Relaying;

/// How long a peer gets to take the last bytes of one that has failed.
const LINGER: Duration = Duration::from_secs(2);

/// The index of the server's end. The client's is 0.
const SERVER: usize = 1;
const PEERS: [Peer; 2] = [Peer::Client, Peer::Server];
/// The same, as a follower names them.
const SOURCES: [zklb_protocols::Peer; 2] =
    [zklb_protocols::Peer::Client, zklb_protocols::Peer::Server];

/// What keeps a stream counted while it lasts, and tells when it must end.
pub(crate) trait Guard: Send + 'static {
    /// Why the stream may not go on, if so. No more bytes pass then, and both peers are reset by the event loop's
    /// next review.
    fn cause_to_reset(&self) -> Option<Ending>;

    /// Its service, and the server or the program that it leads to.
    fn route(&self) -> (&str, &dyn Display);

    /// Counts bytes that have passed.
    fn count_bytes(&self, _: Volume) {}

    /// Whether its client has been asked to leave.
    fn is_leaving(&self) -> bool {
        false
    }

    /// Why the server's side should be probed at once. A change takes effect by the next review.
    fn keepalive_trigger(&self) -> KeepaliveTrigger {
        KeepaliveTrigger::None
    }

    /// Takes in what has happened on the stream.
    fn note(&mut self, _: StreamEvent, _: Instant) {}

    /// The connection to the server has failed. Returns whether that shows the server to be dead.
    fn failed(&mut self, _: ErrorKind) -> bool {
        false
    }

    /// Lends out the follower that the bytes must pass, if there is one.
    fn with_follower<T>(&mut self, _: Instant, work: impl FnOnce(Option<&mut Follower>) -> T) -> T {
        work(None)
    }

    /// Whether another process could go on with the stream.
    fn can_be_saved(&self) -> bool {
        true
    }

    /// Its own part of what another process needs in order to go on with the stream.
    fn save(&self) -> SavedStream {
        SavedStream::default()
    }
}

#[derive(Clone, Copy)]
struct Failure {
    side: usize,
    cause: ErrorKind,
}

/// It is logged when it is dropped, unless another process has gone on with it.
pub(crate) struct Relay<T: Guard> {
    /// Dropped first, so that a stream which is seen to be closed no longer counts.
    guard: T,
    pub(crate) ends: [End; 2],
    /// Each has the end of its own index for its source.
    flows: [Flow; 2],
    keepalive: Keepalives,
    failure: Option<(Failure, Instant)>,
    history: History,
    /// The first cause that it has had to end.
    ending: Option<Ending>,
    is_released: bool,
}

impl<T: Guard> Relay<T> {
    /// Each end comes with what has been read from it, or is to pass for that.
    pub(crate) fn new(
        [(near, early), (far, greeting)]: [(End, Bytes); 2],
        history: History,
        settings: Relaying,
        guard: T,
    ) -> Self {
        let keepalive = Keepalives::new(settings.keepalive);
        Self {
            guard,
            ends: [near, far],
            flows: [early, greeting].map(Flow::new),
            keepalive,
            failure: None,
            history,
            ending: None,
            is_released: false,
        }
    }

    /// Goes on with a stream that has been [suspended](Transferable::suspend).
    pub(crate) fn restore(
        sockets: [OwnedFd; 2],
        saved: SavedStream,
        settings: Relaying,
        guard: T,
    ) -> Self {
        let ends =
            sockets.map(|socket| (End::new(TcpStream::from_std(socket.into())), Bytes::new()));
        let mut history = History::restore(saved.history, || ends[0].0.socket.peer_addr().ok());
        let flows = [saved.from_client, saved.from_server].map(Flow::restore);
        history.first_to_close = flows.iter().position(|it| it.has_ended).map(|side| PEERS[side]);
        let mut relay = Self::new(ends, history, settings, guard);
        relay.flows = flows;
        relay
    }

    /// Counts bytes from the client or to it.
    pub(crate) fn count_bytes(&mut self, volume: Volume, at: Instant) {
        if volume != Volume::default() {
            self.history.volume += volume;
            self.history.active_at = at;
            self.guard.count_bytes(volume);
        }
    }

    fn connection(&self) -> Connection<'_> {
        let (service, server) = self.guard.route();
        let History { arrival, volume, .. } = self.history;
        Connection { service, arrival, server: Some(server), session: None, volume }
    }

    fn end(&mut self, ending: Ending) -> Next {
        self.ending.get_or_insert(ending);
        Next::Done
    }

    fn pass(&mut self, from: usize, cx: &mut Context<'_>) -> Result<Stop, Failure> {
        let [near, far] = &mut self.ends;
        let (source, sink) = if from == 0 { (near, far) } else { (far, near) };
        let flow = &mut self.flows[from];
        let now = cx.now;
        let passed = self.guard.with_follower(now, |follower| {
            flow.pass(source, sink, follower.zip(Some(SOURCES[from])), cx)
        });
        let read = mem::take(&mut flow.read);
        let written = mem::take(&mut flow.written);
        if flow.has_ended {
            self.history.first_to_close.get_or_insert(PEERS[from]);
        }
        self.count_bytes(
            if from == SERVER { Volume::outgoing(written) } else { Volume::incoming(read) },
            now,
        );
        if read > 0 {
            match from {
                SERVER => self.guard.note(StreamEvent::Received, Instant::now()),
                _ => self.guard.note(StreamEvent::Sent, cx.now),
            }
        }
        passed.map_err(|broken| match broken {
            FlowError::Source(cause) => Failure { side: from, cause },
            FlowError::Sink(cause) => Failure { side: 1 - from, cause },
        })
    }

    fn pass_both(&mut self, cx: &mut Context<'_>) -> Result<Next, Failure> {
        for (side, end) in self.ends.iter_mut().enumerate() {
            end.check().map_err(|error| Failure { side, cause: error.kind() })?;
            end.flush().map_err(|cause| Failure { side, cause })?;
        }
        let mut has_more = false;
        for from in [0, 1] {
            if self.flows[from].has_ended {
                continue;
            }
            let stop = self.pass(from, cx)?;
            if stop == Stop::Ended {
                self.guard.note([StreamEvent::ClientEnded, StreamEvent::ServerEnded][from], cx.now);
            }
            match stop {
                Stop::Blocked => {}
                Stop::TurnIsOver => has_more = true,
                // Closing a plain socket passes the second end on.
                Stop::Ended if self.flows[1 - from].has_ended && self.ends[1 - from].is_plain() => {
                }
                Stop::Ended => self.ends[1 - from].end_output(),
            }
        }
        if self.flows.iter().all(|flow| flow.has_ended) && self.ends.iter().all(End::is_flushed) {
            let first = self.history.first_to_close.unwrap_or(Peer::Client);
            return Ok(self.end_in_order(Ending::Closed(first)));
        }
        let (insertion_at, closes_at) = self.deadlines_of_follower(cx.now);
        if closes_at.is_some_and(|at| at <= cx.now)
            && !self.flows.iter().any(Flow::has_output)
            && !self.ends.iter().any(End::has_unsent)
        {
            self.ends.iter_mut().for_each(End::end_output);
            self.ends[0].unwatch(cx.registry);
            if let Ok(lingering) = Lingering::new(&self.ends[0].socket, cx.now) {
                cx.start(Box::new(lingering));
            }
            return Ok(self.end_in_order(Ending::Moved));
        }
        // The bytes of one direction can make an insertion due in the other.
        has_more |= insertion_at.is_some_and(|at| at <= cx.now);
        let alarm = self.keepalive.update(
            &self.ends,
            self.flows.each_ref().map(Flow::awaits_source),
            self.guard.keepalive_trigger(),
            cx.now,
        );
        let alarms = [alarm, insertion_at, closes_at.filter(|at| *at > cx.now)];
        Ok(if has_more { Next::Again } else { Next::Wait(alarms.into_iter().flatten().min()) })
    }

    /// When the follower has an insertion for a flow that could take it, and when it wants the stream closed.
    fn deadlines_of_follower(&mut self, now: Instant) -> (Option<Instant>, Option<Instant>) {
        self.guard.with_follower(now, |follower| {
            let Some(follower) = follower else { return (None, None) };
            let waiting = SOURCES.iter().zip(&self.flows).filter(|(_, flow)| flow.awaits_source());
            let due = waiting.filter_map(|(source, _)| follower.insertion_due_at(*source));
            (due.min(), follower.closes_at())
        })
    }

    fn end_in_order(&mut self, ending: Ending) -> Next {
        self.ends.iter_mut().for_each(|end| end.is_whole = true);
        self.end(ending)
    }

    fn fail(&mut self, failure @ Failure { side, cause }: Failure, now: Instant) {
        let is_dead = side == SERVER && self.guard.failed(cause);
        self.ending = Some(match Ending::failure(PEERS[side], cause) {
            _ if is_dead => Ending::ServerDead,
            Ending::Closed(peer) => Ending::Closed(self.history.first_to_close.unwrap_or(peer)),
            // A client resets when it closes with a server's goodbye unread, or writes after it.
            Ending::Reset(Peer::Client) if self.history.first_to_close == Some(Peer::Server) => {
                Ending::Closed(Peer::Server)
            }
            ending => ending,
        });
        self.failure = Some((failure, now + LINGER));
    }

    /// What a peer sent before it failed can still be read.
    fn pass_last_bytes(
        &mut self,
        (Failure { side, cause }, until): (Failure, Instant),
        cx: &mut Context<'_>,
    ) -> Next {
        let flushed = self.ends[1 - side].flush();
        let passed = self.pass(side, cx);
        let survivor = &mut self.ends[1 - side];
        match passed {
            _ if cx.now >= until || flushed.is_err() => Next::Done,
            Err(failure) if failure.side != side => Next::Done,
            Ok(Stop::TurnIsOver) => Next::Again,
            Ok(Stop::Blocked) => Next::Wait(Some(until)),
            // The reset would discard it.
            _ if survivor.has_unsent() => Next::Wait(Some(until)),
            // This is the error of a peer that had ended its output before it reset.
            Ok(Stop::Ended) if cause == ErrorKind::BrokenPipe => {
                survivor.end_output();
                Next::Done
            }
            Ok(Stop::Ended) | Err(_) => Next::Done,
        }
    }
}

impl<T: Guard> Job for Relay<T> {
    fn note(&mut self, side: usize, event: &Event) {
        self.ends[side].note(event);
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Next {
        if let Some(ending) = self.guard.cause_to_reset() {
            return self.end(ending);
        }
        if self.ends.iter().any(End::is_revoked) {
            return self.end(Ending::Revoked);
        }
        let next = match self.failure {
            Some(failure) => self.pass_last_bytes(failure, cx),
            None => self.pass_both(cx).unwrap_or_else(|failure| {
                self.fail(failure, cx.now);
                Next::Again
            }),
        };
        let mut ends = self.ends.iter_mut().enumerate();
        if next == Next::Done || ends.all(|(side, end)| end.watch(side, cx).is_ok()) {
            next
        } else {
            self.end(Ending::InternalError)
        }
    }

    fn describe(&self) -> Option<LiveConnection> {
        Some(LiveConnection::new(&self.connection(), self.history.active_at))
    }

    fn blame(&mut self, ending: Ending) {
        self.end(ending);
    }

    /// The keys of TLS stay in this process. A stream that is failing, or that cannot be saved, ends within moments.
    fn as_transferable(&mut self) -> Option<&mut dyn Transferable> {
        let is_plain = self.ends.iter().all(End::is_plain);
        (is_plain && self.failure.is_none() && self.guard.can_be_saved()).then_some(self)
    }
}

impl<T: Guard> Transferable for Relay<T> {
    fn suspend(&mut self, registry: &Registry) -> SavedStream {
        for end in &mut self.ends {
            end.unwatch(registry);
            // The option is the socket's, and so would reach a successor that may not know to clear it.
            end.set_reset_on_close(false);
        }
        let [from_client, from_server] = self.flows.each_mut().map(Flow::save);
        SavedStream {
            from_client,
            from_server,
            history: Some(self.history.save()),
            ..self.guard.save()
        }
    }

    fn sockets(&self) -> [BorrowedFd<'_>; 2] {
        self.ends.each_ref().map(|end| end.socket.as_fd())
    }

    fn release(&mut self) {
        self.ends.iter_mut().for_each(|end| end.is_whole = true);
        self.is_released = true;
    }
}

impl<T: Guard> Drop for Relay<T> {
    fn drop(&mut self) {
        if self.is_released || !access::is_enabled() {
            return;
        }
        let ending = match self.ending.or_else(|| self.guard.cause_to_reset()) {
            Some(Ending::Closed(Peer::Client) | Ending::Reset(Peer::Client))
                if self.guard.is_leaving() =>
            {
                Ending::Moved
            }
            Some(ending) => ending,
            // A sidecar drops its jobs when its drain is over.
            None => Ending::DrainTimeout,
        };
        access::record(&self.connection(), ending);
    }
}

#[cfg(test)]
mod tests;
