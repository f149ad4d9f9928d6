//! An active/standby server's time as the leader, which its sessions must not outlast.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use tokio_util::sync::CancellationToken;
use zklb_election::Leadership;

/// One term of leadership. Every session holds a clone, so the leadership is not resigned before the last handler is
/// gone.
#[derive(Clone, Debug)]
pub(crate) struct Term {
    pub(crate) leadership: Arc<Leadership>,
    /// Cancelled at the end of the term. It wakes idle sessions, so that they need no timer each.
    pub(crate) ended: CancellationToken,
}

impl Term {
    pub(crate) fn new(leadership: Leadership) -> Self {
        Self { leadership: Arc::new(leadership), ended: CancellationToken::new() }
    }

    /// Runs `session`, but never polls it after the lease has ended. Each poll checks the clock, because after the
    /// process has been paused, a request can be ready before any timer has fired.
    pub(crate) async fn run_while_leading(self, session: impl Future<Output = ()>) {
        let ended = self.ended.child_token();
        let mut session = pin!(session);
        let while_leading = poll_fn(|cx| match self.leadership.is_leader() {
            true => session.as_mut().poll(cx),
            false => Poll::Ready(()),
        });
        ended.run_until_cancelled(while_leading).await;
    }
}
