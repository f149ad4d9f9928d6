//! Redis's protocol, RESP2 and RESP3.
//!
//! All of a connection's state shows in its commands, each of which takes effect here when the server has accepted
//! it. Only a command that is known to leave no other state lets the connection move.
//!
//! A primary that becomes a replica refuses the writes that it has been holding. Those have not run, so the
//! session keeps the refusals from the client, and the commands go to the new primary in their order.

mod check;
mod commands;
mod journal;
mod resp;
mod retry;
mod scripts;
mod state;

use std::mem;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(super) use self::check::sight;
pub use self::check::{Login, check};
use self::commands::{Kind, classify};
use self::journal::{Journal, LONGEST_COMMAND};
use self::resp::{Arguments, Values, converse};
use self::retry::{Retry, Verdict};
pub use self::scripts::Scripts;
use self::state::State;
use super::session::{self, Sighting, Snapshot};
use super::{Blob, Error, Link, Pin, Socket};
use crate::{History, Peer, Requests, Role};

/// The first byte of a TLS handshake, which no command begins with.
const TLS_HANDSHAKE: u8 = 0x16;
/// This much of a reply tells whether its command has succeeded, and any cursor.
const REPLY_START: usize = 64;

/// One Redis connection.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Session {
    requests: Values,
    responses: Values,
    /// The start of a command that has come in several pieces.
    command: Blob,
    /// The start of a reply that has come in several pieces.
    reply: Blob,
    journal: Journal,
    state: State,
    /// Set once the bytes are passed untouched.
    unfollowed: Option<Pin>,
    /// How many of the next replies go to the client, whatever they say.
    unretried: u64,
    #[serde(skip)]
    retry: Option<Box<Retry>>,
    #[serde(skip)]
    scripts: Arc<Scripts>,
    #[serde(skip)]
    follows_primary: bool,
    #[serde(skip)]
    answered: Requests,
}

impl Session {
    /// Gives it the `scripts` that its listener has seen. Only a session that `follows_primary` has its refused writes
    /// sent again.
    pub fn configure(&mut self, scripts: Arc<Scripts>, follows_primary: bool) {
        self.scripts = scripts;
        self.follows_primary = follows_primary;
    }

    pub(super) fn login(&self) -> Login {
        self.state.login()
    }

    pub(super) fn has_seen_data(&self) -> bool {
        self.state.has_seen_data
    }

    /// Whether the session's primary has become a replica of `target` by a full copy, which has wiped out whatever
    /// writes `target` lacked.
    pub(super) fn may_have_lost_writes(&self, old: &Sighting, target: Option<&Sighting>) -> bool {
        let is_copy = match (&old.position.history, target.map(|it| &it.position.history)) {
            (
                History::Redis { id, previous: None },
                Some(History::Redis { id: new_id, previous }),
            ) => id == new_id && previous.is_some(),
            _ => false,
        };
        self.follows_primary && old.position.role == Role::Replica && is_copy
    }

