//! One direction of a stream. It holds memory only for bytes that its sink has not yet taken.

use std::io::ErrorKind;

use bytes::{Buf, Bytes};

use crate::end::{End, unless_blocked};
use crate::os::Pipe;

/// From this size up a splice costs less than two copies.
const BULK: usize = 16 * 1024;
/// After this many bytes, or 64 smaller reads, the thread's other streams have their turn.
const TURN: usize = 1 << 20;

/// Why a flow has stopped for now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Halt {
    Blocked,
    TurnIsOver,
    /// The source has no more, and the sink has taken it all.
    Ended,
}

/// The socket that failed, and how.
#[derive(Clone, Copy)]
pub(crate) enum Break {
    Source(ErrorKind),
    Sink(ErrorKind),
}

/// What has been read and not yet written.
enum Load {
    Copied(Bytes),
    Spliced(Pipe),
}

pub(crate) struct Flow {
    load: Option<Load>,
    /// Whether the last read was large, so that the next one probably is.
    bulk: bool,
    pub(crate) has_ended: bool,
}

impl Flow {
    /// `first` goes ahead of what the source sends.
    pub(crate) fn new(first: Bytes) -> Self {
        Self {
            load: (!first.is_empty()).then_some(Load::Copied(first)),
            bulk: false,
            has_ended: false,
        }
    }

    pub(crate) fn awaits_source(&self) -> bool {
        !self.has_ended && self.load.is_none()
    }

    pub(crate) fn pass(
        &mut self,
        source: &mut End,
        sink: &mut End,
        buffer: &mut [u8],
    ) -> Result<Halt, Break> {
        let mut passed = 0;
        while !self.has_ended {
            self.unload(sink).map_err(Break::Sink)?;
            if self.load.is_some() || !source.readable {
                return Ok(Halt::Blocked);
            }
            if passed >= TURN {
                return Ok(Halt::TurnIsOver);
            }
            let may_splice = self.bulk && !source.has_marks && source.is_plain() && sink.is_plain();
            let read = match may_splice.then(Pipe::borrow).flatten() {
                Some(pipe) => self.splice(source, pipe).map_err(Break::Source)?,
                None => self.copy(source, sink, buffer)?,
            };
            if let Some(read) = read {
                self.bulk = read >= BULK;
                passed += read.max(BULK);
            }
        }
        Ok(Halt::Ended)
    }

    /// If it reads nothing, the copy that follows finds out why.
    fn splice(&mut self, source: &mut End, mut pipe: Pipe) -> Result<Option<usize>, ErrorKind> {
        let read = unless_blocked(pipe.fill(&source.socket), &mut source.readable)?;
        self.load = (!pipe.is_empty()).then_some(Load::Spliced(pipe));
        Ok(read)
    }

    fn copy(
        &mut self,
        source: &mut End,
        sink: &mut End,
        buffer: &mut [u8],
    ) -> Result<Option<usize>, Break> {
        let Some(read) = source.read(buffer).map_err(Break::Source)? else { return Ok(None) };
        self.has_ended = read == 0;
        if read > 0 {
            let rest = &buffer[sink.write(&buffer[..read]).map_err(Break::Sink)?..read];
            self.load = (!rest.is_empty()).then(|| Load::Copied(Bytes::copy_from_slice(rest)));
        }
        Ok(Some(read))
    }

    fn unload(&mut self, sink: &mut End) -> Result<(), ErrorKind> {
        while let (Some(load), true) = (&mut self.load, sink.writable) {
            let is_empty = match load {
                Load::Copied(bytes) => {
                    bytes.advance(sink.write(bytes)?);
                    bytes.is_empty()
                }
                Load::Spliced(pipe) => {
                    unless_blocked(pipe.drain(&sink.socket), &mut sink.writable)?;
                    pipe.is_empty()
                }
            };
            if is_empty {
                self.load = None;
            }
        }
        Ok(())
    }
}
