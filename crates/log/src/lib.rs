//! `warn!` and `info!`, rationed so that a fault which repeats cannot flood the log, and the [`access`] log.
//!
//! Each place in the code may log 20 lines at once, and one a second after that. The next line that it
//! gets through has a field `left_out`, with the number that did not. This is for zklb's own crates, and
//! is not an API.

pub mod access;
mod ration;

// For the expansions of the macros.
#[doc(hidden)]
pub use {ration::Ration, tracing};

/// "1 session", or "2 sessions".
pub fn plural<N: std::fmt::Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == N::from(1) { "" } else { "s" })
}

/// Logs a warning, within the ration of its place in the code.
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::rationed!(WARN, $($message)+) };
}

/// Logs news, within the ration of its place in the code.
#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::rationed!(INFO, $($message)+) };
}

// The body of the two macros above.
#[doc(hidden)]
#[macro_export]
macro_rules! rationed {
    ($level:ident, $($message:tt)+) => {{
        static RATION: $crate::Ration = $crate::Ration::new();
        if let Some(left_out) = RATION.draw(::std::time::Instant::now()) {
            let left_out = ::std::num::NonZeroU64::new(left_out);
            $crate::tracing::event!($crate::tracing::Level::$level, left_out, $($message)+);
        }
    }};
}
