//! The application's value for a key, and its handle on that.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::{fmt, thread};

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{MappedMutexGuard, MutexGuard};
use zklb_wire::SessionId;

use super::tenure::{AnyValue, Tenure};
use crate::error::PushError;
use crate::session::failure::Failure;
use crate::session::within;

/// The value that a server keeps for a key.
pub trait Keyed: Send + 'static {
    /// The state for the key's next owner, of up to [`max_frame`](crate::Builder::max_frame) bytes. The key's sessions
    /// wait meanwhile. If this fails, or the move does, the key stays here with this same value.
    ///
    /// In a deploy, the next owner runs another version of the application.
    fn save(&mut self) -> impl Future<Output = Result<Bytes, Failure>> + Send;

    /// Called when the key is given up with no next owner: it has had no session for a
    /// [while](crate::Builder::key_idle_timeout), or the last server is stopping. The key is still owned until this
    /// ends, or the drain timeout passes. It is not called after a move, or when the lease is lost.
    fn release(self) -> impl Future<Output = ()> + Send
    where
        Self: Sized,
    {
        async {}
    }
}

impl<T: Keyed> AnyValue for T {
    fn save_boxed(&mut self) -> BoxFuture<'_, Result<Bytes, Failure>> {
        self.save().boxed()
    }

    fn release_boxed(self: Box<Self>) -> BoxFuture<'static, ()> {
        self.release().boxed()
    }
}

/// A key on this server. Its handlers and the application's own tasks may all have clones.
pub struct Key<T>(Arc<Tenure>, PhantomData<fn() -> T>);

/// The key has moved or been given up, or the server's lease has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("this server no longer owns the key")]
#[non_exhaustive]
pub struct KeyLost;

impl<T: Keyed> Key<T> {
    pub(super) fn new(tenure: Arc<Tenure>) -> Self {
        Self(tenure, PhantomData)
    }

    /// The key, as its clients have given it.
    pub fn name(&self) -> &str {
        self.0.name.as_str()
    }

    /// The fencing token, which is greater than that of every earlier owner of the key. Have the application's store
    /// refuse a lower one than it has seen, since nothing else can stop an owner that was paused while it held the lock.
    pub fn token(&self) -> u64 {
        self.0.token
    }

    /// Waits for sole use of the value. It never succeeds once another server can own the key, so a task of the key's own
    /// should end when this fails. A planned move waits for running requests, and so fails none of theirs.
    ///
    /// The value is locked while it is being opened, saved or released, so do not call this from there.
    pub async fn lock(&self) -> Result<KeyGuard<'_, T>, KeyLost> {
        let value = MutexGuard::try_map(self.0.value.lock().await, |value| {
            (&mut **value.as_mut()? as &mut dyn Any).downcast_mut()
        });
        let value = value.ok().filter(|_| self.0.is_held()).ok_or(KeyLost)?;
        Ok(KeyGuard { value, tenure: &self.0 })
    }
}

impl<T> Clone for Key<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone(), PhantomData)
    }
}

impl<T> fmt::Debug for Key<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Sole use of a key's value. Pushes go through this, so that each is in step with the state that a move carries.
///
/// A panic while this is held may leave the value half changed. The key is then dropped, as in a crash.
#[derive(Debug)]
pub struct KeyGuard<'a, T> {
    value: MappedMutexGuard<'a, T>,
    tenure: &'a Tenure,
}

impl<T> KeyGuard<'_, T> {
    /// Pushes `payload` to every session of the key, including those that are still on their way from its last owner.
    ///
    /// It never waits. A client that is 1 MiB behind is told to catch up instead. It fails only if `payload` is too large.
    pub fn broadcast(&self, payload: impl Into<Bytes>) -> Result<(), PushError> {
        let payload = within(payload.into(), self.tenure.max_payload)?;
        self.tenure.members.lock().push(None, &payload);
        Ok(())
    }

    /// Like [`Self::broadcast`], to one session. It does nothing if the key has no such session.
    pub fn push_to(&self, session: SessionId, payload: impl Into<Bytes>) -> Result<(), PushError> {
        let payload = within(payload.into(), self.tenure.max_payload)?;
        self.tenure.members.lock().push(Some(session), &payload);
        Ok(())
    }

    /// The key's sessions, including those on their way.
    pub fn sessions(&self) -> Vec<SessionId> {
        self.tenure.members.lock().ids()
    }

    /// Whether the server still owns the key. That can end while the lock is held, though not by a move.
    pub fn is_held(&self) -> bool {
        self.tenure.is_held()
    }
}

impl<T> Deref for KeyGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for KeyGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T> Drop for KeyGuard<'_, T> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.tenure.end();
        }
    }
}
