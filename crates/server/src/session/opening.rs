//! A session's task: the handshake, the making of the handler, and then the loop that serves it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use zklb_log::warn;
use zklb_wire::{Feature, Reason};

use super::connection::Connection;
use super::failure::{Denied, Failure, Redirect};
use super::handler::{Concurrency, Handler};
use super::{Session, SessionGuard};
use crate::admission::accept::Incoming;
use crate::admission::handshake::{Admission, Opened, Refusal, Setup, VerifiedHello, shake_hands};
use crate::state::State;
use crate::state::keys::KeyService;

/// Who is at the other end of a connection.
enum Visitor<H> {
    Client(H, Option<Concurrency<H>>, SessionGuard),
    /// A server that hands over the key with this name.
    Owner(Arc<dyn KeyService>, Bytes),
}

pub(crate) async fn run<H: Handler, Opening: Future<Output = Result<H, Failure>>>(
    incoming: Incoming,
    state: Arc<State>,
    new_handler: Arc<impl Fn(Session) -> Opening>,
    setup: Setup,
) {
    let state = &state;
    let open = move |hello: VerifiedHello<'_>| {
        let is_abandoned = hello.is_abandoned;
        let capabilities = hello.hello.capabilities;
        let handed_over = hello.hello.key.clone().filter(|key| key.is_handover);
        let (session, guard) = Session::new(hello, state);
        async move {
            if let Some(key) = handed_over {
                let keys = state.keys().ok_or(Reason::Other)?;
                if keys.refuses(&key.name) {
                    return Err(Refusal(
                        Reason::Other,
                        "it has lately failed to open this key".into(),
                    ));
                }
                return Ok(Opened { capabilities, server: Visitor::Owner(keys, key.name) });
            }
            // The client has hung up, most likely because another server answered first, so no handler is made.
            if is_abandoned {
                return Err(Reason::Other.into());
            }
            let made = AssertUnwindSafe(async { new_handler(session).await }).catch_unwind().await;
            let mut handler = made.map_err(|_panic| Reason::Other)?.map_err(refusal)?;
            let concurrency = H::concurrency(&mut handler);
            let mut capabilities = capabilities.answer(concurrency.as_ref().map(|it| it.limit));
            // A client that cannot take replies out of order is served in order.
            let concurrency = capabilities.concurrency.and(concurrency);
            if !state.config.is_stateless {
                capabilities = capabilities.and(Feature::Stateful);
            }
            if guard.0.key.as_ref().is_some_and(|key| key.membership.get_or_init(|| None).is_some())
            {
                capabilities = capabilities.and(Feature::Keyed);
            }
            let capabilities = capabilities.and(Feature::Streams);
            Ok(Opened { capabilities, server: Visitor::Client(handler, concurrency, guard) })
        }
    };
    // Boxed, so that an idle session carries neither the handshake's state nor that of a term.
    let opening = async {
        let started = incoming.arrival.at;
        let (link, admission, opened) = shake_hands(incoming, state, setup, open).await?;
        let Admission { counted, term, prefers_zone } = admission;
        let (handler, concurrency, session) = match opened.server {
            Visitor::Client(handler, concurrency, session) => (handler, concurrency, session),
            Visitor::Owner(keys, key) => {
                keys.receive(key, link, counted).await;
                return None;
            }
        };
        // A key is offered moves in place of its sessions.
        let is_alone = session.0.membership().is_none();
        let counted =
            (is_alone.then(|| state.table.insert(session.0.clone(), prefers_zone)), counted);
        Some((Connection::new(link, session, counted, state, started), handler, concurrency, term))
    };
    let Some((connection, handler, concurrency, term)) = Box::pin(opening).await else { return };
    match (concurrency, term) {
        (None, None) => connection.serve_in_order(handler, state).await,
        (None, Some(term)) => {
            Box::pin(term.run_while_leading(connection.serve_in_order(handler, state))).await
        }
        (Some(how), None) => Box::pin(connection.serve_concurrently(handler, how, state)).await,
        (Some(how), Some(term)) => {
            Box::pin(term.run_while_leading(connection.serve_concurrently(handler, how, state)))
                .await;
        }
    }
}

/// The refusal for a handler that could not be made. Only a denial's message is sent, because the client has yet to
/// prove who it is. Any other cause is logged.
fn refusal(failure: Failure) -> Refusal {
    if let Some(owner) = Redirect::find_in(&failure) {
        return Refusal(Reason::Redirect, owner.to_string());
    }
    match Denied::find_in(&failure) {
        Some(message) => Refusal(Reason::Denied, message),
        None => {
            warn!("cannot open a session: {:?}", failure.to_string());
            Reason::Other.into()
        }
    }
}
