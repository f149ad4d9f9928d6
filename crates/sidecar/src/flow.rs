//! One direction of a stream. It holds memory only for bytes that its sink has not yet taken.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, ErrorKind};

use bytes::{Buf, Bytes};
use rustix::net::{RecvFlags, recv};
use tokio::io::Interest;
use tokio::net::TcpStream;
use tokio::task::yield_now;

use crate::pipe::Pipe;

const BUFFER: usize = 64 * 1024;
/// From this size up a splice costs less than two copies.
const BULK: usize = 16 * 1024;
/// After this many bytes, the thread's other streams have their turn.
const TURN: usize = 1 << 20;

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; BUFFER].into());
}

/// The socket that failed, and how.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Break {
    Source(ErrorKind),
    Sink(ErrorKind),
}

/// What has been read and not yet written.
enum Load {
    Copied(Bytes),
    Spliced(Pipe),
}

pub(crate) struct Flow<'a> {
    pub(crate) source: &'a TcpStream,
    pub(crate) sink: &'a TcpStream,
    load: Option<Load>,
    /// Whether the last read was large, so that the next one probably is.
    bulk: bool,
}

impl<'a> Flow<'a> {
    /// `first` goes ahead of what the source sends.
    pub(crate) fn new(source: &'a TcpStream, sink: &'a TcpStream, first: Bytes) -> Self {
        let load = (!first.is_empty()).then_some(Load::Copied(first));
        Self { source, sink, load, bulk: false }
    }

    /// Passes bytes on until the source has no more. Safe to cancel.
    pub(crate) async fn pass(&mut self) -> Result<(), Break> {
        let mut in_turn = 0;
        loop {
            let (source, sink) = (self.source, self.sink);
            if self.unload()?.is_some() {
                // Nothing is read meanwhile, so the source's failure has to be watched for.
                tokio::select! {
                    biased;
                    _ = poll_fn(|cx| sink.poll_write_ready(cx)) => continue,
                    failure = failure(source) => return Err(Break::Source(failure)),
                }
            }
            if in_turn >= TURN {
                in_turn = 0;
                yield_now().await;
            }
            poll_fn(|cx| source.poll_read_ready(cx))
                .await
                .map_err(|error| Break::Source(error.kind()))?;
            match self.load()? {
                Some(0) => return Ok(()),
                Some(read) => in_turn += read,
                None => {}
            }
        }
    }

    /// Reads once, unless there is nothing to read yet.
    fn load(&mut self) -> Result<Option<usize>, Break> {
        let read = match self.bulk.then(Pipe::borrow).flatten() {
            Some(pipe) => self.splice(pipe)?,
            None => SCRATCH.with_borrow_mut(|buffer| self.copy(buffer))?,
        };
        self.bulk = read.map_or(self.bulk, |read| read >= BULK);
        Ok(read)
    }

    fn splice(&mut self, mut pipe: Pipe) -> Result<Option<usize>, Break> {
        let read = self.source.try_io(Interest::READABLE, || pipe.fill(self.source));
        match unless_blocked(read, Break::Source)? {
            // That may be the end, or only the mark of urgent data, which a copy gets past.
            Some(0) => {
                self.bulk = false;
                Ok(None)
            }
            Some(read) => {
                self.load = Some(Load::Spliced(pipe));
                Ok(Some(read))
            }
            None => Ok(None),
        }
    }

    fn copy(&mut self, buffer: &mut [u8]) -> Result<Option<usize>, Break> {
        let mut read = None;
        let outcome = self.source.try_io(Interest::READABLE, || {
            // A short read has emptied the socket. Saying so now spares the call that would find out.
            match *read.insert(recv(self.source, &mut *buffer, RecvFlags::empty())?.0) {
                1..BUFFER => Err(ErrorKind::WouldBlock.into()),
                _ => Ok(()),
            }
        });
        unless_blocked(outcome, Break::Source)?;
        if let Some(read @ 1..) = read {
            let written = unless_blocked(self.sink.try_write(&buffer[..read]), Break::Sink)?;
            let rest = &buffer[written.unwrap_or(0)..read];
            self.load = (!rest.is_empty()).then(|| Load::Copied(Bytes::copy_from_slice(rest)));
        }
        Ok(read)
    }

    /// Writes once, and returns what is left.
    fn unload(&mut self) -> Result<Option<&Load>, Break> {
        let Some(load) = &mut self.load else { return Ok(None) };
        let is_done = match load {
            Load::Copied(bytes) => self.sink.try_write(bytes).map(|written| {
                bytes.advance(written);
                bytes.is_empty()
            }),
            Load::Spliced(pipe) => self
                .sink
                .try_io(Interest::WRITABLE, || pipe.drain(self.sink))
                .map(|()| pipe.is_empty()),
        };
        if unless_blocked(is_done, Break::Sink)? == Some(true) {
            self.load = None;
        }
        Ok(self.load.as_ref())
    }
}

fn unless_blocked<T>(
    outcome: io::Result<T>,
    blame: fn(ErrorKind) -> Break,
) -> Result<Option<T>, Break> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        Err(error) => Err(blame(error.kind())),
    }
}

/// Waits until `socket` has an error. Of a socket that has reported its error, it waits for ever.
pub(crate) async fn failure(socket: &TcpStream) -> ErrorKind {
    let take = || socket.take_error()?.ok_or(ErrorKind::WouldBlock.into());
    socket.async_io(Interest::ERROR, take).await.unwrap_or_else(|error| error).kind()
}
