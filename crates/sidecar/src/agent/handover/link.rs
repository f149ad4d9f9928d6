//! The successor's side after the commit: its channels to the predecessors that still have connections.
//!
//! A link counts those connections toward the roles that have taken over, adopts those that it is sent, and tells the
//! predecessor when to stop or to close them. After a reload it goes on with the new roles. After an upgrade it is
//! [passed on](Links::pass_on) to the next process.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use zklb_server::extension::{Health, Held};

use super::arrivals::Arrivals;
use super::channel::{Channel, unexpected, within};
use super::message::{LinkedRole, Message};
use super::{POLL_BACKOFF, STEP_TIMEOUT};
use crate::agent::error::HandoverError;
use crate::agent::role::Role;
use crate::relay::batches::SavedStreams;
use crate::relay::saved::SavedStream;

/// Roles, each with its index in an offer.
pub(super) type Offered = Vec<(usize, Arc<Role>)>;

/// All the links of an agent. Clones share them, and dropping the last closes them.
#[derive(Clone, Default)]
pub(in crate::agent) struct Links(Arc<Mutex<LinkTable>>);

#[derive(Default)]
struct LinkTable {
    /// These are weak, because each link's task owns it.
    open: Vec<std::sync::Weak<Link>>,
    tasks: JoinSet<()>,
}

/// An earlier process, or the roles from before a reload.
pub(super) struct Predecessor {
    pub(super) channel: Channel,
    /// Whether it reads [`Message::Close`].
    pub(super) takes_close: bool,
    /// Whether it waits for [`Message::Holding`] after each batch of streams.
    pub(super) in_batches: bool,
}

struct Link {
    predecessor: Predecessor,
    /// Set until the predecessor has sent the streams that were open at the commit.
    arrivals: Mutex<Option<Arrivals>>,
    roles: Mutex<Vec<Heir>>,
    /// Cancelled to have the link's task end between two messages.
    suspend: CancellationToken,
    /// Held by that task for as long as it may use the channel.
    in_use: Arc<tokio::sync::Mutex<()>>,
}

/// The role that has the place of one of the predecessor's.
struct Heir {
    /// The index of the predecessor's role in its offer.
    index: usize,
    role: Arc<Role>,
    held: Held,
    told: Told,
}

/// What the predecessor knows of a role.
#[derive(Clone, Copy, Default)]
struct Told {
    registered: bool,
    stopping: bool,
    closing: bool,
}

impl Links {
    /// Follows the predecessor on `channel`, which still holds this much of each of `roles`.
    pub(super) fn follow(
        &self,
        predecessor: Predecessor,
        arrivals: Option<Arrivals>,
        roles: impl IntoIterator<Item = (usize, Arc<Role>, Held)>,
    ) {
        let heir = |(index, role, held)| {
            let mut heir = Heir { index, role, held: Held::default(), told: Told::default() };
            heir.set_held(held);
            heir
        };
        let link = Arc::new(Link {
            predecessor,
            arrivals: arrivals.into(),
            roles: Mutex::new(roles.into_iter().map(heir).collect()),
            suspend: CancellationToken::new(),
            in_use: Arc::default(),
        });
        let in_use = link.in_use.clone().try_lock_owned();
        let table = Arc::downgrade(&self.0);
        let LinkTable { open, tasks } = &mut *self.0.lock();
        while tasks.try_join_next().is_some() {}
        open.retain(|link| link.strong_count() > 0);
        open.push(Arc::downgrade(&link));
        tasks.spawn(async move {
            let _in_use = in_use;
            let follow = |predecessor, roles| {
                table.upgrade().inspect(|it| Self(it.clone()).follow(predecessor, None, roles));
            };
            if link.run(follow).await.is_err() {
                link.roles.lock().clear();
            }
        });
    }

    /// Has the links go on with the roles that a reload has put in the place of others, given as pairs of old and new.
    pub(in crate::agent) fn replace_roles(&self, pairs: &[(Arc<Role>, Arc<Role>)]) {
        for link in self.all() {
            for heir in link.roles.lock().iter_mut() {
                if let Some((_, new)) = pairs.iter().find(|(old, _)| Arc::ptr_eq(old, &heir.role)) {
                    let held = heir.held;
                    heir.set_held(Held::default());
                    heir.role = new.clone();
                    heir.set_held(held);
                }
            }
        }
    }

    /// Sends the links of the `retired` roles to their successor, and forgets them.
    pub(super) async fn pass_on(
        &self,
        successor: &Channel,
        retired: &Offered,
    ) -> Result<(), HandoverError> {
        // A link that is being suspended may yet bring another.
        while let Some(link) = self.all().into_iter().find(|link| link.can_pass_to(retired)) {
            link.suspend.cancel();
            let _ended = link.in_use.lock().await;
            let heirs = std::mem::take(&mut *link.roles.lock());
            let roles = Vec::from_iter(heirs.iter().filter_map(|heir| {
                let Held { connections, finishing } = heir.held;
                Some(LinkedRole {
                    role: heir.index_among(retired)?,
                    earlier: heir.index,
                    connections,
                    finishing,
                })
            }));
            if !roles.is_empty() {
                let Predecessor { ref channel, takes_close, in_batches } = link.predecessor;
                let message = Message::Link { roles, takes_close, in_batches };
                within(STEP_TIMEOUT, successor.send(&message, &[channel.as_fd()])).await?;
            }
        }
        Ok(())
    }

    fn all(&self) -> Vec<Arc<Link>> {
        self.0.lock().open.iter().filter_map(|link| link.upgrade()).collect()
    }
}

