//! Passing PostgreSQL's cancel requests on to the backend that has the session now.
//!
//! A request comes on a connection of its own, with the key that the client was given by its first backend.

use std::collections::HashMap;
use std::mem;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::sync::Notify;
use zklb_log::warn;
use zklb_protocols::database::Error;
use zklb_protocols::database::postgres::CancelKey;
use zklb_registry::Address;

use super::Databases;

/// To how many servers at most a key is sent that this listener does not know.
const MOST_GUESSES: usize = 16;

/// The session for each key that a client has.
#[derive(Default)]
pub(super) struct CancelKeys {
    sessions: Mutex<HashMap<CancelKey, Backend>>,
    /// How many marks have been made, so that a session need not take the lock for each request.
    marks: AtomicU32,
    /// Notified when a session has been marked as cancelled.
    pub(super) news: Notify,
}

struct Backend {
    server: Address,
    key: CancelKey,
    /// Tells the session, since its query may be one that the listener holds and no backend has.
    is_cancelled: bool,
}

impl CancelKeys {
    pub(super) fn insert(&self, (client, backend): (&CancelKey, &CancelKey), server: &Address) {
        let backend = Backend { server: server.clone(), key: backend.clone(), is_cancelled: false };
        self.sessions.lock().insert(client.clone(), backend);
    }

    pub(super) fn remove(&self, client: &CancelKey) {
        self.sessions.lock().remove(client);
    }

    /// Marks the session of `client` as cancelled, and returns its server and its key there.
    fn mark(&self, client: &CancelKey) -> Option<(Address, CancelKey)> {
        let mut sessions = self.sessions.lock();
        let Backend { server, key, is_cancelled } = sessions.get_mut(client)?;
        *is_cancelled = true;
        self.marks.fetch_add(1, Ordering::Relaxed);
        self.news.notify_one();
        Some((server.clone(), key.clone()))
    }

    /// A number that changes whenever any session is marked.
    pub(super) fn marks(&self) -> u32 {
        self.marks.load(Ordering::Relaxed)
    }

    /// Clears the mark of the session of `client`, and returns whether it had one.
    pub(super) fn take_mark(&self, client: &CancelKey) -> bool {
        self.sessions.lock().get_mut(client).is_some_and(|it| mem::take(&mut it.is_cancelled))
    }
}

impl Databases {
    /// An unknown key may be that of a session whose TLS hides it. It goes to every server, and only its own acts.
    pub(super) async fn cancel(&self, key: CancelKey) {
        let known = self.cancel_keys.mark(&key);
        let backends = known.map(|it| vec![it]).unwrap_or_else(|| {
            let roles = self.roles.borrow();
            roles.running().take(MOST_GUESSES).map(|server| (server.clone(), key.clone())).collect()
        });
        let send = async |(server, key): (Address, CancelKey)| {
            if let Err(error) = self.send_cancel(&server, &key).await {
                warn!("cannot pass a cancel request on to {server}: {error}");
            }
        };
        join_all(backends.into_iter().map(send)).await;
    }

    /// The server hangs up once it has signalled the backend. Until then the client must not send its next query.
    async fn send_cancel(&self, server: &Address, key: &CancelKey) -> Result<(), Error> {
        let mut link = self.dial(server).await?;
        link.send(&key.request()).await?;
        let _ = link.socket.read_u8().await;
        Ok(())
    }
}
