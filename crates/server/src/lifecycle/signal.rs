//! The signals that stop a server.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

/// A future that completes at the first SIGINT, SIGTERM or SIGQUIT after this call.
pub fn stop_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    // Images that are built on nginx's ask for a graceful stop with this one.
    let mut quit = signal(SignalKind::quit())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = quit.recv() => {}
        }
    })
}
