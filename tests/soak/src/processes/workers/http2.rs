//! An HTTP/2 client and an echo program that check every byte which they read.
//!
//! They speak only the frames that a sidecar looks at, so any other byte is an error. A call is a HEADERS and a DATA
//! frame, whose payload ends in a checksum, and its answer is that DATA frame again. Each DATA frame is written in two
//! parts with a pause between them, so that upgrades, reloads and GOAWAYs often find a stream within a frame.

use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64;

use super::{Spec, end_of_input};
use crate::history::{Event, Outcome, Recorder, RequestId};

const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const HIGHEST_STREAM: u32 = u32::MAX >> 1;
/// `user-agent: grpc-go/1` in HPACK. The sidecars move such a client for balance even while it has a call open.
const USER_AGENT: &[u8] = b"\x0f\x2b\x09grpc-go/1";

/// Most payloads are small. The large ones make a relay splice.
const SMALL_PAYLOAD: usize = 2 * 1024;
const LARGE_PAYLOAD: usize = 128 * 1024;
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
/// No fault of the soak holds these streams up for long, so a call that takes this long has lost bytes.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug)]
enum Failure {
    Io(io::Error),
    /// What was read in place of the bytes that the peer had sent.
    Corrupted(String),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

#[derive(PartialEq, Eq)]
struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frame {
    fn settings() -> Self {
        Self { kind: SETTINGS, flags: 0, stream: 0, payload: Vec::new() }
    }

    fn headers(stream: u32) -> Self {
        Self { kind: HEADERS, flags: END_HEADERS, stream, payload: USER_AGENT.into() }
    }

    fn goaway(last_stream: u32) -> Self {
        let payload = [last_stream.to_be_bytes(), [0; 4]].concat();
        Self { kind: GOAWAY, flags: 0, stream: 0, payload }
    }

    /// The payload is a line with `request`, then filler, then the checksum of both.
    fn data(stream: u32, request: RequestId) -> io::Result<Self> {
        let most = if fastrand::u8(..16) == 0 { LARGE_PAYLOAD } else { SMALL_PAYLOAD };
        let mut filler = vec![0; fastrand::usize(..most)];
        if fastrand::bool() {
            fastrand::fill(&mut filler);
        } else {
            // A sidecar that has lost its place among the frames would take these for real ones.
            let lookalike = Self::goaway(HIGHEST_STREAM).encode();
            filler = lookalike.repeat(filler.len() / lookalike.len());
        }
        let mut payload = [&serde_json::to_vec(&request)?[..], b"\n", &filler].concat();
        payload.extend(xxh3_64(&payload).to_be_bytes());
        Ok(Self { kind: DATA, flags: END_STREAM, stream, payload })
    }

    /// The request that this frame carries, if it is an intact DATA frame of `stream`.
    fn request(&self, stream: u32) -> Option<RequestId> {
        let (content, checksum) = self.payload.split_last_chunk()?;
        let is_intact = (self.kind, self.flags, self.stream) == (DATA, END_STREAM, stream)
            && xxh3_64(content) == u64::from_be_bytes(*checksum);
        let line = content.split(|byte| *byte == b'\n').next().filter(|_| is_intact)?;
        serde_json::from_slice(line).ok()
    }

    fn encode(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [&length[1..], &[self.kind, self.flags], &self.stream.to_be_bytes(), &self.payload].concat()
    }

    async fn read(socket: &mut TcpStream) -> Result<Self, Failure> {
        let mut header = [0; 9];
        socket.read_exact(&mut header).await?;
        let [high, middle, low, kind, flags, stream @ ..] = header;
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if length > 2 * LARGE_PAYLOAD {
            return Err(Failure::Corrupted(format!("the header {header:?}")));
        }
        let mut payload = vec![0; length];
        socket.read_exact(&mut payload).await?;
        Ok(Self { kind, flags, stream: u32::from_be_bytes(stream), payload })
    }

    /// Reads the next frame, which must equal this one.
    async fn expect(&self, socket: &mut TcpStream) -> Result<(), Failure> {
        let frame = Self::read(socket).await?;
        if frame == *self { Ok(()) } else { Err(frame.unexpected()) }
    }

    async fn write_in_two_parts(&self, socket: &mut TcpStream) -> io::Result<()> {
        let bytes = self.encode();
        let (first, second) = bytes.split_at(fastrand::usize(..bytes.len()));
        socket.write_all(first).await?;
        pause().await;
        socket.write_all(second).await
    }

    fn unexpected(&self) -> Failure {
        let Self { kind, flags, stream, payload } = self;
        let length = payload.len();
        Failure::Corrupted(format!(
            "a wrong frame: type {kind}, flags {flags}, stream {stream}, {length} bytes"
        ))
    }
}

async fn pause() {
    sleep(LONGEST_PAUSE.mul_f64(fastrand::f64())).await;
}

/// Runs the program.
pub(super) async fn serve(spec: &Spec, history: &Recorder) -> anyhow::Result<()> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, spec.address_of(spec.member)?.port)).await?;
    let mut connections = JoinSet::new();
    let mut end = std::pin::pin!(end_of_input());
    loop {
        tokio::select! {
            () = &mut end => return Ok(()),
            accepted = port.accept() => drop(connections.spawn(echo(accepted?.0, history.clone()))),
            // A connection that breaks is recorded by its client.
            Some(ended) = connections.join_next() => if let Err(Failure::Corrupted(what)) = ended? {
                history.record(Event::Corrupted(what))?;
            },
        }
    }
}

