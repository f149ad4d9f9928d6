//! A listener's spare connections: those that it opens to far forwarders ahead of need, so that a hello waits for
//! neither TCP nor TLS.
//!
//! It keeps one to each. Besides, every dial opens another, which ends unless it is used within a second. So their
//! number follows the rate of new connections. Pings keep the forwarder's [`Contact`] current.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep, timeout};
use zklb_balance::Contact;
use zklb_net::sys::{DescriptorBudget, SetAside, Transport};
use zklb_registry::Address;
use zklb_wire::{Frame, Hello, Link};

use super::route::{Peer, Route};

/// A service with more forwarders than this gets no spares, since each listener would ping them all.
pub(super) const MOST_SERVERS: usize = 32;
/// The most spares to one forwarder, whether open or opening.
const MOST_EACH: usize = 128;
/// How long a spare waits for a dial if it is not the forwarder's only one.
const SURPLUS_FOR: Duration = Duration::from_secs(1);
/// For this long after a dial, the pings come often enough for early data.
const BUSY_FOR: Duration = Duration::from_secs(10);
const IDLE_PINGS: Duration = Duration::from_secs(2);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// A forwarder that holds no spare, such as one of an earlier release, is not asked again for this long.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// The same after a goodbye, since a successor may have the port.
const RETRY_AFTER_GOODBYE: Duration = Duration::from_secs(1);

/// Asks the task of a spare for its link.
type Request = oneshot::Sender<Link<Transport>>;

#[derive(Default)]
pub(super) struct Spares {
    table: Mutex<Table>,
    /// Notified at the first dial after a pause.
    got_busy: Notify,
}

#[derive(Default)]
struct Table {
    servers: BTreeMap<Address, Forwarder>,
    dialled_at: Option<Instant>,
}

#[derive(Default)]
struct Forwarder {
    contact: Contact,
    /// The spares that are open, the oldest first, and some that have ended.
    open: VecDeque<oneshot::Sender<Request>>,
    /// The task of each spare holds a clone.
    tasks: Arc<()>,
    /// Set from a failure to open a spare until a success.
    retry_at: Option<Instant>,
}

/// The right to open one more spare.
pub(super) struct Permit {
    server: Address,
    _task: Arc<()>,
    _descriptor: SetAside,
}

impl Forwarder {
    fn count(&self) -> usize {
        Arc::strong_count(&self.tasks) - 1
    }

    fn is_far(&self, server: &Address) -> bool {
        self.contact.is_far(server.host().is_loopback())
    }

    fn permit(&self, server: &Address, most: usize) -> Option<Permit> {
        let is_wanted = self.count() < most
            && self.is_far(server)
            && self.retry_at.is_none_or(|at| at <= Instant::now());
        let _descriptor = is_wanted.then(|| SetAside::if_plentiful(1))??;
        Some(Permit { server: server.clone(), _task: self.tasks.clone(), _descriptor })
    }
}

impl Table {
    fn is_busy(&self) -> bool {
        self.dialled_at.is_some_and(|at| at.elapsed() < BUSY_FOR)
    }
}

impl Spares {
    /// Keeps spares to `servers` and to no others. Returns a permit for each that lacks one.
    pub(super) fn keep_to(&self, servers: Vec<Address>) -> Vec<Permit> {
        let known = &mut self.table.lock().servers;
        known.retain(|server, _| servers.contains(server));
        let permit = |it: Address| known.entry(it.clone()).or_default().permit(&it, 1);
        servers.into_iter().filter_map(permit).collect()
    }

    /// Takes in that `server` is being dialled for a stream. Returns a permit to replace the spare that this takes.
    pub(super) fn dialling(&self, server: &Address) -> Option<Permit> {
        let mut table = self.table.lock();
        let permit = table.servers.get(server)?.permit(server, MOST_EACH);
        if !table.is_busy() {
            self.got_busy.notify_waiters();
        }
        table.dialled_at = Some(Instant::now());
        permit
    }

    /// Takes an open spare, unless `server` owes an answer. Its spares may then have been cut unnoticed.
    pub(super) async fn take(&self, server: &Address) -> Option<Link<Transport>> {
        let is_usable = |it: &&mut Forwarder| !it.contact.is_overdue(Instant::now().into());
        loop {
            let spare = self.with(server, |it| Some(it).filter(is_usable)?.open.pop_front())??;
            let (request, link) = oneshot::channel();
            if spare.send(request).is_ok()
                && let Ok(link) = link.await
            {
                return Some(link);
            }
        }
    }

