//! The relay with a follower, on a made-up clock. Its sockets are local pairs, whose bytes arrive at once.

use std::fmt::Display;
use std::io::{Read, Write};
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use zklb_log::access::Arrival;
use zklb_protocols::{Follower, Machine, Peer, StreamProtocol, Urgency};
use zklb_testkit::conversations::{Driver, check_every_split};

use super::*;
use crate::relay::end::End;
use crate::relay::history::History;
use crate::relay::settings::Relaying;
use crate::relay::threads::RelayThreads;
use crate::relay::{Guard, Relay};

struct Followed {
    follower: Follower,
    is_draining: Arc<AtomicBool>,
}

impl Guard for Followed {
    fn cause_to_reset(&self) -> Option<Ending> {
        None
    }

    fn route(&self) -> (&str, &dyn Display) {
        ("", &"")
    }

    fn with_machine<T>(
        &mut self,
        now: Instant,
        work: impl FnOnce(Option<&mut dyn Machine>) -> T,
    ) -> T {
        let urgency = self.is_draining.load(Ordering::Relaxed).then_some(Urgency::Patient);
        self.follower.set_request(urgency, now);
        work(Some(&mut self.follower))
    }
}

struct Remote {
    socket: UnixStream,
    received: Vec<u8>,
    has_ended: bool,
}

/// The relay runs only after an event, a request or its own alarm, as on an event loop.
struct Bench {
    relay: Relay<Followed>,
    peers: [Remote; 2],
    is_draining: Arc<AtomicBool>,
    now: Instant,
    alarm: Option<Instant>,
    poll: Poll,
    inboxes: Arc<Inboxes>,
}

impl Bench {
    fn new(protocol: StreamProtocol, inboxes: Arc<Inboxes>) -> Self {
        let [(client, near), (server, far)] = [(); 2].map(|()| {
            let (socket, ours) = mio::net::UnixStream::pair().unwrap();
            let ours = mio::net::TcpStream::from(OwnedFd::from(ours));
            let remote = Remote { socket: socket.into(), received: Vec::new(), has_ended: false };
            (remote, (End::new(ours), Bytes::new()))
        });
        let now = Instant::now();
        let is_draining = Arc::<AtomicBool>::default();
        let guard = Followed {
            follower: Follower::new(protocol, now).unwrap(),
            is_draining: is_draining.clone(),
        };
        let history = History::new(Arrival::now(([127, 0, 0, 1], 1).into()));
        let settings = Relaying { threads: NonZeroUsize::MIN, keepalive: None };
        let relay = Relay::new(near, far, history, settings, guard);
        let poll = Poll::new().unwrap();
        let peers = [client, server];
        let mut bench = Self { relay, peers, is_draining, now, alarm: None, poll, inboxes };
        bench.run(true);
        bench
    }

    fn run(&mut self, mut is_due: bool) {
        let mut events = Events::with_capacity(2);
        loop {
            self.poll.poll(&mut events, Some(Duration::ZERO)).unwrap();
            events.iter().for_each(|event| self.relay.note(Peer::BOTH[event.token().0], event));
            if !is_due && events.is_empty() {
                break;
            }
            let mut cx = Context {
                now: self.now,
                buffer: &mut [0; 256],
                registry: self.poll.registry(),
                key: 0,
                owner: Owner(0),
                event_loop: 0,
                inboxes: &self.inboxes,
                started: &mut Vec::new(),
            };
            let next = self.relay.advance(&mut cx);
            assert!(next != Next::Done, "neither peer has hung up");
            is_due = next == Next::Again;
            if let Next::Wait(alarm) = next {
                self.alarm = alarm;
            }
        }
        for Remote { socket, received, has_ended } in &mut self.peers {
            *has_ended = socket.read_to_end(received).is_ok();
        }
    }
}

impl Driver for Bench {
    fn send(&mut self, from: Peer, bytes: &[u8]) {
        self.peers[from as usize].socket.write_all(bytes).unwrap();
        self.run(false);
    }

    fn drain(&mut self) {
        self.is_draining.store(true, Ordering::Relaxed);
        self.run(true);
    }

    async fn wait(&mut self, time: Duration) {
        self.now += time;
        self.run(self.alarm.is_some_and(|at| at <= self.now));
    }

    fn received(&self, peer: Peer) -> (&[u8], bool) {
        let remote = &self.peers[peer as usize];
        (&remote.received, remote.has_ended)
    }
}

async fn check(protocol: StreamProtocol) {
    let threads = RelayThreads::start(NonZeroUsize::MIN).unwrap();
    check_every_split(protocol, || Bench::new(protocol, threads.inboxes.clone())).await;
}

#[tokio::test]
async fn http2_arrives_whole_however_it_is_split_and_whenever_the_drain_comes() {
    check(StreamProtocol::Http2).await;
}

#[tokio::test]
async fn websocket_arrives_whole_however_it_is_split_and_whenever_the_drain_comes() {
    check(StreamProtocol::WebSocket).await;
}

#[tokio::test]
async fn mqtt_arrives_whole_however_it_is_split_and_whenever_the_drain_comes() {
    check(StreamProtocol::Mqtt).await;
}
