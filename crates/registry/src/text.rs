//! Text that somebody else wrote: reading it as it was saved, and quoting it in errors.

/// Strips the byte order mark and the outer white space that an editor may have added.
pub(crate) fn trim_saved(data: &[u8]) -> &[u8] {
    data.strip_prefix("\u{feff}".as_bytes()).unwrap_or(data).trim_ascii()
}

/// The start of `text`, short enough to quote in an error.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(60).collect()
}

/// Shortens and escapes a message that may quote such text.
pub(crate) fn loggable(message: &str) -> String {
    message.chars().take(200).flat_map(char::escape_debug).collect()
}
