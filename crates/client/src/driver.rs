//! The task behind a session: hold a server for as long as it lasts, then find the next.

mod relocation;
mod requests;

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, Sleep, sleep};
use zklb_balance::{Affinity, Offer, failover_jitter};
use zklb_registry::Address;
use zklb_wire::{Farewell, Frame, LinkError, SessionId};
use zklb_zk::pauses;

use crate::calls::Calls;
use crate::dial::Placed;
use crate::error::CallError;
use crate::events::{Event, Loss, Outlet};
use crate::placer::Placer;
use crate::search::Purpose;
use crate::session::{Command, Session};
use crate::shared_roster::Ring;

/// A session that keeps losing servers sooner than this backs off between them.
const SETTLED_AFTER: Duration = Duration::from_secs(1);

/// Why a server is held no longer.
enum End {
    /// The application is done with the session.
    Done,
    /// The server has answered our leave.
    Released,
    Lost(Loss),
}

pub(crate) struct Driver {
    id: SessionId,
    affinity: Affinity<Address>,
    placer: Arc<Placer>,
    commands: mpsc::UnboundedReceiver<Command>,
    server: watch::Sender<Option<Address>>,
    outlet: Outlet,
    calls: Calls,
    /// Made when a call first has a deadline or a retry.
    alarm: Option<Pin<Box<Sleep>>>,
    closing: bool,
    /// What the handler has left for the next one.
    state: Bytes,
    /// An offer that has yet to be taken up.
    offer: Option<Offer>,
    /// Set while requests wait for the next server, though this one is still there.
    leaving: bool,
    /// When to ask the roster's advice again. `None` is now.
    ring: Option<Ring>,
    /// Set while it should flee, and cannot.
    stranded: bool,
    /// Whether the server has been told to make no more offers.
    said_bound: bool,
}

impl Driver {
    /// The task ends when the session is closed, or when it and all its replies are dropped.
    pub(crate) fn spawn(
        id: SessionId,
        affinity: Affinity<Address>,
        placer: Arc<Placer>,
        placed: Placed,
        outlet: Outlet,
    ) -> Session {
        let (sender, commands) = mpsc::unbounded_channel();
        let (server, watcher) = watch::channel(Some(placed.claim.server.clone()));
        let driver = Self {
            id,
            affinity,
            placer: placer.clone(),
            commands,
            server,
            outlet,
            calls: Calls::default(),
            alarm: None,
            closing: false,
            state: Bytes::new(),
            offer: None,
            leaving: false,
            ring: None,
            stranded: false,
            said_bound: false,
        };
        tokio::spawn(driver.run(placed));
        Session::new(id, placer, sender, watcher)
    }

    async fn run(mut self, mut placed: Placed) -> Option<()> {
        let (mut pause, mut flapping) = (pauses(), false);
        loop {
            let held_since = Instant::now();
            let cause = match self.hold(&mut placed).await {
                End::Done => return None,
                End::Released => Loss::Broken("a goodbye came out of turn".into()),
                End::Lost(cause) => cause,
            };
            let noticed = Instant::now();
            let (from, mut delay) = self.hang_up(placed, &cause);

            let settled = noticed - held_since >= SETTLED_AFTER;
            if settled {
                pause = pauses();
            } else if flapping && cause != Loss::Drained {
                delay += pause();
            }
            flapping = !settled;
            placed = Box::pin(self.find_server(delay)).await?;

            let to = self.arrive(&placed);
            let silence = if let Loss::Silent(silence) = cause { silence } else { Duration::ZERO };
            let after = silence + noticed.elapsed();
            if let Some(meters) = self.placer.meters.get() {
                meters.resumed(&cause, after);
            }
            self.outlet.emit(Event::Resumed { from, to, cause, after });
        }
    }

    /// Holds the server, and each that the session moves to.
    async fn hold(&mut self, placed: &mut Placed) -> End {
        loop {
            let moved = match self.hold_until(placed, Self::poll_errand).await {
                // Boxed, so that a session at rest does not carry a search.
                Ok(errand) => Box::pin(self.relocate(placed, errand)).await,
                Err(end) => Err(end),
            };
            self.leaving = false;
            if let Err(end) = moved {
                return end;
            }
        }
    }

    /// Forgets what held only for the last server, and returns the new one.
    fn arrive(&mut self, placed: &Placed) -> Address {
        (self.offer, self.ring, self.stranded, self.said_bound) = (None, None, false, false);
        self.server.send_replace(Some(placed.claim.server.clone()));
        placed.claim.server.clone()
    }

