//! One direction of a stream. It holds memory only for bytes that its sink has not yet taken.

use std::io::ErrorKind;

use bytes::{Buf, Bytes};

use crate::relay::end::{End, unless_blocked};
use crate::relay::os::Pipe;

/// From this size up a splice costs less than two copies.
const BULK: usize = 16 * 1024;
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

pub(crate) struct Flow {
    backlog: Option<Backlog>,
    /// Whether the last read was large, so that the next one probably is.
    bulk: bool,
    /// Set by every read of some bytes.
    pub(crate) has_read: bool,
    pub(crate) has_ended: bool,
}

impl Flow {
    /// `first` goes ahead of what the source sends.
    pub(crate) fn new(first: Bytes) -> Self {
        Self {
            backlog: (!first.is_empty()).then_some(Backlog::Copied(first)),
            bulk: false,
            has_read: false,
            has_ended: false,
        }
    }

    pub(crate) fn awaits_source(&self) -> bool {
        !self.has_ended && self.backlog.is_none()
    }

    pub(crate) fn pass(
        &mut self,
        source: &mut End,
        sink: &mut End,
        buffer: &mut [u8],
    ) -> Result<Stop, FlowError> {
        let mut passed = 0;
        while !self.has_ended {
            self.write_backlog(sink).map_err(FlowError::Sink)?;
            if self.backlog.is_some() || !source.readable {
                return Ok(Stop::Blocked);
            }
            if passed >= TURN {
                return Ok(Stop::TurnIsOver);
            }
            let may_splice = self.bulk && !source.has_marks && source.is_plain() && sink.is_plain();
            let read = match may_splice.then(Pipe::borrow).flatten() {
                Some(pipe) => self.splice(source, pipe).map_err(FlowError::Source)?,
                None => self.copy(source, sink, buffer)?,
            };
            if let Some(read) = read {
                self.bulk = read >= BULK;
                self.has_read |= read > 0;
                passed += read.max(BULK);
            }
        }
        Ok(Stop::Ended)
    }

    /// If it reads nothing, the copy that follows finds out why.
    fn splice(&mut self, source: &mut End, mut pipe: Pipe) -> Result<Option<usize>, ErrorKind> {
        let read = unless_blocked(pipe.fill(&source.socket), &mut source.readable)?;
        self.backlog = (!pipe.is_empty()).then_some(Backlog::Spliced(pipe));
        Ok(read)
    }

    fn copy(
        &mut self,
        source: &mut End,
        sink: &mut End,
        buffer: &mut [u8],
    ) -> Result<Option<usize>, FlowError> {
        let Some(read) = source.read(buffer).map_err(FlowError::Source)? else { return Ok(None) };
        self.has_ended = read == 0;
        if read > 0 {
            let rest = &buffer[sink.write(&buffer[..read]).map_err(FlowError::Sink)?..read];
            self.backlog =
                (!rest.is_empty()).then(|| Backlog::Copied(Bytes::copy_from_slice(rest)));
        }
        Ok(Some(read))
    }

    fn write_backlog(&mut self, sink: &mut End) -> Result<(), ErrorKind> {
        while let (Some(backlog), true) = (&mut self.backlog, sink.writable) {
            let is_empty = match backlog {
                Backlog::Copied(bytes) => {
                    bytes.advance(sink.write(bytes)?);
                    bytes.is_empty()
                }
                Backlog::Spliced(pipe) => {
                    unless_blocked(pipe.drain(&sink.socket), &mut sink.writable)?;
                    pipe.is_empty()
                }
            };
            if is_empty {
                self.backlog = None;
            }
        }
        Ok(())
    }
}
