//! The line in which a process's searches wait while a whole wave of others is under way.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Half of a server's default `--max-handshakes`.
const WAVE_PER_SERVER: usize = 512;
/// A TLS handshake costs ten times as much, and a server gives each only so long while others wait.
const TLS_WAVE_PER_SERVER: usize = 64;
/// A failover's handshakes queue behind those under way, in this process's own runtime.
const LARGEST_WAVE: usize = 2048;

/// The order in which searches leave the line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    Failover,
    Drain,
    New,
    Rebalance,
}

#[derive(Clone, Default)]
pub(super) struct SearchQueue(Arc<Mutex<Line>>);

#[derive(Default)]
struct Line {
    running: usize,
    limit: usize,
    /// By priority. A search that has been cancelled is dropped when it comes up.
    waiting: [VecDeque<oneshot::Sender<Turn>>; 4],
}

/// The right to run one search.
pub(super) struct Turn(Option<SearchQueue>);

/// The most searches that a process runs at once.
pub(super) fn wave_size(servers: usize, uses_tls: bool) -> usize {
    let each = if uses_tls { TLS_WAVE_PER_SERVER } else { WAVE_PER_SERVER };
    (servers * each).clamp(each, LARGEST_WAVE)
}

impl SearchQueue {
    /// Waits until fewer than `limit` searches run, and none that goes first waits. Safe to cancel.
    pub(super) async fn turn(&self, priority: Priority, limit: usize) -> Option<Turn> {
        let turn = {
            let mut line = self.0.lock();
            line.limit = limit;
            self.admit(&mut line);
            if line.running < limit {
                line.running += 1;
                return Some(Turn(Some(self.clone())));
            }
            let (sender, turn) = oneshot::channel();
            line.waiting[priority as usize].push_back(sender);
            turn
        };
        turn.await.ok()
    }

    pub(super) fn running(&self) -> usize {
        self.0.lock().running
    }

    fn admit(&self, line: &mut Line) {
        while line.running < line.limit
            && let Some(next) = line.waiting.iter_mut().find_map(VecDeque::pop_front)
        {
            match next.send(Turn(Some(self.clone()))) {
                Ok(()) => line.running += 1,
                Err(mut unwanted) => unwanted.0 = None,
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(queue) = &self.0 {
            let mut line = queue.0.lock();
            line.running -= 1;
            queue.admit(&mut line);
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
        let mut line = Vec::from([Failover, Rebalance, New, Drain, Failover, New].map(join));
        assert!(line.iter_mut().all(|(_, search)| search.now_or_never().is_none()));
        drop(line.remove(0));

        let mut order = Vec::new();
        while turn.take().is_some() && !line.is_empty() {
            line.retain_mut(|(priority, search)| {
                let Some(next) = search.now_or_never() else { return true };
                turn = next;
                order.push(*priority);
                false
            });
        }
        assert_eq!((order, queue.running()), (vec![Failover, Drain, New, New, Rebalance], 0));
    }
}