    /// Serves the session until `outcome` gives one.
    fn hold_until<T>(
        &mut self,
        placed: &mut Placed,
        mut outcome: impl FnMut(&mut Self, &mut Context<'_>, &mut Placed) -> Option<T>,
    ) -> impl Future<Output = Result<T, End>> {
        poll_fn(move |cx| match self.poll_hold(cx, placed) {
            Poll::Ready(end) => Poll::Ready(Err(end)),
            Poll::Pending => {
                outcome(self, cx, placed).map_or(Poll::Pending, |value| Poll::Ready(Ok(value)))
            }
        })
    }

    /// Takes in new calls. Ready when the application is done with the session.
    fn poll_done(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Poll::Ready(command) = self.commands.poll_recv(cx) {
            match command {
                Some(Command::Call(mut call)) if self.closing => call.end(Err(CallError::Closed)),
                Some(Command::Call(call)) => self.calls.push(call),
                Some(Command::Close) => self.closing = true,
                None => return Poll::Ready(()),
            }
        }
        self.keep_time(cx);
        if self.closing && self.calls.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }

    fn poll_hold(&mut self, cx: &mut Context<'_>, placed: &mut Placed) -> Poll<End> {
        let now = Instant::now();
        // Reading comes first, so that no request is written to a server already known to be gone.
        let listening = loop {
            if self.outlet.poll_room(cx).is_pending() {
                break Ok(false);
            }
            let Poll::Ready(frame) = placed.link.poll_recv(cx) else { break Ok(true) };
            if let Err(end) = frame.map_err(End::from).and_then(|frame| self.receive(frame, now)) {
                break Err(end);
            }
        };
        self.retry(now);
        let abandoned = self.poll_done(cx).is_ready();
        self.report(&placed.claim.server, now);
        let listening = match listening {
            Ok(listening) => listening,
            Err(end) => return Poll::Ready(end),
        };
        if !self.leaving {
            self.send(placed, now);
        }
        if abandoned || self.closing && self.calls.is_empty() {
            return Poll::Ready(End::Done);
        }
        match placed.link.upkeep(cx, listening) {
            Ok(()) => Poll::Pending,
            Err(error) => Poll::Ready(error.into()),
        }
    }

    fn receive(&mut self, frame: Frame, now: Instant) -> Result<(), End> {
        let lost = |loss| Err(End::Lost(loss));
        match frame {
            Frame::Push(payload) => self.outlet.emit(Event::Push(payload)),
            Frame::Reply { id, status, payload } => {
                if !self.calls.answer(id, status, payload, now) {
                    return lost(Loss::Broken("a reply came out of turn".into()));
                }
            }
            Frame::State(state) => self.state = state,
            Frame::Move { level, load } => self.offer = Some(Offer { level, load }),
            Frame::Goodbye { farewell: Farewell::Moved, .. } => return Err(End::Released),
            Frame::Goodbye { farewell: Farewell::Draining, .. } => return lost(Loss::Drained),
            Frame::Goodbye { message, .. } => return lost(Loss::Dismissed(message)),
            _ => return lost(Loss::Broken("an unexpected frame came".into())),
        }
        Ok(())
    }

    /// Returns the server, and how long to let its other clients go first.
    fn hang_up(&mut self, Placed { link, claim, .. }: Placed, cause: &Loss) -> (Address, Duration) {
        let said_goodbye = matches!(cause, Loss::Drained | Loss::Dismissed(_));
        self.calls.take_back(if said_goodbye { 0 } else { link.written() });

        let server = claim.server.clone();
        self.server.send_replace(None);
        self.outlet.emit(Event::Lost { server: server.clone(), cause: cause.clone() });
        drop(claim);

        let mut roster = self.placer.view.roster.lock();
        // A closed connection may be our own fault, and a dead server refuses the next dial at once.
        if matches!(cause, Loss::Silent(_) | Loss::Drained) {
            roster.avoid(&server, std::time::Instant::now());
        }
        let delay = failover_jitter(roster.others(&server), &mut Rng::new());
        (server, delay)
    }

    /// Searches until it succeeds or the application is done. After the connect timeout, calls fail
    /// whenever searches do; merely standing in line behind other sessions fails none.
    async fn find_server(&mut self, delay: Duration) -> Option<Placed> {
        let (placer, id, state) = (self.placer.clone(), self.id, self.state.clone());
        let key = self.affinity.key().clone();
        let mut search = pin!(async {
            if !delay.is_zero() {
                sleep(delay).await;
            }
            placer.place(Purpose::Session(id, state), key).await
        });
        let mut patience = pin!(sleep(placer.connect_timeout()));
        poll_fn(|cx| {
            if self.poll_done(cx).is_ready() {
                return Poll::Ready(None);
            }
            if self.outlet.poll_room(cx).is_ready()
                && let Poll::Ready(placed) = search.as_mut().poll(cx)
            {
                return Poll::Ready(Some(placed));
            }
            if patience.as_mut().poll(cx).is_ready()
                && let Some(obstacle) = placer.obstacle()
            {
                self.calls.fail_waiting(&CallError::Unavailable(obstacle));
            }
            self.poll_done(cx).map(|()| None)
        })
        .await
    }
}

impl From<LinkError> for End {
    fn from(error: LinkError) -> Self {
        Self::Lost(match error {
            LinkError::Silent(silence) => Loss::Silent(silence),
            other => Loss::Broken(other.to_string()),
        })
    }
}
