//! The hello of a relay's stream, on a [spare](super::spares) connection if there is one, and with any
//! [early data](super::early_data) behind it.

use std::future::pending;

use futures_util::future::OptionFuture;
use zklb_net::sys::Transport;
use zklb_registry::Address;
use zklb_wire::{Feature, Frame, Hello, Link, LinkError, Reason};

use super::dial::Exchange;
use super::early_data::EarlyData;
use super::spares::Spares;

/// Sends `hello`, and returns the answer. Afterwards `early` is out only if a program has it or may have it.
pub(super) async fn exchange(
    mut link: Link<Transport>,
    mut hello: Hello,
    server: &Address,
    spares: &Spares,
    early: Option<&EarlyData>,
) -> Exchange {
    hello.capabilities = hello.capabilities.with(Feature::EarlyData, early.is_some());
    let asked_at = spares.asked(server);
    let hello_end = link.queue(hello.into());
    let mut has_sent = false;
    let taken = async {
        let take = early.map(|it| it.take(|| spares.allows_early_data(server)));
        match OptionFuture::from(take).await.flatten() {
            Some(bytes) => bytes,
            None => pending().await,
        }
    };
    let answer = tokio::select! {
        biased;
        bytes = taken => {
            has_sent = true;
            link.queue_bytes(bytes);
            answer(&mut link).await
        }
        answer = answer(&mut link) => answer,
    };
    // Even an orderly end proves nothing, since a tunnel may have made it of a failure that has lost the welcome.
    let is_declined = matches!(answer, Ok(Frame::Refusal { .. } | Frame::Goodbye { .. }));
    if let Some(early) = early.filter(|_| has_sent)
        && (is_declined || link.bytes_written() < hello_end)
    {
        early.take_back();
    }
    let answer = answer?;
    // A forwarder that is on its way out must not count as responsive, since it will soon close its port.
    if !matches!(answer, Frame::Goodbye { .. } | Frame::Refusal { reason: Reason::Draining, .. }) {
        spares.answered(server, asked_at);
    }
    if let Frame::Welcome { .. } = answer {
        link.flush().await?;
    }
    Ok((link, answer))
}

/// The next frame but for the pong that a spare may still be owed.
async fn answer(link: &mut Link<Transport>) -> Result<Frame, LinkError> {
    match link.recv().await? {
        Frame::Pong => link.recv().await,
        frame => Ok(frame),
    }
}
