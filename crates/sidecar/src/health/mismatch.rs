//! What the log may say of a wrong answer to a health check.
//!
//! What a check sends may hold a password, and a program may repeat it in any form. Redis does so in its error for an
//! unknown command. So of an answer to such a check, only words from a fixed list and an HTTP status are shown.

use zklb_log::plural;

use crate::health::Check;

/// The most bytes of a greeting that are shown.
const SHOWN: usize = 256;
/// The codes with which Redis begins the errors that a check is likely to meet.
const REDIS_ERRORS: [&str; 8] =
    ["-BUSY", "-DENIED", "-ERR", "-LOADING", "-MASTERDOWN", "-NOAUTH", "-NOPERM", "-WRONGPASS"];

/// Says that `answer` lacks what `check` expects.
pub(super) fn describe(answer: &[u8], check: &Check) -> String {
    if check.send.is_empty() {
        let shown = answer[..SHOWN.min(answer.len())].escape_ascii();
        return format!("its greeting \"{shown}\" lacks \"{}\"", check.expect.escape_ascii());
    }
    let status = status(answer).map(|status| format!(", with the status {status},"));
    let length = plural(answer.len(), "byte");
    format!("its answer of {length}{} lacks what the check expects", status.unwrap_or_default())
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
            assert_eq!(describe(answer.as_bytes(), &check), expected);
        }
        assert!(!format!("{check:?}").contains("sesame"));
    }

    #[test]
    fn a_greeting_is_shown_since_nothing_was_sent() {
        let described = describe(b"421 busy\r\n", &Check::default().expect("220"));
        assert_eq!(described, r#"its greeting "421 busy\r\n" lacks "220""#);
    }
}
