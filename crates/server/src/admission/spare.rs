//! Holding a spare connection: one that a listener has opened ahead of need, so that a later hello waits for neither
//! TCP nor TLS.
//!
//! A spare is no load, and reaches no program. It ends with a goodbye, which tells the listener that a hello which has
//! crossed it was not read.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{sleep, sleep_until, timeout};
use zklb_net::sys::{DescriptorBudget, Transport};
use zklb_registry::Protocol;
use zklb_wire::{Ask, Feature, Frame, GoodbyeReason, Hello, Link};

use super::handshake::{check_hello, send_last};
use crate::stage::Stage;
use crate::state::State;
use crate::state::directives::Directives;
use crate::state::spares::CountedSpare;

/// A listener pings far more often than this.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);
/// The listener then opens another, with the certificates and the address that are current by then.
const LONGEST_LIFE: Duration = Duration::from_secs(60);
/// How long after the end of its last spare a listener may still send early data on a new connection.
const EARLY_DATA_LAPSES: Duration = Duration::from_secs(1);

/// The place for a spare, if `first` asks for one and the server can afford it. Otherwise `first` is answered as any
/// hello that only fetches the count.
pub(super) fn grant<'a>(first: &Frame, state: &'a State) -> Option<CountedSpare<'a>> {
    let Frame::Hello(hello) = first else { return None };
    let Hello { ask, capabilities, .. } = **hello;
    let is_granted = ask == Ask::COUNT
        && capabilities.has(Feature::Spare)
        && state.config.protocol == Protocol::Stream
        // Its standby would have to wait for `outlast_early_data`.
        && !state.config.ha
        && check_hello(hello, &state.config).is_ok()
        && DescriptorBudget::is_plentiful();
    is_granted.then(|| state.spares.add(state.config.max_handshakes.get()))?
}

fn is_ending(directives: &Directives) -> bool {
    directives.stop.is_some() || directives.stage >= Stage::Retired
}

/// Begins the server's stop, and waits until its port can be closed. That resets any connection in its backlog, and a
/// listener that has sent early data on one could not tell whether the program has had it.
pub(crate) async fn outlast_early_data(state: &State) {
    if let Some(held_at) = state.spares.last_held_at().filter(|_| state.stage() == Stage::Serving) {
        let deadline = state.begin_stop() + state.settings().drain_timeout / 2;
        sleep_until(deadline.min(held_at + EARLY_DATA_LAPSES)).await;
    }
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
    let mut directives = state.directives();
    let frame = tokio::select! {
        biased;
        _ = directives.wait_for(is_ending).map(drop) => None,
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
