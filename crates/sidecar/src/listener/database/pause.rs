//! Holding a listener's transactions for `zklb pause`, and confirming that none is open.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use zklb_log::always;
use zklb_net::sys;
use zklb_registry::{PauseOrder, PauseReport, Pauses};

use crate::relay::jobs::Jobs;

/// How long the end of a pause waits for the listener to learn the roles.
const CATCH_UP_WITHIN: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct PauseGate {
    /// The number of the pause in force, or zero. This copy is read for each request.
    number: AtomicU64,
    /// Its receivers are told only of changes during a pause, and of its end.
    tally: watch::Sender<Tally>,
}

#[derive(Clone, Copy, Default)]
struct Tally {
    number: Option<u64>,
    /// The latest pause that has been obeyed, which must not begin again once its time is up.
    latest: Option<u64>,
    connections: u32,
    /// How many of the connections have come to rest in this pause, and how many of those are pinned.
    resting: u32,
    pinned: u32,
}

/// How one connection counts in the gate. Its owner must [give it back](PauseGate::leave).
#[derive(Default)]
pub(super) struct Ticket {
    /// The pause in which it counts as resting, and whether it counts as pinned.
    rest: Option<(u64, bool)>,
}

impl PauseGate {
    pub(super) fn number(&self) -> Option<u64> {
        Some(self.number.load(Ordering::SeqCst)).filter(|number| *number != 0)
    }

    /// Waits until no pause is in force.
    pub(super) async fn opened(&self) {
        let _ = self.tally.subscribe().wait_for(|tally| tally.number.is_none()).await;
    }

    /// Counts a connection as one that must come to rest.
    pub(super) fn enter(&self) -> Ticket {
        self.update(|tally| tally.connections += 1);
        Ticket::default()
    }

    pub(super) fn leave(&self, ticket: &mut Ticket) {
        self.set_rest(ticket, None);
        self.update(|tally| tally.connections -= 1);
    }

    /// Says in which pause a connection rests, if in any, and whether it is pinned.
    pub(super) fn set_rest(&self, ticket: &mut Ticket, rest: Option<(u64, bool)>) {
        let before = std::mem::replace(&mut ticket.rest, rest);
        if before == rest {
            return;
        }
        self.update(|tally| {
            for (rest, step) in [(before, -1), (rest, 1)] {
                if let Some((_, is_pinned)) =
                    rest.filter(|(number, _)| tally.number == Some(*number))
                {
                    tally.resting = tally.resting.saturating_add_signed(step);
                    tally.pinned = tally.pinned.saturating_add_signed(step * i32::from(is_pinned));
                }
            }
        });
    }

    fn update(&self, change: impl FnOnce(&mut Tally)) {
        self.tally.send_if_modified(|tally| {
            change(tally);
            tally.number.is_some()
        });
    }

    /// Puts `order` in force, unless it has been in force before.
    pub(super) fn obey(&self, order: Option<PauseOrder>) {
        let number = order.map(|it| it.number);
        self.tally.send_if_modified(|tally| {
            let is_new = number != tally.number && (number.is_none() || number != tally.latest);
            if is_new {
                self.number.store(number.unwrap_or(0), Ordering::SeqCst);
                *tally = Tally {
                    number,
                    latest: number.or(tally.latest),
                    resting: 0,
                    pinned: 0,
                    ..*tally
                };
            }
            is_new
        });
    }

    /// Obeys the `orders`, and publishes how far the listener on `address` has come. Before it resumes, it waits
    /// for `catch_up`.
    pub(super) async fn follow<CatchUp: Future>(
        &self,
        pauses: &Pauses,
        orders: watch::Receiver<Option<PauseOrder>>,
        address: SocketAddr,
        jobs: &Jobs,
        catch_up: impl Fn() -> CatchUp,
    ) -> Infallible {
        let report = PauseReport {
            host: sys::host_name(),
            listen: address.to_string(),
            ..PauseReport::default()
        };
        let (reports, published) = watch::channel(report);
        let count = async {
            let mut tallies = self.tally.subscribe();
            loop {
                let Tally { number, connections, resting, pinned, .. } =
                    *tallies.borrow_and_update();
                let busy = number.map_or(0, |_| connections.saturating_sub(resting));
                reports.send_modify(|it| (it.number, it.busy, it.pinned) = (number, busy, pinned));
                let _ = tallies.changed().await;
            }
        };
        tokio::join!(pauses.report(published), count, self.keep_obeying(orders, jobs, catch_up)).2
    }

    async fn keep_obeying<CatchUp: Future>(
        &self,
        mut orders: watch::Receiver<Option<PauseOrder>>,
        jobs: &Jobs,
        catch_up: impl Fn() -> CatchUp,
    ) -> Infallible {
        loop {
            let Ok(Some(order)) = orders.wait_for(Option::is_some).await.map(|it| *it) else {
                return pending().await;
            };
            let has_ended =
                |now: &Option<PauseOrder>| now.is_none_or(|it| it.number != order.number);
            self.obey(Some(order));
            jobs.review();
            always!(INFO, "holding new transactions, for a pause of {:?} at most", order.limit());
            match timeout(order.limit(), orders.wait_for(has_ended)).await.map(drop) {
                Ok(()) => always!(INFO, "resuming"),
                Err(_) => always!(WARN, "resuming, because the pause has reached its limit"),
            }
            let _ = timeout(CATCH_UP_WITHIN, catch_up()).await;
            self.obey(None);
            jobs.review();
            let _ = orders.wait_for(has_ended).await;
        }
    }
}
