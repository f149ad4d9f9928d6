//! `warn!` and `info!` with a rate limit, so that a repeating fault cannot flood the log, and the [`access`] log.
//!
//! Each call site has its own [`RateLimiter`]. The first line that passes after some were dropped has a field
//! `left_out` with their number. This crate serves zklb's other crates, and may change in any release.

pub mod access;
mod rate_limiter;

pub use rate_limiter::RateLimiter;
// The macros expand to calls of this crate.
#[doc(hidden)]
pub use tracing;

/// Writes a count with its noun, as in "1 session" or "2 sessions".
pub fn plural<N: std::fmt::Display + PartialEq + From<u8>>(count: N, noun: &str) -> String {
    format!("{count} {noun}{}", if count == N::from(1) { "" } else { "s" })
}

/// Logs a warning, unless this call site is over its rate limit.
#[macro_export]
macro_rules! warn {
    ($($message:tt)+) => { $crate::rate_limited!(WARN, $($message)+) };
}

/// Logs at the level INFO, unless this call site is over its rate limit.
#[macro_export]
macro_rules! info {
    ($($message:tt)+) => { $crate::rate_limited!(INFO, $($message)+) };
}

/// Logs at a level such as `INFO` with no rate limit. It is for lines that must not be lost, and whose rate no peer
/// controls.
#[macro_export]
macro_rules! always {
    ($level:ident, $($message:tt)+) => { $crate::tracing::event!($crate::tracing::Level::$level, $($message)+) };
}

// The body of `warn` and `info`.
#[doc(hidden)]
#[macro_export]
macro_rules! rate_limited {
    ($level:ident, $($message:tt)+) => {{
        static LIMITER: $crate::RateLimiter = $crate::RateLimiter::new();
        if let Some(left_out) = LIMITER.try_acquire(::std::time::Instant::now()) {
            let left_out = ::std::num::NonZeroU64::new(left_out);
            $crate::tracing::event!($crate::tracing::Level::$level, left_out, $($message)+);
        }
    }};
}
