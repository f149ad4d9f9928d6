//! One direction of a stream. It holds memory only for bytes that its sink has not yet taken, which is one read's
//! worth.
//!
//! Small reads are copied through the event loop's one buffer. On Linux, bulk is spliced through a pipe from a small
//! pool, unless it must pass TLS. Where there is a machine, only the long payloads that it need not see are spliced.

use std::io::ErrorKind;
use std::mem;
use std::time::Instant;

use bytes::{Buf, Bytes};
use zklb_protocols::{Insertion, Machine, Peer};

use crate::relay::end::{End, unless_blocked};
use crate::relay::event_loop::Context;
use crate::relay::os::Pipe;
use crate::relay::saved::SavedFlow;

/// From this size up a splice costs less than two copies.
const BULK: usize = 16 * 1024;
/// From this size up a payload is spliced. A shorter one saves less than the separate read of its frame's head costs.
const LONG_PAYLOAD: usize = 256 * 1024;
/// What is read to learn how a frame begins, if it is likely to be long.
const HEAD: usize = 512;
/// After this many bytes, or 64 smaller reads, the thread's other streams have their turn.
const TURN: usize = 1 << 20;

/// Why a flow has stopped for now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stop {
    Blocked,
    TurnIsOver,
    /// The source has no more, and the sink has taken it all.
    Ended,
}

/// The socket that failed, and how.
#[derive(Clone, Copy)]
pub(crate) enum FlowError {
    Source(ErrorKind),
    Sink(ErrorKind),
}

/// What has been read and not yet written.
enum Backlog {
    Copied(Bytes),
    Spliced(Pipe),
}

/// The machine that a flow's bytes go through, if there is one, and the peer that they come from.
pub(crate) type Following<'a> = Option<(&'a mut dyn Machine, Peer)>;

/// Whether the machine keeps bytes of the source back. No more are read meanwhile, which bounds them.
fn holds(following: &Following<'_>) -> bool {
    following.as_ref().is_some_and(|(machine, source)| machine.holds(*source))
}

/// How many of the source's next bytes need not be seen.
fn opaque_length(following: &mut Following<'_>) -> usize {
    following.as_mut().map_or(usize::MAX, |(machine, source)| machine.opaque_length(*source))
}

pub(crate) struct Flow {
    backlog: Option<Backlog>,
    /// Whether the last read was large, so that the next one probably is. With a machine, it is the last frame.
    bulk: bool,
    /// Set while the sink's output is to end after the backlog, though the source goes on.
    ends_early: bool,
    /// The bytes read and written since these were last taken.
    pub(crate) read: usize,
    pub(crate) written: usize,
    pub(crate) has_ended: bool,
}

impl Flow {
    /// `first` goes ahead of what the source sends.
    pub(crate) fn new(first: Bytes) -> Self {
        Self {
            backlog: (!first.is_empty()).then_some(Backlog::Copied(first)),
            bulk: false,
            ends_early: false,
            read: 0,
            written: 0,
            has_ended: false,
        }
    }

    pub(crate) fn restore(SavedFlow { backlog, ends_early, ended, .. }: SavedFlow) -> Self {
        Self { ends_early, has_ended: ended, ..Self::new(backlog) }
    }

    /// Spliced bytes are copied out of their pipe, which no other process must share.
    pub(crate) fn save(&mut self) -> SavedFlow {
        let backlog = match self.backlog.take() {
            None => Bytes::new(),
            Some(Backlog::Copied(bytes)) => bytes,
            Some(Backlog::Spliced(mut pipe)) => pipe.read_all().into(),
        };
        self.backlog = (!backlog.is_empty()).then(|| Backlog::Copied(backlog.clone()));
        let ends_early = self.ends_early;
        let ended = self.has_ended;
        SavedFlow { backlog_length: backlog.len(), backlog, ends_early, ended }
    }

    pub(crate) fn awaits_source(&self) -> bool {
        !self.has_ended && !self.has_output()
    }

    /// Whether bytes or an end have yet to reach the sink.
    pub(crate) fn has_output(&self) -> bool {
        self.backlog.is_some() || self.ends_early
    }

