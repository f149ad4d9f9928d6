//! Why a conversation with a database server has failed.

use std::io;

use super::Pin;

/// Why a conversation has failed. No text here repeats a password.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The connection has failed, and cannot be used again.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The peer has sent something that cannot be followed, so the connection cannot be used again.
    #[error("it does not answer in the protocol of {0}, or not in the clear")]
    Foreign(&'static str),
    /// The server is starting, stopping or loading its data.
    #[error("{0}")]
    Unavailable(String),
    /// The server takes no more connections.
    #[error("{0}")]
    Full(String),
    /// The server has refused a login or a request.
    #[error("{0}")]
    Refused(String),
    /// The session cannot move.
    #[error("{0}")]
    Pinned(#[from] Pin),
}

impl Error {
    /// Whether the connection is of no further use.
    pub fn is_fatal(&self) -> bool {
        matches!(self, Self::Io(_) | Self::Foreign(_))
    }
}

/// A server's own words, short enough for a log line and with no control characters.
pub(super) fn excerpt(text: &[u8]) -> String {
    let printable = |character: char| if character.is_control() { ' ' } else { character };
    String::from_utf8_lossy(text).trim().chars().map(printable).take(200).collect()
}