    /// Whether a client's bytes may go to `server` ahead of its welcome. Only a forwarder that holds spares is known to
    /// take care that its refusal arrives.
    pub(super) fn allows_early_data(&self, server: &Address) -> bool {
        let allows = |it: &mut Forwarder| {
            it.is_far(server)
                && it.retry_at.is_none()
                && it.count() > 0
                && it.contact.is_responsive(Instant::now().into())
        };
        self.with(server, allows).unwrap_or(false)
    }

    /// Whether there is a spare to any server.
    pub(super) fn exist(&self) -> bool {
        self.table.lock().servers.values().any(|it| it.count() > 0)
    }

    /// Records that `server` is being sent a hello or a ping, and returns the time.
    pub(super) fn asked(&self, server: &Address) -> Instant {
        let now = Instant::now();
        self.with(server, |it| it.contact.asked(now.into()));
        now
    }

    pub(super) fn answered(&self, server: &Address, asked_at: Instant) {
        self.with(server, |it| it.contact.answered(asked_at.into(), Instant::now().into()));
    }

    /// Opens a spare with `hello`, and keeps it until it is taken or of no more use.
    pub(super) async fn keep(&self, permit: Permit, route: &Route, hello: Hello) {
        let server = &permit.server;
        let opening = timeout(ANSWER_WITHIN, self.open(server, route, hello));
        let (link, pause) = match opening.await {
            Ok(Some((link, Frame::Pong))) => (Some(link), None),
            Ok(Some((_, Frame::Goodbye { .. }))) => (None, Some(RETRY_AFTER_GOODBYE)),
            _ => (None, Some(RETRY_AFTER)),
        };
        let (spare, wanted) = oneshot::channel();
        self.with(server, |it| {
            it.retry_at = pause.map(|pause| Instant::now() + pause);
            it.open.retain(|spare| !spare.is_closed());
            it.open.extend(it.is_far(server).then_some(spare));
        });
        let Some(mut link) = link else { return };
        let request = tokio::select! {
            biased;
            request = wanted => request.ok(),
            _ = self.ping(server, &mut link) => None,
        };
        if let Some(request) = request {
            let _ = request.send(link);
        }
    }

    async fn open(
        &self,
        server: &Address,
        route: &Route,
        hello: Hello,
    ) -> Option<(Link<Transport>, Frame)> {
        let mut link = route.connect(server, &mut false, Peer::Zklb).await.ok()?;
        let answer = self.ask(server, &mut link, hello.into()).await?;
        Some((link, answer))
    }

    /// Pings for as long as the spare is the only one to `server`, and that is far and answers.
    async fn ping(&self, server: &Address, link: &mut Link<Transport>) -> Option<()> {
        let opened_at = Instant::now();
        loop {
            let got_busy = self.got_busy.notified();
            let pause = if self.table.lock().is_busy() { Contact::ASK_EVERY } else { IDLE_PINGS };
            tokio::select! {
                _goodbye = link.recv() => return None,
                () = got_busy => {}
                () = sleep(pause) => {}
            }
            let is_surplus = |it: &mut Forwarder| {
                it.open.retain(|spare| !spare.is_closed());
                it.open.len() > 1 && opened_at.elapsed() >= SURPLUS_FOR
            };
            if self.with(server, |it| is_surplus(it) || !it.is_far(server))? {
                return None;
            }
            let answer =
                timeout(ANSWER_WITHIN, self.ask(server, link, Frame::Ping)).await.ok()??;
            if answer != Frame::Pong || !DescriptorBudget::is_plentiful() {
                return None;
            }
        }
    }

    /// Sends `question`, and returns the answer. Only a pong shows that the forwarder is responsive.
    async fn ask(
        &self,
        server: &Address,
        link: &mut Link<Transport>,
        question: Frame,
    ) -> Option<Frame> {
        let asked_at = self.asked(server);
        link.queue(question);
        let answer = link.recv().await.ok()?;
        if answer == Frame::Pong {
            self.answered(server, asked_at);
        }
        Some(answer)
    }

    fn with<T>(&self, server: &Address, work: impl FnOnce(&mut Forwarder) -> T) -> Option<T> {
        self.table.lock().servers.get_mut(server).map(work)
    }
}
