//! Messages with file descriptors, on a Unix stream.
//!
//! A message is two big-endian 32-bit lengths, then that many bytes of JSON, and that many of payload. Up to 252
//! descriptors come with its first byte, by `SCM_RIGHTS`.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bytes::Bytes;
use rustix::io::{FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, recv, recvmsg, sendmsg,
};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::message::Message;
use crate::agent::error::HandoverError;
use crate::relay::os::{RECEIVE_FLAGS, SEND_FLAGS};
use crate::relay::saved::SavedStream;

/// The most descriptors in one message. Linux allows 253, and a stream has two.
pub(super) const MAX_DESCRIPTORS: usize = 252;
/// The limit on a message's JSON and on its payload. The streams of one message have smaller backlogs than this, even
/// if each holds a full pipe.
const MAX_LENGTH: usize = 256 << 20;
const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

#[derive(Debug)]
pub(in crate::agent) struct Channel(UnixStream);

impl From<UnixStream> for Channel {
    fn from(stream: UnixStream) -> Self {
        Self(stream)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Channel {
    /// The channel on a `socket` that a predecessor has passed on.
    pub(super) fn inherit(socket: OwnedFd) -> io::Result<Self> {
        UnixStream::from_std(socket.into()).map(Self)
    }

    /// Waits until a message has begun to arrive, or the channel has ended. Safe to cancel.
    pub(super) async fn has_input(&self) {
        let peek = || Ok(recv(&self.0, &mut [0], RecvFlags::PEEK)?);
        let _ = self.0.async_io(Interest::READABLE, peek).await;
    }

    pub(in crate::agent) fn pair() -> io::Result<(Self, Self)> {
        UnixStream::pair().map(|(near, far)| (Self(near), Self(far)))
    }

    /// If this fails or is cancelled, the other side never gets the message, and nothing more may be sent.
    pub(in crate::agent) async fn send(
        &self,
        message: &Message,
        mut descriptors: &[BorrowedFd<'_>],
    ) -> Result<(), HandoverError> {
        let encoded = encode(message)?;
        let mut rest = &encoded[..];
        while !rest.is_empty() {
            let write = || {
                let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
                let mut control = SendAncillaryBuffer::new(&mut space);
                if !descriptors.is_empty() {
                    control.push(SendAncillaryMessage::ScmRights(descriptors));
                }
                Ok(sendmsg(&self.0, &[IoSlice::new(rest)], &mut control, SEND_FLAGS)?)
            };
            let written = self.0.async_io(Interest::WRITABLE, write).await?;
            rest = &rest[written..];
            descriptors = &[];
        }
        Ok(())
    }

    /// If this fails or is cancelled, nothing more may be received.
    pub(in crate::agent) async fn receive(&self) -> Result<(Message, Vec<OwnedFd>), HandoverError> {
        let mut header = [0; 8];
        let mut descriptors = Vec::new();
        self.read_exact(&mut header, &mut descriptors).await?;
        let [a, b, c, d, e, f, g, h] = header;
        let [json, payload] =
            [[a, b, c, d], [e, f, g, h]].map(|it| u32::from_be_bytes(it) as usize);
        if json.max(payload) > MAX_LENGTH {
            return Err(HandoverError::Malformed("no message of a hand-over".into()));
        }
        let mut body = vec![0; json + payload];
        self.read_exact(&mut body, &mut descriptors).await?;
        let (json, payload) = body.split_at(json);
        Ok((decode(json, payload)?, descriptors))
    }

    async fn read_exact(
        &self,
        mut rest: &mut [u8],
        descriptors: &mut Vec<OwnedFd>,
    ) -> Result<(), HandoverError> {
        while !rest.is_empty() {
            let read = || {
                let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
                let mut control = RecvAncillaryBuffer::new(&mut space);
                let read =
                    recvmsg(&self.0, &mut [IoSliceMut::new(rest)], &mut control, RECEIVE_FLAGS)?;
                for message in control.drain() {
                    if let RecvAncillaryMessage::ScmRights(received) = message {
                        descriptors.extend(received.inspect(|it| {
                            if RECEIVE_FLAGS.is_empty() {
                                let _ = fcntl_setfd(it, FdFlags::CLOEXEC);
                            }
                        }));
                    }
                }
                Ok(read)
            };
            match self.0.async_io(Interest::READABLE, read).await? {
                read if read.flags.contains(ReturnFlags::CTRUNC) => {
                    return Err(HandoverError::Descriptors);
                }
                read if read.bytes == 0 => {
                    return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
                }
                read => rest = &mut rest[read.bytes..],
            }
        }
        Ok(())
    }

    /// Makes sure that the process can open `count` more descriptors.
    ///
    /// This also grows its table of descriptors now. In a process with several threads, each doubling of the table
    /// waits for every core, and that would otherwise lengthen the streams' pause.
    pub(super) fn check_room_for(&self, count: usize) -> Result<(), HandoverError> {
        // One step to the full size saves those waits here too.
        let _ = fcntl_dupfd_cloexec(&self.0, count.try_into().unwrap_or(i32::MAX));
        let copies = (0..count).map(|_| fcntl_dupfd_cloexec(&self.0, 0));
        copies.collect::<Result<Vec<_>, _>>().map(drop).map_err(|_| HandoverError::Descriptors)
    }
}

pub(in crate::agent) async fn within<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, HandoverError>>,
) -> Result<T, HandoverError> {
    timeout(limit, step).await.unwrap_or(Err(HandoverError::Late(limit)))
}

pub(in crate::agent) fn unexpected() -> HandoverError {
    HandoverError::Malformed("a message out of turn".into())
}

fn encode(message: &Message) -> io::Result<Vec<u8>> {
    let streams: &[SavedStream] = match message {
        Message::Streams { streams, .. } => streams,
        _ => &[],
    };
    let backlogs = streams.iter().flat_map(|it| [&it.from_client.backlog, &it.from_server.backlog]);
    let json = serde_json::to_vec(message)?;
    let lengths = [json.len(), backlogs.clone().map(Bytes::len).sum()];
    let mut encoded = Vec::with_capacity(8 + lengths[0] + lengths[1]);
    encoded.extend(lengths.into_iter().flat_map(|length| (length as u32).to_be_bytes()));
    encoded.extend_from_slice(&json);
    backlogs.for_each(|backlog| encoded.extend_from_slice(backlog));
    Ok(encoded)
}

fn decode(json: &[u8], mut payload: &[u8]) -> Result<Message, HandoverError> {
    let malformed = |cause: &dyn std::fmt::Display| {
        HandoverError::Malformed(format!("a message that this release cannot read: {cause}"))
    };
    let mut message = serde_json::from_slice(json).map_err(|error| malformed(&error))?;
    if let Message::Streams { streams, .. } = &mut message {
        for flow in streams.iter_mut().flat_map(|it| [&mut it.from_client, &mut it.from_server]) {
            let backlog = payload.split_off(..flow.backlog_length);
            flow.backlog =
                Bytes::copy_from_slice(backlog.ok_or_else(|| malformed(&"bytes are missing"))?);
        }
    }
    Ok(message)
}

#[cfg(test)]
mod tests;
