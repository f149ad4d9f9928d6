//! Socket activation and the notifications of `sd_notify`. Outside systemd these functions do nothing.

use std::net::TcpListener;

use anyhow::Context;
use listenfd::ListenFd;
use sd_notify::NotifyState;
use zklb_log::warn;

/// The sockets of socket activation. It changes the environment, so call it before any name is looked up.
pub(crate) fn activated_sockets() -> anyhow::Result<Vec<TcpListener>> {
    let mut passed = ListenFd::from_env();
    let sockets = (0..passed.len()).filter_map(|index| passed.take_tcp_listener(index).transpose());
    sockets
        .collect::<Result<_, _>>()
        .context("the socket unit may have only TCP ports in ListenStream")
}

pub(crate) fn ready() {
    notify(&[NotifyState::Ready]);
}

/// Reports a reload, which lasts until the next call of [`ready`].
pub(crate) fn reloading() {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        notify(&[NotifyState::Reloading, now]);
    }
}

pub(crate) fn stopping() {
    notify(&[NotifyState::Stopping]);
}

/// Makes `pid` the service's main process. This must come before our exit, or systemd would take that for the end of the service.
pub(crate) fn succeeded_by(pid: u32) {
    notify(&[NotifyState::MainPid(pid)]);
}

fn notify(states: &[NotifyState<'_>]) {
    if let Err(error) = sd_notify::notify(states) {
        warn!("cannot notify systemd: {error}");
    }
}
