//! The Unix socket at which a successor finds its predecessor.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::geteuid;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;
use zklb_log::warn;

use super::error::AgentError;
use super::handover::channel::Channel;

/// The pause after a failed accept, which is nearly always for want of descriptors.
const ACCEPT_PAUSE: Duration = Duration::from_millis(200);

/// The socket itself passes from process to process, so its path never leads nowhere.
pub(super) struct ControlSocket {
    listener: UnixListener,
    path: PathBuf,
    /// Whether its file is to be removed with it.
    is_owned: bool,
}

pub(super) enum Claim {
    Vacant(ControlSocket),
    /// By a process, to which this leads.
    Taken(Channel),
}

/// Connects to the process at `path`, or listens there if there is none.
pub(super) async fn claim(path: &Path) -> Result<Claim, AgentError> {
    let claim = async {
        match UnixStream::connect(path).await {
            Ok(stream) => return require_own_user(&stream).map(|()| Claim::Taken(stream.into())),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => remove_stale(path)?,
            Err(error) => return Err(error),
        }
        let listener = UnixListener::bind(path)?;
        let socket = ControlSocket { listener, path: path.into(), is_owned: true };
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        Ok(Claim::Vacant(socket))
    };
    claim.await.map_err(|cause| AgentError::Control { path: path.into(), cause })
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
        (theirs, ours) => Err(io::Error::other(format!(
            "the other process runs as user {theirs}, and this one as user {ours}"
        ))),
    }
}

impl ControlSocket {
    /// It is not [owned](Self::set_owned) yet.
    pub(super) fn inherit((path, socket): (PathBuf, OwnedFd)) -> Result<Self, AgentError> {
        match UnixListener::from_std(socket.into()) {
            Ok(listener) => Ok(Self { listener, path, is_owned: false }),
            Err(cause) => Err(AgentError::Control { path, cause }),
        }
    }

    pub(super) fn set_owned(&mut self, is_owned: bool) {
        self.is_owned = is_owned;
    }

    /// The next process of our own user, with its id. Safe to cancel.
    pub(super) async fn accept(&self) -> (Channel, Option<i32>) {
        loop {
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let pid = stream.peer_cred().ok().and_then(|peer| peer.pid());
            match require_own_user(&stream) {
                Ok(()) => return (stream.into(), pid),
                Err(error) => warn!("closed a connection to {}: {error}", self.path.display()),
            }
        }
    }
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
