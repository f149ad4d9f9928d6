//! One key's time on one server.

use std::any::Any;
use std::fmt;
use std::future::ready;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use zklb_balance::Offer;
use zklb_protocols::Activity;
use zklb_registry::{KeyName, KeyOwner};
use zklb_wire::SessionId;

use super::members::Members;
use crate::session::failure::Failure;
use crate::session::gate::Gate;
use crate::session::{Membership, Session};
use crate::state::offer::{Movable, Progress};

const LATE_JOIN: &str = "a session can join its key only once, while its handler is being made";

/// A [`Keyed`](crate::Keyed) of any type.
pub(crate) trait AnyValue: Any + Send {
    fn save_boxed(&mut self) -> BoxFuture<'_, Result<Bytes, Failure>>;

    fn release_boxed(self: Box<Self>) -> BoxFuture<'static, ()>;
}

pub(super) type Value = Box<dyn AnyValue>;

/// Stands in for a value that the application could not make, so that its state can be handed on.
pub(super) struct Unopened(pub(super) Bytes);

impl AnyValue for Unopened {
    fn save_boxed(&mut self) -> BoxFuture<'_, Result<Bytes, Failure>> {
        Box::pin(ready(Ok(self.0.clone())))
    }

    fn release_boxed(self: Box<Self>) -> BoxFuture<'static, ()> {
        Box::pin(ready(()))
    }
}

pub(crate) struct Tenure {
    pub(super) name: KeyName,
    pub(super) token: u64,
    pub(super) max_payload: usize,
    /// `None` in a test without ZooKeeper.
    owner: Option<Arc<KeyOwner>>,
    has_ended: AtomicBool,
    pub(super) value: tokio::sync::Mutex<Option<Value>>,
    pub(super) members: Mutex<Members>,
    pub(super) gate: Arc<Gate>,
    /// The rebalancer's offer until the key's task takes it, and what has become of it.
    offer: Mutex<(Option<Offer>, Progress)>,
    /// Wakes the key's task for an offer, when the last session has left, and at the end.
    pub(super) changed: Notify,
}

impl Tenure {
    pub(super) fn new(
        name: KeyName,
        token: u64,
        max_payload: usize,
        owner: Option<Arc<KeyOwner>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            name,
            token,
            max_payload,
            owner,
            has_ended: false.into(),
            value: None.into(),
            members: Mutex::default(),
            gate: Gate::new(),
            offer: Mutex::default(),
            changed: Notify::new(),
        })
    }

    pub(super) fn is_held(&self) -> bool {
        !self.has_ended() && self.owner.as_ref().is_none_or(|it| it.is_valid())
    }

    /// Whether [`Self::end`] has been called, as opposed to the lease having ended.
    pub(super) fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    /// Puts the value out of reach for good, and lets no more requests begin.
    pub(super) fn end(&self) {
        self.gate.close();
        self.has_ended.store(true, Ordering::Release);
        self.changed.notify_one();
    }

    /// Makes `session` a member. Returns false if the key is leaving.
    pub(super) fn admit(self: &Arc<Self>, session: &Session) -> Result<bool, Failure> {
        let key = session.session_key().ok_or(LATE_JOIN)?;
        let mut members = self.members.lock();
        if members.is_sealed {
            return Ok(false);
        }
        let (id, number) = (session.id(), members.add(session, key.wanted.ticket));
        drop(members);
        let tenure = Arc::downgrade(self);
        let leave = Box::new(move || tenure.upgrade().iter().for_each(|it| it.remove(id, number)));
        key.membership.set(Some(Membership { gate: self.gate.clone(), leave })).map_err(|_| {
            self.remove(id, number);
            LATE_JOIN
        })?;
        Ok(true)
    }

    fn remove(&self, session: SessionId, number: u64) {
        let mut members = self.members.lock();
        members.remove(session, number);
        if members.len() == 0 {
            self.changed.notify_one();
        }
    }

    /// Lets the sessions go on after a move that has not come about.
    pub(super) fn resume(&self) {
        let mut members = self.members.lock();
        members.is_sealed = false;
        self.gate.open();
        members.wake();
    }

    pub(super) fn take_offer(&self) -> Option<Offer> {
        self.offer.lock().0.take()
    }

    pub(super) fn set_progress(&self, progress: Progress) {
        self.offer.lock().1 = progress;
    }
}

impl Movable for Tenure {
    /// A streamed reply may need the key's value until its end. The key's task hears of an offer to go anywhere all the
    /// same, so that it can hold new streams back.
    fn allows(&self, offer: Offer) -> bool {
        self.progress().allows(offer)
            && self.size() > 0
            && (offer == Offer::ANYWHERE || !self.gate.has_streams())
    }

    fn offer(&self, offer: Offer) -> bool {
        let is_allowed = self.allows(offer);
        if is_allowed {
            *self.offer.lock() = (Some(offer), Progress::Open);
            self.changed.notify_one();
        }
        is_allowed
    }

    fn size(&self) -> u32 {
        self.members.lock().len()
    }

    fn activity(&self) -> &Activity {
        &self.gate.activity
    }

    fn progress(&self) -> Progress {
        self.offer.lock().1
    }
}

impl fmt::Debug for Tenure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut key = f.debug_struct("Key");
        key.field("name", &self.name.as_str()).field("token", &self.token).finish_non_exhaustive()
    }
}
