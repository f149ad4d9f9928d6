//! PostgreSQL's frontend/backend protocol, version 3.
//!
//! The server's catalogs tell most of a session's state, and `state` reads them. The [`Session`] follows the bytes
//! for the rest: when the session is at rest, its unnamed statement, the parameters that the client has been told, and
//! the hints in its statements of state that no catalog lists.

mod check;
mod frames;
mod hints;
mod login;
mod message;
mod parameters;
mod pipeline;
mod prepare;
mod scanner;
mod script;
mod startup;
mod state;

use std::mem;

use serde::{Deserialize, Serialize};

pub use self::check::check;
pub(super) use self::check::sight;
use self::frames::{Frames, Piece};
use self::hints::Hints;
pub use self::login::{Backend, Greeting, Login, PasswordSource, broker_login};
pub(super) use self::message::TERMINATE;
pub use self::message::fatal_error;
use self::message::{ServerError, c_string, encode, error};
use self::parameters::Parameters;
use self::pipeline::Pipeline;
pub use self::startup::{CancelKey, Opening, SSL_REQUEST, Startup, read_opening, request_tls};
pub(super) use self::state::State;
use super::{Blob, Pin, session};
use crate::{Peer, Requests};

/// An operator has ended the session, or the server is shutting down.
const ADMIN_SHUTDOWN: &str = "57P01";
/// Another backend has crashed, or the server is shutting down at once.
const CRASH_SHUTDOWN: &str = "57P02";
const QUERY_CANCELED: &str = "57014";
/// No error of a shutdown is longer than this.
const LONGEST_FAREWELL: usize = 4096;

/// One PostgreSQL session, as far as its bytes show it.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Session {
    login: Login,
    /// The key that the client has been given, which it keeps for as long as its connection lasts.
    client_key: CancelKey,
    /// The key of the backend that has the session now.
    backend_key: CancelKey,
    parameters: Parameters,
    requests: Frames,
    responses: Frames,
    pipeline: Pipeline,
    hints: Hints,
    unnamed: Unnamed,
    /// A message that has come while the session was at rest, and that the client has not had.
    withheld: Blob,
    /// Set once that message has turned out to announce the end of the session.
    farewell: Option<Farewell>,
    has_password: bool,
    is_followed: bool,
    #[serde(skip)]
    answered: Requests,
}

/// The unnamed statement, which outlives its Sync and is in no catalog.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Unnamed {
    #[default]
    None,
    /// The body of its Parse message.
    Parsed(Blob),
    TooLarge,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Farewell {
    Terminated,
    Crashed,
}

impl Session {
    /// The session that `login` has opened on `backend`. `can_log_in_again` is cleared if the client has answered the
    /// server's challenge by itself, and no password is known.
    pub fn new(login: Login, backend: Backend, can_log_in_again: bool) -> Self {
        Self {
            login,
            client_key: backend.key.clone(),
            backend_key: backend.key,
            parameters: backend.parameters,
            requests: Frames::default(),
            responses: Frames::default(),
            pipeline: Pipeline::default(),
            hints: Hints::default(),
            unnamed: Unnamed::None,
            withheld: Blob::default(),
            farewell: None,
            has_password: can_log_in_again,
            is_followed: true,
            answered: Requests::default(),
        }
    }

    /// The key with which the client cancels, and the one that its present backend expects.
    pub fn cancel_keys(&self) -> (&CancelKey, &CancelKey) {
        (&self.client_key, &self.backend_key)
    }

    /// Drops the first batch of the `held` requests if all of it is there, and answers it through `outbox`.
    pub(super) fn cancel_held(&self, held: &mut Vec<u8>, outbox: &mut Vec<u8>) {
        let mut frames = Frames::default();
        let mut rest = &held[..];
        let mut pieces = std::iter::from_fn(|| frames.next(&mut rest).ok()?);
        if self.is_quiet()
            && self.responses.is_between_messages()
            && pieces.any(|piece| piece.is_last && matches!(piece.tag, b'Q' | b'S'))
        {
            held.drain(..held.len() - rest.len());
            outbox.extend(error(
                "ERROR",
                QUERY_CANCELED,
                "canceling statement due to user request",
            ));
            outbox.extend(encode(b'Z', &[b"I"]));
        }
    }

    pub(super) fn login(&self) -> &Login {
        &self.login
    }

    /// Whether the server has said what it says both at a shutdown and for `pg_terminate_backend`.
    pub(super) fn was_terminated(&self) -> bool {
        self.farewell == Some(Farewell::Terminated)
    }

    fn read_request(&mut self, piece: Piece<'_>) {
        let Piece { tag, body, is_first, is_last } = piece;
        if is_first {
            self.pipeline.note_request(tag);
        }
        let has_text = matches!(tag, b'Q' | b'P');
        let found = has_text.then(|| self.hints.read_statement(body, is_last)).flatten();
        let is_needed = matches!(tag, b'P' | b'C') || tag == b'B' && self.hints.reads_values();
        let Some(message) = self.requests.gather(piece, is_needed) else { return };
        match (tag, &*message.start) {
            (b'Q', _) => {
                self.unnamed = Unnamed::None;
                self.hints.end_statement(found.unwrap_or_default(), None);
            }
            (b'P', body) => {
                let (name, _) = c_string(body).unwrap_or_default();
                if name.is_empty() {
                    self.pipeline.note_unnamed_parse();
                    self.unnamed = match message.is_whole {
                        true => Unnamed::Parsed(body.into()),
                        false => Unnamed::TooLarge,
                    };
                }
                self.hints.end_statement(found.unwrap_or_default(), Some(name));
            }
            (b'B', body) if is_needed => self.hints.read_bind(body),
            (b'C', [b'S', 0]) => self.unnamed = Unnamed::None,
            _ => {}
        }
    }

