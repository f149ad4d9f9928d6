//! A semaphore with priorities, which bounds the searches that one process runs at once.
//!
//! A wave must fit the servers' backlogs and their limits on handshakes. Searches beyond that wait here, and
//! failovers go first.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The searches that may run for each known server: half of a server's default `--max-handshakes`.
const WAVE_PER_SERVER: usize = 512;
/// The limit for each server with TLS. Such a handshake costs ten times as much, and a server times out those that
/// wait too long.
const TLS_WAVE_PER_SERVER: usize = 64;
/// The limit however many servers there are, because a failover's handshakes queue behind those under way in this
/// process's own runtime.
const LARGEST_WAVE: usize = 2048;

/// The order in which searches leave the queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    Failover,
    Drain,
    New,
    Rebalance,
}

#[derive(Clone, Default)]
pub(super) struct SearchQueue(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    running: usize,
    limit: usize,
    /// One queue for each priority. A cancelled search is skipped when it reaches the front.
    waiting: [VecDeque<oneshot::Sender<Turn>>; 4],
}

/// A permit to run one search.
pub(super) struct Turn(Option<SearchQueue>);

/// The most searches that a process runs at once.
pub(super) fn wave_size(servers: usize, uses_tls: bool) -> usize {
    let each = if uses_tls { TLS_WAVE_PER_SERVER } else { WAVE_PER_SERVER };
    (servers * each).clamp(each, LARGEST_WAVE)
}

impl SearchQueue {
    /// Waits until fewer than `limit` searches run, and none is ahead in the queue. Safe to cancel.
    pub(super) async fn turn(&self, priority: Priority, limit: usize) -> Option<Turn> {
        let turn = {
            let mut state = self.0.lock();
            state.limit = limit;
            self.admit(&mut state);
            if state.running < limit {
                state.running += 1;
                return Some(Turn(Some(self.clone())));
            }
            let (sender, turn) = oneshot::channel();
            state.waiting[priority as usize].push_back(sender);
            turn
        };
        turn.await.ok()
    }

    pub(super) fn running(&self) -> usize {
        self.0.lock().running
    }

    fn admit(&self, state: &mut State) {
        while state.running < state.limit
            && let Some(next) = state.waiting.iter_mut().find_map(VecDeque::pop_front)
        {
            match next.send(Turn(Some(self.clone()))) {
                Ok(()) => state.running += 1,
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(queue) = &self.0 {
            let mut state = queue.0.lock();
            state.running -= 1;
            queue.admit(&mut state);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn failovers_go_first_then_drains_then_new_sessions_and_the_cancelled_hold_nobody_up() {
        use Priority::{Drain, Failover, New, Rebalance};
        let queue = SearchQueue::default();
        let mut turn = queue.turn(Rebalance, 1).now_or_never().unwrap();
        let join = |priority| (priority, Box::pin(queue.turn(priority, 1)));
        let mut waiting = Vec::from([Failover, Rebalance, New, Drain, Failover, New].map(join));
        assert!(waiting.iter_mut().all(|(_, search)| search.now_or_never().is_none()));
        drop(waiting.remove(0));

        let mut order = Vec::new();
        while turn.take().is_some() && !waiting.is_empty() {
            waiting.retain_mut(|(priority, search)| {
                let Some(next) = search.now_or_never() else { return true };
                turn = next;
                order.push(*priority);
                false
            });
        }
        assert_eq!((order, queue.running()), (vec![Failover, Drain, New, New, Rebalance], 0));
    }
}
