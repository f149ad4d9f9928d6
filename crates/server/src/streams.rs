//! Servers that stand for a plain TCP program. This is for `zklb-sidecar`, and is not an API.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use zklb_log::warn;
use zklb_registry::Protocol;
use zklb_tls::{ServerTls, Transport};
use zklb_wire::{Origin, Reason};

use crate::accept::Caller;
use crate::builder::Builder;
pub use crate::deputy::Deputy;
use crate::error::BindError;
use crate::handshake::{Admitted, Refusal, shake_hands};
use crate::mail::Progress;
pub use crate::room::Room;
use crate::server::Server;
use crate::shared::Shared;
pub use crate::socket::listen;
pub use crate::tally::Condition;
use crate::tally::Tally;
use crate::term::Term;

/// What a [`Front`] passes its streams on to.
pub trait Program: Send + Sync + 'static {
    type Connection: Send;

    /// Comes before the welcome, so that after a failure the client can try another server.
    fn connect(&self, origin: Origin) -> impl Future<Output = io::Result<Self::Connection>> + Send;

    /// `early` is what has already been read from `client`. To cut the stream, the future is dropped.
    fn relay(
        &self,
        client: Transport,
        early: Bytes,
        connection: Self::Connection,
        lease: Lease,
    ) -> impl Future<Output = ()> + Send;
}

/// The right to pass a stream's bytes on, which a server that is active/standby has only while it leads.
pub struct Lease(Option<Term>);

impl Lease {
    pub fn holds(&self) -> bool {
        self.0.as_ref().is_none_or(|term| term.leadership.is_leader())
    }
}

/// Takes what is found out about the program, which is down until it is said to be up.
pub struct Findings(pub(crate) Arc<Tally>);

impl Findings {
    pub fn checked(&self, condition: Condition) {
        self.0.find(condition);
    }

    /// `revision` is the time of the count.
    pub fn counted(&self, connections: u32, revision: u64) {
        self.0.observe(connections, revision);
    }
}

/// A server that admits streams as others admit sessions.
#[derive(Debug)]
pub struct Front(pub Server);

impl Front {
    /// If `movable` is set, a stream that a session would be moved from is closed.
    pub async fn bind(
        settings: Builder,
        port: u16,
        room: Room,
        movable: bool,
    ) -> Result<Self, BindError> {
        let settings = Builder { protocol: Protocol::Stream, movable, ..settings };
        let is_guarded = settings.tls.as_ref().is_some_and(ServerTls::authenticates_clients);
        let server = Server::bind(settings, port, room).await?;
        if !is_guarded && !server.local_addr().ip().to_canonical().is_loopback() {
            warn!(
                "anyone who can reach {} reaches the program, as if from this machine; to prevent that, \
                 require client certificates (--tls-cert and --tls-ca)",
                server.local_addr()
            );
        }
        Ok(Self(server))
    }

    pub fn findings(&self) -> Findings {
        Findings(self.0.shared.tally.clone())
    }

    pub async fn serve(self, program: impl Program, stop: impl Future<Output = ()>) {
        let (shared, program) = (self.0.shared.clone(), Arc::new(program));
        self.0.run(|caller| carry(caller, shared.clone(), program.clone()), stop).await;
    }
}

/// The whole life of one stream.
async fn carry(caller: Caller, shared: Arc<Shared>, program: Arc<impl Program>) {
    let open = async |_, origin: Option<Origin>| {
        let refusal =
            |error| Refusal(Reason::Down, format!("the server's program is down: {error}"));
        program.connect(origin.ok_or(Reason::WrongService)?).await.map_err(refusal)
    };
    // Boxed, so that an idle stream does not carry the handshake's state.
    let opening = async {
        let (Admitted { mut link, place, mailbox }, connection, term) =
            shake_hands(caller, &shared, open).await?;
        link.flush().await.ok()?;
        Some((link.into_parts(), connection, place, mailbox, term))
    };
    let Some(((client, early), connection, _place, mailbox, term)) = Box::pin(opening).await else {
        return;
    };
    let offered = poll_fn(|cx| {
        mailbox.wake_on_post(cx);
        if mailbox.progress() == Progress::Open { Poll::Ready(()) } else { Poll::Pending }
    });
    let relay = program.relay(client, early, connection, Lease(term.clone()));
    match term {
        // A standby is waiting for an active server to go.
        Some(term) => {
            Box::pin(shared.stopping.run_until_cancelled(term.confine(relay))).await;
        }
        None => tokio::select! {
            biased;
            () = relay => {}
            () = offered, if shared.settings.movable => mailbox.close(Progress::Moved),
        },
    }
}