impl Link {
    /// Whether every role that the predecessor still has connections of has been handed over. Any other is draining
    /// here, and needs the link until it has ended.
    fn can_pass_to(&self, retired: &Offered) -> bool {
        let roles = self.roles.lock();
        let is_retired = |heir: &Heir| heir.index_among(retired).is_some();
        roles.iter().any(is_retired)
            && roles.iter().all(|heir| is_retired(heir) || heir.held.connections == 0)
    }

    /// Exchanges messages until the link is suspended. Fails once the predecessor or all the roles have ended.
    async fn run(
        &self,
        follow: impl Fn(Predecessor, Vec<(usize, Arc<Role>, Held)>),
    ) -> Result<(), HandoverError> {
        let Predecessor { ref channel, in_batches, .. } = self.predecessor;
        let mut backoff = POLL_BACKOFF;
        while !self.suspend.is_cancelled() {
            for message in self.news() {
                // A predecessor that has gone may have left streams in the socket, which must still be read.
                let _ = within(STEP_TIMEOUT, channel.send(&message, &[])).await;
            }
            if self.roles.lock().iter().all(|heir| heir.role.end.is_cancelled()) {
                return Err(HandoverError::Gone);
            }
            let input = self.suspend.run_until_cancelled(channel.has_input());
            if let Ok(Some(())) = timeout(backoff.next_exact(), input).await {
                let (message, descriptors) = channel.receive().await?;
                let is_batch = in_batches && matches!(message, Message::Streams { .. });
                self.take_in(message, descriptors, &follow)?;
                if is_batch {
                    let _ = within(STEP_TIMEOUT, channel.send(&Message::Holding, &[])).await;
                }
            }
        }
        Ok(())
    }

    fn take_in(
        &self,
        message: Message,
        mut descriptors: Vec<OwnedFd>,
        follow: impl Fn(Predecessor, Vec<(usize, Arc<Role>, Held)>),
    ) -> Result<(), HandoverError> {
        let mut heirs = self.roles.lock();
        match message {
            Message::Streams { role, streams } => {
                let heir = heir_of(&mut heirs, role).ok_or_else(unexpected)?;
                let count = streams.len();
                heir.role.adopt(with_sockets(streams, descriptors)?);
                heir.set_held(heir.held.without(Held { connections: count as u32, finishing: 0 }));
                self.arrivals.lock().iter_mut().for_each(|arrivals| arrivals.count(count));
            }
            Message::End => *self.arrivals.lock() = None,
            Message::Remaining { remaining, finishing } => {
                for (index, connections) in remaining {
                    let finishing = finishing.iter().find(|it| it.0 == index).map_or(0, |it| it.1);
                    if let Some(heir) = heir_of(&mut heirs, index) {
                        heir.set_held(Held { connections, finishing });
                    }
                }
            }
            Message::Link { roles, takes_close, in_batches } => {
                let channel =
                    Channel::inherit(descriptors.pop().ok_or(HandoverError::Descriptors)?)?;
                let mut linked = Vec::new();
                for LinkedRole { role, earlier, connections, finishing } in roles {
                    let heir = heir_of(&mut heirs, role).ok_or_else(unexpected)?;
                    linked.push((earlier, heir.role.clone(), Held { connections, finishing }));
                }
                drop(heirs);
                // The new link counts them before this one ceases to, so that the record never lacks them.
                follow(Predecessor { channel, takes_close, in_batches }, linked.clone());
                let mut heirs = self.roles.lock();
                for (_, role, held) in linked {
                    let same = heirs.iter_mut().filter(|heir| Arc::ptr_eq(&heir.role, &role));
                    same.for_each(|heir| heir.set_held(heir.held.without(held)));
                }
            }
            _ => return Err(unexpected()),
        }
        Ok(())
    }

    /// What the predecessor has yet to be told.
    fn news(&self) -> Vec<Message> {
        let mut messages = Vec::new();
        for Heir { index, role, told, .. } in self.roles.lock().iter_mut() {
            let is_closing = |health| matches!(health, Health::Down(outage) if outage.close);
            let now = Told {
                registered: role.server().is_none_or(|server| server.has_replaced_record()),
                stopping: role.stop.is_cancelled(),
                closing: self.predecessor.takes_close
                    && role.server().is_some_and(|server| is_closing(server.health())),
            };
            let role = *index;
            messages.extend(
                (now.registered && !told.registered).then_some(Message::Registered { role }),
            );
            messages.extend((now.stopping && !told.stopping).then_some(Message::Stopping { role }));
            messages.extend((now.closing && !told.closing).then_some(Message::Close { role }));
            *told = now;
        }
        messages
    }
}

impl Heir {
    fn set_held(&mut self, held: Held) {
        self.role.change_left_behind(std::mem::replace(&mut self.held, held), held);
    }

    fn index_among(&self, offered: &Offered) -> Option<usize> {
        offered.iter().find(|(_, role)| Arc::ptr_eq(role, &self.role)).map(|(index, _)| *index)
    }
}

impl Drop for Heir {
    fn drop(&mut self) {
        self.set_held(Held::default());
    }
}

fn heir_of(heirs: &mut [Heir], index: usize) -> Option<&mut Heir> {
    heirs.iter_mut().find(|heir| heir.index == index)
}

/// Pairs each of `streams` with its two `sockets`.
pub(super) fn with_sockets(
    streams: Vec<SavedStream>,
    sockets: Vec<OwnedFd>,
) -> Result<SavedStreams, HandoverError> {
    if sockets.len() != 2 * streams.len() {
        return Err(HandoverError::Descriptors);
    }
    let mut sockets = sockets.into_iter();
    Ok(streams.into_iter().map_while(|it| Some(([sockets.next()?, sockets.next()?], it))).collect())
}
