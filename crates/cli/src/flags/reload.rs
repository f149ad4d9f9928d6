//! SIGHUP, which has the TLS files read again.

use std::io;
use std::sync::Arc;

use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;
use zklb_log::{info, warn};
use zklb_server::TlsError;

use crate::flags::zookeeper::ServiceFlags;

/// Reloads `files` at each SIGHUP, until the handle is dropped. With no TLS at all, SIGHUP goes on ending the
/// process. The files for ZooKeeper need no signal, but must not be the death of whoever is sent one.
pub(crate) fn on_hangup<Tls: Send + Sync + 'static>(
    files: Option<Tls>,
    reload: fn(&Tls) -> Result<(), TlsError>,
    service: &ServiceFlags,
) -> io::Result<Option<AbortOnDropHandle<()>>> {
    if files.is_none() && !service.zookeeper.has_tls() {
        return Ok(None);
    }
    let (mut hangups, files) = (signal(SignalKind::hangup())?, files.map(Arc::new));
    let task = async move {
        while hangups.recv().await.is_some() {
            let Some(files) = files.clone() else {
                info!("the TLS files for ZooKeeper are read again at the next reconnect");
                continue;
            };
            match spawn_blocking(move || reload(&files)).await {
                Ok(Ok(())) => info!("read the TLS files again"),
                Ok(Err(error)) => warn!("keeping the TLS files as they were: {error}"),
                Err(_) => return,
            }
        }
    };
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(task))))
}
