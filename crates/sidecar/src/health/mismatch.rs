//! What the log may say of a wrong answer to a health check.
//!
//! What a check sends may hold a password, and a program may repeat it in any form. Redis does so in its error for an
//! unknown command. So of an answer to such a check, only words from a fixed list and an HTTP status are shown.

use zklb_log::plural;

/// The most bytes of a greeting that are shown.
const SHOWN: usize = 256;
/// The codes with which Redis begins the errors that a check is likely to meet.
const REDIS_ERRORS: [&str; 8] =
    ["-BUSY", "-DENIED", "-ERR", "-LOADING", "-MASTERDOWN", "-NOAUTH", "-NOPERM", "-WRONGPASS"];

/// Says that the `answer` to what was `sent` lacks what is `expected`.
pub(super) fn describe(answer: &[u8], sent: &[u8], expected: &[u8]) -> String {
    if sent.is_empty() {
        let shown = answer[..SHOWN.min(answer.len())].escape_ascii();
        return format!("its greeting \"{shown}\" lacks \"{}\"", expected.escape_ascii());
    }
    lacks(&format!("its answer of {}", plural(answer.len(), "byte")), answer)
}

/// Says the same with nothing that differs from one check to the next.
pub(super) fn summarise(answer: &[u8]) -> String {
    lacks("its answer", answer)
}

fn lacks(subject: &str, answer: &[u8]) -> String {
    let status = status(answer).map(|status| format!(", with the status {status},"));
    format!("{subject}{} lacks what the check expects", status.unwrap_or_default())
}

fn status(answer: &[u8]) -> Option<String> {
    let mut words = answer.split(u8::is_ascii_whitespace);
    match words.next()? {
        b"HTTP/1.0" | b"HTTP/1.1" => {
            let code = str::from_utf8(words.next()?).ok()?.parse::<u16>().ok()?;
            (100..600).contains(&code).then(|| code.to_string())
        }
        first => REDIS_ERRORS.into_iter().find(|code| code.as_bytes() == first).map(String::from),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Check;

    #[test]
    fn nothing_that_a_check_sends_is_shown_however_it_is_echoed() {
        let check = Check::default().send("AUHT sesame\r\n").expect("sesame!");
        for (answer, expected) in [
            ("-ERR unknown command 'sesame'", "29 bytes, with the status -ERR,"),
            ("HTTP/1.1 401 sesame", "19 bytes, with the status 401,"),
            ("HTTP/1.1 sesame", "15 bytes"),
            ("-SESAME", "7 bytes"),
        ] {
            let expected = format!("its answer of {expected} lacks what the check expects");
            assert_eq!(describe(answer.as_bytes(), b"AUHT sesame\r\n", b"sesame!"), expected);
        }
        assert!(!format!("{check:?}").contains("sesame"));
    }

    #[test]
    fn a_greeting_is_shown_since_nothing_was_sent() {
        let described = describe(b"421 busy\r\n", b"", b"220");
        assert_eq!(described, r#"its greeting "421 busy\r\n" lacks "220""#);
        assert_eq!(summarise(b"421 busy\r\n"), summarise(b"421 still busy\r\n"));
    }
}
