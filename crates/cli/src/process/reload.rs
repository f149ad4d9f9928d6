//! Reading the TLS files again at SIGHUP.

use std::io;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;
use zklb_log::{access, info, warn};
use zklb_server::TlsError;

/// Reloads `files` at each SIGHUP, until the handle is dropped. From now on SIGHUP does not end the process,
/// even if there are no files, since supervisors and log rotation send it to mean "reload".
pub(crate) fn on_hangup<Tls: Send + Sync + 'static>(
    files: Option<Tls>,
    reload: fn(&Tls) -> Result<(), TlsError>,
    zookeeper_has_tls: bool,
) -> io::Result<AbortOnDropHandle<()>> {
    let mut hangups = signal(SignalKind::hangup())?;
    let files = files.map(Arc::new);
    let without_files = match zookeeper_has_tls {
        true => "the TLS files for ZooKeeper are read again at the next reconnect",
        false if access::is_enabled() => "opening the access log again",
        false => "ignoring SIGHUP, since there are no TLS files to read again",
    };
    let task = async move {
        while hangups.recv().await.is_some() {
            let Some(files) = files.clone() else {
                info!("{without_files}");
                continue;
            };
            match spawn_blocking(move || reload(&files)).await {
                Ok(Ok(())) => info!("read the TLS files again"),
                Ok(Err(error)) => warn!("keeping the TLS files as they were: {error}"),
                Err(_) => return,
            }
        }
    };
    Ok(AbortOnDropHandle::new(tokio::spawn(task)))
}
