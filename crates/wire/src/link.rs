//! Frames over a stream, with batched writes and heartbeats.
//!
//! Unlike tokio's `Framed`, a link holds no buffer while it is idle, so that an idle session is small. Input passes
//! through a buffer on the stack into an allocation of its own size, which the frames in it then share.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, Sleep, sleep_until};
use tokio_util::io::poll_read_buf;

use crate::codec::{FrameError, missing};
use crate::frame::Frame;
use crate::heartbeat::{Action, Activity, Heartbeat, Role};
use crate::outbound::Outbound;

const READ_CHUNK: usize = 16 * 1024;
/// The most reads between two calls of [`Link::drive`]. Without a limit, a flood of input would use up the task's
/// tokio budget before it could write.
const READS_PER_TURN: u8 = 16;
/// The link is congested while this many bytes wait to be written.
const HIGH_WATER: usize = 64 * 1024;
/// An unfinished frame is a sign of life only for each this many bytes, so that a trickle cannot keep a link open.
const MIN_PROGRESS: usize = 1024;

/// Why a link is over.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// The peer hung up.
    #[error("connection closed")]
    Closed,
    /// The peer has missed three heartbeats.
    #[error("silent for {0:.1?}")]
    Silent(Duration),
    /// The peer has stopped reading.
    #[error("read nothing for {0:.1?}")]
    Stalled(Duration),
    /// The peer sent something that is not a frame.
    #[error(transparent)]
    Frame(#[from] FrameError),
    /// The stream failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// One end of a connection.
///
/// A handshake uses [`send`](Self::send) and [`recv`](Self::recv). After [`open`](Self::open), the
/// owner ends each poll of its task with [`drive`](Self::drive), so that whatever it has
/// [`queue`](Self::queue)d meanwhile leaves in one write.
#[derive(Debug)]
pub struct Link<S> {
    stream: S,
    max_payload: usize,
    inbound: BytesMut,
    outbound: Outbound,
    written: u64,
    read: u64,
    /// A frame over this size is read to its end only after [`Self::resume_frame`].
    pause_over: usize,
    resumed: bool,
    /// Set while the stream may hold bytes back, as TLS does when its socket is full.
    unflushed: bool,
    /// The reads since the last [`Self::drive`].
    reads: u8,
    /// Bytes read since the last sign of life. A whole frame counts as enough.
    progress: usize,
    heartbeat: Option<(Heartbeat, Pin<Box<Sleep>>)>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Link<S> {
    /// A link with no heartbeat, which reads frames of up to `max_payload` bytes.
    pub fn new(stream: S, max_payload: usize) -> Self {
        Self {
            stream,
            max_payload,
            inbound: BytesMut::new(),
            outbound: Outbound::default(),
            written: 0,
            read: 0,
            pause_over: usize::MAX,
            resumed: false,
            unflushed: false,
            reads: 0,
            progress: 0,
            heartbeat: None,
        }
    }

    /// Ends the handshake: starts the heartbeat and sets the session's limit on payloads.
    ///
    /// Links with the same `epoch` send their heartbeats in batches, so that both processes are woken once for many
    /// links. A wake-up costs more than a ping does.
    pub fn open(&mut self, role: Role, interval: Duration, max_payload: usize, epoch: Instant) {
        let heartbeat = Heartbeat::new(role, interval, Instant::now()).aligned_to(epoch);
        let timer = Box::pin(sleep_until(heartbeat.rounded_deadline()));
        self.heartbeat = Some((heartbeat, timer));
        self.max_payload = max_payload;
    }

    /// Adds a frame to the next write, and returns its end as a position in the stream.
    pub fn queue(&mut self, frame: Frame) -> u64 {
        self.outbound.push(frame);
        self.written + self.outbound.remaining() as u64
    }

    /// Adds `bytes` to the next write as they are. No frame can follow them.
    pub fn queue_bytes(&mut self, bytes: Bytes) {
        self.outbound.push_bytes(bytes);
    }

    /// How many bytes the stream has taken. A frame that ends after this position cannot have reached the peer.
    pub fn bytes_written(&self) -> u64 {
        self.written
    }

    /// How many bytes have been read from the stream.
    pub fn bytes_read(&self) -> u64 {
        self.read
    }

    /// How many bytes wait to be written.
    pub fn unwritten(&self) -> usize {
        self.outbound.remaining()
    }

    /// Makes reading pause after the first bytes of each frame over `size`, so that the owner can reserve memory for
    /// it.
    pub fn pause_frames_over(&mut self, size: usize) {
        self.pause_over = size;
    }

    /// The size of the frame at which reading has paused. No task is woken until it is [resumed](Self::resume_frame).
    pub fn paused_frame(&self) -> Option<usize> {
        Some(self.next_frame_size()).filter(|size| *size > self.pause_over && !self.resumed)
    }

    /// Lets the paused frame be read.
    pub fn resume_frame(&mut self) {
        self.resumed = true;
    }

    /// The whole size of a frame that has been resumed and has yet to end, or else zero.
    pub fn resumed_frame_size(&self) -> usize {
        if self.resumed { self.next_frame_size() } else { 0 }
    }

    /// Whether so much waits to be written that the owner should queue no more.
    pub fn is_congested(&self) -> bool {
        self.outbound.remaining() >= HIGH_WATER
    }

    /// Writes `frame`, after whatever was queued.
    pub async fn send(&mut self, frame: Frame) -> Result<(), LinkError> {
        self.queue(frame);
        self.flush().await
    }

    /// Writes whatever was queued.
    pub async fn flush(&mut self) -> Result<(), LinkError> {
        poll_fn(|cx| {
            self.drive(cx, false)?;
            if self.has_backlog() { Poll::Pending } else { Poll::Ready(Ok(())) }
        })
        .await
    }

    /// Waits for a frame, and meanwhile writes and keeps the heartbeat. Safe to cancel.
    pub async fn recv(&mut self) -> Result<Frame, LinkError> {
        poll_fn(|cx| {
            let frame = self.poll_recv(cx);
            if frame.is_pending() {
                self.drive(cx, true)?;
            }
            frame
        })
        .await
    }

    /// The stream.
    pub fn stream(&self) -> &S {
        &self.stream
    }

    /// The stream, and what has been read from it past the last frame.
    pub fn into_parts(self) -> (S, Bytes) {
        (self.stream, self.inbound.freeze())
    }

    /// Ends our half of the stream and discards input until the peer ends its own.
    ///
    /// Closing with input unread would reset the connection, and a reset can destroy our last
    /// frames before the peer has read them. The caller bounds the wait.
    pub async fn linger(mut self) -> io::Result<()> {
        self.stream.shutdown().await?;
        tokio::io::copy(&mut self.stream, &mut tokio::io::sink()).await.map(drop)
    }

    /// Reads the next frame that is not a heartbeat. Call [`Self::drive`] after this has returned `Pending`.
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Result<Frame, LinkError>> {
        loop {
            let Some(frame) = Frame::decode(&mut self.inbound, self.max_payload)? else {
                if self.paused_frame().is_some() {
                    return Poll::Pending;
                }
                match ready!(self.poll_fill(cx)) {
                    Ok(read @ 1..) => {
                        self.progress = self.progress.saturating_add(read);
                        self.read += read as u64;
                    }
                    // Frames have their lengths, so TLS may end without its closing alert.
                    Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                        return Poll::Ready(Err(error.into()));
                    }
                    _ => return Poll::Ready(Err(LinkError::Closed)),
                }
                continue;
            };
            self.progress = MIN_PROGRESS;
            self.resumed = false;
            if self.inbound.is_empty() {
                self.inbound = BytesMut::new();
            }
            match frame {
                Frame::Ping if self.heartbeat.is_some() => self.beat(Frame::Pong),
                Frame::Pong if self.heartbeat.is_some() => {}
                frame => return Poll::Ready(Ok(frame)),
            }
        }
    }

    /// Writes what it can and keeps the heartbeat. The task is woken when there is more to do.
    ///
    /// An owner that has stopped reading passes `listening: false`; the peer's silence then does
    /// not count against it.
    pub fn drive(&mut self, cx: &mut Context<'_>, listening: bool) -> Result<(), LinkError> {
        self.reads = 0;
        loop {
            let wrote = self.write(cx)?;
            let backlog = self.has_backlog();
            let Some((heartbeat, timer)) = &mut self.heartbeat else { return Ok(()) };
            let heard = self.progress >= MIN_PROGRESS;
            if heard {
                self.progress = 0;
            }
            let now = Instant::now();
            heartbeat.record(Activity { heard: heard || !listening, wrote, backlog }, now);

            // Activity only ever postpones the deadline, so a busy link saves resetting its timer and lets it fire
            // early. An idle link resets it, which saves the task a second wake-up for each heartbeat.
            if heartbeat.deadline() > timer.deadline() + heartbeat.interval / 2 {
                timer.as_mut().reset(heartbeat.rounded_deadline());
            }
            if timer.as_mut().poll(cx).is_pending() {
                return Ok(());
            }
            let action = heartbeat.check(now);
            timer.as_mut().reset(heartbeat.rounded_deadline());
            match (action, heartbeat.role) {
                (Action::Wait, _) => {}
                (Action::Beat, Role::Client) => self.beat(Frame::Ping),
                (Action::Beat, Role::Server) => self.beat(Frame::Pong),
                (Action::Silent(time), _) => return Err(LinkError::Silent(time)),
                (Action::Stalled(time), _) => return Err(LinkError::Stalled(time)),
            }
        }
    }

    /// Queues a heartbeat unless other frames are waiting. Any frame is a sign of life, so heartbeats need not pile up.
    fn beat(&mut self, beat: Frame) {
        if !self.has_backlog() {
            self.outbound.push(beat);
        }
    }

    /// The size of the frame that is being read, or zero if all of it has arrived.
    fn next_frame_size(&self) -> usize {
        match missing(&self.inbound) {
            0 => 0,
            missing => self.inbound.len().saturating_add(missing),
        }
    }

    fn has_backlog(&self) -> bool {
        self.unflushed || self.outbound.has_remaining()
    }

    fn write(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let before = self.written;
        while self.has_backlog() {
            let stream = Pin::new(&mut self.stream);
            if self.unflushed {
                let Poll::Ready(()) = stream.poll_flush(cx)? else { break };
            } else {
                match self.outbound.poll_write(stream, cx)? {
                    Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                    Poll::Ready(count) => self.written += count as u64,
                    Poll::Pending => break,
                }
            }
            self.unflushed = !self.unflushed;
        }
        Ok(self.written > before)
    }

    /// Small frames pass through the stack into an allocation of their own size, so a payload that
    /// the application keeps pins little else. The rest of a large one is read in place, into a
    /// buffer that grows with what has arrived.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.reads == READS_PER_TURN {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.reads += 1;
        let stream = Pin::new(&mut self.stream);
        let missing = missing(&self.inbound);
        if missing >= READ_CHUNK {
            self.inbound.reserve(READ_CHUNK);
            return poll_read_buf(stream, cx, &mut (&mut self.inbound).limit(missing));
        }
        let mut stack = [MaybeUninit::uninit(); READ_CHUNK];
        let mut chunk = ReadBuf::uninit(&mut stack);
        ready!(stream.poll_read(cx, &mut chunk))?;
        self.inbound.extend_from_slice(chunk.filled());
        Poll::Ready(Ok(chunk.filled().len()))
    }
}

#[cfg(test)]
mod tests;
