//! Putting a forwarder's streams on the relay, both those that it admits and those that it adopts from a predecessor.

use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;
use zklb_balance::StreamEvent;
use zklb_log::access::{Arrival, Ending, Volume};
use zklb_net::sys::{TcpStream, Transport};
use zklb_net::{KeepaliveTrigger, SharedKeepaliveTrigger};
use zklb_protocols::{Activity, Machine, Peer};
use zklb_registry::Address;
use zklb_server::extension::{AdmittedStream, ServerHandle, StreamGuard, StreamStatus};
use zklb_wire::Origin;

use crate::proxy_header;
use crate::relay::end::End;
use crate::relay::event_loop::Job;
use crate::relay::history::History;
use crate::relay::jobs::Jobs;
use crate::relay::saved::SavedStream;
use crate::relay::settings::Relaying;
use crate::relay::{Guard, Relay};

#[derive(Clone)]
pub(crate) struct Streams {
    pub(crate) jobs: Jobs,
    relaying: Relaying,
    proxy_protocol: bool,
    program: Arc<Program>,
}

struct Program {
    address: Address,
    keepalive_trigger: SharedKeepaliveTrigger,
}

impl Streams {
    pub(super) fn new(
        jobs: Jobs,
        address: Address,
        relaying: Relaying,
        proxy_protocol: bool,
    ) -> Self {
        let program =
            Program { address, keepalive_trigger: SharedKeepaliveTrigger::default() }.into();
        Self { jobs, relaying, proxy_protocol, program }
    }

    pub(super) fn set_keepalive_trigger(&self, keepalive_trigger: KeepaliveTrigger) {
        if self.program.keepalive_trigger.set(keepalive_trigger) {
            self.jobs.review();
        }
    }

    /// The bytes that go to the program ahead of a connection's own.
    pub(super) fn preamble(&self, origin: Option<Origin>) -> Bytes {
        if self.proxy_protocol { proxy_header::encode(origin) } else { Bytes::new() }
    }

    /// Joins a stream to its connection to the program.
    pub(super) fn relay(&self, stream: AdmittedStream, program: TcpStream) {
        let AdmittedStream { mut guard, transport, origin, accepted_at, early_bytes, .. } = stream;
        // The follower must see the early bytes too. It changes nothing before the server has spoken, so all pass.
        guard.with_follower(accepted_at, |follower| {
            follower
                .map(|it| it.pass(Peer::Client, &early_bytes, accepted_at, |bytes, _| bytes.len()))
        });
        let client = End::from_tokio(transport);
        let program = End::from_tokio(Transport::Plain(program));
        if let (Ok(client), Ok(program)) = (client, program) {
            let first_bytes = [&self.preamble(Some(origin))[..], &early_bytes].concat().into();
            let history = History::new(Arrival { client: origin.source, at: accepted_at });
            let mut relay = Relay::new(
                (client, first_bytes),
                (program, Bytes::new()),
                history,
                self.relaying,
                self.guard(guard),
            );
            relay.count_bytes(Volume::incoming(early_bytes.len()), accepted_at);
            self.jobs.start(relay);
        }
    }

    pub(crate) fn adopt(
        &self,
        server: &ServerHandle,
        sockets: [OwnedFd; 2],
        mut saved: SavedStream,
    ) -> Box<dyn Job> {
        let mut guard = server.adopt(StreamStatus {
            is_bound: saved.bound,
            prefers_zone: saved.at_home,
            is_asked: saved.asked,
            follower: saved.follower.take().map(|follower| *follower),
        });
        if saved.from_server.ended {
            guard.note_server_ended();
        }
        Box::new(Relay::restore(sockets, saved, self.relaying, self.guard(guard)))
    }

    fn guard(&self, stream: StreamGuard) -> ForwarderGuard {
        ForwarderGuard { stream, program: self.program.clone() }
    }
}

struct ForwarderGuard {
    stream: StreamGuard,
    program: Arc<Program>,
}

impl Guard for ForwarderGuard {
    fn cause_to_reset(&self) -> Option<Ending> {
        self.stream.cause_to_reset()
    }

    fn watch(&self, waker: impl FnOnce() -> Waker) {
        self.stream.watch(&waker());
    }

    fn route(&self) -> (&str, &dyn Display) {
        (self.stream.service(), &self.program.address)
    }

    fn count_bytes(&self, volume: Volume) {
        self.stream.count_bytes(volume);
    }

    fn is_leaving(&self) -> bool {
        self.stream.has_been_told()
    }

    fn keepalive_trigger(&self) -> KeepaliveTrigger {
        self.program.keepalive_trigger.get()
    }

    fn note(&mut self, event: StreamEvent, at: Instant) {
        self.stream.note_activity(at);
        match event {
            StreamEvent::ServerEnded => self.stream.note_server_ended(),
            StreamEvent::Sent => self.stream.note_client_sent(),
            _ => {}
        }
    }

    fn with_machine<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(Option<&mut dyn Machine>) -> T,
    ) -> T {
        self.stream.with_follower(now, |follower| work(follower.map(|it| it as _)))
    }

    fn activity(&self) -> Option<&Activity> {
        Some(self.stream.activity())
    }

    fn can_be_saved(&self) -> bool {
        self.stream.can_be_saved()
    }

    fn save(&self) -> SavedStream {
        let StreamStatus { is_bound, prefers_zone, is_asked, follower } =
            self.stream.status().unwrap_or_default();
        SavedStream {
            bound: is_bound,
            at_home: prefers_zone,
            asked: is_asked,
            follower: follower.map(Box::new),
            ..SavedStream::default()
        }
    }
}