    fn read_response(&mut self, piece: Piece<'_>) {
        match piece.tag {
            b'Z' if piece.is_last => {
                self.answered.note_answer();
                let status = piece.body.last().copied().unwrap_or_default();
                if self.pipeline.note_ready(status).has_lost_unnamed {
                    self.unnamed = Unnamed::None;
                }
            }
            b'S' => {
                if let Some(message) = self.responses.gather(piece, true) {
                    let changed = self.parameters.update(&message.start);
                    self.hints.note_changed_parameter(changed);
                }
            }
            tag if piece.is_first => {
                self.is_followed &= self.pipeline.note_response(tag);
                if tag == b'E' {
                    self.answered.note_failure();
                }
            }
            _ => {}
        }
    }

    /// Decides on the withheld message, which is now complete.
    fn judge_withheld(&mut self, send: &mut dyn FnMut(&[u8])) {
        let error = ServerError::parse(self.withheld.get(5..).unwrap_or_default());
        self.farewell = match error.code.as_str() {
            _ if !self.is_quiet() => None,
            ADMIN_SHUTDOWN if self.withheld.starts_with(b"E") => Some(Farewell::Terminated),
            // A backend warns with either code just before it exits without a clean shutdown.
            ADMIN_SHUTDOWN | CRASH_SHUTDOWN => Some(Farewell::Crashed),
            _ => None,
        };
        if self.farewell.is_none() {
            let tag = self.withheld.first().copied().unwrap_or_default();
            self.is_followed &= self.pipeline.note_response(tag);
            send(&mem::take(&mut self.withheld));
        }
    }

    fn is_quiet(&self) -> bool {
        self.is_followed && self.pipeline.is_idle() && self.requests.is_between_messages()
    }
}

impl session::Session for Session {
    fn read_requests(&mut self, bytes: &[u8], holds: bool) -> usize {
        let mut rest = bytes;
        while let Some(next) = rest.first().filter(|_| self.is_followed) {
            if self.stops_before(*next, holds) {
                return bytes.len() - rest.len();
            }
            match self.requests.next(&mut rest) {
                Ok(piece) => piece.into_iter().for_each(|piece| self.read_request(piece)),
                Err(_) => self.is_followed = false,
            }
        }
        bytes.len()
    }

    fn stops_before(&self, next: u8, holds: bool) -> bool {
        self.farewell.is_some()
            || holds
                && self.is_followed
                && self.requests.is_between_messages()
                && self.pipeline.can_hold(next)
    }

    fn read_responses(&mut self, bytes: &[u8], has_snapshot: bool, send: &mut dyn FnMut(&[u8])) {
        let mut rest = bytes;
        // The bytes from here on have been neither sent nor withheld.
        let mut unsent = bytes;
        while !rest.is_empty() && self.is_followed && self.farewell.is_none() {
            let may_be_farewell = has_snapshot
                && self.responses.is_between_messages()
                && matches!(rest[0], b'E' | b'N');
            let withholds = may_be_farewell || !self.withheld.is_empty();
            let before = rest;
            let piece = self.responses.next(&mut rest);
            if withholds {
                send(&unsent[..unsent.len() - before.len()]);
                self.withheld.extend_from_slice(&before[..before.len() - rest.len()]);
                unsent = rest;
            }
            match piece {
                Ok(Some(piece)) if withholds && piece.is_last => self.judge_withheld(send),
                Ok(Some(piece)) if !withholds => self.read_response(piece),
                Ok(_) if self.withheld.len() <= LONGEST_FAREWELL => {}
                Ok(_) => send(&mem::take(&mut self.withheld)),
                Err(_) => {
                    self.is_followed = false;
                    send(&mem::take(&mut self.withheld));
                }
            }
        }
        if self.farewell.is_none() {
            send(unsent);
        }
    }

    fn opaque_length(&self, source: Peer) -> usize {
        match source {
            _ if self.farewell.is_some() || !self.withheld.is_empty() => 0,
            _ if !self.is_followed => usize::MAX,
            Peer::Client => self.requests.data_left(),
            Peer::Server => self.responses.data_left(),
        }
    }

    fn skip(&mut self, source: Peer, length: usize) {
        match source {
            Peer::Client => self.requests.skip_data(length),
            Peer::Server => self.responses.skip_data(length),
        }
    }

    fn is_at_rest(&self) -> bool {
        self.is_quiet() && self.responses.is_between_messages() && self.farewell.is_none()
    }

    fn is_followed(&self) -> bool {
        self.is_followed
    }

    fn keeps_server_busy(&self) -> bool {
        self.is_followed && self.pipeline.awaits_answer()
    }

    fn answered(&mut self) -> Option<&mut Requests> {
        Some(&mut self.answered)
    }

    fn withholds(&self) -> bool {
        !self.withheld.is_empty()
    }

    fn pin(&self) -> Option<Pin> {
        match self.unnamed {
            _ if !self.is_followed => Some(Pin::Unfollowed),
            _ if !self.has_password => Some(Pin::NoPassword),
            Unnamed::TooLarge => Some(Pin::TooLarge),
            _ => self.hints.pin(),
        }
    }

    fn can_outlast_server(&self, has_snapshot: bool) -> bool {
        has_snapshot && self.is_quiet() && !self.pipeline.has_seen_stray_error()
    }

    fn goodbye(&mut self) -> Vec<u8> {
        match self.farewell {
            Some(_) => mem::take(&mut self.withheld).0,
            None if self.is_followed && self.responses.is_between_messages() => fatal_error(
                ADMIN_SHUTDOWN,
                "terminating connection because its server is going away",
            ),
            None => Vec::new(),
        }
    }
}
