//! The handler that shows what a move carries along. The simulation's scenarios use it too.

use std::time::Duration;

use tokio::time::sleep;
use zklb_server::{Bytes, Failure, Handler, Request, Session};

/// Counts the requests of its session across servers, and the handlers that it has had.
pub(super) struct Counter {
    session: Session,
    requests: u8,
    handlers: u8,
}

impl Counter {
    pub(super) fn new(session: Session) -> Self {
        let state = session.state_from_client().map_or([0, 0], |state| [state[0], state[1]]);
        Self { session, requests: state[0], handlers: state[1] }
    }
}

impl Handler for Counter {
    async fn handle(&mut self, request: Request) -> Result<Bytes, Failure> {
        sleep(Duration::from_millis(str::from_utf8(request.payload())?.parse()?)).await;
        self.requests += 1;
        self.session.leave_state(vec![self.requests, self.handlers])?;
        self.session.push(vec![self.requests]).await?;
        Ok(vec![self.requests, self.handlers].into())
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        let _ = self.session.leave_state(vec![self.requests, self.handlers + 1]);
    }
}
