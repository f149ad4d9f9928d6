//! How an error becomes a line on stderr and an exit status.

use std::fmt;
use std::io::{self, ErrorKind};

/// An exit status. As the context of an error, it replaces the usual status of 1. As an error by itself, it ends the
/// command with no message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status(pub(crate) u8);

pub(crate) const BAD_COMMAND_LINE: Status = Status(2);
/// The status that a shell reports for a command whose reader has gone: 128 plus SIGPIPE.
const BROKEN_PIPE: Status = Status(141);

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.0)
    }
}

/// How a command that has failed ends.
pub(crate) struct Failure {
    pub(crate) message: Option<String>,
    pub(crate) status: Status,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let is_broken_pipe = |error: &io::Error| error.kind() == ErrorKind::BrokenPipe;
        if let Some(&status) = error.downcast_ref::<Status>() {
            let causes = Vec::from_iter(error.chain().skip(1).map(ToString::to_string));
            Self { message: (!causes.is_empty()).then(|| causes.join(": ")), status }
        } else if error.downcast_ref().is_some_and(is_broken_pipe) {
            Self { message: None, status: BROKEN_PIPE }
        } else {
            Self { message: Some(format!("{error:#}")), status: Status(1) }
        }
    }
}
