//! What ties a listener's stream to its server.

use std::fmt::Display;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Instant;

use zklb_balance::StreamEvent;
use zklb_client::relay::StreamGuard;
use zklb_log::access::{Ending, Volume};
use zklb_net::KeepaliveTrigger;
use zklb_net::sys::{Reservation, ResetWatch};
use zklb_protocols::{Follower, Peer};

use crate::listener::pending::Shared;
use crate::relay::Guard;
use crate::relay::saved::SavedStream;

pub(crate) struct ListenerGuard {
    pub(crate) stream: StreamGuard,
    pub(crate) shared: Arc<Shared>,
    pub(crate) _reservation: Reservation,
}

impl ListenerGuard {
    /// Shows the follower the bytes that came with a forwarder's welcome. They are sent on as they are, so it is told
    /// of no request to leave meanwhile.
    pub(crate) fn follow_greeting(&mut self, greeting: &[u8]) {
        let now = Instant::now();
        self.with_follower(now, |follower| {
            follower.map(|it| {
                it.set_request(None, now);
                it.pass(Peer::Server, greeting, now, |bytes, _| bytes.len())
            })
        });
    }

    /// Has the stream count on another server, to which its follower goes along.
    pub(crate) fn switch_to(&mut self, mut stream: StreamGuard, greeting: &[u8]) {
        if let Some(follower) = self.stream.follower() {
            stream.follow(follower.clone(), false);
        }
        self.stream = stream;
        self.follow_greeting(greeting);
    }
}

impl Guard for ListenerGuard {
    fn cause_to_reset(&self) -> Option<Ending> {
        self.stream.is_cut().then_some(Ending::ServerDead)
    }

    fn route(&self) -> (&str, &dyn Display) {
        (self.stream.service(), self.stream.server().0)
    }

    fn count_bytes(&self, volume: Volume) {
        self.stream.count_bytes(volume);
    }

    fn is_leaving(&self) -> bool {
        self.stream.is_leaving()
    }

    fn keepalive_trigger(&self) -> KeepaliveTrigger {
        self.stream.keepalive_trigger()
    }

    fn note(&mut self, event: StreamEvent, at: Instant) {
        self.stream.note(event, at);
    }

    fn before_close(&mut self, watch: impl FnOnce() -> Option<ResetWatch>) {
        self.stream.before_close(watch);
    }

    fn failed(&mut self, cause: ErrorKind) -> bool {
        self.stream.failed(cause)
    }

    fn with_follower<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(Option<&mut Follower>) -> T,
    ) -> T {
        self.stream.with_follower(now, work)
    }

    fn can_be_saved(&self) -> bool {
        self.stream.can_be_saved()
    }

    fn save(&self) -> SavedStream {
        let (server, plain) = self.stream.server();
        SavedStream {
            server: server.to_string(),
            plain,
            proves_server: self.stream.proves_server(),
            asked: self.is_leaving(),
            follower: self.stream.follower().and_then(Follower::save).map(Box::new),
            ..SavedStream::default()
        }
    }
}
