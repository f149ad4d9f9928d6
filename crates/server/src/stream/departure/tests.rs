//! An acceptor's stream under an application that never flushes, on a transport that takes a few bytes at a time.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::Duration;

use tokio::io::{DuplexStream, duplex};
use tokio::task::coop::unconstrained;
use zklb_balance::Offer;
use zklb_protocols::StreamProtocol;
use zklb_registry::DrainOrder;
use zklb_testkit::conversations::{Driver, check_every_split};
use zklb_wire::Ask;

use super::*;
use crate::admission::handshake::Admission;
use crate::builder::Builder;
use crate::state::State;

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

#[derive(Default)]
struct Buffers {
    unwritten: Vec<u8>,
    received: Vec<u8>,
    has_ended: bool,
}

impl Buffers {
    /// Writes and reads by `io` until both have to wait.
    fn exchange(&mut self, io: &mut impl Io, cx: &mut Context<'_>) {
        while !self.unwritten.is_empty()
            && let Poll::Ready(written) = io.write(cx, &self.unwritten)
        {
            assert_ne!(*written.as_ref().unwrap(), 0);
            self.unwritten.drain(..written.unwrap());
        }
        let mut bytes = [0; 64];
        while !self.has_ended {
            let mut buffer = ReadBuf::new(&mut bytes);
            let Poll::Ready(read) = io.read(cx, &mut buffer) else { break };
            read.unwrap();
            self.received.extend(buffer.filled());
            self.has_ended = buffer.filled().is_empty();
        }
    }
}

trait Io {
    fn read(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>>;
    fn write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>>;
}

impl Io for DuplexStream {
    fn read(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(self).poll_read(cx, buffer)
    }

    fn write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(self).poll_write(cx, bytes)
    }
}

struct Accepted {
    driver: FollowerDriver,
    guard: StreamGuard,
    transport: DuplexStream,
}

impl Io for Accepted {
    fn read(&mut self, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.guard.wake_on_cut(Half::Read, cx.waker());
        self.driver.poll_read(&mut self.guard, &mut self.transport, cx, buffer)
    }

    fn write(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.guard.wake_on_cut(Half::Write, cx.waker());
        self.driver.poll_write(&mut self.guard, &mut self.transport, cx, bytes)
    }
}

/// The application runs only when it has something new to write or is woken, as a task would.
struct Fixture {
    state: Arc<State>,
    client: DuplexStream,
    accepted: Accepted,
    buffers: [Buffers; 2],
    woken: Arc<Woken>,
}

impl Fixture {
    fn new(protocol: StreamProtocol, capacity: usize) -> Self {
        let state = State::new(Builder::new().stream_protocol(protocol), None);
        let counted = state.admit(Ask::ANY_LOAD).unwrap().0;
        let guard =
            StreamGuard::new(Admission { counted, term: None, prefers_zone: false }, &state, false);
        let (client, transport) = duplex(capacity);
        let accepted = Accepted { driver: FollowerDriver::default(), guard, transport };
        Self { state, client, accepted, buffers: Default::default(), woken: Arc::default() }
    }

    fn run(&mut self) {
        let waker = Waker::from(self.woken.clone());
        let cx = &mut Context::from_waker(&waker);
        while self.woken.0.swap(false, Ordering::Relaxed) {
            self.buffers[Peer::Client as usize].exchange(&mut self.client, cx);
            self.buffers[Peer::Server as usize].exchange(&mut self.accepted, cx);
            if self.state.directives().borrow().is_draining() {
                self.state.table.round().for_each(|stream| _ = stream.offer(Offer::ANYWHERE));
            }
        }
    }
}

impl Driver for Fixture {
    fn send(&mut self, from: Peer, bytes: &[u8]) {
        self.buffers[from as usize].unwritten.extend(bytes);
        self.woken.wake_by_ref();
        self.run();
    }

    fn drain(&mut self) {
        self.state.update_directives(|directives| directives.drain = Some(DrainOrder::default()));
        self.state.table.round().for_each(|stream| _ = stream.offer(Offer::ANYWHERE));
        self.run();
    }

    async fn wait(&mut self, time: Duration) {
        tokio::time::sleep(time).await;
        self.run();
    }

    fn received(&self, peer: Peer) -> (&[u8], bool) {
        let buffers = &self.buffers[peer as usize];
        (&buffers.received, buffers.has_ended)
    }
}

async fn check(protocol: StreamProtocol) {
    let trials = Cell::new(0);
    let new_fixture = || {
        trials.set(trials.get() + 1);
        Fixture::new(protocol, [3, 20, 4096][trials.get() % 3])
    };
    unconstrained(check_every_split(protocol, new_fixture)).await;
}

#[tokio::test(start_paused = true)]
async fn http2_arrives_whole_however_it_is_split_and_whenever_the_drain_comes() {
    check(StreamProtocol::Http2).await;
}

#[tokio::test(start_paused = true)]
async fn websocket_arrives_whole_however_it_is_split_and_whenever_the_drain_comes() {
    check(StreamProtocol::WebSocket).await;
}

#[tokio::test(start_paused = true)]
async fn mqtt_arrives_whole_however_it_is_split_and_whenever_the_drain_comes() {
    check(StreamProtocol::Mqtt).await;
}
