//! Opening the logs' files again, after a tool such as logrotate has renamed them.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;
use zklb_log::warn;

use crate::process::access_log;
use crate::process::log::destination;

const POLL: Duration = Duration::from_secs(1);

/// Opens the files again at each signal of this `kind`, until the handle is dropped.
pub(crate) fn on_signal(kind: SignalKind) -> io::Result<AbortOnDropHandle<()>> {
    let mut signals = signal(kind)?;
    Ok(AbortOnDropHandle::new(tokio::spawn(async move {
        while signals.recv().await.is_some() {
            reopen();
        }
    })))
}

/// Does so at each SIGUSR1, as nginx does, and at each SIGHUP.
pub(crate) fn on_signals() -> io::Result<[AbortOnDropHandle<()>; 2]> {
    Ok([on_signal(SignalKind::user_defined1())?, on_signal(SignalKind::hangup())?])
}

/// Opens the files again every second. It is for a process that has handed over, since signals go to its successor.
pub(crate) async fn without_signals() -> Infallible {
    loop {
        sleep(POLL).await;
        reopen();
    }
}

pub(crate) fn reopen() {
    access_log::reopen();
    if let Err(error) = destination::reopen() {
        warn!("the log goes on in its old file, since it cannot open a new one: {error}");
    }
}
