//! What ties a listener's stream to its server.

use std::fmt::Display;
use std::io::ErrorKind;
use std::sync::Arc;
use std::task::Waker;
use std::time::Instant;

use zklb_balance::StreamEvent;
use zklb_client::relay::StreamGuard;
use zklb_log::access::{Ending, Volume};
use zklb_net::KeepaliveTrigger;
use zklb_net::sys::{Reservation, ResetWatch};
use zklb_protocols::{Activity, Follower, Machine, Peer};

use crate::listener::database::session::Session;
use crate::listener::pending::Shared;
use crate::relay::Guard;
use crate::relay::saved::SavedStream;

pub(crate) struct ListenerGuard {
    pub(crate) stream: StreamGuard,
    pub(crate) shared: Arc<Shared>,
    pub(crate) database: Option<Box<Session>>,
    _reservation: Reservation,
}

impl ListenerGuard {
    pub(crate) fn new(stream: StreamGuard, shared: Arc<Shared>, reservation: Reservation) -> Self {
        Self { stream, shared, database: None, _reservation: reservation }
    }

    /// Whether the follower wants another server put under the client now.
    pub(crate) fn is_switch_due(&mut self, now: Instant) -> bool {
        self.stream.with_follower(now, |follower| follower.is_some_and(|it| it.is_switch_due()))
    }

    /// Shows the follower `bytes` that were read from `source` during a forwarder's handshake. They are sent on as they
    /// are, so it is told of no request to leave meanwhile.
    pub(crate) fn show_follower(&mut self, source: Peer, bytes: &[u8]) {
        let now = Instant::now();
        self.stream.with_follower(now, |follower| {
            follower.map(|it| {
                it.set_request(None, now);
                it.pass(source, bytes, now, |bytes, _| bytes.len())
            })
        });
    }

    /// Has the stream count on another server, to which its follower goes along.
    pub(crate) fn switch_to(&mut self, mut stream: StreamGuard, greeting: &[u8]) {
        if let Some(follower) = self.stream.follower() {
            stream.follow(follower.clone(), false);
        }
        self.stream = stream;
        self.show_follower(Peer::Server, greeting);
    }
}

impl Guard for ListenerGuard {
    fn cause_to_reset(&self) -> Option<Ending> {
        self.stream.is_cut().then_some(Ending::ServerDead)
    }

    fn watch(&self, waker: impl FnOnce() -> Waker) {
        self.stream.watch(waker);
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

    fn with_machine<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(Option<&mut dyn Machine>) -> T,
    ) -> T {
        match &mut self.database {
            Some(session) => work(Some(&mut session.database)),
            None => self.stream.with_follower(now, |follower| work(follower.map(|it| it as _))),
        }
    }

    fn activity(&self) -> Option<&Activity> {
        self.stream.activity()
    }

    fn pin(&self) -> Option<String> {
        self.database.as_ref()?.database.pin().map(|pin| pin.to_string())
    }

    fn can_be_saved(&self) -> bool {
        self.stream.can_be_saved()
            && self.database.as_ref().is_none_or(|it| it.database.can_be_saved())
    }

    fn save(&self) -> SavedStream {
        let (server, plain) = self.stream.server();
        SavedStream {
            server: server.to_string(),
            plain,
            proves_server: self.stream.proves_server(),
            asked: self.is_leaving(),
            follower: self.stream.follower().and_then(Follower::save).map(Box::new),
            database: self.database.as_ref().map(|it| it.database.save().into()),
            ..SavedStream::default()
        }
    }
}
