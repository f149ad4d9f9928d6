//! The requests that a session has accepted and not yet begun.

use std::collections::VecDeque;

use super::request::Request;

const MAX_REQUESTS: usize = 256;
const MAX_BYTES: usize = 256 * 1024;

/// A bounded queue of requests. It holds no memory while it is empty.
#[derive(Debug, Default)]
pub(crate) struct Inbox {
    requests: VecDeque<Request>,
    bytes: usize,
}

impl Inbox {
    /// Whether another request may be read. Without room the session stops reading, and TCP pushes back on the client.
    pub(crate) fn has_room(&self) -> bool {
        self.requests.len() < MAX_REQUESTS && self.bytes < MAX_BYTES
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn contains(&self, id: u64) -> bool {
        self.requests.iter().any(|request| request.id == id)
    }

    pub(crate) fn next_is_for_stream(&self) -> bool {
        self.requests.front().is_some_and(|request| request.stream.is_some())
    }

    pub(crate) fn push(&mut self, request: Request) {
        self.bytes += request.size();
        self.requests.push_back(request);
    }

    pub(crate) fn pop(&mut self) -> Option<Request> {
        let request = self.requests.pop_front()?;
        self.bytes -= request.size();
        if self.requests.is_empty() {
            *self = Self::default();
        }
        Some(request)
    }
}
