//! Whether a WebSocket's client awaits a reply. The protocol marks none, so this goes by counting messages.

use std::time::{Duration, Instant};

use crate::timing::{Request, Urgency};

/// A message that has had no answer for this long is taken to need none.
const LONGEST_REPLY: Duration = Duration::from_secs(30);
/// How long a [prompt](Urgency::Prompt) move waits for an answer.
const PROMPT_REPLY: Duration = Duration::from_secs(5);

/// Each of the client's messages is owed one from the server. A server that has been sending more for each, such as an
/// acknowledgement ahead of the reply, is expected to do so again.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Replies {
    /// How many of the client's messages have had no message in return.
    pub(crate) unanswered: u32,
    /// The server's messages since the client's last one.
    heard: u32,
    /// The server's messages between each two of the client's last three.
    heard_before: [u32; 2],
    wait: Option<Wait>,
}

#[derive(Clone, Copy, Debug)]
struct Wait {
    /// Since when there has always been a message unanswered.
    since: Instant,
    last_request_at: Instant,
}

impl Replies {
    /// For a connection from another process, with so many messages `unanswered`.
    pub(crate) fn restore(unanswered: u32, now: Instant) -> Self {
        let wait = Some(Wait { since: now, last_request_at: now });
        Self { unanswered, wait, ..Self::default() }
    }

    pub(super) fn note_request(&mut self, now: Instant) {
        let is_current =
            |it: &Wait| self.unanswered > 0 && now < it.last_request_at + LONGEST_REPLY;
        let earlier = self.wait.filter(is_current);
        *self = Self {
            unanswered: earlier.map_or(1, |_| self.unanswered.saturating_add(1)),
            heard: 0,
            heard_before: [self.heard_before[1], self.heard],
            wait: Some(Wait { since: earlier.map_or(now, |it| it.since), last_request_at: now }),
        };
    }

    pub(super) fn note_reply(&mut self) {
        self.unanswered = self.unanswered.saturating_sub(1);
        self.heard = self.heard.saturating_add(1);
    }

    pub(super) fn is_awaited(&self) -> bool {
        let [earlier, later] = self.heard_before;
        self.unanswered > 0 || self.heard < earlier.min(later)
    }

    /// When `request` stops waiting for the reply that is awaited, if one is. A client that keeps sending messages
    /// which need no answer is not waited for anew with each.
    pub(super) fn given_up_at(&self, request: Request) -> Option<Instant> {
        let Wait { since, last_request_at } = self.wait.filter(|_| self.is_awaited())?;
        let longest =
            if request.urgency == Urgency::Patient { LONGEST_REPLY } else { PROMPT_REPLY };
        Some(last_request_at.min(since.max(request.since)) + longest)
    }
}
