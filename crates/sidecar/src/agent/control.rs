//! The control socket: a Unix socket at which a successor asks to take over, and `zklb connections` lists the streams.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::sleep;
use zklb_log::warn;

use super::connections;
use super::error::AgentError;
use super::handover::channel::Channel;
use super::handover::predecessor::Request;
use crate::relay::threads::Inboxes;

/// The pause after a failed accept, which is nearly always for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);
/// The most connections that are served at once. Others wait in the kernel's queue.
const MAX_REQUESTS: usize = 8;

/// A process that has asked to take over.
#[derive(Debug)]
pub struct Successor {
    pub(super) request: Request,
    /// Its process id, where the system tells.
    pub pid: Option<i32>,
}

impl Successor {
    /// Tells the process why it may not take over. It shows `reason` after "the other process refuses:".
    pub async fn refuse(self, reason: impl Into<String>) {
        let _ = self.request.refuse(reason.into()).await;
    }
}

/// The listening socket itself passes from process to process, so there is no moment at which the path is unbound.
pub(super) struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
    /// Whether this process removes the socket's file when it drops the socket.
    is_owned: bool,
    requests: JoinSet<Option<Successor>>,
}

/// The outcome of [`claim`].
pub(super) enum Claim {
    /// No process had the path, so this one has bound it.
    Bound(ControlSocket),
    /// A running process has the path, and this is a connection to it.
    Connected(Channel),
}

/// Connects to the process at `path`, or listens there if there is none.
pub(super) async fn claim(path: &Path) -> Result<Claim, AgentError> {
    let claim = async {
        match connect(path).await {
            Ok(channel) => return Ok(Claim::Connected(channel)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => remove_stale(path)?,
            Err(error) => return Err(error),
        }
        let listener = UnixListener::bind(path)?;
        let socket =
            ControlSocket { listener, path: path.into(), is_owned: true, requests: JoinSet::new() };
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Claim::Bound(socket))
    };
    claim.await.map_err(|cause| AgentError::Control { path: path.into(), cause })
}

pub(super) async fn connect(path: &Path) -> io::Result<Channel> {
    let stream = UnixStream::connect(path).await?;
    require_own_user(&stream).map(|()| stream.into())
}

fn remove_stale(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path)?.file_type().is_socket() {
        true => fs::remove_file(path),
        false => Err(io::Error::other("it exists, and is no socket")),
    }
}

/// The peer can take or supply every stream, so it must run as the same user. Even root is refused.
fn require_own_user(stream: &UnixStream) -> io::Result<()> {
    match (stream.peer_cred()?.uid(), geteuid().as_raw()) {
        (theirs, ours) if theirs == ours => Ok(()),
        (theirs, ours) => Err(io::Error::new(
            ErrorKind::PermissionDenied,
            format!("the other process runs as user {theirs}, and this one as user {ours}"),
        )),
    }
}

impl ControlSocket {
    /// Wraps a predecessor's socket. The file is not [owned](Self::set_owned) until the hand-over has succeeded.
    pub(super) fn inherit((path, socket): (PathBuf, OwnedFd)) -> Result<Self, AgentError> {
        match UnixListener::from_std(socket.into()) {
            Ok(listener) => Ok(Self { listener, path, is_owned: false, requests: JoinSet::new() }),
            Err(cause) => Err(AgentError::Control { path, cause }),
        }
    }

    pub(super) fn set_owned(&mut self, is_owned: bool) {
        self.is_owned = is_owned;
    }

    /// Answers requests to list or close streams until a successor comes. Safe to cancel.
    pub(super) async fn next_successor(&mut self, relays: &Arc<Inboxes>) -> Successor {
        loop {
            tokio::select! {
                biased;
                Some(served) = self.requests.join_next() => {
                    if let Ok(Some(successor)) = served {
                        return successor;
                    }
                }
                (channel, pid) = accept(&self.listener, &self.path), if self.requests.len() < MAX_REQUESTS => {
                    self.requests.spawn(serve(channel, pid, relays.clone()));
                }
            }
        }
    }
}

/// Accepts the next connection from a process of our own user, and returns it with that process's id. Safe to cancel.
async fn accept(listener: &UnixListener, path: &Path) -> (Channel, Option<i32>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
        match require_own_user(&stream) {
            Ok(()) => return (stream.into(), pid),
            Err(error) => warn!("closed a connection to {}: {error}", path.display()),
        }
    }
}

/// Answers a request to list or close streams. A peer that sends anything else is returned as a successor.
async fn serve(channel: Channel, pid: Option<i32>, relays: Arc<Inboxes>) -> Option<Successor> {
    let request = Request::read(channel).await;
    let Some(inspection) = request.first.as_ref().ok().and_then(connections::inspection) else {
        return Some(Successor { request, pid });
    };
    connections::answer(&request.channel, inspection, &relays).await;
    None
}

impl AsFd for ControlSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if self.is_owned {
            let _ = fs::remove_file(&self.path);
        }
    }
}
