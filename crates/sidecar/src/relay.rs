//! Joins two sockets, so that each peer sees what it would see if it were connected to the other.
//!
//! An end of input passes on as one, and the other direction goes on. A failure passes on as a reset,
//! after the bytes that came before it.
//!
//! A peer that has ended its output may be reading still, or may have closed its socket. Only its kernel knows, and
//! resets the connection once it has forgotten a closed one. So keepalive goes on probing such a peer.
//!
//! A relay runs on an [event loop](event_loop), not as a tokio task. Its [`Guard`] ties it to the listener or
//! forwarder that owns it, and may have a protocol's machine that the bytes must pass.

pub(crate) mod batches;
pub(crate) mod end;
pub(crate) mod event_loop;
mod flow;
mod guard;
pub(crate) mod history;
pub(crate) mod jobs;
mod keepalive;
pub(crate) mod lent;
mod lingering;
#[cfg_attr(target_os = "linux", path = "relay/os/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "relay/os/portable.rs")]
pub(crate) mod os;
pub(crate) mod saved;
pub(crate) mod settings;
pub(crate) mod threads;
mod tls;
mod transfer;

use std::io::ErrorKind;
use std::mem;
use std::time::{Duration, Instant};

use bytes::Bytes;
use mio::Registry;
use mio::event::Event;
use zklb_balance::StreamEvent;
use zklb_log::access::{self, Connection, Ending, Volume};
use zklb_protocols::{Peer, PerPeer};

use crate::relay::end::End;
use crate::relay::event_loop::{Context, Job, Next, Transferable};
use crate::relay::flow::{Flow, FlowError, Stop};
pub(crate) use crate::relay::guard::Guard;
use crate::relay::history::{History, LiveConnection, as_logged};
use crate::relay::keepalive::Keepalives;
use crate::relay::lingering::Lingering;
use crate::relay::settings::Relaying;

/// How long a peer gets to take the last bytes of one that has failed.
const LINGER: Duration = Duration::from_secs(2);

/// The peer whose socket has failed, and how.
#[derive(Clone, Copy)]
struct Failure {
    peer: Peer,
    cause: ErrorKind,
}

/// One stream. It is logged when it is dropped, unless another process has taken it over.
pub(crate) struct Relay<T: Guard> {
    /// Dropped first, so that a stream which is seen to be closed no longer counts.
    pub(crate) guard: T,
    pub(crate) ends: PerPeer<End>,
    /// The bytes that each peer sends, on their way to the other.
    flows: PerPeer<Flow>,
    keepalive: Keepalives,
    /// Set once a socket has failed, with the time until which the other peer may take the last bytes.
    failure: Option<(Failure, Instant)>,
    /// Set once bytes have gone to a peer whose own output had ended, and which may therefore not have read them.
    was_written_to_after_end: bool,
    pub(crate) history: History,
    /// The first cause that the stream has had to end.
    ending: Option<Ending>,
    /// Whether the guard has a waker for the relay's present place on an event loop.
    has_waker: bool,
    /// Set once another process has taken the stream over.
    is_released: bool,
}

impl<T: Guard> Relay<T> {
    /// Each end comes with bytes that go to the other peer ahead of all that is read from it. The machine does not see
    /// those.
    pub(crate) fn new(
        (client, from_client): (End, Bytes),
        (server, from_server): (End, Bytes),
        history: History,
        settings: Relaying,
        guard: T,
    ) -> Self {
        Self {
            guard,
            ends: PerPeer { client, server },
            flows: PerPeer { client: Flow::new(from_client), server: Flow::new(from_server) },
            keepalive: Keepalives::new(settings.keepalive),
            failure: None,
            was_written_to_after_end: false,
            history,
            ending: None,
            has_waker: false,
            is_released: false,
        }
    }

    /// Whether nothing is on its way to either peer and the client may send more, so that its server could be replaced.
    pub(crate) fn is_quiet(&self) -> bool {
        self.failure.is_none()
            && self.flows.client.awaits_source()
            && !self.flows.server.has_output()
            && self.ends.both().into_iter().all(End::is_flushed)
    }

    /// Keeps the client although its server has gone, if the machine can go on without that. Returns whether it has.
    fn outlasts_server(&mut self, now: Instant) -> bool {
        let outlasts = self.flows.client.awaits_source()
            && !self.flows.server.has_output()
            && self
                .guard
                .with_machine(now, |machine| machine.is_some_and(|it| it.outlasts_server()));
        if outlasts {
            self.detach_server(now);
        }
        outlasts
    }

    /// Stops using the connection to the server. The client is told nothing, and waits for
    /// [another](Self::switch_server).
    pub(crate) fn detach_server(&mut self, now: Instant) {
        self.flows.server.has_ended = true;
        self.ends.server.abandon_tls();
        self.guard.note(StreamEvent::ServerEnded, now);
    }