    pub(crate) fn pass(
        &mut self,
        source: &mut End,
        sink: &mut End,
        mut following: Following<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Stop, FlowError> {
        let mut passed = 0;
        while !self.has_ended {
            self.write_backlog(sink).map_err(FlowError::Sink)?;
            if self.backlog.is_some() {
                return Ok(Stop::Blocked);
            }
            // Once a socket's output has ended, the kernel no longer tells whether all of it has been sent.
            if self.ends_early && sink.has_unsent() {
                return Ok(Stop::Blocked);
            }
            if mem::take(&mut self.ends_early) {
                sink.end_output();
            }
            if !source.readable || holds(&following) {
                self.send(&[], Some(sink), &mut following, cx.now)?;
                if self.has_output() {
                    continue;
                }
                if !source.readable || holds(&following) {
                    return Ok(Stop::Blocked);
                }
            }
            if passed >= TURN {
                return Ok(Stop::TurnIsOver);
            }
            let may_splice = !source.has_eof_or_urgent && source.is_plain() && sink.is_plain();
            let read = match &following {
                Some(_) if may_splice => self.read_frames(source, sink, &mut following, cx)?,
                _ => {
                    let read = match (may_splice && self.bulk).then(Pipe::borrow).flatten() {
                        Some(pipe) => self.splice(source, pipe, &mut following, cx.now)?,
                        None => self.copy(source, Some(sink), &mut following, cx.buffer, cx.now)?,
                    };
                    self.bulk = read.map_or(self.bulk, |read| read >= BULK);
                    read
                }
            };
            passed += read.map_or(0, |read| read.max(BULK));
        }
        Ok(Stop::Ended)
    }

    /// Splices a long payload, and copies anything else. Among long frames, each one's head goes through the pipe too,
    /// so that it needs no write of its own.
    fn read_frames(
        &mut self,
        source: &mut End,
        sink: &mut End,
        following: &mut Following<'_>,
        cx: &mut Context<'_>,
    ) -> Result<Option<usize>, FlowError> {
        let mut head = None;
        if self.bulk && opaque_length(following) == 0 {
            let length = HEAD.min(cx.buffer.len());
            head = self.copy(source, None, following, &mut cx.buffer[..length], cx.now)?;
            if head != Some(length) || self.ends_early {
                return Ok(head);
            }
            self.bulk = false;
        }
        self.bulk |= opaque_length(following) >= LONG_PAYLOAD;
        match self.bulk.then(Pipe::borrow).flatten() {
            Some(pipe) => Ok(self.splice(source, pipe, following, cx.now)?.or(head)),
            None if head.is_some() => Ok(head),
            None => self.copy(source, Some(sink), following, cx.buffer, cx.now),
        }
    }

    /// Reads opaque bytes into `pipe`, behind any backlog. A splice cannot tell an end of input from urgent data, so
    /// that is left to the next copy.
    fn splice(
        &mut self,
        source: &mut End,
        mut pipe: Pipe,
        following: &mut Following<'_>,
        now: Instant,
    ) -> Result<Option<usize>, FlowError> {
        if let Some(Backlog::Copied(head)) = &self.backlog
            && !pipe.begin_with(head)
        {
            return Ok(None);
        }
        let filled = pipe.fill(&source.socket, opaque_length(following));
        // A pipe that the head has left no room in says nothing about the socket.
        let mut is_readable = true;
        let read = unless_blocked(filled, &mut is_readable);
        source.readable = is_readable || self.backlog.is_some();
        self.backlog = (!pipe.is_empty()).then_some(Backlog::Spliced(pipe));
        let read = read.map_err(FlowError::Source)?;
        source.has_eof_or_urgent |= read == Some(0) && following.is_some();
        if let (Some(read), Some((machine, source))) = (read, following) {
            machine.skip(*source, read, now);
        }
        self.read += read.unwrap_or(0);
        Ok(read)
    }

    /// Reads into `buffer`. With no `sink` to write to at once, all of it becomes the backlog.
    fn copy(
        &mut self,
        source: &mut End,
        sink: Option<&mut End>,
        following: &mut Following<'_>,
        buffer: &mut [u8],
        now: Instant,
    ) -> Result<Option<usize>, FlowError> {
        let Some(read) = source.read(buffer).map_err(FlowError::Source)? else {
            return Ok(None);
        };
        self.read += read;
        // Nothing is said in the name of a client that has gone by itself.
        if read > 0 || matches!(following, Some((_, Peer::Server))) {
            self.send(&buffer[..read], sink, following, now)?;
        }
        if read == 0 {
            // A goodbye goes ahead of the end, which is then read again.
            self.has_ended = !self.has_output();
            source.readable = true;
        }
        Ok(Some(read))
    }

    /// Sends `bytes` on as the machine decides. What the sink does not take at once becomes the backlog.
    fn send(
        &mut self,
        bytes: &[u8],
        mut sink: Option<&mut End>,
        following: &mut Following<'_>,
        now: Instant,
    ) -> Result<(), FlowError> {
        let mut unsent = Insertion::default();
        let mut failure = None;
        let mut send = |passed: &[u8], insertion: Insertion| {
            let mut rest = passed;
            // Bytes and the goodbye after them leave in one write, so that a client cannot act on them before it has
            // it.
            if let Some(sink) = &mut sink
                && !passed.is_empty()
                && unsent.is_empty()
                && insertion.is_empty()
            {
                let written = sink.write(passed).inspect_err(|cause| failure = Some(*cause));
                self.written += written.unwrap_or(0);
                rest = &passed[written.unwrap_or(0)..];
            }
            unsent.bytes.extend_from_slice(rest);
            unsent.append(insertion);
        };
        match following {
            Some((machine, source)) => machine.pass_all(*source, bytes, now, &mut send),
            None => send(bytes, Insertion::default()),
        }
        if let Some(cause) = failure {
            return Err(FlowError::Sink(cause));
        }
        self.ends_early = unsent.ends_output;
        self.backlog = (!unsent.bytes.is_empty()).then(|| Backlog::Copied(unsent.bytes.into()));
        Ok(())
    }

    fn write_backlog(&mut self, sink: &mut End) -> Result<(), ErrorKind> {
        while let (Some(backlog), true) = (&mut self.backlog, sink.writable) {
            let (written, is_empty) = match backlog {
                Backlog::Copied(bytes) => {
                    let written = sink.write(bytes)?;
                    bytes.advance(written);
                    (written, bytes.is_empty())
                }
                Backlog::Spliced(pipe) => {
                    let written = unless_blocked(pipe.drain(&sink.socket), &mut sink.writable)?;
                    (written.unwrap_or(0), pipe.is_empty())
                }
            };
            self.written += written;
            if is_empty {
                self.backlog = None;
            }
        }
        Ok(())
    }
}
