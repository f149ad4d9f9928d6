//! How the commands are told to stop.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{fs, io};

use futures_util::future::OptionFuture;
use rustix::process::Signal;
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM};
use signal_hook::flag;
use tokio::signal::unix::{SignalKind, signal};
use zklb_server::stop_signal;

use crate::process::log::destination;

/// Completes at the first SIGINT, SIGQUIT or SIGTERM. A second ends the process with status 1 from within the
/// handler, so it works even when we are stuck on a full pipe.
pub(crate) fn stop() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    let stopping = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGQUIT, SIGTERM] {
        flag::register_conditional_shutdown(signal, 1, stopping.clone())?;
        flag::register(signal, stopping.clone())?;
    }
    stop_signal()
}

/// Completes at SIGINT, SIGTERM or SIGHUP. It is for commands that must then clear away child processes and files.
pub(crate) fn stop_or_hangup() -> io::Result<impl Future<Output = ()>> {
    let stop = stop_signal()?;
    let mut hangup =
        (!is_ignored(Signal::HUP)).then(|| signal(SignalKind::hangup())).transpose()?;
    Ok(async move {
        tokio::select! {
            () = stop => {}
            Some(_) = OptionFuture::from(hangup.as_mut().map(|hangup| hangup.recv())) => {}
        }
        // The child processes are about to be killed, and the log would only warn of that.
        destination::mute();
    })
}

/// Whether whoever started us, such as nohup(1), wants `signal` ignored. Always false except on Linux.
pub(crate) fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap_or_default();
    u64::from_str_radix(mask.trim(), 16).is_ok_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
}
