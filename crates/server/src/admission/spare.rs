//! Holding a spare connection: one that a listener has opened ahead of need, so that a later hello waits for neither
//! TCP nor TLS.
//!
//! A spare is no load, and reaches no program. It ends with a goodbye, which tells the listener that a hello which has
//! crossed it was not read.

use std::time::Duration;

use tokio::sync::SemaphorePermit;
use tokio::time::{sleep, timeout};
use zklb_net::sys::{DescriptorBudget, Transport};
use zklb_registry::Protocol;
use zklb_wire::{Ask, Feature, Frame, GoodbyeReason, Hello, Link};

use super::handshake::{check_hello, send_last};
use crate::stage::Stage;
use crate::state::State;

/// A listener pings far more often than this.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// The listener then opens another, with the certificates and the address that are current by then.
const LONGEST_LIFE: Duration = Duration::from_secs(60);

/// The place for a spare, if `first` asks for one and the server can afford it. Otherwise `first` is answered as any
/// hello that only fetches the count.
pub(super) fn grant<'a>(first: &Frame, state: &'a State) -> Option<SemaphorePermit<'a>> {
    let Frame::Hello(hello) = first else { return None };
    let Hello { ask, capabilities, .. } = **hello;
    let is_granted = ask == Ask::COUNT
        && capabilities.has(Feature::Spare)
        && state.config.protocol == Protocol::Stream
        && check_hello(hello, &state.config).is_ok()
        && DescriptorBudget::is_plentiful();
    is_granted.then(|| state.spares.try_acquire().ok())?
}

/// Answers pings until another frame comes, and returns that with the link. `None` once the spare has ended.
pub(super) async fn hold(
    mut link: Link<Transport>,
    state: &State,
) -> Option<(Link<Transport>, Frame)> {
    let next_frame = async {
        while DescriptorBudget::is_plentiful() {
            let exchange = async {
                link.send(Frame::Pong).await?;
                link.recv().await
            };
            match timeout(LONGEST_SILENCE, exchange).await.ok()?.ok()? {
                Frame::Ping => {}
                frame => return Some(frame),
            }
        }
        None
    };
    let frame = tokio::select! {
        biased;
        () = state.until_stage(|stage| stage >= Stage::Retired) => None,
        () = state.stopping.cancelled() => None,
        () = sleep(LONGEST_LIFE) => None,
        frame = next_frame => frame,
    };
    if frame.is_none() {
        let goodbye = Frame::Goodbye { reason: GoodbyeReason::Other, message: String::new() };
        send_last(link, goodbye).await;
        return None;
    }
    Some((link, frame?))
}
