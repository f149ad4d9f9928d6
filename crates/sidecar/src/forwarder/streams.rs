//! Putting a forwarder's streams on the relay, be they its own or a predecessor's.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;
use zklb_balance::StreamEvent;
use zklb_server::{Forwarded, Handover, Stream, StreamGuard, StreamStatus};
use zklb_wire::{Follower, Origin};
use zklb_zk::net::{Doubt, SharedDoubt};
use zklb_zk::sys::Transport;

use crate::proxy_header;
use crate::relay::end::End;
use crate::relay::event_loop::Job;
use crate::relay::jobs::Jobs;
use crate::relay::saved::SavedStream;
use crate::relay::settings::Relaying;
use crate::relay::{Guard, Relay};

#[derive(Clone)]
pub(crate) struct Streams {
    pub(crate) jobs: Jobs,
    relaying: Relaying,
    proxy_protocol: bool,
    /// About the program.
    doubt: Arc<SharedDoubt>,
}

impl Streams {
    pub(super) fn new(jobs: Jobs, relaying: Relaying, proxy_protocol: bool) -> Self {
        Self { jobs, relaying, proxy_protocol, doubt: Arc::default() }
    }

    pub(super) fn set_doubt(&self, doubt: Doubt) {
        if self.doubt.set(doubt) {
            self.jobs.review();
        }
    }

    /// What goes to the program ahead of a connection's own bytes.
    pub(super) fn preamble(&self, origin: Option<Origin>) -> Bytes {
        if self.proxy_protocol { proxy_header::encode(origin) } else { Bytes::new() }
    }

    /// Joins a stream to its connection to the program.
    pub(super) fn relay(&self, stream: Stream) {
        let Some((mut guard, client, forwarded)) = stream.into_parts() else { return };
        let Forwarded { origin, early, program } = *forwarded;
        guard.with_follower(Instant::now(), |follower| follower.map(|it| it.follow_client(&early)));
        if let [Ok(client), Ok(program)] = [client, Transport::Plain(program)].map(End::from_tokio)
        {
            let first = [self.preamble(Some(origin)), early].concat().into();
            let ends = [(client, first), (program, Bytes::new())];
            self.jobs.start(Relay::new(ends, self.relaying, self.guard(guard)));
        }
    }

    pub(crate) fn adopt(
        &self,
        server: &Handover,
        sockets: [OwnedFd; 2],
        mut saved: SavedStream,
    ) -> Box<dyn Job> {
        let guard = server.adopt(StreamStatus {
            is_bound: saved.bound,
            is_at_home: saved.at_home,
            is_asked: saved.asked,
            follower: saved.follower.take().map(|follower| *follower),
        });
        Box::new(Relay::restore(sockets, saved, self.relaying, self.guard(guard)))
    }

    fn guard(&self, stream: StreamGuard) -> ForwarderGuard {
        stream.watch(&self.jobs.reviewer());
        ForwarderGuard { stream, doubt: self.doubt.clone() }
    }
}

struct ForwarderGuard {
    stream: StreamGuard,
    doubt: Arc<SharedDoubt>,
}

impl Guard for ForwarderGuard {
    fn holds(&self) -> bool {
        !self.stream.is_cut() && !self.stream.is_to_be_reset()
    }

    fn doubt(&self) -> Doubt {
        self.doubt.get()
    }

    fn note(&mut self, _: StreamEvent, at: Instant) {
        self.stream.note_activity(at);
    }

    fn with_follower<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(Option<&mut Follower>) -> T,
    ) -> T {
        self.stream.with_follower(now, work)
    }

    fn save(&self) -> SavedStream {
        let StreamStatus { is_bound, is_at_home, is_asked, follower } = self.stream.status();
        SavedStream {
            bound: is_bound,
            at_home: is_at_home,
            asked: is_asked,
            follower: follower.map(Box::new),
            ..SavedStream::default()
        }
    }
}