    /// Puts `server` under the client's connection, and closes the old server's connection in order. `greeting` is
    /// what has been read from the new server already. The relay must not be [watched](Self::unwatch).
    pub(crate) fn switch_server(&mut self, server: End, greeting: Bytes) {
        let mut old = mem::replace(&mut self.ends.server, server);
        old.end_output();
        old.ends_in_order = true;
        self.history.first_to_close = None;
        self.was_written_to_after_end = false;
        self.flows.server = Flow::new(greeting);
        self.keepalive.forget();
    }

    /// Takes its sockets off the event loop. It can be started again on any other.
    pub(crate) fn unwatch(&mut self, registry: &Registry) {
        self.ends.both_mut().into_iter().for_each(|end| end.unwatch(registry));
        self.has_waker = false;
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

    pub(crate) fn end_in_order(&mut self, ending: Ending) -> Next {
        self.ends.both_mut().into_iter().for_each(|end| end.ends_in_order = true);
        self.end(ending)
    }

    /// Passes what `from` has sent, until a socket blocks or the stream's turn is over.
    fn pass(&mut self, from: Peer, cx: &mut Context<'_>) -> Result<Stop, Failure> {
        let (source, sink) = self.ends.source_and_sink(from);
        let flow = &mut self.flows[from];
        let passed = self.guard.with_machine(cx.now, |machine| {
            flow.pass(source, sink, machine.map(|it| (it as _, from)), cx)
        });
        let read = mem::take(&mut flow.read);
        let written = mem::take(&mut flow.written);
        if flow.has_ended {
            self.history.first_to_close.get_or_insert(from);
        }
        self.was_written_to_after_end |= read > 0 && self.flows[from.other()].has_ended;
        match from {
            Peer::Client => self.count_bytes(Volume::incoming(read), cx.now),
            Peer::Server => self.count_bytes(Volume::outgoing(written), cx.now),
        }
        match from {
            _ if read == 0 => {}
            Peer::Client => self.guard.note(StreamEvent::Sent, cx.now),
            Peer::Server => self.guard.note(StreamEvent::Received, Instant::now()),
        }
        passed.map_err(|error| match error {
            FlowError::Source(cause) => Failure { peer: from, cause },
            FlowError::Sink(cause) => Failure { peer: from.other(), cause },
        })
    }

    /// Passes on the end of the output of `from`.
    fn pass_end(&mut self, from: Peer, now: Instant) {
        let event = match from {
            Peer::Client => StreamEvent::ClientEnded,
            Peer::Server => StreamEvent::ServerEnded,
        };
        self.guard.note(event, now);
        let sink = from.other();
        // If the other direction has ended too, closing a plain socket does the same with one system call less.
        if !(self.flows[sink].has_ended && self.ends[sink].is_plain()) {
            self.ends[sink].end_output();
        }
    }

    fn pass_both(&mut self, cx: &mut Context<'_>) -> Result<Next, Failure> {
        for peer in Peer::BOTH {
            self.ends[peer].check().map_err(|error| Failure { peer, cause: error.kind() })?;
            self.ends[peer].flush().map_err(|cause| Failure { peer, cause })?;
        }
        let mut has_more = false;
        for from in Peer::BOTH {
            if !self.flows[from].has_ended {
                match self.pass(from, cx)? {
                    Stop::Blocked => {}
                    Stop::TurnIsOver => has_more = true,
                    Stop::Ended if from == Peer::Server && self.outlasts_server(cx.now) => {}
                    Stop::Ended => self.pass_end(from, cx.now),
                }
            }
        }
        if Peer::BOTH.iter().all(|&peer| self.flows[peer].has_ended && self.ends[peer].is_flushed())
        {
            let first = self.history.first_to_close.unwrap_or(Peer::Client);
            return Ok(self.end_in_order(Ending::Closed(as_logged(first))));
        }
        let (insertion_at, closes_at) = self.deadlines_of_machine(cx.now);
        if closes_at.is_some_and(|at| at <= cx.now) && !self.has_unsent() {
            return Ok(self.close_after_goodbye(cx));
        }
        // The bytes of one direction can make an insertion due in the other.
        has_more |= insertion_at.is_some_and(|at| at <= cx.now);
        let all_read = PerPeer {
            client: !self.flows.client.has_output(),
            server: !self.flows.server.has_output(),
        };
        let trigger = self.guard.keepalive_trigger();
        let keepalive_at = self.keepalive.update(&self.ends, all_read, trigger, cx.now);
        let alarms = [keepalive_at, insertion_at, closes_at.filter(|at| *at > cx.now)];
        Ok(if has_more { Next::Again } else { Next::Wait(alarms.into_iter().flatten().min()) })
    }

    fn has_unsent(&self) -> bool {
        self.flows.both().into_iter().any(Flow::has_output)
            || self.ends.both().into_iter().any(End::has_unsent)
    }

    /// Ends the stream of a client that has had its last goodbye and has not hung up.
    fn close_after_goodbye(&mut self, cx: &mut Context<'_>) -> Next {
        self.ends.both_mut().into_iter().for_each(End::end_output);
        self.ends.client.unwatch(cx.registry);
        if let Ok(lingering) = Lingering::new(&self.ends.client.socket, cx.now) {
            cx.start(Box::new(lingering));
        }
        self.end_in_order(Ending::Moved)
    }

    /// When the machine has output for a flow that could take it, and when it wants the stream closed.
    fn deadlines_of_machine(&mut self, now: Instant) -> (Option<Instant>, Option<Instant>) {
        self.guard.with_machine(now, |machine| {
            let Some(machine) = machine else { return (None, None) };
            let waiting = Peer::BOTH.into_iter().filter(|&peer| self.flows[peer].awaits_source());
            let due = waiting.filter_map(|source| machine.output_due_at(source));
            (due.min(), machine.closes_at())
        })
    }

    fn fail(&mut self, failure: Failure, now: Instant) -> Next {
        let Failure { peer, cause } = failure;
        // A keepalive has found that a peer closed its socket when it ended its output. Nothing has been lost either
        // way, and a reset would discard what the other peer has yet to read.
        let has_closed = cause == ErrorKind::BrokenPipe
            && self.flows[peer].has_ended
            && self.keepalive.may_have_probed(now - self.history.active_at);
        if has_closed && !self.was_written_to_after_end && self.ends[peer.other()].is_flushed() {
            return self.end_in_order(Ending::Closed(as_logged(peer)));
        }
        let is_server_dead = peer == Peer::Server && self.guard.failed(cause);
        if peer == Peer::Server && self.outlasts_server(now) {
            return Next::Again;
        }
        self.ending = Some(match is_server_dead {
            true => Ending::ServerDead,
            false => self.history.ending_of_failure(peer, cause),
        });
        self.failure = Some((failure, now + LINGER));
        Next::Again
    }

    /// Passes on what a peer sent before it failed, which can still be read.
    fn pass_last_bytes(&mut self, failure: Failure, until: Instant, cx: &mut Context<'_>) -> Next {
        let Failure { peer, cause } = failure;
        let flushed = self.ends[peer.other()].flush();
        let passed = self.pass(peer, cx);
        let survivor = &mut self.ends[peer.other()];
        match passed {
            _ if cx.now >= until || flushed.is_err() => Next::Done,
            Err(next_failure) if next_failure.peer != peer => Next::Done,
            Ok(Stop::TurnIsOver) => Next::Again,
            Ok(Stop::Blocked) => Next::Wait(Some(until)),
            // A reset would discard the bytes that the survivor's socket has yet to send.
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
    fn note(&mut self, peer: Peer, event: &Event) {
        self.ends[peer].note(event);
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Next {
        if !mem::replace(&mut self.has_waker, true) {
            self.guard.watch(|| cx.waker());
        }
        if let Some(ending) = self.guard.cause_to_reset()
            && !(ending == Ending::ServerDead && self.outlasts_server(cx.now))
        {
            return self.end(ending);
        }
        if self.ends.both().into_iter().any(End::is_revoked) {
            return self.end(Ending::Revoked);
        }
        let next = match self.failure {
            Some((failure, until)) => self.pass_last_bytes(failure, until, cx),
            None => self.pass_both(cx).unwrap_or_else(|failure| self.fail(failure, cx.now)),
        };
        if next == Next::Done {
            self.guard.before_close(|| self.ends.server.watch_for_reset(cx.registry));
            next
        } else if Peer::BOTH.into_iter().all(|peer| self.ends[peer].watch(peer, cx).is_ok()) {
            next
        } else {
            self.end(Ending::InternalError)
        }
    }

    fn describe(&self) -> Option<LiveConnection> {
        Some(LiveConnection::new(
            &self.connection(),
            self.history.active_at,
            self.guard.activity(),
            self.guard.pin(),
        ))
    }

    fn set_ending(&mut self, ending: Ending) {
        self.end(ending);
    }

    /// The keys of TLS stay in this process. A stream that is failing, or that cannot be saved, ends within moments.
    fn as_transferable(&mut self) -> Option<&mut dyn Transferable> {
        let is_plain = self.ends.both().into_iter().all(End::is_plain);
        (is_plain && self.failure.is_none() && self.guard.can_be_saved()).then_some(self)
    }
}

impl<T: Guard> Drop for Relay<T> {
    fn drop(&mut self) {
        let ending = self.ending.or_else(|| self.guard.cause_to_reset());
        // All that the server has sent is in the client's socket. Unless that is reset, the kernel goes on delivering
        // it.
        self.ends.client.ends_in_order |= matches!(ending, None | Some(Ending::DrainTimeout))
            && self.flows.server.has_ended
            && self.ends.client.is_flushed()
            && !self.was_written_to_after_end;
        if self.is_released || !access::is_enabled() {
            return;
        }
        let ending = match ending {
            // A WebSocket's server hangs up first, once it has had the client's answer to the goodbye.
            Some(Ending::Closed(_) | Ending::Reset(access::Peer::Client))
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
