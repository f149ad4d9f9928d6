//! The Unix socket at which a successor finds its predecessor, and an operator the streams.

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
/// More wait in the kernel's queue.
const MAX_REQUESTS: usize = 8;

/// A process that has asked to take over.
#[derive(Debug)]
pub struct Successor {
    pub(super) request: Request,
    /// Its process id, where the system tells.
    pub pid: Option<i32>,
}

/// The socket itself passes from process to process, so its path never leads nowhere.
pub(super) struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
    /// Whether its file is to be removed with it.
    is_owned: bool,
    requests: JoinSet<Option<Successor>>,
}

pub(super) enum Claim {
    Vacant(ControlSocket),
    /// By a process, to which this leads.
    Taken(Channel),
}

/// Connects to the process at `path`, or listens there if there is none.
pub(super) async fn claim(path: &Path) -> Result<Claim, AgentError> {
    let claim = async {
        match connect(path).await {
            Ok(channel) => return Ok(Claim::Taken(channel)),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => remove_stale(path)?,
            Err(error) => return Err(error),
        }
        let listener = UnixListener::bind(path)?;
        let socket =
            ControlSocket { listener, path: path.into(), is_owned: true, requests: JoinSet::new() };
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Claim::Vacant(socket))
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

/// Whoever is at the other end gets or gives every stream, so not even root will do.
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
    /// It is not [owned](Self::set_owned) yet.
    pub(super) fn inherit((path, socket): (PathBuf, OwnedFd)) -> Result<Self, AgentError> {
        match UnixListener::from_std(socket.into()) {
            Ok(listener) => Ok(Self { listener, path, is_owned: false, requests: JoinSet::new() }),
            Err(cause) => Err(AgentError::Control { path, cause }),
        }
    }

    pub(super) fn set_owned(&mut self, is_owned: bool) {
        self.is_owned = is_owned;
    }

    /// Answers operators until a successor comes. Safe to cancel.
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

/// The next process of our own user, with its id. Safe to cancel.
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

/// Whoever is not an operator is taken for a successor.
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
