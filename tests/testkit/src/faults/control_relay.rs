//! Stands between a process and its successor, so that a test can stop a hand-over at an exact step.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};

use crate::wait::in_time;

/// The lengths of the JSON and of the payload. The descriptors come with these bytes.
const HEADER: usize = 8;
const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(253));

/// A moment of a hand-over, named by the `type` of the first such message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// The message has been sent, and the relay holds it back.
    Before(&'static str),
    /// The relay has passed the message on.
    After(&'static str),
}

/// Passes messages only while it is told to. Dropping it closes both connections.
pub struct ControlRelay {
    listener: UnixListener,
    old: PathBuf,
    /// The connections to the successor and to the old process, in that order.
    ends: Option<[UnixStream; 2]>,
    /// A message that is held back, with the index of the end that it is for.
    held: Option<(usize, Message)>,
    folder: TempDir,
}

impl ControlRelay {
    /// Listens for a successor of the process whose control socket is `old`.
    pub fn to(old: &Path) -> Self {
        let folder = TempDir::new().unwrap();
        let listener = UnixListener::bind(folder.path().join("control")).unwrap();
        Self { listener, old: old.into(), ends: None, held: None, folder }
    }

    /// What the successor must get as `--control`.
    pub fn path(&self) -> PathBuf {
        self.folder.path().join("control")
    }

    /// Passes messages both ways until `step`. It fails if either side closes first.
    pub async fn pass_until(&mut self, step: Step) -> io::Result<()> {
        in_time(&format!("{step:?}"), self.pass(step)).await
    }

    async fn pass(&mut self, step: Step) -> io::Result<()> {
        if self.ends.is_none() {
            let (successor, _) = self.listener.accept().await?;
            self.ends = Some([successor, UnixStream::connect(&self.old).await?]);
        }
        let ends = self.ends.as_mut().unwrap();
        loop {
            let (to, message) = match self.held.take() {
                Some(held) => held,
                None => receive(ends).await?,
            };
            if matches!(step, Step::Before(kind) if kind == message.kind) {
                self.held = Some((to, message));
                return Ok(());
            }
            message.send(&mut ends[to]).await?;
            if matches!(step, Step::After(kind) if kind == message.kind) {
                return Ok(());
            }
        }
    }
}

struct Message {
    kind: String,
    bytes: Vec<u8>,
    descriptors: Vec<OwnedFd>,
}

/// The next message from either end, with the index of the other.
async fn receive(ends: &mut [UnixStream; 2]) -> io::Result<(usize, Message)> {
    let (from, start) = tokio::select! {
        start = receive_start(&ends[0]) => (0, start),
        start = receive_start(&ends[1]) => (1, start),
    };
    let (mut bytes, descriptors) = start?;
    read_up_to(HEADER, &mut bytes, &mut ends[from]).await?;
    let [json, payload] =
        [0, 4].map(|at| u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap()) as usize);
    read_up_to(HEADER + json + payload, &mut bytes, &mut ends[from]).await?;
    let json: Value = serde_json::from_slice(&bytes[HEADER..][..json])?;
    Ok((1 - from, Message { kind: json["type"].as_str().unwrap().into(), bytes, descriptors }))
}

/// Reads the start of a message's header, with its descriptors. Cancelling this loses neither.
async fn receive_start(from: &UnixStream) -> io::Result<(Vec<u8>, Vec<OwnedFd>)> {
    let attempt = || {
        let mut header = [0; HEADER];
        let mut space = [MaybeUninit::uninit(); ANCILLARY];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let slices = &mut [IoSliceMut::new(&mut header)];
        let length = recvmsg(from, slices, &mut ancillary, RecvFlags::CMSG_CLOEXEC)?.bytes;
        let mut descriptors = Vec::new();
        for message in ancillary.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        Ok((header[..length].to_vec(), descriptors))
    };
    from.async_io(Interest::READABLE, attempt).await
}

async fn read_up_to(length: usize, bytes: &mut Vec<u8>, from: &mut UnixStream) -> io::Result<()> {
    let mut rest = vec![0; length - bytes.len()];
    from.read_exact(&mut rest).await?;
    bytes.extend(rest);
    Ok(())
}

impl Message {
    async fn send(&self, to: &mut UnixStream) -> io::Result<()> {
        let rights = Vec::from_iter(self.descriptors.iter().map(AsFd::as_fd));
        let attempt = || {
            let mut space = [MaybeUninit::uninit(); ANCILLARY];
            let mut ancillary = SendAncillaryBuffer::new(&mut space);
            assert!(rights.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(&rights)));
            let header = &[IoSlice::new(&self.bytes[..HEADER])];
            Ok(sendmsg(&*to, header, &mut ancillary, SendFlags::NOSIGNAL)?)
        };
        let sent = to.async_io(Interest::WRITABLE, attempt).await?;
        to.write_all(&self.bytes[sent..]).await
    }
}
