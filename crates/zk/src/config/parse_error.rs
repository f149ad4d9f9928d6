//! The one error for text that does not parse.

/// Text that is not the address, path, connect string, user or ACL that it should be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {problem}")]
pub struct ParseError {
    text: String,
    problem: &'static str,
}

impl ParseError {
    pub(crate) fn new(text: &str, problem: &'static str) -> Self {
        // The text may come from a znode, and ends up in a log.
        Self { text: text.chars().take(100).collect(), problem }
    }
}
