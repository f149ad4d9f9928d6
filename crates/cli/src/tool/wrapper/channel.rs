//! What a wrapper and its watchdog say to each other: lines of JSON on a Unix socket.
//!
//! Without `unsafe` a child can be given a socket only as one of its standard streams. So the socket is the watchdog's
//! stdin, and the first byte on it carries the real stdin, which is meant for the command.

use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, Lines};

const CONTROL_SPACE: usize = rustix::cmsg_space!(ScmRights(1));

/// A message from the wrapper to the watchdog.
#[derive(Serialize, Deserialize)]
pub(super) enum Instruction {
    /// The command may run until this uptime of the machine.
    RunUntil(Duration),
    /// Pass this signal on to the command, unless it is from the terminal and has reached the command already.
    Forward { signal: i32, from_terminal: bool },
    /// Send this signal to the command and to all that it has started.
    SignalAll(i32),
}

/// The one message from the watchdog to the wrapper.
#[derive(Serialize, Deserialize)]
pub(super) enum Report {
    /// The command has exited, and may have left processes running.
    Exited { status: u8, has_leftovers: bool },
    /// The deadline has passed, and the command is being killed.
    Expired,
}

pub(super) struct Sender(UnixStream);

pub(super) struct Receiver(Lines<BufReader<tokio::net::UnixStream>>);

/// Returns the wrapper's end of a new channel, and the socket that is to be the watchdog's stdin.
pub(super) fn open() -> io::Result<(Sender, Receiver, OwnedFd)> {
    let (wrapper_end, watchdog_end) = UnixStream::pair()?;
    let stdin = io::stdin();
    let descriptors = [stdin.as_fd()];
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(&wrapper_end, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    let (sender, receiver) = split(wrapper_end)?;
    Ok((sender, receiver, watchdog_end.into()))
}

/// Returns the watchdog's end of the channel, and the descriptor that is to be the command's stdin.
pub(super) fn accept() -> io::Result<(Sender, Receiver, OwnedFd)> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut space = [MaybeUninit::uninit(); CONTROL_SPACE];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let stdin = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    let stdin = stdin.ok_or_else(|| io::Error::other("the wrapper has passed no stdin"))?;
    fcntl_setfd(&stdin, FdFlags::CLOEXEC)?;
    let (sender, receiver) = split(socket)?;
    Ok((sender, receiver, stdin))
}

fn split(socket: UnixStream) -> io::Result<(Sender, Receiver)> {
    socket.set_nonblocking(true)?;
    let reader = tokio::net::UnixStream::from_std(socket.try_clone()?)?;
    Ok((Sender(socket), Receiver(BufReader::new(reader).lines())))
}

impl Sender {
    /// Never waits. A message is lost only if the other process is dead or has long been stopped, and neither side
    /// relies on the other to end the command.
    pub(super) fn send(&self, message: &impl Serialize) {
        if let Ok(json) = serde_json::to_string(message) {
            let _ = (&self.0).write_all(format!("{json}\n").as_bytes());
        }
    }
}

impl Receiver {
    /// The next message, or `None` once the other process has gone. Safe to cancel.
    pub(super) async fn receive<Message: DeserializeOwned>(&mut self) -> Option<Message> {
        serde_json::from_str(&self.0.next_line().await.ok()??).ok()
    }
}
