//! The one error for text that does not parse.

/// Text that is not the address, path, connect string, user or ACL that it should be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {problem}")]
pub struct ParseError {
    text: String,
    problem: &'static str,
}

impl ParseError {
    /// `problem` completes a sentence whose subject is `text`.
    pub fn new(text: &str, problem: &'static str) -> Self {
        // The text may come from a znode, and ends up in a log.
        Self { text: text.chars().take(100).collect(), problem }
    }

    /// Cuts the quoted text off after a `:` or a `=`, where a password may have been typed, unless the rest looks like
    /// a mistyped port.
    pub fn without_secrets(self) -> Self {
        let after_ipv6 = self.text.find(']').filter(|_| self.text.starts_with('[')).unwrap_or(0);
        let Some(index) = self.text[after_ipv6..].find([':', '=']) else { return self };
        let (shown, rest) = self.text.split_at(after_ipv6 + index + 1);
        let is_like_port =
            rest.len() <= 5 && rest.chars().filter(|c| !c.is_ascii_digit()).count() <= 1;
        if is_like_port { self } else { Self { text: format!("{shown}…"), ..self } }
    }
}