async fn echo(mut socket: TcpStream, history: Recorder) -> Result<(), Failure> {
    socket.set_nodelay(true)?;
    let mut preface = [0; PREFACE.len()];
    socket.read_exact(&mut preface).await?;
    if preface != *PREFACE {
        return Err(Failure::Corrupted(format!("the preface {}", preface.escape_ascii())));
    }
    Frame::settings().expect(&mut socket).await?;
    socket.write_all(&Frame::settings().encode()).await?;
    for stream in (1..).step_by(2) {
        Frame::headers(stream).expect(&mut socket).await?;
        let data = Frame::read(&mut socket).await?;
        let request = data.request(stream).ok_or_else(|| data.unexpected())?;
        history.record(Event::Ran { request, term: None })?;
        data.write_in_two_parts(&mut socket).await?;
    }
    Ok(())
}

/// Runs the client, which keeps half of its streams open to each listener.
pub(super) async fn call(spec: &Spec, history: &Recorder) -> anyhow::Result<()> {
    let is_over = &AtomicBool::new(false);
    let keep_connected = async |port: u16| {
        while !is_over.load(Ordering::Relaxed) {
            let event = match call_until_moved(port, history, is_over).await {
                Ok(None) => break,
                Ok(Some(stream)) => Event::StreamMoved { stream },
                Err(Failure::Io(error)) => Event::StreamBroke(format!("port {port}: {error}")),
                Err(Failure::Corrupted(what)) => Event::Corrupted(what),
            };
            history.record(event)?;
            pause().await;
        }
        anyhow::Ok(())
    };
    let ports = spec.http2_listeners.into_iter().cycle().take(spec.member.0.sessions());
    let end = async {
        end_of_input().await;
        is_over.store(true, Ordering::Relaxed);
        Ok(())
    };
    tokio::try_join!(try_join_all(ports.map(keep_connected)), end)?;
    Ok(())
}

/// Makes calls on one connection until a GOAWAY comes, and then returns the connection's id in the history.
async fn call_until_moved(
    port: u16,
    history: &Recorder,
    is_over: &AtomicBool,
) -> Result<Option<u64>, Failure> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    socket.set_nodelay(true)?;
    socket.write_all(&[&PREFACE[..], &Frame::settings().encode()].concat()).await?;
    in_time(Frame::settings().expect(&mut socket)).await?;

    let id = fastrand::u64(..1 << 48);
    for stream in (1..).step_by(2).take_while(|_| !is_over.load(Ordering::Relaxed)) {
        let request = RequestId(id, stream.into());
        history.record(Event::Sent { request, idempotent: false })?;
        let reply = in_time(exchange(&mut socket, Frame::data(stream, request)?)).await;
        let outcome = match &reply {
            Ok(Reply::Echo | Reply::EchoAfterGoaway) => Outcome::Answered,
            Ok(Reply::Refused) => Outcome::DidNotRun("it crossed the last GOAWAY".into()),
            Err(failure) => Outcome::MayHaveRun(format!("{failure:?}")),
        };
        history.record(Event::Ended { request, outcome })?;
        if reply? != Reply::Echo {
            return Ok(Some(id));
        }
        pause().await;
    }
    Ok(None)
}

/// The ways in which a call can end on a sound stream.
#[derive(PartialEq, Eq)]
enum Reply {
    Echo,
    EchoAfterGoaway,
    /// A last GOAWAY has named an earlier call as the last one that runs.
    Refused,
}

async fn exchange(socket: &mut TcpStream, data: Frame) -> Result<Reply, Failure> {
    socket.write_all(&Frame::headers(data.stream).encode()).await?;
    data.write_in_two_parts(socket).await?;
    let mut reply = Reply::Echo;
    loop {
        match Frame::read(socket).await? {
            frame if frame == data => return Ok(reply),
            frame if frame == Frame::goaway(HIGHEST_STREAM) => reply = Reply::EchoAfterGoaway,
            frame if frame == Frame::goaway(data.stream.saturating_sub(2)) => {
                return Ok(Reply::Refused);
            }
            frame => return Err(frame.unexpected()),
        }
    }
}

async fn in_time<T>(step: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    timeout(CALL_TIMEOUT, step).await.map_err(io::Error::from)?
}
