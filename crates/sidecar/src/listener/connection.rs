//! A listener's connection, from its accept on.
//!
//! As a rule the first choice takes it, and so the event loop dials that itself. Anything more, be it a handshake,
//! a name to look up or a second try, is left to a search on the runtime. So is a switch to another server,
//! and every conversation with a database.

use std::io;
use std::mem;
use std::net::SocketAddr;
use std::ops::ControlFlow;

use bytes::Bytes;
use mio::event::Event;
use mio::net::TcpStream;
use rustix::io::Errno;
use zklb_client::relay::Proposal;
use zklb_log::access::Ending;
use zklb_protocols::Peer;
use zklb_protocols::database::Step;

use crate::listener::guard::ListenerGuard;
use crate::listener::pending::{FirstBytes, PendingConnection, origin_of};
use crate::listener::search::Search;
use crate::proxy_header;
use crate::relay::Relay;
use crate::relay::end::End;
use crate::relay::event_loop::{Context, Job, Next, Transferable};
use crate::relay::history::LiveConnection;
use crate::relay::os::{acknowledge, socket_for};

#[derive(Default)]
#[expect(clippy::large_enum_variant, reason = "nearly every connection is open")]
pub(crate) enum Connection {
    New(PendingConnection),
    Dialing(PendingConnection, End, Proposal),
    Open(Relay<ListenerGuard>),
    #[default]
    Gone,
}

impl Job for Connection {
    fn note(&mut self, peer: Peer, event: &Event) {
        match self {
            Self::Dialing(pending, ..) if peer == Peer::Client => pending.end.note(event),
            Self::Dialing(_, server, _) => server.note(event),
            Self::Open(relay) => relay.note(peer, event),
            Self::New(..) | Self::Gone => {}
        }
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Next {
        let errand = match self {
            Self::Open(relay) => match advance_open(relay, cx) {
                ControlFlow::Continue(next) => return next,
                ControlFlow::Break(errand) => Some(errand),
            },
            _ => None,
        };
        match mem::take(self) {
            Self::New(pending) => self.begin(pending, cx),
            Self::Dialing(pending, mut server, proposal) => match server.check() {
                Ok(()) if server.writable => {
                    let shared = pending.shared();
                    let header = shared.proxy_protocol.then(|| {
                        let local = server.socket.local_addr();
                        let origin = local.is_ok().then(|| pending.origin());
                        let local = local.unwrap_or(proposal.address);
                        proxy_header::encode_across(origin, local, proposal.address)
                    });
                    let stream = shared.connector.connected(proposal);
                    let first = FirstBytes::Preamble(header.unwrap_or_default());
                    let mut relay = pending.join(first, (server, Bytes::new()), stream);
                    let next = relay.advance(cx);
                    acknowledge(&relay.ends.server.socket);
                    *self = Self::Open(relay);
                    next
                }
                Ok(()) if cx.now < proposal.deadline => self.wait(pending, server, proposal),
                outcome => {
                    pending.shared().connector.failed(proposal, outcome.err());
                    search(pending, cx)
                }
            },
            Self::Open(mut relay) => {
                relay.unwatch(cx.registry);
                let shared = relay.guard.shared.clone();
                let _ = shared.searches.send(match errand {
                    Some(Errand::Step(step)) => Search::Step(step, relay.into()),
                    _ => Search::Switch(relay.into()),
                });
                Next::Done
            }
            Self::Gone => Next::Done,
        }
    }

    fn describe(&self) -> Option<LiveConnection> {
        if let Self::Open(relay) = self { relay.describe() } else { None }
    }

    fn set_ending(&mut self, ending: Ending) {
        if let Self::Open(relay) = self {
            relay.set_ending(ending);
        }
    }

    fn as_transferable(&mut self) -> Option<&mut dyn Transferable> {
        if let Self::Open(relay) = self { relay.as_transferable() } else { None }
    }
}

impl Connection {
    fn begin(&mut self, mut pending: PendingConnection, cx: &Context<'_>) -> Next {
        let shared = pending.shared();
        let proposal =
            shared.databases.is_none().then(|| shared.connector.propose(pending.client()));
        let Some(proposal) = proposal.flatten() else {
            return search(pending, cx);
        };
        match pending.end.watch(Peer::Client, cx).and_then(|()| dial(proposal.address, cx)) {
            Ok(server) => self.wait(pending, server, proposal),
            Err(error) => {
                pending.shared().connector.failed(proposal, Some(error));
                search(pending, cx)
            }
        }
    }

    fn wait(&mut self, pending: PendingConnection, server: End, proposal: Proposal) -> Next {
        let deadline = proposal.deadline;
        *self = Self::Dialing(pending, server, proposal);
        Next::Wait(Some(deadline))
    }
}

/// What an open connection must leave the event loop for.
enum Errand {
    Switch,
    Step(Step),
}

/// Passes the bytes that have arrived. Those come first, since they may rule an errand out.
fn advance_open(
    relay: &mut Relay<ListenerGuard>,
    cx: &mut Context<'_>,
) -> ControlFlow<Errand, Next> {
    if let ListenerGuard { database: Some(session), stream, shared, .. } = &mut relay.guard {
        session.update_orders(stream, &shared.connector, cx.now);
    }
    let next = relay.advance(cx);
    let Next::Wait(alarm) = next else { return ControlFlow::Continue(next) };
    let is_quiet = relay.is_quiet();
    let ListenerGuard { database: Some(session), stream, shared, .. } = &mut relay.guard else {
        let is_due =
            relay.guard.is_switch_due(cx.now) && is_quiet && relay.history.first_to_close.is_none();
        return if is_due {
            ControlFlow::Break(Errand::Switch)
        } else {
            ControlFlow::Continue(next)
        };
    };
    match session.next_step(stream, is_quiet, cx.now) {
        None => {}
        Some(Step::FindTarget) => {
            if let Some((login, reply)) = session.await_target() {
                let origin = origin_of(&relay.ends.client, relay.history.arrival.client);
                let source = stream.server().0.clone();
                let _ = shared.searches.send(Search::Target {
                    shared: shared.clone(),
                    login,
                    origin,
                    source,
                    reply,
                    waker: cx.waker(),
                });
            }
        }
        Some(step) => return ControlFlow::Break(Errand::Step(step)),
    }
    ControlFlow::Continue(Next::Wait(alarm.into_iter().chain(session.alarm(cx.now)).min()))
}

/// Leaves a connection to a search on the runtime.
fn search(mut pending: PendingConnection, cx: &Context<'_>) -> Next {
    pending.end.unwatch(cx.registry);
    let _ = pending.shared().clone().searches.send(Search::First(pending));
    Next::Done
}

fn dial(address: SocketAddr, cx: &Context<'_>) -> io::Result<End> {
    let socket = socket_for(address)?;
    socket.set_tcp_nodelay(true)?;
    match socket.connect(&address.into()) {
        Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => return Err(error),
        _ => {}
    }
    let mut server = End::new(TcpStream::from_std(socket.into()));
    server.watch(Peer::Server, cx).map(|()| server)
}