    /// Asks for the server's position. A session that has seen no data needs none.
    pub(super) async fn read_state(
        &mut self,
        link: &mut Link<impl Socket>,
    ) -> Result<Option<Snapshot>, Error> {
        self.journal.shrink();
        match sight(link).await {
            Ok(server) => Ok(Some(Snapshot { server, postgres: None })),
            Err(Error::Refused(_)) if !self.has_seen_data() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Makes the state again on a connection that has logged in. Returns the refused commands, which are to follow.
    pub(super) async fn restore(&mut self, link: &mut Link<impl Socket>) -> Result<Vec<u8>, Error> {
        let refused_scripts = self.journal.commands().filter(|it| it.kind == Kind::EvalSha);
        for digest in refused_scripts.filter_map(|it| Arguments::of(it.bytes)?.nth(1)) {
            self.state.rely_on(digest);
        }
        self.scripts.load_missing(&self.state.scripts, link).await?;
        let (commands, count) = self.state.replay();
        converse(link, &commands, count).await?;
        self.responses = Values::default();
        self.retry = None;
        Ok(self.journal.take_all())
    }

    /// Passes the replies that were withheld to the client after all.
    pub(super) fn give_up_retry(&mut self, send: &mut dyn FnMut(&[u8])) {
        if let Some(retry) = self.retry.take() {
            self.unretried = retry.replies_begun();
            self.responses = Values::default();
            session::Session::read_responses(self, &retry.withheld, false, send);
        }
    }

    fn stop_following(&mut self, reason: Pin) {
        self.unfollowed.get_or_insert(reason);
        self.journal = Journal::default();
    }

    /// Takes in a command, of which `bytes` are the whole or the start.
    fn note_command(&mut self, bytes: &[u8]) {
        let Some(arguments) = Arguments::of(bytes) else {
            return self.stop_following(Pin::Unfollowed);
        };
        match classify(arguments) {
            None => {}
            Some(Kind::Subscribe) => self.stop_following(Pin::Subscribed),
            Some(Kind::Replicate) => self.stop_following(Pin::Replication),
            Some(Kind::Mute) => self.stop_following(Pin::Unfollowed),
            Some(kind) if self.journal.push(kind, bytes, self.follows_primary) => {}
            Some(_) => self.stop_following(Pin::TooLarge),
        }
    }

    /// Takes in a reply that goes to the client, of which `start` is enough.
    fn note_reply(&mut self, start: &[u8]) {
        if start.starts_with(b">") {
            return;
        }
        self.unretried = self.unretried.saturating_sub(1);
        self.answered.note_answer();
        if start.starts_with(b"-") {
            self.answered.note_failure();
        }
        match self.journal.front() {
            Some(command) => self.state.apply(command, start, &self.scripts),
            None => self.stop_following(Pin::Unfollowed),
        }
        self.journal.pop();
    }

    /// Reads the next piece of a reply that goes to the client, and returns its length.
    fn pass_reply(&mut self, bytes: &[u8]) -> usize {
        let Ok(length) = self.responses.advance(bytes) else {
            self.stop_following(Pin::Unfollowed);
            return bytes.len();
        };
        let is_last = self.responses.is_between_values();
        if let Some(start) = gather(&mut self.reply, &bytes[..length], is_last, REPLY_START) {
            self.note_reply(&start);
        }
        length
    }

    fn may_be_refusal(&self, next: u8) -> bool {
        next == b'-'
            && self.follows_primary
            && self.unretried == 0
            && self.responses.is_between_values()
            && self.state.can_be_retried()
    }
}

impl session::Session for Session {
    fn read_requests(&mut self, bytes: &[u8], holds: bool) -> usize {
        let mut rest = bytes;
        while let Some(&next) = rest.first().filter(|_| self.unfollowed.is_none()) {
            if self.stops_before(next, holds) {
                return bytes.len() - rest.len();
            }
            match next {
                _ if !self.requests.is_between_values() => {}
                b'*' => {}
                TLS_HANDSHAKE => self.stop_following(Pin::Encrypted),
                _ => self.requests.begin_inline(),
            }
            let Ok(length) = self.requests.advance(rest) else {
                self.stop_following(Pin::Unfollowed);
                break;
            };
            let is_last = self.requests.is_between_values();
            let piece = rest.split_off(..length).unwrap_or_default();
            if let Some(command) = gather(&mut self.command, piece, is_last, LONGEST_COMMAND) {
                self.note_command(&command);
            }
        }
        bytes.len()
    }

    fn stops_before(&self, _: u8, holds: bool) -> bool {
        // A command behind unanswered ones waits until those show whether a transaction is open.
        let can_wait = !self.journal.is_empty() || !self.state.is_in_transaction();
        self.unfollowed.is_none()
            && self.requests.is_between_values()
            && (self.retry.is_some() || holds && can_wait)
    }

    fn read_responses(&mut self, bytes: &[u8], _: bool, send: &mut dyn FnMut(&[u8])) {
        let mut rest = bytes;
        // The bytes from here on have been neither sent nor withheld.
        let mut unsent = bytes;
        while let Some(&next) = rest.first().filter(|_| self.unfollowed.is_none()) {
            if self.retry.is_none() && self.may_be_refusal(next) {
                send(&unsent[..unsent.len() - rest.len()]);
                self.retry = Some(Retry::new(self.state.is_in_multi()).into());
            }
            let Some(retry) = &mut self.retry else {
                rest = &rest[self.pass_reply(rest)..];
                continue;
            };
            let verdict = retry.read(&mut self.responses, &mut rest, &self.journal);
            unsent = rest;
            if verdict == Verdict::GiveUp {
                self.give_up_retry(send);
            }
        }
        if self.unfollowed.is_some() {
            self.give_up_retry(send);
        }
        send(unsent);
    }

    fn opaque_length(&self, source: Peer) -> usize {
        match source {
            _ if self.retry.is_some() => 0,
            _ if self.unfollowed.is_some() => usize::MAX,
            Peer::Client if self.command.len() >= LONGEST_COMMAND => self.requests.data_left(),
            Peer::Server if self.reply.len() >= REPLY_START => self.responses.data_left(),
            _ => 0,
        }
    }

    fn skip(&mut self, source: Peer, length: usize) {
        match source {
            Peer::Client => self.requests.skip_data(length),
            Peer::Server => self.responses.skip_data(length),
        }
    }

    fn is_at_rest(&self) -> bool {
        self.unfollowed.is_none()
            && self.journal.is_empty()
            && self.retry.is_none()
            && self.requests.is_between_values()
            && self.responses.is_between_values()
            && !self.state.is_in_transaction()
    }

    fn is_followed(&self) -> bool {
        self.unfollowed.is_none()
    }

    fn keeps_server_busy(&self) -> bool {
        !self.journal.is_empty() && !self.is_blocked()
    }

    fn answered(&mut self) -> Option<&mut Requests> {
        Some(&mut self.answered)
    }

    fn withholds(&self) -> bool {
        self.retry.is_some()
    }

    fn pin(&self) -> Option<Pin> {
        self.unfollowed.clone().or_else(|| self.state.pin())
    }

    fn can_outlast_server(&self, has_snapshot: bool) -> bool {
        let is_known = has_snapshot || !self.has_seen_data();
        self.is_at_rest() && is_known && self.pin().is_none() || self.is_refused()
    }

    fn goodbye(&mut self) -> Vec<u8> {
        Vec::new()
    }

    fn is_refused(&self) -> bool {
        self.requests.is_between_values()
            && self.responses.is_between_values()
            && self.retry.as_ref().is_some_and(|it| it.covers(&self.journal))
    }

    fn is_blocked(&self) -> bool {
        let is_blocking = |kind| matches!(kind, Kind::BlockingPop | Kind::BlockingRead);
        self.journal.front().is_some_and(|it| is_blocking(it.kind)) && !self.state.is_in_multi()
    }
}

/// Returns the first `most` bytes of a value once its last `piece` has come. They wait in `start` until then.
fn gather<'a>(
    start: &mut Blob,
    piece: &'a [u8],
    is_last: bool,
    most: usize,
) -> Option<std::borrow::Cow<'a, [u8]>> {
    let piece = &piece[..piece.len().min(most.saturating_sub(start.len()))];
    if is_last && start.is_empty() {
        return Some(piece.into());
    }
    start.extend_from_slice(piece);
    is_last.then(|| mem::take(start).0.into())
}
